"""Image resizes, and moves between space and depth or batch."""

from functools import partial
from typing import Any

import numpy as np

from engine.importers.tflite.layout import channels_first, channels_last, cut, pad, reshape_to, take
from engine.importers.tflite.operation import Operation, Rule
from engine.importers.tflite.sizes import Size, join, known, size_of
from engine.importers.tflite.values import FLOAT32, Malformed, Value, constant, ints, show

MAX_LISTED_SOURCES = 2**16


def _target(op: Operation) -> list[Size]:
    target = op.sizes(1, 2)
    if any(size is not None and size < 1 for size in known(target)):
        raise Malformed(f"it resizes to {show(known(target))}")
    return target


def _whole_factors(x: Value, target: list[Size]) -> list[int] | None:
    pairs = list(zip(x.shape[2:], known(target), strict=True))
    factors = [new // old for old, new in pairs if old and new and new % old == 0]
    return factors if len(factors) == len(pairs) else None


def _resize(op: Operation, x: Value, target: list[Size], **attributes: Any) -> Value:
    shape = (*x.shape[:2], *known(target))
    if factors := _whole_factors(x, target):
        y = op.graph.emit("Resize", x, None, constant([1, 1, *factors], FLOAT32), shape=shape, **attributes)
    else:
        sizes = join(op.graph, [size_of(op.graph, x, 0), size_of(op.graph, x, 1), *target])
        y = op.graph.emit("Resize", x, None, None, sizes, shape=shape, **attributes)
    return channels_last(y)


def _coordinates(op: Operation) -> str:
    if op.options.flag("align_corners"):
        return "align_corners"
    return "half_pixel" if op.options.flag("half_pixel_centers") else "asymmetric"


def resize_bilinear(op: Operation) -> Value:
    x = channels_first(op.input(0))
    return _resize(op, x, _target(op), mode="linear", coordinate_transformation_mode=_coordinates(op))


def resize_nearest(op: Operation) -> Value:
    x, target, coordinates = channels_first(op.input(0)), _target(op), _coordinates(op)
    pairs = [
        (old, new)
        for old, new in zip(x.shape[2:], known(target), strict=True)
        if old and new and new <= MAX_LISTED_SOURCES
    ]
    if _whole_factors(x, target) and coordinates != "align_corners":
        coordinates = "asymmetric"  # Both just repeat each element.
    elif len(pairs) == 2:
        # Which neighbour wins a tie depends on float rounding, so list LiteRT's choices.
        for axis, (old, new) in enumerate(pairs, start=2):
            x = take(op.graph, x, axis, _nearest_sources(op, old, new))
        return channels_last(x)
    rounding = "floor" if coordinates == "asymmetric" else "round_prefer_ceil"
    return _resize(
        op, x, target, mode="nearest", coordinate_transformation_mode=coordinates, nearest_mode=rounding
    )


def _nearest_sources(op: Operation, old: int, new: int) -> Value:
    aligned = op.options.flag("align_corners")
    scale = (
        np.float32(old - 1) / np.float32(new - 1)
        if aligned and new > 1
        else np.float32(old) / np.float32(new)
    )
    positions = (
        np.arange(new, dtype=FLOAT32) + (0.5 if op.options.flag("half_pixel_centers") else 0)
    ) * scale
    return ints(np.minimum(np.floor(positions.astype(np.float64) + (0.5 if aligned else 0)), old - 1))


def space_and_depth(op_type: str, op: Operation) -> Value:
    [block] = op.positive("block_size")
    return channels_last(op.graph.emit(op_type, channels_first(op.input(0)), blocksize=block))


def _blocks(op: Operation) -> tuple[list[int], list[tuple[Size, Size]]]:
    """Block sizes, and the paddings or crops of the axes that they apply to."""
    blocks = op.integers(1, "a block shape")
    if not 0 < len(blocks) < op.input(0).rank or min(blocks) < 1:
        raise Malformed(f"blocks of {blocks} do not fit a tensor shaped {show(op.input(0).shape)}")
    sides = op.sizes(2, 2 * len(blocks))
    return blocks, list(zip(sides[::2], sides[1::2], strict=True))


def space_to_batch(op: Operation) -> Value:
    graph, x = op.graph, op.input(0)
    blocks, amounts = _blocks(op)
    count = len(blocks)
    x = pad(graph, x, [(0, 0), *amounts, *[(0, 0)] * (x.rank - count - 1)])
    batch, *sizes = (size_of(graph, x, axis) for axis in range(x.rank))
    grid, rest = [size // block for size, block in zip(sizes, blocks, strict=False)], sizes[count:]
    interleaved: list[Size | int] = [part for pair in zip(grid, blocks, strict=True) for part in pair]
    x = reshape_to(graph, x, [batch, *interleaved, *rest])
    x = x.transposed((*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count, 2), *range(2 * count + 1, x.rank)))
    return reshape_to(graph, x, [batch * int(np.prod(blocks)), *grid, *rest])


def batch_to_space(op: Operation) -> Value:
    graph, x = op.graph, op.input(0)
    blocks, crops = _blocks(op)
    count = len(blocks)
    stacked, *sizes = (size_of(graph, x, axis) for axis in range(x.rank))
    batch = stacked // int(np.prod(blocks))
    x = reshape_to(graph, x, [*blocks, batch, *sizes])
    interleaved = [axis for index in range(count) for axis in (count + 1 + index, index)]
    x = x.transposed((count, *interleaved, *range(2 * count + 1, x.rank)))
    full = [size * block for size, block in zip(sizes, blocks, strict=False)]
    x = reshape_to(graph, x, [batch, *full, *sizes[count:]])
    return cut(
        graph, x, {index + 1: (before, full[index] - after, 1) for index, (before, after) in enumerate(crops)}
    )


RULES: dict[str, Rule] = {
    "BATCH_TO_SPACE_ND": batch_to_space,
    "DEPTH_TO_SPACE": partial(space_and_depth, "DepthToSpace"),
    "RESIZE_BILINEAR": resize_bilinear,
    "RESIZE_NEAREST_NEIGHBOR": resize_nearest,
    "SPACE_TO_BATCH_ND": space_to_batch,
    "SPACE_TO_DEPTH": partial(space_and_depth, "SpaceToDepth"),
}
