"""A task's request on its way through the queue: read, cut into pieces, and put together again."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from itertools import accumulate, pairwise
from time import perf_counter_ns
from typing import Any, Self

import engine
from engine.tasks.base import Answers, Reading
from service.errors import over_limit
from service.serving.calls import Call, Feed, Layers, Outcome
from service.serving.generation import StepBatcher, generate
from service.serving.reading import read_items
from service.serving.scheduler import Scheduler
from service.settings import Settings

_PIECE = "piece"
_TOKENS_PER_THREAD = 256
_FEWEST_TO_STREAM = 3  # Pieces for each stream. With fewer, most threads would idle while the last ones run.
_SHORT_SHARE = 4  # A piece is short if this many fit in a run.
_WINDOWS_PER_TEXT = 4  # A request may have this many times --max-texts windows.
_POSITIONS_NAMED = 5


@dataclass(slots=True)
class TaskCall:
    read: Callable[[engine.Encoder], Reading]
    timeout_seconds: float | None = None
    echoed_bytes: int = 0
    """How much of the request its reply may repeat."""
    on_step: Callable[[Sequence[Any]], None] | None = None
    """For a decoder: gets the items after each of their steps, on the run's thread."""


@dataclass(slots=True)
class TaskOutcome(Outcome):
    answers: Answers
    input_ns: int


@dataclass(slots=True)
class _Piece:
    items: Sequence[engine.Item]
    is_streamed: bool = False
    """Whether it has a run to itself, beside those of the request's other pieces."""
    tokens: int = field(init=False)
    has_yielded: bool = False

    def __post_init__(self) -> None:
        self.tokens = sum(map(len, self.items))


