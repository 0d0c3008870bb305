"""Our fused operators, and those that the onnx package computes too slowly or, in old opsets, wrongly.

Each takes the layer's attributes, the opset, and its inputs, which are never 16-bit.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from engine.dtypes import Array
from engine.graph import ATTENTION, FULLY_CONNECTED

Attributes = Mapping[str, Any]


def fully_connected(
    attributes: Attributes,
    opset: int,
    data: Array,
    weights: Array,
    bias: Array | None = None,
    scales: Array | None = None,
) -> Array:
    weights = weights.T if attributes["transposed"] else weights
    if data.ndim == 0 or data.shape[-1] != weights.shape[0]:
        raise ValueError(
            f"an input of shape {list(data.shape)} does not suit weights of shape {list(weights.shape)}"
        )
    rows = data.reshape(math.prod(data.shape[:-1]), data.shape[-1])
    alpha = np.float32(attributes["alpha"])
    if weights.dtype == np.int8 and scales is not None:
        steps, row_scales = (_asymmetric_steps if attributes["asymmetric"] else _symmetric_steps)(rows)
        # Float64 holds these integer sums exactly, and is far faster than NumPy's integer product.
        sums = steps.astype(np.float64) @ weights.astype(np.float64)
        result = sums.astype(np.float32) * row_scales * (scales * alpha)
    else:
        result = rows @ weights * alpha
    return np.reshape(result if bias is None else result + bias, (*data.shape[:-1], weights.shape[1]))


def _symmetric_steps(rows: Array) -> tuple[Array, Array]:
    scales = np.abs(rows).max(axis=1, keepdims=True, initial=0) / np.float32(127)
    return np.clip(np.rint(rows / np.where(scales == 0, 1, scales)), -127, 127), scales


def _asymmetric_steps(rows: Array) -> tuple[Array, Array]:
    """As LiteRT quantises: 256 steps across the row's range, counted here from the step that is zero."""
    low = rows.min(axis=1, keepdims=True, initial=0)
    scales = (rows.max(axis=1, keepdims=True, initial=0) - low) / np.float32(255)
    divisors = np.where(scales == 0, 1, scales)
    lowest = np.rint(low / divisors)
    return np.clip(np.rint(rows / divisors), lowest, lowest + 255), scales


def attention(
    attributes: Attributes, opset: int, query: Array, key: Array, value: Array, mask: Array | None = None
) -> Array:
    scores = query.transpose(attributes["query_order"]) @ key.transpose(attributes["key_order"])
    scores = scores * np.float32(attributes["scale"])
    weights = _softmax(scores if mask is None else scores + mask, (-1,))
    if attributes["zeroes_nan"]:
        weights = np.where(np.isnan(weights), 0, weights)
    return np.transpose(weights @ value.transpose(attributes["value_order"]), attributes["output_order"])


def _shifted(x: Array, axes: tuple[int, ...]) -> Array:
    return np.subtract(x, x.max(axis=axes, keepdims=True, initial=-np.inf))


def _softmax(x: Array, axes: tuple[int, ...]) -> Array:
    weights = np.exp(_shifted(x, axes))
    return np.divide(weights, weights.sum(axis=axes, keepdims=True))


def _softmax_axes(attributes: Attributes, opset: int, rank: int) -> tuple[int, ...]:
    if opset >= 13:
        return (attributes.get("axis", -1),)
    return tuple(range(rank)[attributes.get("axis", 1) :])


def softmax(attributes: Attributes, opset: int, x: Array) -> Array:
    return _softmax(x, _softmax_axes(attributes, opset, x.ndim))


def log_softmax(attributes: Attributes, opset: int, x: Array) -> Array:
    axes = _softmax_axes(attributes, opset, x.ndim)
    shifted = _shifted(x, axes)
    return np.subtract(shifted, np.log(np.exp(shifted).sum(axis=axes, keepdims=True)))


def layer_normalization(
    attributes: Attributes, opset: int, x: Array, scale: Array, bias: Array | None = None
) -> Array:
    if x.size == 0:
        return x
    axes = tuple(range(x.ndim)[attributes.get("axis", -1) :])
    centred = x - x.mean(axis=axes, keepdims=True)
    variance = np.square(centred).mean(axis=axes, keepdims=True)
    result = centred / np.sqrt(variance + attributes.get("epsilon", 1e-5)) * scale
    return np.asarray(result if bias is None else result + bias)


