"""Built networks on local disk. Any entry may vanish at any time: the store can make it again."""

import logging
import os
import re
import threading
from collections.abc import Container
from contextlib import suppress
from pathlib import Path

import engine
from service.monitoring.metrics import Metrics
from service.storage.records import ID_PATTERN
from service.storage.workspace import remove_folder

log = logging.getLogger(__name__)

_ENTRY = re.compile(f"({ID_PATTERN})-")


class Cache:
    """One folder for each network and engine fingerprint. Its modification time is its last use."""

    def __init__(self, root: Path, limit_bytes: int, metrics: Metrics) -> None:
        root.mkdir(parents=True, exist_ok=True)
        self.limit_bytes = limit_bytes
        self.used_bytes = 0
        self.entries = 0
        self._root = root.resolve()
        self._fingerprint = engine.fingerprint()
        self._metrics = metrics
        self._lock = threading.RLock()

    def folder(self, network_id: str) -> Path:
        return self._root / f"{network_id}-{self._fingerprint}"

    def network_ids(self) -> set[str]:
        """Those with an entry, of whichever engine."""
        return {found[1] for entry in self._root.glob("*") if (found := _ENTRY.match(entry.name))}

    def peek(self, network_id: str) -> engine.Description | None:
        """The entry's description, without counting as a use."""
        try:
            return engine.read_description(self.folder(network_id))
        except engine.DamagedNetwork:
            return None

    def lookup(self, network_id: str) -> engine.Description | None:
        with self._lock:
            description = self.peek(network_id)
            if description is not None:
                with suppress(OSError):
                    os.utime(self.folder(network_id))
                self._metrics.cache_lookups.labels("hit").inc()
            elif self.folder(network_id).exists():
                self.discard_damaged(network_id)
            else:
                self._metrics.cache_lookups.labels("miss").inc()
            return description

    def add(self, network_id: str, built: Path, loaded: Container[str]) -> None:
        with self._lock:
            self._root.mkdir(exist_ok=True)  # People do free space by deleting the whole cache.
            remove_folder(self.folder(network_id))
            built.rename(self.folder(network_id))
            self.trim(loaded, spare=network_id)

    def discard_damaged(self, network_id: str) -> None:
        log.warning("the cache entry of network %s is damaged and will be rebuilt", network_id)
        self._metrics.cache_lookups.labels("damaged").inc()
        with self._lock:  # Servers with other CPUs may keep sound entries in this folder.
            remove_folder(self.folder(network_id))
            self._measure()

    def discard(self, network_id: str) -> None:
        with self._lock:
            for entry in list(self._root.glob(f"{network_id}-*")):
                remove_folder(entry)
            self._measure()

    def trim(self, loaded: Container[str] = (), spare: str | None = None) -> None:
        """Evicts the least recently used first, and the entries of loaded networks last."""
        with self._lock:
            sizes = self._measure()
            for entry in sorted(sizes, key=lambda entry: (entry.name[:24] in loaded, _last_use(entry))):
                if self.used_bytes <= self.limit_bytes:
                    break
                if spare is None or entry != self.folder(spare):
                    remove_folder(entry)
                    self.used_bytes -= sizes[entry]
                    self.entries -= 1
                    self._metrics.cache_evictions.inc()

    def _measure(self) -> dict[Path, int]:
        sizes = {entry: _size(entry) for entry in self._root.glob("*")}
        self.used_bytes, self.entries = sum(sizes.values()), len(sizes)
        return sizes


def _size(entry: Path) -> int:
    try:
        return sum(path.stat().st_size for path in entry.rglob("*") if path.is_file())
    except FileNotFoundError:
        return 0


def _last_use(entry: Path) -> float:
    try:
        return entry.stat().st_mtime
    except FileNotFoundError:
        return 0
