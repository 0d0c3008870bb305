"""Moves a partition to later preferences when its backend would gain less than starting it costs.

Each partition costs a call and a copy, and splits what its neighbours' backend would fuse. One that streams
weights always pays for that. Of any other, its backend is the judge.
"""

from collections.abc import Iterable

from engine.backends.base import Backend
from engine.ir import traits
from engine.ir.graph import FULLY_CONNECTED, WEIGHTS, Graph, Layer
from engine.ir.precision import in_float32, narrow_formats
from engine.passes.lower import is_embedding
from engine.placement.assign import Policy
from engine.placement.partition import partition

_WORTHWHILE_WEIGHTS = 2**16


def find_small_partitions(placed: Graph, policy: Policy) -> dict[str, dict[str, str]]:
    """Exclusions for the layers that should move.

    In each graph they are of one backend at a time, since what it gives up may join the next one's partitions
    into ones that pay.
    """
    general = next((backend for backend in policy.backends.values() if backend.is_general), None)
    if not policy.may_move_for_speed or general is None:
        return {}
    return _light_bodies(placed, policy, general) or {
        name: why for graph in placed.graphs() for name, why in _unpaid(graph, policy, general).items()
    }


def _light_bodies(placed: Graph, policy: Policy, general: Backend) -> dict[str, dict[str, str]]:
    """Stepping control flow costs several calls for each trip. Only weights repay that."""
    exclusions: dict[str, dict[str, str]] = {}
    for layer in placed.all_layers:
        inner = (
            [(each, body) for each, body in layer.inner_layers() if not each.bodies]
            if layer.is_stepped
            else []
        )
        if _are_light(inner, policy, general):
            why = f'"{layer.name}" has too few weights inside to pay for running it step by step'
            exclusions |= {each.name: {each.backend: why} for each, _ in inner if each.backend != general.id}
    return exclusions


def _are_light(inner: Iterable[tuple[Layer, Graph]], policy: Policy, general: Backend) -> bool:
    return all(
        layer.bodies
        or (not (policy.pin(layer) or _has_large_weights(layer, body)) and _may_move(layer, body, general))
        for layer, body in inner
    )


def _unpaid(placed: Graph, policy: Policy, general: Backend) -> dict[str, dict[str, str]]:
    used = {layer.backend for layer in placed.layers}
    if len(used) == 1:
        return {}
    parts = partition(placed)

    def may_move(layer: Layer) -> bool:
        if layer.bodies:
            return not policy.pin(layer) and _are_light(layer.inner_layers(), policy, general)
        return not policy.pin(layer) and _may_move(layer, placed, general)

    for name in policy.preferences:
        others = [policy.backends[other] for other in used - {name}]
        exclusions = {
            each.name: {name: f"it would be in a partition too small to pay for {cost}"}
            for part in parts
            if part.backend == name
            and not any(layer.is_stepped for layer in part.layers)
            and (cost := policy.backends[name].unpaid_cost(part, others))
            and all(map(may_move, part.layers))
            for layer in part.layers
            for each in (layer, *(inner for inner, _ in layer.inner_layers()))
        }
        if exclusions:
            return exclusions
    return {}


def _may_move(layer: Layer, graph: Graph, general: Backend) -> bool:
    if narrow_formats(layer) and (layer.kind in traits.WEIGHTED or is_embedding(layer, graph)):
        return False
    if layer.kind == FULLY_CONNECTED and _has_large_weights(layer, graph):
        return False
    wide = in_float32(layer)
    return not (general.refusal(wide, graph) or general.weakness(wide, graph))


def _has_large_weights(layer: Layer, graph: Graph) -> bool:
    weights = graph.constants.get(layer.inputs[WEIGHTS]) if layer.kind in traits.WEIGHTED else None
    return weights is not None and weights.size >= _WORTHWHILE_WEIGHTS
