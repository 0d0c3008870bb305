"""Placement by timing. The clock is the test's own, and only a backend's runs advance it."""

from types import SimpleNamespace

import pytest

from engine import Options, optimize
from engine.backends.cpu_acc.runner import Runner
from engine.backends.cpu_ort.session import Session
from engine.pipeline import turns
from tests.engine.models import FP16, Model, distance, mlp, normal, onnx_runtime

FEED = {"x": normal(4, 32)}


@pytest.fixture
def placement_ignores_the_clock():
    """Here it does not."""


@pytest.fixture
def takes(monkeypatch):
    """Sets what a run costs on each backend, in milliseconds: a number, or a function of the call's count."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(turns, "perf_counter", lambda: clock.now)

    def charge(executable, ms):
        run, calls = executable.__call__, iter(range(10**6))

        def charged(self, inputs, control):
            clock.now += (ms(next(calls)) if callable(ms) else ms) / 1e3
            return run(self, inputs, control)

        monkeypatch.setattr(executable, "__call__", charged)

    return lambda acc, ort: (charge(Runner, acc), charge(Session, ort))


def backends(network):
    return [layer.backend for layer in network.layers]


def test_a_clearly_slower_partition_moves_and_gives_both_timings(takes):
    takes(acc=9, ort=4)
    network = optimize(mlp(), samples=[FEED])
    assert {(layer.backend, layer.reason) for layer in network.layers} == {
        ("CpuOrt", "CpuAcc: its partition took 9.00 ms on the samples, and 4.00 ms on CpuOrt")
    }
    assert distance(network.run(FEED), onnx_runtime(mlp(), FEED)) < 1e-6


@pytest.mark.parametrize(
    ("acc", "ort"),
    [(4, 9), (4.9, 4), (0.25, 0.1), (lambda call: 3 if call % 11 == 10 else 30, 4)],
    ids=["faster", "close", "brief", "mostly disturbed"],
)
def test_noise_and_small_differences_move_nothing(takes, acc, ort):
    takes(acc, ort)
    assert set(backends(optimize(mlp(), samples=[FEED]))) == {"CpuAcc"}


@pytest.mark.parametrize("options", [{"backends": ["CpuAcc", "CpuOrt"]}, {"pin_backends": {"fc0": "CpuAcc"}}])
@pytest.mark.parametrize("precision", [{}, FP16])
def test_a_placement_that_the_user_asked_for_is_not_timed_away(takes, options, precision):
    takes(acc=9, ort=4)
    assert set(backends(optimize(mlp(), Options(**options, **precision), [FEED]))) == {"CpuAcc"}


def test_a_lowered_network_that_is_clearly_slower_than_its_model_moves_and_says_so(takes):
    takes(acc=9, ort=4)
    network = optimize(mlp(), Options(**FP16), [FEED])
    assert {(layer.backend, layer.dtype) for layer in network.layers} == {("CpuOrt", "float32")}
    [warning] = network.warnings
    assert "none of the weights were lowered" in warning
    assert "the network took 9.00 ms on the samples, and 4.00 ms on CpuOrt" in warning


def test_a_lowered_network_that_is_about_as_fast_stays(takes):
    takes(acc=4.9, ort=4)
    assert set(backends(optimize(mlp(), Options(**FP16), [FEED]))) == {"CpuAcc"}


@pytest.mark.parametrize(("shape", "backend"), [(["batch", 5], "CpuOrt"), (["batch", "length"], "CpuAcc")])
def test_made_up_inputs_count_only_where_the_model_fixes_their_size(takes, shape, backend):
    takes(acc=9, ort=4)
    model = Model()
    assert backends(optimize(model.build(model.Tanh(model.input("x", shape))))) == [backend]
