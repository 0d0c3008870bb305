"""Chooses the dtype in which each layer reads and writes. Converters and constants follow from that later."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import onnx

from engine.ir import traits
from engine.ir.dtypes import BFLOAT16, FLOAT32, FLOATS, is_tensor
from engine.ir.formats import HYBRID_INT8, QuantizedFormat
from engine.ir.formats.exact import INT8_WEIGHTS, OWN_SCHEME
from engine.ir.graph import ATTENTION, DATA, FULLY_CONNECTED, WEIGHTS, Graph, Layer
from engine.ir.operators import mask_slot
from engine.ir.precision import (
    Lowering,
    as_declared,
    came_quantized,
    in_float32,
    is_lowered,
    quantized_format,
    reading_weights_as,
    scales_slot,
    weight_slot,
)
from engine.onnx_io.protos import find_schema
from engine.passes.lower_attention import lower_attention

_LARGE_WEIGHTS = 1024


def lower(graph: Graph, asked: Lowering) -> Graph:
    """The rewrite that is asked for, with no layer held back."""

    def lowered(layer: Layer, owner: Graph) -> Layer:
        layer = as_declared(layer, owner)
        return layer if layer.bodies else _with_scope_reason(_lower_layer(layer, owner, asked), owner, asked)

    return graph.map_layers(lowered)


def keep_in_float32(graph: Graph, reasons: Mapping[str, str]) -> Graph:
    """Raises the named layers of a lowered graph."""
    return graph.map_layers(
        lambda layer, _: (
            in_float32(layer).because(reasons[layer.name])
            if layer.name in reasons and is_lowered(layer)
            else layer
        )
    )


def _lower_layer(layer: Layer, graph: Graph, asked: Lowering) -> Layer:
    form = asked.format_for(layer)
    if layer.weight_format in OWN_SCHEME or (came_quantized(layer) and form in (None, HYBRID_INT8)):
        reason = "the model has quantized this layer and its data itself"
        return layer.because(reason) if asked.formats else layer
    if form:
        layer = _quantize(layer, graph, form)
    elif (own := quantized_format(layer)) and own.rounds_input and "asymmetric_inputs" not in layer.metadata:
        layer = reading_weights_as(layer, INT8_WEIGHTS)  # Its own kernel would round the input too.
    elif layer.kind == ATTENTION:
        layer = lower_attention(layer, graph, asked.attention)
    target = asked.half
    if target is None or FLOAT32 not in layer.dtypes:
        return layer
    if (quantized := quantized_format(layer)) and target == BFLOAT16 and asked.scope != "weights":
        return layer.because(f"the {quantized.kernel} kernel reads float32 or float16")
    match asked.scope:
        case "matmul":
            return _lower_product(layer, graph, target)
        case "weights":
            return _lower_weights(layer, graph, target)
    return _lower_whole(layer, graph, target, asked.guard)


def _quantize(layer: Layer, graph: Graph, form: QuantizedFormat) -> Layer:
    slot = weight_slot(layer)
    if layer.wide_reads[slot] != FLOAT32 or (layer.kind == "Gather" and not is_embedding(layer, graph)):
        return layer
    if (weights := graph.constants.get(layer.inputs[slot])) is None:
        return layer.because(f"its weights arrive at run time, so they cannot be stored as {form.dtype}")
    if graph.opset < 7:  # Broadcasting had other rules then.
        return layer.because(f"{form.dtype} needs opset 7 or later")
    if not layer.weight_format and (obstacle := form.obstacle(weights, layer.attributes)):
        return layer.because(obstacle)
    return reading_weights_as(layer, form)


def _with_scope_reason(layer: Layer, graph: Graph, asked: Lowering) -> Layer:
    """Says why a layer's largest weight is not lowered, when the options simply do not reach it."""
    sizes = [graph.constants[name].size if name in graph.constants else 0 for name in layer.inputs]
    if layer.reasons or max(sizes, default=0) < _LARGE_WEIGHTS or not asked.formats:
        return layer
    dtype = layer.reads[sizes.index(max(sizes))]
    if dtype not in FLOATS or dtype == asked.half:
        return layer
    if asked.quantized and asked.half is None:
        kinds = [each.kind.rpartition(".")[2] for each in (asked.quantized, *asked.quantized.companions)]
        reached = f"{', '.join(kinds[:-1])} and {kinds[-1]}" if kinds[1:] else kinds[0]
        return layer.because(
            f"{asked.quantized.kernel} lowers only {reached} weights; fp16 or bf16 can take the others"
        )
    if dtype != FLOAT32:
        return layer.because(f"its weights arrived in {dtype}, and only float32 is lowered")
    if asked.scope == "network":
        return layer.because(f"ONNX defines this input of {layer.op} in float32 only")
    wider = "weights" if is_embedding(layer, graph) else "network"
    return layer.because(f'scope "{asked.scope}" does not reach its weights; scope "{wider}" does')


