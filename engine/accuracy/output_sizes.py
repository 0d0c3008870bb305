"""Finds the layers that decide how large a result is, such as those that time a spoken sentence.

A rounded duration that crosses a whole number shifts all that follows it. Few samples show that, so it takes a rule.
"""

from collections.abc import Iterable

from engine.ir import traits
from engine.ir.control_flow import flattened
from engine.ir.graph import Graph, Layer
from engine.passes.lower import stored_weight_slots


def sizing_layers(graph: Graph) -> dict[str, str]:
    """The reason for each to stay in float32. If they are most of the model, that is left to the search."""
    flat = flattened(graph)
    found: dict[Layer, str] = {}
    for sized in flat.layers:
        pending = [sized.input(slot) for slot in traits.SIZE_INPUTS.get(sized.kind, ())]
        while pending:
            layer = flat.producers.get(pending.pop())
            if layer and layer not in found and layer.kind not in traits.MEASURES:
                found[layer] = (
                    f'it decides the size of what "{sized.name}" gives, which rounding could change'
                )
                pending += layer.inputs
    if 2 * _weight_count(found, flat) > _weight_count(flat.layers, flat):
        return {}
    return {layer.name: reason for layer, reason in found.items()}


def _weight_count(layers: Iterable[Layer], graph: Graph) -> int:
    names = {layer.inputs[slot] for layer in layers for slot in stored_weight_slots(layer, graph)}
    return sum(graph.constants[name].size for name in names)
