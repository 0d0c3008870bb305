"""An embedder that was exported as a decoder reads each text whole, so its cache is always empty and can go."""

from dataclasses import replace

import numpy as np

from engine.ir.dtypes import numpy_dtype
from engine.ir.graph import Graph, Layer, TensorType
from engine.passes.decoder.ports import is_past
from engine.passes.ready_made.fused_attention import WHOLE_TEXTS

_ATTENTIONS = ("Attention", "com.microsoft.GroupQueryAttention", "com.microsoft.MultiHeadAttention")


def without_cache(graph: Graph) -> Graph:
    """The graph itself, if it has no cache or uses it in another way."""
    pasts = {info.name: info for info in graph.inputs if is_past(info.name) and len(info.shape or ()) == 4}
    kept = [
        (info, tensor)
        for info, tensor in zip(graph.outputs, graph.results, strict=True)
        if not info.name.startswith("present")
    ]
    if not (pasts and kept):
        return graph

    def changed(layer: Layer) -> Layer:
        others = [name for name in layer.inputs if name not in pasts]
        if layer.kind == "Concat" and len(layer.inputs) == 2 and len(others) == 1:
            return replace(layer, op="Identity", inputs=tuple(others), attributes={})
        if layer.kind in _ATTENTIONS and not any(map(graph.readers, layer.outputs[1:])):
            inputs = ["" if name in pasts else name for name in layer.inputs]
            while not inputs[-1]:
                inputs.pop()
            # ONNX Runtime's grouped attention must write its cache, even if nothing reads that.
            outputs = layer.outputs if layer.op == "GroupQueryAttention" else layer.outputs[:1]
            return replace(layer, inputs=tuple(inputs), outputs=outputs, metadata={WHOLE_TEXTS: ""})
        return layer

    empty = {
        name: np.zeros(
            [size if isinstance(size, int) else int(axis == 0) for axis, size in enumerate(info.shape or ())],
            numpy_dtype(info.dtype),
        )
        for name, info in pasts.items()
    }
    result = replace(
        graph.with_layers(map(changed, graph.layers)),
        inputs=tuple(info for info in graph.inputs if info.name not in pasts),
        outputs=tuple(info for info, _ in kept),
        results=tuple(tensor for _, tensor in kept),
        constants={**graph.constants, **empty},
        types={
            **graph.types,
            **{name: TensorType(pasts[name].dtype, array.shape) for name, array in empty.items()},
        },
    ).pruned()
    is_only_measured = all(layer.kind == "Shape" for name in pasts for layer in result.readers(name))
    return result if is_only_measured else graph
