"""What one client sends stays that client's problem. benchmarks/http/isolation.py has the times."""

import json
import platform
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest

from tests.service import models
from tests.service.harness import Server, assert_error, output, wait_for
from tests.service.models import FLOAT, INT64, model_of, node, tensor

BOOL, STRING = models.TensorProto.BOOL, models.TensorProto.STRING
PROBES = ["/health/live", "/health/ready", "/v2/health/live", "/v2/health/ready"]
SMALL, VAST = {"size": [1, 1, 512, 512]}, {"size": [1, 1, 1500, 1500]}


@pytest.fixture(scope="module")
def shared(stock_folder, tmp_path_factory):
    data_dir = shutil.copytree(stock_folder, tmp_path_factory.mktemp("isolation") / "data")
    server = Server(data_dir, "--allowed-hosts=ml.example", "--threads=1")
    yield server
    server.stop()


def test_probes_answer_under_any_host_name_and_nothing_else_does(shared):
    as_pod = {"host": "10.244.1.7:8000"}
    assert [shared.http.get(path, headers=as_pod).status_code for path in PROBES] == [200] * 4
    assert_error(shared.http.get("/health", headers=as_pod), 403, "forbidden", "--allowed-hosts")


@pytest.mark.parametrize("padding", [0, 200_000])
def test_the_requests_of_clients_that_hang_up_are_dropped_or_stopped(shared, padding):
    body = json.dumps({"network": "unbounded", "inputs": models.FOREVER}).encode() + b" " * padding
    gone_before = shared.metric("requests_total", outcome="client_gone")
    assert output(shared.infer("unbounded", {"steps": 1, "size": [1]}), "count") == 1
    with ExitStack() as connections:
        for _ in range(30):
            connections.enter_context(shared.connect("POST /infer", content_length=len(body))).sendall(body)
        wait_for(lambda: shared.client.health().queue.waiting == 29)
    assert output(shared.infer("unbounded", {"steps": 3, "size": [1]}, timeout_ms=10_000), "count") == 3
    assert shared.metric("requests_total", outcome="client_gone") == gone_before + 30
    assert not [line for line in shared.log() if line["level"] == "error"]


@pytest.fixture(scope="module")
def counter(shared):
    """Counts the NaNs and adds up the rest."""
    nodes = [
        node("IsNaN", ["x"], ["is_nan"]),
        node("Cast", ["is_nan"], ["ones"], to=FLOAT),
        node("ReduceSum", ["ones"], ["nans"], keepdims=0),
        node("Where", ["is_nan", "zero", "x"], ["rest"]),
        node("ReduceSum", ["rest"], ["sum"], keepdims=0),
    ]
    outputs = [tensor("nans", FLOAT, []), tensor("sum", FLOAT, [])]
    model = model_of(nodes, [tensor("x", FLOAT, ["rows", "columns"])], outputs, zero=np.float32(0))
    return shared.client.optimize(model.SerializeToString(), name="counter")


