"""The backends, in their default order of preference."""

from collections.abc import Sequence

from engine.backends.base import Backend
from engine.backends.cpu_acc import CpuAcc
from engine.backends.cpu_ort import CpuOrt
from engine.backends.cpu_ref import CpuRef
from engine.backends.gpu_acc import GpuAcc
from engine.description import BackendInfo
from engine.errors import NoBackend
from engine.options import BACKEND_IDS, Options

BACKENDS: tuple[type[Backend], ...] = (GpuAcc, CpuAcc, CpuOrt, CpuRef)


def create_backends() -> dict[str, Backend]:
    return {backend.id: backend() for backend in BACKENDS}


def list_backends() -> list[BackendInfo]:
    present = {name: backend.info() for name, backend in create_backends().items()}
    absent = "this release does not include it"
    return [
        present.get(name) or BackendInfo(id=name, available=False, reason=absent, dtypes=[], device="none")
        for name in BACKEND_IDS
    ]


def check_backends(options: Options) -> None:
    """Raises `NoBackend` unless one of the requested backends is available."""
    requested: Sequence[str] = options.backends or BACKEND_IDS
    infos = {info.id: info for info in list_backends()}
    if not any(infos[name].available for name in requested):
        faults = ", ".join(f"{name} ({infos[name].reason})" for name in requested)
        available = ", ".join(info.id for info in infos.values() if info.available)
        raise NoBackend(f"none of the requested backends is available: {faults}. Available: {available}.")
