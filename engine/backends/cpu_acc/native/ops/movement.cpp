// Operators that rearrange elements without looking at them.
#include <cstring>
#include <numeric>
#include <utility>

#include "ops/operators.h"
#include "ops/strided.h"

namespace narrowcast {
namespace {

void transpose(Call& call) {
    const Tensor& input = call.input(0);
    Shape order(input.rank());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::reverse(order);
    if (call.has("perm")) order = call.integers("perm");
    const Shape shape = permuted(input.shape, order);
    if (!input.channels_last && input.rank() > 2 &&
        std::ranges::is_sorted(permuted(order, channels_last_order(input.rank()))) && order[0] == 0)
        // NHWC to NCHW: the elements already lie as a convolution wants them.
        return call.set_output({input.dtype, shape, input.data, input.owner, true});
    call.set_output(gathered(call, input, shape, permuted(input.strides(), order)));
}

void expand(Call& call) {
    const Tensor& input = call.input(0);
    const Shape shape = broadcast(input.shape, call.input(1).integers());
    call.set_output(gathered(call, input, shape, input.strides_within(shape)));
}

void tile(Call& call) {
    const Tensor& input = call.input(0);
    const Shape repeats = call.input(1).integers(), own_strides = input.strides();
    REQUIRE(repeats.size() == input.rank(),
            "the repeats " + describe(repeats) + " do not suit " + describe(input.shape));
    Shape paired, strides, shape;
    for (size_t axis = 0; axis < input.rank(); ++axis) {
        paired.insert(paired.end(), {repeats[axis], input.shape[axis]});
        strides.insert(strides.end(), {0, own_strides[axis]});
        shape.push_back(volume(paired, 2 * axis));
    }
    call.set_output(gathered(call, input, paired, strides).reshaped(shape));
}

void slice(Call& call) {
    const Tensor& input = call.input(0);
    const Shape starts = call.integers_or_input("starts", 1), ends = call.integers_or_input("ends", 2);
    const Shape axes = call.integers_or_input("axes", 3), steps = call.integers_or_input("steps", 4);
    REQUIRE(ends.size() == starts.size() && (axes.empty() || axes.size() == starts.size()) &&
                (steps.empty() || steps.size() == starts.size()),
            "the slice's starts, ends, axes and steps differ in length");
    Shape shape = input.shape, strides = input.strides();
    std::vector<bool> sliced(input.rank());
    int64_t offset = 0;
    for (size_t index = 0; index < starts.size(); ++index) {
        const size_t axis = resolve_axis(axes.empty() ? index : axes[index], input.rank());
        REQUIRE(!sliced[axis], "the axes " + describe(axes) + " repeat");
        sliced[axis] = true;
        const int64_t size = shape[axis];
        const int64_t step = std::clamp(steps.empty() ? 1 : steps[index], -size - 1, size + 1);
        REQUIRE(step != 0, "a slice's step is zero");
        if (size == 0) continue;
        const auto bound = [&](int64_t place, int64_t lowest) {
            return std::clamp(place < 0 ? place + size : place, lowest, step > 0 ? size : size - 1);
        };
        // Exporters write the largest integer for "to the end", whichever way that is.
        const bool open_ended = step < 0 && (ends[index] == INT64_MAX || ends[index] == INT32_MAX);
        const int64_t start = bound(starts[index], 0),
                      end = open_ended ? -1 : bound(ends[index], step > 0 ? 0 : -1);
        shape[axis] = std::max<int64_t>(0, divide_up(step > 0 ? end - start : start - end, std::abs(step)));
        offset += start * strides[axis];
        strides[axis] *= step;
    }
    call.set_output(gathered_in_layout(call, input, shape, strides, offset));
}

void split(Call& call) {
    const Tensor& input = call.input(0);
    const size_t axis = resolve_axis(call.integer("axis"), input.rank());
    const int64_t whole = input.shape[axis], parts = call.output_count();
    Shape sizes = call.integers_or_input("split", 1);
    if (sizes.empty()) {
        sizes.assign(parts, divide_up(whole, parts));
        if (call.has("num_outputs")) sizes.back() = whole - sizes[0] * (parts - 1);
    }
    const auto fits = [&](int64_t size) { return size >= 0 && size <= whole; };
    REQUIRE(std::ssize(sizes) == parts && std::all_of(sizes.begin(), sizes.end(), fits) &&
                std::accumulate(sizes.begin(), sizes.end(), int64_t{0}) == whole,
            "axis " + std::to_string(axis) + " of " + describe(input.shape) + " cannot be split as " +
                describe(sizes));
    const Shape strides = input.strides();
    Shape shape = input.shape;
    for (int64_t part = 0, start = 0; part < parts; start += sizes[part++]) {
        shape[axis] = sizes[part];
        call.set_output(gathered_in_layout(call, input, shape, strides, start * strides[axis]), part);
    }
}

// Copies all of `part` into `whole`, from `offset` on, in the order in which `whole` is stored.
void place(const Call& call, const Tensor& part, const Tensor& whole, int64_t offset) {
    if (part.size() == 0) return;
    std::array<Shape, 3> block = {part.shape, part.strides(), whole.strides()};
    if (whole.channels_last)
        for (Shape& values : block) values = permuted(values, channels_last_order(whole.rank()));
    copy_block(call, whole.dtype, block[0], part.data, block[1], whole.at(offset), block[2]);
}

void concat(Call& call) {
    std::vector<const Tensor*> parts;
    for (size_t index = 0; index < call.input_count(); ++index) parts.push_back(&call.input(index));
    // As in PyTorch and ONNX Runtime, an empty tensor joins anything.
    const auto is_empty = [](const Tensor* part) { return part->size() == 0; };
    if (!std::ranges::all_of(parts, is_empty)) std::erase_if(parts, is_empty);

    const Tensor& first = *parts.at(0);
    const size_t axis = resolve_axis(call.integer("axis"), first.rank());
    Shape shape = first.shape;
    shape[axis] = 0;
    for (const Tensor* part : parts) {
        Shape expected = first.shape;
        if (part->rank() == first.rank()) expected[axis] = part->shape[axis];
        REQUIRE(part->shape == expected, "the shapes " + describe(first.shape) + " and " +
                                             describe(part->shape) + " cannot be joined on axis " +
                                             std::to_string(axis));
        shape[axis] += part->shape[axis];
    }
    const bool channels_last = std::ranges::any_of(parts, &Tensor::channels_last);
    const Tensor result = call.allocate(first.dtype, shape, channels_last);
    int64_t offset = 0;
    for (const Tensor* part : parts) {
        place(call, *part, result, offset);
        offset += part->shape[axis] * result.strides()[axis];
    }
    call.set_output(result);
}

// The pads cover every axis. Negative ones crop the input here, and come back as zero.
std::pair<Tensor, Shape> cropped_with_pads(const Call& call) {
    const Tensor& input = call.input(0);
    Shape pads = call.integers_or_input("pads", 2), shape = input.shape;
    const auto misfit = [&] {
        return "the pads " + describe(pads) + " do not suit " + describe(input.shape);
    };
    const auto is_sane = [](int64_t size) { return size > INT32_MIN && size <= INT32_MAX; };
    REQUIRE(pads.size() == 2 * shape.size() && std::ranges::all_of(pads, is_sane), misfit());
    if (std::ranges::all_of(pads, [](int64_t size) { return size >= 0; })) return {input, std::move(pads)};
    const Shape strides = input.strides();
    int64_t offset = 0;
    for (size_t axis = 0; axis < shape.size(); ++axis) {
        const int64_t before = std::max<int64_t>(-pads[axis], 0);
        shape[axis] -= before + std::max<int64_t>(-pads[axis + shape.size()], 0);
        if (shape[axis] < 0) {  // The rest comes off the other side's padding.
            int64_t& other = pads[before ? axis + shape.size() : axis];
            REQUIRE(other + shape[axis] >= 0, misfit());
            other += std::exchange(shape[axis], 0);
        }
        offset += before * strides[axis];
    }
    for (int64_t& size : pads) size = std::max<int64_t>(size, 0);
    return {gathered_in_layout(call, input, shape, strides, offset), std::move(pads)};
}

// Constant mode. Input 1 is the value.
void pad(Call& call) {
    const auto cropped = cropped_with_pads(call);
    const Tensor& input = cropped.first;
    const Shape& pads = cropped.second;
    Shape shape = input.shape;
    for (size_t axis = 0; axis < shape.size(); ++axis) shape[axis] += pads[axis] + pads[axis + shape.size()];
    const Tensor result = call.allocate(input.dtype, shape, input.channels_last);
    call.set_output(result);
    if (result.size() == 0) return;
    const Shape strides = result.strides();
    const int64_t start = std::inner_product(strides.begin(), strides.end(), pads.begin(), int64_t{0});
    const auto fill = [&](int64_t first, int64_t end) {
        copy_run(input.dtype, call.input(1).data, 0, result.at(first), 1, end - first);
    };
    // Where only the innermost axis grows, as the channels of a shortcut do, one pass is enough.
    const int64_t from = input.rank() ? stored_shape(input).back() : 1,
                  to = input.rank() ? stored_shape(result).back() : 1;
    if (from > 0 && result.size() / to == input.size() / from) {
        const int64_t bytes = from * size_of(input.dtype);
        return call.parallel_ranges(result.size() / to, to, [&](int64_t first, int64_t end, int) {
            fill(first * to, end * to);
            for (int64_t row = first; row < end; ++row)
                std::memcpy(result.at(row * to + start), input.at(row * from), bytes);
        });
    }
    call.parallel_ranges(result.size(), 1, [&](int64_t first, int64_t end, int) { fill(first, end); });
    place(call, input, result, start);
}

// Repeats the edge, or mirrors what lies beside it.
void pad_from_edges(Call& call) {
    auto [result, pads] = cropped_with_pads(call);
    const bool reflects = call.integer("reflects");
    for (size_t axis = 0; axis < result.rank(); ++axis) {
        const int64_t size = result.shape[axis], before = pads[axis], after = pads[axis + result.rank()];
        if (before + after == 0) continue;
        REQUIRE(size > (reflects && result.size() > 0 ? std::max(before, after) : 0),
                "the pads " + describe(pads) + " are too large for " + describe(call.input(0).shape));
        const Tensor sources = call.allocate(DType::Int64, {before + size + after});
        for (int64_t place = -before; place < size + after; ++place) {
            const int64_t edge = std::clamp<int64_t>(place, 0, size - 1);
            sources.as<int64_t>()[place + before] = reflects ? 2 * edge - place : edge;
        }
        result = take_along(call, result, axis, sources);
    }
    call.set_output(result);
}

// Blocks of pixels from channels ordered [row, column, channel], or [channel, ...] if "channels_first".
void depth_to_space(Call& call) {
    const Tensor& input = call.input(0);
    const int64_t side = call.integer("blocksize");
    REQUIRE(input.rank() == 4 && input.shape[1] % (side * side) == 0,
            "the shape " + describe(input.shape) + " holds no blocks of side " + std::to_string(side));
    const Shape &in = input.shape, strides = input.strides();
    const int64_t channels = in[1] / (side * side);
    const bool channels_first = call.integer("channels_first");
    const int64_t column = strides[1] * (channels_first ? 1 : channels),
                  channel = strides[1] * (channels_first ? side * side : 1);
    const Tensor pixels = gathered(call, input, {in[0], in[2], side, in[3], side, channels},
                                   {strides[0], strides[2], side * column, strides[3], column, channel});
    call.set_output(
        {input.dtype, {in[0], channels, in[2] * side, in[3] * side}, pixels.data, pixels.owner, true});
}

void trilu(Call& call) {
    const Tensor& input = call.input(0);
    REQUIRE(input.rank() >= 2, "the shape " + describe(input.shape) + " holds no matrix");
    const int64_t height = input.shape[input.rank() - 2], width = input.shape.back();
    const Shape given = call.integers_or_input("k", 1);
    const int64_t diagonal = given.empty() ? 0 : std::clamp(given[0], -height - 1, width + 1);
    const bool upper = call.integer("upper");
    const Tensor result = call.allocate(input.dtype, input.shape);
    std::memset(result.data, 0, result.bytes());
    for (int64_t row = 0; row * width < result.size(); ++row) {
        const int64_t edge = std::clamp<int64_t>(row % height + diagonal + !upper, 0, width);
        const int64_t start = row * width + (upper ? edge : 0);
        copy_run(input.dtype, input.at(start), 1, result.at(start), 1, upper ? width - edge : edge);
    }
    call.set_output(result);
}

}  // namespace

OperatorTable movement_operators() {
    return {
        {"concat", {concat, true}},
        {"expand", {expand, true}},
        {"pad", {pad, true}},
        {"slice", {slice, true}},
        {"split", {split, true}},
        {"tile", {tile, true}},
        {"transpose", {transpose, true}},
        {"trilu", {trilu}},
        {"pad_from_edges", {pad_from_edges, true}},
        {"depth_to_space", {depth_to_space, true}},
    };
}

}  // namespace narrowcast
