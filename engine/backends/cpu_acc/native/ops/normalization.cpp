// Normalisations. Whatever their tensors' dtype, everything inside them is float32.
#include <cmath>
#include <numeric>

#include "ops/operators.h"
#include "ops/strided.h"
#include "ops/values.h"

namespace narrowcast {
namespace {

// Calls body(in, out) on each dense row of `length` elements, as float32.
template <class Body>
Tensor map_rows(Call& call, const Tensor& input, int64_t length, Body body) {
    Tensor result = call.allocate(call.dtype(), input.shape);
    if (result.size() == 0) return result;
    const Tensor scratch = call.scratch_per_thread(length);
    call.parallel_ranges(result.size() / length, 2 * length, [&](int64_t first, int64_t end, int thread) {
        float* buffer = row_of(scratch, thread);
        for (int64_t offset = first * length; offset < end * length; offset += length) {
            float* out = destination(result, offset, buffer);
            body(read(call, input, offset, 1, length, buffer), out);
            write(call, out, result, offset, length);
        }
    });
    return result;
}

void layer_norm(Call& call) {
    const Tensor& input = call.input(0);
    const Shape row(input.shape.begin() + resolve_axis(call.integer("axis"), input.rank()),
                    input.shape.end());
    const int64_t length = volume(row);
    const auto as_row = [&](const Tensor& given) {
        return as_float32(
            call, given.size() == length ? given : gathered(call, given, row, given.strides_within(row)));
    };
    const Tensor scale = as_row(call.input(1)), bias = as_row(call.input(2));
    const float epsilon = call.number("epsilon");
    call.set_output(map_rows(call, input, length, [&](const float* in, float* out) {
        call.kernels.layer_norm(in, scale.as<float>(), bias.as<float>(), epsilon, out, length);
    }));
}

// Over each run that is as long as the scale.
void rms_norm(Call& call) {
    const Tensor &input = call.input(0), scale = as_float32(call, call.input(1));
    const int64_t length = scale.size();
    REQUIRE(input.rank() > 0 && length > 0 && input.shape.back() % length == 0,
            "a scale of shape " + describe(scale.shape) + " does not suit " + describe(input.shape));
    const float epsilon = call.number("epsilon");
    call.set_output(map_rows(call, input, length, [&](const float* in, float* out) {
        call.kernels.rms_norm(in, scale.as<float>(), epsilon, out, length);
    }));
}

void log_softmax_row(const float* in, float* out, int64_t length) {
    const float peak = *std::max_element(in, in + length);
    double total = 0;
    for (int64_t index = 0; index < length; ++index) total += std::exp(in[index] - peak);
    const auto logarithm = static_cast<float>(std::log(total));
    for (int64_t index = 0; index < length; ++index) out[index] = in[index] - peak - logarithm;
}

template <bool kLogarithm>
void softmax(Call& call) {
    const Tensor& input = call.input(0);
    const size_t axis = resolve_axis(call.integer("axis"), input.rank());
    // Before opset 13, a row is everything from the axis on.
    const bool flattens = call.integer("flattens");
    const int64_t length = flattens ? volume(input.shape, axis) : input.shape[axis];
    Shape order(input.rank());
    std::iota(order.begin(), order.end(), 0);
    if (!flattens) std::swap(order[axis], order.back());
    const auto swapped = [&](const Tensor& tensor) {
        return gathered(call, tensor, permuted(tensor.shape, order), permuted(tensor.strides(), order));
    };
    call.set_output(swapped(map_rows(call, swapped(input), length, [&](const float* in, float* out) {
        kLogarithm ? log_softmax_row(in, out, length) : call.kernels.softmax(in, out, length);
    })));
}

}  // namespace

OperatorTable normalization_operators() {
    return {
        {"layer_norm", {layer_norm}},
        {"log_softmax", {softmax<true>, true}},
        {"rms_norm", {rms_norm}},
        {"softmax", {softmax<false>, true}},
    };
}

}  // namespace narrowcast
