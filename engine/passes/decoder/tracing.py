"""Follows one token through a decoder, layer by layer."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from engine.ir import dtypes, step, traits
from engine.ir.dtypes import FLOAT32, Array
from engine.ir.graph import FULLY_CONNECTED, WEIGHTS, Graph, Layer, TensorType
from engine.ir.operators.rms_norm import RMS_NORM
from engine.onnx_io.evaluation import reference_operator
from engine.onnx_io.protos import code_of_dtype
from engine.passes.decoder import attention
from engine.passes.decoder.attention import Cached, Value
from engine.passes.decoder.ports import Ports, is_past
from engine.passes.decoder.rows import NotFollowed, Row, StepWriter
from engine.passes.patterns import rewrite
from engine.passes.rms_norm import match_rms_norm
from engine.passes.simplify import simplify

_OPSET = 17
_REARRANGING = traits.RESHAPES | {"Expand", "Gather", "Slice", "Split", "Tile", "Transpose"}
_FUNCTIONS = traits.ACTIVATIONS | traits.BASIC_ARITHMETIC | {"Cos", "Exp", "Pow", "Reciprocal", "Sin", "Sqrt"}


def trace_step(source: Graph, ports: Ports, context: int) -> Graph:
    """The token is the last that `context` allows, since its mask shows any sliding window."""
    graph = rewrite(simplify(ports.for_one_token(source, context - 1)), match_rms_norm)
    return _with_tied_table(_Tracer(graph).run())


class _Tracer:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._writer = StepWriter()
        self._values: dict[str, Value] = {}
        self._factors: dict[str, Sequence[Row]] = {}  # Of each product of two rows.

    def run(self) -> Graph:
        graph, writer = self._graph, self._writer
        for info in graph.inputs:
            port, rank = step.IDS if info.name == step.IDS else step.POSITIONS, graph.rank(info.name) or 0
            self._values[info.name] = Cached() if is_past(info.name) else writer.column(port, [1] * rank)
        for layer in graph.layers:
            writer.origin = layer
            try:
                results = self._follow(layer, [self._value(name) for name in layer.inputs])
            except (ValueError, LookupError, TypeError, ArithmeticError) as error:
                raise NotFollowed(f'"{layer.name}" does not work on one token: {error}') from error
            self._values |= dict(zip(layer.outputs, results, strict=False))
        if not isinstance(logits := self._value(graph.results[0]), Row):
            raise NotFollowed("its logits do not come from its tokens")
        return writer.finish(logits, _OPSET)

    def _value(self, name: str) -> Value:
        if name and name not in self._values:
            array = self._graph.constants[name]
            self._values[name] = (
                dtypes.convert(array, FLOAT32) if array.dtype.name in dtypes.HALVES else array
            )
        return self._values[name] if name else None

    def _follow(self, layer: Layer, values: list[Any]) -> Sequence[Value]:
        kinds = {type(value) for value in values}
        if rule := attention.RULES.get(layer.kind):
            return [rule(self._writer, layer, values)]
        if layer.kind in traits.MEASURES and Row in kinds:
            return self._evaluated(layer, [values[0].places])
        if Cached in kinds:
            result = self._cached(layer, values)
        elif Row not in kinds:
            return self._evaluated(layer, values)
        elif layer.kind in _REARRANGING and Row not in map(type, values[1:]):
            parts = (
                self._evaluated(layer, [each, *values[1:]]) for each in (values[0].places, values[0].signs)
            )
            return [Row(values[0].tensor, *pair) for pair in zip(*parts, strict=True)]
        else:
            result = self._computed(layer, values)
        if result is None:
            raise NotFollowed(f'"{layer.name}" ({layer.op}) is not one of a decoder\'s layers')
        return [result]

    def _evaluated(self, layer: Layer, values: Sequence[Any]) -> list[Any]:
        if layer.has_subgraph or layer.domain or layer.kind in traits.RANDOM:
            raise NotFollowed(f'"{layer.name}" ({layer.op}) is not one of a decoder\'s layers')
        reads = tuple("" if value is None else dtypes.dtype_name(value.dtype) for value in values)
        types = dict.fromkeys(layer.inputs, TensorType(""))
        with np.errstate(all="ignore"):
            found = reference_operator(replace(layer, wide_reads=reads), types, self._graph.opsets)(values)
        return list(map(np.asarray, found))

    def _cached(self, layer: Layer, values: Sequence[Value]) -> Value:
        """How heads are repeated is not followed. The build checks the step against the model."""
        match layer.kind, values:
            case "Concat", [Cached(new=None), Row() as new]:
                return Cached(new)
            case kind, [Cached() as cached, *_] if kind in traits.RESHAPES | {"Cast", "Expand", "Transpose"}:
                return cached
        return None

    def _computed(self, layer: Layer, values: list[Any]) -> Value:
        writer, x = self._writer, values[0]
        match layer.kind, values:
            case "Cast", [Row()]:
                was, becomes = writer.types[x.tensor].dtype, self._graph.dtype(layer.outputs[0])
                if dtypes.is_floating(becomes) and was != FLOAT32:
                    return writer.add("Cast", [x], x.shape, to=code_of_dtype(FLOAT32))
                is_same = dtypes.is_floating(becomes) or (was != FLOAT32 and becomes != "bool")
                return Row(x.tensor, x.places, x.signs) if is_same else None
            case "Neg", [Row()]:
                return Row(x.tensor, x.places, -x.signs)
            case "Concat", _ if all(isinstance(value, Row) for value in values):
                return writer.joined(values, layer.attributes["axis"])
            case "Gather", [np.ndarray(ndim=2), Row() as index] if index.places.size == 1:
                is_table = x.dtype == np.float32 and not layer.attributes.get("axis")
                return writer.looked_up(writer.constant(x, layer.inputs[0]), index) if is_table else None
            case "com.microsoft.GatherBlockQuantized", [np.ndarray(ndim=2), Row() as index, *tables]:
                return writer.looked_up(
                    writer.constant(_dequantized(layer, x, *tables), layer.inputs[0]), index
                )
            case "MatMul", _ if x.shape[-1] == 1:  # An outer product, as of frequencies and positions.
                return self._elementwise(replace(layer, op="Mul"), values)
            case kind, [Row(), *rest] if kind not in _FUNCTIONS and Row not in map(type, rest):
                return self._along_last_axis(layer, x, rest)
        return self._elementwise(layer, values) if layer.kind in _FUNCTIONS else None

    def _along_last_axis(self, layer: Layer, x: Row, rest: Sequence[Any]) -> Value:
        writer, settings = self._writer, layer.attributes
        named = zip(rest, layer.inputs[1:], strict=True)
        inputs: list[Row | str] = [x, *(name and writer.constant(array, name) for array, name in named)]
        is_one_row, is_last = x.places.size == x.shape[-1], settings.get("axis", -1) in (-1, len(x.shape) - 1)
        if layer.kind in (RMS_NORM, "RMSNormalization") and is_last and rest[0].shape == x.shape[-1:]:
            return writer.add(RMS_NORM, inputs, x.shape, epsilon=layer.epsilon, size=x.shape[-1])
        if layer.kind == "LayerNormalization" and is_last and is_one_row:
            return writer.add(layer.kind, inputs, x.shape, axis=-1, epsilon=layer.epsilon)
        if layer.kind == FULLY_CONNECTED and is_one_row:
            columns = rest[0].shape[1 - settings["transposed"]]
            return writer.add(layer.kind, inputs, [*x.shape[:-1], columns], **settings)
        return None

    def _elementwise(self, layer: Layer, values: Sequence[Any]) -> Row:
        shape = np.broadcast_shapes(*(value.shape for value in values))
        rows = [value.spread(shape) for value in values if isinstance(value, Row)]
        if layer.kind == "Add" and len(rows) == 2 and (rotated := self._rotary(rows)):
            return rotated

        def operand(value: Row | Array) -> Row | Array:
            if isinstance(value, Row):
                return value if value.places.size == 1 else value.spread(shape)
            return value.reshape(()) if value.size == 1 else np.broadcast_to(value, shape).flatten()

        dtype = self._writer.types[rows[0].tensor].dtype
        result = self._writer.add(layer.kind, list(map(operand, values)), shape, dtype, **layer.attributes)
        if layer.kind == "Mul" and len(rows) == 2:
            self._factors[result.tensor] = rows
        return result

    def _rotary(self, terms: Sequence[Row]) -> Row | None:
        """x * cosines + turned x * sines, where every head has the same angles."""

        def shared(angles: Row) -> Row | None:
            first = angles.moved(lambda array: array.reshape(-1, array.shape[-1])[0])
            return first if first.spread(angles.shape).equals(angles) else None

        def factors(term: Row) -> list[tuple[Row, Row | None]]:
            pair = self._factors.get(term.tensor, ())
            fits = pair and pair[0].shape == term.shape and self._writer.dense(term) == term.tensor
            return [(pair[0], shared(pair[1])), (pair[1], shared(pair[0]))] if fits else []

        for first, second in (terms, terms[::-1]):
            for x, cosines in factors(first):
                for turned, sines in factors(second):
                    if cosines and sines and x.shape[-1] % 2 == 0 and x.turned().equals(turned):
                        return self._writer.rotated(x, cosines, sines)
        return None


def _dequantized(layer: Layer, steps: Array, scales: Array, zeros: Array | None = None) -> Array:
    """A table in blocks along its rows. Bytes hold two values of 4 bits, and are centred by default."""
    bits = layer.attributes.get("bits", 4)

    def unpacked(array: Array) -> Array:
        if array.dtype != np.uint8 or bits == 8:
            return array.astype(np.float32)
        return np.stack([array & 15, array >> 4], axis=-1).reshape(len(array), -1).astype(np.float32)

    table = unpacked(steps)
    blocks = np.arange(table.shape[1]) // layer.attributes.get("block_size", 128)
    centre = 2 ** (bits - 1) * (steps.dtype == np.uint8) if zeros is None else unpacked(zeros)[:, blocks]
    return np.ascontiguousarray((table - centre) * scales[:, blocks], np.float32)


def _with_tied_table(graph: Graph) -> Graph:
    """Exporters write a tied table twice. The head then reads the lookup's."""
    head = [layer for layer in graph.layers if layer.kind == FULLY_CONNECTED][-1:]
    for product in head:
        weights = graph.constants[product.inputs[WEIGHTS]]
        rows = weights if product.attributes["transposed"] else weights.T
        for lookup in graph.layers:
            table = graph.constants.get(lookup.inputs[0])
            if lookup.kind == "Gather" and table is not None and np.array_equal(table, rows):
                inputs = (product.inputs[0], lookup.inputs[0], *product.inputs[2:])
                changed = {
                    product: replace(
                        product, inputs=inputs, attributes={**product.attributes, "transposed": 1}
                    ),
                    lookup: replace(lookup, metadata={"tied_to": product.name}),
                }
                return graph.with_layers(changed.get(layer, layer) for layer in graph.layers).pruned()
    return graph


def with_one_table(source: Graph) -> Graph:
    """For counting a model's weights: the second copy of a tied table becomes a name for the first."""
    looked_up = (layer.inputs[0] for layer in source.layers if layer.kind == "Gather")
    tables = [source.constants[name] for name in looked_up if name in source.constants]

    def first_copy(array: Array) -> Array:
        same = (each for each in tables if np.array_equal(each, array) or np.array_equal(each, array.T))
        return next(same, array)

    return replace(source, constants={name: first_copy(array) for name, array in source.constants.items()})
