"""What the numbers of an output mean, as far as the graph shows. That decides how its error is measured."""

import re
from dataclasses import dataclass
from typing import Self

from engine.ir import dtypes
from engine.ir.graph import FULLY_CONNECTED, Graph

_VIEWS = frozenset({"Cast", "Flatten", "Reshape", "Squeeze"})
MOST_COLUMNS = 128


@dataclass(frozen=True)
class Form:
    class_axis: int | None = None
    """Given for class scores."""
    squashed_by: str | None = None
    """Softmax or Sigmoid, if its numbers are probabilities."""
    column_axes: tuple[int, ...] = ()
    """Along these, each position may be a quantity of its own, with its own unit."""

    @classmethod
    def of(cls, graph: Graph, output: str, tensor: str) -> Self | None:
        """None unless the output is a tensor of floats."""
        if not dtypes.is_floating(graph.dtype(tensor)):
            return None
        if re.search("embed|hidden", output, re.IGNORECASE):  # A vector's numbers all have one unit.
            return cls()
        layer = last = graph.producers.get(tensor)
        while layer and layer.kind in _VIEWS:
            layer = graph.producers.get(layer.inputs[0])
        kind, shape = layer.kind if layer else None, graph.types[tensor].shape or ()
        class_axis = None
        if last and last.kind in ("Softmax", "LogSoftmax") and graph.opset >= 13:
            class_axis = last.attributes.get("axis", -1)
        elif kind in ("Softmax", "LogSoftmax") or (kind == FULLY_CONNECTED and len(shape) == 2):
            class_axis = -1
        elif kind and re.search("logit|prob|score|class", output, re.IGNORECASE):
            class_axis = 1 if kind in ("Conv", "ConvTranspose", "Resize") and len(shape) == 4 else -1
        if kind in ("Softmax", "Sigmoid"):  # Probabilities all have one unit.
            return cls(class_axis, kind)
        # A size that only the samples tell may be a length, unless it is the last.
        axes = [1] if len(shape) > 2 and isinstance(shape[1], int) else []
        is_batch = len(shape) == 1 and not isinstance(shape[0], int)
        return cls(class_axis, column_axes=(*axes, *[-1] * (not is_batch)))
