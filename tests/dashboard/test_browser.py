import io
import json
import re
import subprocess

import numpy as np
import pytest
from numpy.testing import assert_allclose
from playwright.sync_api import expect

from tests.dashboard.models import HOSTILE_FILE, HOSTILE_OUTPUT, deep, hostile
from tests.dashboard.pages import IRIS, PHONE, cells, choose, figure, file, press, region, run, stored
from tests.engine.importers.tflite import files as tflite
from tests.service import models
from tests.service.harness import wait_for

pytestmark = pytest.mark.slow


def test_upload_see_the_layers_run_a_request_and_watch_the_counters(visit, own_server):
    fresh = own_server()
    health, page = visit("/", at=fresh), visit("/", at=fresh)
    requests = health.get_by_role("group", name="Requests a second")
    expect(requests).to_contain_text("0 in the last minute")
    for backend in fresh.client.backends():
        expect(region(health, "Backends")).to_contain_text(backend.reason or backend.device, ignore_case=True)

    page.get_by_role("link", name="Upload a model").click()
    choose(page, IRIS)
    page.get_by_role("checkbox", name="bf16").check()
    page.get_by_label("Name").fill("iris")
    press(page, "Optimize")
    expect(page.get_by_role("heading", level=1)).to_have_text("iris:1")

    network = fresh.client.network("iris")
    assert (network.options["reduce_fp32_to_bf16"], network.accuracy.samples) == (True, "uploaded")
    expect(region(page, "Layers").locator("tbody button")).to_have_text(
        [layer.name for layer in network.layers]
    )
    expect(page.locator('.cell[data-dtype="bfloat16"]:not(.converter)')).to_have_text(["FullyConnected"] * 3)
    expect(figure(page, "Weights")).to_have_text(f"{network.summary.weight_bytes_after / 1000:.3g} kB")

    inputs = page.get_by_role("textbox", name="measurements")
    assert_allclose(json.loads(inputs.input_value()), np.load(IRIS[1]), rtol=1e-6)
    inputs.fill(json.dumps(models.ROW))
    assert_allclose(run(page, "probabilities"), [[1, 0, 0]], atol=0.01)  # A setosa.
    expect(requests).to_contain_text("1 in the last minute")
    expect(figure(health, "Median latency")).to_contain_text("s")
    expect(region(health, "Loaded networks")).to_contain_text("iris:1")
    expect(region(health, "Requests").locator('path[data-tone="main"]')).to_have_attribute(
        "d", re.compile("^M")
    )


def test_fp16_with_bf16_is_refused_in_the_forms_words(visit, server, tmp_path):
    (tmp_path / "large.onnx").write_bytes(bytes(50 * 2**20))
    before = stored(server)
    page = visit("/#/upload", refusals=[422])
    choose(page, tmp_path / "large.onnx")  # The refusal comes while this is still being sent.
    page.get_by_role("checkbox", name="fp16").check()
    page.get_by_role("checkbox", name="bf16").check()
    press(page, "Optimize")
    expect(page.get_by_role("alert")).to_contain_text("“fp16” and “bf16” cannot both")
    assert stored(server) == before


def test_a_dropped_file_that_is_no_model_fails_its_job(visit):
    page = visit("/#/upload")
    drop = page.evaluate_handle(
        "() => { const d = new DataTransfer(); d.items.add(new File(['hi'], 'a.onnx')); return d; }"
    )
    page.get_by_text("Drop a model").dispatch_event("drop", {"dataTransfer": drop})
    press(page, "Optimize")
    expect(page.get_by_role("alert")).to_contain_text("invalid_model")


