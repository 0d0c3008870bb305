"""An ONNX model as a graph: checked, sorted, named and typed, but otherwise as its author wrote it."""

import contextlib
import heapq
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import onnx
from onnx import version_converter

from engine.control import ModelLimits
from engine.description import Quantization, TensorInfo
from engine.errors import InvalidModel, TooLarge, UnsupportedLayer
from engine.importers.onnx_functions import inline_functions
from engine.importers.onnx_tensors import TensorReader
from engine.ir.dtypes import Array, dtype_name, is_tensor
from engine.ir.graph import OWN_DOMAIN, Graph, Layer, Names, TensorType
from engine.onnx_io import protos
from engine.onnx_io.inference import infer_outputs

_FIRST_OPSET_WITH_BROADCASTING = 7


def read_model(model: onnx.ModelProto, folder: Path | None, limits: ModelLimits) -> Graph:
    """Takes `model` over, and may change it."""
    _check_size(model, limits)
    if not model.opset_import and model.ir_version >= 3:
        raise InvalidModel("the model names no opset. The file is probably truncated.")
    if not model.graph.output:
        raise InvalidModel("the model has no outputs.")
    if model.functions:
        model = inline_functions(model)
    if _opsets(model)[""] < _FIRST_OPSET_WITH_BROADCASTING:
        with contextlib.suppress(RuntimeError, version_converter.ConvertError):  # A backend may run it as is.
            model = version_converter.convert_version(model, _FIRST_OPSET_WITH_BROADCASTING)

    reader = TensorReader(folder)
    constants = read_initializers(model.graph, reader)
    inputs = tuple(_input(value) for value in model.graph.input if value.name not in constants)
    # Recorded shapes are often stale, and exporters reuse dimension names loosely: neither is believed.
    given = {info.name: TensorType(info.dtype, _sizes(info)) for info in inputs}
    _check_unique(info.name for info in inputs)
    graph = read_graph(model.graph, reader, given, constants, _opsets(model))
    outputs = tuple({value.name: _output(value, graph.types) for value in model.graph.output}.values())
    return replace(
        graph,
        inputs=inputs,
        outputs=outputs,
        results=tuple(info.name for info in outputs),
        outdated=tuple(entry.value for entry in model.metadata_props if entry.key == "narrowcast.outdated"),
    )


def read_initializers(source: onnx.GraphProto, reader: TensorReader) -> dict[str, Array]:
    constants = {tensor.name: reader.dense(tensor) for tensor in source.initializer}
    return constants | {tensor.values.name: reader.sparse(tensor) for tensor in source.sparse_initializer}


def read_graph(
    source: onnx.GraphProto,
    reader: TensorReader,
    given: Mapping[str, TensorType],
    constants: dict[str, Array],
    opsets: Mapping[str, int],
) -> Graph:
    """The layers of a model or a body, typed from the tensors that it is `given`. The caller adds its ports."""
    _check_unique([*constants, *given, *(name for node in source.node for name in node.output)])
    layers = _read_layers(source, reader, constants)
    layers = _in_running_order(layers, {*constants, *given})
    opsets = {**opsets, **{layer.domain: 1 for layer in layers if layer.domain not in opsets}}
    types = _infer_types(layers, given, constants, opsets, source)
    inner = list(protos.nested_graphs(source))[1:]
    reserved = frozenset(name for graph in inner for name in protos.defined_names(graph))
    return Graph(tuple(layers), (), (), (), constants, types, opsets, reserved)


def _sizes(info: TensorInfo) -> tuple[int | None, ...] | None:
    return (
        None if info.shape is None else tuple(size if isinstance(size, int) else None for size in info.shape)
    )


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _opsets(model: onnx.ModelProto) -> dict[str, int]:
    opsets = {"": 13 if model.opset_import else 1} | {
        _domain(entry.domain): entry.version for entry in model.opset_import
    }
    if not 1 <= opsets[""] <= onnx.defs.onnx_opset_version():
        raise InvalidModel(
            f"the model uses opset {opsets['']}; opsets 1 to {onnx.defs.onnx_opset_version()} are known."
        )
    return opsets


def _check_size(model: onnx.ModelProto, limits: ModelLimits) -> None:
    """Counts nodes as they will be once functions are inlined, before any is."""
    functions = {
        (function.domain, function.name, function.overload): function for function in model.functions
    }

    @cache
    def count_call(key: tuple[str, str, str], depth: int) -> int:
        return count(functions[key].node, depth)

    def count(nodes: Sequence[onnx.NodeProto], depth: int) -> int:
        if depth > limits.max_subgraph_depth:
            raise TooLarge(
                f"the model nests subgraphs or functions more than {limits.max_subgraph_depth} deep."
            )
        calls = [(node.domain, node.op_type, node.overload) for node in nodes] if functions else []
        return (
            len(nodes)
            + sum(count_call(key, depth + 1) for key in calls if key in functions)
            + sum(count(graph.node, depth + 1) for node in nodes for graph in protos.subgraphs(node))
        )

    if (total := count(model.graph.node, 0)) > limits.max_nodes:
        raise TooLarge(f"the model has {total:,} nodes; the limit is {limits.max_nodes:,}.")


def _check_unique(tensors: Iterable[str]) -> None:
    seen = set()
    for name in tensors:
        if not isinstance(name, str):
            raise InvalidModel(f"the tensor name {name!r} is not UTF-8 text.")
        if name and name in seen:
            raise InvalidModel(f'tensor "{name}" is defined twice.')
        seen.add(name)


