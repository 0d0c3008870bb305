"""Checks a request against a network's inputs, and converts values to their dtypes where they fit."""

from collections.abc import Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from engine.description import TensorInfo
from engine.errors import InvalidInput, did_you_mean, without_quotes
from engine.ir import dtypes
from engine.ir.dtypes import Array

_REAL = (int, float, np.integer, np.floating, np.bool_)
_ML_DTYPES = 2  # What `isbuiltin` says of a dtype that a package registered.


def check_feed(inputs: Sequence[TensorInfo], feed: Mapping[str, Any]) -> dict[str, Any]:
    """The feed by tensor names, in the order and the dtypes of `inputs`."""
    names = [info.name for info in inputs]
    if not isinstance(feed, Mapping):
        raise InvalidInput(f"inputs must be keyed by name; the network takes {_listed(inputs)}.")
    if any(name not in names for name in feed):
        feed = _by_tensor_names(inputs, feed)
    if absent := [info for info in inputs if info.default and info.name not in feed]:
        feed = {**feed, **{info.name: _zeros(info) for info in absent}}
    missing = [info for info in inputs if info.name not in feed and not info.dtype.startswith("optional<")]
    if missing:
        wanted = ", ".join(f"{_quoted(info)} ({info.dtype} {show_shape(info.shape)})" for info in missing)
        raise InvalidInput(f"missing input{'s' * (len(missing) > 1)} {wanted}.")
    return {info.name: _checked(info, feed.get(info.name)) for info in inputs}


def tensor_names(ports: Sequence[TensorInfo]) -> dict[str, str]:
    """Each name that a request may use for these inputs or outputs, with the tensor name that it stands for."""
    from_signature = {info.signature_name: info.name for info in ports if info.signature_name}
    return from_signature | {info.name: info.name for info in ports}


def conflicting_dimensions(inputs: Sequence[TensorInfo], feed: Mapping[str, Any]) -> str:
    """A sentence on a named dimension that has two sizes. Only a hint: some models reuse names loosely."""
    seen: dict[str, tuple[str, int]] = {}
    for info in inputs:
        for dimension, size in zip(info.shape or (), getattr(feed[info.name], "shape", ()), strict=False):
            if isinstance(dimension, str):
                first, first_size = seen.setdefault(dimension, (info.name, size))
                if size != first_size:
                    return (
                        f' Dimension "{dimension}" is {first_size} in "{first}" but {size} in "{info.name}".'
                    )
    return ""


def show_shape(shape: Sequence[int | str | None] | None) -> str:
    if shape is None:
        return "of any shape"
    return f"[{', '.join('?' if size is None else str(size) for size in shape)}]"


def convert_tensor(label: str, value: Any, dtype: str) -> Array:
    """`value` as an array of `dtype`. Errors start with `label`."""
    target = dtypes.numpy_dtype(dtype)
    if dtype == "string":
        return _strings(label, value)
    if type(value) is np.ndarray and value.dtype == target:
        return value
    given = _numbers(label, value, target)
    if dtypes.is_integer(dtype) or dtype == "bool":
        return _exact_integers(label, given, dtype)
    converted = dtypes.convert(given, dtype)
    if target.kind != "c":
        with np.errstate(all="ignore"):
            lost = np.isfinite(given) & ~np.isfinite(converted)
        if lost.any():
            raise InvalidInput(f"{label} holds {given[lost].flat[0]}, which is too large for {dtype}.")
    return converted


def _zeros(info: TensorInfo) -> Array:
    return np.zeros(
        [size if isinstance(size, int) else 1 for size in info.shape or ()], dtypes.numpy_dtype(info.dtype)
    )


def _by_tensor_names(inputs: Sequence[TensorInfo], feed: Mapping[str, Any]) -> dict[str, Any]:
    known, given_as = tensor_names(inputs), dict[str, str]()
    for name in feed:
        if name not in known:
            hint = did_you_mean(str(name), [other for other in known if other not in feed])
            raise InvalidInput(f'unknown input "{name}"; the network takes {_listed(inputs)}.{hint}')
        if (first := given_as.setdefault(known[name], name)) != name:
            raise InvalidInput(f'"{first}" and "{name}" are two names of one input. Give only one.')
    return {tensor: feed[name] for tensor, name in given_as.items()}


def _checked(info: TensorInfo, value: Any) -> Any:
    label = f'input "{info.name}"'
    converted = _convert(label, value, info.dtype)
    if info.shape is None or not dtypes.is_tensor(info.dtype):
        return converted
    missing_levels = len(info.shape) - converted.ndim
    if not missing_levels and all(
        size == wanted or not isinstance(wanted, int)
        for size, wanted in zip(converted.shape, info.shape, strict=True)
    ):
        return converted
    hint = {1: " Wrap it in one more list.", -1: " Remove one level of lists."}.get(missing_levels, "")
    raise InvalidInput(
        f"{label} has shape {show_shape(converted.shape)}; expected {show_shape(info.shape)}.{hint}"
    )


