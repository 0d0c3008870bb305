"""Where each thing lies in the store. Objects are written once and never changed.

networks/<id>.json                  the record
uploads/<id>-<token>/...            the model, its data and the samples; in a folder, equal files are hard links
names/<name>/<version>.json         a version; beside it, <version>.retired is its tombstone
entries/names/<name>/<n>.json       what a server's --model made for the name, the highest being the latest
jobs/<token>/<step>.json            a job's state, the highest step being the latest
jobs/<token>/000000.cancel          a request to stop it, for whichever server runs it
deletes/<token>/<id>                a delete in progress
staging/<token>/<id>                a notice that the files of a network are being written or removed
"""

import hashlib
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from service.errors import NotFound, StorageFull, StoreUnavailable
from service.storage.locks import kernel_id
from service.storage.objects import STAGING, Objects, fresh_token, token_age
from service.storage.records import (
    ID_PATTERN,
    Applied,
    Blob,
    Manifest,
    Record,
    Tombstone,
    UnreadableDocument,
    Version,
    now,
    parse_document,
)

SWEEP_AGE_SECONDS = 24 * 3600
DELETE_LEASE_SECONDS = 300
_CANCEL_REQUEST = "000000.cancel"  # It sorts before every step, so it is never taken for the latest.
_RECORD_KEY = re.compile(rf"networks/({ID_PATTERN})\.json")
_VERSION_KEY = re.compile(r"names/([^/]+)/([0-9]+)\.(json|retired)")


@dataclass(frozen=True)
class VersionEntry:
    name: str
    number: int
    is_tombstone: bool


def _record_key(network_id: str) -> str:
    return f"networks/{network_id}.json"


def _stored_files(record: Record) -> Iterator[tuple[str, Blob]]:
    return ((f"uploads/{record.upload}/{name}", blob) for name, _, blob in record.files.files())


def _name_prefix(name: str) -> str:
    # "Emb" and "emb" are two names, also on a file system that ignores case.
    return "names/" + re.sub("[A-Z]", lambda letter: f"!{letter[0].lower()}", name)


