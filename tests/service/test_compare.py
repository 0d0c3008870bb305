import json

import httpx2
import numpy as np
import pytest

from service.client import ClientError
from tests.service import models
from tests.service.harness import assert_error, wait_for
from tests.service.models import FLOAT, node, tensor

ASYNC = {"prefer": "respond-async"}
RANDOM = np.random.default_rng(0)
SAMPLES = [RANDOM.standard_normal((8, 64)).astype(np.float32) for _ in range(2)]
FIRST, SECOND = RANDOM.standard_normal((2, 64, 64)).astype(np.float32)
TWO_LAYERS = models.model_of(
    [
        node("MatMul", ["x", "first"], ["a"], name="first"),
        node("Tanh", ["a"], ["b"], name="tanh"),
        node("MatMul", ["b", "second"], ["y"], name="second"),
    ],
    [tensor("x", FLOAT, ["batch", 64])],
    [tensor("y", FLOAT, ["batch", 64])],
    first=FIRST / 8,
    second=SECOND,
).SerializeToString()


def start(server, path, model, headers=ASYNC, **texts):
    parts = [(part, (None, text)) for part, text in texts.items()]
    return server.http.post(path, files=[*parts, ("model", ("m.onnx", model))], headers=headers)


def kept(server):
    return server.files("store/networks"), server.files("store/names"), server.files("cache")


def test_the_winner_is_an_ordinary_network_and_the_losers_leave_nothing(launch):
    server, stages = launch(), []
    before = {entry.network_id for entry in server.client.networks()}
    found = server.client.compare(
        TWO_LAYERS,
        {"max_error": 0.002},
        samples=SAMPLES,
        goal="memory",
        seconds=0,
        name="winner",
        progress=lambda stage, fraction: stage == "upload" or stages.append((fraction, stage)),
    )
    winner, by_label = found.winner, {its.label: its for its in found.candidates}
    assert [by_label[label].fits for label in ("float32", "fp16", "bf16", "int8")] == [
        True,
        True,
        False,
        False,
    ]
    assert (found.best, winner.refs, winner.summary.precision) == ("fp16", ["winner:1"], "fp16")
    for candidate in found.candidates:
        assert candidate.speedup == pytest.approx(found.baseline.latency_ms / candidate.latency_ms, rel=0.05)
    assert (winner.speed.latency_ms, winner.speed.baseline_ms) == (
        by_label["fp16"].latency_ms,
        found.baseline.latency_ms,
    )
    assert [fraction for fraction, _ in stages] == sorted(fraction for fraction, _ in stages)
    assert any(stage.startswith("build ") for _, stage in stages)

    answer = server.client.infer("winner", {"x": SAMPLES[0]}).outputs["y"]
    assert 0 < models.relative_error(answer, np.tanh(SAMPLES[0] @ FIRST / 8) @ SECOND) < 0.002
    again = server.client.optimize(TWO_LAYERS, winner.options, samples=SAMPLES)
    assert (again.network_id, again.cached, again.speed) == (winner.network_id, True, winner.speed)
    assert {entry.network_id for entry in server.client.networks()} - before == {winner.network_id}
    assert (len(list((server.data_dir / "cache").iterdir())), server.files("tmp")) == (len(before) + 1, [])


def test_a_comparison_that_stores_nothing_still_describes_its_winner(server):
    before = {entry.network_id for entry in server.client.networks()}
    winner = start(server, "/compare", models.dense(seed=77), None, store="False", seconds="0").json()[
        "winner"
    ]
    assert {entry.network_id for entry in server.client.networks()} == before
    assert server.traces_of(winner["network_id"]) == []
    assert server.client.optimize(models.dense(seed=77), winner["options"]).network_id == winner["network_id"]


def test_a_mixture_wins_a_budget_that_int8_just_misses(server):
    random = np.random.default_rng(1)
    weights = random.standard_normal((4, 128, 128)).astype(np.float32)
    model = models.model_of(
        [node("MatMul", [f"x{index}", f"w{index}"], [f"x{index + 1}"]) for index in range(4)]
        + [node("Identity", ["x4"], ["embedding"])],
        *([tensor(name, FLOAT, ["batch", 128])] for name in ("x0", "embedding")),
        **{f"w{index}": its for index, its in enumerate(weights)},
    )
    seen, unseen = random.standard_normal((2, 64, 128)).astype(np.float32)
    whole = server.client.optimize(model.SerializeToString(), {"reduce_fp32_to_int8": True}, samples=seen)
    hybrid = server.client.optimize(model.SerializeToString(), {"hybrid_int8": True}, samples=seen)
    budget = 0.8 * min(whole.accuracy.relative_error, hybrid.accuracy.relative_error)
    found = server.client.compare(
        options={"max_error": budget}, source=whole.network_id, goal="memory", seconds=0
    )
    dtypes = {layer.weight_dtype for layer in found.winner.layers if layer.weight_dtype}
    assert found.best.endswith("mixture")
    assert dtypes in ({"int8", "float16"}, {"int8", "bfloat16"})
    answer = server.client.infer(found.winner.network_id, {"x0": unseen}).outputs["embedding"]
    assert models.relative_error(answer, np.linalg.multi_dot([unseen, *weights])) < 1.1 * budget


