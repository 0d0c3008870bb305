// The int8 Conv. Its data is floats, or the bytes that the one before it wrote for it.
#include <cstring>
#include <numeric>
#include <optional>

#include "ops/byte_images.h"
#include "ops/operators.h"
#include "ops/strided.h"
#include "ops/window.h"

namespace narrowcast {
namespace {

Tensor quantized_input(Call& call, const Window& window) {
    if (call.input(kData).dtype == DType::UInt8) return call.input(kData);
    const Tensor data = with_layout(call, call.input(kData), true);
    const Tensor images = allocate_byte_images(call, data.shape);
    const ImageQuantizer quantizer(call, ImageQuantizer::kOwn, window.channels);
    for (int64_t image = 0; image < window.batch; ++image)
        quantizer.quantize(DataReader(call, data), images, image);
    return images;
}

// Whether the product is whole panels, after which only a residual and a clamp follow.
bool only_clamps(const Call& call, const Epilogue& epilogue) {
    const Product product = epilogue.product();
    const Unary function = product.activation.kind;
    return (function == Unary::Identity || function == Unary::Relu || function == Unary::Clip) &&
           !product.activation.gates && !product.widens && product.columns % kPanelWidth == 0 &&
           !call.has("group") && call.has_input(kResidual) == (product.residual != nullptr);
}

bool has_conv_tiles(const Call& call, const Epilogue& epilogue) {
    return weights_kernel(call).convolve && call.dtype() == DType::Float32 && only_clamps(call, epilogue);
}

void multiply_by_conv_tiles(Call& call, const Product& product, const ByteOutput& output, int64_t rows) {
    constexpr int64_t kBlockRows = 12 * kConvTileRows;
    const int64_t strips = divide_up(product.columns, kConvTileColumns), depth = product.taps * product.depth;
    // Each thread's tasks are neighbours. They divide the weights or the pixels, whichever is the more to
    // read, and the rows are cut further until every thread has as many tasks.
    const int64_t pixel_bytes = product.depth + product.columns * (output.keeps_floats ? 5 : 1);
    const bool by_strips = depth * product.columns > rows * pixel_bytes;
    const int64_t multiple = call.threads() / (by_strips ? std::gcd(strips, call.threads()) : 1);
    const int64_t count = round_up(divide_up(rows, kBlockRows), multiple);
    const EvenParts blocks(rows, std::max<int64_t>(divide_up(rows, count), kConvTileRows));
    // Finishing an output takes about as long as 64 of its multiply-adds.
    const double cost = double(rows) * double(depth + 64) * double(product.columns) / kConvTileColumns;
    call.parallel(blocks.count() * strips, cost, [&](int64_t task, int) {
        const int64_t block = by_strips ? task % blocks.count() : task / strips;
        const int64_t strip = by_strips ? task / blocks.count() : task % strips;
        const int64_t first = blocks.start(block), end = first + blocks.size(block);
        if (product.kernel->convolve(product, output, first, end, strip * kConvTileColumns)) return;
        for (int64_t image = first / output.rows_per_image; image * output.rows_per_image < end; ++image)
            __atomic_store_n(output.misfits + image, 1, __ATOMIC_RELAXED);
    });
}

// Multiplies the windows of some images by each group's filters.
class ByteWindows {
  public:
    ByteWindows(Call& call, const Window& window, const Tensor& images)
        : call_(call),
          kernel_(weights_kernel(call)),
          groups_(call.has("group") ? call.integer("group") : 1),
          words_(divide_up(window.channels / groups_, 4)),
          window_(in_words(window)),
          scales_(scales_of(images)),
          pixels_(window.is_padded() || window.channels % (4 * groups_) ? padded(window, images) : images),
          whole_rows_(groups_ == 1 && window.x.dilation == 1),
          taps_(tap_offsets(window_, whole_rows_)) {
        if (window_.pixels() != window.batch * window.y.padded() * window.x.padded())
            offsets_ = window_offsets(call, window_);
    }

    int64_t depth() const { return 4 * words_ * window_.y.kernel * window_.x.kernel; }
    int64_t pixels_per_image() const { return window_.y.out * window_.x.out; }

    // One past the last image from `first` on that has its scale. A NaN equals none.
    int64_t end_of_run(int64_t first) const {
        int64_t end = first + 1;
        while (end < window_.batch && scales_[end].scale == scales_[first].scale &&
               scales_[end].zero_point == scales_[first].zero_point)
            ++end;
        return end;
    }

