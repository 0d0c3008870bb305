"""Recognises FullyConnected: a Gemm, or a MatMul with a two-dimensional right side, and the bias Add after it."""

from dataclasses import replace

import numpy as np

from engine.ir import dtypes, traits
from engine.ir.dtypes import FLOAT32, FLOATS, Array
from engine.ir.formats import HYBRID_INT8
from engine.ir.graph import FULLY_CONNECTED, Graph, Layer, TensorType
from engine.passes.patterns import Rewriter, either_order, fused, private_producer, producer


def match_rounded_rows(last: Layer, rewriter: Rewriter) -> list[Layer] | None:
    """The TFLite importer's `round(x / step) @ integers * step * scales`, as x times the dequantized weights.

    The MatMul keeps its note, by which its FullyConnected rounds the rows itself.
    """
    graph, chain = rewriter.graph, [last]
    if last.kind != "Mul" or last.inputs[1] not in graph.constants:
        return None
    for kind in ("Mul", "MatMul", "Round", "Div"):
        if (layer := producer(graph, chain[-1].inputs[0], kind)) is None:
            return None
        chain.append(layer)
    _, _, product, _, division = chain
    dequantize = producer(graph, product.inputs[1], "DequantizeLinear")
    if not (dequantize and "asymmetric_inputs" in product.metadata):
        return None
    weights = rewriter.tensor(product.inputs[1], graph.types[product.inputs[1]])
    name, parts = rewriter.layer_names.fresh(dequantize.name), (dequantize.inputs[0], last.inputs[1])
    return [
        replace(dequantize, name=name, inputs=parts, outputs=(weights,), attributes={"axis": 1}),
        replace(product, inputs=(division.inputs[0], weights), outputs=last.outputs),
    ]


def match_fully_connected(last: Layer, rewriter: Rewriter) -> list[Layer] | None:
    graph = rewriter.graph
    if last.kind == "Add":
        for tensor, bias in either_order(last):
            product = private_producer(graph, tensor, "MatMul", "Gemm")
            if (
                product
                and _qualifies(graph, product)
                and not product.input(2)
                and _is_bias(graph, bias, product)
            ):
                return _build(rewriter, product, last, bias, 1.0)
    elif last.kind in ("MatMul", "Gemm") and _qualifies(graph, last):
        return _build(rewriter, last, last, last.input(2), last.attributes.get("beta", 1.0))
    return None


def match_activation_after_reshape(activation: Layer, rewriter: Rewriter) -> list[Layer] | None:
    """Puts the activation next to its FullyConnected, which can then absorb it. GPT-2 has a Reshape between."""
    graph = rewriter.graph
    reshape = (
        private_producer(graph, activation.inputs[0], "Reshape")
        if activation.kind in traits.ACTIVATIONS
        else None
    )
    if reshape is None or not private_producer(graph, reshape.inputs[0], FULLY_CONNECTED):
        return None
    activated = rewriter.tensor(f"{reshape.inputs[0]}_activated", graph.types[reshape.inputs[0]])
    return [
        replace(activation, inputs=reshape.inputs[:1], outputs=(activated,)),
        replace(reshape, inputs=(activated, *reshape.inputs[1:]), outputs=activation.outputs),
    ]


def _qualifies(graph: Graph, product: Layer) -> bool:
    ranks = [graph.rank(name) for name in product.inputs[:2]]
    if product.op == "MatMul":
        is_one_matrix = ranks[1] == 2
    else:  # From opset 29 on, Gemm takes stacks too.
        is_one_matrix = all(rank == 2 or (rank is None and graph.opset < 29) for rank in ranks)
    return is_one_matrix and graph.dtype(product.inputs[0]) in FLOATS


