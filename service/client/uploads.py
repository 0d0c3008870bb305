"""A model, its data and its samples as the parts of a form."""

import io
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from typing import IO, Any

import httpx2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from service.client.folders import is_folder, model_files
from service.client.repositories import UnusableFolder

File = str | PathLike[str] | bytes
Sample = File | Mapping[str, ArrayLike] | NDArray[Any]
ExternalData = Sequence[str | PathLike[str]] | Mapping[str, File]
Progress = Callable[[str, float], None]


def file_parts(
    model: File | None,
    file: str | None,
    data: ExternalData,
    samples: Sequence[Sample] | Sample,
    opened: ExitStack,
    *,
    is_sparse: bool = False,
) -> list[Any]:
    if isinstance(samples, str | bytes | PathLike | Mapping | np.ndarray):
        samples = [samples]
    named_data = data if isinstance(data, Mapping) else {Path(path).name: path for path in data}
    text: Mapping[str, File] = {}
    if is_folder(model):
        found = opened.enter_context(model_files(str(model), file, is_sparse=is_sparse))
        model, named_data, text = found.model, {**found.data, **named_data}, found.text
    elif file is not None:
        raise UnusableFolder("a file can be picked only from a folder or an hf:// address.")
    parts: list[Any] = [] if model is None else [("model", _file_part(model, "model", opened))]
    for part, files in (("data", named_data), ("text", text)):
        parts += [(part, (name, _file_part(its, name, opened)[1])) for name, its in files.items()]
    each: list[Sample] = []
    for sample in samples:
        each += sample_files(Path(sample)) if isinstance(sample, str | PathLike) else [sample]
    return parts + [("samples", _sample_part(sample, index, opened)) for index, sample in enumerate(each)]


def sample_files(path: Path) -> list[Path]:
    """The file itself, or all in and below a folder, in an order that gives one network id on every system."""
    if not path.is_dir():
        return [path]
    below = (file.relative_to(path).parts for file in path.rglob("*") if file.is_file())
    kept = sorted(parts for parts in below if not any(map(_is_litter, parts)))
    if not kept:
        raise UnusableFolder(f'the folder "{path}" holds no samples.')
    return [path.joinpath(*parts) for parts in kept]


def _is_litter(name: str) -> bool:
    name = name.lower()
    return name.startswith((".", "~$", "readme.")) or name in ("__macosx", "thumbs.db", "desktop.ini")


class ReportingStream(httpx2.SyncByteStream):
    def __init__(self, request: httpx2.Request, progress: Progress) -> None:
        assert isinstance(request.stream, httpx2.SyncByteStream)
        self._stream = request.stream
        self._total = max(int(request.headers.get("content-length", 0)), 1)
        self._progress = progress

    def __iter__(self) -> Iterator[bytes]:
        sent = 0
        for chunk in self._stream:
            yield chunk
            sent += len(chunk)
            self._progress("upload", min(sent / self._total, 1))


class _OpenWhileRead(io.RawIOBase):
    """A folder may hold more files than a process can keep open."""

    def __init__(self, path: Path) -> None:
        self._path, self._position = path, 0
        with path.open("rb") as file:
            self._size = file.seek(0, io.SEEK_END)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        with self._path.open("rb") as file:
            file.seek(self._position)
            self._position += (count := file.readinto(buffer))
        return count


def _file_part(
    file: File, unnamed: str, opened: ExitStack, *, is_one_of_many: bool = False
) -> tuple[str, IO[bytes] | bytes]:
    if isinstance(file, bytes):
        return unnamed, file
    path = Path(file)
    content: Any = _OpenWhileRead(path) if is_one_of_many and path.is_file() else path.open("rb")
    return path.name.encode(errors="replace").decode(), opened.enter_context(content)


def _sample_part(sample: Sample, index: int, opened: ExitStack) -> tuple[str, IO[bytes] | bytes]:
    if isinstance(sample, str | PathLike | bytes):
        return _file_part(sample, f"sample-{index}", opened, is_one_of_many=True)
    content = io.BytesIO()
    if isinstance(sample, np.ndarray):
        np.save(content, _saveable(sample))
        return f"sample-{index}.npy", content.getvalue()
    # Not np.savez, whose own parameters would clash with an input called "file".
    with zipfile.ZipFile(content, "w") as archive:
        for name in sorted(sample):
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as entry:
                np.save(entry, _saveable(sample[name]))
    return f"sample-{index}.npz", content.getvalue()


def _saveable(value: ArrayLike) -> NDArray[Any]:
    """The .npy format holds objects only by pickling, and has no name for bfloat16."""
    array = np.asarray(value)
    if array.dtype.kind == "O":
        return array.astype(str)
    return array if array.dtype.type.__module__ == "numpy" else array.astype(np.float32)