def test_a_limit_that_cannot_be_measured_is_refused(server):
    model = models.model_of([node("Tanh", ["x"], ["y"])], *([tensor(its, FLOAT, ["n", 4])] for its in "xy"))
    with pytest.raises(ClientError, match="no output holds class scores"):
        server.client.compare(model.SerializeToString(), {"min_top1_agreement": 0.99})


def test_a_comparison_from_a_source_keeps_its_pins(server):
    pins = {"pin_backends": {"tanh": "CpuRef"}, "keep_fp32": ["first"]}
    source = server.client.optimize(TWO_LAYERS, {"reduce_fp32_to_bf16": True, **pins}, samples=SAMPLES[0])
    found = server.client.compare(source=source.network_id, goal="memory", seconds=0)
    assert all(pins.items() <= candidate.options.items() for candidate in found.candidates)
    layers = {layer.name: layer for layer in found.winner.layers}
    assert (layers["tanh"].backend, layers["first"].weight_dtype) == ("CpuRef", "float32")
    assert layers["second"].weight_dtype != "float32"
    assert (found.winner.name, found.winner.accuracy.samples) == (None, "uploaded")

    again = server.client.compare(source=source.network_id, goal="memory", seconds=0)
    [timed] = [its.latency_ms for its in again.candidates if its.label == again.best]
    assert (again.winner.cached, server.client.network(found.winner.network_id).speed.latency_ms) == (
        True,
        timed,
    )


@pytest.mark.parametrize(
    ("texts", "mention"),
    [
        ({"goal": "speed"}, '"latency" or "memory"'),
        ({"store": "never"}, "true or false"),
        ({"store": "false", "name": "lost"}, "not stored cannot have"),
        ({"seconds": "nan"}, "from 0 to"),
        ({"seconds": "1e9"}, "from 0 to"),
        ({"options": json.dumps({"reduce_fp32_to_fp16": True})}, "tries each precision itself"),
    ],
)
def test_a_wrong_question_is_refused_before_any_build(server, texts, mention):
    assert_error(start(server, "/compare", models.dense(), **texts), 422, "invalid_options", mention)


def test_a_broken_model_ends_the_comparison_in_its_own_words(server):
    assert_error(start(server, "/compare", b"\x00" * 99, headers={}), 422, "invalid_model")


def test_every_network_has_its_speed_wherever_it_is_shown(server, stock):
    speed = stock["wide"].speed
    assert speed.speedup == pytest.approx(speed.baseline_ms / speed.latency_ms, rel=0.02)
    server.client.infer("wide", {"x": np.ones((1, 1024))})
    assert server.client.network("wide").speed == speed
    assert [its.speed for its in server.client.networks() if "wide:1" in its.refs] == [speed]


def test_cancelling_stops_the_process_and_publishes_nothing_from_any_server(launch):
    server, other = launch(), launch()
    before = kept(server)
    for path, asked in (("/optimize", other), ("/compare", server)):
        job_id = start(server, path, models.slow_to_build(), name="unwanted").json()["job_id"]
        [build] = wait_for(server.builds)
        job = asked.client.cancel(job_id)
        assert (job.status, job.code, job.network) == ("failed", "cancelled", None)
        wait_for(lambda build=build: not server.files("tmp") and build not in server.builds(), 5)
        assert not build.is_running() or build.status() == "zombie"
        wait_for(lambda job_id=job_id: other.client.job(job_id).code == "cancelled")
        assert server.client.cancel(job_id).code == "cancelled"
    assert kept(server) == before
    assert_error(server.http.delete("/jobs/" + "0" * 32), 404, "not_found")


def test_cancelling_spares_a_build_that_another_request_waits_for(launch):
    server = launch()
    server.client.optimize(models.dense(70))
    [worker] = server.workers()
    worker.suspend()
    jobs = [start(server, "/optimize", models.dense(71), name=name).json()["job_id"] for name in ("a", "b")]
    wait_for(lambda: all(server.client.job(job).stage == "start" for job in jobs))
    assert server.client.cancel(jobs[0]).code == "cancelled"
    worker.resume()
    assert wait_for(lambda: server.client.job(jobs[1]).network).refs == ["b:1"]
    assert server.client.cancel(jobs[1]).status == "succeeded"
    with pytest.raises(ClientError, match="no network"):
        server.client.network("a")


def test_a_comparison_leaves_nothing_when_its_client_or_its_server_dies(launch):
    server = launch()
    before = kept(server)
    form = httpx2.Request(
        "POST", server.url, files={"model": TWO_LAYERS}, data={"seconds": "100", "name": "x"}
    )
    body = form.read()
    with server.connect(
        "POST /compare", content_type=form.headers["content-type"], content_length=len(body)
    ) as client:
        client.sendall(body)
        wait_for(server.builds)
    wait_for(lambda: not server.files("tmp") and not server.client.health().builds.running)

    job_id = start(server, "/compare", TWO_LAYERS, seconds="100").json()["job_id"]
    wait_for(lambda: server.client.job(job_id).stage == "timing")
    assert server.infer("dense", {"x": models.ROW}).status_code == 200
    server.stop()
    restarted = launch()
    wait_for(lambda: not restarted.files("tmp"))
    assert kept(restarted) == before
