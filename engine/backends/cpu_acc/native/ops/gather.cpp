// Lookups by index. Every index is checked before any is followed.
#include "ops/operators.h"
#include "ops/strided.h"
#include "ops/values.h"

namespace narrowcast {
namespace {

int64_t resolve_index(int64_t index, int64_t size) {
    REQUIRE(index >= -size && index < size,
            "index " + std::to_string(index) + " is outside an axis of size " + std::to_string(size));
    return index < 0 ? index + size : index;
}

// The indices as int64, in the run's own memory so that they count against its limit.
Tensor widened_indices(const Call& call) {
    const Tensor& given = call.input(1);
    const Tensor indices = call.allocate(DType::Int64, given.shape);
    if (given.dtype == DType::Int32)
        std::copy_n(given.as<int32_t>(), given.size(), indices.as<int64_t>());
    else
        std::copy_n(given.as<int64_t>(), given.size(), indices.as<int64_t>());
    return indices;
}

// Fills the result with slices of `length` elements; slice i starts at source(i). A 16-bit table may be
// widened on the way.
template <class Source>
void copy_slices(Call& call, const Shape& shape, int64_t length, Source source) {
    const Tensor& table = call.input(0);
    const Tensor result = call.allocate(call.dtype(), shape);
    const int64_t slices = length ? result.size() / length : 0;
    call.parallel_ranges(slices, length + 4, [&](int64_t first, int64_t end, int) {
        for (int64_t slice = first; slice < end; ++slice) {
            if (table.dtype == result.dtype)
                copy_run(table.dtype, table.at(source(slice)), 1, result.at(slice * length), 1, length);
            else
                call.kernels.widen(table.dtype, table.at(source(slice)), result.as<float>() + slice * length,
                                   length);
        }
    });
    call.set_output(result);
}

void gather(Call& call) {
    const Shape& table = call.input(0).shape;
    const size_t axis = resolve_axis(call.integer("axis"), table.size());
    const Tensor indices = widened_indices(call);
    int64_t* rows = indices.as<int64_t>();
    const int64_t count = indices.size(), length = volume(table, axis + 1);
    for (int64_t index = 0; index < count; ++index) rows[index] = resolve_index(rows[index], table[axis]);

    Shape shape(table.begin(), table.begin() + axis);
    shape.insert(shape.end(), indices.shape.begin(), indices.shape.end());
    shape.insert(shape.end(), table.begin() + axis + 1, table.end());
    copy_slices(call, shape, length,
                [&](int64_t slice) { return (slice / count * table[axis] + rows[slice % count]) * length; });
}

// Apart, since the compiler vectorises it only with arguments that cannot alias.
void scale_row(const int8_t* __restrict steps, float scale, const float* __restrict column_scales,
               float* __restrict out, int64_t count) {
    for (int64_t k = 0; k < count; ++k) out[k] = steps[k] * scale * column_scales[k];
}

// Rows of an int8 matrix, times a scale for each row and one for each column.
void gather_int8(Call& call) {
    const Tensor &table = call.input(0), indices = widened_indices(call);
    const int64_t length = table.shape[1];
    int64_t* rows = indices.as<int64_t>();
    for (int64_t index = 0, count = indices.size(); index < count; ++index)
        rows[index] = resolve_index(rows[index], table.shape[0]);

    Shape shape = indices.shape;
    shape.push_back(length);
    const Tensor result = call.allocate(call.dtype(), shape), scratch = call.scratch_per_thread(length);
    const float *row_scales = call.input(2).as<float>(), *column_scales = call.input(3).as<float>();
    const bool narrows = result.dtype != DType::Float32;
    call.parallel_ranges(indices.size(), length, [&](int64_t first, int64_t end, int thread) {
        for (int64_t index = first; index < end; ++index) {
            const int8_t* steps = table.as<int8_t>() + rows[index] * length;
            float* out = narrows ? row_of(scratch, thread) : result.as<float>() + index * length;
            scale_row(steps, row_scales[rows[index]], column_scales, out, length);
            if (narrows)
                call.note_overflow(call.kernels.narrow(result.dtype, out, result.at(index * length), length));
        }
    });
    call.set_output(result);
}

// The slices of input 0 that the rows of input 1 name.
struct Slices {
    explicit Slices(const Call& call) : indices(widened_indices(call)), offsets(indices.as<int64_t>()) {
        const Shape &table = call.input(0).shape, strides = dense_strides(table);
        REQUIRE(indices.rank() > 0 && indices.shape.back() > 0 && indices.shape.back() <= std::ssize(table),
                "indices of shape " + describe(indices.shape) + " do not suit " + describe(table));
        const int64_t depth = indices.shape.back();
        count = indices.size() / depth, length = volume(table, depth);
        for (int64_t slice = 0; slice < count; ++slice) {
            int64_t offset = 0;
            for (int64_t axis = 0; axis < depth; ++axis)
                offset += resolve_index(offsets[slice * depth + axis], table[axis]) * strides[axis];
            offsets[slice] = offset;
        }
        shape.assign(indices.shape.begin(), indices.shape.end() - 1);
        shape.insert(shape.end(), table.begin() + depth, table.end());
    }

