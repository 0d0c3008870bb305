// What the ways of convolving share.
#pragma once

#include "ops/product.h"
#include "ops/window.h"

namespace narrowcast {

// Line `y` of a padded, channels-last image.
void read_padded_line(const DataReader& read_data, const Window& window, int64_t image, int64_t y,
                      DType dtype, void* line);

// Some ways of convolving would turn an infinity into NaN, or spread either to other pixels. Winograd's
// subtracts pixels from each other, and "spread" and "even_rows" multiply a window's neighbours by zero.
// This computes each sum that is not finite again, from its own window alone.
class WindowRepair {
  public:
    // In the product's panels, each row of the kernel takes `row_depth` values of K.
    WindowRepair(Call& call, const Tensor& data, const Product& product, int64_t row_depth);

    // These take a panel's sums, as Kernels::finish does. The second is a Product::finish, with this context.
    void repair(int64_t first_row, int64_t rows, int64_t first_column, float* sums) const;
    static bool finish(const Product& part, int64_t first_row, int64_t rows, int64_t first_column,
                       float* sums);

  private:
    void gather(int64_t line, int64_t x, char* row) const;

    const Call& call_;
    DataReader read_data_;
    Window window_;
    Product product_;
    // A row of the product is `spread_` pixels of `filters_` columns, and a line is `across_` rows.
    int64_t row_depth_, spread_, filters_, across_;
};

// The side of its patches, or 0 if Winograd's method does not suit. Decided by one image's size, so that an
// answer depends on neither the batch nor the threads.
int winograd_side(const Call& call, const Window& window, const Epilogue& epilogue);
void convolve_by_winograd(Call& call, Window window, const Epilogue& epilogue, int side);

}  // namespace narrowcast