def _is_bias(graph: Graph, tensor: str, product: Layer) -> bool:
    """Whether adding it gives every row one value per column, and leaves the shape alone."""
    shape, weights = graph.types[tensor].shape, graph.types[product.inputs[1]].shape
    if shape is None or not weights or (tensor not in graph.constants and len(shape) != 1):
        return False
    columns = weights[0 if product.attributes.get("transB") else -1]
    per_column = shape[-1:] in ((), (1,)) or (isinstance(columns, int) and shape[-1] == columns)
    return (
        per_column
        and all(size == 1 for size in shape[:-1])
        and len(shape) <= (graph.rank(product.outputs[0]) or 1)
    )


def _build(rewriter: Rewriter, product: Layer, last: Layer, addend: str, beta: float) -> list[Layer]:
    graph, (data, weights), output = rewriter.graph, product.inputs[:2], last.outputs[0]
    dtype = graph.dtype(data)
    before: list[Layer] = []
    after: list[Layer] = []

    def helper(op: str, inputs: list[str], result: str) -> Layer:
        return fused(rewriter.layer_names.fresh(f"{product.name}/{op}"), op, [product], inputs, result, {})

    if product.attributes.get("transA"):
        rows = rewriter.tensor(f"{data}_transposed", TensorType(dtype, (None, None)))
        before.append(helper("Transpose", [data], rows))
        data = rows

    bias = ""
    if beta == 0:
        addend = ""
    if addend in graph.constants and _is_bias(graph, addend, product):
        values, bias = graph.constants[addend], addend
        if beta != 1 or values.ndim != 1:
            scaled = dtypes.convert(values, FLOAT32).reshape(-1) * np.float32(beta)
            bias = rewriter.constant(f"{addend}_bias", dtypes.convert(scaled, dtype))
    elif addend and beta == 1 and _is_bias(graph, addend, product):
        bias = addend
    elif addend:  # A Gemm that adds a whole matrix.
        if beta != 1:
            factor = rewriter.constant(f"{product.name}/beta", dtypes.convert(np.array(beta), dtype))
            after.append(
                helper("Mul", [addend, factor], rewriter.tensor(f"{addend}_scaled", graph.types[addend]))
            )
            addend = after[0].outputs[0]
        output = rewriter.tensor(f"{output}_product", graph.types[output])
        after.append(helper("Add", [output, addend], last.outputs[0]))

    parts, scales, transposed = [product, last], "", int(bool(product.attributes.get("transB")))
    dequantize = producer(graph, weights, "DequantizeLinear")
    # Where the data is quantised too, the model has its own scales for it, and those must be kept.
    if dequantize and not producer(graph, product.inputs[0], "DequantizeLinear"):
        column_scales = _column_scales(graph, dequantize, column_axis=1 - transposed)
        if column_scales is not None:
            weights, scales = dequantize.inputs[0], rewriter.constant(f"{weights}_scales", column_scales)
            parts.insert(0, dequantize)

    attributes = {
        "transposed": transposed,
        "alpha": float(product.attributes.get("alpha", 1.0)),
        "asymmetric": int(product.metadata.get("asymmetric_inputs") == "true"),
        "format": HYBRID_INT8.name if scales else "",
    }
    layer = fused(product.name, FULLY_CONNECTED, parts, [data, weights, bias, scales], output, attributes)
    return [*before, replace(layer, metadata=product.metadata), *after]


def _column_scales(graph: Graph, dequantize: Layer, column_axis: int) -> Array | None:
    """One float32 scale for all columns or for each, if the layer reads constant, symmetric int8 weights."""
    if not all(name in graph.constants for name in dequantize.inputs if name):
        return None
    weights, scales = (graph.constants[name] for name in dequantize.inputs[:2])
    symmetric = not dequantize.input(2) or not graph.constants[dequantize.inputs[2]].any()
    if (
        weights.dtype != np.int8
        or weights.ndim != 2
        or not symmetric
        or dequantize.attributes.get("block_size")
    ):
        return None
    columns = weights.shape[column_axis]
    if scales.size != 1 and (
        dequantize.attributes.get("axis", 1) % 2 != column_axis or scales.size != columns
    ):
        return None
    return dtypes.convert(scales, FLOAT32).reshape(-1)
