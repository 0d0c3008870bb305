import io
import zipfile

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from service.http.access import Role, role_needed
from tests.service import models
from tests.service.harness import assert_error, npz, output, zipped


def npy(array):
    np.save(content := io.BytesIO(), array)
    return content.getvalue()


def npy_header(dtype, shape):
    np.lib.format.write_array_header_1_0(
        content := io.BytesIO(), {"descr": dtype, "fortran_order": False, "shape": shape}
    )
    return content.getvalue()


@pytest.mark.parametrize("name", ["iris", "lookup", "echo"])
def test_the_made_up_request_is_accepted_and_is_no_sample(server, name):
    request = server.http.get(f"/networks/{name}/request.json")
    assert server.http.post("/infer", content=request.content).status_code == 200
    assert "5.1," not in request.text


def test_a_sample_comes_back_as_a_request(server):
    request = server.http.get("/networks/iris/samples/0")
    assert_allclose(request.json()["inputs"]["x"]["data"], models.ROW[0])
    assert_allclose(
        output(server.http.post("/infer", content=request.content)), models.dense_answer(), rtol=0.05
    )
    assert_error(server.http.get("/networks/iris/samples/1"), 404, "not_found", "has 1")


def test_a_numpy_file_becomes_a_request_without_losing_a_value(server):
    feed = models.echo_feed() | {"f32": np.array([np.nan, -np.inf], ">f4")}
    feed["größe"] = feed["größe"].astype(str)
    request = server.http.post("/networks/echo/request.json", content=npz(**feed)).json()
    outputs = server.client.infer("echo", request["inputs"]).outputs
    for name, array in feed.items():
        assert_array_equal(outputs[f"{name}_out"], array)


@pytest.mark.parametrize(
    ("network", "content", "status", "mention"),
    [
        ("iris", b"5.1,3.5", 422, "not an .npz or .npy"),
        ("iris", npy(np.ones(4))[:-1], 422, "not a readable NumPy file"),
        ("iris", npy(np.array([None])), 422, "not a readable NumPy file"),
        ("iris", npy(np.array(["a"])), 422, 'input "x"'),
        ("iris", npz(xx=np.ones(4)), 422, '"xx", which is not an input'),
        ("iris", zipped({"x": "text"}), 422, '"x" is no NumPy array'),
        ("iris", zipped({"x.npy": npy(np.ones(4))}, zipfile.ZIP_BZIP2), 422, "compressed"),
        ("iris", npy_header("|u1", (2**23 + 1,)) + bytes(2**23 + 1), 413, "values"),
        ("lookup", npy(np.ones(4)), 422, "must name them"),
    ],
    ids=range(9),
)
def test_a_file_that_is_no_request_is_refused_with_the_cause(server, network, content, status, mention):
    reply = server.http.post(f"/networks/{network}/request.json", content=content)
    assert_error(reply, status, "too_large" if status == 413 else "invalid_input", mention)


def test_a_small_file_that_unpacks_past_the_limit_is_refused(launch):
    content = zipped({"x.npy": npy(np.zeros(100_000))})
    reply = launch("--max-body-bytes", "50000").http.post("/networks/iris/request.json", content=content)
    assert_error(reply, 413, "too_large", "unpacks")


def test_an_inference_key_gets_requests_but_no_samples_and_stops_no_job():
    for method in ("GET", "POST"):
        assert role_needed(method, "/networks/iris/request.json") == Role.INFER
    for request in ("GET /networks/iris/samples/0", "POST /compare", "DELETE /jobs/1"):
        assert role_needed(*request.split()) == Role.FULL
