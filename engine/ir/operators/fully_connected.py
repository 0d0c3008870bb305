"""data x weights * alpha + bias.

Inputs: data, weights, bias?, and the scales of quantized weights. Attributes: `transposed` ([N, K] weights),
`alpha`, `asymmetric`, and the `format` of weights that are stored quantized.
"""

import math

import numpy as np

from engine.ir.dtypes import Array
from engine.ir.formats import QUANTIZED_FORMATS
from engine.ir.formats.base import Attributes, NodeWriter
from engine.ir.graph import BIAS, DATA, FULLY_CONNECTED, WEIGHTS, Layer
from engine.ir.operators.base import Mixing, OwnOperator, Tensor, Trait, scaled


def compute(
    attributes: Attributes, data: Array, weights: Array, bias: Array | None = None, *scales: Array
) -> Array:
    if data.ndim == 0:
        raise ValueError(f"a scalar does not suit weights of shape {list(weights.shape)}")
    rows = data.reshape(math.prod(data.shape[:-1]), data.shape[-1])
    try:
        if quantized := QUANTIZED_FORMATS.get(attributes.get("format", "")):
            result = quantized.multiply(rows, (weights, *scales), attributes)
        else:
            result = rows @ (weights.T if attributes["transposed"] else weights)
    except ValueError:
        shape = weights.shape[::-1] if attributes["transposed"] else weights.shape
        raise ValueError(
            f"an input of shape {list(data.shape)} does not suit weights of shape {list(shape)}"
        ) from None
    result = result * np.float32(attributes["alpha"])
    return np.reshape(result if bias is None else result + bias, (*data.shape[:-1], result.shape[1]))


def write(writer: NodeWriter, layer: Layer) -> None:
    data, weights = layer.inputs[:2]
    result = writer.add(
        "MatMul", data, writer.add("Transpose", weights) if layer.attributes["transposed"] else weights
    )
    result = scaled(writer, result, layer.attributes["alpha"], layer.reads[0])
    if layer.input(BIAS):
        writer.add("Add", result, layer.inputs[BIAS])


def mixes(mixing: Mixing[Tensor], layer: Layer) -> Tensor:
    weights = mixing.input(WEIGHTS)
    if layer.attributes["transposed"]:
        weights = mixing.transposed(weights, [1, 0])
    return mixing.joined(mixing.product(mixing.input(DATA), weights), BIAS)


OPERATOR = OwnOperator(FULLY_CONNECTED, Trait.WEIGHTED, compute, write, mixes, bias=BIAS)
