// A decoder's steps. Their tensors are [tokens, width], and the tokens may belong to several sequences.
#include <cmath>
#include <cstring>

#include "ops/operators.h"
#include "ops/product.h"
#include "ops/values.h"

namespace narrowcast {
namespace {

void rotary(Call& call) {
    const Tensor input = as_float32(call, call.input(0));
    const Tensor cosines = as_float32(call, call.input(1)), sines = as_float32(call, call.input(2));
    REQUIRE(input.rank() == 2 && cosines.rank() == 2 && cosines.shape == sines.shape &&
                cosines.shape[0] == input.shape[0] && cosines.shape[1] > 0 && cosines.shape[1] % 2 == 0 &&
                input.shape[1] % cosines.shape[1] == 0,
            "angles of shape " + describe(cosines.shape) + " do not suit " + describe(input.shape));
    const int64_t width = input.shape[1], depth = cosines.shape[1];
    const Tensor result = call.allocate(call.dtype(), input.shape), scratch = call.scratch_per_thread(width);
    call.parallel_ranges(input.shape[0], width, [&](int64_t first, int64_t end, int thread) {
        for (int64_t token = first; token < end; ++token) {
            float* out = destination(result, token * width, row_of(scratch, thread));
            for (int64_t at = 0; at < width; at += depth)
                call.kernels.rotate(row_of(input, token) + at, row_of(cosines, token), row_of(sines, token),
                                    out + at, depth / 2);
            write(call, out, result, token * width, width);
        }
    });
    call.set_output(result);
}

// Looks up columns of a product's packed weights, so that a tied table is stored once.
void gather_columns(Call& call) {
    const ProductKernel& kernel = weights_kernel(call);
    const Shape indices = call.input(1).integers();
    const int64_t depth = call.integer("depth"), columns = call.integer("columns");
    for (const int64_t index : indices)
        REQUIRE(index >= -columns && index < columns,
                "index " + std::to_string(index) + " is outside an axis of size " + std::to_string(columns));
    Shape shape = call.input(1).shape;
    shape.push_back(depth);
    const Tensor result = call.allocate(call.dtype(), shape), scratch = call.scratch_per_thread(depth);
    call.parallel_ranges(std::ssize(indices), 8 * depth, [&](int64_t first, int64_t end, int thread) {
        for (int64_t row = first; row < end; ++row) {
            const int64_t column = (indices[row] + columns) % columns;
            float* out = destination(result, row * depth, row_of(scratch, thread));
            kernel.read_column(call.input(0).data + column / kPanelWidth * kernel.panel_bytes(depth), depth,
                               int(column % kPanelWidth), out);
            write(call, out, result, row * depth, depth);
        }
    });
    call.set_output(result);
}

// Writes each token's key and value to its sequence's pages, then attends over those pages alone.
class CachedAttention {
  public:
    explicit CachedAttention(Call& call)
        : call_(call),
          query_(as_float32(call, call.input(0))),
          key_(call.input(1)),
          value_(call.input(2)),
          cache_(call.input(3)),
          pages_(call.input(4)),
          owners_(call.input(5).integers()),
          positions_(call.input(6).integers()),
          depth_(call.integer("depth")),
          width_(round_up(depth_, 16)),
          window_(call.integer("window")),
          scale_(call.number("scale")),
          head_bytes_(kPageTokens * (depth_ + width_) * size_of(key_.dtype)),
          start_(kPageTokens * call.integer("start") * size_of(key_.dtype)) {
        check();
        heads_ = key_.shape[1] / depth_;
        group_ = query_.shape[1] / key_.shape[1];
        result_ = call.allocate(call.dtype(), query_.shape);
    }

    Tensor run() {
        find_tiles();
        call_.parallel(heads_, 4 * double(key_.size()), [&](int64_t head, int) { store_head(head); });
        const int64_t tasks = heads_ * std::ssize(tiles_);
        tasks < 4 * call_.threads() ? attend_by_spans(tasks) : attend_by_tiles(tasks);
        return result_;
    }

  private:
    // Query rows of one sequence. Row r is member r % group of a head's group, for token r / group.
    struct QueryTile {
        int64_t first_row;
        int rows;
        int64_t first_span, end_span;
        bool is_cold;
    };

