"""Settles by a timing whether a network runs on a device, such as a GPU, or stays on the CPU.

A device multiplies far faster, but a small network spends longer getting there and back.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from engine.accuracy.baseline import Baseline
from engine.batching import find_obstacle, is_predictable
from engine.control import Run
from engine.encoding.encoder import Encoder
from engine.errors import BuildFailed, InvalidInput, TooLarge, UnsupportedLayer
from engine.ir import traits
from engine.ir.graph import Graph
from engine.pipeline.turns import Work, best_so_far
from engine.placement.assign import Policy
from engine.runtime.compiler import Compiler
from engine.runtime.plan import Plan
from engine.text.model import TextModel

_WARM_UP_RUNS = 2  # A backend may choose its kernels on one run, and record them on the next.
_MOST_ROUNDS, _TURN_SECONDS, _ENOUGH_MS = 7, 0.02, 2000
# A near tie goes to the device, so that noise seldom makes two servers' builds differ.
_CLEAR_WIN = 0.8
_MERGED_ROWS, _MOST_MERGED_BYTES = 32, 2**26
# A CPU takes longer to read so many weights than a device takes for the whole run.
_MOST_WEIGHT_BYTES = 2**29


def settle_device(
    lowered: Graph, policy: Policy, baseline: Baseline, encoder: Encoder | None, threads: int
) -> tuple[Graph, Policy]:
    """The graph with the outcome among its reasons, and the policy that gives the faster placement.

    The whole network is timed, since copies between backends are much of the cost.
    """
    device = policy.preferences[0] if policy.preferences else ""
    if not (policy.may_move_for_speed and device and policy.backends[device].may_wait) or policy.pins:
        return lowered, policy
    is_made_up = baseline.origin != "uploaded" and encoder is None
    if not baseline.feeds or (is_made_up and _takes_images_of_any_size(lowered)):
        return _explained(lowered, f"without samples, {device} was not timed against the CPU"), policy
    build = Compiler(policy, threads).build(lowered)
    backends = {layer.backend for layer in build.plan.layers}
    is_large = sum(array.nbytes for array in build.final.all_constants.values()) > _MOST_WEIGHT_BYTES
    if device not in backends or (is_large and len(backends) == 1):
        return lowered, policy

    on_cpu = replace(policy, preferences=policy.preferences[1:])
    try:
        plans = [build.plan, Compiler(on_cpu, threads).build(lowered).plan]
        if isinstance(encoder, TextModel):
            # Whether the device can join texts of different lengths decides more than its arithmetic does.
            build.plan.join_texts(encoder.trial_texts(has_independent_rows=find_obstacle(lowered) is None))
            feeds, outputs = _merged_texts(baseline.feeds), [encoder.info.output]
            what = f"{len(feeds)} texts"
        else:
            feed, what = _typical_run(lowered, baseline.feeds)
            feeds, outputs = [feed], None
        device_ms, cpu_ms = _best_ms([partial(_run, plan, feeds, outputs) for plan in plans])
    except (BuildFailed, InvalidInput, TooLarge, UnsupportedLayer):
        return lowered, policy  # If the device is at fault, the guard will meet that and report it.
    reason = f"{what} took {_figure(device_ms)} ms with {device}, and {_figure(cpu_ms)} ms on the CPU"
    return _explained(lowered, reason), on_cpu if cpu_ms < device_ms * _CLEAR_WIN else policy


def _takes_images_of_any_size(graph: Graph) -> bool:
    """A made-up image is far smaller than a real one, which would favour the CPU."""
    return any(
        info.shape is None or sum(not isinstance(size, int) for size in info.shape[1:]) > 1
        for info in graph.inputs
    )


def _typical_run(graph: Graph, feeds: Sequence[Mapping[str, Any]]) -> tuple[Mapping[str, Any], str]:
    """The sample of middle size, and words for it. Where a busy server would merge requests, it is a batch."""

    def size(feed: Mapping[str, Any]) -> int:
        return sum(getattr(value, "nbytes", 0) for value in feed.values())

    feed = sorted(feeds, key=size)[len(feeds) // 2]
    if find_obstacle(graph) or not is_predictable(graph) or not size(feed):
        return feed, "a sample"
    rows = max(map(len, feed.values()))
    copies = max(min(_MERGED_ROWS // rows, _MOST_MERGED_BYTES // size(feed)), 1)
    merged = {name: np.concatenate([value] * copies) for name, value in feed.items()}
    return merged, f"a batch of {rows * copies}"


def _merged_texts(feeds: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """As many as a busy server would merge, from all over the samples."""
    return [feeds[index] for index in np.linspace(0, len(feeds) - 1, _MERGED_ROWS).astype(int)]


def _run(plan: Plan, feeds: Sequence[Mapping[str, Any]], outputs: Sequence[str] | None) -> object:
    return plan.run_each(feeds, Run(), outputs)


def _best_ms(rivals: Sequence[Work]) -> list[float]:
    for _ in range(_WARM_UP_RUNS):
        rivals[0]()
    for done, best in enumerate(islice(best_so_far(rivals, _TURN_SECONDS), _MOST_ROUNDS), 1):
        if done * sum(best) > _ENOUGH_MS:
            break
    return best


def _figure(ms: float) -> str:
    return f"{ms:.3g}" if ms < 100 else f"{ms:,.0f}"


def _explained(graph: Graph, reason: str) -> Graph:
    """On the products, which the time is spent in; or else on every layer."""
    kinds = {layer.kind for layer in graph.all_layers}
    kinds = kinds & traits.PRODUCTS or kinds
    return graph.map_layers(lambda layer, _: layer.because(reason) if layer.kind in kinds else layer)
