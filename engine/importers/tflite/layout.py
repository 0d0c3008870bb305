"""Building blocks that work on a value as it is stored, and leave its transposition pending."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from engine.importers.tflite.contents import Operator
from engine.importers.tflite.graph import Graph
from engine.importers.tflite.sizes import Size, join, known
from engine.importers.tflite.values import (
    Malformed,
    Order,
    Shape,
    Value,
    checked_axis,
    constant,
    ints,
    inverse,
    refined,
    show,
)

# Stands in for a dynamic size when factors are compared. A prime, so it matches only itself.
DYNAMIC = 2**61 - 1
END = 2**63 - 1


def channels_first(value: Value, rank: int = 4) -> Value:
    if value.rank != rank:
        raise Malformed(f"it needs a tensor of rank {rank}, not {show(value.shape)}")
    return value.transposed((0, rank - 1, *range(1, rank - 1)))


def channels_last(value: Value) -> Value:
    return value.transposed((0, *range(2, value.rank), 1))


def ready_for(graph: Graph, value: Value, readers: Sequence[Operator]) -> Value:
    """`value`, stored channels-first already if one of `readers` will need that."""
    if value.rank == 4 and any(reader.name in ("CONV_2D", "DEPTHWISE_CONV_2D") for reader in readers):
        return channels_last(graph.materialize(channels_first(value)))
    return value


def without_axes(order: Order, axes: Collection[int]) -> Order:
    """The order of a value that has lost some axes."""
    kept = [stored for axis, stored in enumerate(order) if axis not in axes]
    return inverse(inverse(kept))


def align(graph: Graph, values: Sequence[Value]) -> tuple[list[Value], Order]:
    """Operands that broadcast, in the storage order that needs the fewest transposes; and that order."""
    rank = max(value.rank for value in values)
    orders = [value.order for value in values if value.rank == rank and value.is_transposed]
    if not orders:
        return list(values), tuple(range(rank))
    full = [unsqueeze(graph, value, range(rank - value.rank)) if value.rank else value for value in values]

    def arranged(order: Order) -> list[Value]:
        return [value.transposed(inverse(order)) if value.rank else value for value in full]

    best = min(
        [*orders, tuple(range(rank))], key=lambda order: sum(map(graph.needs_transpose, arranged(order)))
    )
    return arranged(best), best


def elementwise(graph: Graph, op_type: str, *inputs: Value, **attributes: Any) -> Value:
    operands, order = align(graph, inputs)
    return graph.emit(op_type, *operands, **attributes).transposed(order)


def concatenate(graph: Graph, values: Sequence[Value], axis: int) -> Value:
    if len({value.rank for value in values}) > 1:
        raise Malformed(f"it joins tensors shaped {', '.join(show(value.shape) for value in values)}")
    if len(values) == 1:
        return values[0]
    operands, order = align(graph, values)
    return graph.emit("Concat", *operands, axis=order[values[0].axis(axis)]).transposed(order)


def squeeze(graph: Graph, value: Value, axes: Collection[int]) -> Value:
    axes = {value.axis(axis) for axis in axes}
    if not axes:
        return value
    if any(value.shape[axis] not in (1, None) for axis in axes):
        raise Malformed(f"axes {sorted(axes)} of a tensor shaped {show(value.shape)} are not all 1")
    if value.constant is not None:
        return reshape(graph, value, tuple(size for axis, size in enumerate(value.shape) if axis not in axes))
    squeezed = graph.move("Squeeze", value.stored, ints(sorted(value.order[axis] for axis in axes)))
    return squeezed.transposed(without_axes(value.order, axes))


def unsqueeze(graph: Graph, value: Value, axes: Collection[int]) -> Value:
    """`axes` are positions in the result."""
    rank = value.rank + len(axes)
    axes = sorted(checked_axis(axis, rank) for axis in axes)
    if not axes:
        return value
    others = [axis for axis in range(rank) if axis not in axes]
    if value.constant is not None:
        return reshape(graph, value, np.expand_dims(value.constant, tuple(axes)).shape)
    storage = [others[axis] for axis in inverse(value.order)]
    for axis in reversed(axes):
        _insert_unit_axis(storage, axis)
    order = inverse(storage)
    return graph.move("Unsqueeze", value.stored, ints(sorted(order[axis] for axis in axes))).transposed(order)


def _insert_unit_axis(storage: list[int], axis: int) -> None:
    """Stores it just before the next axis, so that [N, C, W] becomes [N, C, 1, W]. A batch stays first."""
    if axis + 1 in storage:
        storage.insert(storage.index(axis + 1) if axis else 0, axis)
    else:
        storage.append(axis)


def reshape(graph: Graph, value: Value, shape: Shape) -> Value:
    """To a shape with at most one dynamic size."""
    shape = _resolved(value.shape, shape)
    if value.shape == shape:
        return value
    if value.quantization and value.quantization.axis is not None:
        value = value.as_float()
    if value.constant is not None:
        data = value.constant.reshape([-1 if size is None else size for size in shape])
        return replace(constant(data, name=value.name), quantization=value.quantization)
    storage = _storage_after_reshape(value, shape)
    if storage is None:
        return graph.reinterpret(value, shape)
    return graph.reinterpret(value.stored, tuple(shape[axis] for axis in storage)).transposed(
        inverse(storage)
    )


def reshape_to(graph: Graph, value: Value, sizes: Sequence[Size | int], hint: Shape | None = None) -> Value:
    """To sizes that may be dynamic, one of which may be -1."""
    if any(size is not None and size < -1 for size in known(sizes)) or known(sizes).count(-1) > 1:
        raise Malformed(f"{show(known(sizes))} is not a shape")
    shape = refined(tuple(None if size == -1 else size for size in known(sizes)), hint)
    if None not in shape or (shape.count(None) == 1 and 0 not in shape):
        return reshape(graph, value, shape)
    return graph.move("Reshape", value, join(graph, sizes), shape=shape, allowzero=1)


def _resolved(source: Shape, target: Shape) -> Shape:
    if None in source:
        return target
    count, rest = math.prod(_factors(source)), math.prod(size for size in target if size is not None)
    resolved = tuple(count // rest if size is None else size for size in target)
    if math.prod(resolved) != count:
        raise Malformed(f"a tensor shaped {show(source)} cannot become {show(target)}")
    return resolved


def _factors(shape: Shape) -> list[int]:
    return [DYNAMIC if size is None else size for size in shape]


def _storage_after_reshape(value: Value, shape: Shape) -> list[int] | None:
    """The result's axes in storage order, if reshaping the stored tensor gives them; otherwise None.

    A reshape splits and merges runs of axes. It commutes with the pending transposition when each run
    is also a run in memory.
    """
    source = _factors(value.shape)
    if not value.is_transposed or value.shape.count(None) > 1 or 0 in source or 0 in shape:
        return None
    rest = math.prod(size for size in shape if size is not None)
    target = [math.prod(source) // rest if size is None else size for size in shape]
    if math.prod(target) != math.prod(source):
        return None
    wide = [axis for axis, size in enumerate(source) if size != 1]
    places = dict(zip(wide, inverse(inverse([value.order[axis] for axis in wide])), strict=True))
    unassigned = [axis for axis, size in enumerate(target) if size != 1]

    runs: dict[int, list[int]] = {}
    taken = given = 1
    for position, axis in enumerate(wide):
        if taken == given:
            run = runs[places[axis]] = []
        elif places[axis] != places[wide[position - 1]] + 1:
            return None
        taken *= source[axis]
        while given < taken:
            run.append(unassigned.pop(0))
            given *= target[run[-1]]
    storage = [axis for place in sorted(runs) for axis in runs[place]]
    if storage == sorted(storage):
        return list(range(len(shape)))
    for axis in reversed(range(len(shape))):
        if target[axis] == 1:
            _insert_unit_axis(storage, axis)
    return storage


def cut(graph: Graph, value: Value, ranges: dict[int, tuple[Size | int, Size | int, int]]) -> Value:
    """Slices each axis in `ranges` by (start, end, step), with ONNX's clamping."""

    def is_whole(axis: int) -> bool:
        start, end, step = known(ranges[axis])
        size = value.shape[axis]
        return (start, step) == (0, 1) and end is not None and end >= (END if size is None else size)

    axes = sorted((axis for axis in ranges if not is_whole(axis)), key=value.order.__getitem__)
    if not axes:
        return value
    starts, ends, steps = (join(graph, [ranges[axis][part] for axis in axes]) for part in range(3))
    untouched = tuple(None if axis in axes else value.shape[axis] for axis in inverse(value.order))
    stored_axes = ints([value.order[axis] for axis in axes])
    sliced = graph.move("Slice", value.stored, starts, ends, stored_axes, steps, shape=untouched)
    return sliced.transposed(value.order)


