"""Texts a second through a server on this machine's GPU, beside sentence-transformers in this process."""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import httpx
import numpy as np

import engine
from engine.text.builtin_texts import TEXTS
from service.client import Client

sys.path.append(str(Path(__file__).parent / "http"))
import rig

WORDS = {"sentences": (5, 33), "paragraphs": (40, 125)}  # They make about 25 and 105 tokens.


def made_up_texts(count: int, fewest: int, most: int) -> list[str]:
    random, words = (
        np.random.default_rng(0),
        [word for text in TEXTS for word in text.split() if word.isascii()],
    )
    return [" ".join(random.choice(words, length)) for length in random.integers(fewest, most + 1, count)]


def over_http(http: httpx.Client, clients: int, per_request: int, texts: Sequence[str]) -> None:
    def post(first: int) -> None:
        request = {"input": texts[first : first + per_request], "encoding_format": "base64"}
        http.post("/v1/embeddings", json=request).raise_for_status()

    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(post, range(0, len(texts), per_request)))


def per_second(embed: Callable[[Sequence[str]], object], texts: Sequence[str]) -> float:
    start = time.perf_counter()
    embed(texts)
    return len(texts) / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder with an ONNX file that pools by the mean, or hf://OWNER/NAME")
    parser.add_argument("--peer", help="the same model, as sentence-transformers loads it")
    parser.add_argument("--texts", type=int, default=8192)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    with (
        tempfile.TemporaryDirectory() as scratch,
        rig.narrowcast(Path(scratch), engine.default_threads()) as server,
    ):
        with Client(server.url) as client:
            client.optimize(arguments.model, {"reduce_fp32_to_fp16": True, "pooling": "mean"}, name="model")
        with httpx.Client(base_url=server.url, timeout=60) as http:
            reply = http.post("/v1/embeddings", json={"input": "A text.", "layers": True}).raise_for_status()
            print("On", ", ".join(sorted({layer["backend"] for layer in reply.json()["layers"]})))
            rivals: dict[str, Callable[[Sequence[str]], object]] = {
                f"Narrowcast, {clients} x {size} texts at a time": partial(over_http, http, clients, size)
                for clients, size in ((1, 1024), (4, 512))
            }
            if arguments.peer:
                from sentence_transformers import SentenceTransformer

                peer = SentenceTransformer(arguments.peer, device="cuda").half()
                rivals |= {
                    f"sentence-transformers, batches of {size}": partial(peer.encode, batch_size=size)
                    for size in (128, 512)
                }
            for kind, lengths in WORDS.items():
                texts = made_up_texts(arguments.texts, *lengths)
                rates = [
                    {name: per_second(embed, texts) for name, embed in rivals.items()}
                    for _ in range(arguments.rounds + 1)
                ]
                print(f"\n| {len(texts):,} {kind} | Texts a second |\n|---|---|")
                for name in rivals:  # The first round warms up.
                    print(
                        f"| {name} | {statistics.median(turn[name] for turn in rates[1:]):,.0f} |", flush=True
                    )


if __name__ == "__main__":
    main()
