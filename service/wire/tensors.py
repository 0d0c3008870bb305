"""One tensor's elements as a flat JSON list or as little-endian bytes. Both protocols use these."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.dtypes import numpy_dtype
from engine.errors import InvalidInput
from engine.feeds import convert_tensor
from service.errors import quoted

_MAX_RANK = 32


def check_shape(label: str, shape: object) -> list[int]:
    if not isinstance(shape, list) or len(shape) > _MAX_RANK or not all(map(_is_size, shape)):
        raise InvalidInput(
            f"{label} has the shape {quoted(shape)}; a shape is a list of sizes, such as [1, 4]."
        )
    return [int(size) for size in shape]


def from_list(label: str, data: object, dtype: str, shape: list[int]) -> NDArray[Any]:
    return reshaped(label, convert_tensor(label, data, dtype), shape)


def from_bytes(label: str, raw: bytes | memoryview, dtype: str, shape: list[int]) -> NDArray[Any]:
    element = numpy_dtype(dtype)
    if len(raw) != (expected := math.prod(shape) * element.itemsize):
        raise InvalidInput(f"{label} has {len(raw)} bytes, but {dtype} of shape {shape} takes {expected}.")
    if element.kind == "b":
        return reshaped(label, np.frombuffer(raw, np.uint8) != 0, shape)
    # A copy, because bytes within a body are read-only and rarely aligned.
    return reshaped(label, np.frombuffer(raw, element).copy(), shape)


def reshaped(label: str, array: NDArray[Any], shape: list[int]) -> NDArray[Any]:
    if array.size != math.prod(shape):
        raise InvalidInput(
            f"{label} has {array.size} values, but its shape {shape} takes {math.prod(shape)}."
        )
    try:
        return array.reshape(shape)
    except (ValueError, OverflowError):
        raise InvalidInput(f"{label} has the shape {shape}, which is too large for any tensor.") from None


def to_list(name: str, array: NDArray[Any], warnings: list[str]) -> object:
    """For `dump_json`, which writes a non-finite value as null."""
    flat = array.ravel()
    if flat.dtype.kind in "OU":
        return flat.tolist()
    if flat.dtype.type.__module__ != "numpy":  # bfloat16, float8, int4: orjson knows only NumPy's own.
        flat = flat.astype(np.int8 if "int" in flat.dtype.name else np.float32)
    if flat.dtype.kind == "f" and not (finite := np.isfinite(flat)).all():
        warnings.append(
            f'output "{name}" has {flat.size - np.count_nonzero(finite)} values that are NaN or infinite, '
            "which JSON shows as null. A binary encoding keeps them."
        )
    return flat


def _is_size(size: object) -> bool:
    return (type(size) is int or (type(size) is float and size.is_integer())) and 0 <= size < 2**63
