"""Arithmetic on sizes that may be dynamic. Written once, it folds to numbers wherever they are static."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from engine.importers.tflite.graph import Graph, with_elements
from engine.importers.tflite.values import INT64, Malformed, Shape, Unsupported, Value, ints, show

MAX_SIZES = 4096  # The longest such list is the lengths of a split.


@dataclass(frozen=True)
class Size:
    graph: Graph
    value: Value
    """int64, of shape [1]."""

    @property
    def known(self) -> int | None:
        return None if self.value.constant is None else int(self.value.constant[0])

    def __add__(self, other: "Size | int") -> "Size":
        return self._with("Add", other)

    def __sub__(self, other: "Size | int") -> "Size":
        return self._with("Sub", other)

    def __mul__(self, other: "Size | int") -> "Size":
        return self._with("Mul", other)

    def __floordiv__(self, other: "Size | int") -> "Size":
        """For operands that are not negative: ONNX divides towards zero."""
        return self._with("Div", other)

    def at_least(self, other: "Size | int") -> "Size":
        return self._with("Max", other)

    def at_most(self, other: "Size | int") -> "Size":
        return self._with("Min", other)

    def _with(self, op_type: str, other: "Size | int") -> "Size":
        return Size(self.graph, self.graph.emit(op_type, self.value, _vector(other)))


def size_of(graph: Graph, value: Value, axis: int) -> Size:
    axis = value.axis(axis)
    if (size := value.shape[axis]) is not None:
        return Size(graph, ints([size]))
    stored = value.order[axis]
    return Size(graph, graph.emit("Shape", value.stored.raw, start=stored, end=stored + 1))


def shape_of(graph: Graph, value: Value) -> Value:
    known = np.ma.array(
        [size or 0 for size in value.shape], INT64, mask=[size is None for size in value.shape]
    )
    if None not in value.shape:
        return ints(known.data)
    shape = graph.emit("Shape", value.stored.raw)
    if value.is_transposed:
        shape = graph.emit("Gather", shape, ints(value.order), axis=0)
    return with_elements(shape, known)


def elements(graph: Graph, tensor: Value) -> list[Size]:
    """Each element of a small integer tensor, in row-major order."""
    if None in tensor.shape:
        raise Unsupported("whose rank is known only at run time")
    count = math.prod(size or 0 for size in tensor.shape)
    if count > MAX_SIZES:
        raise Malformed(f"a tensor shaped {show(tensor.shape)} stands where a few sizes belong")
    if tensor.constant is not None:
        return [Size(graph, ints([number])) for number in tensor.constant.reshape(-1)]
    flat = graph.cast(graph.reinterpret(tensor, (count,)), INT64)
    return [Size(graph, graph.emit("Gather", flat, ints([index]), axis=0)) for index in range(count)]


def join(graph: Graph, sizes: Sequence[Size | int]) -> Value:
    """An int64 vector."""
    numbers = known(sizes)
    if None not in numbers:
        return ints([number for number in numbers if number is not None])
    return graph.emit("Concat", *map(_vector, sizes), axis=0) if len(sizes) > 1 else _vector(sizes[0])


def known(sizes: Sequence[Size | int]) -> Shape:
    return tuple(size.known if isinstance(size, Size) else size for size in sizes)


def _vector(size: Size | int) -> Value:
    return size.value if isinstance(size, Size) else ints([size])
