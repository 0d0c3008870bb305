"""GpuAcc beside PyTorch eager and torch.compile, in turns, with and without the copies to and from the host."""

import argparse
import copy
import io
import statistics
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

import engine
from benchmarks.gpu_models import Subject, distilbert, resnet50
from engine.backends.gpu_acc.cuda import open_cuda
from engine.backends.gpu_acc.device import Device

SUBJECTS = {"resnet50": resnet50, "distilbert": distilbert}
OURS = {
    "float32": {},
    "fp16": {"reduce_fp32_to_fp16": True},
    "bf16": {"reduce_fp32_to_bf16": True, "scope": "network"},
}
HALVES = {"fp16": torch.float16, "bf16": torch.bfloat16}
EAGER, COMPILED = "eager bf16", "torch.compile {}"
ON_DEVICE, WITH_COPIES = "on the device", "with copies"
# A rival, a batch size, what is timed, and how many times as fast as it 16 bits should be.
TARGETS = [
    ("float32", 32, ON_DEVICE, 3.0),
    (EAGER, 1, ON_DEVICE, 4.0),
    (EAGER, 32, ON_DEVICE, 1.2),
    (COMPILED, 1, ON_DEVICE, None),
    (COMPILED, 32, ON_DEVICE, None),
    (COMPILED, 32, WITH_COPIES, 1.0),
]
Times = dict[tuple[int, str], dict[str, float]]
"""By batch size and what is timed, and then by rival."""


@dataclass(frozen=True)
class Rival:
    on_device: Callable[[], object]
    """Queues one run whose inputs are on the device already."""
    with_copies: Callable[[], Any]
    """From NumPy's arrays to NumPy's."""


def export(subject: Subject) -> bytes:
    file, feed = io.BytesIO(), subject.request(2)
    axes = {name: {0: "batch"} for name in (*feed, "output")}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # This exporter is deprecated, but needs no other package.
        torch.onnx.export(
            subject.model,
            tuple(feed.values()),
            file,
            input_names=list(feed),
            output_names=["output"],
            dynamic_axes=axes,
            opset_version=17,
            dynamo=False,
        )
    return file.getvalue()


def ours(network: engine.Network, feed: Mapping[str, Any], device: Device) -> Rival:
    earlier = set(device.recordings.kept)
    for _ in range(4):  # The second is recorded, unless the first has found that it must test more tensors.
        network.run(feed)
    recorded = device.recordings.kept.keys() - earlier
    if len(recorded) != 1 or {layer.backend for layer in network.layers} != {"GpuAcc"}:
        raise SystemExit(f"the network did not become one CUDA graph. Its warnings: {network.warnings}")
    return Rival(device.recordings.kept[recorded.pop()].replay, lambda: network.run(feed)["output"])


def pytorch(
    model: Callable[..., torch.Tensor], dtype: torch.dtype, feed: Mapping[str, Any], device: Device
) -> Rival:
    def upload() -> list[torch.Tensor]:
        moved = (torch.from_numpy(array).to(device.place) for array in feed.values())
        return [x.to(dtype, memory_format=torch.channels_last) if x.is_floating_point() else x for x in moved]

    resident = upload()
    return Rival(lambda: model(*resident), lambda: model(*upload()).float().cpu().numpy())


def milliseconds(
    runs: Mapping[str, Callable[[], object]], device: Device, rounds: int, count: int
) -> dict[str, float]:
    """The median over its turns of each one's mean over `count` runs, queued back to back."""
    turns: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds + 1):
        for name, run in runs.items():
            device.wait()
            start = time.perf_counter()
            for _ in range(count):
                run()
            device.wait()
            turns[name].append((time.perf_counter() - start) / count * 1e3)
    return {name: statistics.median(times[1:]) for name, times in turns.items()}  # The first turn warms up.


def compare(
    subject: Subject, device: Device, batches: Sequence[int], *, compiles: bool, rounds: int, count: int
) -> Times:
    """Also prints a table."""

    def request(batch: int) -> dict[str, Any]:
        return {name: tensor.numpy() for name, tensor in subject.request(batch).items()}

    source = export(subject)
    networks = {
        name: engine.optimize(source, engine.Options(**options, backends=["GpuAcc"]), [request(2)])
        for name, options in OURS.items()
    }
    with device.selected():
        halves = {
            name: copy.deepcopy(subject.model).to(device.place, dtype, memory_format=torch.channels_last)
            for name, dtype in HALVES.items()
        }
    theirs = {EAGER: (halves["bf16"], HALVES["bf16"])}
    for name, half in halves.items() if compiles else ():
        theirs[COMPILED.format(name)] = (
            torch.compile(half, mode="reduce-overhead", dynamic=False),
            HALVES[name],
        )

    print("| Batch | Runtime | On the device, ms | With copies, ms | Relative error | Layers raised |")
    print("|---|---|---|---|---|---|")
    times: Times = {}
    for batch in batches:
        feed = request(batch)
        with torch.no_grad(), device.selected():
            rivals = {name: ours(network, feed, device) for name, network in networks.items()}
            rivals |= {name: pytorch(*peer, feed, device) for name, peer in theirs.items()}
            answers = {name: rival.with_copies() for name, rival in rivals.items()}
            alone = times[batch, ON_DEVICE] = milliseconds(
                {name: each.on_device for name, each in rivals.items()}, device, rounds, count
            )
            whole = times[batch, WITH_COPIES] = milliseconds(
                {name: each.with_copies for name, each in rivals.items()}, device, rounds, count
            )
        for name, answer in answers.items():
            error = np.linalg.norm(answer - answers["float32"]) / np.linalg.norm(answers["float32"])
            raised = len(networks[name].accuracy.raised) if name in networks else ""
            print(f"| {batch} | {name} | {alone[name]:.2f} | {whole[name]:.2f} | {error:.1g} | {raised} |")
    return times


def print_ratios(times: Times) -> None:
    print("\n| Times as fast as | fp16 | bf16 | Target |\n|---|---|---|---|")
    for rival, batch, timed, target in TARGETS:
        if rival.format("bf16") in (ms := times.get((batch, timed), {})):
            ratios = [ms[rival.format(half)] / ms[half] for half in HALVES]
            verdict = f"{target:g}, {'met' if min(ratios) >= target else 'MISSED'}" if target else ""
            what = f"{rival.format('in the same type')} at batch {batch}, {timed}"
            print(f"| {what} | {ratios[0]:.2f} | {ratios[1]:.2f} | {verdict} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=SUBJECTS, default=list(SUBJECTS))
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 32])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument(
        "--no-compile", action="store_true", help="leave out torch.compile, which takes minutes"
    )
    arguments = parser.parse_args()
    info = engine.list_backends()[0]
    if not info.available:
        raise SystemExit(f"GpuAcc is unavailable: {info.reason}.")
    torch.manual_seed(0)
    for name in arguments.models:
        print(f"\n## {name} on {info.device}\n")
        settings = {"compiles": not arguments.no_compile, "rounds": arguments.rounds, "count": 20}
        print_ratios(compare(SUBJECTS[name](), open_cuda(), arguments.batches, **settings))


if __name__ == "__main__":
    main()
