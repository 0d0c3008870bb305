import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.service import models
from tests.service.harness import ROOT, wait_for


def stored(server):
    return {entry.network_id for entry in server.client.networks()}


def test_the_json_keeps_the_released_keys_and_their_meanings(cli_json, server):
    random = np.random.default_rng(0)
    weights = random.standard_normal((64, 8)).astype(np.float32)
    Path("m.onnx").write_bytes(models.dense_model(weights).SerializeToString())
    np.save("x.npy", random.standard_normal((4, 64)).astype(np.float32))
    before = stored(server)
    # 11 bits of precision fit this limit; bf16's 8 and int8's 7 do not.
    flags = "-s x.npy --max-error 0.001 --seconds 0 --name best --goal memory"
    found = cli_json("compare", "m.onnx", *flags.split())

    float32, *_ = whole = found["candidates"][:4]
    assert [(its["precision"], its["objection"]) for its in whole] == [
        ("float32", None),
        ("fp16", None),
        ("bf16", "error over 0.001"),
        ("hybrid", "error over 0.001"),
    ]
    assert [its["weight_bytes"] for its in whole[:3]] == [2048, 1024, 1024]
    assert [its["speedup"] for its in whole] == [float32["latency_ms"] / its["latency_ms"] for its in whole]
    assert {"options", "relative_error", "top1_agreement"} < float32.keys()
    assert (found["best"], found["published"], found["max_error"]) == ("fp16", "best:1", 0.001)
    assert (found["samples"], found["rounds"] >= 3, type(found["warnings"])) == ("uploaded", True, list)
    assert stored(server) - before == {found["network_id"]}


def test_the_table_has_the_baseline_and_marks_the_winner(cli):
    lines = cli("compare", "--source", "dense", "--seconds", 0).stdout.splitlines()
    assert any(line.startswith("ONNX Runtime") and "1.00x" in line for line in lines)
    [winner] = [line for line in lines if line.endswith("winner")]
    assert lines[-2].startswith(f"Use {winner.split()[0]}")
    assert "narrowcast optimize --source" in lines[-1]


@pytest.mark.parametrize("command", ["optimize", "compare"])
def test_ctrl_c_stops_the_work_on_the_server(server, tmp_path, command):
    (tmp_path / "slow.onnx").write_bytes(models.slow_to_build())
    before = stored(server)
    arguments = [command, tmp_path / "slow.onnx", "--name", "unwanted", "--url", server.url]
    with subprocess.Popen(
        [sys.executable, "-m", "service", *arguments],
        cwd=ROOT,
        env={name: value for name, value in os.environ.items() if name != "NARROWCAST_KEY"},
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job ignores it.
    ) as running:
        wait_for(server.builds)
        running.send_signal(signal.SIGINT)
        said = running.communicate(timeout=30)[1]
    assert (running.returncode, "cancelled, and published nothing" in said) == (130, True), said
    wait_for(lambda: not server.files("tmp") and not server.client.health().builds.running, 5)
    assert stored(server) == before
