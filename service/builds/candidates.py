"""The rules of a comparison: what is tried, what fits the budget, and what wins."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from engine import Accuracy, Description, InvalidInput, InvalidOptions, Options, Timing
from engine.precisions import PRECISIONS
from service.wire.schemas import Budget, Goal

DEFAULT_MAX_ERROR, DEFAULT_MAX_KL, DEFAULT_SECONDS = 0.01, 0.01, 3
LOW_AGREEMENT = 0.9
# Differences below these are ties even when they are repeatable: they are not worth any accuracy.
_SAME_SPEED, _SAME_SIZE = 1.02, 1.01
_WORTH_MORE_TIMING = 1.05


@dataclass(frozen=True)
class Recipe:
    label: str
    flags: Mapping[str, bool]
    mixes: str | None = None
    """For a mixture, the whole precision that it starts from. The guard widens its layers to meet the budget."""
    needs: str | None = None
    """The whole precision that must fit, for its layers to be worth widening to."""


_HALVES = [each for each in PRECISIONS if each.half]
RECIPES = (
    Recipe("float32", {}),
    *(Recipe(each.name, {each.option: True}) for each in PRECISIONS),
    *(Recipe(f"{each.name} mixture", {each.option: True}, mixes=each.name) for each in _HALVES),
    *(
        # The first of the halves is the most exact, so it is tried whatever its own error.
        Recipe(
            f"{each.name}+{half.name} mixture",
            {each.option: True, half.option: True},
            each.name,
            half.name if order else None,
        )
        for each in PRECISIONS
        if each.weights and each.is_mixed
        for order, half in enumerate(_HALVES)
    ),
)
PRECISION_FLAGS = {flag for recipe in RECIPES for flag in recipe.flags}
# These belong to the precision that a source was built with. Its pins and the like belong to the model.
_NOT_INHERITED = {*PRECISION_FLAGS, *Budget.model_fields, "scope", "guard"}


@dataclass(frozen=True)
class Question:
    """What a comparison is asked."""

    common: Mapping[str, Any]
    """The options that every candidate has."""
    budget: Budget
    goal: Goal
    seconds: float
    stores_winner: bool = True
    is_default_budget: bool = False

    def about(self, model: Description) -> "Question":
        is_decoder = model.task and model.task.generates
        return (
            replace(self, budget=Budget(max_kl=DEFAULT_MAX_KL))
            if is_decoder and self.is_default_budget
            else self
        )

    def options_for(self, recipe: Recipe) -> Options:
        budget = self.budget.model_dump(exclude_none=True) if recipe.mixes else {}
        return Options(**{**self.common, **recipe.flags, **budget})


def pose_question(given: Options, of_source: Mapping[str, Any], goal: Goal, seconds: float) -> Question:
    if clash := given.changed().keys() & PRECISION_FLAGS:
        raise InvalidOptions(
            f'a comparison tries each precision itself. Take "{min(clash)}" out of the options.'
        )
    asked = given.model_dump(exclude_unset=True, exclude=PRECISION_FLAGS)
    limits = {name: limit for name in Budget.model_fields if (limit := asked.pop(name, None)) is not None}
    inherited = {name: value for name, value in of_source.items() if name not in _NOT_INHERITED}
    budget = Budget(**limits or {"max_error": DEFAULT_MAX_ERROR})
    return Question(inherited | asked, budget, goal, seconds, is_default_budget=not limits)


@dataclass(eq=False)
class Trial:
    """A recipe, and what came of it."""

    recipe: Recipe
    options: Options
    description: Description | None = None
    fits: bool = False
    reason: str | None = None
    """Why it cannot win."""
    twin: "Trial | None" = None
    """An earlier trial with the very same layers, which only noise could tell from this one."""
    timing: Timing | None = None

    @property
    def error(self) -> float:
        return _error_of(self.description.accuracy) if self.description else float("inf")

    @property
    def weight_bytes(self) -> int:
        return self.description.summary.weight_bytes_after if self.description else 0


def _error_of(accuracy: Accuracy) -> float:
    measured = accuracy.divergence.kl if accuracy.divergence else accuracy.relative_error
    return float("inf") if measured is None else measured


def _suits(recipe: Recipe, model: Description) -> bool:
    precisions = [each for each in PRECISIONS if each.option in recipe.flags]
    if (
        model.task and model.task.generates
    ):  # Its layers are raised to the first of the halves, which is enough.
        return all(each.max_kl for each in precisions) and not recipe.needs
    return all(each.is_compared for each in precisions)


def is_worth_trying(recipe: Recipe, earlier: Sequence[Trial]) -> bool:
    """A mixture is not, where it would only be its whole precision again."""
    by_label = {trial.recipe.label: trial for trial in earlier}
    if earlier and earlier[0].description and not _suits(recipe, earlier[0].description):
        return False
    if recipe.mixes is None:
        return True
    if (whole := by_label[recipe.mixes]).description is None:
        return False
    if recipe.needs and not by_label[recipe.needs].fits:
        return False
    if whole.description.accuracy.raised or not whole.fits:
        return True
    return whole.twin is None and recipe.flags != whole.recipe.flags


def check_measurable(accuracy: Accuracy, budget: Budget) -> None:
    """A limit on what cannot be measured would let every candidate fit."""
    if accuracy.samples == "none":
        raise InvalidInput(
            "no request could be made up for this model, so nothing can be measured. Upload samples."
        )
    if accuracy.divergence and (budget.max_error, budget.min_cosine) != (None, None):
        raise InvalidOptions("a decoder's budget is max_kl, not max_error or min_cosine.")
    if budget.max_kl is not None and not accuracy.divergence:
        raise InvalidOptions("max_kl cannot be measured, since the model is not a decoder. Use max_error.")
    if budget.min_cosine is not None and accuracy.cosine is None:
        raise InvalidOptions("min_cosine cannot be measured, since no output holds vectors. Use max_error.")
    if budget.min_top1_agreement is not None and accuracy.top1_agreement is None:
        raise InvalidOptions(
            "min_top1_agreement cannot be measured, since no output holds class scores. Use max_error."
        )


def judge(
    recipe: Recipe, options: Options, description: Description, budget: Budget, earlier: Sequence[Trial]
) -> Trial:
    excess = over_budget(description.accuracy, budget)
    twin = next((trial for trial in earlier if _is_twin(trial, description)), None)
    reason = excess
    if twin is not None:
        reason = f"the same layers as {twin.recipe.label}" if twin.recipe.flags else "nothing was lowered"
    return Trial(recipe, options, description, fits=excess is None, reason=reason, twin=twin)


def choose(trials: Sequence[Trial], goal: Goal) -> tuple[Trial, str]:
    """The winner, and a sentence on why."""
    eligible = [trial for trial in trials if trial.reason is None]
    if not eligible:
        closest = min((trial for trial in trials if trial.description), key=lambda trial: trial.error)
        return closest, "nothing is within the budget, and it has the least error."
    best, ties = _fastest(eligible) if goal == "latency" else _smallest(eligible)
    winner = min(ties, key=lambda trial: trial.error)
    most, much = ("fastest", "fast") if goal == "latency" else ("smallest", "small")
    if winner is best:
        return winner, f"it is the {most} within the budget."
    within = "the noise" if goal == "latency" else f"{_SAME_SIZE - 1:.0%}"
    return winner, f"it is as {much} as {best.recipe.label}, within {within}, and more accurate."


def is_clouded_by_noise(trials: Sequence[Trial], goal: Goal) -> bool:
    """Whether the winner ties with a candidate that seems much faster, which more rounds might settle."""
    winner = choose(trials, goal)[0].timing
    if goal != "latency" or winner is None:
        return False
    rivals = (trial.timing for trial in trials if trial.timing and trial.reason is None)
    return any(winner.latency_ms > _WORTH_MORE_TIMING * rival.latency_ms for rival in rivals)


def _fastest(trials: Sequence[Trial]) -> tuple[Trial, list[Trial]]:
    timings = {trial: trial.timing for trial in trials if trial.timing}
    best = min(timings, key=lambda trial: timings[trial].latency_ms)
    return best, [
        trial for trial, its in timings.items() if not its.is_slower_than(timings[best], _SAME_SPEED)
    ]


def _smallest(trials: Sequence[Trial]) -> tuple[Trial, list[Trial]]:
    best = min(trials, key=lambda trial: (trial.weight_bytes, trial.error))
    return best, [trial for trial in trials if trial.weight_bytes <= _SAME_SIZE * best.weight_bytes]


def over_budget(accuracy: Accuracy, budget: Budget) -> str | None:
    if accuracy.relative_error is None:
        return "its error is not finite" if accuracy.outputs else "its error could not be measured"
    if found := accuracy.divergence:
        if budget.max_kl is not None and found.kl > budget.max_kl:
            return f"KL over {budget.max_kl:g}"
        least = budget.min_top1_agreement or 0
        return f"top-1 under {100 * least:g}%" if found.top1_agreement < least else None
    needed = max((output.least_max_error or 0 for output in accuracy.outputs.values()), default=0)
    if budget.max_error is not None and max(needed, accuracy.relative_error) > budget.max_error:
        whose = "error" if accuracy.relative_error > budget.max_error else "one example's error or top class"
        return f"{whose} over {budget.max_error:g}"
    cosine, agreement = accuracy.cosine, accuracy.top1_agreement
    if budget.min_cosine is not None and cosine is not None and cosine < budget.min_cosine:
        return f"cosine under {budget.min_cosine:g}"
    least = LOW_AGREEMENT if budget.min_top1_agreement is None else budget.min_top1_agreement
    return f"top-1 under {100 * least:g}%" if agreement is not None and agreement < least else None


def _is_twin(trial: Trial, description: Description) -> bool:
    """Two kinds of int8 may have the same layers and other weights, which only their errors show."""
    if trial.description is None or _layers(trial.description) != _layers(description):
        return False
    return not trial.recipe.flags or trial.error == _error_of(description.accuracy)


def _layers(description: Description) -> list[tuple[str | None, ...]]:
    return [
        (its.op, its.backend, its.dtype, its.output_dtype, its.weight_dtype) for its in description.layers
    ]
