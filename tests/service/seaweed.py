"""A real S3 server on loopback: SeaweedFS, with the flags that docker-compose.yml gives it."""

import os
import random
import secrets
import signal
import socket
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx2
import yaml

from tests.service.harness import ROOT, wait_for

KEYS = {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy-secret"}
BUCKET = "narrowcast"
PARTS = ("master", "volume", "filer", "s3")
SERVICES = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]


def free_ports(count):
    """Below the range of outgoing connections, so that none takes a port while its server restarts."""
    ports = []
    with ExitStack() as held:
        while len(ports) < count:
            port = random.SystemRandom().randrange(10_000, 20_000)
            with suppress(OSError):
                held.enter_context(socket.create_server(("127.0.0.1", port)))
                ports.append(port)
    return ports


def answers(url):
    try:
        return httpx2.get(url, verify=False, trust_env=False).is_success
    except httpx2.TransportError:
        return False


class Seaweed:
    def __init__(self, folder):
        self._folder = folder
        names = [f"{part}.{port}" for part in PARTS for port in ("port", "port.grpc")]
        self.ports = dict(zip(names, free_ports(len(names)), strict=True))
        self.endpoint = f"http://127.0.0.1:{self.ports['s3.port']}"
        self.env = KEYS | {"AWS_ENDPOINT_URL": self.endpoint}
        self._own_env = KEYS | {"PATH": os.environ["PATH"], "HOME": str(folder), "TMPDIR": str(folder)}
        self.start()

    def create_bucket(self):
        master = f"127.0.0.1:{self.ports['master.port']}.{self.ports['master.port.grpc']}"
        command = [word.replace("seaweedfs:9333", master) for word in SERVICES["create-bucket"]["entrypoint"]]
        subprocess.run(command, cwd=self._folder, env=self._own_env, check=True, timeout=60)

    def new_url(self):
        return f"s3://{BUCKET}/tests/{secrets.token_hex(6)}"

    def start(self):
        shipped = SERVICES["seaweedfs"]["command"]
        command = [
            *("weed", *shipped, "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"),
            *(f"-dir={self._folder}", "-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"),
            *(f"-{name}={port}" for name, port in self.ports.items()),
        ]
        with (self._folder / "weed.log").open("ab") as log:
            self.process = subprocess.Popen(
                command, cwd=self._folder, env=self._own_env, stdout=log, stderr=log
            )
        try:
            wait_for(lambda: self.process.poll() is not None or answers(f"{self.endpoint}/healthz"), 90, 0.1)
            assert self.process.poll() is None, (self._folder / "weed.log").read_text()
        except BaseException:
            self.stop()
            raise

    @contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            # On a busy machine its other threads go on answering for some milliseconds after the signal.
            os.waitpid(self.process.pid, os.WUNTRACED)
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def stop(self):
        self.process.kill()
        self.process.wait()
        for part in PARTS:
            Path(f"/tmp/seaweedfs-{part}-grpc-{self.ports[f'{part}.port.grpc']}.sock").unlink(missing_ok=True)
