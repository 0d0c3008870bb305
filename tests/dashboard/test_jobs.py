"""Builds and comparisons: what they show, and that nothing is published unasked."""

import re
from itertools import combinations

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.dashboard.pages import (
    IRIS,
    PHONE,
    choose,
    file,
    heading,
    hurried,
    names,
    press,
    region,
    stored,
    until,
)
from tests.service import models

pytestmark = pytest.mark.slow

SIDES = (("left", "right"), ("top", "bottom"))


@pytest.fixture
def visit(visit):
    return lambda *arguments, **keywords: hurried(visit(*arguments, **keywords))


def test_a_comparison_asks_before_it_publishes_and_goes_with_its_files(visit, server):
    before = names(server)
    page = visit("/#/upload")
    choose(page, file("old.onnx", models.dense(seed=5)))
    page.get_by_label("Name").fill("winner")
    page.get_by_label("Largest error").fill("0.002")
    press(page, "Compare precisions")
    result = region(page, "Which precision?")
    expect(result).to_contain_text("Largest error 0.002")
    expect(result.locator("tr", has_text="bf16").first).to_contain_text("Error over 0.002")
    assert names(server) == before

    budget = result.locator(".over-budget").bounding_box()["x"]
    assert result.locator(".point[data-winner]").bounding_box()["x"] < budget
    over = [point.bounding_box() for point in result.locator(".point[data-over]").all()]
    assert over
    assert all(box["x"] + box["width"] / 2 > budget for box in over)

    result.locator("tr[data-best] button").click()
    expect(page.get_by_role("dialog").get_by_label("Name")).to_have_value("winner")
    press(page.get_by_role("dialog"), "Cancel")

    press(page, "Remove old.onnx")
    choose(page, file("new.onnx", models.dense(seed=6)))
    expect(result).to_have_count(0)
    press(page, "Optimize")
    expect(page.get_by_role("heading", level=1)).to_have_text("winner:1")
    assert (
        server.client.network("winner").network_id
        == server.client.optimize(models.dense(seed=6), {"max_error": 0.002}).network_id
    )


def test_a_comparison_of_a_network_keeps_its_pins_and_publishes_any_row(visit, server):
    pins = {"pin_backends": {"gather": "CpuRef"}, "keep_fp32": ["gather"]}
    model = models.model_of(
        [models.node("Gather", ["w", "i"], ["x"], name="gather"), models.node("MatMul", ["x", "w"], ["y"])],
        [models.tensor("i", models.INT64, ["batch"])],
        [models.tensor("y", models.FLOAT, ["batch", 16])],
        w=np.random.default_rng(0).standard_normal((16, 16)).astype(np.float32),
    )
    server.client.optimize(model.SerializeToString(), pins, name="pinned")
    page = visit("/#/networks/pinned")
    expect(region(page, "Layers").locator("tr", has_text="CpuRef")).to_contain_text("It was pinned to CpuRef")
    press(page, "Compare precisions")
    press(page.get_by_role("dialog"), "Compare")
    page.get_by_role("button", name="Publish bf16", exact=True).wait_for()

    [worker] = server.workers()
    worker.suspend()
    try:
        press(page, "Publish bf16")
        press(page.get_by_role("dialog"), "Publish")
        until(page, lambda: server.client.health().builds.running)
        press(page.get_by_role("dialog"), "Cancel")
        expect(page.get_by_role("dialog")).to_have_count(0)
    finally:
        if worker.is_running():
            worker.resume()
    assert (server.client.health().builds.running, server.client.network("pinned").version) == (0, 1)

    press(page, "Publish bf16")
    press(page.get_by_role("dialog"), "Publish")
    expect(page.get_by_role("heading", level=1)).to_have_text("pinned:2")
    options = server.client.network("pinned").options
    assert (pins | {"reduce_fp32_to_bf16": True}).items() <= options.items()


def test_cancel_and_closing_the_tab_stop_the_work(visit, server):
    before = stored(server)
    page = visit("/#/upload")
    choose(page, file("slow.onnx", models.slow_to_build()))
    page.get_by_label("Name").fill("unwanted")
    for button in ("Optimize", "Compare precisions"):
        press(page, button)
        press(page, "Cancel")
        expect(page.get_by_text("Cancelled. Nothing was published.")).to_be_visible()
        assert not server.client.health().builds.running

    with page.expect_request("**/jobs/*"):
        press(page, "Compare precisions")
    page.evaluate("dispatchEvent(new PageTransitionEvent('pagehide'))")
    until(page, lambda: not server.client.health().builds.running)
    assert stored(server) == before


