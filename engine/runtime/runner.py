"""Runs a plan on tensors, and runs it again in float32 if lowering has spoilt the answer."""

import contextlib
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

from engine.backends import backend_class
from engine.control import Run, RunControl
from engine.description import Description, LayerInfo
from engine.errors import DamagedNetwork, EngineError, InvalidInput, OutOfResources, TooLarge, did_you_mean
from engine.options import Options
from engine.runtime.alarms import Alarms, are_finite_alike
from engine.runtime.feeds import check_feed, conflicting_dimensions, tensor_names
from engine.runtime.isolation import isolate_stages
from engine.runtime.measurements import LayerMeasurement, Measurer
from engine.runtime.plan import Plan

Feed = Mapping[str, Any]

_THREADS_OF_A_SMALL_RUN = 4


@dataclass(frozen=True)
class RunResult:
    outputs: dict[str, Any]
    layers: list[LayerInfo]
    """What ran: the network's own list, unless the request was run again in float32."""
    measurements: dict[str, LayerMeasurement]
    warnings: list[str]
    overflowed: bool
    """Whether lowering spoilt the run, by an overflow, a NaN or an invalid index."""


def uses_a_device(layers: Sequence[LayerInfo]) -> bool:
    return any(backend_class(layer.backend).may_wait for layer in layers)


