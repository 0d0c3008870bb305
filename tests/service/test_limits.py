import gzip
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

from tests.service import models
from tests.service.harness import Server, assert_error, output, read_reply, wait_for, zipped

X = {"x": models.ROW}
FORM = "multipart/form-data; boundary=b"
MODEL_PART = b'--b\r\nContent-Disposition: form-data; name="model"; filename="m"\r\n\r\n'
TIGHT = {
    "max-body-bytes": "100KiB",
    "max-buffered-bytes": "150KiB",
    "max-upload-bytes": "2MiB",
    "max-upload-files": 5,
    "max-uploads": 1,
    "max-json-depth": 8,
    "max-nodes": 3,
    "max-subgraph-depth": 0,
    "max-queue": 2,
    "max-run-bytes": "64MiB",
    "max-output-bytes": "1MiB",
    "stall-timeout-seconds": 0.7,
    "keep-alive-seconds": 1,
}


@pytest.fixture(scope="module")
def tight(stock_folder, tmp_path_factory):
    data_dir = shutil.copytree(stock_folder, tmp_path_factory.mktemp("tight") / "data")
    server = Server(data_dir, *(f"--{name}={value}" for name, value in TIGHT.items()))
    server.http.headers["connection"] = "close"  # Or a request could meet the closing of an idle one.
    yield server
    server.stop()


def waiting(server):
    return server.http.get("/health").json()["queue"]["waiting"]


@pytest.mark.parametrize(
    ("route", "flag"), [("/infer", "--max-body-bytes"), ("/optimize", "--max-upload-bytes")]
)
def test_an_announced_size_is_refused_before_the_body(tight, route, flag):
    with tight.connect(f"POST {route}", content_type=FORM, content_length=10**10) as connection:
        assert_error(read_reply(connection), 413, "too_large", flag)


def test_sizes_that_were_not_announced_are_counted(tight):
    assert_error(
        tight.http.post("/infer", content=iter([b" " * 60_000] * 2)), 413, "too_large", "--max-body-bytes"
    )
    bomb = gzip.compress(b" " * 20_000_000)
    assert_error(
        tight.http.post("/infer", content=bomb, headers={"content-encoding": "gzip"}),
        413,
        "too_large",
        "inflated",
    )
    upload = iter([MODEL_PART, *[b"x" * 2**20] * 3])
    assert_error(
        tight.http.post("/optimize", content=upload, headers={"content-type": FORM}), 413, "too_large"
    )
    assert tight.files("tmp") == []


def test_zips_and_parts_are_bounded(tight, server):
    assert_error(tight.optimize(zipped({"m.onnx": bytes(3 << 20)})), 413, "too_large", "unpacked size")
    assert_error(tight.optimize(zipped(dict.fromkeys("abcdef", b""))), 413, "too_large", "--max-upload-files")
    assert_error(
        tight.optimize(b"m", parts=[("data", (name, b"")) for name in "abcde"]), 413, "too_large", "parts"
    )
    assert_error(server.optimize(zipped({"m.onnx": bytes(65 << 20)})), 413, "too_large", "--max-zip-ratio")


def test_json_depth(tight):
    assert_error(tight.http.post("/infer", content="[" * 90_000), 413, "too_large", "--max-json-depth")
    assert_error(tight.infer("[" * 50, X), 404, "not_found")


def test_node_count_and_subgraph_depth(tight):
    chain = [models.node("Neg", [f"t{index}"], [f"t{index + 1}"]) for index in range(4)]
    long = models.model_of(
        chain, [models.tensor("t0", models.FLOAT, [1])], [models.tensor("t4", models.FLOAT, [1])]
    )
    assert_error(tight.optimize(long.SerializeToString()), 413, "too_large", "nodes")
    branch = models.helper.make_graph([], "branch", [], [models.tensor("c", models.TensorProto.BOOL, [])])
    nested = models.model_of(
        [models.node("If", ["c"], ["d"], then_branch=branch, else_branch=branch)],
        [models.tensor("c", models.TensorProto.BOOL, [])],
        [models.tensor("d", models.TensorProto.BOOL, [])],
    )
    assert_error(tight.optimize(nested.SerializeToString()), 413, "too_large")


