// softmax(query x key * scale + mask) x value. This finds each head's operands; a kernel computes it.
#include "ops/attention.h"

#include "isa.h"
#include "ops/operators.h"
#include "ops/strided.h"
#include "ops/values.h"

namespace narrowcast {
namespace {

// A tensor seen through a permutation as [batch, head, rows, columns]. Dimensions of 1 repeat.
struct Stack {
    Stack(Tensor source, Shape sizes, Shape steps)
        : tensor(std::move(source)), shape(std::move(sizes)), strides(std::move(steps)) {
        REQUIRE(shape.size() <= 4, "the shape " + describe(shape) + " has too many dimensions for attention");
        shape.insert(shape.begin(), 4 - shape.size(), 1);
        strides.insert(strides.begin(), 4 - strides.size(), 0);
        for (size_t axis = 0; axis < 4; ++axis)
            if (shape[axis] == 1) strides[axis] = 0;
    }

    Stack(const Tensor& source, const Shape& order)
        : Stack(source, permuted(source.shape, order), permuted(source.strides(), order)) {}

    void transpose() {
        std::swap(shape[2], shape[3]);
        std::swap(strides[2], strides[3]);
    }

    // Copies the tensor unless each of its rows is `columns` neighbouring elements.
    void make_rows_dense(const Call& call, int64_t columns) {
        if (strides[3] == 1 || columns <= 1) return;
        shape[3] = columns;
        *this = Stack(gathered(call, tensor, shape, strides), shape, dense_strides(shape));
    }

    int64_t offset(int64_t batch, int64_t head) const { return batch * strides[0] + head * strides[1]; }
    Rows rows(int64_t batch, int64_t head) const {
        return {tensor.at(offset(batch, head)), tensor.dtype, strides[2]};
    }

    Tensor tensor;
    Shape shape, strides;
};

// For each row of the mask. A KeySpan takes up the last axis.
Stack key_spans(Call& call, const Stack& mask, int64_t keys) {
    const Tensor spans = call.allocate(DType::Int64, {mask.shape[0], mask.shape[1], mask.shape[2], 2});
    const Tensor scratch = call.scratch_per_thread(keys);
    call.parallel_ranges(spans.size() / 2, keys / 4, [&](int64_t first, int64_t end, int thread) {
        for (int64_t row = first; row < end; ++row) {
            const int64_t matrix = row / mask.shape[2];
            const int64_t offset = mask.offset(matrix / mask.shape[1], matrix % mask.shape[1]) +
                                   row % mask.shape[2] * mask.strides[2];
            spans.as<KeySpan>()[row] = call.kernels.key_span(
                read(call, mask.tensor, offset, 1, keys, row_of(scratch, thread)), keys);
        }
    });
    return {spans, spans.shape, spans.strides()};
}

void attention_by(Call& call, decltype(Kernels::attend) attend) {
    Stack query(call.input(0), call.integers("query_order")), key(call.input(1), call.integers("key_order"));
    Stack value(call.input(2), call.integers("value_order"));
    const bool masked = call.has_input(3);
    const Tensor mask_tensor = masked ? call.input(3) : Tensor();
    Stack mask(mask_tensor, mask_tensor.shape, mask_tensor.strides());

    const int64_t depth = query.shape[3], width = value.shape[3];
    Shape scores = broadcast({query.shape[0], query.shape[1], query.shape[2], 1},
                             {key.shape[0], key.shape[1], 1, key.shape[3]});
    scores = broadcast(broadcast(scores, mask.shape), {value.shape[0], value.shape[1], 1, 1});
    const int64_t heads = scores[1], queries = scores[2], keys = scores[3];
    REQUIRE(key.shape[2] == depth && value.shape[2] == keys,
            "the query " + describe(query.shape) + ", key " + describe(key.shape) + " and value " +
                describe(value.shape) + " do not fit together");

    // The result is written straight into the layout that follows the output's permutation.
    const Shape& order = call.integers("output_order");
    const Shape whole{scores[0], heads, queries, width};
    const Tensor result =
        call.allocate(call.dtype(), permuted({whole.end() - order.size(), whole.end()}, order));
    call.set_output(result);
    if (result.size() == 0) return;
    const Shape result_strides = result.strides();
    int64_t out_strides[4] = {};
    for (size_t axis = 0; axis < order.size(); ++axis)
        out_strides[4 - order.size() + order[axis]] = result_strides[axis];

    key.transpose();
    query.make_rows_dense(call, depth);
    key.make_rows_dense(call, depth);
    value.make_rows_dense(call, width);
    if (masked) mask.make_rows_dense(call, keys);
    const Stack spans = masked ? key_spans(call, mask, keys) : mask;

    const Head largest{.queries = queries,
                       .keys = keys,
                       .depth = depth,
                       .width = width,
                       .scale = call.number("scale"),
                       .zeroes_nan = call.integer("zeroes_nan") != 0,
                       .dtype = result.dtype,
                       .out_stride = out_strides[2]};
    attend_in_parallel(call, attend, scores[0] * heads, largest, [&](int64_t index) {
        const int64_t batch = index / heads, place = index % heads;
        Head head = largest;
        head.query = query.rows(batch, place);
        head.key = key.rows(batch, place);
        head.value = value.rows(batch, place);
        head.out = result.at(batch * out_strides[0] + place * out_strides[1]);
        if (masked) {
            head.mask = mask.rows(batch, place);
            head.spans = static_cast<const KeySpan*>(spans.rows(batch, place).data);
            head.span_stride = spans.strides[2] / 2;
        }
        return head;
    });
}

void attention(Call& call) { attention_by(call, call.kernels.attend); }

void int16_attention(Call& call) {
    const auto attend = product_kernel(call.integer("kernel")).kernel->attend;
    REQUIRE(attend, "its kernel has no attention");
    attention_by(call, attend);
}

}  // namespace

OperatorTable attention_operators() {
    return {{"attention", {attention, true}}, {"int16_attention", {int16_attention, true}}};
}

}  // namespace narrowcast
