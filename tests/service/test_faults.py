"""The models and folders in tests/faults each once got a wrong answer with status 200, or ended the server."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tests.service.harness import output

FOLDER = Path(__file__).parents[1] / "faults"
CASES = {path.stem: json.loads(path.read_text()) for path in sorted(FOLDER.glob("*.json"))}
WITH_SAMPLES = [path.stem for path in sorted(FOLDER.glob("*.npz"))]
FATAL = [name for name, case in CASES.items() if "expected" not in case["requests"][0]]
FOLDERS = [name for name in CASES if (FOLDER / name).is_dir()]
CLIENTS = 16


def build(server, name):
    [model] = [path for path in FOLDER.glob(f"{name}*") if path.suffix in ("", ".onnx", ".tflite")]
    samples = [FOLDER / f"{name}.npz"] * (name in WITH_SAMPLES)
    return server.client.optimize(model, CASES[name]["options"], samples=samples)


def answer(server, network, request):
    actual = output(server.infer(network.network_id, request["inputs"]), network.outputs[0].name)
    assert actual.shape == np.shape(request["expected"])
    return actual, np.array(request["expected"])


def answer_of(server, name):
    network = build(server, name)
    return (*answer(server, network, CASES[name]["requests"][0]), network.accuracy)


def errors(actual, expected, axis=None):
    return np.linalg.norm(actual - expected, axis=axis) / np.linalg.norm(expected, axis=axis)


@pytest.mark.parametrize("name", sorted(CASES.keys() - {*WITH_SAMPLES, *FATAL, *FOLDERS}))
def test_each_answer_is_right_alone_and_from_many_clients_at_once(server, name):
    network, case = build(server, name), CASES[name]

    def error(request):
        return errors(*answer(server, network, request))

    found = list(map(error, case["requests"]))
    with ThreadPoolExecutor(CLIENTS) as clients:
        found += clients.map(error, case["requests"] * 4 * CLIENTS)
    assert np.max(found) <= (0.15 if case["options"].get("hybrid_int8") else 0.001)


def test_scores_with_an_offset_keep_their_class_but_for_close_calls(server):
    actual, expected, _ = answer_of(server, "offset-logits")
    leads = expected.max(1) - expected[np.arange(len(actual)), actual.argmax(1)]
    assert (leads <= 0.15 * (expected.max(1) - expected.mean(1))).all()
    assert np.mean(leads == 0) > 0.9


def test_a_small_column_is_within_the_budget(server):
    actual, expected, _ = answer_of(server, "small-column")
    assert errors(actual, expected, axis=0).max() <= 0.01


def test_quiet_samples_are_within_the_budget(server):
    actual, expected, accuracy = answer_of(server, "loud-samples-hide-the-rest")
    each = errors(actual.reshape(len(actual), -1), expected.reshape(len(actual), -1), axis=1)
    assert np.median(each) <= 0.15
    assert each.max() <= 0.45
    assert accuracy.outputs["y"].worst_example_error >= np.median(each)


def test_a_budget_that_only_held_out_examples_break_is_met(server):
    actual, expected, accuracy = answer_of(server, "held-out-over-budget")
    assert max(errors(actual, expected), accuracy.relative_error) <= 0.02


def test_a_weak_image_keeps_its_answer_in_int8(server):
    network = build(server, "dim-image")
    assert "int8" in network.summary.weight_bytes_by_dtype
    assert errors(*answer(server, network, CASES["dim-image"]["requests"][0])) <= 0.2


@pytest.mark.parametrize("name", FOLDERS)
def test_a_folder_is_read_as_its_maker_reads_it(server, name):
    model = build(server, name).network_id
    for request in CASES[name]["requests"]:
        reply = server.http.post(request["route"], json=request["body"] | {"model": model})
        assert reply.status_code == 200, reply.text
        if "rerank" in request["route"]:
            assert [result["index"] for result in reply.json()["results"]] == request["expected"]
            continue
        vectors = np.array([item["embedding"] for item in reply.json()["data"]])
        assert vectors.shape == np.shape(request["expected"])
        assert errors(vectors, np.array(request["expected"]), axis=1).max() <= 0.001


@pytest.mark.parametrize("backends", [None, ["CpuOrt"]])
@pytest.mark.parametrize("name", FATAL)
def test_a_request_that_crashed_onnx_runtime_is_answered_or_refused_without_a_crash(server, name, backends):
    options = CASES[name]["options"] | ({"backends": backends} if backends else {})
    network = server.client.optimize(FOLDER / f"{name}.onnx", options)
    lost = server.metric("workers_lost_total")
    reply = server.infer(network.network_id, CASES[name]["requests"][0]["inputs"])
    assert server.metric("workers_lost_total") == lost
    if reply.status_code == 422:
        assert "empty" in reply.json()["error"]
    elif name == "least-integer-by-minus-one":
        assert output(reply).tolist() == [-(2**63)]
    else:
        shapes = [tensor["shape"] for tensor in reply.json()["outputs"].values()]
        assert {"scan-no-trips": [2, 0, 4], "lstm-no-batch": [2, 1, 0, 16]}[name] in shapes