def _reading(layer: Layer, dtype: str, *slots: int) -> Layer:
    reads = (dtype if slot in slots and own == FLOAT32 else own for slot, own in enumerate(layer.reads))
    return replace(layer, reads=tuple(reads))


def _lower_product(layer: Layer, graph: Graph, target: str) -> Layer:
    if layer.kind in traits.RECURRENT:  # Its data is mostly its own state, which is never rounded.
        return _lower_weights(layer, graph, target)
    if layer.kind not in traits.WEIGHTED or layer.reads[DATA] != FLOAT32:
        return layer
    shape = graph.types[layer.inputs[WEIGHTS]].shape
    if layer.attributes.get("group", 1) > 1 and shape and shape[1] == 1:
        return layer.because('scope "matmul" leaves a depthwise Conv in float32')
    return _reading(layer, target, DATA, WEIGHTS)


def _lower_weights(layer: Layer, graph: Graph, target: str) -> Layer:
    if slots := stored_weight_slots(layer, graph):
        return _reading(layer, target, *slots)
    if layer.kind in traits.WEIGHT_INPUTS:
        return layer.because("its weights arrive at run time, so they are not stored")
    return layer


def stored_weight_slots(layer: Layer, graph: Graph) -> tuple[int, ...]:
    """The inputs that a kernel can read in 16 bits while its data is float32."""
    slots = (0,) if is_embedding(layer, graph) else traits.WEIGHT_INPUTS.get(layer.kind, ())
    return slots if all(layer.input(slot) in graph.constants for slot in slots) else ()


def is_embedding(layer: Layer, graph: Graph) -> bool:
    return (
        layer.kind == "Gather"
        and layer.inputs[0] in graph.constants
        and graph.constants[layer.inputs[0]].ndim > 1
    )


def _lower_whole(layer: Layer, graph: Graph, target: str, guard: bool) -> Layer:
    if obstacle := _obstacle(layer, graph):
        return layer.because(obstacle)
    free = free_slots(layer, graph)
    inputs = [slot for slot in free.inputs if not (guard and slot == mask_slot(layer))]
    writes = (
        target if slot in free.outputs and own == FLOAT32 else own for slot, own in enumerate(layer.writes)
    )
    lowered = replace(_reading(layer, target, *inputs), writes=tuple(writes))
    if (lowered.reads, lowered.writes) == (layer.reads, layer.writes):
        return layer.because(f"ONNX defines {layer.op} in float32 only, in opset {graph.opset}")
    return lowered


def _obstacle(layer: Layer, graph: Graph) -> str | None:
    if layer.has_subgraph:
        return f"it runs as it was written, since {layer.metadata.get('opaque', 'it holds a subgraph')}"
    if not all(is_tensor(dtype) for dtype in layer.dtypes):
        return "sequences, maps and optionals are not lowered"
    if layer.kind in traits.QUANTIZERS or layer.kind == "BitCast":
        return "its result depends on the exact bits of its floats"
    if layer.kind not in traits.FUSED and (layer.domain or find_schema(layer, graph.opsets) is None):
        return f"{layer.kind} has no 16-bit form"
    return None


@dataclass(frozen=True)
class Slots:
    inputs: Sequence[int]
    outputs: Sequence[int]


def free_slots(layer: Layer, graph: Graph) -> Slots:
    """The inputs and outputs that the operator's schema does not fix to float32."""
    schema = find_schema(layer, graph.opsets)
    if layer.kind == FULLY_CONNECTED or layer.weight_format:
        return Slots(range(scales_slot(layer)), [0])
    if layer.kind in traits.FUSED or schema is None:
        return Slots(range(len(layer.inputs)), [0])
    # Many schemas have yet to add bfloat16, so float16 speaks for both.
    open_types = {
        rule.type_param_str for rule in schema.type_constraints if "tensor(float16)" in rule.allowed_type_strs
    }

    def among(formal: Sequence[onnx.defs.OpSchema.FormalParameter], count: int) -> list[int]:
        return [
            slot
            for slot in range(count)
            if formal and formal[min(slot, len(formal) - 1)].type_str in open_types
        ]

    return Slots(among(schema.inputs, len(layer.inputs)), among(schema.outputs, len(layer.outputs)))
