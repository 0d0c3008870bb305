"""Reads the flatbuffer. Every offset and index in it is followed here, so damage shows here."""

import contextlib
import functools
import inspect
import math
import re
import struct
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import ml_dtypes
import numpy as np
import tflite
from numpy.typing import NDArray

from engine.errors import InvalidModel
from engine.importers.tflite import buffers, schema
from engine.importers.tflite.contents import Operator, Options, Subgraph, Tensor
from engine.importers.tflite.values import FLOAT32, DType, Quantization, Shape, show

T = TypeVar("T")
Signature = tuple[dict[str, int], dict[str, int]]
"""The index of each input's tensor by its name in the signature, and of each output's."""

SCHEMA_VERSION = 3
MAX_RANK = 32
OMITTED = -1
DEFAULT_SIGNATURE = "serving_default"
# The generated accessors verify nothing: a bad offset fails in whatever way Python finds.
BAD_OFFSET = (struct.error, IndexError, OverflowError, TypeError, ValueError)

PLAIN_TYPES = (
    "bool float16 float32 float64 complex64 int8 int16 int32 int64 uint8 uint16 uint32 uint64".split()  # noqa: SIM905
)
DTYPES: dict[str, DType] = {name.upper(): np.dtype(name) for name in PLAIN_TYPES} | {
    "BFLOAT16": np.dtype(ml_dtypes.bfloat16),
    "INT4": np.dtype(np.int8),
}


def damaged(fault: str) -> InvalidModel:
    return InvalidModel(f"the TFLite file is damaged: {fault}. Export or download it again.")


def read(data: bytes, *, by_signature: bool) -> tuple[list[Subgraph], int]:
    """The file's subgraphs, and which is the model: the default signature's, or else the first."""
    if data[4:8] != b"TFL3":
        raise InvalidModel('this is not a TFLite file: bytes 4 to 8 are not "TFL3".')
    try:
        return _Reader(data).subgraphs(by_signature)
    except BAD_OFFSET as error:
        raise damaged(f"it points outside its {len(data)} bytes, so it may be cut short") from error


