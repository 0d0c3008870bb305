"""Sees to it that a network is in the store and in the cache, with one build however many ask."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Container
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import engine
from service.builds.flights import STORING, Flights, uninterrupted
from service.builds.processes import ChildProcesses, Progress, Turn, ignore_progress
from service.builds.speed import SpeedNote, measure_speed, read_note, write_note
from service.builds.tasks import BUILT_FOLDER, Build
from service.builds.uploads import Upload
from service.catalog.registry import Registry
from service.errors import Overloaded, Reported, StorageFull, as_problem
from service.monitoring.metrics import Metrics
from service.settings import Settings
from service.storage.cache import Cache
from service.storage.records import Record, now
from service.storage.store import Store
from service.storage.threads import in_store_thread
from service.storage.workspace import Workspace, remove_folder

log = logging.getLogger(__name__)

_Used = TypeVar("_Used")
_BUILD_END, _TIMING_END = 0.88, 0.95  # Of a job's progress; the rest is storing.


@dataclass(frozen=True)
class Built:
    description: engine.Description
    cached: bool
    note: SpeedNote = field(default_factory=SpeedNote)


@dataclass
class Builder:
    settings: Settings
    store: Store
    registry: Registry
    cache: Cache
    workspace: Workspace
    processes: ChildProcesses
    metrics: Metrics
    loaded_ids: Callable[[], Container[str]]
    _flights: Flights[Built] = field(default_factory=Flights)

    async def ensure(
        self, network_id: str, wanted: Upload | Record, progress: Progress | None = None
    ) -> Built:
        """An upload creates the network if need be; a record only brings it back into the cache."""
        work = (
            partial(self._from_upload, network_id, wanted)
            if isinstance(wanted, Upload)
            else partial(self._from_record, wanted)
        )
        built, is_own = await self._flights.join(network_id, work, progress or ignore_progress)
        return replace(built, cached=built.cached or not is_own)

    async def with_cache_entry(self, record: Record, use: Callable[[], Awaitable[_Used]]) -> _Used:
        """An entry that `use` finds damaged is built again."""
        await self.ensure(record.network_id, record)
        try:
            return await use()
        except (Reported, engine.DamagedNetwork) as error:
            if error.code != engine.DamagedNetwork.code:
                raise
        await asyncio.to_thread(self.cache.discard_damaged, record.network_id)
        await self.ensure(record.network_id, record)
        return await use()

    async def settle(self, network_id: str) -> None:
        await self._flights.settle(network_id)

    async def close(self) -> None:
        await self._flights.close()

    async def fetch_origin(self, upload: Upload, progress: Progress) -> None:
        if origin := upload.origin:
            progress("fetch", 0)
            inherited = upload.files.samples == origin.files.samples
            await uninterrupted(
                in_store_thread(self.store.fetch_upload, origin, upload.folder, with_samples=inherited)
            )

    async def build(
        self,
        turn: Turn,
        network_id: str,
        upload: Upload,
        record: Record | None,
        progress: Progress,
        into: str = BUILT_FOLDER,
    ) -> engine.Description:
        """Builds into the upload's folder. A network that has a `record` keeps the layers that its search chose."""
        work = Build(
            files=upload.files,
            options=upload.options.changed(),
            raised=record.raised if record else [],
            edition=record.edition if record else engine.EDITION,
            max_nodes=self.settings.max_nodes,
            max_subgraph_depth=self.settings.max_subgraph_depth,
            into=into,
        )
        started = time.monotonic()
        try:
            await turn.run(upload.folder, work, progress, None)
        except Exception as error:
            problem = as_problem(error)
            self.metrics.builds.labels(problem.code).inc()
            log.info("the build of network %s failed: %s", network_id, problem.error)
            raise
        seconds = time.monotonic() - started
        self.metrics.builds.labels("ok").inc()
        self.metrics.build_seconds.observe(seconds)
        log.info("built network %s in %.1f s", network_id, seconds)
        try:
            return await asyncio.to_thread(engine.read_description, upload.folder / into)
        except engine.DamagedNetwork as error:
            raise Overloaded(
                f"the server cannot read what it built: {error} If it was upgraded in place, restart it."
            ) from error

    async def _from_upload(self, network_id: str, upload: Upload, progress: Progress) -> Built:
        record = await in_store_thread(self.registry.reload, network_id)
        is_winner = (upload.folder / BUILT_FOLDER).is_dir()  # A comparison has built and timed it.
        if record and (found := await asyncio.to_thread(self._look_up, record)):
            return (
                await asyncio.to_thread(self._with_new_speed, network_id, upload, found)
                if is_winner
                else found
            )
        if record is None:
            self.metrics.cache_lookups.labels("miss").inc()
        if is_winner:
            description = await asyncio.to_thread(engine.read_description, upload.folder / BUILT_FOLDER)
        else:
            await self.fetch_origin(upload, progress)
            description = await self._build_and_time(network_id, upload, record, progress)
        progress(STORING, _TIMING_END)
        # Another server may have stored the network, or deleted it, during the build.
        if await in_store_thread(self.registry.reload, network_id) is None:
            await in_store_thread(self._store_network, network_id, upload, description)
        return await self._add_to_cache(network_id, upload.folder, description)

    async def _from_record(self, record: Record, progress: Progress) -> Built:
        network_id = record.network_id
        if found := await asyncio.to_thread(self._look_up, record):
            return found
        # A network that is being deleted keeps its upload until the requests it accepted are loaded.
        current = await in_store_thread(self.registry.reload, network_id)
        record = current or record
        folder = self.workspace.new_folder()
        try:
            await uninterrupted(in_store_thread(self.store.fetch_upload, record, folder))
            upload = Upload(folder, record.files, engine.Options(**record.options), name=None)
            description = await self._build_and_time(network_id, upload, record, progress)
            return await uninterrupted(self._add_to_cache(network_id, folder, description))
        finally:
            await asyncio.to_thread(remove_folder, folder)

    async def _build_and_time(
        self, network_id: str, upload: Upload, record: Record | None, progress: Progress
    ) -> engine.Description:
        async with self.processes.turn() as turn:
            started = time.monotonic()
            description = await self.build(
                turn, network_id, upload, record, lambda stage, done: progress(stage, done * _BUILD_END)
            )
            if description.accuracy.samples != "none":
                progress("timing", _BUILD_END)
                edition = record.edition if record else engine.EDITION
                await measure_speed(turn, upload, edition, build_seconds=time.monotonic() - started)
        return description

    def _look_up(self, record: Record) -> Built | None:
        if (description := self.cache.lookup(record.network_id)) is None:
            return None
        if description.outdated and record.edition >= engine.EDITION:
            return None  # Of a deleted network whose id has been taken again.
        return Built(description, cached=True, note=read_note(self.cache.folder(record.network_id)))

    def _with_new_speed(self, network_id: str, upload: Upload, found: Built) -> Built:
        note = read_note(upload.folder / BUILT_FOLDER)
        with suppress(OSError):  # The cache may have dropped it since.
            write_note(self.cache.folder(network_id), note)
        return replace(found, note=note)

    def _store_network(self, network_id: str, upload: Upload, description: engine.Description) -> None:
        with self.store.changing_files(network_id):
            self._write_network(network_id, upload, description)

    def _write_network(self, network_id: str, upload: Upload, description: engine.Description) -> None:
        record = Record(
            network_id=network_id,
            created=now(),
            options=upload.options.changed(),
            upload=self.store.put_upload(network_id, upload.files, upload.folder, self.registry.records()),
            files=upload.files,
            inputs=description.inputs,
            outputs=description.outputs,
            raised=description.accuracy.raised,
            edition=engine.EDITION,
            tasks=description.task.tasks if description.task else [],
            modality=description.task.modality if description.task else "text",
        )
        try:
            self.registry.add(record)
        except StorageFull:
            # After any other failure the record may exist all the same, so its files are left to the sweep.
            if self.registry.reload(network_id) is None:
                self.store.delete_upload(record.upload)
            raise

    async def _add_to_cache(self, network_id: str, folder: Path, description: engine.Description) -> Built:
        note = await asyncio.to_thread(read_note, folder / BUILT_FOLDER)
        await asyncio.to_thread(self.cache.add, network_id, folder / BUILT_FOLDER, self.loaded_ids())
        return Built(description, cached=False, note=note)
