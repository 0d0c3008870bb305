"""Timing's method and its statistics. How fast anything is belongs to the benchmarks."""

import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from engine import InvalidInput, Timing, optimize, time_networks
from tests.engine.models import Model, mlp, normal


def timing(*rounds_ms):
    return Timing([0] * len(rounds_ms), list(rounds_ms))


def test_latency_is_the_mean_over_the_samples_of_their_medians():
    assert Timing([0, 1, 0, 1, 0], [1, 10, 2, 12, 90]).latency_ms == (2 + 11) / 2


def test_a_difference_counts_only_beyond_the_noise():
    steady = timing(*[10] * 16)
    assert timing(*[11] * 14, 9, 9).is_slower_than(steady)
    assert not timing(*[11] * 14, 9, 9).is_slower_than(steady, factor=1.2)
    assert not timing(*[30] * 11, *[9] * 5).is_slower_than(steady)
    assert not timing(11, 11, 9).is_slower_than(timing(10, 10, 10))


def test_a_load_that_slows_both_rivals_hides_no_difference():
    assert timing(11, 55, 11, 33, 22).is_slower_than(timing(10, 50, 10, 30, 20))


def test_each_round_gives_every_rival_the_same_sample():
    runs = []
    rivals = [
        SimpleNamespace(
            encoder=None, check_inputs=dict, run=lambda feed, name=name: runs.append((name, feed["x"]))
        )
        for name in "abc"
    ]
    timings = time_networks(rivals, [{"x": 0}, {"x": 1}], seconds=0, min_rounds=6)
    rounds = [runs[start : start + 3] for start in range(3, len(runs), 3)]  # After the warm-up.
    assert [sorted(its) for its in rounds] == [
        [(name, x) for name in "abc"] for x in timings.networks[0].samples
    ]
    assert sorted(timings.networks[0].samples) == [0, 0, 0, 1, 1, 1]
    assert len({its[0][0] for its in rounds}) > 1


def test_the_baseline_is_absent_where_onnx_runtime_cannot_load_the_file(tmp_path):
    model, path = mlp(), tmp_path / "m.onnx"
    networks = [optimize(model)]
    path.write_bytes(model.SerializeToString())
    assert len(time_networks(networks, [normal(2, 32)], model=path, seconds=0).baseline.rounds_ms) == 5
    model.ir_version = 99
    path.write_bytes(model.SerializeToString())
    assert time_networks(networks, model=path, seconds=0).baseline is None


@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="the kernel does not count waiting")
def test_rivals_that_wait_for_a_core_say_so():
    cores = os.sched_getaffinity(0)
    rival = SimpleNamespace(encoder=None, check_inputs=dict, run=lambda feed: sum(range(10_000)))
    os.sched_setaffinity(0, [min(cores)])
    with subprocess.Popen(["sh", "-c", "echo; while :; do :; done"], stdout=subprocess.PIPE) as hog:
        try:
            hog.stdout.readline()
            assert time_networks([rival], [{}], seconds=0.2, threads=1).networks[0].machine_was_busy
        finally:
            hog.kill()
            os.sched_setaffinity(0, cores)


def test_a_model_with_no_request_asks_for_samples():
    model = Model()
    network = optimize(model.build(model.Reshape(model.input("x", ["n"]), [7, 11])))
    with pytest.raises(InvalidInput, match="Give samples"):
        time_networks([network])
