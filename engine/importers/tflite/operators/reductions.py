"""Reductions, and other operators that scan an axis."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from engine.importers.tflite.graph import Graph
from engine.importers.tflite.layout import channels_first, channels_last, squeeze, without_axes
from engine.importers.tflite.operation import Operation, Rule
from engine.importers.tflite.values import Value, ints

REDUCTIONS = {
    "MEAN": "ReduceMean",
    "REDUCE_ALL": "ReduceMin",
    "REDUCE_ANY": "ReduceMax",
    "REDUCE_MAX": "ReduceMax",
    "REDUCE_MIN": "ReduceMin",
    "REDUCE_PROD": "ReduceProd",
    "SUM": "ReduceSum",
}


def reduce_axes(graph: Graph, op_type: str, x: Value, axes: Sequence[int], *, keep: bool) -> Value:
    reduced = {x.axis(axis) for axis in axes} if x.rank else set()
    if not reduced:
        return x
    if (op_type, x.rank, reduced) == ("ReduceMean", 4, {1, 2}) and x.is_transposed and not x.is_integer:
        planes = channels_first(x)
        if not graph.needs_transpose(planes):
            pooled = channels_last(graph.emit("GlobalAveragePool", planes))
            return pooled if keep else squeeze(graph, pooled, reduced)
    y = graph.emit(op_type, x.stored, ints(sorted(x.order[axis] for axis in reduced)), keepdims=int(keep))
    return y.transposed(x.order if keep else without_axes(x.order, reduced))


def reduction(op_type: str, op: Operation) -> Value:
    axes = op.integers(1, "axes")
    return reduce_axes(op.graph, op_type, op.input(0), axes, keep=op.options.flag("keep_dims"))


def extreme_index(op_type: str, op: Operation) -> Value:
    x = op.input(0)
    if x.dtype == np.bool_:
        x = op.graph.cast(x, np.int32)
    axis = x.axis(op.integer(1, "an axis"))
    indices = op.graph.emit(op_type, x.stored, axis=x.order[axis], keepdims=0)
    return op.graph.cast(indices.transposed(without_axes(x.order, [axis])), op.output.dtype)


def top_k(op: Operation) -> list[Value]:
    x = op.input(0)
    [count] = op.sizes(1, 1)
    shape = (*x.shape[:-1], count.known)
    values, indices = op.graph.emit_many("TopK", [x, count.value], [shape, shape])
    return [values, op.graph.cast(indices, op.operator.outputs[-1].dtype)]


def cumulative_sum(op: Operation) -> Value:
    x = op.input(0)
    axis = ints(x.order[x.axis(op.integer(1, "an axis"))])
    exclusive, reverse = map(op.options.integer, ("exclusive", "reverse"))
    return op.graph.emit("CumSum", x.stored, axis, exclusive=exclusive, reverse=reverse).transposed(x.order)


RULES: dict[str, Rule] = {
    **{name: partial(reduction, op_type) for name, op_type in REDUCTIONS.items()},
    "ARG_MAX": partial(extreme_index, "ArgMax"),
    "ARG_MIN": partial(extreme_index, "ArgMin"),
    "CUMSUM": cumulative_sum,
    "TOPK_V2": top_k,
}
