import pytest

from engine.backends.cpu_acc import ISA_VARIABLE, _native


@pytest.fixture(params=_native.supported_isas())
def isa(request, monkeypatch):
    """Runs the test once on each of CpuAcc's instruction sets."""
    monkeypatch.setenv(ISA_VARIABLE, request.param)
    return request.param
