"""Simplifies a model with its bodies opened, unless the requested backends can run them only whole."""

import contextlib
from dataclasses import dataclass, replace

from engine.errors import InvalidOptions, UnsupportedLayer
from engine.importers.onnx_bodies import open_bodies
from engine.ir.graph import Graph
from engine.ir.precision import Lowering
from engine.options import Options
from engine.passes.lower import lower
from engine.passes.ready_made.row_scales import with_row_scales
from engine.passes.simplify import simplify
from engine.placement.assign import Policy, assign
from engine.placement.selectors import Selectors, pinned_backends


@dataclass(frozen=True)
class Simplified:
    graph: Graph
    selectors: Selectors
    policy: Policy


def open_and_simplify(source: Graph, options: Options) -> Simplified:
    opened = _simplified(open_bodies(source), options)
    if not any(layer.has_subgraph for layer in source.layers) or _can_be_placed(opened):
        return opened
    why = {"opaque": "the requested backends cannot run the model's inner layers one by one"}
    closed = source.with_layers(
        replace(layer, metadata=why) if layer.has_subgraph else layer for layer in source.layers
    )
    with contextlib.suppress(InvalidOptions):  # A pin may name an inner layer.
        if _can_be_placed(whole := _simplified(closed, options)):
            return whole
    return opened  # Its error will name the layer at fault.


def _simplified(source: Graph, options: Options) -> Simplified:
    graph = with_row_scales(simplify(source)) if options.lowering.quantized else simplify(source)
    selectors = Selectors(source, graph)
    pins = pinned_backends(selectors, options.pin_backends)
    return Simplified(graph, selectors, Policy.of(options.placement, pins))


def _can_be_placed(model: Simplified) -> bool:
    try:
        assign(lower(model.graph, Lowering()), model.policy, {})
    except UnsupportedLayer:
        return False
    return True
