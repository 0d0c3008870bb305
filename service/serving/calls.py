"""One inference, whichever protocol asked for it."""

from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import orjson

import engine

Feed = dict[str, Any]

caller: ContextVar[Hashable] = ContextVar("caller", default=None)
"""Tells one client from another."""


class Batcher(Protocol):
    """How one kind of request shares a run. Only requests whose batchers are equal are merged."""

    def choose(self, feeds: Sequence[Feed]) -> list[int]:
        """Which of the waiting feeds run next. The first has waited longest, and must not be put off for ever."""

    def merge(self, feeds: Sequence[Feed]) -> Feed: ...

    def split(self, outputs: dict[str, Any], feeds: Sequence[Feed]) -> list[dict[str, Any]] | None:
        """Each feed's share of the outputs. With None, each feed is run again alone."""


@dataclass(slots=True)
class Call:
    decode: Callable[[Sequence[engine.TensorInfo]], Feed]
    """Makes the feed, given the network's inputs."""
    bulky: bool = False
    """Whether decoding takes too long for the event loop."""
    crowded: bool = False
    """Whether other requests may be waiting on the event loop."""
    outputs: tuple[str, ...] | None = None
    profile: bool = False
    debug: bool = False
    timeout_seconds: float | None = None
    batcher: Batcher | None = None
    """By default, requests are merged by rows if the network allows it."""
    execute: Callable[[engine.Network, Feed, engine.RunControl, bool], engine.RunResult] | None = None
    """Runs a feed that is not the network's tensors. The flag allows a rerun in float32."""
    advance: "Callable[[Outcome], Feed | None] | None" = None
    """Takes each run's outcome, on its thread. While it gives another feed, the request goes back to the queue."""
    runs_at_once: int = 1
    """How many of the network's runs may go on together, if that is more than the settings allow."""


@dataclass
class Layers:
    """The layers that ran. All plain runs of a network share one, so it is serialised once."""

    infos: list[engine.LayerInfo]

    def brief(self) -> list[dict[str, Any]]:
        return [
            {"name": layer.name, "op": layer.op, "backend": layer.backend, "dtype": layer.dtype}
            for layer in self.infos
        ]

    @cached_property
    def brief_json(self) -> orjson.Fragment:
        return orjson.Fragment(orjson.dumps(self.brief()))


@dataclass(slots=True)
class Outcome:
    outputs: dict[str, Any]
    output_bytes: int
    layers: Layers
    measurements: dict[str, engine.LayerMeasurement]
    warnings: list[str]
    queue_ns: int
    compute_ns: int
    batch_size: int

    def timing(self) -> dict[str, float]:
        return {
            "queue_ms": round(self.queue_ns / 1e6, 3),
            "compute_ms": round(self.compute_ns / 1e6, 3),
            "batch_size": self.batch_size,
        }


@dataclass(slots=True)
class Statistics:
    """A network's totals since the server started."""

    successes: int = 0
    success_ns: int = 0
    failures: int = 0
    failure_ns: int = 0
    queue_ns: int = 0
    compute_ns: int = 0
    input_ns: int = 0
    output_ns: int = 0
    rows: int = 0
    executions: int = 0
    last_inference_ms: int = 0


def size_of(value: Any) -> int:
    if isinstance(value, np.ndarray):
        return sum(map(len, value.ravel())) + value.nbytes if value.dtype.kind == "O" else value.nbytes
    if isinstance(value, dict):
        return sum(map(size_of, value.values()))
    if isinstance(value, list):
        return sum(map(size_of, value))
    return 8
