// Walking tensors by strides: the common ground of broadcasting, transposing and slicing.
#pragma once

#include <array>

#include "step.h"

namespace narrowcast {

// The longest run that a walk hands out; a few float32 copies of one fit in the first-level cache.
constexpr int64_t kRunLength = 1024;

// Visits a shape in row-major order, following N operands that each have their own strides.
template <size_t N>
class Walk {
  public:
    using Offsets = std::array<int64_t, N>;

    struct Axis {
        int64_t size;
        Offsets strides;
    };

    Walk(const Shape& shape, const std::array<Shape, N>& strides) : size_(volume(shape)) {
        // Innermost first. Neighbours that every operand crosses evenly become one axis.
        for (size_t axis = shape.size(); axis-- > 0;) {
            if (shape[axis] == 1) continue;
            Axis next{shape[axis], {}};
            bool merges = !axes_.empty();
            for (size_t operand = 0; operand < N; ++operand) {
                next.strides[operand] = strides[operand][axis];
                merges = merges && next.strides[operand] == axes_.back().strides[operand] * axes_.back().size;
            }
            if (merges)
                axes_.back().size *= next.size;
            else
                axes_.push_back(next);
        }
        if (axes_.empty()) axes_.push_back({1, {}});
    }

    // The distance between an operand's elements within a run.
    int64_t step(size_t operand) const { return axes_[0].strides[operand]; }

    // Leaves the innermost axis to the caller if it is too short to be worth a run. Else returns one of
    // size 1.
    Axis take_short_axis() {
        const Axis innermost = axes_[0];
        if (size_ == 0 || axes_.size() < 2 || innermost.size > 8 || innermost.size >= axes_[1].size)
            return {1, {}};
        axes_.erase(axes_.begin());
        size_ /= innermost.size;
        return innermost;
    }

    // Calls body(position, count, offsets) for each run; `position` counts elements from the start.
    template <class Body>
    void each_run(const Call& call, const Body& body) const {
        if (size_ == 0) return;
        const int64_t length = axes_[0].size, pieces = divide_up(length, kRunLength);
        call.parallel_ranges(
            size_ / length * pieces, std::min(length, kRunLength) + 16, [&](int64_t first, int64_t end, int) {
                int64_t line = first / pieces, start = first % pieces * kRunLength;
                Offsets origin = origin_of(line);
                int64_t lines_left = axes_.size() > 1 ? axes_[1].size - line % axes_[1].size : 1;
                for (int64_t run = first; run < end; ++run) {
                    Offsets offsets = origin;
                    for (size_t operand = 0; operand < N; ++operand)
                        offsets[operand] += start * step(operand);
                    body(line * length + start, std::min(kRunLength, length - start), offsets);
                    if ((start += kRunLength) < length || run + 1 == end) continue;
                    start = 0;
                    ++line;
                    if (--lines_left > 0) {
                        for (size_t operand = 0; operand < N; ++operand)
                            origin[operand] += axes_[1].strides[operand];
                    } else {
                        origin = origin_of(line);
                        lines_left = axes_[1].size;
                    }
                }
            });
    }

  private:
    Offsets origin_of(int64_t line) const {
        Offsets origin{};
        for (size_t axis = 1; axis < axes_.size(); line /= axes_[axis++].size)
            for (size_t operand = 0; operand < N; ++operand)
                origin[operand] += line % axes_[axis].size * axes_[axis].strides[operand];
        return origin;
    }

    int64_t size_;
    std::vector<Axis> axes_;
};

// Copies `count` elements that lie `from_step` elements apart to places `to_step` elements apart.
void copy_run(DType dtype, const char* from, int64_t from_step, char* to, int64_t to_step, int64_t count);

// Copies a block of the given shape between two strided places.
void copy_block(const Call& call, DType dtype, const Shape& shape, const char* from,
                const Shape& from_strides, char* to, const Shape& to_strides);

// The elements at `offset` and `strides`, as a dense tensor. A view where they already are one.
Tensor gathered(const Call& call, const Tensor& source, const Shape& shape, const Shape& strides,
                int64_t offset = 0);

Tensor with_layout(const Call& call, const Tensor& tensor, bool channels_last);

}  // namespace narrowcast
