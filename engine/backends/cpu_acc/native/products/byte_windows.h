// "windows" and "paired_windows": the int8 Conv's products for CPUs without a dot product of bytes.
// They have ByteLayout's rows and panels, so they read an image's bytes where they lie.
#pragma once

#include "products/conv_tiles.h"
#include "products/narrow_rows.h"
#include "products/split_bytes.h"

namespace narrowcast {
namespace {

// For any weights: the even and the odd bytes are multiplied apart, as int16.
struct WidenedQuads : ByteLayout<uint8_t, 4, 4>, WordLine<4> {
    using Signed = int16_t __attribute__((vector_size(4 * kLanes)));
    using Unsigned = uint16_t __attribute__((vector_size(4 * kLanes)));

    static ALWAYS_INLINE void add(Ints quad, Ints weights, Bits& sum) {
        const Ints even = dot_pairs(Ints(Unsigned(quad) & 0xff), Ints(Signed(Unsigned(weights) << 8) >> 8));
        const Ints odd = dot_pairs(Ints(Unsigned(quad) >> 8), Ints(Signed(weights) >> 8));
        narrowcast::add(Bits(even + odd), sum);
    }
};

template <class Dot, int kTallest>
constexpr ProductKernel window_kernel(const char* format, int largest_pair = 256) {
    ProductKernel kernel = Dot::record();
    kernel.format = format;
    kernel.reads_windows = true;
    kernel.largest_pair = largest_pair;
    kernel.tiles[0] = tiles<WordTiles<Dot>, 1, kTallest>();
    if constexpr (kLanes == 16) kernel.tiles[1] = tiles<WordTiles<Dot>, 2, kTallest>();
    return kernel;
}

constexpr int kWidenedMR = kLanes == 16 ? 7 : kLanes == 8 || kRegisters == 32 ? 4 : 2;
constexpr ProductKernel kWidenedWindows = window_kernel<WidenedQuads, kWidenedMR>("windows");

#if defined(__AVX2__)
// x86 adds two products of bytes in 16 bits. That cannot saturate while the two weights total at most 128.
struct PairedQuads : ByteLayout<uint8_t, 4, 4>, WordLine<4> {
    static ALWAYS_INLINE void add(Ints quad, Ints weights, Bits& sum) {
        narrowcast::add(add_halves(dot_bytes(quad, weights)), sum);
    }
};

constexpr ProductKernel kPairedWindows =
    with_conv_tiles<PairedQuads>(window_kernel<PairedQuads, kLanes == 16 ? 10 : 5>("paired_windows", 128));
#endif

}  // namespace
}  // namespace narrowcast