def test_a_failed_poll_does_not_fail_a_build(visit):
    page = visit("/#/upload", refusals=["net::ERR_", 502])
    page.route("**/jobs/*", lambda route: route.abort(), times=1)
    page.route("**/jobs/*", lambda route: route.fulfill(status=502, body="Bad Gateway"), times=1)
    choose(page, file("m.onnx", models.dense(seed=7)))
    page.get_by_label("Name").fill("polled")
    press(page, "Optimize")
    expect(page.get_by_role("heading", level=1)).to_have_text("polled:1")


def test_enter_asks_or_compares_again_and_only_the_published_row_is_kept(visit, server):
    before = stored(server)
    page = visit("/#/upload")
    dialog, result = page.get_by_role("dialog"), region(page, "Which precision?")
    choose(page, file("m.onnx", models.dense(seed=8)))
    page.get_by_label("Name").fill("entered")
    page.keyboard.press("Enter")
    expect(dialog).to_contain_text("publish as entered?")
    press(dialog, "Cancel")

    press(page, "Compare precisions")
    expect(result).to_contain_text("Largest error 0.01")
    page.get_by_label("Largest error").fill("0.03")
    page.keyboard.press("Enter")
    expect(result).to_contain_text("Largest error 0.03")
    assert stored(server) == before

    press(page, "Publish fp16")
    press(dialog, "Publish")
    expect(heading(page)).to_have_text("entered:1")
    assert stored(server) - before == {server.client.network("entered").network_id}


def test_back_from_the_winner_finds_the_comparison_and_a_networks_page_can_publish(visit, server):
    page = visit("/#/upload")
    choose(page, file("m.onnx", models.dense(seed=9)))
    page.get_by_label("Name").fill("later")
    press(page, "Compare precisions")
    press(page, "Keep the winner unnamed, and open it")
    region(page, "Layers").wait_for()
    page.go_back()
    expect(region(page, "Which precision?")).to_contain_text("Winner")
    expect(page.locator(".files .name")).to_have_text(["m.onnx"])
    expect(page.get_by_label("Name")).to_have_value("later")

    page.go_forward()
    press(page, "Publish…")
    page.get_by_role("dialog").get_by_label("Name").fill("named")
    page.keyboard.press("Enter")
    expect(heading(page)).to_have_text("named:1")
    assert page.url.endswith(server.client.network("named").network_id)


@pytest.mark.parametrize("reloads", [False, True])
@pytest.mark.parametrize(
    ("model", "outcome"),
    [(models.dense(seed=10), 'The build of "m.onnx" has finished'), (b"hi", 'The build of "m.onnx" failed')],
    ids=["succeeds", "fails"],
)
def test_a_builds_outcome_shows_after_its_page_was_left(visit, model, outcome, reloads):
    page, held = visit("/#/upload"), []
    page.route("**/jobs/*", lambda route: held.append(route), times=1)
    choose(page, file("m.onnx", model))
    press(page, "Optimize")
    until(page, lambda: held)
    page.get_by_role("link", name="Health").click()
    expect(heading(page)).to_have_text("Health")
    page.reload() if reloads else held[0].continue_()
    expect(page.get_by_role("status", name="Finished work")).to_contain_text(outcome)


def test_on_a_phone_the_charts_labels_stay_apart_and_what_fits_is_not_shaded(visit):
    page = visit("/#/upload", **PHONE)
    choose(page, IRIS)
    page.get_by_label("Least top-1 agreement").fill("0.9")
    press(page, "Compare precisions")
    plot = region(page, "Which precision?").locator(".plot")
    expect(plot.locator(".point-label").first).to_have_attribute("style", re.compile("translate"))

    def boxes(selector):
        return plot.locator(selector).evaluate_all("all => all.map(its => its.getBoundingClientRect())")

    [frame], labels = boxes(":scope"), boxes(".point-label:visible")
    assert len(labels) == plot.locator(".point").count() > 1
    for box in labels:
        assert frame["left"] <= box["left"] < box["right"] <= frame["right"]
        assert frame["top"] <= box["top"] < box["bottom"] <= frame["bottom"]
    for a, b in combinations(labels, 2):
        assert any(p[end] <= q[start] + 0.1 for p, q in ((a, b), (b, a)) for start, end in SIDES)

    [shade], fitting = boxes(".over-budget"), boxes(".point:not([data-over])")
    assert len(fitting) > 1
    assert all(box["left"] + box["width"] / 2 <= shade["left"] for box in fitting)
