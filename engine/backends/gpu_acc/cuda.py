"""The first CUDA device. This is the only file that calls `torch.cuda`."""

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache

import torch

from engine.backends.gpu_acc.device import Device, Result
from engine.backends.gpu_acc.faults import DeviceFailed, first_line

_opening = threading.Lock()


class Cuda(Device):
    def __init__(self) -> None:
        place = torch.device("cuda", 0)
        properties = torch.cuda.get_device_properties(place)
        super().__init__(place, properties.name, properties.total_memory)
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
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(
                capture_error_mode="thread_local"
            )  # Other threads go on staging their inputs.
            try:
                result = work()
            finally:
                graph.capture_end()
                torch._C._cuda_clearCublasWorkspaces()
        self._capture_stream.synchronize()
        return graph.replay, result, torch.cuda.memory_reserved(self.place) - before

    def release_memory(self) -> None:
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()


def open_cuda() -> Cuda:
    with _opening:
        try:
            return _open()
        except RuntimeError as error:
            raise DeviceFailed(f"the GPU could not be opened: {first_line(error)}.") from error


@cache
def _open() -> Cuda:
    return Cuda()
