import asyncio
import threading
from contextlib import closing
from time import perf_counter_ns

import numpy as np
import pytest

import engine
from service.errors import DeadlineExceeded
from service.monitoring.metrics import Metrics
from service.serving import scheduler as scheduling
from service.serving.calls import Call, Statistics
from service.serving.threads import RunThreads
from service.settings import Settings
from tests.service import models
from tests.service.models import lookup_answer, lookup_feed, relative_error


class Gated:
    """A real network whose runs wait for a gate, so that a test decides what queues behind the first."""

    def __init__(self, network):
        self.network, self.entered, self.gate, self.runs = network, threading.Event(), threading.Event(), []

    def __getattr__(self, name):
        return getattr(self.network, name)

    def execute(self, feed, **arguments):
        gate = self.gate
        self.entered.set()
        assert gate.wait(30)
        self.runs.append(
            (len(next(iter(feed.values()))), threading.current_thread() is threading.main_thread())
        )
        return self.network.execute(feed, **arguments)


@pytest.fixture
def network(stock, stock_folder):
    return Gated(engine.load(next(stock_folder.glob(f"cache/{stock['lookup'].network_id}-*"))))


def scheduled(network, scenario, **settings):
    async def main():
        with closing(RunThreads(2)) as run_threads:
            scheduler = scheduling.Scheduler(
                network, Statistics(), Settings(**settings), run_threads, Metrics()
            )

            def submit(feed, seconds=30, **fields):
                deadline = asyncio.get_running_loop().time() + seconds
                return asyncio.create_task(
                    scheduler.run(Call(None, **fields), feed, perf_counter_ns(), deadline)
                )

            try:
                return await scenario(submit)
            finally:
                network.gate.set()

    return asyncio.run(main())


def behind_a_busy_network(network, feeds, **settings):
    async def scenario(submit):
        first = submit(feeds[0])
        await asyncio.to_thread(network.entered.wait)
        queued = [submit(feed) for feed in feeds]
        await asyncio.sleep(0)
        network.gate.set()
        await asyncio.wait([first])
        return await asyncio.gather(*queued, return_exceptions=True)

    return scheduled(network, scenario, **settings)


def test_what_queued_is_merged_by_shape_and_each_gets_its_own_rows(network):
    feeds = [lookup_feed(ids) for ids in ([[1, 2]], [[3]], [[4, 5], [6, 7]], [[8]], [[9, 0]])]
    outcomes = behind_a_busy_network(network, feeds)
    assert [outcome.batch_size for outcome in outcomes] == [3, 2, 3, 2, 3]
    assert [rows for rows, _ in network.runs] == [1, 4, 2]
    for outcome, feed in zip(outcomes, feeds, strict=True):
        assert relative_error(outcome.outputs["y"], lookup_answer(feed)) < 0.01


def test_a_batch_stays_within_its_rows(network):
    behind_a_busy_network(network, [lookup_feed([[1], [2]])] * 5, max_batch_rows=5)
    assert [rows for rows, _ in network.runs] == [2, 4, 4, 2]


def test_a_bad_request_never_fails_its_batch_mates(network):
    feeds = [lookup_feed([[1]]), lookup_feed([[10]]), lookup_feed([[2]])]
    first, bad, last = behind_a_busy_network(network, feeds)
    assert [rows for rows, _ in network.runs] == [1, 3, 1, 1, 1]
    assert isinstance(bad, engine.InvalidInput)
    assert relative_error(first.outputs["y"], lookup_answer(feeds[0])) < 0.01
    assert relative_error(last.outputs["y"], lookup_answer(feeds[2])) < 0.01


def test_an_overflow_is_rerun_alone_and_batch_mates_keep_their_answers(network):
    feeds = [lookup_feed([[1]]), lookup_feed([[2]], scale=30000)]
    calm, overflowing = behind_a_busy_network(network, feeds)
    np.testing.assert_array_equal(calm.outputs["y"], network.network.run(feeds[0])["y"])
    assert (calm.warnings, calm.layers.infos) == ([], network.layers)
    assert overflowing.warnings
    assert relative_error(overflowing.outputs["y"], lookup_answer(feeds[1])) < 1e-5


def test_a_network_whose_rows_interact_is_never_merged():
    across_rows = models.model_of(
        [models.node("Softmax", ["x"], ["y"], axis=0)],
        [models.tensor("x", models.FLOAT, ["n", 2])],
        [models.tensor("y", models.FLOAT, ["n", 2])],
    )
    outcomes = behind_a_busy_network(
        Gated(engine.optimize(across_rows)), [{"x": np.ones((1, 2), np.float32)}] * 3
    )
    assert [outcome.outputs["y"].tolist() for outcome in outcomes] == [[[1, 1]]] * 3


def test_a_request_that_expires_in_the_queue_never_runs(network):
    async def scenario(submit):
        first = submit(lookup_feed([[1]]))
        await asyncio.to_thread(network.entered.wait)
        with pytest.raises(DeadlineExceeded, match="in the queue"):
            await submit(lookup_feed([[1], [2]]), seconds=0.01)
        network.gate.set()
        await first

    scheduled(network, scenario)
    assert [rows for rows, _ in network.runs] == [1]


