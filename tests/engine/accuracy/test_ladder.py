"""16-bit weights with float32 data, and what keeps a lowered network small and its outputs the right size."""

import numpy as np
import pytest

from engine import Options, optimize
from tests.engine.models import BF16, FP16, Model, distance, named, normal, onnx_runtime, weights

INT8 = {"reduce_fp32_to_int8": True}


def form(network, name):
    layer = named(network, name)
    return layer.dtype, layer.weight_dtype


def differences():
    """The first product takes differences of nearly equal inputs, with weights that 16 bits hold exactly."""
    model, steps = Model(), np.eye(16, dtype=np.float32) - np.eye(16, k=1, dtype=np.float32)
    x = model.MatMul(model.input("x", ["rows", 16]), steps[:, 1:], name="touchy")
    return model.build(model.MatMul(x, weights(15, 16), name="calm")), {"x": normal(8, 16) + 200}


@pytest.mark.parametrize(("precision", "half"), [(FP16, "float16"), (BF16, "bfloat16")])
def test_a_layer_whose_data_is_sensitive_keeps_its_weights_in_16_bits(precision, half):
    model, feed = differences()
    network = optimize(model, Options(**precision), [feed])
    [raised] = network.accuracy.raised
    assert (raised.name, raised.dtype, raised.weight_dtype) == ("touchy", "float32", half)
    assert (form(network, "touchy"), form(network, "calm")) == (("float32", half), (half, half))
    assert distance(network.run(feed), onnx_runtime(model, feed)) <= network.accuracy.max_error
    assert optimize(model, Options(**precision), [feed], raised=[raised]).layers == network.layers


@pytest.mark.parametrize("precision", [FP16, FP16 | INT8])
def test_data_near_the_end_of_fp16_leaves_the_weights_in_it(precision):
    model = Model()
    model = model.build(model.MatMul(model.input("x", ["rows", 16]), weights(16, 16), name="loud"))
    network = optimize(model, Options(**precision), [{"x": normal(8, 16, scale=1e4)}])
    assert form(network, "loud") == ("float32", "float16")


@pytest.mark.parametrize("precision", [FP16, INT8])
def test_tied_weights_never_make_a_network_larger_than_its_model(precision):
    model = Model()
    table = model.constant(weights(64, 32))
    vectors = model.Gather(table, model.input("ids", ["tokens"], np.int64), name="embed")
    model = model.build(model.Gemm(vectors, table, transB=1, name="head"))
    network = optimize(model, Options(**precision, keep_fp32=["head"]))
    assert network.summary.weight_bytes_after == network.summary.weight_bytes_before
    assert "second copy" in named(network, "embed").reason


def speech(timing_width):
    """Each call gives as many frames as a predicted duration says."""
    model = Model()
    x = model.input("x", [1, 16])
    hidden = model.Tanh(model.MatMul(x, weights(16, timing_width), name="timing"))
    duration = model.Ceil(model.Exp(model.ReduceMean(hidden, keepdims=0)))
    frames = model.Unsqueeze(model.Range(0.0, model.Mul(duration, 4.0), 1.0), [1])
    return model.build(model.Mul(frames, model.MatMul(x, weights(16, 160), name="voice")))


@pytest.mark.parametrize("precision", [FP16, INT8])
def test_layers_that_decide_a_size_stay_in_float32(precision):
    network = optimize(speech(16), Options(**precision), [{"x": normal(1, 16)}])
    assert form(network, "timing") == ("float32", "float32")
    assert "decides the size" in named(network, "timing").reason
    assert named(network, "voice").weight_dtype != "float32"


def test_if_most_of_a_model_decides_a_size_its_samples_judge_it():
    network = optimize(speech(256), Options(**FP16), [{"x": normal(1, 16)}])
    assert named(network, "timing").weight_dtype == "float16"


def test_the_warning_adds_up_the_layers_that_the_search_raised():
    model = Model()
    x = model.MatMul(model.input("x", ["rows", 16]), weights(16, 24), name="largest")
    for index, depth in enumerate([24, 12, 12, 12]):
        x = model.MatMul(x, weights(depth, 12, index))
    options = Options(**INT8, max_error=1e-5, keep_fp32=["largest"])
    network = optimize(model.build(x), options, [{"x": normal(8, 16)}])
    [warning] = [each for each in network.warnings if "main cause" in each]
    assert "max_error of 1e-05" in warning


def test_weights_that_arrived_in_four_bits_stay_so_when_their_data_is_widened():
    model, random = Model(), np.random.default_rng(0)
    packed, scales = random.integers(0, 256, (16, 1, 16), np.uint8), np.full(16, 0.01, np.float32)
    x = model.input("x", ["rows", 32])
    y = model.MatMulNBits(
        x, packed, scales, K=32, N=16, bits=4, block_size=32, domain="com.microsoft", name="loud"
    )
    model, feed = model.build(y), {"x": normal(8, 32, scale=1e4)}
    network = optimize(model, Options(**FP16), [feed])
    assert [(layer.dtype, layer.weight_dtype) for layer in network.layers] == [("float32", "int4")]
    assert distance(network.run(feed), onnx_runtime(model, feed)) < 1e-5


def test_the_filters_of_a_power_spectrum_stay_in_float32():
    model = Model()
    x = model.input("x", ["rows", 16])
    parts = [model.MatMul(x, weights(16, 8, seed), name=name) for seed, name in enumerate(("cos", "sin"))]
    magnitudes = model.Sqrt(model.Add(*(model.Pow(part, 2.0) for part in parts)))
    network = optimize(model.build(model.MatMul(magnitudes, weights(8, 4), name="head")), Options(**FP16))
    assert [form(network, name)[1] for name in ("cos", "sin", "head")] == ["float32", "float32", "float16"]
    assert "spectrum" in named(network, "cos").reason
