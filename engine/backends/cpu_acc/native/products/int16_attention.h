// Attention whose two products multiply pairs of int16. docs/internals/int8.md has the arithmetic.
//
// Each query, key and value has a scale of its own, and a value's scale goes into its weights. So a hidden
// key changes nothing. Scores lie as [key, query], as in simd/attention.h. A 32-bit word holds:
//     of a query or a key:          columns c and c + half the depth
//     of the values or the weights: keys 2k and 2k + 1
#pragma once

#include "product_kernel.h"
#include "simd/attention_blocks.h"

namespace narrowcast {
namespace {

// Weights are rounded and summed for this many keys at a time, so that a long text's small ones survive.
constexpr int64_t kWeighedKeys = 512;
// The most steps of a value, of a weight, and of all those weights together.
constexpr float kValueSteps = 4095, kWeightSteps = 32767, kAllWeightSteps = 520000;
static_assert(double(kValueSteps) * (kAllWeightSteps + kWeighedKeys) < 0x1p31, "sums must fit in int32");
// Anything smaller takes the scale of this, whose reciprocal does not overflow.
constexpr float kLeastPeak = 1e-30f;
constexpr int kMeasuredRows = kLanes < 8 ? kLanes : 8;

// Rounds both products to int16. Adding kRounder leaves the nearest integer in the low bits.
ALWAYS_INLINE Bits pair_up(Vec low, Vec low_factor, Vec high, Vec high_factor) {
    constexpr float kRounder = 0x1.8p23f;
    return (Bits(low * low_factor + kRounder) & 0xffff) | Bits(high * high_factor + kRounder) << 16;
}

ALWAYS_INLINE Ints larger(Ints a, Ints b) { return a > b ? a : b; }

// The larger of each two neighbouring lanes: those of `left`, and then those of `right`.
ALWAYS_INLINE Ints larger_neighbours(Ints left, Ints right) {
#if defined(__AVX512F__)
    const Ints even = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
    return larger(Ints(_mm512_permutex2var_epi32(__m512i(left), __m512i(even), __m512i(right))),
                  Ints(_mm512_permutex2var_epi32(__m512i(left), __m512i(even + 1), __m512i(right))));
#elif defined(__AVX2__)
    const Ints by_halves = larger(Ints(_mm256_shuffle_ps(Vec(left), Vec(right), 0x88)),
                                  Ints(_mm256_shuffle_ps(Vec(left), Vec(right), 0xdd)));
    return Ints(_mm256_permute4x64_epi64(__m256i(by_halves), 0xd8));
#else
    return larger(Ints{left[0], left[2], right[0], right[2]}, Ints{left[1], left[3], right[1], right[3]});
#endif
}

// Lane i is the largest magnitude in row i. It is not finite if any value is not.
ALWAYS_INLINE Vec peaks_of(FloatRows from, int64_t rows, int64_t length) {
    // As integers, magnitudes keep their order, and NaN is the largest.
    Ints sizes[kMeasuredRows] = {};
    for (int64_t column = 0; column < length; column += kLanes) {
        const float* values = from.data + column;
        for_tile<kMeasuredRows, 1>(TILE_BODY(i, ) {
            sizes[i] = larger(sizes[i], Ints(magnitude(load(values))));
            values += i + 1 < rows ? from.stride : 0;
        });
    }
#pragma GCC unroll 4
    for (int count = kMeasuredRows / 2; count > 0; count /= 2)
#pragma GCC unroll 4
        for (int i = 0; i < count; ++i) sizes[i] = larger_neighbours(sizes[2 * i], sizes[2 * i + 1]);
    return Vec(kLanes > kMeasuredRows ? larger_neighbours(sizes[0], sizes[0]) : sizes[0]);
}

// Rounded rows. One of `steps` steps stands for its row's peak, which is NaN if a value was not finite.
struct Rounded {
    float* words;
    int64_t stride;
    float* peaks;  // With room for a vector more.
    float steps;
};

// Writes the peaks, and calls body(first, count, floats, factors) for a few rows at a time.
ALWAYS_INLINE void for_measured(const Rows from, int64_t rows, int64_t length, Rounded to, float* spare,
                                auto body) {
    for (int64_t first = 0; first < rows; first += kMeasuredRows) {
        const int64_t count = lesser(kMeasuredRows, rows - first);
        const FloatRows floats = as_floats(rows_from(from, first), count, length, true, spare);
        prefetch_rows(from, first + kRowsAhead, lesser(first + kRowsAhead + count, rows), length);
        const Vec peaks = peaks_of(floats, count, length);
        store(peaks + (peaks - peaks), to.peaks + first);
        float factors[kLanes];
        store(to.steps / at_least(peaks, splat(kLeastPeak)), factors);
        body(first, count, floats, factors);
    }
}

// Queries or keys. An odd depth ends in one of the zeros that as_floats adds.
ALWAYS_INLINE void pair_columns(const Rows& from, int64_t rows, int64_t depth, Rounded to, float* spare) {
    const int64_t half = (depth + 1) / 2;
    for_measured(from, rows, depth, to, spare,
                 [=](int64_t first, int64_t count, FloatRows floats, auto factors) {
                     for_vectors(
                         half, VECTOR_BODY(column, lanes) {
                             for (int64_t row = 0; row < count; ++row) {
                                 const float* low = floats.data + row * floats.stride + column;
                                 const Vec factor = splat(factors[row]);
                                 store(pair_up(load(low, lanes), factor, load(low + half, lanes), factor),
                                       to.words + (first + row) * to.stride + column);
                             }
                         });
                 });
}

// Values. An odd last one is repeated, and meets a weight of zero.
ALWAYS_INLINE void pair_rows(const Rows& from, int64_t rows, int64_t width, Rounded to, float* spare) {
    for_measured(from, rows, width, to, spare,
                 [=](int64_t first, int64_t count, FloatRows floats, auto factors) {
                     for (int64_t low = 0; low < count; low += 2) {
                         const int64_t high = lesser(low + 1, count - 1);
                         const Vec low_factor = splat(factors[low]), high_factor = splat(factors[high]);
                         for (int64_t column = 0; column < width; column += kLanes)
                             store(pair_up(load(floats.data + low * floats.stride + column), low_factor,
                                           load(floats.data + high * floats.stride + column), high_factor),
                                   to.words + (first + low) / 2 * to.stride + column);
                     }
                 });
}

// e^x for x <= 0, within 1e-4. What weighs next to nothing is zero, since subnormals are slow to multiply.
ALWAYS_INLINE Vec rough_exponential(Vec x) {
    constexpr float kLog2E = 1.44269504f, kRounder = 0x1.8p23f + 127;  // With the bias of an exponent.
    const Vec shifted = x * kLog2E + kRounder, rest = x * kLog2E - (shifted - kRounder);
    const Vec mantissa = polynomial(rest, 0.0551716691f, 0.242611122f, 0.693260985f, 0.999928074f);
    return x < -50.0f ? Vec{} : mantissa * Vec(Bits(shifted) << 23);
}

// Turns the scores of `count` keys into pairs of weights, in place, and gives each query's step.
template <int kWidth>
void round_weights(float* scores, int64_t count, const float* value_peaks, const Vec* peaks, Vec* totals,
                   float* steps) {
    Vec peak[kWidth], total[kWidth], largest[kWidth] = {}, all[kWidth] = {}, factors[kWidth];
    for_tile<1, kWidth>(TILE_BODY(, v) { peak[v] = peaks[v], total[v] = totals[v]; });
    for (int64_t key = 0; key < count; ++key)
        for_tile<1, kWidth>(TILE_BODY(, v) {
            float* place = scores + key * kQueries + v * kLanes;
            const Vec weight = rough_exponential(load(place) - peak[v]), scaled = weight * value_peaks[key];
            store(scaled, place);
            total[v] += weight;
            all[v] += scaled;
            largest[v] = at_least(largest[v], scaled);
        });
    for_tile<1, kWidth>(TILE_BODY(, v) {
        const Vec top =
            at_least(all[v] * (kWeightSteps / kAllWeightSteps), at_least(largest[v], splat(kLeastPeak)));
        factors[v] = kWeightSteps / top;
        store(top * (1 / (kWeightSteps * kValueSteps)), steps + v * kLanes);
        totals[v] = total[v];
        if (count % 2) store(Vec{}, scores + count * kQueries + v * kLanes);
    });
    for (int64_t key = 0; key < count; key += 2)
        for_tile<1, kWidth>(TILE_BODY(, v) {
            const float* low = scores + key * kQueries + v * kLanes;
            store(pair_up(load(low), factors[v], load(low + kQueries), factors[v]),
                  scores + key / 2 * kQueries + v * kLanes);
        });
}

// Pairs::add(left, right, sum) adds each lane's two products. A tile scores Pairs::kKeys keys.
template <class Pairs>
class Int16Attention {
  public:
    static bool attend(const Head& head, int64_t piece, int64_t pieces, float* scratch) {
        Int16Attention own(head, scratch);
        bool overflowed = false;
        for (int64_t first = piece * kQueries; first < head.queries; first += pieces * kQueries) {
            const int64_t count = lesser(kQueries, head.queries - first);
            const KeySpan span = span_of_block(head, first, count);
            pair_columns(rows_from(head.query, first), count, head.depth, own.queries_, own.spare_);
            to_lanes({own.queries_.words, DType::Float32, own.queries_.stride}, 0, count, 0, own.half_,
                     own.lanes_);
            to_lanes(head.mask, first, count, span.clear, span.end, own.scores_);
            prefetch_after_block(head, first, count, pieces);
            float factors[kQueries];
            count > 2 * kLanes ? own.attend_block<3>(first, count, span, factors)
            : count > kLanes   ? own.attend_block<2>(first, count, span, factors)
                               : own.attend_block<1>(first, count, span, factors);
            overflowed |= write_answers(head, first, count, own.mixed_, factors);
        }
        return overflowed;
    }

