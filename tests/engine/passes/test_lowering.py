"""Scopes, converters and constants."""

import numpy as np
import pytest
from onnx import TensorProto

from engine import Options, optimize
from tests.engine.models import (
    BF16,
    FP16,
    Model,
    bfloat16,
    distance,
    encoder,
    literal,
    mlp,
    normal,
    only,
    onnx_runtime,
    ops,
    rounded,
    weights,
)

HALVES = [(FP16, "float16"), (BF16, "bfloat16")]


@pytest.mark.parametrize(("half", "dtype"), HALVES)
def test_scope_weights_stores_matrices_and_tables_narrow_and_computes_in_float32(half, dtype):
    model, table, matrix = Model(), normal(10, 16), weights(16, 8)
    proto = model.build(model.MatMul(model.Gather(table, model.given([3, 9])), matrix))
    network = optimize(proto, Options(**half, scope="weights"))
    assert [(layer.op, layer.dtype, layer.weight_dtype) for layer in network.layers] == [
        ("Gather", "float32", dtype),
        ("FullyConnected", "float32", dtype),
    ]
    assert network.summary.weight_bytes_after * 2 == network.summary.weight_bytes_before
    assert (
        distance(only(network.run(model.feed)), rounded(table, dtype)[[3, 9]] @ rounded(matrix, dtype)) < 1e-6
    )


def test_scope_weights_on_cpu_ort_says_that_the_weights_are_float32():
    for layer in optimize(mlp(depth=1), Options(**FP16, scope="weights", backends=["CpuOrt"])).layers:
        assert layer.weight_dtype == "float32"
        assert "float16" in layer.reason


def test_scope_matmul_leaves_a_depthwise_conv():
    model = Model()
    proto = model.build(model.Conv(model.input("x", [1, 4, 5, 5]), normal(4, 1, 3, 3), group=4))
    [layer] = optimize(proto, Options(**BF16)).layers
    assert (layer.dtype, layer.weight_dtype) == ("float32", "float32")
    assert "depthwise" in layer.reason


@pytest.mark.parametrize("half", [FP16, BF16])
def test_readers_of_one_tensor_share_one_converter(half):
    model = Model()
    x = model.input("x", [2, 8])
    network = optimize(
        model.build(*(model.MatMul(x, weights(8, 8, seed)) for seed in range(3))), Options(**half)
    )
    assert sum(op.startswith("ConvertFp32") for op in ops(network)) == 1


@pytest.mark.parametrize("half", [FP16, BF16])
def test_a_run_of_16_bit_layers_has_converters_at_its_edges_only(half):
    converters = [
        op.startswith("Convert") for op in ops(optimize(mlp(depth=4), Options(**half, scope="network")))
    ]
    assert converters == [True, *[False] * 7, True]


def test_a_constant_needed_in_two_dtypes_exists_in_both_and_float32_gets_the_original():
    model, values = Model(), normal(64)
    x, shared = model.input("x", [64]), model.constant(values)
    proto = model.build(model.Mul(x, shared, name="narrow"), model.Mul(x, shared, name="wide"))
    network = optimize(proto, literal(**FP16, pin_backends={"wide": "CpuOrt"}, backends=["CpuAcc"]))
    outputs = network.run({"x": np.ones(64)})
    assert network.summary.weight_bytes_by_dtype == {"float16": 128, "float32": 256}
    np.testing.assert_array_equal(outputs["wide.out"], values)
    np.testing.assert_array_equal(outputs["narrow.out"], rounded(values, np.float16))


@pytest.mark.parametrize("backend", ["CpuAcc", "CpuOrt", "CpuRef"])
@pytest.mark.parametrize("precision", [{}, FP16])
def test_casts_that_the_author_wrote_keep_their_effect(backend, precision):
    model = Model()
    narrow = model.Cast(model.given(np.float32([1.0001, 2049])), to=TensorProto.FLOAT16)
    network = optimize(
        model.build(model.Cast(narrow, to=TensorProto.FLOAT)), Options(**precision, backends=[backend])
    )
    assert only(network.run(model.feed)).tolist() == [1, 2048]


