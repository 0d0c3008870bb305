"""An upload's files on their way into a build's folder."""

import hashlib
import lzma
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from engine import Options
from engine.errors import InvalidModel
from service.errors import is_disk_full, over_limit, quoted
from service.settings import MIB, Settings
from service.storage.records import MODEL_PATH, TEXT_FOLDER, Blob, Manifest, Record, data_path, outside_path

# By the first bytes, since a TFLite file with metadata ends in a zip.
_ZIP_MAGIC = (b"PK\x03\x04", b"PK\x05\x06")
_ALWAYS_UNPACKED_BYTES = 64 * MIB
_BAD_ZIP = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError, ValueError, OSError)


@dataclass(frozen=True)
class Upload:
    """A request for a network."""

    folder: Path
    files: Manifest
    options: Options
    name: str | None
    origin: Record | None = None
    """The network whose stored files stand in for those that the folder lacks."""
    replaces: bool = False
    """Whether the name may move to another task or another vector space."""


class BlobWriter:
    """Writes a new file and hashes it on the way."""

    def __init__(self, path: Path, name: str) -> None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("xb", buffering=0)
        except (FileExistsError, NotADirectoryError):
            raise InvalidModel(f"two files of the upload claim the name {quoted(name)}.") from None
        self._name = name
        self._size = 0
        self._digest = hashlib.sha256()

    def write(self, chunk: bytes | memoryview) -> None:
        self._digest.update(chunk)
        self._size += len(chunk)
        rest = memoryview(chunk)
        while rest:
            rest = rest[self._file.write(rest) :]

    def close(self) -> Blob:
        self._file.close()
        return Blob(name=self._name, size=self._size, sha256=self._digest.hexdigest())


def data_writer(folder: Path, name: str) -> BlobWriter:
    name = data_path(name)
    return BlobWriter(folder / MODEL_PATH.parent / name, name)


def text_writer(folder: Path, name: str) -> BlobWriter:
    name = data_path(name)
    return BlobWriter(folder / TEXT_FOLDER / name, name)


def unpack_if_zip(folder: Path, files: Manifest, settings: Settings) -> Manifest:
    """Replaces a zipped model by its contents, so that the way it was packed never changes its id."""
    with (folder / MODEL_PATH).open("rb") as model:
        if model.read(4) not in _ZIP_MAGIC:
            return files
    packed = (folder / MODEL_PATH).rename(folder / "upload.zip")
    try:
        _check_entry_count(packed, settings)
        with zipfile.ZipFile(packed) as archive:
            _check_expansion(archive, files.model.size, settings)
            unpacked = _extract(archive, folder)
    except _BAD_ZIP as error:
        if is_disk_full(error):
            raise
        raise InvalidModel(f"the model is a zip that cannot be read: {error!s:.200}.") from None
    packed.unlink()
    kept = {"data": [*files.data, *unpacked.data], "samples": files.samples, "text": files.text}
    return unpacked.model_copy(update=kept)


def _check_entry_count(packed: Path, settings: Settings) -> None:
    # Opening a zip reads its whole directory into memory, so the entries are counted before that.
    entries = 0
    with packed.open("rb") as file:
        while chunk := file.read(MIB):
            entries += chunk.count(b"PK\x01\x02")
    if entries > settings.max_upload_files:
        raise over_limit("the zip's number of entries", settings.max_upload_files, "max_upload_files")


def _check_expansion(archive: zipfile.ZipFile, packed_bytes: int, settings: Settings) -> None:
    # zipfile never yields more than an entry's declared size, but only for deflate is its memory bounded.
    for entry in archive.infolist():
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise InvalidModel(f"the zip's entry {quoted(entry.filename)} is neither stored nor deflated.")
    size = sum(entry.file_size for entry in archive.infolist())
    if size > settings.max_upload_bytes:
        raise over_limit("the zip's unpacked size in bytes", settings.max_upload_bytes, "max_upload_bytes")
    if size > max(_ALWAYS_UNPACKED_BYTES, packed_bytes * settings.max_zip_ratio):
        raise over_limit("the zip's ratio of expansion", settings.max_zip_ratio, "max_zip_ratio")


def _extract(archive: zipfile.ZipFile, folder: Path) -> Manifest:
    entries = [
        (PurePosixPath(data_path(_entry_name(entry))), entry)
        for entry in archive.infolist()
        if not entry.filename.endswith(("/", "\\"))
    ]
    entries = [(path, entry) for path, entry in entries if not _is_litter(path)]
    model_path, model_entry = _find_model(entries)
    model = _copy(archive, model_entry, BlobWriter(folder / MODEL_PATH, model_path.name))
    data: list[Blob] = []
    outside: list[Blob] = []
    for path, entry in entries:
        if model_path.parent not in path.parents:
            outside.append(_copy(archive, entry, BlobWriter(folder / outside_path(len(outside)), str(path))))
        elif entry is not model_entry:
            data.append(_copy(archive, entry, data_writer(folder, str(path.relative_to(model_path.parent)))))
    return Manifest(model=model, data=data, outside=outside)


def _entry_name(entry: zipfile.ZipInfo) -> str:
    # Many tools write UTF-8 names without setting the flag that says so.
    try:
        return entry.filename if entry.flag_bits & 0x800 else entry.filename.encode("cp437").decode()
    except UnicodeError:
        return entry.filename


def _is_litter(path: PurePosixPath) -> bool:
    return "__MACOSX" in path.parts or path.name == ".DS_Store" or path.name.startswith("._")


def _find_model(
    entries: list[tuple[PurePosixPath, zipfile.ZipInfo]],
) -> tuple[PurePosixPath, zipfile.ZipInfo]:
    if any(path.name == "data.pkl" for path, _ in entries):
        raise InvalidModel("the model is a PyTorch checkpoint. Export it with torch.onnx.export first.")
    models = [(path, entry) for path, entry in entries if path.suffix.lower() in (".onnx", ".tflite")]
    if len(models or entries) == 1:
        return (models or entries)[0]
    found = ", ".join(quoted(path) for path, _ in (models or entries)[:10]) or "nothing"
    raise InvalidModel(f"the zip must hold exactly one .onnx or .tflite file. It holds {found}.")


def _copy(archive: zipfile.ZipFile, entry: zipfile.ZipInfo, writer: BlobWriter) -> Blob:
    try:
        with archive.open(entry) as source:
            while chunk := source.read(MIB):
                writer.write(chunk)
    finally:
        blob = writer.close()
    return blob
