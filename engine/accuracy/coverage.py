"""Finds the lowered layers that the samples never ran."""

from engine.accuracy.baseline import Baseline
from engine.ir.graph import Layer
from engine.ir.precision import is_lowered
from engine.runtime.compiler import Build


def in_unreached_bodies(build: Build, baseline: Baseline) -> list[tuple[Layer, str]]:
    """Each with the reason to keep it in float32."""
    lowered = {
        (layer.name, key): body
        for layer in build.placed.all_layers
        for key, body in layer.bodies.items()
        if any(map(is_lowered, body.layers))
    }
    if not lowered:
        return []
    ran: set[str] = set()
    baseline.run(build.plan, lambda layer, ms, tensors: ran.add(layer))
    return [
        (layer, f'no sample ran the {key} of "{name}", so lowering it could not be measured')
        for (name, key), body in lowered.items()
        if ran.isdisjoint(layer.name for layer in body.layers)
        for layer in body.layers
        if is_lowered(layer)
    ]