  private:
    // Rounds the keys and values that any query sees.
    Int16Attention(const Head& head, float* scratch) : head_(head), half_((head.depth + 1) / 2) {
        const auto take = [&](int64_t count) { return (scratch += count) - count; };
        const int64_t seen = span_of_block(head, 0, head.queries).end, rows = whole_vectors(seen);
        const int64_t depth = whole_vectors(half_), width = whole_vectors(head.width);
        // The most for which a score fits in int32.
        const float steps = float(int32_t(__builtin_sqrtf(0x1p31f / float(head.depth + 1))) - 1);
        queries_ = {take(kQueries * depth), depth, take(kQueries + kLanes), steps};
        keys_ = {take(rows * depth), depth, take(rows + kLanes), steps};
        values_ = {take(rows / 2 * width), width, take(rows + kLanes), kValueSteps};
        lanes_ = take(depth * kQueries), scores_ = take(rows * kQueries), mixed_ = take(kQueries * width);
        spare_ = scratch;
        prefetch_head(head, seen);
        pair_columns(head.key, seen, head.depth, keys_, spare_);
        pair_rows(head.value, seen, head.width, values_, spare_);
    }

    static ALWAYS_INLINE Ints repeated(const float* word) {
        return Ints{} + *reinterpret_cast<const int32_t*>(word);
    }

