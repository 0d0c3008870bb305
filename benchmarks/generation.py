"""A decoder over HTTP, in turns with llama.cpp in this process, on the same weights and threads.

python benchmarks/generation.py build        # Keeps its networks and GGUF files for the other two.
python benchmarks/generation.py speed
python benchmarks/generation.py perplexity
"""

import argparse
import itertools
import statistics
import sys
import time
from collections.abc import Callable, Container, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import httpx2
import numpy as np
import real_inputs
from huggingface_hub import snapshot_download
from llama_peer import Peer, gguf_file
from timing import describe_machine

from engine.generation.sampling import log_softmax
from engine.precisions import PRECISIONS
from service.client import Client

sys.path.append(str(Path(__file__).parent / "http"))
import rig

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RIVALS = {"fp16": "F16", "int8": "Q8_0", "int4": "Q4_0"}
PROMPT, WRITTEN, CLIENTS, LONG, ARTICLES = 256, 64, 8, 2048, 32
CACHE_BYTES = 30 * 2 * 3 * 64 * 2  # For a token: 30 layers, a key and a value, 3 heads of 64, 16 bits.
_PAUSE = 0.05  # For one rival's threads to stop spinning.


class Ours:
    def __init__(self, url: str, model: str) -> None:
        self._http, self._model, self._keys = (
            httpx2.Client(base_url=url, timeout=120),
            model,
            itertools.count(),
        )

    def complete(self, prompt: str, count: int, key: str | None = None, **fields: Any) -> Any:
        """A prefix is reused only under the same `key`."""
        body = {
            "model": self._model,
            "prompt": prompt,
            "max_tokens": count,
            "temperature": 0,
            "ignore_eos": True,
        }
        headers = {"authorization": f"Bearer {key or f'{time.time()}-{next(self._keys)}'}"}
        reply = self._http.post("/v1/completions", json=body | fields, headers=headers).raise_for_status()
        if fields.get("stream"):
            assert reply.text.endswith("[DONE]\n\n")
            return None
        usage = (document := reply.json())["usage"]
        assert usage["completion_tokens"] == count
        assert key or not usage["prompt_tokens_details"]["cached_tokens"]
        return document

    def together(self, pool: ThreadPoolExecutor, **fields: Any) -> None:
        list(pool.map(lambda client: self.complete(str(client), WRITTEN, **fields), range(CLIENTS)))

    def tokens(self, text: str) -> list[dict[str, Any]]:
        return self._http.post("/tokenize", json={"model": self._model, "inputs": text}).json()[0]

    def prompt_of(self, length: int) -> tuple[str, list[int]]:
        text = " ".join(articles())[: 6 * length]
        tokens = self.tokens(text)[:length]
        assert len(tokens) == length
        return text[: tokens[-1]["stop"]], [token["id"] for token in tokens]


def articles() -> list[str]:
    """News, which is unlike the samples: those are the model's own writing."""
    return [" ".join(sentences) for sentences in real_inputs.news()[:ARTICLES]]


