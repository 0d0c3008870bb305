"""Finds few layers, or layers that save little, whose promotion brings a network within its budget."""

import heapq
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache

ErrorOf = Callable[[frozenset[str]], float]
"""The network's error when, of the candidates, exactly these are lowered."""
Costs = dict[str, float | None]
"""Layers, each with the error that it causes alone, if that was measured."""

# Each trial runs the network. Past these counts the search settles for a coarser answer.
MOST_TRIALS = 160
_MOST_SECOND_CHANCES = 24
_MOST_FAILED_CHECKS = 3

_PARTS = 4
"""Quarters find one culprit in as few trials as halves do, and rank many layers in far fewer."""


def search(
    candidates: Sequence[str],
    error_of: ErrorOf,
    budget: float,
    *,
    estimate: ErrorOf | None = None,
    savings: Mapping[str, float] | None = None,
    trials: int = MOST_TRIALS,
) -> Costs:
    """The layers to promote. If nothing less is within the budget, that is all of them.

    `estimate` ranks the layers, and may be quicker and of another scale than `error_of`, which decides.
    With each layer's `savings`, the aim is to save much, rather than to keep many layers.
    `trials` bounds the ranking. With fewer than the most, the later steps are coarser too.
    """
    error_of = cache(error_of)
    estimate = cache(estimate or error_of)
    everything, costs = frozenset(candidates), Costs()

    def without_first(count: int) -> frozenset[str]:
        costs.update(itertools.islice(ranking, max(0, count - len(costs))))
        return everything - set(itertools.islice(costs, count))

    def suffices(count: int) -> bool:
        lowered = without_first(count)
        return not lowered or error_of(lowered) <= budget

    if not candidates or error_of(everything) <= budget:
        return {}
    if savings:
        ranking = _most_harm_per_saving_first(candidates, estimate, savings, trials)
    else:
        ranking = _most_harmful_first(candidates, estimate, trials)
    # This ranking is made as it is read, so the search starts from its top.
    grain = 1 if trials == MOST_TRIALS else math.ceil(len(candidates) / _PARTS / trials)
    too_few, enough = 0, len(candidates) if savings else grain
    while not suffices(enough):
        too_few, enough = enough, min(2 * enough, len(candidates))
    while enough - too_few > grain:
        middle = (too_few + enough) // 2
        too_few, enough = (too_few, middle) if suffices(middle) else (middle, enough)

    # The last one tipped the balance. An earlier one may do less harm, or have become unnecessary.
    lowered, too_much, failures = without_first(enough), estimate(without_first(too_few)), 0
    for name in list(costs)[:too_few][::-1][: _MOST_SECOND_CHANCES * trials // MOST_TRIALS]:
        # The estimate may mislead, so it rules nothing out until one check has failed.
        if not failures or (failures < _MOST_FAILED_CHECKS and estimate(lowered | {name}) < too_much):
            if error_of(lowered | {name}) <= budget:
                lowered |= {name}
            else:
                too_much, failures = min(too_much, estimate(lowered | {name})), failures + 1
    return {name: cost for name, cost in costs.items() if name not in lowered}


def _most_harmful_first(
    candidates: Sequence[str], error_of: ErrorOf, trials: int
) -> Iterator[tuple[str, float | None]]:
    """Splits the most harmful group until it is one layer, so k culprits among n cost about k log n trials."""
    groups = [(-error_of(frozenset(candidates)), len(candidates), tuple(candidates))]
    measured = 0
    while groups:
        negated_error, size, group = heapq.heappop(groups)
        if size == 1:
            yield group[0], -negated_error
        elif measured >= trials:
            yield from ((name, None) for name in group)
        else:
            step = math.ceil(size / _PARTS) if size > 2 * _PARTS else 1
            for part in (group[start : start + step] for start in range(0, size, step)):
                heapq.heappush(groups, (-error_of(frozenset(part)), len(part), part))
                measured += 1


def _most_harm_per_saving_first(
    candidates: Sequence[str], error_of: ErrorOf, savings: Mapping[str, float], trials: int
) -> Iterator[tuple[str, float | None]]:
    """Independent errors add as squares, so a layer's price is the square of its error."""
    size = math.ceil(len(candidates) / trials)
    groups = [candidates[start : start + size] for start in range(0, len(candidates), size)]
    measured = [(error_of(frozenset(group)), group) for group in groups]
    floor = error_of(frozenset())  # That of the other layers, which is not the group's doing.

    def price(error: float, group: Sequence[str]) -> float:
        own = error * error - floor * floor if math.isfinite(floor) else error
        return own / (sum(savings[name] for name in group) or 1)

    measured.sort(key=lambda found: -price(*found))
    for error, group in measured:
        yield from ((name, error if len(group) == 1 else None) for name in group)
