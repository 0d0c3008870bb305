// Convolution as a product whose rows are windows of a channels-last image.
#include "ops/convolution.h"

#include <optional>

#include "isa.h"
#include "ops/operators.h"
#include "ops/strided.h"

namespace narrowcast {
namespace {

bool needs_copy(Call& call, const Window& window, const Tensor& data, DType dtype) {
    return window.is_padded() || !DataReader(call, data).is_already(dtype);
}

// The data as [batch, height, width, channels], with its padding written out.
Tensor padded_image(Call& call, const Window& window, const Tensor& data, DType dtype) {
    if (!needs_copy(call, window, data, dtype)) return data;
    const WindowAxis &y = window.y, &x = window.x;
    const DataReader read_data(call, data);
    const Tensor image = call.allocate(dtype, {window.batch, y.padded(), x.padded(), window.channels});
    const int64_t line = x.padded() * window.channels;
    call.parallel_ranges(window.batch * y.padded(), line, [&](int64_t first, int64_t end, int) {
        for (int64_t row = first; row < end; ++row)
            read_padded_line(read_data, window, row / y.padded(), row % y.padded(), dtype,
                             image.at(row * line));
    });
    return image;
}

// How many lines of the output a thread takes at once if it pads its own input, or 0 if that would not pay.
int64_t band_height(const Call& call, const Window& window) {
    // Every band reads all of the weights.
    const int64_t least_pixels = call.input(kWeights).bytes() <= second_level_cache() / 8 ? 24 : 48;
    constexpr int64_t kMostPixels = 256;
    const WindowAxis &y = window.y, &x = window.x;
    if (y.dilation > 1 || x.out > 2 * kMostPixels || window.batch == 0) return 0;
    const int64_t bands = std::min(
        y.out, round_up(divide_up(y.out * x.out, kMostPixels), divide_up(call.threads(), window.batch)));
    const int64_t height = divide_up(y.out, bands);
    return height * x.out >= least_pixels ? height : 0;
}

// Each thread pads and rounds the lines that it is about to multiply. The offsets are those of one band.
void multiply_bands(Call& call, const Window& window, const Product& product, const Tensor& data,
                    int64_t height) {
    const WindowAxis &y = window.y, &x = window.x;
    const DType dtype = product.kernel->rows;
    const int64_t line_bytes = x.padded() * window.channels * size_of(dtype),
                  bands = divide_up(y.out, height);
    const auto lines_for = [&](int64_t output_lines) { return (output_lines - 1) * y.stride + y.reach(); };
    const Tensor scratch =
        call.scratch_per_thread(divide_up(volume({lines_for(height), line_bytes}), sizeof(float)));
    const DataReader read_data(call, data);
    const EvenParts strips = strips_of(*product.kernel, product.columns);
    PreparedBlocks prepared(call);
    const double cost = double(window.pixels()) * double(product.taps * product.depth) *
                        double(divide_up(product.columns, kPanelWidth));
    call.parallel(window.batch * bands * strips.count(), cost, [&](int64_t task, int thread) {
        const int64_t band = task / strips.count(), strip = task % strips.count(), image = band / bands;
        const int64_t top = band % bands * y.out / bands, lines = (band % bands + 1) * y.out / bands - top;
        char* padded = reinterpret_cast<char*>(row_of(scratch, thread));
        if (prepared.moves_to(band, thread))
            for (int64_t line = 0; line < lines_for(lines); ++line)
                read_padded_line(read_data, window, image, top * y.stride + line, dtype,
                                 padded + line * line_bytes);
        Product part = from_row(product, (image * y.out + top) * x.out);
        part.rows = padded;
        call.note_overflow(
            multiply_strip(call.kernels, part, 0, lines * x.out, strips.start(strip), strips.size(strip)));
    });
}

// The weights are each group's panels in turn, with depth ordered as [kernel row, kernel column, channel].
void convolve_directly(Call& call, Window window, const Epilogue& epilogue) {
    const Tensor &weights = call.input(kWeights), data = with_layout(call, call.input(kData), true);
    const ProductKernel& kernel = weights_kernel(call);
    const int64_t groups = call.has("group") ? call.integer("group") : 1,
                  columns = epilogue.result().shape[1];
    const bool whole_rows = groups == 1 && window.x.dilation == 1;
    int64_t depth = window.channels / groups * (whole_rows ? window.x.kernel : 1);
    // Windows are read where they lie if the kernel can do so, and its offsets then count 32-bit words.
    const int64_t per_word = 4 / size_of(kernel.rows);
    const bool even_rows = call.has("even_rows");
    const bool in_place = even_rows || (kernel.reads_windows && window.channels / groups % per_word == 0);
    if (even_rows) {
        window.x.after += depth % 2;
        window.x.after += window.x.padded() % 2;
        depth += depth % 2;
    }

    const bool may_band = in_place && groups == 1 && needs_copy(call, window, data, kernel.rows);
    const int64_t height = may_band ? band_height(call, window) : 0;
    Window spanned = window;
    if (height) spanned.batch = 1, spanned.y.out = height;
    const Tensor offsets = window_offsets(call, spanned);
    Shape taps = tap_offsets(window, whole_rows);
    if (in_place && per_word == 2)
        for (const std::span<int64_t> list :
             {std::span(taps), std::span(offsets.as<int64_t>(), offsets.size())})
            for (int64_t& offset : list) offset >>= 1;

    const Tensor image = height ? data : padded_image(call, window, data, kernel.rows);
    std::vector<Product> products;
    for (int64_t group = 0; group < groups; ++group) {
        Product& product = products.emplace_back(epilogue.product(group * columns / groups));
        product.columns = columns / groups;
        product.rows = image.at(group * window.channels / groups);
        product.row_offsets = offsets.as<int64_t>();
        product.tap_offsets = taps.data();
        product.taps = std::ssize(taps);
        product.depth = depth;
        use_panels(product, kernel, weights.at(group * weights.size() / groups), product.taps * depth);
    }
    std::optional<WindowRepair> repair;
    if (even_rows || call.has("spread")) {
        products[0].context = &repair.emplace(call, data, products[0], depth);
        products[0].finish = WindowRepair::finish;
    }
    if (height) return multiply_bands(call, window, products[0], data, height);
    if (in_place) return multiply_in_parallel(call, products, window.pixels());
    if (groups > 1) throw std::logic_error("a grouped convolution needs a kernel that reads its windows");
    multiply_data(call, products[0], image, window.pixels());
}

// A 1x1 convolution is a FullyConnected over pixels.
void convolve_pointwise(Call& call, const Window& window, const Epilogue& epilogue) {
    const bool skips = window.y.stride > 1 || window.x.stride > 1;
    const Tensor offsets = skips ? window_offsets(call, window) : Tensor();
    Product product = epilogue.product();
    product.row_offsets = offsets.as<int64_t>();
    product.depth = window.channels;
    use_panels(product, weights_kernel(call), call.input(kWeights).data, window.channels);
    multiply_data(call, product, with_layout(call, call.input(kData), true), window.pixels());
}

void convolution(Call& call) {
    const Window window(call, call.input(kData).shape);
    const int64_t columns = call.integer("columns");
    Epilogue epilogue(call, window.output_shape(columns), columns, true);
    if (window.y.kernel * window.x.kernel == 1 && !window.is_padded() && !call.has("group"))
        convolve_pointwise(call, window, epilogue);
    else if (const int side = winograd_side(call, window, epilogue))
        convolve_by_winograd(call, window, epilogue, side);
    else
        convolve_directly(call, window, epilogue);
    epilogue.publish();
}

// Too few filters to fill a panel: it holds shifted copies, and computes "spread" neighbouring pixels.
void narrow_convolution(Call& call) {
    const Window window(call, call.input(kData).shape);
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

}  // namespace

void read_padded_line(const DataReader& read_data, const Window& window, int64_t image, int64_t y,
                      DType dtype, void* line) {
    const int64_t source = y - window.y.before, filled = window.x.in * window.channels;
    const int64_t pixel = window.channels * size_of(dtype);
    char *const out = static_cast<char*>(line), *const end = out + window.x.padded() * pixel;
    if (!window.y.inside(source)) return std::fill(out, end, 0);
    std::fill_n(out, window.x.before * pixel, 0);
    read_data.to(dtype, (image * window.y.in + source) * filled, filled, out + window.x.before * pixel);
    std::fill(out + (window.x.before + window.x.in) * pixel, end, 0);
}

OperatorTable convolution_operators() {
    return {{"conv", {convolution, true}}, {"narrow_conv", {narrow_convolution, true}}};
}

}  // namespace narrowcast
