"""The server's documents, laid out for a terminal."""

import json
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from engine import Accuracy, BackendInfo, LayerInfo, Summary, TaskInfo, TensorInfo
from service.cli import figures
from service.cli.terminal import Cell, facts, plain, table
from service.wire.schemas import (
    Baseline,
    Candidate,
    Comparison,
    LayerRun,
    Network,
    NetworkEntry,
    Speed,
)

_DTYPE_STYLES = {
    "float32": "yellow",
    "float16": "green",
    "bfloat16": "blue",
    "int8": "magenta",
    "int4": "cyan",
}
_REASONS_SHOWN = _LABELS_SHOWN = 5
_VALUES_SHOWN = 200


def network_list(entries: Sequence[NetworkEntry]) -> Table:
    rows = (
        (
            plain(", ".join(entry.refs) or figures.MISSING, "bold"),
            entry.network_id,
            _listed_precision(entry),
            figures.size(entry.summary.weight_bytes_after) if entry.summary else figures.MISSING,
            figures.error(entry.accuracy.relative_error if entry.accuracy else None),
            _brief_speed(entry.speed),
            figures.age(entry.created),
        )
        for entry in entries
    )
    return table(["Name~", "Id", "Precision", ">Weights", ">Error", ">Speed", ">Age"], rows)


def backend_list(backends: Sequence[BackendInfo]) -> Table:
    rows = (
        (
            plain(backend.id, "bold"),
            plain("yes", "green"),
            backend.device,
            "; ".join(filter(None, [", ".join(backend.dtypes), backend.reason])),
        )
        if backend.available
        else (plain(backend.id, "dim"), plain("no", "red"), figures.MISSING, backend.reason or "")
        for backend in backends
    )
    return table(["Backend", "Available", "Device", "Dtypes, or why not~"], rows)


def network_summary(network: Network) -> list[RenderableType]:
    partitions = figures.count(network.summary.partitions, "partition")
    lines: list[tuple[str, Cell]] = [
        (
            "Network",
            Text.assemble(
                plain("".join(f"{ref}  " for ref in network.refs), "bold"), plain(network.network_id)
            ),
        ),
        ("Precision", network.summary.precision or "no weights"),
        ("Options", _options(network.options)),
        ("Weights", _weights(network.summary)),
        ("Error", _accuracy(network.accuracy)),
        ("Speed", _speed(network.speed)),
        ("Layers", f"{len(network.layers):,} in {partitions}"),
    ]
    if info := network.text or network.image:
        lines.append((f"{info.modality.title()}s", _task(info)))
    for label, infos in (("Inputs", network.inputs), ("Outputs", network.outputs)):
        lines += [
            ("" if index else label, f"{_names(info)}: {info.dtype} {figures.shape(info.shape)}")
            for index, info in enumerate(infos)
        ]
    blocks: list[RenderableType] = [facts(lines), _placement(network.layers)]
    if reasons := Counter(layer.reason for layer in network.layers if layer.reason):
        rows = [(f"{count:,}", reason) for reason, count in reasons.most_common(_REASONS_SHOWN)]
        if (others := len(reasons) - _REASONS_SHOWN) > 0:
            rows.append(("", f"and {figures.count(others, 'other reason')}; `narrowcast show` has them all"))
        blocks.append(table([">Layers", "Run as they do, because~"], rows))
    return blocks


def _task(info: TaskInfo) -> str:
    if info.generates:
        return f"{' and '.join(info.tasks)}, a context of {info.max_tokens:,} tokens"
    names = (
        label.partition(", ")[0] for label in info.labels[:_LABELS_SHOWN]
    )  # ImageNet's go on with synonyms.
    gives = ", ".join(names) + ", ..." * (len(info.labels) > _LABELS_SHOWN)
    if not info.labels:
        gives = (
            f"{info.size} numbers"
            + f", {info.pooling} pooling" * bool(info.pooling)
            + ", normalised" * info.normalized
        )
    size = " x ".join(map(str, info.image_size)) if info.image_size else f"up to {info.max_tokens:,} tokens"
    return f"{' and '.join(info.tasks)}, {size}: {gives}"


