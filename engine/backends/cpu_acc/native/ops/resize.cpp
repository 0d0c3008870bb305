// Nearest and linear resampling, one axis at a time. Positions are float32, as ONNX Runtime's are.
#include <cmath>

#include "ops/operators.h"
#include "ops/strided.h"
#include "ops/values.h"

namespace narrowcast {
namespace {

// In the order of the lists in images.py.
enum class Coordinates { HalfPixel, PytorchHalfPixel, AlignCorners, Asymmetric };
enum class Rounding { PreferFloor, PreferCeil, Floor, Ceil };

struct Stretch {
    size_t axis;
    int64_t in, out;
    float scale;

    // Where in the input a position of the output lies.
    float source(int64_t position, Coordinates coordinates) const {
        const auto place = static_cast<float>(position);
        if (coordinates == Coordinates::Asymmetric) return place / scale;
        if (out == 1 && coordinates != Coordinates::HalfPixel) return 0;
        if (coordinates == Coordinates::AlignCorners) return place * float(in - 1) / float(out - 1);
        return (place + 0.5f) / scale - 0.5f;
    }
};

// The axes that change. Input 1 holds a scale for each axis, or if it is int64, a size.
std::vector<Stretch> stretches_of(const Call& call) {
    const Tensor &input = call.input(0), &target = call.input(1);
    REQUIRE(target.size() == std::ssize(input.shape),
            std::to_string(target.size()) + " scales or sizes do not suit " + describe(input.shape));
    std::vector<Stretch> stretches;
    for (size_t axis = 0; axis < input.rank(); ++axis) {
        Stretch stretch{axis, input.shape[axis], 0, 0};
        if (target.dtype == DType::Int64) {
            stretch.out = target.as<int64_t>()[axis];
            REQUIRE(stretch.out == stretch.in || (stretch.in > 0 && stretch.out > 0),
                    "the shape " + describe(input.shape) + " cannot be resized to " +
                        describe(target.integers()));
            stretch.scale = stretch.in ? float(stretch.out) / float(stretch.in) : 1;
        } else {
            stretch.scale = *read(call, target, axis, 1, 1, &stretch.scale);
            REQUIRE(stretch.scale > 0 && stretch.scale * float(stretch.in) < 0x1p48f,
                    "an axis cannot be scaled by " + std::to_string(stretch.scale));
            stretch.out = static_cast<int64_t>(stretch.scale * float(stretch.in));
        }
        if (stretch.scale != 1) stretches.push_back(stretch);
    }
    // As in ONNX Runtime, scales too near 1 to change the shape change nothing.
    if (std::ranges::all_of(stretches, [](const Stretch& stretch) { return stretch.in == stretch.out; }))
        return {};
    // Innermost first: its runs are the shortest, and there are fewest of them before the others grow.
    std::ranges::reverse(stretches);
    return stretches;
}

float nearest(float place, Rounding rounding) {
    constexpr float kTie = 1e-6f;  // Dividing by a rounded scale misses a half by about this much.
    const float below = std::floor(place), rest = place - below;
    switch (rounding) {
        case Rounding::PreferFloor:
            return below + (rest - 0.5f > kTie);
        case Rounding::PreferCeil:
            return below + (rest - 0.5f >= -kTie);
        case Rounding::Ceil:
            return below + (rest > 0);
        default:
            return below;
    }
}

void resize_nearest(Call& call) {
    const auto coordinates = static_cast<Coordinates>(call.integer("coordinates"));
    const auto rounding = static_cast<Rounding>(call.integer("rounding"));
    Tensor result = call.input(0);
    for (const Stretch& stretch : stretches_of(call)) {
        const Tensor sources = call.allocate(DType::Int64, {stretch.out});
        for (int64_t position = 0; position < stretch.out; ++position) {
            const auto source =
                static_cast<int64_t>(nearest(stretch.source(position, coordinates), rounding));
            sources.as<int64_t>()[position] = std::clamp<int64_t>(source, 0, stretch.in - 1);
        }
        result = take_along(call, result, stretch.axis, sources);
    }
    call.set_output(result);
}

struct Neighbours {
    int64_t below, above;
    float share;  // Of the one above.
};

Tensor interpolate(Call& call, const Tensor& input, const Stretch& stretch, DType dtype) {
    Shape shape = input.shape;
    shape[stretch.axis] = stretch.out;
    const Tensor result = call.allocate(dtype, shape, input.channels_last);
    if (result.size() == 0) return result;
    const auto coordinates = static_cast<Coordinates>(call.integer("coordinates"));
    const Tensor table = call.allocate(DType::UInt8, {stretch.out, sizeof(Neighbours)});
    for (int64_t position = 0; position < stretch.out; ++position) {
        const float place = std::clamp(stretch.source(position, coordinates), 0.0f, float(stretch.in - 1));
        const int64_t below = std::min(static_cast<int64_t>(place), stretch.in - 1);
        table.as<Neighbours>()[position] = {below, std::min(below + 1, stretch.in - 1), place - float(below)};
    }

    const Tensor wide = as_float32(call, input);
    const int64_t inner = volume(stored_shape(input), stored_axis(input, stretch.axis) + 1);
    call.parallel_ranges(result.size(), 1, [&](int64_t first, int64_t end, int) {
        int64_t line = first / inner / stretch.out, position = first / inner % stretch.out,
                start = first % inner;
        for (int64_t done = first; done < end; done += kRunLength) {
            alignas(64) float buffer[kRunLength];
            float* out = destination(result, done, buffer);
            const int64_t count = std::min(kRunLength, end - done);
            for (int64_t filled = 0; filled < count;) {
                const auto [below, above, share] = table.as<Neighbours>()[position];
                const float* origin = wide.as<float>() + line * stretch.in * inner + start;
                const float *low = origin + below * inner, *high = origin + above * inner;
                const int64_t run = std::min(inner - start, count - filled);
                for (int64_t index = 0; index < run; ++index)
                    out[filled + index] = low[index] * (1 - share) + high[index] * share;
                filled += run;
                if ((start += run) < inner) continue;
                start = 0;
                if (++position == stretch.out) position = 0, ++line;
            }
            write(call, out, result, done, count);
        }
    });
    return result;
}

void resize_linear(Call& call) {
    Tensor result = call.input(0);
    const std::vector<Stretch> stretches = stretches_of(call);
    for (const Stretch& stretch : stretches)
        result =
            interpolate(call, result, stretch, &stretch == &stretches.back() ? call.dtype() : DType::Float32);
    call.set_output(result);
}

}  // namespace

OperatorTable resize_operators() {
    return {{"resize_linear", {resize_linear, true}}, {"resize_nearest", {resize_nearest, true}}};
}

}  // namespace narrowcast
