"""The lowered graph as standard ONNX that computes what the network does.

ONNX cannot say "16-bit inputs, float32 sums", so such a layer is written in float32 between Casts.
"""

from dataclasses import replace
from pathlib import Path

import onnx
from onnx import numpy_helper, version_converter

from engine.errors import UnsupportedLayer
from engine.ir import traits
from engine.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOATS, HALVES, Array, dtype_name, is_tensor
from engine.ir.formats import QuantizedFormat
from engine.ir.formats.base import Attributes
from engine.ir.graph import BIAS, OWN_DOMAIN, Graph, Layer, Names, TensorType
from engine.ir.precision import is_lowered, quantized_format, scales_slot, weight_parts, weight_slot
from engine.onnx_io.bodies import close_bodies
from engine.onnx_io.protos import find_schema, nested_graphs
from engine.onnx_io.writer import Writer

_FIRST_OPSET_WITH_INTEGER_PRODUCTS, _FIRST_OPSET_WITH_BFLOAT16, _FIRST_OPSET_WITH_INT4 = 10, 13, 21
_RUNTIME = "com.microsoft"
_LARGEST_SINGLE_FILE = 2**31 - 2**26
# The first has its type in an attribute. ONNX Runtime does not run the next three in float16, and it
# crashes on loading a float16 Transpose that leads to a MatMul.
_WRITTEN_WIDE = frozenset(
    {"ConstantOfShape", "MeanVarianceNormalization", "ScatterElements", "ScatterND", "Transpose"}
)
_ONNX_NAMES = {"float16": "tensor(float16)", "bfloat16": "tensor(bfloat16)"}


def export(graph: Graph, path: Path) -> None:
    """The graph has its converters."""
    uses_bfloat16, names = any(BFLOAT16 in layer.dtypes for layer in graph.all_layers), graph.tensor_names()
    graph = close_bodies(_with_exported_weights(graph, names), lambda _: True, _write, names)
    # Identity takes no sequence before opset 14, so its layer writes it under the output's name.
    inner = set(graph.producers) - {output.name for output in graph.outputs}
    ports = zip(graph.results, graph.outputs, strict=True)
    graph = graph.renamed(
        {name: info.name for name, info in ports if name in inner and not is_tensor(info.dtype)}
    )
    writer = Writer(graph.opsets, names)
    for layer in graph.layers:
        _write(writer, layer, graph)
    for output, tensor in zip(graph.outputs, graph.results, strict=True):
        if tensor != output.name:
            writer.add("Identity", tensor, output=output.name)

    def port(
        name: str, dtype: str, shape: list[int | str | None] | None, tensor: str
    ) -> tuple[str, TensorType]:
        return name, TensorType(dtype, graph.types[tensor].shape if shape is None else tuple(shape))

    model, weights = writer.model(
        dict(port(info.name, info.dtype, info.shape, info.name) for info in graph.inputs),
        dict(
            port(info.name, info.dtype, info.shape, tensor)
            for info, tensor in zip(graph.outputs, graph.results, strict=True)
        ),
        {name: _storable(array, graph.opset) for name, array in graph.constants.items()},
        is_external=lambda _: True,
    )
    if graph.opset < _FIRST_OPSET_WITH_BFLOAT16 and uses_bfloat16:
        model = _raised(model, graph, _FIRST_OPSET_WITH_BFLOAT16, "bfloat16")
    elif graph.opset < _FIRST_OPSET_WITH_INTEGER_PRODUCTS and _integer_products(model):
        model = _raised(model, graph, _FIRST_OPSET_WITH_INTEGER_PRODUCTS, "int8")
    _supply_weights(model, weights, path)
    path.write_bytes(model.SerializeToString())


def _with_exported_weights(graph: Graph, names: Names) -> Graph:
    """For the formats that ONNX Runtime's `MatMulNBits` reads, in its layout."""
    constants, made = dict(graph.constants), dict[int, tuple[list[str], Attributes]]()

    def changed(layer: Layer) -> Layer:
        bodies = {key: _with_exported_weights(body, names) for key, body in layer.bodies.items()}
        form = quantized_format(layer)
        parts = [graph.constants[name] for name in weight_parts(layer, layer.inputs)] if form else []
        if not (form and (found := form.exported(parts, layer.attributes))):
            return replace(layer, bodies=bodies) if bodies else layer
        if (key := id(parts[0])) not in made:  # A tied table stays one.
            made[key] = [names.fresh(f"{layer.name}/weights") for _ in found[0]], found[1]
            constants.update(zip(made[key][0], found[0], strict=True))
        ([weights, *scales], sizes), slot, end = made[key], weight_slot(layer), scales_slot(layer)
        inputs = (*layer.inputs[:slot], weights, *layer.inputs[slot + 1 : end], *scales)
        reads = (*layer.reads[:end], *layer.wide_reads[end:])
        return replace(layer, inputs=inputs, reads=reads, attributes={**layer.attributes, **sizes})

    result = replace(graph, layers=tuple(map(changed, graph.layers)), constants=constants)
    needs_runtime = made or any(_RUNTIME in body.opsets for body in result.graphs())
    return replace(result, opsets={_RUNTIME: 1, **graph.opsets}).pruned() if needs_runtime else graph


