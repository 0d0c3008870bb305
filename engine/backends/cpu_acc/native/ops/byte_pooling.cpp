// MaxPool between two int8 Convs. Quantising keeps a channel's values in order, so it can take the bytes.
#include <cstring>

#include "ops/byte_images.h"
#include "ops/operators.h"
#include "ops/window.h"

namespace narrowcast {
namespace {

// The largest of some pixels, for kRuns panels of channels.
template <int kRuns>
void write_largest(const char* corner, int64_t height, int64_t line, int64_t width, int64_t pixel,
                   char* out) {
    using Run = uint8_t __attribute__((vector_size(kPanelWidth)));
    Run largest[kRuns] = {}, run;
    for (int64_t i = 0; i < height; ++i)
        for (int64_t j = 0; j < width; ++j)
            for (int index = 0; index < kRuns; ++index) {
                std::memcpy(&run, corner + i * line + j * pixel + index * sizeof run, sizeof run);
                largest[index] = run > largest[index] ? run : largest[index];
            }
    for (int index = 0; index < kRuns; ++index)
        std::memcpy(out + index * sizeof run, &(run = largest[index]), sizeof run);
}

// The taps that fall on the input, as the first one's place and their number.
std::pair<int64_t, int64_t> taps_inside(const WindowAxis& axis, int64_t position) {
    const int64_t start = axis.source(position, 0), first = std::max<int64_t>(start, 0);
    return {first, std::min(start + axis.kernel, axis.in) - first};
}

// Its channels are whole panels, its bytes unsigned, and its window is not dilated.
void byte_max_pool(Call& call) {
    const Tensor& input = call.input(0);
    REQUIRE(input.dtype == DType::UInt8,
            "an input of shape " + describe(input.shape) + " does not suit the Conv after it");
    const Window window(call, input.shape);
    const WindowAxis &y = window.y, &x = window.x;
    const int64_t channels = window.channels, line = x.in * channels;
    const Tensor result = allocate_byte_images(call, window.output_shape(channels));
    std::copy_n(scales_of(input), window.batch, scales_of(result));
    call.parallel_ranges(window.batch * y.out, x.out * channels, [&](int64_t first, int64_t end, int) {
        char* out = result.at(first * x.out * channels);
        for (int64_t row = first; row < end; ++row) {
            const auto [top, height] = taps_inside(y, row % y.out);
            for (int64_t column = 0; column < x.out; ++column) {
                const auto [left, width] = taps_inside(x, column);
                const char* corner = input.at((row / y.out * y.in + top) * line + left * channels);
                int64_t done = 0;
                for (; done + 4 * kPanelWidth <= channels; done += 4 * kPanelWidth)
                    write_largest<4>(corner + done, height, line, width, channels, out + done);
                for (; done < channels; done += kPanelWidth)
                    write_largest<1>(corner + done, height, line, width, channels, out + done);
                out += channels;
            }
        }
    });
    call.set_output(result);
}

}  // namespace

OperatorTable byte_pooling_operators() { return {{"byte_max_pool", {byte_max_pool, true}}}; }

}  // namespace narrowcast
