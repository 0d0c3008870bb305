"""Any ONNX files on the default backends, as a speed-up over ONNX Runtime. Inputs are made up."""

import argparse
from pathlib import Path

import numpy as np
import peers
from latency import PRECISIONS, narrowcast
from timing import interleaved_ms

import engine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    threads, precisions = engine.default_threads(), ("fp32", "fp16", "bf16")
    print("| Model | ONNX Runtime, ms |", " | ".join(precisions), "|\n|---|---|---|---|---|")
    for model in parser.parse_args().models:
        network, random = engine.optimize(model), np.random.default_rng(0)
        tried = network.accuracy.inputs
        feed = {
            info.name: np.asarray(random.uniform(found.min, found.max, found.shapes[0])).astype(info.dtype)
            for info in network.inputs
            if (found := tried[info.name])
        }
        runners = {key: narrowcast(model, PRECISIONS[key][0], threads) for key in precisions}
        ms = interleaved_ms({"peer": peers.onnx_runtime(model, threads), **runners}, [feed], rounds=5)
        print(
            f"| {model.stem} | {ms['peer']:.2f} |",
            " | ".join(f"{ms['peer'] / ms[key]:.2f}x" for key in precisions),
            "|",
        )


if __name__ == "__main__":
    main()
