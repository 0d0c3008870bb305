"""Times networks in turns beside the unmodified model, so that a noisy machine slows them all alike."""

import math
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from engine.errors import InvalidInput
from engine.network import Network
from engine.pipeline.turns import rounds
from engine.runtime.host import default_threads

Feed = Mapping[str, Any]
Runner = Callable[[Feed], object]

_LONGEST_TURN_SECONDS = 0.02
_ROUNDS_AIMED_AT = 20
_ROUNDS_ON_A_SAMPLE = 3  # In a row, so that its median drops a disturbed round even if time is short.
_BUSY_SHARE = 1 / 8  # Of each thread's time, spent waiting for a core.
_FATAL_ONLY = 4


@dataclass(frozen=True)
class Timing:
    """One rival's times. In each round, all the rivals ran the same sample."""

    samples: list[int]
    """For each round, which sample."""
    rounds_ms: list[float]
    machine_was_busy: bool = False
    """Other work kept the rivals waiting for a core. That slows ONNX Runtime most, whose threads spin."""

    @property
    def latency_ms(self) -> float:
        """The mean over the samples of each one's median."""
        by_sample = defaultdict(list)
        for sample, ms in zip(self.samples, self.rounds_ms, strict=True):
            by_sample[sample].append(ms)
        return statistics.fmean(map(statistics.median, by_sample.values()))

    def __add__(self, later: "Timing") -> "Timing":
        was_busy = self.machine_was_busy or later.machine_was_busy
        return Timing(self.samples + later.samples, self.rounds_ms + later.rounds_ms, was_busy)

    def is_slower_than(self, rival: "Timing", factor: float = 1) -> bool:
        """Whether it takes over `factor` times as long in more rounds than chance explains: a sign test."""
        slower = sum(own > factor * its for own, its in zip(self.rounds_ms, rival.rounds_ms, strict=True))
        count = len(self.rounds_ms)
        return slower == count or slower > count / 2 + math.sqrt(count)  # Two standard deviations.


@dataclass(frozen=True)
class Timings:
    networks: list[Timing]
    baseline: Timing | None
    """The unmodified model's, if ONNX Runtime runs it."""


def time_networks(
    networks: Sequence[Network],
    samples: Sequence[Any] | None = None,
    *,
    model: str | PathLike[str] | None = None,
    seconds: float = 3,
    min_rounds: int = 5,
    threads: int | None = None,
    progress: Callable[[float], None] = lambda fraction: None,
) -> Timings:
    """Times networks of one model for about `seconds`; and the file `model`, if given, on ONNX Runtime.

    `samples` are as for `optimize`. Without any, the networks' made-up request is used.
    """
    threads = threads or default_threads()
    feeds = _feeds(networks[0], samples or ())
    runners: list[Runner] = [network.run for network in networks]
    for run in runners:
        run(feeds[0])
    if original := model and _warm_session(Path(model), feeds[0], threads):
        runners.append(original)

    # Time may run out before every sample has had a round, and they may be sorted by size.
    order = random.Random(0).sample(range(len(feeds)), len(feeds))
    turn_seconds = min(_LONGEST_TURN_SECONDS, seconds / _ROUNDS_AIMED_AT / len(runners))
    ran: list[int] = []
    times: list[list[float]] = [[] for _ in runners]
    turns = rounds([partial(lambda run: run(feeds[ran[-1]]), run) for run in runners], turn_seconds)
    done, started, waited_before = 0.0, time.perf_counter(), _seconds_waited_for_a_core()
    while done < 1:
        progress(done)
        ran.append(order[len(ran) // _ROUNDS_ON_A_SAMPLE % len(order)])
        for rounds_ms, turn in zip(times, next(turns), strict=True):
            rounds_ms.append(statistics.median(turn))
        done = min(len(ran) / min_rounds, (time.perf_counter() - started) / seconds if seconds else 1)
    waited = _seconds_waited_for_a_core() - waited_before
    was_busy = waited > _BUSY_SHARE * threads * (time.perf_counter() - started)
    timings = [Timing(ran, rounds_ms, was_busy) for rounds_ms in times]
    return Timings(timings[: len(networks)], timings[-1] if original else None)


def _feeds(network: Network, samples: Sequence[Any]) -> list[Feed]:
    if samples and (encoder := network.encoder):
        return [encoder.own_feed(item) for item in encoder.sample_items(samples, network.inputs)]
    if samples:
        named = (its if isinstance(its, Mapping) else {network.inputs[0].name: its} for its in samples)
        return [network.check_inputs(sample) for sample in named]
    if (example := network.example_inputs()) is None:
        raise InvalidInput("no request could be made up for this model, so it cannot be timed. Give samples.")
    return [example]


def _seconds_waited_for_a_core() -> float:
    """By all of this process's threads so far, where Linux counts it."""
    nanoseconds = 0
    for counters in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError):  # The thread has ended.
            nanoseconds += int(counters.read_text().split()[1])
    return nanoseconds / 1e9


def _warm_session(model: Path, feed: Feed, threads: int) -> Runner | None:
    """The model as a user would run it, with the runtime's optimizations on. None if the runtime cannot."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = _FATAL_ONLY
    # Threads that spun on after a run would take the cores from the next rival.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    try:
        session = onnxruntime.InferenceSession(_as_onnx(model), options, ["CPUExecutionProvider"])

        def run(feed: Feed) -> object:
            return session.run(None, {name: value for name, value in feed.items() if value is not None})

        run(feed)
    except Exception:  # The runtime's errors have no common base.
        return None
    return run


def _as_onnx(model: Path) -> Path | bytes:
    with model.open("rb") as file:
        if file.read(8)[4:] != b"TFL3":
            return model
    from engine.importers.tflite import convert

    return convert(model.read_bytes()).SerializeToString()
