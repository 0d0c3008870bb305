"""Types and shapes of one node's results, by ONNX's own rules."""

import re
from collections.abc import Sequence

import onnx
from onnx import helper, numpy_helper

from engine.importers.tflite.folding import MAX_ELEMENTS
from engine.importers.tflite.values import DType, Malformed, Shape, Unsupported, Value, show

OPSET = 21
IR_VERSION = 10


def type_proto(value: Value) -> onnx.TypeProto:
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)


def value_info(name: str, value: Value) -> onnx.ValueInfoProto:
    return helper.make_value_info(name, type_proto(value))


def infer(node: onnx.NodeProto, inputs: Sequence[Value]) -> list[tuple[DType, Shape | None]]:
    """The shape is None where not even the rank follows from the inputs."""
    schema = onnx.defs.get_schema(node.op_type, OPSET)
    types = {value.name: type_proto(value) for value in inputs}
    data = {
        value.name: numpy_helper.from_array(value.constant)
        for value in inputs
        if value.constant is not None and value.constant.size <= MAX_ELEMENTS
    }
    try:
        results = onnx.shape_inference.infer_node_outputs(
            schema, node, types, data, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION
        )
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        if refused := re.search(r"unsupported type: tensor\((\w+)\)", str(error)):
            raise Unsupported(f"on {refused[1].upper()} tensors") from None
        operands = ", ".join(f"{value.dtype} {show(value.shape)}" for value in inputs)
        cause = re.sub(r"\[\w+InferenceError\] ", "", str(error)).strip().rstrip(".")
        raise Malformed(f"its operands do not fit ({node.op_type} of {operands}: {cause})") from None
    return [_described(results[name].tensor_type) for name in node.output]


def _described(tensor: onnx.TypeProto.Tensor) -> tuple[DType, Shape | None]:
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    if not tensor.HasField("shape"):
        return dtype, None
    shape = tuple(size.dim_value if size.HasField("dim_value") else None for size in tensor.shape.dim)
    if any(size is not None and size < 0 for size in shape):
        raise Malformed(f"its result would have the shape {show(shape)}")
    return dtype, shape
