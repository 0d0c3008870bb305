#include "multiply.h"

#include "tensor.h"

namespace narrowcast {
namespace {

// Consecutive rows of the outputs are far apart, so the CPU does not fetch them by itself.
void prefetch_outputs(const Product& product, const Tile& tile, int64_t first_column, int64_t columns) {
    const int64_t size = size_of(product.dtype), out_size = product.widens ? sizeof(float) : size;
    for (int64_t row = tile.first_row; row < tile.first_row + tile.rows; ++row)
        for (int64_t column = first_column; column < first_column + columns; column += kPanelWidth) {
            const int64_t place = row * product.out_stride + column;
            __builtin_prefetch(static_cast<char*>(product.out) + place * out_size, 1);
            if (product.residual)
                __builtin_prefetch(static_cast<const char*>(product.residual) + place * size);
        }
}

bool suits_multiply_panel(const Product& product) {
    const Activation function = product.activation;
    return product.zero_points && product.dtype == DType::Float32 && !product.finish && !function.gates &&
           (function.kind == Unary::Identity || function.kind == Unary::Gelu);
}

// The strip is widened once, and the float32 tiles give the same sums from that.
bool multiply_widened(const Kernels& kernels, Product product, int64_t first_row, int64_t end_row,
                      int64_t first_panel, int64_t panels) {
    struct alignas(64) Line {
        float weights[kPanelWidth];
    };
    thread_local std::vector<Line> lines;
    lines.resize(std::max<size_t>(lines.size(), panels * product.depth));
    for (int64_t panel = 0; panel < panels; ++panel)
        product.kernel->widen_panel(product, first_panel + panel, lines[panel * product.depth].weights);

    const int64_t skipped = first_panel * kPanelWidth, size = size_of(product.dtype);
    use_panels(product, *kernels.products->first, lines.data(), product.depth);
    product.columns -= skipped;
    product.out = static_cast<char*>(product.out) + skipped * (product.widens ? sizeof(float) : size);
    if (product.residual) product.residual = static_cast<const char*>(product.residual) + skipped * size;
    if (product.bias) product.bias += skipped;
    if (product.column_scales) product.column_scales += skipped;
    return multiply_strip(kernels, product, first_row, end_row, 0, panels);
}

}  // namespace

int64_t packed_bytes(const ProductKernel& kernel, int64_t depth, int64_t columns) {
    return divide_up(columns, kPanelWidth) * kernel.panel_bytes(depth);
}

void pack_weights(const ProductKernel& kernel, const Weights& weights, void* panels) {
    for (int64_t first = 0; first < weights.columns; first += kPanelWidth) {
        Weights part = weights;
        part.data =
            static_cast<const char*>(weights.data) + first * weights.column_stride * size_of(kernel.weights);
        part.columns = std::min(kPanelWidth, weights.columns - first);
        kernel.pack(part, static_cast<char*>(panels) + packed_bytes(kernel, weights.depth, first));
    }
}

Sharing share_evenly(const ProductKernel& kernel, int64_t rows, int64_t columns, int64_t most_rows,
                     int threads, double panel_cost, double row_cost) {
    const int64_t panels = divide_up(columns, kPanelWidth), strips = strips_of(kernel, columns).count();
    Sharing best{};
    double least = 0;
    for (int64_t sharers = 1; sharers <= std::min<int64_t>(threads, panels); ++sharers) {
        const int64_t blocks = std::min(rows, round_up(divide_up(rows, most_rows), threads / sharers));
        const double height = double(divide_up(rows, blocks)), width = double(divide_up(panels, sharers));
        const double cost = double(divide_up(blocks, threads / sharers)) *
                            (width * (height + panel_cost) + row_cost * height);
        if (sharers > 1 && cost >= least) continue;
        least = cost;
        best = {blocks, sharers, std::min(round_up(strips, sharers), panels)};
    }
    return best;
}

bool multiply_strip(const Kernels& kernels, const Product& product, int64_t first_row, int64_t end_row,
                    int64_t first_panel, int64_t panels) {
    if (first_row == end_row) return false;
    const ProductKernel& kernel = *product.kernel;
    // A deeper strip would not stay in the second-level cache.
    constexpr int64_t kDeepestWidened = 4096;
    if (kernel.widen_panel && end_row - first_row > 2 * kernel.tiles[0].tallest &&
        product.depth <= kDeepestWidened)
        return multiply_widened(kernels, product, first_row, end_row, first_panel, panels);
    const int64_t first_column = first_panel * kPanelWidth;
    const int64_t columns = std::min(panels * kPanelWidth, product.columns - first_column);
    if (kernel.multiply_panel && columns == kPanelWidth && suits_multiply_panel(product)) {
        kernel.multiply_panel(product, first_row, end_row, first_panel);
        return false;
    }
    const TileSet& set = columns <= kPanelWidth / 2 && kernel.half_tiles.tallest ? kernel.half_tiles
                                                                                 : kernel.tiles[panels - 1];
    const EvenParts tiles =
        set.row_multiple == 1
            ? EvenParts(end_row - first_row, set.tallest)
            : EvenParts(divide_up(end_row - first_row, set.row_multiple), set.tallest / set.row_multiple);
    const auto finish = product.finish ? product.finish : kernels.finish;

    alignas(64) float sums[kMostTilePanels * kSumsPerPanel];
    Tile tile;
    tile.first_row = first_row;
    tile.panel = static_cast<const char*>(product.panels) + first_panel * product.panel_bytes;
    tile.panel_stride = product.panel_bytes;
    // While one strip is multiplied, its tiles share the job of fetching the next.
    tile.ahead = reinterpret_cast<uintptr_t>(tile.panel) + panels * product.panel_bytes;
    tile.pace = tiles.count() == 1 ? 256 : divide_up(256, tiles.count());
    const int64_t share = panels * product.panel_bytes * tile.pace >> 8;

    // Small batches of outputs are stored while the next tile computes. A shallow tile is too brief for that.
    const int64_t finished_rows =
        product.taps * product.depth < 256 ? kMostFinishedRows : std::max<int64_t>(set.tallest, 24 / panels);

    bool overflowed = false;
    for (int64_t index = 0; index < tiles.count();) {
        int64_t summed = 0;
        for (; index < tiles.count() && summed + set.tallest <= finished_rows; ++index) {
            tile.rows = std::min(tiles.size(index) * set.row_multiple, end_row - tile.first_row);
            tile.sums = sums + summed * kPanelWidth;
            if (product.outgrows_cache) prefetch_outputs(product, tile, first_column, columns);
            set.by_rows[tile.rows](product, tile);
            summed += tile.rows;
            tile.first_row += tile.rows;
            tile.ahead += share;
        }
        for (int64_t panel = 0; panel < panels; ++panel)
            overflowed |= finish(product, tile.first_row - summed, summed, first_column + panel * kPanelWidth,
                                 sums + panel * kSumsPerPanel);
    }
    return overflowed;
}

bool multiply_rows(const Kernels& kernels, const Product& product, int64_t rows) {
    const EvenParts strips = strips_of(*product.kernel, product.columns);
    bool overflowed = false;
    for (int64_t strip = 0; strip < strips.count(); ++strip)
        overflowed |= multiply_strip(kernels, product, 0, rows, strips.start(strip), strips.size(strip));
    return overflowed;
}

}  // namespace narrowcast
