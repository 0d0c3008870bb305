"""Each pattern is recognised in the spellings that exporters use, and near misses are left alone."""

import itertools

import numpy as np
import pytest

from engine import Options, optimize
from tests.engine.models import Model, distance, encoder, literal, normal, only, onnx_runtime, ops, tokens


def simplified(model, *outputs):
    """The operators that run, once each backend has been seen to give ONNX Runtime's answer."""
    proto = model.build(*outputs)
    expected = onnx_runtime(proto, model.feed)
    for backend in ("CpuOrt", "CpuRef", "CpuAcc"):
        network = optimize(proto, literal(backends=list(dict.fromkeys([backend, "CpuOrt"]))), [model.feed])
        assert distance(network.run(model.feed), expected) < 1e-5
    return ops(network)


@pytest.mark.parametrize("opset", [11, 14, 20])
@pytest.mark.parametrize("backend", ["CpuAcc", "CpuOrt", "CpuRef"])
def test_a_transformer_block_becomes_its_layers_and_remembers_its_nodes(opset, backend):
    model, feed = encoder(opset, blocks=1), tokens(7, 3)
    network = optimize(model, Options(backends=[backend]))
    assert ops(network)[4:] == [
        "Gather", "LayerNormalization", *["FullyConnected", "Reshape"] * 3, "Attention", "Reshape", "FullyConnected",
        "Add", "LayerNormalization", "FullyConnected", "Gelu", "FullyConnected", "Add", "LayerNormalization",
    ]  # fmt: skip
    arithmetic = {
        node.name
        for node in model.graph.node
        if node.op_type not in ("Shape", "Gather", "Unsqueeze", "Concat")
    }
    assert arithmetic <= {source for layer in network.layers for source in layer.sources}
    assert distance(network.run(feed), onnx_runtime(model, feed)) < 1e-5


@pytest.mark.parametrize("curve", ["erf", "tanh of a power", "tanh of products"])
@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_gelu_in_any_order_of_factors(curve, order):
    model = Model()
    x = model.given(normal(5, 9, scale=2))
    if curve == "erf":
        bent = model.Erf(model.Mul(x, 0.5**0.5))
    else:
        cube = model.Pow(x, 3.0) if "power" in curve else model.Mul(x, model.Mul(x, x))
        bent = model.Tanh(model.Mul(0.7978845608, model.Add(x, model.Mul(cube, 0.044715))))
    first, second, third = ([x, model.Add(1.0, bent), 0.5][index] for index in order)
    assert simplified(model, model.Mul(model.Mul(first, second), third)) == ["Gelu"]


@pytest.mark.parametrize(
    ("divisor", "one", "half"), [(1.5, 1.0, 0.5), (2**0.5, 0.9, 0.5), (2**0.5, 1.0, 0.4)]
)
def test_what_only_resembles_gelu_is_left(divisor, one, half):
    model = Model()
    x = model.given(normal(9))
    assert "Gelu" not in simplified(
        model, model.Mul(model.Mul(x, model.Add(model.Erf(model.Div(x, divisor)), one)), half)
    )


@pytest.mark.parametrize(
    ("axis", "exponent", "fuses"), [(-1, 2.0, True), (1, 2.0, True), (0, 2.0, False), (-1, 4.0, False)]
)
def test_layer_norm_is_over_the_last_axis(axis, exponent, fuses):
    model = Model()
    x = model.given(normal(8, 8))
    centred = model.Sub(x, model.ReduceMean(x, axes=[axis]))
    deviation = model.Sqrt(model.Add(1e-5, model.ReduceMean(model.Pow(centred, exponent), axes=[axis])))
    assert (
        simplified(model, model.Mul(normal(8), model.Div(centred, deviation))) == ["LayerNormalization"]
    ) == fuses


@pytest.mark.parametrize(
    ("axis", "shares_are_output", "fuses"), [(-1, False, True), (1, False, False), (-1, True, False)]
)
def test_attention_needs_a_private_softmax_over_keys(axis, shares_are_output, fuses):
    model = Model()
    query, key, value = (model.given(normal(2, 6, 6, seed=seed)) for seed in range(3))
    shares = model.Softmax(model.MatMul(query, key), axis=axis)
    assert (
        "Attention" in simplified(model, model.MatMul(shares, value), *[shares] * shares_are_output)
    ) == fuses


@pytest.mark.parametrize("addend", [(), (1,), (6,), (1, 6), (4, 1), (4, 6)])
@pytest.mark.parametrize(
    ("transposed", "beta", "constant"), [(0, 1.0, True), (1, 2.0, True), (0, 2.0, False)]
)
def test_gemm_in_all_its_forms(addend, transposed, beta, constant):
    model = Model()
    left, right = (normal(5, 4), normal(6, 5)) if transposed else (normal(4, 5), normal(5, 6))
    bias = (model.constant if constant else model.given)(normal(*addend))
    result = model.Gemm(
        model.given(left), right, bias, transA=transposed, transB=transposed, alpha=0.7, beta=beta
    )
    assert simplified(model, result).count("FullyConnected") == 1


@pytest.mark.parametrize(
    ("addend", "joins"), [((6,), True), ((1, 1, 6), True), ((3, 6), False), ((1, 1, 1, 6), False)]
)
def test_only_a_bias_joins_fully_connected(addend, joins):
    model = Model()
    result = model.Add(model.MatMul(model.given(normal(2, 3, 5)), normal(5, 6)), normal(*addend))
    assert simplified(model, result) == ["FullyConnected", "Add"][: 2 - joins]


