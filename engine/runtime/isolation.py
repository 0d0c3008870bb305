"""Runs plans in workers, so that a fault in a runtime that we did not write costs one run.

Only tensors and a run's findings cross the boundary. A plan goes to its worker whole, and so crosses once for each
run. If it uses a device, which one process must keep, only the stages that need a worker go.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from engine.backends import backend_class, backend_ids
from engine.backends.base import Executable
from engine.control import Run, RunControl
from engine.description import LayerInfo
from engine.errors import InvalidInput
from engine.ir.document import graph_from_document
from engine.options import Placement
from engine.runtime.archive import Archive
from engine.runtime.measurements import Measurer
from engine.runtime.plan import Plan, Stage, stage_loader
from engine.workers import Worker, heap
from engine.workers.child import Hosted

_SPARE_BYTES = 16 << 20
_STACK_BYTES = 8 << 20
"""Of each thread that a run may start. It counts against a worker's limit."""
_PROFILER_BYTES = 64 << 20


def needs_worker(layers: Iterable[LayerInfo]) -> bool:
    return bool(_modules(layer.backend for layer in layers))


def fits_in_worker(layers: Iterable[LayerInfo]) -> bool:
    return all(backend_class(name).runs_in_workers for name in {layer.backend for layer in layers})


class Boundary:
    """The way to one worker. On the other side, `target(subject, run)` does the work."""

    def __init__(
        self,
        make_target: Callable[..., Callable[[Any, Run], Any]],
        imports: Sequence[str],
        threads: int,
        weight_bytes: int,
        archive: Archive | None = None,
    ) -> None:
        self._archive = archive  # Open, so that a new process can load it after the cache has dropped it.
        # A profile opens a session of its own, with its own threads and weights.
        self._profile_bytes = _PROFILER_BYTES + threads * _STACK_BYTES + 2 * weight_bytes
        self.worker = Worker(
            partial(_host, make_target),
            files=[archive.descriptor] if archive else [],
            imports=imports,
            spare_bytes=_SPARE_BYTES + threads * _STACK_BYTES,
        )

    def __call__(self, subject: Any, run: Run) -> Any:
        measurer = run.observer
        assert measurer is None or isinstance(measurer, Measurer), "no other observer can cross"
        request = (subject, measurer and measurer.takes_ranges, dict(run.draws), run.on_one_thread)
        reply = self.worker.call(request, run.control, self._profile_bytes if measurer else 0)
        results, refusal, overflows, nans, draws, measured = reply
        run.overflows += overflows
        run.nans += nans
        for layer, count in draws.items():
            run.draws[layer] = count
        for layer, measurement in measured.items() if measurer else ():
            measurer.add(layer, measurement)  # type: ignore[union-attr]
        if refusal is not None:
            raise InvalidInput(refusal)
        return results


def _host(make_target: Callable[..., Callable[[Any, Run], Any]], *files: int) -> Hosted:
    target = make_target(*files)

    def answer(request: Any, control: RunControl) -> Any:
        subject, takes_ranges, draws, on_one_thread = request
        measurer = None if takes_ranges is None else Measurer(takes_ranges)
        run = Run(control, measurer, draws=Counter(draws), on_one_thread=on_one_thread)
        results = refusal = None
        try:
            results = target(subject, run)
        except InvalidInput as error:  # The findings say whether lowering may have caused it.
            if heap.is_nearly_full():  # Some of ONNX Runtime's operators call that an index out of range.
                raise MemoryError from None
            refusal = str(error)
        return results, refusal, run.overflows, run.nans, dict(run.draws), measurer and measurer.found

    return answer


class IsolatedPlan(Plan):
    """Stands for a plan that a worker runs."""

    packs = False

    def __init__(self, boundary: Boundary, document: Mapping[str, Any] | None = None) -> None:
        boundary.worker.start()
        results, layers = boundary(None, Run())
        super().__init__((), results, {}, {}, layers)
        self._boundary, self._document = boundary, document
        self.workers = [boundary.worker]

    def run_each(
        self, feeds: Sequence[Mapping[str, Any]], run: Run, outputs: Sequence[str] | None = None
    ) -> list[dict[str, Any]]:
        results: list[dict[str, Any]] = self._boundary((feeds, outputs), run)
        return results

    def to_document(self) -> dict[str, Any]:
        return dict(self._document or {})


def load_isolated(
    archive: Archive, document: Mapping[str, Any], layers: list[LayerInfo], threads: int, weight_bytes: int
) -> Plan:
    """`document` is the archive's "plan"."""
    if not needs_worker(layers):
        return Plan.from_document(document, layers, stage_loader(threads))
    if not fits_in_worker(layers):
        load = stage_loader(threads)
        plan = Plan.from_document(
            document, layers, lambda name, program: _not_loaded if _modules([name]) else load(name, program)
        )
        return isolate_stages(plan, threads, weight_bytes)
    make, imports = partial(_load_plan, layers, threads), _modules(layer.backend for layer in layers)
    return IsolatedPlan(Boundary(make, imports, threads, weight_bytes, archive), document)


def isolated_float32_plan(graph: Archive, placement: Placement, threads: int, weight_bytes: int) -> Plan:
    """Compiled in its worker, since any backend may be given its layers."""
    imports = ["engine.runtime.compiler", *_modules(backend_ids(lambda backend: backend.is_general)[:1])]
    make = partial(_compile_float32, placement, threads)
    return IsolatedPlan(Boundary(make, imports, threads, weight_bytes, graph))


def isolate_stages(plan: Plan, threads: int, weight_bytes: int = 0) -> Plan:
    """The plan with one worker for all the stages that need one. It starts with the first run."""
    if plan.workers or not needs_worker(plan.layers):
        return plan
    programs: list[tuple[str, Any]] = []
    imports = _modules(layer.backend for layer in plan.layers)
    boundary = Boundary(partial(_load_stages, programs, threads), imports, threads, weight_bytes)

    def moved(stage: Stage) -> Stage:
        if not _modules([stage.backend]):
            return stage
        position = len(programs)
        programs.append((stage.backend, stage.program))
        return replace(stage, executable=lambda inputs, run: boundary((position, inputs), run))

    isolated = plan.with_stages(moved)
    isolated.workers = [boundary.worker]
    return isolated


def _modules(backends: Iterable[str]) -> list[str]:
    return sorted({module for name in set(backends) for module in backend_class(name).foreign_modules})


def _not_loaded(inputs: Sequence[Any], run: Run) -> Sequence[Any]:
    raise AssertionError("this stage belongs in a worker")


def _load_plan(layers: list[LayerInfo], threads: int, descriptor: int) -> Callable[[Any, Run], Any]:
    document = Archive(descriptor).read(is_checked=True)["plan"]
    return partial(_run_plan, Plan.from_document(document, layers, stage_loader(threads)))


def _compile_float32(placement: Placement, threads: int, descriptor: int) -> Callable[[Any, Run], Any]:
    from engine.runtime.compiler import float32_plan

    placed = graph_from_document(Archive(descriptor).read())
    return partial(_run_plan, float32_plan(placed, placement, threads))


def _run_plan(plan: Plan, subject: Any, run: Run) -> Any:
    """Without feeds and outputs, it describes the plan."""
    return (plan.results, plan.layers) if subject is None else plan.run_each(subject[0], run, subject[1])


def _load_stages(programs: Sequence[tuple[str, Any]], threads: int) -> Callable[[Any, Run], Any]:
    load = stage_loader(threads)
    executables: list[Executable] = [load(backend, program) for backend, program in programs]
    return lambda subject, run: executables[subject[0]](subject[1], run)
