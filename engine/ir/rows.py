"""Which layers treat each token alone. A backend may run those on the tokens of many texts, laid end to end."""

from collections.abc import Sequence

from engine.ir import traits
from engine.ir.graph import DATA, FULLY_CONNECTED, Graph, Layer
from engine.ir.grids import grid_of


def mixed_axes(layer: Layer, graph: Graph) -> Sequence[int] | None:
    """The axes along which a layer that keeps its data's rank combines values. None for any other layer.

    Along every other axis, each index of the result comes from the same index of the inputs, after broadcasting.
    """
    if layer.is_converter or layer.kind in traits.ELEMENTWISE:
        return ()
    if not all(name in graph.constants for name in layer.inputs[1:] if name):
        return None
    if layer.kind == FULLY_CONNECTED:
        grid = grid_of(graph, layer.inputs[DATA])  # A backend may take in the model's own rounding.
        return None if grid and grid.is_dynamic else (-1,)
    if layer.kind in traits.SOFTMAXES and graph.opset >= 13:
        return (layer.attributes.get("axis", -1),)
    if layer.kind == "LayerNormalization" or layer.kind in traits.SOFTMAXES:
        first = layer.attributes.get("axis", 1 if layer.kind in traits.SOFTMAXES else -1)
        return tuple(range(first, 0 if first < 0 else graph.rank(layer.inputs[DATA]) or 0)) or None
    if layer.kind in traits.REDUCTIONS and layer.attributes.get("keepdims", 1):
        axes = graph.constants[layer.inputs[1]].flat if layer.input(1) else layer.attributes.get("axes", ())
        return tuple(map(int, axes)) or None
    return None


def works_on_rows(layer: Layer, graph: Graph) -> bool:
    """Whether it would give the same rows if its computed inputs were matrices. A row lies along the last axis."""
    axes, given = mixed_axes(layer, graph), [name for name in layer.inputs if name]
    spread = [name for name in given if name in graph.constants and layer.kind != FULLY_CONNECTED]
    return (
        axes is not None
        and set(axes) <= {-1}
        and not all(name in graph.constants for name in given)
        and all(graph.constants[name].ndim <= 1 for name in spread)
    )
