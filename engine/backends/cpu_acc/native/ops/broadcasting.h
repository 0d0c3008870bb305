// Applies a function to tensors that broadcast, on dense runs of the type that it computes in.
#pragma once

#include "ops/strided.h"
#include "ops/values.h"

namespace narrowcast {

// Allocates the broadcast result, channels-last if an input is, and calls body(result, walk).
template <size_t N, class Body>
Tensor over_broadcast(Call& call, const std::array<const Tensor*, N>& inputs, Body body) {
    Shape shape;
    for (const Tensor* input : inputs) shape = broadcast(shape, input->shape);
    const bool channels_last = std::any_of(inputs.begin(), inputs.end(), [&](const Tensor* input) {
        return input->channels_last && input->rank() == shape.size();
    });
    Tensor result = call.allocate(call.dtype(), shape, channels_last);
    std::array<Shape, N> strides;
    for (size_t index = 0; index < N; ++index) strides[index] = inputs[index]->strides_within(shape);
    if (channels_last) {
        const Shape order = channels_last_order(shape.size());
        for (Shape& operand : strides) operand = permuted(operand, order);
        shape = permuted(shape, order);
    }
    body(result, Walk<N>(shape, strides));
    return result;
}

template <class T, size_t N>
const T* read_patch(const Call& call, const Tensor& tensor, const Walk<N>& walk,
                    const typename Walk<N>::Patch& patch, size_t operand, T* buffer) {
    const int64_t offset = patch.offsets[operand], step = walk.step(operand),
                  run_step = walk.run_step(operand);
    const int64_t count = patch.length * patch.runs;
    if (patch.runs == 1 || run_step == step * patch.length)
        return read(call, tensor, offset, step, count, buffer);
    for (int64_t run = 0; run < (run_step == 0 ? 1 : patch.runs); ++run) {
        T* place = buffer + run * patch.length;
        const T* values = read(call, tensor, offset + run * run_step, step, patch.length, place);
        if (values != place) std::copy_n(values, patch.length, place);
    }
    if (run_step == 0)
        for (int64_t filled = patch.length; filled < count; filled *= 2)
            std::copy_n(buffer, std::min(filled, count - filled), buffer + filled);
    return buffer;
}

// Reads the inputs as In and calls compute(runs, out, count), whose Out values make up the result.
template <class In, class Out, size_t N, class Compute>
Tensor map_runs(Call& call, const std::array<const Tensor*, N>& inputs, Compute compute) {
    return over_broadcast(call, inputs, [&](const Tensor& result, const Walk<N>& walk) {
        walk.each_patch(call, [&](const typename Walk<N>::Patch& patch) {
            alignas(64) In buffers[N][kRunLength];
            alignas(64) Out computed[kRunLength];
            std::array<const In*, N> runs;
            for (size_t index = 0; index < N; ++index)
                runs[index] = read_patch(call, *inputs[index], walk, patch, index, buffers[index]);
            Out* out = computed;
            if constexpr (std::is_same_v<Out, float>) out = destination(result, patch.position, computed);
            compute(runs, out, patch.length * patch.runs);
            write(call, out, result, patch.position, patch.length * patch.runs);
        });
    });
}

}  // namespace narrowcast