class _Reader:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self._model = tflite.Model.GetRootAs(data, 0)

    def subgraphs(self, by_signature: bool) -> tuple[list[Subgraph], int]:
        model = self._model
        if model.Version() != SCHEMA_VERSION:
            raise damaged(f"its schema version is {model.Version()}, not {SCHEMA_VERSION}")
        codes = [_code(code) for code in self._tables(model.OperatorCodes, model.OperatorCodesLength())]
        contents = [self._buffer(buffer) for buffer in self._tables(model.Buffers, model.BuffersLength())]
        main, signature = self._signature(by_signature)
        subgraphs = [
            self._subgraph(subgraph, codes, contents, signature if index == main else ({}, {}))
            for index, subgraph in enumerate(self._tables(model.Subgraphs, model.SubgraphsLength()))
        ]
        if not subgraphs or not _pick(subgraphs, main, "subgraph").outputs:
            raise damaged("it has no outputs")
        for subgraph in subgraphs:
            for operator in subgraph.operators:
                for index in operator.called_subgraphs:
                    _pick(subgraphs, index, "subgraph")
        return subgraphs, main

    def _signature(self, may_choose: bool) -> tuple[int, Signature]:
        """With its subgraph's number. The model runs without one, so damaged ones are left out."""

        def names(entry_at: Callable[[int], Any], count: int) -> dict[str, int]:
            return {_text(entry.Name()): entry.TensorIndex() for entry in self._tables(entry_at, count)}

        found: dict[str, tuple[int, Signature]] = {}
        with contextlib.suppress(InvalidModel, *BAD_OFFSET):
            for each in self._tables(self._model.SignatureDefs, self._model.SignatureDefsLength()):
                ports = names(each.Inputs, each.InputsLength()), names(each.Outputs, each.OutputsLength())
                if may_choose or each.SubgraphIndex() == 0:
                    found.setdefault(_text(each.SignatureKey()), (each.SubgraphIndex(), ports))
        if may_choose and DEFAULT_SIGNATURE in found:
            return found[DEFAULT_SIGNATURE]
        if len({index for index, _ in found.values()}) > 1:
            listed = ", ".join(f'"{key:.60}"' for key in list(found)[:10])
            raise InvalidModel(
                f'the file has the signatures {listed}, and none is "{DEFAULT_SIGNATURE}". '
                "Export it with only the one to serve."
            )
        return next(iter(found.values()), (0, ({}, {})))

    def _tables(self, table_at: Callable[[int], Any], count: int) -> list[Any]:
        if 4 * count > len(self._data):
            raise damaged(f"a list of {count} entries cannot fit in its {len(self._data)} bytes")
        return [table_at(index) for index in range(count)]

    def _buffer(self, buffer: Any) -> NDArray[np.uint8]:
        if buffer.Offset() > 1:  # Large models keep their weights behind the flatbuffer.
            return np.frombuffer(self._data, np.uint8, buffer.Size(), buffer.Offset())
        return buffer.DataAsNumpy() if buffer.DataLength() else np.empty(0, np.uint8)

    def _subgraph(
        self,
        subgraph: Any,
        codes: Sequence[tuple[str, bool]],
        contents: Sequence[NDArray[np.uint8]],
        signature: Signature,
    ) -> Subgraph:
        tensors = [
            _tensor(index, tensor, contents)
            for index, tensor in enumerate(self._tables(subgraph.Tensors, subgraph.TensorsLength()))
        ]

        def picked(indices: Any) -> tuple[Tensor, ...]:
            return tuple(_pick(tensors, index, "tensor") for index in _numbers(indices))

        operators = []
        for operator in self._tables(subgraph.Operators, subgraph.OperatorsLength()):
            name, is_custom = _pick(codes, operator.OpcodeIndex(), "operator code")
            inputs = tuple(
                None if index == OMITTED else _pick(tensors, index, "tensor")
                for index in _numbers(operator.InputsAsNumpy())
            )
            outputs = picked(operator.OutputsAsNumpy())
            operators.append(Operator(name, is_custom, inputs, outputs, _options(operator)))
        input_names, output_names = (
            {tensors[index]: name for name, index in reversed(side.items()) if name and index < len(tensors)}
            for side in signature
        )
        ports = picked(subgraph.InputsAsNumpy()), picked(subgraph.OutputsAsNumpy())
        return Subgraph(*ports, tuple(operators), input_names, output_names)


def _pick(entries: Sequence[T], index: int, kind: str) -> T:
    if not 0 <= index < len(entries):
        raise damaged(f"it refers to {kind} {index} but has {len(entries)}")
    return entries[index]


def _numbers(vector: Any) -> list[Any]:
    """The accessors give 0 for an absent vector."""
    return list(vector.tolist()) if isinstance(vector, np.ndarray) else []


def _text(encoded: bytes | None) -> str:
    return (encoded or b"").decode(errors="replace").replace("\0", "")


def _code(code: Any) -> tuple[str, bool]:
    number = schema.operator_number(code)
    if number == tflite.BuiltinOperator.CUSTOM:
        return _text(code.CustomCode()), True
    return schema.OPERATOR_NAMES.get(number, f"builtin operator {number}"), False


def _options(operator: Any) -> Options:
    fields: dict[str, Any] = {}
    for table, kind in (
        (operator.BuiltinOptions(), schema.OPTION_TABLES.get(operator.BuiltinOptionsType(), "")),
        (operator.BuiltinOptions2(), schema.MORE_OPTION_TABLES.get(operator.BuiltinOptions2Type(), "")),
    ):
        if table is None or not hasattr(tflite, kind):
            continue
        options = getattr(tflite, kind)()
        options.Init(table.Bytes, table.Pos)
        fields["quant_spec"] = schema.has_quant_spec(options)
        for name, accessor in _accessors(kind).items():
            field = getattr(options, accessor)()
            fields[name] = _numbers(field) if accessor.endswith("AsNumpy") else field
    return Options(fields)