def batch_normalization(
    attributes: Attributes, opset: int, x: Array, scale: Array, bias: Array, mean: Array, variance: Array
) -> Array:
    scale, bias, mean, variance = (
        value.reshape(value.shape + (1,) * (x.ndim - 1 - value.ndim))
        for value in (scale, bias, mean, variance)
    )
    return np.asarray((x - mean) / np.sqrt(variance + attributes.get("epsilon", 1e-5)) * scale + bias)


def erf(attributes: Attributes, opset: int, x: Array) -> Array:
    return np.fromiter(map(math.erf, x.ravel().tolist()), x.dtype, x.size).reshape(x.shape)


def gelu(attributes: Attributes, opset: int, x: Array) -> Array:
    if attributes.get("approximate") == "tanh":
        curve = np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))
    else:
        curve = erf(attributes, opset, np.asarray(x / math.sqrt(2)))
    return np.multiply(x, 0.5 + 0.5 * curve)


def gather(attributes: Attributes, opset: int, table: Array, indices: Array) -> Array:
    return np.take(table, indices, axis=attributes.get("axis", 0))


def _windows(attributes: Attributes, x: Array, kernel: Sequence[int], fill: Any) -> Array:
    """A view of the padded input as [batch, channel, *output position, *kernel position]."""
    spatial = len(kernel)
    strides, dilations = (attributes.get(name, [1] * spatial) for name in ("strides", "dilations"))
    given, auto_pad = attributes.get("pads", [0] * 2 * spatial), attributes.get("auto_pad", "NOTSET")
    reaches = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]
    pads = [(0, 0), (0, 0)]
    for axis, (size, reach, stride) in enumerate(zip(x.shape[2:], reaches, strides, strict=True)):
        before, after = given[axis], given[axis + spatial]
        if auto_pad.startswith("SAME"):
            total = max(0, (-(-size // stride) - 1) * stride + reach - size)
            before = (total + (auto_pad == "SAME_LOWER")) // 2
            after = total - before
        elif attributes.get("ceil_mode"):
            last_start = -(-(before + size + after - reach) // stride) * stride
            if last_start < before + size:
                after = last_start + reach - before - size
        pads.append((before, after))
    padded = np.pad(x, pads, constant_values=fill)
    windows = np.lib.stride_tricks.sliding_window_view(padded, reaches, axis=tuple(range(2, x.ndim)))  # type: ignore[call-overload]
    return np.asarray(windows[(..., *(slice(None, None, step) for step in (*strides, *dilations)))])


def conv(attributes: Attributes, opset: int, x: Array, weights: Array, bias: Array | None = None) -> Array:
    groups, spatial = attributes.get("group", 1), x.ndim - 2
    if x.shape[1] != weights.shape[1] * groups:
        raise ValueError(
            f"an input of shape {list(x.shape)} does not have {weights.shape[1] * groups} channels"
        )
    windows = _windows(attributes, x, weights.shape[2:], 0)
    positions, depth = windows.shape[2 : 2 + spatial], math.prod(weights.shape[1:])
    columns = np.moveaxis(windows, range(2, 2 + spatial), range(-spatial, 0))
    columns = columns.reshape(len(x), groups, depth, math.prod(positions))
    result = (weights.reshape(groups, -1, depth) @ columns).reshape(len(x), len(weights), *positions)
    return np.asarray(result if bias is None else result + bias.reshape(-1, *[1] * spatial))


def max_pool(attributes: Attributes, opset: int, x: Array) -> Array:
    kernel = attributes["kernel_shape"]
    windows = _windows(attributes, x, kernel, -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min)
    return np.asarray(np.maximum.reduce([windows[(..., *tap)] for tap in np.ndindex(*kernel)]))


OPERATORS: dict[str, Callable[..., Array]] = {
    ATTENTION: attention,
    FULLY_CONNECTED: fully_connected,
    "BatchNormalization": batch_normalization,
    "Conv": conv,
    "Erf": erf,
    "Gather": gather,
    "Gelu": gelu,
    "LayerNormalization": layer_normalization,
    "LogSoftmax": log_softmax,
    "MaxPool": max_pool,
    "Softmax": softmax,
}
