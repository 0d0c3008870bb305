// A way to multiply rows by constant weights, as a record: sums[M, N] = rows[M, K] x weights[K, N].
// K is called `depth`. docs/internals/kernels.md has the other words, and a worked example.
//
//                          weights  | panel | panel | panel |    A panel is 16 columns over all of K,
//                                   |<-- strip: NR ->|           packed as one stream.
//     rows |<----- K ----->|   sums +----------------+------+
//       MR |===============|        |  tile: MR x NR |           A tile's sums stay in registers
//          |               |        +----------------+           over all of K.
//
// Like kernels.h, this is compiled with each instruction set's flags, and so holds no functions.
#pragma once

#include "kernels.h"

namespace narrowcast {

constexpr int kMostTileRows = 32, kMostTilePanels = 3;
// Sums are float32 [panel, kMostFinishedRows, kPanelWidth]; this is the distance between panels.
constexpr int64_t kSumsPerPanel = kMostFinishedRows * kPanelWidth;

constexpr int kConvTileRows = 6, kConvTileColumns = 64;

constexpr int kByteBlock = 32;  // The values of K that products/short_sums.h adds in 16 bits.

constexpr int kScaledBlock = 32;  // Those that share a scale in products/scaled_blocks.h.

struct ByteOutput;

// The columns of one panel, as the model gave them. Strides are in elements.
struct Weights {
    const void* data;
    int64_t depth, columns, depth_stride, column_stride;
};

struct Tile {
    int64_t first_row, rows;
    const char* panel;
    int64_t panel_stride;  // In bytes, between the tile's panels.
    // Where to prefetch, and at how many 256ths of the rate at which the tile reads its own weights.
    uintptr_t ahead;
    int64_t pace;
    float* sums;
};

// The tiles of one NR. Each may read, compute and store as many rows as the tallest, the largest MR.
struct TileSet {
    int tallest = 0;
    int row_multiple = 1;  // The instruction multiplies this many rows at once.
    void (*by_rows[kMostTileRows + 1])(const Product& product, const Tile& tile) = {};
};

constexpr int kWinogradTilePatches = 4;

// Those patches times one row of a panel's transformed filters. Strides are in floats, between the row's six
// planes.
struct WinogradTile {
    const char* panel;
    int64_t channels;
    int row;
    const float* inputs;  // [plane, patch, channel]
    int64_t input_plane;
    float* sums;  // [plane, patch, column]
    int64_t sums_plane;
    uintptr_t ahead = 0;  // Where to prefetch, at `pace` bytes for each channel.
    int64_t pace = 0;
};

// A row to be quantized.
struct FloatRow {
    const float* values;
    int64_t depth;
    bool asymmetric;
    const float* multipliers = nullptr;  // One for each depth.
    const Grid* grid = nullptr;          // The row is rounded to this, and not to its own range.
};

// A byte stands for (byte - zero_point) * scale.
struct RowScale {
    float scale;
    int32_t zero_point;
};

// A sum must not depend on the tile that holds it, so that a row's answer is the same in any batch.
// product_trial.cpp checks each function here. CI fails if one can be emptied without that noticing.
struct ProductKernel {
    const char* format;  // As layer lists show it. Kernels of one format can stand in for each other.
    DType weights;
    int weight_bits = 8;  // Of those in an int8, how many it keeps.
    // A row is this dtype, then zeros up to `row_bytes`. Int32 means a layout of the kernel's own.
    DType rows = DType::Float32;
    // Whether it follows a product's row and tap offsets. A tap must then be whole 32-bit words.
    bool reads_windows = false;
    // Its sums are exact only while the int8 weights of depths 0 and 1, 2 and 3 and so on total at most this.
    int largest_pair = 256;
    // Whether its rows, and the start of its panels, hold a scale for each kScaledBlock values of K.
    bool scales_blocks = false;

    int64_t (*panel_bytes)(int64_t depth);
    void (*pack)(const Weights& weights, void* panel);

    int64_t (*row_bytes)(int64_t depth);  // A multiple of 4.
    // For integer rows only.
    RowScale (*quantize_row)(const FloatRow& in, void* row) = nullptr;
    // A kernel that has this needs a product's `block_lengths` to read windows, and those in whole blocks.
    void (*measure_blocks)(const uint8_t* bytes, int64_t blocks, int32_t zero_point,
                           int32_t* lengths) = nullptr;

    TileSet tiles[kMostTilePanels] = {};  // For one panel, two and so on, as far as the registers reach.
    TileSet half_tiles = {};              // Optional, for a last panel that is at most half full.

    // Optional, in place of tiles and `finish`. One whole panel times rows from `quantize_row`, to float32
    // outputs with no function but Gelu.
    void (*multiply_panel)(const Product& product, int64_t first_row, int64_t end_row,
                           int64_t panel) = nullptr;

    // Optional, where widening costs each tile much. Writes one panel as the float32 kernel packs it.
    void (*widen_panel)(const Product& product, int64_t panel, float* out) = nullptr;

    // Optional. One column's weights in float32, so that a table can share the panels of a product.
    void (*read_column)(const char* panel, int64_t depth, int column, float* out) = nullptr;

    // Optional. One of the `side` + 2 rows of Winograd's transformed 3x3 filters, as that many float32
    // panels.
    void (*winograd_filters)(int side, const char* panel, int64_t channels, int row, float* out,
                             int64_t stride) = nullptr;
    // Optional, for so few patches of side 4 that storing those panels would cost more than multiplying them.
    void (*winograd_tile)(const WinogradTile& tile) = nullptr;

    // Optional, for int8 Conv: whole panels, up to kConvTileColumns, of a float32 product with one zero
    // point, column scales, tap offsets and no function but Relu or Clip. Its `out` may be its residual.
    // Returns whether the bytes, if any, fitted.
    bool (*convolve)(const Product& product, const ByteOutput& output, int64_t first_row, int64_t end_row,
                     int64_t first_column) = nullptr;

    // Optional. Kernels::attend, with both products in int16 by this kernel's instruction set.
    decltype(Kernels::attend) attend = nullptr;
};

struct ProductKernels {
    template <int kCount>
    consteval ProductKernels(const ProductKernel (&kernels)[kCount]) : first(kernels), count(kCount) {}

    const ProductKernel* first;
    int count;
};

}  // namespace narrowcast
