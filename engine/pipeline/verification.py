"""From a lowered graph to a build that has been measured: calibrate, guard, and settle what only a timing can."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from engine.accuracy.baseline import Baseline
from engine.accuracy.budget import Budget
from engine.accuracy.calibration import calibrate
from engine.accuracy.guard import Guard, Outcome
from engine.accuracy.holdout import Split
from engine.accuracy.ladder import Ladder
from engine.backends.base import BackendFailed
from engine.description import RaisedLayer
from engine.encoding.encoder import Encoder
from engine.ir.graph import Graph
from engine.options import Placement
from engine.pipeline.devices import settle_device
from engine.pipeline.races import with_faster_placement
from engine.placement.assign import Policy
from engine.runtime.compiler import Compiler


@dataclass(frozen=True)
class Verification:
    source: Graph
    lowered: Graph
    unquantized: Callable[[], Graph]
    """The graph as it would be lowered without int8, to which a layer may be promoted."""
    placement: Placement
    baseline: Baseline
    budget: Budget
    split: Split
    earlier: Sequence[RaisedLayer]
    threads: int
    on_trial: Callable[[], None]
    encoder: Encoder | None

    def run(self, policy: Policy) -> tuple[Outcome, Policy]:
        """The policy comes back without any backend that broke down, or whose device was the slower."""
        graph = self.lowered
        try:
            graph, policy = settle_device(graph, policy, self.baseline, self.encoder, self.threads)
            outcome = self._under(graph, policy)
        except BackendFailed as failure:
            graph, policy = self.lowered, policy.without(failure.backend, str(failure).rstrip("."))
            if not policy.preferences:
                raise
            outcome = self._under(graph, policy)
        verify = partial(self._under, graph)
        return with_faster_placement(outcome, policy, self.baseline, self.threads, verify), policy

    def _under(self, graph: Graph, policy: Policy) -> Outcome:
        feeds = self.split.calibrating.in_baseline(self.baseline).stacks.feeds
        graph, uncalibrated = calibrate(graph, feeds, Compiler(policy, self.threads))
        ladder, compiler = Ladder(graph, self.unquantized), Compiler(policy, self.threads)
        guard = Guard(self.source, ladder, self.budget, self.placement, compiler, self.baseline, self.split)
        outcome = guard.run(self.earlier, self.on_trial)
        return replace(outcome, warnings=[*uncalibrated, *outcome.warnings])
