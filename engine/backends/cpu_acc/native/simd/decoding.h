// The loops of a decoder: its norm, its rotary positions, and attention over a paged cache.
#pragma once

#include "simd/rows.h"

namespace narrowcast {
namespace {

void rms_norm(const float* in, const float* scale, float epsilon, float* out, int64_t count) {
    Vec squares{};
    for_vectors(count, VECTOR_BODY(i, lanes) { squares += load(in + i, lanes) * load(in + i, lanes); });
    const float factor = 1 / __builtin_sqrtf(sum_of_lanes(squares) / float(count) + epsilon);
    for_vectors(
        count, VECTOR_BODY(i, lanes) {
            store(load(in + i, lanes) * factor * load(scale + i, lanes), out + i, lanes);
        });
}

void rotate(const float* in, const float* cosines, const float* sines, float* out, int64_t half) {
    for_vectors(
        half, VECTOR_BODY(i, lanes) {
            const int64_t j = i + half;
            const Vec low = load(in + i, lanes), high = load(in + j, lanes);
            store(low * load(cosines + i, lanes) - high * load(sines + i, lanes), out + i, lanes);
            store(high * load(cosines + j, lanes) + low * load(sines + j, lanes), out + j, lanes);
        });
}

constexpr int kCachedVectors = kRegisters == 32 ? 4 : 2;

// sums[r][column + c] += left[r][k] * right[k][column + c], in the order of k. Scores and mixing are both
// this.
struct CachedProduct {
    const float* const* left;
    int64_t first, end;
    const char* right;
    int64_t stride;     // In elements.
    const char* ahead;  // Laid out as `right`, and prefetched at its pace.
    float* const* sums;
    int64_t offset;  // Of column 0 in each row of sums.
    bool adds;       // Otherwise the sums start from zero.
};

template <class Format, int kRows, int kWidth>
void cached_tile(const CachedProduct& product, int64_t column) {
    using Stored = typename Format::Stored;
    const auto place = [&](int r, int v) { return product.sums[r] + product.offset + column + v * kLanes; };
    const float* left[kRows];
    Vec sums[kRows][kWidth];
    for_tile<kRows, 1>(TILE_BODY(r, ) { left[r] = product.left[r]; });
    for_tile<kRows, kWidth>(TILE_BODY(r, v) { sums[r][v] = product.adds ? load(place(r, v)) : Vec{}; });
    const int64_t stride = product.stride, lead = product.ahead - product.right;
    const Stored* line = reinterpret_cast<const Stored*>(product.right) + product.first * stride + column;
    for (int64_t k = product.first, end = product.end; k < end; ++k, line += stride) {
        for_tile<(kWidth * kLanes * sizeof(Stored) + 63) / 64, 1>(TILE_BODY(part, ) {
            __builtin_prefetch(reinterpret_cast<const char*>(line) + lead + 64 * part, 0, 2);
        });
        Vec right[kWidth];
        for_tile<1, kWidth>(
            TILE_BODY(, v) { right[v] = Format::widen(load<typename Format::Packed>(line + v * kLanes)); });
        for_tile<kRows, kWidth>(TILE_BODY(r, v) {
            Vec sum = sums[r][v];
            multiply_add(splat(left[r][k]), right[v], sum);
            sums[r][v] = sum;
        });
    }
    for_tile<kRows, kWidth>(TILE_BODY(r, v) { store(sums[r][v], place(r, v)); });
}

template <class Format, int kRows>
void multiply_cached(const CachedProduct& product, int64_t columns) {
    int64_t column = 0;
    for (; column + kCachedVectors * kLanes <= columns; column += kCachedVectors * kLanes)
        cached_tile<Format, kRows, kCachedVectors>(product, column);
    for (; column < columns; column += kLanes) cached_tile<Format, kRows, 1>(product, column);
}

// Turns the scores of [first, end) into weights, and those of the rest of [low, high) into zeros.
void weigh_cached(float* scores, int64_t low, int64_t first, int64_t end, int64_t high, float scale,
                  Gathered& out) {
    Ints lane;
    for (int i = 0; i < kLanes; ++i) lane[i] = i;
    // A page's unused keys hold anything at all, so they are replaced and not just pushed down.
    const auto is_seen = [&](int64_t at) {
        return (lane >= int32_t(first - at)) & (lane < int32_t(end - at));
    };
    Vec peaks = splat(-kInfinity), total{};
    for (int64_t at = low; at < high; at += kLanes) {
        const Vec scaled = is_seen(at) ? load(scores + at) * scale : splat(-kInfinity);
        store(scaled, scores + at);
        peaks = at_least(peaks, scaled);
    }
    out.peak = largest_lane(peaks);
    for (int64_t at = low; at < high; at += kLanes) {
        const Vec weights = is_seen(at) ? exponential_of_negative(load(scores + at) - out.peak) : Vec{};
        store(weights, scores + at);
        total += weights;
    }
    out.total = sum_of_lanes(total);
}

void attend_cached(const CachedSpan& span, Gathered* out) {
    const auto multiply = with_format(span.dtype, [&]<class Format>(Format) {
        using Multiply = void (*)(const CachedProduct&, int64_t);
        constexpr Multiply kByRows[] = {multiply_cached<Format, 1>, multiply_cached<Format, 2>,
                                        multiply_cached<Format, 3>, multiply_cached<Format, 4>,
                                        multiply_cached<Format, 5>, multiply_cached<Format, 6>};
        return kByRows[span.queries - 1];
    });
    alignas(64) float scores[kMostCachedQueries][kSpanTokens];
    float *rows[kMostCachedQueries], *mixed[kMostCachedQueries];
    int64_t first = kSpanTokens, end = 0;
    for (int r = 0; r < span.queries; ++r) {
        rows[r] = scores[r], mixed[r] = out[r].mixed;
        first = span.first[r] < first ? span.first[r] : first;
        end = span.end[r] > end ? span.end[r] : end;
    }
    const int64_t first_page = first / kPageTokens, last_page = (end - 1) / kPageTokens;
    const int64_t low = first / kLanes * kLanes, high = (end + kLanes - 1) / kLanes * kLanes;
    const int64_t key_bytes = span.depth * kPageTokens * (span.dtype == DType::Float32 ? 4 : 2);

    for (int64_t page = first_page; page <= last_page; ++page) {
        const char* keys = span.pages[page];
        const char* next = page < last_page ? span.pages[page + 1] : span.pages[first_page] + key_bytes;
        multiply({span.query, 0, span.depth, keys, kPageTokens, span.is_cold ? next : keys, rows,
                  page * kPageTokens, false},
                 kPageTokens);
    }
    for (int r = 0; r < span.queries; ++r)
        weigh_cached(scores[r], low, span.first[r], span.end[r], high, span.scale, out[r]);
    for (int64_t page = first_page; page <= last_page; ++page) {
        const int64_t start = page * kPageTokens;
        const char* values = span.pages[page] + key_bytes;
        const char* next = page < last_page ? span.pages[page + 1] + key_bytes : span.following;
        for (int r = 0; r < span.queries; ++r) rows[r] = scores[r] + start;
        multiply({rows, page == first_page ? first - start : 0, page == last_page ? end - start : kPageTokens,
                  values, span.width, span.is_cold && next ? next : values, mixed, 0, page > first_page},
                 span.width);
    }
}

}  // namespace
}  // namespace narrowcast