def test_hostile_names_stay_text_in_the_page_and_in_curl(visit, tmp_path):
    page = visit("/#/upload", refusals=[422])
    choose(page, file(HOSTILE_FILE, hostile()))
    expect(page.get_by_role("listitem")).to_contain_text(
        "<img src=x onerror=alert(1)>\"'[bold]\\u001b[31m.onnx"
    )
    press(page, "Optimize")
    cells(page).last.click()
    expect(region(page, "Layer details")).to_contain_text("layer<img src=x onerror=alert(1)>")
    page.locator("textarea").fill("[[1]]")
    press(page, "Run")
    expect(page.get_by_role("alert")).to_contain_text("in<img src=x")
    page.locator("textarea").fill(json.dumps(models.ROW))
    press(page, "Run")
    expect(page.locator(".answer")).to_contain_text("out<img src=x")
    assert page.locator("main img").count() == 0
    assert not re.search("[\x1b\x9b\u202e]", page.locator("main").text_content())

    command = page.get_by_role("group", name="curl command").text_content()
    assert re.fullmatch("[ -~\n]*", command)
    reply = subprocess.run(["sh", "-c", command], cwd=tmp_path, capture_output=True, check=True).stdout
    assert_allclose(json.loads(reply)["outputs"][HOSTILE_OUTPUT]["data"], models.dense_answer()[0], rtol=1e-5)
    assert list(tmp_path.iterdir()) == []


def test_a_thousand_layers_can_be_searched_walked_and_timed_until_an_input_changes(visit, server):
    network = server.client.optimize(deep(), {"reduce_fp32_to_bf16": True, "keep_fp32": ["/block.17/*"]})
    page = visit(f"/#/networks/{network.network_id}", viewport={"width": 1280, "height": 800})
    expect(cells(page)).to_have_count(len(network.layers))
    assert len(network.layers) > 1000
    assert page.locator(".map").bounding_box()["height"] < 800
    assert cells(page).first.bounding_box()["width"] >= 12

    page.locator(".map").focus()
    for key in ("End", "ArrowLeft"):
        page.keyboard.press(key)
    expect(region(page, "Layer details")).to_contain_text(network.layers[-2].name)
    last = page.locator("[aria-selected]").bounding_box()
    page.keyboard.press("ArrowUp")
    assert page.locator("[aria-selected]").bounding_box()["x"] == last["x"]
    expect(region(page, "Layer details")).not_to_contain_text(network.layers[-2].name)
    page.keyboard.press("Escape")

    page.get_by_label("Search layers").fill("BLOCK.17/ fullyconnected")
    rows = region(page, "Layers").locator("tbody tr")
    expect(rows).to_contain_text(['“Keep in float32” has "/block.17/*"'])
    assert (rows.count(), page.locator(".cell:not(.dimmed)").count()) == (1, 1)

    press(page, "Time")
    expect(rows.locator('[data-label="Time"]')).to_have_text(re.compile(r"[\d.]+\s[µm]s"))
    expect(region(page, "Layer details")).to_contain_text("Time by operator")

    page.locator("textarea").fill(json.dumps([[0] * 16]))
    expect(rows.locator('[data-label="Time"]')).to_have_count(0)
    expect(region(page, "Layer details")).not_to_contain_text("Time by operator")
    expect(page.locator(".map")).to_have_attribute("data-colour", "dtype")


def test_the_layers_inside_a_loop_stand_under_it(visit, server):
    network = server.client.optimize(models.unbounded(), samples={"steps": 3, "size": [2]})
    inner = [layer for layer in network.layers if layer.parent]
    page = visit(f"/#/networks/{network.network_id}")
    expect(page.locator(".nested button")).to_have_text([layer.name for layer in inner])
    page.locator(".nested button").first.click()
    expect(region(page, "Layer details")).to_contain_text(f"body of {inner[0].parent}")


def test_two_networks_side_by_side(visit, server, dense):
    other = server.client.optimize(source="dense", options={})
    page = visit(f"/#/networks/dense/beside/{other.network_id}")
    expect(figure(page, "Weights")).to_have_text(["24 B", "48 B"])
    expect(figure(page, "Latency")).to_have_text([re.compile(r"[\d.]+\s[µm]s")] * 2)
    differences = region(page, "Layers that differ").locator("tbody tr")
    expect(differences).to_have_text([re.compile(r"fcFullyConnected\w+bfloat16\w+float32")])


