"""Runs the search's trials without compiling the whole graph for each.

The graph is cut once into runs of consecutive layers. A trial compiles only the segments that it has not met in
that form, and starts at the first one that differs from the trial before. Tensors cross a cut in float32, which
holds every 16-bit value, so each layer rounds as it would in the whole. Fusion and placement may still differ at a
cut: what the search finds must be measured on the whole graph.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from engine.accuracy.baseline import Feed, Trial
from engine.control import Run
from engine.description import TensorInfo
from engine.errors import InvalidInput, TooLarge
from engine.ir.dtypes import FLOAT32, HALVES
from engine.ir.graph import Graph, Layer
from engine.runtime.plan import Plan

Promoted = Mapping[str, str]
"""By layer: the rung of the ladder that it is promoted to."""
Form = tuple[str | None, ...]

_FEWEST_LAYERS, _MOST_SEGMENTS = 16, 96
_FORMS_KEPT = 4
_MOST_BYTES_KEPT = 256 * 2**20


class Segment:
    def __init__(
        self, graph: Graph, live: Sequence[str], compile_: Callable[[Graph, Promoted], Plan]
    ) -> None:
        self.live = live
        """The tensors that are still needed after it."""
        self._names = [layer.name for layer in graph.all_layers]

        @lru_cache(_FORMS_KEPT)
        def plan(form: Form) -> Plan:
            return compile_(
                graph, {name: dtype for name, dtype in zip(self._names, form, strict=True) if dtype}
            )

        self.plan = plan

    def form(self, promoted: Promoted) -> Form:
        return tuple(map(promoted.get, self._names))


def cut(graph: Graph, compile_: Callable[[Graph, Promoted], Plan], *, whole: bool = False) -> list[Segment]:
    count = len(graph.layers)
    size = count if whole else max(_FEWEST_LAYERS, math.ceil(count / _MOST_SEGMENTS))
    ends = {*(info.name for info in graph.inputs), *graph.results}
    # A backend keeps packed weights by name, so no segment may coin a name that another one has.
    reserved = frozenset(graph.tensor_names())
    segments, live = [], set(graph.results) - graph.constants.keys()
    for start in reversed(range(0, count, size)):
        layers = graph.layers[start : start + size]
        part = replace(_part(graph, layers, live, ends), reserved=reserved)
        segments.append(Segment(part, sorted(live), compile_))
        live = live - set(part.results) | {info.name for info in part.inputs}
    return segments[::-1]


def _part(graph: Graph, layers: Sequence[Layer], live: set[str], ends: set[str]) -> Graph:
    written = dict.fromkeys(name for layer in layers for name in layer.outputs if name)
    read = dict.fromkeys(name for layer in layers for name in layer.inputs if name)
    inputs = [name for name in read if name not in written and name not in graph.constants]
    results = [name for name in written if name in live]
    types = {name: graph.types[name] for name in read | written}
    for name in (*inputs, *results):
        if types[name].dtype in HALVES and name not in ends:
            types[name] = replace(types[name], dtype=FLOAT32)

    def described(names: Sequence[str]) -> tuple[TensorInfo, ...]:
        return tuple(TensorInfo(name=name, dtype=types[name].dtype, shape=None) for name in names)

    return replace(
        graph,
        layers=tuple(layers),
        inputs=described(inputs),
        outputs=described(results),
        results=tuple(results),
        constants={name: graph.constants[name] for name in read if name in graph.constants},
        types=types,
    )


@dataclass(frozen=True)
class _Checkpoint:
    """The state of a trial after one segment."""

    form: Form
    values: list[dict[str, Any]]
    overflowed: bool
    bytes_so_far: int


class Trials:
    """Of one graph on one set of feeds."""

    def __init__(self, graph: Graph, segments: Sequence[Segment], feeds: Sequence[Feed]) -> None:
        self._graph = graph
        self._segments = segments
        self._checkpoints = [_Checkpoint((), [dict(feed) for feed in feeds], False, 0)]

    def run(self, promoted: Promoted) -> Trial:
        kept, state = self._checkpoints, self._checkpoints[0]
        for number, segment in enumerate(self._segments, 1):
            form = segment.form(promoted)
            if number < len(kept) and kept[number].form == form:
                state = kept[number]
                continue
            del kept[number:]
            run = Run()
            try:
                state = _advance(state, segment, form, run)
            except (InvalidInput, TooLarge) as error:
                return Trial([], state.overflowed or bool(run.overflows), str(error))
            if state.bytes_so_far <= _MOST_BYTES_KEPT:
                kept.append(state)
        results = list(zip(self._graph.outputs, self._graph.results, strict=True))
        answers = [
            {info.name: values.get(tensor, self._graph.constants.get(tensor)) for info, tensor in results}
            for values in state.values
        ]
        return Trial(answers, state.overflowed)


def _advance(state: _Checkpoint, segment: Segment, form: Form, run: Run) -> _Checkpoint:
    plan = segment.plan(form)
    made = [plan.run(values, run.next_request()) for values in state.values]
    size = sum(getattr(value, "nbytes", 0) for outputs in made for value in outputs.values())
    values = [
        {name: new[name] if name in new else old[name] for name in segment.live}
        for old, new in zip(state.values, made, strict=True)
    ]
    return _Checkpoint(form, values, state.overflowed or bool(run.overflows), state.bytes_so_far + size)