def _names(info: TensorInfo) -> str:
    return info.name if info.signature_name in (None, info.name) else f"{info.signature_name} ({info.name})"


def layer_list(layers: Sequence[tuple[int, LayerInfo]]) -> Table:
    depths: dict[str, int] = {}
    for _, layer in layers:
        depths[layer.name] = 0 if layer.parent is None else depths.get(layer.parent, 0) + 1
    rows: list[list[Cell]] = [
        [
            plain(str(position), "dim"),
            Text.assemble(
                plain(f"{'| ' * depths[layer.name]}{layer.body}: " if layer.body else "", "dim"),
                plain(layer.name),
                plain(f"  ({layer.reason})" if layer.reason else "", "dim"),
            ),
            layer.op,
            layer.backend,
            _dtype(layer.dtype),
            _dtype(layer.weight_dtype),
        ]
        for position, layer in layers
    ]
    return table([">#", "Layer (and reason)~", "Op", "Backend", "Dtype", "Weights"], rows)


def layer_runs(layers: Sequence[LayerRun], profile: bool, debug: bool) -> Table:
    total = sum(layer.ms or 0 for layer in layers) or 1
    rows = []
    for layer in layers:
        row: list[Cell] = [layer.name, layer.op, layer.backend, _dtype(layer.dtype)]
        if profile:
            row += [figures.milliseconds(layer.ms), f"{(layer.ms or 0) / total:.1%}"]
        if debug:
            row += [figures.MISSING if end is None else f"{end:.4g}" for end in (layer.min, layer.max)]
            row.append(plain(f"{layer.non_finite:,}", "bold red") if layer.non_finite else "0")
        rows.append(row)
    extra = [">Time", ">Share"] * profile + [">Min", ">Max", ">Not finite"] * debug
    return table(["Layer~", "Op", "Backend", "Dtype", *extra], rows)


def output(name: str, value: Any) -> Group:
    heading = plain(name, "bold")
    if isinstance(value, np.ndarray):
        dtype = "string" if value.dtype.kind in "OU" else value.dtype.name
        heading = Text.assemble(heading, plain(f"  {dtype} {figures.shape(value.shape)}", "dim"))
    with np.printoptions(
        precision=5, threshold=_VALUES_SHOWN, linewidth=100 if sys.stdout.isatty() else 1000
    ):
        text = np.array2string(value, separator=", ") if isinstance(value, np.ndarray) else repr(value)
    return Group(heading, *(plain(line) for line in text.split("\n")))


def comparison(found: Comparison) -> list[RenderableType]:
    winner = found.winner
    limits = ", ".join(f"{name} {limit:g}" for name, limit in found.budget if limit is not None)
    rounds = figures.count(found.rounds, "round")
    method = (
        f"Budget: {limits}. Timed in turn on the server, for {rounds} on {winner.accuracy.samples} samples."
    )
    if winner.speed and winner.speed.machine_was_busy:
        method += " Other work was using the cores, so the times may be far off."
    kept = (
        f"Published as {winner.name}:{winner.version}."
        if winner.name
        else f"To publish it: narrowcast optimize --source {winner.network_id} --name NAME"
    )
    verdict = Group(plain(f"Use {found.best}: {found.explanation}", "bold"), plain(kept))
    return [plain(method, "dim"), _candidate_table(found.candidates, found.best, found.baseline), verdict]


def _candidate_table(tried: Sequence[Candidate], best: str, baseline: Baseline) -> Table:
    has_kl = any(candidate.kl is not None for candidate in tried)
    has_scores = any(its.top1_agreement is not None for its in tried)

    def row(candidate: Candidate) -> list[Cell]:
        is_best = candidate.label == best
        return [
            plain(candidate.label, "bold green" if is_best else ""),
            figures.milliseconds(candidate.latency_ms),
            figures.speedup(candidate.speedup),
            figures.MISSING if candidate.weight_bytes is None else figures.size(candidate.weight_bytes),
            figures.error(candidate.kl if has_kl else candidate.relative_error),
            figures.percent(candidate.top1_agreement) if has_scores else figures.cosine(candidate.cosine),
            plain("winner", "green") if is_best else plain(candidate.reason or "", "dim"),
        ]

    rows = [row(candidate) for candidate in tried]
    ms = baseline.latency_ms
    note = plain("the model as it came" if ms else "it cannot run this model", "dim")
    speed = figures.speedup(ms and 1)
    rows.insert(0, [plain("ONNX Runtime", "dim"), figures.milliseconds(ms), speed, "", "", "", note])
    measure = ">Top-1" if has_scores else ">Cosine"
    return table(
        ["Candidate", ">Latency", ">Speed", ">Weights", ">KL" if has_kl else ">Error", measure, "~"], rows
    )


