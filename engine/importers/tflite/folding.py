"""Shape arithmetic, evaluated as far as the static sizes allow. Dynamic sizes are masked elements."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from engine.importers.tflite.values import Value

MAX_ELEMENTS = 64

Partial = np.ma.MaskedArray[Any, Any]
Fold = Callable[[Sequence[Partial], Mapping[str, Any]], Any]


def _slice(inputs: Sequence[Partial], _: Mapping[str, Any]) -> Any:
    data, *bounds = inputs
    if any(np.ma.is_masked(bound) for bound in bounds):
        return None
    for start, end, axis, step in zip(*(bound.tolist() for bound in bounds), strict=True):
        data = data[(slice(None),) * axis + (slice(start, end, step),)]
    return data


def _gather(inputs: Sequence[Partial], attributes: Mapping[str, Any]) -> Any:
    data, indices = inputs
    if np.ma.is_masked(indices):
        return None
    return data.take(indices.data.reshape(-1), attributes["axis"])


def _concatenate(inputs: Sequence[Partial], attributes: Mapping[str, Any]) -> Any:
    mask = np.concatenate([np.ma.getmaskarray(part) for part in inputs], attributes["axis"])
    return np.ma.array(np.concatenate([part.data for part in inputs], attributes["axis"]), mask=mask)


def _range(inputs: Sequence[Partial], _: Mapping[str, Any]) -> Any:
    return None if any(map(np.ma.is_masked, inputs)) else np.array(range(*map(int, inputs)))


def _divide(inputs: Sequence[Partial], _: Mapping[str, Any]) -> Any:
    dividend, divisor = inputs
    return np.sign(dividend) * np.sign(divisor) * (abs(dividend) // abs(divisor))


def _unchanged(inputs: Sequence[Partial], _: Mapping[str, Any]) -> Any:
    return inputs[0]


FOLDS: dict[str, Fold] = {
    "Add": lambda inputs, _: inputs[0] + inputs[1],
    "Sub": lambda inputs, _: inputs[0] - inputs[1],
    "Mul": lambda inputs, _: inputs[0] * inputs[1],
    "Div": _divide,
    "Max": lambda inputs, _: np.ma.maximum(*inputs),
    "Min": lambda inputs, _: np.ma.minimum(*inputs),
    "Concat": _concatenate,
    "Gather": _gather,
    "Range": _range,
    "Slice": _slice,
    "Cast": _unchanged,
    "Reshape": _unchanged,
    "Squeeze": _unchanged,
    "Unsqueeze": _unchanged,
}


def known_elements(value: Value) -> Partial | None:
    """What is known of a small integer tensor; None for any other tensor."""
    shape = tuple(size for size in value.shape if size is not None)
    if not value.is_integer or shape != value.shape or math.prod(shape) > MAX_ELEMENTS:
        return None
    if value.constant is not None:
        return np.ma.array(value.constant)
    return np.ma.array(np.zeros(shape, value.dtype), mask=True) if value.partial is None else value.partial


def fold(
    op_type: str, inputs: Sequence[Value | None], attributes: Mapping[str, Any], result: Value
) -> Partial | None:
    if op_type not in FOLDS or (blank := known_elements(result)) is None:
        return None
    known = [elements for value in inputs if value and (elements := known_elements(value)) is not None]
    folded: Any = FOLDS[op_type](known, attributes) if len(known) == len(inputs) else None
    if folded is None:
        return None
    # Built anew because arithmetic on scalars returns bare numbers, or the untyped `masked`.
    numbers = np.asarray(np.ma.filled(folded, 0)).astype(result.dtype).reshape(blank.shape)
    return np.ma.array(numbers, mask=np.ma.getmaskarray(folded).reshape(blank.shape))
