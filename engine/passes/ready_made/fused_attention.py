"""ONNX Runtime's attention operators, spelt out. One with a cache or rotary positions is left to it."""

import math
from collections.abc import Sequence

import ml_dtypes
import numpy as np

from engine.ir import dtypes
from engine.ir.dtypes import Array
from engine.passes.ready_made.spelling import NotUnderstood, Speller, Spelling, expect

WHOLE_TEXTS = "whole_texts"
"""In the metadata of an attention whose cache was taken away: its keys are its queries' own tokens."""
ROLES = ("query", "key", "value")
SETTINGS = "mask_filter_value num_heads scale unidirectional"


def _attention(new: Spelling) -> str:
    new.knows(f"{SETTINGS} qkv_hidden_sizes")
    x, weights, bias, mask, past, score_bias = new.inputs(6)
    expect(not past)
    matrix = new.array(weights)
    widths = new.attributes.get("qkv_hidden_sizes") or [matrix.shape[-1] // 3] * 3
    products = [
        new.add("MatMul", x, part, label=role)
        for role, part in zip(ROLES, split(new, matrix, widths, "weights"), strict=True)
    ]
    return attend(new, with_bias(new, products, bias), mask, score_bias)


def _multi_head_attention(new: Spelling) -> str:
    new.knows(SETTINGS)
    *operands, bias, mask, score_bias = new.inputs(6)
    # With a cache, or other keys than queries, which keys come "later" is another question.
    if new.attributes.get("unidirectional") and WHOLE_TEXTS not in new.layer.metadata:
        expect(len({new.shape(name, 3)[1] for name in operands}) == 1)
    return attend(new, with_bias(new, operands, bias), mask, score_bias)


def width_of(new: Spelling, tensor: str) -> int:
    width = new.shape(tensor, 3)[-1]
    if not isinstance(width, int):
        raise NotUnderstood
    return width


def split(new: Spelling, array: Array, widths: Sequence[int], label: str) -> list[str]:
    expect(len(widths) == 3 and min(widths) > 0 and array.shape[-1:] == (sum(widths),))
    parts = np.split(array, np.cumsum(widths[:2]), axis=-1)
    dtype = dtypes.dtype_name(array.dtype)
    return [new.constant(part, dtype, f"{role}_{label}") for role, part in zip(ROLES, parts, strict=True)]


def with_bias(new: Spelling, operands: Sequence[str], bias: str) -> Sequence[str]:
    if not bias:
        return operands
    parts = split(new, new.array(bias), [width_of(new, name) for name in operands], "bias")
    return list(map(new.plus, operands, parts))


def attend(new: Spelling, operands: Sequence[str], mask: str, score_bias: str) -> str:
    heads, widths = new.attributes["num_heads"], [width_of(new, name) for name in operands]
    expect(heads > 0 and all(width and width % heads == 0 for width in widths))
    query, key, value = (
        new.add(
            "Transpose", new.add("Reshape", name, new.constant([0, 0, heads, width // heads])), perm=order
        )
        for name, width, order in zip(
            operands, widths, ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]), strict=True
        )
    )
    scale = new.attributes.get("scale") or 1 / math.sqrt(widths[0] // heads)
    scores = new.times(new.add("MatMul", query, key), scale)
    penalties = _penalties(new, operands[1], mask)
    scores = new.plus(scores, new.plus(penalties, score_bias) if penalties else score_bias)
    mixed = new.add("MatMul", new.add("Softmax", scores, axis=3, label="attention"), value)
    return new.add("Reshape", new.add("Transpose", mixed, perm=[0, 2, 1, 3]), new.constant([0, 0, widths[2]]))


def _penalties(new: Spelling, keys: str, mask: str) -> str:
    """What the mask, and looking only backwards, add to the scores."""
    dtype = new.dtype(keys)
    lowest = float(ml_dtypes.finfo(dtypes.numpy_dtype(dtype)).min)
    penalties = ""
    if mask:
        penalty = new.constant(max(new.attributes.get("mask_filter_value", -10000.0), lowest), dtype)
        penalties = new.add("Where", _unmasked(new, keys, mask), new.constant(0, dtype), penalty)
    if new.attributes.get("unidirectional"):
        positions = new.positions(keys, 1)
        is_later = new.add("Greater", positions, new.along("Unsqueeze", positions, [1]))
        penalties = new.add(
            "Where", is_later, new.constant(lowest, dtype), penalties or new.constant(0, dtype)
        )
    return penalties


def _unmasked(new: Spelling, keys: str, mask: str) -> str:
    """Booleans that broadcast to [batch, head, query, key]."""
    shape = new.shape(mask, 1, 2, 3)
    if len(shape) > 1:
        expect(shape[-1] != 1)  # That stands for no mask.
        axes = [1, 2] if len(shape) == 2 else [1]
        return new.add("Greater", new.along("Unsqueeze", mask, axes), new.constant(0, new.dtype(mask)))
    # A list may hold starts after the lengths. One that is summed from a mask does not.
    new.producer(mask, "ReduceSum")
    lengths = new.along("Unsqueeze", new.cast(mask, "int64"), [1, 2, 3])
    return new.add("Less", new.positions(keys, 1), lengths)


SPELLERS: dict[str, Speller] = {
    "com.microsoft.Attention": _attention,
    "com.microsoft.MultiHeadAttention": _multi_head_attention,
}
