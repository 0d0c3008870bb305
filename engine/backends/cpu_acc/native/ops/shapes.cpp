// Operators that read, make or reinterpret shapes. The reinterpreting ones copy nothing.
#include <cmath>

#include "ops/operators.h"
#include "ops/strided.h"
#include "ops/values.h"

namespace narrowcast {
namespace {

Tensor from_integers(const Call& call, const Shape& values, Shape shape) {
    Tensor result = call.allocate(DType::Int64, std::move(shape));
    std::copy(values.begin(), values.end(), result.as<int64_t>());
    return result;
}

void shape_of(Call& call) {
    const Shape& shape = call.input(0).shape;
    const auto rank = static_cast<int64_t>(shape.size());
    const auto bound = [&](int64_t axis) {
        return std::clamp<int64_t>(axis < 0 ? axis + rank : axis, 0, rank);
    };
    const int64_t start = bound(call.integer("start")), end = std::max(start, bound(call.integer("end")));
    call.set_output(from_integers(call, Shape(shape.begin() + start, shape.begin() + end), {end - start}));
}

void size(Call& call) { call.set_output(from_integers(call, {call.input(0).size()}, {})); }

void reshape(Call& call) {
    const Tensor& input = call.input(0);
    const Shape asked = call.input(1).integers();
    const auto misfit = [&] {
        return "the shape " + describe(input.shape) + " cannot be reshaped to " + describe(asked);
    };
    Shape shape = asked;
    int64_t* inferred = nullptr;
    for (size_t axis = 0; axis < shape.size(); ++axis) {
        if (shape[axis] == 0 && !call.integer("allowzero")) {
            REQUIRE(axis < input.rank(), misfit());
            shape[axis] = input.shape[axis];
        } else if (shape[axis] < 0) {
            REQUIRE(shape[axis] == -1 && !inferred, misfit());
            inferred = &(shape[axis] = 1);
        }
    }
    if (inferred && volume(shape) > 0) {
        *inferred = input.size() / volume(shape);
    } else if (inferred) {
        // An empty batch: like ONNX Runtime, work it out from the dimensions that are not zero.
        const auto without_zeros = [](Shape sizes) {
            sizes.remove(0);
            return volume(sizes);
        };
        *inferred = without_zeros(input.shape) / without_zeros(shape);
    }
    REQUIRE(volume(shape) == input.size(), misfit());
    // Pixels can be regrouped in either layout.
    const bool keeps_layout =
        input.channels_last && shape.size() > 2 && shape[0] == input.shape[0] && shape[1] == input.shape[1];
    Tensor result = with_layout(call, input, keeps_layout);
    result.shape = std::move(shape);
    call.set_output(std::move(result));
}

void flatten(Call& call) {
    const Tensor& input = call.input(0);
    const int64_t given = call.integer("axis");
    const size_t axis =
        given == static_cast<int64_t>(input.rank()) ? input.rank() : resolve_axis(given, input.rank());
    call.set_output(input.reshaped({volume(input.shape, 0, axis), volume(input.shape, axis)}));
}

void squeeze(Call& call) {
    const Tensor& input = call.input(0);
    const Shape axes = call.integers_or_input("axes", 1);
    Shape shape = input.shape;
    for (const int64_t given : axes) {
        const size_t axis = resolve_axis(given, input.rank());
        REQUIRE(input.shape[axis] == 1,
                "axis " + std::to_string(given) + " of " + describe(input.shape) + " is not 1");
        shape[axis] = -1;
    }
    shape.remove(axes.empty() ? 1 : -1);
    call.set_output(input.reshaped(std::move(shape)));
}

void unsqueeze(Call& call) {
    const Tensor& input = call.input(0);
    const Shape axes = call.integers_or_input("axes", 1);
    Shape shape(input.rank() + axes.size(), -1);
    for (const int64_t given : axes) {
        int64_t& size = shape[resolve_axis(given, shape.size())];
        REQUIRE(size == -1, "the axes " + describe(axes) + " repeat");
        size = 1;
    }
    auto next = input.shape.begin();
    for (int64_t& size : shape)
        if (size == -1) size = *next++;
    call.set_output(input.reshaped(std::move(shape)));
}

// Input 1 is the value, already in the output's dtype.
void constant_of_shape(Call& call) {
    const Shape shape = call.input(0).integers();
    call.set_output(gathered(call, call.input(1), shape, Shape(shape.size(), 0)));
}

template <class T>
void range_of(Call& call) {
    const T start = scalar<T>(call, call.input(0)), limit = scalar<T>(call, call.input(1));
    const T delta = scalar<T>(call, call.input(2));
    REQUIRE(delta != 0, "the range's step is zero");
    const long double steps = std::ceil((static_cast<long double>(limit) - start) / delta);
    // ONNX Runtime subtracts floats in float32, which decides whether the limit itself is reached.
    const long double count =
        std::is_integral_v<T> ? steps : std::ceil(double(float(limit) - float(start)) / delta);
    if (!(count < 0x1p48)) throw OverLimit("the range is too long");
    const Tensor result =
        call.allocate(call.dtype(), {static_cast<int64_t>(std::max<long double>(count, 0))});
    for (int64_t first = 0; first < result.shape[0]; first += kRunLength) {
        T values[kRunLength];
        const int64_t length = std::min(kRunLength, result.shape[0] - first);
        for (int64_t index = 0; index < length; ++index) {
            if constexpr (std::is_integral_v<T>)
                values[index] = wrapping_add(start, wrapping_multiply(first + index, delta));
            else
                values[index] = start + static_cast<T>(first + index) * delta;
        }
        write(call, values, result, first, length);
    }
    call.set_output(result);
}

void range(Call& call) { is_float(call.dtype()) ? range_of<float>(call) : range_of<int64_t>(call); }

}  // namespace

OperatorTable shape_operators() {
    return {
        {"constant_of_shape", {constant_of_shape}},
        {"flatten", {flatten}},
        {"range", {range}},
        {"reshape", {reshape, true}},
        {"shape", {shape_of, true}},
        {"size", {size, true}},
        {"squeeze", {squeeze}},
        {"unsqueeze", {unsqueeze}},
    };
}

}  // namespace narrowcast
