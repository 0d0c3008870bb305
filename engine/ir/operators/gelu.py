"""x * (1 + curve(x)) / 2. The curve is erf, or its approximation if the attribute `approximate` is "tanh"."""

import math

import numpy as np

from engine.ir.dtypes import Array
from engine.ir.formats.base import Attributes, NodeWriter
from engine.ir.graph import Layer
from engine.ir.operators.base import Mixing, OwnOperator, Tensor, Trait, scaled

_SLOPE, _CUBIC = math.sqrt(2 / math.pi), 0.044715


def erf(x: Array) -> Array:
    return np.fromiter(map(math.erf, x.ravel().tolist()), x.dtype, x.size).reshape(x.shape)


def compute(attributes: Attributes, x: Array) -> Array:
    if attributes.get("approximate") == "tanh":
        curve = np.tanh(_SLOPE * (x + _CUBIC * x * x * x))
    else:
        curve = erf(np.asarray(x / math.sqrt(2)))
    return np.multiply(x, 0.5 + 0.5 * curve)


def write(writer: NodeWriter, layer: Layer) -> None:
    x, dtype = layer.inputs[0], layer.reads[0]
    if layer.attributes.get("approximate") == "tanh":
        cubic = scaled(writer, writer.add("Pow", x, writer.constant(3, dtype)), _CUBIC, dtype)
        curve = writer.add("Tanh", scaled(writer, writer.add("Add", x, cubic), _SLOPE, dtype))
    else:
        curve = writer.add("Erf", writer.add("Div", x, writer.constant(math.sqrt(2), dtype)))
    scaled(writer, writer.add("Mul", x, writer.add("Add", curve, writer.constant(1, dtype))), 0.5, dtype)


def mixes(mixing: Mixing[Tensor], layer: Layer) -> Tensor:
    return mixing.joined(mixing.input(0))


_TRAITS = Trait.ACTIVATIONS | Trait.BOUNDED | Trait.KEEPING_NON_FINITE
OPERATOR = OwnOperator("Gelu", _TRAITS, compute, write, mixes, standard_since=20)
