"""The backends, in their default order of preference."""

from collections.abc import Callable, Sequence
from typing import Protocol

from engine.backends.base import Backend
from engine.backends.cpu_acc import CpuAcc
from engine.backends.cpu_ort import CpuOrt
from engine.backends.cpu_ref import CpuRef
from engine.backends.gpu_acc import GpuAcc
from engine.description import BackendInfo
from engine.errors import NoBackend

BACKENDS: tuple[type[Backend], ...] = (GpuAcc, CpuAcc, CpuOrt, CpuRef)


class _Request(Protocol):
    @property
    def backends(self) -> Sequence[str] | None: ...


def backend_ids(having: Callable[[type[Backend]], bool] = lambda backend: True) -> list[str]:
    return [backend.id for backend in BACKENDS if having(backend)]


def backend_class(backend_id: str) -> type[Backend]:
    return next(backend for backend in BACKENDS if backend.id == backend_id)


def create_backends() -> dict[str, Backend]:
    return {backend.id: backend() for backend in BACKENDS}


def list_backends() -> list[BackendInfo]:
    return [backend.info() for backend in create_backends().values()]


def import_libraries() -> None:
    """For a server, which would stall if an available backend did that for a request."""
    for backend in create_backends().values():
        if backend.info().available:
            backend.import_libraries()


def backend_failures() -> list[str]:
    """What has gone wrong with backends that only a new process can use again."""
    return [f"{backend.id}: {failure}" for backend in BACKENDS if (failure := backend.failure())]


def check_backends(options: _Request) -> None:
    """Raises `NoBackend` unless one of the backends that the options request is available."""
    requested = options.backends or backend_ids()
    infos = {info.id: info for info in list_backends()}
    if not any(infos[name].available for name in requested):
        faults = ", ".join(f"{name} ({infos[name].reason})" for name in requested)
        available = ", ".join(info.id for info in infos.values() if info.available)
        raise NoBackend(f"none of the requested backends is available: {faults}. Available: {available}.")
