import base64
import gzip
import json
import zlib

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.service import models
from tests.service.harness import assert_error, output

ROW = np.array(models.ROW, np.float32)
BODY = json.dumps({"network": "dense", "inputs": {"x": models.ROW}}, indent=1)


def packed(array):
    return {
        "dtype": array.dtype.name,
        "shape": array.shape,
        "base64": base64.b64encode(array.tobytes()).decode(),
    }


def echo_lists(**changes):
    return {name: array.tolist() for name, array in models.echo_feed().items()} | changes


@pytest.mark.parametrize(
    "x",
    [
        models.ROW,
        {"dtype": "float32", "shape": [1, 4], "data": models.ROW[0]},
        {"dtype": "float64", "shape": [1, 4], "data": models.ROW},
        {"shape": [1, 4], "data": models.ROW[0]},
        packed(ROW),
        packed(np.array(models.ROW)),
        packed(ROW) | {"base64": base64.encodebytes(ROW.tobytes()).decode()},
    ],
)
def test_every_encoding_of_a_tensor_gives_the_same_answer(server, x):
    assert_allclose(output(server.infer("dense", {"x": x})), models.dense_answer(), rtol=1e-5)


def test_the_reply_says_what_ran(server, stock):
    response = server.infer("iris", {"x": models.ROW})
    reply = response.json()
    assert reply["network_id"] == stock["iris"].network_id
    assert reply["layers"] == [
        layer.model_dump(include={"name", "op", "backend", "dtype"}) for layer in stock["iris"].layers
    ]
    assert reply["timing"]["compute_ms"] > 0
    assert reply["warnings"] == []
    rounded = [array.astype(ml_dtypes.bfloat16).astype(np.float32) for array in (ROW, models.dense_weights())]
    assert_allclose(output(response), rounded[0] @ rounded[1], rtol=1e-5)


def test_outputs_encoding_and_layers_shape_the_reply(server):
    reply = server.infer(
        "dense", {"x": models.ROW}, outputs=["positive"], encoding="base64", layers=False
    ).json()
    assert "layers" not in reply
    ((name, tensor),) = reply["outputs"].items()
    assert (name, set(tensor), tensor["shape"]) == ("positive", {"dtype", "shape", "base64"}, [1, 3])
    values = np.frombuffer(base64.b64decode(tensor["base64"]), "<f4")
    assert_allclose(values, np.maximum(models.dense_answer()[0], 0), rtol=1e-5)


def test_profile_and_debug_add_their_own_measures(server):
    profiled = server.infer("dense", {"x": models.ROW}, profile=True).json()["layers"]
    assert all(layer["ms"] >= 0 and "min" not in layer for layer in profiled)
    first = server.infer("dense", {"x": models.ROW}, debug=True).json()["layers"][0]
    answer = models.dense_answer()
    assert (first["min"], first["max"], first["non_finite"]) == pytest.approx((answer.min(), answer.max(), 0))
    assert "ms" not in first


def test_every_dtype_survives_json_exactly(server):
    outputs = server.infer("echo", echo_lists()).json()["outputs"]
    for name, sent in models.echo_feed().items():
        tensor = outputs[f"{name}_out"]
        assert tensor["dtype"] == ("string" if sent.dtype == object else sent.dtype.name)
        assert_array_equal(np.array(tensor["data"], sent.dtype).reshape(tensor["shape"]), sent)


def test_non_finite_values_are_null_with_a_warning(server):
    reply = server.infer("echo", echo_lists(f32=[float("nan"), float("-inf"), 1])).json()
    assert reply["outputs"]["f32_out"]["data"] == [None, None, 1]
    assert len(reply["warnings"]) == 1
    assert '"f32_out" has 2 values' in reply["warnings"][0]


def test_a_whole_float_is_an_integer(server):
    assert output(server.infer("echo", echo_lists(i64=[1.0, 2])), "i64_out").tolist() == [1, 2]


