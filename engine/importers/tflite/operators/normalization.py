"""Softmax and norms, all along the last axis."""

from functools import partial

from engine.importers.tflite.layout import channels_first, channels_last, elementwise
from engine.importers.tflite.operation import Operation, Rule
from engine.importers.tflite.operators.activations import activated
from engine.importers.tflite.operators.reductions import reduce_axes
from engine.importers.tflite.values import Malformed, Value

SMALLEST_NORM = 1e-6  # LiteRT's floor, which makes a zero vector give zeros.


def _along_last_axis(op: Operation, op_type: str, x: Value) -> Value:
    return op.graph.emit(op_type, x.stored, axis=x.order[x.axis(-1)]).transposed(x.order)


def softmax(op: Operation) -> Value:
    x, beta = op.input(0), op.options.real("beta")
    return _along_last_axis(
        op, "Softmax", x if beta == 1 else elementwise(op.graph, "Mul", x, x.scalar(beta))
    )


def l2_normalization(op: Operation) -> Value:
    node = partial(elementwise, op.graph)
    x = op.input(0)
    norm = reduce_axes(op.graph, "ReduceL2", x, [-1], keep=True)
    return activated(op, node("Div", x, node("Max", norm, x.scalar(SMALLEST_NORM))))


def local_response_normalization(op: Operation) -> Value:
    if (radius := op.options.integer("radius")) < 0:
        raise Malformed(f"its radius is {radius}")
    size = 2 * radius + 1
    alpha, beta, bias = map(op.options.real, ("alpha", "beta", "bias"))
    # ONNX scales the mean of the squares; TFLite scales their sum.
    y = op.graph.emit("LRN", channels_first(op.input(0)), size=size, alpha=alpha * size, beta=beta, bias=bias)
    return channels_last(y)


RULES: dict[str, Rule] = {
    "L2_NORMALIZATION": l2_normalization,
    "LOCAL_RESPONSE_NORMALIZATION": local_response_normalization,
    "LOG_SOFTMAX": lambda op: _along_last_axis(op, "LogSoftmax", op.input(0)),
    "SOFTMAX": softmax,
}
