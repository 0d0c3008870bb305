// The product with int8 weights. Its sums are exact, by either of two ways.
//
// The plain way widens the weights and multiplies int16 pairs. x86 also multiplies unsigned by signed bytes,
// twice as many at once, but into 16 bits. Weights are stored as 0 to 255, so a sum of such products fits
// whenever the positive steps in it total under 128, and the negative ones too. A row is scaled by its
// largest element, so nearly all groups of four steps pass. `split_into_bytes` moves what does not into a
// short list of outliers, which are multiplied on their own. A row with too many takes the plain way.
#pragma once

#include "simd/tiles.h"

namespace narrowcast {
namespace {

// A line holds four depths of each column, in the order 0, 2, 1, 3.
constexpr int kLineDepth = 4, kLineBytes = kLineDepth * kPanelWidth;
constexpr uint32_t kWeightOffset = 128;

template <class T>
ALWAYS_INLINE Ints splat_word(const T* from) {
    float word;  // Whatever its bits: broadcasting a float takes the load unit alone.
    __builtin_memcpy(&word, from, sizeof word);
#if defined(__AVX512F__)
    return Ints(_mm512_set1_ps(word));
#elif defined(__AVX2__)
    return Ints(_mm256_set1_ps(word));
#else
    return Ints{} + __builtin_bit_cast(int32_t, word);
#endif
}

#if defined(__AVX2__)
using WordHalves = uint16_t __attribute__((vector_size(4 * kLanes)));

// The dot product of each pair of unsigned `weights` and signed `steps`.
ALWAYS_INLINE WordHalves dot_bytes(Ints weights, Ints steps) {
#if defined(__AVX512F__)
    return WordHalves(_mm512_maddubs_epi16(__m512i(weights), __m512i(steps)));
#else
    return WordHalves(_mm256_maddubs_epi16(__m256i(weights), __m256i(steps)));
#endif
}

ALWAYS_INLINE Bits add_halves(WordHalves pairs) { return Bits(dot_pairs(Ints(pairs), Ints{} + 0x10001)); }

// Whether a block's even steps, or its odd ones, could overflow a 16-bit sum.
ALWAYS_INLINE bool overflows(__m128i steps) {
    __m128i totals = _mm_packus_epi16(steps, _mm_sub_epi16(_mm_setzero_si128(), steps));
    totals = _mm_adds_epu8(totals, _mm_srli_epi64(totals, 32));
    totals = _mm_adds_epu8(totals, _mm_srli_epi64(totals, 16));
    return _mm_movemask_epi8(totals) & 0x0303;
}

ALWAYS_INLINE void store_bytes(__m128i steps, int8_t* to, int count) {
    const __m128i bytes =
        _mm_shuffle_epi8(_mm_packs_epi16(steps, steps), _mm_set_epi64x(0, 0x0705060403010200));
    __builtin_memcpy(to, &bytes, count);
}

// Takes from a line's steps as much as one multiply can.
ALWAYS_INLINE __m128i peel(__m128i& line) {
    const __m128i part =
        overflows(line) ? _mm_max_epi16(_mm_min_epi16(line, _mm_set1_epi16(64)), _mm_set1_epi16(-64)) : line;
    line = _mm_sub_epi16(line, part);
    return part;
}

bool split_into_bytes(QuantizedRow& row, int64_t depth) {
    const int16_t* steps = row.steps;
    int8_t* bytes = row.bytes;
    int32_t count = 0;
    for (int64_t k = 0; k < depth; k += kDepthBlock) {
        __m128i block = _mm_loadu_si128(reinterpret_cast<const __m128i*>(steps + k));
        if (overflows(block)) {
            __m128i lines[] = {_mm_move_epi64(block), _mm_srli_si128(block, 8)};
            block = peel(lines[0]);
            for (int line = 0; line < 2; ++line)
                for (; _mm_cvtsi128_si64(lines[line]) != 0; ++count) {
                    if (count == depth / kDepthBlock) return false;
                    row.outliers[count].offset = int32_t(k * kPanelWidth + line * kLineBytes);
                    store_bytes(peel(lines[line]), row.outliers[count].steps, kLineDepth);
                }
        }
        store_bytes(block, bytes + k, kDepthBlock);
    }
    row.outlier_count = count;
    return true;
}

template <int kRows>
ALWAYS_INLINE void multiply_bytes(const QuantizedRow* rows, int64_t depth, const char* panel, Lookahead ahead,
                                  Bits (&sums)[kRows][kVectors]) {
    const int8_t* bytes[kRows];
    for (int r = 0; r < kRows; ++r) bytes[r] = rows[r].bytes;
    for (int64_t k = 0; k < depth; k += kDepthBlock) {
        ahead.fetch<2 * kLineBytes>();
        Ints weights[2][kVectors];
        for_tile<2>(TILE_BODY(line, v) {
            weights[line][v] = load<Ints>(panel + k * kPanelWidth + line * kLineBytes + v * sizeof(Ints));
        });
        for_tile<kRows>(TILE_BODY(r, v) {
            add(add_halves(dot_bytes(weights[0][v], splat_word(bytes[r] + k)) +
                           dot_bytes(weights[1][v], splat_word(bytes[r] + k + kLineDepth))),
                sums[r][v]);
        });
    }
#pragma GCC unroll 16
    for (int r = 0; r < kRows; ++r)
        for (const Outlier *next = rows[r].outliers, *end = next + rows[r].outlier_count; next < end; ++next)
            for (int v = 0; v < kVectors; ++v)
                sums[r][v] += add_halves(
                    dot_bytes(load<Ints>(panel + next->offset + v * sizeof(Ints)), splat_word(next->steps)));
}
#else
bool split_into_bytes(QuantizedRow&, int64_t) { return false; }
#endif

template <int kRows>
ALWAYS_INLINE void multiply_steps(const QuantizedRow* rows, int64_t depth, const char* panel, Lookahead ahead,
                                  Bits (&sums)[kRows][kVectors]) {
    const int16_t* steps[kRows];
    for (int r = 0; r < kRows; ++r) steps[r] = rows[r].steps;
    for (int64_t block = 0; block < depth; block += kDepthBlock) {
        ahead.fetch<2 * kLineBytes>();
#pragma GCC unroll 4
        for (int pair = 0; pair < kDepthBlock / 2; ++pair) {
            const char* line = panel + block * kPanelWidth + pair / 2 * kLineBytes;
            Ints weights[kVectors];
            for (int v = 0; v < kVectors; ++v) {
                using Pairs = uint16_t __attribute__((vector_size(4 * kLanes)));
                const Pairs words = load<Pairs>(line + v * sizeof(Ints));
                weights[v] = Ints(pair % 2 ? words >> 8 : words & 0xff);
            }
            for_tile<kRows>(TILE_BODY(r, v) {
                add(Bits(dot_pairs(splat_word(steps[r] + block + 2 * pair), weights[v])), sums[r][v]);
            });
        }
    }
}

struct IntegerTiles {
#if defined(__AVX2__) && !defined(__AVX512F__)
    static constexpr int kMostRows = 4;  // Two lines of weights take four registers.
#else
    static constexpr int kMostRows = kTileRows;
#endif
    static constexpr int kBytesPerDepth = kPanelWidth;
    static constexpr int kDepthPerStep = kDepthBlock;

