#pragma once

#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "kernels.h"
#include "shape.h"

namespace narrowcast {

// The data of this run does not suit a layer.
struct BadData : std::runtime_error {
    using std::runtime_error::runtime_error;
};

struct OverLimit : std::runtime_error {
    using std::runtime_error::runtime_error;
};

// The message is built only on failure.
#define REQUIRE(condition, message)                             \
    do {                                                        \
        if (!(condition)) throw ::narrowcast::BadData(message); \
    } while (false)

inline int64_t size_of(DType dtype) {
    constexpr int64_t kSizes[] = {4, 2, 2, 8, 4, 1, 1, 1};
    return kSizes[static_cast<int>(dtype)];
}

inline bool is_float(DType dtype) { return dtype <= DType::BFloat16; }
inline int64_t divide_up(int64_t count, int64_t size) { return (count + size - 1) / size; }
inline int64_t round_up(int64_t count, int64_t size) { return divide_up(count, size) * size; }

// The product of dimensions [first, end). Throws where a size could overflow, even if another is zero.
int64_t volume(const Shape& shape, size_t first = 0, size_t end = SIZE_MAX);
Shape dense_strides(const Shape& shape);
Shape permuted(const Shape& values, const Shape& order);
Shape broadcast(const Shape& left, const Shape& right);
// The axes in the order in which a channels-last tensor stores them: 0, 2, ..., 1.
Shape channels_last_order(size_t rank);
size_t resolve_axis(int64_t axis, size_t rank);
std::string describe(const Shape& shape);

// Always dense. Copies share their elements, which are written once, by the step that makes them.
struct Tensor {
    DType dtype = DType::Float32;
    Shape shape;
    char* data = nullptr;
    std::shared_ptr<void> owner;  // Empty for constants and for the caller's inputs.
    // Convolutions work channels-last and leave their results so. `shape` stays in ONNX's order.
    bool channels_last = false;

    size_t rank() const { return shape.size(); }
    int64_t size() const { return volume(shape); }
    int64_t bytes() const { return size() * size_of(dtype); }
    char* at(int64_t element) const { return data + element * size_of(dtype); }

    template <class T>
    T* as() const {
        return reinterpret_cast<T*>(data);
    }

    // In elements, for each axis of `shape`.
    Shape strides() const;
    // Strides that repeat this tensor to fill `target`.
    Shape strides_within(const Shape& target) const;
    Tensor reshaped(Shape other) const;
    // The elements of an int64 or int32 tensor.
    Shape integers() const;
};

}  // namespace narrowcast
