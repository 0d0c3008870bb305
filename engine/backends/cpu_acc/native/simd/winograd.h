// The transforms of the input and the output in Winograd's F(2x2, 3x3): 16 multiplications for 36.
#pragma once

#include "simd/vec.h"

namespace narrowcast {
namespace {

ALWAYS_INLINE void winograd_patch(const float* const lines[4], int64_t corner, int64_t channels, float* out,
                                  int64_t plane) {
    for_vectors(
        channels, VECTOR_BODY(c, lanes) {
            Vec mixed[4][4];
            for (int x = 0; x < 4; ++x) {
                Vec column[4];
                for (int y = 0; y < 4; ++y) column[y] = load(lines[y] + corner + x * channels + c, lanes);
                mixed[0][x] = column[0] - column[2];
                mixed[1][x] = column[1] + column[2];
                mixed[2][x] = column[2] - column[1];
                mixed[3][x] = column[1] - column[3];
            }
            for (int y = 0; y < 4; ++y) {
                const Vec* row = mixed[y];
                const Vec results[4] = {row[0] - row[2], row[1] + row[2], row[2] - row[1], row[1] - row[3]};
                for (int x = 0; x < 4; ++x) store(results[x], out + (4 * y + x) * plane + c, lanes);
            }
        });
}

void winograd_input(const float* const lines[4], int64_t patches, int64_t channels, float* out,
                    int64_t plane) {
    const float* const own[] = {lines[0], lines[1], lines[2], lines[3]};  // No store can alias these.
    for (int64_t patch = 0; patch < patches; ++patch)
        winograd_patch(own, 2 * patch * channels, channels, out + patch * channels, plane);
}

bool winograd_output(const float* sums, int64_t plane, int64_t patches, float* upper, float* lower) {
    const auto unmix = [](const Vec(&in)[4], Vec& first, Vec& second) __attribute__((always_inline)) {
        first = in[0] + 0.5f * (in[1] + in[2]);
        second = 0.5f * (in[1] - in[2]) - in[3];
    };
    Vec total{};
    for (int64_t patch = 0; patch < patches; ++patch)
        for (int64_t c = 0; c < kPanelWidth; c += kLanes) {
            Vec lines[2][4], pixels[2];
            for (int x = 0; x < 4; ++x) {
                Vec column[4];
                for (int y = 0; y < 4; ++y)
                    column[y] = load(sums + (4 * y + x) * plane + patch * kPanelWidth + c);
                unmix(column, lines[0][x], lines[1][x]);
            }
            for (int y = 0; y < 2; ++y) {
                unmix(lines[y], pixels[0], pixels[1]);
                total += pixels[0] + pixels[1];
                for (int x = 0; x < 2; ++x)
                    store(pixels[x], (y ? lower : upper) + (2 * patch + x) * kPanelWidth + c);
            }
        }
    return !any_lane(~(magnitude(total) < kInfinity));
}

}  // namespace
}  // namespace narrowcast
