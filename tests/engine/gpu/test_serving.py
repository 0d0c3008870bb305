"""A real server, whose builds use the GPU from forked processes while it serves from its own."""

import numpy as np
import pytest

from tests.engine.models import FP16, distance, encoder, onnx_runtime, tokens
from tests.service.harness import ROOT, Server

# Python imports this at the start of the server and of its workers.
STAND_IN = """
import functools
from engine.backends import gpu_acc

@functools.cache
def device(backend=None):
    from tests.engine.gpu.simulated import Simulated
    return Simulated()

gpu_acc.discover = lambda: gpu_acc.Gpu("a stand-in")
gpu_acc.GpuAcc._device = lambda backend: device()
"""


@pytest.fixture
def server(device, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(STAND_IN)
    env = {} if device.place.type == "cuda" else {"PYTHONPATH": f"{tmp_path}:{ROOT}"}
    server = Server(tmp_path / "data", env=env)
    yield server
    server.stop()


@pytest.mark.slow
def test_a_server_builds_and_serves_on_the_gpu_and_outlives_a_bad_request(server):
    assert server.http.get("/backends").json()["backends"][0]["available"]
    model = encoder()
    for name, options in (("half", FP16), ("whole", {})):
        server.client.optimize(model.SerializeToString(), options, samples=[tokens(5, 2)], name=name)
        for lengths in ((6, 1), (6, 2), (6, 3)):
            feed = {key: value.tolist() for key, value in tokens(*lengths).items()}
            reply = server.infer(name, feed).json()
            [(output, found)] = reply["outputs"].items()
            answer = {output: np.reshape(found["data"], found["shape"])}
            assert distance(answer, onnx_runtime(model, tokens(*lengths))) < 4e-3
            assert {layer["backend"] for layer in reply["layers"]} == {"GpuAcc"}
            refused = server.infer(name, feed | {"input_ids": [[100] * 6] * 2})
            assert refused.status_code == 422
            assert "index 100 is outside an axis of size 100" in refused.json()["error"]
    assert "MemCopy" in server.http.get("/networks/half/graph.dot").text
