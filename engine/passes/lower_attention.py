"""Gives an Attention integer products, unless too few queries would share the work of rounding each key."""

from dataclasses import replace

from engine.ir import traits
from engine.ir.dtypes import FLOAT32, is_floating
from engine.ir.graph import Graph, Layer

_QUERY, _VALUE = 0, 2
_FEWEST_QUERIES = 16


def lower_attention(layer: Layer, graph: Graph, dtype: str) -> Layer:
    if not dtype or layer.wide_reads[_QUERY] != FLOAT32:
        return layer
    query, value = layer.inputs[_QUERY], layer.inputs[_VALUE]
    shape = graph.types[query].shape
    queries = shape[layer.attributes["query_order"][-2]] if shape else None
    if isinstance(queries, int) and queries < _FEWEST_QUERIES:
        return layer.because(f"with under {_FEWEST_QUERIES} queries, {dtype} would be slower")
    if _holds_an_input(value, graph) and not _holds_an_input(query, graph):
        return layer.because(f"it reads a cache, for a few new tokens at a time, so {dtype} would be slower")
    return replace(layer, product_dtype=dtype)


def _holds_an_input(tensor: str, graph: Graph) -> bool:
    """Whether some of its values are those of an input, which were only moved."""
    pending, seen = [tensor], {tensor}
    while pending:
        layer = graph.producers.get(name := pending.pop())
        if layer is None and name not in graph.constants:
            return True
        if layer and layer.kind in traits.MOVEMENT | {"Cast"}:
            moved = {each for each in layer.inputs if each and is_floating(graph.dtype(each))} - seen
            seen |= moved
            pending += moved
    return False
