"""How many threads a run takes. The times are made up, so that CPUs of any size can be tried on this one."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from engine import Options, optimize
from engine.backends.cpu_acc import _native
from tests.engine.models import encoder, only, tokens


def widths_of(runs, threads, work_ms, widths=None, size=100):
    """Each thread costs a run 0.07 ms."""
    widths, chosen = widths or _native.Widths(), []
    for _ in range(runs):
        chosen.append(width := widths.choose(threads, size, 1))
        widths.learn(threads, size, width, (work_ms / width + 0.07 * width) / 1e3)
    return chosen


@pytest.mark.parametrize(
    ("threads", "work_ms", "best"),
    [(16, 2, 4), (64, 2, 4), (16, 0.2, 2), (16, 40, 16), (64, 20, 16), (12, 3, 6)],
)
def test_a_run_soon_takes_the_threads_that_pay_and_seldom_tries_others(threads, work_ms, best):
    chosen = widths_of(2000, threads, work_ms)
    assert chosen[50] == best
    assert Counter(chosen[50:])[best] > 0.98 * 1950


@pytest.mark.parametrize(("threads", "work_ms"), [(1, 1), (2, 0.01), (3, 0.01), (16, 1000)])
def test_a_small_cpu_and_a_long_run_never_try_fewer(threads, work_ms):
    assert set(widths_of(50, threads, work_ms)) == {threads}


@pytest.mark.parametrize("threads", [2, 3, 16])
@pytest.mark.parametrize(("work_us", "is_alone"), [(40, True), (90, False), (130, False)])
def test_a_brief_run_takes_one_thread_if_a_second_does_not_pay(threads, work_us, is_alone):
    widths, chosen = _native.Widths(), []
    for _ in range(1000):
        chosen.append(width := widths.choose(threads, 100, 1))
        widths.learn(threads, 100, width, (work_us / min(width, 2) + 25 * (width > 1)) / 1e6)
    assert np.mean([(width == 1) == is_alone for width in chosen[50:]]) > 0.98
    assert widths_of(300, threads, 40, widths).count(1) <= 1  # Once its runs are long.


def test_each_size_has_its_own_width_and_a_misleading_spell_is_forgotten():
    widths = _native.Widths()
    assert widths_of(50, 16, 0.2, widths)[-1] == 2
    assert widths_of(50, 16, 40, widths, size=10_000)[-1] == 16
    assert widths_of(400, 16, 40, widths)[-1] == 16


@pytest.mark.parametrize(
    ("threads", "shares"), [(2, [2, 2, 2, 2]), (16, [16, 8, 4, 2]), (64, [64, 32, 16, 4])]
)
def test_runs_at_the_same_time_share_the_threads(threads, shares):
    assert [_native.Widths().choose(threads, 100, runs) for runs in (1, 2, 4, 16)] == shares


def test_the_answer_has_the_same_bits_on_every_team():
    model, feed, options = encoder(width=64), tokens(90, 40), Options(backends=["CpuAcc"])
    expected, network = (
        only(optimize(model, options, threads=1).run(feed)),
        optimize(model, options, threads=8),
    )
    with ThreadPoolExecutor(4) as pool:
        answers = [*map(network.run, [feed] * 20), *pool.map(network.run, [feed] * 20)]
    assert all(np.array_equal(only(answer), expected) for answer in answers)
