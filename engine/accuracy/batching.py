"""Whether requests can be merged. A dynamic first dimension proves nothing: it may be time, or rows may interact."""

from typing import Any

import numpy as np

from engine import dtypes
from engine.accuracy.baseline import Baseline, Feed
from engine.accuracy.comparison import relative_error
from engine.control import Run
from engine.description import Batching
from engine.errors import InvalidInput, TooLarge
from engine.graph import Graph
from engine.plan import Plan

_AGREEMENT = 1e-5
# The inputs whose values, rather than shapes, decide how large an operator's result is.
_SIZE_SETTING = {
    "AffineGrid": (1,),
    "BlackmanWindow": (0,),
    "CenterCropPad": (1,),
    "Col2Im": (1,),
    "ConstantOfShape": (0,),
    "DFT": (1,),
    "Expand": (1,),
    "HammingWindow": (0,),
    "HannWindow": (0,),
    "ImageDecoder": (0,),
    "MaxUnpool": (2,),
    "MelWeightMatrix": (0, 1),
    "OneHot": (1,),
    "Pad": (1,),
    "Range": (0, 1, 2),
    "Resize": (1, 2, 3),
    "STFT": (1, 3),
    "Tile": (1,),
    "Upsample": (1,),
}


def is_predictable(graph: Graph) -> bool:
    """Whether the shapes of the inputs alone bound the time and memory of a run."""
    from_values = {info.name for info in graph.inputs}
    for layer in graph.layers:
        if layer.has_subgraph or any(
            layer.input(slot) in from_values for slot in _SIZE_SETTING.get(layer.kind, ())
        ):
            return False
        if layer.kind not in ("Shape", "Size") and not from_values.isdisjoint(layer.inputs):
            from_values.update(filter(None, layer.outputs))
    return True


def prove_batching(graph: Graph, plan: Plan, baseline: Baseline) -> Batching:
    reason = _obstacle(graph, baseline) or _disagreement(plan, baseline.feeds[0])
    return Batching(safe=reason is None, reason=reason)


def _obstacle(graph: Graph, baseline: Baseline) -> str | None:
    if not graph.inputs:
        return "the network has no inputs"
    for info in (*graph.inputs, *graph.outputs):
        unranked_output = info.shape is None and info not in graph.inputs
        if not dtypes.is_tensor(info.dtype) or not (
            unranked_output or (info.shape and not isinstance(info.shape[0], int))
        ):
            return f'"{info.name}" has no dynamic first dimension'
    if not baseline.feeds:
        return "there were no samples to try it on"
    rows = {len(array) for array in baseline.feeds[0].values()}
    return (
        None
        if len(rows) == 1 and 0 not in rows
        else "the inputs of the first sample differ in their first dimension"
    )


def _disagreement(plan: Plan, sample: Feed) -> str | None:
    requests = [sample, {name: _unlike(array) for name, array in sample.items()}]
    try:
        merged = plan.run(
            {name: np.concatenate([request[name] for request in requests]) for name in sample}, Run()
        )
        separate = [plan.run(request, Run()) for request in requests]
    except (InvalidInput, TooLarge) as error:
        return f"a trial batch failed in {error}"
    rows = [len(next(iter(request.values()))) for request in requests]
    for name, whole in merged.items():
        if [part[name].shape[:1] for part in (*separate, merged)] != [
            (count,) for count in (*rows, sum(rows))
        ]:
            return f'output "{name}" does not have a row for each input row'
        pieces = zip(np.split(whole, rows[:1]), separate, strict=True)
        if any(relative_error([piece], [part[name]]) > _AGREEMENT for piece, part in pieces):
            return f'output "{name}" changes when requests are merged'
    return None


def _unlike(array: Any) -> Any:
    """One valid row that differs from the sample's in order and, for floats, in range."""
    row = np.flip(array[-1:], tuple(range(1, array.ndim)))
    if not dtypes.is_floating(name := dtypes.dtype_name(array.dtype)):
        return row.copy()
    return dtypes.convert(dtypes.convert(row, "float64") * 2, name)
