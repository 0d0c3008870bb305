#include "ops/product.h"

#include <cmath>
#include <cstring>
#include <optional>

#include "isa.h"
#include "ops/elementwise.h"
#include "ops/quantizers.h"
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

// Shares a product between threads, as blocks of rows times strips of panels.
class Blocking {
  public:
    Blocking(const Call& call, const Product& product, int64_t rows, int64_t groups = 1)
        : call_(call),
          strips_(strips_of(*product.kernel, product.columns)),
          rows_(rows),
          across_(groups * strips_.count()),
          cost_(double(std::max<int64_t>(rows, 4)) * double(product.taps * product.depth) /
                (product.kernel->quantize_row ? 2 : 1) *
                double(groups * divide_up(product.columns, kPanelWidth))) {
        if (rows == 0 || across_ == 0) return;
        // A block of rows stays in the second-level cache while the panels stream past it.
        const int64_t row_bytes = std::max<int64_t>(product.kernel->row_bytes(product.depth), 1);
        const int64_t fitting = std::clamp<int64_t>(second_level_cache() / 2 / row_bytes, 64, 192);
        const TileSet& tiles = product.kernel->tiles[strips_.size(0) - 1];
        const bool has_rows_for_all = rows >= std::max(16, 2 * tiles.tallest) * call.threads();
        // Many threads get few tasks each, and would wait for whoever has one more.
        if (call.threads() > 4 && !has_rows_for_all && rows > tiles.tallest && groups == 1 &&
            tiles.row_multiple == 1) {
            const Sharing even =
                share_evenly(*product.kernel, rows, product.columns, fitting, call.threads(), 8, 0.25);
            block_ = divide_up(rows, even.blocks);
            across_ = even.strips;
            shared_panels_ = divide_up(product.columns, kPanelWidth);
            return;
        }
        const int64_t to_share =
            std::min(divide_up(4 * call.threads(), across_), divide_up(rows, tiles.tallest));
        int64_t blocks = std::max(divide_up(rows, fitting), to_share);
        // With enough rows, each thread takes its own: it then reads what it wrote, not another's cache.
        if (has_rows_for_all) blocks = round_up(blocks, call.threads());
        block_ = round_up(divide_up(rows, blocks), tiles.row_multiple);
    }

    int64_t rows_per_block() const { return block_; }
    int64_t blocks() const { return divide_up(rows_, block_); }

    // Calls body(first_row, end_row, group, first_panel, panels, thread).
    template <class Body>
    void run(const Body& body) const {
        call_.parallel(blocks() * across_, cost_, [&](int64_t task, int thread) {
            const int64_t block = quotient(task, across_), rest = task - block * across_;
            const int64_t first = block * block_, end = std::min(rows_, first + block_);
            if (shared_panels_) {  // The narrower strips lie among the wider, so that all shares are alike.
                const int64_t panel = rest * shared_panels_ / across_;
                return body(first, end, 0, panel, (rest + 1) * shared_panels_ / across_ - panel, thread);
            }
            const int64_t group = quotient(rest, strips_.count()), strip = rest - group * strips_.count();
            body(first, end, group, strips_.start(strip), strips_.size(strip), thread);
        });
    }

  private:
    // A small model's tasks are brief enough for dividing to show.
    static int64_t quotient(int64_t count, int64_t size) { return count < size ? 0 : count / size; }

    const Call& call_;
    EvenParts strips_;
    int64_t rows_, across_, block_ = 1, shared_panels_ = 0;
    double cost_;
};

// Blocks of a product's rows, copied out of the data in the form that its kernel reads.
class RowBlocks {
  public:
    RowBlocks(Call& call, const Product& product, const Tensor& data, int64_t blocks, int64_t rows)
        : product_(product),
          kernel_(*product.kernel),
          read_data_(call, data),
          in_place_(read_data_.is_needless() && !product.tap_offsets ? data.as<float>() : nullptr),
          multipliers_(call.has_input(kMultipliers) ? call.input(kMultipliers).as<float>() : nullptr),
          asymmetric_(kernel_.quantize_row && call.integer("asymmetric")),
          grid_(call.has_input(kGrid) ? std::optional(grid_for(call, kGrid, data)) : std::nullopt),
          depth_(product.taps * product.depth),
          row_bytes_(kernel_.row_bytes(depth_)),
          stride_(padded_stride(row_bytes_ / 4)),
          rows_(round_up(rows, 16)),
          // The scales, the zero points, and the rows, which a tile may read a step past.
          memory_(call.allocate(
              DType::Float32,
              {blocks, 2 * rows_ + round_up((rows + kernel_.tiles[0].row_multiple - 1) * stride_, 16)})),
          floats_(kernel_.quantize_row && !in_place_ ? call.scratch_per_thread(depth_) : Tensor()) {}

