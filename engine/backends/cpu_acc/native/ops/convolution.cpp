// Convolution as a product whose rows are windows of a channels-last image. No window is ever copied out.
#include "ops/operators.h"
#include "ops/product.h"
#include "ops/strided.h"
#include "ops/values.h"
#include "ops/window.h"

namespace narrowcast {
namespace {

// The data as float32 [batch, height, width, channels], with its padding written out.
Tensor padded_image(Call& call, const Window& window) {
    const Tensor data = with_layout(call, call.input(kData), true);
    const WindowAxis &y = window.y, &x = window.x;
    if (y.padded() == y.in && x.padded() == x.in && reads_data_in_place(call, data)) return data;

    const Tensor image =
        call.allocate(DType::Float32, {window.batch, y.padded(), x.padded(), window.channels});
    const int64_t line = x.padded() * window.channels, filled = x.in * window.channels;
    call.parallel_ranges(window.batch * y.padded(), line, [&](int64_t first, int64_t end, int) {
        for (int64_t row = first; row < end; ++row) {
            float* out = image.as<float>() + row * line;
            const int64_t source = row % y.padded() - y.before, margin = x.before * window.channels;
            if (!y.inside(source)) {
                std::fill_n(out, line, 0.0f);
                continue;
            }
            std::fill_n(out, margin, 0.0f);
            read_data(call, data, (row / y.padded() * y.in + source) * filled, filled, out + margin);
            std::fill(out + margin + filled, out + line, 0.0f);
        }
    });
    return image;
}

// Where each output pixel's window starts in the padded image.
Tensor window_offsets(const Call& call, const Window& window) {
    const Tensor offsets = call.allocate(DType::Int64, {window.pixels()});
    int64_t* next = offsets.as<int64_t>();
    for (int64_t image = 0; image < window.batch; ++image)
        for (int64_t row = 0; row < window.y.out; ++row)
            for (int64_t column = 0; column < window.x.out; ++column)
                *next++ = ((image * window.y.padded() + row * window.y.stride) * window.x.padded() +
                           column * window.x.stride) *
                          window.channels;
    return offsets;
}

// Where each tap lies within a window; only the first of each kernel row when `whole_rows`.
Shape tap_offsets(const Window& window, bool whole_rows) {
    Shape offsets;
    for (int64_t row = 0; row < window.y.kernel; ++row)
        for (int64_t column = 0; column < (whole_rows ? 1 : window.x.kernel); ++column)
            offsets.push_back((row * window.y.dilation * window.x.padded() + column * window.x.dilation) *
                              window.channels);
    return offsets;
}

Window checked_window(const Call& call) {
    const Shape& shape = call.input(kData).shape;
    const Window window(call, shape);
    REQUIRE(window.channels == call.integer("channels"),
            "an input of shape " + describe(shape) + " does not have " +
                std::to_string(call.integer("channels")) + " channels");
    return window;
}

// The weights are each group's panels in turn, with depth ordered as [kernel row, kernel column, channel].
void convolution(Call& call) {
    const Window window = checked_window(call);
    const Tensor& weights = call.input(kWeights);
    const int64_t groups = call.has("group") ? call.integer("group") : 1, columns = call.integer("columns");
    Epilogue epilogue(call, window.output_shape(columns), columns, true);
    const Tensor image = padded_image(call, window), offsets = window_offsets(call, window);
    const bool whole_rows = groups == 1 && window.x.dilation == 1;
    const Shape taps = tap_offsets(window, whole_rows);

    for (int64_t group = 0; group < groups && window.pixels() > 0; ++group) {
        Product product = epilogue.product(group * columns / groups);
        product.columns = columns / groups;
        product.rows = image.at(group * window.channels / groups);
        product.row_offsets = offsets.as<int64_t>();
        product.tap_offsets = taps.data();
        product.taps = std::ssize(taps);
        product.depth = window.channels / groups * (whole_rows ? window.x.kernel : 1);
        product.panels = weights.at(group * weights.size() / groups);
        product.weight_dtype = weights.dtype;
        multiply_in_parallel(call, product, window.pixels());
    }
    epilogue.publish();
}

// One filter for each channel. The weights are [tap, channel].
void depthwise_convolution(Call& call) {
    const Window window = checked_window(call);
    const int64_t channels = window.channels;
    Epilogue epilogue(call, window.output_shape(channels), channels, true);
    const Tensor image = padded_image(call, window), offsets = window_offsets(call, window);
    const Tensor weights = as_float32(call, call.input(kWeights));
    const Shape taps = tap_offsets(window, false);

    Product product = epilogue.product();
    product.rows = image.data;
    product.row_offsets = offsets.as<int64_t>();
    product.tap_offsets = taps.data();
    product.taps = std::ssize(taps);
    product.panels = weights.data;
    call.parallel_ranges(window.pixels(), channels * product.taps / 8, [&](int64_t first, int64_t end, int) {
        call.note_overflow(call.kernels.multiply_depthwise(product, first, end));
    });
    epilogue.publish();
}

}  // namespace

OperatorTable convolution_operators() {
    return {{"conv", {convolution, true}}, {"depthwise_conv", {depthwise_convolution, true}}};
}

}  // namespace narrowcast
