"""Matrix products.

With constant int8 weights beside float data, TFLite rounds each row of the data too, and multiplies integers. That
is written out, since a build is measured against it. A note on the MatMul lets the hybrid kernel take it over.
"""

from dataclasses import replace

import numpy as np
from tflite import FullyConnectedOptionsWeightsFormat as WeightsFormat

from engine.importers.tflite.layout import reshape, reshape_to
from engine.importers.tflite.operation import Operation, Rule
from engine.importers.tflite.operators.activations import activated
from engine.importers.tflite.sizes import size_of
from engine.importers.tflite.values import (
    FLOAT32,
    Malformed,
    Quantization,
    Unsupported,
    Value,
    constant,
    ints,
    show,
)


def bias_of(op: Operation, index: int, x: Value, count: int | None) -> list[Value]:
    """The bias as a vector, in a list that is empty when there is none."""
    if not op.has(index):
        return []
    bias = op.input(index)
    bias = op.graph.cast(bias if x.quantization else bias.as_float(), x.real_dtype)
    return [reshape(op.graph, bias, (count,))]


def _suit_hybrid_kernel(weights: Value) -> bool:
    """A constant, symmetric int8 matrix with one scale, or one for each column."""
    quantization = weights.quantization
    if quantization is None or weights.constant is None or weights.dtype != np.int8 or weights.rank != 2:
        return False
    return quantization.axis != 0 and not any(quantization.zero_points)


def _hybrid_product(op: Operation, x: Value, weights: Value, scales: Value) -> Value:
    graph, emit, asymmetric = op.graph, op.graph.emit, op.options.flag("asymmetric_quantize_inputs")
    x, label = graph.materialize(x), graph.names.unique(f"{graph.label}/rounding")
    with graph.labelled(label):
        if asymmetric:
            high, low = (emit("Relu", emit("ReduceMax", side, ints([-1]))) for side in (x, emit("Neg", x)))
            step = emit("Div", emit("Add", high, low), constant(255, FLOAT32))
        else:
            step = emit("Div", emit("ReduceMax", emit("Abs", x), ints([-1])), constant(127, FLOAT32))
        divisor = emit("Add", step, constant(1e-37, FLOAT32))  # A row of zeros has a step of zero.
        steps = emit("Round", emit("Div", x, divisor))
    # Sums of whole numbers are exact. A sum that erred in its last bits could tip the next layer's rounding.
    sums = emit("MatMul", steps, replace(weights, quantization=Quantization((1.0,), (0,))))
    if node := graph.draft.producer(sums.name):
        node.metadata_props.add(key="asymmetric_inputs", value="true" if asymmetric else "false")
    with graph.labelled(label):
        return emit("Mul", emit("Mul", sums, step), scales)


def multiply(op: Operation, x: Value, weights: Value) -> Value:
    if x.quantization:
        return op.graph.emit("MatMul", x, weights)
    if weights.quantization and _suit_hybrid_kernel(weights):
        return _hybrid_product(op, x, weights, constant(weights.quantization.scales, FLOAT32))
    return op.graph.emit("MatMul", x, weights.as_float())


def fully_connected(op: Operation) -> Value:
    if op.options.integer("weights_format") != WeightsFormat.DEFAULT:
        raise Unsupported("with shuffled weights")
    x = op.input(0)
    weights = op.weights(1, x)
    if weights.rank != 2 or 0 in weights.shape:
        raise Malformed(f"its weights are shaped {show(weights.shape)}; expected [outputs, inputs]")
    if not op.options.flag("keep_num_dims") and (x.rank != 2 or x.shape[1] != weights.shape[1]):
        x = reshape_to(op.graph, x, [-1, size_of(op.graph, weights, 1)])
    y = multiply(op, x, weights.transposed((1, 0)))
    for bias in bias_of(op, 2, x, weights.shape[0]):
        y = op.graph.emit("Add", y, bias)
    return activated(op, y)


def batch_matmul(op: Operation) -> Value:
    x = op.input(0)
    y = op.weights(1, x)
    if min(x.rank, y.rank) < 2:
        raise Malformed(f"it needs matrices, not {show(x.shape)} and {show(y.shape)}")
    if y.constant is not None and set(y.shape[:-2]) == {1} and y.rank <= x.rank:
        y = reshape(op.graph, y, y.shape[-2:])  # One matrix for the whole batch is a FullyConnected.
    x, y = (
        value.transposed((*range(value.rank - 2), value.rank - 1, value.rank - 2))
        if op.options.flag(flag)
        else value
        for value, flag in ((x, "adj_x"), (y, "adj_y"))
    )
    return multiply(op, x, y)


RULES: dict[str, Rule] = {"BATCH_MATMUL": batch_matmul, "FULLY_CONNECTED": fully_connected}
