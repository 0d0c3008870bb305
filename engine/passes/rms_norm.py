"""Recognises x / sqrt(mean(x * x) + epsilon) * scale over the last axis, through any Casts between floats."""

from engine.ir import dtypes
from engine.ir.graph import Graph, Layer
from engine.ir.operators.rms_norm import RMS_NORM
from engine.passes.patterns import Rewriter, either_order, fused, producer, reduces_last_axis, scalar


def match_rms_norm(last: Layer, rewriter: Rewriter) -> list[Layer] | None:
    graph = rewriter.graph
    for normal, scale in either_order(last) if last.kind == "Mul" else ():
        array, found = graph.constants.get(scale), _normalised(graph, _uncast(graph, normal))
        if array is None or array.ndim != 1 or array.size < 2 or not found:
            continue
        x, epsilon, parts = found
        attributes = {"epsilon": epsilon, "size": array.size}
        return [fused(last.name, RMS_NORM, [*parts, last], [x, scale], last.outputs[0], attributes)]
    return None


def _uncast(graph: Graph, tensor: str) -> str:
    cast = producer(graph, tensor, "Cast")
    return (
        _uncast(graph, cast.inputs[0]) if cast and dtypes.is_floating(graph.dtype(cast.inputs[0])) else tensor
    )


def _normalised(graph: Graph, tensor: str) -> tuple[str, float, list[Layer]] | None:
    if not (last := producer(graph, tensor, "Div", "Mul")):
        return None
    divisions = [(last.inputs[0], last.inputs[1], [last])] * (last.kind == "Div")
    for x, factor in either_order(last) if last.kind == "Mul" else ():
        inverse = producer(graph, factor, "Div", "Reciprocal")
        if inverse and (
            inverse.kind == "Reciprocal" or scalar(graph, inverse.inputs[0], inverse.inputs[1]) == 1
        ):
            divisions.append((x, inverse.inputs[-1], [inverse, last]))
    for x, divisor, parts in divisions:
        root = producer(graph, divisor, "Sqrt")
        add = root and producer(graph, root.inputs[0], "Add")
        for mean_square, other in either_order(add) if add else ():
            epsilon, mean = scalar(graph, other, mean_square), producer(graph, mean_square, "ReduceMean")
            square = mean and reduces_last_axis(graph, mean) and producer(graph, mean.inputs[0], "Mul", "Pow")
            if epsilon is not None and root and add and mean and square and _squares(graph, square, x):
                return _uncast(graph, x), epsilon, [square, mean, add, root, *parts]
    return None


def _squares(graph: Graph, layer: Layer, x: str) -> bool:
    base, other = layer.inputs
    is_square = base == other if layer.kind == "Mul" else scalar(graph, other, base) == 2
    return is_square and _uncast(graph, base) == _uncast(graph, x)