    template <int kRows>
    static __attribute__((noinline)) void accumulate(const Product& product, int64_t first_row,
                                                     const char* panel, const Lookahead& ahead, float* tile) {
        const QuantizedRow* rows = product.quantized + first_row;
        // Unsigned, since with the weights' offset a sum may wrap on its way.
        Bits sums[kRows][kVectors];
        bool as_bytes = true;
        for_tile<kRows>(TILE_BODY(r, v) {
            sums[r][v] = Bits{} - kWeightOffset * uint32_t(rows[r].sum);
            as_bytes &= rows[r].has_bytes;
        });
#if defined(__AVX2__)
        if (as_bytes) multiply_bytes(rows, product.depth, panel, ahead, sums);
#endif
        if (!as_bytes) multiply_steps(rows, product.depth, panel, ahead, sums);
        for_tile<kRows>(TILE_BODY(r, v) {
            store(__builtin_convertvector(Ints(sums[r][v]), Vec), tile + r * kPanelWidth + v * kLanes);
        });
    }
};

float quantize(const float* in, bool asymmetric, QuantizedRow& out, int64_t count) {
    constexpr float kRounder = 0x1.8p23f;  // Adding it rounds to even and leaves the integer in the low bits.
    // Floats of one sign order as their bits do, with infinity and NaN last.
    Ints most_positive{};
    Bits most_negative = Bits(-Vec{});
    for_vectors(
        count, VECTOR_BODY(i, lanes) {
            const Bits x = load<Bits>(in + i, lanes);
            most_positive = Ints(x) > most_positive ? Ints(x) : most_positive;
            most_negative = x > most_negative ? x : most_negative;
        });
    const Vec above = Vec(most_positive), below = magnitude(Vec(most_negative));
    const bool is_finite = !any_lane(~((above < kInfinity) & (below < kInfinity)));
    const float high = largest_lane(above), low = largest_lane(below);
    const float scale = asymmetric ? (high + low) / 255.0f : (high > low ? high : low) / 127.0f;
    const int64_t written = is_finite && scale != 0 ? count : 0;
    const float lowest = asymmetric ? (kRounder - low / scale) - kRounder : -127.0f;
    const float highest = asymmetric ? lowest + 255.0f : 127.0f;
    int16_t* steps = out.steps;
    Ints totals{};
    for_vectors(
        written, VECTOR_BODY(i, lanes) {
            const Vec exact = at_most(at_least(load(in + i, lanes) / scale, splat(lowest)), splat(highest));
            const Ints whole = Ints(exact + kRounder) - Ints(splat(kRounder));
            totals += whole;
            store(shorten(whole), steps + i, lanes);
        });
    const int64_t padded = (count + kDepthBlock - 1) / kDepthBlock * kDepthBlock;
    __builtin_memset(steps + written, 0, (padded - written) * sizeof(int16_t));
    out.sum = 0;
    for (int lane = 0; lane < kLanes; ++lane) out.sum += totals[lane];
    out.has_bytes = split_into_bytes(out, padded);
    return is_finite ? scale : __builtin_nanf("");
}

}  // namespace
}  // namespace narrowcast
