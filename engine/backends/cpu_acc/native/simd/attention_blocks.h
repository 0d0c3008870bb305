// What attention does to a block of queries, whatever it multiplies them in. Scores lie as [key, query].
#pragma once

#include "simd/functions.h"
#include "simd/transposes.h"

namespace narrowcast {
namespace {

constexpr int kQueryVectors = 3, kQueries = kQueryVectors * kLanes;
constexpr int kScoredKeys = kRegisters == 32 ? 8 : 4, kMixedQueries = kLanes == 16 ? 8 : 6;
static_assert(kQueries <= kQueryBlock && kQueries % kMixedQueries == 0);
constexpr int kRowsAhead = 16;

ALWAYS_INLINE int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }
ALWAYS_INLINE int64_t whole_vectors(int64_t count) { return (count + kLanes - 1) / kLanes * kLanes; }

ALWAYS_INLINE Rows rows_from(const Rows& rows, int64_t first) {
    const int64_t size = rows.dtype == DType::Float32 ? 4 : 2;
    return {static_cast<const char*>(rows.data) + first * rows.stride * size, rows.dtype, rows.stride};
}

// A head's rows lie too far apart for the CPU to foresee, and were often written by another core.
ALWAYS_INLINE void prefetch_rows(const Rows& from, int64_t first, int64_t end, int64_t length) {
    const int64_t size = from.dtype == DType::Float32 ? 4 : 2;
    const char* const rows = static_cast<const char*>(from.data);
    for (int64_t byte = 0; byte < length * size; byte += 64)
#pragma GCC unroll 4
        for (int64_t row = first; row < end; ++row)
            __builtin_prefetch(rows + row * from.stride * size + byte);
}

ALWAYS_INLINE void prefetch_head(const Head& head, int64_t seen_keys) {
    prefetch_rows(head.key, 0, lesser(kRowsAhead, seen_keys), head.depth);
    prefetch_rows(head.value, 0, lesser(kRowsAhead, seen_keys), head.width);
    prefetch_rows(head.query, 0, lesser(kRowsAhead, head.queries), head.depth);
}

// The places of a block's answers, and the first queries of the piece's next block.
ALWAYS_INLINE void prefetch_after_block(const Head& head, int64_t first, int64_t count, int64_t pieces) {
    const int64_t next = first + pieces * kQueries;
    prefetch_rows(head.query, next, lesser(next + kRowsAhead, head.queries), head.depth);
    prefetch_rows({head.out, head.dtype, head.out_stride}, first, first + count, head.width);
}

struct FloatRows {
    const float* data;
    int64_t stride;
};

// Dense float32 rows of whole vectors. Rows that will be read only once may stay where they are.
ALWAYS_INLINE FloatRows as_floats(const Rows& from, int64_t rows, int64_t length, bool is_read_once,
                                  float* out) {
    const int64_t stride = whole_vectors(length);
    if (from.dtype == DType::Float32 && stride == length && (is_read_once || from.stride == length))
        return {static_cast<const float*>(from.data), from.stride};
    with_format(from.dtype, [=]<class Format>(Format) {
        const auto* stored = static_cast<const typename Format::Stored*>(from.data);
        for (int64_t row = 0; row < rows; ++row)
            for_vectors(
                length, VECTOR_BODY(i, lanes) {
                    store(Format::widen(load<typename Format::Packed>(stored + row * from.stride + i, lanes)),
                          out + row * stride + i);
                });
    });
    return {out, stride};
}

// Writes columns [first_column, end_column) of some rows as [column, query]. Spare lanes repeat a row.
void to_lanes(const Rows& from, int64_t first_row, int64_t rows, int64_t first_column, int64_t end_column,
              float* out) {
    with_format(from.dtype, [=]<class Format>(Format) {
        for (int64_t top = 0; top < rows; top += kLanes)
            for_vectors(
                end_column - first_column, VECTOR_BODY(offset, lanes) {
                    const int64_t column = first_column + offset, last = lesser(kLanes, rows - top) - 1;
                    const auto* stored = static_cast<const typename Format::Stored*>(from.data) +
                                         (first_row + top) * from.stride + column;
                    Vec block[kLanes];
                    for (int i = 0; i < kLanes; ++i) {
                        block[i] = Format::widen(load<typename Format::Packed>(stored, lanes));
                        stored += i < last ? from.stride : 0;
                    }
                    transpose(block);
                    for (int i = 0; i < kLanes; ++i) store(block[i], out + (column + i) * kQueries + top);
                });
    });
}

KeySpan span_of_block(const Head& head, int64_t first, int64_t count) {
    if (!head.spans) return {head.keys, head.keys};
    KeySpan block{head.keys, 0};
    for (int64_t query = first; query < first + count; ++query) {
        const KeySpan own = head.spans[query * head.span_stride];
        block = {lesser(block.clear, own.clear), own.end > block.end ? own.end : block.end};
    }
    return block;
}

// Stores the scores of a tile of keys from `first` on, and raises each query's peak to them. `scores` holds
// the mask from key `span.clear` on, and add_product(key, vector, score) adds to that.
template <int kKeys, int kWidth>
ALWAYS_INLINE void store_scores(int64_t first, KeySpan span, float* scores, Vec* peaks, auto add_product) {
    Vec peak[kWidth];
    for_tile<1, kWidth>(TILE_BODY(, v) { peak[v] = peaks[v]; });
    const auto store_tile = [&](int64_t clear, int64_t end) __attribute__((always_inline)) {
        for_tile<kKeys, kWidth>(TILE_BODY(r, v) {
            if (r >= end) return;
            float* place = scores + (first + r) * kQueries + v * kLanes;
            Vec score = r < clear ? Vec{} : load(place);
            add_product(r, v, score);
            store(score, place);
            peak[v] = at_least(peak[v], score);
        });
    };
    first + kKeys <= span.clear ? store_tile(kKeys, kKeys) : store_tile(span.clear - first, span.end - first);
    for_tile<1, kWidth>(TILE_BODY(, v) { peaks[v] = peak[v]; });
}

// Writes rows of whole vectors, each times its factor, as the answers from query `first` on.
bool write_answers(const Head& head, int64_t first, int64_t count, const float* mixed, const float* factors) {
    const int64_t width = whole_vectors(head.width), stride = head.out_stride;
    return with_format(head.dtype, [&]<class Format>(Format) {
        OverflowWatch<Format> watch;
        auto* const out = static_cast<typename Format::Stored*>(head.out) + first * stride;
        for_vectors(
            head.width, VECTOR_BODY(i, lanes) {
                for (int64_t row = 0; row < count; ++row) {
                    const Vec answer = load(mixed + row * width + i) * factors[row];
                    store(Format::narrow(watch.see(answer, lanes)), out + row * stride + i, lanes);
                }
            });
        return watch.overflowed();
    });
}

}  // namespace
}  // namespace narrowcast
