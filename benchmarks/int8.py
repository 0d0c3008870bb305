"""`reduce_fp32_to_int8` beside OpenVINO with NNCF and ONNX Runtime's `quantize_dynamic`: speed, error and size.

Narrowcast and NNCF get the same samples, and errors are measured on inputs of another kind. Everything is at its
defaults. The quantized models are kept in `models/int8/`, and ours are built again once the engine changes.
"""

import argparse
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import peers
import real_inputs
import zoo
from timing import Runner, describe_machine, interleaved_ms

import engine

FOLDER = zoo.FOLDER / "int8"
OURS, NNCF, DYNAMIC = "Narrowcast", "OpenVINO + NNCF", "quantize_dynamic"
NNCF_IN_FLOAT32 = f"{NNCF}, the rest in float32"


def by_narrowcast(name: str, folder: Path) -> None:
    options = engine.Options(reduce_fp32_to_int8=True)
    network = engine.optimize(zoo.path_of(name), options, real_inputs.samples(name))
    network.save(folder)
    network.export_onnx(folder / "model.onnx")


def by_nncf(name: str, folder: Path) -> None:
    import nncf  # With no telemetry, since `peers` hides the package that would send it.
    import openvino

    quantized = nncf.quantize(
        openvino.Core().read_model(zoo.path_of(name)),
        nncf.Dataset(real_inputs.samples(name)),
        model_type=nncf.ModelType.TRANSFORMER if name in zoo.TEXT_MODELS else None,
    )
    openvino.save_model(quantized, folder / "model.xml", compress_to_fp16=False)


def by_onnx_runtime(name: str, folder: Path) -> None:
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(zoo.path_of(name), folder / "model.onnx")


def prepared(name: str, quantize: Callable[[str, Path], None], version: str = "") -> Path:
    parent = FOLDER / name / quantize.__name__
    if not (folder := parent / f"ready{version}").exists():
        shutil.rmtree(parent, ignore_errors=True)
        (unfinished := parent / "unfinished").mkdir(parents=True)
        quantize(name, unfinished)
        unfinished.rename(folder)
    return folder


def load(name: str, threads: int) -> tuple[dict[str, Runner], dict[str, Path]]:
    """Each rival, and the file that holds its weights."""
    ours = prepared(name, by_narrowcast, f"-{engine.fingerprint()[:16]}")
    nncf, dynamic = prepared(name, by_nncf) / "model.xml", prepared(name, by_onnx_runtime) / "model.onnx"
    runners = {
        OURS: engine.load(ours, threads=threads).run,
        NNCF: peers.openvino_default(nncf, threads),
        NNCF_IN_FLOAT32: peers.openvino(nncf, threads),
        DYNAMIC: peers.onnx_runtime(dynamic, threads),
    }
    return runners, {OURS: ours / "model.onnx", NNCF: nncf.with_suffix(".bin"), DYNAMIC: dynamic}


def errors(name: str, runners: Mapping[str, Runner], threads: int) -> dict[str, float]:
    feeds = real_inputs.others(name)

    def answers(run: Callable[[Any], Any]) -> Any:
        def first(outputs: Any) -> Any:
            return next(iter(outputs.values() if isinstance(outputs, Mapping) else outputs))

        return np.concatenate([first(run(feed)).flatten() for feed in feeds]).astype(np.float64)

    exact = answers(peers.onnx_runtime(zoo.path_of(name), threads))
    return {
        key: float(np.linalg.norm(answers(run) - exact) / np.linalg.norm(exact))
        for key, run in runners.items()
    }


def row(label: str, figures: Mapping[str, float], digits: int, verdict: Callable[[float], str]) -> str:
    """OpenVINO gets the better of its default, which is bf16 on some CPUs, and float32 for the other layers."""
    openvino = min(figures[key] for key in (NNCF, NNCF_IN_FLOAT32) if key in figures)
    cells = " | ".join(f"{figure:.{digits}f}" for figure in (figures[OURS], openvino, figures[DYNAMIC]))
    return f"| {label} | {cells} | {verdict(figures[OURS] / min(openvino, figures[DYNAMIC]))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["minilm", "distilbert", "resnet50"])
    parser.add_argument("--tokens", nargs="*", type=int, default=[8, 32, 128])
    parser.add_argument("--threads", type=int, default=engine.default_threads())
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument(
        "--prepare", action="store_true", help="Only quantize the models, which takes minutes."
    )
    arguments = parser.parse_args()

    print(f"{describe_machine(arguments.threads)}\n")
    print(f"| | {OURS} | {NNCF} | {DYNAMIC} | Against the better peer |\n|---|---|---|---|---|")
    for name in arguments.models:
        runners, files = load(name, arguments.threads)
        if arguments.prepare:
            continue
        if name in zoo.TEXT_MODELS:
            requests = {
                f"ms at {count} tokens": [real_inputs.of_length(name, count)] for count in arguments.tokens
            }
        else:  # One crop of each photograph, since an image beyond the calibrated range takes longer.
            requests = {"ms": real_inputs.others(name)[:4]}
        for label, feeds in requests.items():
            ms = interleaved_ms(runners, feeds, arguments.rounds)
            print(row(f"{name}, {label}", ms, 3, lambda share: f"**{1 / share:.2f}x** as fast"), flush=True)
        found = errors(name, runners, arguments.threads)
        print(row(f"{name}, relative error", found, 4, lambda share: f"**{share:.2f}** of its error"))
        sizes = {key: path.stat().st_size / zoo.path_of(name).stat().st_size for key, path in files.items()}
        print(
            row(f"{name}, size over float32's", sizes, 3, lambda share: f"{share:.2f} of its size"),
            flush=True,
        )


if __name__ == "__main__":
    main()
