#include <cmath>

#include "ops/convolution.h"

namespace narrowcast {

WindowRepair::WindowRepair(Call& call, const Tensor& data, const Product& product, int64_t row_depth)
    : call_(call),
      read_data_(call, data),
      window_(call, data.shape),
      product_(product),
      row_depth_(row_depth),
      spread_(call.has("spread") ? call.integer("spread") : 1),
      filters_(call.integer("columns")),
      across_(divide_up(window_.x.out, spread_)) {}

// Writes a window over a row of zeros. `line` counts the output's lines through the whole batch.
void WindowRepair::gather(int64_t line, int64_t x, char* row) const {
    const WindowAxis &down = window_.y, &along = window_.x;
    const DType dtype = product_.kernel->rows;
    const int64_t left = along.source(x, 0), channels = window_.channels;
    const int64_t first = std::max<int64_t>(left, 0), end = std::min(left + along.kernel, along.in);
    for (int64_t tap = 0; tap < down.kernel && first < end; ++tap)
        if (const int64_t y = down.source(line % down.out, tap); down.inside(y))
            read_data_.to(dtype, ((line / down.out * down.in + y) * along.in + first) * channels,
                          (end - first) * channels,
                          row + (tap * row_depth_ + (first - left) * channels) * size_of(dtype));
}

void WindowRepair::repair(int64_t first_row, int64_t rows, int64_t first_column, float* sums) const {
    const TileSet& set = product_.kernel->tiles[0];
    Product windows;
    windows.depth = window_.y.kernel * row_depth_;
    windows.row_stride = product_.kernel->row_bytes(windows.depth) / 4;
    std::vector<uint32_t> words(set.tallest * windows.row_stride);
    windows.rows = words.data();
    alignas(64) float exact[kSumsPerPanel];
    const char* panel =
        static_cast<const char*>(product_.panels) + first_column / kPanelWidth * product_.panel_bytes;
    Tile tile{0, 0, panel, product_.panel_bytes, reinterpret_cast<uintptr_t>(panel), 0, exact};

    // A spread panel's first columns are the filters unshifted, so they serve for any pixel.
    const int64_t columns = std::min(kPanelWidth, filters_ - first_column);
    const auto is_finite = [](float sum) { return std::isfinite(sum); };
    float* spoilt[kMostTileRows];
    const auto multiply = [&] {
        set.by_rows[tile.rows](windows, tile);
        for (int64_t r = 0; r < tile.rows; ++r)
            for (int64_t column = 0; column < columns; ++column)
                if (!is_finite(spoilt[r][column])) spoilt[r][column] = exact[r * kPanelWidth + column];
        std::ranges::fill(words, tile.rows = 0);
    };
    for (int64_t row = first_row; row < first_row + rows; ++row, sums += kPanelWidth)
        for (int64_t copy = 0, x = row % across_ * spread_; copy < spread_ && x < window_.x.out;
             ++copy, ++x) {
            float* own = sums + copy * columns;
            if (std::all_of(own, own + columns, is_finite)) continue;
            gather(row / across_, x, reinterpret_cast<char*>(&words[tile.rows * windows.row_stride]));
            spoilt[tile.rows++] = own;
            if (tile.rows == set.tallest) multiply();
        }
    if (tile.rows) multiply();
}

bool WindowRepair::finish(const Product& part, int64_t first_row, int64_t rows, int64_t first_column,
                          float* sums) {
    const auto& self = *static_cast<const WindowRepair*>(part.context);
    // A part counts its rows from its own first output.
    const auto first = [&] {
        const int64_t row_bytes = part.out_stride * (part.widens ? sizeof(float) : size_of(part.dtype));
        return first_row + (static_cast<char*>(part.out) - static_cast<char*>(self.product_.out)) / row_bytes;
    };
    if (!std::isfinite(self.call_.kernels.sum(sums, rows * kPanelWidth)))
        self.repair(first(), rows, first_column, sums);
    // Pixels past the end of a line are thrown away later. As NaN, they cannot count as an overflow.
    if (const int64_t kept = self.window_.x.out % self.spread_ * self.filters_;
        kept && part.dtype != DType::Float32)
        for (int64_t r = self.across_ - 1 - first() % self.across_; r < rows; r += self.across_)
            std::fill_n(sums + r * kPanelWidth + kept, kPanelWidth - kept, NAN);
    return self.call_.kernels.finish(part, first_row, rows, first_column, sums);
}

}  // namespace narrowcast
