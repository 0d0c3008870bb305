"""Each kind of hazard is kept in float32 from the graph alone, on inputs that no sample showed."""

import numpy as np
import pytest
from onnx import TensorProto
from onnx.numpy_helper import from_array

import engine
from engine import Options, optimize
from tests.engine.models import (
    BF16,
    FP16,
    Model,
    distance,
    encoder,
    literal,
    named,
    normal,
    onnx_runtime,
    tokens,
    weights,
)

X = np.concatenate([normal(3, 16), np.zeros((1, 16), np.float32)])


def rms_norm(model, x):
    square = model.ReduceMean(model.Mul(x, x), axes=[-1])
    return model.Mul(x, model.Reciprocal(model.Sqrt(model.Add(square, 1e-12))))


def norm_by_negative_power(model, x):
    return model.Mul(x, model.Pow(model.Max(model.ReduceSumSquare(x, axes=[1]), 1e-20), -0.5))


def epsilon_for_each_column(model, x):
    return model.Div(x, model.Add(model.Abs(x), np.float32([1e-9, 1] * 8)))


def divisor_with_one_tiny_element(model, x):
    return model.Tanh(model.Div(x, np.float32([1e-9] + [1] * 15)))


def log_of_a_guarded_zero(model, x):
    return model.Log(model.Add(model.Relu(model.Mul(x, 0.0)), 1e-10))


def softmax_written_out(model, x):
    grown = model.Exp(model.Add(x, 20.0))
    return model.Div(grown, model.ReduceSum(grown, [1]))


def mask_by_where(model, x):
    return model.Softmax(model.Where(model.given(X == 0), -1e9, x))


def mask_by_constant_of_shape(model, x):
    fill = model.ConstantOfShape(model.Shape(x), value=from_array(np.float32([-1e30])))
    return model.Softmax(model.Add(x, model.Mul(fill, model.given(np.float32(X == 0)))))


def scaled_down_and_up_again(model, x):
    return model.Mul(model.Relu(model.Mul(x, 1e-9)), 1e9)


def vanishing_weights(model, x):
    return model.Mul(model.MatMul(x, weights(16, 16) * 1e-8), 1e8)


def float_index(model, x):
    index = model.Cast(model.Mul(model.given(np.float32([2049.5] * 4)), 2.0), to=TensorProto.INT64)
    return model.Add(x, model.Gather(normal(5000, 16), index))


def rotary_angle(model, x):
    place = model.Cast(model.given(np.int64([[70001], [3], [5001], [9]])), to=TensorProto.FLOAT)
    return model.Add(x, model.Cos(model.MatMul(place, normal(1, 16))))


def threshold(model, x):
    return model.Where(model.Greater(model.Add(model.given(np.float32([1000.2])), 0.0), 1000.1), x, 0.0)


def position_from_a_size(model, x):
    count = model.Cast(model.Size(model.given(np.zeros(4099, np.int64))), to=TensorProto.FLOAT)
    return model.Mul(x, model.Sub(count, 4098.0))


def computed_resize_scale(model, x):
    scales = model.Concat(np.float32([1]), model.Mul(model.given(np.float32([0.1])), 4.0), axis=0)
    return model.Tile(model.Resize(model.Slice(x, [0], [10], [1]), "", scales), [1, 4])


def cosine_of_guarded_lengths(model, x):
    length = model.Max(model.ReduceL2(x, axes=[1]), 1e-8)
    return model.Div(model.Mul(x, x), model.Transpose(model.Transpose(model.Mul(length, length))))


def log_of_a_softmax(model, x):
    return model.Log(model.Softmax(model.Mul(x, 9.0)))


def mask_that_fits(model, x):
    return model.Softmax(model.Add(x, model.Mul(model.given(np.ones_like(X)), -10000.0)))


def large_mean(model, x):
    return model.Add(x, model.Sub(model.given(X + 10000), 10000.0))


def rotary_einsum(model, x):
    places = model.CumSum(model.given(np.float32([5001, 1, 1, 1])), 0)
    return model.Add(x, model.Sin(model.Einsum(places, normal(16), equation="i,j->ij")))


def difference_of_timestamps(model, x):
    end, start = (model.Cast(model.given(np.int64([time])), to=TensorProto.FLOAT) for time in (30001, 30000))
    return model.Mul(x, model.Sub(end, start))


HAZARDS = [
    cosine_of_guarded_lengths, log_of_a_softmax, mask_that_fits, large_mean, rotary_einsum, difference_of_timestamps,
    rms_norm, norm_by_negative_power, epsilon_for_each_column, divisor_with_one_tiny_element, log_of_a_guarded_zero,
    softmax_written_out, mask_by_where, mask_by_constant_of_shape, scaled_down_and_up_again, vanishing_weights,
    float_index, rotary_angle, threshold, position_from_a_size, computed_resize_scale,
]  # fmt: skip


@pytest.mark.parametrize("hazard", HAZARDS)
def test_a_rule_alone_averts_the_hazard(hazard, monkeypatch):
    monkeypatch.setattr("engine.accuracy.baseline.candidate_samples", lambda graph: [])
    model = Model()
    hidden = hazard(model, model.MatMul(model.given(X), weights(16, 16), name="first"))
    proto = model.build(model.MatMul(hidden, weights(16, 4), name="last"))
    expected, backends = onnx_runtime(proto, model.feed), ["CpuRef"]

    # Only a stored network is built with nothing to measure on.
    network = optimize(proto, Options(**FP16, backends=backends), edition=engine.FIRST_EDITION)
    result = network.execute(model.feed)
    assert (network.accuracy.samples, result.overflowed) == ("none", False)
    assert distance(result.outputs, expected) < 0.01
    assert [named(network, name).dtype for name in ("first", "last")] == ["float16"] * 2

    try:
        with np.errstate(all="ignore"):
            harmless = (
                distance(optimize(proto, literal(**FP16, backends=backends)).run(model.feed), expected) < 0.01
            )
    except engine.InvalidInput:
        harmless = False
    assert not harmless


def test_weights_with_a_few_elements_that_flush_and_a_tiny_bias_are_lowered():
    model, matrix = Model(), weights(64, 64)
    matrix[::7, ::5] = 1e-12
    proto = model.build(model.Gemm(model.input("x", [2, 64]), matrix, normal(64, scale=1e-9)))
    assert optimize(proto, Options(**FP16)).summary.weight_bytes_by_dtype.keys() == {"float16"}


@pytest.mark.parametrize("precision", [FP16, BF16 | {"scope": "network"}])
def test_a_transformer_keeps_only_its_mask_in_float32(precision):
    model, feed = encoder(), tokens(9, 4, 0)
    network = optimize(model, Options(**precision))
    assert [layer.op for layer in network.layers if layer.output_dtype == "float32"][:-1] == [
        "Cast",
        "Sub",
        "Mul",
    ]
    assert distance(network.run(feed), onnx_runtime(model, feed)) < network.accuracy.max_error