def take(graph: Graph, value: Value, axis: int, indices: Value) -> Value:
    """ONNX's Gather."""
    axis = value.axis(axis)
    if indices.rank > 1:
        return graph.move("Gather", value, indices, axis=axis)
    taken = graph.move("Gather", value.stored, indices, axis=value.order[axis])
    return taken.transposed(value.order if indices.rank else without_axes(value.order, [axis]))


def pad(
    graph: Graph,
    value: Value,
    amounts: Sequence[tuple[Size | int, Size | int]],
    fill: Value | None = None,
    mode: str = "constant",
) -> Value:
    """`amounts` has a (before, after) for each axis."""
    if len(amounts) != value.rank:
        raise Malformed(f"it has {len(amounts)} paddings for a tensor shaped {show(value.shape)}")
    sides = [amounts[axis][side] for side in range(2) for axis in inverse(value.order)]
    if any(size is not None and size < 0 for size in known(sides)):
        raise Malformed("a padding is negative")
    if set(known(sides)) <= {0}:
        return value
    untouched = tuple(
        value.shape[axis] if known(amounts[axis]) == (0, 0) else None for axis in inverse(value.order)
    )
    operands = [value.stored, join(graph, sides), *([fill] if fill else [])]
    return graph.emit("Pad", *operands, shape=untouched, mode=mode).transposed(value.order)
