"""ONNX Runtime, for breadth: any operator, control flow included.

It declares no 16-bit arithmetic. Its CPU provider widens fp16 without saying so, and has next to no bf16.
"""

import re
from collections.abc import Hashable
from typing import Any

from engine.backends.base import Backend, Compiled, Executable, Partition
from engine.backends.cpu_ort.weaknesses import weakness_of
from engine.description import BackendInfo
from engine.ir.dtypes import BFLOAT16, HALVES, STANDARD
from engine.ir.graph import OWN_DOMAIN, Graph, Layer
from engine.ir.precision import is_lowered, narrow_formats, stored_format


class CpuOrt(Backend):
    id = "CpuOrt"
    is_reference = True
    is_general = True
    runs_control_flow = True
    foreign_modules = ("engine.backends.cpu_ort.session",)

    def __init__(self) -> None:
        self._probed: dict[Hashable, str | None] = {}

    def info(self) -> BackendInfo:
        return BackendInfo(id=self.id, available=True, reason=None, dtypes=["float32"], device="cpu")

    def refusal(self, layer: Layer, graph: Graph) -> str | None:
        if layer.is_converter:
            return "it cannot exchange bfloat16 tensors" if BFLOAT16 in layer.dtypes else None
        if is_lowered(layer):
            return f"it has no {' or '.join(each.name for each in narrow_formats(layer))} arithmetic"
        for tensor, dtype in zip(layer.inputs + layer.outputs, layer.reads + layer.writes, strict=True):
            if tensor not in graph.constants and not _can_exchange(dtype):
                return f"it cannot exchange {dtype} tensors"
        if layer.domain == OWN_DOMAIN or stored_format(layer):  # Its weights will be decoded.
            return None
        return self._probe(layer, graph)

    def weakness(self, layer: Layer, graph: Graph) -> str | None:
        return weakness_of(layer, graph)

    def as_run(self, layer: Layer) -> Layer:
        note = f"{self.id} may compute the 16-bit layers of its body in float32"
        is_due = layer.has_subgraph and not HALVES.isdisjoint(layer.dtypes) and note not in layer.reasons
        return layer.because(note) if is_due else layer

    def compile(self, partition: Partition, graph: Graph) -> Compiled:
        from engine.backends.cpu_ort.program import write_program

        return Compiled(
            write_program(partition, graph), {layer.name: "onnxruntime" for layer in partition.layers}
        )

    @staticmethod
    def rewritten(program: Any) -> Any:
        return {**program, "optimized": True}

    def load(self, program: Any, threads: int) -> Executable:
        from engine.backends.cpu_ort.session import Session

        return Session(program, threads)

    def _probe(self, layer: Layer, graph: Graph) -> str | None:
        """Only ONNX Runtime knows what it runs, so it is asked to load the layer alone."""
        from engine.onnx_io.probe import load_fault

        simple = all(isinstance(value, int | float | str | list) for value in layer.attributes.values())
        key = (layer.kind, layer.reads, layer.writes, repr(layer.attributes) if simple else layer.name)
        if key not in self._probed:
            self._probed[key] = load_fault(layer, graph)
        return self._probed[key]


def _can_exchange(dtype: str) -> bool:
    return set(re.findall(r"\w+", dtype)) <= STANDARD | {"sequence", "optional", "map"}
