"""Writes layers as standard ONNX nodes in the model's own opset, spelling out the fused ones."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from engine.ir import dtypes
from engine.ir.dtypes import Array
from engine.ir.graph import Layer, Names, TensorType
from engine.ir.operators import OWN_OPERATORS
from engine.onnx_io.protos import code_of_dtype, node_from_layer, type_to_proto

# Smaller constants stay inside the model, where shape inference can read them.
_LARGEST_INLINE = 1024
_LATEST_RUNTIME_IR = 11


class Writer:
    def __init__(self, opsets: Mapping[str, int], tensor_names: Names) -> None:
        self.opsets = opsets
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, Array] = {}
        self.owners: dict[str, str] = {}
        """The layer that each node belongs to."""
        self.tensor_names = tensor_names
        self._node_names = Names()
        self._layer = ""

    def write(self, layer: Layer) -> None:
        """The layer's floating inputs must share one dtype, and its weights must not be quantized."""
        self.begin(layer)
        own = OWN_OPERATORS.get(layer.kind)
        if layer.is_converter:
            self.cast(layer.inputs[0], layer.writes[0], layer.outputs[0])
        elif own and self.opsets[""] < own.standard_since and len(layer.outputs) == 1:
            own.write(self, layer)
            self.nodes[-1].output[0] = layer.outputs[0]
        else:
            self._append(node_from_layer(layer))

    def begin(self, layer: Layer) -> None:
        self._layer = layer.name

    def add(self, op: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        output = output or self.tensor_names.fresh(f"{self._layer}/{op}")
        self._append(helper.make_node(op, inputs, [output], **attributes))
        return output

    def cast(self, tensor: str, dtype: str, output: str = "") -> str:
        return self.add("Cast", tensor, output=output, to=code_of_dtype(dtype))

    def constant(self, value: Any, dtype: str) -> str:
        name = self.tensor_names.fresh(f"{self._layer}/constant")
        self.constants[name] = dtypes.convert(np.asarray(value), dtype)
        return name

    def last_axis(self, op: str, tensor: str) -> str:
        return self.reduce(op, tensor, [-1])

    def reduce(self, op: str, tensor: str, axes: Sequence[int]) -> str:
        """The axes stay."""
        if self.opsets[""] < (13 if op == "ReduceSum" else 18):
            return self.add(op, tensor, axes=list(axes))
        return self.add(op, tensor, self.constant(list(axes), "int64"))

    def rounded(self, tensor: str) -> str:
        if self.opsets[""] >= 11:
            return self.add("Round", tensor)
        return self.add("Floor", self.add("Add", tensor, self.constant(0.5, dtypes.FLOAT32)))

    def model(
        self,
        inputs: Mapping[str, TensorType],
        outputs: Mapping[str, TensorType | None],
        constants: Mapping[str, Array],
        is_external: Callable[[Array], bool],
    ) -> tuple[onnx.ModelProto, dict[str, Array]]:
        """The model, and the constants that it only declares, as external data still to be supplied."""
        imports = [helper.make_opsetid(domain, version) for domain, version in self.opsets.items()]
        needed = helper.find_min_ir_version_for(imports, ignore_unknown=True)
        model = onnx.ModelProto(
            producer_name="narrowcast", opset_import=imports, ir_version=max(needed, _LATEST_RUNTIME_IR)
        )
        model.graph.name = "network"
        model.graph.node.extend(self.nodes)
        model.graph.input.extend(_value_infos(inputs.items()))
        model.graph.output.extend(_value_infos(outputs.items()))
        external = {}
        for name, array in {**constants, **self.constants}.items():
            if array.size > _LARGEST_INLINE and array.dtype != object and is_external(array):
                external[name] = array
                code = code_of_dtype(dtypes.dtype_name(array.dtype))
                tensor = model.graph.initializer.add(name=name, data_type=code, dims=array.shape)
                tensor.data_location = onnx.TensorProto.EXTERNAL
                tensor.external_data.add(key="location", value="supplied")
            else:
                model.graph.initializer.append(numpy_helper.from_array(array, name))
        return model, external

    def _append(self, node: onnx.NodeProto) -> None:
        node.name = self._node_names.fresh(self._layer)
        self.owners[node.name] = self._layer
        self.nodes.append(node)


def _value_infos(types: Iterable[tuple[str, TensorType | None]]) -> Iterable[onnx.ValueInfoProto]:
    return (
        onnx.ValueInfoProto(name=name, type=type_to_proto(kind) if kind else None) for name, kind in types
    )
