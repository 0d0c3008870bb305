"""What can be done with networks other than running them: create, compare, describe, list, export and delete."""

import asyncio
import zipfile
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePath
from typing import Any

import engine
from service.builds.builder import Builder, Built
from service.builds.candidates import Question
from service.builds.comparison import compare
from service.builds.editions import identify
from service.builds.flights import STORING
from service.builds.processes import ChildProcesses, Progress
from service.builds.speed import read_note
from service.builds.tasks import BUILT_FOLDER, EXPORT_FOLDER, Export
from service.builds.uploads import Upload
from service.catalog.refs import is_network_id, parse_name_ref
from service.catalog.registry import Registry, Target
from service.errors import MalformedRequest, NotFound, StoreUnavailable, quoted
from service.naming import Naming
from service.serving.pool import NetworkPool
from service.storage.cache import Cache
from service.storage.records import Record, network_id, now, source_id
from service.storage.store import Store
from service.storage.threads import in_store_thread
from service.wire.schemas import Comparison, Network, NetworkEntry, NetworkPage


@dataclass
class Networks:
    store: Store
    registry: Registry
    cache: Cache
    builder: Builder
    processes: ChildProcesses
    pool: NetworkPool

    async def resolve(self, ref: str) -> Target:
        """The result is still current when this returns, so the caller can accept a request for it."""
        try:
            return self.registry.resolve(ref)
        except (NotFound, StoreUnavailable):
            # Another server may have just stored it.
            await in_store_thread(self.registry.find, ref)
            return self.registry.resolve(ref)

    async def current(self, ref: str) -> Record:
        """As the store has it now: what is built on must not be a poll behind another server's change."""
        target = await in_store_thread(self.registry.find, ref)
        return (await in_store_thread(self.registry.find, target.record.network_id)).record

    async def optimize(self, upload: Upload, progress: Progress | None = None) -> Network:
        wanted = await identify(self.builder, upload)
        try:
            return await self._build_and_publish(wanted, upload, progress)
        except NotFound:
            # A delete came between. The upload is still here, so it creates the network again.
            return await self._build_and_publish(wanted, upload, progress)

    async def compare(self, upload: Upload, question: Question, progress: Progress) -> Comparison:
        findings = await compare(self.builder, upload, question, progress)
        winner = replace(upload, options=findings.winner.options)
        return findings.document(await (self.optimize if question.stores_winner else self._preview)(winner))

    async def publish(self, ref: str, name: str, replaces: bool) -> Network:
        built = await self.built(record := await self.current(ref))
        return self._document(await self._publish(record, built, name, replaces, None), built)

    async def default_for(
        self, task: str | None, modality: str, preferred: str | None, made_for: Collection[str] = ()
    ) -> str:
        """The name for a request that gives none. With no `task`, any will do whose first is among `made_for`."""

        async def suits(ref: str) -> bool:
            with suppress(NotFound, StoreUnavailable):
                record = self.registry.resolve(ref).record
                tasks = await self._tasks(record) if record.has_tasks and record.modality == modality else []
                return bool(tasks) and task in (None, *tasks) and (not made_for or tasks[0] in made_for)
            return False

        if preferred:
            await self.resolve(preferred)  # If it is missing, no other model may answer in its place.
            if await suits(preferred):
                return preferred
        names = [name for name in self.registry.names() if await suits(name)]
        if preferred and not names:
            return preferred
        if len(names) == 1:
            return names[0]
        does = f"can {task} {modality}s" if task else "takes texts"
        if not names:
            raise NotFound(
                f'the request has no "model", and no named network {does}. Publish one under a name.'
            )
        raise MalformedRequest(
            f'the request has no "model", and each of {", ".join(map(quoted, names[:10]))} {does}. '
            "Name one, or start the server with --default-model."
        )

    async def _tasks(self, record: Record) -> list[str]:
        if record.tasks is not None:
            return record.tasks
        info = (await self.built(record)).description.task
        return info.tasks if info else []

    async def describe(self, ref: str) -> Network:
        target = await self.resolve(ref)
        return self._document(target, await self.built(target.record))

    async def built(self, record: Record) -> Built:
        if slot := self.pool.loaded().get(record.network_id):
            assert slot.scheduler is not None
            description = slot.scheduler.network.description
            note = await asyncio.to_thread(read_note, self.cache.folder(record.network_id))
            return Built(description, cached=True, note=note)
        return await self.builder.ensure(record.network_id, record)

    async def page(self, limit: int, cursor: str | None) -> NetworkPage:
        records = sorted(self.registry.records(), key=_position, reverse=True)
        rest = [record for record in records if not cursor or _position(record) < cursor]
        shown, refs = rest[:limit], self.registry.refs()
        heads = [self._head(record, refs) for record in shown]
        entries = await asyncio.to_thread(lambda: [self._entry(head) for head in heads])
        following = _position(shown[-1]) if len(rest) > limit else None
        return NetworkPage(networks=entries, next=following, unreadable=self.registry.unreadable())

    async def example_inputs(self, record: Record) -> dict[str, Any] | None:
        """Read from the cache: looking at a network must not take memory from those that are serving."""
        read = partial(engine.read_example_inputs, self.cache.folder(record.network_id))
        return await self.builder.with_cache_entry(record, partial(asyncio.to_thread, read))

    async def export(self, ref: str, folder: Path) -> Path:
        """Writes model.onnx under `folder`; or model.zip, if the model needs external data."""
        record = (await self.resolve(ref)).record
        work = Export(cache_entry=self.cache.folder(record.network_id))
        await self.builder.with_cache_entry(record, partial(self.processes.run, folder, work))
        return next((folder / EXPORT_FOLDER).iterdir())

    async def export_samples(self, ref: str, folder: Path) -> Path:
        """Writes samples.zip under `folder`."""
        record = (await self.resolve(ref)).record

        def write() -> Path:
            with zipfile.ZipFile(path := folder / "samples.zip", "w") as archive:
                for index, sample in enumerate(self.store.fetch_samples(record, folder)):
                    with sample.open("rb") as file:
                        start = file.read(4)
                    own = PurePath(record.files.samples[index].name).suffix.lower()
                    suffix = {b"PK\x03\x04": ".npz", b"\x93NUM": ".npy"}.get(
                        start, own if own[1:].isalnum() else ""
                    )
                    archive.write(sample, f"{index}{suffix}")
            return path

        return await in_store_thread(write)

    async def delete(self, ref: str, retiring: Collection[str] = (), replaces: bool = False) -> None:
        if retiring and not is_network_id(ref):
            raise MalformedRequest(f'"retire" goes with a network id, and {quoted(ref)} is not one.')
        versions = [
            parse_name_ref(each) for each in (retiring if is_network_id(ref) else [ref]) if ":" in each
        ]
        for name in () if replaces else {version.name for version in versions}:
            numbers = [version.version or 0 for version in versions if version.name == name]
            await Naming(self.builder).check_retiring(name, numbers)
        if not is_network_id(ref):
            await in_store_thread(self.registry.retire, ref)
            return
        record = await in_store_thread(self.registry.delete, ref, retiring)
        await self.forget(ref)
        if record is not None:
            await in_store_thread(self.store.delete_upload, record.upload)

    async def forget(self, deleted_id: str) -> None:
        """Frees this server's memory and cache of a network whose record is gone."""
        await self.pool.forget(deleted_id)
        await self.builder.settle(deleted_id)
        if deleted_id not in self.registry.network_ids():
            await asyncio.to_thread(self.cache.discard, deleted_id)

    async def _build_and_publish(self, wanted: str, upload: Upload, progress: Progress | None) -> Network:
        built = await self.builder.ensure(wanted, upload, progress)
        target = self.registry.resolve(wanted)
        if upload.name is not None:
            target = await self._publish(target.record, built, upload.name, upload.replaces, progress)
        network = self._document(target, built)
        if upload.files.outside and upload.origin is None:
            return network.model_copy(
                update={"warnings": [*network.warnings, _outside_warning(upload, target)]}
            )
        return network

    async def _publish(
        self, record: Record, built: Built, name: str, replaces: bool, progress: Progress | None
    ) -> Target:
        async def prepare() -> None:
            has_room = self.pool.has_room_for(built.description.summary.weight_bytes_after)
            if has_room and self._is_serving(name) and record.network_id not in self.pool.loaded():
                await self.pool.load(record)  # Load fully, then swap: live traffic never waits.
            if progress is not None:
                progress(STORING, 0)

        return await Naming(self.builder).publish(name, record, replaces, prepare)

    async def _preview(self, upload: Upload) -> Network:
        """Describes the build in the upload's folder, and stores nothing."""
        description = await asyncio.to_thread(engine.read_description, upload.folder / BUILT_FOLDER)
        note = await asyncio.to_thread(read_note, upload.folder / BUILT_FOLDER)
        wanted = network_id(upload.files, upload.options.changed())
        record = Record(
            network_id=wanted,
            created=now(),
            options=upload.options.changed(),
            upload=wanted,
            files=upload.files,
            inputs=description.inputs,
            outputs=description.outputs,
        )
        return self._document(Target(record), Built(description, cached=False, note=note))

    def _is_serving(self, name: str) -> bool:
        try:
            return self.registry.resolve(name).record.network_id in self.pool.loaded()
        except (NotFound, StoreUnavailable):
            return False

    def _entry(self, head: dict[str, Any]) -> NetworkEntry:
        description = self.cache.peek(head["network_id"])
        return NetworkEntry(
            **head,
            summary=description.summary if description else None,
            accuracy=description.accuracy if description else None,
            speed=read_note(self.cache.folder(head["network_id"])).speed,
        )

    def _document(self, target: Target, built: Built) -> Network:
        description = built.description
        # A record that an older release wrote lacks the names of a TFLite signature.
        ports: dict[str, Any] = {"inputs": description.inputs, "outputs": description.outputs}
        return Network(
            **self._head(target.record, self.registry.refs()) | ports,
            name=target.name,
            version=target.version,
            cached=built.cached,
            layers=description.layers,
            summary=description.summary,
            accuracy=description.accuracy,
            speed=built.note.speed,
            batching=description.batching,
            text=description.text,
            image=None if description.text else description.task,
            warnings=[*description.warnings, *built.note.warnings],
        )

    def _head(self, record: Record, refs: dict[str, list[str]]) -> dict[str, Any]:
        return {
            "network_id": record.network_id,
            "refs": refs.get(record.network_id, []),
            "source_id": source_id(record.files),
            "created": record.created,
            "stored_bytes": record.files.size,
            "loaded": record.network_id in self.pool.loaded(),
            "options": _shown(record.options),
            "inputs": record.inputs,
            "outputs": record.outputs,
        }


def _outside_warning(upload: Upload, target: Target) -> str:
    if set(upload.files.outside) <= set(target.record.files.outside):
        return (
            f"{upload.files.outside_note()} Such files are stored with the network, and have no effect on it."
        )
    return f"{upload.files.outside_note()} They were not stored: the network exists, from an upload without them."


def _shown(options: dict[str, Any]) -> dict[str, Any]:
    try:
        return engine.Options(**options).shown()
    except engine.InvalidOptions:  # A newer release's option must not fail the whole list.
        return options


def _position(record: Record) -> str:
    return f"{int(record.created.timestamp()):012}{record.network_id}"