def _convert(label: str, value: Any, dtype: str) -> Any:
    if dtype.startswith("optional<"):
        return None if value is None else _convert(label, value, dtypes.element_of(dtype))
    if dtype.startswith("sequence<"):
        if not isinstance(value, list | tuple):
            raise InvalidInput(f"{label} is a {dtype}; give it as a list.")
        element = dtypes.element_of(dtype)
        return [_convert(f"item {index} of {label}", item, element) for index, item in enumerate(value)]
    if dtype.startswith("map<"):
        return _map(label, value, dtype)
    return convert_tensor(label, value, dtype)


def _map(label: str, value: Any, dtype: str) -> dict[Any, Any]:
    key_dtype, value_dtype = dtypes.element_of(dtype).split(",", 1)
    if not isinstance(value, Mapping):
        raise InvalidInput(f"{label} is a {dtype}; give it as an object.")
    try:
        keys = [str(key) if key_dtype == "string" else int(key) for key in value]
    except ValueError:
        raise InvalidInput(f"the keys of {label} must be integers.") from None
    return dict(zip(keys, convert_tensor(label, list(value.values()), value_dtype).tolist(), strict=True))


def _strings(label: str, value: Any) -> Array:
    array = _array(label, value, object)
    texts = []
    for item in array.reshape(-1):
        if isinstance(item, list | tuple | np.ndarray):
            raise _ragged(label, value)
        if not isinstance(item, str | bytes):
            raise InvalidInput(f"{label} takes strings, but holds {item!r:.40}.")
        try:
            texts.append((item if isinstance(item, bytes) else item.encode()).decode())
        except UnicodeError:
            raise InvalidInput(f"{label} holds {item!r:.40}, which is not UTF-8 text.") from None
    return np.array(texts, object).reshape(array.shape)


def _numbers(label: str, value: Any, target: np.dtype[Any]) -> Array:
    """An array of one of NumPy's own numeric dtypes, or of Python numbers where that would lose digits."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "OUSMm":
        array = np.asarray(value)
        if array.dtype.kind == "c" and target.kind != "c":
            raise InvalidInput(f"{label} takes real numbers, but holds complex ones.")
        if array.dtype.isbuiltin == _ML_DTYPES:
            return array.astype(np.float64)
        if array.dtype.kind != "V":
            return array
    # As objects first: left to guess, NumPy would pad every number to the length of one stray string.
    array = _array(label, value, object)
    items = array.reshape(-1)
    types = set(map(type, items))
    if not all(issubclass(kind, _REAL) for kind in types):
        item = next(item for item in items if not isinstance(item, _REAL))
        if isinstance(item, list | tuple) or np.ndim(item):
            raise _ragged(label, value)
        shown = "null" if item is None else f"{item!r:.40}"
        raise InvalidInput(f"{label} takes numbers, but holds {shown}.{without_quotes(item)}")
    try:
        numbers = array.astype(np.float64)
    except OverflowError:
        raise InvalidInput(f"{label} holds a number that is too large for {target.name}.") from None
    exact = (
        target.kind not in "iu" or not np.isfinite(numbers).all() or np.abs(numbers).max(initial=0) < 2**53
    )
    return numbers if exact else array


def _exact_integers(label: str, given: Array, dtype: str) -> Array:
    if given.size == 0:
        return dtypes.convert(given, dtype)
    if given.dtype.kind in "fO":
        floats = given.astype(np.float64, copy=False)
        fractional = ~np.isfinite(floats) | (floats != np.floor(floats))
        if fractional.any():
            raise InvalidInput(
                f"{label} is {dtype}, but holds {floats[fractional].flat[0]}, which is not an integer."
            )
    limits = None if dtype == "bool" else ml_dtypes.iinfo(dtypes.numpy_dtype(dtype))
    low, high = (int(limits.min), int(limits.max)) if limits else (0, 1)
    for extreme in (int(given.min()), int(given.max())):
        if not low <= extreme <= high:
            raise InvalidInput(
                f"{label} holds {extreme}, which is outside {dtype}'s range of {low} to {high}."
            )
    return dtypes.convert(given, dtype)


def _array(label: str, value: Any, dtype: type) -> Array:
    try:
        return np.asarray(value, dtype)
    except ValueError:
        raise _ragged(label, value) from None


def _ragged(label: str, value: Any) -> InvalidInput:
    level = [value]
    for depth in range(64):
        lengths = {len(item) if isinstance(item, list | tuple | np.ndarray) else -1 for item in level}
        if len(lengths) > 1:
            first, second = sorted(lengths)[:2]
            fault = (
                "lists stand beside single values"
                if first < 0
                else f"lists have lengths {first} and {second}"
            )
            return InvalidInput(f"{label} is ragged: in dimension {depth}, {fault}. Pad them to one length.")
        level = [inner for item in level if isinstance(item, list | tuple | np.ndarray) for inner in item]
    return InvalidInput(f"{label} is nested too deeply to be a tensor.")


def _quoted(info: TensorInfo) -> str:
    return " or ".join(f'"{name}"' for name in dict.fromkeys([info.signature_name or info.name, info.name]))


def _listed(inputs: Sequence[TensorInfo]) -> str:
    return ", ".join(map(_quoted, inputs)) or "no inputs"
