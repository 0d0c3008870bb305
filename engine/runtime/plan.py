"""Compiled partitions in order, and the loop that runs them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from engine.backends import backend_class, create_backends
from engine.backends.base import (
    Executable,
    Expected,
    JoinedTexts,
    Packing,
    Partition,
    Screened,
    Shortcut,
    Texts,
)
from engine.control import Run
from engine.description import LayerInfo, TensorInfo
from engine.ir.dtypes import Array
from engine.placement.selectors import CONVERTERS
from engine.runtime.alarms import Alarms
from engine.runtime.control_flow import ControlFlow
from engine.workers import Worker


@dataclass(frozen=True)
class Stage:
    partition: int
    backend: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    program: Any
    """What the backend compiled: JSON's types and arrays."""
    executable: Executable
    bodies: Mapping[str, "Plan"] = field(default_factory=dict)
    """For control flow that is stepped here, rather than run by the backend."""

    @cached_property
    def packing(self) -> Packing | None:
        return self.executable if isinstance(self.executable, Packing) else None

    @classmethod
    def stepping(
        cls, number: int, part: "Partition | Stage", program: Any, bodies: Mapping[str, "Plan"]
    ) -> Self:
        runs = {key: plan.run for key, plan in bodies.items()}
        executable = ControlFlow(program, runs, part.inputs, part.outputs)
        return cls(number, part.backend, part.inputs, part.outputs, program, executable, bodies)


Loader = Callable[[str, Any], Executable]
"""From a backend's id and its program."""


def stage_loader(threads: int) -> Loader:
    backends = create_backends()
    return lambda backend, program: backends[backend].load(program, threads)


