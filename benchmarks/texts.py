"""Texts a second through MiniLM in int8, and how long one short query waits while a bulk job runs.

Narrowcast gets the texts unsorted, over HTTP, from a client on the same cores. OpenVINO (with NNCF) and ONNX Runtime
(with `quantize_dynamic`) run in this process on texts sorted by length, each at the best of several batch sizes, with
all threads on one batch or a batch for each thread. Everyone's time includes tokenizing and pooling.
"""

import argparse
import base64
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

import httpx2
import int8
import numpy as np
import orjson
import peers
import real_inputs
import zoo
from huggingface_hub import hf_hub_download
from timing import Runner, describe_machine
from tokenizers import Tokenizer

import engine
from service.client import Client

sys.path.append(str(Path(__file__).parent / "http"))
import rig

Embed = Callable[[Sequence[str]], Any]

OURS = "Narrowcast"
BATCH_SIZES = {"sentences": (4, 8, 16, 32, 64), "paragraphs": (1, 2, 4, 8, 16)}
CONNECTIONS, SINGLE_CLIENTS = 2, 32
MOST_TOKENS = 512
QUERY = "how do I get a refund"
TOKENIZER = Tokenizer.from_file(hf_hub_download(zoo.MINILM, "tokenizer.json"))
TOKENIZER.no_padding()
TOKENIZER.enable_truncation(MOST_TOKENS)


def workloads() -> dict[str, list[str]]:
    """News articles that the calibration did not see, as sentences and as runs of three to seven of them."""
    random = np.random.default_rng(0)
    articles = real_inputs.news()[128:]
    sentences = [sentence for article in articles for sentence in article]
    paragraphs = [" ".join(article[: random.integers(3, 8)]) for article in articles]
    return {"sentences": random.permutation(sentences)[:640].tolist(), "paragraphs": paragraphs[:128]}


def in_process(runners: Sequence[Runner], batch_size: int, texts: Sequence[str]) -> Any:
    """Each runner takes the next batch when it is free."""
    ids = [encoding.ids for encoding in TOKENIZER.encode_batch_fast(list(texts))]
    order = sorted(range(len(ids)), key=lambda index: -len(ids[index]))
    batches = iter([order[first : first + batch_size] for first in range(0, len(order), batch_size)])
    vectors = np.empty((len(texts), 384), np.float32)

    def work(run: Runner) -> None:
        for batch in batches:
            padded = np.zeros((len(batch), len(ids[batch[0]])), np.int64)
            for row, index in zip(padded, batch, strict=True):
                row[: len(ids[index])] = ids[index]
            mask = (padded != 0).astype(np.int64)
            outputs: Any = run({"input_ids": padded, "attention_mask": mask, "token_type_ids": 0 * mask})
            vectors[batch] = (mask[:, None].astype(np.float32) @ outputs[0])[:, 0]

    with ThreadPoolExecutor(len(runners)) as pool:
        list(pool.map(work, runners))
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def over_http(http: httpx2.Client, texts: Sequence[str]) -> Any:
    body = {"model": "minilm", "input": texts, "encoding_format": "base64"}
    reply = orjson.loads(http.post("/v1/embeddings", content=orjson.dumps(body)).raise_for_status().content)
    return np.array([np.frombuffer(base64.b64decode(item["embedding"]), "<f4") for item in reply["data"]])


def in_bulk(http: httpx2.Client, per_request: int, texts: Sequence[str]) -> Any:
    requests = [texts[first : first + per_request] for first in range(0, len(texts), per_request)]
    with ThreadPoolExecutor(CONNECTIONS) as pool:
        return np.concatenate(list(pool.map(partial(over_http, http), requests)))


def peer_setups(threads: int) -> dict[str, dict[str, list[Runner]]]:
    """For each row of the table, the ways to set it up, each with a runner for every stream."""
    import openvino

    def streams(**hints: str) -> list[Runner]:
        settings = {
            "INFERENCE_NUM_THREADS": threads,
            "NUM_STREAMS": threads,
            "PERFORMANCE_HINT": "THROUGHPUT",
        }
        compiled = openvino.Core().compile_model(nncf, "CPU", settings | hints)
        requests = [compiled.create_infer_request() for _ in range(threads)]
        return [partial(request.infer, share_inputs=True, share_outputs=True) for request in requests]

    nncf = int8.prepared("minilm", int8.by_nncf) / "model.xml"
    dynamic = int8.prepared("minilm", int8.by_onnx_runtime) / "model.onnx"
    others = {"": {}, ", the rest in float32": {"INFERENCE_PRECISION_HINT": "f32"}}
    return {
        f"{int8.NNCF}, one stream": {
            name: [peers.openvino_default(nncf, threads, **hints)] for name, hints in others.items()
        },
        f"{int8.NNCF}, {threads} streams": {name: streams(**hints) for name, hints in others.items()},
        f"{int8.DYNAMIC}, one stream": {"": [peers.onnx_runtime(dynamic, threads)]},
        f"{int8.DYNAMIC}, {threads} streams": {"": [peers.onnx_runtime(dynamic, 1)] * threads},
    }


