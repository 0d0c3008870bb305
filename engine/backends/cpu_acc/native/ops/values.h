// Reading and writing runs of any dtype as the types that operators compute in: float and int64.
#pragma once

#include "step.h"

namespace narrowcast {

// Returns `count` elements, `step` apart, from `offset` on: in place where possible, else in `buffer`.
// Unless `step` is 1, `count` is at most kRunLength.
const float* read(const Call& call, const Tensor& tensor, int64_t offset, int64_t step, int64_t count,
                  float* buffer);
const int64_t* read(const Call& call, const Tensor& tensor, int64_t offset, int64_t step, int64_t count,
                    int64_t* buffer);

// Where to compute results bound for `offset`: the tensor itself if it is float32, else `buffer`.
inline float* destination(const Tensor& tensor, int64_t offset, float* buffer) {
    return tensor.dtype == DType::Float32 ? tensor.as<float>() + offset : buffer;
}

// Floats are rounded to a float tensor's dtype, noting overflow. Integers wrap to an integer tensor's.
void write(Call& call, const float* values, const Tensor& tensor, int64_t offset, int64_t count);
void write(Call& call, const int64_t* values, const Tensor& tensor, int64_t offset, int64_t count);

// The tensor itself if it is float32, else a widened copy.
Tensor as_float32(const Call& call, const Tensor& tensor);

template <class T>
T scalar(const Call& call, const Tensor& tensor) {
    REQUIRE(tensor.size() == 1,
            "a tensor of shape " + describe(tensor.shape) + " stands where a scalar belongs");
    T buffer;
    return *read(call, tensor, 0, 1, 1, &buffer);
}

inline int64_t wrapping_add(int64_t left, int64_t right) { return uint64_t(left) + uint64_t(right); }
inline int64_t wrapping_multiply(int64_t left, int64_t right) { return uint64_t(left) * uint64_t(right); }

}  // namespace narrowcast
