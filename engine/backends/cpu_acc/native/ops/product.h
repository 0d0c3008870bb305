// What FullyConnected, Conv, MatMul and Attention share around the multiply kernel.
#pragma once

#include <span>
#include <utility>

#include "multiply.h"
#include "step.h"

namespace narrowcast {

// The inputs of a FullyConnected or Conv step. All but the first two may be absent.
enum ProductInput : size_t {
    kData,
    kWeights,
    kBias,
    kColumnScales,
    kResidual,
    kMultipliers,
    kNextMultipliers,
    kBlockScales = kNextMultipliers,  // Only a Conv has the one, and only a FullyConnected the other.
    kGrid,
    kSumGrids
};

// The kernel that packed the step's weights, and the one for float32 panels that are made at run time.
const ProductKernel& weights_kernel(const Call& call);
inline const ProductKernel& float_kernel(const Call& call) { return *call.kernels.products->first; }

// A matrix within a tensor.
struct Matrix {
    const Tensor& tensor;
    int64_t offset, rows, columns, row_stride, column_stride;
};

// Writes one row as float32.
void read_row(const Call& call, const Matrix& matrix, int64_t row, float* out);

// The floats that pack_panels needs for its result, and for its scratch.
inline int64_t packed_size(int64_t rows, int64_t columns) { return rows * round_up(columns, kPanelWidth); }
inline int64_t packing_scratch(int64_t rows, int64_t columns) {
    return std::max(rows * kPanelWidth, columns);
}

// Packs a right-hand side that arrives at run time as float32 panels.
void pack_panels(const Call& call, const Matrix& matrix, float* panels, float* scratch);

// Reads data as float32. A step that absorbed its converter has "round_through", and rounds to that here.
class DataReader {
  public:
    DataReader(Call& call, const Tensor& data);
    DataReader(Call& call, const Tensor& data, DType rounding)
        : call_(call), data_(data), rounding_(rounding) {}

    void operator()(int64_t offset, int64_t count, float* out) const;
    // The same where it lies, if it can be, and else in `scratch`.
    const float* floats(int64_t offset, int64_t count, float* scratch) const {
        if (is_needless()) return data_.as<float>() + offset;
        (*this)(offset, count, scratch);
        return scratch;
    }
    // The same as `dtype`, which is float32 or what the data is rounded to.
    void to(DType dtype, int64_t offset, int64_t count, void* out) const;
    // Whether the data can be read in place, as `dtype` or as float32.
    bool is_already(DType dtype) const { return data_.dtype == dtype && rounding_ == DType::Float32; }
    bool is_needless() const { return is_already(DType::Float32); }

  private:
    Call& call_;
    const Tensor& data_;
    DType rounding_;
};

// Remembers which block of rows each thread has in its scratch.
class PreparedBlocks {
  public:
    explicit PreparedBlocks(const Call& call) : held_(call.threads() * kApart, -1) {}
    bool moves_to(int64_t block, int thread) { return std::exchange(held_[thread * kApart], block) != block; }

  private:
    static constexpr int kApart = 8;  // A cache line. Asking the allocator to align them is slow.
    std::vector<int64_t> held_;
};

// The same product, writing its outputs from row `first` on.
Product from_row(Product product, int64_t first);

// All the rows times all the panels, on the calling thread.
void multiply_here(Call& call, const Product& product, int64_t rows);
// The same on the pool. Several products of one size, such as a convolution's groups, share one loop.
void multiply_in_parallel(Call& call, std::span<const Product> products, int64_t rows);
// The same for rows that are still in `data`, in whatever dtype. Offsets count its elements.
void multiply_data(Call& call, Product product, const Tensor& data, int64_t rows);
// The same for a product of each of several steps. They are of one size and kernel, and share the prepared
// rows.
void multiply_data(std::span<Call> calls, std::span<Product> products, const Tensor& data, int64_t rows);

// In 32-bit words. Rows a multiple of 1 KiB apart would compete for a few cache sets.
inline int64_t padded_stride(int64_t depth) { return depth + (depth % 256 == 0 ? 16 : 0); }

// The step's result, with the bias, scales, residual, activation and widening that were fused into it.
class Epilogue {
  public:
    Epilogue(Call& call, Shape shape, int64_t columns, bool channels_last);

    // A product that writes the result's columns from `first_column` on.
    Product product(int64_t first_column = 0) const;
    const Tensor& result() const { return result_; }
    // The result takes the place of a residual of its shape and dtype.
    void overwrite_residual() { result_ = residual_; }
    // Applies what the kernel could not, and sets the step's output.
    void publish();

  private:
    Call& call_;
    int64_t columns_;
    bool residual_broadcasts_;
    Tensor result_, bias_, column_scales_, residual_;
};

}  // namespace narrowcast
