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

Tensor gathered_channels_last(const Call& call, const Tensor& source, const Shape& shape,
                              const Shape& strides, int64_t offset) {
    const Shape order = channels_last_order(shape.size());
    Tensor result = gathered(call, source, permuted(shape, order), permuted(strides, order), offset);
    result.shape = shape;
    result.channels_last = true;
    return result;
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
    const int64_t size = size_of(dtype);
    const auto copy_patch = [&](const Walk<2>::Patch& patch) {
        const char* in = from + patch.offsets[0] * size;
        char* out = to + patch.offsets[1] * size;
        if (patch.length < std::min<int64_t>(patch.runs, 8))
            for (int64_t index = 0; index < patch.length; ++index)
                copy_run(dtype, in + index * walk.step(0) * size, walk.run_step(0),
                         out + index * walk.step(1) * size, walk.run_step(1), patch.runs);
        else
            for (int64_t run = 0; run < patch.runs; ++run)
                copy_run(dtype, in + run * walk.run_step(0) * size, walk.step(0),
                         out + run * walk.run_step(1) * size, walk.step(1), patch.length);
    };
    const bool transposes = walk.step(0) > 1 && walk.step(1) == 1 && (size == 2 || size == 4) &&
                            walk.stack_runs_along_contiguous_axis(0);
    if (!transposes) return walk.each_patch(call, copy_patch);
    // An image's three planes become pixels.
    if (size == 4 && walk.length() == 3 && walk.run_step(1) == 3)
        return walk.each_patch(call, [&](const Walk<2>::Patch& patch) {
            const float* __restrict in = reinterpret_cast<const float*>(from) + patch.offsets[0];
            float* __restrict out = reinterpret_cast<float*>(to) + patch.offsets[1];
            for (int64_t pixel = 0, count = patch.runs, plane = walk.step(0); pixel < count; ++pixel)
                for (int channel = 0; channel < 3; ++channel)
                    out[3 * pixel + channel] = in[channel * plane + pixel];
        });
    walk.each_tile(call, 64, 64, [&](const Walk<2>::Patch& tile) {
        if (std::min(tile.length, tile.runs) < 6) return copy_patch(tile);
        call.kernels.transpose(size, from + tile.offsets[0] * size, walk.step(0), to + tile.offsets[1] * size,
                               walk.run_step(1), tile.length, tile.runs);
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

Tensor gathered_in_layout(const Call& call, const Tensor& source, const Shape& shape, const Shape& strides,
                          int64_t offset) {
    return source.channels_last ? gathered_channels_last(call, source, shape, strides, offset)
                                : gathered(call, source, shape, strides, offset);
}

Shape stored_shape(const Tensor& tensor) {
    return tensor.channels_last ? permuted(tensor.shape, channels_last_order(tensor.rank())) : tensor.shape;
}

size_t stored_axis(const Tensor& tensor, size_t axis) {
    return !tensor.channels_last || axis == 0 ? axis : axis == 1 ? tensor.rank() - 1 : axis - 1;
}

Tensor take_along(const Call& call, const Tensor& source, size_t axis, const Tensor& places) {
    const int64_t* sources = places.as<int64_t>();
    Shape shape = source.shape;
    const int64_t old_size = shape[axis], count = shape[axis] = places.size();
    const Tensor result = call.allocate(source.dtype, shape, source.channels_last);
    if (result.size() == 0) return result;
    const int64_t inner = volume(stored_shape(source), stored_axis(source, axis) + 1);
    const int64_t size = size_of(source.dtype), bytes = inner * size;
    call.parallel_ranges(result.size() / inner, inner + 2, [&](int64_t first, int64_t end, int) {
        const char* line = source.data + first / count * old_size * bytes;
        for (int64_t item = first, place = first % count; item < end; ++item) {
            // A copy of constant size is one instruction.
            if (bytes == 4)
                std::memcpy(result.data + item * 4, line + sources[place] * 4, 4);
            else if (bytes == 2)
                std::memcpy(result.data + item * 2, line + sources[place] * 2, 2);
            else
                std::memcpy(result.data + item * bytes, line + sources[place] * bytes, bytes);
            if (++place == count) place = 0, line += old_size * bytes;
        }
    });
    return result;
}

Tensor with_layout(const Call& call, const Tensor& tensor, bool channels_last) {
    if (tensor.channels_last == channels_last) return tensor;
    return (channels_last ? gathered_channels_last : gathered)(call, tensor, tensor.shape, tensor.strides(),
                                                               0);
}

}  // namespace narrowcast
