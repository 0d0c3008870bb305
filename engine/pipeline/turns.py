"""The one timing loop. Rivals take turns, so that a noisy machine slows them all alike."""

import random
from collections.abc import Callable, Iterator, Sequence
from time import perf_counter

Work = Callable[[], object]


def rounds(rivals: Sequence[Work], turn_seconds: float) -> Iterator[list[list[float]]]:
    """Without end: for each rival, the milliseconds of each run in its turn.

    A quick run is repeated for `turn_seconds`, since its first finds the cache full of a rival's weights.
    """
    shuffler = random.Random(0)  # No rival always follows the same neighbour.
    while True:
        turns: list[list[float]] = [[] for _ in rivals]
        for index in shuffler.sample(range(len(rivals)), len(rivals)):
            end = (now := perf_counter()) + turn_seconds
            while not turns[index] or now < end:
                rivals[index]()
                before, now = now, perf_counter()
                turns[index].append((now - before) * 1e3)
        yield turns


def best_so_far(rivals: Sequence[Work], turn_seconds: float) -> Iterator[list[float]]:
    """After each round, each rival's quickest run yet. Other work only ever adds time."""
    best = [float("inf")] * len(rivals)
    for turns in rounds(rivals, turn_seconds):
        yield (best := [min(ms, *turn) for ms, turn in zip(best, turns, strict=True)])
