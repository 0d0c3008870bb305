// The matrix product: a tile of rows times one panel, with the weights widened in registers.
//
// Every output is one chain of multiply-adds in the order of the depth, whatever the tile or thread,
// so a row's answer does not depend on its batch mates or on the thread count.
#pragma once

#include "simd/finish.h"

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

// A panel is a sequence of lines. A line holds kDepth elements of each of its columns.
template <class Format>
struct FloatLine {
    using Row = float;
    using Sum = Vec;
    static constexpr int kDepth = 1;
    static constexpr int kBytes = kPanelWidth * sizeof(typename Format::Stored);

    static ALWAYS_INLINE void read(const char* line, Vec (&weights)[kVectors]) {
        for (int v = 0; v < kVectors; ++v)
            weights[v] = Format::widen(load<typename Format::Packed>(line + v * (kBytes / kVectors)));
    }
    static ALWAYS_INLINE Vec times(const float* row, Vec weights) { return splat(*row) * weights; }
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

struct Int8Line {
    using Row = int16_t;
    using Sum = Ints;
    static constexpr int kDepth = 2;
    static constexpr int kBytes = kPanelWidth * 2;

    static ALWAYS_INLINE void read(const char* line, Ints (&weights)[kVectors]) {
        for (int v = 0; v < kVectors; ++v)
            weights[v] = load_byte_pairs(reinterpret_cast<const int8_t*>(line) + v * 2 * kLanes);
    }
    static ALWAYS_INLINE Ints times(const int16_t* row, Ints weights) {
        int32_t pair;
        __builtin_memcpy(&pair, row, sizeof pair);
        return dot_pairs(Ints{} + pair, weights);
    }
};

constexpr int kLinesPerStep = 4;

// Tiles are as even as can be: 8 rows run as 4 + 4, since a tile of 2 would idle the multipliers.
struct Tiling {
    explicit Tiling(int64_t rows)
        : count((rows + kTileRows - 1) / kTileRows), fewest(rows / count), taller(rows % count) {}
    int64_t rows(int64_t tile) const { return fewest + (tile < taller); }

    int64_t count, fewest, taller;
};

// Addresses to prefetch: while one panel is multiplied, its tiles share the job of fetching the next.
struct Lookahead {
    Lookahead(const char* next_panel, int64_t bytes, int64_t tiles, int64_t lines_per_tile)
        : address(reinterpret_cast<uintptr_t>(next_panel)),
          bytes_per_tile(bytes / tiles),
          bytes_per_step(lines_per_tile ? kLinesPerStep * bytes / (tiles * lines_per_tile) : 0) {}
    void next_tile() { address += bytes_per_tile; }

    uintptr_t address;
    int64_t bytes_per_tile, bytes_per_step;
};

template <class Line, int kRows>
__attribute__((noinline)) void accumulate(const Product& product, int64_t first_row, const char* line,
                                          const Lookahead& ahead, float* tile) {
    using Row = typename Line::Row;
    using Sum = typename Line::Sum;
    const Row* rows[kRows];
    for (int r = 0; r < kRows; ++r)
        rows[r] =
            static_cast<const Row*>(product.rows) +
            (product.row_offsets ? product.row_offsets[first_row + r] : (first_row + r) * product.row_stride);

    Sum sums[kRows][kVectors] = {};
    const auto add_line = [&](int64_t k, const char* from) __attribute__((always_inline)) {
        Sum weights[kVectors];
        Line::read(from, weights);
#pragma GCC unroll 16
        for (int r = 0; r < kRows; ++r)
#pragma GCC unroll 4
            for (int v = 0; v < kVectors; ++v) {
                sums[r][v] += Line::times(rows[r] + k, weights[v]);
#if defined(__AVX2__)
                // Keeps each sum in its register. Left alone, GCC shuffles float sums and spills integer
                // ones.
                if constexpr (Line::kDepth > 1)
                    asm("" : "+v"(sums[r][v]));
                else
                    asm volatile("" : "+v"(sums[r][v]));
#endif
            }
    };

    uintptr_t wanted = ahead.address;
    const int64_t advance = ahead.bytes_per_step;
    for (int64_t tap = 0; tap < product.taps; ++tap) {
        int64_t k = product.tap_offsets ? product.tap_offsets[tap] : 0;
        const int64_t end = k + product.depth;
        for (; k + kLinesPerStep * Line::kDepth <= end; k += kLinesPerStep * Line::kDepth) {
#pragma GCC unroll 4
            for (int offset = 0; offset < kLinesPerStep * Line::kBytes; offset += 64)
                __builtin_prefetch(reinterpret_cast<const void*>(wanted + offset), 0, 2);
            wanted += advance;
#pragma GCC unroll 4
            for (int i = 0; i < kLinesPerStep; ++i) add_line(k + i * Line::kDepth, line + i * Line::kBytes);
            line += kLinesPerStep * Line::kBytes;
        }
        for (; k < end; k += Line::kDepth, line += Line::kBytes) add_line(k, line);
    }

#pragma GCC unroll 16
    for (int r = 0; r < kRows; ++r)
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v)
            store(__builtin_convertvector(sums[r][v], Vec), tile + r * kPanelWidth + v * kLanes);
}

