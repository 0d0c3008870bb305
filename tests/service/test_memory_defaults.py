"""The limits on memory that follow from the container's."""

import asyncio
from types import SimpleNamespace

import pytest

from service.builds.processes import ChildProcesses
from service.builds.tasks import Export
from service.errors import Overloaded
from service.settings import GIB, MIB, Settings

MACHINE = 512 * GIB


@pytest.fixture
def within(monkeypatch):
    def settings(limit, cpus=2, **given):
        monkeypatch.setattr("engine.default_threads", lambda: cpus)
        monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=MACHINE))
        monkeypatch.setattr("engine.memory_limit", lambda: limit)
        return Settings(**given)

    return settings


def test_without_a_limit_the_defaults_suit_a_whole_machine(within):
    s = within(None)
    assert (s.memory_bytes, s.build_memory_bytes) == (MACHINE // 2, MACHINE // 2)
    assert (s.max_runs, s.max_run_bytes, s.max_buffered_bytes) == (8, 2 * GIB, GIB)
    assert (s.max_body_bytes, s.max_output_bytes, s.memory_warning()) == (256 * MIB, 256 * MIB, None)


@pytest.mark.parametrize("limit", [768 * MIB, GIB, 4 * 10**9, 4 * GIB, 24 * GIB, 200 * GIB, 2 * MACHINE])
def test_the_defaults_fill_a_container_and_never_pass_it(within, limit):
    s, usable = within(limit), min(limit, MACHINE)
    used = s.memory_bytes + s.max_runs * s.max_run_bytes + 8 * s.max_buffered_bytes + s.all_builds_bytes
    assert used + 256 * MIB == s.peak_bytes == usable
    assert (s.build_memory_bytes, s.memory_warning()) == (usable // 2, None)
    assert s.max_runs >= 2
    assert s.max_body_bytes <= s.max_buffered_bytes


@pytest.mark.parametrize(
    ("limit", "given"),
    [
        (4 * GIB, {"memory_bytes": "3GiB"}),
        (4 * GIB, {"max_runs": 8}),
        (4 * GIB, {"max_body_bytes": "256MiB"}),
        (4 * GIB, {"build_memory_bytes": "2GiB"}),
        (256 * MIB, {}),
    ],
)
def test_limits_that_cannot_fit_get_a_warning(within, limit, given):
    assert f"the container has {limit // MIB:,} MiB" in within(limit, **given).memory_warning()


class HungryWorker:
    usable = False

    async def perform(self, task, progress):
        await asyncio.sleep(0.3)

    def private_bytes(self):
        return 1500 * MIB

    async def stop(self):
        pass


@pytest.mark.parametrize(
    ("given", "second"),
    [({}, Overloaded), ({"build_memory_bytes": "2GiB"}, type(None))],
    ids=["shared by default", "given for each"],
)
def test_the_later_of_two_builds_gives_way_when_they_outgrow_their_share(
    within, monkeypatch, tmp_path, given, second
):
    monkeypatch.setattr("service.builds.processes._Worker.start", lambda: asyncio.sleep(0, HungryWorker()))

    async def two_and_then_one():
        processes, work = ChildProcesses(within(4 * GIB, **given), threads=1), Export(cache_entry=tmp_path)
        both = await asyncio.gather(
            *(processes.run(tmp_path, work) for _ in range(2)), return_exceptions=True
        )
        return [*both, await processes.run(tmp_path, work)]

    assert list(map(type, asyncio.run(two_and_then_one()))) == [type(None), second, type(None)]


@pytest.mark.parametrize(
    ("limit", "cpus", "runs"),
    [(None, 16, 16), (None, 64, 64), (200 * GIB, 16, 16), (200 * GIB, 64, 18), (24 * GIB, 64, 8)],
)
def test_each_cpu_has_a_run_as_far_as_that_takes_no_memory_from_the_others(within, limit, cpus, runs):
    many, few = within(limit, cpus), within(limit)
    assert (many.max_runs, many.max_run_bytes, many.memory_warning()) == (runs, few.max_run_bytes, None)
