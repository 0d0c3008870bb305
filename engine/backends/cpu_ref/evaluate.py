"""Runs layers one at a time, under one rule: widen the inputs, compute in float32, round once on store."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from engine.backends.cpu_ref import draws
from engine.backends.cpu_ref.operators import own_operator
from engine.backends.cpu_ref.text import text_operator
from engine.control import Run, check_text, string_sizes, too_much_text
from engine.errors import Cancelled, InvalidInput, TooLarge
from engine.ir import dtypes
from engine.ir.graph import Graph, Layer, TensorType
from engine.ir.precision import weight_slot
from engine.onnx_io.evaluation import Operator, current_control, reference_operator


def operator_for(layer: Layer, types: Mapping[str, TensorType], opsets: Mapping[str, int]) -> Operator:
    """The layer's operator over its wide dtypes: our own definition, or else the onnx package's."""
    if layer.is_converter:
        return lambda inputs: inputs
    if on_text := text_operator(layer):
        return lambda inputs: on_text(*inputs)
    if (own := own_operator(layer.kind, opsets[""])) and len(layer.outputs) == 1:
        function = partial(own, layer.attributes, opsets[""])
        return lambda inputs: [function(*inputs)]
    operator = reference_operator(layer, types, opsets)
    return partial(draws.checked_dropout, operator) if layer.kind == "Dropout" else operator


def run_layer(layer: Layer, operator: Operator, inputs: Sequence[Any]) -> tuple[list[Any], bool]:
    """The outputs, and whether a finite value overflowed as it was stored."""
    widened = [
        value
        if dtype == wide or (layer.weight_format and slot == weight_slot(layer))
        else dtypes.convert(value, wide)
        for slot, (value, dtype, wide) in enumerate(zip(inputs, layer.reads, layer.wide_reads, strict=True))
    ]
    with np.errstate(all="ignore"):
        results = operator(widened)
    outputs, overflowed = [], False
    for result, dtype in zip(results, layer.writes, strict=True):
        stored = _stored(result, dtype)
        if dtype in dtypes.HALVES and dtype not in layer.wide_writes:
            overflowed |= dtypes.overflowed(np.asarray(result), stored)
        outputs.append(stored)
    return outputs, overflowed


def _stored(result: Any, dtype: str) -> Any:
    if dtypes.is_tensor(dtype):
        return dtypes.convert(np.asarray(result), dtype)
    # The onnx package wraps what Optional makes in a list of one.
    if dtype.startswith("optional<") and isinstance(result, list) and len(result) == 1:
        holds_sequence = dtypes.element_of(dtype).startswith("sequence<")
        return result if holds_sequence and isinstance(result[0], np.ndarray) else result[0]
    return result


class Interpreter:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._operators = [operator_for(layer, graph.types, graph.opsets) for layer in graph.layers]
        self._last_reader = {tensor: layer for layer in graph.layers for tensor in layer.inputs}

    def __call__(self, inputs: Sequence[Any], run: Run) -> list[Any]:
        graph = self._graph
        values = dict(zip((info.name for info in graph.inputs), inputs, strict=True))
        for layer, first in zip(graph.layers, self._operators, strict=True):
            operator = self._drawing_anew(layer, run) or first
            arguments = [values.get(name, graph.constants.get(name)) for name in layer.inputs]
            start = time.perf_counter()
            outputs = {
                name: value
                for name, value in zip(
                    layer.outputs, _run_checked(layer, operator, arguments, run), strict=True
                )
                if name
            }
            if run.observer:
                run.observer(layer.name, (time.perf_counter() - start) * 1e3, outputs)
            values |= outputs
            for name in layer.inputs:
                if self._last_reader[name] is layer and not graph.is_result(name):
                    values.pop(name, None)
        # NumPy hands back views, and an output must not be one of a weight or of the caller's input.
        return [
            values[name].copy() if isinstance(values[name], np.ndarray) else values[name]
            for name in graph.results
        ]

    def _drawing_anew(self, layer: Layer, run: Run) -> Operator | None:
        """The operator with another seed, if the layer has used its own in this run."""
        if "seed" not in layer.attributes:
            return None
        trip, run.draws[layer.name] = run.draws[layer.name], run.draws[layer.name] + 1
        moved = replace(layer, attributes={**layer.attributes, "seed": layer.attributes["seed"] + trip})
        return operator_for(moved, self._graph.types, self._graph.opsets) if trip else None


def _run_checked(layer: Layer, operator: Operator, arguments: Sequence[Any], run: Run) -> list[Any]:
    limit = run.control.max_bytes if run.control else None
    if run.control:
        run.control.raise_if_cancelled()
    if limit and (size := _size_to_make(layer, arguments)) > limit:
        if layer.writes[0] == "string":
            raise too_much_text(layer.name)
        raise TooLarge(f'layer "{layer.name}": the run needs {size:.0f} bytes, over its limit of {limit}.')
    if limit and layer.kind == "StringConcat":
        check_text(layer.name, _broadcast(arguments), limit)
    earlier = current_control.set(run.control)
    try:
        outputs, overflowed = run_layer(layer, operator, arguments)
    except (Cancelled, MemoryError):
        raise
    except Exception as error:
        if run.control:
            run.control.raise_if_cancelled()
        raise InvalidInput(f'layer "{layer.name}": {error.__cause__ or error}') from error
    finally:
        current_control.reset(earlier)
    if limit:
        check_text(layer.name, outputs, limit)
    if overflowed:
        run.overflows.append(layer.name)
    return outputs


def _broadcast(arrays: Sequence[Any]) -> Sequence[Any]:
    try:
        return np.broadcast_arrays(*arrays)
    except ValueError:  # The operator will say why.
        return arrays


def _size_to_make(layer: Layer, arguments: Sequence[Any]) -> float:
    """Roughly the bytes that a layer makes when an input's values, not its shape, decide them."""
    match layer.kind:
        case "ConstantOfShape" | "Expand":
            count = np.prod(arguments[-1], dtype=float)
        case "Tile":
            count = arguments[0].size * np.prod(arguments[1], dtype=float)
        case "Range" if arguments[2].size == 1 and arguments[2].item():
            count = (arguments[1].astype(float) - arguments[0].astype(float)).sum() / arguments[2].item()
        case "StringSplit":  # Every row is padded to the longest.
            delimiter = layer.attributes.get("delimiter") or " "
            widest = max((text.count(delimiter) for text in arguments[0].flat), default=0)
            most = layer.attributes.get("maxsplit", -1)
            count = arguments[0].size * (widest if most < 0 else min(widest, most))
        case _:
            return 0
    if (texts := string_sizes(arguments[0])).size and layer.kind != "StringSplit":
        return float(count * texts.mean())
    return float(count) * dtypes.numpy_dtype(layer.writes[0]).itemsize
