#include "ops/product.h"

#include "ops/elementwise.h"
#include "ops/strided.h"
#include "ops/values.h"

namespace narrowcast {
namespace {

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

bool reads_data_in_place(const Call& call, const Tensor& data) {
    return data.dtype == DType::Float32 && !call.has("round_through");
}

void read_data(Call& call, const Tensor& data, int64_t offset, int64_t count, float* out) {
    if (data.dtype != DType::Float32 || !call.has("round_through"))
        return call.kernels.widen(data.dtype, data.at(offset), out, count);
    const auto through = static_cast<DType>(call.integer("round_through"));
    call.note_overflow(call.kernels.round(through, data.as<float>() + offset, out, count));
}

void multiply_here(Call& call, const Product& product, int64_t rows) {
    for (int64_t panel = 0; panel * kPanelWidth < product.columns; ++panel)
        call.note_overflow(call.kernels.multiply(product, 0, rows, panel));
}

void multiply_in_parallel(Call& call, const Product& product, int64_t rows) {
    const int64_t panels = divide_up(product.columns, kPanelWidth), depth = product.taps * product.depth;
    if (rows == 0 || panels == 0) return;
    // A block of rows stays in the second-level cache while the panels stream past it.
    constexpr int64_t kBlockFloats = 64 * 1024, kTileRows = 6;
    const int64_t fitting = std::clamp<int64_t>(kBlockFloats / std::max<int64_t>(product.depth, 1), 64, 192);
    const int64_t to_share = std::min(divide_up(4 * call.threads(), panels), divide_up(rows, kTileRows));
    int64_t blocks = std::max(divide_up(rows, fitting), to_share);
    // With enough rows, each thread takes its own: it then reads what it wrote, not the other cores' caches.
    if (rows >= 24 * call.threads()) blocks = round_up(blocks, call.threads());
    const int64_t block = divide_up(rows, blocks);
    const double cost = double(std::max<int64_t>(rows, 4)) * double(depth) * double(panels);
    call.parallel(divide_up(rows, block) * panels, cost, [&](int64_t task, int) {
        const int64_t first = task / panels * block;
        call.note_overflow(
            call.kernels.multiply(product, first, std::min(rows, first + block), task % panels));
    });
}

Epilogue::Epilogue(Call& call, Shape shape, int64_t columns, bool channels_last)
    : call_(call),
      columns_(columns),
      result_(call.allocate(call.dtype(), std::move(shape), channels_last)),
      bias_(per_column(call, kBias, columns)),
      column_scales_(per_column(call, kColumnScales, columns)) {
    if (!call.has_input(kResidual)) return;
    residual_broadcasts_ = call.input(kResidual).shape != result_.shape;
    if (!residual_broadcasts_) residual_ = with_layout(call, call.input(kResidual), channels_last);
}

Product Epilogue::product(int64_t first_column) const {
    Product product;
    product.columns = product.out_stride = columns_;
    product.out = result_.at(first_column);
    product.dtype = result_.dtype;
    if (bias_.data) product.bias = bias_.as<float>() + first_column;
    if (column_scales_.data) product.column_scales = column_scales_.as<float>() + first_column;
    if (residual_.data) product.residual = residual_.at(first_column);
    if (!residual_broadcasts_) product.activation = activation_of(call_);
    return product;
}

void Epilogue::publish() {
    if (residual_broadcasts_) {
        result_ = apply(call_, Binary::Add, result_, call_.input(kResidual));
        if (call_.has("function")) result_ = apply(call_, activation_of(call_), result_);
    }
    call_.set_output(result_);
}

}  // namespace narrowcast
