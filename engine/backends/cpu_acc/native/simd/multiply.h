// The matrix product: a tile of rows times one panel, with the weights widened in registers.
//
// Every output is one chain of multiply-adds in the order of the depth, whatever the tile or thread,
// so a row's answer does not depend on its batch mates or on the thread count.
#pragma once

#include "simd/finish.h"
#include "simd/integers.h"
#include "simd/tiles.h"

namespace narrowcast {
namespace {

// A panel is a sequence of lines. A line holds one element of each of its columns.
template <class Format>
struct FloatLine {
    static constexpr int kBytes = kPanelWidth * sizeof(typename Format::Stored);

    static ALWAYS_INLINE void read(const char* line, Vec (&weights)[kVectors]) {
        for (int v = 0; v < kVectors; ++v)
            weights[v] = Format::widen(load<typename Format::Packed>(line + v * (kBytes / kVectors)));
    }
};

struct BFloat16Line : FloatLine<BFloat16> {
    // Word j holds column j in its low half and column j + 8 in its high half: a shift or a mask widens them.
    static ALWAYS_INLINE void read(const char* line, Vec (&weights)[kVectors]) {
#if defined(__AVX512F__)
        const Bits words =
            Bits(_mm512_broadcast_i64x4(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(line))));
        weights[0] = Vec(words << Bits{16, 16, 16, 16, 16, 16, 16, 16} & 0xffff0000);
#else
        for (int v = 0; v < kVectors / 2; ++v) {
            const Bits words = load<Bits>(line + v * sizeof(Bits));
            weights[v] = Vec(words << 16);
            weights[v + kVectors / 2] = Vec(words & 0xffff0000);
        }
#endif
    }
};

template <class Line>
struct FloatTiles {
    static constexpr int kMostRows = kTileRows;
    static constexpr int kBytesPerDepth = Line::kBytes;
    static constexpr int kDepthPerStep = 4;

    template <int kRows>
    static __attribute__((noinline)) void accumulate(const Product& product, int64_t first_row,
                                                     const char* line, const Lookahead& ahead, float* tile) {
        const float* rows[kRows];
        for (int r = 0; r < kRows; ++r)
            rows[r] = product.rows + (product.row_offsets ? product.row_offsets[first_row + r]
                                                          : (first_row + r) * product.row_stride);

        Vec sums[kRows][kVectors] = {};
        const auto add_line = [&](int64_t k, const char* from) __attribute__((always_inline)) {
            Vec weights[kVectors];
            Line::read(from, weights);
            for_tile<kRows>(TILE_BODY(r, v) { multiply_add(splat(rows[r][k]), weights[v], sums[r][v]); });
        };

        Lookahead wanted = ahead;
        for (int64_t tap = 0; tap < product.taps; ++tap) {
            int64_t k = product.tap_offsets ? product.tap_offsets[tap] : 0;
            const int64_t end = k + product.depth;
            for (; k + kDepthPerStep <= end; k += kDepthPerStep) {
                wanted.fetch<kDepthPerStep * Line::kBytes>();
#pragma GCC unroll 4
                for (int i = 0; i < kDepthPerStep; ++i) add_line(k + i, line + i * Line::kBytes);
                line += kDepthPerStep * Line::kBytes;
            }
            for (; k < end; ++k, line += Line::kBytes) add_line(k, line);
        }
        for_tile<kRows>(TILE_BODY(r, v) { store(sums[r][v], tile + r * kPanelWidth + v * kLanes); });
    }
};

template <class Tiles>
bool multiply_panel(const Product& product, int64_t row, int64_t end_row, int64_t panel_index) {
    const int64_t depth = product.taps * product.depth,
                  panel_bytes = (depth + product.unused_depth) * Tiles::kBytesPerDepth;
    const char* panel = static_cast<const char*>(product.panels) + panel_index * panel_bytes;
    const int64_t first_column = panel_index * kPanelWidth;
    const auto finish_rows = finisher(product, first_column);

    const Tiling<Tiles> tiling(end_row - row);
    Lookahead ahead(panel + panel_bytes, panel_bytes, tiling.count, depth / Tiles::kDepthPerStep);

    constexpr int kTilesPerFinish = kMostFinishedRows / Tiles::kMostRows;
    bool overflowed = false;
    alignas(64) float sums[kMostFinishedRows * kPanelWidth];
    for (int64_t tile = 0; tile < tiling.count;) {
        int64_t summed = 0;
        do {
            const int64_t rows = tiling.rows(tile);
            prefetch_outputs(product, row + summed, rows, first_column);
            accumulate_rows<Tiles>(rows, product, row + summed, panel, ahead, sums + summed * kPanelWidth);
            summed += rows;
            ahead.next_tile();
        } while (++tile < tiling.count && tile % kTilesPerFinish != 0);
        overflowed |= finish_rows(product, row, summed, first_column, sums);
        row += summed;
    }
    return overflowed;
}

bool multiply(const Product& product, int64_t first_row, int64_t end_row, int64_t panel) {
    switch (product.weight_dtype) {
        case DType::Float16:
            return multiply_panel<FloatTiles<FloatLine<Float16>>>(product, first_row, end_row, panel);
        case DType::BFloat16:
            return multiply_panel<FloatTiles<BFloat16Line>>(product, first_row, end_row, panel);
        case DType::Int8:
            return multiply_panel<IntegerTiles>(product, first_row, end_row, panel);
        default:
            return multiply_panel<FloatTiles<FloatLine<Float32>>>(product, first_row, end_row, panel);
    }
}

}  // namespace
}  // namespace narrowcast
