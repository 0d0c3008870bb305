"""One file holding a JSON document whose arrays are memory-mapped.

Layout: the arrays, each aligned; the document; a footer with the document's length and both checksums.
"""

import errno
import json
import mmap
import os
import struct
import weakref
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from engine.errors import DamagedNetwork, EngineError, OutOfResources
from engine.ir.dtypes import Array, dtype_name, numpy_dtype

_FOOTER = struct.Struct("<8sQQQ")
_MAGIC = b"narrowc1"
_ALIGNMENT = 64
_CHUNK = 256 * 1024
_SHORTAGES = (errno.ENOMEM, errno.EAGAIN, errno.EMFILE, errno.ENFILE)
_ARRAY, _STRINGS = "$array", "$strings"


def write_archive(path: Path, document: Any) -> None:
    """`document` is JSON's types, with NumPy arrays anywhere."""
    checksum = xxhash.xxh3_64()
    written: dict[int, dict[str, Any]] = {}

    # A large buffer gives the page cache large writes, which it can back with huge pages.
    with path.open("wb", buffering=16 * 2**20) as file:

        def store(array: Array) -> dict[str, Any]:
            if array.dtype == object:
                return {_STRINGS: [array.ravel().tolist(), array.shape]}
            if id(array) not in written:
                padding = bytes(-file.tell() % _ALIGNMENT)
                written[id(array)] = {
                    _ARRAY: [file.tell() + len(padding), dtype_name(array.dtype), array.shape]
                }
                for part in (padding, np.ascontiguousarray(array).reshape(-1).view(np.uint8).data):
                    file.write(part)
                    checksum.update(part)
            return written[id(array)]

        text = json.dumps(document, default=store).encode()
        file.write(text)
        file.write(_FOOTER.pack(_MAGIC, len(text), xxhash.xxh3_64_intdigest(text), checksum.intdigest()))


class Archive:
    """An open archive. It stays readable if its file is deleted."""

    def __init__(self, source: Path | int) -> None:
        """A descriptor becomes the archive's own."""
        self._name = source.name if isinstance(source, Path) else "of the network"
        try:
            self.descriptor = os.open(source, os.O_RDONLY) if isinstance(source, Path) else source
        except OSError as error:
            raise self._failed(error) from error
        weakref.finalize(self, os.close, self.descriptor)

    def read(self, *, arrays: bool = True, is_checked: bool = False) -> Any:
        """The document, verified. Without `arrays`, they are neither read nor usable."""
        try:
            text, array_bytes, checksum = self._read_document()
            if not arrays:
                return json.loads(text)
            if not is_checked and self._checksum_of_start(array_bytes) != checksum:
                raise self._damaged("its weights do not match their checksum")
            mapping = mmap.mmap(self.descriptor, 0, access=mmap.ACCESS_READ)
        except OSError as error:
            raise self._failed(error) from error

        def restore(entry: dict[str, Any]) -> Any:
            if entry.keys() == {_STRINGS} and isinstance(entry[_STRINGS], list):
                strings, shape = entry[_STRINGS]
                return np.array(strings, object).reshape(shape)
            if entry.keys() == {_ARRAY} and isinstance(entry[_ARRAY], list):
                offset, dtype, shape = entry[_ARRAY]
                return np.ndarray(shape, numpy_dtype(dtype), mapping, offset)
            return entry

        return json.loads(text, object_hook=restore)

    def _read_document(self) -> tuple[bytes, int, int]:
        end = os.fstat(self.descriptor).st_size - _FOOTER.size
        if end < 0:
            raise self._damaged("it is cut short")
        magic, length, text_checksum, checksum = _FOOTER.unpack(os.pread(self.descriptor, _FOOTER.size, end))
        if magic != _MAGIC or length > end:
            raise self._damaged("it is cut short or overwritten")
        text = os.pread(self.descriptor, length, end - length)
        if xxhash.xxh3_64_intdigest(text) != text_checksum:
            raise self._damaged("its plan does not match its checksum")
        return text, end - length, checksum

    def _checksum_of_start(self, length: int) -> int:
        # Read rather than mapped, so that weights that no request touches never become resident.
        checksum, buffer = xxhash.xxh3_64(), memoryview(bytearray(_CHUNK))
        for offset in range(0, length, _CHUNK):
            count = os.preadv(self.descriptor, [buffer[: length - offset]], offset)
            checksum.update(buffer[:count])
        return checksum.intdigest()

    def _failed(self, error: OSError) -> EngineError:
        if error.errno not in _SHORTAGES:
            return self._damaged(str(error.strerror))
        return OutOfResources(
            f'the saved file "{self._name}" cannot be opened now: {error.strerror}. Try again shortly.'
        )

    def _damaged(self, fault: str) -> DamagedNetwork:
        return DamagedNetwork(f'the saved file "{self._name}" cannot be used: {fault}.')
