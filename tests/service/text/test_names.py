"""A name keeps its meaning, and an inference key learns nothing of the samples."""

import json
import re
import stat

import numpy as np
import pytest
from typer.testing import CliRunner

from service.cli import app
from service.client import Client, ClientError
from tests.engine.models import FP16
from tests.engine.text.folders import MEAN_NORMALIZED, bert, write_folder
from tests.service import models
from tests.service.harness import npz, wait_for
from tests.service.text.conftest import INFER_KEY, KEY

CLS = MEAN_NORMALIZED | {"1_Pooling/config.json": {"pooling_mode": "cls"}}


def retrained():
    model = bert()
    for tensor in model.graph.initializer:
        if list(tensor.dims) == [100, 32]:
            tensor.raw_data = tensor.raw_data[128:] + tensor.raw_data[:128]
    return model


@pytest.mark.parametrize(
    ("model", "files", "options", "cause"),
    [
        (bert(), CLS, {}, "other vectors"),
        (retrained(), MEAN_NORMALIZED, {}, "other vectors"),
        (bert(), MEAN_NORMALIZED, {"prompts": {"query": "Q: "}}, "prompts would change"),
        (bert(3), {}, {}, "task would change"),
    ],
    ids=["pooling", "weights", "prompts", "task"],
)
def test_another_vector_space_or_task_needs_replace(server, tmp_path, model, files, options, cause):
    client, name = server.client, tmp_path.name[-20:].strip("_")
    write_folder(tmp_path / "first")
    write_folder(tmp_path / "second", model, files)
    client.optimize(tmp_path / "first", name=name)
    assert client.optimize(source=name, options={"reduce_fp32_to_int8": True}, name=name).version == 2
    with pytest.raises(ClientError, match=cause) as refusal:
        client.optimize(tmp_path / "second", options, name=name)
    assert (refusal.value.status, client.network(name).version) == (409, 2)
    assert client.optimize(tmp_path / "second", options, name=name, replace=True).version == 3
    with pytest.raises(ClientError, match="would fall back to version 2"):
        client.delete(f"{name}:3")
    with pytest.raises(ClientError, match="stays at version 3"):
        client.publish(f"{name}:1", name)
    client.delete(name)


def test_another_file_of_the_same_model_keeps_the_name(server, tmp_path):
    again = bert()
    again.producer_name = "another exporter"
    for version, model in enumerate((bert(), again), 1):
        write_folder(tmp_path, model)
        assert server.client.optimize(tmp_path, FP16, name="exported-twice").version == version
    server.client.delete("exported-twice")


def test_one_flag_beside_a_source_keeps_its_other_options(server):
    first = server.client.optimize(models.dense(), FP16 | {"max_error": 0.003, "keep_fp32": ["Relu"]})
    runner = CliRunner(env={"NARROWCAST_URL": server.url, "NARROWCAST_KEY": KEY})
    built = runner.invoke(app, ["optimize", "--source", first.network_id, "--hybrid", "--json"])
    assert json.loads(built.stdout)["options"] == {
        "hybrid_int8": True,
        "max_error": 0.003,
        "keep_fp32": ["Relu"],
    }


def test_only_a_full_key_reads_the_values_of_samples(server):
    salary = np.full((1, len(models.ROW[0])), 87654.0, np.float32)
    reply = server.optimize(
        models.dense(),
        FP16,
        parts=[("samples", ("s.npz", npz(x=salary)))],
        headers={"prefer": "respond-async"},
    )
    job = wait_for(lambda: (found := server.client.job(reply.json()["job_id"])).network and found)
    network = job.network.network_id
    assert server.client.network(network).accuracy.inputs["x"].max == 87654
    for path in (
        "/networks",
        f"/networks/{network}",
        f"/networks/{network}/graph.dot",
        f"/jobs/{job.job_id}",
    ):
        seen = server.http.get(path, headers={"authorization": f"Bearer {INFER_KEY}"})
        assert seen.is_success and not re.search(r"87,?654|8\.77e", seen.text), path
    with Client(server.url, INFER_KEY) as limited:
        assert limited.network(network).accuracy.relative_error is not None


def test_no_other_user_can_read_what_the_server_keeps(server):
    for path in (server.data_dir, *server.files()):
        assert not path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO), path


def test_a_classifier_with_one_label_keeps_that_label(server, tmp_path):
    for label in ("toxic", "spam"):
        write_folder(tmp_path / label, bert(1), {"config.json": {"id2label": {0: label}}})
    server.client.optimize(tmp_path / "toxic", name="one-label")
    with pytest.raises(ClientError, match="labels would change"):
        server.client.optimize(tmp_path / "spam", name="one-label")
    server.client.delete("one-label")