    // The images must share a scale. `output` needs a product that `only_clamps`.
    void multiply(const Epilogue& epilogue, int64_t first, int64_t end,
                  const ByteOutput* output = nullptr) const {
        const int64_t columns = call_.integer("columns"), first_row = first * pixels_per_image();
        const Tensor scales = call_.allocate(DType::Float32, {columns + kPanelWidth});
        const float* own = call_.input(kColumnScales).as<float>();
        std::fill_n(std::transform(own, own + columns, scales.as<float>(),
                                   [step = scales_[first].scale](float scale) { return scale * step; }),
                    kPanelWidth, 0.0f);

        const Tensor& weights = call_.input(kWeights);
        std::vector<Product> products;
        for (int64_t group = 0; group < groups_; ++group) {
            const int64_t first_column = group * columns / groups_;
            Product& product = products.emplace_back(from_row(epilogue.product(first_column), first_row));
            product.columns = columns / groups_;
            product.column_scales = scales.as<float>() + first_column;
            product.row_stride = window_.channels;
            product.row_offsets = offsets_.data ? offsets_.as<int64_t>() + first_row : nullptr;
            product.rows =
                pixels_.as<uint32_t>() + group * words_ + (offsets_.data ? 0 : first_row * window_.channels);
            product.zero_point = scales_[first].zero_point - (kernel_.rows == DType::Int8 ? 128 : 0);
            product.tap_offsets = taps_.data();
            product.taps = std::ssize(taps_);
            product.depth = 4 * words_ * (whole_rows_ ? window_.x.kernel : 1);
            use_panels(product, kernel_, weights.at(group * weights.size() / groups_),
                       product.taps * product.depth);
        }
        const int64_t rows = (end - first) * pixels_per_image();
        Product& product = products[0];
        const Tensor lengths = kernel_.measure_blocks ? block_lengths(first, end) : Tensor();
        if (lengths.data)
            product.block_lengths =
                lengths.as<int32_t>() + (static_cast<const char*>(product.rows) - pixels_.data) / kByteBlock;
        const ByteOutput only_floats{{}, nullptr, true, pixels_per_image(), nullptr};
        if (has_conv_tiles(call_, epilogue))
            return multiply_by_conv_tiles(call_, product,
                                          with_margins(output ? *output : only_floats, product), rows);
        if (!output && product.sum_grids) output = &only_floats;
        if (output) {
            product.finish = call_.kernels.finish_as_bytes;
            product.context = output;
            product.outgrows_cache &= output->keeps_floats;
        }
        multiply_in_parallel(call_, products, rows);
    }

  private:
    ByteOutput with_margins(ByteOutput output, const Product& product) const {
        const WindowAxis& y = window_.y;
        if (product.zero_point || product.taps < 2) return output;
        if (!y.inside(y.source(0, 0))) output.top_rows = window_.x.out;
        if (!y.inside(y.source(y.out - 1, y.kernel - 1))) output.bottom_rows = window_.x.out;
        return output;
    }

    // Laid out as the pixels are, with room to read a vector. Only those of these images are written.
    Tensor block_lengths(int64_t first, int64_t end) const {
        const int64_t blocks = window_.y.padded() * window_.x.padded() * 4 * window_.channels / kByteBlock;
        const Tensor lengths = call_.allocate(DType::Int32, {window_.batch * blocks + kPanelWidth});
        call_.parallel_ranges((end - first) * blocks, kByteBlock / 8, [&](int64_t from, int64_t to, int) {
            const int64_t start = first * blocks + from;
            kernel_.measure_blocks(pixels_.as<uint8_t>() + start * kByteBlock, to - from,
                                   scales_[first].zero_point, lengths.as<int32_t>() + start);
        });
        return lengths;
    }

    Window in_words(Window window) const {
        window.channels = groups_ * words_;
        return window;
    }

    // With the padding written out, and each group's channels in whole words. What fills a word meets zero
    // weights.
    Tensor padded(const Window& window, const Tensor& images) const {
        const WindowAxis &y = window.y, &x = window.x;
        const int64_t pixel = 4 * window_.channels, line = x.padded() * pixel,
                      run = window.channels / groups_;
        const Tensor result = call_.allocate(DType::UInt8, {window.batch, y.padded(), line});
        const int flip = kernel_.rows == DType::Int8 ? 0x80 : 0;
        call_.parallel_ranges(window.batch * y.padded(), line / 4, [&](int64_t first, int64_t end, int) {
            for (int64_t row = first; row < end; ++row) {
                const int64_t image = row / y.padded(), source = row % y.padded() - y.before;
                const int zero = scales_[image].zero_point ^ flip;
                char* out = result.at(row * line);
                if (!y.inside(source)) {
                    std::memset(out, zero, line);
                    continue;
                }
                std::memset(out, zero, x.before * pixel);
                out += x.before * pixel;
                std::memset(out + x.in * pixel, zero, x.after * pixel);
                const char* in = images.at((image * y.in + source) * x.in * window.channels);
                if (run % 4 == 0)
                    std::memcpy(out, in, x.in * pixel);
                else
                    spread_runs(in, run, x.in * groups_, out);
            }
        });
        return result;
    }

