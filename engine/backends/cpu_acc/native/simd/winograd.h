// 3x3 convolution by Winograd's F(2x2, 3x3): 16 multiplications where the direct way needs 36.
//
// Filters are transformed as they are read, so they stay in memory as the same 16-bit panels.
#pragma once

#include "simd/multiply.h"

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

// One row of the transformed filters, as four float32 panels. The output's transform applies the halves.
template <class Line, int kRow>
void winograd_filters(const char* panel, int64_t channels, float* out) {
    for (int64_t channel = 0; channel < channels; ++channel) {
        Vec row[3][kVectors];
        for (int x = 0; x < 3; ++x) {
            const auto read_tap = [&](int y, Vec(&tap)[kVectors]) __attribute__((always_inline)) {
                Line::read(panel + ((3 * y + x) * channels + channel) * Line::kBytes, tap);
            };
            read_tap(kRow == 3 ? 2 : 0, row[x]);
            if constexpr (kRow == 1 || kRow == 2) {
                Vec middle[kVectors], last[kVectors];
                read_tap(1, middle);
                read_tap(2, last);
                for (int v = 0; v < kVectors; ++v)
                    row[x][v] += kRow == 1 ? last[v] + middle[v] : last[v] - middle[v];
            }
        }
        for (int v = 0; v < kVectors; ++v) {
            const Vec ends = row[0][v] + row[2][v];
            const Vec results[4] = {row[0][v], ends + row[1][v], ends - row[1][v], row[2][v]};
            for (int x = 0; x < 4; ++x)
                store(results[x], out + (x * channels + channel) * kPanelWidth + v * kLanes);
        }
    }
}

// One row of patches, from its 16 planes of sums to two lines of pixels.
void winograd_output(const float* sums, int64_t plane, int64_t patches, float* upper, float* lower) {
    const auto unmix = [](const Vec(&in)[4], Vec& first, Vec& second) __attribute__((always_inline)) {
        first = in[0] + 0.5f * (in[1] + in[2]);
        second = 0.5f * (in[1] - in[2]) - in[3];
    };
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
                for (int x = 0; x < 2; ++x)
                    store(pixels[x], (y ? lower : upper) + (2 * patch + x) * kPanelWidth + c);
            }
        }
}

template <class Line>
bool winograd_panel(const Product& product, const Patches& block, int64_t panel_index, float* scratch) {
    const int64_t channels = product.depth, panel_bytes = 9 * channels * Line::kBytes;
    const char* panel = static_cast<const char*>(product.panels) + panel_index * panel_bytes;
    const int64_t across = (block.width + 1) / 2, down = (block.height + 1) / 2,
                  patches = block.rows * across;
    const int64_t sums_plane = (patches | 1) * kPanelWidth;
    float *filters = scratch, *sums = filters + 4 * channels * kPanelWidth, *upper = sums + 16 * sums_plane;
    float* lower = upper + 2 * across * kPanelWidth;

    using Tiles = FloatTiles<FloatLine<Float32>>;
    const Tiling<Tiles> tiling(patches);
    Lookahead ahead(panel + panel_bytes, panel_bytes, 16 * tiling.count, channels / Tiles::kDepthPerStep);
    constexpr decltype(&winograd_filters<Line, 0>) kTransforms[] = {
        winograd_filters<Line, 0>, winograd_filters<Line, 1>, winograd_filters<Line, 2>,
        winograd_filters<Line, 3>};
    Product part;
    part.row_stride = part.depth = channels;
    for (int plane = 0; plane < 16; ++plane) {
        if (plane % 4 == 0) kTransforms[plane / 4](panel, channels, filters);
        part.rows = block.transformed + plane * block.plane;
        const auto* lines = reinterpret_cast<const char*>(filters + plane % 4 * channels * kPanelWidth);
        for (int64_t tile = 0, row = 0; tile < tiling.count; row += tiling.rows(tile++), ahead.next_tile())
            accumulate_rows<Tiles>(tiling.rows(tile), part, row, lines, ahead,
                                   sums + plane * sums_plane + row * kPanelWidth);
    }

    const int64_t first_column = panel_index * kPanelWidth;
    const auto finish_rows = finisher(product, first_column);
    bool overflowed = false;
    const auto finish_line = [&](int64_t pixel, float* line) {
        for (int64_t x = 0; x < block.width; x += kMostFinishedRows) {
            const int64_t rows = block.width - x < kMostFinishedRows ? block.width - x : kMostFinishedRows;
            overflowed |= finish_rows(product, pixel + x, rows, first_column, line + x * kPanelWidth);
        }
    };
    for (int64_t row = 0; row < block.rows; ++row) {
        winograd_output(sums + row * across * kPanelWidth, sums_plane, across, upper, lower);
        const int64_t y = (block.first_row + row) % down * 2;
        const int64_t pixel = ((block.first_row + row) / down * block.height + y) * block.width;
        finish_line(pixel, upper);
        if (y + 1 < block.height) finish_line(pixel + block.width, lower);
    }
    return overflowed;
}

bool multiply_winograd(const Product& product, const Patches& block, int64_t panel, float* scratch) {
    if (product.weight_dtype == DType::Float16)
        return winograd_panel<FloatLine<Float16>>(product, block, panel, scratch);
    if (product.weight_dtype == DType::BFloat16)
        return winograd_panel<BFloat16Line>(product, block, panel, scratch);
    return winograd_panel<FloatLine<Float32>>(product, block, panel, scratch);
}

}  // namespace
}  // namespace narrowcast