    Tensor indices;
    int64_t* offsets;
    int64_t count = 0, length = 0;
    Shape shape;  // Of them all.
};

// Without batch dimensions.
void gather_nd(Call& call) {
    const Slices slices(call);
    copy_slices(call, slices.shape, slices.length, [&](int64_t slice) { return slices.offsets[slice]; });
}

// Without a reduction. Of two updates for one place, the later stands.
void scatter_nd(Call& call) {
    const Tensor &table = call.input(0), &updates = call.input(2);
    const Slices slices(call);
    REQUIRE(updates.shape == slices.shape, "updates of shape " + describe(updates.shape) +
                                               " stand where its indices name " + describe(slices.shape));
    const Tensor result = call.allocate(table.dtype, table.shape);
    copy_run(table.dtype, table.data, 1, result.data, 1, table.size());
    for (int64_t slice = 0; slice < slices.count; ++slice)
        copy_run(table.dtype, updates.at(slice * slices.length), 1, result.at(slices.offsets[slice]), 1,
                 slices.length);
    call.set_output(result);
}

// As in ONNX Runtime, a scalar counts as a vector.
void non_zero(Call& call) {
    const Tensor& input = call.input(0);
    const auto each_place = [&](auto visit) {
        float buffer[kRunLength];
        for (int64_t first = 0, size = input.size(); first < size; first += kRunLength) {
            const int64_t length = std::min(kRunLength, size - first);
            const float* values = read(call, input, first, 1, length, buffer);
            for (int64_t index = 0; index < length; ++index)
                if (values[index] != 0) visit(first + index);
        }
    };
    const Shape shape = input.rank() ? input.shape : Shape{1};
    int64_t count = 0, column = 0;
    each_place([&](int64_t) { ++count; });
    const Tensor result = call.allocate(DType::Int64, {std::ssize(shape), count});
    each_place([&](int64_t place) {
        // The input may be the caller's array, which could change between the two passes.
        for (size_t axis = shape.size(); column < count && axis-- > 0; place /= shape[axis])
            result.as<int64_t>()[axis * count + column] = place % shape[axis];
        ++column;
    });
    call.set_output(result);
}

void gather_elements(Call& call) {
    const Shape& table = call.input(0).shape;
    const size_t axis = resolve_axis(call.integer("axis"), table.size());
    const Tensor indices = widened_indices(call);
    for (size_t other = 0; other < table.size(); ++other)
        REQUIRE(indices.rank() == table.size() && (other == axis || indices.shape[other] <= table[other]),
                "indices of shape " + describe(indices.shape) + " do not suit " + describe(table));

    Shape strides = dense_strides(table);
    int64_t* offsets = indices.as<int64_t>();
    for (int64_t index = 0, count = indices.size(); index < count; ++index)
        offsets[index] = resolve_index(offsets[index], table[axis]) * strides[axis];
    strides[axis] = 0;
    const Walk<1> walk(indices.shape, {strides});
    walk.each_patch(call, [&](const Walk<1>::Patch& patch) {
        int64_t* next = offsets + patch.position;
        for (int64_t run = 0; run < patch.runs; ++run)
            for (int64_t index = 0; index < patch.length; ++index)
                *next++ += patch.offsets[0] + run * walk.run_step(0) + index * walk.step(0);
    });
    copy_slices(call, indices.shape, 1, [&](int64_t element) { return offsets[element]; });
}

}  // namespace

OperatorTable gather_operators() {
    return {{"gather", {gather}},           {"gather_elements", {gather_elements}},
            {"gather_int8", {gather_int8}}, {"gather_nd", {gather_nd}},
            {"non_zero", {non_zero}},       {"scatter_nd", {scatter_nd}}};
}

}  // namespace narrowcast
