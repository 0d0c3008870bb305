// How tensors cross to and from NumPy. They do so as unsigned integers of their element's size, since the
// buffer protocol has no bfloat16.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/detail/nb_list.h>

#include <cstring>

#include "arena.h"
#include "tensor.h"

template <>
struct nanobind::detail::type_caster<narrowcast::Shape> : list_caster<narrowcast::Shape, int64_t> {};

namespace narrowcast {

namespace nb = nanobind;

using Array = nb::ndarray<nb::ro, nb::c_contig, nb::device::cpu>;

inline Tensor borrow(const Array& array, DType dtype) {
    if (static_cast<int64_t>(array.itemsize()) != size_of(dtype))
        throw std::invalid_argument("an array's elements are not the size of its dtype");
    return {dtype, Shape(array.shape_ptr(), array.shape_ptr() + array.ndim()),
            static_cast<char*>(const_cast<void*>(array.data())), nullptr};
}

// A copy that outlives the run's arena.
inline Tensor detach(const Tensor& tensor) {
    constexpr int64_t kWorthAligning = 16384;
    const int64_t bytes = tensor.bytes();
    std::shared_ptr<void> memory(bytes < kWorthAligning ? malloc(bytes + 1) : allocate_aligned(bytes), free);
    if (!memory) throw std::bad_alloc();
    if (bytes > 0) std::memcpy(memory.get(), tensor.data, bytes);
    return {tensor.dtype, tensor.shape, static_cast<char*>(memory.get()), memory};
}

// At the end of a run, a large result keeps its memory instead. A second view of that memory is copied.
inline Tensor take(const Tensor& tensor) {
    constexpr int64_t kWorthAdopting = int64_t{4} << 20;
    void* memory = tensor.data == tensor.owner.get() && tensor.bytes() >= kWorthAdopting
                       ? Arena::adopt(tensor.owner)
                       : nullptr;
    return memory ? Tensor{tensor.dtype, tensor.shape, tensor.data, {memory, free}} : detach(tensor);
}

inline nb::object to_python(const Tensor& detached) {
    const nb::capsule owner(new std::shared_ptr<void>(detached.owner),
                            [](void* held) noexcept { delete static_cast<std::shared_ptr<void>*>(held); });
    const std::vector<size_t> shape(detached.shape.begin(), detached.shape.end());
    const nb::dlpack::dtype bits{static_cast<uint8_t>(nb::dlpack::dtype_code::UInt),
                                 static_cast<uint8_t>(8 * size_of(detached.dtype)), 1};
    return nb::cast(nb::ndarray<nb::numpy>(detached.data, shape.size(), shape.data(), owner, nullptr, bits));
}

}  // namespace narrowcast
