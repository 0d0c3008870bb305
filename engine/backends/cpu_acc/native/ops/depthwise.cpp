// Depthwise convolution, a line at a time, with or without the 1x1 convolutions on either side of it.
//
// The wide images between those three are the largest of a mobile network. When they run together, each
// thread holds only the few lines that a window spans, and those stay in its cache.
#include <bit>
#include <cmath>
#include <optional>

#include "isa.h"
#include "ops/operators.h"
#include "ops/product.h"
#include "ops/strided.h"
#include "ops/values.h"
#include "ops/window.h"

namespace narrowcast {
namespace {

// Multiplies runs of pixels on the calling thread, for a 1x1 convolution.
class Pointwise {
  public:
    // It must be one that `suits`.
    Pointwise(Call& call, const Product& product, int64_t most_pixels)
        : call_(call),
          product_(product),
          rows_(call.scratch_per_thread(most_pixels * call.integer("channels"))) {
        product_.depth = call.integer("channels");
        use_panels(product_, weights_kernel(call), call.input(kWeights).data, product_.depth);
        product_.row_stride = product_.kernel->row_bytes(product_.depth) / 4;
    }

    static bool suits(const Call& call) {
        const ProductKernel& kernel = weights_kernel(call);
        const int64_t depth = call.integer("channels");
        return kernel.reads_windows && kernel.row_bytes(depth) == depth * size_of(kernel.rows);
    }

    const Product& product() const { return product_; }

    // Multiplies `pixels` rows of the data, from element `offset` on, as `part` says.
    void multiply(Product part, const Tensor& data, int64_t offset, int64_t pixels, int thread) const {
        const DataReader read_data(call_, data);
        part.rows = data.at(offset);
        if (!read_data.is_already(part.kernel->rows)) {
            read_data.to(part.kernel->rows, offset, pixels * part.depth, row_of(rows_, thread));
            part.rows = row_of(rows_, thread);
        }
        multiply_here(call_, part, pixels);
    }

