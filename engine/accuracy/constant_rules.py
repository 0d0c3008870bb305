"""The guard's rules about constants that 16 bits cannot hold, or that leave no digits for anything else."""

import math
from collections.abc import Iterator

import numpy as np

from engine.accuracy.tracing import Findings, float_tensors, is_cheap, upstream
from engine.ir import dtypes, traits
from engine.ir.dtypes import FLOAT32, Array
from engine.ir.graph import Graph, Layer
from engine.ir.operators import bias_slot, mask_slot

_LARGE_OFFSET = {"Add": 100, "Sub": 100, "Sum": 100, "ConstantOfShape": 1000, "Mul": 1000, "Where": 1000}
_VANISHING_ERROR = {"float16": 1e-3, "bfloat16": 8e-3}


def unfit_constants(graph: Graph, half: str) -> Findings:
    """Constants that overflow or vanish, and the arithmetic that carries their scale onwards."""
    carried: dict[str, str] = {}
    for layer in graph.layers:
        fault = next(filter(None, _constant_faults(layer, graph, half)), None)
        inherited = next((carried[name] for name in layer.inputs if name in carried), None)
        if fault:
            yield layer, fault[0]
            if fault[1]:
                inherited = f'it carries values from "{layer.name}" that {half} cannot hold'
        elif inherited and _passes_or_ends_scale(layer, graph):
            yield layer, inherited
        else:
            continue
        if inherited and layer.kind not in traits.SATURATING:
            carried |= dict.fromkeys(float_tensors(graph, layer.outputs), inherited)


def _passes_or_ends_scale(layer: Layer, graph: Graph) -> bool:
    """A layer with a mask is left out, since it reads that in float32 anyway."""
    return is_cheap(layer, graph) or (layer.kind in traits.SATURATING and mask_slot(layer) is None)


def _constants(layer: Layer, graph: Graph) -> dict[int, Array]:
    """The layer's float32 constants by input slot; a value that an attribute holds has the slot -1."""
    arrays = {
        slot: graph.constants[name] for slot, name in enumerate(layer.inputs) if name in graph.constants
    }
    if layer.kind in ("ConstantOfShape", "Pad") and "value" in layer.attributes:
        value = layer.attributes["value"]
        arrays[-1] = np.asarray(value, np.float32) if isinstance(value, float) else np.asarray(value)
    return {slot: array for slot, array in arrays.items() if array.dtype == np.float32 and array.size}


def _constant_faults(layer: Layer, graph: Graph, half: str) -> Iterator[tuple[str, bool] | None]:
    """For each constant: what 16 bits would do to it, and whether the layer's result takes on its scale."""
    for slot, array in _constants(layer, graph).items():
        if slot == mask_slot(layer):
            continue
        size = dtypes.peak(array)
        if np.isinf(dtypes.convert(np.array(size, np.float32), half)):
            bounds_only = layer.kind in ("Clip", "Min", "Max")
            yield (
                f"a constant of {size:.3g} exceeds {half}'s largest value, {dtypes.largest(half):.5g}",
                not bounds_only,
            )
        elif (layer.kind, slot) in (("Div", 1), ("BatchNormalization", 4)):
            yield _tiny_element(array, half)
        elif slot != bias_slot(layer):
            additive = layer.kind in ("Add", "Sub", "Sum", "Max", "Clip")
            yield _vanishing(array, half, scales_result=not additive)


def _tiny_element(array: Array, half: str) -> tuple[str, bool] | None:
    smallest = float(np.abs(array[array != 0]).min(initial=math.inf))
    if smallest < dtypes.smallest_normal(half):
        return f"it divides by {smallest:.3g}, which {half} would round coarsely or to zero", True
    return None


def _vanishing(array: Array, half: str, *, scales_result: bool) -> tuple[str, bool] | None:
    # Subnormals are off by a fixed amount at most, which cannot matter to a tensor with this much in it.
    if dtypes.peak(array) > dtypes.smallest_normal(half) * math.sqrt(array.size):
        return None
    finite = array[np.isfinite(array)].astype(np.float64)
    norm = np.linalg.norm(finite)
    moved = np.linalg.norm(dtypes.convert(dtypes.convert(finite, half), FLOAT32) - finite)
    if moved > _VANISHING_ERROR[half] * norm:
        return (
            f"a constant of {dtypes.peak(array):.3g} would vanish in {half}, losing {moved / norm:.1%}",
            scales_result,
        )
    return None


def large_offsets(graph: Graph, half: str) -> Findings:
    """A constant that fits, but swallows the digits of what it is added to: a mask of -10000, a mean of 2020."""
    seeds, carried = [], dict[str, str]()
    for layer in graph.layers:
        reason = next((carried[name] for name in layer.inputs if name in carried), None)
        if size := _large_offset(layer, graph):
            reason = f'the constant {size:.3g} in "{layer.name}" would swallow the digits of its neighbours in {half}'
            seeds += [(name, reason) for name in layer.inputs if layer.kind != "Mul"]
        elif not (reason and _passes_or_ends_scale(layer, graph)):
            continue
        yield layer, reason
        if layer.kind not in traits.SATURATING | {"BatchNormalization"}:
            carried |= dict.fromkeys(float_tensors(graph, layer.outputs), reason)
    yield from upstream(graph, seeds, is_cheap)


def _large_offset(layer: Layer, graph: Graph) -> float:
    if layer.kind == "BatchNormalization" and all(name in graph.constants for name in layer.inputs[3:]):
        mean, variance = (dtypes.convert(graph.constants[name], "float64") for name in layer.inputs[3:])
        return dtypes.peak(mean) if (mean**2 > _LARGE_OFFSET["Sub"] * variance).any() else 0
    if layer.kind not in _LARGE_OFFSET:
        return 0
    size = max((dtypes.peak(array) for array in _constants(layer, graph).values()), default=0)
    return size if size >= _LARGE_OFFSET[layer.kind] else 0
