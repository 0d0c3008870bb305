"""From a lowered graph to a plan that runs: assign, tidy converters, partition, compile."""

import copy
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Self

from engine.backends import backend_ids
from engine.backends.base import BackendFailed, Partition
from engine.errors import BuildFailed, UnsupportedLayer
from engine.ir.control_flow import flattened
from engine.ir.graph import Graph, Layer
from engine.ir.precision import Lowering, in_float32
from engine.onnx_io.bodies import close_bodies
from engine.options import Placement
from engine.passes.converters import ConstantCache, insert_converters
from engine.passes.lower import keep_in_float32, lower
from engine.placement.assign import Policy, assign, assign_converters
from engine.placement.partition import partition
from engine.placement.small_partitions import find_small_partitions
from engine.runtime.control_flow import write_program
from engine.runtime.plan import Plan, Stage
from engine.runtime.reach import nan_sources
from engine.runtime.report import describe_stepped, describe_whole


@dataclass(frozen=True)
class Build:
    placed: Graph
    """Each layer with its backend and dtypes, and the model's own constants."""
    final: Graph
    """With converters, and with constants as they are stored."""
    plan: Plan
    warnings: list[str]


class Compiler:
    """Serves one model. Its trials share converted and packed weights."""

    def __init__(self, policy: Policy, threads: int) -> None:
        self._policy = policy
        self.threads = threads
        self._constants: ConstantCache = {}
        self._barred: dict[str, dict[str, str]] = defaultdict(dict)
        self._barred |= {name: dict(reasons) for name, reasons in policy.barred.items()}

    def varied(self, pins: Mapping[str, str], *, may_move: bool = True) -> Self:
        """With more pins, or without moving small partitions. It shares this one's weights and bars."""
        other, policy = copy.copy(self), self._policy
        other._policy = replace(
            policy, pins={**policy.pins, **pins}, may_move_for_speed=may_move and policy.may_move_for_speed
        )
        return other

    def bar(self, layer: Layer, graph: Graph, reason: str) -> bool:
        """Keeps a placed layer off its backend in later builds, if another preference would take it."""
        others = set(self._policy.preferences) - {layer.backend, *self._barred.get(layer.name, ())}
        if all(self._policy.backends[name].refusal(in_float32(layer), graph) for name in others):
            return False
        self._barred[layer.name][layer.backend] = reason
        return True

    def build(self, lowered: Graph) -> Build:
        exclusions = copy.deepcopy(self._barred)
        warnings: list[str] = []
        while True:
            try:
                placed = self._place(lowered, exclusions)
                final = assign_converters(
                    insert_converters(placed, self._constants), self._policy, exclusions
                )
                plan = self._compile(final, nan_sources(flattened(final)), itertools.count())
                return Build(placed, final, plan, warnings)
            except _CompileFailed as failure:
                backend, layers = failure.partition.backend, failure.partition.layers
                warnings.append(
                    f'{backend} failed to compile the partition that starts at "{layers[0].name}", '
                    f"so its layers were placed again: {failure}"
                )
                for layer in layers:
                    exclusions[layer.name][backend] = "it failed to compile this layer's partition"
            except UnsupportedLayer as error:
                if warnings:
                    raise BuildFailed(f"{warnings[-1]}. After that, {error}") from error
                raise

    def _place(self, lowered: Graph, exclusions: dict[str, dict[str, str]]) -> Graph:
        moved: dict[str, dict[str, str]] = {}
        while True:
            placed = assign(lowered, self._policy, {**moved, **exclusions})
            found = find_small_partitions(placed, self._policy)
            small = {name: why for name, why in found.items() if name not in exclusions}
            if not small:
                return placed
            moved |= {name: moved.get(name, {}) | why for name, why in small.items()}

    def _compile(self, graph: Graph, suspects: Mapping[str, str], numbers: Iterator[int]) -> Plan:
        """`suspects` are the tensors to watch for NaN, in any body. `numbers` are for the partitions."""
        results = {info.name: tensor for info, tensor in zip(graph.outputs, graph.results, strict=True)}
        constants = {tensor: graph.constants[tensor] for tensor in graph.results if tensor in graph.constants}
        own = (*(info.name for info in graph.inputs), *graph.producers)
        watched = {tensor: suspects[tensor] for tensor in own if tensor in suspects}
        opened = {layer.name: layer for layer in graph.layers if layer.bodies}
        graph = replace(
            self._closed(graph, suspects) if opened else graph, results=(*graph.results, *watched)
        )
        stages, layers = [], []
        for part in partition(graph):
            number, first = next(numbers), part.layers[0]
            if first.is_stepped:
                plans = {key: self._compile(body, suspects, numbers) for key, body in first.bodies.items()}
                stages.append(Stage.stepping(number, part, write_program(first, graph), plans))
                layers += describe_stepped(
                    first, graph, number, {key: plan.layers for key, plan in plans.items()}
                )
                continue
            backend = self._policy.backends[part.backend]
            try:
                compiled = backend.compile(part, graph)
                executable = backend.load(compiled.program, self.threads)
            except (BackendFailed, MemoryError):
                raise
            except Exception as error:
                raise _CompileFailed(part, error) from error
            stages.append(
                Stage(number, part.backend, part.inputs, part.outputs, compiled.program, executable)
            )
            for layer in compiled.layers or part.layers:
                layers += describe_whole(opened.get(layer.name, layer), graph, compiled.kernels, number)
        return Plan(stages, results, constants, watched, layers)

    def _closed(self, graph: Graph, suspects: Mapping[str, str]) -> Graph:
        """With control flow in the form in which its backend takes it whole. The rest is stepped."""

        def is_whole(layer: Layer) -> bool:  # Only the plan can watch a tensor inside a body.
            inside = (name for body in layer.bodies.values() for each in body.graphs() for name in each.types)
            return not layer.is_stepped and not any(
                name in suspects for name in set(inside) - set(layer.captures)
            )

        left_open = {
            layer
            for layer in graph.layers
            if layer.bodies and self._policy.backends[layer.backend].compiles_bodies
        }
        compiled = {  # A converter inside may have gone elsewhere.
            layer
            for layer in left_open
            if is_whole(layer) and all(each.backend == layer.backend for each, _ in layer.inner_layers())
        }
        closed = close_bodies(graph, lambda layer: layer not in left_open and is_whole(layer))
        refused = {
            before
            for before, after in zip(graph.layers, closed.layers, strict=True)
            if before is not after and self._policy.backends[after.backend].refusal(after, closed)
        }
        if refused:
            closed = close_bodies(graph, lambda layer: layer not in refused | left_open and is_whole(layer))
        return closed.with_layers(
            replace(each, is_stepped=True) if each.bodies and each not in compiled else each
            for each in closed.layers
        )


class _CompileFailed(Exception):
    def __init__(self, failed: Partition, cause: Exception) -> None:
        super().__init__(str(cause).strip().rstrip(".")[:300])
        self.partition = failed


def float32_plan(placed: Graph, placement: Placement, threads: int) -> Plan:
    """The network that answers after an overflow. Each layer stays on its backend if it can."""
    policy = Policy.of(placement, {layer.name: layer.backend for layer in placed.all_layers})
    unplaced = placed.map_layers(lambda layer, _: replace(layer, backend="", fell_back=False))
    reason = "lowered precision failed on this request"
    graph = keep_in_float32(unplaced, {layer.name: reason for layer in placed.all_layers})
    return Compiler(policy, threads).build(graph).plan


def reference_build(
    source: Graph, threads: int, reason: str = "", pins: Mapping[str, str] | None = None
) -> Build:
    """The model as its author wrote it, on the reference backends."""
    policy = Policy.of(Placement(backend_ids(lambda backend: backend.is_reference)), pins or {})
    graph = lower(source.pruned(), Lowering())
    explained = (replace(in_float32(layer), reasons=(reason,)) for layer in graph.layers)
    return Compiler(policy, threads).build(graph.with_layers(explained))
