// An int8 Conv's product in strips of up to 64 columns, so that a row's bytes are a whole cache line.
//
// Many of a CNN's products are so shallow that finishing them a panel at a time takes a third of the time.
// A 6 x 64 tile needs AVX-512's registers; the emulated build runs it on narrower vectors.
#pragma once

#include "products/tiles.h"
#include "simd/byte_outputs.h"

namespace narrowcast {
namespace {

// Tall tiles, then as many short ones as leave the fewest rows unused.
template <class Dot, int kPanels, int kTall, int kShort>
bool convolve_strip(const Product& product, const ByteOutput& output, int64_t first_row, int64_t end_row,
                    int64_t column) {
    constexpr int kFinishedRows = 2 * kTall;
    const auto finish = byte_finisher<Float32, kPanels>(product);
    const auto tall = WordTiles<Dot>::template sum<kTall, kPanels * kVectors>;
    const auto low = WordTiles<Dot>::template sum<kShort, kPanels * kVectors>;
    const int64_t tiles = (end_row - first_row + kTall - 1) / kTall;
    Tile tile;
    tile.first_row = first_row;
    const char* panel = static_cast<const char*>(product.panels) + column / kPanelWidth * product.panel_bytes;
    tile.panel_stride = product.panel_bytes;
    // As in multiply_strip, the tiles share the job of fetching the next strip.
    tile.ahead = reinterpret_cast<uintptr_t>(panel) + kPanels * product.panel_bytes;
    tile.pace = (256 + tiles - 1) / tiles;
    const int64_t share = kPanels * product.panel_bytes / tiles;

    // Leaving out the padding spares an image of 7 x 7 pixels a fourteenth of its work.
    Product upper = product, lower = product;
    upper.taps = --lower.taps;
    if (output.top_rows) ++upper.tap_offsets;
    int64_t place = first_row % output.rows_per_image;

    alignas(64) float sums[kPanels * kSumsPerPanel];
    bool fitted = true;
    for (int64_t left = tiles, summed = 0; left > 0; --left, tile.ahead += share) {
        const int64_t rows = end_row - tile.first_row, height = rows > left * kShort ? kTall : kShort;
        tile.rows = rows < height ? rows : height;
        tile.sums = sums + summed * kPanelWidth;
        const bool is_top = place + tile.rows <= output.top_rows;
        const int64_t after = output.rows_per_image - place;
        const bool is_bottom = tile.rows <= after && after <= output.bottom_rows;
        // What is then taken for the panel's header is multiplied by the zero point.
        tile.panel = panel + (is_top ? Dot::words(product.depth) * Dot::kLineBytes : 0);
        (height == kTall ? tall : low)(is_top ? upper : is_bottom ? lower : product, tile);
        for (place += tile.rows; place >= output.rows_per_image;) place -= output.rows_per_image;
        tile.first_row += tile.rows;
        summed += tile.rows;
        if (left > 1 && summed + kTall <= kFinishedRows) continue;
        fitted &= finish(product, output, tile.first_row - summed, summed, column, sums);
        summed = 0;
    }
    return fitted;
}

template <class Dot>
bool convolve(const Product& product, const ByteOutput& output, int64_t first_row, int64_t end_row,
              int64_t first_column) {
    const int64_t panels = (product.columns - first_column) / kPanelWidth;
    const auto strip = panels == 1   ? convolve_strip<Dot, 1, 12, 8>
                       : panels == 2 ? convolve_strip<Dot, 2, 8, 4>
                       : panels == 3 ? convolve_strip<Dot, 3, 8, 6>
                                     : convolve_strip<Dot, 4, kConvTileRows, kConvTileRows - 1>;
    return strip(product, output, first_row, end_row, first_column);
}

// With fewer registers, the kernel's own tiles take the strip's panels in turn.
[[maybe_unused]] bool convolve_by_panels(const Product& product, const ByteOutput& output, int64_t first_row,
                                         int64_t end_row, int64_t column) {
    constexpr int64_t kMostPanels = kConvTileColumns / kPanelWidth, kFinishedTiles = 4;
    const int64_t left = (product.columns - column) / kPanelWidth,
                  panels = left < kMostPanels ? left : kMostPanels;
    const auto finish = panels == 1   ? byte_finisher<Float32, 1>(product)
                        : panels == 2 ? byte_finisher<Float32, 2>(product)
                        : panels == 3 ? byte_finisher<Float32, 3>(product)
                                      : byte_finisher<Float32, 4>(product);
    const TileSet& set = product.kernel->tiles[0];
    const int64_t tiles = (end_row - first_row + set.tallest - 1) / set.tallest,
                  batch = kFinishedTiles * set.tallest;
    const char* strip = static_cast<const char*>(product.panels) + column / kPanelWidth * product.panel_bytes;
    Tile tile;
    tile.ahead = reinterpret_cast<uintptr_t>(strip) + panels * product.panel_bytes;
    tile.pace = (256 + tiles - 1) / tiles;

    alignas(64) float sums[kMostPanels * kSumsPerPanel];
    bool fitted = true;
    for (int64_t first = first_row; first < end_row; first += batch) {
        const int64_t rows = end_row - first < batch ? end_row - first : batch;
        for (int64_t panel = 0; panel < panels; ++panel)
            for (int64_t row = 0; row < rows; row += set.tallest, tile.ahead += product.panel_bytes / tiles) {
                tile.first_row = first + row;
                tile.rows = rows - row < set.tallest ? rows - row : set.tallest;
                tile.panel = strip + panel * product.panel_bytes;
                tile.sums = sums + panel * kSumsPerPanel + row * kPanelWidth;
                set.by_rows[tile.rows](product, tile);
            }
        fitted &= finish(product, output, first, rows, column, sums);
    }
    return fitted;
}

template <class Dot>
constexpr ProductKernel with_conv_tiles(ProductKernel kernel) {
#if defined(__AVX512F__) || defined(NARROWCAST_EMULATE)
    kernel.convolve = convolve<Dot>;
#elif defined(__AVX2__)
    kernel.convolve = convolve_by_panels;
#endif
    return kernel;
}

}  // namespace
}  // namespace narrowcast
