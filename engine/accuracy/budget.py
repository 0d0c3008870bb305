"""How far a build may be from the original, and how much of that a trial uses."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from engine.accuracy.baseline import Baseline, Trial
from engine.errors import InvalidInput, InvalidOptions
from engine.ir.graph import Graph
from engine.ir.precision import narrow_formats
from engine.options import Tolerance


@dataclass(frozen=True)
class Budget:
    """The limits that apply to one model. It is false if there are none."""

    is_enforced: bool
    max_error: float | None
    min_cosine: float | None
    min_top1_agreement: float | None
    is_binding: bool
    """Whether a network that cannot be shown to meet it is refused. One that is already stored never is."""

    @classmethod
    def of(cls, given: Tolerance, lowered: Graph, baseline: Baseline, *, is_stored: bool) -> Self:
        is_binding = given.is_enforced and not is_stored
        if is_binding and given.default_max_error and not baseline.judged:
            cause = (
                "its samples give nothing to compare"
                if baseline.feeds
                else "no request could be made up for it"
            )
            raise InvalidInput(
                f"what lowering does to this model cannot be measured, since {cause}. "
                'Upload realistic samples, or set "guard" to false to lower it unchecked.'
            )
        vectors = baseline.outputs_with_vectors()
        scores = {
            name for name in vectors if (form := baseline.forms.get(name)) and form.class_axis is not None
        }

        def applied(name: str, limit: float | None, outputs: set[str], content: str) -> float | None:
            if limit is not None and not outputs and not is_stored:
                raise InvalidOptions(
                    f"{name} cannot be measured, since no output holds {content}. Use max_error."
                )
            return limit if outputs else None

        cosine = applied("min_cosine", given.min_cosine, vectors, "vectors")
        agreement = applied("min_top1_agreement", given.min_top1_agreement, scores, "class scores")
        max_error = given.max_error
        if max_error is None and cosine is None and agreement is None:
            # An id cannot tell a default from the same value given, so what was asked for comes first.
            arrived = (each.max_error for layer in lowered.all_layers for each in narrow_formats(layer))
            max_error = given.default_max_error or max(arrived, default=None)
        return cls(given.is_enforced, max_error, cosine, agreement, is_binding)

    def __bool__(self) -> bool:
        return bool(str(self))

    def __str__(self) -> str:
        limits = {name: getattr(self, name) for name in ("max_error", "min_cosine", "min_top1_agreement")}
        return " and ".join(f"{name} of {limit:.10g}" for name, limit in limits.items() if limit is not None)

    def usage(self, baseline: Baseline, trial: Trial) -> float:
        """The share of the tightest limit that the trial takes up. Over 1, the budget is broken."""
        return max((share for share, _ in self._shares(baseline, trial)), default=0.0)

    def breaches(self, baseline: Baseline, trial: Trial) -> list[str]:
        return [sentence for share, sentence in self._shares(baseline, trial) if share > 1]

    def _shares(self, baseline: Baseline, trial: Trial) -> Iterator[tuple[float, str]]:
        error = baseline.least_budget(trial)
        if self and not math.isfinite(error):
            yield math.inf, f"the relative error on the samples is not finite, so over {self}."
            return
        if self.max_error is not None:
            sentence = f"the samples need a max_error of {error:.2g}, and it is {self.max_error:g}."
            yield _share(error, self.max_error), sentence
        if self.min_cosine is None and self.min_top1_agreement is None:
            return
        vectors = baseline.outputs_with_vectors()
        for name, found in baseline.report(trial).items():
            if self.min_cosine is not None and found.cosine is not None and name in vectors:
                # The root grows as the error does.
                yield (
                    math.sqrt(_share(1 - found.cosine, 1 - self.min_cosine)),
                    f'output "{name}" has a cosine of {found.cosine:.10g}, under min_cosine of {self.min_cosine:.10g}.',
                )
            if self.min_top1_agreement is not None and found.top1_agreement is not None:
                yield (
                    _share(1 - found.top1_agreement, 1 - self.min_top1_agreement),
                    f'output "{name}" keeps its top choice {found.top1_agreement:.1%} of the time, '
                    f"under min_top1_agreement of {self.min_top1_agreement:g}.",
                )


def _share(used: float, allowed: float) -> float:
    return used / allowed if allowed else math.inf if used else 0.0
