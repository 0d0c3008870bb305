"""Samples, with the unmodified model's answers to them: what every build is measured against."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np

from engine.accuracy.comparison import Comparison, all_finite, holds_vectors, is_comparable, relative_error
from engine.accuracy.forms import Form
from engine.accuracy.padding import attention_masks, find_padding
from engine.accuracy.randomness import may_draw_in_a_subgraph
from engine.accuracy.stacking import Stacks
from engine.accuracy.synthetic import candidate_samples
from engine.control import Observer, Run, RunControl
from engine.description import OutputAccuracy, SampledInput
from engine.errors import Cancelled, InvalidInput, TooLarge, WorkerLost
from engine.ir import dtypes
from engine.ir.dtypes import Array
from engine.ir.graph import Graph
from engine.runtime.feeds import check_feed, conflicting_dimensions
from engine.runtime.host import default_threads
from engine.runtime.isolation import isolate_stages
from engine.runtime.plan import Plan

Feed = Mapping[str, Any]

# Made-up integers may ask for an endless Loop or a vast tensor.
_SYNTHETIC_SECONDS, _EXAMPLE_SECONDS = 60, 5
_SYNTHETIC_BYTES = 4 * 2**30
_MOST_FLAWED_SETS = 3
_REPEATABLE, _MOSTLY_RANDOM = 1e-4, 0.1


@dataclass(frozen=True)
class Trial:
    answers: list[dict[str, Any]]
    overflowed: bool = False
    fault: str | None = None


@dataclass(frozen=True)
class Baseline:
    origin: Literal["uploaded", "synthetic", "none"]
    feeds: Sequence[Feed] = ()
    answers: Sequence[Mapping[str, Any]] = ()
    judged: Mapping[str, float] = field(default_factory=dict)
    """The outputs that can be compared, each with how far the model's own answers differ from run to run."""
    warnings: list[str] = field(default_factory=list)
    example: Feed | None = None
    """A made-up request that the model accepts. Anyone may see it, so it is never an uploaded sample."""
    padding: Sequence[Mapping[str, Array]] = ()
    """For each sample, by output."""
    forms: Mapping[str, Form | None] = field(default_factory=dict)
    has_independent_rows: bool = False
    """Whether each row of a sample is an example of its own."""

    def knowing(self, simplified: Graph, *, has_independent_rows: bool) -> Self:
        """With what only the simplified graph shows."""
        results = zip(simplified.outputs, simplified.results, strict=True)
        # What varies from run to run is measured only as a whole.
        forms = {
            info.name: Form.of(simplified, info.name, tensor)
            for info, tensor in results
            if self.judged.get(info.name, 0) <= _REPEATABLE
        }
        return replace(self, forms=forms, has_independent_rows=has_independent_rows)

    @cached_property
    def stacks(self) -> Stacks:
        return Stacks(self.feeds, has_independent_rows=self.has_independent_rows)

    def expected(self, output: str) -> list[Any]:
        return _column(self.answers, output)

    def run(self, plan: Plan, observer: Observer | None = None) -> Trial:
        run = Run(observer=observer)
        try:
            answers = self.stacks.apart([plan.run(feed, run.next_request()) for feed in self.stacks.feeds])
        except (InvalidInput, TooLarge) as error:
            return Trial([], bool(run.overflows), str(error))
        return Trial(answers, bool(run.overflows))

    def outputs_with_vectors(self) -> set[str]:
        return {name for name in self.judged if holds_vectors(self.expected(name), self.forms.get(name))}

    def error(self, trial: Trial) -> float:
        """That of the worst output, beyond what its own randomness explains."""
        return self._worst(trial, lambda found: found.deviation.error)

    def least_budget(self, trial: Trial) -> float:
        """The tightest `max_error` that the trial meets."""
        return self._worst(trial, lambda found: found.deviation.least_budget)

    def overall_error(self, trial: Trial) -> float:
        """With each output as one vector. Only a fault makes that large in float32."""
        return self._worst(trial, lambda found: relative_error(found.actual, found.expected, found.padding))

    def report(self, trial: Trial) -> dict[str, OutputAccuracy]:
        return {name: self._compared(trial, name).report() for name in (() if trial.fault else self.judged)}

    def sampled_inputs(self) -> dict[str, SampledInput]:
        described = {}
        for name in self.feeds[0] if self.feeds else ():
            arrays = [value for value in _column(self.feeds, name) if isinstance(value, np.ndarray)]
            ends = [
                end
                for array in arrays
                if array.dtype.kind not in "Oc"
                for end in dtypes.finite_range(array) or ()
            ]
            shapes = [list(shape) for shape in dict.fromkeys(array.shape for array in arrays)]
            described[name] = SampledInput(
                shapes=shapes, min=min(ends, default=None), max=max(ends, default=None)
            )
        return described

    def _worst(self, trial: Trial, measure: Callable[[Comparison], float]) -> float:
        if trial.fault:
            return math.inf
        errors = (measure(self._compared(trial, name)) - 2 * noise for name, noise in self.judged.items())
        return max([0.0, *errors])

    def _compared(self, trial: Trial, output: str) -> Comparison:
        padding, form = [found.get(output) for found in self.padding], self.forms.get(output)
        actual = _column(trial.answers, output)
        return Comparison(actual, self.expected(output), padding, form, self.has_independent_rows)


