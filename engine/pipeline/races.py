"""Moves a float32 partition, or else the whole network, to the general backend where that is clearly faster.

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
from engine.ir.graph import Graph, Layer
from engine.ir.precision import is_lowered
from engine.pipeline.turns import Work, best_so_far
from engine.placement.assign import Exclusions, Policy
from engine.runtime.compiler import Build, Compiler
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
    rival = next((backend for backend in policy.backends.values() if backend.is_general), None)
    feeds = baseline.feeds[:_MOST_SAMPLES]
    if not (policy.may_move_for_speed and is_typical and rival and feeds):
        return outcome
    for outpaced in (_outpaced_partitions, _outpaced_network):
        if barred := outpaced(outcome.build, policy, rival, feeds, threads):
            moved = verify(replace(policy, barred=barred))
            before = on_each(outcome.build.plan.run, feeds)
            if _race(before, partial(on_each, moved.build.plan.run, feeds), len(feeds), lead=1):
                outcome = moved
    return outcome


def on_each(run: Callable[[Any, Run], object], samples: Sequence[Any]) -> Work:
    return lambda: [run(sample, Run()) for sample in samples]


def _outpaced_network(
    build: Build, policy: Policy, rival: Backend, feeds: Sequence[Mapping[str, Any]], threads: int
) -> Exclusions:
    """Converters and changes of backend can make a network slow though none of its partitions is.

    The rival runs it in float32, so this is the only way in which a timing takes back what was lowered.
    """
    placed = build.placed
    own = {layer.backend for layer in placed.all_layers} - {rival.id}
    was_one_partition_raced = not any(is_lowered(layer) or layer.bodies for layer in placed.layers) and (
        len({layer.partition for layer in build.plan.layers}) == 1
    )
    if len(own) != 1 or was_one_partition_raced:
        return {}
    [backend] = own
    if not _may_race(backend, list(placed.walk()), policy, rival):
        return {}

    def barred(why: str) -> Exclusions:
        return {layer.name: {backend: why} for layer in placed.all_layers}

    def rewritten(stage: Stage) -> Stage:
        program = rival.rewritten(stage.program) if stage.backend == rival.id else None
        return replace(stage, executable=rival.load(program, threads)) if program else stage

    def rivals_work() -> Work:
        moved = Compiler(replace(policy, barred=barred("it is being timed")), threads).build(placed)
        return on_each(moved.plan.with_stages(rewritten).run, feeds)

    times = _race(on_each(build.plan.run, feeds), rivals_work, len(feeds), _CLEAR_LEAD)
    return barred(_reason("the network", times, rival)) if times else {}


def _reason(what: str, times: tuple[float, float], rival: Backend) -> str:
    return f"{what} took {times[0]:.2f} ms on the samples, and {times[1]:.2f} ms on {rival.id}"


def _outpaced_partitions(
    build: Build, policy: Policy, rival: Backend, feeds: Sequence[Mapping[str, Any]], threads: int
) -> Exclusions:
    graph, layers = build.final, {layer.name: layer for layer in build.final.layers}
    entrants: list[tuple[Partition, Executable, list[Sequence[Any]]]] = []

    def recording(stage: Stage) -> Stage:
        names = [info.name for info in build.plan.layers if info.partition == stage.partition]
        if stage.backend == rival.id or not all(name in layers for name in names):
            return stage
        part = Partition(
            stage.backend, tuple(map(layers.__getitem__, names)), (*stage.inputs,), (*stage.outputs,)
        )
        is_plain = not any(layer.bodies or is_lowered(layer) for layer in part.layers)
        if not (is_plain and _may_race(part.backend, [(each, graph) for each in part.layers], policy, rival)):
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
            why = _reason("its partition", times, rival)
            barred |= {layer.name: {part.backend: why} for layer in part.layers}
    return barred


def _may_race(backend: str, layers: Sequence[tuple[Layer, Graph]], policy: Policy, rival: Backend) -> bool:
    constants = {
        name: graph.constants[name]
        for layer, graph in layers
        for name in layer.inputs
        if name in graph.constants
    }
    return (
        # Its layers would go to the next preference.
        policy.preferences.index(backend) + 1 == policy.preferences.index(rival.id)
        and sum(array.nbytes for array in constants.values()) <= _MOST_WEIGHT_BYTES
        and not any(policy.pin(layer) or rival.weakness(layer, graph) for layer, graph in layers)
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
