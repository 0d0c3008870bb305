"""Requests as .npy and .npz files."""

import io
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from engine import TensorInfo, convert_tensor
from engine.errors import InvalidInput, TooLarge, did_you_mean
from service.errors import quoted
from service.wire.values import encode_tensor, split_type

NUMPY_MAGIC = (b"\x93NUMPY", b"PK")
Arrays = NDArray[Any] | Mapping[str, NDArray[Any]]

_MOST_ARRAYS, _MOST_VALUES = 10_000, 1 << 23


def read_arrays(file: IO[bytes], label: str) -> Arrays:
    """An .npy file's array, or an .npz file's by name. Nothing here bounds their size."""
    if not file.read(6).startswith(NUMPY_MAGIC):
        raise InvalidInput(
            f"{label} is not an .npz or .npy file. Write one with numpy.savez(file, input_name=array, ...)."
        )
    file.seek(0)
    try:
        loaded = np.load(file, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        arrays = dict(loaded)
    except Exception as error:  # NumPy lets through whatever zipfile, zlib and tokenize raise.
        raise InvalidInput(f"{label} is not a readable NumPy file: {error!s:.200}") from None
    if others := [name for name, value in arrays.items() if not isinstance(value, np.ndarray)]:
        raise InvalidInput(
            f"{label} is a zip, whose {quoted(others[0])} is no NumPy array. Send its files unzipped."
        )
    return arrays


def read_bounded(content: bytes, label: str, most_bytes: int) -> Arrays:
    """`read_arrays` for the server's own process, where a small file must not unpack to a huge one."""
    # Opening a zip reads its whole directory into memory, so the entries are counted before that.
    if content.startswith(b"PK") and content.count(b"PK\x01\x02") > _MOST_ARRAYS:
        raise TooLarge(f"{label} holds over {_MOST_ARRAYS:,} arrays.")
    entries = []
    with suppress(Exception):  # `read_arrays` says what is wrong with it.
        entries = zipfile.ZipFile(io.BytesIO(content)).infolist() if content.startswith(b"PK") else []
    if any(entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for entry in entries):
        raise InvalidInput(f"{label} is compressed in a way that NumPy does not write.")
    if sum(entry.file_size for entry in entries) > most_bytes:
        raise TooLarge(f"{label} unpacks to over {most_bytes:,} bytes (the server's --max-body-bytes).")
    return read_arrays(io.BytesIO(content), label)


def as_json_inputs(arrays: Arrays, inputs: Sequence[TensorInfo], label: str) -> dict[str, Any]:
    """The `inputs` of POST /infer, each in its input's dtype."""
    ports = {info.signature_name: info for info in inputs if info.signature_name}
    ports |= {info.name: info for info in inputs}
    if isinstance(arrays, np.ndarray):
        if len(inputs) != 1:
            raise InvalidInput(
                f"this network has {len(inputs)} inputs, so {label} must name them: use an .npz."
            )
        arrays = {inputs[0].name: arrays}
    if sum(np.size(array) for array in arrays.values()) > _MOST_VALUES:
        raise TooLarge(f"{label} has over {_MOST_VALUES:,} values, too many to spell out as JSON.")
    if unknown := [name for name in arrays if name not in ports]:
        raise InvalidInput(
            f"{label} holds {quoted(unknown[0])}, which is not an input of this network."
            f"{did_you_mean(unknown[0], ports)}"
        )
    return {ports[name].name: _as_json(name, array, ports[name].dtype) for name, array in arrays.items()}


def _as_json(name: str, value: Any, dtype: str) -> Any:
    kind, inner = split_type(dtype)
    if kind == "optional":
        return None if value is None else _as_json(name, value, inner)
    if kind == "sequence" and np.ndim(value):
        return [_as_json(name, item, inner) for item in value]
    if kind != "tensor":
        raise InvalidInput(f'input "{name}" is a {kind}, which this array cannot stand for.')
    array = convert_tensor(f'input "{name}"', value, dtype)
    has_no_spelling = array.dtype.kind not in "OU" and not np.isfinite(array).all()
    return encode_tensor(name, array, as_base64=has_no_spelling, warnings=[])
