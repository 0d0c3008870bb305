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
    const DataReader read_data(call, data);
    if (!window.is_padded() && read_data.is_needless()) return data;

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
            read_data((row / y.padded() * y.in + source) * filled, filled, out + margin);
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
void convolve_directly(Call& call, const Window& window, const Epilogue& epilogue) {
    const Tensor& weights = call.input(kWeights);
    const int64_t groups = call.has("group") ? call.integer("group") : 1,
                  columns = epilogue.result().shape[1];
    const Tensor image = padded_image(call, window), offsets = window_offsets(call, window);
    const bool whole_rows = groups == 1 && window.x.dilation == 1;
    const Shape taps = tap_offsets(window, whole_rows);

    for (int64_t group = 0; group < groups && window.pixels() > 0; ++group) {
        Product product = epilogue.product(group * columns / groups);
        product.columns = columns / groups;
        product.rows = image.as<float>() + group * window.channels / groups;
        product.row_offsets = offsets.as<int64_t>();
        product.tap_offsets = taps.data();
        product.taps = std::ssize(taps);
        product.depth = window.channels / groups * (whole_rows ? window.x.kernel : 1);
        product.panels = weights.at(group * weights.size() / groups);
        product.weight_dtype = weights.dtype;
        multiply_in_parallel(call, product, window.pixels());
    }
}

// A 1x1 convolution is a FullyConnected over pixels.
void convolve_pointwise(Call& call, const Window& window, const Epilogue& epilogue) {
    const bool skips = window.y.stride > 1 || window.x.stride > 1;
    const Tensor offsets = skips ? window_offsets(call, window) : Tensor();
    Product product = epilogue.product();
    product.row_offsets = offsets.as<int64_t>();
    product.depth = window.channels;
    product.panels = call.input(kWeights).data;
    product.weight_dtype = call.input(kWeights).dtype;
    multiply_data(call, product, with_layout(call, call.input(kData), true), window.pixels());
}

// Decided by one image's size, so that an answer does not depend on the batch.
bool suits_winograd(const Call& call, const Window& window) {
    const auto plain = [](const WindowAxis& axis) {
        return axis.kernel == 3 && axis.stride == 1 && axis.dilation == 1;
    };
    return plain(window.y) && plain(window.x) && !call.has("group") && window.batch > 0 &&
           window.channels >= 16 && call.integer("columns") >= 32 &&
           divide_up(window.y.out, 2) * divide_up(window.x.out, 2) >= 16;
}

void convolve_by_winograd(Call& call, Window window, const Epilogue& epilogue) {
    window.y.after += window.y.out % 2;
    window.x.after += window.x.out % 2;
    const int64_t channels = window.channels, line = window.x.padded() * channels;
    const int64_t down = divide_up(window.y.out, 2), across = divide_up(window.x.out, 2),
                  rows = window.batch * down;
    // An odd number of cache lines, or the 16 planes would compete for one cache set.
    const Tensor planes =
        call.allocate(DType::Float32, {16, (divide_up(rows * across * channels, 16) | 1) * 16});
    {
        const Tensor image = padded_image(call, window);
        call.parallel_ranges(rows, 16 * across * channels, [&](int64_t first, int64_t end, int) {
            for (int64_t row = first; row < end; ++row) {
                const float* top =
                    image.as<float>() + (row / down * window.y.padded() + row % down * 2) * line;
                for (int64_t patch = 0; patch < across; ++patch)
                    call.kernels.winograd_input(top + 2 * patch * channels, line, channels,
                                                planes.as<float>() + (row * across + patch) * channels,
                                                planes.shape[1]);
            }
        });
    }

    Product product = epilogue.product();
    product.panels = call.input(kWeights).data;
    product.weight_dtype = call.input(kWeights).dtype;
    product.depth = channels;
    constexpr int64_t kPatchesPerBlock = 96;
    const int64_t block = divide_up(rows, divide_up(rows * across, kPatchesPerBlock));
    const int64_t panels = divide_up(product.columns, kPanelWidth);
    const Tensor scratch = call.scratch_per_thread((4 * channels + 20 * (block * across + 1)) * kPanelWidth);
    call.parallel(
        divide_up(rows, block) * panels, double(planes.size()) * double(panels),
        [&](int64_t task, int thread) {
            const int64_t first = task / panels * block;
            const Patches patches{planes.as<float>(), planes.shape[1], window.y.out,
                                  window.x.out,       first,           std::min(block, rows - first)};
            call.note_overflow(
                call.kernels.multiply_winograd(product, patches, task % panels, row_of(scratch, thread)));
        });
}

void convolution(Call& call) {
    const Window window = checked_window(call);
    const int64_t columns = call.integer("columns");
    Epilogue epilogue(call, window.output_shape(columns), columns, true);
    if (window.y.kernel * window.x.kernel == 1 && !window.is_padded() && !call.has("group"))
        convolve_pointwise(call, window, epilogue);
    else if (suits_winograd(call, window))
        convolve_by_winograd(call, window, epilogue);
    else
        convolve_directly(call, window, epilogue);
    epilogue.publish();
}

// Too few filters to fill a panel: it holds shifted copies of them, and computes "spread" neighbouring
// pixels.
void narrow_convolution(Call& call) {
    const Window window = checked_window(call);
    const int64_t spread = call.integer("spread"), columns = call.integer("columns");
    Window wide = window;
    wide.x.kernel += (spread - 1) * window.x.stride;
    wide.x.stride *= spread;
    wide.x.out = divide_up(window.x.out, spread);
    wide.x.after +=
        std::max<int64_t>(0, (wide.x.out - 1) * wide.x.stride + wide.x.kernel - window.x.padded());
    const Epilogue epilogue(call, wide.output_shape(spread * columns), spread * columns, true);
    convolve_directly(call, wide, epilogue);

    const int64_t line = wide.x.out * spread * columns;
    Tensor result =
        gathered(call, epilogue.result(), {window.batch * window.y.out, window.x.out * columns}, {line, 1});
    result.shape = window.output_shape(columns);
    result.channels_last = true;
    call.set_output(result);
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
    product.rows = image.as<float>();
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
    return {{"conv", {convolution, true}},
            {"depthwise_conv", {depthwise_convolution, true}},
            {"narrow_conv", {narrow_convolution, true}}};
}

}  // namespace narrowcast