def test_sequences_and_maps(server):
    parts = [[[0.25, 0.75]], {"dtype": "float32", "shape": [1, 2], "data": [1, 0]}]
    outputs = server.infer("containers", {"parts": parts}).json()["outputs"]
    assert outputs["scores"]["data"] == [{"7": 0.25, "9": 0.75}, {"7": 1, "9": 0}]
    joined = {"dtype": "float32", "shape": [2, 2], "data": [0.25, 0.75, 1, 0]}
    assert outputs["twice"] == {"dtype": "sequence<float32>", "shape": [2], "data": [joined, joined]}
    assert (
        len(server.infer("containers", {"parts": outputs["twice"]}).json()["outputs"]["scores"]["data"]) == 4
    )


def test_an_overflow_is_answered_in_float32_and_says_so(server):
    feed = models.lookup_feed([[1, 2]], scale=30000)
    reruns = server.metric("float32_reruns_total")
    result = server.client.infer("lookup", feed)
    assert models.relative_error(result.outputs["y"], models.lookup_answer(feed)) < 1e-5
    assert result.warnings
    assert "float16" not in {layer.dtype for layer in result.layers}
    assert "float16" in {
        layer.dtype for layer in server.client.infer("lookup", models.lookup_feed([[1]])).layers
    }
    assert server.metric("float32_reruns_total") == reruns + 1


@pytest.mark.parametrize(
    ("network", "inputs", "mention"),
    [
        ("dense", {}, '"x"'),
        ("dense", {"x": models.ROW, "extra": 1}, '"extra"'),
        ("dense", {"x": [[1, 2, 3, 4], [1]]}, '"x"'),
        ("dense", {"x": models.ROW[0]}, "[4]"),
        ("dense", {"x": [["1", "2", "3", "four"]]}, '"x"'),
        ("dense", {"x": [[1, 2, 3, None]]}, '"x"'),
        ("dense", {"x": {"dtype": "float32", "shape": [1, 4], "data": [1]}}, "1 values"),
        ("dense", {"x": {"dtype": "FP32", "shape": [1], "data": [1]}}, "unknown dtype"),
        ("dense", {"x": {"dtype": "float32", "shape": [-1, 4], "data": [1]}}, "list of whole numbers"),
        ("dense", {"x": {"dtype": "float32", "shape": [0, 2**62, 2**62], "data": []}}, "too large"),
        ("dense", {"x": {"dtype": "float32", "shape": [1], "dat": [1]}}, 'Did you mean "data"'),
        ("dense", {"x": packed(ROW) | {"data": []}}, '"data" or "base64"'),
        ("dense", {"x": packed(ROW) | {"shape": [2, 4]}}, "16 bytes"),
        ("dense", {"x": packed(ROW) | {"base64": "no!"}}, "Base64"),
        ("echo", echo_lists(i64=[1.5]), '"i64"'),
        ("echo", echo_lists(i64=[2**63]), '"i64"'),
        ("echo", echo_lists(u8=[256]), '"u8"'),
        ("lookup", {"ids": [[10]], "scale": [[[1]]]}, ""),
    ],
)
def test_a_bad_input_is_named(server, network, inputs, mention):
    assert_error(server.infer(network, inputs), 422, "invalid_input", mention)


def test_an_unknown_output_or_network_is_named(server):
    assert_error(
        server.infer("dense", {"x": models.ROW}, outputs=["positiv"]), 422, "invalid_input", "positiv"
    )
    assert_error(server.infer("dens", {}), 404, "not_found", 'Did you mean "dense"')
    assert_error(server.infer("dense:2", {}), 404, "not_found", "no version 2")
    assert_error(server.infer("../dense", {}), 404, "not_found")
    assert_error(server.infer("dense ", {}), 404, "not_found", "Remove the spaces")


