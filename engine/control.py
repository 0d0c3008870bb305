"""How a caller bounds a model and one run, and what a run reports as it goes."""

import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.errors import Cancelled, TooLarge

Observer = Callable[[str, float, Mapping[str, Any]], None]
"""Called after each layer with its name, its time in milliseconds, and its outputs by tensor name."""


@dataclass(frozen=True)
class ModelLimits:
    """Bounds on an untrusted model's structure."""

    max_nodes: int = 1_000_000
    max_subgraph_depth: int = 16


class RunControl:
    """Lets another thread stop a run, and limits the working memory that the run may take."""

    def __init__(
        self, max_bytes: int | None = None, *, patience_seconds: float | None = None, is_suspect: bool = False
    ) -> None:
        self.max_bytes = max_bytes
        self.patience_seconds = patience_seconds
        """How long the caller can wait for a worker. Then the run raises `WorkerBusy`."""
        self.is_suspect = is_suspect
        """Whether it may well crash, and so should have a worker apart from other runs'."""
        self._cancelled = False
        self._stoppers: list[Callable[[], None]] = []
        self._lock = threading.Lock()

    def cancel(self) -> None:
        with self._lock:
            self._cancelled = True
            for stop in self._stoppers:
                stop()

    def raise_if_cancelled(self) -> None:
        if self._cancelled:
            raise Cancelled("the run was stopped before it finished.")

    @contextmanager
    def stopped_by(self, stop: Callable[[], None]) -> Iterator[None]:
        """While inside, `cancel` calls `stop`; whatever that makes the body raise becomes `Cancelled`."""
        with self._lock:
            self.raise_if_cancelled()
            self._stoppers.append(stop)
        try:
            yield
        except Exception:
            self.raise_if_cancelled()
            raise
        finally:
            with self._lock:
                self._stoppers.remove(stop)


@dataclass
class Run:
    """The state of one run, passed to each partition in turn."""

    control: RunControl | None = None
    observer: Observer | None = None
    overflows: list[str] = field(default_factory=list)
    """Layers in which a finite value became infinite on narrowing."""
    nans: list[str] = field(default_factory=list)
    """Watched layers that gave a NaN."""
    kept: dict[object, Any] = field(default_factory=dict)
    """By executable: what it keeps for the next time that this run calls it, as a loop does."""
    draws: Counter[str] = field(default_factory=Counter)
    """How often each seeded layer has run, so that each trip of a loop gets new numbers."""
    on_one_thread: bool = False
    """Asks a backend that packs to leave the other threads to other runs."""

    def next_request(self) -> "Run":
        """Its findings are added to this run's."""
        return replace(self, draws=Counter())


def string_sizes(value: Any) -> NDArray[np.int64]:
    """The bytes that a copy of each string would take, in a tensor or a sequence. Empty for other values."""
    if isinstance(value, list):
        return np.concatenate([np.zeros(0, np.int64), *(string_sizes(item).ravel() for item in value)])
    if not (isinstance(value, np.ndarray) and value.dtype == object):
        return np.zeros(0, np.int64)
    return np.fromiter(map(sys.getsizeof, value.flat), np.int64, value.size).reshape(value.shape)


def check_text(layer: str, values: Iterable[Any], max_bytes: int) -> None:
    """Counts a string once for each element that holds it, as whatever reads the values next may copy it."""
    for value in values:
        is_text = isinstance(value, np.ndarray) and value.dtype == object
        if is_text and value.size * sys.getsizeof("") > max_bytes:  # Too many even to measure.
            raise too_much_text(layer)
        if (max_bytes := max_bytes - int(string_sizes(value).sum())) < 0:
            raise too_much_text(layer)


def too_much_text(layer: str) -> TooLarge:
    return TooLarge(f'layer "{layer}": the run\'s text needs more memory than its limit allows.')
