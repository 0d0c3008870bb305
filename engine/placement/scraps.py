"""Leaves to CpuOrt what CpuAcc would gain nothing by taking.

Each partition costs a call, a copy and a change of thread pool, and splits what ONNX Runtime would fuse.
Among CpuOrt's partitions, one of CpuAcc's earns that only by streaming weights.
"""

from engine.graph import FULLY_CONNECTED, WEIGHTS, Graph, Layer
from engine.passes.lower import is_embedding
from engine.placement.assign import Policy
from engine.placement.partition import partition
from engine.signatures import in_float32, is_narrow

_FAST, _BROAD = "CpuAcc", "CpuOrt"
_WORTHWHILE_WEIGHTS = 2**16
_REASON = f"it would be a scrap between runs of {_BROAD}, too small to pay for the change of backend"


def find_scraps(placed: Graph, policy: Policy) -> dict[str, dict[str, str]]:
    """Exclusions for the layers that should move."""
    if not policy.may_move_for_speed or not {_FAST, _BROAD} <= {layer.backend for layer in placed.layers}:
        return {}
    scraps: dict[str, dict[str, str]] = {}
    for part in partition(placed):
        if part.backend == _FAST and all(_may_move(layer, placed, policy) for layer in part.layers):
            scraps |= {layer.name: {_FAST: _REASON} for layer in part.layers}
    return scraps


def _may_move(layer: Layer, graph: Graph, policy: Policy) -> bool:
    is_product = layer.kind in (FULLY_CONNECTED, "Conv")
    if policy.pin(layer) or (is_narrow(layer) and (is_product or is_embedding(layer, graph))):
        return False
    weights = graph.constants.get(layer.inputs[WEIGHTS]) if layer.kind == FULLY_CONNECTED else None
    if weights is not None and weights.size >= _WORTHWHILE_WEIGHTS:
        return False
    broad, wide = policy.backends[_BROAD], in_float32(layer)
    return not (broad.refusal(wide, graph) or broad.weakness(wide, graph))
