"""softmax(query x key * scale + mask) x value.

Inputs: query, key, value, mask?. Attributes: a permutation for each and for the output, `scale`, `zeroes_nan`.
"""

import numpy as np

from engine.ir.dtypes import Array
from engine.ir.formats.base import Attributes, NodeWriter
from engine.ir.graph import ATTENTION, MASK, Layer
from engine.ir.operators.base import Mixing, OwnOperator, Tensor, Trait, scaled

_ORDERS = ("query_order", "key_order", "value_order")


def compute(
    attributes: Attributes, query: Array, key: Array, value: Array, mask: Array | None = None
) -> Array:
    scores = query.transpose(attributes["query_order"]) @ key.transpose(attributes["key_order"])
    scores = scores * np.float32(attributes["scale"])
    scores = scores if mask is None else scores + mask
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True, initial=-np.inf))
    weights = weights / weights.sum(axis=-1, keepdims=True)
    if attributes["zeroes_nan"]:
        weights = np.where(np.isnan(weights), 0, weights)
    return np.transpose(weights @ value.transpose(attributes["value_order"]), attributes["output_order"])


def write(writer: NodeWriter, layer: Layer) -> None:
    def permuted(tensor: str, name: str) -> str:
        order = layer.attributes[name]
        return tensor if list(order) == sorted(order) else writer.add("Transpose", tensor, perm=order)

    query, key, value = map(permuted, layer.inputs, _ORDERS)
    scores = scaled(writer, writer.add("MatMul", query, key), layer.attributes["scale"], layer.reads[0])
    if layer.input(MASK):
        scores = writer.add("Add", scores, layer.inputs[MASK])
    weights = writer.add("Softmax", scores, axis=len(layer.attributes["output_order"]) - 1)
    if layer.attributes["zeroes_nan"]:
        weights = writer.add(
            "Where", writer.add("IsNaN", weights), writer.constant(0, layer.reads[0]), weights
        )
    permuted(writer.add("MatMul", weights, value), "output_order")


def mixes(mixing: Mixing[Tensor], layer: Layer) -> Tensor:
    query, key, value = (
        mixing.transposed(mixing.input(slot), layer.attributes[name]) for slot, name in enumerate(_ORDERS)
    )
    weights = mixing.across(mixing.joined(mixing.product(query, key), MASK), -1)
    return mixing.transposed(mixing.product(weights, value), layer.attributes["output_order"])


OPERATOR = OwnOperator(ATTENTION, Trait.PRODUCTS | Trait.SATURATING, compute, write, mixes, mask=MASK)