class Runner:
    """Safe to use from several threads."""

    def __init__(
        self,
        description: Description,
        plan: Plan,
        alarms: Alarms,
        threads: int,
        compile_float32: Callable[[], Plan],
        complete: Callable[[Feed], dict[str, Any]] | None = None,
    ) -> None:
        """`complete` is for a plan that has more inputs and outputs than its description shows. It adds the inputs."""
        self.description = description
        self.options = Options(**description.options)
        self.layers = plan.layers
        self.may_wait = uses_a_device(plan.layers)
        """Whether a run, however short, may have to wait for a device."""
        self._alarms = alarms
        self._plan = plan
        self._products = plan.outputs_of_products()
        self._complete = complete
        shortcut = None if complete else plan.shortcut(description.inputs, alarms)
        self._shortcut = shortcut or (lambda feed, control: None)
        self._compile_float32 = compile_float32
        self._float32: Plan | None = None
        self._float32_lock = threading.Lock()
        self._threads = threads
        self._limited: WeakKeyDictionary[Plan, Plan | None] = WeakKeyDictionary()

    @property
    def packs(self) -> bool:
        """Whether requests of any lengths share all of their products."""
        return self._plan.packs

    @property
    def runs_at_once(self) -> int:
        """How many runs side by side keep its hardware busy."""
        if self.may_wait:
            return 2  # One is prepared while the other has the device.
        return max(self._threads // _THREADS_OF_A_SMALL_RUN, 1) if self.packs else 1

    @property
    def has_workers(self) -> bool:
        return bool(self._plan.workers)

    @property
    def memory_bytes(self) -> int:
        summary = self.description.summary
        weights = summary.weight_bytes_after + (summary.weight_bytes_before if self._float32 else 0)
        plans = filter(None, (self._plan, self._float32))
        return weights + sum(worker.memory_bytes for plan in plans for worker in plan.workers)

    def check_inputs(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        return check_feed(self.description.inputs, feed)

    def run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        return self._shortcut(feed, None) or self._check_and_execute(feed).outputs

    def execute(
        self,
        feed: Mapping[str, Any],
        *,
        outputs: Sequence[str] | None = None,
        profile: bool = False,
        debug: bool = False,
        control: RunControl | None = None,
        rerun: bool = True,
    ) -> RunResult:
        """`run`, with what ran. Without `rerun`, a spoilt run is flagged and its outputs must not be trusted."""
        if not (profile or debug) and (results := self._shortcut(feed, control)):
            wanted = None if outputs is None else self._output_tensors(outputs)
            return RunResult(_chosen(results, wanted), self.layers, {}, [], overflowed=False)
        return self._check_and_execute(
            feed, outputs, profile=profile, debug=debug, control=control, rerun=rerun
        )

    def _check_and_execute(
        self,
        feed: Mapping[str, Any],
        outputs: Sequence[str] | None = None,
        *,
        profile: bool = False,
        debug: bool = False,
        control: RunControl | None = None,
        rerun: bool = True,
    ) -> RunResult:
        feed = self.check_inputs(feed)
        wanted = None if outputs is None else self._output_tensors(outputs)
        if self._complete:
            feed = self._complete(feed)
            wanted = {info.name: info.name for info in self.description.outputs} if wanted is None else wanted
        result = self._execute(feed, wanted, control, rerun, profile=profile, debug=debug)
        for layer in result.layers if profile or debug else ():
            if layer.parent:  # Its branch was not taken, or its parent's time includes its own.
                result.measurements.setdefault(layer.name, LayerMeasurement(0.0))
        return result

    def execute_each(
        self,
        feeds: Sequence[Feed],
        outputs: Sequence[str],
        *,
        control: RunControl | None = None,
        rerun: bool = True,
        on_one_thread: bool = False,
    ) -> RunResult:
        """One run for checked feeds of any shapes. Each output is a list, with what each feed gets alone.

        If the network `packs`, runs that are `on_one_thread` side by side get the most from its threads.
        """
        run = Run(control, on_one_thread=on_one_thread)
        with contextlib.suppress(InvalidInput, TooLarge, MemoryError):
            each = self._within_limit(self._plan, run).run_each(feeds, run, outputs)
            found = {name: [results[name] for results in each] for name in outputs}
            if not (self._alarms.inside(run) or self._alarms.in_outputs(found, ())):
                return RunResult(found, self.layers, {}, [], overflowed=False)

        # One at a time, so that only the feed at fault is run in float32.
        alone = [self._execute(feed, {name: name for name in outputs}, control, rerun) for feed in feeds]
        spoilt = next((result for result in alone if result.overflowed), alone[0])
        return replace(
            spoilt, outputs={name: [result.outputs.get(name) for result in alone] for name in outputs}
        )

    def _execute(
        self,
        feed: Mapping[str, Any],
        wanted: Mapping[str, str] | None,
        control: RunControl | None,
        rerun: bool,
        *,
        profile: bool = False,
        debug: bool = False,
    ) -> RunResult:
        measurer = Measurer(takes_ranges=debug)
        measurements, run = measurer.found, Run(control, measurer if profile or debug else None)
        try:
            results = self._run(self._plan, feed, run)
            alarm = self._alarms.inside(run) or self._alarms.in_outputs(results, self._products)
        except InvalidInput:
            results, alarm = {}, self._alarms.inside(run)
            if not (self.options.guard and (alarm or self._alarms.steers_by_rounded_values)):
                raise
            alarm = alarm or "an index or a size was not valid in lowered precision"
        if alarm is None:
            return RunResult(_chosen(results, wanted), self.layers, measurements, [], overflowed=False)
        if not (rerun and self.options.guard):
            warnings = [f"{alarm}, so the outputs may be wrong."]
            return RunResult(_chosen(results, wanted), self.layers, measurements, warnings, overflowed=True)

        lowered = RunResult(_chosen(results, wanted), self.layers, dict(measurements), [], overflowed=False)
        measurements.clear()
        plan, again = self._float32_plan(), Run(control, run.observer)
        exact = self._run(plan, feed, again)
        if results and not self._alarms.inside(run) and are_finite_alike(results, exact):
            return lowered  # The model itself gives these values, so lowering did no harm.
        warnings = [f"{alarm}, so this request was run again in float32."]
        warnings += [
            f'the model\'s own 16-bit tensor still overflows, in "{name}".' for name in again.overflows[:1]
        ]
        return RunResult(_chosen(exact, wanted), plan.layers, measurements, warnings, overflowed=True)

    def release_float32(self) -> None:
        """Frees the network that answers after an overflow. It is compiled again on next need."""
        self._float32 = None

    def release_suspects(self) -> None:
        """Ends the idle workers that took runs whose control `is_suspect`."""
        for worker in self._plan.workers:
            worker.release_suspects()

    def _output_tensors(self, names: Sequence[str]) -> dict[str, str]:
        known = tensor_names(self.description.outputs)
        for name in names:
            if name not in known:
                raise InvalidInput(f'the network has no output "{name}".{did_you_mean(name, list(known))}')
        return {name: known[name] for name in names}

    def _run(self, plan: Plan, feed: Mapping[str, Any], run: Run) -> dict[str, Any]:
        try:
            return self._within_limit(plan, run).run(feed, run)
        except InvalidInput as error:
            hint = conflicting_dimensions(self.description.inputs, feed)
            raise InvalidInput(f"the inputs do not suit {str(error).rstrip('.')}.{hint}") from error
        except MemoryError as error:
            raise TooLarge("the run needs more memory than this machine has.") from error

    def _within_limit(self, plan: Plan, run: Run) -> Plan:
        """Only a process of its own can hold foreign code to a limit on memory."""
        if plan.workers or not (run.control and run.control.max_bytes):
            return plan
        if plan not in self._limited:
            isolated = isolate_stages(plan, self._threads, self.description.summary.weight_bytes_before)
            self._limited[plan] = None if isolated is plan else isolated
        return self._limited[plan] or plan

    def _float32_plan(self) -> Plan:
        with self._float32_lock:
            try:
                plan = self._float32 = self._float32 or self._compile_float32()
            except (EngineError, MemoryError) as error:
                kind = OutOfResources if isinstance(error, OutOfResources | MemoryError) else DamagedNetwork
                cause = str(error) or "there is no memory for it."
                raise kind(
                    f"lowered precision failed, and the float32 network did not load: {cause}"
                ) from error
            return plan


def _chosen(results: dict[str, Any], wanted: Mapping[str, str] | None) -> dict[str, Any]:
    """Each output under the name by which it was asked for."""
    if wanted is None or not results:
        return results
    return {name: results[tensor] for name, tensor in wanted.items()}
