import os

import pytest

import engine
from engine.backends.gpu_acc import GpuAcc
from tests.conftest import ROOT
from tests.engine.placement.toys import install


def python_path(first):
    """The caller's own stays, since the project's packages may be found only through it."""
    return os.pathsep.join(filter(None, [str(first), str(ROOT), os.environ.get("PYTHONPATH")]))


def offer(monkeypatch, device):
    """Makes GpuAcc available, on this device."""

    class OnDevice(GpuAcc):
        def __init__(self):
            super().__init__(device)

    listed = engine.backends.BACKENDS
    install(monkeypatch, *(OnDevice if backend.id == GpuAcc.id else backend for backend in listed))
    return device


@pytest.fixture
def simulated(monkeypatch):
    pytest.importorskip("torch", reason="it needs PyTorch: scripts/install --dev --gpu")
    from tests.engine.gpu.simulated import Simulated

    return offer(monkeypatch, Simulated())


@pytest.fixture
def cuda(request):
    info = engine.list_backends()[0]
    if not request.config.getoption("gpu"):
        pytest.skip("it needs CUDA: scripts/check-gpu")
    assert info.available, info.reason
    from engine.backends.gpu_acc.cuda import open_cuda

    device = open_cuda()
    with device.turn():
        device.recordings.clear()
    return device


@pytest.fixture(params=["simulated", "cuda"])
def device(request):
    return request.getfixturevalue(request.param)
