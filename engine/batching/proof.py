"""Proves that if a merged run succeeds, each of its rows gets the answer that it would get alone.

One walk gives every tensor a `Value`, by a rule for each operator. See docs/internals/batching.md.
"""

import itertools
from collections.abc import Iterator, Sequence

from engine.batching.errors import Unproven
from engine.batching.rules import RULES
from engine.batching.site import COUNT_AS_VALUE, POSITION_AS_VALUE, Site
from engine.batching.sizes import BATCH, Size, Symbol
from engine.batching.values import Rows, Value
from engine.description import TensorInfo
from engine.ir import dtypes, traits
from engine.ir.graph import Graph

_FIRST_OPSET_WITH_BROADCASTING = 7


def find_obstacle(graph: Graph) -> str | None:
    """Why requests cannot be merged, or None if they can."""
    if not graph.inputs:
        return "the network has no inputs"
    if reason := _without_batch_axis(graph.inputs):
        return reason
    if graph.opset < _FIRST_OPSET_WITH_BROADCASTING:
        return f"opset {graph.opset} is too old to follow"

    ids = itertools.count(1)
    values = {name: Value.of_constant(array) for name, array in graph.constants.items()}
    values |= {info.name: _input(info, ids) for info in graph.inputs}
    for layer in graph.layers:
        try:
            values.update(zip(layer.outputs, _follow(Site(layer, graph, values, ids)), strict=False))
        except Unproven as failure:
            return failure.reason(layer)

    for info, tensor in zip(graph.outputs, graph.results, strict=True):
        if failure_of_output := _unsplittable(info.name, values[tensor]):
            producer = graph.producers.get(tensor)
            return failure_of_output.reason(producer) if producer else f'output "{info.name}" is a constant'
    return _without_batch_axis([info for info in graph.outputs if info.shape is not None])


def _without_batch_axis(ports: Sequence[TensorInfo]) -> str | None:
    for info in ports:
        if not dtypes.is_tensor(info.dtype) or not info.shape or isinstance(info.shape[0], int):
            return f'"{info.name}" has no dynamic first dimension'
    return None


def _input(info: TensorInfo, ids: Iterator[int]) -> Value:
    """Nothing holds a request to the names of dimensions, so each gets a symbol of its own."""
    sizes = (info.shape or ())[1:]
    trailing = (Size(size) if isinstance(size, int) else Size(1, (Symbol((next(ids),)),)) for size in sizes)
    return Value((BATCH, *trailing), Rows(0))


def _follow(site: Site) -> list[Value]:
    layer = site.layer
    if layer.has_subgraph:
        raise Unproven("is control flow, which the proof does not follow")
    if layer.kind in traits.RANDOM or (layer.kind == "Dropout" and _may_be_training(site)):
        raise Unproven("draws random numbers, and a row's draw would depend on its batch mates")
    try:
        results = _apply_rule(site)
    except Unproven:
        # What a standard operator makes of shared inputs is shared, whatever it is.
        if layer.domain or not all(site.anything(slot).is_shared for slot in site.slots):
            raise
        return [Value(site.inferred_shape(output)) for output in range(len(layer.outputs))]
    for name in layer.outputs[len(results) :]:
        if site.graph.readers(name) or site.graph.is_result(name):
            raise Unproven(f'has an output, "{name}", that the proof cannot follow')
    return results


def _apply_rule(site: Site) -> list[Value]:
    rule = RULES.get(site.layer.kind)
    if rule is None:
        raise Unproven("is not known to keep rows apart")
    try:
        results = rule(site)
    except (IndexError, TypeError, ValueError) as error:  # A fault in the model, which its runs will report.
        raise Unproven("has inputs or attributes that do not suit it") from error
    for slot in sorted(site.unread):
        site.shared(slot)
    return [results] if isinstance(results, Value) else list(results)


def _may_be_training(site: Site) -> bool:
    mode = site.constant(2)
    return site.has(2) and (mode is None or bool(mode.any()))


def _unsplittable(name: str, value: Value) -> Unproven | None:
    if not value.is_data:
        return value.flaw or Unproven(COUNT_AS_VALUE if value.counts_rows else POSITION_AS_VALUE)
    if value.rows != Rows(0):
        return Unproven(f'gives output "{name}", which does not have a row for each input row')
    return None