def _placement(layers: Sequence[LayerInfo]) -> Table:
    groups: dict[tuple[str, str, str | None], Counter[str]] = {}
    for layer in layers:
        weights = None if layer.weight_dtype == layer.dtype else layer.weight_dtype
        groups.setdefault((layer.backend, layer.dtype, weights), Counter())[layer.op] += 1
    rows = (
        (
            f"{ops.total():,}",
            backend,
            Text.assemble(_dtype(dtype), *((", ", _dtype(weights), " weights") if weights else ())),
            ", ".join(op for op, _ in ops.most_common(3)) + (", ..." if len(ops) > 3 else ""),
        )
        for (backend, dtype, weights), ops in sorted(groups.items(), key=lambda group: -group[1].total())
    )
    return table([">Layers", "Backend", "Dtype", "Operators~"], rows)


def _dtype(name: str | None) -> Text:
    return plain(name or "", _DTYPE_STYLES.get(name or "", ""))


def _options(options: Mapping[str, Any]) -> str:
    def spelt(name: str, value: Any) -> str:
        if value is True:
            return name
        return f"{name} {value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"

    return ", ".join(spelt(*option) for option in options.items()) or "the defaults"


def _listed_precision(entry: NetworkEntry) -> Cell:
    """A server knows the weights only of networks that it has built."""
    if entry.summary:
        return entry.summary.precision or figures.MISSING
    asked = figures.precision(entry.options)
    return plain(f"asked for {'no lowering' if asked == 'float32' else asked}", "dim")


def _brief_speed(speed: Speed | None) -> str:
    return "unsure" if speed and speed.machine_was_busy else figures.speedup(speed.speedup if speed else None)


def _speed(speed: Speed | None) -> str:
    if speed is None:
        return "not measured"
    latency = figures.milliseconds(speed.latency_ms)
    doubt = "; unsure, since other work was using the cores" if speed.machine_was_busy else ""
    if speed.speedup is None:
        return f"{latency}; ONNX Runtime cannot take the same request{doubt}"
    relation = "slower than" if speed.speedup < 1 else "against"
    baseline = figures.milliseconds(speed.baseline_ms)
    ratio = figures.speedup(speed.speedup)
    return f"{latency}, {relation} {baseline} for the model as it came ({ratio}){doubt}"


def _weights(summary: Summary) -> str:
    before, after = summary.weight_bytes_before, summary.weight_bytes_after
    if before in (0, after):
        return figures.size(after)
    return f"{figures.size(after)}, from {figures.size(before)} ({after / before - 1:+.0%})"


def _accuracy(accuracy: Accuracy) -> str:
    if accuracy.samples == "none":
        return "not measured: there were no samples"
    if found := accuracy.divergence:
        limit = "" if accuracy.max_kl is None else f" (limit {accuracy.max_kl:g})"
        return (
            f"KL {figures.error(found.kl)}{limit} on {found.tokens:,} {accuracy.samples} tokens, "
            f"top-1 agreement {figures.percent(found.top1_agreement)}, perplexity {found.perplexity_rise:+.1%}"
        )
    measured = "not finite" if accuracy.relative_error is None else figures.error(accuracy.relative_error)
    limit = "" if accuracy.max_error is None else f" (limit {accuracy.max_error:g})"
    agreement = accuracy.top1_agreement
    top1 = "" if agreement is None else f", top-1 agreement {figures.percent(agreement)}"
    cosine = "" if accuracy.cosine is None or top1 else f", cosine {figures.cosine(accuracy.cosine)}"
    return f"{measured}{limit} on {accuracy.samples} samples{top1}{cosine}"
