"""The first CUDA device. This is the only file that calls `torch.cuda`."""

import logging
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from functools import cache

import torch

from engine.backends.gpu_acc.device import Device, Result
from engine.backends.gpu_acc.faults import DeviceFailed, first_line, is_out_of_memory

log = logging.getLogger(__name__)

_opening = threading.Lock()
# From here on, PyTorch may free a failed capture's pool itself, and freeing one twice corrupts the allocator.
_FIRST_THAT_MAY_NOT_LEAK = "2.13.1"


class Cuda(Device):
    def __init__(self) -> None:
        place = torch.device("cuda", 0)
        properties = torch.cuda.get_device_properties(place)
        super().__init__(place, properties.name, properties.total_memory)
        share = min(
            self.max_bytes / properties.total_memory, torch.cuda.get_per_process_memory_fraction(place)
        )
        torch.cuda.set_per_process_memory_fraction(share, place)
        self._has_triton = True
        self._stream = torch.cuda.Stream(place)
        # Freeing a staging buffer, as any thread may, records an event on the stream that used it. On a stream
        # that was capturing, that event would become part of the graph.
        self._capture_stream = torch.cuda.Stream(place)
        torch.ones(1, device=place).item()  # Fails if this PyTorch has no kernels for this GPU.

    def selected(self) -> AbstractContextManager[object]:
        context: AbstractContextManager[object] = torch.cuda.stream(self._stream)
        return context

    def staging(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)  # From PyTorch's pool of them.

    def staging_bytes(self) -> int:
        return int(torch.cuda.host_memory_stats_as_nested_dict()["allocated_bytes"]["current"])

    def release_staging(self) -> None:
        torch._C._host_emptyCache()

    def wait(self) -> None:
        self._stream.synchronize()

    def capture(self, work: Callable[[], Result]) -> tuple[Callable[[], None], Result, int]:
        self.wait()
        # cuBLAS's workspace must come from the graph's own memory. One that graphs shared would be freed with
        # the first of them, and the others would go on writing to it.
        self.release_memory()
        before = torch.cuda.memory_reserved(self.place)
        with torch.cuda.stream(self._capture_stream):
            # PyTorch aborts the process if it cannot find a few bytes as a capture begins. This leaves it some.
            torch.empty(1, device=self.place)
            graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
            try:
                # In this mode, other threads go on staging their inputs.
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    result = work()
                finally:
                    graph.capture_end()
            except BaseException:
                self._abandon(graph, pool)
                raise
            finally:
                torch._C._cuda_clearCublasWorkspaces()
        self._capture_stream.synchronize()
        return graph.replay, result, torch.cuda.memory_reserved(self.place) - before

    def release_memory(self) -> None:
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()

    def add_norm(
        self, x: torch.Tensor, residual: torch.Tensor, scale: torch.Tensor, bias: torch.Tensor, epsilon: float
    ) -> torch.Tensor | None:
        if not self._has_triton:
            return None
        try:
            from engine.backends.gpu_acc.add_norm import add_norm

            return add_norm(x, residual, scale, bias, epsilon)
        except Exception as error:  # Triton's errors, and its compiler's, have no common base.
            if is_out_of_memory(error):
                raise
            self._has_triton = False
            log.warning("Add and LayerNormalization run apart, since Triton failed: %s", first_line(error))
            return None

    def _abandon(self, graph: torch.cuda.CUDAGraph, pool: tuple[int, int]) -> None:
        """PyTorch frees a graph's pool only if its capture ended well."""
        try:
            graph.pool()  # It raises unless the capture did.
        except RuntimeError:
            if torch.__version__ < _FIRST_THAT_MAY_NOT_LEAK:
                # Either raises if the capture did not get as far as what it undoes, or has undone it.
                for undo in (torch._C._cuda_endAllocateToPool, torch._C._cuda_releasePool):
                    with suppress(RuntimeError):
                        undo(self.place.index, pool)
        graph.reset()


def open_cuda() -> Cuda:
    with _opening:
        try:
            return _open()
        except RuntimeError as error:
            raise DeviceFailed(f"the GPU could not be opened: {first_line(error)}.") from error


@cache
def _open() -> Cuda:
    return Cuda()