def test_a_float_file_and_its_quantized_one_each_get_their_own_input(visit, server):
    def upload(name, dtype, width=7, **grid):
        model = tflite.Model()
        given = model.input(np.zeros((1, width), dtype), name=name, **grid)
        real = model.op("DEQUANTIZE", given) if grid else given
        return server.client.optimize(
            bytes(model.returns(model.op("TANH", real))), samples=model.feed if grid else ()
        )

    unrelated = upload("pixels", np.float32, width=9)
    real, quantized = upload("pixels", np.float32), upload("bytes", np.int8, scale=0.5, zero_point=-3)
    page = visit(f"/#/networks/{unrelated.network_id}")
    page.locator("textarea").wait_for()
    expect(page.get_by_role("link", name="Side by side")).to_have_count(0)

    sent = {}
    page.on("request", lambda its: its.url.endswith("/infer") and sent.update(its.post_data_json["inputs"]))
    page.goto(f"{server.url}/#/networks/{real.network_id}")
    page.get_by_role("link", name="Side by side").click()
    expect(figure(page, "Latency")).to_have_text([re.compile(r"[\d.]+\s[µm]s")] * 2)
    assert page.url.endswith(quantized.network_id)
    assert sent == {"bytes": [[0] * 7], "pixels": [[1.5] * 7]}


def test_numpy_files_are_read_exactly(visit, server):
    server.client.optimize(models.echo(), name="echo")
    feed = models.echo_feed() | {"f32": np.array([0.1, -3e38, 1 / 3], ">f4")}
    feed["größe"] = feed["größe"].astype(str)
    np.savez_compressed(content := io.BytesIO(), **feed)
    page = visit("/#/networks/echo")
    page.get_by_label("Request file").set_input_files(file("all.npz", content.getvalue()))
    expect(page.get_by_text("Filled in from all.npz")).to_be_visible()
    press(page, "Run")
    del feed["u8"]
    for name, sent in feed.items():
        shown = json.loads(page.get_by_role("group", name=f"{name}_out", exact=True).text_content())
        assert np.array(shown, sent.dtype).tolist() == sent.tolist()


def test_a_column_major_file_keeps_its_rows_and_a_cut_one_is_refused(visit, dense):
    np.save(content := io.BytesIO(), rows := np.asfortranarray(np.arange(12.0).reshape(3, 4)))
    page = visit("/#/networks/dense", refusals=[422])
    page.get_by_label("Request file").set_input_files(file("x.npy", content.getvalue()))
    expect(page.locator("textarea")).to_have_value(json.dumps(rows.astype(int).tolist()))
    page.get_by_label("Request file").set_input_files(file("x.npy", content.getvalue()[:-1]))
    expect(page.get_by_role("alert")).to_contain_text("not a readable NumPy file")


def test_no_view_is_wider_than_a_phone(visit, dense):
    page = visit("/", **PHONE)
    views = {
        "/networks": "tbody",
        "/upload": ".drop",
        "/networks/dense": "textarea",
        "/networks/dense/beside/dense": ".map",
        "/": ".tile",
    }
    for path, ready in views.items():
        page.evaluate("path => location.hash = path", path)
        page.locator(ready).first.wait_for()
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["viewport"]["width"], path


def test_the_theme_follows_the_system_until_it_is_switched(visit):
    page = visit("/", color_scheme="dark")

    def brightness():
        return int(
            re.search(r"\d+", page.evaluate("getComputedStyle(document.documentElement).backgroundColor"))[0]
        )

    assert brightness() < 50
    press(page, "Switch between light and dark")
    page.reload()
    wait_for(lambda: brightness() > 200)
