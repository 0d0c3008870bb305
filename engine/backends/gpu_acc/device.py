"""Where GpuAcc computes. The abstract methods are all that differs between CUDA and the tests' stand-in for it."""

import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, TypeVar

import torch

from engine.backends.gpu_acc.faults import DeviceFailed, first_line, is_out_of_memory
from engine.backends.gpu_acc.kernels.windows import fused_conv_works
from engine.backends.gpu_acc.recordings import Recordings
from engine.backends.gpu_acc.tensors import torch_dtype
from engine.control import RunControl

Result = TypeVar("Result")

_SHARE_FOR_RECORDINGS = 0.25
_CANCEL_POLL_SECONDS = 0.01
_SETTINGS: tuple[tuple[Any, str, object], ...] = (
    (torch.backends.cuda.matmul, "fp32_precision", "ieee"),
    (torch.backends.cudnn.conv, "fp32_precision", "ieee"),
    (torch.backends.cuda.matmul, "allow_fp16_accumulation", False),
    (torch.backends.cuda.matmul, "allow_fp16_reduced_precision_reduction", False),
    (torch.backends.cuda.matmul, "allow_bf16_reduced_precision_reduction", False),
    (torch.backends.cudnn, "benchmark", False),  # It would search for seconds at each new shape.
)


class Device(ABC):
    """One run has it at a time. So a capture sees no other work, and a recording's buffers have one user."""

    def __init__(self, place: torch.device, name: str, memory_bytes: int) -> None:
        self.place = place
        self.name = name
        self.recordings = Recordings(int(memory_bytes * _SHARE_FOR_RECORDINGS))
        self._lock = threading.Lock()
        self._retired: deque[tuple[object, dict[str, torch.Tensor]]] = deque()
        self._fuses_conv: dict[str, bool] = {}

    @abstractmethod
    def selected(self) -> AbstractContextManager[object]:
        """Inside, this thread's work is queued on the device."""

    @abstractmethod
    def staging(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Host memory that the device copies from and to without the host. It needs no turn."""

    @abstractmethod
    def wait(self) -> None:
        """Until the queued work is done."""

    @abstractmethod
    def capture(self, work: Callable[[], Result]) -> tuple[Callable[[], None], Result, int]:
        """Records work without doing it: a function that does it, its unfilled result, and the bytes it holds."""

    @abstractmethod
    def release_memory(self) -> None:
        """Gives back what no tensor uses, for builds are other processes."""

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.place, non_blocking=True, copy=True)

    def download(self, tensor: torch.Tensor) -> torch.Tensor:
        """The result is filled after `wait`."""
        return self.staging(tensor.shape, tensor.dtype).copy_(tensor, non_blocking=True)

    @contextmanager
    def turn(self, control: RunControl | None = None) -> Iterator[None]:
        while not self._lock.acquire(timeout=_CANCEL_POLL_SECONDS if control else -1):
            assert control is not None
            control.raise_if_cancelled()
        try:
            with self.selected():
                try:
                    yield
                except Exception:
                    self._raise_if_lost()
                    raise
        finally:
            self._lock.release()
            self._free_the_retired()

    @contextmanager
    def exact(self) -> Iterator[None]:
        """Inside, the libraries compute in float32. The settings are the whole process's, so they are put back."""
        before = [getattr(owner, name) for owner, name, _ in _SETTINGS]
        had_cudnn_attention = torch.backends.cuda.cudnn_sdp_enabled()
        try:
            for owner, name, value in _SETTINGS:
                setattr(owner, name, value)
            torch.backends.cuda.enable_cudnn_sdp(False)  # It compiles a kernel for each new length.
            with torch.autocast(self.place.type, enabled=False):
                yield
        finally:
            for (owner, name, _), value in zip(_SETTINGS, before, strict=True):
                setattr(owner, name, value)
            torch.backends.cuda.enable_cudnn_sdp(had_cudnn_attention)

    def with_room(self, work: Callable[[], Result]) -> Result:
        """Work that runs out of memory is tried once more, with that of the recordings."""
        try:
            return work()
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        # Outside the handler, whose traceback holds the tensors of the first try.
        self.recordings.clear()
        self.release_memory()
        return work()

    def fuses_conv(self, dtype: str) -> bool:
        if dtype not in self._fuses_conv:
            with self.turn(), self.exact():
                self._fuses_conv[dtype] = fused_conv_works(torch_dtype(dtype), self.place)
        return self._fuses_conv[dtype]

    def retire(self, partition: object, weights: dict[str, torch.Tensor]) -> None:
        """Frees what a partition held. The garbage collector calls this, at any moment, so it never waits."""
        self._retired.append((partition, weights))
        self._free_the_retired()

    def _free_the_retired(self) -> None:
        while self._retired and self._lock.acquire(blocking=False):
            try:
                while self._retired:
                    partition, weights = self._retired.popleft()
                    self.recordings.clear(partition)
                    weights.clear()
                with suppress(RuntimeError):  # A lost device has nothing to give back.
                    self.release_memory()
            finally:
                self._lock.release()

    def _raise_if_lost(self) -> None:
        try:
            self.wait()
        except RuntimeError as error:
            raise DeviceFailed(f"the GPU has failed ({first_line(error)}). Restart the server.") from error
