// Convolution with one filter for each channel.
//
// It does few multiplications for each element, so its speed is that of its loads. A task first copies a band
// of lines, one panel of channels wide, into dense and padded scratch, where every tap then finds it cached.
#include "ops/operators.h"
#include "ops/product.h"
#include "ops/strided.h"
#include "ops/values.h"
#include "ops/window.h"

namespace narrowcast {
namespace {

// Output lines [top, top + lines) of one image.
struct Band {
    int64_t image, top, lines;
};

int64_t input_lines(const WindowAxis& y, int64_t output_lines) {
    return (output_lines - 1) * y.stride + y.reach();
}

void read_band(const DataReader& read_data, const Window& window, const Band& band, int64_t first_channel,
               float* out) {
    const WindowAxis &y = window.y, &x = window.x;
    const int64_t line = x.padded() * kPanelWidth,
                  columns = std::min(kPanelWidth, window.channels - first_channel);
    for (int64_t index = 0; index < input_lines(y, band.lines); ++index, out += line) {
        const int64_t source = y.source(band.top, 0) + index;
        if (!y.inside(source)) {
            std::fill_n(out, line, 0.0f);
            continue;
        }
        std::fill_n(out, x.before * kPanelWidth, 0.0f);
        read_data.to_panel((band.image * y.in + source) * x.in * window.channels + first_channel,
                           window.channels, x.in, columns, out + x.before * kPanelWidth);
        std::fill(out + (x.before + x.in) * kPanelWidth, out + line, 0.0f);
    }
}

// The weights are float32 [panel, tap, channel].
void depthwise_convolution(Call& call) {
    const Window window(call, call.input(kData).shape);
    const WindowAxis &y = window.y, &x = window.x;
    Epilogue epilogue(call, window.output_shape(window.channels), window.channels, true);
    const Tensor data = with_layout(call, call.input(kData), true),
                 weights = as_float32(call, call.input(kWeights));
    const DataReader read_data(call, data);

    constexpr int64_t kPixelsPerBand = 512;
    const int64_t tallest = std::max(kPixelsPerBand / x.padded() / y.stride, y.reach());
    const int64_t height = divide_up(y.out, divide_up(y.out, tallest)), bands = divide_up(y.out, height);
    const int64_t line = x.padded() * kPanelWidth, panels = divide_up(window.channels, kPanelWidth);
    const Tensor scratch = call.scratch_per_thread(volume({input_lines(y, height), line}));
    // The scratch is a padded image of its own.
    Window in_scratch = window;
    in_scratch.batch = 1;
    in_scratch.channels = kPanelWidth;
    in_scratch.y.out = height;
    const Tensor windows = window_offsets(call, in_scratch);
    const Shape taps = tap_offsets(in_scratch, false);

    Product product = epilogue.product();
    product.row_offsets = windows.as<int64_t>();
    product.tap_offsets = taps.data();
    product.taps = std::ssize(taps);
    product.panels = weights.data;
    const double cost = double(window.pixels()) * double(panels) * double(product.taps + kPanelWidth);
    call.parallel(window.batch * bands * panels, cost, [&](int64_t task, int thread) {
        const int64_t panel = task % panels, top = task / panels % bands * height;
        const Band band{task / panels / bands, top, std::min(height, y.out - top)};
        read_band(read_data, window, band, panel * kPanelWidth, row_of(scratch, thread));
        Product part = from_row(product, (band.image * y.out + top) * x.out);
        part.rows = row_of(scratch, thread);
        call.note_overflow(call.kernels.multiply_depthwise(part, band.lines * x.out, panel));
    });
    epilogue.publish();
}

}  // namespace

OperatorTable depthwise_operators() { return {{"depthwise_conv", {depthwise_convolution, true}}}; }

}  // namespace narrowcast