    // Writes the product's rows [first, end) to a block, from its row `place` on.
    void fill(int64_t block, int64_t place, int64_t first, int64_t end, int thread) const {
        float* out = row_of(memory_, block) + 2 * rows_ + place * stride_;
        const bool is_dense = !product_.row_offsets && depth_ * size_of(kernel_.rows) == 4 * stride_;
        if (is_dense && !kernel_.quantize_row)
            return read_data_.to(kernel_.rows, first * depth_, (end - first) * depth_, out);
        for (int64_t row = first; row < end; ++row, ++place, out += stride_) {
            const int64_t start = product_.row_offsets ? product_.row_offsets[row] : row * depth_;
            if (kernel_.quantize_row) {
                if (!in_place_) gather(DType::Float32, start, row_of(floats_, thread));
                const float* values = in_place_ ? in_place_ + start : row_of(floats_, thread);
                const RowScale found = kernel_.quantize_row(
                    {values, depth_, asymmetric_, multipliers_, grid_ ? &*grid_ : nullptr}, out);
                row_of(memory_, block)[place] = found.scale;
                zero_points(block)[place] = found.zero_point;
            } else {
                const int64_t filled = gather(kernel_.rows, start, out);
                if (filled < row_bytes_)
                    std::memset(reinterpret_cast<char*>(out) + filled, 0, row_bytes_ - filled);
            }
        }
    }

    // A product of these rows, over a block whose first row is the product's row `first`.
    Product over(const Product& product, int64_t block, int64_t first) const {
        Product part = from_row(product, first);
        part.rows = row_of(memory_, block) + 2 * rows_;
        part.row_stride = stride_;
        part.row_offsets = part.tap_offsets = nullptr;
        part.taps = 1;
        part.depth = depth_;
        if (kernel_.quantize_row) {
            part.row_scales = row_of(memory_, block);
            part.zero_points = zero_points(block);
        }
        return part;
    }

  private:
    int32_t* zero_points(int64_t block) const {
        return reinterpret_cast<int32_t*>(row_of(memory_, block) + rows_);
    }

    // Returns the bytes written.
    int64_t gather(DType dtype, int64_t start, void* out) const {
        const int64_t tap_bytes = product_.depth * size_of(dtype);
        for (int64_t tap = 0; tap < product_.taps; ++tap)
            read_data_.to(dtype, start + (product_.tap_offsets ? product_.tap_offsets[tap] : 0),
                          product_.depth, static_cast<char*>(out) + tap * tap_bytes);
        return product_.taps * tap_bytes;
    }

    const Product& product_;
    const ProductKernel& kernel_;
    DataReader read_data_;
    const float *in_place_, *multipliers_;
    bool asymmetric_;
    std::optional<Grid> grid_;
    int64_t depth_, row_bytes_, stride_, rows_;
    Tensor memory_, floats_;
};

// Writing over a residual that nothing else will read spares fetching other memory into the cache.
bool may_overwrite_residual(const Call& call, const Shape& shape, bool channels_last) {
    if (!call.has("ends_residual")) return false;
    const Tensor& residual = call.input(kResidual);
    return residual.owner.use_count() == 1 && residual.dtype == call.dtype() && residual.shape == shape &&
           residual.channels_last == channels_last;
}

DType rounding_dtype(const Call& call) {
    return call.has("widens_from") ? static_cast<DType>(call.integer("widens_from")) : call.dtype();
}

}  // namespace

const ProductKernel& weights_kernel(const Call& call) {
    return *product_kernel(call.integer("kernel")).kernel;
}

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

void DataReader::to(DType dtype, int64_t offset, int64_t count, void* out) const {
    if (dtype == DType::Float32) return (*this)(offset, count, static_cast<float*>(out));
    if (dtype == data_.dtype) return void(std::memcpy(out, data_.at(offset), count * size_of(dtype)));
    call_.note_overflow(call_.kernels.narrow(dtype, data_.as<float>() + offset, out, count));
}

Product from_row(Product product, int64_t first) {
    const int64_t offset = first * product.out_stride, size = size_of(product.dtype);
    product.out = static_cast<char*>(product.out) + offset * (product.widens ? sizeof(float) : size);
    if (product.residual) product.residual = static_cast<const char*>(product.residual) + offset * size;
    return product;
}

