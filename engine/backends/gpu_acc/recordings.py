"""The recorded runs of every partition on one device, bounded in number and in memory."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass

import torch

from engine.backends.gpu_acc.findings import Findings

Key = tuple[object, Hashable, object]
"""A partition, everything about a request that a recording of it takes for granted, and the steps that ran."""

_MOST_WAITING = 4096
# Recording costs several plain runs, so more shapes in use than fit must not each be recorded over and over.
_RUNS_AFTER_A_SETBACK = 16


@dataclass
class Recording:
    replay: Callable[[], None] | None
    copies: Mapping[str, torch.Tensor]
    """What it reads besides weights, by the name on the host: its inputs, and sizes that it computes with."""
    findings: Findings
    """What it writes."""
    nbytes: int


class Recordings:
    """Used only during a turn on the device."""

    def __init__(self, max_bytes: int, max_count: int = 256) -> None:
        self.max_bytes = max_bytes
        self.max_count = max_count
        self.kept: OrderedDict[Key, Recording] = OrderedDict()
        """The least recently used comes first."""
        self._runs_to_wait: OrderedDict[Key, int] = OrderedDict()

    def find(self, key: Key) -> Recording | None:
        if key in self.kept:
            self.kept.move_to_end(key)
        return self.kept.get(key)

    def is_due(self, key: Key) -> bool:
        """Counts a plain run. A shape is recorded on its second, since many are seen only once."""
        left = self._runs_to_wait.pop(key, 1)
        if left:
            self._wait(key, left - 1)
        return not left

    def put_off(self, key: Key) -> None:
        self._wait(key, _RUNS_AFTER_A_SETBACK)

    def add(self, key: Key, recording: Recording) -> bool:
        """Whether that cost a recording its place."""
        self.kept[key] = recording
        count = len(self.kept)
        if recording.nbytes > self.max_bytes:
            self._evict(key)
        while (
            len(self.kept) > self.max_count
            or sum(kept.nbytes for kept in self.kept.values()) > self.max_bytes
        ):
            self._evict(next(iter(self.kept)))
        return len(self.kept) < count

    def clear(self, partition: object = None) -> None:
        """Drops those of one partition, or all."""
        for key in [key for key in self.kept if partition in (None, key[0])]:
            self._evict(key)

    def _evict(self, key: Key) -> None:
        # A traceback may hold the recording, and a graph that the collector freed would spoil a capture under way.
        self.kept.pop(key).replay = None
        self.put_off(key)

    def _wait(self, key: Key, runs: int) -> None:
        self._runs_to_wait[key] = runs
        if len(self._runs_to_wait) > _MOST_WAITING:
            self._runs_to_wait.popitem(last=False)
