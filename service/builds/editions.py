"""Keeps an upload from being handed a stored network that earlier rules built otherwise. See engine.editions."""

from engine import EDITION
from service.builds.builder import Builder
from service.builds.uploads import Upload
from service.storage.records import Record, network_id
from service.storage.threads import in_store_thread


async def current_record(builder: Builder, upload: Upload) -> Record | None:
    """Of the network that today's rules made of the upload."""
    for wanted in _ids(upload):
        record = await in_store_thread(builder.registry.reload, wanted)
        if record and record.edition >= EDITION:
            return record
    return None


async def identify(builder: Builder, upload: Upload) -> str:
    """The upload's usual id, unless an outdated network has that."""
    usual, renewed = _ids(upload)
    if record := await current_record(builder, upload):
        return record.network_id
    if usual not in builder.registry.network_ids():
        return usual
    stored = await builder.ensure(usual, builder.registry.resolve(usual).record)
    return renewed if stored.description.outdated else usual


def _ids(upload: Upload) -> tuple[str, str]:
    options = upload.options.changed()
    return network_id(upload.files, options), network_id(upload.files, options, EDITION)
