// A line of a convolution in which each channel reads only itself, or only its group of four or eight.
//
// A tile is a few neighbouring pixels of one vector of channels. Each input is loaded once for all of the
// kernel's columns that use it, so the multiplier sets the pace and not the loads.
#pragma once

#include "simd/vec.h"

namespace narrowcast {
namespace {

// A group that fills a vector needs only a broadcast, which is much cheaper than a shuffle.
enum class Groups { None, Any, FillVectors };

// Gives each channel the `member`th of its group.
template <Groups kGroups>
ALWAYS_INLINE Vec load_member(const float* channels, int64_t lanes, int64_t group, int64_t member) {
    if constexpr (kGroups == Groups::None) return load(channels, lanes);
    if constexpr (kGroups == Groups::FillVectors || kLanes == 4) return splat(channels[member]);
    Ints lane;
    for (int i = 0; i < kLanes; ++i) lane[i] = i;
    return shuffle(load(channels, lanes), (lane & -int32_t(group)) + int32_t(member));
}

// With kWidth of 1, the kernel's columns are taken one at a time, at any stride and dilation.
template <int kPixels, int kWidth, int kStride, Groups kGroups, bool kUnderOneVector = false>
void depthwise_tiles(const DepthwiseLine& given) {
    constexpr bool kAny = kWidth == 1, kGrouped = kGroups != Groups::None;
    constexpr int kInputs = (kPixels - 1) * kStride + kWidth;
    const DepthwiseLine line = given;  // No store can alias this.
    const int64_t channels = line.channels, group = kGrouped ? line.group : 1,
                  spacing = kAny ? line.stride : 1;
    const int64_t lanes = kUnderOneVector ? channels : kLanes;
    const Vec floor = splat(line.floor), ceiling = splat(line.ceiling);

    for (int64_t x = 0; x < line.pixels; x += kPixels)
        for (int64_t next = 0; next < channels; next += kLanes) {
            // The last vector overlaps the one before instead of being partial.
            const int64_t c = next + lanes <= channels ? next : channels - lanes;
            Vec sums[kPixels] = {};
            const auto add = [&](const float* pixels, int64_t left, const float* filters, int64_t member,
                                 bool is_inside) __attribute__((always_inline)) {
                Vec weights[kWidth];
                for_tile<1, kWidth>(TILE_BODY(, j) { weights[j] = load(filters + j * channels, lanes); });
                const int64_t step = spacing * channels;
                int64_t place = left * channels + (kGrouped && kLanes == 4 ? c & -group : c);
#pragma GCC unroll 24
                for (int i = 0; i < kInputs; ++i, place += step) {
                    asm("" : "+r"(place));  // Or GCC keeps each input's own address, on the stack.
                    if (!is_inside && uint64_t(left + i * spacing) >= uint64_t(line.input_pixels)) continue;
                    const Vec input = load_member<kGroups>(pixels + place, lanes, group, member);
                    for_tile<1, kWidth>(TILE_BODY(, j) {
                        if (i >= j && (i - j) % kStride == 0 && (i - j) / kStride < kPixels)
                            multiply_add(input, weights[j], sums[(i - j) / kStride]);
                    });
                }
            };
            const float* filters = line.filters + c;
            for (int64_t row = 0; row < line.height; ++row)
                for (int64_t member = 0; member < group; ++member)
                    for (int64_t column = 0; column < (kAny ? line.width : 1);
                         ++column, filters += kWidth * channels) {
                        const int64_t left = line.left + x * line.stride + column * line.dilation;
                        if (!line.lines[row]) continue;
                        if (!kAny && left >= 0 && left + kInputs <= line.input_pixels)
                            add(line.lines[row], left, filters, member, true);
                        else
                            add(line.lines[row], left, filters, member, false);
                    }

            const Vec bias = line.bias ? load(line.bias + c, lanes) : -Vec{};
            float* out = line.out + x * channels + c;
            for_tile<kPixels, 1>(TILE_BODY(p, ) {
                if (x + p < line.pixels) store(at_most(at_least(sums[p] + bias, floor), ceiling), out, lanes);
                out += channels;
            });
        }
}

template <int kWidth, int kStride, Groups kGroups = Groups::None>
void depthwise_sliding(const DepthwiseLine& line) {
    if constexpr (kWidth == 3 && kStride == 1 && kGroups == Groups::None)
        if (line.pixels <= 5) return depthwise_tiles<5, kWidth, kStride, kGroups>(line);
    // Images are mostly a power of two wide, or seven times one.
    const bool sevens = (line.pixels + 6) / 7 * 7 < (line.pixels + 7) / 8 * 8;
    (sevens ? depthwise_tiles<7, kWidth, kStride, kGroups>
            : depthwise_tiles<8, kWidth, kStride, kGroups>)(line);
}

void depthwise(const DepthwiseLine& line) {
    const auto is = [&](int64_t width, int64_t stride) {
        return line.width == width && line.stride == stride && line.dilation == 1;
    };
    if (line.channels < kLanes)
        return (line.group > 1 ? depthwise_tiles<4, 1, 1, Groups::Any, true>
                               : depthwise_tiles<4, 1, 1, Groups::None, true>)(line);
    if constexpr (kLanes == 8)
        if (line.group == kLanes) {
            if (is(3, 1)) return depthwise_sliding<3, 1, Groups::FillVectors>(line);
            if (is(3, 2)) return depthwise_tiles<7, 3, 2, Groups::FillVectors>(line);
        }
    if (line.group > 1) {
        if (is(3, 1)) return depthwise_sliding<3, 1, Groups::Any>(line);
        if (is(3, 2)) return depthwise_tiles<7, 3, 2, Groups::Any>(line);
        return depthwise_tiles<8, 1, 1, Groups::Any>(line);
    }
    if (is(3, 1)) return depthwise_sliding<3, 1>(line);
    if (is(3, 2)) return depthwise_sliding<3, 2>(line);
    if (is(5, 1)) return depthwise_sliding<5, 1>(line);
    if (is(5, 2)) return depthwise_tiles<7, 5, 2, Groups::None>(line);
    if (is(7, 1)) return depthwise_tiles<7, 7, 1, Groups::None>(line);
    depthwise_tiles<8, 1, 1, Groups::None>(line);
}

}  // namespace
}  // namespace narrowcast
