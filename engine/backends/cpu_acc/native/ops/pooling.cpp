#include <cmath>

#include "ops/operators.h"
#include "ops/strided.h"
#include "ops/values.h"
#include "ops/window.h"

namespace narrowcast {
namespace {

// How many taps of a window count towards its average.
int64_t counted_taps(const WindowAxis& axis, int64_t position, bool with_padding) {
    int64_t count = 0;
    for (int64_t tap = 0; tap < axis.kernel; ++tap) {
        const int64_t place = axis.source(position, tap);
        count += with_padding ? place < axis.in + axis.after : axis.inside(place);
    }
    return count;
}

// Binary::Max takes each window's largest value, and Binary::Add its average.
template <Binary kCombine>
void pool(Call& call) {
    const Window window(call, call.input(0).shape);
    const Tensor input = with_layout(call, call.input(0), true);
    const WindowAxis &y = window.y, &x = window.x;
    const int64_t channels = window.channels;
    const bool with_padding = call.integer("count_include_pad");
    const Tensor result = call.allocate(call.dtype(), window.output_shape(channels), true);
    const Tensor totals = call.scratch_per_thread(channels), buffers = call.scratch_per_thread(channels);

    call.parallel_ranges(
        window.pixels(), channels * y.kernel * x.kernel, [&](int64_t first, int64_t end, int thread) {
            for (int64_t pixel = first; pixel < end; ++pixel) {
                const int64_t image = pixel / (y.out * x.out), row = pixel / x.out % y.out,
                              column = pixel % x.out;
                float* total = destination(result, pixel * channels, row_of(totals, thread));
                std::fill_n(total, channels, kCombine == Binary::Max ? -INFINITY : 0.0f);
                for (int64_t i = 0; i < y.kernel; ++i)
                    for (int64_t j = 0; j < x.kernel && y.inside(y.source(row, i)); ++j) {
                        if (!x.inside(x.source(column, j))) continue;
                        const int64_t source =
                            ((image * y.in + y.source(row, i)) * x.in + x.source(column, j)) * channels;
                        const float* values = read(call, input, source, 1, channels, row_of(buffers, thread));
                        call.kernels.binary(kCombine, total, values, total, channels);
                    }
                if (kCombine == Binary::Add) {
                    const auto taps =
                        float(counted_taps(y, row, with_padding) * counted_taps(x, column, with_padding));
                    for (int64_t channel = 0; channel < channels; ++channel) total[channel] /= taps;
                }
                write(call, total, result, pixel * channels, channels);
            }
        });
    call.set_output(result);
}

void global_average_pool(Call& call) {
    REQUIRE(call.input(0).rank() > 2,
            "the shape " + describe(call.input(0).shape) + " has no spatial dimension");
    const Tensor input = with_layout(call, call.input(0), true);
    const int64_t channels = input.shape[1], pixels = volume(input.shape, 2);
    Shape shape(input.rank(), 1);
    std::copy_n(input.shape.begin(), 2, shape.begin());
    const Tensor result = call.allocate(call.dtype(), shape);

    constexpr int64_t kStrip = 128, kPixelsPerPart = 256;  // Summing in parts keeps a large image accurate.
    const int64_t strips = divide_up(channels, kStrip);
    call.parallel(shape[0] * strips, double(input.size()), [&](int64_t task, int) {
        const int64_t image = task / strips, first = task % strips * kStrip,
                      count = std::min(kStrip, channels - first);
        float total[kStrip] = {}, buffer[kStrip];
        for (int64_t start = 0; start < pixels; start += kPixelsPerPart) {
            float part[kStrip] = {};
            for (int64_t pixel = start; pixel < std::min(pixels, start + kPixelsPerPart); ++pixel) {
                const float* values =
                    read(call, input, (image * pixels + pixel) * channels + first, 1, count, buffer);
                call.kernels.binary(Binary::Add, part, values, part, count);
            }
            call.kernels.binary(Binary::Add, total, part, total, count);
        }
        for (float& sum : total) sum /= static_cast<float>(pixels);
        write(call, total, result, image * channels + first, count);
    });
    call.set_output(result);
}

}  // namespace

OperatorTable pooling_operators() {
    return {
        {"average_pool", {pool<Binary::Add>, true}},
        {"global_average_pool", {global_average_pool, true}},
        {"max_pool", {pool<Binary::Max>, true}},
    };
}

}  // namespace narrowcast
