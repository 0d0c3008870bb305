"""A real server, whose builds use the GPU from forked processes while it serves from its own."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.engine.gpu.conftest import server_environment
from tests.engine.models import FP16, distance, encoder, mlp, normal, onnx_runtime, tokens
from tests.engine.text.folders import TEXTS, bert, embeddings_of, write_folder
from tests.service.harness import Server, assert_error


@pytest.fixture
def server(device, tmp_path):
    env = server_environment(device, tmp_path)
    server = Server(tmp_path / "data", env=env, wrapper=[])  # A fork would miss sitecustomize.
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


@pytest.mark.slow
def test_texts_of_many_clients_are_packed_and_each_gets_its_own_vectors(server, tmp_path):
    write_folder(folder := tmp_path / "model")
    server.client.optimize(folder, FP16, name="embedder")

    def embed(texts):
        reply = server.http.post("/v1/embeddings", json={"input": texts, "layers": True}).json()
        assert {layer["backend"] for layer in reply["layers"]} == {"GpuAcc"}
        return np.array([row["embedding"] for row in reply["data"]])

    requests = [TEXTS[first:] for first in range(len(TEXTS))] * 3
    with ThreadPoolExecutor(8) as pool:
        for texts, vectors in zip(requests, pool.map(embed, requests), strict=True):
            assert distance(vectors, embeddings_of(bert(), texts)) < 4e-3
    assert server.http.get("/info").json()["max_batch_tokens"] == 16384


@pytest.mark.slow
@pytest.mark.parametrize("device", ["simulated"], indirect=True)
def test_a_librarys_failure_is_a_503_and_a_lost_context_fails_the_probes(server, tmp_path):
    def infer():
        return server.infer("dense", {"x": normal(3, 32).tolist()})

    def probes():
        paths = (f"{prefix}/health/{probe}" for prefix in ("", "/v2") for probe in ("live", "ready"))
        return {server.http.get(path).status_code for path in paths}

    model, fault = mlp().SerializeToString(), tmp_path / "fault"
    server.client.optimize(model, name="dense")
    fault.write_text("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasGemmEx(handle)`")
    assert_error(infer(), 503, "overloaded", "CUBLAS_STATUS_EXECUTION_FAILED")
    assert_error(server.optimize(model, {"backends": ["GpuAcc"]}), 503, "overloaded", "CUBLAS_STATUS")
    fault.unlink()
    assert (infer().status_code, probes()) == (200, {200})

    fault.write_text("CUDA error: an illegal memory access was encountered")
    assert_error(infer(), 503, "overloaded", "Restart the server")
    fault.unlink()
    health = server.client.health()
    assert (probes(), health.status) == ({503}, "degraded")
    assert health.problems[0].startswith("GpuAcc: the GPU has failed")
