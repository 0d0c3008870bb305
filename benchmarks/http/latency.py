"""MiniLM embeddings by POST /infer, the round trip included, beside ONNX Runtime called in this process.

python benchmarks/http/latency.py --minilm minilm.onnx
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from http.client import HTTPConnection
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
import orjson
import rig

import engine
from service.client import Client
from service.wire.values import decode_value


def post(connection: HTTPConnection, feed: dict[str, np.ndarray], encoding: str) -> np.ndarray:
    request = {"network": "minilm", "inputs": feed, "encoding": encoding}
    connection.request("POST", "/infer", orjson.dumps(request, option=orjson.OPT_SERIALIZE_NUMPY))
    tensor = next(iter(orjson.loads(connection.getresponse().read())["outputs"].values()))
    return np.asarray(decode_value("the output", tensor, "float32"))


def median_ms(calls: list[Callable[[], object]], rounds: int) -> list[float]:
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds):
        for call, taken in zip(calls, times, strict=True):
            time.sleep(0.1)  # Until the previous contestant's threads have stopped spinning.
            for _ in range(15):
                started = time.perf_counter()
                call()
                taken.append((time.perf_counter() - started) * 1000)
    return [statistics.median(taken) for taken in times]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--minilm", type=Path, required=True, help="all-MiniLM-L6-v2 as ONNX")
    parser.add_argument("--rounds", type=int, default=10)
    arguments = parser.parse_args()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads = engine.default_threads()
    session = onnxruntime.InferenceSession(arguments.minilm, options)
    with (
        tempfile.TemporaryDirectory() as folder,
        rig.narrowcast(Path(folder), threads) as server,
        Client(server.url) as client,
    ):
        samples = [rig.token_feed(arguments.minilm, 16)]
        client.optimize(arguments.minilm, {"reduce_fp32_to_bf16": True}, samples=samples, name="minilm")
        connection = HTTPConnection(server.url.removeprefix("http://"))
        print(
            "| Tokens | ONNX Runtime, no HTTP | /infer, Base64 | /infer, JSON | `Client.infer` |\n"
            + "|---" * 5
            + "|"
        )
        for tokens in (8, 16, 128):
            feed = rig.token_feed(arguments.minilm, tokens)
            expected = session.run(None, feed)[0]
            assert np.linalg.norm(post(connection, feed, "json") - expected) < 0.02 * np.linalg.norm(expected)
            calls: list[Callable[[], object]] = [
                partial(session.run, None, feed),
                partial(post, connection, feed, "base64"),
                partial(post, connection, feed, "json"),
                partial(client.infer, "minilm", feed),
            ]
            print(f"| {tokens} | {' | '.join(f'{ms:.1f}' for ms in median_ms(calls, arguments.rounds))} |")


if __name__ == "__main__":
    main()