def _integer_products(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    nodes = (node for graph in nested_graphs(model.graph) for node in graph.node)
    return [node for node in nodes if node.op_type in ("ConvInteger", "MatMulInteger")]


def _raised(model: onnx.ModelProto, graph: Graph, opset: int, cause: str) -> onnx.ModelProto:
    # The converter refuses an operator that is newer than the model, but leaves other domains alone.
    for node in _integer_products(model):
        node.domain = OWN_DOMAIN
    model.opset_import.add(domain=OWN_DOMAIN, version=1)
    try:
        model = version_converter.convert_version(model, opset)
    except (RuntimeError, version_converter.ConvertError) as error:
        fault = str(error).rpartition("failed: ")[2]
        raise UnsupportedLayer(
            f"{cause} needs opset {opset}, and this opset {graph.opset} model cannot be raised to it: {fault}"
        ) from error
    for node in _integer_products(model):
        node.domain = ""
    model.opset_import.remove(next(each for each in model.opset_import if each.domain == OWN_DOMAIN))
    return model


def _write(writer: Writer, layer: Layer, graph: Graph) -> None:
    if layer.is_converter or _is_standard(layer, graph):
        writer.write(layer)
    else:
        _write_between_casts(writer, layer, graph)


def _storable(array: Array, opset: int) -> Array:
    is_too_new = opset < _FIRST_OPSET_WITH_INT4 and dtype_name(array.dtype) == "int4"
    return array.astype("int8") if is_too_new else array


def _is_standard(layer: Layer, graph: Graph) -> bool:
    """Whether ONNX allows the operator in exactly these dtypes."""
    if not is_lowered(layer):
        return True
    used = layer.dtypes & FLOATS
    if (
        layer.weight_format
        or len(used) != 1
        or layer.attributes.keys() & {"to", "value", "dtype", "output_datatype"}
    ):
        return False
    if layer.domain == OWN_DOMAIN:
        return used == {FLOAT16}
    schema = find_schema(layer, graph.opsets)
    if schema is None or layer.kind in _WRITTEN_WIDE or layer.kind in traits.RANDOM:
        return False
    allowed = {rule.type_param_str: rule.allowed_type_strs for rule in schema.type_constraints}
    slots = ((schema.inputs, layer.reads), (schema.outputs, layer.writes))
    return all(
        _ONNX_NAMES[dtype] in allowed.get(formal[min(slot, len(formal) - 1)].type_str, ())
        for formal, dtypes in slots
        for slot, dtype in enumerate(dtypes)
        if dtype in HALVES
    )


def _write_between_casts(writer: Writer, layer: Layer, graph: Graph) -> None:
    writer.begin(layer)
    quantized = quantized_format(layer)
    inputs = [
        tensor if dtype == wide or (quantized and slot == weight_slot(layer)) else writer.cast(tensor, wide)
        for slot, (tensor, dtype, wide) in enumerate(
            zip(layer.inputs, layer.reads, layer.wide_reads, strict=True)
        )
    ]
    outputs = [
        tensor if dtype == wide else writer.tensor_names.fresh(f"{tensor}_wide")
        for tensor, dtype, wide in zip(layer.outputs, layer.writes, layer.wide_writes, strict=True)
    ]
    wide_layer = replace(layer, inputs=tuple(inputs), outputs=tuple(outputs), reads=layer.wide_reads)
    if quantized:
        _write_quantized(writer, wide_layer, quantized, graph)
    else:
        writer.write(wide_layer)
    for made, tensor, dtype in zip(outputs, layer.outputs, layer.writes, strict=True):
        if made != tensor:
            writer.cast(made, dtype, tensor)


def _write_quantized(writer: Writer, layer: Layer, form: QuantizedFormat, graph: Graph) -> None:
    parts, attributes = weight_parts(layer, layer.inputs), dict(layer.attributes)
    bias = layer.input(BIAS) if layer.kind in traits.WEIGHTED else ""
    if layer.kind == "Conv":
        kernel = attributes["kernel_shape"] = graph.constants[parts[0]].shape[2:]
        bias = bias and writer.add("Reshape", bias, writer.constant([-1] + [1] * len(kernel), "int64"))
    result = form.write(writer, layer.inputs[1 - weight_slot(layer)], parts, attributes)
    if (alpha := attributes.get("alpha", 1)) != 1:
        result = writer.add("Mul", result, writer.constant(alpha, FLOAT32))
    writer.add(*(("Add", result, bias) if bias else ("Identity", result)), output=layer.outputs[0])


def _supply_weights(model: onnx.ModelProto, weights: dict[str, Array], path: Path) -> None:
    tensors = [tensor for tensor in model.graph.initializer if tensor.name in weights]
    if sum(array.nbytes for array in weights.values()) + model.ByteSize() <= _LARGEST_SINGLE_FILE:
        for tensor in tensors:
            tensor.CopyFrom(numpy_helper.from_array(weights[tensor.name], tensor.name))
        return
    data_path = path.with_name(f"{path.name}.data")
    with data_path.open("wb") as file:
        for tensor in tensors:
            content = numpy_helper.from_array(weights[tensor.name]).raw_data
            del tensor.external_data[:]
            for key, value in (
                ("location", data_path.name),
                ("offset", file.tell()),
                ("length", len(content)),
            ):
                tensor.external_data.add(key=key, value=str(value))
            file.write(content)
