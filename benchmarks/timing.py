"""Times rivals in turns, so that a noisy machine slows them all alike."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

Runner = Callable[[Mapping[str, Any]], object]

# Idle threads spin for a while after a run. The pause lets one rival's stop before the next one starts.
_PAUSE = 0.06
_TURN = 0.12


def interleaved_ms(
    runners: Mapping[str, Runner], feeds: Sequence[Mapping[str, Any]], rounds: int
) -> dict[str, float]:
    """Each runner's median over its turns of the median time for a request; for several feeds, their mean."""
    turns: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(rounds):
        for name, run in runners.items():
            time.sleep(_PAUSE)
            run(feeds[-1])
            passes: list[float] = []
            while sum(passes) < _TURN:
                start = time.perf_counter()
                for feed in feeds:
                    run(feed)
                passes.append(time.perf_counter() - start)
            turns[name].append(statistics.median(passes) / len(feeds) * 1e3)
    return {name: statistics.median(times) for name, times in turns.items()}