    void check() const {
        const int64_t tokens = std::ssize(positions_);
        REQUIRE(query_.rank() == 2 && key_.rank() == 2 && key_.shape == value_.shape &&
                    key_.dtype == value_.dtype && query_.shape[0] == tokens && key_.shape[0] == tokens &&
                    std::ssize(owners_) == tokens && key_.shape[1] > 0 && key_.shape[1] % depth_ == 0 &&
                    query_.shape[1] > 0 && query_.shape[1] % key_.shape[1] == 0,
                "queries of shape " + describe(query_.shape) + " do not suit keys of shape " +
                    describe(key_.shape));
        REQUIRE(cache_.rank() == 2 && pages_.rank() == 2 && pages_.dtype == DType::Int32 &&
                    start_ + key_.shape[1] / depth_ * head_bytes_ <= cache_.shape[1],
                "a cache of shape " + describe(cache_.shape) + " has no room for this layer");
        for (int64_t index = 0, count = pages_.size(); index < count; ++index)
            REQUIRE(pages_.as<int32_t>()[index] >= 0 && pages_.as<int32_t>()[index] < cache_.shape[0],
                    "a page is outside the cache");
        for (int64_t token = 0; token < tokens; ++token)
            REQUIRE(owners_[token] >= 0 && owners_[token] < pages_.shape[0] && positions_[token] >= 0 &&
                        positions_[token] / kPageTokens < pages_.shape[1],
                    "token " + std::to_string(token) + " has no page");
    }

    char* page_of(int64_t token, int64_t page, int64_t head) const {
        const int64_t number = pages_.as<int32_t>()[owners_[token] * pages_.shape[1] + page];
        return cache_.data + number * cache_.shape[1] + start_ + head * head_bytes_;
    }

    int64_t first_seen(int64_t token) const {
        return window_ ? std::max<int64_t>(positions_[token] + 1 - window_, 0) : 0;
    }

    void store_head(int64_t head) const {
        size_of(key_.dtype) == 4 ? store_head_as<uint32_t>(head) : store_head_as<uint16_t>(head);
    }

    template <class T>
    void store_head_as(int64_t head) const {
        const int64_t depth = depth_;
        for (int64_t token = 0; token < std::ssize(positions_); ++token) {
            const int64_t place = positions_[token] % kPageTokens, from = (token * heads_ + head) * depth;
            T* keys = reinterpret_cast<T*>(page_of(token, positions_[token] / kPageTokens, head));
            const T* key = key_.as<T>() + from;
            for (int64_t k = 0; k < depth; ++k) keys[k * kPageTokens + place] = key[k];
            std::memcpy(keys + depth * kPageTokens + place * width_, value_.as<T>() + from,
                        depth * sizeof(T));
        }
    }

    void find_tiles() {
        for (int64_t first = 0, end, tokens = std::ssize(positions_); first < tokens; first = end) {
            for (end = first + 1; end < tokens && owners_[end] == owners_[first] &&
                                  positions_[end] == positions_[end - 1] + 1;)
                ++end;
            const EvenParts parts((end - first) * group_, kMostCachedQueries);
            for (int64_t part = 0; part < parts.count(); ++part) {
                const int64_t row = first * group_ + parts.start(part), rows = parts.size(part);
                const int64_t low = first_seen(row / group_), high = positions_[(row + rows - 1) / group_];
                tiles_.push_back({row, int(rows), low / kSpanTokens, high / kSpanTokens + 1, part == 0});
                cost_ += double(heads_ * std::max<int64_t>(rows, 4) * depth_) * double(high + 1 - low) / 4;
            }
        }
    }

    int64_t offset_of(int64_t row, int64_t head) const {
        return (row / group_ * heads_ * group_ + head * group_ + row % group_) * depth_;
    }

    void gather(const QueryTile& tile, int64_t head, int64_t span_number, Gathered* out,
                float* memory) const {
        CachedSpan span{{}, key_.dtype, depth_, width_, scale_, tile.rows};
        span.is_cold = tile.is_cold;
        const int64_t origin = span_number * kSpanTokens, last = (tile.first_row + tile.rows - 1) / group_;
        for (int r = 0; r < tile.rows; ++r) {
            const int64_t token = (tile.first_row + r) / group_;
            span.query[r] = query_.as<float>() + offset_of(tile.first_row + r, head);
            span.first[r] = std::clamp<int64_t>(first_seen(token) - origin, 0, kSpanTokens);
            span.end[r] = std::clamp<int64_t>(positions_[token] + 1 - origin, 0, kSpanTokens);
            out[r].mixed = memory + r * width_;
        }
        for (int64_t page = 0; page * kPageTokens < span.end[tile.rows - 1]; ++page)
            span.pages[page] = page_of(last, span_number * kSpanPages + page, head);
        if (span_number + 1 < tile.end_span)
            span.following = page_of(last, (span_number + 1) * kSpanPages, head);
        else if (head + 1 < heads_)
            span.following = page_of(last, first_seen(last) / kPageTokens, head + 1);
        call_.kernels.attend_cached(span, out);
    }

