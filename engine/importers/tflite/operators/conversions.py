"""Changes of type. The converter quantises or dequantises every result to match its tensor."""

from engine.importers.tflite.operation import Operation, Rule
from engine.importers.tflite.values import Value


def dequantize(op: Operation) -> Value:
    """Also widens float16, which turns fp16 weights into plain constants."""
    return op.graph.cast(op.input(0), op.output.dtype)


RULES: dict[str, Rule] = {
    "CAST": lambda op: op.graph.cast(op.input(0).raw, op.output.dtype),
    "DENSIFY": lambda op: op.input(0),  # The reader has done it.
    "DEQUANTIZE": dequantize,
    "QUANTIZE": lambda op: op.input(0),
}
