// The transforms of the input and the output in Winograd's 3x3 convolution, for patches of kSide x kSide
// pixels. A side of 2 takes 16 multiplications for 36, and a side of 4 takes 36 for 144.
#pragma once

#include "simd/vec.h"

namespace narrowcast {
namespace {

// Along one axis. The points are 0, 1, -1, for the larger patch 2 and -2, and infinity.
ALWAYS_INLINE void mix_inputs(Vec (&x)[4]) {
    const Vec mixed[] = {x[0] - x[2], x[1] + x[2], x[2] - x[1], x[1] - x[3]};
    for_tile<4, 1>(TILE_BODY(i, ) { x[i] = mixed[i]; });
}

ALWAYS_INLINE void mix_inputs(Vec (&x)[6]) {
    const Vec even = x[4] - 4.0f * x[2], odd = x[3] - 4.0f * x[1], far_even = x[4] - x[2],
              far_odd = x[3] - x[1];
    x[0] = 4.0f * (x[0] - x[2]) + far_even;
    x[5] = (x[5] - x[3]) - 4.0f * far_odd;
    x[1] = even + odd;
    x[2] = even - odd;
    x[3] = far_even + 2.0f * far_odd;
    x[4] = far_even - 2.0f * far_odd;
}

// The results are the first two, or four. The fractions are those that `winograd_filters` leaves out.
ALWAYS_INLINE void unmix_sums(Vec (&x)[4]) {
    x[0] += 0.5f * (x[1] + x[2]);
    x[1] = 0.5f * (x[1] - x[2]) - x[3];
}

ALWAYS_INLINE void unmix_sums(Vec (&x)[6]) {
    const Vec even = (x[1] + x[2]) * (-1.0f / 6), odd = (x[1] - x[2]) * (-1.0f / 6);
    const Vec far_even = x[3] + x[4], far_odd = x[3] - x[4];
    x[0] = 0.25f * x[0] + (even + far_even * (1.0f / 24));
    x[1] = odd + far_odd * (1.0f / 12);
    x[2] = even + far_even * (1.0f / 6);
    x[3] = x[5] + (odd + far_odd * (1.0f / 3));
}

template <int kSide>
void transform_inputs(const float* const* given, int64_t patches, int64_t channels, float* out,
                      int64_t plane) {
    constexpr int kSpan = kSide + 2;
    const float* lines[kSpan];  // No store can alias these.
    for_tile<kSpan, 1>(TILE_BODY(y, ) { lines[y] = given[y]; });
    for (int64_t patch = 0; patch < patches; ++patch)
        for_vectors(
            channels, VECTOR_BODY(c, lanes) {
                Vec mixed[kSpan][kSpan];
                int64_t place = kSide * patch * channels + c;
                for_tile<kSpan, 1>(TILE_BODY(x, ) {
                    Vec column[kSpan];
                    for_tile<kSpan, 1>(TILE_BODY(y, ) { column[y] = load(lines[y] + place, lanes); });
                    mix_inputs(column);
                    for_tile<kSpan, 1>(TILE_BODY(y, ) { mixed[y][x] = column[y]; });
                    place += channels;
                    asm("" : "+r"(place));  // Or GCC keeps each value's own address, on the stack.
                });
                float* next = out + patch * channels + c;
                for_tile<kSpan, kSpan>(TILE_BODY(y, x) {
                    if (x == 0) mix_inputs(mixed[y]);
                    store(mixed[y][x], next, lanes);
                    next += plane;
                    asm("" : "+r"(next));
                });
            });
}

template <int kSide>
bool transform_sums(const float* sums, int64_t plane, int64_t patches, float* out) {
    constexpr int kSpan = kSide + 2;
    Vec total{};
    for (int64_t patch = 0; patch < patches; ++patch)
        for (int64_t c = 0; c < kPanelWidth; c += kLanes) {
            Vec rows[kSpan][kSpan];
            const float* next = sums + patch * kPanelWidth + c;
            for_tile<kSpan, kSpan>(TILE_BODY(y, x) {
                rows[y][x] = load(next);
                next += plane;
                asm("" : "+r"(next));
                if (x == kSpan - 1) unmix_sums(rows[y]);
            });
            for_tile<kSide, 1>(TILE_BODY(x, ) {
                Vec column[kSpan], own{};
                for_tile<kSpan, 1>(TILE_BODY(y, ) { column[y] = rows[y][x]; });
                unmix_sums(column);
                for_tile<kSide, 1>(TILE_BODY(y, ) {
                    own = y ? own + column[y] : column[y];
                    store(column[y], out + (y * kMostFinishedRows + kSide * patch + x) * kPanelWidth + c);
                });
                total += own;
            });
        }
    return !any_lane(~(magnitude(total) < kInfinity));
}

void winograd_input(int side, const float* const* lines, int64_t patches, int64_t channels, float* out,
                    int64_t plane) {
    (side == 2 ? transform_inputs<2> : transform_inputs<4>)(lines, patches, channels, out, plane);
}

bool winograd_output(int side, const float* sums, int64_t plane, int64_t patches, float* out) {
    return (side == 2 ? transform_sums<2> : transform_sums<4>)(sums, plane, patches, out);
}

}  // namespace
}  // namespace narrowcast
