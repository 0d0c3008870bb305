"""Names, versions and keys, and a page whose server or input changes under it."""

import json
import re
import signal

import numpy as np
import pytest
from onnx import TensorProto
from playwright.sync_api import expect

from service.client import Client
from tests.dashboard.pages import IRIS, figure, heading, press, region, run, stored, until
from tests.service import models

pytestmark = pytest.mark.slow


def test_names_and_versions_are_all_shown_and_a_refused_delete_changes_nothing(visit, server):
    client = server.client
    old = client.optimize(models.dense(seed=20), name="alpha")
    new = client.optimize(models.dense(seed=21), name="alpha")
    client.optimize(source="alpha", name="omega")
    page = visit("/#/networks", refusals=[409])
    expect(page.locator("tr", has=page.locator(".served"))).to_contain_text(["alpha:2servedomega:1"])

    page.goto(f"{server.url}/#/networks/alpha")
    expect(page.get_by_role("heading", level=1)).to_have_text("alpha:2, omega:1")
    expect(page.get_by_role("group", name="curl command")).to_contain_text('"alpha:2"')
    versions = region(page, "Versions of alpha").locator("tbody td:first-child")
    expect(versions).to_have_text(["alpha:2served", "alpha:1"])

    client.optimize(source="alpha", name="unseen")
    press(page, "Delete…")
    press(page.get_by_role("dialog"), "Delete")
    expect(page.get_by_role("alert")).to_contain_text("published as unseen:1")
    assert client.network(new.network_id).refs == ["alpha:2", "omega:1", "unseen:1"]
    press(page.get_by_role("dialog"), "Cancel")

    press(page, "Retire alpha:2")
    expect(page.get_by_role("dialog")).to_contain_text("then go to alpha:1")
    press(page.get_by_role("dialog"), "Retire")
    expect(page.get_by_role("heading", level=1)).to_have_text("omega:1, unseen:1")
    assert client.network("alpha").network_id == old.network_id

    press(page, "Delete…")
    press(page.get_by_role("dialog"), "Delete")
    expect(page.get_by_role("heading", level=1)).to_have_text("Networks")
    assert new.network_id not in {entry.network_id for entry in client.networks()}


def test_retiring_warns_of_the_last_version_even_if_the_other_went_meanwhile(visit, server):
    for seed in (22, 23):
        server.client.optimize(models.dense(seed=seed), name="pair")
    page = visit("/#/networks/pair")
    dialog = page.get_by_role("dialog")
    press(page, "Retire pair:2")
    expect(dialog).to_contain_text("then go to pair:1")
    server.client.delete("pair:1")
    press(dialog, "Retire")
    expect(dialog.get_by_role("alert")).to_contain_text("nothing was done")
    expect(dialog).to_contain_text("last version of pair")
    assert server.client.network("pair").version == 2

    press(dialog, "Cancel")
    press(page, "Retire pair:2")  # The page behind it still lists both.
    expect(dialog).to_contain_text("last version of pair")


def test_delete_says_where_requests_will_go_and_cannot_seem_to_be_cancelled(visit, server):
    old, new = (server.client.optimize(models.dense(seed=seed), name="going") for seed in (24, 25))
    page, held = visit("/#/networks/going"), []
    dialog = page.get_by_role("dialog")
    press(page, "Delete…")
    expect(dialog).to_contain_text("Requests for going then go to going:1")

    page.route(f"**/networks/{new.network_id}?*", lambda route: held.append(route))
    press(dialog, "Delete")
    until(page, lambda: held)
    expect(dialog.get_by_role("button", name="Cancel")).to_be_disabled()
    for _ in range(2):
        page.keyboard.press("Escape")
    expect(dialog).to_be_visible()
    held[0].continue_()
    expect(heading(page)).to_have_text("Networks")
    assert new.network_id not in stored(server)
    assert server.client.network("going").network_id == old.network_id


def test_two_files_of_one_model_stand_side_by_side_with_their_own_precisions(visit, server):
    def upload(kind, dtype):
        model = models.model_of(
            [
                models.node("Cast", ["only"], ["a"], to=kind),
                models.node("MatMul", ["a", "w"], ["y"], name="fc"),
            ],
            [models.tensor("only", models.FLOAT, ["batch", 4])],
            [models.tensor("y", kind, ["batch", 3])],
            w=models.dense_weights().astype(dtype),
        )
        return server.client.optimize(model.SerializeToString())

    upload(TensorProto.FLOAT, np.float32)
    half = upload(TensorProto.FLOAT16, np.float16)
    page = visit(f"/#/networks/{half.network_id}")
    page.get_by_role("link", name="Side by side").click()
    expect(figure(page, "Weights")).to_have_text(["24 B", "48 B"])
    expect(page.locator("h2 + .tags")).to_have_text(["fp16", "float32"])
    expect(figure(page, "Latency")).to_have_text([re.compile(r"[\d.]+\s[µm]s")] * 2)