def test_a_product_that_is_read_twice_keeps_its_add():
    model = Model()
    product = model.MatMul(model.given(normal(2, 5)), normal(5, 6))
    assert simplified(model, product, model.Add(product, normal(6))) == ["FullyConnected", "Add"]


def test_weights_choose_between_the_prepared_and_the_general_kernel():
    model = Model()
    x = model.given(normal(2, 5))
    network = optimize(model.build(model.MatMul(x, normal(5, 6)), model.MatMul(x, model.given(normal(5, 3)))))
    assert ["general" in layer.kernel for layer in network.layers] == [False, True]


@pytest.mark.parametrize(("value", "expected"), [(0.0, ["Conv"]), (1.0, ["Pad", "Conv"])])
def test_pad_and_batch_norm_fold_into_conv(value, expected):
    model = Model()
    padded = model.Pad(model.given(normal(1, 3, 6, 6)), [0, 0, 1, 2, 0, 0, 0, 1], value)
    conv = model.Conv(padded, normal(4, 3, 3, 3), pads=[1, 0, 0, 1])
    statistics = [normal(4, seed=1), normal(4, seed=2), normal(4, seed=3), normal(4, seed=4) ** 2]
    assert simplified(model, model.BatchNormalization(conv, *statistics, epsilon=1e-3)) == expected


@pytest.mark.parametrize(
    ("shape", "folds"),
    [((4, 1, 1), True), ((1, 4, 1, 1), True), ((4,), False), ((4, 1), False), ((1, 1, 4, 1, 1), False)],
)
def test_only_a_constant_along_the_channels_becomes_a_convs_bias(shape, folds):
    model = Model()
    conv = model.Conv(model.given(normal(1, 3, 6, 6)), normal(4, 3, 3, 3))
    assert simplified(model, model.Add(normal(*shape), conv)) == (["Conv"] if folds else ["Conv", "Add"])


def test_constants_known_sizes_and_idle_layers_fold_away():
    model = Model()
    x = model.input("x", ["batch", 6])
    model.feed["x"] = normal(2, 6)
    width = model.Cast(model.Gather(model.Shape(x), 1), to=1)
    model.Exp(x)
    same = model.Dropout(model.Identity(model.Reshape(model.Cast(x, to=1), model.Shape(x))))
    assert simplified(
        model, model.MatMul(model.Div(same, model.Sqrt(width)), model.Transpose(normal(3, 6)))
    ) == [
        "Div",
        "FullyConnected",
    ]


def test_inputs_that_share_a_dimension_name_are_not_assumed_equal():
    model = Model()
    first, second = (model.input(name, ["n", "n"]) for name in "ab")
    model.feed = {"a": normal(2, 6), "b": normal(3, 4)}
    assert simplified(model, model.Reshape(first, model.Shape(second))) == ["Shape", "Reshape"]


def test_a_mask_whose_sizes_pass_through_scalars_keeps_its_rank():
    model = Model()
    query, key, value = (model.given(normal(2, 6, 6, seed=seed)) for seed in range(3))
    length = model.Reshape(model.Add(model.Gather(model.Shape(query), 1), 0), [-1])
    mask = model.Expand(model.given(normal(1)), model.Concat(length, length, axis=0))
    shares = model.Softmax(model.Add(model.MatMul(query, key), mask))
    assert "Attention" in simplified(model, model.MatMul(shares, value))


def test_a_vast_constant_is_not_folded():
    model = Model()
    model.feed[model.input("x", [1])] = normal(1)
    assert "ConstantOfShape" in simplified(
        model, model.ReduceSum(model.Add(model.ConstantOfShape([1100, 1000]), model.Floor("x")))
    )


@pytest.mark.parametrize("reshaped_is_read", [False, True])
def test_an_activation_moves_next_to_its_product(reshaped_is_read):
    model = Model()
    reshaped = model.Reshape(model.Gemm(model.given(normal(6, 4)), normal(4, 5)), [2, 3, 5])
    outputs = [model.Tanh(reshaped), *[reshaped] * reshaped_is_read]
    assert simplified(model, *outputs)[1:] == (
        ["Reshape", "Tanh"] if reshaped_is_read else ["Tanh", "Reshape"]
    )


def test_a_gemm_of_stacks_is_not_taken_for_a_fully_connected():
    model, left, right = Model(29), normal(3, 3, 3), normal(3, 3)
    network = optimize(model.build(model.Gemm(model.given(left), right, transA=1)), literal())
    assert ops(network) == ["Gemm"]
    np.testing.assert_allclose(only(network.run(model.feed)), left.transpose(0, 2, 1) @ right, atol=1e-6)


def test_weight_normalization_is_folded_into_its_filters():
    model, direction = Model(), normal(4, 3, 5)
    filters = model.Mul(model.Div(direction, model.ReduceL2(direction, axes=[0, 1])), normal(1, 1, 5))
    proto = model.build(model.Conv(model.given(normal(1, 3, 9)), filters))
    network = optimize(proto, samples=[model.feed])
    assert [layer.op for layer in network.layers] == ["Conv"]
    assert distance(network.run(model.feed), onnx_runtime(proto, model.feed)) < 1e-6
