"""Which networks exist and what their names point to: the store's truth, mirrored in memory.

Reading the mirror never blocks. The methods that go to the store block, so call them in a thread. No step
relies on this being the store's only server.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from engine.errors import did_you_mean
from service.catalog.refs import is_network_id, parse_name_ref
from service.errors import InUse, NotFound, StoreUnavailable, quoted
from service.storage.records import NewerDocument, Record, UnreadableDocument
from service.storage.store import DELETE_LEASE_SECONDS, Store, VersionEntry

_PARALLEL_READS = 16
_DELETE_WAIT_SECONDS = 15
Key = TypeVar("Key")
Value = TypeVar("Value")


@dataclass(frozen=True, slots=True)
class Target:
    """What a reference resolved to."""

    record: Record
    name: str | None = None
    version: int | None = None


class NameMoved(Exception):
    """The name's latest version is no longer the one that the caller saw."""


@dataclass(frozen=True)
class _Unreadable:
    why: str
    newer: bool


@dataclass(frozen=True)
class _History:
    """The versions of one name. Versions and tombstones are only ever added."""

    live: dict[int, str | _Unreadable]
    retired: frozenset[int]

    @property
    def latest(self) -> int:
        return max(self.live, default=0)

    @property
    def next_number(self) -> int:
        return max([0, *self.live, *self.retired]) + 1


_NO_HISTORY = _History({}, frozenset())


