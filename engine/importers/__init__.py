"""Untrusted bytes to a typed graph. Nothing outside this package reads a user's files."""

from os import PathLike
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from engine.control import ModelLimits
from engine.editions import EDITION
from engine.errors import EngineError, InvalidModel
from engine.importers.onnx_graph import read_model
from engine.ir.graph import Graph

_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive, as PyTorch and Keras checkpoints are",
    b"\x89HDF": "an HDF5 file",
    b"\x80\x02": "a pickle",
    b"\x80\x04": "a pickle",
    b"\x80\x05": "a pickle",
    b"GGUF": "a GGUF file",
    b"\x1f\x8b": "a gzip file",
    b"version https://git-lfs": "a Git LFS pointer, and the real file was never fetched",
}


def import_model(
    model: str | PathLike[str] | bytes | onnx.ModelProto, limits: ModelLimits, edition: int = EDITION
) -> Graph:
    folder = None
    if isinstance(model, onnx.ModelProto):
        proto = onnx.ModelProto()
        proto.CopyFrom(model)
    elif isinstance(model, bytes | bytearray | memoryview):
        proto = _parse(bytes(model), edition)
    else:
        folder = Path(model).absolute().parent
        proto = _parse(_read(Path(model)), edition)
    try:
        return read_model(proto, folder, limits)
    except (EngineError, MemoryError):
        raise
    except Exception as error:  # The onnx package reports damage with every kind of exception.
        raise InvalidModel(f"the model is damaged: {type(error).__name__}: {error}") from error


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InvalidModel(f'the model file "{path.name}" cannot be read: {error.strerror}.') from error


def _parse(content: bytes, edition: int) -> onnx.ModelProto:
    if not content:
        raise InvalidModel("the model file is empty.")
    if content[4:8] == b"TFL3":
        from engine.importers.tflite import convert

        return convert(content, edition)
    for magic, description in _OTHER_FORMATS.items():
        if content.startswith(magic):
            raise InvalidModel(f"the file is not an ONNX or TFLite model: it is {description}.")
    starts_like_onnx = content[0] == 0x08  # The tag of ir_version, which every writer puts first.
    try:
        proto = onnx.ModelProto.FromString(content)
    except DecodeError:
        proto = onnx.ModelProto()
    if proto.HasField("graph"):
        return proto
    if starts_like_onnx:
        raise InvalidModel(f"the ONNX file is truncated or damaged: its {len(content):,} bytes do not parse.")
    start = content[:12].partition(b"\n")[0].decode(errors="replace").strip()
    is_text = start and start.isascii() and start.isprintable()
    shown = f'the text "{start}"' if is_text else f"the bytes {content[:8].hex(' ')}"
    raise InvalidModel(f"the file is not an ONNX or TFLite model: it starts with {shown}.")