class Plan:
    workers: Sequence[Worker] = ()
    """Those in which it runs, wholly or in part."""
    joined_texts: JoinedTexts | None = None

    def __init__(
        self,
        stages: Sequence[Stage],
        results: Mapping[str, str],
        constants: Mapping[str, Array],
        watched: Mapping[str, str],
        layers: list[LayerInfo],
    ) -> None:
        """`results` gives the tensor of each output; `constants` holds those that no layer computes.

        `watched` gives the layer of each tensor that is tested for NaN.
        """
        self._watched = watched
        self.layers = layers
        self._stages = stages
        self.results = results
        self._constants = constants
        self._computed = {tensor for stage in stages for tensor in stage.outputs} & set(results.values())
        last_use = {tensor: index for index, stage in enumerate(stages) for tensor in stage.inputs}
        kept = {*results.values(), *watched}
        self._releases = [
            [tensor for tensor in stage.inputs if last_use[tensor] == index and tensor not in kept]
            for index, stage in enumerate(stages)
        ]

    def run(self, feed: Mapping[str, Any], run: Run) -> dict[str, Any]:
        return self.run_each([feed], run)[0]

    @cached_property
    def packs(self) -> bool:
        return all(stage.packing for stage in self._stages)

    def run_each(
        self, feeds: Sequence[Mapping[str, Any]], run: Run, outputs: Sequence[str] | None = None
    ) -> list[dict[str, Any]]:
        """A stage at a time, so that its backend may pack the feeds. By default each gets all the `outputs`."""
        if not (self.joined_texts and outputs and run.observer is None):
            return self._run_stages(feeds, run, outputs)
        tensors = list(dict.fromkeys(self.results[name] for name in outputs))
        found = self.joined_texts.run(feeds, tensors, run)
        rest = iter(
            self._run_stages([feed for feed, own in zip(feeds, found, strict=True) if not own], run, outputs)
        )
        return [self._claimed(values, outputs) if values else next(rest) for values in found]

    def join_texts(self, texts: Texts) -> None:
        """From now on `run_each` gives named outputs by the backend's own way of joining texts, if it has one."""
        outputs = list(dict.fromkeys(self.results.values()))
        if len(self._stages) == 1 and {*outputs, *self._watched} <= set((stage := self._stages[0]).outputs):
            texts = replace(texts, outputs=outputs, watched=list(self._watched))
            self.joined_texts = backend_class(stage.backend).join_texts(stage.executable, texts)

    def _run_stages(
        self, feeds: Sequence[Mapping[str, Any]], run: Run, outputs: Sequence[str] | None
    ) -> list[dict[str, Any]]:
        tables = [{**self._constants, **feed} for feed in feeds]
        for stage, releases in zip(self._stages, self._releases, strict=True):
            requests = [[values[tensor] for tensor in stage.inputs] for values in tables]
            if (len(requests) > 1 or run.on_one_thread) and stage.packing:
                results = stage.packing.run_packed(requests, run)
            else:
                results = [stage.executable(inputs, run) for inputs in requests]
            for values, made in zip(tables, results, strict=True):
                values.update(zip(stage.outputs, made, strict=True))
                for tensor in releases:
                    del values[tensor]
        return [self._finish(values, run, outputs) for values in tables]

    def _finish(self, values: Mapping[str, Any], run: Run, outputs: Sequence[str] | None) -> dict[str, Any]:
        for tensor, layer in self._watched.items():
            if np.isnan(values[tensor]).any():
                run.nans.append(layer)
        return self._claimed(values, outputs)

    def _claimed(self, values: Mapping[str, Any], outputs: Sequence[str] | None) -> dict[str, Any]:
        """The caller owns what it gets, so a weight, its own input and a repeated output are copied."""
        results, unclaimed = {}, set(self._computed)
        for name in outputs or self.results:
            value = values[tensor := self.results[name]]
            results[name] = value if tensor in unclaimed or value is None else value.copy()
            unclaimed.discard(tensor)
        return results

    def shortcut(self, inputs: Sequence[TensorInfo], alarms: Alarms) -> Shortcut | None:
        """A quicker `run` for a plan of one stage. It declines whatever would raise an alarm."""
        if len(self._stages) != 1 or self._stages[0].bodies:
            return None
        [stage], products = self._stages, self.outputs_of_products()
        reads = {tensor: position for position, tensor in enumerate(stage.inputs)}
        writes = {tensor: position for position, tensor in enumerate(stage.outputs)}
        tensors = {*self.results.values(), *self._watched}
        if not (tensors <= writes.keys() and reads.keys() <= {info.name for info in inputs}):
            return None
        expected = [
            Expected(info.name, info.dtype, _fixed_sizes(info), reads.get(info.name)) for info in inputs
        ]
        results = [
            Screened(name, writes[tensor], alarms.refused_in(name), first_column=name in products)
            for name, tensor in self.results.items()
        ]
        watched = [
            Screened(None, writes[tensor], "nan")
            for tensor, layer in self._watched.items()
            if alarms.heeds_nan_from(layer)
        ]
        return backend_class(stage.backend).shortcut(stage.executable, expected, results + watched)

    def with_stages(self, change: Callable[[Stage], Stage], layers: list[LayerInfo] | None = None) -> "Plan":
        """Changes each backend's stage, in bodies too."""

        def changed(stage: Stage) -> Stage:
            bodies = {key: plan.with_stages(change) for key, plan in stage.bodies.items()}
            return Stage.stepping(stage.partition, stage, stage.program, bodies) if bodies else change(stage)

        stages = list(map(changed, self._stages))
        return Plan(stages, self.results, self._constants, self._watched, layers or self.layers)

    def outputs_of_products(self) -> set[str]:
        """The outputs that a FullyConnected with constant weights and bias makes, but for converting and copying."""
        producers = {tensor: layer for layer in self.layers for tensor in layer.outputs}

        def is_product(tensor: str) -> bool:
            layer = producers.get(tensor)
            if layer and layer.op in (*CONVERTERS, "MemCopy"):
                return is_product(layer.inputs[0])
            return bool(
                layer and layer.op == "FullyConnected" and producers.keys().isdisjoint(layer.inputs[1:])
            )

        return {name for name, tensor in self.results.items() if is_product(tensor)}

    def to_document(self) -> dict[str, Any]:
        return {
            "stages": [
                (stage.partition, stage.backend, stage.inputs, stage.outputs, stage.program)
                for stage in self._stages
            ],
            "bodies": [
                {key: plan.to_document() for key, plan in stage.bodies.items()} for stage in self._stages
            ],
            "results": list(self.results.items()),
            "constants": list(self._constants.items()),
            "watched": list(self._watched.items()),
        }

    @classmethod
    def from_document(cls, document: Mapping[str, Any], layers: list[LayerInfo], loader: Loader) -> Self:
        def load(fields: Sequence[Any], bodies: Mapping[str, Any]) -> Stage:
            number, backend, inputs, outputs, program = fields
            if not bodies:
                return Stage(number, backend, inputs, outputs, program, loader(backend, program))
            plans = {key: cls.from_document(body, [], loader) for key, body in bodies.items()}
            return Stage.stepping(number, Partition(backend, (), inputs, outputs), program, plans)

        stages = list(map(load, document["stages"], document["bodies"]))
        results, constants, watched = (dict(document[part]) for part in ("results", "constants", "watched"))
        return cls(stages, results, constants, watched, layers)


def _fixed_sizes(info: TensorInfo) -> list[int | None] | None:
    return None if info.shape is None else [size if isinstance(size, int) else None for size in info.shape]
