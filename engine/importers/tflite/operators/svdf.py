"""SVDF: filters over the features of one frame, and then over their own past values."""

from typing import Any

from numpy.typing import NDArray

from engine.importers.tflite.layout import reshape
from engine.importers.tflite.operation import Operation, Rule
from engine.importers.tflite.operators.activations import IN_CELLS, fused_activation
from engine.importers.tflite.operators.matrix import bias_of, multiply
from engine.importers.tflite.sizes import size_of
from engine.importers.tflite.values import Malformed, Unsupported, Value, constant, ints, show

INPUT, FEATURE_WEIGHTS, TIME_WEIGHTS, BIAS, STATE = range(5)


def svdf(op: Operation) -> Value:
    """Its state holds each filter's latest values, the newest last."""
    graph, x, state = op.graph, op.input(INPUT), op.input(STATE)
    if not (tensor := op.operator.inputs[STATE]) or not tensor.is_variable:
        raise Malformed("its state is not a variable tensor")
    [rank] = op.positive("rank")
    feature_weights = op.weights(FEATURE_WEIGHTS, x)
    time_weights = _time_weights(op, x, feature_weights, rank)
    (filters, memory), batch = time_weights.shape, x.shape[0]
    units = filters // rank

    features = multiply(op, x, feature_weights.transposed((1, 0)))
    if state.quantization:
        features = graph.quantize(features, state.dtype, state.quantization)
    past = op.state(STATE, size_of(graph, x, 0), filters * memory, streams=True)
    kept = graph.emit(
        "Slice", reshape(graph, past, (batch, filters, memory)), ints([1]), ints([memory]), ints([2])
    )
    latest = graph.emit(
        "Concat", kept, reshape(graph, graph.dequantize(features), (batch, filters, 1)), axis=2
    )
    op.keep_state(STATE, reshape(graph, latest, (batch, filters * memory)))
    terms = reshape(graph, graph.emit("Mul", latest, constant(time_weights)), (batch, units, rank * memory))
    y = graph.emit("ReduceSum", terms, ints([2]), keepdims=0)
    for bias in bias_of(op, BIAS, x, units):
        y = graph.emit("Add", y, bias)
    # LiteRT's integer kernel leaves the activation to the range of its output.
    return y if x.quantization else fused_activation(op, IN_CELLS)(graph, y)


def _time_weights(op: Operation, x: Value, feature_weights: Value, rank: int) -> NDArray[Any]:
    time_weights = op.weights(TIME_WEIGHTS, x).as_float()
    if time_weights.constant is None:
        raise Unsupported("with time weights computed at run time")
    shapes = [value.shape for value in (x, feature_weights, time_weights)]
    if any(len(shape) != 2 or 0 in shape for shape in shapes) or shapes[1][0] != shapes[2][0]:
        raise Malformed(
            f"its operands are shaped {', '.join(map(show, shapes))}; "
            "expected [batch, inputs], [filters, inputs], [filters, memory]"
        )
    if len(time_weights.constant) % rank:
        raise Malformed(f"its rank of {rank} does not divide its {len(time_weights.constant)} filters")
    return time_weights.constant


RULES: dict[str, Rule] = {"SVDF": svdf}
