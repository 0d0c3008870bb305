"""Fourier transforms. A complex tensor is held as floats, with a last axis of real and imaginary parts."""

from dataclasses import replace

import numpy as np

from engine.importers.tflite.layout import concatenate, cut, pad, take, unsqueeze
from engine.importers.tflite.operation import Operation, Rule
from engine.importers.tflite.operators.reductions import reduce_axes
from engine.importers.tflite.sizes import size_of
from engine.importers.tflite.values import Malformed, Value, ints

# Operators on one tensor that treat its real and imaginary parts alike.
PART_BY_PART = ("CAST", "EXPAND_DIMS", "RESHAPE", "SHAPE", "SLICE", "SQUEEZE", "STRIDED_SLICE", "TRANSPOSE")


def _is_complex(op: Operation) -> bool:
    source = op.operator.inputs[0] if op.operator.inputs else None
    return source is not None and source.dtype == np.complex64


def _complex_input(op: Operation) -> Value:
    if not _is_complex(op):
        raise Malformed("its input is not complex")
    return op.input(0)


def _part(op: Operation, index: int) -> Value:
    return take(op.graph, _complex_input(op), -1, ints(index))


def also_on_complex(rule: Rule) -> Rule:
    def on_part(op: Operation, index: int) -> Value:
        result = rule(replace(op, operands=[_part(op, index), *op.operands[1:]]))
        assert isinstance(result, Value)
        return result

    def extended(op: Operation) -> Value:
        if op.output.dtype != np.complex64:
            return on_part(op, 0) if _is_complex(op) else rule(op)  # type: ignore[return-value]
        if op.operator.name == "CAST":
            x = op.input(0)
            if _is_complex(op):
                return x
            real = unsqueeze(op.graph, op.graph.cast(x.raw, np.float32), [-1])
            return pad(op.graph, real, [*[(0, 0)] * x.rank, (0, 1)])
        return concatenate(
            op.graph, [unsqueeze(op.graph, on_part(op, index), [-1]) for index in range(2)], -1
        )

    return extended


def rfft_2d(op: Operation) -> Value:
    graph, x = op.graph, op.input(0)
    lengths = op.integers(1, "a transform length")
    if len(lengths) != 2 or min(lengths) < 1 or x.rank < 2 or op.output.dtype != np.complex64:
        raise Malformed(f"lengths of {lengths} do not fit a tensor of rank {x.rank}, or its output is real")
    axes = dict(zip((x.rank - 2, x.rank - 1), lengths, strict=True))
    x = cut(graph, x, {axis: (0, length, 1) for axis, length in axes.items()})
    missing = [(0, size_of(graph, x, axis) * -1 + length) for axis, length in axes.items()]
    x = pad(graph, x, [*[(0, 0)] * (x.rank - 2), *missing])
    shape = (*x.shape[:-2], lengths[0], lengths[1] // 2 + 1, 2)
    y = graph.emit("DFT", unsqueeze(graph, x, [-1]), None, ints(x.rank - 1), shape=shape, onesided=1)
    return y if lengths[0] == 1 else graph.emit("DFT", y, None, ints(x.rank - 2), shape=shape)


RULES: dict[str, Rule] = {
    "COMPLEX_ABS": lambda op: reduce_axes(op.graph, "ReduceL2", _complex_input(op), [-1], keep=False),
    "IMAG": lambda op: _part(op, 1),
    "REAL": lambda op: _part(op, 0),
    "RFFT2D": rfft_2d,
}
