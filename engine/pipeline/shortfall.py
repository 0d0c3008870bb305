"""Warns when a build lowered little or nothing of what was asked, and says why."""

import re
from collections import Counter

from engine.ir import dtypes
from engine.ir.formats import QUANTIZED_FORMATS
from engine.ir.graph import Graph, Layer
from engine.ir.precision import Lowering

_LITTLE = 1 / 3
_PARTICULARS = re.compile(r'"[^"]*"|\b\d[\d.e+-]*')
"""Names and figures, by which the reasons of one cause differ from layer to layer."""
_QUANTIZED_DTYPES = {each.dtype for each in QUANTIZED_FORMATS.values()}


def explain_shortfall(placed: Graph, asked: Lowering) -> list[str]:
    return [warning for each in asked.formats if (warning := _shortfall(placed, each.dtype))]


def _shortfall(placed: Graph, asked: str) -> str | None:
    lowered, left = 0, Counter[str]()
    examples: dict[str, tuple[Layer, str]] = {}
    for layer in placed.layers:
        for tensor, dtype in zip(layer.inputs, layer.reads, strict=True):
            weights, is_quantized = placed.constants.get(tensor), dtype in _QUANTIZED_DTYPES
            if weights is None or weights.size < 2 or not (dtypes.is_floating(dtype) or is_quantized):
                continue
            if dtype == asked or is_quantized:
                lowered += weights.size
            else:
                reason = _why(layer, dtype)
                cause = _PARTICULARS.sub("", reason)
                left[cause] += weights.size
                examples.setdefault(cause, (layer, reason))
    if not left:
        if lowered or any(asked in layer.dtypes for layer in placed.layers):
            return None
        reason = next((layer.reasons[0] for layer in placed.layers if layer.reasons), "")
        return f"nothing was lowered to {asked}: {reason or 'the model has no layer that it applies to'}."
    share = lowered / (lowered + left.total())
    if share >= _LITTLE:
        return None
    [(cause, _)] = left.most_common(1)
    layer, reason = examples[cause]
    amount = f"only {share:.0%} of the weights were" if lowered else "none of the weights were"
    return f'{amount} lowered to {asked}. The main cause, as in layer "{layer.name}": {reason}.'


def _why(layer: Layer, dtype: str) -> str:
    return "; ".join(layer.reasons) or f"a {layer.op}'s weights stay in {dtype} with these options"
