"""Runs a comparison. Every candidate is built in the upload's temporary folder, so a loser is never stored."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

from engine import BuildFailed, NoBackend, Timing, UnsupportedLayer
from service.builds.builder import Builder
from service.builds.candidates import (
    RECIPES,
    Question,
    Trial,
    check_measurable,
    choose,
    is_clouded_by_noise,
    is_worth_trying,
    judge,
)
from service.builds.editions import current_record
from service.builds.flights import STORING, uninterrupted
from service.builds.processes import Progress, Turn
from service.builds.speed import note_of, speed_of, take_timings, write_note
from service.builds.tasks import BUILT_FOLDER, Time
from service.builds.uploads import Upload
from service.errors import Reported
from service.storage.records import network_id
from service.storage.workspace import remove_folder
from service.wire.schemas import Baseline, Candidate, Comparison, Network

# These end one candidate. Any other fault is the upload's or the server's, and ends the comparison.
_CANDIDATE_FAULTS = (BuildFailed.code, NoBackend.code, UnsupportedLayer.code)
_MIN_ROUNDS, _MOST_TIMINGS = 6, 3
_BUILDS_END, _TIMING_END = 0.85, 0.97  # Of a job's progress.
_MIXTURE_EFFORT = 2  # For its search.


@dataclass(frozen=True)
class Findings:
    question: Question
    trials: list[Trial]
    baseline: Timing | None
    winner: Trial
    explanation: str

    def document(self, stored: Network) -> Comparison:
        assert self.winner.timing is not None
        return Comparison(
            goal=self.question.goal,
            budget=self.question.budget,
            rounds=len(self.winner.timing.rounds_ms),
            baseline=Baseline(latency_ms=speed_of(self.winner.timing, self.baseline).baseline_ms),
            candidates=[_candidate(trial, self.baseline) for trial in self.trials],
            best=self.winner.recipe.label,
            explanation=self.explanation,
            winner=stored,
        )


async def compare(builder: Builder, upload: Upload, question: Question, progress: Progress) -> Findings:
    """Leaves the winner's build in the upload's folder, where `Builder.ensure` finds it."""
    await builder.fetch_origin(upload, progress)
    async with builder.processes.turn() as turn:
        question, trials = await _build_all(builder, turn, upload, question, progress)
        baseline = await _time_all(turn, upload, question, trials, progress)
    winner, explanation = choose(trials, question.goal)

    def keep_only_the_winner() -> None:
        built = (upload.folder / winner.recipe.label).rename(upload.folder / BUILT_FOLDER)
        assert winner.timing is not None
        write_note(built, note_of(winner.timing, baseline))
        for trial in trials:
            remove_folder(upload.folder / trial.recipe.label)

    await uninterrupted(asyncio.to_thread(keep_only_the_winner))
    progress(STORING, _TIMING_END)
    return Findings(question, trials, baseline, winner, explanation)


async def _build_all(
    builder: Builder, turn: Turn, upload: Upload, question: Question, progress: Progress
) -> tuple[Question, list[Trial]]:
    """The first build tells what kind of model it is, and so which budget is the default."""
    trials: list[Trial] = []
    for recipe, (start, end) in zip(RECIPES, _spans(), strict=True):
        if not is_worth_trying(recipe, trials):
            continue
        options = question.options_for(recipe)
        candidate = replace(upload, options=options)
        wanted, record = network_id(upload.files, options.changed()), await current_record(builder, candidate)
        report = _part(progress, f"build {recipe.label}", start, end)
        try:
            description = await builder.build(turn, wanted, candidate, record, report, into=recipe.label)
        except (BuildFailed, Reported) as error:
            if not trials or error.code not in _CANDIDATE_FAULTS:
                raise
            trials.append(Trial(recipe, options, reason=f"not built: {error}"))
            continue
        if not trials:
            question = question.about(description)
            check_measurable(description.accuracy, question.budget)
        trials.append(judge(recipe, options, description, question.budget, trials))
    return question, trials


async def _time_all(
    turn: Turn, upload: Upload, question: Question, trials: Sequence[Trial], progress: Progress
) -> Timing | None:
    """Gives each trial that was built its timing, and returns that of the model as it came."""
    distinct = [trial for trial in trials if trial.description and not trial.twin]
    labels = [trial.recipe.label for trial in distinct]
    work = Time(files=upload.files, networks=labels, seconds=question.seconds, min_rounds=_MIN_ROUNDS)
    report = _part(progress, "timing", _BUILDS_END, _TIMING_END)
    baseline = None
    for _ in range(_MOST_TIMINGS):
        timings = await take_timings(turn, upload.folder, work, report)
        baseline = baseline + timings.baseline if baseline and timings.baseline else timings.baseline
        for trial, timing in zip(distinct, timings.networks, strict=True):
            trial.timing = trial.timing + timing if trial.timing else timing
        for trial in trials:
            trial.timing = (trial.twin or trial).timing
        if not is_clouded_by_noise(trials, question.goal):
            break
        work = work.model_copy(
            update={"with_baseline": baseline is not None}
        )  # It needs every round, or none.
    return baseline


def _spans() -> Sequence[tuple[float, float]]:
    efforts = [_MIXTURE_EFFORT if recipe.mixes else 1 for recipe in RECIPES]
    return list(pairwise(_BUILDS_END * done / sum(efforts) for done in accumulate(efforts, initial=0)))


def _part(progress: Progress, stage: str, start: float, end: float) -> Progress:
    return lambda _, fraction: progress(stage, start + fraction * (end - start))


def _candidate(trial: Trial, baseline: Timing | None) -> Candidate:
    candidate = Candidate(
        label=trial.recipe.label, options=trial.options.shown(), fits=trial.fits, reason=trial.reason
    )
    if trial.description is None or trial.timing is None:
        return candidate
    summary, accuracy = trial.description.summary, trial.description.accuracy
    speed = speed_of(trial.timing, baseline)
    return candidate.model_copy(
        update={
            "precision": summary.precision,
            "latency_ms": speed.latency_ms,
            "speedup": speed.speedup,
            "weight_bytes": summary.weight_bytes_after,
            "weight_bytes_by_dtype": summary.weight_bytes_by_dtype,
            "relative_error": accuracy.relative_error,
            "cosine": accuracy.cosine,
            "top1_agreement": accuracy.top1_agreement,
            "kl": accuracy.divergence and accuracy.divergence.kl,
            "perplexity_rise": accuracy.divergence and accuracy.divergence.perplexity_rise,
        }
    )
