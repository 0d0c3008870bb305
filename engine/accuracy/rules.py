"""The guard's rules: what must stay in float32, as far as the graph alone can tell.

Each rule yields layers with its reason. The first reason given for a layer stands.
"""

from engine.accuracy.constant_rules import large_offsets, unfit_constants
from engine.accuracy.tracing import Findings, float_tensors, is_cheap, upstream
from engine.ir import dtypes, traits
from engine.ir.control_flow import CARRIED_BY
from engine.ir.dtypes import FLOATS
from engine.ir.graph import FULLY_CONNECTED, Graph, Layer
from engine.ir.operators import mask_slot
from engine.ir.precision import came_quantized
from engine.passes.lower import free_slots


def exact_values(graph: Graph, half: str) -> Findings:
    """Sizes, indices, angles and thresholds: a small error in one is a large error in what it decides."""
    seeds = []
    for layer in graph.layers:
        floats = float_tensors(graph, layer.inputs)
        if layer.kind in traits.PERIODIC:
            role = "an angle"
        elif layer.kind == "Range":
            role = "a position"
        elif layer.kind in traits.DECIDING:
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
    yield from upstream(graph, seeds, is_cheap)


def positions(graph: Graph, half: str) -> Findings:
    """Arithmetic on counts and sizes alone. 16 bits cannot count past 2048, or past 256 in bfloat16."""
    counted: set[str] = set()
    for layer in graph.layers:
        variable = [name for name in layer.inputs if name and name not in graph.constants]
        if layer.kind in ("Expand", "Reshape", "Tile"):
            variable = variable[:1] if layer.inputs[0] in variable else []
        from_integers = layer.kind == "Cast" and graph.dtype(layer.inputs[0]) in (
            "int32",
            "int64",
            "uint32",
            "uint64",
        )
        derived = variable and counted.issuperset(variable) and is_cheap(layer, graph)
        if layer.kind in ("CumSum", "Range") or from_integers or derived:
            counted.update(float_tensors(graph, layer.outputs))
            yield layer, "it computes with positions, counts or sizes, which 16 bits would round"


def attention_masks(graph: Graph, half: str) -> Findings:
    masks = filter(None, (layer.input(slot) for layer in graph.layers if (slot := mask_slot(layer))))
    return upstream(graph, ((mask, "it computes an attention mask") for mask in masks), is_cheap)


def divisors(graph: Graph, half: str) -> Findings:
    """Whatever is divided by, or has its logarithm taken: the inside of a written-out norm or softmax, and
    any guard that keeps it from zero."""
    seeds, inverses = [], []
    for layer in graph.layers:
        exponent = graph.constants.get(layer.input(1)) if layer.kind == "Pow" else None
        inverts = layer.kind == "Reciprocal" or (exponent is not None and (exponent < 0).any())
        divisor = (
            layer.input(1)
            if layer.kind == "Div"
            else layer.input(0)
            if inverts or layer.kind == "Log"
            else ""
        )
        if divisor in graph.constants or graph.dtype(divisor) not in FLOATS:
            continue
        yield layer, "it divides by, or takes the logarithm of, a value that may be tiny"
        seeds.append((divisor, f'it computes what "{layer.name}" divides by or takes the logarithm of'))
        if inverts or (layer.kind == "Div" and layer.inputs[0] in graph.constants):
            inverses.append(layer.outputs[0])
    yield from upstream(
        graph, seeds, lambda layer, _: layer.kind in ("Sigmoid", "Softmax") or is_cheap(layer, graph)
    )

    seen = set()
    while inverses:  # One over an epsilon is as unfit as the epsilon, until it has scaled something.
        for reader in graph.readers(inverses.pop()):
            if is_cheap(reader, graph) and reader not in seen:
                seen.add(reader)
                yield reader, "it reads the inverse of a value that may be tiny"
                inverses += reader.outputs if reader.kind in traits.MOVEMENT | {"Cast"} else ()


def log_spectra(graph: Graph, half: str) -> Findings:
    """Rounding errs in proportion to a signal's loudest part, and a logarithm magnifies its quietest."""
    logarithms = [(layer.inputs[0], layer.name) for layer in graph.layers if layer.kind == "Log"]
    before = upstream(
        graph, logarithms, lambda layer, _: layer.kind == "Clip" or _is_linear_or_cheap(layer, graph)
    )
    seeds = [
        (layer.outputs[0], f'it computes a spectrum whose quiet parts "{logarithm}" magnifies')
        for layer, logarithm in before
        if _takes_magnitude(layer)
    ]
    return upstream(graph, seeds, _is_linear_or_cheap)


def power_spectra(graph: Graph, half: str) -> Findings:
    """The same holds without a logarithm, for real² + imaginary²: later weights may magnify the quiet bands."""

    def is_square(tensor: str) -> bool:
        layer = graph.producers.get(tensor)
        return layer is not None and layer.kind in ("Mul", "Pow") and _takes_magnitude(layer)

    seeds = [
        (layer.outputs[0], f'it computes the spectrum "{layer.name}", whose quiet parts rounding would drown')
        for layer in graph.layers
        if layer.kind == "Add" and all(map(is_square, layer.inputs))
    ]
    return upstream(graph, seeds, _is_linear_or_cheap)


def _is_linear_or_cheap(layer: Layer, graph: Graph) -> bool:
    linear = layer.kind in (FULLY_CONNECTED, "Conv", "DFT", "MatMul", "STFT")
    return linear or (is_cheap(layer, graph) and layer.kind not in ("Clip", "Relu", "Exp"))


def _takes_magnitude(layer: Layer) -> bool:
    squares = layer.kind == "Mul" and layer.inputs[0] == layer.inputs[1]
    return squares or layer.kind in ("Abs", "Pow", "ReduceL2", "ReduceSumSquare")


def loop_states(graph: Graph, half: str) -> Findings:
    """A running sum is rounded again on every trip, and in fp16 a count stops growing at 2048."""
    seeds = (
        (
            layer.inputs[-1],
            f'it computes what "{loop}" carries from trip to trip, where rounding would add up',
        )
        for layer in graph.layers
        if (loop := layer.metadata.get(CARRIED_BY))
    )
    return upstream(graph, seeds, is_cheap)


def random_numbers(graph: Graph, half: str) -> Findings:
    return (
        (layer, "random numbers are drawn in float32")
        for layer in graph.layers
        if layer.kind in traits.RANDOM
    )


def quantized_layers(graph: Graph, half: str) -> Findings:
    for layer in graph.layers:
        if layer.kind == "DequantizeLinear":
            yield from (
                (reader, "the model has already quantised it") for reader in graph.readers(layer.outputs[0])
            )
    quantized = (
        layer.inputs[0]
        for layer in graph.layers
        if layer.kind.endswith("QuantizeLinear") or came_quantized(layer)
    )
    yield from upstream(graph, ((tensor, "the model quantises its result") for tensor in quantized), is_cheap)


GUARD_RULES = (
    unfit_constants,
    attention_masks,
    exact_values,
    positions,
    divisors,
    large_offsets,
    log_spectra,
    power_spectra,
    loop_states,
    random_numbers,
    quantized_layers,
)


def apply_rules(graph: Graph, half: str) -> dict[str, str]:
    """The reason for each layer that must not be lowered to `half`."""
    reasons: dict[str, str] = {}
    for rule in GUARD_RULES:
        for layer, reason in rule(graph, half):
            if not came_quantized(layer):  # Those keep their integers.
                reasons.setdefault(layer.name, reason)
    return reasons
