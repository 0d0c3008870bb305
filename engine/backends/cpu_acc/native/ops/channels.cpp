// Operators that treat each channel of an image as a whole: its mean, and the normalisations.
#include <cmath>

#include "ops/broadcasting.h"
#include "ops/operators.h"

namespace narrowcast {
namespace {

// A shape that broadcasts along the channels of `image`, with this many images.
Shape per_channel_shape(const Tensor& image, int64_t batch) {
    Shape shape(image.rank(), 1);
    shape[0] = batch;
    shape[1] = image.shape[1];
    return shape;
}

const Tensor& checked_image(const Call& call, size_t least_rank) {
    const Tensor& image = call.input(0);
    REQUIRE(image.rank() >= least_rank, "the shape " + describe(image.shape) + " has too few dimensions");
    return image;
}

Tensor per_channel_input(const Call& call, size_t index) {
    const Tensor &given = call.input(index), &image = call.input(0);
    REQUIRE(given.shape == Shape{image.shape[1]},
            "the shape " + describe(given.shape) + " does not suit the channels of " + describe(image.shape));
    return as_float32(call, given).reshaped(per_channel_shape(image, 1));
}

// A run of an image, and the channel means that it is measured from, if any.
const float* terms(const Call& call, const Tensor& image, int64_t offset, int64_t count, const float* centres,
                   float* buffer) {
    const float* values = read(call, image, offset, 1, count, buffer);
    if (!centres) return values;
    call.kernels.binary(Binary::Sub, values, centres, buffer, count);
    call.kernels.binary(Binary::Mul, buffer, buffer, buffer, count);
    return buffer;
}

void average_planes(const Call& call, const Tensor& image, const float* centres, float* out) {
    const int64_t pixels = volume(image.shape, 2);
    call.parallel_ranges(image.shape[0] * image.shape[1], pixels + 16, [&](int64_t first, int64_t end, int) {
        alignas(64) float buffer[kRunLength], centre[kRunLength];
        for (int64_t plane = first; plane < end; ++plane) {
            if (centres) std::fill_n(centre, std::min(kRunLength, pixels), centres[plane]);
            double total = 0;
            for (int64_t done = 0; done < pixels; done += kRunLength) {
                const int64_t count = std::min(kRunLength, pixels - done);
                total += call.kernels.sum(
                    terms(call, image, plane * pixels + done, count, centres ? centre : nullptr, buffer),
                    count);
            }
            out[plane] = static_cast<float>(total / double(pixels));
        }
    });
}

// Each task sums some pixels, several to a run. Summing in such parts also keeps a large image accurate.
void average_pixels(const Call& call, const Tensor& image, const float* centres, float* out) {
    const int64_t batch = image.shape[0], channels = image.shape[1], pixels = volume(image.shape, 2);
    const int64_t run = std::clamp<int64_t>(kRunLength / channels, 1, pixels) * channels,
                  part_size = 32 * run;
    const int64_t size = pixels * channels, parts = divide_up(size, part_size);
    const Tensor totals = call.allocate(DType::Float32, {batch * parts, channels});
    const Tensor scratch = call.scratch_per_thread(3 * run);
    call.parallel(batch * parts, double(image.size()), [&](int64_t task, int thread) {
        float *sums = row_of(scratch, thread), *buffer = sums + run,
              *centre = centres ? buffer + run : nullptr;
        std::fill_n(sums, run, 0.0f);
        for (int64_t place = 0; centres && place < run; place += channels)
            std::copy_n(centres + task / parts * channels, channels, centre + place);
        const int64_t start = task % parts * part_size, end = std::min(size, start + part_size);
        for (int64_t done = start; done < end; done += run) {
            const int64_t count = std::min(run, end - done);
            call.kernels.binary(Binary::Add, sums,
                                terms(call, image, task / parts * size + done, count, centre, buffer), sums,
                                count);
        }
        for (int64_t place = channels; place < run; place += channels)
            call.kernels.binary(Binary::Add, sums, sums + place, sums, channels);
        std::copy_n(sums, channels, row_of(totals, task));
    });
    for (int64_t index = 0; index < batch; ++index)
        for (int64_t channel = 0; channel < channels; ++channel) {
            double total = 0;
            for (int64_t part = 0; part < parts; ++part)
                total += row_of(totals, index * parts + part)[channel];
            out[index * channels + channel] = static_cast<float>(total / double(pixels));
        }
}

// Each channel's mean in each image, as float32; or, given those, its variance.
Tensor channel_means(const Call& call, const Tensor& image, const float* centres = nullptr) {
    const Tensor means = call.allocate(DType::Float32, per_channel_shape(image, image.shape[0]));
    (image.channels_last && image.size() > 0 ? average_pixels : average_planes)(call, image, centres,
                                                                                means.as<float>());
    return means;
}

void global_average_pool(Call& call) {
    const Tensor means = channel_means(call, checked_image(call, 3));
    const Tensor result = call.allocate(call.dtype(), means.shape);
    write(call, means.as<float>(), result, 0, result.size());
    call.set_output(result);
}

// The scale and the bias are inputs 1 and 2.
void normalize(Call& call, const Tensor& means, const Tensor& variances) {
    const Tensor scale = per_channel_input(call, 1), bias = per_channel_input(call, 2);
    const Tensor factors = call.allocate(DType::Float32, variances.shape);
    const float epsilon = call.number("epsilon");
    for (int64_t index = 0, count = factors.size(), channels = scale.size(); index < count; ++index)
        factors.as<float>()[index] =
            scale.as<float>()[index % channels] / std::sqrt(variances.as<float>()[index] + epsilon);
    call.set_output(map_runs<float, float, 4>(
        call, {&call.input(0), &means, &factors, &bias}, [&](const auto& runs, float* out, int64_t count) {
            call.kernels.binary(Binary::Sub, runs[0], runs[1], out, count);
            call.kernels.binary(Binary::Mul, out, runs[2], out, count);
            call.kernels.binary(Binary::Add, out, runs[3], out, count);
        }));
}

void batch_normalization(Call& call) {
    checked_image(call, 2);
    normalize(call, per_channel_input(call, 3), per_channel_input(call, 4));
}

void instance_normalization(Call& call) {
    const Tensor& image = checked_image(call, 3);
    const Tensor means = channel_means(call, image);
    normalize(call, means, channel_means(call, image, means.as<float>()));
}

}  // namespace

OperatorTable channel_operators() {
    return {
        {"batch_normalization", {batch_normalization, true}},
        {"global_average_pool", {global_average_pool, true}},
        {"instance_normalization", {instance_normalization, true}},
    };
}

}  // namespace narrowcast
