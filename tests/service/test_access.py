import re
import shutil

import pytest

from service.http.app import create_api
from tests.service import models
from tests.service.harness import Server, assert_error, read_reply, wait_for

KEYS = {"NARROWCAST_API_KEYS": "s3cret-old, s3cret-full", "NARROWCAST_INFER_KEYS": "s3cret-infer"}
OPEN = {"GET /health/live", "GET /health/ready", "GET /v2/health/live", "GET /v2/health/ready"}
FULL_ONLY = {
    "POST /optimize",
    "POST /compare",
    "POST /folders/choice",
    "POST /networks/{ref}/publish",
    "DELETE /jobs/{job_id}",
    "GET /networks/{ref}/samples/{index}",
    "DELETE /networks/{ref}",
    "GET /networks/{ref}/model.onnx",
    "GET /networks/{ref}/samples.zip",
    "POST /v2/repository/models/{name}/load",
    "POST /v2/repository/models/{name}/unload",
}


@pytest.fixture(scope="module")
def locked(stock_folder, tmp_path_factory):
    server = Server(shutil.copytree(stock_folder, tmp_path_factory.mktemp("locked") / "data"), env=KEYS)
    yield server
    server.stop()


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def test_each_route_needs_the_key_that_it_should(locked):
    statuses = {}
    for path, operations in create_api().openapi()["paths"].items():
        for method in map(str.upper, operations):
            url = re.sub("{.*?}", "1", path)
            replies = [
                locked.http.request(method, url, headers=headers)
                for headers in ({}, bearer("s3cret"), bearer("s3cret-infer"), bearer("s3cret-full"))
            ]
            statuses[f"{method} {path}"] = [
                reply.status_code if reply.status_code in (401, 403) else 0 for reply in replies
            ]
    assert set(statuses) > OPEN | FULL_ONLY
    for route, got in statuses.items():
        assert got == ([0] * 4 if route in OPEN else [401, 401, 403 * (route in FULL_ONLY), 0]), route


def test_pages_need_no_key(locked):
    for path in ("/", "/docs", "/openapi.json", "/static/docs/swagger-ui.css"):
        assert locked.http.get(path, follow_redirects=True).status_code == 200


@pytest.mark.parametrize("path", ["model.onnx", "model%2Eonnx", "model.onnx%0A", "model.onnx?a=/graph.dot"])
def test_no_spelling_of_the_path_gives_weights_to_an_inference_key(locked, path):
    assert_error(locked.http.get(f"/networks/dense/{path}", headers=bearer("s3cret-infer")), 403, "forbidden")


def test_a_network_may_be_named_like_a_download(locked):
    locked.optimize(source="dense", name="model.onnx", headers=bearer("s3cret-full"))
    assert locked.http.get("/networks/model.onnx", headers=bearer("s3cret-infer")).status_code == 200


def test_a_key_is_checked_before_the_body_and_never_logged(locked):
    with locked.connect(
        "POST /optimize", content_length=10**9, authorization="Bearer s3cret-typo", x_request_id="mine"
    ) as connection:
        reply = read_reply(connection)
    assert_error(reply, 401, "unauthorized")
    assert reply.headers["www-authenticate"] == "Bearer"
    assert (
        locked.optimize(models.dense(), headers=bearer("s3cret-old") | {"x-request-id": "last"}).status_code
        == 200
    )
    wait_for(lambda: {"mine", "last"} <= {line.get("request_id") for line in locked.log()})
    assert "s3cret" not in locked.log_path.read_text() + reply.text


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"origin": "https://elsewhere.example"}, 403),
        ({"origin": "null"}, 403),
        ({"origin": "http://localhost:1", "host": "localhost:2", "sec-fetch-site": "same-site"}, 403),
        ({"origin": "http://localhost:2", "host": "localhost:2"}, 200),
        ({"origin": "https://proxy.example", "sec-fetch-site": "same-origin"}, 200),
        ({"host": "rebound.example"}, 403),
        ({"host": "localhost.rebound.example:80"}, 403),
        ({"host": "[::1]:8000"}, 200),
    ],
)
def test_without_keys_other_sites_are_refused(server, headers, status):
    assert server.http.post("/v2/repository/index", headers=headers).status_code == status


def test_with_keys_any_host_name_will_do(locked):
    assert (
        locked.http.get("/networks", headers=bearer("s3cret-infer") | {"host": "ml.example"}).status_code
        == 200
    )