template <class Line, int kRows = kTileRows>
ALWAYS_INLINE void accumulate_rows(int64_t rows, const Product& product, int64_t first_row, const char* panel,
                                   const Lookahead& ahead, float* tile) {
    if (rows == kRows)
        accumulate<Line, kRows>(product, first_row, panel, ahead, tile);
    else if constexpr (kRows > 1)
        accumulate_rows<Line, kRows - 1>(rows, product, first_row, panel, ahead, tile);
}

template <class Line>
bool multiply_panel(const Product& product, int64_t row, int64_t end_row, int64_t panel_index) {
    const int64_t panel_bytes = product.taps * (product.depth / Line::kDepth) * Line::kBytes;
    const char* panel = static_cast<const char*>(product.panels) + panel_index * panel_bytes;
    const int64_t first_column = panel_index * kPanelWidth;
    const auto finish_tile = finisher(product, first_column);

    const Tiling tiling(end_row - row);
    Lookahead ahead(panel + panel_bytes, panel_bytes, tiling.count, panel_bytes / Line::kBytes);

    bool overflowed = false;
    alignas(64) float tile[kTileRows * kPanelWidth];
    for (int64_t index = 0; index < tiling.count; ++index, ahead.next_tile()) {
        const int64_t rows = tiling.rows(index);
        accumulate_rows<Line>(rows, product, row, panel, ahead, tile);
        overflowed |= finish_tile(product, row, rows, first_column, tile);
        row += rows;
    }
    return overflowed;
}

bool multiply(const Product& product, int64_t first_row, int64_t end_row, int64_t panel) {
    switch (product.weight_dtype) {
        case DType::Float16:
            return multiply_panel<FloatLine<Float16>>(product, first_row, end_row, panel);
        case DType::BFloat16:
            return multiply_panel<BFloat16Line>(product, first_row, end_row, panel);
        case DType::Int8:
            return multiply_panel<Int8Line>(product, first_row, end_row, panel);
        default:
            return multiply_panel<FloatLine<Float32>>(product, first_row, end_row, panel);
    }
}

bool multiply_depthwise(const Product& product, int64_t first_row, int64_t end_row) {
    constexpr int kRows = 8;
    const auto *image = static_cast<const float*>(product.rows),
               *filters = static_cast<const float*>(product.panels);
    bool overflowed = false;
    alignas(64) float tile[kRows * kPanelWidth] = {};
    for (int64_t row = first_row; row < end_row; row += kRows) {
        const int64_t rows = end_row - row < kRows ? end_row - row : kRows;
        // A short tile repeats its first row, which keeps the loop below branchless.
        const float* windows[kRows];
        for (int r = 0; r < kRows; ++r) windows[r] = image + product.row_offsets[row + (r < rows ? r : 0)];
        for (int64_t column = 0; column < product.columns; column += kPanelWidth) {
            const int64_t left = product.columns - column;
            for_vectors(
                left < kPanelWidth ? left : kPanelWidth, VECTOR_BODY(c, lanes) {
                    Vec sums[kRows] = {};
                    for (int64_t tap = 0; tap < product.taps; ++tap) {
                        const Vec filter = load(filters + tap * product.columns + column + c, lanes);
                        const int64_t offset = product.tap_offsets[tap] + column + c;
                        for (int r = 0; r < kRows; ++r) sums[r] += load(windows[r] + offset, lanes) * filter;
                    }
                    for (int r = 0; r < kRows; ++r) store(sums[r], tile + r * kPanelWidth + c);
                });
            overflowed |= finisher(product, column)(product, row, rows, column, tile);
        }
    }
    return overflowed;
}

}  // namespace
}  // namespace narrowcast