    // Leaves a block of queries' answers in `mixed_`, short of the factors that it gives.
    template <int kWidth>
    void attend_block(int64_t first_query, int64_t count, KeySpan span, float* factors) const {
        Vec scales[kWidth], peaks[kWidth], totals[kWidth] = {};
        for_tile<1, kWidth>(TILE_BODY(, v) {
            scales[v] = load(queries_.peaks + v * kLanes) * (head_.scale / (queries_.steps * keys_.steps));
            // Under a finite peak, a row that is masked whole with -inf weighs zero, and not NaN.
            peaks[v] = splat(-__FLT_MAX__);
        });
        for (int64_t key = 0; key < span.end; key += Pairs::kKeys) score<kWidth>(key, span, scales, peaks);
        for (int64_t key = 0; key == 0 || key < span.end; key += kWeighedKeys) {
            const int64_t end = lesser(key + kWeighedKeys, span.end);
            float steps[kQueries] = {};
            round_weights<kWidth>(scores_ + key * kQueries, end - key, values_.peaks + key, peaks, totals,
                                  steps);
            for (int64_t column = 0; column < head_.width; column += 2 * kLanes)
                for (int64_t query = 0; query < count; query += kMixedQueries) {
                    const int64_t rows = lesser(kMixedQueries, count - query);
                    const int64_t weighed = lesser(end, span_of_block(head_, first_query + query, rows).end);
                    column + kLanes < head_.width ? mix<2>(key, weighed, query, column, steps)
                                                  : mix<1>(key, weighed, query, column, steps);
                }
        }
        // Only an empty row is zeroed. A NaN stays, since float32 may have met no more than an infinity.
        const Vec if_empty = splat(head_.zeroes_nan || head_.keys == 0 ? 0 : __builtin_nanf(""));
        for_tile<1, kWidth>(
            TILE_BODY(, v) { store(totals[v] == 0 ? if_empty : 1 / totals[v], factors + v * kLanes); });
    }

