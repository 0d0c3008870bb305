"""Files from ONNX Runtime's quantizers run on our kernels, and give its answers."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

import engine
from engine import Options, optimize
from engine.control import Run
from tests.engine.fallbacks import fallbacks
from tests.engine.models import FP16, Model, distance, encoder, normal, onnx_runtime, ops, tokens, weights

MS = {"domain": "com.microsoft"}
INT8, UINT8 = QuantType.QInt8, QuantType.QUInt8
# A float's last bit may tip a rounding. The quantization itself costs these models over 0.01.
FEW_TIPS = 2e-3


def quantized(quantizer, proto, folder, *arguments, **settings):
    onnx.save(onnx.shape_inference.infer_shapes(proto), folder / "float.onnx")
    quantizer(folder / "float.onnx", folder / "quantized.onnx", *arguments, **settings)
    return onnx.load(folder / "quantized.onnx")


def dynamic(proto, folder, **settings):
    # In the full range, ONNX Runtime's own sums saturate on a CPU without VNNI.
    return quantized(quantization.quantize_dynamic, proto, folder, reduce_range=True, **settings)


class Samples(quantization.CalibrationDataReader):
    def __init__(self, feed):
        self._feeds = iter([feed])

    def get_next(self):
        return next(self._feeds, None)


def assert_ours(proto, feed, limit=FEW_TIPS, **options):
    network, expected = optimize(proto, Options(**options), [feed]), onnx_runtime(proto, feed)
    assert (fallbacks(network), {layer.backend for layer in network.layers}) == ([], {"CpuAcc"})
    assert distance(network.run(feed), expected) < limit
    assert distance(network.execute(feed, debug=True).outputs, expected) < limit
    return network


def kernels(network, op):
    return {
        (layer.weight_dtype, layer.kernel.rpartition("_")[0]) for layer in network.layers if layer.op == op
    }


@pytest.mark.parametrize(
    "settings",
    [{"per_channel": True}, {}, {"weight_type": UINT8}],
    ids=["per channel", "per tensor", "asymmetric"],
)
def test_a_dynamically_quantized_encoder_keeps_its_own_answers_and_does_not_merge(tmp_path, settings):
    proto = dynamic(encoder(opset=11, blocks=1), tmp_path, **settings)
    network = assert_ours(proto, tokens(7, 3))
    assert kernels(network, "FullyConnected") == {("int8", "fully_connected_int8")}
    assert "one quantisation scale from the values of all rows" in network.batching.reason


def test_requests_that_run_side_by_side_each_keep_their_own_scale():
    model = Model()
    y = model.DynamicQuantizeMatMul(model.input("x", ["n", 32]), np.int8(normal(32, 16) * 15), 0.01, **MS)
    network, feeds = optimize(model.build(y)), [{"x": normal(2, 32, scale=size)} for size in (1, 1000)]
    for feed, outputs in zip(feeds, network._plan.run_each(feeds, Run()), strict=True):
        assert distance(outputs, onnx_runtime(model.build(y), feed)) < 1e-6


@pytest.mark.parametrize("option", ["hybrid_int8", "reduce_fp32_to_int8"])
def test_asked_for_int8_it_has_a_scale_for_each_row_and_merges(tmp_path, option):
    proto, feed = dynamic(encoder(blocks=1), tmp_path, weight_type=UINT8), tokens(7, 7)
    network = assert_ours(proto, feed, limit=0.05, **{option: True})
    assert network.batching.safe and "DynamicQuantizeLinear" not in ops(network)
    alone = network.run({name: value[:1] for name, value in feed.items()})
    for name, together in network.run(feed).items():
        np.testing.assert_array_equal(together[:1], alone[name])


def test_a_budget_under_the_files_own_noise_keeps_the_file_and_says_what_to_do():
    model, feed = Model(), {"x": normal(2000, 32)}
    y = model.DynamicQuantizeMatMul(model.input("x", ["n", 32]), np.int8(normal(32, 16) * 15), 0.01, **MS)
    feed["x"][0, 0], proto = 100, model.build(y)
    network = optimize(proto, Options(hybrid_int8=True, max_error=0.02), [feed])
    assert distance(network.run(feed), onnx_runtime(proto, feed)) < 1e-3 and not network.batching.safe
    assert "Allow a larger max_error" in " ".join(network.warnings)


@pytest.mark.parametrize("option", ["reduce_fp32_to_fp16", "reduce_fp32_to_bf16"])
def test_16_bits_never_widen_the_weights_that_a_file_has_quantized(tmp_path, option):
    proto = dynamic(encoder(blocks=2), tmp_path, weight_type=UINT8)
    network = optimize(proto, Options(max_error=1e-8, **{option: True}), [tokens(7, 7)])
    summary = network.description.summary
    assert summary.weight_bytes_after <= summary.weight_bytes_before and not network.accuracy.raised


def test_every_kernel_rounds_to_the_models_own_scale(product_isa):
    model, steps = Model(), np.int8(normal(37, 20) * 20)
    x = model.given(normal(13, 37) * np.float32(range(13))[:, None])
    fixed = model.DequantizeLinear(model.QuantizeLinear(x, 0.1, np.int8(-20)), 0.1, np.int8(-20))
    outputs = (
        model.MatMul(fixed, model.DequantizeLinear(steps, 0.01)),
        model.DynamicQuantizeMatMul(x, steps.clip(-60, 60), abs(normal(20)), "", normal(20), **MS),
    )
    network = assert_ours(model.build(*outputs), model.feed, limit=1e-6)
    assert kernels(network, "FullyConnected") == {("int8", "fully_connected_int8")}


def test_fused_and_then_quantized(tmp_path):
    model = Model()
    x, mask = model.given(normal(2, 5, 16)), model.given(np.int32([[1] * 5, [1, 1, 0, 0, 0]]))
    data, scale, zero = model.DynamicQuantizeLinear(x, outputs=3)
    steps, scales = np.uint8(normal(16, 48) * 20 + 100), abs(normal(48)) / 100
    outputs = (
        model.QAttention(
            data, steps, normal(48), scale, scales, mask, zero, np.uint8([101] * 48), num_heads=2, **MS
        ),
        model.MatMulIntegerToFloat(data, steps, scale, 0.01, zero, np.uint8(3), normal(48), **MS),
    )
    assert_ours(model.build(*outputs), model.feed, limit=1e-5)


def cnn():
    model = Model()

    def conv(x, channels, filters, size=3, group=1):
        kernel = normal(
            filters, channels // group, size, size, scale=(channels // group * size * size) ** -0.5
        )
        return model.Conv(x, kernel, normal(filters, scale=0.1), pads=[size // 2] * 4, group=group)

    x = model.MaxPool(
        model.Relu(conv(model.input("x", ["n", 3, 14, 14]), 3, 16)), kernel_shape=[2, 2], strides=[2, 2]
    )
    inner = conv(model.Relu(conv(model.Relu(conv(x, 16, 32, size=1)), 32, 32, group=32)), 32, 16)
    x = model.Relu(model.Add(inner, x))
    x = model.Concat(model.Mul(x, model.Sigmoid(x)), model.LeakyRelu(inner), axis=1)
    x = model.Flatten(model.GlobalAveragePool(model.AveragePool(x, kernel_shape=[3, 3])))
    x = model.MatMul(model.Gemm(x, weights(32, 24).T.copy(), normal(24), transB=1), weights(24, 10))
    return model.build(x, inner, model.Softmax(x))


IMAGES = {"x": normal(3, 3, 14, 14)}


def static(folder, **settings):
    return quantized(
        quantization.quantize_static, cnn(), folder, Samples(IMAGES), reduce_range=True, **settings
    )


@pytest.mark.parametrize(
    ("form", "data", "per_channel"),
    [(QuantFormat.QDQ, INT8, True), (QuantFormat.QDQ, UINT8, False), (QuantFormat.QOperator, UINT8, True)],
)
def test_a_statically_quantized_cnn_multiplies_integers_and_merges(tmp_path, form, data, per_channel):
    proto = static(tmp_path, quant_format=form, activation_type=data, per_channel=per_channel)
    # Beyond the calibrated range, the model's own steps saturate.
    network = assert_ours(proto, {"x": IMAGES["x"] * 2})
    assert kernels(network, "Conv") == {("int8", "conv_int8"), ("float32", "depthwise_conv_fp32")}
    assert kernels(network, "FullyConnected") == {("int8", "fully_connected_int8")}
    assert network.batching.safe


@pytest.mark.parametrize("shape", [(2, 5, 7), (5, 1)], ids=["alike", "broadcast"])
def test_an_add_rounds_its_terms_and_its_sum(isa, shape):
    model = Model()

    def rounded(x, scale, zero):
        return model.DequantizeLinear(model.QuantizeLinear(x, scale, zero), scale, zero)

    left = rounded(model.Transpose(model.given(normal(2, 7, 5) * 3), perm=[0, 2, 1]), 0.031, np.int8(9))
    right = rounded(model.given(normal(*shape)), 0.0173, np.uint8(100))
    sums = model.Add(left, right), model.Relu(model.Add(right, left))
    network = assert_ours(
        model.build(*(rounded(x, 0.0291, np.int8(-30)) for x in sums)), model.feed, limit=1e-6
    )
    assert {layer.kernel for layer in network.layers if layer.op != "Transpose"} == {
        f"add_on_grids_fp32_{isa}"
    }


@pytest.mark.parametrize("filters", [16, 64, 24])
def test_a_conv_takes_in_the_rounded_add_after_it(product_isa, filters):
    model, random = Model(), np.random.default_rng(0)

    def rounded(x, scale, zero):
        return model.DequantizeLinear(model.QuantizeLinear(x, scale, np.uint8(zero)), scale, np.uint8(zero))

    def conv(x, channels, scale):
        steps = random.integers(-60, 60, (filters, channels, 1, 1), np.int8)
        return rounded(model.Conv(x, model.DequantizeLinear(steps, 0.0037)), scale, 120)

    x = conv(rounded(model.given(normal(2, 8, 10, 14)), 0.021, 128), 8, 0.0113)
    x = rounded(model.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2]), 0.0113, 120)
    x = rounded(model.Relu(model.Add(conv(x, filters, 0.0131), x, name="first")), 0.0097, 0)
    x = rounded(model.Add(x, conv(x, filters, 0.0171), name="second"), 0.0157, 90)
    by_channel = rounded(model.given(normal(filters, 1, 1)), 0.019, 100)
    last = rounded(model.Add(conv(x, filters, 0.0191), by_channel, name="third"), 0.0233, 110)
    network = assert_ours(model.build(last), model.feed)
    hosts = {layer.kernel.partition("_")[0] for layer in network.layers if layer.op == "Add"}
    assert hosts == {"add" if filters % 16 else "conv"}


def test_asymmetric_filters_run_in_float32_and_say_why(tmp_path):
    network = assert_ours(static(tmp_path, activation_type=UINT8, weight_type=UINT8), IMAGES)
    assert "a depthwise Conv" in " ".join(layer.reason or "" for layer in network.layers)
    model = Model()
    x = model.DequantizeLinear(model.given(np.uint8(normal(1, 2, 4, 4) * 20 + 99)), 0.1, np.uint8(99))
    y = model.Conv(x, model.DequantizeLinear(np.uint8([[[[0]], [[255]]]]), 0.1, np.uint8(30)))
    conv = assert_ours(model.build(y), model.feed, limit=1e-6).layers[-1]
    assert (conv.weight_dtype, "needs symmetric weights" in conv.reason) == ("float32", True)


def test_a_dynamically_quantized_cnn(tmp_path):
    assert_ours(dynamic(cnn(), tmp_path, weight_type=UINT8), IMAGES)


@pytest.mark.parametrize("kind", ["dynamic", "static"])
def test_every_other_way_to_run_it_gives_the_same_answers(tmp_path, kind):
    proto, feed = (
        (static(tmp_path), IMAGES) if kind == "static" else (dynamic(encoder(), tmp_path), tokens(5, 2))
    )
    expected, network = onnx_runtime(proto, feed), optimize(proto, samples=[feed])
    network.save(tmp_path / "saved")
    network.export_onnx(tmp_path / "exported.onnx")
    onnx.checker.check_model(tmp_path / "exported.onnx", full_check=True)
    others = [
        optimize(proto, Options(**way), [feed]) for way in ({"backends": ["CpuOrt"]}, {"keep_fp32": ["*"]})
    ]
    for outputs in [each.run(feed) for each in (engine.load(tmp_path / "saved"), *others)]:
        assert distance(outputs, expected) < FEW_TIPS
    assert distance(onnx_runtime(tmp_path / "exported.onnx", feed), expected) < FEW_TIPS
    halved = optimize(proto, Options(**FP16, max_error=0.1), [feed])
    assert fallbacks(halved) == [] and kernels(halved, "FullyConnected") == kernels(network, "FullyConnected")
