"""Texts a second through a server on this machine's GPU, beside sentence-transformers in this process."""

import argparse
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import engine
from engine.text.builtin_texts import TEXTS
from service.client import Client

sys.path.append(str(Path(__file__).parent / "http"))
import rig

Embed = Callable[[Sequence[str]], Any]

LOADS = ((1, 1024), (4, 512), (8, 512), (32, 1))  # Clients, and the texts of each request.
PEER_BATCHES = (128, 512)
TARGET = 2
WORDS = {"sentences": (5, 33), "paragraphs": (40, 125)}  # They make about 25 and 105 tokens.


def made_up_texts(count: int, fewest: int, most: int) -> list[str]:
    random, words = (
        np.random.default_rng(0),
        [word for text in TEXTS for word in text.split() if word.isascii()],
    )
    return [" ".join(random.choice(words, length)) for length in random.integers(fewest, most + 1, count)]


def per_second(embed: Embed, texts: Sequence[str]) -> float:
    start = time.perf_counter()
    embed(texts)
    return len(texts) / (time.perf_counter() - start)


def peers(model: str) -> dict[str, Embed]:
    from sentence_transformers import SentenceTransformer

    peer = SentenceTransformer(model.removeprefix("hf://"))
    if peer.device.type == "cuda":
        peer.half()
    return {
        f"sentence-transformers on {peer.device.type}, batches of {size}": partial(
            peer.encode, batch_size=size
        )
        for size in PEER_BATCHES
    }


def compare(
    ours: dict[str, Embed], theirs: dict[str, Embed], kind: str, texts: Sequence[str], rounds: int
) -> None:
    rivals = ours | theirs
    # This also warms them up. Each CUDA graph is recorded on its second run, and the median leaves those out.
    vectors = {name: np.asarray(embed(texts), np.float32) for name, embed in rivals.items()}
    units = {name: rows / np.linalg.norm(rows, axis=1, keepdims=True) for name, rows in vectors.items()}
    turns = [{name: per_second(embed, texts) for name, embed in rivals.items()} for _ in range(rounds)]
    rates = {name: statistics.median(turn[name] for turn in turns) for name in rivals}
    best = max(theirs or ours, key=rates.__getitem__)
    print(
        f"\n| {len(texts):,} {kind} | Texts a second | Against {best} | Least cosine to it |\n|---|---|---|---|"
    )
    for name, rate in rates.items():
        cosine = (units[name] * units[best]).sum(axis=1).min()
        print(f"| {name} | {rate:,.0f} | {rate / rates[best]:.2f}x | {cosine:.4f} |", flush=True)
    if theirs:
        print(
            f"\nThe target of {TARGET}x is {'met' if max(rates.values()) >= TARGET * rates[best] else 'MISSED'}."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="an embedder that pools by the mean: a folder, or hf://OWNER/NAME")
    parser.add_argument("--peer", help="the same model, as sentence-transformers loads it")
    parser.add_argument("--texts", type=int, default=8192)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    theirs = peers(arguments.peer) if arguments.peer else {}

    with (
        tempfile.TemporaryDirectory() as scratch,
        (log := Path(scratch, "log")).open("wb") as logging,
        rig.narrowcast(Path(scratch), engine.default_threads(), sees_gpus=True, log=logging) as server,
    ):
        with Client(server.url) as client:
            if not (gpu := client.backends()[0]).available:
                raise SystemExit(f"{gpu.id} is unavailable: {gpu.reason}.")
            options = {"reduce_fp32_to_fp16": True, "pooling": "mean", "truncate": True}
            layers = client.optimize(arguments.model, options, name="model").layers
        products = Counter(
            (layer.backend, layer.dtype, layer.reason) for layer in layers if layer.op == "FullyConnected"
        )
        print(f"\n## {arguments.model} on {gpu.device}\n")
        for (backend, dtype, reason), count in products.items():
            print(f"{count} products are on {backend} in {dtype}: {reason}.")
        ours: dict[str, Embed] = {
            f"Narrowcast, {clients} x {size} texts at a time": partial(rig.embed, server.url, clients, size)
            for clients, size in LOADS
        }
        for kind, lengths in WORDS.items():
            compare(ours, theirs, kind, made_up_texts(arguments.texts, *lengths), arguments.rounds)
        print("\nThe server's log says how it joined the texts, and what failed:\n")
        print(*(line for line in log.read_text().splitlines() if '"message":"request"' not in line), sep="\n")


if __name__ == "__main__":
    main()