def in_turns(jobs: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Median seconds, after a round to warm up."""
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for _, (name, job) in itertools.product(range(rounds + 1), jobs.items()):
        time.sleep(_PAUSE)
        start = time.perf_counter()
        job()
        times[name].append(time.perf_counter() - start)
    return {name: statistics.median(found[1:]) for name, found in times.items()}


def bandwidth(threads: int) -> float:
    """Bytes a second that the threads read from memory."""
    parts = np.split(np.ones(threads * (32 << 20), np.uint64), threads)
    with ThreadPoolExecutor(threads) as pool:
        return (
            sum(part.nbytes for part in parts) / in_turns({"": lambda: list(pool.map(np.max, parts))}, 5)[""]
        )


def build(client: Client, names: Container[str]) -> None:
    start = time.perf_counter()
    client.optimize(f"hf://{MODEL}", name="fp32", replace=True)
    print(f"Exported and built in float32: {time.perf_counter() - start:.0f} s")
    for each in PRECISIONS:
        if each.name in names:
            start = time.perf_counter()
            network = client.optimize(source="fp32", options={each.option: True}, name=each.name)
            print(f"{each.name}: {time.perf_counter() - start:.0f} s, {network.accuracy.divergence}")


def speed(client: Client, url: str, name: str, file: Path, threads: int, rounds: int) -> None:
    ours, size = Ours(url, name), client.network(name).summary.weight_bytes_after
    (text, ids), (long, _) = ours.prompt_of(PROMPT), ours.prompt_of(LONG)
    with ThreadPoolExecutor(CLIENTS) as pool:
        jobs: dict[str, Callable[[], object]] = {
            "prompt": partial(ours.complete, text, 1),
            "whole": partial(ours.complete, "A", WRITTEN),
            "streamed": partial(ours.complete, "A", WRITTEN, stream=True),
            "together": partial(ours.together, pool),
            "together streamed": partial(ours.together, pool, stream=True),
            "long": partial(ours.complete, long, WRITTEN, "long"),
            "long start": partial(ours.complete, long, 1, "long"),
        }
        for flash in (False, True):  # It gets whichever is faster.
            peer = Peer(file, threads, flash_attention=flash)
            jobs[f"their prompt {flash}"] = partial(peer.logits, ids)
            jobs[f"their text {flash}"] = partial(peer.generate, ids[0], WRITTEN)
        took = in_turns(jobs, rounds)
    prompt, writing = (
        min(took[f"their {job} {flash}"] for flash in (False, True)) for job in ("prompt", "text")
    )
    print(f"{name} / {RIVALS[name]}, in tokens a second")
    for label, count, own, theirs in (
        ("prompt", PROMPT, took["prompt"], prompt),
        ("generating", WRITTEN, took["whole"], writing),
        ("streamed", WRITTEN, took["streamed"], writing),
    ):
        print(f"  {label}: {count / own:,.0f} / {count / theirs:,.0f} = {theirs / own:.2f}x")
    step, long_step = took["whole"] / WRITTEN, (took["long"] - took["long start"]) / (WRITTEN - 1)
    print(f"  weights read: {size / step / 1e9:.0f} GB/s, of the memory's {bandwidth(threads) / 1e9:.0f}")
    whole, streamed = took["whole"] / took["together"], took["streamed"] / took["together streamed"]
    print(f"  {CLIENTS} clients over one: {CLIENTS * whole:.1f}x, and streamed {CLIENTS * streamed:.1f}x")
    explained = step * (size + LONG * CACHE_BYTES) / size
    print(f"  a step: {step * 1e3:.2f} ms; at {LONG} tokens {long_step * 1e3:.2f}", end=", ")
    print(f"where its bytes explain {explained * 1e3:.2f}")


def perplexity(client: Client, url: str, files: Mapping[str, Path], threads: int) -> None:
    def own_loss(name: str) -> float:
        replies = (Ours(url, name).complete(text, 0, echo=True, logprobs=0) for text in articles())
        return -np.mean(
            [each for reply in replies for each in reply["choices"][0]["logprobs"]["token_logprobs"][1:]]
        )

    def their_loss(file: Path) -> float:
        peer = Peer(file, threads, flash_attention=True)
        found = (
            log_softmax(peer.logits(ids[:-1], for_all=True))[np.arange(len(ids) - 1), ids[1:]]
            for ids in texts
        )
        return -np.concatenate(list(found)).mean(dtype=float)

    texts = [[token["id"] for token in Ours(url, "fp32").tokens(text)] for text in articles()]
    exact = own_loss("fp32")
    print(
        f"In float32, {np.exp(exact):.2f} on {sum(map(len, texts)):,} tokens. Its rise, and the weights' size:"
    )
    for name, file in files.items():
        size = client.network(name).summary.weight_bytes_after
        print(f"  {name}: {np.expm1(own_loss(name) - exact):+.2%}, {size / 1e6:.1f} MB", end="; ")
        print(
            f"{RIVALS[name]}: {np.expm1(their_loss(file) - exact):+.2%}, {file.stat().st_size / 1e6:.1f} MB"
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=["build", "speed", "perplexity"])
    parser.add_argument("--precisions", nargs="+", choices=RIVALS, default=list(RIVALS))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", type=Path, default=Path(__file__).parent / "models" / "generation")
    asked = parser.parse_args()
    asked.folder.mkdir(parents=True, exist_ok=True)
    weights = Path(snapshot_download(MODEL, allow_patterns=["config.json", "model.safetensors"]))
    print(describe_machine(asked.threads))
    with rig.narrowcast(asked.folder, asked.threads) as server, Client(server.url) as client:
        if asked.what == "build":
            build(client, asked.precisions)
        files = {name: gguf_file(weights, asked.folder, RIVALS[name]) for name in asked.precisions}
        if asked.what == "perplexity":
            perplexity(client, server.url, files, asked.threads)
        for name, file in files.items() if asked.what == "speed" else ():
            speed(client, server.url, name, file, asked.threads, asked.rounds)


if __name__ == "__main__":
    main()
