"""Times TFLite files in the engine and in LiteRT, with the same threads.

    python benchmarks/litert.py MODEL.tflite... [--threads 1 2] [--batch 1]

Prints a Markdown table. Dynamic sizes are set to the batch size.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter

import engine

os.environ["CUDA_VISIBLE_DEVICES"] = ""  # These compare CPUs.

Feed = dict[str, Any]
Runner = Callable[[], Feed]

ROUNDS = 7
ROUND_SECONDS = 0.15
SETTLE_SECONDS = 0.05  # Lets the other runtime's threads stop spinning.


def random_feed(network: engine.Network, batch: int) -> Feed:
    random, feed = np.random.default_rng(0), {}
    for info in network.inputs:
        shape = [size if isinstance(size, int) else batch for size in info.shape or []]
        is_float = np.dtype(info.dtype).kind == "f"
        data = random.standard_normal(shape) if is_float else random.integers(0, 100, shape)
        feed[info.name] = data.astype(info.dtype)
    return feed


def litert_runner(data: bytes, feed: Feed, threads: int) -> Runner:
    """LiteRT's default kernels (XNNPACK). Like the engine's, a run includes passing arrays in and out."""
    interpreter = Interpreter(model_content=data, num_threads=threads)
    inputs = {info["index"]: feed[info["name"]] for info in interpreter.get_input_details()}
    outputs = {info["name"]: info["index"] for info in interpreter.get_output_details()}
    for index, array in inputs.items():
        interpreter.resize_tensor_input(index, array.shape)
    interpreter.allocate_tensors()

    def run() -> Feed:
        for index, array in inputs.items():
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return {name: interpreter.get_tensor(index) for name, index in outputs.items()}

    return run


def median_ms(runners: Sequence[Runner]) -> list[float]:
    """The runners take turns, so that a drift in the machine's speed touches them alike."""
    timings: list[list[float]] = [[] for _ in runners]
    for _ in range(ROUNDS):
        for run, seconds in zip(runners, timings, strict=True):
            time.sleep(SETTLE_SECONDS)
            run()
            deadline = time.perf_counter() + ROUND_SECONDS
            while (start := time.perf_counter()) < deadline:
                run()
                seconds.append(time.perf_counter() - start)
    return [1000 * statistics.median(seconds) for seconds in timings]


def worst_error(actual: Feed, expected: Feed) -> float:
    return max(
        float(np.linalg.norm(actual[name].astype(float) - wanted) / np.linalg.norm(wanted.astype(float)))
        for name, wanted in expected.items()
    )


def compare(path: Path, threads: int, batch: int) -> str:
    data = path.read_bytes()
    network = engine.optimize(data, threads=threads)
    feed = random_feed(network, batch)
    litert = litert_runner(data, feed, threads)
    ours, theirs = median_ms([lambda: network.run(feed), litert])
    error = worst_error(network.run(feed), litert())
    return f"| `{path.stem}` | {threads} | {ours:.3f} | {theirs:.3f} | {ours / theirs:.2f} | {error:.0e} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--batch", type=int, default=1)
    arguments = parser.parse_args()
    print("| Model | Threads | Narrowcast, ms | LiteRT, ms | Ratio | Relative L2 difference |")
    print("|---|---|---|---|---|---|")
    for path in arguments.models:
        for threads in arguments.threads:
            print(compare(path, threads, arguments.batch), flush=True)


if __name__ == "__main__":
    main()
