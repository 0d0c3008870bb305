"""The latency of a well-behaved client while another sends harmful requests to another network.

python benchmarks/http/isolation.py [--minilm minilm.onnx]

The well-behaved client sends at a fixed rate. A request's time counts from when it was due, so a stall
counts against every request that it holds back. Each row is compared with the quiet seconds around it.
The exit status is 1 if a request failed, or a row's 99th percentile was over three times the quiet one.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import socket
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import rig
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper, numpy_helper

import engine
from service.client import Client

FLOAT, INT64, BOOL, STRING = TensorProto.FLOAT, TensorProto.INT64, TensorProto.BOOL, TensorProto.STRING
node, tensor = helper.make_node, helper.make_tensor_value_info
BODY_BYTES = 100_000_000
WORST_RATIO = 3
TOKENIZERS = {"bert": "google-bert/bert-base-uncased", "xlm-r": "FacebookAI/xlm-roberta-base"}
# Models of tests/faults, each with a request that does no harm.
FAULTS: dict[str, dict] = {
    "lstm-no-batch": {"x": np.ones((2, 1, 16))},
    "scan-no-trips": {"x": np.ones((2, 4)), "e": np.ones((2, 1, 4))},
    "least-integer-by-minus-one": {"a": [4], "b": [2]},
}
COLUMNS = (
    *("Other client", "Its replies", "Quiet p99, ms", "p99, ms", "Ratio", "Failures"),
    *("Slowest probe, ms", "Peak MB", "MB after"),
)


def model_of(nodes: list, inputs: list, output: object, opset: int = 17, **constants: object) -> bytes:
    initializers = [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()]
    graph = helper.make_graph(nodes, "harmful", inputs, [output], initializers)
    return helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8
    ).SerializeToString()


def loop(body_nodes: list) -> bytes:
    """Without nodes, its body hands its inputs straight back."""
    carried = [tensor("go", BOOL, []), tensor("sum", FLOAT, [])]
    results = [carried[0], tensor("more", FLOAT, [])] if body_nodes else carried
    body = helper.make_graph(body_nodes, "body", [tensor("trip", INT64, []), *carried], results)
    nodes = [node("Loop", ["trips", "yes", "zero"], ["y"], body=body)]
    return model_of(nodes, [tensor("trips", INT64, [])], tensor("y", FLOAT, []), yes=True, zero=np.float32(0))


def upload_targets(client: Client) -> None:
    """Each is also run once, so that no row pays for loading a network."""

    def upload(name: str, model: bytes, feed: dict, **options: object) -> None:
        client.optimize(model, options, samples=[feed], name=name)
        client.infer(name, feed)

    def summed(*nodes: object, given: object) -> bytes:
        return model_of(
            [*nodes, node("ReduceSum", ["x"], ["y"], keepdims=0)], [given], tensor("y", FLOAT, [])
        )

    tile_inputs = [tensor("text", STRING, ["n"]), tensor("times", INT64, [1])]
    tile = model_of([node("Tile", ["text", "times"], ["y"])], tile_inputs, tensor("y", STRING, ["m"]))
    upload("tile", tile, {"text": np.array(["a"]), "times": [2]})
    upload("sum", summed(given=tensor("x", FLOAT, ["rows", "columns"])), {"x": np.ones((2, 2))})
    upload("slow", loop([node("Cos", ["sum"], ["more"])]), {"trips": 2})
    upload("empty-loop", loop([]), {"trips": 2})
    for index in range(4):
        fill = node("ConstantOfShape", ["size"], ["x"], value=numpy_helper.from_array(np.float32([index])))
        model = summed(fill, given=tensor("size", INT64, [1]))
        upload(f"large-{index}", model, {"size": [2]}, backends=["CpuOrt"])
    for name, feed in FAULTS.items():
        upload(name, (rig.ROOT / "tests/faults" / f"{name}.onnx").read_bytes(), feed, backends=["CpuOrt"])
    # In so old an opset, nothing keeps ONNX Runtime from the division that crashes it.
    a, b, y = (tensor(name, INT64, ["rows"]) for name in "aby")
    upload(
        "crash",
        model_of([node("Div", ["a", "b"], ["y"])], [a, b], y, 9),
        {"a": [4], "b": [2]},
        backends=["CpuOrt"],
    )
    with tempfile.TemporaryDirectory() as folder:
        for name, repository in TOKENIZERS.items():
            client.optimize(tiny_reranker(Path(folder), repository), name=name)
            client.rerank(name, "a", ["b"])


def tiny_reranker(folder: Path, tokenizer_of: str) -> Path:
    """A real tokenizer before a model that costs nothing."""
    nodes = [node("Cast", ["input_ids"], ["x"], to=FLOAT), node("ReduceMean", ["x"], ["logits"], axes=[1])]
    ports = [tensor("input_ids", INT64, ["batch", "seq"])], tensor("logits", FLOAT, ["batch", 1])
    (folder / "model.onnx").write_bytes(model_of(nodes, *ports))
    shutil.copyfile(hf_hub_download(tokenizer_of, "tokenizer.json"), folder / "tokenizer.json")
    return folder


def request(network: str, inputs: dict, **fields: object) -> bytes:
    return json.dumps({"network": network, "inputs": inputs, **fields}).encode()


def post(address: str, body: bytes, path: str = "/infer") -> int:
    connection = HTTPConnection(address, timeout=120)
    connection.request("POST", path, body)
    with connection.getresponse() as reply:
        reply.read()
    connection.close()
    return reply.status


def hang_up(address: str) -> str:
    body, (host, port) = request("slow", {"trips": 2**62}), address.split(":")
    with ExitStack() as connections:
        for _ in range(30):
            connection = connections.enter_context(socket.create_connection((host, int(port))))
            connection.sendall(
                b"POST /infer HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)
            )
        time.sleep(1)
    return f"then {post(address, request('slow', {'trips': 1}, timeout_ms=1000))}"


@cache
def large_json(nested: bool, protocol: bool) -> bytes:
    item, last = (b"0.5],[", b"0.5") if nested else (b"0.5,", b"NaN")
    count = BODY_BYTES // len(item)
    data = b"[[%b%b]]" % (item * (count - 1), last)
    if not protocol:
        return b'{"network": "sum", "inputs": {"x": %b}}' % data
    shape = (count, 1) if nested else (1, count)
    return b'{"inputs": [{"name": "x", "datatype": "FP32", "shape": [%d, %d], "data": %b}]}' % (*shape, data)


def send_json(address: str, nested: bool, protocol: bool) -> int:
    return post(address, large_json(nested, protocol), "/v2/models/sum/infer" if protocol else "/infer")


def large_runs(address: str) -> int:
    return max(post(address, request(f"large-{index}", {"size": [110_000_000]})) for index in range(4))


def send_fault(address: str, name: str) -> int:
    case = json.loads((rig.ROOT / "tests/faults" / f"{name}.json").read_text())
    return post(address, request(name, case["requests"][0]["inputs"]))


def rerank(address: str, model: str, documents: list, **fields: object) -> int:
    body = {"model": model, "query": "a", "documents": documents, **fields}
    return post(address, json.dumps(body).encode(), "/v2/rerank")


def reload_tokenizer(address: str) -> int:
    post(address, b"", "/v2/repository/models/xlm-r/unload")
    return rerank(address, "xlm-r", ["b"])


ROWS: dict[str, Callable[[str], object]] = {
    "30 clients hang up": hang_up,
    "100 MB with a NaN, /infer": partial(send_json, nested=False, protocol=False),
    "100 MB with a NaN, /v2": partial(send_json, nested=False, protocol=True),
    "100 MB nested, /infer": partial(send_json, nested=True, protocol=False),
    "100 MB nested, /v2": partial(send_json, nested=True, protocol=True),
    "Tile of a long string": partial(
        post, body=request("tile", {"text": ["a" * 100_000], "times": [30_000]})
    ),
    "Large runs on four networks": large_runs,
    "An unknown field": partial(post, body=request("sum", {}, remarks="")),
    "An endless empty Loop": partial(post, body=request("empty-loop", {"trips": 2**62}, timeout_ms=1000)),
    **{name: partial(send_fault, name=name) for name in FAULTS},
    "A crash of the worker": partial(post, body=request("crash", {"a": [-(2**63)], "b": [-1]})),
    "Spaces, then dots": partial(rerank, model="bert", documents=[" " * 2_000_000 + "." * 6_000_000]),
    "Eight 1 MB texts that time out": partial(
        rerank, model="xlm-r", documents=["ab" * 500_000] * 8, timeout_ms=20
    ),
    "Documents with long lists, returned": partial(
        rerank, model="bert", documents=[{"text": "b", "numbers": [0.5] * 400_000}], return_documents=True
    ),
    "Loading XLM-R's tokenizer": reload_tokenizer,
}


def harm(row: str, address: str, seconds: float) -> Counter[object]:
    os.nice(19)  # It stands for another machine, and should not take the server's cores.
    replies, end = Counter[object](), time.monotonic() + seconds
    while time.monotonic() < end:
        replies[ROWS[row](address)] += 1
        time.sleep(0.01)
    return replies


@dataclass
class Observer:
    """The well-behaved client. Between its requests it probes liveness and reads the server's memory."""

    server: rig.Running
    body: bytes
    rate: float

    def watch(self, until: Callable[[], bool]) -> tuple[list[float], int, float, int]:
        """Latencies and the slowest probe in milliseconds, failures, and the peak of memory."""
        connection = HTTPConnection(self.server.url.removeprefix("http://"), timeout=120)

        def failed(*arguments: object) -> bool:
            connection.request(*arguments)
            reply = connection.getresponse()
            return not reply.read() or reply.status != 200

        latencies, failures, slowest_probe, peak = [], 0, 0.0, 0
        due = time.perf_counter()
        while not until():
            due += 1 / self.rate
            time.sleep(max(due - time.perf_counter(), 0))
            failures += failed("POST", "/v2/models/good/infer", self.body)
            latencies.append(((answered := time.perf_counter()) - due) * 1000)
            if len(latencies) % 5 == 0:
                failures += failed("GET", "/health/live")
                slowest_probe = max(slowest_probe, (time.perf_counter() - answered) * 1000)
                peak = max(peak, self.server.resident_bytes())
        connection.close()
        return latencies, failures, slowest_probe, peak

    def quiet(self, seconds: float) -> list[float]:
        end = time.monotonic() + seconds
        return self.watch(lambda: time.monotonic() > end)[0]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--minilm", type=Path, help="all-MiniLM-L6-v2 as ONNX; by default, a tiny classifier")
    parser.add_argument("--seconds", type=float, default=6, help="of each row")
    parser.add_argument("--rate", type=float, default=50, help="well-behaved requests a second")
    parser.add_argument("--rows", nargs="+", default=[""], help="only rows whose name has one of these texts")
    arguments = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as name,
        rig.narrowcast(folder := Path(name), engine.default_threads()) as server,
        multiprocessing.get_context("spawn").Pool(1) as other_client,
    ):
        feed = (
            rig.token_feed(arguments.minilm, 16) if arguments.minilm else {"x": np.ones((1, 4), np.float32)}
        )
        with Client(server.url) as client:
            model = arguments.minilm or rig.write_tiny_model(folder / "tiny.onnx")
            client.optimize(model, {"reduce_fp32_to_bf16": True}, samples=[feed], name="good")
            upload_targets(client)
            client.infer("good", feed)
        observer = Observer(server, rig.protocol_body(feed).encode(), arguments.rate)
        print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
        before, missed = observer.quiet(arguments.seconds / 2), []
        for row in (row for row in ROWS if any(text in row for text in arguments.rows)):
            resident = server.resident_bytes()
            harming = other_client.apply_async(
                harm, (row, server.url.removeprefix("http://"), arguments.seconds)
            )
            latencies, failures, probe, peak = observer.watch(harming.ready)
            time.sleep(0.2)
            after = observer.quiet(arguments.seconds / 2)
            quiet, loud = np.percentile(before + after, 99), np.percentile(latencies, 99)
            replies = ", ".join(f"{count} x {status}" for status, count in harming.get().items())
            print(
                f"| {row} | {replies} | {quiet:.1f} | {loud:.1f} | {loud / quiet:.1f} | {failures} | {probe:.0f} "
                f"| {(peak - resident) / 1e6:+.0f} | {(server.resident_bytes() - resident) / 1e6:+.0f} |",
                flush=True,
            )
            before = after
            if failures or loud > WORST_RATIO * quiet:
                missed.append(row)
    if missed:
        sys.exit(f"Not isolated: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
