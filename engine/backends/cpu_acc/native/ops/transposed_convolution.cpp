// ConvTranspose: one product gives what each input pixel adds through each tap, and each output pixel sums
// its own.
#include "ops/operators.h"
#include "ops/product.h"
#include "ops/strided.h"
#include "ops/values.h"

namespace narrowcast {
namespace {

struct SpreadAxis {
    int64_t in = 1, out = 1, kernel = 1, stride = 1, dilation = 1, before = 0;

    // Calls body(input position, tap) for each pair that reaches an output position.
    template <class Body>
    void each_source(int64_t position, const Body& body) const {
        const int64_t last = std::min((position + before) / stride, in - 1);
        for (int64_t source = last; source >= 0; --source) {
            const int64_t distance = position + before - source * stride;
            if (distance > (kernel - 1) * dilation) return;
            if (dilation == 1)
                body(source, distance);
            else if (distance % dilation == 0)
                body(source, distance / dilation);
        }
    }
};

SpreadAxis spread_axis(const Call& call, size_t index) {
    const Shape &shape = call.input(kData).shape, &pads = call.integers("pads");
    SpreadAxis axis{shape[index + 2],
                    0,
                    call.integers("kernel_shape").at(index),
                    call.integers("strides").at(index),
                    call.integers("dilations").at(index),
                    pads.at(index)};
    REQUIRE(axis.in > 0, "an input of shape " + describe(shape) + " has no pixels");
    axis.out = volume({axis.in - 1, axis.stride}) + (axis.kernel - 1) * axis.dilation + 1 +
               call.integers("output_padding").at(index) - axis.before - pads.at(index + pads.size() / 2);
    REQUIRE(axis.out > 0,
            "an input of shape " + describe(shape) + " is too small for the pads " + describe(pads));
    return axis;
}

// The weights are panels whose columns are ordered [kernel row, kernel column, filter].
void transposed_convolution(Call& call) {
    const Shape& in = call.input(kData).shape;
    const size_t spatial = call.integers("kernel_shape").size();
    const int64_t channels = call.integer("channels"), filters = call.integer("columns");
    REQUIRE(in.size() == spatial + 2 && in[1] == channels,
            "an input of shape " + describe(in) + " does not suit a kernel of shape " +
                describe(call.integers("kernel_shape")) + " over " + std::to_string(channels) + " channels");
    const SpreadAxis y = spatial == 2 ? spread_axis(call, 0) : SpreadAxis(),
                     x = spread_axis(call, spatial - 1);
    const int64_t pixels = in[0] * y.in * x.in, taps = y.kernel * x.kernel;

    // The bias lies after the pixels' parts, as one more term.
    const Tensor parts = call.allocate(DType::Float32, {volume({pixels, taps}) + 1, filters});
    const int64_t bias = pixels * taps * filters;
    std::fill_n(parts.as<float>() + bias, filters, 0.0f);
    if (call.has_input(kBias)) {
        const Tensor& given = call.input(kBias);
        REQUIRE(given.size() == filters, "a bias of shape " + describe(given.shape) + " does not suit " +
                                             std::to_string(filters) + " outputs");
        call.kernels.widen(given.dtype, given.data, parts.as<float>() + bias, filters);
    }
    Product product;
    product.depth = channels;
    product.panels = call.input(kWeights).data;
    product.weight_dtype = call.input(kWeights).dtype;
    product.columns = product.out_stride = taps * filters;
    product.out = parts.data;
    multiply_data(call, product, with_layout(call, call.input(kData), true), pixels);

    const Shape shape = spatial == 2 ? Shape{in[0], filters, y.out, x.out} : Shape{in[0], filters, x.out};
    const Tensor result = call.allocate(call.dtype(), shape, true);
    const Tensor terms = call.scratch_per_thread(2 * (taps + 1)), scratch = call.scratch_per_thread(filters);
    call.parallel_ranges(result.size() / filters, filters + 32, [&](int64_t first, int64_t end, int thread) {
        auto* offsets = reinterpret_cast<int64_t*>(row_of(terms, thread));
        offsets[0] = bias;
        for (int64_t pixel = first; pixel < end; ++pixel) {
            const int64_t line = pixel / x.out, image = line / y.out;
            int64_t count = 1;
            y.each_source(line % y.out, [&](int64_t row, int64_t i) {
                x.each_source(pixel % x.out, [&](int64_t column, int64_t j) {
                    offsets[count++] =
                        (((image * y.in + row) * x.in + column) * taps + i * x.kernel + j) * filters;
                });
            });
            float* out = destination(result, pixel * filters, row_of(scratch, thread));
            call.kernels.pool(false, DType::Float32, parts.data, offsets, count, 1, out, filters);
            write(call, out, result, pixel * filters, filters);
        }
    });
    call.set_output(result);
}

}  // namespace

OperatorTable transposed_convolution_operators() {
    return {{"conv_transpose", {transposed_convolution, true}}};
}

}  // namespace narrowcast
