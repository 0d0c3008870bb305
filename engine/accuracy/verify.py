"""The part of the guard that needs samples: ranges first, then the search."""

import contextlib
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from engine.accuracy.baseline import Baseline, Trial
from engine.accuracy.budget import Budget
from engine.accuracy.comparison import relative_error
from engine.accuracy.coverage import in_unreached_bodies
from engine.accuracy.holdout import Examples, Split
from engine.accuracy.ladder import WIDE_DATA, Ladder, rung_of
from engine.accuracy.promotion import Evaluator, Promotion, choose_promotions
from engine.accuracy.randomness import repeating_pins, seeded
from engine.accuracy.ranges import near_the_limit
from engine.accuracy.savings import multiplications
from engine.accuracy.segments import Promoted, Segment, cut
from engine.backends import backend_class
from engine.control import Run
from engine.description import RaisedLayer
from engine.errors import BuildFailed, InvalidInput, UnsupportedLayer
from engine.ir.dtypes import FLOAT32
from engine.ir.graph import Graph
from engine.ir.precision import is_lowered, weight_slot
from engine.runtime.compiler import Build, Compiler
from engine.runtime.plan import Plan

_SAME_IN_FLOAT32 = 1e-3
_AIM_WITH_HELD_OUT = 0.95
"""The search stays a little under the budget, since other examples will err a little more or less."""
_AIM_WITH_MADE_UP = 0.25
"""A model that exceeds its budget even on made-up inputs is a sensitive one, and real ones may be harder."""
_LEAST_SHOWN = 0.5
"""Trials that show less than this share of the network's error cannot guide the search."""
_MOST_ROUNDS = 4
_MOST_LAYERS_COMPILED_WHOLE = 1000
"""A search that compiles a larger graph for each trial would take many minutes."""


@dataclass(frozen=True)
class Verified:
    build: Build
    trial: Trial
    promoted: list[RaisedLayer]
    measured: Build
    """What the trial ran: the build itself or, if that draws random numbers, its seeded twin."""


