"""Our own operators, a file each. A pass in `engine.passes` recognises each, and a backend may have a kernel."""

from engine.ir.graph import Layer
from engine.ir.operators import (
    attention,
    cached_attention,
    fully_connected,
    gelu,
    layer_norm,
    rms_norm,
    rotary,
)
from engine.ir.operators.base import OwnOperator

OWN_OPERATORS: dict[str, OwnOperator] = {
    module.OPERATOR.kind: module.OPERATOR
    for module in (attention, cached_attention, fully_connected, gelu, layer_norm, rms_norm, rotary)
}


def mask_slot(layer: Layer) -> int | None:
    own = OWN_OPERATORS.get(layer.kind)
    return own.mask if own else None


def bias_slot(layer: Layer) -> int | None:
    own = OWN_OPERATORS.get(layer.kind)
    return own.bias if own else 2 if layer.kind == "Conv" else None
