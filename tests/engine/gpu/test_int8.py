"""GpuAcc has no int8 kernels, so int8 layers run there in 16 bits, or on CpuAcc if that is faster."""

import numpy as np
import pytest

from engine import Options, optimize
from engine.backends.cpu_acc import CpuAcc
from engine.backends.gpu_acc import GpuAcc, discovery
from engine.pipeline import widening
from tests.engine.gpu.models import in_every_way
from tests.engine.models import BF16, FP16, Model, distance, mlp, named, normal, onnx_runtime

INT8 = {"hybrid_int8": True}
FEED = {"x": normal(4, 32)}


@pytest.fixture
def costs(monkeypatch):
    """The seconds by which one partition's run on each backend advances the clock that the build reads."""
    seconds, clock = {}, [0.0]

    def charge(backend):
        load = backend.load

        def load_with_a_cost(self, program, threads):
            executable = load(self, program, threads)

            def run(*arguments):
                clock[0] += seconds[backend.id]
                return executable(*arguments)

            return run

        monkeypatch.setattr(backend, "load", load_with_a_cost)

    charge(GpuAcc)
    charge(CpuAcc)
    monkeypatch.setattr(widening, "perf_counter", lambda: clock[0])
    return seconds


@pytest.mark.parametrize(("precision", "half"), [({}, "bfloat16"), (FP16, "float16"), (BF16, "bfloat16")])
def test_on_the_gpu_an_int8_layer_runs_in_16_bits_and_says_so(device, precision, half):
    network = optimize(mlp(), Options(**INT8, **precision))
    layer = named(network, "fc0")
    assert (layer.backend, layer.dtype, layer.weight_dtype) == ("GpuAcc", half, half)
    assert f"no kernel for int8 weights, so it runs this layer in {half}" in layer.reason
    assert "without samples it was not timed against int8 on CpuAcc" in layer.reason
    for result in in_every_way(network, FEED):
        assert 1e-5 < distance(result.outputs, onnx_runtime(mlp(), FEED)) < 2e-2


def test_a_gpu_without_bfloat16_uses_float16_and_its_overflow_is_run_again(simulated, monkeypatch):
    monkeypatch.setattr(
        "engine.backends.gpu_acc.Gpu", lambda name: discovery.Gpu(name, ("float32", "float16"))
    )
    network, wild = optimize(mlp(), Options(**INT8)), {"x": FEED["x"] * 1e6}
    assert named(network, "fc0").weight_dtype == "float16"
    result = network.execute(wild)
    assert result.overflowed
    assert distance(result.outputs, onnx_runtime(mlp(), wild)) < 1e-5


@pytest.mark.parametrize(
    ("cpu_ms", "winner"), [(1, ("CpuAcc", "int8")), (9, ("GpuAcc", "bfloat16")), (50, ("GpuAcc", "bfloat16"))]
)
def test_the_samples_are_timed_both_ways_and_the_cpu_must_win_clearly(simulated, costs, cpu_ms, winner):
    costs.update(GpuAcc=0.01, CpuAcc=cpu_ms / 1e3)
    network = optimize(mlp(), Options(**INT8), [FEED])
    layer = named(network, "fc0")
    assert (layer.backend, layer.weight_dtype, network.summary.partitions) == (*winner, 1)
    assert f"took {cpu_ms} ms with int8 on CpuAcc, and 10 ms with 16 bits on GpuAcc" in layer.reason
    assert distance(network.run(FEED), onnx_runtime(mlp(), FEED)) < 5e-2


@pytest.mark.parametrize("choice", [{"backends": ["GpuAcc", "CpuAcc"]}, {"pin_backends": {"fc*": "GpuAcc"}}])
def test_a_users_choice_is_not_timed(simulated, costs, choice):
    costs.update(GpuAcc=1, CpuAcc=0)
    layer = named(optimize(mlp(), Options(**INT8, **choice), [FEED]), "fc0")
    assert (layer.backend, "took" in layer.reason) == ("GpuAcc", False)


def test_weights_that_arrived_in_int8_are_not_rounded_to_16_bits_unasked(simulated):
    model = Model()
    proto = model.build(
        model.MatMul(
            model.input("x", ["n", 32]), model.DequantizeLinear(np.int8(normal(32, 8) * 30), 0.013), name="fc"
        )
    )
    network = optimize(proto)
    assert (named(network, "fc").backend, named(network, "fc").weight_dtype) == ("GpuAcc", "float32")
    assert distance(network.run(FEED), onnx_runtime(proto, FEED)) < 1e-6