    // A tile of keys from `first` on.
    template <int kWidth>
    __attribute__((noinline)) void score(int64_t first, KeySpan span, const Vec* scales, Vec* peaks) const {
        const float* rows[Pairs::kKeys];
        for_tile<Pairs::kKeys, 1>(
            TILE_BODY(r, ) { rows[r] = keys_.words + lesser(first + r, span.end - 1) * keys_.stride; });
        Ints sums[Pairs::kKeys][kWidth] = {};
        const float* lanes = lanes_;
        for (int64_t k = 0; k < half_; ++k, lanes += kQueries)
            for_tile<Pairs::kKeys, kWidth>(TILE_BODY(r, v) {
                Pairs::add(repeated(rows[r] + k), load<Ints>(lanes + v * kLanes), sums[r][v]);
            });
        Vec scale[kWidth];
        for_tile<1, kWidth>(TILE_BODY(, v) { scale[v] = scales[v]; });
        const float* const key_peaks = keys_.peaks + first;
        store_scores<Pairs::kKeys, kWidth>(
            first, span, scores_, peaks, [&](int r, int v, Vec& score) __attribute__((always_inline)) {
                multiply_add(__builtin_convertvector(sums[r][v], Vec) * scale[v], splat(key_peaks[r]), score);
            });
    }

    // Adds the values from key `first` to `end` to a tile of `mixed_`.
    template <int kWidth>
    __attribute__((noinline)) void mix(int64_t first, int64_t end, int64_t query, int64_t column,
                                       const float* steps) const {
        const int64_t stride = values_.stride;
        const float* weights = scores_ + first * kQueries + query;
        const float* values = values_.words + first / 2 * stride + column;
        Ints sums[kMixedQueries][kWidth] = {};
        for (int64_t key = first; key < end; key += 2, weights += kQueries, values += stride)
            for_tile<kMixedQueries, kWidth>(TILE_BODY(r, v) {
                Pairs::add(repeated(weights + r), load<Ints>(values + v * kLanes), sums[r][v]);
            });
        float* const out = mixed_ + query * stride + column;
        for_tile<kMixedQueries, kWidth>(TILE_BODY(r, v) {
            float* place = out + r * stride + v * kLanes;
            Vec sum = first ? load(place) : Vec{};
            // Left alone, GCC fuses this for some rows only, and an answer would depend on its place.
            multiply_add(__builtin_convertvector(sums[r][v], Vec), splat(steps[query + r]), sum);
            store(sum, place);
        });
    }

    const Head& head_;
    const int64_t half_;
    Rounded queries_, keys_, values_;
    float *lanes_, *scores_, *mixed_, *spare_;  // `lanes_` has the queries' words as [column, query].
};

template <class Pairs>
consteval ProductKernel with_attention(ProductKernel kernel) {
    kernel.attend = Int16Attention<Pairs>::attend;
    return kernel;
}

}  // namespace
}  // namespace narrowcast