void multiply_here(Call& call, const Product& product, int64_t rows) {
    call.note_overflow(multiply_rows(call.kernels, product, rows));
}

void multiply_in_parallel(Call& call, std::span<const Product> products, int64_t rows) {
    Blocking(call, products[0], rows, std::ssize(products))
        .run([&](int64_t first, int64_t end, int64_t group, int64_t panel, int64_t panels, int) {
            call.note_overflow(multiply_strip(call.kernels, products[group], first, end, panel, panels));
        });
}

void multiply_data(Call& call, Product product, const Tensor& data, int64_t rows) {
    multiply_data({&call, 1}, {&product, 1}, data, rows);
}

void multiply_data(std::span<Call> calls, std::span<Product> products, const Tensor& data, int64_t rows) {
    Call& call = calls[0];
    const Product shared = products[0];
    const ProductKernel& kernel = *shared.kernel;
    const Blocking blocking(call, shared, rows, std::ssize(products));
    const auto multiply_as_they_are = [&] {
        blocking.run([&](int64_t first, int64_t end, int64_t index, int64_t panel, int64_t panels, int) {
            calls[index].note_overflow(
                multiply_strip(call.kernels, products[index], first, end, panel, panels));
        });
    };
    if (kernel.rows == DType::Float32 && kernel.reads_windows && DataReader(call, data).is_needless()) {
        for (Product& product : products) {
            product.rows = data.data;
            product.row_stride = product.depth;
        }
        return multiply_as_they_are();
    }
    if (blocking.blocks() < call.threads() &&
        (kernel.quantize_row || call.threads() > 2 * blocking.blocks())) {
        // Threads would repeat too much of each other's work, so they first share the preparing.
        const RowBlocks all(call, shared, data, 1, rows);
        call.parallel_ranges(
            rows, 2 * shared.taps * shared.depth,
            [&](int64_t first, int64_t end, int thread) { all.fill(0, first, first, end, thread); });
        for (Product& product : products) product = all.over(product, 0, 0);
        return multiply_as_they_are();
    }
    // Each thread prepares the block that it is working on, in memory that stays in its own cache.
    const RowBlocks own(call, shared, data, call.threads(), blocking.rows_per_block());
    PreparedBlocks prepared(call);
    blocking.run([&](int64_t first, int64_t end, int64_t index, int64_t panel, int64_t panels, int thread) {
        if (prepared.moves_to(first, thread)) own.fill(thread, 0, first, end, thread);
        calls[index].note_overflow(multiply_strip(call.kernels, own.over(products[index], thread, first), 0,
                                                  end - first, panel, panels));
    });
}

Epilogue::Epilogue(Call& call, Shape shape, int64_t columns, bool channels_last)
    : call_(call),
      columns_(columns),
      residual_broadcasts_(call.has_input(kResidual) && call.input(kResidual).shape != shape),
      result_(may_overwrite_residual(call, shape, channels_last)
                  ? call.input(kResidual)
                  : call.allocate(call.dtype(), std::move(shape), channels_last)),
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
    product.outgrows_cache = result_.bytes() > second_level_cache();
    product.widens = product.dtype != result_.dtype;
    if (bias_.data) product.bias = bias_.as<float>() + first_column;
    if (column_scales_.data) product.column_scales = column_scales_.as<float>() + first_column;
    if (residual_.data) product.residual = residual_.at(first_column);
    if (residual_.data && call_.has_input(kSumGrids)) product.sum_grids = call_.input(kSumGrids).as<Grid>();
    if (call_.has("block") && call_.has_input(kBlockScales)) {
        const Tensor& table = call_.input(kBlockScales);
        product.blocks = {table.as<float>(), call_.integer("block"), table.shape[2] > 1};
    }
    if (!residual_broadcasts_) product.activation = activation_of(call_);
    return product;
}

void Epilogue::publish() {
    if (residual_broadcasts_) {
        const Tensor& residual = call_.input(kResidual);
        result_ = call_.has_input(kSumGrids)
                      ? sum_on_grids(call_, result_, residual, call_.input(kSumGrids).as<Grid>(), -INFINITY)
                      : apply(call_, Binary::Add, result_, residual);
        if (call_.has("function")) {
            const Tensor activated = apply(call_, activation_of(call_), result_);
            result_ = call_.has("gates") ? apply(call_, Binary::Mul, result_, activated) : activated;
        }
    }
    call_.set_output(result_);
}

}  // namespace narrowcast
