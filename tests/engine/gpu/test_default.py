"""By default a network runs where it is faster. The clock is the test's own, and only a backend's runs advance it."""

import pytest

from engine import Options, optimize
from engine.backends.cpu_acc import CpuAcc
from engine.backends.cpu_acc.runner import Runner
from engine.backends.gpu_acc import GpuAcc
from engine.pipeline import turns
from tests.engine.models import FP16, Model, distance, mlp, named, normal, onnx_runtime, weights
from tests.engine.text.folders import TEXTS, write_folder

FEED = {"x": normal(1, 32)}


@pytest.fixture
def placement_ignores_the_clock(monkeypatch):
    """Here the choice of a device does not."""
    monkeypatch.setattr("engine.pipeline.verification.with_faster_placement", lambda outcome, *rest: outcome)


@pytest.fixture
def costs(simulated, monkeypatch):
    """By backend, the milliseconds of a partition's run as a function of its rows."""
    ms, clock = {}, [0.0]

    def charge(backend):
        load = backend.load

        def load_with_a_cost(self, program, threads):
            executable = load(self, program, threads)

            def run(inputs, state):
                clock[0] += ms[backend.id](len(inputs[0])) / 1e3
                return executable(inputs, state)

            return run

        monkeypatch.setattr(backend, "load", load_with_a_cost)

    charge(GpuAcc)
    charge(CpuAcc)
    monkeypatch.setattr(turns, "perf_counter", lambda: clock[0])
    return ms


@pytest.mark.parametrize("precision", [{}, FP16, {"hybrid_int8": True}])
@pytest.mark.parametrize(("cpu_ms", "winner"), [(7, "CpuAcc"), (9, "GpuAcc"), (50, "GpuAcc")])
def test_the_network_is_timed_both_ways_and_the_cpu_must_win_clearly(costs, precision, cpu_ms, winner):
    costs.update(GpuAcc=lambda rows: 10, CpuAcc=lambda rows: cpu_ms)
    network = optimize(mlp(), Options(**precision))
    assert ({layer.backend for layer in network.layers}, network.summary.partitions) == ({winner}, 1)
    assert f"a batch of 32 took 10 ms with GpuAcc, and {cpu_ms} ms on the CPU" in named(network, "fc0").reason
    assert distance(network.run(FEED), onnx_runtime(mlp(), FEED)) < 5e-2


@pytest.mark.parametrize(("rows", "winner"), [("batch", "GpuAcc"), (1, "CpuAcc")])
def test_only_requests_that_merge_are_judged_as_a_batch(costs, rows, winner):
    costs.update(GpuAcc=lambda rows: 10, CpuAcc=lambda rows: 5 * rows)
    model = Model()
    network = optimize(
        model.build(model.MatMul(model.input("x", [rows, 32]), weights(32, 8))), samples=[FEED]
    )
    assert {layer.backend for layer in network.layers} == {winner}


@pytest.mark.parametrize("choice", [{"backends": ["GpuAcc", "CpuAcc"]}, {"pin_backends": {"fc*": "GpuAcc"}}])
def test_a_users_choice_is_not_timed(costs, choice):
    costs.update(GpuAcc=lambda rows: 1000, CpuAcc=lambda rows: 5)
    layer = named(optimize(mlp(), Options(**choice), [FEED]), "fc0")
    assert (layer.backend, "took" in (layer.reason or "")) == ("GpuAcc", False)


@pytest.mark.parametrize(("samples", "winner"), [(None, "GpuAcc"), ([normal(1, 3, 9, 9)], "CpuAcc")])
def test_an_image_of_any_size_is_timed_only_on_samples(costs, samples, winner):
    costs.update(GpuAcc=lambda rows: 1000, CpuAcc=lambda rows: 5)
    model = Model()
    proto = model.build(model.Conv(model.input("x", [1, 3, "h", "w"]), normal(8, 3, 1, 1), name="conv"))
    layer = named(optimize(proto, samples=samples), "conv")
    assert (layer.backend, "without samples" in layer.reason) == (winner, not samples)


@pytest.mark.parametrize(("joins", "winner"), [(True, "GpuAcc"), (False, "CpuAcc")])
def test_texts_go_to_the_gpu_only_if_it_can_join_them(simulated, tmp_path, monkeypatch, joins, winner):
    """A run costs the GPU 10 ms, whatever its size. The CPU takes 100 ms for all."""
    packed, cpu_runs = Runner.run_packed, []
    monkeypatch.setattr(Runner, "run_packed", lambda *given: cpu_runs.append(1) or packed(*given))
    monkeypatch.setattr(turns, "perf_counter", lambda: simulated.counts["waits"] / 100 + len(cpu_runs) / 10)
    if not joins:
        monkeypatch.setattr(GpuAcc, "join_texts", staticmethod(lambda *given: None))
    network = optimize(write_folder(tmp_path), Options(**FP16), TEXTS[:2], text=tmp_path)
    [reason] = {layer.reason for layer in network.layers if layer.op == "FullyConnected"}
    assert {layer.backend for layer in network.layers} == {winner}
    assert reason == f"32 texts took {10 if joins else 320} ms with GpuAcc, and 100 ms on the CPU"