    static void spread_runs(const char* in, int64_t run, int64_t runs, char* out) {
        if (run < 4)
            for (; runs > 0; --runs, in += run, out += 4) std::memcpy(out, in, 4);
        for (; runs > 0; --runs, in += run)
            for (int64_t byte = 0; byte < run; byte += 4, out += 4) std::memcpy(out, in + byte, 4);
    }

    Call& call_;
    const ProductKernel& kernel_;
    int64_t groups_, words_;
    Window window_;  // Its channels count 32-bit words.
    const RowScale* scales_;
    Tensor pixels_, offsets_;
    bool whole_rows_;
    Shape taps_;
};

// The step's last output is the bytes. They are written for the bounds, and again for an image that outgrew
// them or is far weaker.
void convolve_to_bytes(Call& call, const ByteWindows& windows, const Epilogue& epilogue,
                       const ImageQuantizer& next) {
    const Tensor& floats = epilogue.result();
    const Tensor images = allocate_byte_images(call, floats.shape);
    const int64_t batch = floats.shape[0], size = volume(floats.shape, 1);
    // Storing floats spares a misfit the second product. It costs under a hundredth beside a deep one, and
    // little more for a small image, whose peaks calibration knows least.
    const bool gives_floats = call.output_count() > 1;
    const bool keeps_floats =
        gives_floats || windows.depth() >= 1024 || (windows.pixels_per_image() <= 256 && !next.clips());
    std::vector<uint8_t> misfits(batch);
    for (int64_t first = 0, end; first < batch; first = end) {
        const ByteOutput output{next.expected_coding(), images.as<uint8_t>() + first * size, keeps_floats,
                                windows.pixels_per_image(), misfits.data() + first};
        windows.multiply(epilogue, first, end = windows.end_of_run(first), &output);
    }
    for (int64_t image = 0; image < batch; ++image) {
        scales_of(images)[image] = next.expected_scale();
        if (!misfits[image] && !next.may_be_weak(images, image)) continue;
        // Only the plain way notes an overflow of 16 bits.
        if (!keeps_floats || floats.dtype != DType::Float32) windows.multiply(epilogue, image, image + 1);
        next.quantize(DataReader(call, floats, DType::Float32), images, image);
    }
    if (gives_floats) call.set_output(floats);
    call.set_output(images, call.output_count() - 1);
}

void byte_convolution(Call& call) {
    const Window window(call, call.input(kData).shape);
    const int64_t columns = call.integer("columns");
    const Tensor input = quantized_input(call, window);
    const ByteWindows windows(call, window, input);
    const bool residual_is_spent = call.may_overwrite(kResidual);
    Epilogue epilogue(call, window.output_shape(columns), columns, true);
    std::optional<ImageQuantizer> next;
    if (call.has("next_low")) next.emplace(call, ImageQuantizer::kNext, columns);
    // That halves what passes through the caches. A product whose floats are not kept may have to be done
    // again.
    const bool keeps_floats = !next || call.output_count() > 1;
    if (residual_is_spent && keeps_floats && has_conv_tiles(call, epilogue)) epilogue.overwrite_residual();
    if (next && next->has_bounds() && only_clamps(call, epilogue))
        return convolve_to_bytes(call, windows, epilogue, *next);

    for (int64_t first = 0, end; first < window.batch; first = end)
        windows.multiply(epilogue, first, end = windows.end_of_run(first));
    epilogue.publish();
    if (!next) return;
    // A residual that broadcasts may have given the result another shape, which its readers then refuse.
    const Tensor& result = epilogue.result();
    if (result.rank() != input.rank() || result.shape[1] != columns)
        return call.set_output(result, call.output_count() - 1);
    const Tensor floats = with_layout(call, result, true), images = allocate_byte_images(call, floats.shape);
    for (int64_t image = 0; image < floats.shape[0]; ++image)
        next->quantize(DataReader(call, floats, DType::Float32), images, image);
    call.set_output(images, call.output_count() - 1);
}

}  // namespace

OperatorTable byte_convolution_operators() { return {{"int8_conv", {byte_convolution, true}}}; }

}  // namespace narrowcast
