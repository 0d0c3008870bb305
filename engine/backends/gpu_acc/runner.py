"""A compiled partition on its device: run plainly at first, then recorded for each shape that comes again."""

import logging
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from engine.backends.base import Feed
from engine.backends.gpu_acc.device import Device
from engine.backends.gpu_acc.discovery import MEMORY_VARIABLE
from engine.backends.gpu_acc.faults import DeviceFailed, first_line, is_out_of_memory
from engine.backends.gpu_acc.findings import Findings
from engine.backends.gpu_acc.interpreter import CarefulPass, Pass, Schedule, check_size
from engine.backends.gpu_acc.recordings import Key, Recording
from engine.backends.gpu_acc.steps import Step
from engine.backends.gpu_acc.tensors import filled, from_array, torch_dtype
from engine.backends.gpu_acc.weights import Uploaded, Weights
from engine.control import Run
from engine.errors import InvalidInput, TooLarge
from engine.ir.dtypes import Array

log = logging.getLogger(__name__)

Tensors = dict[str, torch.Tensor]
Attempt = Callable[[Tensors], Tensors | None]


class Runner:
    def __init__(self, program: Mapping[str, Any], device: Device, uploaded: Uploaded) -> None:
        self._device = device
        self._inputs, self._outputs = program["inputs"], program["outputs"]
        self._fused, self._wary, self._separate = (
            Schedule([Step(**step) for step in program[name]], program["opset"])
            for name in ("fused", "wary", "separate")
        )
        self.steps, self.opset = self._wary.steps, self._wary.opset
        self.constants = {
            name: array for name, array, *_ in (*program["host_constants"], *program["device_constants"])
        }
        for name, whole, axis, start, size in program["views"]:
            self.constants[name] = self.constants[whole][
                (slice(None),) * axis + (slice(start, start + size),)
            ]
        self.read_on_host = {name for step in self._fused.steps for name in step.host_inputs}
        self._constants = {name: from_array(array) for name, array in program["host_constants"]}
        self._weights = Weights(program["device_constants"], program["views"], uploaded)
        weakref.finalize(self, device.retire, self._weights).atexit = False
        advice = f"Lower its precision, or raise {MEMORY_VARIABLE}"
        with _explained(f"this network's weights. {advice}"), device.turn():
            device.with_room(self._weights, device.wait)

    def __call__(self, inputs: Sequence[Array], run: Run) -> list[Array]:
        outputs = self.answer(dict(zip(self._inputs, inputs, strict=True)), run)
        return [outputs[name] for name in self._outputs]

    def answer(self, feed: Feed, run: Run) -> dict[str, Array]:
        given = {name: feed[name] for name in self._inputs}
        # Sizes are worked out as a run is recorded, so any input that gives one is part of the key.
        key = tuple(
            (array.shape, name in self.read_on_host and array.tobytes()) for name, array in given.items()
        )

        def plainly(staged: Tensors) -> Tensors | None:
            return None if run.observer else self._plainly(self._fused, key, staged, self._constants, run)

        outputs = self._on_device(given, run, plainly, lambda staged: self._carefully(staged, run))
        assert outputs is not None
        return outputs

    def run_schedule(
        self, schedule: Schedule, key: Hashable, given: Feed, constants: Tensors, run: Run
    ) -> dict[str, Array] | None:
        """Other steps, on this partition's weights. `key` tells apart the runs that cannot share a recording."""
        constants = self._constants | constants
        return self._on_device(
            given, run, lambda staged: self._plainly(schedule, key, staged, constants, run)
        )

    def _on_device(self, given: Feed, run: Run, *attempts: Attempt) -> dict[str, Array] | None:
        """The outputs of the first attempt that gives any."""
        try:
            with _explained("this request. Send a smaller one"):
                return self._first_answer(self._staged(given, run), run, attempts)
        finally:
            self._device.trim_staging()

    def _first_answer(
        self, staged: Tensors, run: Run, attempts: Sequence[Attempt]
    ) -> dict[str, Array] | None:
        device = self._device
        with device.turn(run.control):
            tried = (device.with_room(self._weights, partial(attempt, staged)) for attempt in attempts)
            outputs = next((found for found in tried if found is not None), None)
        return None if outputs is None else {name: device.handed_over(each) for name, each in outputs.items()}

    def _staged(self, given: Feed, run: Run) -> Tensors:
        """Copying to the staging buffers takes no turn, and so overlaps the runs of others."""
        try:
            return {
                name: filled(self._device.staging(array.shape, torch_dtype(array.dtype)), array)
                for name, array in given.items()
            }
        except RuntimeError:
            with self._device.turn(run.control):  # A turn that fails finds out whether the device is lost.
                raise

    def _plainly(
        self, schedule: Schedule, shapes: Hashable, staged: Tensors, constants: Tensors, run: Run
    ) -> Tensors | None:
        """None if something may have overflowed, or an index was out of range."""
        key = (self._weights, shapes, schedule)
        if recording := self._device.recordings.find(key):
            return self._replay(recording, staged, run)
        host, copies = constants | staged, Tensors()
        outputs = self._fetch(
            Pass(self._device, self._weights.tensors, host, copies, run).through(schedule, self._outputs)
        )
        # That pass has made the libraries choose their kernels on this thread, which they cannot do in a capture.
        if outputs is not None and self._device.recordings.is_due(key):
            self._record(schedule, key, host, copies)
        return outputs

    def _carefully(self, staged: Tensors, run: Run) -> Tensors:
        careful = CarefulPass(self._device, self._weights.tensors, self._constants | staged, {}, run)
        outputs = self._fetch(careful.through(self._separate, self._outputs))
        assert outputs is not None
        return outputs

    def _replay(self, recording: Recording, staged: Tensors, run: Run) -> Tensors | None:
        if run.control:
            run.control.raise_if_cancelled()
        check_size(*recording.findings.largest, run)
        # One call, since after each the idle device would wait for this thread to get Python's lock back.
        if names := staged.keys() & recording.copies.keys():
            targets, sources = ([side[name] for name in names] for side in (recording.copies, staged))
            torch._foreach_copy_(targets, sources, non_blocking=True)
        assert recording.replay is not None
        recording.replay()
        return self._fetch(recording.findings)

    def _record(self, schedule: Schedule, key: Key, host: Tensors, copies: Tensors) -> None:
        """The request has its answer already, so a failure here costs only speed."""
        device = self._device

        def work() -> Findings:
            torch.zeros(1, device=device.place)  # A partition of views has no kernel, and a graph needs one.
            return Pass(device, self._weights.tensors, host, copies, Run()).through(schedule, self._outputs)

        captured = None
        try:
            captured = device.capture(work)
        except (RuntimeError, InvalidInput) as error:
            log.warning("a run could not be recorded as a CUDA graph: %s", first_line(error))
        if captured is None:  # Outside the handler, whose traceback holds the capture's tensors.
            device.recordings.put_off(key)
            device.release_memory()
            return
        replay, findings, nbytes = captured
        # Those could be views of this request's staging buffers.
        findings = replace(
            findings, on_host={name: value.clone() for name, value in findings.on_host.items()}
        )
        recording = Recording(replay, copies, findings, nbytes + sum(copy.nbytes for copy in copies.values()))
        if device.recordings.add(key, recording):
            device.release_memory()

    def _fetch(self, findings: Findings) -> Tensors | None:
        outputs = {name: self._device.download(tensor) for name, tensor in findings.on_device.items()}
        tests = [list(map(self._device.download, each)) for each in (findings.sums, findings.extremes)]
        self._device.wait()
        sums, extremes = (each[0].tolist() if each else () for each in tests)
        if findings.is_alarming(sums, extremes):
            return None
        if findings.is_over_a_ceiling(sums):
            if self._fused is not self._wary:  # This network's values are larger than most.
                self._fused = self._wary
                self._device.recordings.clear(self._weights)
            return None
        # Those could be constants, or a recording's.
        return outputs | {name: value.clone() for name, value in findings.on_host.items()}


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise TooLarge(f"the GPU has too little free memory for {what}.") from None
        raise DeviceFailed(f"the GPU failed: {first_line(error)}.") from error
