#include "ops/strided.h"

#include <cstring>

namespace narrowcast {
namespace {

template <class T>
void copy_elements(const char* from, int64_t from_step, char* to, int64_t to_step, int64_t count) {
    const T* in = reinterpret_cast<const T*>(from);
    T* out = reinterpret_cast<T*>(to);
    if (from_step == 0 && to_step == 1)
        std::fill_n(out, count, *in);
    else
        for (int64_t index = 0; index < count; ++index) out[index * to_step] = in[index * from_step];
}

bool is_dense(const Shape& shape, const Shape& strides) {
    int64_t expected = 1;
    for (size_t axis = shape.size(); axis-- > 0; expected *= shape[axis])
        if (shape[axis] != 1 && strides[axis] != expected) return false;
    return true;
}

}  // namespace

void copy_run(DType dtype, const char* from, int64_t from_step, char* to, int64_t to_step, int64_t count) {
    if (count == 0) return;
    const int64_t size = size_of(dtype);
    if (from_step == 1 && to_step == 1) {
        std::memcpy(to, from, count * size);
        return;
    }
    const auto copy = size == 4   ? copy_elements<uint32_t>
                      : size == 2 ? copy_elements<uint16_t>
                      : size == 8 ? copy_elements<uint64_t>
                                  : copy_elements<uint8_t>;
    copy(from, from_step, to, to_step, count);
}

void copy_block(const Call& call, DType dtype, const Shape& shape, const char* from,
                const Shape& from_strides, char* to, const Shape& to_strides) {
    Walk<2> walk(shape, {from_strides, to_strides});
    const auto across = walk.take_short_axis();
    const int64_t size = size_of(dtype);
    walk.each_run(call, [&](int64_t, int64_t count, const Walk<2>::Offsets& offsets) {
        for (int64_t index = 0; index < across.size; ++index)
            copy_run(dtype, from + (offsets[0] + index * across.strides[0]) * size, walk.step(0),
                     to + (offsets[1] + index * across.strides[1]) * size, walk.step(1), count);
    });
}

Tensor gathered(const Call& call, const Tensor& source, const Shape& shape, const Shape& strides,
                int64_t offset) {
    if (volume(shape) == 0) return call.allocate(source.dtype, shape);
    if (is_dense(shape, strides)) return {source.dtype, shape, source.at(offset), source.owner};
    Tensor result = call.allocate(source.dtype, shape);
    copy_block(call, source.dtype, shape, source.at(offset), strides, result.data, dense_strides(shape));
    return result;
}

Tensor with_layout(const Call& call, const Tensor& tensor, bool channels_last) {
    if (tensor.channels_last == channels_last) return tensor;
    if (!channels_last) return gathered(call, tensor, tensor.shape, tensor.strides());
    const Shape order = channels_last_order(tensor.rank());
    Tensor result = gathered(call, tensor, permuted(tensor.shape, order), permuted(tensor.strides(), order));
    result.shape = tensor.shape;
    result.channels_last = true;
    return result;
}

}  // namespace narrowcast
