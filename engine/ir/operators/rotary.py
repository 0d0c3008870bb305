"""Rotary positions: x * cosines + (-second half, first half) * sines, in each head.

Inputs: x as [tokens, heads * depth], and the cosines and sines as [tokens, depth]. Attribute: `depth`.
"""

import numpy as np

from engine.ir.dtypes import Array
from engine.ir.formats.base import Attributes, NodeWriter
from engine.ir.graph import OWN_DOMAIN, Layer
from engine.ir.operators.base import OwnOperator, Trait

ROTARY = f"{OWN_DOMAIN}.Rotary"


def compute(attributes: Attributes, x: Array, cosines: Array, sines: Array) -> Array:
    heads = x.reshape(len(x), x.shape[1] // attributes["depth"], attributes["depth"])
    low, high = np.split(heads, 2, axis=-1)
    turned = np.concatenate([-high, low], axis=-1)
    return np.reshape(heads * cosines[:, None] + turned * sines[:, None], x.shape)


def write(writer: NodeWriter, layer: Layer) -> None:
    depth = layer.attributes["depth"]
    heads, cosines, sines = (
        writer.add("Reshape", name, writer.constant([0, -1, depth], "int64")) for name in layer.inputs
    )
    swapped = writer.add(
        "Gather", heads, writer.constant(np.roll(np.arange(depth), depth // 2), "int64"), axis=2
    )
    signed = writer.add("Mul", sines, writer.constant(np.repeat([-1, 1], depth // 2), layer.reads[0]))
    total = writer.add("Add", writer.add("Mul", heads, cosines), writer.add("Mul", swapped, signed))
    writer.add("Reshape", total, writer.constant([0, -1], "int64"))


OPERATOR = OwnOperator(
    ROTARY,
    Trait.KEEPING_NON_FINITE,
    compute,
    write,
    mixes=lambda mixing, layer: mixing.across(mixing.input(0), 0),
)
