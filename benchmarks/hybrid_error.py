"""The error of int8 weights beside that of ONNX Runtime's `quantize_dynamic`, on real sentences without padding."""

import argparse
from typing import Any

import numpy as np
import peers
import zoo

import engine


def real_tokens(result: Any, mask: Any) -> Any:
    return result[mask == 1] if result.ndim == 3 else result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=zoo.TEXT_MODELS)
    threads = engine.default_threads()
    print("| Model | hybrid | quantize_dynamic |\n|---|---|---|")
    for name in parser.parse_args().models:
        model, feed = zoo.path_of(name), zoo.sentences(name)
        [ours] = engine.optimize(model, engine.Options(hybrid_int8=True, guard=False)).run(feed).values()
        [exact], [theirs] = (
            peer(model, threads)(feed) for peer in (peers.onnx_runtime, peers.onnx_runtime_int8)
        )
        exact, *others = (real_tokens(result, feed["attention_mask"]) for result in (exact, ours, theirs))
        print(
            f"| {name} |",
            " | ".join(f"{np.linalg.norm(other - exact) / np.linalg.norm(exact):.3f}" for other in others),
            "|",
        )


if __name__ == "__main__":
    main()
