"""Finds few layers whose return to float32 brings a network within its budget."""

import heapq
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import cache

ErrorOf = Callable[[frozenset[str]], float]
"""The network's error when exactly these layers are lowered."""

# Each trial compiles and runs the network. Past these counts the search settles for a coarser answer.
_MOST_SPLITS = 80
_MOST_SECOND_CHANCES = 24


def search(candidates: Sequence[str], error_of: ErrorOf, budget: float) -> dict[str, float | None]:
    """The layers to raise, each with the error that it causes alone, if that was measured.

    Raising every candidate must be within the budget.
    """
    error_of = cache(error_of)
    everything = frozenset(candidates)
    ranking, costs = _most_harmful_first(candidates, error_of), dict[str, float | None]()

    def suffices(count: int) -> bool:
        costs.update(itertools.islice(ranking, max(0, count - len(costs))))
        return count >= len(candidates) or error_of(everything - set(list(costs)[:count])) <= budget

    too_few, enough = 0, 1
    while not suffices(enough):
        too_few, enough = enough, min(2 * enough, len(candidates))
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        too_few, enough = (too_few, middle) if suffices(middle) else (middle, enough)

    # The last one tipped the balance. An earlier one may have been made unnecessary by those after it.
    raised = list(costs)[:enough]
    for name in raised[-2::-1][:_MOST_SECOND_CHANCES]:
        if error_of(everything - set(raised) | {name}) <= budget:
            raised.remove(name)
    return {name: costs[name] for name in raised}


def _most_harmful_first(candidates: Sequence[str], error_of: ErrorOf) -> Iterator[tuple[str, float | None]]:
    """Halves the most harmful group until it is one layer, so k culprits among n cost about k log n trials."""
    groups = [(-error_of(frozenset(candidates)), len(candidates), tuple(candidates))]
    splits = 0
    while groups:
        negated_error, size, group = heapq.heappop(groups)
        if size == 1:
            yield group[0], -negated_error
        elif splits == _MOST_SPLITS:
            yield from ((name, None) for name in group)
        else:
            splits += 1
            for half in (group[: size // 2], group[size // 2 :]):
                heapq.heappush(groups, (-error_of(frozenset(half)), len(half), half))