@dataclass(frozen=True)
class TokenBatcher:
    """Joins pieces under a budget of tokens. When short and long ones both wait, they take turns."""

    max_tokens: int
    threads: int
    streams: int
    """How many runs side by side a bulk request may have. If they are fewer than the threads, each gets several."""
    max_windows: int
    max_output_bytes: int
    for_decoders: StepBatcher

    @classmethod
    def of(cls, settings: Settings, threads: int, *, on_device: bool = False) -> Self:
        usual, threads = (engine.DEVICE_TOKENS, 1) if on_device else (_TOKENS_PER_THREAD * threads, threads)
        return cls(
            settings.max_batch_tokens or usual,
            threads,
            min(threads, settings.max_runs),
            _WINDOWS_PER_TEXT * settings.max_texts,
            settings.max_output_bytes,
            StepBatcher(
                settings.max_batch_rows, settings.max_batch_tokens or usual, settings.max_output_bytes
            ),
        )

    def cut(self, network: engine.Network, items: Sequence[engine.Item]) -> tuple[list[list[int]], bool]:
        """The positions of each piece's items, and whether the pieces are streamed.

        A bulk request's pieces run side by side, so no thread waits for another, and one is soon free for a query.
        """
        if self.streams > 1 and network.packs:
            pieces = engine.batches(items, self.max_tokens // self.streams)
            if len(pieces) >= _FEWEST_TO_STREAM * self.streams:
                return pieces[::-1], True  # The shortest last, so that the threads end together.
        return engine.batches(items, self.max_tokens, self.threads), False

    def choose(self, feeds: Sequence[Feed]) -> list[int]:
        pieces: list[_Piece] = [feed[_PIECE] for feed in feeds]
        long = [
            index
            for index, piece in enumerate(pieces)
            if piece.is_streamed or piece.tokens * _SHORT_SHARE > self.max_tokens
        ]
        short = sorted(set(range(len(pieces))) - set(long))
        takes_long = bool(long) and (not short or pieces[long[0]].has_yielded)
        if long and not takes_long:
            pieces[long[0]].has_yielded = True
        first, *others = long if takes_long else short
        chosen, room = [first], self.max_tokens - pieces[first].tokens
        for index in () if pieces[first].is_streamed else others:
            if pieces[index].tokens <= room and not pieces[index].is_streamed:
                chosen.append(index)
                room -= pieces[index].tokens
        return chosen

    def merge(self, feeds: Sequence[Feed]) -> Feed:
        return {_PIECE: _Piece([item for feed in feeds for item in feed[_PIECE].items])}

    def split(self, outputs: dict[str, Any], feeds: Sequence[Feed]) -> list[dict[str, Any]]:
        bounds = pairwise(accumulate((len(feed[_PIECE].items) for feed in feeds), initial=0))
        return [{name: rows[start:end] for name, rows in outputs.items()} for start, end in bounds]


class _Runs:
    """Takes one request's pieces through the queue, from the moment that each has its items."""

    def __init__(
        self, scheduler: Scheduler, batcher: TokenBatcher, wanted: tuple[str, ...], deadline: float
    ) -> None:
        self._scheduler, self._batcher, self._wanted, self._deadline = scheduler, batcher, wanted, deadline
        self.outcomes: list[Outcome] = []
        self.rows: dict[str, list[Any]] = {}
        self.is_streamed, self.at_once = False, 1
        self._room = batcher.max_output_bytes
        self._unread: deque[list[int]] = deque()
        self._waiting: deque[tuple[list[int], _Piece]] = deque()
        self._tasks: list[asyncio.Task[None]] = []

    def start(self, items: Sequence[engine.Item], count: int, queued_ns: int) -> None:
        """With the first of `count` items that are alike."""
        if not self.rows:
            self._cut([items[0]] * count)
            self._unread = deque(sorted(self._unread))
        self._offer(items, queued_ns, spared=0)

    async def finish(self, items: Sequence[engine.Item], queued_ns: int) -> None:
        if not self.rows:
            self._cut(items)
        self._offer(items, queued_ns, spared=1)  # Most requests are one piece, and need no task.
        if len(self._tasks) < self.at_once:
            await self._take_pieces(queued_ns)
        if self._tasks:
            await asyncio.gather(*self._tasks)

    def stop(self) -> None:
        for task in self._tasks:
            task.add_done_callback(lambda ended: ended.cancelled() or ended.exception())
            task.cancel()

    def _cut(self, items: Sequence[engine.Item]) -> None:
        pieces, self.is_streamed = self._batcher.cut(self._scheduler.network, items)
        self.at_once = self._batcher.streams if self.is_streamed else self._scheduler.runs_at_once
        self.rows = {name: [None] * len(items) for name in self._wanted}
        self._unread += pieces

    def _offer(self, items: Sequence[engine.Item], queued_ns: int, spared: int) -> None:
        for task in [task for task in self._tasks if task.done()]:
            self._tasks.remove(task)
            task.result()
        while self._unread and max(self._unread[0]) < len(items):
            positions = self._unread.popleft()
            self._waiting.append((positions, _Piece([items[at] for at in positions], self.is_streamed)))
        for _ in range(min(len(self._waiting), self.at_once - len(self._tasks)) - spared):
            self._tasks.append(asyncio.create_task(self._take_pieces(queued_ns)))

    async def _take_pieces(self, queued_ns: int) -> None:
        """One ticket, which goes back to the queue for as long as pieces wait."""
        positions: list[int] = []

        def advance(outcome: Outcome | None) -> Feed | None:
            nonlocal positions
            if outcome is not None:
                self._keep(outcome, positions)
            try:
                positions, piece = self._waiting.popleft()
            except IndexError:  # Other tickets take pieces on threads of their own, so a look would not do.
                return None
            return {_PIECE: piece}

        batcher = self._batcher
        call = Call(
            decode=lambda _: {},
            outputs=self._wanted,
            # Where run time depends on values, one request could hold its batch mates past their deadlines.
            batcher=batcher if self._scheduler.network.predictable else None,
            execute=partial(_execute, self._wanted, batcher.streams == batcher.threads),
            advance=advance,
            runs_at_once=self.at_once,
        )
        # A piece may have been read while the ticket was on its way back.
        while feed := advance(None):
            await self._scheduler.run(call, feed, queued_ns, self._deadline)

    def _keep(self, outcome: Outcome, positions: Sequence[int]) -> None:
        self.outcomes.append(outcome)
        self._room -= outcome.output_bytes
        if self._room < 0:
            raise over_limit("the outputs' size in bytes", self._batcher.max_output_bytes, "max_output_bytes")
        for name, found in outcome.outputs.items():
            for position, row in zip(positions, found, strict=True):
                self.rows[name][position] = row


async def run_task(
    scheduler: Scheduler, call: TaskCall, batcher: TokenBatcher, accepted_ns: int, deadline: float
) -> TaskOutcome:
    network, started_ns = scheduler.network, perf_counter_ns()
    assert network.encoder is not None
    info, reading = network.encoder.info, call.read(network.encoder)
    runs = _Runs(scheduler, batcher, reading.outputs or (info.output,), deadline)

    def start(items: Sequence[engine.Item]) -> None:
        if reading.count:
            runs.start(items, reading.count, accepted_ns + perf_counter_ns() - started_ns)

    try:
        items = await read_items(reading, deadline, batcher.max_windows, start)
        input_ns = perf_counter_ns() - started_ns
        if network.generator:
            sequences = [item for item in items if isinstance(item, engine.Completion)]
            done = await generate(
                scheduler, sequences, batcher.for_decoders, call.on_step, accepted_ns + input_ns, deadline
            )
            own = {each.name: getattr(done, each.name) for each in fields(done)}
            return TaskOutcome(**own, answers=Answers(info, items, {}, done.warnings), input_ns=input_ns)
        await runs.finish(items, accepted_ns + input_ns)
    finally:
        runs.stop()

    outcomes = runs.outcomes
    ran = [outcome.layers for outcome in outcomes]
    rerun = next((layers for layers in ran if layers.infos is not network.layers), None)
    warnings = [
        *_cautions(items),
        *dict.fromkeys(warning for outcome in outcomes for warning in outcome.warnings),
    ]
    return TaskOutcome(
        outputs={},
        output_bytes=sum(outcome.output_bytes for outcome in outcomes) + call.echoed_bytes,
        layers=rerun or (ran[0] if ran else Layers([])),
        measurements={},
        warnings=warnings,
        queue_ns=min((outcome.queue_ns for outcome in outcomes), default=0),
        compute_ns=sum(outcome.compute_ns for outcome in outcomes)
        // (runs.at_once if runs.is_streamed else 1),
        batch_size=max((outcome.batch_size for outcome in outcomes), default=0),
        answers=Answers(info, items, runs.rows, warnings),
        input_ns=input_ns,
    )


def _execute(
    outputs: Sequence[str],
    streams_have_one_thread: bool,
    network: engine.Network,
    feed: Feed,
    control: engine.RunControl,
    rerun: bool,
) -> engine.RunResult:
    piece: _Piece = feed[_PIECE]
    return network.execute_items(
        piece.items,
        outputs,
        control=control,
        rerun=rerun,
        on_one_thread=piece.is_streamed and streams_have_one_thread,
    )


def _cautions(items: Sequence[engine.Item]) -> Iterator[str]:
    if cut := list({item.source: item for item in items if item.is_cut}.values()):
        first = ", ".join(str(item.source) for item in cut[:_POSITIONS_NAMED])
        more = f" and {len(cut) - _POSITIONS_NAMED:,} more" if len(cut) > _POSITIONS_NAMED else ""
        named = f"texts {first}{more} were" if cut[1:] else f"text {first} was"
        yield f"{named} cut to the {len(cut[0]):,} tokens that the model takes."
