"""NVIDIA GPUs through PyTorch: cuBLAS and cuDNN, replayed as CUDA graphs. It is imported only where there is one."""

from collections.abc import Sequence
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar
from weakref import WeakKeyDictionary, WeakValueDictionary

from engine.backends.base import Backend, Compiled, Executable, JoinedTexts, Partition, Texts
from engine.backends.gpu_acc.discovery import Gpu, discover
from engine.backends.gpu_acc.operators import as_run, refusal
from engine.backends.gpu_acc.program import Derived, compile_partition
from engine.backends.gpu_acc.survey import Survey
from engine.description import BackendInfo
from engine.ir import traits
from engine.ir.graph import FULLY_CONNECTED, Graph, Layer
from engine.ir.precision import quantized_format

if TYPE_CHECKING:
    from engine.backends.gpu_acc.device import Device


class GpuAcc(Backend):
    id = "GpuAcc"
    may_wait = True
    runs_in_workers = False
    rounds_by_batch = True  # cuBLAS and cuDNN choose their kernels by shape.
    _opened: ClassVar["Device | None"] = None

    def __init__(self, device: "Device | None" = None) -> None:
        """Tests give a device. Without one it is the first CUDA device, or the backend is unavailable."""
        self._given = device
        self._gpu = Gpu(device.name) if device else discover()
        self._surveys: WeakKeyDictionary[Graph, Survey] = WeakKeyDictionary()
        self._derived = Derived()
        self._uploaded: WeakValueDictionary[tuple[str, bool], Any] = WeakValueDictionary()

    def info(self) -> BackendInfo:
        gpu = self._gpu
        return BackendInfo(
            id=self.id,
            available=gpu.fault is None,
            reason=gpu.fault,
            dtypes=list(gpu.dtypes),
            device=gpu.name,
        )

    def import_libraries(self) -> None:
        import_module("engine.backends.gpu_acc.texts")  # With PyTorch, which does not start CUDA yet.

    @classmethod
    def failure(cls) -> str | None:
        return cls._opened.failure if cls._opened else None

    def refusal(self, layer: Layer, graph: Graph) -> str | None:
        if fault := refusal(layer, graph, self._gpu.dtypes):
            return fault
        if not self._survey(graph).has_known_sizes(layer):
            return f"the sizes of this {layer.op} come from computed values, which the GPU would have to wait for"
        return None

    def weakness(self, layer: Layer, graph: Graph) -> str | None:
        if not layer.is_converter:
            return None
        neighbours = [graph.producers.get(layer.inputs[0]), *graph.readers(layer.outputs[0])]
        on_gpu = any(neighbour and neighbour.backend == self.id for neighbour in neighbours)
        return None if on_gpu else "neither neighbour of this converter is on the GPU"

    def unpaid_cost(self, partition: Partition, others: Sequence[Backend]) -> str | None:
        has_product = any(layer.kind in traits.PRODUCTS for layer in partition.layers)
        return None if has_product else "the copies to the GPU and back"

    def as_run(self, layer: Layer) -> Layer:
        return as_run(layer, self._gpu.dtypes)

    def widens(self, layer: Layer) -> bool:
        form = quantized_format(layer)  # A format whose product is exact must stay so, in float32.
        return layer.kind == FULLY_CONNECTED and form is not None and form.rounds_input

    def compile(self, partition: Partition, graph: Graph) -> Compiled:
        from engine.backends.gpu_acc.trials import works

        device, survey = self._device(), self._survey(graph)
        return compile_partition(
            partition, graph, survey, self._derived, device.place.type, partial(works, device)
        )

    def load(self, program: Any, threads: int) -> Executable:
        from engine.backends.gpu_acc.runner import Runner

        return Runner(program, self._device(), self._uploaded)

    @staticmethod
    def join_texts(executable: Any, texts: Texts) -> JoinedTexts | None:
        from engine.backends.gpu_acc.runner import Runner
        from engine.backends.gpu_acc.texts import join_texts

        return join_texts(executable, texts) if isinstance(executable, Runner) else None

    def _device(self) -> "Device":
        device = type(self)._opened = self._given or self._open()
        return device

    @staticmethod
    def _open() -> "Device":
        from engine.backends.gpu_acc.cuda import open_cuda

        return open_cuda()

    def _survey(self, graph: Graph) -> Survey:
        if graph not in self._surveys:
            self._surveys[graph] = Survey.of(graph)
        return self._surveys[graph]
