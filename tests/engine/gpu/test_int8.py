"""GpuAcc has no int8 kernels, so int8 layers run there in 16 bits."""

import numpy as np
import pytest

from engine import Options, optimize
from engine.backends.gpu_acc import discovery
from tests.engine.gpu.models import in_every_way
from tests.engine.models import BF16, FP16, Model, distance, encoder, mlp, named, normal, onnx_runtime

INT8 = {"hybrid_int8": True}
FEED = {"x": normal(4, 32)}


@pytest.mark.parametrize(("precision", "half"), [({}, "bfloat16"), (FP16, "float16"), (BF16, "bfloat16")])
def test_on_the_gpu_an_int8_layer_runs_in_16_bits_and_says_so(device, precision, half):
    network = optimize(mlp(), Options(**INT8, **precision))
    layer = named(network, "fc0")
    assert (layer.backend, layer.dtype, layer.weight_dtype) == ("GpuAcc", half, half)
    assert f"no kernel for int8 weights, so it runs this layer in {half}" in layer.reason
    for result in in_every_way(network, FEED):
        assert 1e-5 < distance(result.outputs, onnx_runtime(mlp(), FEED)) < 2e-2


@pytest.mark.parametrize(("precision", "dtype"), [({}, "float32"), (FP16, "float16")])
def test_on_the_gpu_attention_multiplies_floats_and_says_so(device, precision, dtype):
    network = optimize(encoder(blocks=1), Options(reduce_fp32_to_int8=True, **precision))
    [layer] = [layer for layer in network.layers if layer.op == "Attention"]
    assert (layer.backend, layer.dtype) == ("GpuAcc", dtype)
    assert "it has no int16 products" in layer.reason


def test_a_gpu_without_bfloat16_uses_float16_and_its_overflow_is_run_again(simulated, monkeypatch):
    monkeypatch.setattr(
        "engine.backends.gpu_acc.Gpu", lambda name: discovery.Gpu(name, ("float32", "float16"))
    )
    network, wild = optimize(mlp(), Options(**INT8)), {"x": FEED["x"] * 1e6}
    assert named(network, "fc0").weight_dtype == "float16"
    result = network.execute(wild)
    assert result.overflowed
    assert distance(result.outputs, onnx_runtime(mlp(), wild)) < 1e-5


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