class Verifier:
    def __init__(
        self,
        ladder: Ladder,
        compiler: Compiler,
        baseline: Baseline,
        budget: Budget,
        split: Split,
        on_trial: Callable[[], None],
    ) -> None:
        self._ladder = ladder
        self._lowered = ladder.lowered
        self._compiler = compiler
        self._baseline = baseline
        self._budget = budget
        self._on_trial = on_trial
        self._pins = repeating_pins(ladder.lowered)
        self._split = split

    def measure(self, promoted: Iterable[RaisedLayer]) -> Verified:
        """Builds the whole network, and runs it on every sample. A later record of a layer replaces an earlier."""
        self._on_trial()
        records = {layer.name: layer for layer in promoted}
        graph = self._ladder.promote(
            self._lowered, _rungs(records.values()), {name: layer.reason for name, layer in records.items()}
        )
        build = measured = self._compiler.build(graph)
        trial = self._baseline.run(build.plan)
        if self._pins and not trial.fault:
            measured = self._seeded(graph)
            trial = self._baseline.run(measured.plan)
        return Verified(
            build, trial, [records[name] for name in self._ladder.layers if name in records], measured
        )

    def held_out(self, current: Verified) -> Examples | None:
        """The examples that had no part in choosing the promoted layers, if there are any."""
        saw_all = any((layer.examples or 0) > len(self._split.deciding) for layer in current.promoted)
        return None if saw_all else self._split.held_out or None

    def bar_a_faulty_reference_layer(self, reference: Plan) -> bool:
        """Finds the first layer that fails or departs from `reference` in float32, and keeps it off its backend.

        That helps only on a backend that may take a layer and then get it wrong.
        """
        expected: dict[str, Any] = {}
        agreed: set[str] = set()

        def compare(layer: str, ms: float, tensors: Mapping[str, Any]) -> None:
            errors = (
                relative_error([value], [expected[name]])
                for name, value in tensors.items()
                if name in expected
            )
            if max(errors, default=0) < _SAME_IN_FLOAT32:
                agreed.add(layer)

        build = self._in_float32()
        layers = {layer.name: layer for layer in build.placed.layers}
        # Both runs keep every tensor, which takes gigabytes for a few seconds of speech. So the smallest go first.
        for feed, _ in sorted(zip(self._baseline.feeds, self._baseline.answers, strict=True), key=_size):
            agreed.clear()
            expected.clear()
            reference.run(feed, Run(observer=lambda layer, ms, tensors: expected.update(tensors)))
            with contextlib.suppress(InvalidInput):
                build.plan.run(feed, Run(observer=compare))
            if first := next(
                (layers.get(ran.name) for ran in build.plan.layers if ran.name not in agreed), None
            ):
                reason = "on the samples it failed, or differed from ONNX Runtime"
                return backend_class(first.backend).is_unproven and self._compiler.bar(
                    first, self._lowered, reason
                )
        return False

    def guard(self, current: Verified) -> Verified:
        """Promotes layers until the samples neither come near fp16's limit nor exceed the budget."""
        split, overflowed = self._split, current.trial.overflowed
        watched = split.everything if overflowed else split.for_ranges
        large = near_the_limit(
            current.measured, self._in_float32, watched.in_baseline(self._baseline), overflowed=overflowed
        )
        unmeasured = [] if current.trial.fault else in_unreached_bodies(current.measured, self._baseline)
        ladder = self._ladder
        found = [ladder.record(layer.name, ladder.for_wide_data(layer.name), why) for layer, why in large]
        found += [ladder.record(layer.name, FLOAT32, why) for layer, why in unmeasured]
        kept = _rungs(current.promoted)
        if found := [layer for layer in found if kept.get(layer.name) != FLOAT32]:
            current = self.measure(current.promoted + found)
        # The quickest trials come first. Then those examples decide that are furthest over the budget.
        is_small = len(self._lowered.layers) <= _MOST_LAYERS_COMPILED_WHOLE
        for attempt, whole in enumerate([False, False, False] + [True] * is_small):
            if not self._ladder.layers or self.usage(current) <= 1:
                return current
            examples = max(self.must_hold_on(current), key=partial(self._usage_on, current))
            try:
                current = self._search(
                    current, examples if attempt else split.deciding, self._cut(whole=whole)
                )
            except (BuildFailed, UnsupportedLayer):  # A backend may not take a part of the graph alone.
                if whole:
                    raise
        if ladder.half_sizes and self.usage(current) > 1:
            current = self._with_everything_promoted(current, ladder.for_wide_data)
        return current if self.usage(current) <= 1 else self._with_everything_promoted(current)

    def without_second_copies(self, current: Verified) -> Verified:
        """Layers that share weights with one that reads them in float32 read that copy too."""
        placed = current.build.placed
        reads = [
            (layer, tensor, dtype)
            for layer in placed.all_layers
            for tensor, dtype in zip(layer.inputs, layer.reads, strict=False)
            if not layer.bodies and tensor in placed.all_constants and placed.all_constants[tensor].size > 1
        ]
        wide = {tensor: layer.name for layer, tensor, dtype in reads if dtype == FLOAT32}
        reason = 'its weights are in float32 for "{}", and a second copy would outgrow the model'
        found = [
            self._ladder.record(layer.name, FLOAT32, reason.format(wide[tensor]))
            for layer, tensor, dtype in reads
            if dtype != FLOAT32 and tensor in wide and layer.name in self._ladder.layers
        ]
        return self.measure(current.promoted + found) if found else current

    def _search(self, current: Verified, examples: Examples, segments: list[Segment]) -> Verified:
        ranked = examples.spread(self._split.ranking_count)
        deciding, ranking = (
            Evaluator(self._ladder, segments, some.in_baseline(self._baseline), self._budget, self._on_trial)
            for some in (examples, ranked)
        )
        work = multiplications(self._ladder, current.measured.plan, ranked.in_baseline(self._baseline))
        aim, start = _AIM_WITH_HELD_OUT if len(examples) < len(self._split.reported) else 1, current
        if aim == 1 and self._baseline.origin == "synthetic":
            aim = _AIM_WITH_MADE_UP
        seen_count = len(examples if examples == self._split.deciding else self._split.everything)
        # Promoting a layer can move its neighbours to another backend, and so lower others: look again.
        for _ in range(_MOST_ROUNDS):
            if (usage := self.usage(current)) <= 1:
                break
            kept = _rungs(current.promoted)
            if len(segments) > 1 or any(layer.bodies for layer in self._lowered.layers):
                kept |= {
                    layer.name: FLOAT32 for layer in current.build.placed.all_layers if not is_lowered(layer)
                }
            seen = deciding.usage(kept)
            shown = 1 if seen == usage else seen / usage
            if not _LEAST_SHOWN <= shown < math.inf:
                break
            if deciding.usage(dict.fromkeys(self._ladder.layers, FLOAT32)) > 1:
                widest = self._with_everything_promoted(current)
                return widest if self.usage(widest) > 1 or len(segments) == 1 else current
            allowance = aim if current is start and seen > aim else aim * min(shown, 1)
            promotions = choose_promotions(self._ladder, kept, deciding, ranking, allowance, work)
            if not promotions:
                break
            found = [self._record(name, promotion, seen_count) for name, promotion in promotions.items()]
            current = self.measure(current.promoted + found)
        return current

    def must_hold_on(self, current: Verified) -> list[Examples]:
        """All the examples and, apart, those that the network was not fitted to."""
        was_searched = any(layer.examples for layer in current.promoted)
        unseen = self.held_out(current) if was_searched else None
        return list(dict.fromkeys(filter(None, [self._split.reported, unseen, self._split.everything])))

    def usage(self, current: Verified) -> float:
        """Of the budget, by the whole network."""
        return max(self._usage_on(current, some) for some in self.must_hold_on(current))

    def _usage_on(self, current: Verified, some: Examples) -> float:
        if current.trial.overflowed:
            return math.inf
        return self._budget.usage(some.in_baseline(self._baseline), some.in_trial(current.trial))

    def _with_everything_promoted(
        self, current: Verified, rung_for: Callable[[str], str] = lambda name: FLOAT32
    ) -> Verified:
        kept, reason = _rungs(current.promoted), f"nothing narrower was found to meet {self._budget}"
        rest = [
            self._ladder.record(name, rung_for(name), reason, examples=len(self._split.everything))
            for name in self._ladder.layers
            if kept.get(name) not in (FLOAT32, rung_for(name))
        ]
        return self.measure(current.promoted + rest) if rest else current

    def _record(self, name: str, promotion: Promotion, examples: int) -> RaisedLayer:
        layer, cost, rung = self._ladder.layers[name], promotion.cost, promotion.rung
        if cost is None:
            reason = f"it was widened with its neighbours to meet {self._budget}"
        elif math.isinf(cost):
            cost = None
            reason = "lowering it alone overflows, or changes an output's shape or makes it not finite"
        else:
            cause = {FLOAT32: "lowering it alone", WIDE_DATA: "lowering its data alone"}.get(rung)
            cause = cause or f"having it alone in {layer.reads[weight_slot(layer)]}"
            reason = f"{cause} costs a relative error of {cost:.3g}, and all layers together must meet {self._budget}"
        return self._ladder.record(name, rung, reason, cost, examples=examples)

    def _cut(self, *, whole: bool) -> list[Segment]:
        def compile_(graph: Graph, promoted: Promoted) -> Plan:
            # A cut makes small partitions that the network does not have.
            may_move = len(graph.layers) == len(self._lowered.layers)
            return self._seeded(self._ladder.promote(graph, promoted, {}), may_move=may_move).plan

        return cut(self._lowered, compile_, whole=whole)

    def _seeded(self, graph: Graph, *, may_move: bool = True) -> Build:
        return self._compiler.varied(self._pins, may_move=may_move).build(seeded(graph))

    def _in_float32(self) -> Build:
        self._on_trial()
        return self._seeded(
            self._ladder.promote(self._lowered, dict.fromkeys(self._ladder.layers, FLOAT32), {})
        )


def _rungs(promoted: Iterable[RaisedLayer]) -> dict[str, str]:
    return {layer.name: rung_of(layer) for layer in promoted}


def _size(sample: Iterable[Mapping[str, Any]]) -> int:
    """The bytes of a feed and its answer."""
    return sum(getattr(value, "nbytes", 0) for tensors in sample for value in tensors.values())
