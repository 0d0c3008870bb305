#include <cmath>
#include <numeric>

#include "ops/operators.h"
#include "ops/strided.h"
#include "ops/values.h"

namespace narrowcast {
namespace {

enum class Reduction { Sum, Mean, L2, Max, Min };

template <Reduction kKind>
float reduce_floats(const Call& call, const Tensor& rows, int64_t offset, int64_t length) {
    // Runs are totalled in double, so that a long axis loses no accuracy.
    double total = kKind == Reduction::Max ? -INFINITY : kKind == Reduction::Min ? INFINITY : 0;
    for (int64_t done = 0; done < length; done += kRunLength) {
        alignas(64) float buffer[kRunLength];
        const int64_t count = std::min(kRunLength, length - done);
        const float* run = read(call, rows, offset + done, 1, count, buffer);
        if constexpr (kKind == Reduction::Max || kKind == Reduction::Min) {
            for (const float* value = run; value < run + count; ++value)
                if (std::isnan(*value) || (kKind == Reduction::Max ? *value > total : *value < total))
                    total = *value;
        } else if constexpr (kKind == Reduction::L2) {
            call.kernels.binary(Binary::Mul, run, run, buffer, count);
            total += call.kernels.sum(buffer, count);
        } else {
            total += call.kernels.sum(run, count);
        }
    }
    // The mean of nothing is undefined; zero is ONNX Runtime's answer.
    if (kKind == Reduction::Mean && length > 0) total /= static_cast<double>(length);
    return static_cast<float>(kKind == Reduction::L2 ? std::sqrt(total) : total);
}

template <Reduction kKind>
int64_t reduce_integers(const Call& call, const Tensor& rows, int64_t offset, int64_t length) {
    const int64_t largest = rows.dtype == DType::Int32 ? INT32_MAX : INT64_MAX;
    int64_t total = kKind == Reduction::Max ? -largest - 1 : kKind == Reduction::Min ? largest : 0, buffer;
    for (int64_t index = 0; index < length; ++index) {
        const int64_t value = *read(call, rows, offset + index, 1, 1, &buffer);
        total = kKind == Reduction::Max   ? std::max(total, value)
                : kKind == Reduction::Min ? std::min(total, value)
                                          : wrapping_add(total, value);
    }
    return total;
}

template <Reduction kKind>
void reduce(Call& call) {
    const Tensor& input = call.input(0);
    const Shape axes = call.integers_or_input("axes", 1);
    std::vector<bool> reduced(input.rank(), axes.empty() && !call.integer("noop_with_empty_axes"));
    for (const int64_t axis : axes) reduced[resolve_axis(axis, input.rank())] = true;

    // With the reduced axes moved last, each result comes from one dense row.
    Shape order(input.rank()), shape;
    std::iota(order.begin(), order.end(), 0);
    const auto kept =
        std::stable_partition(order.begin(), order.end(), [&](int64_t axis) { return !reduced[axis]; }) -
        order.begin();
    const Tensor rows = gathered(call, input, permuted(input.shape, order), permuted(input.strides(), order));
    const int64_t length = volume(rows.shape, kept);
    for (size_t axis = 0; axis < input.rank(); ++axis)
        if (!reduced[axis] || call.integer("keepdims"))
            shape.push_back(reduced[axis] ? 1 : input.shape[axis]);

    const Tensor result = call.allocate(call.dtype(), shape);
    call.parallel_ranges(result.size(), length + 16, [&](int64_t first, int64_t end, int) {
        for (int64_t row = first; row < end; ++row) {
            if (is_float(result.dtype)) {
                const float value = reduce_floats<kKind>(call, rows, row * length, length);
                write(call, &value, result, row, 1);
            } else {
                const int64_t value = reduce_integers<kKind>(call, rows, row * length, length);
                write(call, &value, result, row, 1);
            }
        }
    });
    call.set_output(result);
}

// Forwards and inclusive. The running sums are never rounded to 16 bits.
template <class T>
void cumulative_sum_of(Call& call, DType wide) {
    const Tensor& input = call.input(0);
    const size_t axis = resolve_axis(scalar<int64_t>(call, call.input(1)), input.rank());
    const Tensor sums = call.allocate(wide, input.shape);
    const int64_t size = sums.size(), inner = volume(input.shape, axis + 1),
                  block = volume(input.shape, axis);
    T* totals = sums.as<T>();
    if (const T* values = read(call, input, 0, 1, size, totals); values != totals)
        std::copy_n(values, size, totals);
    for (int64_t first = 0; first < size; first += block)
        for (int64_t index = first + inner; index < first + block; ++index) {
            if constexpr (std::is_integral_v<T>)
                totals[index] = wrapping_add(totals[index], totals[index - inner]);
            else
                totals[index] += totals[index - inner];
        }
    const Tensor result = call.dtype() == wide ? sums : call.allocate(call.dtype(), input.shape);
    if (result.data != sums.data) write(call, totals, result, 0, size);
    call.set_output(result);
}

void cumulative_sum(Call& call) {
    is_float(call.dtype()) ? cumulative_sum_of<float>(call, DType::Float32)
                           : cumulative_sum_of<int64_t>(call, DType::Int64);
}

}  // namespace

OperatorTable reduction_operators() {
    return {
        {"cum_sum", {cumulative_sum}},
        {"reduce_l2", {reduce<Reduction::L2>, true}},
        {"reduce_max", {reduce<Reduction::Max>, true}},
        {"reduce_mean", {reduce<Reduction::Mean>, true}},
        {"reduce_min", {reduce<Reduction::Min>, true}},
        {"reduce_sum", {reduce<Reduction::Sum>, true}},
    };
}

}  // namespace narrowcast