def test_a_number_in_quotes_is_told_to_lose_them_and_other_text_is_not(server):
    for value, hint in (("-1.5e3", " Write it without quotes."), ("n/a", "")):
        reply = server.infer("dense", {"x": [[value, 0, 0, 0]]})
        assert reply.json()["error"] == f'input "x" takes numbers, but holds {value!r}.{hint}'


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        (BODY.encode("utf-8-sig"), {}),
        (BODY.encode("utf-16"), {"content-type": "application/json; charset=utf-16"}),
        (BODY.replace("\n", "\r\n") + "\r\n", {"content-type": "text/plain"}),
        (BODY, {"content-type": "application/x-www-form-urlencoded"}),
        (gzip.compress(BODY.encode()), {"content-encoding": "gzip"}),
        (gzip.compress(BODY[:9].encode()) + gzip.compress(BODY[9:].encode()), {"content-encoding": "gzip"}),
        (zlib.compress(BODY.encode()), {"content-encoding": "deflate"}),
        ([BODY[:9].encode(), BODY[9:].encode()], {}),
    ],
    ids=["bom", "utf-16", "crlf", "curl -d", "gzip", "gzip members", "deflate", "chunked"],
)
def test_bodies_as_people_send_them(server, body, headers):
    assert_allclose(
        output(server.http.post("/infer", content=body, headers=headers)), models.dense_answer(), rtol=1e-5
    )


@pytest.mark.parametrize(
    ("body", "headers", "mention"),
    [
        ("", {}, "empty"),
        ("{'network': 'dense'}", {}, "line 1 column 2"),
        ("```json\n{}\n```", {}, "Remove the Markdown code fence"),
        ("{\u201cnetwork\u201d: \u201cdense\u201d}", {}, "straight double quotes"),
        ("{network: dense}", {}, "Names need double quotes"),
        ('// exported\n{"network": "dense"}', {}, "no comments"),
        ('{"network": "dense",\r\n}', {}, "Remove the comma"),
        ('{"network": "dense", "layers": False}', {}, "true, false and null"),
        ('{"network": "dense", "inputs": {}, "timeout_ms": "50"}', {}, "number. Write it without quotes"),
        ('{"network": "dense"', {}, "where it ends"),
        ("[1]", {}, "JSON object"),
        ('{"inputs": {}}', {}, '"network" is missing'),
        ('{"network": "dense", "inputs": [1]}', {}, '"inputs"'),
        ('{"network": "dense", "inputs": {}, "profil": true}', {}, 'Did you mean "profile"'),
        ('{"network": "\\ud800", "inputs": {}}', {}, "Unicode"),
        ('{"network": "größe", "inputs": {}}'.encode("latin-1"), {}, "UTF-8"),
        ('{"network": "dense", "inputs": {"x": [[1e999, 0, 0, 0]]}}', {}, "out of range"),
        (BODY, {"content-encoding": "gzip"}, "gzip"),
        (gzip.compress(BODY.encode(), mtime=0)[:-9], {"content-encoding": "gzip"}, "ends in the middle"),
        (BODY, {"content-encoding": "br"}, "not supported"),
    ],
)
def test_a_malformed_body_is_told_why(server, body, headers, mention):
    assert_error(server.http.post("/infer", content=body, headers=headers), 400, "malformed_request", mention)


def test_a_bulky_request_and_reply(server):
    x = np.random.default_rng(0).standard_normal((30_000, 4)).astype(np.float32)
    assert_allclose(output(server.infer("dense", {"x": x.tolist()})), models.dense_answer(x), atol=1e-5)


def test_a_reply_that_is_written_whole_keeps_its_place_among_others_on_a_connection(server):
    """Its head is held back for its body. An interim reply and a pipelined refusal are not."""
    head = f"POST /infer HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(BODY)}\r\n"
    with server.connect("POST /infer", content_length=len(BODY), expect="100-continue") as connection:
        assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(f"{BODY}{head}\r\n{' ' * len(BODY)}{head}connection: close\r\n\r\n{BODY}".encode())
        replies = b"".join(iter(lambda: connection.recv(1 << 16), b"")).split(b"HTTP/1.1 ")[1:]
    assert [reply[:3] for reply in replies] == [b"200", b"400", b"200"]
    first, _, last = (json.loads(reply.partition(b"\r\n\r\n")[2]) for reply in replies)
    assert first["outputs"] == last["outputs"]
