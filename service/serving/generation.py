"""Completions on their way through the queue. A ticket goes back to it after each step, so requests join and leave."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import engine
from service.errors import over_limit
from service.serving.calls import Call, Feed, Layers, Outcome, caller
from service.serving.scheduler import Scheduler

_SEQUENCES = "sequences"
_AT_ONCE = 8  # Of one request's prompts.
_BYTES_PER_TOKEN, _BYTES_PER_SCORE = 8, 100  # Of a reply, roughly.
_RERUN = "a value overflowed in lowered precision, so this request went on in float32."


@dataclass(frozen=True)
class StepBatcher:
    """Everyone who waits shares a step. The engine deals out its tokens."""

    max_requests: int
    max_tokens: int
    max_output_bytes: int

    def choose(self, feeds: Sequence[Feed]) -> list[int]:
        return list(range(min(len(feeds), self.max_requests)))

    def merge(self, feeds: Sequence[Feed]) -> Feed:
        return {_SEQUENCES: [sequence for feed in feeds for sequence in feed[_SEQUENCES]]}

    def split(self, outputs: dict[str, Any], feeds: Sequence[Feed]) -> list[dict[str, Any]]:
        return [{} for _ in feeds]


async def generate(
    scheduler: Scheduler,
    sequences: Sequence[engine.Completion],
    batcher: StepBatcher,
    on_step: Callable[[Sequence[Any]], None] | None,
    queued_ns: int,
    deadline: float,
) -> Outcome:
    """`on_step` is called on the run's thread."""
    network = scheduler.network
    assert network.generator is not None
    total = Outcome({}, 0, Layers(network.layers), {}, [], queue_ns=-1, compute_ns=0, batch_size=0)

    def advance(outcome: Outcome | None) -> Feed | None:
        if outcome is not None:
            total.queue_ns = outcome.queue_ns if total.queue_ns < 0 else total.queue_ns
            total.compute_ns += outcome.compute_ns
            total.batch_size = max(total.batch_size, outcome.batch_size)
            total.output_bytes = sum(map(_reply_bytes, sequences))
            if total.output_bytes > batcher.max_output_bytes:
                raise over_limit("the reply's size in bytes", batcher.max_output_bytes, "max_output_bytes")
            if outcome.layers.infos is not network.layers and any(each.is_wide for each in sequences):
                total.layers, total.warnings = outcome.layers, [_RERUN]
            if on_step:
                on_step(sequences)
        waiting = list(islice((each for each in sequences if not each.finish_reason), _AT_ONCE))
        return {_SEQUENCES: waiting} if waiting else None

    for sequence in sequences:
        sequence.owner = caller.get()
    call = Call(lambda _: {}, batcher=batcher, execute=partial(_step, batcher.max_tokens), advance=advance)
    try:
        if feed := advance(None):
            await scheduler.run(call, feed, queued_ns, deadline)
    finally:
        network.generator.close(sequences)
    return replace(total, queue_ns=max(total.queue_ns, 0))


def _step(
    max_tokens: int, network: engine.Network, feed: Feed, control: engine.RunControl, rerun: bool
) -> engine.RunResult:
    assert network.generator is not None
    return network.generator.step(feed[_SEQUENCES], max_tokens, control, rerun)


def _reply_bytes(sequence: engine.Completion) -> int:
    wishes = sequence.wishes
    tokens = sequence.first_wanted + 1 if wishes.echo else sequence.completion_tokens
    return tokens * (
        _BYTES_PER_TOKEN if wishes.logprobs is None else _BYTES_PER_SCORE * (wishes.logprobs + 1)
    )
