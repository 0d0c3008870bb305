"""TensorFlow's SAME and VALID padding, for convolutions and pools."""

from collections.abc import Sequence

from tflite import Padding

from engine.importers.tflite.operation import Operation
from engine.importers.tflite.sizes import Size, known, size_of
from engine.importers.tflite.values import Malformed, Value, show


def is_same(op: Operation) -> bool:
    padding = op.options.integer("padding")
    if padding not in (Padding.SAME, Padding.VALID):
        raise Malformed(f"its padding is {padding}, which is neither SAME nor VALID")
    return bool(padding == Padding.SAME)


def same_padding(size: Size, window: int, stride: int) -> tuple[Size | int, Size | int]:
    """(before, after). An odd total puts the extra element after."""
    if stride == 1 or window == 1:  # Static even when the size is not.
        return (window - 1) // 2, window // 2
    total = (((size + (stride - 1)) // stride - 1) * stride + window - size).at_least(0)
    return total // 2, total - total // 2


def window_padding(
    op: Operation, x: Value, windows: Sequence[int], strides: Sequence[int]
) -> list[tuple[Size | int, Size | int]]:
    """For each spatial axis of a channels-first `x`."""
    if is_same(op):
        return [
            same_padding(size_of(op.graph, x, axis), window, stride)
            for axis, (window, stride) in enumerate(zip(windows, strides, strict=True), start=2)
        ]
    if any(size is not None and size < window for size, window in zip(x.shape[2:], windows, strict=True)):
        raise Malformed(f"a window of {list(windows)} does not fit in {show(x.shape[2:])}")
    return [(0, 0)] * len(windows)


def static_pads(amounts: Sequence[tuple[Size | int, Size | int]]) -> list[int] | None:
    """ONNX's `pads` attribute, unless the padding depends on a dynamic size."""
    sides = known([amount[side] for side in range(2) for amount in amounts])
    return None if None in sides else [side or 0 for side in sides]


def auto_pad_is_exact(windows: Sequence[int], strides: Sequence[int]) -> bool:
    """Where a stride skips elements, SAME_UPPER shifts the windows and TensorFlow does not."""
    return all(stride <= window + 1 for window, stride in zip(windows, strides, strict=True))
