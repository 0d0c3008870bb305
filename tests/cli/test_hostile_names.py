import json
import os
import pty
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.dashboard.models import HOSTILE, HOSTILE_FILE, HOSTILE_INPUT, HOSTILE_LAYER, hostile
from tests.service.harness import ROOT
from tests.service.models import ROW

SPELT_OUT = (
    r"""onerror=alert(1)>"'$(touch pwned)`id`\[bold red]x[/]\x1b[31m\x1b]0;title\x07\x9b\u202e\r\nx-"""
)


def is_plain(text):
    return text.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("arguments", "exit_code"),
    [
        (["show", "hostile"], 0),
        (["infer", "hostile", json.dumps(ROW), "--profile"], 0),
        (["infer", "hostile", "[[1]]"], 1),
        (["infer", "hostile", f"x={HOSTILE}"], 2),
    ],
    ids=["show", "infer", "servers-error", "file-name"],
)
def test_names_are_spelt_out(cli, arguments, exit_code):
    output = cli(*arguments, exit_code=exit_code, color=True).output
    assert is_plain(output)
    assert SPELT_OUT in output


def test_json_keeps_names_exactly(cli):
    output = cli("show", "hostile", "--json").stdout
    assert is_plain(output)
    assert json.loads(output)["inputs"][0]["name"] == HOSTILE_INPUT


def test_a_real_terminal_gets_progress_bars_and_no_escape_from_a_name(server, tmp_path):
    Path(tmp_path, HOSTILE_FILE).write_bytes(hostile())
    reader, terminal = pty.openpty()
    command = [sys.executable, "-m", "service", "optimize", tmp_path / HOSTILE_FILE, "--url", server.url]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "400"}
    with subprocess.Popen(command, cwd=ROOT, env=environment, stdout=terminal, stderr=terminal) as process:
        os.close(terminal)
        written = b""
        with (
            os.fdopen(reader, "rb", buffering=0) as screen,
            suppress(OSError),
        ):  # Linux ends a terminal with EIO.
            while chunk := screen.read(4096):
                written += chunk
    text = written.decode()
    assert process.returncode == 0, text
    assert re.search("upload .*100%", text)
    assert re.search("build .*100%", text)
    assert SPELT_OUT in text
    assert not any(part in text for part in ("\x1b]0;", "\x07", "\x9b", "\u202e"))


def test_graph_dot_holds_names_only_inside_strings(server):
    dot = server.client.graph_dot("hostile")
    assert is_plain(dot)
    assert "layer<img src=x" in dot
    assert "img" not in re.sub(r'"(?:[^"\\\n]|\\.)*"', "", dot)


def test_names_reach_no_header_and_no_metric(server):
    replies = [
        server.optimize(options={"reduce_fp32_to_bf16": True}, parts=[("model", (HOSTILE_FILE, hostile()))]),
        server.infer("hostile", {HOSTILE_INPUT: ROW}),
        server.http.get("/networks/hostile/graph.dot"),
        server.http.get("/networks/hostile/model.onnx"),
        server.infer(HOSTILE_LAYER, {}),
    ]
    assert [reply.status_code for reply in replies] == [200, 200, 200, 200, 404]
    metrics = server.http.get("/metrics").text
    assert "narrowcast_layers" in [family.name for family in text_string_to_metric_families(metrics)]
    for text in (metrics, *(str(reply.headers.multi_items()) for reply in replies)):
        assert not re.search("onerror|injected", text)