def test_an_input_cannot_size_a_run_beyond_the_limits(tight):
    assert_error(tight.infer("unbounded", {"steps": 1, "size": [10**8]}), 413, "too_large", "over its limit")
    assert_error(tight.infer("unbounded", {"steps": 1, "size": [2**60]}), 413, "too_large", "is too large")
    assert_error(
        tight.infer("unbounded", {"steps": 1, "size": [10**6]}), 413, "too_large", "--max-output-bytes"
    )
    assert output(tight.infer("unbounded", {"steps": 1, "size": [3]}), "ones").tolist() == [1, 1, 1]


def test_an_endless_loop_is_stopped_and_a_full_queue_refuses_at_once(tight):
    assert output(tight.infer("unbounded", {"steps": 5, "size": [1]}), "count") == 5
    with ThreadPoolExecutor(2) as pool:
        endless = [pool.submit(tight.infer, "unbounded", models.FOREVER, timeout_ms=1000) for _ in range(2)]
        wait_for(lambda: waiting(tight) == 1)
        refused = tight.infer("unbounded", models.FOREVER)
        with tight.connect("POST /v2/models/unbounded/infer", content_length=50) as connection:
            assert_error(read_reply(connection), 503, "overloaded")
        assert tight.infer("dense", X).status_code == 200
    assert_error(refused, 503, "overloaded", "--max-queue")
    assert refused.headers["retry-after"] == "1"
    for request in endless:
        assert_error(request.result(), 504, "deadline_exceeded")
    assert output(tight.infer("unbounded", {"steps": 7, "size": [1]}), "count") == 7


def test_stalled_requests_hold_their_share_only_until_they_expire(tight):
    with (
        tight.connect() as silent,
        tight.connect("POST /optimize", content_type=FORM, content_length=2**21) as upload,
        tight.connect("POST /infer", content_length=100_000) as inference,
    ):
        upload.sendall(MODEL_PART + b"x" * 2**20)
        inference.sendall(b" " * 99_000)
        wait_for(lambda: tight.files("tmp"))
        for route, flag in [("/optimize", "--max-uploads"), ("/infer", "--max-buffered-bytes")]:
            with tight.connect(f"POST {route}", content_type=FORM, content_length=99_000) as another:
                assert_error(read_reply(another), 503, "overloaded", flag)
        for connection in (upload, inference):
            assert_error(read_reply(connection), 400, "malformed_request", "stalled")
        assert silent.recv(1) == b""
    assert tight.files("tmp") == []
    assert_error(tight.http.post("/infer", content=b" " * 99_000), 400, "malformed_request", "empty")
    assert tight.optimize(models.dense()).status_code == 200


def test_what_is_not_http_gets_the_error_shape(server):
    with server.connect() as connection:
        connection.sendall(b"\x16\x03\x01 hello")
        assert_error(read_reply(connection), 400, "malformed_request")


def test_endless_headers_are_cut_off(server):
    with server.connect() as connection, pytest.raises(ConnectionError):
        connection.sendall(b"GET /health HTTP/1.1\r\nx: ")
        for _ in range(1000):
            connection.sendall(b"a" * 65536)


@pytest.mark.parametrize("flag", ["--build-timeout-seconds=0.05", "--build-memory-bytes=20MiB"])
def test_a_build_is_stopped_at_its_limit(launch, flag):
    server = launch(flag)
    before = server.files()
    assert_error(server.optimize(models.slow_to_build()), 422, "build_failed", flag.partition("=")[0])
    assert (server.files(), server.workers()) == (before, [])


def test_sigterm_finishes_requests_and_jobs_while_probes_stay_up(launch):
    server = launch("--max-requests=2", "--shutdown-delay-seconds=1")
    body = b'{"network": "dense", "inputs": {"x": [[1, 2, 3, 4]]}}'
    job = server.optimize(models.dense(2), name="late", headers={"prefer": "respond-async"}).json()
    with (
        server.connect("POST /infer", content_length=len(body)) as first,
        server.connect("POST /infer", content_length=len(body)) as second,
    ):
        wait_for(lambda: server.client.health().requests.in_progress == 2)
        assert_error(server.infer("dense", X), 503, "overloaded", "--max-requests")
        server.process.send_signal(signal.SIGTERM)
        wait_for(lambda: httpx2.get(f"{server.url}/health/ready").status_code == 503)
        wait_for(server.refuses_connections)
        for connection in (first, second):
            connection.sendall(body)
            assert read_reply(connection).status_code == 200
    assert server.process.wait(30) == 0
    assert list((server.data_dir / "tmp").iterdir()) == []
    assert launch().client.job(job["job_id"]).network.refs == ["late:1"]
