"""A real server process on a free loopback port."""

import io
import json
import os
import socket
import subprocess
import sys
import time
import zipfile
from contextlib import suppress
from http.client import HTTPResponse
from pathlib import Path

import httpx2
import numpy as np
import psutil
from prometheus_client.parser import text_string_to_metric_families

from service.client import Client
from tests.service.forks import Fork

ROOT = Path(__file__).parents[2]
KEPT_STORE = ROOT / "tests/service/stores/0.1"


class Server:
    def __init__(self, data_dir, *flags, env=None, wrapper=None, key=None):
        """With a `wrapper`, even an empty one, the server starts from its command line and not as a fork."""
        self.data_dir = data_dir
        self.log_path = data_dir.with_suffix(".log")
        inherited = {
            name: value for name, value in os.environ.items() if not name.startswith(("NARROWCAST_", "AWS_"))
        }
        inherited.pop("PYTHONDONTWRITEBYTECODE", None)  # Dozens of processes would each compile the source.
        arguments = list(map(str, ["serve", "--port", "0", "--data-dir", data_dir, *flags]))
        with self.log_path.open("ab") as log:
            surroundings = {"cwd": ROOT, "env": inherited | (env or {}), "stderr": log}
            if wrapper is None:
                self.process = Fork(arguments, **surroundings)
            else:
                command = [*wrapper, sys.executable, "-m", "service", *arguments]
                self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **surroundings)
        with self.process.stdout:
            announcement = self.process.stdout.readline()
        assert announcement, self.log_path.read_text()
        self.url = announcement.split()[-1]
        self.port = int(self.url.rpartition(":")[2])
        headers = {"authorization": f"Bearer {key}"} if key else None
        self.http = httpx2.Client(base_url=self.url, headers=headers, timeout=60, verify=False)
        self.client = Client(self.url, key, timeout=60)

    def stop(self):
        self.http.close()
        self.client.close()
        self.process.kill()
        self.process.wait()

    def optimize(self, model=None, options=None, *, parts=(), headers=None, **texts):
        if options is not None:
            texts["options"] = options if isinstance(options, str | bytes) else json.dumps(options)
        files = [(part, (None, text)) for part, text in texts.items()]
        if model is not None:
            files.append(("model", ("model.onnx", model)))
        return self.http.post("/optimize", files=[*files, *parts], headers=headers)

    def infer(self, network, inputs, **fields):
        return self.http.post("/infer", content=json.dumps({"network": network, "inputs": inputs, **fields}))

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == f"narrowcast_{name}" and labels.items() <= sample.labels.items()
        )

    def files(self, area=""):
        # Unlike rglob, os.walk passes over a folder that the server deletes meanwhile.
        walk = os.walk(self.data_dir / area)
        return sorted(Path(folder, name) for folder, _, names in walk for name in names)

    def traces_of(self, network_id):
        walk = os.walk(self.data_dir)
        return [name for _, folders, files in walk for name in folders + files if network_id in name]

    def log(self):
        return [json.loads(line) for line in self.log_path.read_text().split("\n")[:-1]]

    def workers(self):
        return self._children("service.builds.worker")

    def network_workers(self):
        return [worker for nursery in self._children("engine.workers") for worker in nursery.children()]

    def _children(self, module):
        found = []
        for child in psutil.Process(self.process.pid).children():
            with suppress(psutil.Error):
                found += [child] * (module in " ".join(child.cmdline()))
        return found

    def builds(self):
        found = []
        for worker in self.workers():
            with suppress(psutil.NoSuchProcess):
                found += worker.children()
        return found

    def resident_bytes(self):
        return psutil.Process(self.process.pid).memory_info().rss

    def refuses_connections(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) != 0

    def connect(self, head=None, **headers):
        """A socket on which a request's head has been sent, and none of its body."""
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=20)
        if head:
            lines = [
                f"{name.replace('_', '-')}: {value}"
                for name, value in ({"host": "localhost"} | headers).items()
            ]
            connection.sendall("\r\n".join([f"{head} HTTP/1.1", *lines, "", ""]).encode())
        return connection


def read_reply(connection):
    reply = HTTPResponse(connection)
    with reply:
        reply.begin()
        return httpx2.Response(reply.status, headers=reply.getheaders(), content=reply.read())


def assert_error(reply, status, code, *mentions):
    assert (reply.status_code, reply.json().get("code")) == (status, code), reply.text
    assert reply.headers["content-type"] == "application/json"
    assert set(reply.json()) == {"error", "code"}
    for mention in mentions:
        assert mention in reply.json()["error"]


def output(reply, name="y"):
    assert reply.status_code == 200, reply.text
    tensor = reply.json()["outputs"][name]
    return np.array(tensor["data"], tensor["dtype"]).reshape(tensor["shape"])


def wait_for(condition, seconds=30, pause=0.01):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(pause)
    return result


def zipped(entries, compression=zipfile.ZIP_DEFLATED):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", compression) as archive:
        for name, data in entries.items():
            archive.writestr(name, data)
    return content.getvalue()


def npz(**arrays):
    content = io.BytesIO()
    np.savez(content, **arrays)
    return content.getvalue()
