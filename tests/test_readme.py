"""The README's quick start, as written but for the port."""

import json
import os
import re
import socket
import subprocess
import time
from pathlib import Path

import httpx
import pytest

ROOT = Path(__file__).parent.parent


def wait_until_ready(server, port):
    deadline = time.monotonic() + 600  # A first start compiles.
    while server.poll() is None and time.monotonic() < deadline:
        try:
            if httpx.get(f"http://127.0.0.1:{port}/health/ready").is_success:
                return
        except httpx.TransportError:
            pass
        time.sleep(0.1)
    pytest.fail("the server did not start")


def test_the_quick_start_ends_in_the_answer_that_it_shows(tmp_path):
    readme = (ROOT / "README.md").read_text()
    start, requests = re.findall(r"```sh\n(.*?)```", readme, re.DOTALL)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    settings = {"NARROWCAST_PORT": str(port), "NARROWCAST_DATA_DIR": str(tmp_path)}

    with subprocess.Popen(start.split(), cwd=ROOT, env=os.environ | settings) as server:
        try:
            wait_until_ready(server, port)
            script = requests.replace("localhost:8000", f"localhost:{port}")
            reply = json.loads(
                subprocess.run(["sh", "-ec", script], cwd=ROOT, capture_output=True, check=True).stdout
            )
        finally:
            server.terminate()

    shown = json.loads(re.search(r'"data": (\[.*?\])', readme)[1])
    assert reply["outputs"]["probabilities"]["data"] == pytest.approx(shown, abs=1e-4)
    assert json.loads(re.search(r'"layers": \[(\{.*?\})', readme)[1]) in reply["layers"]
