import socket

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import engine
from service.client import Client, ClientError, Unreachable
from tests.service import models


def test_arrays_of_every_dtype_come_back_as_they_went(server):
    feed = models.echo_feed() | {"f32": np.array([np.nan, np.inf, 1, 2], ">f4")[::2], "f64": [0.5]}
    outputs = server.client.infer("echo", feed).outputs
    for name, sent in (feed | {"f32": np.float32([np.nan, 1])}).items():
        assert_array_equal(outputs[f"{name}_out"], sent, strict=True)


def test_scalars_sequences_and_maps(server):
    assert server.client.infer("unbounded", {"steps": np.int64(4), "size": [0]}).outputs["count"] == 4
    outputs = server.client.infer(
        "containers", {"parts": [np.array([[0.25, 0.75]]), np.zeros((2, 2))]}
    ).outputs
    assert outputs["scores"] == [{7: 0.25, 9: 0.75}, {7: 0, 9: 0}, {7: 0, 9: 0}]
    assert [array.shape for array in outputs["twice"]] == [(3, 2)] * 2


def test_an_upload_from_files_with_progress(server, tmp_path):
    model, data = models.with_external_data("w.bin", seed=7)
    (tmp_path / "m.onnx").write_bytes(model)
    (tmp_path / "w.bin").write_bytes(data)
    arguments = {"data": [tmp_path / "w.bin"], "samples": [{"x": models.ROW}], "name": "from-files"}
    seen = []
    network = server.client.optimize(
        tmp_path / "m.onnx", engine.Options(), progress=lambda *step: seen.append(step), **arguments
    )
    assert (seen[0][0], ("upload", 1) in seen, seen[-1]) == ("upload", True, ("done", 1))
    result = server.client.infer("from-files", {"x": np.array(models.ROW)})
    assert_allclose(result.outputs["y"], models.dense_answer(seed=7), rtol=1e-5)
    again = server.client.optimize(model, **arguments)
    assert (again.network_id, again.cached) == (network.network_id, True)
    assert network.network_id in [entry.network_id for entry in server.client.networks()]


def test_errors_carry_the_servers_words_and_code(server):
    with pytest.raises(ClientError, match="cannot both be true") as caught:
        server.client.optimize(models.wide(), {"reduce_fp32_to_fp16": True, "reduce_fp32_to_bf16": True})
    assert (caught.value.status, caught.value.code) == (422, "conflicting_precision")
    with pytest.raises(ClientError, match="no network"):
        server.client.download_onnx("absent", "unwritten.onnx")


def test_an_unreachable_server_is_named():
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unlistening.getsockname()[1]}"
        with Client(address) as client, pytest.raises(Unreachable, match=address):
            client.health()
