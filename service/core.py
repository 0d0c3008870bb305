"""The service without its HTTP: its parts, wired together, and the chores that run beside requests."""

import asyncio
import logging
import time
from collections.abc import Coroutine
from contextlib import suppress
from functools import cache
from pathlib import Path

import engine
from service.builds.builder import Builder
from service.builds.jobs import Jobs
from service.builds.processes import ChildProcesses
from service.catalog.registry import Registry
from service.errors import NotFound, Overloaded, StoreUnavailable, as_problem
from service.monitoring.metrics import Metrics
from service.monitoring.traffic import RecentTraffic
from service.networks import Networks
from service.serving.admission import Admission
from service.serving.inference import Inference
from service.serving.pool import NetworkPool
from service.serving.rollover import Rollover
from service.settings import Settings
from service.startup.entries import read_entries
from service.startup.publishing import Publisher
from service.storage.bucket import BucketObjects
from service.storage.cache import Cache
from service.storage.objects import FolderObjects, Objects
from service.storage.records import UnreadableDocument
from service.storage.store import Store
from service.storage.threads import in_store_thread
from service.storage.workspace import Workspace

log = logging.getLogger(__name__)

_SWEEP_EVERY_SECONDS = 3600
_LONGEST_PRELOAD_PAUSE_SECONDS = 30


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.threads = settings.threads or engine.default_threads()
        self.started = time.monotonic()
        self.metrics = Metrics()
        self.traffic = RecentTraffic()
        self.workspace = Workspace(settings.data_dir / "tmp")
        self.admission = Admission(settings, self.workspace)
        self.store = Store(_open_objects(settings))
        self.registry = Registry(self.store)
        self.cache = Cache(settings.data_dir / "cache", settings.cache_bytes, self.metrics)
        self.processes = ChildProcesses(settings, self.threads)
        self.builder = Builder(
            settings,
            self.store,
            self.registry,
            self.cache,
            self.workspace,
            self.processes,
            self.metrics,
            loaded_ids=lambda: self.pool.loaded(),
        )
        self.pool: NetworkPool = NetworkPool(settings, self.threads, self.builder, self.cache, self.metrics)
        self.inference = Inference(settings, self.pool, self.metrics, self.threads)
        self.networks = Networks(
            self.store, self.registry, self.cache, self.builder, self.processes, self.pool
        )
        self.rollover = Rollover(self.networks, self.registry, self.pool)
        self.jobs = Jobs(self.store)
        self.store_problem: str | None = None
        self._entries = {entry.name: entry for entry in read_entries(settings)}
        self._publisher = Publisher(settings, self.networks, self.workspace, asyncio.Lock())
        self.preloading = dict.fromkeys([*settings.preload, *self._entries], "it is loading")
        self.start_failure: str | None = None
        """Why the server can never be ready, and so must end."""
        self._drain_until: float | None = None
        self._list_backends = cache(engine.list_backends)
        self._chores: set[asyncio.Task[None]] = set()

    @property
    def draining(self) -> bool:
        return self._drain_until is not None

    @property
    def ready(self) -> bool:
        return not (self.preloading or self.draining or self.fatal_problems)

    @property
    def fatal_problems(self) -> list[str]:
        """What only a restart mends."""
        stuck = [
            f"a run of network {network_id} cannot be stopped. Restart the server to get its thread back."
            for network_id in self.stuck_ids
        ]
        return stuck + engine.backend_failures()

    @property
    def stuck_ids(self) -> list[str]:
        """The networks with a run that only a restart is likely to end."""
        return self.pool.stuck_ids(self.settings.stuck_run_seconds)

    async def backends(self) -> list[engine.BackendInfo]:
        return await asyncio.to_thread(self._list_backends)

    async def start(self) -> None:
        await asyncio.to_thread(self.workspace.sweep)
        await self._poll_store()
        await asyncio.to_thread(self.cache.trim)
        chores = [self._keep_polling(), self._keep_sweeping(), *map(self._preload, self.preloading)]
        for chore in chores:
            self._begin(chore)

    def check_store(self) -> None:
        """Spares a client from sending an upload that could not be kept."""
        if self.store_problem:
            raise StoreUnavailable(self.store_problem)

    def begin_draining(self) -> None:
        allowed = self.settings.shutdown_delay_seconds + self.settings.drain_timeout_seconds
        self._drain_until = self._drain_until or time.monotonic() + allowed

    async def close(self) -> None:
        for chore in self._chores:
            chore.cancel()
        await asyncio.gather(*self._chores, return_exceptions=True)
        await self.rollover.close()
        await self.jobs.close(grace_seconds=max((self._drain_until or 0) - time.monotonic(), 0))
        await self.builder.close()
        await self.processes.stop_idle(for_seconds=0)
        await self.pool.close()
        self.workspace.close()

    def _begin(self, chore: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(chore)
        self._chores.add(task)
        task.add_done_callback(self._chores.discard)

    async def _poll_store(self) -> None:
        before = self.registry.network_ids() | self.pool.known_ids()
        try:
            await in_store_thread(self.registry.refresh)
        except Exception as error:
            if self.store_problem is None:
                log.warning("the store does not answer; loaded networks keep serving", exc_info=error)
            self.store_problem = as_problem(error).error
            return
        if self.store_problem is not None:
            log.info("the store answers again")
        self.store_problem = None
        for deleted_id in before - self.registry.network_ids():
            self._begin(self.networks.forget(deleted_id))  # It waits for a build; the next poll must not.
        self.rollover.advance()

    async def _keep_polling(self) -> None:
        while True:
            await asyncio.sleep(self.settings.store_poll_seconds)
            await self._poll_store()
            self.pool.trim()
            await self.processes.stop_idle()

    async def _keep_sweeping(self) -> None:
        while True:
            try:
                await in_store_thread(self.store.sweep)
                await asyncio.to_thread(self.workspace.sweep)
                await self._sweep_cache()
            except Exception as error:
                log.warning("the sweep failed: %s", as_problem(error).error)
            await asyncio.sleep(_SWEEP_EVERY_SECONDS)

    async def _sweep_cache(self) -> None:
        """Drops the builds of networks that were deleted while this server was down, or as it died."""
        for network_id in await asyncio.to_thread(self.cache.network_ids) - self.registry.network_ids():
            with suppress(UnreadableDocument):
                if await in_store_thread(self.registry.reload, network_id) is None:
                    await self.networks.forget(network_id)

    async def _preload(self, ref: str) -> None:
        pause, entry = self.settings.store_poll_seconds, self._entries.get(ref)

        def tell(state: str) -> None:
            if state != self.preloading[ref]:
                self.preloading[ref] = state
                log.info("%s: %s", ref, state)

        while True:
            try:
                if entry:
                    await self._publisher.publish(entry, tell)
                    tell("it is loading")
                await self.pool.load((await self.rollover.resolve(ref)).record)
            except Exception as error:
                problem = as_problem(error)
                # Another server may yet publish what this one is to preload.
                if problem.code not in (Overloaded.code, StoreUnavailable.code, NotFound.code):
                    self.start_failure = f"{entry.label if entry else f'--preload {ref}'}: {problem.error}"
                    return
                self.preloading[ref] = problem.error
                log.warning("cannot preload %s yet: %s", ref, self.preloading[ref])
                await asyncio.sleep(pause)
                pause = min(pause * 1.5, _LONGEST_PRELOAD_PAUSE_SECONDS)
            else:
                del self.preloading[ref]
                log.info("%s is ready", ref)
                return


def _open_objects(settings: Settings) -> Objects:
    if settings.store and settings.store.startswith("s3://"):
        return BucketObjects(settings.store)
    return FolderObjects(Path(settings.store or settings.data_dir / "store"))
