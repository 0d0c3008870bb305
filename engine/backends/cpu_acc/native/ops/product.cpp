#include "ops/product.h"

#include "ops/elementwise.h"
#include "ops/strided.h"
#include "ops/values.h"

namespace narrowcast {
namespace {

constexpr int64_t kCachedBytes = 1 << 20;

void read_into(const Call& call, const Tensor& tensor, int64_t offset, int64_t step, int64_t count,
               float* out) {
    if (step == 1) return call.kernels.widen(tensor.dtype, tensor.at(offset), out, count);
    for (int64_t done = 0; done < count; done += kRunLength)
        read(call, tensor, offset + done * step, step, std::min(kRunLength, count - done), out + done);
}

// One float32 for each column, with a panel of zeros after them.
Tensor per_column(const Call& call, size_t input, int64_t columns) {
    if (!call.has_input(input)) return {};
    const Tensor& given = call.input(input);
    REQUIRE(given.size() == columns || given.size() == 1, "a bias of shape " + describe(given.shape) +
                                                              " does not suit " + std::to_string(columns) +
                                                              " outputs");
    const bool repeats = given.size() != columns;
    if (given.dtype == DType::Float32 && !repeats && columns % kPanelWidth == 0 && !call.has("group"))
        return given;
    const Tensor padded = call.allocate(DType::Float32, {columns + kPanelWidth});
    read_into(call, given, 0, repeats ? 0 : 1, columns, padded.as<float>());
    std::fill_n(padded.as<float>() + columns, kPanelWidth, 0.0f);
    return padded;
}

// Calls body(first_row, end_row, panel, thread) for each block of rows and each panel.
class Blocking {
  public:
    Blocking(const Call& call, const Product& product, int64_t rows, int64_t groups = 1)
        : call_(call),
          rows_(rows),
          panels_(groups * divide_up(product.columns, kPanelWidth)),
          depth_(product.taps * product.depth) {
        if (rows == 0 || panels_ == 0) return;
        // A block of rows stays in the second-level cache while the panels stream past it.
        constexpr int64_t kBlockFloats = 64 * 1024, kTileRows = 6;
        const int64_t fitting =
            std::clamp<int64_t>(kBlockFloats / std::max<int64_t>(product.depth, 1), 64, 192);
        const int64_t to_share = std::min(divide_up(4 * call.threads(), panels_), divide_up(rows, kTileRows));
        int64_t blocks = std::max(divide_up(rows, fitting), to_share);
        // With enough rows, each thread takes its own: it then reads what it wrote, not another's cache.
        if (rows >= 24 * call.threads()) blocks = round_up(blocks, call.threads());
        block_ = divide_up(rows, blocks);
    }

    int64_t rows_per_block() const { return block_; }

    template <class Body>
    void run(const Body& body) const {
        const double cost = double(std::max<int64_t>(rows_, 4)) * double(depth_) * double(panels_);
        call_.parallel(divide_up(rows_, block_) * panels_, cost, [&](int64_t task, int thread) {
            const int64_t first = task / panels_ * block_;
            body(first, std::min(rows_, first + block_), task % panels_, thread);
        });
    }

