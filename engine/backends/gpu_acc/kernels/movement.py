"""Shapes, and operators that only move values. Most give a view, and so cost no kernel."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from engine.backends.gpu_acc.kernels.call import Call, Kernel, axis_of, single

Sizes = list[int]


def _shape(call: Call, x: Tensor) -> Tensor:
    sizes = x.shape[call.attributes.get("start", 0) : call.attributes.get("end")]
    return torch.tensor(sizes, dtype=torch.int64, device=call.place)


def _size(call: Call, x: Tensor) -> Tensor:
    return torch.tensor(x.numel(), device=call.place)


def _concat(call: Call, *parts: Tensor) -> Tensor:
    return torch.cat(parts, call.attributes.get("axis", 0))


def _expand(call: Call, x: Tensor, shape: Sizes) -> Tensor:
    return x.expand(np.broadcast_shapes(x.shape, shape))


def _transpose(call: Call, x: Tensor) -> Tensor:
    return x.permute(list(call.attributes.get("perm", range(x.ndim)[::-1])))


def _reshape(call: Call, x: Tensor, shape: Sizes) -> Tensor:
    copies = not call.attributes.get("allowzero")
    return x.reshape([x.shape[axis] if copies and size == 0 else size for axis, size in enumerate(shape)])


def _flatten(call: Call, x: Tensor) -> Tensor:
    axis = call.attributes.get("axis", 1)
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def _axes(call: Call, given: Sizes | int | None) -> Sizes:
    axes = call.attributes.get("axes", given)
    return [axes] if isinstance(axes, int) else list(axes or ())


def _squeeze(call: Call, x: Tensor, given: Sizes | None = None) -> Tensor:
    axes = {axis_of(axis, x.ndim) for axis in _axes(call, given)}
    if any(x.shape[axis] != 1 for axis in axes):
        raise ValueError(f"axes {sorted(axes)} of shape {list(x.shape)} are not all of size 1")
    return x.squeeze(sorted(axes)) if axes else x.squeeze()


def _unsqueeze(call: Call, x: Tensor, given: Sizes | None = None) -> Tensor:
    axes = _axes(call, given)
    for axis in sorted(axis_of(axis, x.ndim + len(axes)) for axis in axes):
        x = x.unsqueeze(axis)
    return x


def _tile(call: Call, x: Tensor, repeats: Sizes) -> Tensor:
    if len(repeats) != x.ndim or min(repeats, default=0) < 0:
        raise ValueError(f"a tensor of shape {list(x.shape)} cannot be repeated {repeats} times")
    call.make_room(x.numel() * math.prod(repeats))
    return x.repeat(repeats)


def _split(call: Call, x: Tensor, given: Sizes | None = None) -> list[Tensor]:
    axis = axis_of(call.attributes.get("axis", 0), x.ndim)
    total, count = x.shape[axis], call.output_count
    each = -(-total // count)
    sizes = call.attributes.get("split", given) or [each] * (count - 1) + [total - each * (count - 1)]
    return list(x.split_with_sizes(sizes, axis))


def _slice(call: Call, x: Tensor, *given: Sizes | None) -> Tensor:
    settings = dict(zip(("starts", "ends", "axes", "steps"), given, strict=False)) | dict(call.attributes)
    starts, ends = settings["starts"] or [], settings["ends"] or []
    axes, steps = settings.get("axes") or range(len(starts)), settings.get("steps") or [1] * len(starts)
    for start, end, listed, step in zip(starts, ends, axes, steps, strict=True):
        axis = axis_of(listed, x.ndim)
        size = x.shape[axis]
        # Python lets a backward slice start before the first element, and ONNX starts it there.
        picked = range(size)[max(start, -size) : end : step]
        forward = picked[:: 1 if step > 0 else -1]
        window = slice(forward[0], forward[-1] + 1, min(forward.step, size)) if picked else slice(0)
        x = x[(slice(None),) * axis + (window,)]
        x = x.flip(axis) if step < 0 else x
    return x


def _pad(
    call: Call, x: Tensor, given: Sizes | None = None, value: Any = None, axes: Sizes | None = None
) -> Tensor:
    pads, mode = call.attributes.get("pads", given), call.attributes.get("mode", "constant")
    listed = range(x.ndim) if axes is None else [axis_of(axis, x.ndim) for axis in axes]
    if len(pads) != 2 * len(listed):
        raise ValueError(f"{len(pads)} pads do not suit {len(listed)} axes")
    by_axis = {axis: (pads[index], pads[index + len(listed)]) for index, axis in enumerate(listed)}
    sides = [by_axis.get(axis, (0, 0)) for axis in range(x.ndim)]
    grown = [(max(before, 0), max(after, 0)) for before, after in sides]
    call.make_room(math.prod(size + sum(pair) for size, pair in zip(x.shape, grown, strict=True)))
    if mode == "constant":
        fill = call.attributes.get("value", 0) if value in (None, []) else single(value)
        x = functional.pad(x, [side for pair in reversed(grown) for side in pair], value=call.held(fill))
    for axis, (before, after) in enumerate(sides):
        if min(before, after) < 0:
            x = x.narrow(axis, max(-before, 0), x.shape[axis] + min(before, 0) + min(after, 0))
        if mode != "constant" and any(grown[axis]):
            places = torch.arange(-grown[axis][0], x.shape[axis] + grown[axis][1], device=call.place)
            x = x.index_select(axis, _folded(places, x.shape[axis], mode))
    return x


def _folded(places: Tensor, size: int, mode: str) -> Tensor:
    """The places inside an axis that stand for these, some of which are outside it."""
    if size == 0:
        raise ValueError("an empty axis has nothing to pad with")
    if mode == "edge" or size == 1:
        return places.clamp(0, size - 1)
    if mode == "wrap":
        return places.remainder(size)
    return size - 1 - (places.remainder(2 * size - 2) - (size - 1)).abs()


def _trilu(call: Call, x: Tensor, diagonal: Any = None) -> Tensor:
    reach = sum(x.shape[-2:])
    offset = max(-reach, min(single(diagonal) or 0, reach))
    return x.triu(offset) if call.attributes.get("upper", 1) else x.tril(offset)


def _constant_of_shape(call: Call, shape: Sizes) -> Tensor:
    if min(shape, default=0) < 0:
        raise ValueError(f"{shape} is not a shape")
    value = np.asarray(call.attributes.get("value", 0.0)).item()
    return torch.full((), call.held(value), dtype=call.dtype, device=call.place).expand(shape)


def _range(call: Call, *bounds: Any) -> Tensor:
    start, limit, delta = map(single, bounds)
    if not delta:
        raise ValueError("a range cannot have a step of 0")
    count = max(
        0, math.ceil((limit - start) / delta) if isinstance(delta, float) else -((start - limit) // delta)
    )
    call.make_room(count)
    steps = torch.arange(
        count, dtype=torch.float64 if isinstance(delta, float) else torch.int64, device=call.place
    )
    return steps if (start, delta) == (0, 1) else steps * delta + start


KERNELS: dict[str, Kernel] = {
    "Concat": _concat,
    "ConstantOfShape": _constant_of_shape,
    "Expand": _expand,
    "Flatten": _flatten,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Shape": _shape,
    "Size": _size,
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": _transpose,
    "Trilu": _trilu,
    "Unsqueeze": _unsqueeze,
}
