"""Gathers and scatters."""

from functools import partial

import numpy as np

from engine.importers.tflite.layout import concatenate, cut, elementwise, reshape, take, unsqueeze
from engine.importers.tflite.operation import Operation, Rule
from engine.importers.tflite.operators.arithmetic import where
from engine.importers.tflite.sizes import join, known, size_of
from engine.importers.tflite.values import FLOAT32, INT64, Malformed, Value, constant, ints


def _indices(op: Operation, index: int) -> Value:
    indices = op.input(index).raw
    return indices if indices.dtype == np.int32 else op.graph.cast(indices, INT64)


def gather(op: Operation) -> Value:
    graph, x, indices = op.graph, op.input(0), _indices(op, 1)
    axis, shared = x.axis(op.options.integer("axis")), op.options.integer("batch_dims")
    shared += indices.rank if shared < 0 else 0
    if not 0 <= shared <= min(axis, indices.rank):
        raise Malformed(f"batch_dims is {shared}, with axis {axis} and indices of rank {indices.rank}")
    if shared == 0:
        return take(graph, x, axis, indices)
    # GatherND indexes the axis right after the batch axes, so the axes in between step aside.
    x = x.transposed((*range(shared), axis, *range(shared, axis), *range(axis + 1, x.rank)))
    y = graph.move("GatherND", x, unsqueeze(graph, graph.cast(indices, INT64), [-1]), batch_dims=shared)
    after = indices.rank + axis - shared
    return y.transposed(
        (*range(shared), *range(indices.rank, after), *range(shared, indices.rank), *range(after, y.rank))
    )


def embedding_lookup(op: Operation) -> Value:
    graph, indices = op.graph, _indices(op, 0)
    if op.output.dtype != FLOAT32:
        return take(graph, op.input(1), 0, indices)
    table = op.weights(1, constant(0, FLOAT32))
    quantization = table.quantization
    if quantization is None or quantization.axis not in (None, 0) or any(quantization.zero_points):
        return take(graph, table, 0, indices)
    # The table stays int8; only the rows that are looked up are scaled.
    rows = graph.cast(take(graph, table.raw, 0, indices), FLOAT32)
    scales = constant(quantization.scales, FLOAT32)
    if quantization.axis == 0:
        scales = take(graph, unsqueeze(graph, scales, range(1, table.rank)), 0, indices)
    return elementwise(graph, "Mul", rows, scales)


def scatter_nd(op: Operation) -> Value:
    graph, updates, sizes = op.graph, op.input(1), op.sizes(2)
    zeros = graph.emit("Expand", updates.scalar(0), join(graph, sizes), shape=known(sizes))
    return graph.emit("ScatterND", zeros, graph.cast(op.input(0), INT64), updates, reduction="add")


def gather_nd(op: Operation) -> Value:
    indices = op.graph.cast(op.input(1), INT64)
    return op.graph.move("GatherND", op.input(0), indices, shape=op.output.signature)


def reduce_segments(reduction: str, op: Operation) -> Value:
    graph, x, segments = op.graph, op.input(0), op.graph.cast(op.input(1), INT64)
    [count] = op.sizes(2, 1)
    limits = np.iinfo(x.dtype) if x.is_integer else np.finfo(x.real_dtype)
    neutral = {"add": 0, "mul": 1, "max": float(limits.min), "min": float(limits.max)}[reduction]
    # A negative segment id drops its data, here into one spare row.
    sizes = [count + 1, *(size_of(graph, x, axis) for axis in range(segments.rank, x.rank))]
    rows = graph.emit("Expand", x.scalar(neutral), join(graph, sizes), shape=known(sizes))
    indices = unsqueeze(graph, elementwise(graph, "Max", segments, ints(-1)), [-1])
    return cut(graph, graph.emit("ScatterND", rows, indices, x, reduction=reduction), {0: (0, -1, 1)})


def dynamic_update_slice(op: Operation) -> Value:
    graph, x, update = op.graph, op.input(0), op.input(1)
    if update.rank != x.rank:
        raise Malformed(f"an update of rank {update.rank} does not fit a tensor of rank {x.rank}")
    starts = op.sizes(2, x.rank)
    # Trailing axes that the update covers are copied as blocks, and need no indices.
    partly = [axis for axis in range(x.rank) if x.shape[axis] is None or x.shape[axis] != update.shape[axis]]
    if not partly:
        return update
    count = partly[-1] + 1
    lengths = [size_of(graph, update, axis) for axis in range(count)]
    grid = join(graph, [*lengths, 1])
    coordinates = []
    for axis, length in enumerate(lengths):
        start = starts[axis].at_most(size_of(graph, x, axis) - length).at_least(0)
        offsets = graph.emit("Range", ints(0), reshape(graph, length.value, ()), ints(1))
        along = unsqueeze(
            graph, graph.emit("Add", offsets, start.value), [*range(axis), *range(axis + 1, count + 1)]
        )
        coordinates.append(graph.emit("Expand", along, grid, shape=(*known(lengths), 1)))
    return graph.emit("ScatterND", x, concatenate(graph, coordinates, -1), update)


def one_hot(op: Operation) -> Value:
    """By comparison, because ONNX's OneHot wraps negative indices and TFLite leaves them off."""
    graph, axis = op.graph, op.options.integer("axis")
    indices = unsqueeze(graph, graph.cast(op.input(0), INT64), [axis])
    [depth] = op.sizes(1, 1)
    classes = graph.emit("Range", ints(0), reshape(graph, depth.value, ()), ints(1))
    classes = unsqueeze(graph, classes, range(1, indices.rank - indices.axis(axis)))
    on, off = (reshape(graph, op.input(index), ()) for index in (2, 3))
    return where(graph, elementwise(graph, "Equal", indices, classes), on, off)


def nonzero(op: Operation) -> Value:
    x = op.graph.cast(op.input(0), np.bool_)
    return op.graph.cast(op.graph.emit("NonZero", x).transposed((1, 0)), op.output.dtype)


RULES: dict[str, Rule] = {
    "DYNAMIC_UPDATE_SLICE": dynamic_update_slice,
    "EMBEDDING_LOOKUP": embedding_lookup,
    "GATHER": gather,
    "GATHER_ND": gather_nd,
    "ONE_HOT": one_hot,
    "SCATTER_ND": scatter_nd,
    "UNSORTED_SEGMENT_MAX": partial(reduce_segments, "max"),
    "UNSORTED_SEGMENT_MIN": partial(reduce_segments, "min"),
    "UNSORTED_SEGMENT_PROD": partial(reduce_segments, "mul"),
    "UNSORTED_SEGMENT_SUM": partial(reduce_segments, "add"),
    "WHERE": nonzero,
}
