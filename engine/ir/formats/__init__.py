"""The formats that weights are lowered to. Lowering, the guard, export and the backends ask these objects."""

from engine.ir.dtypes import BFLOAT16, FLOAT16
from engine.ir.formats.base import QuantizedFormat, WeightFormat
from engine.ir.formats.blocks import INT4_BLOCKS, INT8_BLOCKS, TIED_TABLE
from engine.ir.formats.exact import INT4_WEIGHTS, INT8_WEIGHTS, OWN_FILTERS, OWN_MATRIX
from engine.ir.formats.int8 import HYBRID_INT8
from engine.ir.formats.int8_filters import INT8_FILTERS
from engine.ir.formats.int8_matrix import INT8_MATRIX
from engine.ir.formats.int8_table import INT8_TABLE

__all__ = [
    "HALF_FORMATS",
    "HYBRID_INT8",
    "INT8_FILTERS",
    "INT8_MATRIX",
    "INT8_TABLE",
    "QUANTIZED_FORMATS",
    "QuantizedFormat",
    "WeightFormat",
]

HALF_FORMATS = {
    FLOAT16: WeightFormat(FLOAT16, FLOAT16, bits=16, max_error=0.01),
    BFLOAT16: WeightFormat(BFLOAT16, BFLOAT16, bits=16, max_error=0.05),
}
QUANTIZED_FORMATS: dict[str, QuantizedFormat] = {
    each.name: each
    for each in (
        HYBRID_INT8,
        INT8_MATRIX,
        INT8_FILTERS,
        INT8_TABLE,
        INT4_WEIGHTS,
        INT8_WEIGHTS,
        OWN_FILTERS,
        OWN_MATRIX,
        INT4_BLOCKS,
        INT8_BLOCKS,
        TIED_TABLE,
    )
}
