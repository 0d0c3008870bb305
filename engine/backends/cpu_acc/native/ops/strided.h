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
        while (axes_.size() < 2) axes_.push_back({1, {}});
    }

    int64_t length() const { return axes_[0].size; }  // Of a run.
    // The distance between an operand's elements within a run, and between the runs of a patch.
    int64_t step(size_t operand) const { return axes_[0].strides[operand]; }
    int64_t run_step(size_t operand) const { return axes_[1].strides[operand]; }

    // Runs that follow each other in the shape, and hold at most kRunLength elements in all.
    struct Patch {
        int64_t position;  // In elements from the start of the shape.
        int64_t length, runs;
        Offsets offsets;
    };

    template <class Body>
    void each_patch(const Call& call, const Body& body) const {
        const int64_t length = std::clamp<int64_t>(axes_[0].size, 1, kRunLength);
        each_tile(call, length, kRunLength / length, body);
    }

    // The same for patches of any size. Their `position` is that of their first run.
    template <class Body>
    void each_tile(const Call& call, int64_t length, int64_t runs, const Body& body) const {
        if (size_ == 0) return;
        const int64_t width = axes_[0].size, height = axes_[1].size;
        const int64_t across = divide_up(width, length), down = divide_up(height, runs);
        const int64_t cost = std::min(length, width) * std::min(runs, height) + 16;
        call.parallel_ranges(
            size_ / width / height * across * down, cost, [&](int64_t first, int64_t end, int) {
                for (int64_t tile = first; tile < end; ++tile) {
                    const int64_t start = tile % across * length, top = tile / across % down * runs;
                    const int64_t run = tile / across / down * height + top;
                    Patch patch{run * width + start, std::min(length, width - start),
                                std::min(runs, height - top), origin_of(run)};
                    for (size_t operand = 0; operand < N; ++operand)
                        patch.offsets[operand] += start * step(operand);
                    body(patch);
                }
            });
    }

    // Makes patches of the axis along which `operand` is contiguous, if there is one. Spoils `position`.
    bool stack_runs_along_contiguous_axis(size_t operand) {
        const auto found = std::find_if(axes_.begin() + 1, axes_.end(),
                                        [&](const Axis& axis) { return axis.strides[operand] == 1; });
        if (found != axes_.end()) std::iter_swap(found, axes_.begin() + 1);
        return found != axes_.end();
    }

  private:
    struct Axis {
        int64_t size;
        Offsets strides;
    };

    Offsets origin_of(int64_t run) const {
        Offsets origin{};
        for (size_t axis = 1; axis < axes_.size(); run /= axes_[axis++].size)
            for (size_t operand = 0; operand < N; ++operand)
                origin[operand] += run % axes_[axis].size * axes_[axis].strides[operand];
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

// The same for a view with the source's axes. It stays channels-last if the source is.
Tensor gathered_in_layout(const Call& call, const Tensor& source, const Shape& shape, const Shape& strides,
                          int64_t offset);

// The shape in the order in which the elements lie, and the place of an axis in that order.
Shape stored_shape(const Tensor& tensor);
size_t stored_axis(const Tensor& tensor, size_t axis);

// Position i along the axis gets what stands at sources[i], which must exist. The layout stays.
Tensor take_along(const Call& call, const Tensor& source, size_t axis, const Tensor& sources);

Tensor with_layout(const Call& call, const Tensor& tensor, bool channels_last);

}  // namespace narrowcast
