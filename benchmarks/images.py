"""JPEGs of 640 x 480 a second through ResNet-50 in int8.

Narrowcast gets the files over HTTP, from a client on the same cores. OpenVINO (with NNCF) runs in this process, with
all threads on one image or a stream for each thread. Both decode and resize with the same code, and both are calibrated
on the same photographs.
"""

import argparse
import base64
import io
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import httpx2
import int8
import numpy as np
import orjson
import peers
import real_inputs
from timing import Runner, describe_machine

import engine
from engine.images.decoding import decode
from engine.images.preprocessing import Preprocessing
from service.client import Client

sys.path.append(str(Path(__file__).parent / "http"))
import rig

OURS, PER_REQUEST, CONNECTIONS = "Narrowcast", 8, 3
HOW = Preprocessing(256, (224, 224), resample=3, scales=[], shifts=[])
SCALES = (1 / 255 / real_inputs.IMAGENET_DEVIATION)[:, None, None]
SHIFTS = (-real_inputs.IMAGENET_MEAN / real_inputs.IMAGENET_DEVIATION)[:, None, None]


def jpegs(photographs: list[tuple[str, str]]) -> list[bytes]:
    files = []
    for crop in real_inputs.crops(photographs, (640, 480)):
        crop.save(file := io.BytesIO(), "JPEG", quality=90)
        files.append(file.getvalue())
    return files


def in_process(runners: Sequence[Runner], files: Sequence[bytes]) -> list[int]:
    waiting, labels = iter(enumerate(files)), [0] * len(files)

    def work(run: Runner) -> None:
        for index, file in waiting:
            pixels = np.ascontiguousarray(decode(file, "", HOW).transpose(2, 0, 1)) * SCALES + SHIFTS
            outputs: Any = run({"pixel_values": pixels[None]})
            labels[index] = int(outputs[0].argmax())

    with ThreadPoolExecutor(len(runners)) as pool:
        list(pool.map(work, runners))
    return labels


def over_http(http: httpx2.Client, names: list[str], files: Sequence[bytes]) -> list[int]:
    def ask(first: int) -> list[int]:
        images = [base64.b64encode(file).decode() for file in files[first : first + PER_REQUEST]]
        body = orjson.dumps({"modality": "image", "input": images, "top_k": 1})
        reply = http.post("/v1/classify", content=body).raise_for_status().json()
        return [names.index(item["label"]) for item in reply["data"]]

    with ThreadPoolExecutor(CONNECTIONS) as pool:
        return [label for labels in pool.map(ask, range(0, len(files), PER_REQUEST)) for label in labels]


def peer_setups(threads: int) -> dict[str, list[Runner]]:
    import openvino

    model, setups = int8.prepared("resnet50", int8.by_nncf) / "model.xml", {}
    for name, hints in {"": {}, ", the rest in float32": {"INFERENCE_PRECISION_HINT": "f32"}}.items():
        setups[f"{int8.NNCF}, one stream{name}"] = [peers.openvino_default(model, threads, **hints)]
        settings = {
            "INFERENCE_NUM_THREADS": threads,
            "NUM_STREAMS": threads,
            "PERFORMANCE_HINT": "THROUGHPUT",
        }
        compiled = openvino.Core().compile_model(model, "CPU", settings | hints)
        setups[f"{int8.NNCF}, a stream for each thread{name}"] = [
            partial(compiled.create_infer_request().infer, share_inputs=True, share_outputs=True)
            for _ in range(threads)
        ]
    return setups


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=engine.default_threads())
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    files = jpegs(real_inputs.OTHER_PHOTOGRAPHS) * 4
    rivals: dict[str, Callable[[Sequence[bytes]], object]] = {
        name: partial(in_process, runners) for name, runners in peer_setups(arguments.threads).items()
    }
    rivals["Decoding alone, on one thread"] = lambda files: [decode(file, "", HOW) for file in files]
    with (
        tempfile.TemporaryDirectory() as folder,
        rig.narrowcast(Path(folder), arguments.threads) as server,
        Client(server.url) as client,
        httpx2.Client(base_url=server.url, timeout=120) as http,
    ):
        (samples := Path(folder) / "samples").mkdir()
        for index, file in enumerate(jpegs(real_inputs.SAMPLE_PHOTOGRAPHS)):
            (samples / f"{index}.jpg").write_bytes(file)
        network = client.optimize(
            "hf://microsoft/resnet-50", {"reduce_fp32_to_int8": True}, samples=samples, name="resnet"
        )
        assert network.image is not None
        rivals = {OURS: partial(over_http, http, network.image.labels), **rivals}
        rates: dict[str, list[float]] = {name: [] for name in rivals}
        for _ in range(arguments.rounds + 1):
            for name, run in rivals.items():
                time.sleep(0.1)
                started = time.perf_counter()
                run(files)
                rates[name].append(len(files) / (time.perf_counter() - started))
    medians = {name: statistics.median(found[1:]) for name, found in rates.items()}
    print(
        f"{describe_machine(arguments.threads)} {network.summary.precision}.\n\n| | Images a second |\n|---|---|"
    )
    print("\n".join(f"| {name} | {rate:.0f} |" for name, rate in medians.items()))
    best = max(rate for name, rate in medians.items() if name.startswith(int8.NNCF))
    print(f"\n{medians[OURS] / best:.2f} times OpenVINO's best.")


if __name__ == "__main__":
    main()
