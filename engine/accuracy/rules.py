"""The guard's rules: what must stay in float32, as far as the graph alone can tell.

Each rule yields layers with its reason. The first reason given for a layer stands.
"""

import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from engine import dtypes
from engine.dtypes import FLOAT32, FLOATS, Array
from engine.graph import ATTENTION, BIAS, FULLY_CONNECTED, MASK, WEIGHTS, Graph, Layer
from engine.passes.lower import free_slots, is_embedding
from engine.signatures import RANDOM

Findings = Iterator[tuple[Layer, str]]


def _set(names: str) -> frozenset[str]:
    return frozenset(names.split())


_MOVEMENT = _set(
    "Cast Concat Expand Flatten Gather Identity Pad Reshape Slice Split Squeeze Tile Transpose Trilu Unsqueeze"
)
_ARITHMETIC = _set("Abs Add Ceil Clip Div Floor Max Min Mod Mul Neg Pow Reciprocal Round Sqrt Sub Sum Where")
_REDUCTIONS = _set(
    "ReduceL1 ReduceL2 ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare"
)
_CHEAP = (
    _MOVEMENT
    | _ARITHMETIC
    | _REDUCTIONS
    | _set("ConstantOfShape CumSum Exp Log Range Relu ScatterElements ScatterND")
)
# These bring a value of any size back to an ordinary one.
_SQUASHERS = _set("Exp Log LogSoftmax ReduceMax Sigmoid Softmax Tanh LayerNormalization") | {ATTENTION}
_DECIDERS = _set("ArgMax ArgMin Equal Greater GreaterOrEqual Less LessOrEqual NonZero TopK")
_VANISHING_ERROR = {"float16": 1e-3, "bfloat16": 8e-3}


def _is_cheap(layer: Layer, graph: Graph) -> bool:
    if layer.kind == FULLY_CONNECTED:  # An outer product, as of positions and frequencies.
        shape = graph.types[layer.inputs[WEIGHTS]].shape
        return shape is not None and len(shape) == 2 and shape[layer.attributes["transposed"]] == 1
    if layer.kind == "MatMul":
        return (graph.types[layer.inputs[0]].shape or (None,))[-1] == 1
    return layer.kind in _CHEAP and not is_embedding(layer, graph)


def _floats(graph: Graph, tensors: Iterable[str]) -> list[str]:
    return [tensor for tensor in tensors if graph.dtype(tensor) in FLOATS]


def _upstream(
    graph: Graph, seeds: Iterable[tuple[str, str]], passes: Callable[[Layer, Graph], bool]
) -> Findings:
    """The layers that compute each seed tensor, back for as long as `passes` holds, with the seed's reason."""
    seen: set[str] = set()
    for seed, reason in seeds:
        pending = _floats(graph, [seed])
        while pending:
            layer = graph.producers.get(pending.pop())
            if layer and layer.name not in seen and passes(layer, graph):
                seen.add(layer.name)
                pending += _floats(graph, layer.inputs)
                yield layer, reason


def exact_values(graph: Graph, half: str) -> Findings:
    """Sizes, indices, angles and thresholds: a small error in one is a large error in what it decides."""
    seeds = []
    for layer in graph.layers:
        floats = _floats(graph, layer.inputs)
        if layer.kind in ("Sin", "Cos", "Tan"):
            role = "an angle"
        elif layer.kind == "Range":
            role = "a position"
        elif layer.kind in _DECIDERS:
            role = "a comparison or an index"
        elif layer.kind == "Cast" and not dtypes.is_floating(graph.dtype(layer.outputs[0])):
            role = "an integer, a size or a flag"
        elif layer.kind == "GridSample":
            role, floats = "a position", floats[1:]
        else:
            free = free_slots(layer, graph).inputs
            fixed = [name for slot, name in enumerate(layer.inputs) if slot not in free] if free else []
            seeds += [(name, f'it computes a scale or threshold of "{layer.name}"') for name in fixed]
            continue
        if floats:
            yield layer, f"rounding would change {role}"
            seeds += [(name, f'it computes {role} for "{layer.name}"') for name in floats]
    yield from _upstream(graph, seeds, _is_cheap)


def positions(graph: Graph, half: str) -> Findings:
    """Arithmetic on counts and sizes alone. 16 bits cannot count past 2048, or past 256 in bfloat16."""
    counted: set[str] = set()
    for layer in graph.layers:
        variable = [name for name in layer.inputs if name and name not in graph.constants]
        counts = layer.kind == "CumSum" and dtypes.is_integer(graph.dtype(layer.inputs[0]))
        derived = (
            variable
            and counted.issuperset(variable)
            and _is_cheap(layer, graph)
            and layer.kind not in ("ConstantOfShape", "Expand")
        )
        if layer.kind in ("Range", "Shape", "Size") or counts or derived:
            counted.update(layer.outputs)
            if _floats(graph, layer.outputs):
                yield layer, "it computes with positions or sizes, which 16 bits would round"


def attention_masks(graph: Graph, half: str) -> Findings:
    masks = (layer.inputs[MASK] for layer in graph.layers if layer.kind == ATTENTION and layer.input(MASK))
    return _upstream(graph, ((mask, "it computes an attention mask") for mask in masks), _is_cheap)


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
        elif inherited and (_is_cheap(layer, graph) or layer.kind in _SQUASHERS - {ATTENTION}):
            yield layer, inherited
        else:
            continue
        if inherited and layer.kind not in _SQUASHERS:
            carried |= dict.fromkeys(_floats(graph, layer.outputs), inherited)