class Registry:
    def __init__(self, store: Store) -> None:
        self._store = store
        # Held over a read and its merge, but never over a write: a slow one must not hold up the poll.
        self._lock = threading.RLock()
        self._turns = [threading.Lock() for _ in range(64)]
        # Both are replaced, never changed, so that the event loop reads them without the lock.
        self._records: dict[str, Record | _Unreadable] = {}
        self._names: dict[str, _History] = {}
        self._resolved: dict[str, Target] = {}
        self._footprints: dict[str, dict[Hashable, int]] = {}  # By upload.

    def resolve(self, ref: str) -> Target:
        resolved = self._resolved  # Taken first: a change meanwhile then discards what is added to it.
        if (target := resolved.get(ref)) is None:
            target = resolved[ref] = self._look_up(ref)
        return target

    def network_ids(self) -> set[str]:
        return set(self._records)

    def records(self) -> list[Record]:
        return [record for record in self._records.values() if isinstance(record, Record)]

    def stored_bytes(self) -> int:
        """What the uploads take in the store. A file that several networks share counts once."""
        footprints = (self._footprints.get(record.upload, {}) for record in self.records())
        return sum(dict(file for footprint in footprints for file in footprint.items()).values())

    def unreadable(self) -> dict[str, str]:
        return {key: entry.why for key, entry in self._records.items() if isinstance(entry, _Unreadable)}

    def names(self) -> list[str]:
        return sorted(name for name, history in self._names.items() if history.live)

    def versions(self, name: str) -> list[int]:
        return sorted(self._names.get(name, _NO_HISTORY).live)

    def refs(self) -> dict[str, list[str]]:
        """For each network id, the versions that point to it."""
        refs = defaultdict(list)
        for name, history in sorted(self._names.items()):
            for number, network_id in sorted(history.live.items()):
                if isinstance(network_id, str):
                    refs[network_id].append(f"{name}:{number}")
        return dict(refs)

    def refresh(self) -> None:
        with self._lock:
            # Names first: a version is written after its record, so every record they need is listed.
            entries = list(self._store.version_entries())
            listed = self._store.network_ids()
            kept = {
                network_id: entry
                for network_id, entry in self._records.items()
                if network_id in listed and isinstance(entry, Record)
            }
            # One that has left the listing is asked for too: forgetting it by mistake costs a build.
            unsure = list((listed | self._records.keys()) - kept.keys())
            read = zip(unsure, _in_parallel(self._read, unsure), strict=True)
            self._records = kept | {network_id: entry for network_id, entry in read if entry is not None}
            self._footprints = {record.upload: self._footprints[record.upload] for record in self.records()}
            self._merge(entries)

    def find(self, ref: str) -> Target:
        """`resolve`, after asking the store about this one reference."""
        with self._lock:
            if is_network_id(ref):
                self.reload(ref)
            else:
                self._history(parse_name_ref(ref).name)
            return self.resolve(ref)

    def reload(self, network_id: str) -> Record | None:
        with self._lock:
            return self._record(network_id) if self._reread(network_id) else None

    def add(self, record: Record) -> None:
        """Creates the network, unless another server just did: then its copy of the upload is kept."""
        if not self._store.create_record(record):
            stored = self._store.read_record(record.network_id)
            if stored is not None and stored.upload != record.upload:
                self._store.delete_upload(record.upload)
        self._reread(record.network_id)

    def latest_version(self, name: str) -> int:
        """As the store has it now. It is 0 if the name has none."""
        return self._history(name).latest

    def publish(self, name: str, network_id: str, following: int | None = None) -> Target:
        """Makes the network the name's next version, unless it is the latest already.

        With `following`, it raises NameMoved unless that is still the latest version.
        """
        with self._turn(network_id):
            self._outwait_deletes(network_id)
            record = self.find(network_id).record
            while True:
                history = self._history(name)
                if history.live.get(number := history.latest) == network_id:
                    break
                if following not in (None, history.latest):
                    raise NameMoved
                if self._store.create_version(name, number := history.next_number, network_id):
                    break
            # This looks for deletes after writing, and `delete` for versions after announcing itself, so at
            # least one of two racing servers sees the other.
            self._outwait_deletes(network_id)
            if not (exists := self._reread(network_id)):
                self._store.retire_version(name, number)
            self._history(name)
            if not exists:
                raise NotFound(f"network {network_id} has just been deleted.")
            return Target(record, name, number)

    def retire(self, ref: str) -> None:
        """Retires `name:version`, or every version of `name`."""
        wanted = parse_name_ref(ref)
        live = self._history(wanted.name).live
        if not live or wanted.version not in (None, *live):
            self.resolve(ref)  # Raises NotFound, with what there is instead.
        try:
            # Oldest first, so that a crash half way never rolls the name back.
            for number in sorted(live) if wanted.version is None else [wanted.version]:
                self._store.retire_version(wanted.name, number)
        finally:
            self._history(wanted.name)

    def delete(self, network_id: str, retiring: Collection[str] = ()) -> Record | None:
        """Removes the record, and returns it if it was readable. Its upload is the caller's to delete.

        Versions that point to it must all be among `retiring`. They are retired once nothing can refuse.
        """
        with self._turn(network_id):
            try:
                record = self.find(network_id).record
            except NewerDocument:
                raise
            except UnreadableDocument:
                record = None
            self._refuse_if_named(network_id, retiring)
            announced = time.monotonic()
            with self._store.announcing_delete(network_id):
                self._refuse_if_named(network_id, retiring)
                if time.monotonic() - announced > DELETE_LEASE_SECONDS / 3:
                    raise StoreUnavailable("the store is too slow for a safe delete. Try again shortly.")
                for version in self.refs().get(network_id, ()):
                    self.retire(version)
                self._store.delete_record(network_id)
            self._reread(network_id)
            return record

    def _turn(self, network_id: str) -> threading.Lock:
        """Keeps this server's own publishes and deletes of one network apart."""
        return self._turns[hash(network_id) % len(self._turns)]

    def _outwait_deletes(self, network_id: str) -> None:
        deadline = time.monotonic() + _DELETE_WAIT_SECONDS
        while self._store.is_being_deleted(network_id):
            if time.monotonic() > deadline:
                raise StoreUnavailable(
                    f"a delete of network {network_id} has not finished. If its server died, it lapses "
                    f"within {DELETE_LEASE_SECONDS} seconds. Try again then."
                )
            time.sleep(0.1)

    def _look_up(self, ref: str) -> Target:
        if is_network_id(ref):
            return Target(self._record(ref))
        wanted = parse_name_ref(ref)
        live = self._names.get(wanted.name, _NO_HISTORY).live
        if not live:
            raise NotFound(f"there is no network {quoted(ref)}.{did_you_mean(wanted.name, self.names())}")
        number = max(live) if wanted.version is None else wanted.version
        if (network_id := live.get(number)) is None:
            versions = ", ".join(map(str, sorted(live)[-20:]))
            raise NotFound(f'"{wanted.name}" has no version {number}. It has {versions}.')
        if isinstance(network_id, _Unreadable):
            raise UnreadableDocument(network_id.why)
        return Target(self._record(network_id), wanted.name, number)

    def _record(self, network_id: str) -> Record:
        entry = self._records.get(network_id)
        if entry is None:
            raise NotFound(f'there is no network "{network_id}". GET /networks lists those that exist.')
        if isinstance(entry, _Unreadable):
            raise (NewerDocument if entry.newer else UnreadableDocument)(entry.why)
        return entry

    def _read(self, network_id: str) -> Record | _Unreadable | None:
        try:
            record = self._store.read_record(network_id)
        except UnreadableDocument as error:
            return _Unreadable(str(error), isinstance(error, NewerDocument))
        if record is not None and record.upload not in self._footprints:
            self._footprints[record.upload] = self._store.footprint(record)
        return record

    def _reread(self, network_id: str) -> bool:
        with self._lock:
            entry = self._read(network_id)
            if entry is not None:
                self._records = self._records | {network_id: entry}
            elif network_id in self._records:
                self._records = {key: kept for key, kept in self._records.items() if key != network_id}
            self._resolved = {}
            return entry is not None

    def _history(self, name: str) -> _History:
        with self._lock:
            self._merge(self._store.version_entries(name))
            return self._names.get(name, _NO_HISTORY)

    def _merge(self, entries: Iterable[VersionEntry]) -> None:
        by_name = defaultdict(list)
        for entry in entries:
            by_name[entry.name].append(entry)
        histories, unread = {}, []
        for name, found in by_name.items():
            known = self._names.get(name, _NO_HISTORY)
            retired = known.retired | {entry.number for entry in found if entry.is_tombstone}
            live = {number: pointer for number, pointer in known.live.items() if number not in retired}
            numbers = {entry.number for entry in found} - retired
            unread += [(name, number) for number in numbers if not isinstance(live.get(number), str)]
            histories[name] = _History(live, retired)
        for (name, number), pointer in zip(unread, _in_parallel(self._read_pointer, unread), strict=True):
            histories[name].live[number] = pointer
            if isinstance(pointer, str) and pointer not in self._records:
                self._reread(pointer)
        self._names = self._names | histories
        self._resolved = {}

    def _read_pointer(self, version: tuple[str, int]) -> str | _Unreadable:
        try:
            return self._store.read_version(*version).network_id
        except UnreadableDocument as error:
            return _Unreadable(str(error), isinstance(error, NewerDocument))

    def _refuse_if_named(self, network_id: str, retiring: Collection[str]) -> None:
        with self._lock:
            self._merge(self._store.version_entries())
        if refs := [ref for ref in self.refs().get(network_id, ()) if ref not in retiring]:
            raise InUse(f"network {network_id} is published as {', '.join(refs[:20])}. Delete those first.")


def _in_parallel(read: Callable[[Key], Value], keys: Sequence[Key]) -> list[Value]:
    """A server that starts reads every document, and each is a round trip to a bucket."""
    if len(keys) < 2:
        return [read(key) for key in keys]
    with ThreadPoolExecutor(_PARALLEL_READS) as threads:
        return list(threads.map(read, keys))
