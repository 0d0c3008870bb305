"""The integer weights that a model arrived with. Their product equals that of the decoded weights.

The parts are the steps, their scales, and perhaps their zero points. The last two have a row for each output, and
a value in it for each block of the depth. The attribute `block` is how long one is, if there are several.
A single scale is that of all the weights.
"""

from collections.abc import Sequence

import numpy as np

from engine.ir import dtypes
from engine.ir.dtypes import FLOAT32, INT8, Array
from engine.ir.formats.base import Attributes, NodeWriter, Parts, QuantizedFormat
from engine.ir.formats.int8 import HYBRID_INT8
from engine.ir.sliding import convolve


class ExactMatrix(QuantizedFormat):
    def encode(self, weights: Array, attributes: Attributes) -> Parts:
        axis, largest = attributes["transposed"], 2 ** (self.bits - 1) - 1
        scales = np.abs(weights).max(axis=axis, keepdims=True, initial=0) / np.float32(largest)
        return dtypes.convert(np.rint(weights / np.where(scales == 0, 1, scales)), self.dtype), scales.ravel()

    def decode(self, parts: Parts, attributes: Attributes) -> Array:
        steps = dtypes.convert(parts[0] if attributes["transposed"] else parts[0].T, FLOAT32)
        blocks = np.arange(steps.shape[1]) // attributes["block"] if parts[1].size > len(steps) else [0]
        scales, *zeros = (part.reshape(min(part.size, len(steps)), -1)[:, blocks] for part in parts[1:])
        weights = (steps - zeros[0] if zeros else steps) * scales
        return np.ascontiguousarray(weights if attributes["transposed"] else weights.T)

    def multiply(self, data: Array, parts: Parts, attributes: Attributes) -> Array:
        weights = self.decode(parts, attributes)
        return np.asarray(data @ (weights.T if attributes["transposed"] else weights))

    def write(self, writer: NodeWriter, data: str, parts: Sequence[str], attributes: Attributes) -> str:
        def per_weight(part: str) -> str:
            if "block" not in attributes:
                return part
            blocks = writer.constant(np.arange(attributes["depth"]) // attributes["block"], "int64")
            return writer.add("Gather", writer.add("Transpose", part), blocks)

        steps = writer.cast(parts[0], FLOAT32)
        steps = writer.add("Transpose", steps) if attributes["transposed"] else steps
        steps = writer.add("Sub", steps, per_weight(parts[2])) if parts[2:] else steps
        return writer.add("MatMul", data, writer.add("Mul", steps, per_weight(parts[1])))


class ExactFilters(QuantizedFormat):
    kind = "Conv"

    def encode(self, weights: Array, attributes: Attributes) -> Parts:
        steps, scales = OWN_MATRIX.encode(weights.reshape(len(weights), -1), {"transposed": 1})
        return steps.reshape(weights.shape), scales

    def decode(self, parts: Parts, attributes: Attributes) -> Array:
        return np.asarray(parts[0] * parts[1].reshape(-1, *[1] * (parts[0].ndim - 1)))

    def multiply(self, data: Array, parts: Parts, attributes: Attributes) -> Array:
        return convolve(attributes, data, self.decode(parts, attributes))

    def write(self, writer: NodeWriter, data: str, parts: Sequence[str], attributes: Attributes) -> str:
        by_filter = writer.constant([-1] + [1] * (len(attributes["kernel_shape"]) + 1), "int64")
        weights = writer.add(
            "Mul", writer.cast(parts[0], FLOAT32), writer.add("Reshape", parts[1], by_filter)
        )
        own = {name: value for name, value in attributes.items() if name != "format"}
        return writer.add("Conv", data, weights, **own)


# A file may allow ONNX Runtime to round the input of such a product, and its answers are the reference.
_WEIGHTS_ONLY_ERROR = 0.05
INT4_WEIGHTS = ExactMatrix(
    "int4_weights", "int4", bits=4, max_error=_WEIGHTS_ONLY_ERROR, kernel="int4_weights", rounds_input=False
)
INT8_WEIGHTS = ExactMatrix(
    "int8_weights",
    INT8,
    bits=8,
    max_error=_WEIGHTS_ONLY_ERROR,
    kernel="int8_weights",
    rounds_input=False,
    adopts=(HYBRID_INT8.name,),
)

# The model rounds the data of these two to 256 steps itself, so a kernel may multiply integers. A float's last
# bit can tip such a rounding, and through many layers that grows towards the error of int8.
OWN_MATRIX = ExactMatrix(
    "own_int8", INT8, bits=8, max_error=HYBRID_INT8.max_error, kernel="int8", rounds_input=False
)
OWN_FILTERS = ExactFilters(
    "own_int8_filters", INT8, bits=8, max_error=HYBRID_INT8.max_error, kernel="int8", rounds_input=False
)
OWN_SCHEME = frozenset({OWN_MATRIX.name, OWN_FILTERS.name})
