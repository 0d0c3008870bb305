"""Servers on loopback, models for them, and wrk."""

import asyncio
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from binascii import a2b_base64
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import httpx2
import numpy as np
import onnx
import orjson
import psutil
from onnx import TensorProto, helper, numpy_helper

ROOT = Path(__file__).resolve().parents[2]
Log = IO[bytes] | int


@dataclass(frozen=True)
class Running:
    url: str
    process: psutil.Process

    def resident_bytes(self) -> int:
        """With what its workers and tokenizers do not share with it."""
        total = self.process.memory_info().rss
        for child in self.process.children(recursive=True):
            with suppress(psutil.Error):
                total += (use := child.memory_info()).rss - use.shared
        return total


@dataclass(frozen=True)
class Load:
    served_per_second: float
    refused_per_second: float


def write_tiny_model(path: Path) -> Path:
    """A classifier of 4 features, 16 hidden units and 3 classes."""
    random = np.random.default_rng(0)
    shapes = {"w1": (4, 16), "b1": (16,), "w2": (16, 3), "b2": (3,)}
    graph = helper.make_graph(
        [
            helper.make_node("Gemm", ["x", "w1", "b1"], ["hidden"]),
            helper.make_node("Relu", ["hidden"], ["active"]),
            helper.make_node("Gemm", ["active", "w2", "b2"], ["y"]),
        ],
        "tiny",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", 4])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["batch", 3])],
        [
            numpy_helper.from_array(random.standard_normal(shape, np.float32), name)
            for name, shape in shapes.items()
        ],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
    return path


def token_feed(model: Path, tokens: int) -> dict[str, np.ndarray]:
    ids = np.random.default_rng(0).integers(1000, 20000, (1, tokens))
    ids[0, 0], ids[0, -1] = 101, 102
    known = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    return {info.name: known[info.name] for info in onnx.load(model).graph.input}


def protocol_body(feed: dict[str, np.ndarray]) -> str:
    datatypes = {"float32": "FP32", "int64": "INT64"}
    tensors = [
        {
            "name": name,
            "shape": array.shape,
            "datatype": datatypes[array.dtype.name],
            "data": array.ravel().tolist(),
        }
        for name, array in feed.items()
    ]
    return json.dumps({"inputs": tensors})


@contextmanager
def narrowcast(
    folder: Path, threads: int, *, sees_gpus: bool = False, log: Log = subprocess.DEVNULL
) -> Iterator[Running]:
    port = _free_port()
    flags = [f"--port={port}", f"--data-dir={folder / 'data'}", f"--threads={threads}"]
    with _serving([sys.executable, "-m", "service", "serve", *flags], port, ROOT, sees_gpus, log) as running:
        yield running


@contextmanager
def mlserver(
    command: Path, folder: Path, models: dict[str, Path], threads: int, batching: bool
) -> Iterator[Running]:
    """Without worker processes or the access log, each of which slows it down here."""
    port = _free_port()
    folder.mkdir()
    shutil.copy(Path(__file__).with_name("mlserver_runtime.py"), folder)
    ports = {"http_port": port, "grpc_port": _free_port(), "metrics_port": _free_port()}
    settings = {"host": "127.0.0.1", "parallel_workers": 0, "debug": False}
    (folder / "settings.json").write_text(json.dumps(settings | ports))
    for name, path in models.items():
        model = {
            "name": name,
            "implementation": "mlserver_runtime.OnnxModel",
            "parameters": {"uri": str(path.resolve()), "extra": {"threads": threads}},
        }
        if batching:
            model |= {"max_batch_size": 8, "max_batch_time": 0.002}
        (folder / name).mkdir()
        (folder / name / "model-settings.json").write_text(json.dumps(model))
    with _serving([str(command.absolute()), "start", "."], port, folder, PYTHONPATH=str(folder)) as running:
        for name in models:
            _wait_for(f"{running.url}/v2/models/{name}/ready")
        yield running


def embed(url: str, connections: int, per_request: int, texts: Sequence[str]) -> np.ndarray:
    """The vectors of a server's one embedder. Its client is bare, since httpx2 costs more than a query does."""
    server, firsts = httpx2.URL(url), iter(range(0, len(texts), per_request))
    head = b"POST /v1/embeddings HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n"
    vectors = [b""] * len(texts)

    async def client() -> None:
        reader, writer = await asyncio.open_connection(server.host, server.port, limit=1 << 24)
        with closing(writer):
            for first in firsts:
                body = orjson.dumps(
                    {"input": texts[first : first + per_request], "encoding_format": "base64"}
                )
                writer.write(head % len(body) + body)
                fields = (await reader.readuntil(b"\r\n\r\n")).split()
                reply = await reader.readexactly(int(fields[fields.index(b"content-length:") + 1]))
                if fields[1] != b"200":
                    raise RuntimeError(reply.decode())
                for item in orjson.loads(reply)["data"]:
                    vectors[first + item["index"]] = a2b_base64(item["embedding"])

    async def clients() -> None:
        await asyncio.gather(*(client() for _ in range(connections)))

    asyncio.run(clients())
    return np.frombuffer(b"".join(vectors), "<f4").reshape(len(texts), -1)


def wrk(url: str, body: str, connections: int, seconds: int, folder: Path) -> Load:
    script = folder / "post.lua"
    script.write_text(
        f'wrk.method = "POST"\nwrk.headers["Content-Type"] = "application/json"\nwrk.body = [==[{body}]==]\n'
    )
    command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "--timeout=60s", f"-s{script}", url]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    if "Socket errors" in report:
        raise RuntimeError(report)

    def figure(pattern: str) -> float:
        return float(match[1]) if (match := re.search(pattern, report)) else 0

    rate = figure(r"Requests/sec:\s+([\d.]+)")
    refused = rate * figure(r"Non-2xx or 3xx responses: (\d+)") / figure(r"(\d+) requests in")
    return Load(rate - refused, refused)


@contextmanager
def _serving(
    command: list[str],
    port: int,
    folder: Path,
    sees_gpus: bool = False,
    log: Log = subprocess.DEVNULL,
    **environment: str,
) -> Iterator[Running]:
    hidden = {} if sees_gpus else {"CUDA_VISIBLE_DEVICES": ""}
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1"} | hidden | environment
    process = psutil.Popen(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL, stderr=log)
    try:
        _wait_for(f"http://127.0.0.1:{port}/v2/health/ready")
        yield Running(f"http://127.0.0.1:{port}", process)
    finally:
        process.kill()
        process.wait()


def _wait_for(url: str) -> None:
    for _ in range(300):
        with suppress(httpx2.TransportError):
            if httpx2.get(url).is_success:
                return
        time.sleep(0.2)
    raise TimeoutError(f"{url} never answered")


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])
