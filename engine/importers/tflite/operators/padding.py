"""Explicit padding."""

from tflite import MirrorPadMode

from engine.importers.tflite.layout import END, concatenate, cut, pad, ready_for, reshape
from engine.importers.tflite.operation import Operation, Rule
from engine.importers.tflite.sizes import Size, known
from engine.importers.tflite.values import Malformed, Value, show


def _amounts(op: Operation) -> list[tuple[Size, Size]]:
    sides = op.sizes(1, 2 * op.input(0).rank)
    return list(zip(sides[::2], sides[1::2], strict=True))


def constant_pad(op: Operation) -> Value:
    # Transposing first leaves the Pad next to its Conv, where the engine can fold it in.
    x = ready_for(op.graph, op.input(0), op.readers[op.output])
    fill = reshape(op.graph, op.input(2).as_float(), ()) if op.has(2) else None
    return pad(op.graph, x, _amounts(op), fill)


def mirror_pad(op: Operation) -> Value:
    graph, x, amounts = op.graph, op.input(0), _amounts(op)
    reflects = op.options.integer("mode") == MirrorPadMode.REFLECT
    for size, sides in zip(x.shape, amounts, strict=True):
        if size is not None and any(side and not 0 <= side <= size - reflects for side in known(sides)):
            raise Malformed(f"it mirrors {show(known(sides))} elements of an axis of {size}")
    if reflects:
        return pad(graph, x, amounts, mode="reflect")
    # SYMMETRIC repeats the edge element, which ONNX's Pad cannot.
    for axis, (before, after) in enumerate(amounts):
        parts = [x]
        if before.known != 0:
            parts.insert(0, cut(graph, cut(graph, x, {axis: (0, before, 1)}), {axis: (-1, -END, -1)}))
        if after.known != 0:
            parts.append(cut(graph, x, {axis: (-1, after * -1 - 1, -1)}))
        x = concatenate(graph, parts, axis)
    return x


RULES: dict[str, Rule] = {"MIRROR_PAD": mirror_pad, "PAD": constant_pad, "PADV2": constant_pad}
