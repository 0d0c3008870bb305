"""Which texts share a run, and in what order. A gate holds the first run while the others queue."""

import asyncio
import threading
from contextlib import closing
from time import perf_counter_ns

import pytest
from numpy.testing import assert_allclose

import engine
from engine.tasks.base import Reading
from service.errors import DeadlineExceeded
from service.monitoring.metrics import Metrics
from service.serving.calls import Statistics
from service.serving.reading import read_items
from service.serving.scheduler import Scheduler
from service.serving.tasks import TaskCall, TokenBatcher, run_task
from service.serving.threads import RunThreads
from service.settings import Settings
from tests.engine.text.folders import write_folder

BUDGET = 40
BULK = [f"bulk {index:03}" for index in range(20)]  # Of ten tokens each, so five runs.


class Gated:
    def __init__(self, network):
        self.network, self.gate, self.runs, self.streamed = network, threading.Event(), [], []

    def __getattr__(self, name):
        return getattr(self.network, name)

    def execute_items(self, texts, outputs, **arguments):
        self.runs.append([len(text) for text in texts])
        self.streamed += [len(texts)] * arguments["on_one_thread"]
        assert self.gate.wait(30)
        return self.network.execute_items(texts, outputs, **arguments)


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("batcher")
    return engine.optimize(write_folder(folder), samples=["no"], text=folder)


def behind_a_bulk_request(network, requests, waiting, seconds=30, threads=1):
    """Gives each request's outcome or error, the bulk one's first."""

    async def main():
        with closing(RunThreads(4)) as run_threads:
            scheduler = Scheduler(network, Statistics(), Settings(), run_threads, Metrics())
            batcher = TokenBatcher.of(Settings(max_batch_tokens=BUDGET, max_runs=4), threads)

            def submit(texts, seconds):
                deadline = asyncio.get_running_loop().time() + seconds
                call = TaskCall(lambda model: Reading(model.reader().steps(texts), is_brief=True))
                return asyncio.create_task(run_task(scheduler, call, batcher, perf_counter_ns(), deadline))

            async def until(condition):
                async with asyncio.timeout(30):
                    while not condition():
                        await asyncio.sleep(0.001)

            tasks = [submit(BULK, seconds)]
            await until(lambda: len(network.runs) == threads or tasks[0].done())
            tasks += [submit(texts, 30) for texts in requests]
            await until(lambda: scheduler.waiting == waiting and (requests or tasks[0].done()))
            network.gate.set()
            return await asyncio.gather(*tasks, return_exceptions=True)

    return asyncio.run(main())


def test_short_requests_share_the_next_run_ahead_of_a_large_one(embedder):
    network, requests = Gated(embedder), [["no"], ["a cat"], ["ok", "so"]]
    outcomes = behind_a_bulk_request(network, requests, waiting=3)
    assert sorted(network.runs[1]) == [4, 4, 4, 7]
    assert [run for run in network.runs if run is not network.runs[1]] == [[10] * 4] * 5
    for texts, outcome in zip([BULK, *requests], outcomes, strict=True):
        assert_allclose(outcome.answers.matrix, embedder.run_texts(texts), atol=1e-6)


def test_short_requests_cannot_starve_a_large_one(embedder):
    network = Gated(embedder)
    behind_a_bulk_request(network, [["a cat"]] * 15, waiting=15)
    assert [run[0] for run in network.runs[:3]] == [10, 7, 10]
    assert max(map(sum, network.runs)) <= BUDGET


def test_a_bulk_request_has_a_run_on_each_thread_and_a_query_takes_the_first_that_is_free(embedder):
    network = Gated(embedder)
    bulk, query = behind_a_bulk_request(network, [["no"]], waiting=1, threads=2)
    assert network.streamed == [2] * 10
    assert [4] in network.runs[2:4]
    assert_allclose(bulk.answers.matrix, embedder.run_texts(BULK), atol=1e-6)
    assert_allclose(query.answers.matrix, embedder.run_texts("no"), atol=1e-6)


def test_the_rest_of_a_request_does_not_run_after_its_deadline(embedder):
    network = Gated(embedder)
    [outcome] = behind_a_bulk_request(network, [], waiting=0, seconds=0.1)
    assert isinstance(outcome, DeadlineExceeded)
    assert len(network.runs) <= 1


def test_a_long_query_is_not_read_again_for_every_document(embedder, monkeypatch):
    model, query, read = embedder.text, "q" * 100_000, []
    split = model.tokenizer.split
    monkeypatch.setattr(model.tokenizer, "split", lambda texts, threads: read.extend(texts) or split(texts))
    assert len(model.tokenize([(query, f"document {index}") for index in range(900)], truncate=True)) == 900
    assert sum(text.startswith("q") for text in read) == 1


