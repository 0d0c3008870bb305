#include "ops/values.h"

#include <cstring>

#include "ops/strided.h"

namespace narrowcast {
namespace {

template <class Body>
void with_integer_elements(const Tensor& tensor, int64_t offset, Body body) {
    if (tensor.dtype == DType::Int64) return body(tensor.as<int64_t>() + offset);
    if (tensor.dtype == DType::Int32) return body(tensor.as<int32_t>() + offset);
    if (tensor.dtype == DType::Int8) return body(tensor.as<int8_t>() + offset);
    return body(tensor.as<uint8_t>() + offset);
}

template <class T>
const T* read_integers(const Tensor& tensor, int64_t offset, int64_t step, int64_t count, T* buffer) {
    with_integer_elements(tensor, offset, [&](const auto* elements) {
        for (int64_t index = 0; index < count; ++index)
            buffer[index] = static_cast<T>(elements[index * step]);
    });
    return buffer;
}

}  // namespace

const float* read(const Call& call, const Tensor& tensor, int64_t offset, int64_t step, int64_t count,
                  float* buffer) {
    if (!is_float(tensor.dtype)) return read_integers(tensor, offset, step, count, buffer);
    if (tensor.dtype == DType::Float32) {
        if (step == 1) return tensor.as<float>() + offset;
        copy_run(tensor.dtype, tensor.at(offset), step, reinterpret_cast<char*>(buffer), 1, count);
    } else if (step == 1) {
        call.kernels.widen(tensor.dtype, tensor.at(offset), buffer, count);
    } else {
        alignas(64) char dense[kRunLength * 2];
        copy_run(tensor.dtype, tensor.at(offset), step, dense, 1, count);
        call.kernels.widen(tensor.dtype, dense, buffer, count);
    }
    return buffer;
}

const int64_t* read(const Call&, const Tensor& tensor, int64_t offset, int64_t step, int64_t count,
                    int64_t* buffer) {
    if (tensor.dtype == DType::Int64 && step == 1) return tensor.as<int64_t>() + offset;
    return read_integers(tensor, offset, step, count, buffer);
}

void write(Call& call, const float* values, const Tensor& tensor, int64_t offset, int64_t count) {
    if (values != static_cast<void*>(tensor.at(offset)))
        call.note_overflow(call.kernels.narrow(tensor.dtype, values, tensor.at(offset), count));
}

void write(Call&, const int64_t* values, const Tensor& tensor, int64_t offset, int64_t count) {
    if (tensor.dtype == DType::Bool) {
        uint8_t* flags = tensor.as<uint8_t>() + offset;
        for (int64_t index = 0; index < count; ++index) flags[index] = values[index] != 0;
        return;
    }
    with_integer_elements(tensor, offset, [&]<class T>(T* elements) {
        for (int64_t index = 0; index < count; ++index) elements[index] = static_cast<T>(values[index]);
    });
}

Tensor as_float32(const Call& call, const Tensor& tensor) {
    if (tensor.dtype == DType::Float32) return tensor;
    Tensor wide = call.allocate(DType::Float32, tensor.shape, tensor.channels_last);
    call.parallel_ranges(tensor.size(), 1, [&](int64_t first, int64_t end, int) {
        read(call, tensor, first, 1, end - first, wide.as<float>() + first);
    });
    return wide;
}

}  // namespace narrowcast
