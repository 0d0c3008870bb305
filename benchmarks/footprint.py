"""Resident memory and time to be ready: a saved network beside an ONNX Runtime session, each in a new process.

Both have their imports done and their files in the page cache. Memory is read after requests of 8 to 128 tokens.
"""

import argparse
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import peers
import psutil
import zoo

import engine

PRECISIONS = {
    "fp16": engine.Options(reduce_fp32_to_fp16=True),
    "bf16": engine.Options(reduce_fp32_to_bf16=True),
}


def load_and_serve(name: str, path: Path) -> tuple[float, float, float]:
    """Milliseconds to load, milliseconds to the first answer, and megabytes added."""
    if path.is_file():
        import onnxruntime  # noqa: F401
    process, threads = psutil.Process(), engine.default_threads()
    feeds = [zoo.request(name, tokens, seed=seed) for seed in range(8) for tokens in (8, 32, 128)]
    before, start = process.memory_info().rss, time.perf_counter()
    run = peers.onnx_runtime(path, threads) if path.is_file() else engine.load(path).run
    loaded = time.perf_counter()
    run(feeds[0])
    answered = time.perf_counter()
    for feed in feeds:
        run(feed)
    return (loaded - start) * 1e3, (answered - start) * 1e3, (process.memory_info().rss - before) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="distilbert", choices=zoo.TEXT_MODELS)
    name = parser.parse_args().model
    with tempfile.TemporaryDirectory() as folder:
        paths = {"ONNX Runtime": zoo.path_of(name)} | {key: Path(folder) / key for key in PRECISIONS}
        for key, options in PRECISIONS.items():
            engine.optimize(zoo.path_of(name), options).save(paths[key])
        runs: dict[str, list[tuple[float, ...]]] = {key: [] for key in paths}
        with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
            for _ in range(3):
                for key, path in paths.items():
                    runs[key].append(pool.submit(load_and_serve, name, path).result())

    medians = {key: list(map(statistics.median, zip(*found, strict=True))) for key, found in runs.items()}
    print("| | Loaded, ms | First answer, ms | Memory added, MB |\n|---|---|---|---|")
    for key, figures in medians.items():
        print(f"| {key} |", " | ".join(f"{figure:.0f}" for figure in figures), "|")


if __name__ == "__main__":
    main()
