#include "tensor.h"

#include <algorithm>
#include <numeric>

namespace narrowcast {

int64_t volume(const Shape& shape, size_t first, size_t end) {
    constexpr int64_t kMostElements = int64_t{1} << 48;
    int64_t product = 1;
    bool empty = false;
    for (size_t axis = first; axis < std::min(end, shape.size()); ++axis) {
        REQUIRE(shape[axis] >= 0, "the shape " + describe(shape) + " has a negative dimension");
        if (shape[axis] == 0)
            empty = true;
        else if (__builtin_mul_overflow(product, shape[axis], &product) || product > kMostElements)
            throw OverLimit("a tensor of shape " + describe(shape) + " is too large");
    }
    return empty ? 0 : product;
}

Shape dense_strides(const Shape& shape) {
    Shape strides(shape.size(), 1);
    for (size_t axis = shape.size(); axis-- > 1;) strides[axis - 1] = strides[axis] * shape[axis];
    return strides;
}

Shape permuted(const Shape& values, const Shape& order) {
    REQUIRE(values.size() == order.size(), "the shape " + describe(values) + " does not have " +
                                               std::to_string(order.size()) + " dimensions");
    Shape result(order.size());
    for (size_t axis = 0; axis < order.size(); ++axis)
        result[axis] = values[resolve_axis(order[axis], order.size())];
    return result;
}

Shape broadcast(const Shape& left, const Shape& right) {
    Shape result = left.size() >= right.size() ? left : right;
    const Shape& shorter = left.size() >= right.size() ? right : left;
    for (size_t axis = 0; axis < shorter.size(); ++axis) {
        int64_t& size = result[result.size() - shorter.size() + axis];
        REQUIRE(size == shorter[axis] || size == 1 || shorter[axis] == 1,
                "the shapes " + describe(left) + " and " + describe(right) + " do not broadcast");
        if (size == 1) size = shorter[axis];
    }
    return result;
}

Shape channels_last_order(size_t rank) {
    Shape order(rank);
    std::iota(order.begin(), order.end(), 0);
    std::rotate(order.begin() + 1, order.begin() + 2, order.end());
    return order;
}

size_t resolve_axis(int64_t axis, size_t rank) {
    const auto limit = static_cast<int64_t>(rank);
    REQUIRE(axis >= -limit && axis < limit,
            "there is no axis " + std::to_string(axis) + " in a tensor of rank " + std::to_string(rank));
    return axis < 0 ? axis + limit : axis;
}

std::string describe(const Shape& shape) {
    std::string text = "[";
    for (size_t axis = 0; axis < shape.size(); ++axis)
        text += (axis ? ", " : "") + std::to_string(shape[axis]);
    return text + "]";
}

Shape Tensor::strides() const {
    if (!channels_last) return dense_strides(shape);
    Shape stored = dense_strides(permuted(shape, channels_last_order(rank())));
    std::rotate(stored.begin() + 1, stored.end() - 1, stored.end());
    return stored;
}

Shape Tensor::strides_within(const Shape& target) const {
    REQUIRE(broadcast(shape, target) == target,
            "the shape " + describe(shape) + " does not broadcast to " + describe(target));
    const Shape own = strides();
    Shape result(target.size(), 0);
    for (size_t axis = 0; axis < rank(); ++axis)
        if (shape[axis] != 1) result[target.size() - rank() + axis] = own[axis];
    return result;
}

Tensor Tensor::reshaped(Shape other) const {
    REQUIRE(volume(other) == size(),
            "the shape " + describe(shape) + " cannot be viewed as " + describe(other));
    return {dtype, std::move(other), data, owner};
}

Shape Tensor::integers() const {
    if (dtype == DType::Int32) return Shape(as<int32_t>(), as<int32_t>() + size());
    REQUIRE(dtype == DType::Int64, "indices and sizes must be int64 or int32");
    return Shape(as<int64_t>(), as<int64_t>() + size());
}

}  // namespace narrowcast
