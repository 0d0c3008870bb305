"""Our own C++ kernels: 16-bit and int8 weights widened in registers, and a partition in one native call."""

import os
from collections.abc import Sequence
from typing import Any

from engine.backends.base import Backend, Compiled, Executable, Expected, Partition, Screened, Shortcut
from engine.description import BackendInfo
from engine.ir.dtypes import Array
from engine.ir.formats import QUANTIZED_FORMATS
from engine.ir.graph import Graph, Layer

ISA_VARIABLE = "NARROWCAST_ISA"


class CpuAcc(Backend):
    id = "CpuAcc"
    runs_control_flow = True
    compiles_bodies = True
    keeps_cache = True
    weight_formats = tuple(QUANTIZED_FORMATS)
    native_modules = (f"{__name__}._native",)

    def __init__(self) -> None:
        self._prepared: dict[str, Array] = {}
        self._sets: list[str] = []
        self._warnings: Sequence[str] = ()
        self._fault: str | None = None
        try:
            from engine.backends.cpu_acc import kernels
        except ImportError as error:
            self._fault = f"its native extension is missing; install with a C++20 compiler ({error})"
            return
        self._sets, self._warnings = kernels.sets_in_use(), kernels.self_check_failures()
        if self._sets:
            return
        if usable := " and ".join(kernels.usable_sets()):
            self._fault = f"{ISA_VARIABLE} is {os.environ.get(ISA_VARIABLE)}, but this CPU runs only {usable}"
        else:
            self._fault = "all of its kernels failed their self-check"

    def info(self) -> BackendInfo:
        return BackendInfo(
            id=self.id,
            available=self._fault is None,
            reason="; ".join(filter(None, [self._fault, *self._warnings])) or None,
            dtypes=["float32", "float16", "bfloat16", "int8", "int4"],
            device="cpu" if self._fault else f"cpu ({', '.join(self._sets)})",
        )

    def refusal(self, layer: Layer, graph: Graph) -> str | None:
        from engine.backends.cpu_acc.steps import Refusal
        from engine.backends.cpu_acc.translate import translate

        try:
            translate(layer, graph)
        except Refusal as refusal:
            return str(refusal)
        return None

    def rounds_products(self, layer: Layer) -> bool:
        from engine.backends.cpu_acc.kernels import choose_for_int16_attention

        return choose_for_int16_attention() is not None

    def unpaid_cost(self, partition: Partition, others: Sequence[Backend]) -> str | None:
        return "the change of backend" if any(other.is_general for other in others) else None

    def compile(self, partition: Partition, graph: Graph) -> Compiled:
        from engine.backends.cpu_acc.program import compile_partition

        return compile_partition(partition, graph, self._sets[0], self._prepared)

    def load(self, program: Any, threads: int) -> Executable:
        from engine.backends.cpu_acc.runner import Runner

        return Runner(program, threads)

    @staticmethod
    def shortcut(executable: Any, inputs: Sequence[Expected], outputs: Sequence[Screened]) -> Shortcut | None:
        from engine.backends.cpu_acc.runner import Runner

        return executable.shortcut(inputs, outputs) if isinstance(executable, Runner) else None
