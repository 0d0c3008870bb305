"""Settles by a timing where int8 layers run, when the first backend that takes them would widen their weights.

A GPU multiplies 16 bits faster than a CPU does int8, but a small network spends longer getting there and back.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from time import perf_counter

from engine.accuracy.baseline import Baseline
from engine.ir.graph import Graph, Layer
from engine.placement.assign import Policy
from engine.runtime.compiler import Compiler
from engine.runtime.plan import Plan

_WARM_UP_RUNS = 2  # A backend may choose its kernels on one run, and record them on the next.
_LEAST_ROUNDS, _MOST_ROUNDS, _SECONDS = 3, 15, 2
# A near tie goes to the first preference, so that noise seldom makes two servers' builds differ.
_CLEAR_WIN = 0.8


def settle_widening(lowered: Graph, policy: Policy, baseline: Baseline, threads: int) -> tuple[Graph, Policy]:
    """The graph with the outcome among its reasons, and the policy that gives the faster placement.

    The whole network is timed, since copies between backends are much of the cost. It is timed only on uploaded
    samples: made-up ones are smaller than real requests, which would favour the CPU.
    """
    pins = {
        layer.name: keeper for layer, graph in lowered.walk() if (keeper := _keeper(layer, graph, policy))
    }
    if not pins:
        return lowered, policy
    if baseline.origin != "uploaded":
        return _explained(lowered, pins, "without samples it was not timed against int8 on {keeper}"), policy
    baseline = replace(baseline, has_independent_rows=False)  # Each is timed at its own size.
    keeping = replace(policy, pins={**policy.pins, **pins})
    plans = [Compiler(each, threads).build(lowered).plan for each in (policy, keeping)]
    if any(baseline.run(plan).fault for plan in plans * _WARM_UP_RUNS):
        return lowered, policy  # The guard will meet the fault, and report it.
    widened, kept = _best_seconds(plans, baseline)
    reason = (
        f"the samples took {kept * 1e3:.3g} ms with int8 on {{keeper}}, "
        f"and {widened * 1e3:.3g} ms with 16 bits on {policy.preferences[0]}"
    )
    return _explained(lowered, pins, reason), keeping if kept < widened * _CLEAR_WIN else policy


def _keeper(layer: Layer, graph: Graph, policy: Policy) -> str | None:
    """A fast backend that runs the layer as it is, if the first preference widens it and the choice is ours."""
    first, *later = (policy.backends[name] for name in policy.preferences)
    if not policy.may_move_for_speed or policy.pin(layer) or not first.widens(layer):
        return None
    fast = (
        backend
        for backend in later
        if layer.weight_format in backend.weight_formats and not backend.is_reference
    )
    return next((backend.id for backend in fast if backend.refusal(layer, graph) is None), None)


def _best_seconds(plans: Sequence[Plan], baseline: Baseline) -> list[float]:
    """The plans take turns, so a busy spell hits both. Other work only ever adds time, so the least is kept."""
    best, deadline = [math.inf] * len(plans), perf_counter() + _SECONDS
    for done in range(1, _MOST_ROUNDS + 1):
        for index, plan in enumerate(plans):
            start = perf_counter()
            if not baseline.run(plan).fault:
                best[index] = min(best[index], perf_counter() - start)
        if done >= _LEAST_ROUNDS and perf_counter() > deadline:
            break
    return best


def _explained(graph: Graph, keepers: Mapping[str, str], reason: str) -> Graph:
    return graph.map_layers(
        lambda layer, _: (
            layer.because(reason.format(keeper=keepers[layer.name])) if layer.name in keepers else layer
        )
    )
