"""The life of one inference request, from its acceptance to its encoded reply."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from time import perf_counter_ns
from typing import TypeVar

import engine
from service.errors import over_limit
from service.monitoring.metrics import Metrics
from service.serving.batching import rows_of
from service.serving.calls import Call, Feed, Outcome
from service.serving.pool import NetworkPool, Slot
from service.serving.tasks import TaskCall, TaskOutcome, TokenBatcher, run_task
from service.settings import Settings
from service.storage.records import Record

BULKY_BYTES = 256 << 10
Reply = TypeVar("Reply")
Kind = TypeVar("Kind", Call, TaskCall)
Computed = TypeVar("Computed", bound=Outcome)


class Inference:
    def __init__(
        self, settings: Settings, pool: NetworkPool, metrics: Metrics, threads: int | None = None
    ) -> None:
        self._settings = settings
        self._pool = pool
        self._metrics = metrics
        # By whether the network uses a device. The queue compares batchers, which is quick for the same one.
        self._batchers = [
            TokenBatcher.of(settings, threads or engine.default_threads(), on_device=on_device)
            for on_device in (False, True)
        ]

    async def run(self, record: Record, call: Call, encode: Callable[[Outcome], Reply]) -> Reply:
        """Await nothing between resolving `record` and this call, or a delete could come between."""
        return await self._serve(record, call, self._compute, encode)

    async def run_task(self, record: Record, call: TaskCall, encode: Callable[[TaskOutcome], Reply]) -> Reply:
        """As `run`, for a network that takes texts or images."""
        return await self._serve(record, call, self._compute_task, encode)

    async def _serve(
        self,
        record: Record,
        call: Kind,
        compute: Callable[[Slot, Kind, int, float], Awaitable[Computed]],
        encode: Callable[[Computed], Reply],
    ) -> Reply:
        allowed = self._settings.infer_timeout_seconds
        deadline = asyncio.get_running_loop().time() + min(call.timeout_seconds or allowed, allowed)
        accepted_ns = perf_counter_ns()
        slot = self._pool.acquire(record)
        statistics = slot.statistics
        try:
            outcome = await compute(slot, call, accepted_ns, deadline)
            computed_ns = perf_counter_ns()
            if outcome.output_bytes > self._settings.max_output_bytes:
                raise over_limit(
                    "the outputs' size in bytes", self._settings.max_output_bytes, "max_output_bytes"
                )
            bulky = outcome.output_bytes > BULKY_BYTES
            reply = await asyncio.to_thread(encode, outcome) if bulky else encode(outcome)
        except (Exception, asyncio.CancelledError) as error:
            statistics.failures += 1
            statistics.failure_ns += perf_counter_ns() - accepted_ns
            if isinstance(error, engine.DamagedNetwork):
                await self._pool.discard_damaged(slot)
            raise
        finally:
            self._pool.release(slot)
        finished_ns = perf_counter_ns()
        statistics.successes += 1
        statistics.success_ns += finished_ns - accepted_ns
        statistics.queue_ns += outcome.queue_ns
        statistics.compute_ns += outcome.compute_ns
        statistics.output_ns += finished_ns - computed_ns
        statistics.last_inference_ms = time.time_ns() // 1_000_000
        self._metrics.queue_seconds.observe(outcome.queue_ns / 1e9)
        return reply

    async def _compute_task(
        self, slot: Slot, call: TaskCall, accepted_ns: int, deadline: float
    ) -> TaskOutcome:
        scheduler = slot.scheduler or await slot.loaded(deadline)
        batcher = self._batchers[scheduler.network.may_wait]
        outcome = await run_task(scheduler, call, batcher, accepted_ns, deadline)
        slot.statistics.input_ns += outcome.input_ns
        slot.statistics.rows += len(outcome.answers.items)
        return outcome

    async def _compute(self, slot: Slot, call: Call, accepted_ns: int, deadline: float) -> Outcome:
        scheduler = slot.scheduler or await slot.loaded(deadline)
        network = scheduler.network

        def prepare() -> Feed:
            return network.check_inputs(call.decode(network.inputs))

        started_ns = perf_counter_ns()
        feed = await asyncio.to_thread(prepare) if call.bulky else prepare()
        input_ns = perf_counter_ns() - started_ns
        outcome = await scheduler.run(call, feed, accepted_ns + input_ns, deadline)
        slot.statistics.input_ns += input_ns
        slot.statistics.rows += max(rows_of(feed), 1) if network.batching.safe else 1
        return outcome
