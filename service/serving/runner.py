"""Runs a batch, and runs its requests again one by one if the merged run cannot be served."""

import threading
from collections.abc import Sequence
from time import perf_counter_ns

import engine
from engine.errors import WorkerBusy, WorkerLost
from service.monitoring.metrics import Metrics
from service.serving.calls import Layers, Outcome, Statistics, size_of
from service.serving.queue import Ticket, is_abandoned


class Runner:
    def __init__(
        self,
        network: engine.Network,
        max_bytes: int,
        statistics: Statistics,
        metrics: Metrics,
        *,
        is_suspect: bool = False,
    ) -> None:
        self._is_suspect = is_suspect
        self._network = network
        self._max_bytes = max_bytes
        self._statistics = statistics
        self._metrics = metrics
        self._layers = Layers(network.layers)
        self._counting = threading.Lock()

    def answer(self, batch: list[Ticket]) -> Sequence[Outcome | Exception]:
        """Each request's own outcome or error, whatever its batch mates sent."""
        return self.together(batch) or [self._alone(ticket) for ticket in batch]

    def together(self, batch: list[Ticket], patience: float | None = None) -> list[Outcome]:
        """Empty if there is nothing to merge, or if anything went wrong."""
        try:
            return self.attempt(batch, patience=patience) if len(batch) > 1 else []
        except Exception:
            return []

    def attempt(
        self, batch: list[Ticket], float32_rerun: bool = False, patience: float | None = None
    ) -> list[Outcome]:
        """One run. Empty if its results must not be served: after an overflow, or if they do not split."""
        call, batcher = batch[0].call, batch[0].batcher if len(batch) > 1 else None
        feeds = [ticket.feed for ticket in batch]
        control = engine.RunControl(self._max_bytes, patience_seconds=patience, is_suspect=self._is_suspect)
        started_ns = perf_counter_ns()
        try:
            # Set before the check, so that either the check or `Queue.abandon` sees the last client leave.
            for ticket in batch:
                ticket.run = (control, batch)
            if is_abandoned(batch):
                raise engine.Cancelled("nobody waits for this run.")
            feed = batcher.merge(feeds) if batcher else feeds[0]
            if call.execute:
                result = call.execute(self._network, feed, control, float32_rerun)
            else:
                result = self._network.execute(
                    feed,
                    outputs=call.outputs,
                    profile=call.profile,
                    debug=call.debug,
                    control=control,
                    rerun=float32_rerun,
                )
        except WorkerBusy:
            return []
        except WorkerLost:
            self._metrics.workers_lost.inc()
            raise
        finally:
            for ticket in batch:
                ticket.run = None  # A cycle would keep the feeds until the next collection.
        compute_ns = perf_counter_ns() - started_ns
        if result.overflowed and not float32_rerun:
            return []
        if (shares := batcher.split(result.outputs, feeds) if batcher else [result.outputs]) is None:
            return []
        layers = self._layers if result.layers is self._layers.infos else Layers(result.layers)
        self._count(len(batch), compute_ns, was_rerun=layers is not self._layers)
        return [
            Outcome(
                outputs=outputs,
                output_bytes=size_of(outputs),
                layers=layers,
                measurements=result.measurements,
                warnings=list(result.warnings),
                queue_ns=started_ns - ticket.queued_ns,
                compute_ns=compute_ns,
                batch_size=len(batch),
            )
            for ticket, outputs in zip(batch, shares, strict=True)
        ]

    def _alone(self, ticket: Ticket) -> Outcome | Exception:
        try:
            return self.attempt([ticket], float32_rerun=True)[0]
        except Exception as error:
            return error

    def _count(self, requests: int, compute_ns: int, was_rerun: bool) -> None:
        self._metrics.compute_seconds.observe(compute_ns / 1e9)
        self._metrics.batch_size.observe(requests)
        if was_rerun:
            self._metrics.float32_reruns.inc()
        with self._counting:
            self._statistics.executions += 1
