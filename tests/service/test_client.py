import socket
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx2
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


def test_threads_that_share_a_client_each_get_their_own_answers(server):
    def echo(number):
        return server.client.infer("echo", models.echo_feed() | {"f64": [number]}).outputs["f64_out"].item()

    with ThreadPoolExecutor(48) as pool:  # More than the connections that the client keeps open.
        assert list(pool.map(echo, range(500))) == list(range(500))


def test_a_plain_list_keeps_nan_and_infinity(server):
    outputs = server.client.infer("echo", models.echo_feed() | {"f64": [np.nan, -np.inf]}).outputs
    assert_array_equal(outputs["f64_out"], [np.nan, -np.inf])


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


def test_samples_come_back_as_they_were_uploaded(server):
    samples = [np.ones((2, 4), np.float32), {"x": np.array(models.ROW)}]
    network = server.client.optimize(source="dense", samples=samples)
    array, named = server.client.samples(network.network_id)
    assert_array_equal(array, samples[0], strict=True)
    assert_array_equal(named["x"], samples[1]["x"], strict=True)
    assert server.client.samples("dense") == []


@pytest.mark.parametrize("status", [200, 502])
def test_something_that_is_not_narrowcast_is_an_error_without_the_password(monkeypatch, status):
    page = httpx2.MockTransport(lambda request: httpx2.Response(status, html="<h1>Welcome</h1>"))
    monkeypatch.setattr(httpx2, "Client", partial(httpx2.Client, transport=page))
    with Client("http://user:secret@127.0.0.1:1") as client:
        for call in (
            client.health,
            client.networks,
            lambda: client.infer("a", {}),
            lambda: client.samples("a"),
        ):
            with pytest.raises(ClientError, match="not as a Narrowcast server") as caught:
                call()
            assert (caught.value.code, "secret" in str(caught.value)) == ("unexpected_reply", False)