@pytest.mark.parametrize(("hop_ns", "on_loop"), [(10**12, [False, True, False, False]), (0, [False] * 4)])
def test_only_a_shape_known_to_be_quick_runs_on_the_loop(network, monkeypatch, hop_ns, on_loop):
    monkeypatch.setattr(scheduling, "THREAD_HOP_NS", hop_ns)
    network.gate.set()

    async def scenario(submit):
        await submit(lookup_feed([[1]]))
        await submit(lookup_feed([[2]]))
        await submit(lookup_feed([[1, 2]]))
        await submit(lookup_feed([[1]]), profile=True)

    scheduled(network, scenario)
    assert [ran_on_loop for _, ran_on_loop in network.runs] == on_loop


def test_a_network_that_may_wait_for_a_device_never_runs_on_the_loop(network, monkeypatch):
    monkeypatch.setattr(scheduling, "THREAD_HOP_NS", 10**12)
    network.gate.set()
    network.may_wait = True

    async def scenario(submit):
        for _ in range(3):
            await submit(lookup_feed([[1]]))

    scheduled(network, scenario)
    assert [ran_on_loop for _, ran_on_loop in network.runs] == [False] * 3


@pytest.mark.parametrize(("ids", "rows"), [([1, 2, 3], [1, 3]), ([1, 10, 3], [1, 3, 1, 1, 1])])
def test_quick_requests_that_arrive_together_share_a_run_on_the_loop(network, monkeypatch, ids, rows):
    monkeypatch.setattr(scheduling, "THREAD_HOP_NS", 10**12)
    network.gate.set()
    feeds = [lookup_feed([[each]]) for each in ids]

    async def scenario(submit):
        await submit(feeds[0])
        return await asyncio.gather(*(submit(feed, crowded=True) for feed in feeds), return_exceptions=True)

    for each, feed, result in zip(ids, feeds, scheduled(network, scenario), strict=True):
        if each == 10:
            assert isinstance(result, engine.InvalidInput)
        else:
            assert relative_error(result.outputs["y"], lookup_answer(feed)) < 0.01
    assert network.runs == [(count, index > 0) for index, count in enumerate(rows)]


def test_an_overflow_on_the_loop_is_rerun_off_it(network, monkeypatch):
    monkeypatch.setattr(scheduling, "THREAD_HOP_NS", 10**12)
    network.gate.set()
    feed = lookup_feed([[2]], scale=30000)

    async def scenario(submit):
        await submit(lookup_feed([[1]]))
        return await submit(feed)

    assert relative_error(scheduled(network, scenario).outputs["y"], lookup_answer(feed)) < 1e-5
    assert [ran_on_loop for _, ran_on_loop in network.runs] == [False, True, False]


class PaddingBatcher:
    """Another kind of request: sequences of any length share a run."""

    def choose(self, feeds):
        return list(range(len(feeds)))

    def merge(self, feeds):
        longest = max(feed["ids"].size for feed in feeds)
        return lookup_feed([np.resize(feed["ids"], longest) for feed in feeds])

    def split(self, outputs, feeds):
        return [{"y": y[None, : feed["ids"].size]} for y, feed in zip(outputs["y"], feeds, strict=True)]


def test_each_kind_of_request_is_merged_by_its_own_batcher(network):
    padding = PaddingBatcher()
    requests = [([[1]], padding), ([[2]], None), ([[3, 4]], padding), ([[5]], None), ([[6, 7, 8]], padding)]

    async def scenario(submit):
        first = submit(lookup_feed([[1]]))
        await asyncio.to_thread(network.entered.wait)
        queued = [submit(lookup_feed(ids), batcher=batcher) for ids, batcher in requests]
        await asyncio.sleep(0)
        network.gate.set()
        return (await asyncio.gather(first, *queued))[1:]

    outcomes = scheduled(network, scenario)
    assert [outcome.batch_size for outcome in outcomes] == [3, 2, 3, 2, 3]
    for outcome, (ids, _) in zip(outcomes, requests, strict=True):
        assert relative_error(outcome.outputs["y"], lookup_answer(lookup_feed(ids))) < 0.01


def test_a_shared_run_goes_on_when_one_of_its_clients_leaves(network):
    async def scenario(submit):
        first = submit(lookup_feed([[1]]))
        await asyncio.to_thread(network.entered.wait)
        leaving, staying = submit(lookup_feed([[2]])), submit(lookup_feed([[3]]))
        await asyncio.sleep(0)
        # The first run keeps the gate that it waits at, and the second gets a closed one.
        gate, network.gate, network.entered = network.gate, threading.Event(), threading.Event()
        gate.set()
        await first
        await asyncio.to_thread(network.entered.wait)
        leaving.cancel()
        await asyncio.wait([leaving])
        network.gate.set()
        return await staying

    assert scheduled(network, scenario).batch_size == 2


@pytest.mark.parametrize(("count", "order"), [(1, "abababab"), (2, "aaaabbbb")])
def test_work_keeps_its_thread_unless_other_work_waits_for_one(count, order):
    gate, done, calls = threading.Event(), threading.Semaphore(0), []

    def work(name):
        assert gate.wait(30)
        calls.append((name, threading.get_ident()))
        done.release()
        return [each for each, _ in calls].count(name) < 4

    with closing(RunThreads(count)) as threads:
        threads.repeat(lambda: work("a"))
        threads.repeat(lambda: work("b"))
        gate.set()
        assert all(done.acquire(timeout=30) for _ in range(8))
    assert "".join(name for name, _ in (calls if count == 1 else sorted(calls))) == order
    assert len(set(calls)) == 2
