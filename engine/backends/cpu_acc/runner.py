"""Hands a compiled partition to the native step loop."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import Any, TypeVar

import numpy as np

from engine.backends.base import Expected, Screened, Shortcut
from engine.backends.cpu_acc import _native
from engine.backends.cpu_acc.lanes import deal
from engine.control import Observer, Run, RunControl
from engine.errors import InvalidInput, TooLarge
from engine.ir.dtypes import Array, dtype_name, numpy_dtype
from engine.ir.operators.cached_attention import CACHE

_BITS = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
Result = TypeVar("Result")


class Runner:
    def __init__(self, program: Mapping[str, Any], threads: int) -> None:
        self._program = program
        self._threads = threads
        self._output_dtypes = [numpy_dtype(dtype) for _, dtype in program["outputs"]]
        self._fused = self._load(program, "fused")

    @cached_property
    def _separate(self) -> _native.Program:
        return self._load(self._program, "separate")

    @cached_property
    def _steps_by_layer(self) -> dict[str, Mapping[str, Any]]:
        """In bodies too."""
        programs = [self._program]
        for program in programs:
            programs += chain(*program["bodies"].values())
        return {step["layer"]: step for program in programs for step in program["separate"]}

    def __call__(self, inputs: Sequence[Array], run: Run) -> list[Array]:
        arrays = [_as_bits(array) for array in inputs]
        program, observer = (
            (self._separate, self._relay(run.observer)) if run.observer else (self._fused, None)
        )
        return self._typed(_call(lambda control: program.run(arrays, control, observer), run))

    def run_packed(self, requests: Sequence[Sequence[Array]], run: Run) -> list[list[Array]]:
        if run.observer or not (self._joins_rows or run.on_one_thread):
            return [self(inputs, run) for inputs in requests]
        # Token ids are [texts, tokens], and the vectors between partitions [texts, tokens, width].
        rows = [max((math.prod(array.shape[:2]) for array in inputs), default=1) for inputs in requests]
        lanes = deal(rows, 1 if run.on_one_thread else self._threads)
        given = [[list(map(_as_bits, requests[position])) for position in lane] for lane in lanes]
        results = _call(lambda control: self._fused.run_packed(given, run.on_one_thread, control), run)
        by_position = dict(zip(chain(*lanes), results, strict=True))
        return [self._typed(by_position[position]) for position in range(len(requests))]

    @cached_property
    def _joins_rows(self) -> bool:
        uses = [_native.RowUse[step["row_use"]] for step in self._program["fused"]]
        self._fused.set_row_uses(uses)
        return _native.RowUse.Leads in uses

    def _typed(self, outputs: Sequence[Array]) -> list[Array]:
        return [array.view(dtype) for array, dtype in zip(outputs, self._output_dtypes, strict=True)]

    def shortcut(self, inputs: Sequence[Expected], outputs: Sequence[Screened]) -> Shortcut | None:
        if any(given.dtype not in _native.DType.__members__ for given in inputs):
            return None
        native = self._fused.shortcut()
        for given in inputs:
            shape = None if given.shape is None else [-1 if size is None else size for size in given.shape]
            position = -1 if given.position is None else given.position
            native.add_input(
                given.name, numpy_dtype(given.dtype), _native.DType[given.dtype], shape, position
            )
        for output in outputs:
            dtype, screen = self._output_dtypes[output.position], _native.Screen[output.refuses]
            native.add_output(output.name, dtype, output.position, screen, output.first_column)

        def run(feed: object, control: RunControl | None) -> dict[str, Array] | None:
            if control is None:
                return native.run(feed, None)
            link = _native_control(control)
            with control.stopped_by(link.cancel):
                return native.run(feed, link)

        return run

    def _load(self, source: Mapping[str, Any], schedule: str) -> _native.Program:
        program = _native.Program(source["slot_count"], source["isa"], self._threads)
        for slot, array in source["constants"]:
            program.add_constant(slot, _native.DType[dtype_name(array.dtype)], _as_bits(array))
        caches = {step["inputs"][CACHE] for step in source[schedule] if step["op"] == "cached_attention"}
        for slot, dtype in source["inputs"]:
            program.add_input(slot, _native.DType[dtype], slot in caches)
        for slot, _ in source["outputs"]:
            program.add_output(slot)
        for step in source[schedule]:
            program.add_step(
                step["layer"],
                step["op"],
                step["inputs"],
                step["outputs"],
                step["releases"],
                _native.DType[step["dtype"]],
                step["integers"],
                step["numbers"],
            )
            for body in source["bodies"].get(step["layer"], ()):
                program.add_body_to_last_step(self._load(body, schedule))
            if "closes_group" in step:
                program.group_last_steps(*step["closes_group"])
        return program

    def _relay(self, observer: Observer) -> Callable[[str, float, list[Array]], None]:
        def relay(layer: str, ms: float, outputs: list[Array]) -> None:
            step = self._steps_by_layer[layer]
            arrays = (
                array.view(numpy_dtype(dtype)) for array, dtype in zip(outputs, step["dtypes"], strict=True)
            )
            observer(layer, ms, dict(zip(step["tensors"], arrays, strict=True)))

        return relay


def _call(native: Callable[[_native.Control], Result], run: Run) -> Result:
    control = _native_control(run.control)
    try:
        if run.control:
            with run.control.stopped_by(control.cancel):
                return native(control)
        return native(control)
    except _native.BadData as error:
        raise InvalidInput(str(error)) from None
    except _native.OverLimit as error:
        raise TooLarge(f"{error}.") from None
    finally:
        if control.overflowed_layer is not None:
            run.overflows.append(control.overflowed_layer)


def _native_control(control: RunControl | None) -> _native.Control:
    native = _native.Control()
    if control and control.max_bytes:
        native.max_bytes = control.max_bytes
    return native


def _as_bits(array: Array) -> Array:
    if not (array.flags.c_contiguous and array.flags.aligned):
        array = array.copy()
    return array.view(_BITS[array.itemsize])
