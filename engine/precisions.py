"""The precisions that a user can ask for. The options, the commands, the comparison and the dashboard read this."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Precision:
    """One of 16 bits combines with one that quantizes weights, and then takes the other layers."""

    name: str
    """Also its flag on the command line."""
    option: str
    summary: str
    half: str | None = None
    """Its 16-bit dtype."""
    scope: Literal["network", "matmul"] | None = None
    """How much of a model that takes by default."""
    weights: str | None = None
    """The name of its format, in `engine.ir.formats`."""
    max_kl: float | None = None
    """A decoder's budget, unless the user gives one. None if it does not apply to decoders."""
    decoder_weights: str | None = None
    """A decoder's format, whose rows have outliers."""
    is_compared: bool = True
    """Whether a comparison tries it on models that are not decoders."""
    is_mixed: bool = True
    """Whether a comparison also lets the guard widen its layers to meet the budget."""

    @property
    def dtype(self) -> str:
        """Of the weights that it lowers. A format's name begins with it."""
        return self.half or str(self.weights).partition("_")[0]


PRECISIONS = (
    Precision(
        "fp16",
        "reduce_fp32_to_fp16",
        "Lower to float16: the most exact, in a narrow range.",
        half="float16",
        scope="network",
        max_kl=0.001,
    ),
    Precision(
        "bf16",
        "reduce_fp32_to_bf16",
        "Lower to bfloat16, which keeps float32's range.",
        half="bfloat16",
        scope="matmul",
        max_kl=0.005,
    ),
    Precision(
        "hybrid",
        "hybrid_int8",
        "Store FullyConnected weights as int8. It needs no samples.",
        weights="int8",
        is_mixed=False,
    ),
    Precision(
        "int8",
        "reduce_fp32_to_int8",
        "Lower matrices, filters and tables to int8, calibrated on the samples.",
        weights="int8_matrix",
        max_kl=0.01,
        decoder_weights="int8_blocks",
    ),
    Precision(
        "int4",
        "reduce_fp32_to_int4",
        "Lower matrices to 4 bits in blocks, fitted on the samples, and tables to int8.",
        weights="int4_blocks",
        max_kl=0.15,
        decoder_weights="int4_blocks",
        is_compared=False,  # It speeds up single rows. On batches it is no faster than int8.
    ),
)
