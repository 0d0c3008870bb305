"""(x - mean) / sqrt(variance + epsilon) * scale + bias, over the axes from `axis` on. Inputs: x, scale, bias?."""

import numpy as np

from engine.ir.dtypes import Array
from engine.ir.formats.base import Attributes, NodeWriter
from engine.ir.graph import BIAS, Layer, epsilon_of
from engine.ir.operators.base import Mixing, OwnOperator, Tensor, Trait


def compute(attributes: Attributes, x: Array, scale: Array, bias: Array | None = None) -> Array:
    if x.size == 0:
        return x
    axes = tuple(range(x.ndim)[attributes.get("axis", -1) :])
    centred = x - x.mean(axis=axes, keepdims=True)
    variance = np.square(centred).mean(axis=axes, keepdims=True)
    result = centred / np.sqrt(variance + epsilon_of(attributes)) * scale
    return np.asarray(result if bias is None else result + bias)


def write(writer: NodeWriter, layer: Layer) -> None:
    if layer.attributes.get("axis", -1) != -1:  # Only ONNX Runtime's own variant has another axis this early.
        writer.add(layer.op, *layer.inputs, **layer.attributes)
        return
    centred = writer.add("Sub", layer.inputs[0], writer.last_axis("ReduceMean", layer.inputs[0]))
    variance = writer.last_axis("ReduceMean", writer.add("Pow", centred, writer.constant(2, layer.reads[0])))
    epsilon = writer.constant(layer.epsilon, layer.reads[0])
    deviation = writer.add("Sqrt", writer.add("Add", variance, epsilon))
    result = writer.add("Mul", writer.add("Div", centred, deviation), layer.inputs[1])
    if layer.input(BIAS):
        writer.add("Add", result, layer.inputs[BIAS])


def mixes(mixing: Mixing[Tensor], layer: Layer) -> Tensor:
    return mixing.across(mixing.joined(mixing.input(0), 1, BIAS), layer.attributes.get("axis", -1))


OPERATOR = OwnOperator(
    "LayerNormalization", Trait.NORMS | Trait.SATURATING, compute, write, mixes, standard_since=17, bias=BIAS
)
