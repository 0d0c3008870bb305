"""Convolution, pooling and resizing. Images are channels-last from their first Conv on, and keep ONNX's shapes."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from engine.backends.gpu_acc.kernels.call import Call, Kernel, axis_of
from engine.ir.windows import Resampling, Sweep, Window


def _is_symmetric(sweep: Sweep, within: Sequence[int] = ()) -> bool:
    """Whether the library can do the padding. For pooling, it does so only up to half the window."""
    fits = all(2 * pad <= size for pad, size in zip(sweep.before, within, strict=False))
    return sweep.before == sweep.after and not any(sweep.overhang) and fits


def _padded(x: Tensor, sweep: Sweep, fill: float, overhang_fill: float | None = None) -> Tensor:
    x = functional.pad(x, _sides(sweep.before, sweep.after), value=fill)
    if any(sweep.overhang):
        ends = _sides([0] * len(sweep.overhang), sweep.overhang)
        x = functional.pad(x, ends, value=fill if overhang_fill is None else overhang_fill)
    return x


def _sides(before: Sequence[int], after: Sequence[int]) -> list[int]:
    return [side for pair in zip(before[::-1], after[::-1], strict=True) for side in pair]


def channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x


def _conv(
    call: Call, x: Tensor, weights: Tensor, bias: Tensor | None = None, residual: Tensor | None = None
) -> Tensor:
    window = Window.of(call.attributes, weights.shape[2:])
    sweep, groups = window.over(x.shape), call.attributes.get("group", 1)
    if x.shape[1] != weights.shape[1] * groups:
        raise ValueError(
            f"an input of shape {list(x.shape)} does not have {weights.shape[1] * groups} channels"
        )
    shape, pads = (len(x), len(weights), *sweep.positions), sweep.before
    call.make_room(math.prod(shape))
    if not _is_symmetric(sweep):
        x, pads = _padded(x, sweep, 0), [0] * len(pads)
    x, weights = channels_last(x), channels_last(weights.to(x.dtype))
    settings = (window.strides, pads, window.dilations)
    fused = "activation" in call.attributes
    # The fused call checks no shapes, and does not broadcast.
    fits = bias is not None and bias.shape == shape[1:2] and (residual is None or residual.shape == shape)
    if fused and fits and x.numel():
        with suppress(RuntimeError):  # cuDNN has no fused engine for some shapes.
            return fused_conv(x, weights, bias, residual, settings)
    result = torch.convolution(x, weights, bias, *settings, False, [0] * len(pads), groups)
    result = result if residual is None else result + residual
    return result.relu_() if fused else result


def fused_conv(
    x: Tensor, weights: Tensor, bias: Tensor | None, residual: Tensor | None, settings: tuple[list[int], ...]
) -> Tensor:
    strides, pads, dilations = settings
    if residual is None:
        return torch.cudnn_convolution_relu(x, weights, bias, strides, pads, dilations, 1)
    return torch.cudnn_convolution_add_relu(
        x, weights, channels_last(residual), 1.0, bias, strides, pads, dilations, 1
    )


def _conv_transpose(call: Call, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    given, spatial = call.attributes, weights.ndim - 2
    window, extra = Window.of(given, weights.shape[2:]), given.get("output_padding", [0] * spatial)
    x, weights = channels_last(x), channels_last(weights.to(x.dtype))
    whole = torch.convolution(
        x, weights, bias, window.strides, [0] * spatial, window.dilations, True, extra, given.get("group", 1)
    )
    for axis, size in enumerate(whole.shape[2:]):
        whole = whole.narrow(
            axis + 2, window.pads[axis], size - window.pads[axis] - window.pads[axis + spatial]
        )
    return whole


def _max_pool(call: Call, x: Tensor) -> Tensor:
    kernel = call.attributes["kernel_shape"]
    window = Window.of(call.attributes, kernel)
    sweep = window.over(x.shape)
    pool = functional.max_pool1d if len(kernel) == 1 else functional.max_pool2d
    if _is_symmetric(sweep, kernel):
        return pool(x, kernel, window.strides, sweep.before, window.dilations)
    return pool(_padded(x, sweep, -math.inf), kernel, window.strides, 0, window.dilations)


def _average_pool(call: Call, x: Tensor) -> Tensor:
    kernel, counts_padding = call.attributes["kernel_shape"], call.attributes.get("count_include_pad", 0)
    window = Window.of(call.attributes, kernel)
    sweep = window.over(x.shape)
    pool = functional.avg_pool1d if len(kernel) == 1 else functional.avg_pool2d
    if _is_symmetric(sweep, kernel):
        return pool(x, kernel, window.strides, sweep.before, False, bool(counts_padding))
    counted = _padded(x.new_ones((1, 1, *x.shape[2:]), dtype=torch.float32), sweep, counts_padding, 0)
    return pool(_padded(x.float(), sweep, 0), kernel, window.strides) / pool(counted, kernel, window.strides)


def _spatial_axes(x: Tensor) -> list[int]:
    if x.ndim < 3:
        raise ValueError(f"an input of shape {list(x.shape)} has no spatial dimension")
    return list(range(2, x.ndim))


def _resize(call: Call, x: Tensor, region: Any = None, scales: Any = None, sizes: Any = None) -> Tensor:
    axes = [axis_of(axis, x.ndim) for axis in call.attributes.get("axes", range(x.ndim))]
    old = np.array([x.shape[axis] for axis in axes], np.float32)
    if not old.all() or min(sizes or scales) <= 0:
        raise ValueError(f"an input of shape {list(x.shape)} cannot be resized by {sizes or scales}")
    factors = np.array(sizes, np.float32) / old if sizes else np.array(scales, np.float32)
    sizes = sizes or [int(size) for size in old * factors]
    if sizes == old.tolist():  # As in ONNX Runtime, scales too near 1 to change the shape change nothing.
        return x
    call.make_room(x.numel() // math.prod(x.shape[axis] for axis in axes) * math.prod(sizes))
    how = Resampling.of(call.attributes)
    for axis, size, factor in zip(axes, sizes, factors.tolist(), strict=True):
        if factor == 1:
            continue
        last = x.shape[axis] - 1
        places = _source_places(call, how.coordinates, last + 1, size, factor).clamp_(0, last)
        if how.mode == "nearest":
            rounded = _ROUNDINGS[how.rounding](places)
            x = x.index_select(axis, rounded.long().clamp_(0, last))
        else:
            below = places.long().clamp_(0, last)
            ends = (x.index_select(axis, index).float() for index in (below, (below + 1).clamp_(max=last)))
            x = torch.lerp(next(ends), next(ends), (places - below).reshape(-1, *[1] * (x.ndim - 1 - axis)))
    return x


def _source_places(call: Call, mode: str, old: int, new: int, factor: float) -> Tensor:
    places = torch.arange(new, dtype=torch.float32, device=call.place)
    if new == 1 and mode != "half_pixel":
        return places
    # By a tensor, since CUDA would multiply by the inverse of a number, and so miss whole places.
    if mode == "align_corners":
        return places * (old - 1) / torch.full_like(places, new - 1)
    centre = 0 if mode == "asymmetric" else 0.5
    return (places + centre) / torch.full_like(places, factor) - centre


_TIE = 1e-6  # Dividing by a rounded scale misses a half by about this much.
_ROUNDINGS = {
    "ceil": torch.ceil,
    "floor": torch.floor,
    "round_prefer_ceil": lambda places: places.floor() + (places.frac() - 0.5 >= -_TIE),
    "round_prefer_floor": lambda places: places.floor() + (places.frac() - 0.5 > _TIE),
}

KERNELS: dict[str, Kernel] = {
    "AveragePool": _average_pool,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "GlobalAveragePool": lambda call, x: x.mean(_spatial_axes(x), keepdim=True),
    "GlobalMaxPool": lambda call, x: x.amax(_spatial_axes(x), keepdim=True),
    "MaxPool": _max_pool,
    "Resize": _resize,
}
