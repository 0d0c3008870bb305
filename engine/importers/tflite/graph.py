"""Collects ONNX nodes. This is where a value's pending transposition and dequantisation become nodes."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
import xxhash
from numpy.typing import DTypeLike, NDArray
from onnx import helper

from engine.importers.tflite import folding, inference
from engine.importers.tflite.assembly import Draft
from engine.importers.tflite.values import (
    FLOAT32,
    INT64,
    Malformed,
    Order,
    Quantization,
    Shape,
    Unsupported,
    Value,
    constant,
    ints,
    inverse,
    refined,
    show,
)

RESHAPES = ("Reshape", "Squeeze", "Unsqueeze")


class Names:
    """Hands out names that are unique in the model, subgraphs included."""

    def __init__(self) -> None:
        self._taken: set[str] = set()
        self._clashes: Counter[str] = Counter()

    def unique(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._clashes[wanted] += 1
            name = f"{wanted}_{self._clashes[wanted]}"
        self._taken.add(name)
        return name


class Graph:
    def __init__(self, names: Names, label: str = "model") -> None:
        self.names = names
        self.draft = Draft()
        self.label = label
        self._initializers: dict[tuple[str, Shape, bytes], str] = {}
        self._transposed: dict[tuple[str, Order], Value] = {}
        self._dequantized: dict[tuple[str, Quantization], Value] = {}
        self._reshaped_from: dict[str, Value] = {}

    @contextmanager
    def labelled(self, label: str) -> Iterator[None]:
        """Nodes made inside are named after `label`, which must come from `names`."""
        outer, self.label = self.label, label
        try:
            yield
        finally:
            self.label = outer

    def nested(self, role: str) -> "Graph":
        """An empty body for a control-flow node. It may read this graph's values."""
        return Graph(self.names, self.names.unique(f"{self.label}/{role}"))

    def new_input(self, dtype: DTypeLike, shape: Shape, name: str | None = None) -> Value:
        value = Value.named(name or self.names.unique(f"{self.label}/input"), dtype, shape)
        self.draft.inputs.append(inference.value_info(value.name, value))
        return value

    def body(self, results: Sequence[Value]) -> onnx.GraphProto:
        """This nested graph, finished. Quantised results stay integers."""
        for result in results:
            copy = self.emit("Identity", result.raw)
            self.draft.outputs.append(inference.value_info(copy.name, copy))
        return self.draft.assemble(self.label, onnx.GraphProto())

    def emit(
        self, op_type: str, *inputs: Value | None, shape: Shape | None = None, **attributes: Any
    ) -> Value:
        """One node on the real numbers of its inputs. `shape` supplies what ONNX cannot infer."""
        return self.emit_many(op_type, inputs, [shape], **attributes)[0]

    def emit_many(
        self, op_type: str, inputs: Sequence[Value | None], shapes: Sequence[Shape | None], **attributes: Any
    ) -> list[Value]:
        operands = [value and self._operand(value) for value in inputs]
        node = self._node(op_type, operands, len(shapes), attributes)
        inferred = inference.infer(node, [value for value in operands if value])
        results = []
        for name, (dtype, shape), hint in zip(node.output, inferred, shapes, strict=True):
            best = hint if shape is None else refined(shape, hint)
            if best is None:
                raise Unsupported("whose rank is known only at run time")
            result = Value.named(name, dtype, best)
            if best != shape:
                self.draft.hints[name] = inference.value_info(name, result)
            results.append(with_elements(result, folding.fold(op_type, operands, attributes, result)))
        if op_type in RESHAPES and operands[0]:
            self._reshaped_from[node.output[0]] = self._reshaped_from.get(operands[0].name, operands[0])
        self.draft.add(node, self.label, is_arithmetic_on_sizes=results[0].dtype == INT64)
        return results

    def emit_control(
        self, op_type: str, inputs: Sequence[Value | None], like: Sequence[Value], **attributes: Any
    ) -> list[Value]:
        """A node with bodies, whose results have the types and shapes of `like`."""
        operands = [value and self._operand(value.raw) for value in inputs]
        node = self._node(op_type, operands, len(like), attributes)
        self.draft.add(node, self.label, is_arithmetic_on_sizes=False)
        results = []
        for name, pattern in zip(node.output, like, strict=True):
            result = Value.named(name, pattern.dtype, pattern.shape)
            self.draft.hints[name] = inference.value_info(name, result)
            results.append(replace(result, quantization=pattern.quantization))
        return results

    def move(self, op_type: str, data: Value, *inputs: Value | None, **attributes: Any) -> Value:
        """Like `emit`, for a node that only picks or rearranges elements: quantised data stays integers."""
        if data.quantization and data.quantization.axis is not None:
            data = data.as_float()
        return replace(self.emit(op_type, data.raw, *inputs, **attributes), quantization=data.quantization)

    def cast(self, value: Value, dtype: DTypeLike) -> Value:
        dtype = np.dtype(dtype)
        if value.real_dtype == dtype:
            return value
        if (data := value.as_float().constant) is not None:
            return constant(data.astype(dtype), name=value.name)
        converted = self.emit("Cast", value.stored, to=helper.np_dtype_to_tensor_dtype(dtype))
        return converted.transposed(value.order)

    def quantize(self, value: Value, dtype: DTypeLike, quantization: Quantization) -> Value:
        scale, zero_point = (
            constant(quantization.scales[0], FLOAT32),
            constant(quantization.zero_points[0], dtype),
        )
        integers = self.emit("QuantizeLinear", value.stored, scale, zero_point)
        return replace(integers, quantization=quantization).transposed(value.order)

    def dequantize(self, value: Value) -> Value:
        if value.quantization is None or value.constant is not None:
            return value.as_float()
        return self._operand(value.stored).transposed(value.order)

    def materialize(self, value: Value) -> Value:
        """The value, with no transposition pending."""
        if not value.is_transposed:
            return value
        key = (value.name, value.order)
        if key not in self._transposed:
            if _moves_only_unit_axes(value):
                self._transposed[key] = self.reinterpret(value.stored.raw, value.shape)
            else:
                self._transposed[key] = self.emit("Transpose", value.stored.raw, perm=value.order)
            self._transposed.setdefault((self._transposed[key].name, inverse(value.order)), value.stored)
        return replace(self._transposed[key], quantization=value.quantization)

    def needs_transpose(self, value: Value) -> bool:
        """Whether reading `value` would add a node that reorders memory."""
        known = (value.name, value.order) in self._transposed
        return value.is_transposed and not known and not _moves_only_unit_axes(value)

    def reinterpret(self, value: Value, shape: Shape) -> Value:
        """A plain reshape, to a shape with at most one dynamic size. A chain of them becomes one node."""
        value = self.materialize(value)
        source = self._reshaped_from.get(value.name, value)
        source = replace(source, quantization=value.quantization)
        if source.shape == shape:
            return source
        if 0 in shape:
            return self.move("Reshape", source, ints([size or 0 for size in shape]), allowzero=1)
        if None not in (*source.shape, *shape) and _static_count(source.shape) != _static_count(shape):
            raise Malformed(f"a tensor shaped {show(value.shape)} cannot become {show(shape)}")
        # 0 copies a size and -1 derives it. A copied size keeps its identity in shape inference.
        kept = (
            None in shape
            and source.shape.count(None) == 1
            and source.shape.index(None) == shape.index(None)
            and _static_count(source.shape) == _static_count(shape)
        )
        target = [size or (0 if kept else -1) for size in shape]
        return self.move("Reshape", source, ints(target), shape=shape)

    def _operand(self, value: Value) -> Value:
        """`value` as an ONNX tensor that a node can name."""
        if value.quantization and value.dtype.itemsize > 4:
            value = value.as_float()
        if value.constant is not None:
            value = replace(value, name=self._initializer(value.name, value.constant))
        value = self.materialize(value)
        if value.quantization is None:
            return value
        key = (value.name, value.quantization)
        if key not in self._dequantized:
            self._dequantized[key] = self._dequantize_linear(value.raw, value.quantization)
        return self._dequantized[key]

    def _dequantize_linear(self, integers: Value, quantization: Quantization) -> Value:
        shape = () if quantization.axis is None else (-1,)
        scales = constant(np.reshape(quantization.scales, shape), FLOAT32)
        # Never shared or left out: ONNX Runtime rewrites zero points when it makes weights unsigned.
        name = self.names.unique(f"{integers.name}/zero_point")
        self.draft.constants[name] = np.reshape(quantization.zero_points, shape).astype(integers.dtype)
        zero_points = Value.named(name, integers.dtype, scales.shape)
        return self.emit("DequantizeLinear", integers, scales, zero_points, axis=quantization.axis)

    def _initializer(self, name: str, data: NDArray[Any]) -> str:
        """Equal constants share one initializer, so tied weights stay tied."""
        digest = xxhash.xxh3_128_digest(np.ascontiguousarray(data).reshape(-1).view(np.uint8).data)
        key = (data.dtype.name, data.shape, digest)
        if key not in self._initializers:
            self._initializers[key] = self.names.unique(name or f"{self.label}/constant")
            self.draft.constants[self._initializers[key]] = data
        return self._initializers[key]

    def _node(
        self, op_type: str, operands: Sequence[Value | None], count: int, attributes: dict[str, Any]
    ) -> onnx.NodeProto:
        outputs = [self.names.unique(f"{self.label}/{op_type}") for _ in range(count)]
        inputs = [value.name if value else "" for value in operands]
        return helper.make_node(op_type, inputs, outputs, name=outputs[0], **attributes)


def with_elements(value: Value, elements: folding.Partial | None) -> Value:
    """`value`, remembering what is known of it; a constant if that is everything."""
    if elements is None:
        return value
    return replace(value, partial=elements) if np.ma.is_masked(elements) else constant(elements.data)


def _moves_only_unit_axes(value: Value) -> bool:
    wide = [axis for axis, size in zip(value.order, value.shape, strict=True) if size != 1]
    return wide == sorted(wide) and value.shape.count(None) <= 1 and 0 not in value.shape


def _static_count(shape: Shape) -> int:
    return math.prod(size for size in shape if size is not None)
