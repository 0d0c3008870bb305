"""Leaves to CpuOrt what CpuAcc would gain nothing by taking, and to the CPU what the GPU would not.

Each partition costs a call, a copy and a change of thread pool, and splits what ONNX Runtime would fuse.
Among CpuOrt's partitions, one of CpuAcc's earns that only by streaming weights. One of GpuAcc's also costs
a copy each way and a wait, and earns that only with a product.
"""

from engine.backends.gpu_acc.operators import PRODUCTS
from engine.graph import FULLY_CONNECTED, WEIGHTS, Graph, Layer
from engine.passes.lower import is_embedding
from engine.placement.assign import Policy
from engine.placement.partition import partition
from engine.signatures import in_float32, is_narrow

_GPU, _FAST, _BROAD = "GpuAcc", "CpuAcc", "CpuOrt"
_WORTHWHILE_WEIGHTS = 2**16
_REASON = f"it would be a scrap between runs of {_BROAD}, too small to pay for the change of backend"
_GPU_REASON = (
    "it would be a scrap between runs on the CPU, too small to pay for the copies to the GPU and back"
)


def find_scraps(placed: Graph, policy: Policy) -> dict[str, dict[str, str]]:
    """Exclusions for the layers that should move."""
    used = {layer.backend for layer in placed.layers}
    if not policy.may_move_for_speed or len(used) == 1 or _BROAD not in policy.backends:
        return {}
    movable = [part for part in partition(placed) if part.backend in (_GPU, _FAST)]
    movable = [part for part in movable if all(_may_move(layer, placed, policy) for layer in part.layers)]
    # These first, since what they leave to CpuAcc may join its scraps into runs that pay.
    off_the_gpu = {
        layer.name: {_GPU: _GPU_REASON}
        for part in movable
        if part.backend == _GPU and not any(layer.kind in PRODUCTS for layer in part.layers)
        for layer in part.layers
    }
    if off_the_gpu or _BROAD not in used:
        return off_the_gpu
    return {
        layer.name: {_FAST: _REASON} for part in movable if part.backend == _FAST for layer in part.layers
    }


def _may_move(layer: Layer, graph: Graph, policy: Policy) -> bool:
    is_product = layer.kind in (FULLY_CONNECTED, "Conv")
    if policy.pin(layer) or (is_narrow(layer) and (is_product or is_embedding(layer, graph))):
        return False
    weights = graph.constants.get(layer.inputs[WEIGHTS]) if layer.kind == FULLY_CONNECTED else None
    if weights is not None and weights.size >= _WORTHWHILE_WEIGHTS:
        return False
    broad, wide = policy.backends[_BROAD], in_float32(layer)
    return not (broad.refusal(wide, graph) or broad.weakness(wide, graph))