def check_samples(graph: Graph, samples: Sequence[Any]) -> list[Feed]:
    feeds: list[Feed] = []
    for index, sample in enumerate([samples] if isinstance(samples, Mapping) else samples):
        if not isinstance(sample, Mapping) and len(graph.inputs) == 1:
            sample = {graph.inputs[0].name: sample}
        try:
            feeds.append(check_feed(graph.inputs, sample))
        except InvalidInput as error:
            raise InvalidInput(f"sample {index}: {error}") from error
    return feeds


def take_baseline(source: Graph, reference: Plan, uploaded: Sequence[Feed], *, predictable: bool) -> Baseline:
    origin: Literal["uploaded", "synthetic"] = "uploaded" if uploaded else "synthetic"
    if uploaded:
        feeds, answers = (
            uploaded,
            [_answer(source, reference, feed, index) for index, feed in enumerate(uploaded)],
        )
        warnings = []
        firsts = (feeds[:1] for feeds in candidate_samples(source))
        made_up = _make_up(firsts, reference, None if predictable else _EXAMPLE_SECONDS)
    elif made_up := _make_up(
        candidate_samples(source), reference, None if predictable else _SYNTHETIC_SECONDS
    ):
        feeds, answers = made_up
        warnings = [
            "accuracy was measured on synthetic inputs, which may say little about real ones. Upload samples."
        ]
    else:
        return Baseline(
            "none", warnings=["no input could be made up, so accuracy was not measured. Upload samples."]
        )

    # Random layers are seeded, except in a subgraph that has to run as it was written.
    again = [reference.run(feed, Run()) for feed in feeds] if may_draw_in_a_subgraph(source) else None
    judged = {}
    for name in (info.name for info in source.outputs):
        noise = relative_error(_column(again, name), _column(answers, name)) if again else 0.0
        if noise > _MOSTLY_RANDOM:
            warnings.append(f'output "{name}" is random, so its accuracy was not measured.')
        elif not any(map(is_comparable, _column(answers, name))):
            warnings.append(
                f'output "{name}" has no finite value on the samples, so its accuracy was not measured.'
            )
        else:
            judged[name] = noise
            if noise > _REPEATABLE:
                warnings.append(
                    f'output "{name}" varies by {noise:.2g} from run to run, and its error includes that.'
                )
    padding = find_padding(attention_masks(source), feeds, answers, lambda other: reference.run(other, Run()))
    return Baseline(origin, feeds, answers, judged, warnings, made_up[0][0] if made_up else None, padding)


def _answer(source: Graph, reference: Plan, feed: Feed, index: int) -> dict[str, Any]:
    try:
        return reference.run(feed, Run())
    except InvalidInput as error:
        hint = conflicting_dimensions(source.inputs, feed)
        raise InvalidInput(
            f"sample {index} does not suit the model's {str(error).rstrip('.')}.{hint}"
        ) from error


def _make_up(
    candidates: Iterable[Sequence[Feed]], reference: Plan, seconds: float | None
) -> tuple[Sequence[Feed], list[dict[str, Any]]] | None:
    """The first set of requests that all have finite answers; failing that, the best that runs in part."""
    control = RunControl(_SYNTHETIC_BYTES if seconds else None)
    timer = threading.Timer(seconds or 0, control.cancel)
    if seconds:
        reference = isolate_stages(reference, default_threads())
        timer.start()
    flawed: list[tuple[Sequence[Feed], list[dict[str, Any]]]] = []
    try:
        for feeds in candidates:
            answers = []
            # Later samples take the model's other branches, which it need not have.
            with contextlib.suppress(InvalidInput, TooLarge, MemoryError, WorkerLost):
                for feed in feeds:
                    answers.append(reference.run(feed, Run(control)))
            if len(answers) == len(feeds) and _are_finite(answers):
                return feeds, answers
            if answers:
                flawed.append((feeds[: len(answers)], answers))
            if len(flawed) == _MOST_FLAWED_SETS:
                break
    except Cancelled:
        pass
    finally:
        timer.cancel()
    return max(flawed, key=lambda found: (_are_finite(found[1]), len(found[1])), default=None)


def _are_finite(answers: Sequence[Mapping[str, Any]]) -> bool:
    return all(all_finite(value) for answer in answers for value in answer.values())


def _column(rows: Sequence[Mapping[str, Any]], name: str) -> list[Any]:
    return [row[name] for row in rows]
