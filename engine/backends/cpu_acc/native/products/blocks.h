// "int4_weights" and "int8_weights": float32 rows times integers that stay packed, and widen in registers.
//     sums[m][n] += rows[m][k] * (weights[k][n] * scale[block of k][n] + offset[block of k][n])
//
// A line has one 32-bit word for each column. With 4 bits, from the lowest: | k0 k1 k2 k3 k4 k5 k6 k7 |
#pragma once

#include "products/tiles.h"

namespace narrowcast {
namespace {

template <int kBits>
struct BlockWeights {
    static constexpr int kPerWord = 32 / kBits, kLineBytes = 4 * kPanelWidth;

    static int64_t panel_bytes(int64_t depth) { return padded(depth, kPerWord) / kPerWord * kLineBytes; }

    static void pack(const Weights& weights, void* panel) {
        __builtin_memset(panel, 0, panel_bytes(weights.depth));
        for_weights<uint8_t>(weights, 1, [=](uint64_t k, int column, uint32_t weight) {
            const uint32_t bits = weight & ((1 << kBits) - 1);
            static_cast<uint32_t*>(panel)[k / kPerWord * kPanelWidth + column] |= bits
                                                                                  << k % kPerWord * kBits;
        });
    }

    static ALWAYS_INLINE Vec unpacked(Ints words, int place) {
#if defined(__AVX512F__)
        if constexpr (kBits == 4) {  // A permutation reads just the lowest four bits of each index.
            constexpr Vec kValues = {0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1};
            return _mm512_permutexvar_ps(__m512i(words >> place * kBits), kValues);
        }
#endif
        return __builtin_convertvector(Ints(Bits(words) << (32 - (place + 1) * kBits)) >> (32 - kBits), Vec);
    }

    // Calls body(k, weights) for each k, with the tile's kNV vectors of weights, scaled.
    template <int kNV, class Body>
    static ALWAYS_INLINE void each_k(const Product& product, const Tile& tile, Body body) {
        Streams<kNV, kLineBytes> streams(tile);
        const BlockScales& given = product.blocks;
        const int64_t depth = product.depth, block = given.table ? given.depth : depth;
        if (depth == 0) return;
        const int64_t line = (1 + given.has_offsets) * kPanelWidth,
                      per_panel = padded(depth, block) / block * line;
        int64_t entry =
            (tile.panel - static_cast<const char*>(product.panels)) / tile.panel_stride * per_panel;
        for (int64_t k = 0; k < depth; entry += line) {
            Vec scales[kNV], offsets[kNV];
            for_tile<1, kNV>(TILE_BODY(, v) {
                const int64_t at = entry + v / kVectors * per_panel + v % kVectors * kLanes;
                scales[v] = given.table ? load(given.table + at) : splat(1);
                offsets[v] = given.has_offsets ? load(given.table + at + kPanelWidth) : Vec{};
            });
            const auto one_k = [&](int place) __attribute__((always_inline)) {
                Vec weights[kNV];
                for_tile<1, kNV>(TILE_BODY(, v) {
                    Vec weight = offsets[v];
                    multiply_add(unpacked(streams.words(v, 0), place), scales[v], weight);
                    weights[v] = weight;
                });
                body(k + place, weights);
            };
            const int64_t end = k + block < depth ? k + block : depth;
            for (; k + kPerWord <= end; k += kPerWord, streams.advance()) {
                streams.fetch_ahead();
                for_tile<kPerWord, 1>(TILE_BODY(place, ) { one_k(place); });
            }
            // Only the last block may end within a word.
#pragma GCC unroll 1
            for (int place = 0; place < end - k; ++place) one_k(place);
            k = end;
        }
    }

    template <int kMR, int kNV>
    static void sum(const Product& product, const Tile& tile) {
        const float* rows[kMR];
        find_rows(product, tile, rows);
        Vec sums[kMR][kNV] = {};
        each_k<kNV>(product, tile, [&](int64_t k, const Vec* weights) __attribute__((always_inline)) {
            for_tile<kMR, kNV>(TILE_BODY(r, v) {
                Vec sum = sums[r][v];  // Through a copy, or the tile would be kept in memory.
                multiply_add(Vec(splat_word(rows[r] + k)), weights[v], sum);
                sums[r][v] = sum;
            });
        });
        store_sums(sums, tile);
    }

    static void widen_panel(const Product& product, int64_t panel, float* out) {
        Tile tile{};
        tile.panel = static_cast<const char*>(product.panels) + panel * product.panel_bytes;
        tile.panel_stride = product.panel_bytes;
        tile.ahead = reinterpret_cast<uintptr_t>(tile.panel) + product.panel_bytes;
        tile.pace = 256;
        each_k<kVectors>(product, tile, [=](int64_t k, const Vec* weights) __attribute__((always_inline)) {
            for_tile<1>(TILE_BODY(, v) { store(weights[v], out + k * kPanelWidth + v * kLanes); });
        });
    }
};

template <int kBits>
constexpr ProductKernel block_weights(const char* format) {
    using Tiles = BlockWeights<kBits>;
    ProductKernel kernel = {.format = format,
                            .weights = DType::Int8,
                            .weight_bits = kBits,
                            .panel_bytes = Tiles::panel_bytes,
                            .pack = Tiles::pack,
                            .row_bytes = [](int64_t depth) { return 4 * depth; }};
    kernel.widen_panel = Tiles::widen_panel;
    // Each tile widens the weights again, so it is as tall as the registers allow.
    if constexpr (kLanes == 16) {
        kernel.tiles[0] = tiles<Tiles, 1, 2, 8>();
        kernel.tiles[1] = tiles<Tiles, 2, 1, 2, 4, 6, 8>();
    } else if constexpr (kLanes == 8 || kRegisters == 32) {
        kernel.tiles[0] = tiles<Tiles, 1, 1, 2, 4>();
    } else {
        kernel.tiles[0] = tiles<Tiles, 1, 1, 2>();
    }
    return kernel;
}

}  // namespace
}  // namespace narrowcast
