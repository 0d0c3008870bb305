"""Slices and reversals."""

from engine.importers.tflite.layout import END, cut, reshape, take, unsqueeze
from engine.importers.tflite.operation import Operation, Rule
from engine.importers.tflite.sizes import Size, size_of
from engine.importers.tflite.values import INT64, Malformed, Value, show

Ranges = dict[int, tuple[Size | int, Size | int, int]]


def slice_rule(op: Operation) -> Value:
    x = op.input(0)
    ranges: Ranges = {}
    for axis, (start, length) in enumerate(zip(op.sizes(1, x.rank), op.sizes(2, x.rank), strict=True)):
        size = size_of(op.graph, x, axis)
        if length.known is None:  # It may turn out to be -1, which means "to the end".
            ranges[axis] = (start, start + length - length.at_most(0) * (size + 1), 1)
        elif length.known == -1:
            ranges[axis] = (start, END, 1)
        else:
            ranges[axis] = (start, start + length, 1)
            if any((part.known or 0) < 0 for part in (start, length, size - start - length)):
                raise Malformed(f"its slice of axis {axis} lies outside a tensor shaped {show(x.shape)}")
    return cut(op.graph, x, ranges)


def strided_slice(op: Operation) -> Value:
    graph, x = op.graph, op.input(0)
    steps = op.integers(3, "strides")
    starts, ends = op.sizes(1, len(steps)), op.sizes(2, len(steps))

    def masked(mask: str, entry: int) -> bool:
        return bool(op.options.integer(f"{mask}_mask") >> entry & 1)

    ranges: Ranges = {}
    picks: dict[int, Size] = {}
    new_axes: list[int] = []
    axis = 0
    for entry, (start, end, step) in enumerate(zip(starts, ends, steps, strict=True)):
        if masked("ellipsis", entry):
            axis = x.rank - sum(not masked("new_axis", later) for later in range(entry + 1, len(steps)))
            continue
        if masked("new_axis", entry):
            new_axes.append(axis - len(picks) + len(new_axes))
            continue
        if step == 0 or not 0 <= axis < x.rank:
            raise Malformed(f"strides of {steps} do not fit a tensor shaped {show(x.shape)}")
        if masked("shrink_axis", entry):
            picks[axis] = start * 0 if masked("begin", entry) else start
        elif step < 0 and not masked("begin", entry) and ((start + size_of(graph, x, axis)).known or 0) < 0:
            ranges[axis] = (0, 0, 1)  # Starts before the first element; ONNX would move it onto that.
        else:
            first, last = (0, END) if step > 0 else (-1, -END)
            stop = start + end if op.options.flag("offset") else end
            ranges[axis] = (
                first if masked("begin", entry) else start,
                last if masked("end", entry) else stop,
                step,
            )
        axis += 1

    x = cut(graph, x, ranges)
    for axis, index in reversed(picks.items()):
        size = x.shape[axis]
        if size is not None and not -size <= (index.known or 0) < size:
            raise Malformed(f"it picks element {index.known} of an axis of {size}")
        x = take(graph, x, axis, reshape(graph, index.value, ()))
    return unsqueeze(graph, x, new_axes)


def reverse(op: Operation) -> Value:
    x = op.input(0)
    return cut(op.graph, x, {x.axis(axis): (-1, -END, -1) for axis in op.integers(1, "axes")})


def reverse_sequence(op: Operation) -> Value:
    x = op.input(0)
    leading = [x.axis(op.options.integer("batch_dim")), x.axis(op.options.integer("seq_dim"))]
    order = leading + [axis for axis in range(x.rank) if axis not in leading]
    lengths = op.graph.cast(op.input(1), INT64)
    y = op.graph.move("ReverseSequence", x.transposed(order), lengths, batch_axis=0, time_axis=1)
    return y.transposed([order.index(axis) for axis in range(x.rank)])


RULES: dict[str, Rule] = {
    "REVERSE_SEQUENCE": reverse_sequence,
    "REVERSE_V2": reverse,
    "SLICE": slice_rule,
    "STRIDED_SLICE": strided_slice,
}
