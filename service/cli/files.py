"""Requests, samples, options and outputs as .npy, .npz and JSON."""

import io
import json
import sys
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine import convert_tensor
from engine.errors import EngineError, InvalidInput
from service.cli.connection import BadUsage
from service.client import Sample
from service.errors import MalformedRequest
from service.storage.records import TEXT_SUFFIXES
from service.wire.documents import dump_json, parse_json
from service.wire.locations import external_data_names
from service.wire.numpy_files import NUMPY_MAGIC, read_arrays
from service.wire.values import decode_value, encode_value

_MAX_DEPTH = 256
# Also of the formats that the server refuses, since it says which ones it takes.
_IMAGE_SUFFIXES = ".jpg .jpeg .png .webp .avif .bmp .dng .gif .heic .heif .mov .mp4 .tif .tiff".split()  # noqa: SIM905
_DESTINATIONS = (".npz", ".npy", ".json")


def read_value(argument: str) -> Any:
    """From a file, from standard input for "-", or from the argument itself if that is JSON."""
    if argument == "-":
        return _decode("standard input", sys.stdin.buffer.read())
    if not _is_file(argument) and _looks_like_json(argument):
        return _decode("the argument", argument.encode(errors="replace"))
    return _decode(f'"{argument}"', Path(argument).read_bytes())


def read_request(arguments: Sequence[str], input_names: Callable[[], list[str]]) -> dict[str, Any]:
    """`input_names` is asked only about a value that does not say which input it is."""
    feed: dict[str, Any] = {}
    for argument in arguments:
        found: dict[str, Any] | None
        name, equals, rest = argument.partition("=")
        if equals and not _is_file(argument) and not argument.lstrip().startswith(("{", "[", '"')):
            found = {name: read_value(rest)}
        elif (found := _by_name(value := read_value(argument))) is None:
            found = {_only_input(input_names()): value}
        if twice := feed.keys() & found.keys():
            raise BadUsage(f'the input "{min(twice)}" is given twice.')
        feed |= found
    return feed


def read_sample(path: Path) -> Sample:
    """The server takes no JSON samples, so those become arrays. Any other file goes as it is."""
    with path.open("rb") as file:
        head = file.read(8)
        is_image = head.startswith((b"\xff\xd8", b"\x89PNG", b"RIFF"))
        if (
            is_image
            or head.startswith(NUMPY_MAGIC)
            or path.suffix.lower() in (*TEXT_SUFFIXES, *_IMAGE_SUFFIXES)
        ):
            return path
        value = _decode(f'"{path}"', head + file.read())
    try:
        if (feed := _by_name(value)) is None:
            return _array(value)
        return {name: _array(item) for name, item in feed.items()}
    except (ValueError, InvalidInput) as error:
        raise BadUsage(f'"{path}" does not hold tensors: {error}') from None


def read_options(argument: str | None) -> dict[str, Any]:
    options = {} if argument is None else read_value(argument)
    if not isinstance(options, dict):
        raise BadUsage('--options must be a JSON object, such as {"reduce_fp32_to_bf16": true}.')
    return options


def external_data(model: Path, arguments: Sequence[Path]) -> dict[str, Path]:
    """By the name that the model gives each: its path from the model's folder, else its own name."""
    folder = model.absolute().parent
    paths = [path.absolute() for path in arguments]
    if not paths:
        return {name: folder / name for name in external_data_names(model) if (folder / name).is_file()}
    return {
        path.relative_to(folder).as_posix()
        if path.is_relative_to(folder) and ".." not in path.parts
        else path.name: path
        for path in paths
    }


def check_destination(path: Path) -> None:
    if path.suffix.lower() not in _DESTINATIONS:
        raise BadUsage(f'"{path}" must end in .npz, .npy or .json.')
    if not path.parent.is_dir():
        raise BadUsage(f'there is no folder "{path.parent}".')


def write_outputs(path: Path, outputs: Mapping[str, Any], warnings: list[str]) -> None:
    """Whatever can be refused is refused before the file is opened."""
    suffix = path.suffix.lower()
    if suffix == ".json":
        path.write_bytes(dump_json(outputs_as_json(outputs, warnings)) + b"\n")
        return
    if suffix == ".npy" and len(outputs) != 1:
        raise BadUsage(
            f"an .npy file holds one array, but the outputs are {_listed(list(outputs))}. "
            "Write an .npz file, or choose one with --only."
        )
    contents = {name: _as_npy(name, value) for name, value in outputs.items()}
    if suffix == ".npy":
        path.write_bytes(*contents.values())
        return
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in contents.items():
            archive.writestr(f"{name}.npy", content)


def outputs_as_json(outputs: Mapping[str, Any], warnings: list[str]) -> dict[str, Any]:
    """Tensors as the server writes them; sequences and maps as plain lists and objects."""

    def encode(name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [encode(name, item) for item in value]
        return encode_value(name, value, "", False, warnings) if isinstance(value, np.ndarray) else value

    return {name: encode(name, value) for name, value in outputs.items()}


def _decode(origin: str, content: bytes) -> Any:
    try:
        if content.startswith(NUMPY_MAGIC):
            return read_arrays(io.BytesIO(content), origin)
        return parse_json(content, _MAX_DEPTH, f"{origin}, which is no .npy or .npz file,")
    except (EngineError, MalformedRequest) as error:
        raise BadUsage(str(error)) from None


def _by_name(value: Any) -> dict[str, Any] | None:
    """The inputs that a value names, alone or inside a whole request. None if it is a single tensor."""
    if not isinstance(value, dict) or _is_tensor_object(value):
        return None
    inner = value.get("inputs")
    return inner if isinstance(inner, dict) and not _is_tensor_object(inner) else value


def _is_tensor_object(value: Mapping[str, Any]) -> bool:
    return isinstance(value.get("dtype"), str) and "shape" in value


def _only_input(names: list[str]) -> str:
    if len(names) != 1:
        raise BadUsage(
            f"this network's inputs are {_listed(names) or 'none'}. Say which is meant, as NAME=FILE, or give an .npz."
        )
    return names[0]


def _array(value: Any) -> NDArray[Any]:
    """float32, unless the value is text, names its dtype, or has integers that float32 would round."""
    array = np.asarray(decode_value("a tensor", value, "float32"))
    if not isinstance(value, list):
        return array
    if array.dtype.kind == "O":
        return convert_tensor("a tensor", value, "float32")
    exact = np.asarray(value)
    return exact if exact.dtype.kind in "iu" and np.abs(array).max(initial=0) >= 2**24 else array


def _as_npy(name: str, value: Any) -> bytes:
    if not isinstance(value, np.ndarray):
        raise BadUsage(
            f'the output "{name}" is not a tensor. Write a .json file, or choose others with --only.'
        )
    if value.dtype.kind == "O":
        value = value.astype(str)
    elif value.dtype.type.__module__ != "numpy":  # The format has no name for bfloat16.
        value = value.astype(np.float32)
    content = io.BytesIO()
    np.save(content, value)
    return content.getvalue()


def _is_file(argument: str) -> bool:
    try:
        return Path(argument).is_file()
    except OSError:  # JSON text can be too long for a file's name.
        return False


def _looks_like_json(argument: str) -> bool:
    try:
        json.loads(argument)
    except (ValueError, RecursionError):
        return argument.lstrip().startswith(("{", "[")) and not argument.lower().endswith(_DESTINATIONS)
    return True


def _listed(names: Sequence[str]) -> str:
    return ", ".join(f'"{name}"' for name in names)
