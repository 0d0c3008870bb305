"""Latency at batch 1, as a speed-up over the fastest peer in float32, beside this machine's limit.

Networks are saved and loaded again first, so that they run memory-mapped, as the service runs them.
"""

import argparse
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import peers
import zoo
from limits import WorkCounter, limit_ms
from timing import Runner, describe_machine, interleaved_ms

import engine

# Each with the size of one weight. Hybrid has no search: speed is measured with every FullyConnected in int8.
PRECISIONS = {
    "fp32": (engine.Options(), 4),
    "fp16": (engine.Options(reduce_fp32_to_fp16=True), 2),
    "bf16": (engine.Options(reduce_fp32_to_bf16=True), 2),
    "hybrid": (engine.Options(hybrid_int8=True, guard=False), 1),
}
PEERS = {
    "ONNX-Runtime": peers.onnx_runtime,
    "OpenVINO": peers.openvino,
    "OpenVINO-default": peers.openvino_default,
    "ONNX-Runtime-int8": peers.onnx_runtime_int8,
}
FLOAT32_PEERS = ("ONNX-Runtime", "OpenVINO")
VARYING = "4-35"


@dataclass(frozen=True)
class Row:
    model: str
    tokens: str
    ms: dict[str, float]
    limits: dict[str, float | None]

    def speed_up(self, runner: str) -> float:
        return min(ms for name, ms in self.ms.items() if name in FLOAT32_PEERS) / self.ms[runner]

    def times(self, runners: Sequence[str]) -> list[str]:
        return [f"{self.ms[runner]:.4g}" if runner in self.ms else "" for runner in runners]

    def speed_ups(self, precisions: Sequence[str]) -> list[str]:
        return [f"{self.speed_up(key):.2f}x" if key in self.ms else "" for key in precisions]

    def shares_of_limit(self, precisions: Sequence[str]) -> list[str]:
        return [
            f"{limit / self.ms[key]:.0%}" if (limit := self.limits.get(key)) else "" for key in precisions
        ]

    def print_cells(self, cells: Sequence[str]) -> None:
        print(f"| {self.model} | {self.tokens} |", " | ".join(cells), "|", flush=True)


def print_header(title: str, columns: Sequence[str]) -> None:
    print(f"\n{title}\n\n| Model | Tokens |", " | ".join(columns), "|\n|" + "---|" * (2 + len(columns)))


def reloaded(model: Path, options: engine.Options, threads: int) -> engine.Network:
    with tempfile.TemporaryDirectory() as folder:
        engine.optimize(model, options, threads=threads).save(folder)
        return engine.load(folder, threads=threads)


def narrowcast(model: Path, options: engine.Options, threads: int) -> Runner:
    return reloaded(model, options, threads).run


def measure(name: str, arguments: argparse.Namespace) -> Iterator[Row]:
    model, threads, is_text = zoo.path_of(name), arguments.threads, name in zoo.TEXT_MODELS
    precisions = [key for key in arguments.precisions if is_text or key != "hybrid"]
    runners = {peer: PEERS[peer](model, threads) for peer in arguments.peers if is_text or "int8" not in peer}
    networks = {key: reloaded(model, PRECISIONS[key][0], threads) for key in precisions}
    runners |= {key: network.run for key, network in networks.items()}
    counter = WorkCounter(model)
    for tokens in arguments.tokens if is_text else [""]:
        lengths = (
            np.random.default_rng(0).permutation(range(4, 36)) if tokens == VARYING else [int(tokens or 0)]
        )
        feeds = [zoo.request(name, length) for length in lengths]
        ms = interleaved_ms(runners, feeds, 3 if tokens == VARYING else arguments.rounds)
        work = counter.count(feeds[0])
        limits = {
            key: limit_ms(work, networks[key], PRECISIONS[key][1], threads)
            for key in precisions
            if tokens != VARYING
        }
        yield Row(name, tokens, ms, limits)


def draw(rows: list[Row], precisions: list[str], path: Path) -> None:
    from matplotlib import pyplot, rcParams

    rcParams["svg.fonttype"] = "none"
    rows = [row for row in rows if row.tokens != VARYING]
    figure, axes = pyplot.subplots(figsize=(9, 3.2), layout="constrained")
    width = 0.8 / len(precisions)
    for index, (key, colour) in enumerate(
        zip(precisions, ("#2e9e6b", "#3f7fd9", "#8a5cd0", "#d98b2b"), strict=False)
    ):
        places = [place for place, row in enumerate(rows) if key in row.ms]
        heights = [rows[place].speed_up(key) for place in places]
        bars = axes.bar(
            [place - 0.4 + (index + 0.5) * width for place in places], heights, width, label=key, color=colour
        )
        axes.bar_label(bars, fmt="%.1f", fontsize=7)
    axes.axhline(1, color="#444", linewidth=0.8)
    axes.set_xticks(
        range(len(rows)),
        [f"{row.model}\n{row.tokens and f'{row.tokens} tokens'}" for row in rows],
        fontsize=8,
    )
    axes.set_ylabel("speed-up over the fastest float32 peer", fontsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["minilm", *zoo.EXPORTS], help="default: %(default)s")
    parser.add_argument(
        "--tokens",
        nargs="+",
        default=["8", "32", "128", VARYING],
        help=f"{VARYING} is each length once, shuffled",
    )
    parser.add_argument("--precisions", nargs="+", default=["fp16", "bf16", "hybrid"], choices=PRECISIONS)
    parser.add_argument("--peers", nargs="+", default=list(PEERS), choices=PEERS)
    parser.add_argument("--threads", type=int, default=engine.default_threads())
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--chart", type=Path, help="an SVG file to draw")
    arguments = parser.parse_args()

    precisions, rows = arguments.precisions, []
    runners = [*arguments.peers, *precisions]
    print(describe_machine(arguments.threads))
    print_header("Milliseconds:", runners)
    for name in arguments.models:
        for row in measure(name, arguments):
            rows.append(row)
            row.print_cells(row.times(runners))

    has_default = {"OpenVINO-default", "bf16"} <= set(runners)
    print_header(
        "Speed-up over the faster float32 peer:", precisions + ["bf16 over OpenVINO-default"] * has_default
    )
    for row in rows:
        over_default = [f"{row.ms['OpenVINO-default'] / row.ms['bf16']:.2f}x"] if has_default else []
        row.print_cells(row.speed_ups(precisions) + over_default)

    print_header("Share of the machine's limit:", precisions)
    for row in rows:
        if row.limits:
            row.print_cells(row.shares_of_limit(precisions))
    if arguments.chart:
        draw(rows, arguments.precisions, arguments.chart)


if __name__ == "__main__":
    main()
