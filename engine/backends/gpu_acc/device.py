"""Where GpuAcc computes. The abstract methods are all that differs between CUDA and the tests' stand-in for it."""

import threading
import weakref
from abc import ABC, abstractmethod
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from itertools import chain
from typing import Any, TypeVar

import numpy as np
import torch

from engine.backends.gpu_acc.discovery import memory_limit
from engine.backends.gpu_acc.faults import DeviceFailed, first_line, is_out_of_memory
from engine.backends.gpu_acc.recordings import Recordings
from engine.backends.gpu_acc.tensors import as_array
from engine.backends.gpu_acc.weights import Weights
from engine.control import RunControl
from engine.ir.dtypes import Array

Result = TypeVar("Result")

_DEFAULT_SHARE_OF_MEMORY = 3 / 4  # The rest is for builds, which are other processes.
_SHARE_FOR_RECORDINGS = 1 / 3
_MAX_STAGING_BYTES = 2**30
_WORTH_LENDING_BYTES = 2**16
_SHARE_LENT = 1 / 4  # Of the staging buffers, whose sizes PyTorch rounds up to a power of two.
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
        self.max_bytes = min(memory_bytes, memory_limit() or int(memory_bytes * _DEFAULT_SHARE_OF_MEMORY))
        """For all that this process keeps on the device. The subclass has the allocator enforce it."""
        self.max_staging_bytes = _MAX_STAGING_BYTES
        self.recordings = Recordings(int(self.max_bytes * _SHARE_FOR_RECORDINGS))
        self.failure: str | None = None
        """Why the device is lost. CUDA gives a lost context back only to a new process."""
        self.tried: dict[tuple[str, str], bool] = {}
        """By fused kernel and dtype, whether it passed its trial."""
        self._lock = threading.Lock()
        self._resident: OrderedDict[Weights, None] = OrderedDict()  # The least recently used comes first.
        self._retired: deque[Weights] = deque()
        self._staging_is_over = False
        self._lent: dict[int, int] = {}

    @abstractmethod
    def selected(self) -> AbstractContextManager[object]:
        """Inside, this thread's work is queued on the device."""

    @abstractmethod
    def staging(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Host memory that the device copies from and to without the host. It needs no turn."""

    @abstractmethod
    def staging_bytes(self) -> int:
        """Of all staging buffers: those in use, and those that are kept for reuse."""

    @abstractmethod
    def release_staging(self) -> None:
        """Gives back the staging buffers that are not in use."""

    @abstractmethod
    def wait(self) -> None:
        """Until the queued work is done."""

    @abstractmethod
    def capture(self, work: Callable[[], Result]) -> tuple[Callable[[], None], Result, int]:
        """Records work without doing it: a function that does it, its unfilled result, and the bytes it holds."""

    @abstractmethod
    def release_memory(self) -> None:
        """Gives back what no tensor uses, for builds are other processes."""

    @abstractmethod
    def add_norm(
        self, x: torch.Tensor, residual: torch.Tensor, scale: torch.Tensor, bias: torch.Tensor, epsilon: float
    ) -> torch.Tensor | None:
        """The norm of a sum's rows in one kernel; None if the device has none."""

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.place, non_blocking=True, copy=True)

    def download(self, tensor: torch.Tensor) -> torch.Tensor:
        """The result is filled after `wait`."""
        return self.staging(tensor.shape, tensor.dtype).copy_(tensor, non_blocking=True)

    def handed_over(self, staged: torch.Tensor) -> Array:
        """A large output stays in its staging buffer, unless callers hold too much pinned memory already."""
        array = as_array(staged)
        if (
            array.nbytes < _WORTH_LENDING_BYTES
            or sum(self._lent.copy().values()) + array.nbytes > self.max_staging_bytes * _SHARE_LENT
        ):
            return array.copy()
        # Every view of the array keeps its base, and so the buffer, alive.
        base = array.base
        while isinstance(base, np.ndarray):
            base = base.base
        self._lent[id(base)] = array.nbytes
        weakref.finalize(base, self._lent.pop, id(base), 0).atexit = False
        return array

    @contextmanager
    def turn(self, control: RunControl | None = None) -> Iterator[None]:
        while not self._lock.acquire(timeout=_CANCEL_POLL_SECONDS if control else -1):
            assert control is not None
            control.raise_if_cancelled()
        try:
            with self.selected():
                yield
        except Exception:
            self._raise_if_lost()
            raise
        finally:
            self._lock.release()
            self._tidy()

    @contextmanager
    def exact(self) -> Iterator[None]:
        """Inside, the libraries compute in float32. The settings are the whole process's, so they are put back."""
        before = [getattr(owner, name) for owner, name, _ in _SETTINGS]
        had_cudnn_attention = torch.backends.cuda.cudnn_sdp_enabled()
        had_narrow_scores = torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()
        try:
            for owner, name, value in _SETTINGS:
                setattr(owner, name, value)
            torch.backends.cuda.enable_cudnn_sdp(False)  # It compiles a kernel for each new length.
            torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(False)
            with torch.autocast(self.place.type, enabled=False):
                yield
        finally:
            for (owner, name, _), value in zip(_SETTINGS, before, strict=True):
                setattr(owner, name, value)
            torch.backends.cuda.enable_cudnn_sdp(had_cudnn_attention)
            torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(had_narrow_scores)

    def with_room(self, weights: Weights, work: Callable[[], Result]) -> Result:
        """Does work that needs these weights on the device, and tries again while there is memory to free.

        The recordings go first, and then other networks' weights. Its own network's stay: if they do not fit
        together, every run would upload them again.
        """
        self._resident[weights] = None
        self._resident.move_to_end(weights)
        others = (each for each in list(self._resident) if not each.is_of_the_same_network(weights))
        evictions: Iterator[Callable[[], None]] = chain(
            [self.recordings.clear], (partial(self._evict, each) for each in others)
        )
        while True:
            try:
                weights.restore(self.upload)
                return work()
            except RuntimeError as error:
                if not is_out_of_memory(error) or (evict := next(evictions, None)) is None:
                    raise
            # Outside the handler, whose traceback holds the tensors of the last try.
            evict()
            self.release_memory()

    def retire(self, weights: Weights) -> None:
        """Frees what a partition held. The garbage collector calls this, at any moment, so it never waits."""
        self._retired.append(weights)
        self._tidy()

    def trim_staging(self) -> None:
        """PyTorch keeps every staging buffer for reuse, and the system cannot page them out."""
        if self.staging_bytes() > self.max_staging_bytes:
            self._staging_is_over = True
            self._tidy()

    def _tidy(self) -> None:
        """If another run has the device, that run does this as its turn ends."""
        while (self._retired or self._staging_is_over) and self._lock.acquire(blocking=False):
            try:
                self._staging_is_over, has_retired = False, bool(self._retired)
                while self._retired:
                    self._evict(self._retired.popleft())
                with suppress(RuntimeError):  # A lost device has nothing to give back.
                    if has_retired:
                        self.release_memory()
                    self.release_staging()
            finally:
                self._lock.release()

    def _evict(self, weights: Weights) -> None:
        self.recordings.clear(weights)  # They hold the weights' addresses.
        self._resident.pop(weights, None)
        weights.tensors.clear()

    def _raise_if_lost(self) -> None:
        """An error that a wait still reports is one that CUDA will report for every later call."""
        try:
            self.wait()
        except RuntimeError as error:
            self.failure = f"the GPU has failed ({first_line(error)}). Restart the server."
            raise DeviceFailed(self.failure) from error
