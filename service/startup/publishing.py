"""Makes a name serve its entry's model. Servers that start together over one store agree on one version."""

import asyncio
import logging
import os
import sys
from asyncio.subprocess import PIPE
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import engine
from service.builds.candidates import DEFAULT_SECONDS, pose_question
from service.builds.uploads import Upload, unpack_if_zip
from service.errors import NotFound
from service.networks import Networks
from service.settings import Settings
from service.startup.entries import AUTO, Entry
from service.storage.records import Applied, Manifest
from service.storage.threads import in_store_thread
from service.storage.workspace import Workspace, remove_folder

log = logging.getLogger(__name__)


@dataclass
class Publisher:
    settings: Settings
    networks: Networks
    workspace: Workspace
    _one_at_a_time: asyncio.Lock

    async def publish(self, entry: Entry, tell: Callable[[str], None]) -> None:
        """An entry that the store has seen before is neither fetched nor built."""
        store, registry, built = self.networks.store, self.networks.registry, None
        digest = await asyncio.to_thread(entry.digest)
        while True:
            number, applied = await in_store_thread(store.last_applied, entry.name)
            served = await in_store_thread(registry.latest_version, entry.name)
            if applied and applied.digest == digest:
                if served > applied.after_version:
                    return  # It was published, and whoever has moved the name since had their reasons.
                with suppress(NotFound):  # Its network has been deleted.
                    await self.networks.publish(applied.network_id, entry.name, entry.replace)
                    return
            if built is None:
                built = await self._build(entry, tell)
            else:  # Another server may have been quicker, so this is only tried after a second look.
                claim = Applied(digest=digest, network_id=built, after_version=served)
                await in_store_thread(store.create_applied, entry.name, number + 1, claim)
                built = built if built in registry.network_ids() else None

    async def _build(self, entry: Entry, tell: Callable[[str], None]) -> str:
        def progress(stage: str, fraction: float) -> None:
            tell(f"it is being built: {stage}")

        tell("it is waiting for its turn")
        async with self._one_at_a_time:  # An export takes as much memory as a build.
            folder = self.workspace.new_folder()
            try:
                tell("it is being fetched")
                files = await asyncio.to_thread(
                    unpack_if_zip, folder, await _stage(entry, folder), self.settings
                )
                upload = Upload(folder, files, engine.Options(**entry.options), name=None)
                if entry.precision == AUTO:
                    question = pose_question(upload.options, {}, "latency", DEFAULT_SECONDS)
                    network = (await self.networks.compare(upload, question, progress)).winner
                else:
                    network = await self.networks.optimize(upload, progress)
            finally:
                await asyncio.to_thread(remove_folder, folder)
        for warning in network.warnings:
            log.warning("%s: %s", entry.name, warning)
        return network.network_id


async def _stage(entry: Entry, folder: Path) -> Manifest:
    """In a process of its own, which takes PyTorch's memory with it when it ends."""
    paths = os.pathsep.join(str(Path(each).absolute()) for each in sys.path)
    command = (sys.executable, "-P", "-m", "service.cli.staging", str(folder), entry.model_dump_json())
    process = await asyncio.create_subprocess_exec(
        *command, stdout=PIPE, stderr=PIPE, env=os.environ | {"PYTHONPATH": paths}
    )
    try:
        output, errors = await process.communicate()
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()
    if process.returncode:
        *_, last_line = ["", *errors.decode(errors="replace").splitlines()]
        raise engine.InvalidModel(last_line or f"fetching it ended with status {process.returncode}.")
    return Manifest.model_validate_json(output.splitlines()[-1])