@functools.cache
def _accessors(kind: str) -> dict[str, str]:
    """Schema field to accessor, such as `stride_w` to `StrideW`."""
    return {
        re.sub(r"(?<!^)(?=[A-Z])", "_", name.removesuffix("AsNumpy")).lower(): name
        for name, member in vars(getattr(tflite, kind)).items()
        if inspect.isfunction(member)
        and member.__code__.co_argcount == 1
        and not name.endswith(("Length", "IsNone"))
    }


def _tensor(index: int, tensor: Any, contents: Sequence[NDArray[np.uint8]]) -> Tensor:
    name = _text(tensor.Name()) or f"tensor_{index}"
    sizes, marked = _numbers(tensor.ShapeAsNumpy()), _numbers(tensor.ShapeSignatureAsNumpy())
    if max(len(sizes), len(marked)) > MAX_RANK:
        raise damaged(f'tensor "{name}" has {max(len(sizes), len(marked))} dimensions')
    signature = _shape(marked) if marked and len(marked) == len(sizes) else None
    type_name = schema.TYPE_NAMES.get(tensor.Type(), f"type {tensor.Type()}")
    dtype = DTYPES.get(type_name, FLOAT32)
    stored = _pick(contents, tensor.Buffer(), "buffer") if tensor.Buffer() else np.empty(0, np.uint8)
    parameters = tensor.Quantization()

    unsupported = None
    if schema.has_external_buffer(tensor):
        unsupported = "weights in another file (external_buffer)"
    elif type_name not in DTYPES or (type_name == "INT4" and not stored.size):
        unsupported = f"{type_name} tensors"
    elif parameters is not None and parameters.DetailsType():
        unsupported = f"{schema.QUANTIZATION_KINDS.get(parameters.DetailsType(), 'unknown')} quantisation"

    data = quantization = None
    if not unsupported:
        try:
            if stored.size or (0 in sizes and signature is None):
                data = buffers.decode(stored, dtype, sizes, type_name == "INT4", tensor.Sparsity())
            quantization = _quantization(parameters, dtype, sizes, is_constant=data is not None)
        except buffers.Inconsistent as fault:
            raise damaged(f'tensor "{name}", {type_name} {show(tuple(sizes))}, {fault}') from None
    if quantization and quantization.axis is not None and data is None:
        unsupported = "per-channel quantisation of a tensor that is not constant"
    shape = signature or _shape(sizes)
    return Tensor(name, dtype, shape, signature, quantization, data, tensor.IsVariable(), unsupported)


def _shape(sizes: Sequence[int]) -> Shape:
    return tuple(None if size < 0 else size for size in sizes)


def _quantization(
    parameters: Any, dtype: DType, sizes: Sequence[int], *, is_constant: bool
) -> Quantization | None:
    # Integers wider than 16 bits are quantised only as biases; exporters leave stray scales on others.
    if parameters is None or dtype.kind not in "iu" or (dtype.itemsize > 2 and not is_constant):
        return None
    scales = _numbers(parameters.ScaleAsNumpy())
    if not any(scales):
        return None
    if not all(math.isfinite(scale) and scale >= 0 for scale in scales):
        raise buffers.Inconsistent("has a scale that is negative or not finite")
    zero_points = _numbers(parameters.ZeroPointAsNumpy()) or [0]
    if len(zero_points) == 1:
        zero_points *= len(scales)
    if len(zero_points) != len(scales):
        raise buffers.Inconsistent(f"has {len(scales)} scales and {len(zero_points)} zero points")
    if not np.iinfo(dtype).min <= min(zero_points) <= max(zero_points) <= np.iinfo(dtype).max:
        raise buffers.Inconsistent("has a zero point outside its type's range")
    if len(scales) == 1:
        return Quantization(tuple(scales), tuple(zero_points))
    # Early exporters gave a depthwise bias the axis of its weights.
    axis = 0 if len(sizes) == 1 else parameters.QuantizedDimension()
    if not 0 <= axis < len(sizes) or sizes[axis] != len(scales):
        raise buffers.Inconsistent(f"has {len(scales)} scales along axis {axis}")
    return Quantization(tuple(scales), tuple(zero_points), axis)