  private:
    const Call& call_;
    int64_t rows_, panels_, depth_, block_ = 1;
};

DType rounding_dtype(const Call& call) {
    return call.has("widens_from") ? static_cast<DType>(call.integer("widens_from")) : call.dtype();
}

}  // namespace

void read_row(const Call& call, const Matrix& matrix, int64_t row, float* out) {
    read_into(call, matrix.tensor, matrix.offset + row * matrix.row_stride, matrix.column_stride,
              matrix.columns, out);
}

void pack_panels(const Call& call, const Matrix& matrix, float* panels, float* scratch) {
    const int64_t depth = matrix.rows;
    if (matrix.row_stride == 1 && matrix.column_stride != 1) {
        const Matrix transposed{matrix.tensor, matrix.offset, matrix.columns, depth, matrix.column_stride, 1};
        for (int64_t first = 0; first < matrix.columns; first += kPanelWidth) {
            const int64_t width = std::min(kPanelWidth, matrix.columns - first);
            for (int64_t column = 0; column < width; ++column)
                read_row(call, transposed, first + column, scratch + column * depth);
            call.kernels.transpose_to_panel(scratch, depth, width, depth, panels + first * depth);
        }
        return;
    }
    const int64_t whole = matrix.columns / kPanelWidth * kPanelWidth;
    for (int64_t row = 0; row < depth; ++row) {
        read_row(call, matrix, row, scratch);
        float* line = panels + row * kPanelWidth;
        for (int64_t first = 0; first < whole; first += kPanelWidth)
            __builtin_memcpy(line + first * depth, scratch + first, kPanelWidth * sizeof(float));
        if (whole == matrix.columns) continue;
        std::fill_n(line + whole * depth, kPanelWidth, 0.0f);
        std::copy(scratch + whole, scratch + matrix.columns, line + whole * depth);
    }
}

DataReader::DataReader(Call& call, const Tensor& data)
    : call_(call),
      data_(data),
      rounding_(data.dtype == DType::Float32 && call.has("round_through")
                    ? static_cast<DType>(call.integer("round_through"))
                    : DType::Float32) {}

void DataReader::operator()(int64_t offset, int64_t count, float* out) const {
    if (rounding_ == DType::Float32) return call_.kernels.widen(data_.dtype, data_.at(offset), out, count);
    call_.note_overflow(call_.kernels.round(rounding_, data_.as<float>() + offset, out, count));
}

void DataReader::to_panel(int64_t offset, int64_t stride, int64_t lines, int64_t columns,
                          float* panel) const {
    call_.kernels.widen_to_panel(data_.dtype, data_.at(offset), stride, lines, columns, panel);
    if (rounding_ != DType::Float32)
        call_.note_overflow(call_.kernels.round(rounding_, panel, panel, lines * kPanelWidth));
}

Product from_row(Product product, int64_t first) {
    const int64_t offset = first * product.out_stride, size = size_of(product.dtype);
    product.out = static_cast<char*>(product.out) + offset * (product.widens ? sizeof(float) : size);
    if (product.residual) product.residual = static_cast<const char*>(product.residual) + offset * size;
    return product;
}

void multiply_here(Call& call, const Product& product, int64_t rows) {
    for (int64_t panel = 0; panel * kPanelWidth < product.columns; ++panel)
        call.note_overflow(call.kernels.multiply(product, 0, rows, panel));
}

void multiply_in_parallel(Call& call, std::span<const Product> products, int64_t rows) {
    const int64_t panels = divide_up(products[0].columns, kPanelWidth);
    Blocking(call, products[0], rows, std::ssize(products))
        .run([&](int64_t first, int64_t end, int64_t panel, int) {
            call.note_overflow(call.kernels.multiply(products[panel / panels], first, end, panel % panels));
        });
}

void multiply_data(Call& call, Product product, const Tensor& data, int64_t rows) {
    const int64_t depth = product.depth;
    const DataReader read_data(call, data);
    if (read_data.is_needless()) {
        product.rows = data.as<float>();
        product.row_stride = depth;
        return multiply_in_parallel(call, {&product, 1}, rows);
    }
    // Each thread widens the block that it is working on, into memory that stays in its own cache.
    const int64_t *offsets = std::exchange(product.row_offsets, nullptr), stride = padded_stride(depth);
    product.row_stride = stride;
    const Blocking blocking(call, product, rows);
    const Tensor scratch = call.scratch_per_thread(blocking.rows_per_block() * stride);
    PreparedBlocks prepared(call);
    blocking.run([&](int64_t first, int64_t end, int64_t panel, int thread) {
        float* widened = row_of(scratch, thread);
        if (prepared.moves_to(first, thread)) {
            const int64_t together = offsets || stride != depth ? 1 : end - first;
            for (int64_t row = first; row < end; row += together)
                read_data(offsets ? offsets[row] : row * depth, together * depth,
                          widened + (row - first) * stride);
        }
        Product block = from_row(product, first);
        block.rows = widened;
        call.note_overflow(call.kernels.multiply(block, 0, end - first, panel));
    });
}

Epilogue::Epilogue(Call& call, Shape shape, int64_t columns, bool channels_last)
    : call_(call),
      columns_(columns),
      residual_broadcasts_(call.has_input(kResidual) && call.input(kResidual).shape != shape),
      result_(call.allocate(call.dtype(), std::move(shape), channels_last)),
      bias_(per_column(call, kBias, columns)),
      column_scales_(per_column(call, kColumnScales, columns)) {
    if (call.has_input(kResidual) && !residual_broadcasts_)
        residual_ = with_layout(call, call.input(kResidual), channels_last);
}

Product Epilogue::product(int64_t first_column) const {
    Product product;
    product.columns = product.out_stride = columns_;
    product.out = result_.at(first_column);
    product.dtype = rounding_dtype(call_);
    product.outgrows_cache = result_.bytes() > kCachedBytes;
    product.widens = product.dtype != result_.dtype;
    if (bias_.data) product.bias = bias_.as<float>() + first_column;
    if (column_scales_.data) product.column_scales = column_scales_.as<float>() + first_column;
    if (residual_.data) product.residual = residual_.at(first_column);
    if (!residual_broadcasts_) product.activation = activation_of(call_);
    return product;
}

void Epilogue::publish() {
    if (residual_broadcasts_) {
        result_ = apply(call_, Binary::Add, result_, call_.input(kResidual));
        if (call_.has("function")) {
            const Tensor activated = apply(call_, activation_of(call_), result_);
            result_ = call_.has("gates") ? apply(call_, Binary::Mul, result_, activated) : activated;
        }
    }
    call_.set_output(result_);
}

}  // namespace narrowcast