  private:
    Call& call_;
    Product product_;
    Tensor rows_;
};

// The same product, keeping its rounded outputs as float32.
Product into_floats(Product product, float* out) {
    product.out = out;
    product.widens = product.dtype != DType::Float32;
    product.outgrows_cache = false;
    return product;
}

// Applies the product's residual, activation and rounding to dense sums, as if they were rows of one panel.
bool finish_dense(const Kernels& kernels, Product product, float* sums, int64_t count) {
    product.bias = nullptr;
    product.columns = product.out_stride = kPanelWidth;
    bool overflowed = false;
    const int64_t rows = count / kPanelWidth;
    for (int64_t row = 0; row < rows; row += kMostFinishedRows)
        overflowed |= kernels.finish(product, row, std::min(kMostFinishedRows, rows - row), 0,
                                     sums + row * kPanelWidth);
    product.columns = count % kPanelWidth;
    if (product.columns > 0) overflowed |= kernels.finish(product, rows, 1, 0, sums + rows * kPanelWidth);
    return overflowed;
}

// A line's bounds do all of the product's work but rounding, if there is no more to it than clamping.
bool takes_over(DepthwiseLine& line, const Product& product) {
    const auto [kind, alpha, beta, gates] = product.activation;
    if (product.residual || gates) return false;
    if (kind == Unary::Relu) line.floor = 0;
    if (kind == Unary::Clip) line.floor = alpha, line.ceiling = beta;
    return kind == Unary::Identity || kind == Unary::Relu || kind == Unary::Clip;
}

// `before` and `after` are the 1x1 convolutions, or null. The weights are [kernel row, member, kernel column,
// channel].
void convolve_by_lines(Call* before, Call& call, Call* after, const Window& window) {
    const WindowAxis &y = window.y, &x = window.x;
    const int64_t channels = window.channels;
    const Tensor data = with_layout(call, (before ? *before : call).input(kData), true);
    const Tensor weights = as_float32(call, call.input(kWeights));

    // A long line is cut into stretches, and each is like an image of its own.
    constexpr int64_t kLongestStretch = 16384;
    const int64_t most_pixels = std::max<int64_t>(56, kLongestStretch / channels / x.stride);
    const int64_t pixels = divide_up(x.out, divide_up(x.out, most_pixels)),
                  stretches = divide_up(x.out, pixels);
    const int64_t input_pixels = std::min(x.in, (pixels - 1) * x.stride + x.reach());

    // A task is a band of lines, which are projected together. Each thread gets as many bands as the next.
    constexpr int64_t kBandFloats = 8192, kBandPixels = 48;
    const int64_t tallest = std::max(kBandFloats / (pixels * channels), divide_up(kBandPixels, pixels));
    const int64_t sharers = divide_up(call.threads(), std::max<int64_t>(window.batch * stretches, 1));
    const int64_t bands = std::min(y.out, round_up(divide_up(y.out, tallest), sharers));
    const int64_t projected_lines = after && stretches == 1 ? divide_up(y.out, bands) : 1;

    Call& last = after ? *after : call;
    const int64_t columns = last.integer("columns");
    Epilogue result(last, window.output_shape(columns), columns, true);
    std::optional<Epilogue> first_stage, middle_stage;
    std::optional<Pointwise> expansion, projection;
    if (before)
        expansion.emplace(*before, first_stage.emplace(*before, Shape{0}, channels, false).product(),
                          input_pixels);
    if (after) projection.emplace(*after, result.product(), projected_lines * pixels);
    const Product own = (after ? middle_stage.emplace(call, Shape{0}, channels, false) : result).product();

    DepthwiseLine pattern{.height = y.kernel,
                          .width = x.kernel,
                          .stride = x.stride,
                          .dilation = x.dilation,
                          .channels = channels,
                          .group = call.integer("members"),
                          .filters = weights.as<float>(),
                          .bias = own.bias};
    const bool only_clamps = takes_over(pattern, own);

    // Each thread keeps a ring of input lines, and a note of which each is. A power of two spares dividing.
    const bool in_place = !before && DataReader(call, data).is_needless();
    const int64_t ring = in_place ? 0 : std::bit_ceil(uint64_t(std::min(y.reach(), y.in))),
                  slot = round_up(input_pixels * channels, 16);
    const int64_t line_size = round_up(pixels * channels, 16);
    const Tensor floats = call.scratch_per_thread(volume({ring, slot}) + (1 + projected_lines) * line_size);
    const Tensor notes = call.scratch_per_thread(2 * (ring + y.kernel));
    std::fill_n(notes.as<int64_t>(), notes.size() / 2, -1);

    // `place` is the line's in the ring.
    const auto input_line = [&](int64_t line, int64_t place, int64_t left, int64_t count,
                                int thread) -> const float* {
        const int64_t pixel = line * x.in + left;
        if (in_place) return data.as<float>() + pixel * channels;
        const int64_t offset = thread * floats.shape[1] + place * slot;
        float* held = floats.as<float>() + offset;
        // Two stretches may start at one pixel, but not also end at one.
        const int64_t note = pixel * (input_pixels + 1) + count;
        if (std::exchange(reinterpret_cast<int64_t*>(row_of(notes, thread))[place], note) == note)
            return held;
        if (!expansion) return DataReader(call, data)(pixel * channels, count * channels, held), held;
        expansion->multiply(into_floats(expansion->product(), held), data, pixel * data.shape[1], count,
                            thread);
        if (const DataReader read_held(call, floats); !read_held.is_needless())
            read_held(offset, count * channels, held);
        return held;
    };

    // Computes a line of one stretch, as `part` says.
    const auto output_line = [&](int64_t image, int64_t first_pixel, int64_t row, const Product& part,
                                 int thread) {
        DepthwiseLine line = pattern;
        line.pixels = std::min(pixels, x.out - first_pixel);
        const int64_t left = std::clamp<int64_t>(x.source(first_pixel, 0), 0, x.in);
        line.input_pixels =
            std::clamp(x.source(first_pixel + line.pixels - 1, x.kernel - 1) + 1, left, x.in) - left;
        line.left = x.source(first_pixel, 0) - left;
        auto* lines = reinterpret_cast<const float**>(row_of(notes, thread)) + ring;
        for (int64_t tap = 0; tap < y.kernel; ++tap) {
            const int64_t source = y.source(row, tap);
            lines[tap] = y.inside(source) ? input_line(image * y.in + source, source & (ring - 1), left,
                                                       line.input_pixels, thread)
                                          : nullptr;
        }
        line.lines = lines;
        const bool is_direct = only_clamps && (part.widens || part.dtype == DType::Float32);
        line.out = is_direct ? static_cast<float*>(part.out) : row_of(floats, thread) + ring * slot;
        call.kernels.depthwise(line);
        const int64_t count = line.pixels * channels;
        if (!only_clamps)
            call.note_overflow(finish_dense(call.kernels, part, line.out, count));
        else if (!is_direct)
            call.note_overflow(call.kernels.narrow(part.dtype, line.out, part.out, count));
        else if (part.widens)
            call.note_overflow(call.kernels.round(part.dtype, line.out, line.out, count));
    };

    // Sharing pays sooner than its sums suggest: the step before has left each thread's lines in its cache.
    const double cost = 3 * double(window.pixels()) * double(divide_up(channels, kPanelWidth)) *
                        double(y.kernel * x.kernel * pattern.group + 8 + (after ? columns : 0));
    call.parallel(window.batch * stretches * bands, cost, [&](int64_t task, int thread) {
        const int64_t image = task / bands / stretches, first_pixel = task / bands % stretches * pixels;
        const int64_t bottom = (task % bands + 1) * y.out / bands,
                      width = std::min(pixels, x.out - first_pixel);
        const int64_t kept = thread * floats.shape[1] + ring * slot + line_size;
        for (int64_t top = task % bands * y.out / bands; top < bottom; top += projected_lines) {
            const int64_t pixel = (image * y.out + top) * x.out + first_pixel,
                          lines = std::min(projected_lines, bottom - top);
            Product part = after ? into_floats(own, floats.as<float>() + kept) : from_row(own, pixel);
            for (int64_t line = 0; line < lines; ++line) {
                output_line(image, first_pixel, top + line, part, thread);
                part.out = static_cast<float*>(part.out) + (after ? width * channels : 0);
            }
            if (after)
                projection->multiply(from_row(projection->product(), pixel), floats, kept, lines * width,
                                     thread);
        }
    });
    result.publish();
}

void depthwise_convolution(Call& call) {
    convolve_by_lines(nullptr, call, nullptr, Window(call, call.input(kData).shape));
}

template <bool kExpands, bool kProjects>
bool convolve_together(std::span<Call> calls) {
    Call &call = calls[kExpands], *before = kExpands ? &calls.front() : nullptr,
         *after = kProjects ? &calls.back() : nullptr;
    Shape shape = calls.front().input(kData).shape;
    if (before) shape = Window(*before, shape).output_shape(before->integer("columns"));
    const Window window(call, shape);

    int64_t weight_bytes = 0;
    for (const Call* pointwise : {before, after}) {
        if (pointwise && !Pointwise::suits(*pointwise)) return false;
        if (pointwise) weight_bytes += pointwise->input(kWeights).bytes();
    }
    // Every band reads all of the weights, and each thread expands again the lines that it shares with
    // another.
    const int64_t lines_per_thread = window.batch * window.y.out / call.threads();
    if (weight_bytes > second_level_cache() / 4 || lines_per_thread * window.x.out < 24) return false;
    if (before && (lines_per_thread < 12 || window.x.in < 8)) return false;
    if (after && after->integer("channels") != window.channels) return false;
    convolve_by_lines(before, call, after, window);
    return true;
}

}  // namespace

OperatorTable depthwise_operators() {
    return {
        {"depthwise_conv", {depthwise_convolution, true}},
        {"expand_depthwise", {.run_together = convolve_together<true, false>}},
        {"depthwise_project", {.run_together = convolve_together<false, true>}},
        {"expand_depthwise_project", {.run_together = convolve_together<true, true>}},
    };
}

}  // namespace narrowcast
