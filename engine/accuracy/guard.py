"""The guard's steps in order, and what is said of the result."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from engine.accuracy.baseline import Baseline, Trial
from engine.accuracy.budget import Budget
from engine.accuracy.convergence import converging_layers
from engine.accuracy.holdout import Examples, Split
from engine.accuracy.ladder import Ladder
from engine.accuracy.output_sizes import sizing_layers
from engine.accuracy.randomness import repeating_pins, seeded_reference
from engine.accuracy.rules import apply_rules
from engine.accuracy.runtime_rewrites import with_agreeing_rewrites
from engine.accuracy.verify import Verified, Verifier
from engine.backends import backend_class, backend_ids
from engine.description import Accuracy, HeldOut, OutputAccuracy, RaisedLayer, least
from engine.errors import BuildFailed
from engine.ir.control_flow import flattened
from engine.ir.dtypes import FLOAT32, HALVES, INT8
from engine.ir.graph import Graph
from engine.ir.precision import Lowering, came_quantized, is_lowered
from engine.options import Placement
from engine.passes.lower import keep_in_float32
from engine.runtime.compiler import Build, Compiler, reference_build
from engine.runtime.report import weight_bytes

_LOW_AGREEMENT = 0.9
# Float32 differs between runtimes by far less than this. More means that a rewrite or a kernel is at fault.
_FLOAT32_DISAGREEMENT = 1e-2


def protect(lowered: Graph, lowering: Lowering) -> Graph:
    """Applies the rules, to a model that arrived in 16 bits as to one that we lowered."""
    if lowering.guard and (exact := sizing_layers(lowered) | converging_layers(lowered)):
        lowered = keep_in_float32(lowered, exact)
    halves = {dtype for layer in lowered.all_layers if is_lowered(layer) for dtype in layer.dtypes & HALVES}
    for half in sorted(halves) if lowering.guard else ():
        lowered = keep_in_float32(lowered, apply_rules(flattened(lowered), half))
    return lowered


@dataclass(frozen=True)
class Outcome:
    build: Build
    trial: Trial
    accuracy: Accuracy
    warnings: list[str]


@dataclass(frozen=True)
class Guard:
    source: Graph
    ladder: Ladder
    budget: Budget
    placement: Placement
    compiler: Compiler
    baseline: Baseline
    split: Split

    def run(self, earlier: Sequence[RaisedLayer], on_trial: Callable[[], None]) -> Outcome:
        budget, warnings = self.budget, list[str]()
        verifier = Verifier(self.ladder, self.compiler, self.baseline, budget, self.split, on_trial)
        result = verifier.measure(self._still_promoted(earlier))
        if budget.is_enforced and self.baseline.feeds:
            while (
                any(backend_class(layer.backend).is_unproven for layer in result.build.placed.all_layers)
                and not self._is_acceptable(result, verifier)
                and verifier.bar_a_faulty_reference_layer(
                    seeded_reference(self.source, self.compiler.threads).plan
                )
            ):
                result = verifier.measure(result.promoted)
            if budget:
                result = verifier.guard(result)
            if weight_bytes(result.build.final) > weight_bytes(self.source):
                smaller = verifier.without_second_copies(result)
                result = verifier.guard(smaller) if budget and smaller is not result else smaller
            if not self._is_acceptable(result, verifier):
                result = self._as_written(result, warnings)
        if result.trial.fault:
            result = self._as_written(result, warnings)
        result = self._with_runtime_rewrites(result, verifier)

        outputs, unseen = self.split.reported.report(self.baseline, result.trial), verifier.held_out(result)
        if not (budget.is_binding or self._is_acceptable(result, verifier)):
            breaches = (
                budget.breaches(some.in_baseline(self.baseline), some.in_trial(result.trial))
                for some in verifier.must_hold_on(result)
            )
            warnings += next(filter(None, breaches), [])
        warnings += [
            f'output "{name}" keeps the original\'s top choice only {found.top1_agreement:.0%} of the time.'
            for name, found in (outputs.items() if budget.min_top1_agreement is None else ())
            if found.top1_agreement is not None and found.top1_agreement < _LOW_AGREEMENT
        ]
        accuracy = Accuracy(
            samples=self.baseline.origin,
            relative_error=_worst_error(outputs.values()),
            max_error=budget.max_error,
            min_cosine=budget.min_cosine,
            min_top1_agreement=budget.min_top1_agreement,
            outputs=outputs,
            inputs=self.baseline.sampled_inputs(),
            raised=result.promoted,
            held_out=self._figures_on(unseen, result.trial) if unseen else None,
        )
        return Outcome(result.build, result.trial, accuracy, warnings)

    def _is_acceptable(self, result: Verified, verifier: Verifier) -> bool:
        if self.budget and self.baseline.feeds:
            # What still overflows once the guard is done is the model's own 16-bit tensor.
            return verifier.usage(replace(result, trial=replace(result.trial, overflowed=False))) <= 1
        return self.baseline.overall_error(result.trial) <= _FLOAT32_DISAGREEMENT

    def _figures_on(self, examples: Examples, trial: Trial) -> HeldOut:
        outputs = examples.report(self.baseline, trial).values()
        return HeldOut(
            examples=len(examples),
            relative_error=_worst_error(outputs),
            cosine=least(found.cosine for found in outputs),
            top1_agreement=least(found.top1_agreement for found in outputs),
        )

    def _still_promoted(self, earlier: Sequence[RaisedLayer]) -> list[RaisedLayer]:
        """Matched by source node, since another release may fuse and name its layers differently."""
        by_source = {source: raised for raised in earlier for source in raised.sources}
        ladder = self.ladder

        def rung(name: str, raised: RaisedLayer) -> str:
            if raised.weight_dtype:
                return ladder.for_wide_data(name)
            if raised.dtype == INT8 and name in ladder.in_4_bits:
                return INT8
            return FLOAT32 if raised.dtype == FLOAT32 else ladder.next_wider(name)

        return [
            ladder.record(name, rung(name, match), match.reason, match.cost, examples=match.examples)
            for name, layer in self.ladder.layers.items()
            if (match := next(filter(None, map(by_source.get, layer.sources)), None))
        ]

    def _with_runtime_rewrites(self, result: Verified, verifier: Verifier) -> Verified:
        plan = with_agreeing_rewrites(result.build.plan, self.baseline, self.compiler.threads)
        if plan is result.build.plan:
            return result
        # Each partition has agreed. A network that draws its own random numbers cannot be checked further.
        trial = self.baseline.run(plan) if result.measured is result.build else result.trial
        rewritten = replace(result, build=replace(result.build, plan=plan), trial=trial)
        is_worse = self.baseline.least_budget(trial) > self.baseline.least_budget(result.trial)
        return result if is_worse and not self._is_acceptable(rewritten, verifier) else rewritten

    def _as_written(self, result: Verified, warnings: list[str]) -> Verified:
        """The last resort when the network fails, or even float32 gives another answer: the model as it came."""
        fault = (
            f"fails in {result.trial.fault.rstrip('.')}"
            if result.trial.fault
            else "disagrees with the original model"
            if self.baseline.overall_error(result.trial) > _FLOAT32_DISAGREEMENT
            else f"does not meet {self.budget}"
        )
        general = backend_ids(lambda backend: backend.is_general)
        if set(general).isdisjoint(self.placement.backends or general):
            if result.trial.fault or self.budget.is_binding:
                raise BuildFailed(
                    f"on the requested backends the network {fault}. Add {general[0]} to the backends."
                )
            return result
        build = reference_build(self.source, self.compiler.threads, f"the optimized network {fault}")
        opening = "even in float32" if self.budget.is_enforced else "with the guard off"
        warnings.append(f"{opening} the optimized network {fault}, so the model is served as it was written.")
        if not result.trial.fault and (
            any("DynamicQuantize" in layer.op for layer in self.source.layers)
            or any(map(came_quantized, self.ladder.lowered.all_layers))
        ):
            warnings.append(
                "the model quantizes its data as it runs, so any change to it rounds differently: the error was "
                f"{self.baseline.error(result.trial):.2g}. Allow a larger max_error, so that it runs on our kernels, "
                "or upload the float model."
            )
        measured = (
            seeded_reference(self.source, self.compiler.threads)
            if repeating_pins(self.ladder.lowered)
            else build
        )
        trial = self.baseline.run(measured.plan)
        if trial.fault:
            raise BuildFailed(f"the model does not run its samples reliably: it failed in {trial.fault}")
        return Verified(build, trial, [], measured)


def _worst_error(outputs: Iterable[OutputAccuracy]) -> float | None:
    errors = [found.relative_error for found in outputs]
    return None if None in errors else max((error or 0.0 for error in errors), default=None)
