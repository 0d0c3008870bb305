"""What release 0.1 stored opens whole. See stores/README.md."""

import asyncio
import json
import shutil

import pytest

from engine import Options
from service.builds.jobs import Jobs
from service.catalog.registry import Registry
from service.storage.objects import FolderObjects
from service.storage.records import network_id
from service.storage.store import Store
from tests.service import models
from tests.service.harness import KEPT_STORE, output, zipped

WITH_OPTIONS = KEPT_STORE.with_name("0.1-options")


def holds(now, then):
    """Whether a document has all that it had. It may have gained fields."""
    if isinstance(then, dict):
        return all(key in now and holds(now[key], value) for key, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(holds, now, then))
    return now == then


def test_records_and_jobs_keep_every_field_and_networks_their_ids(tmp_path):
    store = Store(FolderObjects(shutil.copytree(WITH_OPTIONS, tmp_path / "store")))
    registry = Registry(store)
    registry.refresh()
    assert registry.names() == ["derived", "lite", "pinned", "zipped"]
    for path in WITH_OPTIONS.glob("networks/*"):
        record = registry.resolve(path.stem).record
        assert holds(record.model_dump(mode="json"), json.loads(path.read_bytes()))
        assert network_id(record.files, Options(**record.options).changed()) == path.stem
        store.fetch_upload(record, tmp_path / path.stem)
    jobs = {
        asyncio.run(Jobs(store).get(folder.name)).model_dump_json(): max(folder.iterdir()).read_bytes()
        for folder in WITH_OPTIONS.glob("jobs/*")
    }
    assert all(holds(json.loads(now), json.loads(then)["job"]) for now, then in jobs.items())
    assert sorted(json.loads(job)["status"] for job in jobs) == ["failed", "succeeded"]


def test_networks_answer_with_their_options_and_a_zip_finds_its_network_again(launch, tmp_path):
    shutil.copytree(WITH_OPTIONS, tmp_path / "old/store")
    server = launch(data_dir=tmp_path / "old")
    replies = {name: server.infer(name, {"x": models.ROW}) for name in ("pinned", "derived", "zipped")}
    for name, seed, limit in (("pinned", 3, 0.05), ("derived", 3, 0.01), ("zipped", 4, 1e-5)):
        assert models.relative_error(output(replies[name]), models.dense_answer(seed=seed)) < limit
    (relu,) = (layer for layer in replies["pinned"].json()["layers"] if layer["op"] == "Relu")
    assert (relu["backend"], relu["dtype"]) == ("CpuRef", "float32")
    inputs = {"serving_default_left:0": [[5, 6, 7]], "serving_default_right:0": [[1, 3, 5]]}
    assert output(server.infer("lite", inputs), "PartitionedCall:0").tolist() == [[4, 3, 2]]

    model, data = models.with_external_data("weights.bin", seed=4)
    files = {"repo/onnx/m.onnx": model, "repo/onnx/weights.bin": data, "repo/README": b"hello"}
    again = server.optimize(zipped(files), name="zipped").json()
    assert (again["version"], again["cached"]) == (1, True)


def numbers_in(value):
    if isinstance(value, dict | list):
        return [
            number
            for item in (value.values() if isinstance(value, dict) else value)
            for number in numbers_in(item)
        ]
    return [value] * isinstance(value, int | float)


def test_networks_answer_as_they_did_and_a_new_upload_follows_todays_rules(launch, tmp_path):
    shutil.copytree(KEPT_STORE.with_name("0.1-texts"), tmp_path / "old/store")
    server = launch(data_dir=tmp_path / "old")
    for case in json.loads(KEPT_STORE.with_name("0.1-texts.json").read_text()):
        reply = server.http.post(case["route"], json=case["body"]).raise_for_status().json()
        found, expected = numbers_in({key: reply[key] for key in case["reply"]}), numbers_in(case["reply"])
        is_lowered = case["body"].get("model") in ("guessed", "cls")
        assert found == pytest.approx(expected, abs=0.01 if is_lowered else 1e-4), case["body"]
    assert server.client.job(next((tmp_path / "old/store/jobs").iterdir()).name).network.text.pooling == "cls"
    assert server.client.rerank(None, "q", ["a"]).model == "reranker"

    stored = server.client.network("whole")
    for _ in range(2):
        again = server.client.optimize(KEPT_STORE.parents[2] / "faults/saved-dimensions")
        assert (stored.text.size, again.text.size) == (32, 8)
    assert again.cached and again.network_id != stored.network_id