def _constant_faults(layer: Layer, graph: Graph, half: str) -> Iterator[tuple[str, bool] | None]:
    """For each constant: what 16 bits would do to it, and whether the layer's result takes on its scale."""
    arrays = {
        slot: graph.constants[name] for slot, name in enumerate(layer.inputs) if name in graph.constants
    }
    if layer.kind in ("ConstantOfShape", "Pad") and "value" in layer.attributes:
        value = layer.attributes["value"]
        arrays[-1] = np.asarray(value, np.float32) if isinstance(value, float) else np.asarray(value)
    for slot, array in arrays.items():
        if array.dtype != np.float32 or array.size == 0 or (layer.kind, slot) == (ATTENTION, MASK):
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
        elif not (slot == BIAS and layer.kind in (FULLY_CONNECTED, "Conv", "LayerNormalization")):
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


def normalizations(graph: Graph, half: str) -> Findings:
    """A norm or softmax that is written out: its divisor, and the statistics that make it."""
    reason = "it is part of a normalisation, whose sums and epsilon need float32"
    seeds = []
    for layer in graph.layers:
        divisor = {"Div": layer.input(1), "Log": layer.input(0), "Reciprocal": layer.input(0)}.get(layer.kind)
        exponent = graph.constants.get(layer.input(1)) if layer.kind == "Pow" else None
        if exponent is not None and (exponent < 0).any():
            divisor = layer.inputs[0]
        if not divisor or divisor in graph.constants or graph.dtype(divisor) not in FLOATS:
            continue
        source = graph.producers.get(divisor)
        if source and _is_statistic(source, graph):
            seeds.append((divisor, reason))
            yield layer, reason
            if layer.kind in ("Reciprocal", "Pow"):  # One over an epsilon is as unfit as the epsilon.
                yield from (
                    (reader, reason) for reader in graph.readers(layer.outputs[0]) if _is_cheap(reader, graph)
                )
    yield from _upstream(graph, seeds, _is_statistic)


def _is_statistic(layer: Layer, graph: Graph) -> bool:
    if layer.kind in ("Add", "Div", "Max", "Mul", "Sub", "Where"):
        variable = {name for name in _floats(graph, layer.inputs) if name not in graph.constants}
        reduced = (graph.producers[name].kind in _REDUCTIONS for name in variable if name in graph.producers)
        return len(variable) < 2 or any(reduced)
    return layer.kind in _REDUCTIONS or layer.kind in _set(
        "Abs Cast Clip Exp Expand Pow Reshape Sqrt Squeeze Unsqueeze"
    )


def log_spectra(graph: Graph, half: str) -> Findings:
    """Rounding errs in proportion to a signal's loudest part, and a logarithm magnifies its quietest."""
    logarithms = [(layer.inputs[0], layer.name) for layer in graph.layers if layer.kind == "Log"]
    before = _upstream(
        graph, logarithms, lambda layer, _: layer.kind == "Clip" or _is_linear_or_cheap(layer, graph)
    )
    seeds = [
        (layer.outputs[0], f'it computes a spectrum whose quiet parts "{logarithm}" magnifies')
        for layer, logarithm in before
        if _takes_magnitude(layer)
    ]
    return _upstream(graph, seeds, _is_linear_or_cheap)


def _is_linear_or_cheap(layer: Layer, graph: Graph) -> bool:
    linear = layer.kind in (FULLY_CONNECTED, "Conv", "DFT", "MatMul", "STFT")
    return linear or (_is_cheap(layer, graph) and layer.kind not in ("Clip", "Relu", "Exp"))


def _takes_magnitude(layer: Layer) -> bool:
    squares = layer.kind == "Mul" and layer.inputs[0] == layer.inputs[1]
    return squares or layer.kind in ("Abs", "Pow", "ReduceL2", "ReduceSumSquare")


def random_numbers(graph: Graph, half: str) -> Findings:
    return ((layer, "random numbers are drawn in float32") for layer in graph.layers if layer.kind in RANDOM)


def quantized_layers(graph: Graph, half: str) -> Findings:
    for layer in graph.layers:
        if layer.kind == "DequantizeLinear":
            yield from (
                (reader, "the model has already quantised it") for reader in graph.readers(layer.outputs[0])
            )
    quantized = (layer.inputs[0] for layer in graph.layers if layer.kind.endswith("QuantizeLinear"))
    yield from _upstream(
        graph, ((tensor, "the model quantises its result") for tensor in quantized), _is_cheap
    )


GUARD_RULES = (
    unfit_constants,
    attention_masks,
    exact_values,
    positions,
    normalizations,
    log_spectra,
    random_numbers,
    quantized_layers,
)


def apply_rules(graph: Graph, half: str) -> dict[str, str]:
    """The reason for each layer that must not be lowered to `half`."""
    reasons: dict[str, str] = {}
    for rule in GUARD_RULES:
        for layer, reason in rule(graph, half):
            reasons.setdefault(layer.name, reason)
    return reasons
