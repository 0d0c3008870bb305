"""Runs an If, a Loop or a Scan whose bodies are plans of their own."""

import contextlib
import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from engine.control import Run, string_sizes
from engine.errors import InvalidInput, TooLarge
from engine.ir import dtypes
from engine.ir.control_flow import BODY, branch_for, carried_count, empty_stacks
from engine.ir.dtypes import Array
from engine.ir.graph import Graph, Layer

Body = Callable[[Mapping[str, Any], Run], Mapping[str, Any]]
"""From its inputs by name to its outputs, in order."""
_Call = Callable[[str, Sequence[Any]], list[Any]]

_BYTES_PER_ARRAY = 128


def write_program(layer: Layer, graph: Graph) -> dict[str, Any]:
    """Everything but the bodies' plans."""
    body = next(iter(layer.bodies.values()))
    return {
        "layer": layer.name,
        "kind": layer.kind,
        "attributes": {key: value for key, value in layer.attributes.items() if isinstance(value, list)},
        "inputs": layer.inputs,
        "outputs": layer.outputs,
        "constants": [(name, graph.constants[name]) for name in layer.inputs if name in graph.constants],
        "captures": len(layer.captures),
        "carried": carried_count(layer),
        "formals": {key: [info.name for info in each.inputs] for key, each in layer.bodies.items()},
        "counter_shapes": [info.shape for info in body.inputs[:2]] if layer.kind == "Loop" else None,
        "empty": empty_stacks(layer),
    }


class ControlFlow:
    """An executable, like a backend's. Its own time leaves out what its bodies took."""

    def __init__(
        self,
        program: Mapping[str, Any],
        bodies: Mapping[str, Body],
        inputs: Sequence[str],
        outputs: Sequence[str],
    ) -> None:
        self._program, self._bodies = program, bodies
        self._inputs, self._outputs = inputs, outputs
        self._constants = {"": None, **dict(program["constants"])}
        self._step = {"If": self._if, "Loop": self._loop, "Scan": self._scan}[program["kind"]]

    def __call__(self, inputs: Sequence[Any], run: Run) -> list[Any]:
        started, inside = time.perf_counter(), 0.0
        values = self._constants | dict(zip(self._inputs, inputs, strict=True))
        given = [values[name] for name in self._program["inputs"]]
        own = len(given) - self._program["captures"]

        def call(key: str, formals: Sequence[Any]) -> list[Any]:
            nonlocal inside
            if run.control:
                run.control.raise_if_cancelled()
            entered = time.perf_counter()
            feed = dict(zip(self._program["formals"][key], (*formals, *given[own:]), strict=True))
            results = list(self._bodies[key](feed, run).values())
            inside += time.perf_counter() - entered
            return results

        results = dict(zip(self._program["outputs"], self._step(given[:own], call, run), strict=True))
        if run.observer:
            results.pop("", None)
            run.observer(self._program["layer"], (time.perf_counter() - started - inside) * 1e3, results)
        return [results[name] for name in self._outputs]

    def _if(self, given: Sequence[Any], call: _Call, run: Run) -> list[Any]:
        return call(branch_for(self._single(given[0], "condition")), ())

    def _loop(self, given: Sequence[Any], call: _Call, run: Run) -> list[Any]:
        count, condition = (*given, None, None)[:2]
        (count_shape, condition_shape), stacks = self._program["counter_shapes"], self._stacks(run)
        goes_on = condition is None or self._single(condition, "condition").item()
        state = [value.copy() for value in given[2:]]  # With no trips, these are the outputs.
        for trip in itertools.count() if count is None else range(self._single(count, "count").item()):
            if not goes_on:
                break
            counters = np.full(count_shape, trip, np.int64), np.ones(condition_shape, bool)
            condition, *results = call(BODY, (*counters, *state))
            goes_on, state = self._single(condition, "condition").item(), results[: len(state)]
            stacks.append(results[len(state) :])
        return state + stacks.stacked()

    def _scan(self, given: Sequence[Any], call: _Call, run: Run) -> list[Any]:
        carried, stacks = self._program["carried"], self._stacks(run)
        state = [value.copy() for value in given[:carried]]
        scanned = [
            np.ascontiguousarray(np.moveaxis(value, axis, 0)[:: -1 if backwards else 1])
            for value, axis, backwards in self._with_axes(given[carried:], "input")
        ]
        if len(lengths := {len(value) for value in scanned}) > 1:
            raise self._invalid(f"its inputs have the lengths {sorted(lengths)} along the axes that it scans")
        if not len(scanned[0]):  # Only the body knows the other sizes of what it would give.
            with contextlib.suppress(InvalidInput):
                nothing = (np.zeros(value.shape[1:], value.dtype) for value in scanned)
                stacks.shape_like(call(BODY, (*state, *nothing))[carried:])
        for trip in range(len(scanned[0])):
            results = call(BODY, (*state, *(value[trip, ...] for value in scanned)))
            state = results[:carried]
            stacks.append(results[carried:])
        return state + [
            np.ascontiguousarray(np.moveaxis(value[:: -1 if backwards else 1], 0, axis))
            for value, axis, backwards in self._with_axes(stacks.stacked(), "output")
        ]

    def _with_axes(self, values: Sequence[Array], side: str) -> list[tuple[Array, int, int]]:
        axes, directions = (
            self._program["attributes"].get(f"scan_{side}_{name}", [0] * len(values))
            for name in ("axes", "directions")
        )
        for value, axis in zip(values, axes, strict=True):
            if not -value.ndim <= axis < value.ndim:
                raise self._invalid(f"an {side} of shape {list(value.shape)} has no axis {axis}")
        return list(zip(values, axes, directions, strict=True))

    def _stacks(self, run: Run) -> "_Stacks":
        return _Stacks(
            self._program["layer"], self._program["empty"], run.control.max_bytes if run.control else None
        )

    def _single(self, value: Array, role: str) -> Array:
        if value.size != 1:
            raise self._invalid(f"its {role} has {value.size} values, and must have one")
        return value

    def _invalid(self, fault: str) -> InvalidInput:
        return InvalidInput(f'layer "{self._program["layer"]}": {fault}')


class _Stacks:
    """The outputs that gain one entry with each trip."""

    def __init__(self, layer: str, empty: Sequence[tuple[str, Sequence[int]]], max_bytes: int | None) -> None:
        self._layer, self._empty = layer, empty
        self._entries: list[list[Array]] = [[] for _ in empty]
        self._bytes_left = max_bytes

    def shape_like(self, values: Sequence[Array]) -> None:
        self._empty = [(dtype, value.shape) for (dtype, _), value in zip(self._empty, values, strict=True)]

    def append(self, values: Sequence[Array]) -> None:
        for entries, value in zip(self._entries, values, strict=True):
            if entries and entries[0].shape != value.shape:
                shapes = f"{list(entries[0].shape)} and then {list(value.shape)}"
                raise InvalidInput(
                    f'layer "{self._layer}": its trips give the shapes {shapes}, which cannot be stacked'
                )
            entries.append(value)
            if self._bytes_left is not None:
                self._bytes_left -= 2 * value.nbytes + _BYTES_PER_ARRAY  # Stacking copies it.
                self._bytes_left -= int(string_sizes(value).sum()) if value.dtype == object else 0
                if self._bytes_left < 0:
                    raise TooLarge(f'layer "{self._layer}": the run needs more memory than its limit allows.')

    def stacked(self) -> list[Array]:
        return [
            np.stack(entries) if entries else np.zeros((0, *shape), dtypes.numpy_dtype(dtype))
            for entries, (dtype, shape) in zip(self._entries, self._empty, strict=True)
        ]
