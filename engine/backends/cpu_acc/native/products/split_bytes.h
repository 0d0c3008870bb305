// "hybrid" for CPUs without a dot product of bytes. Weights are stored plus 128, as 0 to 255:
//     sums[m][n] = -128 * (the sum of q[m][k]) + the sum over k of q[m][k] * stored[k][n]
//
// The plain way multiplies pairs of int16. x86 also multiplies unsigned by signed bytes, twice as many at
// once, but into 16 bits. Such a sum fits if its positive q total under 128, and its negative q too. A row is
// scaled by its largest element, so nearly all groups of four pass. `split_into_bytes` moves what does not
// into a short list of outliers, which are multiplied on their own. A row with too many takes the plain way.
//
//     row:  | SplitRow | bytes: K x int8 | outliers: K / 8 x Outlier | q: K x int16 |
//     line: | k0 k2 k1 k3 of column 0 | ... | k0 k2 k1 k3 of column 15 |
#pragma once

#include "products/quantize.h"
#include "products/tiles.h"

namespace narrowcast {
namespace {

constexpr int kLineDepth = 4, kLineBytes = kLineDepth * kPanelWidth;
constexpr uint32_t kWeightOffset = 128;
constexpr int64_t kDepthBlock = 8;

// Four values of a row that are multiplied apart from the rest, with the line of weights at `offset`.
struct Outlier {
    int32_t offset;
    int8_t values[4];
};
static_assert(sizeof(Outlier) == kDepthBlock);

// The start of a prepared row. If it `has_bytes`, its q equal its bytes plus its outliers.
struct alignas(16) SplitRow {
    int32_t outlier_count;
    int32_t sum;
    bool has_bytes;

    static int64_t size(int64_t depth) { return sizeof(SplitRow) + 4 * padded(depth, kDepthBlock); }
    // These take the padded depth.
    int8_t* bytes() const { return reinterpret_cast<int8_t*>(const_cast<SplitRow*>(this) + 1); }
    Outlier* outliers(int64_t depth) const { return reinterpret_cast<Outlier*>(bytes() + depth); }
    int16_t* values(int64_t depth) const { return reinterpret_cast<int16_t*>(bytes() + 2 * depth); }
};

// Keeps the sum in a register of its own, as multiply_add does.
ALWAYS_INLINE void add(Bits term, Bits& sum) {
    term += sum;
#if defined(__AVX2__)
    asm volatile("" : "+v"(term));
#endif
    sum = term;
}

#if defined(__AVX2__)
using WordHalves = uint16_t __attribute__((vector_size(4 * kLanes)));

// The dot product of each pair of unsigned `weights` and signed `values`.
ALWAYS_INLINE WordHalves dot_bytes(Ints weights, Ints values) {
    return WordHalves(dot_byte_pairs(weights, values));
}

ALWAYS_INLINE Bits add_halves(WordHalves pairs) { return Bits(dot_pairs(Ints(pairs), Ints{} + 0x10001)); }

// Whether a block's even values, or its odd ones, could overflow a 16-bit sum.
ALWAYS_INLINE bool overflows(__m128i values) {
    __m128i totals = _mm_packus_epi16(values, _mm_sub_epi16(_mm_setzero_si128(), values));
    totals = _mm_adds_epu8(totals, _mm_srli_epi64(totals, 32));
    totals = _mm_adds_epu8(totals, _mm_srli_epi64(totals, 16));
    return _mm_movemask_epi8(totals) & 0x0303;
}

ALWAYS_INLINE void store_bytes(__m128i values, int8_t* to, int count) {
    const __m128i bytes =
        _mm_shuffle_epi8(_mm_packs_epi16(values, values), _mm_set_epi64x(0, 0x0705060403010200));
    __builtin_memcpy(to, &bytes, count);
}

// Takes out of a line's values as much as one multiply can add without overflow.
ALWAYS_INLINE __m128i peel(__m128i& line) {
    const __m128i part =
        overflows(line) ? _mm_max_epi16(_mm_min_epi16(line, _mm_set1_epi16(64)), _mm_set1_epi16(-64)) : line;
    line = _mm_sub_epi16(line, part);
    return part;
}

bool split_into_bytes(SplitRow& row, int64_t depth) {
    const int16_t* values = row.values(depth);
    int8_t* bytes = row.bytes();
    Outlier* outliers = row.outliers(depth);
    int32_t count = 0;
    for (int64_t k = 0; k < depth; k += kDepthBlock) {
        __m128i block = _mm_loadu_si128(reinterpret_cast<const __m128i*>(values + k));
        if (overflows(block)) {
            __m128i lines[] = {_mm_move_epi64(block), _mm_srli_si128(block, 8)};
            block = peel(lines[0]);
            for (int line = 0; line < 2; ++line)
                for (; _mm_cvtsi128_si64(lines[line]) != 0; ++count) {
                    if (count == depth / kDepthBlock) return false;
                    outliers[count].offset = int32_t(k * kPanelWidth + line * kLineBytes);
                    store_bytes(peel(lines[line]), outliers[count].values, kLineDepth);
                }
        }
        store_bytes(block, bytes + k, kDepthBlock);
    }
    row.outlier_count = count;
    return true;
}

template <int kMR, int kNV>
ALWAYS_INLINE void multiply_bytes(const SplitRow* (&rows)[kMR], int64_t depth, const Tile& tile,
                                  Bits (&sums)[kMR][kNV]) {
    Streams<kNV, 2 * kLineBytes> streams(tile);
    for (int64_t k = 0; k < depth; k += kDepthBlock, streams.advance()) {
        streams.fetch_ahead();
        Ints weights[2][kNV];
        for_tile<2, kNV>(TILE_BODY(line, v) { weights[line][v] = streams.words(v, line * kLineBytes); });
        for_tile<kMR, kNV>(TILE_BODY(r, v) {
            add(add_halves(dot_bytes(weights[0][v], splat_word(rows[r]->bytes() + k)) +
                           dot_bytes(weights[1][v], splat_word(rows[r]->bytes() + k + kLineDepth))),
                sums[r][v]);
        });
    }
    const Streams<kNV, 0> start(tile);
#pragma GCC unroll 16
    for (int r = 0; r < kMR; ++r)
        for (const Outlier *next = rows[r]->outliers(depth), *end = next + rows[r]->outlier_count; next < end;
             ++next)
            for_tile<1, kNV>(TILE_BODY(, v) {
                sums[r][v] += add_halves(dot_bytes(start.words(v, next->offset), splat_word(next->values)));
            });
}
#else
bool split_into_bytes(SplitRow&, int64_t) { return false; }
#endif

template <int kMR, int kNV>
ALWAYS_INLINE void multiply_int16(const SplitRow* (&rows)[kMR], int64_t depth, const Tile& tile,
                                  Bits (&sums)[kMR][kNV]) {
    Streams<kNV, kLineBytes> streams(tile);
    for (int64_t k = 0; k < depth; k += kLineDepth, streams.advance()) {
        streams.fetch_ahead();
#pragma GCC unroll 2
        for (int pair = 0; pair < 2; ++pair) {
            Ints weights[kNV];
            for_tile<1, kNV>(TILE_BODY(, v) {
                using Pairs = uint16_t __attribute__((vector_size(4 * kLanes)));
                const Pairs words = Pairs(streams.words(v, 0));
                weights[v] = Ints(pair ? words >> 8 : words & 0xff);
            });
            for_tile<kMR, kNV>(TILE_BODY(r, v) {
                add(Bits(dot_pairs(splat_word(rows[r]->values(depth) + k + 2 * pair), weights[v])),
                    sums[r][v]);
            });
        }
    }
}

struct SplitBytes {
    static int64_t panel_bytes(int64_t depth) { return padded(depth, kDepthBlock) * kPanelWidth; }

