"""The operators that the onnx package computes too slowly or, in old opsets, wrongly.

Each takes the layer's attributes, the opset, and its inputs, which are never 16-bit.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from engine.backends.cpu_ref import draws, windows
from engine.ir.dtypes import Array
from engine.ir.formats import QUANTIZED_FORMATS
from engine.ir.graph import epsilon_of
from engine.ir.operators import OWN_OPERATORS
from engine.ir.operators.gelu import erf

Attributes = Mapping[str, Any]


def _shifted(x: Array, axes: tuple[int, ...]) -> Array:
    return np.asarray(np.subtract(x, x.max(axis=axes, keepdims=True, initial=-np.inf)))


def _softmax_axes(attributes: Attributes, opset: int, rank: int) -> tuple[int, ...]:
    if opset >= 13:
        return (attributes.get("axis", -1),)
    return tuple(range(rank)[attributes.get("axis", 1) :])


def softmax(attributes: Attributes, opset: int, x: Array) -> Array:
    axes = _softmax_axes(attributes, opset, x.ndim)
    weights = np.exp(_shifted(x, axes))
    return np.asarray(np.divide(weights, weights.sum(axis=axes, keepdims=True)))


def log_softmax(attributes: Attributes, opset: int, x: Array) -> Array:
    axes = _softmax_axes(attributes, opset, x.ndim)
    shifted = _shifted(x, axes)
    return np.asarray(np.subtract(shifted, np.log(np.exp(shifted).sum(axis=axes, keepdims=True))))


def batch_normalization(
    attributes: Attributes, opset: int, x: Array, scale: Array, bias: Array, mean: Array, variance: Array
) -> Array:
    scale, bias, mean, variance = (
        value.reshape(value.shape + (1,) * (x.ndim - 1 - value.ndim))
        for value in (scale, bias, mean, variance)
    )
    return np.asarray((x - mean) / np.sqrt(variance + epsilon_of(attributes)) * scale + bias)


def gather(attributes: Attributes, opset: int, table: Array, indices: Array, *scales: Array) -> Array:
    if quantized := QUANTIZED_FORMATS.get(attributes.get("format", "")):
        return quantized.multiply(indices, (table, *scales), attributes)
    return np.take(table, indices, axis=attributes.get("axis", 0))


def own_operator(kind: str, opset: int) -> Callable[..., Array] | None:
    """Raises for an operator that the onnx package would run with a later opset's meaning."""
    if own := OWN_OPERATORS.get(kind):
        return lambda attributes, opset, *inputs: own.compute(attributes, *inputs)
    if kind == "Upsample" or (kind == "Resize" and opset < 11):
        return windows.first_resize
    if opset < _MEANING_CHANGED.get(kind, 0):
        raise NotImplementedError(kind)
    return _OPERATORS.get(kind)


_MEANING_CHANGED = {"GridSample": 20, "GroupNormalization": 21, "Hardmax": 13, "RoiAlign": 16, "Scan": 9}
_OPERATORS: dict[str, Callable[..., Array]] = {
    "BatchNormalization": batch_normalization,
    "AveragePool": windows.average_pool,
    "Bernoulli": draws.bernoulli,
    "Conv": windows.conv,
    "Erf": lambda attributes, opset, x: erf(x),
    "Gather": gather,
    "LogSoftmax": log_softmax,
    "MaxPool": windows.max_pool,
    "Multinomial": draws.multinomial,
    "RandomNormal": draws.normal,
    "RandomNormalLike": draws.normal,
    "RandomUniform": draws.uniform,
    "RandomUniformLike": draws.uniform,
    "STFT": windows.stft,
    "Softmax": softmax,
}
