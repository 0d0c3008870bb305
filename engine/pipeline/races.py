"""Moves a float32 partition to the general backend where that is clearly faster on the samples.

A build should not depend on noise. Noise only ever adds time, so each side counts by its best run, the
rival must win by a wide margin, and a partition that is over in a moment is never timed.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

from engine.accuracy.baseline import Baseline
from engine.accuracy.guard import Outcome
from engine.backends.base import Backend, Executable, Partition
from engine.control import Run
from engine.ir.graph import Graph
from engine.ir.precision import is_lowered
from engine.pipeline.turns import Work, best_so_far
from engine.placement.assign import Exclusions, Policy
from engine.runtime.compiler import Build
from engine.runtime.plan import Stage

_CLEAR_LEAD = 1.25
_LEAST_GAIN_MS = 0.2
_ROUNDS = 7
_TURN_SECONDS = 0.02
_MOST_SAMPLES = 3
# The rival needs its own copy of the weights, and so many mean products, at which it does not win.
_MOST_WEIGHT_BYTES = 16 * 2**20


def with_faster_placement(
    outcome: Outcome, policy: Policy, baseline: Baseline, threads: int, verify: Callable[[Policy], Outcome]
) -> Outcome:
    """`verify` builds again under another policy. Its network is kept only if it is the faster one as a whole."""
    build = outcome.build
    # Made-up inputs are as good as real ones only if the model fixes their sizes.
    sizes = (size for info in build.placed.inputs for size in (info.shape or (None, None))[1:])
    is_typical = baseline.origin == "uploaded" or all(isinstance(size, int) for size in sizes)
    if not (policy.may_move_for_speed and is_typical and not any(map(is_lowered, build.placed.all_layers))):
        return outcome
    feeds = baseline.feeds[:_MOST_SAMPLES]
    if not (barred := _outpaced(build, policy, feeds, threads)):
        return outcome
    moved = verify(replace(policy, barred=barred))
    before, after = (on_each(each.build.plan.run, feeds) for each in (outcome, moved))
    return moved if _race(before, lambda: after, len(feeds), lead=1) else outcome


def on_each(run: Callable[[Any, Run], object], samples: Sequence[Any]) -> Work:
    return lambda: [run(sample, Run()) for sample in samples]


def _outpaced(build: Build, policy: Policy, feeds: Sequence[Mapping[str, Any]], threads: int) -> Exclusions:
    rival = next((backend for backend in policy.backends.values() if backend.is_general), None)
    if rival is None:
        return {}
    graph, layers = build.final, {layer.name: layer for layer in build.final.layers}
    entrants: list[tuple[Partition, Executable, list[Sequence[Any]]]] = []

    def recording(stage: Stage) -> Stage:
        names = [info.name for info in build.plan.layers if info.partition == stage.partition]
        if stage.backend == rival.id or not all(name in layers for name in names):
            return stage
        part = Partition(
            stage.backend, tuple(map(layers.__getitem__, names)), (*stage.inputs,), (*stage.outputs,)
        )
        if not _may_race(part, graph, policy, rival):
            return stage
        entrants.append((part, stage.executable, seen := []))

        def record(inputs: Sequence[Any], run: Run) -> Sequence[Any]:
            seen.append(inputs)
            return stage.executable(inputs, run)

        return replace(stage, executable=record)

    plan = build.plan.with_stages(recording)
    for feed in feeds if entrants else ():
        plan.run(feed, Run())

    def rivals_work(part: Partition, seen: Sequence[Sequence[Any]]) -> Work:
        program = rival.compile(replace(part, backend=rival.id), graph).program
        return on_each(rival.load(rival.rewritten(program) or program, threads), seen)

    barred: dict[str, dict[str, str]] = {}
    for part, executable, seen in entrants:
        if times := seen and _race(
            on_each(executable, seen), partial(rivals_work, part, seen), len(seen), _CLEAR_LEAD
        ):
            why = f"its partition took {times[0]:.2f} ms on the samples, and {times[1]:.2f} ms on {rival.id}"
            barred |= {layer.name: {part.backend: why} for layer in part.layers}
    return barred


def _may_race(part: Partition, graph: Graph, policy: Policy, rival: Backend) -> bool:
    constants = {name for layer in part.layers for name in layer.inputs if name in graph.constants}
    return (
        # Its layers would go to the next preference.
        policy.preferences.index(part.backend) + 1 == policy.preferences.index(rival.id)
        and sum(graph.constants[name].nbytes for name in constants) <= _MOST_WEIGHT_BYTES
        and not any(layer.bodies or policy.pin(layer) for layer in part.layers)
        and not any(rival.weakness(layer, graph) for layer in part.layers)
    )


def _race(own: Work, make_rival: Callable[[], Work], samples: int, lead: float) -> tuple[float, float] | None:
    """Both times for one sample in milliseconds, if the rival is ahead after every round."""
    least_gain = _LEAST_GAIN_MS * samples
    [own_ms] = next(best_so_far([own], _TURN_SECONDS / 10))
    if own_ms < least_gain:
        return None
    try:
        rival = make_rival()
        rival()  # A first run also plans its memory.
        for best_ms, rival_ms in islice(best_so_far([own, rival], _TURN_SECONDS), _ROUNDS):
            own_ms = min(own_ms, best_ms)
            if own_ms < max(lead * rival_ms, rival_ms + least_gain):
                return None
    except Exception:  # A rival that cannot load or run the layers, whatever it raises, has lost.
        return None
    return own_ms / samples, rival_ms / samples