    static void pack(const Weights& weights, void* panel) {
        auto* bytes = static_cast<uint8_t*>(panel);
        for_weights<uint8_t>(weights, kDepthBlock, [=](int64_t k, int column, uint8_t weight) {
            bytes[k / kLineDepth * kLineBytes + column * kLineDepth + k % 2 * 2 + k / 2 % 2] =
                weight ^ kWeightOffset;
        });
    }

    static RowScale quantize_row(const FloatRow& in, void* out) {
        SplitRow& row = *static_cast<SplitRow*>(out);
        const int64_t count = in.depth, depth = padded(count, kDepthBlock);
        const Quantizer quantizer(in);
        int16_t* values = row.values(depth);
        Ints totals{};
        for_vectors(
            count, VECTOR_BODY(i, lanes) {
                const Ints whole = quantizer.quantized(i, lanes);
                totals += whole;
                store(shorten(whole), values + i, lanes);
            });
        for (int64_t k = count; k < depth; ++k) values[k] = 0;
        row.sum = 0;
        for (int lane = 0; lane < kLanes; ++lane) row.sum += totals[lane];
        row.has_bytes = split_into_bytes(row, depth);
        return {quantizer.scale(), 0};
    }

    template <int kMR, int kNV>
    static void sum(const Product& product, const Tile& tile) {
        const int64_t depth = padded(product.depth, kDepthBlock);
        const SplitRow* rows[kMR];
        find_rows(product, tile, rows);
        // Unsigned, since with the weights' offset a sum may wrap on its way.
        Bits sums[kMR][kNV];
        bool as_bytes = true;
        for_tile<kMR, kNV>(TILE_BODY(r, v) {
            sums[r][v] = Bits{} - kWeightOffset * uint32_t(rows[r]->sum);
            as_bytes &= rows[r]->has_bytes;
        });
#if defined(__AVX2__)
        if (as_bytes) multiply_bytes(rows, depth, tile, sums);
#endif
        if (!as_bytes) multiply_int16(rows, depth, tile, sums);
        store_sums(sums, tile);
    }
};

constexpr ProductKernel kSplitBytes = {
    .format = "hybrid",
    .weights = DType::Int8,
    .rows = DType::Int32,
    .panel_bytes = SplitBytes::panel_bytes,
    .pack = SplitBytes::pack,
    .row_bytes = SplitRow::size,
    .quantize_row = SplitBytes::quantize_row,
#if defined(__AVX512F__)
    .tiles = {tiles<SplitBytes, 1, 2, 8>(), tiles<SplitBytes, 2, 1, 2, 4, 6, 8, 10>()},
#elif defined(__AVX2__)
    .tiles = {tiles<SplitBytes, 1, 1, 2, 3, 4>()},  // Two lines of weights take four registers.
#elif defined(__aarch64__)
    .tiles = {tiles<SplitBytes, 1, 1, 2, 4, 5>()},
#else
    .tiles = {tiles<SplitBytes, 1, 1, 2>()},
#endif
};

}  // namespace
}  // namespace narrowcast