def per_second(embed: Embed, texts: Sequence[str]) -> float:
    time.sleep(0.1)  # The last rival's threads stop spinning.
    started = time.perf_counter()
    embed(texts)
    return len(texts) / (time.perf_counter() - started)


def best_of_each_peer(
    setups: dict[str, dict[str, list[Runner]]], batch_sizes: Sequence[int], texts: Sequence[str]
) -> dict[str, Embed]:
    """The set-up is chosen at the middle batch size, and then the batch size, each after a pass to warm up."""

    @cache
    def speed(peer: str, setup: str, size: int) -> float:
        return max(per_second(partial(in_process, setups[peer][setup], size), texts[::2]) for _ in range(2))

    best: dict[str, Embed] = {}
    for peer, own in setups.items():
        setup = max(own, key=lambda setup: speed(peer, setup, batch_sizes[2]))
        size = max(batch_sizes, key=partial(speed, peer, setup))
        best[f"{peer}{setup}, batches of {size}"] = partial(in_process, own[setup], size)
    return best


def query_ms(http: httpx2.Client, seconds: float) -> str:
    times, end, random = [], time.perf_counter() + seconds, np.random.default_rng(0)
    while (started := time.perf_counter()) < end:
        over_http(http, [QUERY])
        times.append((time.perf_counter() - started) * 1e3)
        time.sleep(random.uniform(0, 0.02))  # Or each query would arrive just as a run begins.
    return f"median {np.median(times):.1f} ms, 99th percentile {np.percentile(times, 99):.1f} ms, of {len(times)}"


def query_ms_beside(http: httpx2.Client, bulk: Sequence[str], seconds: float) -> str:
    done = threading.Event()

    def keep_busy() -> None:
        while not done.is_set():
            over_http(http, bulk)

    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(keep_busy)
        try:
            return query_ms(http, seconds)
        finally:
            done.set()
            job.result()


def compare(rivals: dict[str, Embed], kind: str, texts: Sequence[str], rounds: int, threads: int) -> None:
    tokens = statistics.fmean(len(encoding.ids) for encoding in TOKENIZER.encode_batch_fast(list(texts)))
    exact = in_process([peers.onnx_runtime(zoo.path_of("minilm"), threads)], 8, texts[:64])
    cosines = {name: (embed(texts)[:64] * exact).sum(axis=1).mean() for name, embed in rivals.items()}
    rates = [{name: per_second(embed, texts) for name, embed in rivals.items()} for _ in range(rounds)]
    print(
        f"\n| {len(texts)} {kind} of {tokens:.0f} tokens | Texts a second | Ours against it | Cosine to float32 |"
    )
    print("|---|---|---|---|")
    medians = {name: round(statistics.median(turn[name] for turn in rates), 1) for name in rivals}
    for name, rate in medians.items():
        print(f"| {name} | {rate:,.1f} | {medians[OURS] / rate:.2f}x | {cosines[name]:.4f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=engine.default_threads())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=10, help="Of queries beside the bulk job.")
    arguments = parser.parse_args()
    threads, texts, setups = arguments.threads, workloads(), peer_setups(arguments.threads)
    print(describe_machine(threads))

    with tempfile.TemporaryDirectory() as scratch, rig.narrowcast(Path(scratch), threads) as server:
        (samples := Path(scratch) / "samples.txt").write_text("\n".join(real_inputs.news_leads()), "utf-8")
        with Client(server.url) as client:
            options = {
                "reduce_fp32_to_int8": True,
                "pooling": "mean",
                "max_tokens": MOST_TOKENS,
                "truncate": True,
            }
            client.optimize(f"hf://{zoo.MINILM}", options, samples=samples, name="minilm")
        with httpx2.Client(base_url=server.url, timeout=60) as http:
            for kind, its in texts.items():
                rivals = {
                    OURS: partial(in_bulk, http, len(its) // 4),
                    **best_of_each_peer(setups, BATCH_SIZES[kind], its),
                }
                compare(rivals, kind, its, arguments.rounds, threads)
            singles = partial(rig.embed, server.url, SINGLE_CLIENTS, 1)
            rates = [per_second(singles, texts["sentences"] * 2) for _ in range(arguments.rounds)]
            print(
                f"\n{SINGLE_CLIENTS} clients with one sentence each: {statistics.median(rates):,.0f} a second."
            )
            print(f"One query on an idle server: {query_ms(http, arguments.seconds / 5)}.")
            print(f"Beside a bulk job: {query_ms_beside(http, texts['paragraphs'], arguments.seconds)}.")


if __name__ == "__main__":
    main()
