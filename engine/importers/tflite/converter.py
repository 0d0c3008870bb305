"""Walks a file's operators, applies each one's rule, and wraps the result as an ONNX model."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx
from onnx import helper

from engine.editions import EDITION, FIRST_EDITION
from engine.errors import InvalidModel, TooLarge
from engine.importers.tflite import inference, reader
from engine.importers.tflite.contents import Operator, Subgraph, Tensor
from engine.importers.tflite.graph import Graph, Names
from engine.importers.tflite.layout import ready_for
from engine.importers.tflite.operation import Operation
from engine.importers.tflite.operators import RULES
from engine.importers.tflite.states import States
from engine.importers.tflite.support import survey
from engine.importers.tflite.values import FLOAT32, Malformed, Unsupported, Value, constant, refined

MAX_CALL_DEPTH = 16
MAX_OPERATORS = 1_000_000


def convert(data: bytes, edition: int = EDITION) -> onnx.ModelProto:
    """The file's default signature, in standard ONNX operators.

    Raises InvalidModel for a damaged file, and one UnsupportedLayer for all that cannot be converted.
    """
    is_current = edition > FIRST_EDITION
    subgraphs, number = reader.read(data, by_signature=is_current)
    main = subgraphs[number]
    graph = Graph(Names())
    # The model's inputs and outputs choose first, so that they keep their names when others share them.
    labels = {tensor: graph.names.unique(tensor.name) for tensor in dict.fromkeys(main.inputs + main.outputs)}
    inputs = {
        tensor: graph.new_input(tensor.dtype, tensor.shape, labels[tensor])
        for tensor in dict.fromkeys(main.inputs)
    }
    states = States(graph, exposes=is_current)
    converter = _Converter(subgraphs, main, states)
    with np.errstate(all="ignore"):
        results = converter.walk(main, graph, [inputs[tensor] for tensor in main.inputs], labels)
    converter.refusals.raise_if_any()

    outputs = dict(zip(main.outputs, results, strict=True))
    for tensor, result in outputs.items():
        _add_output(graph, labels[tensor], result)
    _describe(dict(zip(inputs, graph.draft.inputs, strict=False)), labels, main.input_names)
    _describe(dict(zip(outputs, graph.draft.outputs, strict=True)), labels, main.output_names)
    for (tensor, state), info in zip(states.inputs.items(), graph.draft.inputs[len(inputs) :], strict=True):
        _add_output(graph, graph.names.unique(f"{state.name}/next"), states.latest[tensor])
        if tensor not in states.required:
            info.metadata_props.add(key="default", value="zeros")
    model = onnx.ModelProto(ir_version=inference.IR_VERSION, producer_name="narrowcast")
    model.opset_import.append(helper.make_opsetid("", inference.OPSET))
    if not is_current and (states.were_needed or len(subgraphs) > 1):
        model.metadata_props.add(key="narrowcast.outdated", value="which signature is served, and its state")
    graph.draft.assemble("main", model.graph)
    return model


def _add_output(graph: Graph, name: str, result: Value) -> None:
    draft = graph.draft
    with graph.labelled(graph.names.unique(f"{name}/output")):
        value = graph.materialize(result.raw)
        if value.name != name or value.constant is not None:
            is_taken = any(output.name == value.name for output in draft.outputs)
            if is_taken or value.constant is not None or draft.producer(value.name) is None:
                value = graph.emit("Identity", value)
            for other in [other for other, alias in draft.aliases.items() if alias == name]:
                del draft.aliases[other]
            draft.aliases[value.name] = name
    draft.outputs.append(inference.value_info(value.name, value))


def _describe(
    ports: Mapping[Tensor, onnx.ValueInfoProto], labels: Mapping[Tensor, str], signature: Mapping[Tensor, str]
) -> None:
    """Notes what ONNX has no field for. A signature's name is dropped if another port has it as its own."""
    owners = {labels[tensor]: tensor for tensor in ports}
    for tensor, info in ports.items():
        if tensor.quantization and tensor.quantization.axis is None:
            info.metadata_props.add(key="scale", value=repr(tensor.quantization.scales[0]))
            info.metadata_props.add(key="zero_point", value=str(tensor.quantization.zero_points[0]))
        if (name := signature.get(tensor)) and owners.get(name, tensor) is tensor:
            info.metadata_props.add(key="signature_name", value=name)


