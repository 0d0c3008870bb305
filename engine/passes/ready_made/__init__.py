"""Files that arrive already fused or quantized, read as what they mean."""

from collections.abc import Mapping

from engine.ir.graph import Layer
from engine.passes.patterns import Rewriter
from engine.passes.ready_made import fused_attention, fused_operators, quantized_operators, rotary
from engine.passes.ready_made.spelling import Speller, Spelling

_SPELLERS: dict[str, Speller] = {
    **fused_operators.SPELLERS,
    **fused_attention.SPELLERS,
    **quantized_operators.SPELLERS,
    **rotary.SPELLERS,
}


def spell_out(layer: Layer, rewriter: Rewriter, producers: Mapping[str, Layer]) -> list[Layer] | None:
    """Ordinary layers that compute the same, for a form of the operator that is understood."""
    speller = _SPELLERS.get(layer.kind)
    return Spelling(layer, rewriter, producers).by(speller) if speller else None
