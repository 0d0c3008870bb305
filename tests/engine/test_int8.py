"""`reduce_fp32_to_int8`: what it lowers, what calibration gains, and its export."""

import numpy as np
import onnx
import pytest

import engine
from engine import Options
from engine.errors import ConflictingPrecision
from tests.engine.models import (
    FP16,
    Model,
    distance,
    encoder,
    literal,
    mlp,
    named,
    normal,
    only,
    onnx_runtime,
    tokens,
    weights,
)

INT8 = {"reduce_fp32_to_int8": True, "backends": ["CpuRef"]}
LOUDNESS = np.where(np.arange(64) % 16 == 0, 60, 1).astype(np.float32)


def dense(matrix):
    model = Model()
    return model.build(model.MatMul(model.input("x", ["n", len(matrix)]), matrix, name="fc"))


def convolution(filters, channels, opset=17, **attributes):
    model = Model(opset)
    x = model.input("x", ["n", channels, *[None] * (filters.ndim - 2)])
    return model.build(model.Conv(x, filters, normal(len(filters)), name="conv", **attributes))


def error(proto, samples, feed, **options):
    network = engine.optimize(proto, literal(**INT8 | options), samples)
    return distance(network.run(feed), onnx_runtime(proto, feed))


def test_it_lowers_products_and_tables_to_a_quarter():
    network = engine.optimize(encoder(width=128, blocks=1), Options(**INT8), [tokens(9, 5)])
    stored = [layer for layer in network.layers if layer.weight_dtype == "int8"]
    assert [layer.op for layer in stored] == ["Gather"] + ["FullyConnected"] * 6
    assert {layer.kernel for layer in stored} == {"gather_int8_reference", "fully_connected_int8_reference"}
    assert network.summary.weight_bytes_after < 0.28 * network.summary.weight_bytes_before
    assert network.accuracy.max_error == 0.15
    assert not any("were lowered" in warning for warning in network.warnings)
    assert 0 < network.accuracy.relative_error < 0.03


def test_it_conflicts_with_hybrid_and_leaves_other_ids_alone():
    with pytest.raises(ConflictingPrecision, match="hybrid_int8 and reduce_fp32_to_int8"):
        Options(reduce_fp32_to_int8=True, hybrid_int8=True)
    assert Options(hybrid_int8=True, reduce_fp32_to_int8=False).changed() == {"hybrid_int8": True}


def test_without_samples_it_works_and_says_that_it_is_uncalibrated():
    network = engine.optimize(mlp(), Options(**INT8))
    assert named(network, "fc0").weight_dtype == "int8"
    assert any("int8 is uncalibrated, since there are no samples" in each for each in network.warnings)


def test_a_layer_that_the_samples_never_stir_is_named():
    network = engine.optimize(dense(weights(64, 8)), Options(**INT8), [np.zeros((4, 64), np.float32)])
    assert any('int8 is uncalibrated in layer "fc"' in each for each in network.warnings)


@pytest.mark.parametrize("op", ["FullyConnected", "Conv"])
def test_calibration_tames_loud_channels(op):
    matrix = weights(64, 16) / LOUDNESS[:, None]
    proto = dense(matrix) if op == "FullyConnected" else convolution(matrix.T[..., None], 64)

    def data(seed):
        rows = normal(200, 64, seed=seed) * LOUDNESS
        return {"x": rows if op == "FullyConnected" else rows.T[None]}

    assert error(proto, [data(1)], data(2)) < error(proto, None, data(2)) / 5


@pytest.mark.parametrize(("spike", "most"), [(1, 0.8), (100, 1.01)])
def test_many_pixels_move_a_convs_peaks_to_its_weights_only_where_that_errs_less(spike, most, monkeypatch):
    proto = convolution(weights(64, 16).T[..., None], 64)

    def images(pixels, seed):
        """As after a Relu, peaks are far above the usual value, and channels differ in loudness."""
        return (
            normal(1, 64, pixels, seed=seed).clip(0) ** 3 * np.geomspace(1, 8, 64, dtype=np.float32)[:, None]
        )

    samples, feed = [images(10_000, seed) for seed in range(1, 6)], {"x": images(500, 6)}
    samples[0][0, 0] *= spike**2
    leaning = error(proto, samples, feed)
    monkeypatch.setattr("engine.ir.formats.int8_filters._PIXELS_TO_TRUST", 1e30)
    assert leaning < most * error(proto, samples, feed)


def test_calibration_reaches_a_body_and_a_model_that_arrives_in_fp16():
    matrix = (weights(64, 16) / LOUDNESS[:, None]).astype(np.float16)
    model, body = Model(), Model(prefix="body/")
    rows = body.input("rows", [8, 64], np.float16)
    x = model.Neg(model.input("x", ["trips", 8, 64], np.float16))
    proto = model.build(model.Scan(x, body=body.graph(body.MatMul(rows, matrix)), num_scan_inputs=1))
    sample, feed = ({"x": (normal(9, 8, 64, seed=seed) * LOUDNESS).astype(np.float16)} for seed in (1, 2))
    assert error(proto, [sample], feed, backends=None) < error(proto, None, feed) / 5


