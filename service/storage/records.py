"""The documents in the store, and the network id. Every later release must read what this one writes.

A new optional field keeps the format number, since readers ignore what they do not know. Only a change
that an older reader would misread raises it.
"""

import hashlib
import json
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import PurePosixPath
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from engine import FIRST_EDITION, RaisedLayer, TensorInfo
from engine.errors import InvalidModel
from service.errors import StoreUnavailable, quoted

FORMAT = 1
MODEL_FILE = "uploaded-model"
MODEL_PATH = PurePosixPath("source", MODEL_FILE)
TEXT_FOLDER = PurePosixPath("text")
TEXT_SUFFIXES = (".txt", ".tsv", ".jsonl", ".csv")

ID_PATTERN = "[0-9a-f]{24}"
NetworkId = Annotated[str, Field(pattern=f"^{ID_PATTERN}$")]


class UnreadableDocument(StoreUnavailable):
    pass


class NewerDocument(UnreadableDocument):
    pass


def now() -> datetime:
    return datetime.now(UTC).replace(microsecond=0)


def data_path(name: str) -> str:
    """The one spelling of an external-data file's name, which must stay inside the model's folder."""
    path = PurePosixPath(name.replace("\\", "/"))
    if path.is_absolute() or ".." in path.parts or not path.parts or path.parts[0].endswith(":"):
        raise InvalidModel(f"the file name {quoted(name)} is not a path inside the model's folder.")
    too_long = len(name.encode()) > 1024 or any(len(part.encode()) > 255 for part in path.parts)
    if too_long or "\0" in name or path.parts[0] == MODEL_FILE:
        raise InvalidModel(f"the file name {quoted(name)} cannot be used. Give the data another name.")
    return str(path)


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="ignore")


class Document(_Frozen):
    """An object of the store."""

    format: int = FORMAT


class Blob(_Frozen):
    name: str
    size: int
    sha256: str


class Manifest(_Frozen):
    """The files of one upload. A zip appears as its contents."""

    model: Blob
    data: list[Blob] = []
    samples: list[Blob] = []
    outside: list[Blob] = []
    """A zip's files outside the model's folder, by their paths in it. No build reads them, so no id counts them."""
    text: list[Blob] = []
    """The tokenizer or image processor, and what else the model's folder says, by their paths in it."""

    @field_validator("data", "text")
    @classmethod
    def _stays_inside(cls, data: list[Blob]) -> list[Blob]:
        for blob in data:
            data_path(blob.name)
        return data

    @property
    def size(self) -> int:
        return sum(blob.size for _, _, blob in self.files())

    def files(self) -> Iterator[tuple[str, PurePosixPath, Blob]]:
        """Each file with its object's name in the store, and its place in a build's folder."""
        yield "model", MODEL_PATH, self.model
        for index, blob in enumerate(self.data):
            yield f"data-{index}", MODEL_PATH.parent / data_path(blob.name), blob
        for index, blob in enumerate(self.samples):
            yield f"sample-{index}", sample_path(index), blob
        for index, blob in enumerate(self.outside):
            yield f"outside-{index}", outside_path(index), blob
        for index, blob in enumerate(self.text):
            yield f"text-{index}", TEXT_FOLDER / data_path(blob.name), blob

    def outside_note(self) -> str:
        names = ", ".join(quoted(blob.name) for blob in self.outside[:10])
        more = f" and {len(self.outside) - 10:,} more" if len(self.outside) > 10 else ""
        return (
            f"a model can read only the files in or below its own folder, and so not the zip's {names}{more}."
        )


def sample_path(index: int) -> PurePosixPath:
    return PurePosixPath("samples", str(index))


def text_suffix(sample: Blob) -> str:
    """Empty unless the sample's name says that it holds texts."""
    suffix = PurePosixPath(sample.name).suffix.lower()
    return suffix if suffix in TEXT_SUFFIXES else ""


def outside_path(index: int) -> PurePosixPath:
    return PurePosixPath("outside", str(index))


class Record(Document):
    """All that is needed to build a network again. Writing it is what creates the network."""

    network_id: NetworkId
    created: datetime
    options: dict[str, Any]
    upload: Annotated[str, Field(pattern="^[0-9a-f-]+$")]
    files: Manifest
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    raised: list[RaisedLayer] = []
    edition: int = FIRST_EDITION
    """The rules that it is built by."""
    tasks: list[str] | None = None
    """Null in a record of the first edition."""
    modality: str = "text"

    @property
    def has_tasks(self) -> bool:
        return bool(self.files.text if self.tasks is None else self.tasks)


class Version(Document):
    network_id: NetworkId
    created: datetime


class Applied(Document):
    """What came of a server's entry for a name."""

    digest: str
    network_id: NetworkId
    after_version: int
    """The name's latest version at that time."""


class Tombstone(Document):
    created: datetime


D = TypeVar("D", bound=Document)


def parse_document(kind: type[D], content: bytes, what: str) -> D:
    try:
        written_in = Document.model_validate_json(content).format
        if written_in > FORMAT:
            raise NewerDocument(
                f"{what} is stored in format {written_in}, and this release reads up to {FORMAT}. "
                "Use a newer server."
            )
        return kind.model_validate_json(content)
    except (ValidationError, InvalidModel):
        raise UnreadableDocument(
            f"{what} is damaged in the store. Restore it from a backup, or delete it and upload again."
        ) from None


def network_id(files: Manifest, changed_options: dict[str, Any], edition: int | None = None) -> str:
    """The same on every host and in every release: a test pins it.

    `edition` gives a second id, for when a network of an earlier edition has the first.
    """
    fields: dict[str, Any] = {"options": changed_options, "samples": [blob.sha256 for blob in files.samples]}
    if files.text:
        fields["text"] = {blob.name: blob.sha256 for blob in files.text}
        fields["sample_suffixes"] = [text_suffix(blob) for blob in files.samples]
    if edition:
        fields["edition"] = edition
    return _digest(fields, files)


def source_id(files: Manifest) -> str:
    """Shared by the networks that were built from the same model."""
    return _digest({}, files)


def _digest(fields: dict[str, Any], files: Manifest) -> str:
    source = {"model": files.model.sha256, "data": {blob.name: blob.sha256 for blob in files.data}}
    canonical = json.dumps(fields | source, sort_keys=True, separators=(",", ":"), ensure_ascii=True)
    return hashlib.sha256(canonical.encode()).hexdigest()[:24]