class _Converter:
    def __init__(self, subgraphs: Sequence[Subgraph], main: Subgraph, states: States) -> None:
        self.refusals = survey(subgraphs, main)
        self._states = states
        self._subgraphs = subgraphs
        self._stack: list[Subgraph] = []
        self._converted = 0

    def walk(
        self,
        subgraph: Subgraph,
        graph: Graph,
        inputs: Sequence[Value],
        labels: dict[Tensor, str] | None = None,
    ) -> list[Value]:
        if subgraph in self._stack:
            raise Malformed("its subgraph calls itself")
        if len(inputs) != len(subgraph.inputs):
            raise Malformed(f"it gives {len(inputs)} inputs to a subgraph that takes {len(subgraph.inputs)}")
        self._converted += len(subgraph.operators)
        if len(self._stack) > MAX_CALL_DEPTH or self._converted > MAX_OPERATORS:
            raise TooLarge(
                f"the model has over {MAX_OPERATORS} operators, or subgraphs over {MAX_CALL_DEPTH} deep."
            )
        self._stack.append(subgraph)
        try:
            return self._walk(subgraph, graph, inputs, labels or {})
        finally:
            self._stack.pop()

    def _walk(
        self, subgraph: Subgraph, graph: Graph, inputs: Sequence[Value], labels: dict[Tensor, str]
    ) -> list[Value]:
        readers: dict[Tensor, list[Operator]] = defaultdict(list)
        for operator in subgraph.operators:
            for tensor in filter(None, operator.inputs):
                readers[tensor].append(operator)
            for tensor in operator.outputs:  # Before any made-up name can take one of the file's.
                labels[tensor] = labels.get(tensor) or graph.names.unique(tensor.name)
        values = {}
        for tensor, value in zip(subgraph.inputs, inputs, strict=True):
            value = replace(value, quantization=tensor.quantization or value.quantization)
            with graph.labelled(graph.names.unique(f"{tensor.name}/layout")):
                values[tensor] = ready_for(graph, value, readers[tensor])  # Once, for all of its readers.

        for operator in subgraph.operators:
            for tensor in operator.outputs:
                if tensor in values:
                    raise reader.damaged(f'tensor "{tensor.name}" is written twice')
            results = None
            if operator.outputs and operator not in self.refusals:
                operands = [self._value(tensor, values) if tensor else None for tensor in operator.inputs]
                with graph.labelled(labels[operator.outputs[0]]):
                    results = self._apply(
                        Operation(
                            graph, operator, operands, readers, self._subgraphs, self.walk, self._states
                        )
                    )
            # Past a refusal the walk goes on with stand-ins, only to find the other refusals.
            for tensor, value in zip(
                operator.outputs, results or map(_stand_in, operator.outputs), strict=True
            ):
                values[tensor] = value
                if graph.draft.producer(value.name) and value.constant is None and not value.is_transposed:
                    graph.draft.aliases.setdefault(value.name, labels[tensor])
        return [self._value(tensor, values) for tensor in subgraph.outputs]

    def _value(self, tensor: Tensor, values: dict[Tensor, Value]) -> Value:
        if tensor in values:
            return values[tensor]
        if tensor.data is not None:
            return replace(constant(tensor.data, name=tensor.name), quantization=tensor.quantization)
        if tensor.is_variable or tensor.unsupported:
            return _stand_in(tensor)
        raise reader.damaged(
            f'tensor "{tensor.name}" is read, but has no data and no earlier operator writes it'
        )

    def _apply(self, op: Operation) -> list[Value] | None:
        operator = op.operator
        try:
            returned = RULES[operator.name](op)
            results = [returned] if isinstance(returned, Value) else returned
            if len(results) != len(operator.outputs):
                raise Malformed(f"it lists {len(operator.outputs)} outputs but has {len(results)}")
            return [_as_declared(op.graph, *pair) for pair in zip(results, operator.outputs, strict=True)]
        except Unsupported as variant:
            self.refusals.add(operator, f"{operator.name} {variant}")
        except (Malformed, ArithmeticError, LookupError, ValueError) as fault:
            if not self.refusals:  # Otherwise a stand-in may be to blame.
                cause = fault if isinstance(fault, Malformed) else f"its operands do not fit ({fault})"
                raise InvalidModel(f'{operator.name} "{op.output.name}" is not valid: {cause}.') from fault
        return None


def _stand_in(tensor: Tensor) -> Value:
    return replace(Value.named(tensor.name, tensor.dtype, tensor.shape), quantization=tensor.quantization)


def _as_declared(graph: Graph, value: Value, tensor: Tensor) -> Value:
    """A rule's result in the tensor's type. This is what requantises after each operator."""
    if tensor.dtype == np.complex64:
        return value
    if tensor.quantization is None:
        value = graph.dequantize(value) if tensor.dtype == FLOAT32 else value.raw
    elif value.quantization is None and value.dtype == tensor.dtype:
        value = replace(value, quantization=tensor.quantization)
    elif (value.dtype, value.quantization) != (tensor.dtype, tensor.quantization):
        value = graph.quantize(value, tensor.dtype, tensor.quantization)
    if value.dtype != tensor.dtype:
        raise Malformed(f"it gives {value.dtype}, but its output is declared as {tensor.dtype}")
    if value.constant is not None and not value.name:
        value = replace(value, name=tensor.name)
    return replace(value, shape=refined(value.shape, tensor.signature))
