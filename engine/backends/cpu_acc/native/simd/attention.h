// One head of attention, a block of queries at a time, so that scores never leave the cache.
//
// Scores lie as [key, query]: each query has a lane, so softmax needs no work across lanes, and keys and
// values need no transposing. Every sum is one chain in the order of the keys, which keeps a query's bits
// the same whatever its neighbours, and however many hidden keys follow.
#pragma once

#include "simd/attention_blocks.h"

namespace narrowcast {
namespace {

KeySpan key_span(const float* mask, int64_t keys) {
    constexpr float kHidden = -1e30f, kVisible = -1e20f;
    int64_t clear = 0, end = keys;
    while (clear + kLanes <= keys && !any_lane(load(mask + clear) != 0.0f)) clear += kLanes;
    while (clear < keys && mask[clear] == 0) ++clear;
    while (end >= kLanes && !any_lane(~(load(mask + end - kLanes) <= kHidden))) end -= kLanes;
    while (end > 0 && mask[end - 1] <= kHidden) --end;
    // If the whole row is pushed down, it is the differences that count.
    return {clear, end > 0 && mask[end - 1] > kVisible ? end : keys};
}

// A tile of keys from `first` on. Inlined, GCC spills it.
template <int kWidth>
__attribute__((noinline)) void score(const Head& head, const float* queries, FloatRows keys, int64_t first,
                                     KeySpan span, float* scores, Vec* peaks) {
    const float* rows[kScoredKeys];
    for_tile<kScoredKeys, 1>(
        TILE_BODY(r, ) { rows[r] = keys.data + lesser(first + r, span.end - 1) * keys.stride; });
    Vec sums[kScoredKeys][kWidth] = {};
    for (int64_t k = 0; k < head.depth; ++k, queries += kQueries)
        for_tile<kScoredKeys, kWidth>(
            TILE_BODY(r, v) { multiply_add(splat(rows[r][k]), load(queries + v * kLanes), sums[r][v]); });
    const Vec scale = splat(head.scale);
    store_scores<kScoredKeys, kWidth>(first, span, scores, peaks,
                                      [&](int r, int v, Vec& score) __attribute__((always_inline)) {
                                          multiply_add(sums[r][v], scale, score);
                                      });
}

// Leaves unnormalised weights in `scores`, and gives each query's sum of them.
template <int kWidth>
void weigh(const Head& head, const float* queries, FloatRows keys, KeySpan span, float* scores,
           float* totals) {
    Vec peaks[kWidth], total[kWidth] = {};
    for (Vec& peak : peaks) peak = splat(-kInfinity);
    for (int64_t first = 0; first < span.end; first += kScoredKeys)
        score<kWidth>(head, queries, keys, first, span, scores, peaks);
    for (int64_t key = 0; key < span.end; ++key)
        for_tile<1, kWidth>(TILE_BODY(, v) {
            float* place = scores + key * kQueries + v * kLanes;
            const Vec weight = exponential_of_negative(load(place) - peaks[v]);
            store(weight, place);
            total[v] += weight;
        });
    for_tile<1, kWidth>(TILE_BODY(, v) { store(total[v], totals + v * kLanes); });
}

template <int kWidth>
void mix(const float* weights, FloatRows values, int64_t keys, float* out, int64_t stride) {
    Vec sums[kMixedQueries][kWidth] = {};
    for (int64_t key = 0; key < keys; ++key, weights += kQueries, values.data += values.stride) {
        Vec value[kWidth];
        for_tile<1, kWidth>(TILE_BODY(, v) { value[v] = load(values.data + v * kLanes); });
        for_tile<kMixedQueries, kWidth>(
            TILE_BODY(r, v) { multiply_add(splat(weights[r]), value[v], sums[r][v]); });
    }
    for_tile<kMixedQueries, kWidth>(TILE_BODY(r, v) { store(sums[r][v], out + r * stride + v * kLanes); });
}

bool attend(const Head& head, int64_t piece, int64_t pieces, float* scratch) {
    const int64_t depth = whole_vectors(head.depth), width = whole_vectors(head.width);
    float *const queries = scratch, *const mixed = queries + depth * kQueries,
                 *const copies = mixed + width * kQueries;
    float* const scores = copies + head.keys * (depth + width);
    const int64_t seen = span_of_block(head, 0, head.queries).end;
    prefetch_head(head, seen);
    const FloatRows keys = as_floats(head.key, seen, head.depth, head.queries <= kQueries, copies);
    const FloatRows values =
        as_floats(head.value, seen, head.width, head.queries <= kMixedQueries, copies + head.keys * depth);

    bool overflowed = false;
    // Pieces take turns with the blocks, since under a causal mask the later ones cost more.
    for (int64_t first = piece * kQueries; first < head.queries; first += pieces * kQueries) {
        const int64_t count = lesser(kQueries, head.queries - first);
        const KeySpan span = span_of_block(head, first, count);
        to_lanes(head.query, first, count, 0, head.depth, queries);
        to_lanes(head.mask, first, count, span.clear, span.end, scores);
        prefetch_after_block(head, first, count, pieces);
        // A last tile of queries may reach past the vectors that hold any.
        const int64_t lanes = (count + kMixedQueries - 1) / kMixedQueries * kMixedQueries;
        for (int64_t key = 0; lanes > whole_vectors(count) && key < span.end; ++key)
            store(Vec{}, scores + key * kQueries + whole_vectors(count));
        float factors[kQueries] = {};
        (count > 2 * kLanes ? weigh<3>
         : count > kLanes   ? weigh<2>
                            : weigh<1>)(head, queries, keys, span, scores, factors);
        for (int64_t query = 0; query < count; ++query) {
            // The sum is NaN for a row that is masked whole with -inf, and zero without keys.
            const float total = factors[query];
            const bool is_empty = total == 0 || (head.zeroes_nan && total != total);
            for (int64_t key = 0; is_empty && key < span.end; ++key) scores[key * kQueries + query] = 0;
            factors[query] = is_empty ? 1 : 1 / total;
        }

        for (int64_t query = 0; query < count; query += kMixedQueries) {
            const int64_t rows = lesser(kMixedQueries, count - query);
            const int64_t weighed = span_of_block(head, first + query, rows).end;
            for (int64_t column = 0; column < width; column += 2 * kLanes)
                (column + kLanes < width ? mix<2> : mix<1>)(scores + query,
                                                            {values.data + column, values.stride}, weighed,
                                                            mixed + query * width + column, width);
        }
        overflowed |= write_answers(head, first, count, mixed, factors);
    }
    return overflowed;
}

}  // namespace
}  // namespace narrowcast
