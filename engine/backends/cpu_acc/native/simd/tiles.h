// What the float and the integer products share: a tile is a few rows times one panel, summed in registers.
//
// A `Tiles` class gives kMostRows, kBytesPerDepth, kDepthPerStep and accumulate<kRows>().
#pragma once

#include "simd/vec.h"

namespace narrowcast {
namespace {

constexpr int kVectors = kPanelWidth / kLanes;
// As many rows as leave registers for a panel's line and one broadcast.
#if defined(__AVX512F__)
constexpr int kTileRows = 10;  // Here the limit is the registers for row pointers.
#elif defined(__AVX2__)
constexpr int kTileRows = 6;
#elif defined(__aarch64__)
constexpr int kTileRows = 5;
#else
constexpr int kTileRows = 2;
#endif

// Calls body(row, vector) for each sum of a tile, unrolled.
template <int kRows, class Body>
ALWAYS_INLINE void for_tile(Body body) {
#pragma GCC unroll 16
    for (int r = 0; r < kRows; ++r)
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) body(r, v);
}
#define TILE_BODY(row, vector) [&](int row, int vector) __attribute__((always_inline))

// These two keep each sum in a register of its own. Left alone, GCC moves sums about and spills some.
ALWAYS_INLINE void multiply_add(Vec left, Vec right, Vec& sum) {
#if defined(__AVX2__)
    asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(left), "v"(right));
#else
    sum += left * right;
#endif
}

ALWAYS_INLINE void add(Bits term, Bits& sum) {
    sum += term;
#if defined(__AVX2__)
    asm volatile("" : "+v"(sum));
#endif
}

// Tiles are as even as can be: 8 rows run as 4 + 4, since a tile of 2 would idle the multipliers.
template <class Tiles>
struct Tiling {
    explicit Tiling(int64_t rows)
        : count((rows + Tiles::kMostRows - 1) / Tiles::kMostRows),
          fewest(rows / count),
          taller(rows % count) {}
    int64_t rows(int64_t tile) const { return fewest + (tile < taller); }

    int64_t count, fewest, taller;
};

// While one panel is multiplied, its tiles share the job of fetching the next.
struct Lookahead {
    Lookahead(const char* next_panel, int64_t bytes, int64_t tiles, int64_t steps_per_tile)
        : address(reinterpret_cast<uintptr_t>(next_panel)),
          bytes_per_tile(bytes / tiles),
          bytes_per_step(steps_per_tile ? bytes_per_tile / steps_per_tile : 0) {}
    void next_tile() { address += bytes_per_tile; }

    // For a step that reads kBytes of the present panel.
    template <int kBytes>
    ALWAYS_INLINE void fetch() {
#pragma GCC unroll 4
        for (int offset = 0; offset < kBytes; offset += 64)
            __builtin_prefetch(reinterpret_cast<const void*>(address + offset), 0, 2);
        address += bytes_per_step;
    }

    uintptr_t address;
    int64_t bytes_per_tile, bytes_per_step;
};

template <class Tiles, int kRows = Tiles::kMostRows>
ALWAYS_INLINE void accumulate_rows(int64_t rows, const Product& product, int64_t first_row, const char* panel,
                                   const Lookahead& ahead, float* tile) {
    if (rows == kRows)
        Tiles::template accumulate<kRows>(product, first_row, panel, ahead, tile);
    else if constexpr (kRows > 1)
        accumulate_rows<Tiles, kRows - 1>(rows, product, first_row, panel, ahead, tile);
}

}  // namespace
}  // namespace narrowcast
