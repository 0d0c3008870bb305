// A model's own roundings to 256 steps, with one scale for the whole tensor.
#include "ops/quantizers.h"

#include <cmath>

#include "ops/byte_images.h"
#include "ops/operators.h"
#include "ops/strided.h"

namespace narrowcast {
namespace {

// Calls body(offset, count, thread) for runs of at most kRunLength elements.
template <class Body>
void each_run(const Call& call, int64_t size, const Body& body) {
    call.parallel_ranges(
        divide_up(size, kRunLength), kRunLength / 4, [&](int64_t first, int64_t end, int thread) {
            for (int64_t offset = first * kRunLength; offset < end * kRunLength; offset += kRunLength)
                body(offset, std::min(kRunLength, size - offset), thread);
        });
}

// As DynamicQuantizeLinear finds it. The step is NaN if a value is not finite.
Grid spanning(const Call& call, const Tensor& data) {
    struct alignas(64) Found : Extent {};
    std::vector<Found> found(call.threads());
    each_run(call, data.size(), [&](int64_t offset, int64_t count, int thread) {
        widen(found[thread], call.kernels.extent(data.as<float>() + offset, nullptr, count));
    });
    Extent range;
    for (const Extent part : found) widen(range, part);
    const float step = (range.high - range.low) / 255.0f;
    if (!std::isfinite(step)) return {NAN, 0};
    return step == 0 ? Grid{1, 0} : Grid{step, std::max(std::nearbyint(range.low / step), -255.0f)};
}

int lowest_byte(DType dtype) { return dtype == DType::Int8 ? -128 : 0; }

Tensor like(const Call& call, const Tensor& tensor, DType dtype) {
    return call.allocate(dtype, tensor.shape, tensor.channels_last);
}

// The scale and the zero point are inputs 1 and 2.
Grid given_grid(const Call& call) {
    const Tensor &scale = call.input(1), &zero = call.input(2);
    REQUIRE(scale.size() == 1 && zero.size() == 1, "the scale and the zero point must be single values");
    const int point = zero.dtype == DType::Int8 ? *zero.as<int8_t>() : *zero.as<uint8_t>();
    return {*scale.as<float>(), float(lowest_byte(zero.dtype) - point)};
}

Tensor to_bytes(const Call& call, const Tensor& data, Grid grid, DType dtype) {
    const Tensor result = like(call, data, dtype);
    const int zero = lowest_byte(dtype) - int(grid.lowest);
    each_run(call, data.size(), [&](int64_t offset, int64_t count, int) {
        float steps[kRunLength];
        call.kernels.to_grid(data.as<float>() + offset, grid, 1, steps, count);
        std::transform(steps, steps + count, result.as<uint8_t>() + offset,
                       [zero](float step) { return uint8_t(int(step) + zero); });
    });
    return result;
}

void quantize(Call& call) { call.set_output(to_bytes(call, call.input(0), given_grid(call), call.dtype())); }

void quantize_dynamically(Call& call) {
    const Grid grid = spanning(call, call.input(0));
    const Tensor scale = call.allocate(DType::Float32, {}), zero = call.allocate(DType::UInt8, {});
    *scale.as<float>() = grid.step;
    *zero.as<uint8_t>() = uint8_t(-grid.lowest);
    call.set_output(to_bytes(call, call.input(0), grid, DType::UInt8));
    call.set_output(scale, 1);
    call.set_output(zero, 2);
}

void dequantize(Call& call) {
    const Tensor &data = call.input(0), result = like(call, data, DType::Float32);
    const Grid grid = given_grid(call);
    const int flip = -lowest_byte(data.dtype), lowest = int(grid.lowest);
    each_run(call, data.size(), [&](int64_t offset, int64_t count, int) {
        const uint8_t* bytes = data.as<uint8_t>() + offset;
        std::transform(bytes, bytes + count, result.as<float>() + offset,
                       [=](uint8_t byte) { return float((byte ^ flip) + lowest) * grid.step; });
    });
    call.set_output(result);
}

Tensor rounded(const Call& call, const Tensor& data, Grid grid) {
    const Tensor result = like(call, data, DType::Float32);
    each_run(call, data.size(), [&](int64_t offset, int64_t count, int) {
        call.kernels.to_grid(data.as<float>() + offset, grid, grid.step, result.as<float>() + offset, count);
    });
    return result;
}

// A quantization and the dequantization that follows it.
void round_to_grid(Call& call) {
    call.set_output(rounded(call, call.input(0), grid_for(call, 1, call.input(0))));
}

// The inputs are two terms, and the grids of them and of their sum.
void add_on_grids(Call& call) {
    call.set_output(
        sum_on_grids(call, call.input(0), call.input(1), call.input(2).as<Grid>(), call.number("floor")));
}

}  // namespace

Tensor sum_on_grids(const Call& call, Tensor left, Tensor right, const Grid* grids, float floor) {
    if (left.shape != right.shape) {
        const Shape shape = broadcast(left.shape, right.shape);
        for (Tensor* term : {&left, &right}) {
            const Tensor dense = with_layout(call, *term, false);
            *term = gathered(call, dense, shape, dense.strides_within(shape));
        }
    }
    right = with_layout(call, right, left.channels_last);
    const Tensor result = like(call, left, DType::Float32);
    each_run(call, result.size(), [&](int64_t offset, int64_t count, int) {
        call.kernels.add_on_grids(left.as<float>() + offset, right.as<float>() + offset, grids, floor,
                                  result.as<float>() + offset, count);
    });
    return result;
}

Grid grid_for(const Call& call, size_t input, const Tensor& data) {
    const float* given = call.input(input).as<float>();
    return given[0] == 0 ? spanning(call, data) : Grid{given[0], given[1]};
}

OperatorTable quantizer_operators() {
    return {
        {"add_on_grids", {add_on_grids, true}},   {"dequantize", {dequantize, true}},
        {"quantize", {quantize, true}},           {"quantize_dynamically", {quantize_dynamically, true}},
        {"round_to_grid", {round_to_grid, true}},
    };
}

}  // namespace narrowcast
