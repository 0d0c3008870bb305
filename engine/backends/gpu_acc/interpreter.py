"""Runs steps one after another. Nothing here waits for the device, unless it is told to be careful."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from engine.backends.gpu_acc.device import Device
from engine.backends.gpu_acc.faults import first_line, is_the_servers_fault
from engine.backends.gpu_acc.findings import Findings
from engine.backends.gpu_acc.kernels import KERNELS, Call
from engine.backends.gpu_acc.steps import DOWNLOAD, UPLOAD, Step
from engine.backends.gpu_acc.tensors import as_array, peak, torch_dtype
from engine.control import Run
from engine.errors import InvalidInput, TooLarge
from engine.ir import traits

_BAD_DATA = (ArithmeticError, IndexError, RuntimeError, TypeError, ValueError)


class Schedule:
    def __init__(self, steps: Sequence[Step], opset: int) -> None:
        self.opset = opset
        self.steps = steps
        self.uploads = {step.inputs[0] for step in steps if step.kind == UPLOAD}
        last_use = {name: step.layer for step in self.steps for name in (*step.inputs, *step.outputs)}
        self.releases = [
            [name for name in (*step.inputs, *step.outputs) if last_use[name] == step.layer]
            for step in self.steps
        ]


def check_size(nbytes: int, layer: str, run: Run) -> None:
    limit = run.control.max_bytes if run.control else None
    if limit and nbytes > limit:
        raise TooLarge(f'layer "{layer}": the run needs {nbytes} bytes, over its limit of {limit}.')


class Pass:
    """A plain run. It queues the tests for overflow and for bad indices, and `Findings` has their results.

    `host` and `copies` start with the inputs and the constants, and gain the sizes. A second pass over the same
    two computes and copies nothing on the host, which is what a capture requires.
    """

    def __init__(
        self,
        device: Device,
        weights: Mapping[str, torch.Tensor],
        host: dict[str, torch.Tensor],
        copies: dict[str, torch.Tensor],
        run: Run,
    ) -> None:
        self._device = device
        self._tensors = dict(weights)
        self._host = host
        self._copies = copies
        self._run = run
        self._shared: dict[Any, Any] = {}
        self._findings = Findings()

    def through(self, schedule: Schedule, outputs: Sequence[str]) -> Findings:
        with self._device.exact():
            for step, releases in zip(schedule.steps, schedule.releases, strict=True):
                if self._run.control:
                    self._run.control.raise_if_cancelled()
                try:
                    self._take(step, schedule.opset)
                except _BAD_DATA as error:
                    if is_the_servers_fault(error):
                        raise
                    raise InvalidInput(f'layer "{step.layer}": {first_line(error)}') from None
                for name in releases:
                    self._tensors.pop(name, None)
            self._findings.gather()
        self._findings.on_host = {name: self._host[name] for name in outputs if name in self._host}
        return self._findings

    def _take(self, step: Step, opset: int) -> Sequence[torch.Tensor]:
        source, target = step.inputs[0], step.outputs[0]
        if step.kind == UPLOAD:
            if source not in self._copies:
                self._copies[source] = self._device.upload(self._host[source])
            copy = self._tensors[target] = self._copies[source]
            self._inspect(step, [copy], lambda: [copy])
            return [copy]
        if step.kind == DOWNLOAD:
            self._findings.on_device[target] = self._tensors[source].contiguous()
            return [self._findings.on_device[target]]
        if step.on_host and target in self._host:
            return []

        call = Call(
            step.attributes,
            opset,
            torch_dtype(step.dtype),
            torch.device("cpu") if step.on_host else self._device.place,
            len(step.outputs),
            _require_now if step.on_host else self._require,
            lambda count: self._make_room(count, step),
            self._shared,
            self._device.add_norm,
        )
        arguments = [self._argument(step, slot, name) for slot, name in enumerate(step.inputs)]
        results = _computed(step, call, arguments)
        self._inspect(
            step, results, lambda: _computed(step, replace(call, dtype=torch.float32), _widened(arguments))
        )
        (self._host if step.on_host else self._tensors).update(zip(step.outputs, results, strict=True))
        return results

    def _argument(self, step: Step, slot: int, name: str) -> Any:
        if not name:
            return None
        if slot in step.values:
            return self._host[name].tolist()
        on_host = step.on_host and (step.kind not in traits.MEASURES or name in self._host)
        return (self._host if on_host else self._tensors)[name]

    def _make_room(self, count: int, step: Step) -> None:
        nbytes = count * torch_dtype(step.dtype).itemsize
        check_size(nbytes, step.layer, self._run)
        self._findings.largest = max(self._findings.largest, (nbytes, step.layer))

    def _require(self, values: torch.Tensor, bounds: range, complaint: str) -> None:
        if values.numel():
            self._findings.extremes += torch.aminmax(values.long())
            self._findings.bounds += [bounds, bounds]

    def _inspect(
        self, step: Step, results: Sequence[torch.Tensor], in_float32: Callable[[], Sequence[torch.Tensor]]
    ) -> None:
        for result in results if step.watched else ():
            if step.on_host:
                self._findings.overflowed_on_host |= not result.isfinite().all()
            elif result.numel():
                self._findings.sums.append(peak(result) if step.ceiling else result.sum(dtype=torch.float32))
                self._findings.watched.append(step)


class CarefulPass(Pass):
    """Waits for each layer. It names the one that overflows or meets a bad index, and serves an observer."""

    def _take(self, step: Step, opset: int) -> Sequence[torch.Tensor]:
        self._started = time.perf_counter()
        self._ms: float | None = None
        results = super()._take(step, opset)
        if observer := self._run.observer:
            if step.kind == DOWNLOAD:
                results = [self._device.download(results[0])]
            ms = self._time()
            arrays = (as_array(result.to("cpu", copy=True)) for result in results)
            observer(step.layer, ms, dict(zip(step.outputs, arrays, strict=True)))
        return results

    def _time(self) -> float:
        if self._ms is None:
            self._device.wait()
            self._ms = (time.perf_counter() - self._started) * 1e3
        return self._ms

    def _require(self, values: torch.Tensor, bounds: range, complaint: str) -> None:
        _require_now(values, bounds, complaint)

    def _inspect(
        self, step: Step, results: Sequence[torch.Tensor], in_float32: Callable[[], Sequence[torch.Tensor]]
    ) -> None:
        self._time()
        if step.narrows and not all(result.isfinite().all() for result in results):
            pairs = zip(results, in_float32(), strict=True)
            if any((wide.isfinite() & ~narrow.isfinite()).any() for narrow, wide in pairs):
                self._run.overflows.append(step.layer)


def computed_on_host(step: Step, opset: int, arguments: Sequence[Any]) -> list[torch.Tensor]:
    dtype, place = torch_dtype(step.dtype), torch.device("cpu")
    call = Call(step.attributes, opset, dtype, place, len(step.outputs), _require_now, lambda count: None, {})
    return _computed(step, call, arguments)


def _computed(step: Step, call: Call, arguments: Sequence[Any]) -> list[torch.Tensor]:
    results = KERNELS[step.kind](call, *arguments)
    results = [results] if isinstance(results, torch.Tensor) else results
    call.make_room(max(result.numel() for result in results))
    return [result.to(call.dtype) for result in results]


def _widened(arguments: Sequence[Any]) -> list[Any]:
    return [
        value.float() if isinstance(value, torch.Tensor) and value.is_floating_point() else value
        for value in arguments
    ]


def _require_now(values: torch.Tensor, bounds: range, complaint: str) -> None:
    for extreme in map(int, torch.aminmax(values.long())) if values.numel() else ():
        if extreme not in bounds:
            raise ValueError(complaint.format(extreme))
