"""Keeps an upload from being handed a stored network that earlier rules built otherwise. See engine.editions."""

from engine import EDITION, FIRST_EDITION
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
    *earlier, renewed = _ids(upload)
    if record := await current_record(builder, upload):
        return record.network_id
    taken = [each for each in earlier if each in builder.registry.network_ids()]
    for wanted in taken:
        stored = await builder.ensure(wanted, builder.registry.resolve(wanted).record)
        if not stored.description.outdated:
            return wanted
    return renewed if earlier[0] in taken else earlier[0]


def _ids(upload: Upload) -> list[str]:
    """The usual one, and then the second id of each later edition."""
    editions = (None, *range(FIRST_EDITION + 1, EDITION + 1))
    return [network_id(upload.files, upload.options.changed(), edition) for edition in editions]
