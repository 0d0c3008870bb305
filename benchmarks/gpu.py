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
EAGER, COMPILED = "eager bf16", "torch.compile bf16"
# A rival, a batch size, and how many times as fast as it 16 bits should be on the device.
TARGETS = [("float32", 32, 3.0), (EAGER, 1, 4.0), (EAGER, 32, 1.2), (COMPILED, 1, None), (COMPILED, 32, None)]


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
    for _ in range(2):
        network.run(feed)
    recorded = device.recordings.kept.keys() - earlier
    if len(recorded) != 1 or {layer.backend for layer in network.layers} != {"GpuAcc"}:
        raise SystemExit(f"the network did not become one CUDA graph. Its warnings: {network.warnings}")
    return Rival(device.recordings.kept[recorded.pop()].replay, lambda: network.run(feed)["output"])


def pytorch(model: Callable[..., torch.Tensor], feed: Mapping[str, Any], device: Device) -> Rival:
    def upload() -> list[torch.Tensor]:
        moved = (torch.from_numpy(array).to(device.place) for array in feed.values())
        return [
            x.to(torch.bfloat16, memory_format=torch.channels_last) if x.is_floating_point() else x
            for x in moved
        ]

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
) -> dict[int, dict[str, float]]:
    """Prints a table, and gives the times on the device by batch size and rival."""

    def request(batch: int) -> dict[str, Any]:
        return {name: tensor.numpy() for name, tensor in subject.request(batch).items()}

    source = export(subject)
    networks = {
        name: engine.optimize(source, engine.Options(**options, backends=["GpuAcc"]), [request(2)])
        for name, options in OURS.items()
    }
    with device.selected():
        half = copy.deepcopy(subject.model).to(
            device.place, torch.bfloat16, memory_format=torch.channels_last
        )
    theirs = {EAGER: half}
    if compiles:
        theirs[COMPILED] = torch.compile(half, mode="reduce-overhead", dynamic=False)

    print("| Batch | Runtime | On the device, ms | With copies, ms | Relative error | Layers raised |")
    print("|---|---|---|---|---|---|")
    times = {}
    for batch in batches:
        feed = request(batch)
        with torch.no_grad(), device.selected():
            rivals = {name: ours(network, feed, device) for name, network in networks.items()}
            rivals |= {name: pytorch(model, feed, device) for name, model in theirs.items()}
            answers = {name: rival.with_copies() for name, rival in rivals.items()}
            times[batch] = milliseconds(
                {name: each.on_device for name, each in rivals.items()}, device, rounds, count
            )
            whole = milliseconds(
                {name: each.with_copies for name, each in rivals.items()}, device, rounds, count
            )
        for name, answer in answers.items():
            error = np.linalg.norm(answer - answers["float32"]) / np.linalg.norm(answers["float32"])
            raised = len(networks[name].accuracy.raised) if name in networks else ""
            print(
                f"| {batch} | {name} | {times[batch][name]:.2f} | {whole[name]:.2f} | {error:.1g} | {raised} |"
            )
    return times


def print_ratios(times: Mapping[int, Mapping[str, float]]) -> None:
    print("\n| Times as fast, on the device, as | fp16 | bf16 | Target |\n|---|---|---|---|")
    for rival, batch, target in TARGETS:
        if rival in times.get(batch, ()):
            ratios = [times[batch][rival] / times[batch][half] for half in ("fp16", "bf16")]
            verdict = f"{target:g}, {'met' if min(ratios) >= target else 'MISSED'}" if target else ""
            print(f"| {rival} at batch {batch} | {ratios[0]:.2f} | {ratios[1]:.2f} | {verdict} |")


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
