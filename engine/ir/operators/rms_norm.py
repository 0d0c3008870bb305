"""x / sqrt(mean(x * x) + epsilon) * scale, over each run of the last axis that is as long as the scale.

Inputs: x, scale. Attributes: `epsilon`, and `size`, the scale's length.
"""

import numpy as np

from engine.ir.dtypes import Array
from engine.ir.formats.base import Attributes, NodeWriter
from engine.ir.graph import OWN_DOMAIN, Layer, epsilon_of
from engine.ir.operators.base import OwnOperator, Trait

RMS_NORM = f"{OWN_DOMAIN}.RMSNorm"


def compute(attributes: Attributes, x: Array, scale: Array) -> Array:
    runs = x.reshape(-1, scale.size)
    mean_square = np.square(runs).mean(axis=1, keepdims=True)
    return np.reshape(runs / np.sqrt(mean_square + np.float32(epsilon_of(attributes))) * scale, x.shape)


def write(writer: NodeWriter, layer: Layer) -> None:
    x, scale = layer.inputs
    runs = writer.add("Reshape", x, writer.constant([-1, layer.attributes["size"]], "int64"))
    mean_square = writer.last_axis("ReduceMean", writer.add("Mul", runs, runs))
    root = writer.add("Sqrt", writer.add("Add", mean_square, writer.constant(layer.epsilon, layer.reads[0])))
    writer.add("Reshape", writer.add("Mul", writer.add("Div", runs, root), scale), writer.add("Shape", x))


OPERATOR = OwnOperator(
    RMS_NORM,
    Trait.NORMS | Trait.SATURATING,
    compute,
    write,
    mixes=lambda mixing, layer: mixing.across(mixing.joined(mixing.input(0), 1), -1),
)
