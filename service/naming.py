"""Moves names from one network to another, unless that would change what they mean to their clients."""

import asyncio
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from engine.errors import EngineError
from service.builds.builder import Builder
from service.builds.tasks import VECTORS_FILE, Embed
from service.catalog.meaning import declared_change, is_same_model, measured_change
from service.catalog.registry import NameMoved, Target
from service.errors import MeaningChanged, NotFound, Overloaded, Reported, StorageFull
from service.storage.records import Record, UnreadableDocument, source_id
from service.storage.threads import in_store_thread
from service.storage.workspace import remove_folder


@dataclass
class Naming:
    builder: Builder

    async def publish(
        self, name: str, wanted: Record, replace: bool, prepare: Callable[[], Awaitable[None]]
    ) -> Target:
        """`prepare` is awaited once nothing speaks against the move, and before it is made."""
        registry = self.builder.registry
        while True:
            served = None
            if not replace:
                served = await in_store_thread(registry.latest_version, name)
                if served and (change := await self._change(f"{name}:{served}", wanted.network_id)):
                    raise MeaningChanged(
                        f'"{name}" stays at version {served}, because {change}. Network {wanted.network_id} is '
                        'stored. Give it another name, or send "replace" (--replace) if the clients are ready.'
                    )
            await prepare()
            try:
                return await in_store_thread(registry.publish, name, wanted.network_id, served)
            except NameMoved:
                continue  # Someone else published meanwhile, so it is their network that this one follows.

    async def check_retiring(self, name: str, numbers: Collection[int]) -> None:
        """Without its latest version, a name falls back to the highest that remains."""
        registry = self.builder.registry
        served = await in_store_thread(registry.latest_version, name)
        remaining = [number for number in registry.versions(name) if number not in numbers]
        if served not in numbers or not remaining:
            return
        if change := await self._change(f"{name}:{served}", f"{name}:{remaining[-1]}"):
            raise MeaningChanged(
                f'"{name}" would fall back to version {remaining[-1]}, and {change}. Delete the whole name, or '
                'send "replace" (--replace) if the clients are ready.'
            )

    async def _change(self, served_ref: str, wanted_ref: str) -> str | None:
        try:
            served, wanted = (self.builder.registry.resolve(ref).record for ref in (served_ref, wanted_ref))
        except NotFound:
            return None  # It has just been deleted.
        except UnreadableDocument as error:
            return _cannot_compare(error)
        if not (served.has_tasks or wanted.has_tasks):
            return None  # Nothing says what a tensor means, and models are retrained.
        if served.edition == wanted.edition and is_same_model(served, wanted):
            return None
        try:
            return await self._change_in_texts(served, wanted)
        except (EngineError, Reported) as error:
            if error.code in (Overloaded.code, StorageFull.code):
                raise
            return _cannot_compare(error)

    async def _change_in_texts(self, served: Record, wanted: Record) -> str | None:
        before, after = [
            (await self.builder.ensure(record.network_id, record)).description for record in (served, wanted)
        ]
        if before.task is None:
            keeps_tensors = after.task is None or source_id(served.files) == source_id(wanted.files)
            return None if keeps_tensors else "it would change from a model of tensors to one with a task"
        if after.task is None:
            return f"it would no longer take {before.task.modality}s"
        change = declared_change(before.task, after.task)
        if change or before.task.labels or before.task.generates:
            return change
        return measured_change(before, after, await self._vectors(served), await self._vectors(wanted))

    async def _vectors(self, record: Record) -> NDArray[np.float32]:
        """From a child process: comparing networks must not take memory from those that are serving."""
        builder, folder = self.builder, self.builder.workspace.new_folder()
        work = Embed(network=builder.cache.folder(record.network_id))
        try:
            await builder.with_cache_entry(record, partial(builder.processes.run, folder, work))
            vectors: NDArray[np.float32] = await asyncio.to_thread(np.load, folder / VECTORS_FILE)
            return vectors
        finally:
            await asyncio.to_thread(remove_folder, folder)


def _cannot_compare(error: Exception) -> str:
    return f"this server cannot compare the two networks ({str(error).rstrip('.')})"