def test_a_widening_that_is_narrowed_again_cancels_but_stays_for_its_other_reader():
    model = Model()
    wide = model.Cast(model.given(np.float16([1.5])), to=TensorProto.FLOAT, name="up")
    network = optimize(model.build(wide, model.Neg(model.Cast(wide, to=TensorProto.FLOAT16))), literal())
    assert ops(network) == ["Cast", "Neg"]
    assert [(value.dtype.name, value.item()) for value in network.run(model.feed).values()] == [
        ("float32", 1.5),
        ("float16", -1.5),
    ]


def test_integers_and_booleans_are_never_touched():
    model = Model()
    big = model.Add(model.given([2**40 + 1]), [1])
    network = optimize(model.build(big, model.Greater(big, [2**40 + 1])), literal(**FP16))
    assert [(layer.dtype, layer.reason) for layer in network.layers] == [("int64", None)] * 2
    assert [value.item() for value in network.run(model.feed).values()] == [2**40 + 2, True]


def test_the_callers_model_is_never_mutated():
    model = encoder()
    before = model.SerializeToString()
    optimize(model, Options(**FP16, hybrid_int8=True))
    assert model.SerializeToString() == before


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_a_model_that_arrives_in_16_bits_keeps_its_interface(dtype):
    model, x, matrix = Model(), normal(3, 16).astype(dtype), weights(16, 8).astype(dtype)
    proto = model.build(model.Relu(model.MatMul(model.given(x), matrix)))
    expected = np.maximum(x.astype(np.float32) @ matrix.astype(np.float32), 0).astype(dtype)
    name = np.dtype(dtype).name

    native = optimize(proto)
    assert [(layer.op, layer.dtype) for layer in native.layers] == [("FullyConnected", name), ("Relu", name)]
    widened = optimize(proto, Options(backends=["CpuOrt", "CpuRef"]))
    assert [(layer.dtype, layer.weight_dtype) for layer in widened.layers] == [
        (name, None), ("float32", "float32"), ("float32", None), ("float32", None)
    ]  # fmt: skip
    for network in (native, widened):
        result = only(network.run(model.feed))
        assert result.dtype == dtype
        assert distance(result, expected) < 1e-3


@pytest.mark.parametrize("transposed", [0, 1])
def test_weights_that_arrive_as_int8_keep_their_scales(transposed):
    model = Model()
    steps = np.random.default_rng(0).integers(-128, 60, (8, 24) if transposed else (24, 8)).astype(np.int8)
    matrix = model.DequantizeLinear(steps, np.linspace(0.01, 0.08, 8, dtype=np.float32), axis=1 - transposed)
    whole_steps = np.float32([[127, *range(-11, 12)]])  # The input then quantises exactly.
    proto = model.build(model.Gemm(model.given(whole_steps), matrix, transB=transposed))
    expected = onnx_runtime(proto, model.feed)
    for backend, stored in (("CpuAcc", "int8"), ("CpuRef", "int8"), ("CpuOrt", "float32")):
        network = optimize(proto, Options(hybrid_int8=True, backends=[backend]), [model.feed])
        assert [layer.weight_dtype for layer in network.layers] == [stored]
        assert distance(network.run(model.feed), expected) < 1e-6


@pytest.mark.parametrize("product", ["Gemm", "MatMul"])
@pytest.mark.parametrize("zero_point", [0, 3])
@pytest.mark.parametrize(
    ("options", "limit"), [({}, 1e-6), ({"backends": ["CpuOrt"]}, 1e-6), (FP16 | {"scope": "weights"}, 1e-3)]
)
def test_int8_weights_alone_do_not_quantise_the_input(product, zero_point, options, limit):
    model = Model()
    steps = np.random.default_rng(0).integers(-120, 120, (64, 16)).astype(np.int8)
    x = normal(4, 64)
    x[:, 0], steps[0] = 300, zero_point  # An outlier that counts for nothing, and would set the row's step.
    matrix = model.DequantizeLinear(steps, np.float32(0.01), np.int8(zero_point))
    network = optimize(model.build(getattr(model, product)(model.given(x), matrix)), Options(**options))
    assert distance(only(network.run(model.feed)), x @ ((steps - np.float64(zero_point)) * 0.01)) < limit
