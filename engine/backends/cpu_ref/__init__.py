"""NumPy: the readable definition of every dtype rule, the last resort, and the oracle for the others."""

from typing import Any

from engine.backends.base import Backend, Compiled, Executable, Partition, snake_case
from engine.description import BackendInfo, TensorInfo
from engine.ir import traits
from engine.ir.document import graph_from_document, graph_to_document
from engine.ir.formats import QUANTIZED_FORMATS
from engine.ir.graph import FULLY_CONNECTED, WEIGHTS, Graph, Layer
from engine.ir.precision import quantized_format


class CpuRef(Backend):
    id = "CpuRef"
    is_reference = True
    repeats_draws = True
    # The onnx package's operators, which it borrows, reveal what they lack only when they run.
    is_unproven = True
    weight_formats = QUANTIZED_FORMATS
    foreign_modules = ("engine.backends.cpu_ref.evaluate",)

    def info(self) -> BackendInfo:
        dtypes = ["float32", "float16", "bfloat16", "int8", "int4"]
        return BackendInfo(id=self.id, available=True, reason=None, dtypes=dtypes, device="cpu")

    def refusal(self, layer: Layer, graph: Graph) -> str | None:
        from engine.backends.cpu_ref.evaluate import operator_for

        try:
            operator_for(layer, graph.types, graph.opsets)
        except Exception:
            return f"it has no implementation of {layer.kind}"
        return None

    def weakness(self, layer: Layer, graph: Graph) -> str | None:
        if layer.kind in traits.RECURRENT and (
            layer.input(4) or layer.attributes.keys() & {"activations", "clip"}
        ):
            return "it ignores sequence lengths, clipping and other activations"
        return None

    def compile(self, partition: Partition, graph: Graph) -> Compiled:
        read = {tensor for layer in partition.layers for tensor in layer.inputs}
        part = Graph(
            layers=partition.layers,
            inputs=tuple(
                TensorInfo(name=name, dtype=graph.dtype(name), shape=None) for name in partition.inputs
            ),
            outputs=(),
            results=partition.outputs,
            constants={name: graph.constants[name] for name in sorted(read) if name in graph.constants},
            types={
                name: graph.types[name]
                for layer in partition.layers
                for name in layer.inputs + layer.outputs
                if name
            },
            opsets=graph.opsets,
        )
        return Compiled(
            graph_to_document(part), {layer.name: _kernel(layer, graph) for layer in partition.layers}
        )

    def load(self, program: Any, threads: int) -> Executable:
        from engine.backends.cpu_ref.evaluate import Interpreter

        return Interpreter(graph_from_document(program))


def _kernel(layer: Layer, graph: Graph) -> str:
    if quantized := quantized_format(layer):
        return f"{snake_case(layer.op)}_{quantized.kernel}_reference"
    if layer.kind != FULLY_CONNECTED:
        return "reference"
    return (
        "fully_connected_reference"
        if layer.inputs[WEIGHTS] in graph.constants
        else "fully_connected_general_reference"
    )
