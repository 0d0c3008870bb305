"""Changes of type. The converter quantises or dequantises every result to match its tensor."""

from engine.importers.tflite.layout import elementwise
from engine.importers.tflite.operation import Operation, Rule
from engine.importers.tflite.values import FLOAT32, Value


def dequantize(op: Operation) -> Value:
    """Also widens float16, which turns fp16 weights into plain constants."""
    graph, x = op.graph, op.input(0)
    if x.quantization is None or x.constant is not None or not op.readers[op.output]:
        return graph.cast(x, op.output.dtype)
    # Float operators follow. After a DequantizeLinear they would be taken for fully quantised ones,
    # and a dynamic-range FullyConnected would miss the hybrid kernel.
    [scale], [zero_point] = x.quantization.scales, x.quantization.zero_points
    steps = graph.cast(x.raw, FLOAT32)
    if zero_point:
        steps = elementwise(graph, "Sub", steps, steps.scalar(zero_point))
    return graph.cast(elementwise(graph, "Mul", steps, steps.scalar(scale)), op.output.dtype)


RULES: dict[str, Rule] = {
    "CAST": lambda op: op.graph.cast(op.input(0).raw, op.output.dtype),
    "DENSIFY": lambda op: op.input(0),  # The reader has done it.
    "DEQUANTIZE": dequantize,
    "QUANTIZE": lambda op: op.input(0),
}