def test_an_answer_goes_when_its_input_changes(visit, dense):
    page = visit("/#/networks/dense")
    run(page, "y")
    page.locator("textarea").fill("[[0, 0, 0, 0]]")
    expect(page.locator(".answer")).to_have_text("The answer appears here.")

    held = []
    page.route("**/infer", held.append, times=1)
    with page.expect_request("**/infer"):
        press(page, "Run")
    page.locator("textarea").fill("[[1, 1, 1, 1]]")
    held[0].continue_()
    expect(page.get_by_role("button", name="Run")).not_to_have_attribute("aria-disabled", "true")
    expect(page.locator(".answer")).to_have_text("The answer appears here.")


def test_errors_clear_when_the_server_comes_back(visit, dense):
    page = visit("/#/networks/dense", refusals=["net::ERR_"])
    page.locator("textarea").wait_for()
    for act, back in (
        (lambda: press(page, "Run"), "dense:1"),
        (lambda: page.get_by_role("link", name="Networks").click(), "Networks"),
    ):
        page.route("**/*", lambda route: route.abort())
        act()
        expect(page.get_by_role("alert")).to_contain_text("did not answer")
        expect(page.locator("#status")).to_have_text("Unreachable")
        page.unroute("**/*")
        expect(page.get_by_role("alert")).to_have_count(0)
        expect(page.get_by_role("heading", level=1)).to_have_text(back)


def test_an_inference_key_is_offered_no_more_than_it_may_do_and_a_hang_is_noticed(visit, own_server):
    locked = own_server(env={"NARROWCAST_API_KEYS": "full", "NARROWCAST_INFER_KEYS": "sesame"})
    with Client(locked.url, key="full") as client:
        client.optimize(IRIS[0], samples=IRIS[1], name="iris")
    page = visit("/#/networks/iris", at=locked, refusals=[401, "net::ERR_"])
    for key, outcome in (("wrong", "The key is not one of"), ("sesame", "Filled in from made-up values")):
        page.get_by_role("dialog").get_by_label("Key").fill(key)
        page.keyboard.press("Enter")
        expect(page.get_by_text(outcome)).to_be_visible()
    expect(page.locator("#status")).to_have_text("Healthy")
    assert len(run(page, "probabilities")[0]) == 3
    offered = page.locator("button:visible, a:visible").all_text_contents()
    assert "graph.dot" in offered
    assert not [text for text in offered if re.match("Upload|Compare|Delete|Retire|model.onnx", text)]
    page.evaluate("location.hash = '/upload'")
    expect(page.get_by_text("Uploading needs a full key")).to_be_visible()

    locked.process.send_signal(signal.SIGSTOP)
    expect(page.locator("#status")).to_have_text("Not answering", timeout=10_000)


def test_the_api_explorer_works_as_filled_in_under_a_path_prefix(visit, server):
    page = visit("/")
    prefix = f"{server.url}/team/narrowcast"
    strays = []

    def proxy(route):
        if route.request.url.startswith(prefix):
            route.continue_(url=route.request.url.replace(prefix, server.url))
        else:
            strays.append(route.request.url)
            route.abort()

    page.goto("about:blank")
    page.route("**/*", proxy)
    page.goto(f"{prefix}/")
    page.get_by_role("link", name="API").click()

    def execute(name, fill=lambda operation: None, method="POST"):
        operation = page.locator(f"[id$='-{name}'].opblock")
        operation.locator(".opblock-summary-control").click()
        press(operation, "Try it out")
        fill(operation)
        with page.expect_response(lambda reply: reply.request.method == method) as reply:
            press(operation, "Execute")
        return reply.value

    built = execute("optimize", lambda operation: operation.locator("[type=file]").set_input_files(IRIS[0]))
    assert built.status == 201, built.text()
    answer = json.loads(execute("infer").text())
    assert answer["outputs"]["probabilities"]["data"] == pytest.approx([1, 0, 0], abs=0.01)
    for name in ("get_network", "v2_metadata_version"):  # These have a name in their paths.
        assert execute(name, method="GET").status == 200
    deletion = page.locator("[id$='-delete_network'].opblock")
    deletion.locator(".opblock-summary-control").click()
    expect(deletion.get_by_placeholder("ref")).to_have_value("")
    assert strays == []
