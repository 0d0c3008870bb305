import re
import shutil
import subprocess

import pytest

from tests.service import models
from tests.service.harness import assert_error, wait_for

X = {"x": models.ROW}


def test_backends_say_why_they_are_unavailable(server):
    backends = {backend.id: backend for backend in server.client.backends()}
    assert backends["CpuRef"].available
    assert all(backend.available or backend.reason for backend in backends.values())


def test_health_and_metrics_follow_the_traffic(launch, stock):
    server = launch()
    for inputs in (X, X, X, {}):
        server.infer("iris", inputs)
    health = server.client.health()
    assert (health.status, health.requests.total, health.requests.errors) == ("ok", 4, {"invalid_input": 1})
    minute = health.inference.last_minute
    assert (minute.requests, minute.errors) == (4, 1)
    assert 0 < minute.p50_ms <= minute.p99_ms
    assert [(network.refs, network.requests, network.errors) for network in health.loaded] == [
        (["iris:1"], 4, 1)
    ]
    assert (health.store.networks, health.cache.entries, health.cache.hits) == (len(stock), len(stock), 1)
    wait_for(lambda: sum(second.requests for second in server.client.health().inference.history) == 4)

    assert server.metric("requests_total", route="/infer", outcome="ok") == 3
    for histogram in ("queue_duration_seconds", "compute_duration_seconds", "batch_size"):
        assert server.metric(f"{histogram}_count") == 3
    lowered = [layer for layer in stock["iris"].layers if layer.dtype == "bfloat16"]
    assert server.metric("layers", backend=lowered[0].backend, dtype="bfloat16") == len(lowered)
    assert server.metric("network_memory_bytes") == health.memory.networks_bytes > 0


def test_a_probe_may_use_head(server):
    reply = server.http.head("/health/ready")
    assert (reply.status_code, reply.content) == (200, b"")


def test_no_label_comes_from_a_client(server):
    for path in ("/networks/zzz", "/zzz", "/v2/models/zzz/versions/zzz", "/jobs/zzz", "/static/docs/zzz"):
        assert_error(server.http.get(path), 404, "not_found")
    server.http.post("/v2/models/zzz/infer")
    text = server.http.get("/metrics").text
    assert "zzz" not in text
    assert 'route="/networks/{ref}"' in text
    assert all(line.startswith(("# ", "narrowcast_")) for line in text.splitlines())


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not on PATH")
def test_metrics_pass_promtool(server):
    server.infer("iris", X)
    checked = subprocess.run(
        ["promtool", "check", "metrics"], input=server.http.get("/metrics").content, capture_output=True
    )
    assert checked.returncode == 0, checked.stderr


def test_a_request_is_logged_under_the_id_in_its_reply(server, stock):
    request_id = server.infer("dense", {}).headers["x-request-id"]
    (line,) = wait_for(
        lambda: [line for line in server.log() if line.get("request_id") == request_id and "status" in line]
    )
    assert (line["path"], line["status"], line["code"]) == ("/infer", 422, "invalid_input")
    assert line["network_id"] == stock["dense"].network_id
    assert all("request_id" in line for line in server.log() if line["message"].startswith("built network"))


@pytest.mark.parametrize(
    ("method", "path", "allowed"), [("GET", "/infer", "POST"), ("PUT", "/networks/a", "DELETE, GET")]
)
def test_a_wrong_method_gets_the_error_shape(server, method, path, allowed):
    reply = server.http.request(method, path)
    assert_error(reply, 405, "malformed_request", allowed)
    assert reply.headers["allow"] == allowed


def test_the_api_explorer_needs_no_other_host(server):
    page = server.http.get("/docs").text
    assert "//" not in page
    assets = re.findall(r'(?:src|href)="([^"]+)"', page)
    assert [server.http.get(asset).status_code for asset in assets] == [200] * 3
