"""Reshaping, joining and splitting, and tensors made from shapes."""

from engine.importers.tflite.graph import Graph
from engine.importers.tflite.layout import concatenate, reshape, reshape_to, squeeze, take, unsqueeze
from engine.importers.tflite.operation import Operation, Rule
from engine.importers.tflite.operators.activations import activated
from engine.importers.tflite.sizes import Size, join, known, shape_of, size_of
from engine.importers.tflite.values import Malformed, Unsupported, Value, constant, ints, inverse, show


def reshape_rule(op: Operation) -> Value:
    if op.has(1) and op.input(1).rank == 1:
        # The exporter's promise about the result often makes the arithmetic behind its shape needless.
        hint = op.output.signature if op.input(1).constant is None else None
        return reshape_to(op.graph, op.input(0), op.sizes(1), hint)
    shape = op.options.integers("new_shape")
    return reshape_to(op.graph, op.input(0), [] if shape == [0] else shape)  # Old files spell a scalar [0].


def squeeze_rule(op: Operation) -> Value:
    x = op.input(0)
    axes = op.options.integers("squeeze_dims") or [axis for axis, size in enumerate(x.shape) if size == 1]
    if (
        not op.options.integers("squeeze_dims")
        and None in x.shape
        and x.rank - len(axes) != len(op.output.shape)
    ):
        raise Unsupported("whose rank is known only at run time")
    return squeeze(op.graph, x, axes)


def transpose(op: Operation) -> Value:
    x = op.input(0)
    return x.transposed([x.axis(axis) for axis in op.integers(1, "a permutation")])


def pack(op: Operation) -> Value:
    axis = op.options.integer("axis")
    return concatenate(op.graph, [unsqueeze(op.graph, x, [axis]) for x in op.inputs], axis)


def unpack(op: Operation) -> list[Value]:
    x = op.input(0)
    axis, count = x.axis(op.options.integer("axis")), len(op.operator.outputs)
    if x.shape[axis] not in (count, None):
        raise Malformed(f"it has {count} outputs for an axis of {x.shape[axis]}")
    return [take(op.graph, x, axis, ints(index)) for index in range(count)]


def _split(graph: Graph, x: Value, axis: int, lengths: list[Size]) -> list[Value]:
    stored, at = x.stored, x.order[axis]
    if any(length is not None and length < 0 for length in known(lengths)):
        raise Malformed(f"it splits into {show(known(lengths))}")
    shapes = [(*stored.shape[:at], length, *stored.shape[at + 1 :]) for length in known(lengths)]
    parts = graph.emit_many("Split", [stored, join(graph, lengths)], shapes, axis=at)
    return [part.transposed(x.order) for part in parts]


def split(op: Operation) -> list[Value]:
    x, count = op.input(1), len(op.operator.outputs)
    axis = x.axis(op.integer(0, "an axis"))
    return _split(op.graph, x, axis, [size_of(op.graph, x, axis) // count] * count)


def split_unevenly(op: Operation) -> list[Value]:
    x, lengths = op.input(0), op.sizes(1, len(op.operator.outputs))
    axis = x.axis(op.integer(2, "an axis"))
    # A length of -1 takes what the others leave.
    rest = size_of(op.graph, x, axis)
    for length in lengths:
        rest -= length.at_least(0)
    lengths = [
        length if length.known not in (-1, None) else length - length.at_most(0) * (rest + 1)
        for length in lengths
    ]
    return _split(op.graph, x, axis, lengths)


def tile(op: Operation) -> Value:
    x = op.input(0)
    repeats = op.sizes(1, x.rank)
    stored = [repeats[axis] for axis in inverse(x.order)]
    shape = tuple(
        None if size is None or count is None else size * count
        for size, count in zip(x.stored.shape, known(stored), strict=True)
    )
    return op.graph.move("Tile", x.stored, join(op.graph, stored), shape=shape).transposed(x.order)


def _expand(graph: Graph, x: Value, sizes: list[Size]) -> Value:
    return graph.move("Expand", x, join(graph, sizes), shape=known(sizes))


def zeros_like(op: Operation) -> Value:
    x = op.input(0)
    sizes = [size_of(op.graph, x.stored, axis) for axis in range(x.rank)]
    return _expand(op.graph, x.scalar(0), sizes).transposed(x.order)


def broadcast_args(op: Operation) -> Value:
    first, second = sorted((op.sizes(0), op.sizes(1)), key=len)
    spare = len(second) - len(first)
    # The larger of each pair, except that 0 beats 1.
    merged = [a.at_least(b) * (a * b).at_most(1) for a, b in zip(first, second[spare:], strict=True)]
    return op.graph.cast(join(op.graph, second[:spare] + merged), op.output.dtype)


def range_rule(op: Operation) -> Value:
    return op.graph.emit("Range", *(reshape(op.graph, op.input(index), ()) for index in range(3)))


RULES: dict[str, Rule] = {
    "BROADCAST_ARGS": broadcast_args,
    "BROADCAST_TO": lambda op: _expand(op.graph, op.input(0), op.sizes(1)),
    "CONCATENATION": lambda op: activated(op, concatenate(op.graph, op.inputs, op.options.integer("axis"))),
    "EXPAND_DIMS": lambda op: unsqueeze(op.graph, op.input(0), [op.integer(1, "an axis")]),
    "FILL": lambda op: _expand(op.graph, reshape(op.graph, op.input(1), ()), op.sizes(0)),
    "PACK": pack,
    "RANGE": range_rule,
    "RANK": lambda op: constant(op.input(0).rank, op.output.dtype),
    "RESHAPE": reshape_rule,
    "SHAPE": lambda op: op.graph.cast(shape_of(op.graph, op.input(0)), op.output.dtype),
    "SPLIT": split,
    "SPLIT_V": split_unevenly,
    "SQUEEZE": squeeze_rule,
    "TILE": tile,
    "TRANSPOSE": transpose,
    "UNPACK": unpack,
    "ZEROS_LIKE": zeros_like,
}