def peak_bytes(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s+(\d+) kB", status)[1]) << 10


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak of memory from /proc")
@pytest.mark.parametrize("route", ["/infer", "/v2/models/counter/infer"])
@pytest.mark.parametrize("rows", [1, 2_000_000])
def test_a_large_json_tensor_takes_under_eight_times_its_size(shared, counter, route, rows):
    count = 2_000_000
    data = "[[" + ("0.5," if rows == 1 else "0.5],[") * (count - 1) + "NaN]]"
    if route == "/infer":
        body = f'{{"network": "counter", "inputs": {{"x": {data}}}}}'
    else:
        head = f'"name": "x", "datatype": "FP32", "shape": [{rows}, {count // rows}]'
        body = f'{{"inputs": [{{{head}, "data": {data}}}]}}'
    shared.infer("counter", {"x": [[1]]}).raise_for_status()
    Path(f"/proc/{shared.process.pid}/clear_refs").write_text("5")
    before = peak_bytes(shared)
    outputs = shared.http.post(route, content=body).raise_for_status().json()["outputs"]
    assert peak_bytes(shared) - before < 8 * len(body)
    nans, total = outputs.values() if route == "/infer" else outputs
    assert (nans["data"], total["data"]) == ([1], [(count - 1) / 2])


@pytest.mark.parametrize("item", ["[]", "{}", '""', "[1],[1,2]"])
def test_json_that_is_no_tensor_is_refused_past_the_limit_of_values(shared, item):
    body = f'{{"network": "dense", "inputs": {{"x": [{",".join([item] * 500_001)}]}}}}'
    assert_error(shared.http.post("/infer", content=body), 413, "too_large", "--max-json-values")


def test_a_field_that_resembles_none_gets_no_hint(shared):
    reply = shared.infer("dense", {"x": models.ROW}, remarks="")
    assert (reply.status_code, reply.json()["error"]) == (400, 'unknown field "remarks".')


def slow_pooling(server, **arguments):
    """No deadline is checked within an operator, and on a large image this one takes minutes."""
    nodes = [
        node("ConstantOfShape", ["size"], ["image"]),
        node("MaxPool", ["image"], ["y", "where"], kernel_shape=[512, 512]),
    ]
    outputs = [tensor("y", FLOAT, None), tensor("where", INT64, None)]
    model = model_of(nodes, [tensor("size", INT64, [4])], outputs).SerializeToString()
    server.client.optimize(model, {"backends": ["CpuOrt"]}, samples=[SMALL], **arguments)
    server.infer(arguments["name"], SMALL).raise_for_status()


def test_a_run_that_will_not_stop_costs_its_worker_and_nothing_else(shared):
    slow_pooling(shared, name="slow")
    assert_error(shared.infer("slow", VAST, timeout_ms=300), 504, "deadline_exceeded")
    assert shared.infer("slow", SMALL, timeout_ms=20_000).status_code == 200
    assert [shared.http.get(path).status_code for path in PROBES] == [200] * 4


def kill_the_busy_worker(server):
    def busy():
        for process in server.network_workers():
            with suppress(psutil.NoSuchProcess):
                if process.cpu_percent(0.1) > 20:
                    return process
        return None

    wait_for(busy).kill()


def test_a_worker_that_is_killed_costs_the_request_that_it_ran(shared):
    slow_pooling(shared, name="killed")
    with ThreadPoolExecutor(4) as clients:
        doomed = clients.submit(shared.infer, "killed", VAST)
        wait_for(lambda: shared.client.health().requests.in_progress == 1)
        others = [clients.submit(shared.infer, "killed", SMALL) for _ in range(3)]
        kill_the_busy_worker(shared)
        assert_error(doomed.result(), 503, "overloaded", "worker died during the run", "signal 9")
        assert [other.result().status_code for other in others] == [200] * 3
    assert [shared.http.get(path).status_code for path in PROBES] == [200] * 4


@pytest.fixture(scope="module")
def dividing(shared):
    """In so old an opset nothing stands between ONNX Runtime and the least integer over -1."""
    ports = [tensor(name, INT64, ["rows"]) for name in "aby"]
    graph = models.helper.make_graph([node("Div", ["a", "b"], ["y"])], "old", ports[:2], ports[2:])
    model = models.helper.make_model(graph, opset_imports=[models.helper.make_opsetid("", 9)], ir_version=8)
    shared.client.optimize(
        model.SerializeToString(), {"backends": ["CpuOrt"]}, samples=[{"a": [4], "b": [2]}], name="div"
    )


@pytest.mark.skipif(platform.machine() != "x86_64", reason="other CPUs do not trap")
def test_a_client_that_keeps_crashing_the_worker_takes_no_answer_from_the_others(shared, dividing):
    def ask(number):
        if number % 4:
            return output(shared.infer("div", {"a": [3 * number], "b": [3]})).tolist() == [number]
        assert_error(
            shared.infer("div", {"a": [-(2**63), 1], "b": [-1, 1]}),
            422,
            "invalid_input",
            "crashed",
            "signal 8",
        )
        return True

    with ThreadPoolExecutor(8) as clients:
        assert all(clients.map(ask, range(80)))
    trusted = {process.pid for process in shared.network_workers()}
    assert ask(0) and ask(1)
    assert trusted <= {process.pid for process in shared.network_workers()}
    assert shared.client.health().status == "ok"


def test_tiling_a_long_string_is_refused_before_it_is_copied(shared):
    inputs = [tensor("text", STRING, ["n"]), tensor("times", INT64, [1])]
    model = model_of([node("Tile", ["text", "times"], ["y"])], inputs, [tensor("y", STRING, ["m"])])
    small = {"text": np.array(["a"]), "times": [2]}
    shared.client.optimize(model.SerializeToString(), samples=[small], name="tile")
    assert shared.client.infer("tile", small).outputs["y"].tolist() == ["a", "a"]
    reply = shared.infer("tile", {"text": ["a" * 100_000], "times": [30_000]})
    assert_error(reply, 413, "too_large", "needs more memory")


@pytest.mark.parametrize("options", [{}, {"backends": ["CpuOrt"]}])
def test_a_loop_with_an_empty_body_stops_at_its_deadline(shared, options):
    carried = [tensor("go", BOOL, []), tensor("state", FLOAT, [])]
    body = models.helper.make_graph([], "body", [tensor("trip", INT64, []), *carried], carried)
    nodes = [node("Loop", ["trips", "yes", "seven"], ["y"], body=body)]
    ports = [tensor("trips", INT64, [])], [tensor("y", FLOAT, [])]
    model = model_of(nodes, *ports, yes=True, seven=np.float32(7)).SerializeToString()
    network = shared.client.optimize(model, options, samples=[{"trips": 2}]).network_id
    assert output(shared.infer(network, {"trips": 2})) == 7
    assert_error(shared.infer(network, {"trips": 2**62}, timeout_ms=100), 504, "deadline_exceeded", "ran")
    assert output(shared.infer(network, {"trips": 2}, timeout_ms=10_000)) == 7


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space of a running process")
def test_with_no_memory_to_map_the_float32_rerun_the_cache_entry_stays(launch):
    server = launch()
    weights = np.ones((2048, 2048), np.float32)
    model = models.dense_model(weights).SerializeToString()
    server.client.optimize(model, {"reduce_fp32_to_fp16": True}, name="large")
    overflowing = {"x": [[1e5] * len(weights)]}
    server.infer("iris", {"x": [[3.4e38] * 4]})  # So that the server has imported all that a rerun needs.
    server.infer("large", {"x": [[1] * len(weights)]}).raise_for_status()
    cached, process = server.files("cache"), psutil.Process(server.process.pid)
    unlimited = process.rlimit(psutil.RLIMIT_AS)
    process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + weights.nbytes * 3 // 4, unlimited[1]))
    assert_error(server.infer("large", overflowing), 503, "overloaded", "memory")
    process.rlimit(psutil.RLIMIT_AS, unlimited)
    assert (server.files("cache"), server.metric("cache_lookups_total", result="damaged")) == (cached, 0)
    assert output(server.infer("large", overflowing))[0, 0] == 1e5 * len(weights)