class Store:
    def __init__(self, objects: Objects) -> None:
        self._objects = objects

    def network_ids(self) -> set[str]:
        return {match[1] for key in self._objects.keys("networks") if (match := _RECORD_KEY.fullmatch(key))}

    def read_record(self, network_id: str) -> Record | None:
        content = self._objects.read(_record_key(network_id))
        return None if content is None else parse_document(Record, content, f"network {network_id}")

    def create_record(self, record: Record) -> bool:
        return self._objects.create(_record_key(record.network_id), record.model_dump_json().encode())

    def delete_record(self, network_id: str) -> None:
        self._objects.delete(_record_key(network_id))

    @contextmanager
    def announcing_delete(self, network_id: str) -> Iterator[None]:
        """Every server sees the notice. Those on this kernel also see its lock, which dies with this one."""
        token = fresh_token()
        announcement = f"deletes/{token}/{network_id}"
        try:
            try:
                self._objects.create(announcement, kernel_id())
            except StorageFull:  # Deleting is how space is made, so a lock on the record has to do.
                announcement = _record_key(network_id)
            with self._objects.lock(announcement):
                yield
        finally:
            with suppress(StoreUnavailable):  # Then its lease runs out.
                self._objects.delete_tree(f"deletes/{token}")

    def is_being_deleted(self, network_id: str) -> bool:
        notices = (key for key in self._objects.keys("deletes") if key.endswith(network_id))
        return any(map(self._is_in_force, notices)) or bool(self._objects.is_locked(_record_key(network_id)))

    @contextmanager
    def changing_files(self, network_id: str) -> Iterator[None]:
        """If this server dies meanwhile, the next sweep on its host can tell, and need not wait for a day."""
        folder = f"{STAGING}/{fresh_token()}"
        try:
            with suppress(StorageFull):  # A delete must work on a full disk.
                self._objects.create(f"{folder}/{network_id}", kernel_id())
            with self._objects.lock(f"{folder}/{network_id}"):
                yield
        finally:
            with suppress(StoreUnavailable):
                self._objects.delete_tree(folder)

    def _is_in_force(self, notice: str) -> bool:
        return token_age(notice.split("/")[1]) < DELETE_LEASE_SECONDS and not self._is_abandoned(notice)

    def _is_abandoned(self, notice: str) -> bool:
        # Unlocked, its server is dead, or has yet to begin. But another host's lock may not show.
        return self._objects.is_locked(notice) is False and self._objects.read(notice) == kernel_id()

    def put_upload(
        self, network_id: str, files: Manifest, folder: Path, stored: Iterable[Record] = ()
    ) -> str:
        """Puts the files under a prefix of their own, and returns its name for the record.

        A file that one of the `stored` networks has already is linked, where the store can.
        """
        upload = f"{network_id}-{fresh_token()}"
        keys_by_digest = defaultdict(list)
        for record in stored:
            for key, blob in _stored_files(record):
                keys_by_digest[blob.sha256].append(key)
        try:
            for name, place, blob in files.files():
                key, path = f"uploads/{upload}/{name}", folder / place
                # Compared byte by byte, so that a damaged copy does not spread.
                if not any(
                    self._objects.link(twin, key, same_as=path) for twin in keys_by_digest[blob.sha256]
                ):
                    self._objects.put_file(key, path)
        except BaseException:
            with suppress(StoreUnavailable):  # Then the sweep does it.
                self.delete_upload(upload)
            raise
        return upload

    def footprint(self, record: Record) -> dict[Hashable, int]:
        """The size of each of its files, under a key that is equal for files that share their bytes."""
        return {self._objects.identity(key): blob.size for key, blob in _stored_files(record)}

    def fetch_upload(self, record: Record, folder: Path, *, with_samples: bool = True) -> None:
        files = record.files if with_samples else record.files.model_copy(update={"samples": []})
        self._fetch(record, files.files(), folder)

    def fetch_samples(self, record: Record, folder: Path) -> list[Path]:
        samples = [file for file in record.files.files() if file[0].startswith("sample-")]
        self._fetch(record, samples, folder)
        return [folder / place for _, place, _ in samples]

    def fetch_sample(self, record: Record, index: int, folder: Path) -> Path:
        [sample] = [file for file in record.files.files() if file[0] == f"sample-{index}"]
        self._fetch(record, [sample], folder)
        return folder / sample[1]

    def _fetch(self, record: Record, files: Iterable[tuple[str, PurePosixPath, Blob]], folder: Path) -> None:
        for name, place, blob in files:
            try:
                digest = _download(self._objects.chunks(f"uploads/{record.upload}/{name}"), folder / place)
            except FileNotFoundError:
                if self.read_record(record.network_id) != record:
                    raise NotFound(f"network {record.network_id} has just been deleted.") from None
                digest = None
            if digest != blob.sha256:
                raise StoreUnavailable(
                    f"the stored {name} of network {record.network_id} is missing or damaged. "
                    "Restore it from a backup, or delete the network and upload it again."
                )

    def delete_upload(self, upload: str) -> None:
        self._objects.delete_tree(f"uploads/{upload}")
        self._objects.keep_reserve()

    def version_entries(self, name: str | None = None) -> Iterator[VersionEntry]:
        for key in self._objects.keys(_name_prefix(name) if name else "names"):
            if match := _VERSION_KEY.fullmatch(key):
                spelt = re.sub("!(.)", lambda letter: letter[1].upper(), match[1])
                yield VersionEntry(spelt, int(match[2]), match[3] == "retired")

    def read_version(self, name: str, number: int) -> Version:
        content = self._objects.read(f"{_name_prefix(name)}/{number}.json")
        return parse_document(Version, content or b"", f"version {name}:{number}")

    def create_version(self, name: str, number: int, network_id: str) -> bool:
        version = Version(network_id=network_id, created=now())
        return self._objects.create(f"{_name_prefix(name)}/{number}.json", version.model_dump_json().encode())

    def retire_version(self, name: str, number: int) -> None:
        version = f"{_name_prefix(name)}/{number}"
        try:
            self._objects.create(f"{version}.retired", Tombstone(created=now()).model_dump_json().encode())
        except StorageFull:
            # Only a tombstone's key is ever read, and a link needs no more space than its folder's entry.
            self._objects.release_reserve()
            if not self._objects.link(f"{version}.json", f"{version}.retired"):
                raise

    def last_applied(self, name: str) -> tuple[int, Applied | None]:
        """With its number, or 0."""
        key = max(self._objects.keys(f"entries/{_name_prefix(name)}"), default=None)
        if key is None:
            return 0, None
        return int(key[-14:-5]), parse_document(
            Applied, self._objects.read(key) or b"", f"the entry of {name}"
        )

    def create_applied(self, name: str, number: int, applied: Applied) -> bool:
        return self._objects.create(
            f"entries/{_name_prefix(name)}/{number:09}.json", applied.model_dump_json().encode()
        )

    def append_job_step(self, job_id: str, step: int, content: bytes) -> None:
        self._objects.create(f"jobs/{job_id}/{step:06}.json", content)

    def ask_to_cancel_job(self, job_id: str) -> None:
        self._objects.create(f"jobs/{job_id}/{_CANCEL_REQUEST}", b"")

    def is_job_asked_to_cancel(self, job_id: str) -> bool:
        return self._objects.read(f"jobs/{job_id}/{_CANCEL_REQUEST}") is not None

    def last_job_step(self, job_id: str) -> bytes | None:
        steps = self._objects.keys(f"jobs/{job_id}")
        return self._objects.read(max(steps)) if steps else None

    def sweep(self, older_than: float = SWEEP_AGE_SECONDS) -> None:
        """Removes old jobs, and what interrupted writes and deletes left behind."""
        for area in ("jobs", "deletes", STAGING):
            for token in self._objects.children(area):
                if token_age(token) > older_than:
                    self._objects.delete_tree(f"{area}/{token}")
        # Listed before the notices: whoever is writing one of these has locked its notice by now.
        uploads = self._objects.children("uploads")
        notices = defaultdict(list)
        for key in self._objects.keys(STAGING):
            notices[key.rpartition("/")[2]].append(key)
        for upload in uploads:
            network_id, _, token = upload.partition("-")
            is_abandoned = network_id in notices and all(map(self._is_abandoned, notices[network_id]))
            if (is_abandoned or token_age(token) > older_than) and not self._may_be_named(network_id, upload):
                self.delete_upload(upload)
        self._objects.keep_reserve()

    def _may_be_named(self, network_id: str, upload: str) -> bool:
        try:
            record = self.read_record(network_id)
        except UnreadableDocument:
            return True
        return record is not None and record.upload == upload


def _download(chunks: Iterator[bytes], path: Path) -> str:
    path.parent.mkdir(parents=True, exist_ok=True)
    digest = hashlib.sha256()
    with path.open("wb") as file:
        for chunk in chunks:
            digest.update(chunk)
            file.write(chunk)
    return digest.hexdigest()
