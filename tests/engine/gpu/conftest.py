import os

import pytest

import engine
from engine.backends.gpu_acc import GpuAcc
from tests.conftest import ROOT
from tests.engine.placement.toys import install

# Python imports these at the start of a server and of its workers. Any CPU would beat a GPU on the tests' models.
NEVER_THE_CPU = """
from engine.pipeline import devices
devices._CLEAR_WIN = 0
"""
STAND_IN = """
import functools, os
from pathlib import Path
from engine.backends import gpu_acc

@functools.cache
def device():
    from tests.engine.gpu.simulated import Simulated

    class Failing(Simulated):
        def launch(self, *arguments):
            if (fault := Path(__file__).with_name("fault")).exists():
                self.lost |= "illegal memory access" in fault.read_text()
                raise RuntimeError(fault.read_text())
            return super().launch(*arguments)

    return Failing()

gpu_acc.discover = lambda: gpu_acc.Gpu("a stand-in", fault=None if os.environ["CUDA_VISIBLE_DEVICES"] else "hidden")
gpu_acc.GpuAcc._open = staticmethod(device)
"""


def python_path(first):
    """The caller's own stays, since the project's packages may be found only through it."""
    return os.pathsep.join(filter(None, [str(first), str(ROOT), os.environ.get("PYTHONPATH")]))


def server_environment(device, folder):
    """For a server that is started from its command line, and is to use such a device."""
    is_real = device.place.type == "cuda"
    (folder / "sitecustomize.py").write_text(NEVER_THE_CPU + ("" if is_real else STAND_IN))
    # On a busy machine, PyTorch's threads would wait for one another at every operator.
    stand_in = {"CUDA_VISIBLE_DEVICES": "0", "OMP_NUM_THREADS": "1"}
    return {"PYTHONPATH": python_path(folder)} | ({} if is_real else stand_in)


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