def _read_layers(source: onnx.GraphProto, reader: TensorReader, constants: dict[str, Array]) -> list[Layer]:
    """Constant nodes go to `constants`. A node with a missing or repeated name is given one."""
    layers, unclaimed = [], {node.name for node in source.node if node.name and isinstance(node.name, str)}
    names = Names(unclaimed)
    for index, node in enumerate(source.node):
        domain = _domain(node.domain)
        if node.op_type == "Constant" and not domain:
            constants[node.output[0]] = reader.constant(node)
            continue
        if domain == OWN_DOMAIN:
            raise InvalidModel(f'node "{node.name}" is in the domain "{OWN_DOMAIN}", which is reserved.')
        usable = node.name if isinstance(node.name, str) else ""
        name = usable if usable in unclaimed else names.fresh(usable or f"{node.op_type}_{index}")
        unclaimed.discard(name)
        reader.internalize(node)
        captures = tuple(protos.captured_names(node))
        layers.append(
            Layer(
                name=name,
                op=node.op_type,
                inputs=(*node.input, *captures),
                outputs=tuple(node.output),
                attributes={found.name: protos.attribute_from_proto(found) for found in node.attribute},
                domain=domain,
                captures=captures,
                metadata={
                    entry.key: entry.value
                    for entry in node.metadata_props
                    if entry.key == "asymmetric_inputs"
                },
                sources=(name,),
            )
        )
    return layers


def _in_running_order(layers: Sequence[Layer], given: set[str]) -> list[Layer]:
    """The file's own order wherever that works."""
    produced = {tensor for layer in layers for tensor in layer.outputs}
    readers, waiting = defaultdict(list), []
    for index, layer in enumerate(layers):
        needs = set(layer.inputs) - given - {""}
        for tensor in needs:
            if tensor not in produced:
                raise InvalidModel(f'node "{layer.name}" reads "{tensor}", which nothing produces.')
            readers[tensor].append(index)
        waiting.append(len(needs))
    ready, ordered = [index for index, count in enumerate(waiting) if not count], []
    while ready:
        ordered.append(layers[heapq.heappop(ready)])
        for index in (index for tensor in ordered[-1].outputs for index in readers[tensor]):
            waiting[index] -= 1
            if not waiting[index]:
                heapq.heappush(ready, index)
    if len(ordered) < len(layers):
        stuck = next(layer for layer, count in zip(layers, waiting, strict=True) if count)
        raise InvalidModel(f'the graph has a cycle, which node "{stuck.name}" depends on.')
    return ordered


def _infer_types(
    layers: Sequence[Layer],
    given: Mapping[str, TensorType],
    constants: Mapping[str, Array],
    opsets: Mapping[str, int],
    source: onnx.GraphProto,
) -> dict[str, TensorType]:
    types = {name: TensorType(dtype_name(array.dtype), array.shape) for name, array in constants.items()}
    types |= given
    unknown = []
    recorded = {
        value.name: protos.type_from_proto(value.type) for value in (*source.value_info, *source.output)
    }
    for layer in layers:
        try:
            if all(tensor in types for tensor in layer.inputs if tensor):
                types |= infer_outputs(layer, types, constants, opsets)
            elif protos.find_schema(layer, opsets) is None and layer.domain != "com.microsoft":
                unknown.append(f'"{layer.name}" ({layer.kind}): no backend knows it')
        except UnsupportedLayer as error:
            unknown.append(str(error))
        except InvalidModel:
            # ONNX leaves some outputs untyped, and ONNX Runtime lacks some operators: believe the author then.
            kinds = {name: recorded.get(name) for name in layer.outputs if name}
            schema = protos.find_schema(layer, opsets)
            if not schema or schema.has_type_and_shape_inference_function or not all(kinds.values()):
                raise
            types |= {name: TensorType(kind.dtype) for name, kind in kinds.items() if kind}
    if unknown:
        raise UnsupportedLayer(f"no backend can run these layers: {'; '.join(unknown)}.")
    return types


def _input(value: onnx.ValueInfoProto) -> TensorInfo:
    kind = protos.type_from_proto(value.type)
    if kind is None or not value.name:
        raise InvalidModel(f'input "{value.name}" lacks a name or a type that can be served.')
    return _port(value, kind)


def _output(value: onnx.ValueInfoProto, types: Mapping[str, TensorType]) -> TensorInfo:
    if value.name not in types:
        raise InvalidModel(f'nothing produces the output "{value.name}".')
    computed = types[value.name]
    declared = protos.type_from_proto(value.type) or computed
    if declared.dtype != computed.dtype:
        raise InvalidModel(
            f'output "{value.name}" is declared {declared.dtype}, but is computed as {computed.dtype}.'
        )
    return _port(value, computed if declared.shape is None else declared)


def _port(value: onnx.ValueInfoProto, kind: TensorType) -> TensorInfo:
    notes = {entry.key: entry.value for entry in value.metadata_props}
    quantization = None
    if {"scale", "zero_point"} <= notes.keys():
        quantization = Quantization(scale=float(notes["scale"]), zero_point=int(notes["zero_point"]))
    shape = None if kind.shape is None else list(kind.shape)
    return TensorInfo(
        name=value.name,
        dtype=kind.dtype,
        shape=shape,
        quantization=quantization,
        default="zeros" if notes.get("default") == "zeros" and shape and is_tensor(kind.dtype) else None,
        signature_name=notes.get("signature_name") if is_tensor(kind.dtype) else None,
    )
