"""Chooses which layers to promote, and how far, from trials on some of the samples."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from engine.accuracy.baseline import Baseline, Trial
from engine.accuracy.budget import Budget
from engine.accuracy.ladder import WIDE_DATA, Ladder
from engine.accuracy.savings import savings
from engine.accuracy.search import MOST_TRIALS, Costs, search
from engine.accuracy.segments import Form, Promoted, Segment, Trials
from engine.ir.dtypes import FLOAT32, INT8

_SHARE_OF_THE_ERROR = 0.5
"""A few samples may rank the layers if they show at least this much of the error."""
_LEAST_NARROW_SHARE = 0.25
_MULTIPLICATIONS_FOR_16_BITS, _FEWEST_TRIALS = 10**12, 8
"""Some seconds' worth. A finer choice of 16-bit layers gains little, and a count, unlike a time, is repeatable."""


@dataclass(frozen=True)
class Promotion:
    rung: str
    cost: float | None
    """The error with this layer alone left as it was."""


class Evaluator:
    """Measures trials on some samples, each of them once."""

    def __init__(
        self,
        ladder: Ladder,
        segments: Sequence[Segment],
        baseline: Baseline,
        budget: Budget,
        on_trial: Callable[[], None],
    ) -> None:
        self._names = list(ladder.layers)
        self._trials = Trials(ladder.lowered, segments, baseline.stacks.feeds)
        self._baseline, self._budget, self._on_trial = baseline, budget, on_trial
        self._errors: dict[Form, float] = {}
        self._usages: dict[Form, float] = {}

    def error(self, promoted: Promoted) -> float:
        return self._measure(promoted, self._errors, self._baseline.error)

    def usage(self, promoted: Promoted) -> float:
        return self._measure(promoted, self._usages, partial(self._budget.usage, self._baseline))

    def _measure(
        self, promoted: Promoted, known: dict[Form, float], judge: Callable[[Trial], float]
    ) -> float:
        form = tuple(map(promoted.get, self._names))
        if form not in known:
            self._on_trial()
            trial = self._trials.run(promoted)
            known[form] = math.inf if trial.overflowed else judge(self._apart(trial))
        return known[form]

    def _apart(self, trial: Trial) -> Trial:
        return trial if trial.fault else replace(trial, answers=self._baseline.stacks.apart(trial.answers))


def choose_promotions(
    ladder: Ladder,
    kept: Promoted,
    deciding: Evaluator,
    ranking: Evaluator,
    allowance: float,
    work: Counter[str],
) -> dict[str, Promotion]:
    """What to promote beyond `kept`, so that the budget's usage is within `allowance`.

    An int8 layer errs far more than a 16-bit one. So the 16-bit network is settled first, as if it had no int8,
    and then the rest of the budget goes to the layers that save the most in int8. In the same way, 16-bit weights
    are settled with all data in float32, and only then is it asked which data may have 16 bits.

    `work` has each layer's multiplications in one ranking trial.
    """
    if ranking.error(kept) < _SHARE_OF_THE_ERROR * deciding.error(kept):
        ranking = deciding
    saved = savings(ladder, work)
    affordable = min(max(_MULTIPLICATIONS_FOR_16_BITS // (work.total() or 1), _FEWEST_TRIALS), MOST_TRIALS)

    def among(
        promotions: Mapping[str, str],
        settled: Promoted,
        worth: Mapping[str, float] | None,
        trials: int = MOST_TRIALS,
    ) -> Costs:
        def promoted(lowered: frozenset[str]) -> Promoted:
            return {**settled, **{name: dtype for name, dtype in promotions.items() if name not in lowered}}

        return search(
            list(promotions),
            lambda lowered: deciding.usage(promoted(lowered)),
            allowance,
            estimate=lambda lowered: ranking.error(promoted(lowered)),
            savings=worth,
            trials=trials,
        )

    to_8_bits = {name: INT8 for name in ladder.in_4_bits if name not in kept}
    if to_8_bits and deciding.usage({**kept, **to_8_bits}) <= allowance:
        return {name: Promotion(INT8, cost) for name, cost in among(to_8_bits, kept, saved).items()}

    from_quantized = {name: ladder.next_wider(name) for name in ladder.quantized_sizes if name not in kept}
    unquantized = {**kept, **from_quantized}
    chosen: dict[str, Promotion] = {}

    def rungs() -> Promoted:
        return {name: promotion.rung for name, promotion in chosen.items()}

    in_16_bits = [name for name in ladder.layers if unquantized.get(name) != FLOAT32]
    if in_16_bits and deciding.usage(unquantized) > allowance:
        data = {
            name: ladder.for_wide_data(name)
            for name in in_16_bits
            if ladder.rounds_data(name) and kept.get(name) != WIDE_DATA
        }
        weights = {name: FLOAT32 for name in in_16_bits if name in ladder.half_sizes}
        costs = among(weights, {**unquantized, **data}, ladder.half_sizes, affordable)
        chosen = {name: Promotion(FLOAT32, cost) for name, cost in costs.items()}
        data = {name: rung for name, rung in data.items() if name not in chosen}
        costs = among(data, {**unquantized, **rungs()}, None, affordable)
        if costs and _is_little(data.keys() - costs.keys(), ladder.half_sizes):
            costs = dict.fromkeys(data) | costs
        chosen |= {name: Promotion(data[name], cost) for name, cost in costs.items()}

    from_quantized = {name: dtype for name, dtype in from_quantized.items() if name not in chosen}
    costs = among(from_quantized, {**kept, **rungs()}, saved)
    return chosen | {name: Promotion(from_quantized[name], cost) for name, cost in costs.items()}


def _is_little(narrow: Iterable[str], sizes: Mapping[str, int]) -> bool:
    """Whether so few products would keep 16-bit data that the converters around them would cost more."""
    return sum(sizes.get(name, 0) for name in narrow) < _LEAST_NARROW_SHARE * sum(sizes.values())
