"""How values enter and leave the bodies of If, Loop and Scan."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from engine.ir.dtypes import Array
from engine.ir.graph import Dim, Graph, Layer
from engine.ir.precision import as_declared

THEN, ELSE, BODY = "then_branch", "else_branch", "body"
CARRIED_BY = "carried_by"
"""In a flattened graph, the metadata that names the loop of a crossing from one trip to the next."""
MISFIT = "misfit"
"""The metadata of a layer with a body that does not fit the shapes it would be given."""


def branch_for(condition: Array) -> str:
    return THEN if condition.item() else ELSE


@dataclass(frozen=True)
class Carried:
    """A value that each trip of a Loop or Scan hands to the next."""

    initial: str
    entering: str
    leaving: str
    final: str


def carried_count(layer: Layer) -> int:
    others = {"If": 1, "Loop": 2}.get(layer.kind) or layer.attributes["num_scan_inputs"]
    return max(len(layer.own_inputs) - others, 0)


def carried_values(layer: Layer) -> list[Carried]:
    if layer.kind == "If":
        return []
    # A Loop's body first takes the trip's number and the condition, and first gives the next condition.
    body, (taken, given) = layer.bodies[BODY], (2, 1) if layer.kind == "Loop" else (0, 0)
    return [
        Carried(layer.inputs[taken + n], body.inputs[taken + n].name, body.results[given + n], output)
        for n, output in enumerate(layer.outputs[: carried_count(layer)])
    ]


def result_shape(body: Graph, slot: int) -> tuple[Dim, ...] | None:
    """The sizes that are inferred or else declared, which is all that a loop of no trips has to go by."""
    declared, inferred = body.outputs[slot].shape, body.types[body.results[slot]].shape
    known = [shape for shape in (declared, inferred) if shape is not None]
    if not known:
        return None
    alike = [shape for shape in reversed(known) if len(shape) == len(known[0])]
    return tuple(
        next((size for size in sizes if isinstance(size, int)), None) for sizes in zip(*alike, strict=True)
    )


def empty_stacks(layer: Layer) -> list[tuple[str, list[int]]]:
    """For each output that gains an entry with every trip: an entry's dtype, and its shape after no trips."""
    if layer.kind == "If":
        return []
    body = layer.bodies[BODY]
    return [
        (
            body.dtype(body.results[slot]),
            [size if isinstance(size, int) else 0 for size in result_shape(body, slot) or ()],
        )
        for slot in range((layer.kind == "Loop") + carried_count(layer), len(body.results))
    ]


def flattened(graph: Graph) -> Graph:
    """All layers as one graph, for following a value through control flow. It cannot run, and loops make cycles.

    Where a value crosses into or out of a body, a Concat of its possible sources stands for the crossing.
    """
    if not any(layer.bodies for layer in graph.layers):
        return graph
    types = {name: kind for each in reversed(list(graph.graphs())) for name, kind in each.types.items()}
    typed = replace(graph, constants=graph.all_constants, types=types)
    return typed.with_layers(_flat_layers(graph, typed))


def _flat_layers(graph: Graph, typed: Graph) -> Iterator[Layer]:
    for layer in graph.layers:
        if not layer.bodies:
            yield layer
            continue
        states = {value.entering for value in carried_values(layer)}
        for target, sources in _entering(layer).items():
            crossing = _crossing(layer, target, sources, typed)
            yield replace(crossing, metadata={CARRIED_BY: layer.name}) if target in states else crossing
        for body in layer.bodies.values():
            yield from _flat_layers(body, typed)
        yield from (_crossing(layer, target, sources, typed) for target, sources in _leaving(layer).items())
        yield as_declared(Layer(layer.name, layer.op, _deciding(layer), ()), typed)


def _entering(layer: Layer) -> dict[str, list[str]]:
    sources = {capture: [tensor] for capture, tensor in layer.captured.items() if capture != tensor}
    if layer.kind == "Scan":
        formals = (info.name for info in layer.bodies[BODY].inputs)
        sources |= {name: [tensor] for name, tensor in zip(formals, layer.own_inputs, strict=False)}
    return sources | {value.entering: [value.initial, value.leaving] for value in carried_values(layer)}


def _leaving(layer: Layer) -> dict[str, list[str]]:
    results = zip(*(body.results[layer.kind == "Loop" :] for body in layer.bodies.values()), strict=True)
    sources = {output: list(made) for output, made in zip(layer.outputs, results, strict=True)}
    sources |= {value.final: [value.initial, value.leaving] for value in carried_values(layer)}
    return {output: made for output, made in sources.items() if output}


def _deciding(layer: Layer) -> tuple[str, ...]:
    """The tensors that choose the branch, or the number of trips."""
    if layer.kind == "Loop":
        return (*layer.own_inputs[:2], layer.bodies[BODY].results[0])
    return layer.own_inputs if layer.kind == "If" else ()


def _crossing(layer: Layer, target: str, sources: list[str], typed: Graph) -> Layer:
    return as_declared(Layer(f"{layer.name}/{target}", "Concat", tuple(sources), (target,)), typed)
