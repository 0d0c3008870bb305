// An int8 Conv's product whose outputs go from the registers to float32 and to the next Conv's bytes:
//     out = clamp(sums * column's scale + bias + residual);  byte = round(out * column's factor) - lowest
//
// Many of a CNN's products are so shallow that storing their sums and finishing them apart takes a third of
// the time. A 6 x 64 tile needs AVX-512's registers; the emulated build runs it on narrower vectors.
#pragma once

#include "byte_coding.h"
#include "products/tiles.h"
#include "simd/grid_sum.h"

namespace narrowcast {
namespace {

template <class Dot>
class ConvTiles {
  public:
    static bool multiply(const Product& product, const ByteOutput& output, int64_t first_row, int64_t end_row,
                         int64_t first_column) {
        const int64_t tiles = (end_row - first_row + kConvTileRows - 1) / kConvTileRows;
        Tile tile;
        tile.first_row = first_row;
        tile.panel =
            static_cast<const char*>(product.panels) + first_column / kPanelWidth * product.panel_bytes;
        tile.panel_stride = product.panel_bytes;
        // As in multiply_strip, the tiles share the job of fetching the next strip.
        tile.ahead = reinterpret_cast<uintptr_t>(tile.panel) + kNV * product.panel_bytes;
        tile.pace = (256 + tiles - 1) / tiles;
        const int64_t share = kNV * product.panel_bytes / tiles;
        Bits seen{};
        for (int64_t left = tiles; left > 0; --left, tile.first_row += tile.rows, tile.ahead += share) {
            const int64_t rows = end_row - tile.first_row;
            if (rows > left * (kConvTileRows - 1)) {
                tile.rows = kConvTileRows;
                seen |= run<kConvTileRows>(product, output, tile, first_column);
            } else {
                tile.rows = rows < kConvTileRows ? rows : kConvTileRows - 1;
                seen |= run<kConvTileRows - 1>(product, output, tile, first_column);
            }
        }
        return !any_lane(Ints(seen) >> 8 != 0);
    }

  private:
    static constexpr int kNV = kConvTileColumns / kLanes;

    static ALWAYS_INLINE Vec fused(Vec x, Vec factor, Vec addend) {
#if defined(__AVX512F__)
        return _mm512_fmadd_ps(x, factor, addend);
#else
        return x * factor + addend;
#endif
    }

    // Returns the OR of its bytes before they are narrowed, so a bit above the eighth means one did not fit.
    template <int kMR>
    static __attribute__((noinline)) Bits run(const Product& product, const ByteOutput& output,
                                              const Tile& tile, int64_t column) {
        const int64_t stride = product.out_stride, origin = tile.first_row * stride + column;
        // A short tile repeats its first row, so it stores the same outputs again.
        const auto place = [&, rows = tile.rows](int r, int v) __attribute__((always_inline)) {
            return origin + (r < rows ? r : 0) * stride + v * kLanes;
        };
        const auto* residual = static_cast<const float*>(product.residual);
        auto* floats = output.keeps_floats ? static_cast<float*>(product.out) : nullptr;
        // A shallow tile is over before its own lines could arrive, so it asks for those of a later one.
        const auto later = [&](int r, int v) {
            return origin + (r + 2 * kConvTileRows) * stride + v * kLanes;
        };
        if (residual) for_tile<kMR, kNV>(TILE_BODY(r, v) { __builtin_prefetch(residual + later(r, v)); });
        if (floats && floats != residual)
            for_tile<kMR, kNV>(TILE_BODY(r, v) { __builtin_prefetch(floats + later(r, v), 1); });

        Bits sums[kMR][kNV];
        WordTiles<Dot>::template accumulate<2>(product, tile, sums, [&](int) { return product.zero_point; });
        Vec x[kMR][kNV];
        for_tile<kMR, kNV>(TILE_BODY(r, v) { x[r][v] = __builtin_convertvector(Ints(sums[r][v]), Vec); });
        for_tile<kNV, 1>(TILE_BODY(v, ) {
            const Vec scales = load(product.column_scales + column + v * kLanes);
            const Vec bias = product.bias ? load(product.bias + column + v * kLanes) : -Vec{};
            for_tile<kMR, 1>(TILE_BODY(r, ) { x[r][v] = fused(x[r][v], scales, bias); });
        });
        if (product.sum_grids) {
            const GridSum add(product.sum_grids);
            for_tile<kMR, kNV>(TILE_BODY(r, v) { x[r][v] = add(x[r][v], load(residual + place(r, v))); });
        } else if (residual) {
            for_tile<kMR, kNV>(TILE_BODY(r, v) { x[r][v] += load(residual + place(r, v)); });
        }
        const auto [kind, alpha, beta, gates] = product.activation;
        if (kind != Unary::Identity) {
            const Vec floor = splat(kind == Unary::Clip ? alpha : 0);
            for_tile<kMR, kNV>(TILE_BODY(r, v) { x[r][v] = at_least(x[r][v], floor); });
        }
        if (kind == Unary::Clip) {
            const Vec ceiling = splat(beta);
            for_tile<kMR, kNV>(TILE_BODY(r, v) { x[r][v] = at_most(x[r][v], ceiling); });
        }
        if (floats) for_tile<kMR, kNV>(TILE_BODY(r, v) { store(x[r][v], floats + place(r, v)); });
        return output.bytes ? write_bytes(x, output, column, place) : Bits{};
    }

    // As ByteCoder does, a whole cache line at a time.
    template <int kMR>
    static ALWAYS_INLINE Bits write_bytes(Vec (&x)[kMR][kNV], const ByteOutput& output, int64_t column,
                                          const auto& place) {
        const Vec rounder = splat(kByteRounder), offset = rounder - output.coding.lowest;
        for_tile<kNV, 1>(TILE_BODY(v, ) {
            const Vec factors = load(output.coding.factors + column + v * kLanes);
            for_tile<kMR, 1>(TILE_BODY(r, ) { x[r][v] = fused(x[r][v], factors, offset); });
        });
        if (output.coding.saturates)
            for_tile<kMR, kNV>(
                TILE_BODY(r, v) { x[r][v] = at_most(at_least(x[r][v], rounder), rounder + 255); });
        Bits seen{};
        uint8_t* bytes = output.bytes;
        for_tile<kMR, 1>(TILE_BODY(r, ) {
            Bits words[kNV];
            for_tile<1, kNV>(TILE_BODY(, v) { seen |= words[v] = Bits(x[r][v]) ^ Bits(rounder); });
#if defined(__AVX512F__)
            // Packing works within each 128 bits, which the permutation undoes.
            const __m512i packed =
                _mm512_packus_epi16(_mm512_packus_epi32(__m512i(words[0]), __m512i(words[1])),
                                    _mm512_packus_epi32(__m512i(words[2]), __m512i(words[3])));
            store(shuffle(Vec(packed), Ints{0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15}),
                  bytes + place(r, 0));
#else
            for (int i = 0; i < kConvTileColumns; ++i) bytes[place(r, 0) + i] = words[i / kLanes][i % kLanes];
#endif
        });
        return seen;
    }
};

template <class Dot>
constexpr ProductKernel with_conv_tiles(ProductKernel kernel) {
#if defined(__AVX512F__) || defined(NARROWCAST_EMULATE)
    kernel.convolve = ConvTiles<Dot>::multiply;
#endif
    return kernel;
}

}  // namespace
}  // namespace narrowcast
