import json
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx.reference
import pytest
from numpy.testing import assert_allclose

from service.cli import figures, files, tables
from service.cli.connection import BadUsage
from service.wire.schemas import NetworkEntry
from tests.service import models
from tests.service.harness import ROOT, Server

COMMANDS = ("optimize", "compare", "infer", "list", "show", "export", "delete", "backends")


def words(text):
    return [line.split() for line in text.splitlines()]


def test_help_loads_no_runtime():
    script = f"""
import sys
from service.cli import app
for command in [[], *([name] for name in {COMMANDS})]:
    app([*command, "--help"], prog_name="narrowcast", standalone_mode=False)
print(*sys.modules, file=sys.stderr)
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=True
    )
    assert all(f"Usage: narrowcast {command}" in done.stdout for command in COMMANDS)
    heavy = {"engine.exports", "numpy", "httpx2", "fastapi", "onnx", "onnxruntime", "rich"}
    assert heavy.isdisjoint(done.stderr.split())


def test_flags_become_options_and_beat_the_options_file(cli_json):
    Path("m.onnx").write_bytes(models.dense(seed=1))
    Path("options.json").write_text('{"max_error": 0.5, "scope": "weights"}')
    Path("sample.json").write_text(json.dumps({"x": models.ROW}))
    flags = "--fp16 --hybrid --max-error 0.3 --backends cpuref,cpuort --pin relu=CpuOrt --keep-fp32 Relu --no-guard"
    network = cli_json("optimize", "m.onnx", "--options", "options.json", "-s", "sample.json", *flags.split())
    assert network["options"] == {
        "reduce_fp32_to_fp16": True,
        "hybrid_int8": True,
        "scope": "weights",
        "max_error": 0.3,
        "backends": ["CpuRef", "CpuOrt"],
        "pin_backends": {"relu": "CpuOrt"},
        "keep_fp32": ["Relu"],
        "guard": False,
    }
    assert network["accuracy"]["inputs"]["x"]["max"] == pytest.approx(5.1)


def test_a_networks_life_from_upload_to_removal(cli, cli_json):
    model, data = models.with_external_data("m.onnx.data", seed=2)
    Path("m.onnx").write_bytes(model)
    Path("m.onnx.data").write_bytes(data)
    built = cli("optimize", "m.onnx", "--bf16", "--name", "life")
    assert "published as life:1" in built.stdout
    assert "24 B, from 48 B (-50%)" in built.stdout
    assert "synthetic" in built.stderr
    answer = cli_json("infer", "life", json.dumps(models.ROW))
    assert_allclose(answer["outputs"]["y"]["data"], models.dense_answer(seed=2)[0], rtol=0.05)
    network_id = answer["network_id"]
    assert ["life:1", network_id, "bf16"] in [line[:3] for line in words(cli("list").stdout)]

    assert "life:1" in cli("delete", network_id, exit_code=1).stderr
    cli("delete", "life", network_id)
    assert network_id not in [entry["network_id"] for entry in cli_json("list")["networks"]]


def test_external_data_is_named_by_its_path_from_the_model(cli_json):
    model, data = models.with_external_data("weights/w.bin", seed=3)
    Path("folder/weights").mkdir(parents=True)
    Path("folder/m.onnx").write_bytes(model)
    Path("folder/weights/w.bin").write_bytes(data)
    network = cli_json("optimize", "folder/m.onnx", "--data", "folder/weights/w.bin")
    assert network["stored_bytes"] == len(model) + len(data)


def test_a_source_keeps_its_options(cli_json):
    again = cli_json("optimize", "--source", "dense", "--name", "copy")
    assert (again["cached"], again["options"]["reduce_fp32_to_bf16"]) == (True, True)


def test_show_lists_each_layer_and_finds_some(cli, cli_json, server):
    layers = server.client.network("dense").layers
    shown = [line[:5] for line in words(cli("show", "dense").stdout)]
    for position, layer in enumerate(layers, 1):
        assert [str(position), layer.name, layer.op, layer.backend, layer.dtype] in shown
    assert [layer["name"] for layer in cli_json("show", "dense", "--find", "FULLYCON")["layers"]] == ["fc"]


def test_show_indents_the_layers_inside_a_loop(cli, server):
    network = server.client.optimize(models.unbounded(), samples={"steps": 3, "size": [2]})
    lines = cli("show", network.network_id).stdout.splitlines()
    marked = [line.split("| body: ")[1].split()[0] for line in lines if "| body: " in line]
    assert marked == [layer.name for layer in network.layers if layer.parent] != []


def test_export_writes_a_model_that_another_runtime_runs(cli, cli_json):
    assert cli_json("export", "dense:1")["path"] == "dense-1.optimized.onnx"
    feed = {"x": np.array(models.ROW, np.float32)}
    [y] = onnx.reference.ReferenceEvaluator("dense-1.optimized.onnx").run(["y"], feed)
    assert_allclose(y, models.dense_answer(), rtol=0.05)
    cli("export", "dense", "-o", "graph.dot")
    assert Path("graph.dot").read_text().startswith("digraph")
    assert "no folder" in cli("export", "dense", "-o", "absent/m.onnx", exit_code=2).stderr
    cli("export", "absent", exit_code=1)
    assert len(list(Path().iterdir())) == 2


def test_the_precision_shown_is_that_of_the_weights_not_the_request(cli, cli_json):
    network_id = cli_json("optimize", "--source", "dense", "--fp16", "--keep-fp32", "*")["network_id"]
    assert [network_id, "float32"] in [line[1:3] for line in words(cli("list").stdout)]
    shown = words(cli("show", network_id).stdout)
    assert ["Precision", "float32"] in shown
    assert any(line[:1] == ["Speed"] and "came" in line for line in shown)


def test_a_network_that_is_not_in_the_cache_is_listed_by_what_was_asked(server):
    network = server.client.network("dense").model_dump() | {"summary": None, "accuracy": None}
    entry = NetworkEntry(**network | {"options": {"reduce_fp32_to_int8": True}})
    assert [str(cell) for cell in tables.network_list([entry]).columns[2].cells] == ["asked for int8"]


def test_backends_say_why_they_are_unavailable(cli, server):
    lines = {line.split()[0]: line for line in cli("backends").stdout.splitlines()}
    for backend in server.client.backends():
        assert (backend.reason or ", ".join(backend.dtypes)) in lines[backend.id]


def test_a_json_sample_keeps_large_ids_and_refuses_a_gap(tmp_path):
    (path := tmp_path / "sample.json").write_text('{"ids": [[16777217, 2]], "text": ["a"]}')
    sample = files.read_sample(path)
    assert (sample["ids"].tolist(), sample["text"].tolist()) == ([[16777217, 2]], ["a"])
    path.write_text("[[1.5, null]]")
    with pytest.raises(BadUsage, match="holds null"):
        files.read_sample(path)


def test_a_refusal_is_in_the_servers_words(cli, cli_json):
    Path("m.onnx").write_bytes(models.dense())
    refused = cli("optimize", "m.onnx", "--fp16", "--bf16", exit_code=1)
    assert (refused.stdout, "cannot both be true" in refused.stderr) == ("", True)
    assert cli_json("show", "absent", exit_code=1)["code"] == "not_found"


@pytest.mark.parametrize(
    ("arguments", "mention"),
    [
        ("optimize", "either a MODEL"),
        ("optimize absent.onnx", '"absent.onnx": No such file'),
        ("optimize .", "no ONNX or TFLite file"),
        ("optimize --source dense --pin Conv", "SELECTOR=BACKEND"),
        ("optimize --source dense --options [1]", "JSON object"),
        ("compare --source dense --max-error inf", "finite"),
        ("compare --source dense --name a/b", "not allowed"),
        ('compare --source dense --options {"hybrid_int8":true}', "hybrid_int8"),
        ("list --url ftp://127.0.0.1", "not a server's address"),
        ("list --url 127.0.0.1:port", "not a server's address"),
    ],
)
def test_bad_usage_is_one_line(cli, arguments, mention):
    [line] = cli(*arguments.split(), exit_code=2).stderr.splitlines()
    assert mention in line


@pytest.mark.parametrize(
    "arguments",
    ["optimize --source a", "compare --source a", "infer a x=1", "list", "show a", "delete a", "backends"],
)
def test_an_unreachable_server_is_one_line(cli, arguments):
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unlistening.getsockname()[1]}"
        [line] = cli(*arguments.split(), "--url", address, exit_code=3).output.splitlines()
    assert address in line


def test_a_key_comes_from_the_environment(cli, tmp_path):
    locked = Server(tmp_path / "locked", env={"NARROWCAST_API_KEYS": "sesame"})
    try:
        assert "NARROWCAST_KEY" in cli("list", "--url", locked.url, exit_code=1).stderr
        assert "No networks yet" in cli("list", "--url", locked.url, env={"NARROWCAST_KEY": "sesame"}).stdout
    finally:
        locked.stop()


@pytest.mark.parametrize(
    ("shown", "expected"),
    [
        (figures.size(999), "999 B"),
        (figures.size(999_600), "1 MB"),
        (figures.size(90_261_504), "90.3 MB"),
        (figures.size(2e12), "2,000 GB"),
        (figures.percent(0.99999), "99.9%"),
        (figures.percent(1), "100%"),
        (figures.error(np.float64(4.94e-8)), "4.9e-08"),
    ],
)
def test_figures(shown, expected):
    assert shown == expected
