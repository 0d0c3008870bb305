"""Shortens each trip from floats to a model's own bytes and back, before other steps are fused.

It becomes one step, or part of the Add before it, or nothing where all of its readers round their data anyway.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from engine.backends.cpu_acc.steps import Step, grid_input
from engine.ir.formats.exact import OWN_FILTERS, OWN_SCHEME
from engine.ir.graph import Graph, Layer
from engine.ir.grids import Grid, grid_of

ADD_ON_GRIDS = "add_on_grids"


@dataclass(frozen=True)
class _Trip:
    there: Layer
    back: Layer
    grid: Grid


class Shortened:
    def __init__(self, layers: Sequence[Layer], steps: Mapping[str, Step], graph: Graph) -> None:
        self.steps = dict(steps)
        self.hosts: dict[str, Layer] = {}
        """For each layer that is gone, the one that does its work."""
        self.sum_grids: dict[str, Sequence[Grid]] = {}
        """For each Add that rounds: the grids of its terms, and of their sum."""
        self._written = graph
        self._changed: dict[str, Layer] = {}
        trips = [trip for layer in layers if (trip := self._trip(layer))]
        for trip in [trip for trip in trips if not self._join_add(trip)]:
            if not self._leave_to_readers(trip):
                self._make_one_step(trip)
        self.layers = self._kept(layers)
        self.graph = graph.with_layers(self._kept(graph.layers)) if trips else graph

    def _kept(self, layers: Sequence[Layer]) -> list[Layer]:
        return [self._changed.get(layer.name, layer) for layer in layers if layer.name not in self.hosts]

    def _private_producer(self, tensor: str, kind: str) -> Layer | None:
        layer = self._written.producers.get(tensor)
        is_ours = layer and layer.kind == kind and layer.name in self.steps
        return layer if is_ours and self._written.sole_reader(tensor) else None

    def _trip(self, back: Layer) -> _Trip | None:
        graph = self._written
        grid = grid_of(graph, back.outputs[0])
        if grid is None or not grid.source:
            return None
        there = graph.producers[back.inputs[0]]
        is_private = there.name in self.steps and all(
            graph.sole_reader(name) is back for name in there.outputs
        )
        return _Trip(there, back, grid) if is_private else None

    def _join_add(self, trip: _Trip) -> bool:
        relu = self._private_producer(trip.grid.source, "Relu")
        add = self._private_producer(relu.inputs[0] if relu else trip.grid.source, "Add")
        grids = [grid_of(self._written, name) for name in add.inputs] if add else []
        fixed = [grid for grid in (*grids, trip.grid) if grid and not grid.is_dynamic]
        if not add or len(fixed) < 3:
            return False
        self._changed[add.name] = replace(add, outputs=trip.back.outputs)
        self.steps[add.name] = Step(
            ADD_ON_GRIDS, [*add.inputs, grid_input(*fixed)], numbers={"floor": 0 if relu else -math.inf}
        )
        self.sum_grids[add.name] = fixed
        self.hosts |= {layer.name: add for layer in (relu, trip.there, trip.back) if layer}
        return True

    def _leave_to_readers(self, trip: _Trip) -> bool:
        result = trip.back.outputs[0]
        readers = self._written.readers(result)
        if self._written.is_result(result) or not (
            all(self._rounds(reader, result) for reader in readers) or self._is_repeated_after_a_pool(trip)
        ):
            return False
        for reader in readers:
            layer, step = self._changed.get(reader.name, reader), self.steps[reader.name]
            inputs = tuple(trip.grid.source if name == result else name for name in layer.inputs)
            self._changed[reader.name] = replace(layer, inputs=inputs)
            given = [trip.grid.source if name == result else name for name in step.inputs]
            self.steps[reader.name] = replace(step, inputs=given)
        self.hosts |= dict.fromkeys([trip.there.name, trip.back.name], readers[0])
        return True

    def _rounds(self, reader: Layer, tensor: str) -> bool:
        if reader.name not in self.steps:
            return False
        is_data = reader.weight_format in OWN_SCHEME and tensor not in reader.inputs[1:]
        return is_data or self.steps[reader.name].op == ADD_ON_GRIDS

    def _is_repeated_after_a_pool(self, trip: _Trip) -> bool:
        """Rounding keeps values in order, so it may wait for the largest. An integer Conv gives no NaN."""
        graph = self._written
        conv, pool = graph.producers.get(trip.grid.source), graph.sole_reader(trip.back.outputs[0])
        if not (conv and conv.weight_format == OWN_FILTERS.name and pool and pool.kind == "MaxPool"):
            return False
        there = graph.sole_reader(pool.outputs[0]) if pool.name in self.steps else None
        back = there and graph.sole_reader(there.outputs[0])
        again = back and back.name in self.steps and grid_of(graph, back.outputs[0])
        return again == replace(trip.grid, source=pool.outputs[0]) and not trip.grid.is_dynamic

    def _make_one_step(self, trip: _Trip) -> None:
        back, source = trip.back, trip.grid.source
        self._changed[back.name] = self.hosts[trip.there.name] = replace(back, inputs=(source,))
        self.steps[back.name] = Step("round_to_grid", [source, grid_input(trip.grid)])