def test_instant_queries_that_come_together_are_all_read_on_the_loop_before_one_goes_on():
    events = []

    def steps():
        events.append(threading.current_thread())
        yield ["tokens"]

    async def query():
        events.extend(await read_items(Reading(steps(), is_brief=True, is_instant=True), None, 10))

    async def main():
        await asyncio.gather(query(), query())

    asyncio.run(main())
    assert events == [threading.current_thread()] * 2 + ["tokens"] * 2


def test_long_requests_take_turns_hold_no_short_one_and_stop_when_given_up():
    gate, taken = threading.Event(), []

    def endless(name):
        while gate.wait(30):
            taken.append(name)
            yield []

    def tokenize(texts, steps, deadline, most):
        return read_items(Reading(steps, is_brief=len(texts[0]) < 10), deadline, most)

    async def main():
        vast = ["a" * 1_000_000]
        long = [asyncio.create_task(tokenize(vast, endless(name), None, 10)) for name in range(40)]
        await asyncio.sleep(0)
        assert await tokenize(["no"], iter([["tokens"]]), None, 10) == ["tokens"] and not taken
        gate.set()
        assert await tokenize(vast, iter([["more"], ["tokens"]]), None, 10) == ["more", "tokens"]
        for task in long:
            task.cancel()
        await asyncio.wait(long)
        before = len(taken)
        await tokenize(vast, iter([[]] * 50), None, 10)
        assert len(taken) - before <= 4  # Those that were under way.

    asyncio.run(main())


@pytest.mark.parametrize(
    ("threads", "max_runs", "streams", "piece_tokens", "queries_at_once"),
    [
        (2, 8, 2, 256, 1),
        (16, 16, 16, 256, 4),
        (16, 8, 8, 512, 4),
        (64, 64, 64, 256, 16),
        (64, 8, 8, 2048, 16),
    ],
)
def test_a_bulk_request_and_queries_run_side_by_side_on_any_number_of_cores(
    embedder, tmp_path, threads, max_runs, streams, piece_tokens, queries_at_once
):
    embedder.save(tmp_path)
    network, batcher = (
        engine.load(tmp_path, threads=threads),
        TokenBatcher.of(Settings(max_runs=max_runs), threads),
    )
    pieces, is_streamed = batcher.cut(network, [range(32)] * 2048)
    assert (is_streamed, batcher.streams, {32 * len(piece) for piece in pieces}) == (
        True,
        streams,
        {piece_tokens},
    )
    assert network.runs_at_once == queries_at_once


def test_streams_that_are_fewer_than_the_threads_are_not_held_to_one_thread_each(embedder):
    network = Gated(embedder)
    network.gate.set()

    async def main():
        with closing(RunThreads(2)) as run_threads:
            scheduler = Scheduler(network, Statistics(), Settings(), run_threads, Metrics())
            batcher = TokenBatcher.of(Settings(max_batch_tokens=BUDGET, max_runs=2), 16)
            call = TaskCall(lambda model: Reading(model.reader().steps(BULK), is_brief=True))
            return await run_task(scheduler, call, batcher, 0, asyncio.get_running_loop().time() + 30)

    assert_allclose(asyncio.run(main()).answers.matrix, embedder.run_texts(BULK), atol=1e-6)
    assert (network.runs, network.streamed) == ([[10, 10]] * 10, [])


@pytest.mark.parametrize("threads", [2, 64])
def test_a_gpu_gets_runs_of_its_own_size_whatever_the_cores(embedder, threads):
    pieces, is_streamed = TokenBatcher.of(Settings(), threads, on_device=True).cut(
        embedder, [range(32)] * 2048
    )
    assert (list(map(len, pieces)), is_streamed) == ([512] * 4, False)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("fault", [None, "reading", "running"])
def test_items_of_one_length_run_while_the_rest_are_read(embedder, threads, fault):
    network, ran, read = Gated(embedder), threading.Event(), []
    network.gate.set()
    items = embedder.text.tokenize(BULK * (50 if fault else 1))

    def execute(*arguments, **how):
        ran.set()
        if fault == "running":
            raise engine.InvalidInput("running")
        return Gated.execute_items(network, *arguments, **how)

    def steps():
        for index, item in enumerate(items):
            assert index < 10 or ran.wait(30)
            if (fault, index) == ("reading", 15):
                raise engine.InvalidInput("reading")
            read.append(index)
            yield [item]

    async def main():
        with closing(RunThreads(2)) as run_threads:
            scheduler = Scheduler(network, Statistics(), Settings(), run_threads, Metrics())
            batcher = TokenBatcher.of(Settings(max_batch_tokens=BUDGET), threads)
            call = TaskCall(lambda _: Reading(steps(), is_brief=False, count=len(items)))
            return await run_task(scheduler, call, batcher, 0, asyncio.get_running_loop().time() + 30)

    network.execute_items = execute
    if fault:
        with pytest.raises(engine.InvalidInput, match=fault):
            asyncio.run(main())
        assert len(read) < len(items)
    else:
        assert_allclose(asyncio.run(main()).answers.matrix, embedder.run_texts(BULK), atol=1e-6)
