"""Latency at batch 1 beside ONNX Runtime in float32, and optionally OpenVINO.

Networks are saved and loaded again first, so that they run memory-mapped, as the service runs them.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import peers
import zoo
from timing import Runner, interleaved_ms

import engine

PRECISIONS = {
    "fp32": engine.Options(),
    "fp16": engine.Options(reduce_fp32_to_fp16=True),
    "bf16": engine.Options(reduce_fp32_to_bf16=True),
    # No search: speed is measured with every FullyConnected in int8.
    "hybrid": engine.Options(hybrid_int8=True, guard=False),
}
PEERS = {
    "onnxruntime": peers.onnx_runtime,
    "openvino": peers.openvino,
    "onnxruntime-int8": peers.onnx_runtime_int8,
}
VARYING = "varying"


def narrowcast(model: Path, options: engine.Options, threads: int) -> Runner:
    with tempfile.TemporaryDirectory() as folder:
        engine.optimize(model, options, threads=threads).save(folder)
        return engine.load(folder, threads=threads).run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models", nargs="*", default=["minilm", "distilbert"], help=f"minilm, {', '.join(zoo.EXPORTS)}"
    )
    parser.add_argument(
        "--tokens", nargs="+", default=["8", "32", "128", VARYING], help=f"{VARYING}: 4 to 35, shuffled"
    )
    parser.add_argument("--precisions", nargs="+", default=["fp16", "bf16"], choices=PRECISIONS)
    parser.add_argument("--peers", nargs="+", default=["onnxruntime"], choices=PEERS)
    parser.add_argument("--threads", type=int, default=engine.default_threads())
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()

    columns = [*arguments.peers, *arguments.precisions]
    print(f"Milliseconds on {arguments.threads} threads, and the speed-up over the fastest float32 peer.\n")
    print("| model | tokens |", " | ".join(columns), "|\n|" + "---|" * (2 + len(columns)))
    for name in arguments.models:
        model = zoo.path_of(name)
        runners = {peer: PEERS[peer](model, arguments.threads) for peer in arguments.peers}
        runners |= {
            key: narrowcast(model, PRECISIONS[key], arguments.threads) for key in arguments.precisions
        }
        for tokens in arguments.tokens if name in zoo.TEXT_MODELS else ["1"]:
            lengths = (
                np.random.default_rng(0).permutation(range(4, 36)) if tokens == VARYING else [int(tokens)]
            )
            times = interleaved_ms(
                runners, [zoo.request(name, length) for length in lengths], arguments.rounds
            )
            best = min(times[peer] for peer in arguments.peers if not peer.endswith("int8"))
            cells = [f"{times[peer]:.2f}" for peer in arguments.peers]
            cells += [f"{times[key]:.2f} ({best / times[key]:.2f}x)" for key in arguments.precisions]
            print(
                f"| {name} | {tokens if name in zoo.TEXT_MODELS else ''} |",
                " | ".join(cells),
                "|",
                flush=True,
            )


if __name__ == "__main__":
    main()
