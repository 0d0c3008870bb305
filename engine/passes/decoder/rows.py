"""Writes a step's layers. Its tensors are [tokens, width], and a `Row` says where a model's tensor lies in one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from engine.ir import dtypes, step
from engine.ir.dtypes import FLOAT32, Array
from engine.ir.graph import Graph, Layer, Names, TensorType
from engine.ir.operators.cached_attention import CACHED_ATTENTION, values_per_head
from engine.ir.operators.rotary import ROTARY


class NotFollowed(Exception):
    """The model does something that a step cannot. The message completes "since"."""


@dataclass(frozen=True, eq=False)
class Row:
    """What one token has of a tensor. Reshaping, transposing and slicing only change `places`."""

    tensor: str
    places: Array
    """In the tensor's shape: the column of each value."""
    signs: Array
    """Likewise: 1, or -1 for a value that is negated."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.places.shape

    def moved(self, move: Any) -> "Row":
        return Row(self.tensor, np.asarray(move(self.places)), np.asarray(move(self.signs)))

    def reshaped(self, *shape: int) -> "Row":
        return self.moved(lambda array: array.reshape(shape))

    def spread(self, shape: Sequence[int]) -> "Row":
        return self.moved(lambda array: np.broadcast_to(array, shape))

    def equals(self, other: "Row") -> bool:
        same = np.array_equal(self.places, other.places) and np.array_equal(self.signs, other.signs)
        return self.tensor == other.tensor and same

    def turned(self) -> "Row":
        """(-second half, first half), along the last axis."""
        half = self.shape[-1] // 2
        swapped = self.moved(lambda array: np.roll(array, half, -1))
        return replace(swapped, signs=swapped.signs * np.where(np.arange(self.shape[-1]) < half, -1, 1))


class StepWriter:
    def __init__(self) -> None:
        self.origin = Layer("step", "", (), ())
        """The model's layer that is being written, after which new ones are named."""
        self.layers: list[Layer] = []
        self.constants: dict[str, Array] = {}
        self.types = {
            info.name: TensorType(info.dtype, (None,) * len(info.shape or ())) for info in step.INPUTS
        }
        self._tensor_names, self._layer_names = Names([*self.types, step.LOGITS]), Names()
        self._named: dict[int, str] = {}
        self._gathered: dict[tuple[str, bytes, bytes], str] = {}
        self._cached_values = 0

    def constant(self, array: Array, wanted: str = "") -> str:
        if id(array) not in self._named:
            name = self._named[id(array)] = self._tensor_names.fresh(wanted or f"{self.origin.name}/constant")
            self.constants[name], self.types[name] = (
                array,
                TensorType(dtypes.dtype_name(array.dtype), array.shape),
            )
        return self._named[id(array)]

    def add(
        self,
        kind: str,
        inputs: Sequence["Row | Array | str"],
        shape: Sequence[int],
        dtype: str = FLOAT32,
        /,
        **attributes: Any,
    ) -> Row:
        """A layer whose result has that shape for each token."""
        given = tuple(
            each
            if isinstance(each, str)
            else self.dense(each)
            if isinstance(each, Row)
            else self.constant(each)
            for each in inputs
        )
        domain, _, op = kind.rpartition(".")
        origin, places = self.origin, np.arange(np.prod(shape, dtype=int)).reshape(shape)
        name = self._layer_names.fresh(origin.name if kind == origin.kind else f"{origin.name}/{op}")
        output = self._tensor_names.fresh(f"{name}_output")
        self.types[output] = TensorType(dtype, (None, places.size))
        self.layers.append(Layer(name, op, given, (output,), attributes, domain, sources=origin.sources))
        return Row(output, places, np.ones_like(places))

    def column(self, port: str, shape: Sequence[int]) -> Row:
        """An input that has one integer for each token."""
        return self.add("Reshape", [port, np.array([-1, 1])], shape, "int64")

    def dense(self, row: Row) -> str:
        """A tensor that has just the row's values, in order."""
        places, signs, kind = row.places.ravel(), row.signs.ravel(), self.types[row.tensor]
        if (key := (row.tensor, places.tobytes(), signs.tobytes())) not in self._gathered:
            tensor, first = row.tensor, int(places[0])
            if not np.array_equal(places, np.arange(first, first + places.size)):
                tensor = self.add("Gather", [tensor, places.copy()], places.shape, kind.dtype, axis=-1).tensor
            elif kind.shape != (None, places.size):
                bounds = (np.array([each]) for each in (first, first + places.size, -1))
                tensor = self.add("Slice", [tensor, *bounds], places.shape, kind.dtype).tensor
            if (signs < 0).any():
                tensor = self.add(
                    "Mul", [tensor, dtypes.convert(signs, kind.dtype)], places.shape, kind.dtype
                ).tensor
            self._gathered[key] = tensor
        return self._gathered[key]

    def joined(self, rows: Sequence[Row], axis: int) -> Row:
        if len({row.tensor for row in rows}) > 1:
            ends = np.cumsum([row.places.size for row in rows])
            whole = self.add("Concat", rows, [ends[-1]], self.types[rows[0].tensor].dtype, axis=-1)
            rows = [
                whole.moved(
                    lambda array, end=end, row=row: array[end - row.places.size : end].reshape(row.shape)
                )
                for end, row in zip(ends, rows, strict=True)
            ]
        places, signs = zip(*((row.places, row.signs) for row in rows), strict=True)
        return Row(rows[0].tensor, np.concatenate(places, axis), np.concatenate(signs, axis))

    def looked_up(self, table: Array | str, index: Row) -> Row:
        name = table if isinstance(table, str) else self.constant(table)
        flat = self.add("Reshape", [index, np.array([-1])], [1], "int64")
        self.types[flat.tensor] = TensorType("int64", (None,))
        return self.add("Gather", [name, flat.tensor], [*index.shape, self.constants[name].shape[1]], axis=0)

    def rotated(self, x: Row, cosines: Row, sines: Row) -> Row:
        return self.add(ROTARY, [x, cosines, sines], x.shape, depth=x.shape[-1])

    def attended(self, query: Row, key: Row, value: Row, scale: float, window: int) -> Row:
        """Each has a head's depth as its last axis."""
        depth = query.shape[-1]
        if key.places.size != value.places.size or not key.shape[-1] == value.shape[-1] == depth:
            raise NotFollowed(f'the keys and values of "{self.origin.name}" differ in size')
        inputs = [query, key, value, step.CACHE, step.PAGES, step.OWNERS, step.POSITIONS]
        settings = {"depth": depth, "scale": float(scale), "window": window, "start": self._cached_values}
        self._cached_values += key.places.size // depth * values_per_head(depth)
        return self.add(CACHED_ATTENTION, inputs, query.shape, **settings)  # type: ignore[arg-type]

    def finish(self, logits: Row, opset: int) -> Graph:
        result = self.dense(logits)
        output = step.INPUTS[0].model_copy(
            update={"name": step.LOGITS, "dtype": FLOAT32, "shape": ["batch", "sequence", logits.places.size]}
        )

        def graph() -> Graph:
            layers = tuple(self.layers)
            return Graph(
                layers, step.INPUTS, (output,), (result,), self.constants, self.types, {"": opset}
            ).pruned()

        self.layers = list(graph().layers)
        self._keep_wanted()
        return graph()

    def _keep_wanted(self) -> None:
        """Nothing after the last attention reaches the cache, so it is computed only for the wanted tokens."""
        ends = [index + 1 for index, layer in enumerate(self.layers) if layer.kind == CACHED_ATTENTION]
        if not ends:
            raise NotFollowed("no attention was found that reads its cache")
        self.layers, later = self.layers[: ends[-1]], self.layers[ends[-1] :]
        earlier, chosen = {layer.outputs[0] for layer in self.layers}, dict[str, str]()
        self.origin = Layer("wanted", "", (), ())
        for layer in later:
            for name in layer.inputs:
                if name in earlier and name not in chosen:
                    kind = self.types[name]
                    chosen[name] = self.add("Gather", [name, step.WANTED], [1], axis=0).tensor
                    self.types[chosen[name]] = TensorType(kind.dtype, (None, *(kind.shape or ())))
            kind = self.types[layer.outputs[0]]
            self.types[layer.outputs[0]] = TensorType(kind.dtype, (None, *(kind.shape or ())))
            self.layers.append(replace(layer, inputs=tuple(chosen.get(name, name) for name in layer.inputs)))