    void merge(Gathered& into, const Gathered& next) const {
        if (next.total == 0) return;
        const float peak = std::max(into.peak, next.peak);
        const float kept = into.total == 0 ? 0 : std::exp(into.peak - peak),
                    added = std::exp(next.peak - peak);
        for (int64_t k = 0, depth = depth_; k < depth; ++k)
            into.mixed[k] = into.mixed[k] * kept + next.mixed[k] * added;
        into.peak = peak;
        into.total = into.total * kept + next.total * added;
    }

    void publish(const QueryTile& tile, int64_t head, const Gathered* found) const {
        for (int r = 0; r < tile.rows; ++r) {
            const int64_t offset = offset_of(tile.first_row + r, head);
            float* out = destination(result_, offset, found[r].mixed);
            const float factor = 1 / found[r].total;
            for (int64_t k = 0, depth = depth_; k < depth; ++k) out[k] = found[r].mixed[k] * factor;
            write(call_, out, result_, offset, depth_);
        }
    }

    void attend_by_tiles(int64_t tasks) const {
        const int64_t floats = kMostCachedQueries * width_;
        const Tensor scratch = call_.scratch_per_thread(2 * floats);
        call_.parallel(tasks, cost_, [&](int64_t task, int thread) {
            const QueryTile& tile = tiles_[task % tiles_.size()];
            const int64_t head = task / tiles_.size();
            Gathered all[kMostCachedQueries], next[kMostCachedQueries];
            gather(tile, head, tile.first_span, all, row_of(scratch, thread));
            for (int64_t span = tile.first_span + 1; span < tile.end_span; ++span) {
                gather(tile, head, span, next, row_of(scratch, thread) + floats);
                for (int r = 0; r < tile.rows; ++r) merge(all[r], next[r]);
            }
            publish(tile, head, all);
        });
    }

    // With few queries, the threads would not come out even unless they shared each one's keys.
    void attend_by_spans(int64_t tasks) const {
        struct Part {
            const QueryTile* tile;
            int64_t head, span;
            Gathered found[kMostCachedQueries];
        };
        std::vector<Part> parts;
        parts.reserve(tasks);
        for (int64_t head = 0; head < heads_; ++head)
            for (const QueryTile& tile : tiles_)
                for (int64_t span = tile.first_span; span < tile.end_span; ++span)
                    parts.push_back({&tile, head, span, {}});
        const Tensor memory =
            call_.allocate(DType::Float32, {std::ssize(parts), kMostCachedQueries * width_});
        call_.parallel(std::ssize(parts), cost_, [&](int64_t index, int) {
            Part& part = parts[index];
            gather(*part.tile, part.head, part.span, part.found, row_of(memory, index));
        });
        for (auto first = parts.begin(), next = first; first != parts.end(); first = next) {
            for (next = first + 1; next != parts.end() && next->span > next->tile->first_span; ++next)
                for (int r = 0; r < first->tile->rows; ++r) merge(first->found[r], next->found[r]);
            publish(*first->tile, first->head, first->found);
        }
    }

    Call& call_;
    const Tensor query_, &key_, &value_, &cache_, &pages_;
    const Shape owners_, positions_;
    const int64_t depth_, width_, window_;
    const float scale_;
    const int64_t head_bytes_, start_;
    int64_t heads_ = 0, group_ = 0;
    Tensor result_;
    std::vector<QueryTile> tiles_;
    double cost_ = 0;
};

void cached_attention(Call& call) { call.set_output(CachedAttention(call).run()); }

}  // namespace

OperatorTable decoding_operators() {
    return {
        {"cached_attention", {cached_attention}},
        {"gather_columns", {gather_columns}},
        {"rotary", {rotary}},
    };
}

}  // namespace narrowcast
