// Runs a kernel's tiles over a product, on the calling thread.
#pragma once

#include <algorithm>

#include "product_kernel.h"

namespace narrowcast {

int64_t packed_bytes(const ProductKernel& kernel, int64_t depth, int64_t columns);
// Packs any number of columns, as one panel after another.
void pack_weights(const ProductKernel& kernel, const Weights& weights, void* panels);

// Points a product at weights that `kernel` packed at this depth. The product may use less of it.
inline void use_panels(Product& product, const ProductKernel& kernel, const void* panels, int64_t depth) {
    product.kernel = &kernel;
    product.panels = panels;
    product.panel_bytes = kernel.panel_bytes(depth);
}

// Items in parts that are as even as can be: 8 rows run as 4 + 4, since a tile of 2 would idle the
// multipliers.
class EvenParts {
  public:
    EvenParts(int64_t items, int64_t largest)
        // A small model's steps are brief enough for dividing to show.
        : count_(items <= largest ? items > 0 : (items + largest - 1) / largest),
          fewest_(count_ > 1 ? items / count_ : items),
          larger_(items - fewest_ * count_) {}

    int64_t count() const { return count_; }
    int64_t start(int64_t part) const { return part * fewest_ + std::min(part, larger_); }
    int64_t size(int64_t part) const { return fewest_ + (part < larger_); }

  private:
    int64_t count_, fewest_, larger_;
};

// A strip is as many neighbouring panels as one tile spans.
inline EvenParts strips_of(const ProductKernel& kernel, int64_t columns) {
    int widest = kMostTilePanels;
    while (kernel.tiles[widest - 1].tallest == 0) --widest;
    return {(columns + kPanelWidth - 1) / kPanelWidth, widest};
}

// How threads share rows times panels: the rows in `blocks`, and the strips of each block between `sharers`.
struct Sharing {
    int64_t blocks, sharers, strips;
};

// The one whose busiest thread has the least to do. Each block pays for taking in a panel as for
// `panel_cost` more rows, and each sharer for taking in a row as for `row_cost` more panels.
Sharing share_evenly(const ProductKernel& kernel, int64_t rows, int64_t columns, int64_t most_rows,
                     int threads, double panel_cost, double row_cost);

// Writes the outputs of some rows and one strip. Reports whether a finite value became infinite.
bool multiply_strip(const Kernels& kernels, const Product& product, int64_t first_row, int64_t end_row,
                    int64_t first_panel, int64_t panels);

// The same for all of the strips.
bool multiply_rows(const Kernels& kernels, const Product& product, int64_t rows);

}  // namespace narrowcast
