"""Decides where and when one network's requests run: at once on the event loop, or in turn on a thread."""

import asyncio
import threading
import time
from collections.abc import Hashable, Sequence

import engine
from engine.errors import WorkerLost
from service.errors import DeadlineExceeded, Overloaded
from service.monitoring.metrics import Metrics
from service.serving.batching import RowBatcher, Shapes, shapes_of
from service.serving.calls import Call, Feed, Outcome, Statistics, caller
from service.serving.queue import Queue, Ticket, is_abandoned
from service.serving.runner import Runner
from service.serving.threads import RunThreads
from service.settings import Settings

THREAD_HOP_NS = 200_000
_PATIENCE_SECONDS = 0.002  # Of the event loop, for a worker.
_SUSPECT_SECONDS, _QUARANTINE_SHARE = 60, 4
_QUICK_SHAPES_KEPT = 256
_SLOW_RUNS_FORGIVEN = 3  # A run also looks slow when the process was merely descheduled.


class Scheduler:
    def __init__(
        self,
        network: engine.Network,
        statistics: Statistics,
        settings: Settings,
        threads: RunThreads,
        metrics: Metrics,
        *,
        is_quarantine: bool = False,
    ) -> None:
        """A quarantine takes the requests that resemble one that crashed, singly and in a worker of its own."""
        self.network = network
        self.runs_at_once = settings.runs_per_network or (1 if is_quarantine else network.runs_at_once)
        self._threads = threads
        self._loop = asyncio.get_running_loop()
        self._runner = Runner(network, settings.max_run_bytes, statistics, metrics, is_suspect=is_quarantine)
        self._is_quarantine = is_quarantine
        self._quarantine = (
            None
            if is_quarantine
            else Scheduler(network, statistics, settings, threads, metrics, is_quarantine=True)
        )
        self._quarantine_size = max(settings.max_queue // _QUARANTINE_SHARE, 1)
        self._suspects: dict[Hashable, float] = {}  # Each with when it is trusted again.
        # Where run time depends on values, one request could hold its batch mates past their deadlines.
        merges = network.batching.safe and network.predictable
        self._by_rows = RowBatcher(settings.max_batch_rows) if merges else None
        # The way to a worker and back counts as the run's time, and a thread would only add to it.
        self._hops = 3 if network.has_workers else 1
        self._may_run_on_loop = network.predictable and not (network.may_wait or is_quarantine)
        self._quick: dict[Shapes | None, int] = {}
        self._caught_up = Queue()
        self._queue = Queue()
        self._lock = threading.Lock()
        self._workers = 0
        self._running: list[list[Ticket]] = []

    @property
    def waiting(self) -> int:
        return len(self._queue) + (self._quarantine.waiting if self._quarantine else 0)

    @property
    def overrun_seconds(self) -> float:
        """For how long a run has gone on although it was told to stop; 0 if there is none."""
        unwanted = [batch for batch in self._running.copy() if batch and is_abandoned(batch)]
        told_at = [max(ticket.abandoned_at or 0 for ticket in batch) for batch in unwanted]
        return time.monotonic() - min(told_at) if told_at else 0

    async def run(self, call: Call, feed: Feed, queued_ns: int, deadline: float) -> Outcome:
        """`feed` has been checked; `deadline` is on the event loop's clock."""
        chosen = self
        if self._suspects and self._quarantine and _likeness(feed) in self._suspects:
            chosen = self._quarantine
            if chosen.waiting >= self._quarantine_size:
                raise Overloaded(
                    "requests like this one have crashed the network's worker, and too many of them wait."
                )
        try:
            return await chosen._run(call, feed, queued_ns, deadline)
        except WorkerLost:
            self._suspects[_likeness(feed)] = time.monotonic() + _SUSPECT_SECONDS
            raise

    def forgive(self) -> None:
        if self._suspects:
            self._suspects = {key: until for key, until in self._suspects.items() if until > time.monotonic()}
            if not self._suspects:
                self.network.release_suspects()

    async def _run(self, call: Call, feed: Feed, queued_ns: int, deadline: float) -> Outcome:
        plain = not (call.profile or call.debug or self._is_quarantine)
        ticket = Ticket(call, feed, queued_ns, (call.batcher or self._by_rows) if plain else None)
        shapes = shapes_of(feed) if plain and self._may_run_on_loop and not call.execute else None
        outcome = None
        if shapes in self._quick and not self._workers:
            if call.crowded and ticket.batcher:
                outcome = await self._merge_on_loop(ticket)
            if outcome is None:
                # Nothing comes after an overflow: loading the float32 network is no work for the event loop.
                outcome = next(iter(self._runner.attempt([ticket], patience=_PATIENCE_SECONDS)), None)
        outcome = outcome or await self._run_on_thread(ticket, deadline)
        if shapes is not None:
            self._learn(shapes, outcome)
        return outcome

    def _learn(self, shapes: Shapes, outcome: Outcome) -> None:
        """Keeps the shapes whose run takes less time than the way to a thread and back."""
        if outcome.compute_ns <= THREAD_HOP_NS * self._hops:
            if len(self._quick) >= _QUICK_SHAPES_KEPT:
                self._quick.clear()
            self._quick[shapes] = _SLOW_RUNS_FORGIVEN
        elif outcome.batch_size == 1 and (forgiven := self._quick.pop(shapes, 0)):
            self._quick[shapes] = forgiven - 1

    async def _merge_on_loop(self, ticket: Ticket) -> Outcome | None:
        """Lets the requests that the loop has read already catch up. The first to go on runs them all."""
        self._caught_up.add(ticket)
        try:
            await asyncio.sleep(0)
        finally:  # Also if this client has just left, so that nothing stays in the queue.
            while batch := self._caught_up.take_batch():
                for member, outcome in zip(
                    batch, self._runner.together(batch, _PATIENCE_SECONDS), strict=False
                ):
                    member.outcome = outcome
        return ticket.outcome

    async def _run_on_thread(self, ticket: Ticket, deadline: float) -> Outcome:
        ticket.answer = self._loop.create_future()
        self._queue.add(ticket)
        with self._lock:
            if self._workers < max(self.runs_at_once, ticket.call.runs_at_once):
                self._workers += 1
                self._threads.repeat(self._work)
        try:
            async with asyncio.timeout_at(deadline):
                return await ticket.answer
        except TimeoutError:
            where = "while the network ran" if ticket.run else "in the queue"
            raise DeadlineExceeded(
                f"the request's deadline passed {where}. Send less at once, or allow more time."
            ) from None
        finally:
            if ticket.answer.cancelled():
                self._queue.abandon(ticket)
            ticket.answer = None  # An exception in it would otherwise hold the feed in a cycle.

    def _work(self) -> bool:
        """One batch, so that a busy network cannot keep a thread from the others. Returns whether more wait."""
        self._running.append(batch := self._queue.take_batch())
        results = list(map(self._finished, batch, self._runner.answer(batch)))
        with self._lock:
            self._running.remove(batch)
            if not (has_more := bool(self._queue)):
                self._workers -= 1
        if any(results):
            self._loop.call_soon_threadsafe(_deliver, batch, results)
        return has_more

    def _finished(self, ticket: Ticket, result: Outcome | Exception) -> Outcome | Exception | None:
        """None for a ticket that has more to do, and waits again."""
        if isinstance(result, Exception) or ticket.call.advance is None or ticket.abandoned_at:
            return result
        try:
            if (feed := ticket.call.advance(result)) is None:
                return result
        except Exception as error:
            return error
        ticket.feed = feed
        self._queue.add(ticket)
        return None


def _likeness(feed: Feed) -> Hashable:
    return caller.get(), shapes_of(feed)


def _deliver(batch: list[Ticket], results: Sequence[Outcome | Exception | None]) -> None:
    for ticket, result in zip(batch, results, strict=True):
        if result is None or ticket.answer is None or ticket.answer.done():
            continue
        if isinstance(result, Exception):
            ticket.answer.set_exception(result)
        else:
            ticket.answer.set_result(result)