def test_rounding_errors_cancel_where_channels_are_correlated():
    """The depth needs two blocks, the second of them padded."""
    matrix, mixing = weights(1031, 8), normal(4, 1031)
    network = engine.optimize(dense(matrix), literal(**INT8), [normal(2000, 4, seed=1) @ mixing])
    [layer] = network._parts.placed().layers
    steps, scales, multipliers = layer.encoded
    nearest = np.rint(matrix / multipliers[:, None] / scales)
    rows = normal(100, 4, seed=2) @ mixing
    errors = [distance(rows * multipliers @ (each * scales), rows @ matrix) for each in (steps, nearest)]
    assert errors[0] < errors[1] / 2


@pytest.mark.parametrize("factor", [0.001, 1, 1000])
def test_an_input_unlike_the_samples_does_not_clip(factor):
    """A channel that was silent wakes, and everything is far stronger or weaker than the samples."""
    sample, feed = np.abs(normal(2, 8, 9, 9)), {"x": normal(1, 8, 9, 9, seed=1) * np.float32(factor)}
    sample[:, 3] = 0
    assert error(convolution(normal(16, 8, 3, 3), 8), [sample], feed) < 0.03


def test_padding_does_not_move_the_calibration():
    proto, sample = encoder(blocks=1), tokens(40, 2)
    other = sample | {"input_ids": np.where(sample["attention_mask"], sample["input_ids"], 77)}
    first, second = (engine.optimize(proto, literal(**INT8), [each]) for each in (sample, other))
    assert distance(first.run(tokens(7)), second.run(tokens(7))) == 0


def test_shared_weights_are_stored_once():
    model = Model()
    matrix = model.constant(weights(64, 64))
    proto = model.build(model.MatMul(model.Relu(model.MatMul(model.input("x", ["n", 64]), matrix)), matrix))
    network = engine.optimize(proto, Options(**INT8), [normal(50, 64)])
    assert network.summary.weight_bytes_by_dtype["int8"] == 64 * 64
    assert network.accuracy.relative_error < 0.03


def test_weights_that_arrive_in_int8_keep_their_steps():
    model, steps = Model(), np.random.default_rng(0).integers(-3, 4, (64, 8), np.int8)
    proto = model.build(model.MatMul(model.input("x", ["n", 64]), model.DequantizeLinear(steps, 0.5)))
    whole = np.resize(np.float32([0, 255, 7, 31]), (3, 64))
    assert error(proto, [normal(20, 64)], {"x": whole}) == 0


@pytest.mark.parametrize(
    ("table", "attributes", "reason"),
    [
        (normal(1024, 4), {}, "too narrow"),
        (normal(64, 64), {"axis": 1}, "does not look up the rows"),
        (np.triu(np.full((64, 64), -np.inf, np.float32)), {}, "not finite"),
    ],
)
def test_a_table_that_stays_says_why(table, attributes, reason):
    model = Model()
    proto = model.build(model.Gather(table, model.given([0, 1]), name="table", **attributes))
    layer = named(engine.optimize(proto, Options(**INT8), [model.feed]), "table")
    assert layer.weight_dtype == "float32"
    assert reason in layer.reason


def test_fp16_takes_what_int8_cannot_and_what_the_guard_raises():
    model = Model()
    x = model.Conv(model.input("x", ["n", 8, 6, 6]), normal(8, 1, 3, 3), group=8, name="depthwise")
    proto = model.build(model.Conv(x, normal(16, 8, 1, 1), name="pointwise"))
    for budget, dtype in ((0.15, "int8"), (0.002, "float16")):
        network = engine.optimize(proto, Options(**INT8, **FP16, max_error=budget), [normal(2, 8, 6, 6)])
        assert [named(network, name).weight_dtype for name in ("depthwise", "pointwise")] == [
            "float16",
            dtype,
        ]


def gemm():
    model = Model(18)
    x = model.input("x", ["n", 24])
    return model.build(model.Gemm(x, weights(8, 24), normal(8), transB=1, alpha=0.5))


IMAGES = {"x": normal(4, 6, 9, 8) * np.float32([1, 0, 40, 0.02]).reshape(4, 1, 1, 1)}
EXPORTS = {
    "encoder": (encoder(blocks=1), tokens(9, 5), "MatMulInteger"),
    "gemm": (gemm(), {"x": normal(5, 24)}, "MatMulInteger"),
    "conv": (convolution(normal(8, 3, 3, 2), 6, group=2, pads=[1, 0, 2, 1]), IMAGES, "ConvInteger"),
    "conv, opset 10": (convolution(normal(8, 6, 3, 3), 6, 10, auto_pad="SAME_UPPER"), IMAGES, "ConvInteger"),
    "conv, opset 7": (convolution(normal(8, 6, 3, 3), 6, 7, strides=[2, 1]), IMAGES, "ConvInteger"),
}


@pytest.mark.parametrize("calibrated", [True, False])
@pytest.mark.parametrize("name", EXPORTS)
def test_the_export_of_a_saved_network_multiplies_integers_and_agrees(name, calibrated, tmp_path):
    proto, feed, product = EXPORTS[name]
    samples = [{name: value[:1] for name, value in feed.items()}] if calibrated else None
    network = engine.optimize(proto, literal(**INT8), samples)
    network.save(tmp_path)
    engine.load(tmp_path).export_onnx(path := tmp_path / "model.onnx")
    onnx.checker.check_model(path, full_check=True)
    assert product in {node.op_type for node in onnx.load(path).graph.node}
    ours = network.run(feed)
    for row, own in zip(only(onnx_runtime(str(path), feed)), only(ours), strict=True):
        assert distance(row, own) < distance(ours, onnx_runtime(proto, feed)) / 5
