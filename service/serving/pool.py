"""The networks in memory: loaded on demand, unloaded least recently used first, never while in use."""

import asyncio
import logging
import time
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import engine
from service.builds.builder import Builder
from service.errors import DeadlineExceeded, Overloaded
from service.monitoring.metrics import Metrics
from service.serving.calls import Statistics
from service.serving.scheduler import Scheduler
from service.serving.threads import RunThreads
from service.settings import Settings
from service.storage.cache import Cache
from service.storage.records import Record

log = logging.getLogger(__name__)

_STOP_SECONDS = 2


@dataclass(eq=False)
class Slot:
    """One stay of a network in memory, from its first request to its unloading."""

    record: Record
    statistics: Statistics
    loading: asyncio.Task[None] = field(init=False)
    scheduler: Scheduler | None = None
    users: int = 0
    last_used: float = field(default_factory=time.monotonic)
    gone: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def memory_bytes(self) -> int:
        return self.scheduler.network.memory_bytes if self.scheduler else 0

    @property
    def waiting(self) -> int:
        return self.scheduler.waiting if self.scheduler else self.users

    async def loaded(self, deadline: float | None) -> Scheduler:
        """Only for a user of the slot. Loading goes on past the deadline, for the next request."""
        if self.scheduler is None:
            try:
                async with asyncio.timeout_at(deadline):
                    await asyncio.shield(self.loading)
            except TimeoutError:
                raise DeadlineExceeded(
                    "the request's deadline passed while its network was loading. Try again shortly."
                ) from None
        assert self.scheduler is not None
        return self.scheduler


