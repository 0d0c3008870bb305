"""Files from real exporters, against LiteRT."""

import numpy as np
import pytest

from engine import Options, optimize
from engine.importers.tflite import convert
from tests.engine.importers.tflite.oracle import DEFAULT, REFERENCE, LiteRT, node_counts, relative_error

FLOAT_MODELS = {"resnet8_cifar10_f32": 1e-4, "blazeface_short_f16": 1e-4, "basic_pitch": 1e-3}


@pytest.fixture
def read(shared_models):
    return lambda name: (shared_models / f"{name}.tflite").read_bytes()


def feeds(network, count, batch=1):
    [info] = network.inputs
    shape = [size if isinstance(size, int) else batch for size in info.shape]
    random = np.random.default_rng(0)
    for _ in range(count):
        data = random.integers(-128, 128, shape) if info.dtype == "int8" else random.standard_normal(shape)
        yield {info.name: data.astype(info.dtype)}


def paired_outputs(data, network, kernels, count, batch=1):
    litert = LiteRT(data, kernels)
    for feed in feeds(network, count, batch):
        actual, expected = network.run(feed), litert.run(feed)
        assert list(actual) == list(expected)
        yield from ((actual[name], expected[name]) for name in expected)


@pytest.mark.parametrize(("name", "limit"), FLOAT_MODELS.items())
def test_float_model_matches(read, name, limit):
    for actual, expected in paired_outputs(read(name), optimize(read(name)), DEFAULT, count=1, batch=2):
        assert actual.shape == expected.shape
        assert relative_error(actual, expected) < limit


in_16_bits = pytest.mark.parametrize(
    "options", [Options(reduce_fp32_to_fp16=True), Options(reduce_fp32_to_bf16=True)], ids=["fp16", "bf16"]
)


@in_16_bits
@pytest.mark.parametrize("name", ["resnet8_cifar10_f32", "blazeface_short_f16"])
def test_cnn_meets_its_budget_on_inputs_it_has_not_seen(read, name, options):
    network = optimize(read(name), options)
    lowered = [layer.weight_dtype == options.target for layer in network.layers if layer.op == "Conv"]
    assert np.mean(lowered) > 0.5  # bf16 leaves depthwise layers alone.
    for actual, expected in paired_outputs(read(name), network, DEFAULT, count=3):
        assert relative_error(actual, expected) < options.tolerance.default_max_error


@in_16_bits
def test_basic_pitch_meets_its_budget_on_inputs_it_has_not_seen(read, options):
    network = optimize(read("basic_pitch"), options)
    assert any(layer.weight_dtype == options.target for layer in network.layers)
    for actual, expected in paired_outputs(read("basic_pitch"), network, DEFAULT, count=10):
        assert relative_error(actual, expected) < options.tolerance.default_max_error


@pytest.mark.parametrize(
    ("name", "kernels", "limit"),
    [("toycar_autoencoder_hybrid_fc", REFERENCE, 1e-4), ("kws_dscnn_hybrid_conv", DEFAULT, 0.01)],
    ids=["fully connected", "conv"],
)
def test_dynamic_range_model_matches(read, name, kernels, limit):
    pairs = paired_outputs(read(name), optimize(read(name)), kernels, count=100)
    assert np.median([relative_error(*pair) for pair in pairs]) < limit


def test_dynamic_range_layers_run_on_the_hybrid_kernel(read):
    layers = optimize(read("toycar_autoencoder_hybrid_fc")).layers
    placed = [(layer.weight_dtype, layer.backend) for layer in layers if layer.op == "FullyConnected"]
    assert placed == [("int8", "CpuAcc")] * 10


@in_16_bits
def test_no_rounding_tips_in_a_dynamic_range_model_that_16_bits_cannot_help(read, options):
    rows = np.random.default_rng(4).normal(-20, 8, (500, 640)).astype(np.float32)
    network = optimize(read("toycar_autoencoder_hybrid_fc"), options, [{"input_1": rows}])
    assert all("hybrid" in layer.kernel and layer.dtype == "float32" for layer in network.layers)
    assert network.accuracy.relative_error < 1e-6


def test_int8_model_matches(read):
    data = read("resnet8_cifar10_int8")
    network = optimize(data)
    assert [
        (info.dtype, info.quantization.scale, info.quantization.zero_point) for info in network.outputs
    ] == [("int8", 1 / 256, -128)]
    assert "CpuRef" not in {layer.backend for layer in network.layers}
    pairs = paired_outputs(data, network, DEFAULT, count=100)
    assert np.mean([np.abs(actual.astype(int) - expected) for actual, expected in pairs]) < 2


@pytest.mark.parametrize("name", [*FLOAT_MODELS, "kws_dscnn_hybrid_conv", "resnet8_cifar10_int8"])
def test_at_most_one_layout_change_for_each_input_and_output(read, name):
    graph = convert(read(name)).graph
    assert node_counts(read(name))["Transpose"] <= len(graph.input) + len(graph.output)
