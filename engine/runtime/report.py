"""Describes layers and weights from the graph that really runs."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping

from onnx import AttributeProto

from engine.description import LayerInfo, Summary
from engine.ir import dtypes, traits
from engine.ir.dtypes import Array
from engine.ir.graph import WEIGHTS, Graph, Layer, Opaque
from engine.onnx_io.protos import dtype_of_code, nested_graphs

_INDEX_DTYPES = frozenset({"int64", "int32", "bool", "string"})
_WITHOUT_DATA_INPUT = frozenset({"ConstantOfShape", "If", "Loop"})
_SHORT_NAMES = {"float16": "fp16", "bfloat16": "bf16"}

_Weight = tuple[str, tuple[int, ...]]
"""Its dtype and its shape."""


def describe_whole(layer: Layer, graph: Graph, kernels: Mapping[str, str], partition: int) -> list[LayerInfo]:
    """The layer, and after it any layers inside. One that has no kernel of its own is run by its parent's."""

    def described(layer: Layer, graph: Graph, kernel: str) -> list[LayerInfo]:
        inside = {
            key: [
                info for each in body.layers for info in described(each, body, kernels.get(each.name, kernel))
            ]
            for key, body in layer.bodies.items()
        }
        return [_describe(layer, graph, kernel, partition), *_adopted(layer, inside)]

    return described(layer, graph, kernels[layer.name])


def describe_stepped(
    layer: Layer, graph: Graph, partition: int, inside: Mapping[str, list[LayerInfo]]
) -> list[LayerInfo]:
    return [_describe(layer, graph, f"stepped_{layer.op.lower()}", partition), *_adopted(layer, inside)]


def _adopted(parent: Layer, inside: Mapping[str, list[LayerInfo]]) -> Iterator[LayerInfo]:
    for key, infos in inside.items():
        for info in infos:
            yield info if info.parent else info.model_copy(update={"parent": parent.name, "body": key})


def _describe(layer: Layer, graph: Graph, kernel: str, partition: int) -> LayerInfo:
    output_dtype = next(filter(None, layer.writes))
    return LayerInfo(
        name=layer.name,
        op=layer.op,
        backend=layer.backend,
        dtype=_data_dtype(layer, graph) or output_dtype,
        output_dtype=output_dtype,
        weight_dtype=_weight_dtype(layer, graph),
        kernel=kernel,
        partition=partition,
        inputs=[name for name in layer.inputs if name],
        outputs=[name for name in layer.outputs if name],
        sources=list(layer.sources),
        reason="; ".join(layer.reasons) or None,
    )


def summarize(source: Graph, final: Graph, layers: list[LayerInfo]) -> Summary:
    weights = _weights(final)
    stored = _bytes_by_dtype(weights)
    return Summary(
        partitions=len({layer.partition for layer in layers}),
        weight_bytes_before=weight_bytes(source),
        weight_bytes_after=stored.total(),
        weight_bytes_by_dtype=dict(stored),
        precision=_precision(weights),
    )


def weight_bytes(graph: Graph) -> int:
    return _bytes_by_dtype(_weights(graph)).total()


def _data_dtype(layer: Layer, graph: Graph) -> str | None:
    """Conditions, shapes and lookup tables are not data."""
    if layer.kind in _WITHOUT_DATA_INPUT or (layer.kind == "Gather" and layer.inputs[0] in graph.constants):
        return None
    return layer.reads[layer.kind == "Where"] if layer.reads else None


def _weight_dtype(layer: Layer, graph: Graph) -> str | None:
    if layer.kind in traits.WEIGHTED:
        return layer.reads[WEIGHTS]
    constants = [graph.constants[name] for name in layer.inputs if name in graph.constants]
    largest = max(filter(_holds_values, constants), key=lambda array: array.size, default=None)
    return None if largest is None else dtypes.dtype_name(largest.dtype)


def _holds_values(array: Array) -> bool:
    return dtypes.dtype_name(array.dtype) not in _INDEX_DTYPES


def _weights(graph: Graph) -> list[_Weight]:
    """Scalars, indices and shapes are not weights."""
    arrays = {id(array): array for array in graph.all_constants.values()}  # A tied table has two names.
    tensors = [(dtypes.dtype_name(array.dtype), array.shape) for array in arrays.values()]
    attributes = (value for layer in graph.all_layers for value in layer.attributes.values())
    for opaque in (value for value in attributes if isinstance(value, Opaque) and value.is_subgraph):
        for body in nested_graphs(AttributeProto.FromString(opaque.proto).g):
            held = [found.t for node in body.node for found in node.attribute if found.HasField("t")]
            tensors += [
                (dtype_of_code(tensor.data_type), tuple(tensor.dims))
                for tensor in (*body.initializer, *held)
                if tensor.data_type
            ]
    return [(dtype, shape) for dtype, shape in tensors if math.prod(shape) > 1 and dtype not in _INDEX_DTYPES]


def _bytes_by_dtype(weights: list[_Weight]) -> Counter[str]:
    totals: Counter[str] = Counter()
    for dtype, shape in weights:
        totals[dtype] += math.ceil(math.prod(shape) * dtypes.bits_of(dtype) / 8)
    return totals


def _precision(weights: list[_Weight]) -> str | None:
    """Biases and scales stay wide at every precision, so vectors count only where there is no matrix."""
    matrices = [(dtype, shape) for dtype, shape in weights if sum(size > 1 for size in shape) > 1]
    counts: Counter[str] = Counter()
    for dtype, shape in matrices or weights:
        counts[_SHORT_NAMES.get(dtype, dtype)] += math.prod(shape)
    return "+".join(name for name, _ in counts.most_common()) or None
