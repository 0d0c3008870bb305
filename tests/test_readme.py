"""The README's quick start, as written but for the port."""

import json
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx2
import pytest

ROOT = Path(__file__).parent.parent
README = (ROOT / "README.md").read_text()
START, REQUESTS = re.findall(r"```sh\n(.*?)```", README, re.DOTALL)

pytestmark = pytest.mark.slow


def wait_until_ready(server, port):
    deadline = time.monotonic() + 600  # A first start compiles.
    while server.poll() is None and time.monotonic() < deadline:
        try:
            if httpx2.get(f"http://127.0.0.1:{port}/health/ready").is_success:
                return
        except httpx2.TransportError:
            pass
        time.sleep(0.1)
    pytest.fail("the server did not start")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Starts the server as the README does, and gives a function that runs a script against it."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment = os.environ | {
        "NARROWCAST_PORT": str(port),
        "NARROWCAST_URL": f"http://127.0.0.1:{port}",
        "NARROWCAST_DATA_DIR": str(tmp_path_factory.mktemp("readme")),
    }

    def run_script(*command):
        command = [part.replace("localhost:8000", f"localhost:{port}") for part in command]
        return subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, check=True).stdout

    with subprocess.Popen(START.split(), cwd=ROOT, env=environment) as server:
        try:
            wait_until_ready(server, port)
            yield run_script
        finally:
            server.terminate()


def test_the_text_example_ends_in_the_numbers_that_it_shows(run):
    script, shown = re.search(r"```python\n(.*?)# (\[.*?\])\n```", README, re.DOTALL).groups()
    assert json.loads(run(sys.executable, "-c", script)) == pytest.approx(json.loads(shown), abs=1e-3)


def test_the_tensor_example_ends_in_the_answer_that_it_shows(run):
    reply = json.loads(run("sh", "-ec", REQUESTS))
    shown = json.loads(re.search(r'"data": (\[.*?\])', README)[1])
    assert reply["outputs"]["probabilities"]["data"] == pytest.approx(shown, abs=1e-4)
    assert json.loads(re.search(r'"layers": \[(\{.*?\})', README)[1]) in reply["layers"]
