"""For running several requests at once: which thread runs whom."""

import heapq
import math
from collections.abc import Sequence

# A lane reads every weight, so it needs enough rows to be worth that, and few enough to stay in the cache.
_FEWEST_ROWS, _MOST_ROWS = 48, 256
_WORST_BALANCE = 1.15


def deal(rows: Sequence[int], threads: int) -> list[list[int]]:
    """The requests' positions, lane by lane. One lane holds them all unless every thread gets a fair share.

    Threads that have lanes of their own never wait for each other, and never read each other's caches.
    """
    total = sum(rows)
    if total >= threads * _FEWEST_ROWS:
        for count in range(threads * math.ceil(total / threads / _MOST_ROWS), 0, -threads):
            lanes = _balanced(rows, count) if count <= len(rows) else []
            if (
                lanes
                and max(sum(rows[its] for its in lane) for lane in lanes) * count <= total * _WORST_BALANCE
            ):
                return lanes
    return [list(range(len(rows)))]


def _balanced(rows: Sequence[int], count: int) -> list[list[int]]:
    lanes: list[list[int]] = [[] for _ in range(count)]
    loads = [(0, lane) for lane in range(count)]
    for position in sorted(range(len(rows)), key=rows.__getitem__, reverse=True):
        load, lightest = loads[0]
        lanes[lightest].append(position)
        heapq.heapreplace(loads, (load + rows[position], lightest))
    return [lane for lane in lanes if lane]