class NetworkPool:
    """Used from the event loop only."""

    def __init__(
        self, settings: Settings, threads: int, builder: Builder, cache: Cache, metrics: Metrics
    ) -> None:
        self._settings = settings
        self._threads = threads
        self._builder = builder
        self._cache = cache
        self._metrics = metrics
        self._run_threads = RunThreads(settings.max_runs)
        self._open: dict[str, Slot] = {}  # Those that take new requests.
        self._slots: set[Slot] = set()  # Also those that are finishing their last.
        self._set_aside: set[str] = set()
        self._statistics: dict[str, Statistics] = {}
        # A run that will not stop keeps its scheduler here, even after the network was unloaded.
        self._schedulers: WeakKeyDictionary[Scheduler, str] = WeakKeyDictionary()
        self._one_load_at_a_time = asyncio.Lock()

    @property
    def memory_bytes(self) -> int:
        encoders = (slot.scheduler.network.encoder for slot in self._slots if slot.scheduler)
        shared = {key: size for encoder in encoders if encoder for key, size in encoder.shared_memory.items()}
        return sum(slot.memory_bytes for slot in self._slots) + sum(shared.values())

    @property
    def waiting(self) -> int:
        return sum(slot.waiting for slot in self._slots)

    def loaded(self) -> dict[str, Slot]:
        return {network_id: slot for network_id, slot in self._open.items() if slot.scheduler}

    def is_loaded(self, network_id: str) -> bool:
        slot = self._open.get(network_id)
        return slot is not None and slot.scheduler is not None

    def statistics(self, network_id: str) -> Statistics:
        return self._statistics.get(network_id) or Statistics()

    def known_ids(self) -> set[str]:
        return set(self._statistics)

    def stuck_ids(self, seconds: float) -> list[str]:
        """The networks with a run that was told to stop more than `seconds` ago, and still goes on."""
        return [
            network_id
            for scheduler, network_id in self._schedulers.items()
            if scheduler.overrun_seconds > seconds
        ]

    def has_room_for(self, weight_bytes: int) -> bool:
        resident = sum(slot.scheduler is not None for slot in self._slots)
        fits = self.memory_bytes + weight_bytes <= self._settings.memory_bytes
        return not resident or (fits and resident < self._settings.max_loaded_networks)

    def check_capacity(self, network_id: str) -> None:
        slot = self._open.get(network_id)
        if slot is not None and slot.users >= self._settings.max_queue:
            raise Overloaded(
                f"network {network_id} already holds {slot.users} requests (the server's --max-queue). "
                "Try again shortly."
            )

    def acquire(self, record: Record) -> Slot:
        """From here until `release`, neither a delete nor the memory budget can take the network away."""
        network_id = record.network_id
        self.check_capacity(network_id)
        slot = self._open.get(network_id)
        if slot is None:
            slot = self._open[network_id] = Slot(
                record, self._statistics.setdefault(network_id, Statistics())
            )
            self._slots.add(slot)
            self._set_aside.discard(network_id)
            slot.loading = asyncio.create_task(self._load(slot))
            slot.loading.add_done_callback(lambda _: self._after_loading(slot))
        slot.users += 1
        slot.last_used = time.monotonic()
        return slot

    def release(self, slot: Slot) -> None:
        slot.users -= 1
        self._drop_if_finished(slot)

    async def load(self, record: Record) -> engine.Network:
        slot = self.acquire(record)
        try:
            return (await slot.loaded(deadline=None)).network
        finally:
            self.release(slot)

    def set_aside(self, network_id: str, aside: bool) -> None:
        """Unloads a network on purpose. It is then not ready until a request or a load brings it back."""
        if aside:
            self._set_aside.add(network_id)
            self._unload(network_id)
        else:
            self._set_aside.discard(network_id)

    def is_set_aside(self, network_id: str) -> bool:
        return network_id in self._set_aside

    async def forget(self, network_id: str) -> None:
        """Unloads a deleted network, and returns once no accepted request needs its files."""
        self._unload(network_id)
        self._set_aside.discard(network_id)
        self._statistics.pop(network_id, None)
        if loads := [slot.loading for slot in self._slots if slot.record.network_id == network_id]:
            await asyncio.wait(loads)

    async def discard_damaged(self, slot: Slot) -> None:
        if self._open.get(slot.record.network_id) is slot:
            self._close(slot)
            await asyncio.to_thread(self._cache.discard_damaged, slot.record.network_id)

    def trim(self) -> None:
        """Comes back under the budget, which float32 reruns may have passed."""
        for scheduler in list(self._schedulers):
            scheduler.forgive()
        idle = [slot for slot in self._eviction_order() if not slot.users]
        for slot in idle:
            if slot.scheduler and self.memory_bytes > self._settings.memory_bytes:
                slot.scheduler.network.release_float32()
        for slot in idle:
            if self.memory_bytes > self._settings.memory_bytes and len(self._slots) > 1:
                self._close(slot)

    async def close(self) -> None:
        loads = [slot.loading for slot in self._slots]
        for loading in loads:
            loading.cancel()
        await asyncio.gather(*loads, return_exceptions=True)
        for slot in list(self._slots):
            self._close(slot)
        self._run_threads.close()
        while self.stuck_ids(0) and not self.stuck_ids(_STOP_SECONDS):
            await asyncio.sleep(0.01)

    async def _load(self, slot: Slot) -> None:
        try:
            await self._load_from_cache(slot)
        except engine.DamagedNetwork:
            await asyncio.to_thread(self._cache.discard_damaged, slot.record.network_id)
            await self._load_from_cache(slot)

    async def _load_from_cache(self, slot: Slot) -> None:
        network_id = slot.record.network_id
        built = await self._builder.ensure(network_id, slot.record)
        async with self._one_load_at_a_time:
            await self._make_room(built.description.summary.weight_bytes_after)
            network = await asyncio.to_thread(
                engine.load, self._cache.folder(network_id), threads=self._threads, isolated=True
            )
            slot.scheduler = Scheduler(
                network, slot.statistics, self._settings, self._run_threads, self._metrics
            )
        self._schedulers[slot.scheduler] = network_id
        self._metrics.loads.inc()
        log.info("loaded network %s", network_id)

    def _after_loading(self, slot: Slot) -> None:
        if slot.loading.cancelled() or slot.loading.exception():
            self._close(slot)
        self._drop_if_finished(slot)

    async def _make_room(self, weight_bytes: int) -> None:
        """A busy victim takes no new requests and finishes its own, so a cold network cannot starve."""
        for slot in self._eviction_order():
            if slot.scheduler and not slot.users and not self.has_room_for(weight_bytes):
                slot.scheduler.network.release_float32()
        while not self.has_room_for(weight_bytes):
            victim = self._eviction_order()[0]
            self._close(victim)
            await victim.gone.wait()

    def _eviction_order(self) -> list[Slot]:
        resident = [slot for slot in self._slots if slot.scheduler]
        return sorted(resident, key=lambda slot: (slot.users > 0, slot.last_used))

    def _unload(self, network_id: str) -> None:
        if slot := self._open.get(network_id):
            self._close(slot)

    def _close(self, slot: Slot) -> None:
        """The slot takes no new request, and goes when those that it has accepted are done."""
        if self._open.get(slot.record.network_id) is slot:
            del self._open[slot.record.network_id]
        self._drop_if_finished(slot)

    def _drop_if_finished(self, slot: Slot) -> None:
        if slot.users or not slot.loading.done() or self._open.get(slot.record.network_id) is slot:
            return
        if slot.scheduler is not None:
            slot.scheduler = None
            self._metrics.unloads.inc()
            log.info("unloaded network %s", slot.record.network_id)
        self._slots.discard(slot)
        slot.gone.set()
