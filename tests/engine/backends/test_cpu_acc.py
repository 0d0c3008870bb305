"""What CpuAcc promises beyond agreeing with CpuRef on small tensors."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import engine
from engine import Options, optimize
from engine.backends.cpu_acc import ISA_VARIABLE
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
    tokens,
)

ON_ACC = {"backends": ["CpuAcc"]}


def test_the_native_extension_was_built():
    [info] = [info for info in engine.list_backends() if info.id == "CpuAcc"]
    assert info.available, info.reason


def test_an_instruction_set_that_the_cpu_lacks_makes_it_unavailable(monkeypatch):
    monkeypatch.setenv(ISA_VARIABLE, "sse9")
    network = optimize(mlp(), Options(backends=["CpuAcc", "CpuOrt"]))
    assert {layer.backend for layer in network.layers} == {"CpuOrt"}
    assert "sse9" in network.warnings[0]


@pytest.mark.parametrize(("half", "dtype"), [(FP16, np.float16), (BF16, bfloat16)])
@pytest.mark.parametrize("only_finite", [False, True])
def test_every_16_bit_value_and_every_tie_between_them_rounds_as_numpy_does(isa, half, dtype, only_finite):
    with np.errstate(all="ignore"):
        exact = np.arange(2**16, dtype=np.uint16).view(dtype).astype(np.float32)
        ties = (exact[:-1] / 2 + exact[1:] / 2).view(np.uint32)
        noise = np.random.default_rng(0).integers(0, 2**32, 50_001, dtype=np.uint32)
        edges = np.float32([65519.996, 65520, -65520]).view(np.uint32)
        values = np.concatenate([exact.view(np.uint32), ties - 1, ties, ties + 1, noise, edges]).view(
            np.float32
        )
        if only_finite:  # These take a shorter way.
            values = values[np.isfinite(rounded(values, dtype))]
        expected = rounded(values, dtype)
    model = Model()
    network = optimize(
        model.build(model.Transpose(model.given(values))), literal(**half, scope="network", **ON_ACC)
    )
    actual = only(network.run(model.feed))
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.isnan(actual), ~numbers)
    np.testing.assert_array_equal(actual[numbers].view(np.uint32), expected[numbers].view(np.uint32))


@pytest.mark.parametrize("op", ["Erf", "Exp", "Gelu", "Sigmoid", "Tanh", "Relu"])
def test_approximations_hold_across_the_whole_range(isa, op):
    sizes = np.geomspace(1e-30, 1e30, 3000)
    values = np.float32([*sizes, *-sizes, *np.linspace(-110, 110, 5001), 0, np.nan, np.inf])
    model = Model(20)
    proto = model.build(getattr(model, op)(model.given(values)))
    actual, expected = (
        only(optimize(proto, Options(backends=[name])).run(model.feed)) for name in ("CpuAcc", "CpuRef")
    )
    np.testing.assert_allclose(actual, expected, rtol=2e-6, atol=1e-6 if op == "Gelu" else 1e-37)


@pytest.mark.parametrize("precision", [{}, FP16, BF16, {"hybrid_int8": True}])
@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(1, 1031, 259), (407, 256, 70), (50, 2049, 16), (3, 0, 5)]
)
def test_products_large_enough_to_share_between_threads(product_isa, precision, rows, depth, columns):
    model = Model()
    proto = model.build(
        model.Add(model.MatMul(model.given(normal(rows, depth)), normal(depth, columns)), normal(columns))
    )
    one, three = (optimize(proto, literal(**precision, **ON_ACC), threads=n).run(model.feed) for n in (1, 3))
    expected = optimize(proto, literal(**precision, backends=["CpuRef"])).run(model.feed)
    np.testing.assert_array_equal(only(one), only(three))
    assert distance(one, expected) < (1e-4 if precision == FP16 else 2e-6)


@pytest.mark.parametrize("asymmetric", [False, True])
@pytest.mark.parametrize("depth", [2, 8, 13, 500])
@pytest.mark.parametrize("spread", [0, 5, 25, 40, 70, 1000])
def test_integer_sums_are_exact_from_rows_with_one_outlier_to_rows_of_nothing_else(
    product_isa, asymmetric, depth, spread
):
    random = np.random.default_rng(depth + spread)
    low, high = (-30, 225) if asymmetric else (-127, 127)
    steps = random.normal(0, spread, (23, depth)).round().clip(low, high)
    steps[:4] = np.abs(steps[:4]).clip(0, high)
    for row in steps:  # Both ends of the range, so that a step is exactly 1.
        row[random.choice(depth, 2, replace=False)] = low, high
    weights = random.choice(np.int8([-128, -127, -1, 0, 50, 127]), (depth, 19))
    weights[:, 0], weights[:, 1] = 127, -128
    model = Model()
    dequantized = model.DequantizeLinear(weights, np.float32(1))
    proto = model.build(model.MatMul(model.given(steps.astype(np.float32)), dequantized))
    proto.graph.node[-1].metadata_props.add(key="asymmetric_inputs", value=str(asymmetric).lower())
    network = optimize(proto, literal(**ON_ACC))
    assert network.layers[0].kernel.startswith("fully_connected_hybrid_")
    np.testing.assert_array_equal(only(network.run(model.feed)), steps @ weights)


def test_the_integer_product_cannot_saturate(product_isa):
    model, depth = Model(), 64_999
    signs = np.where(np.arange(17) % 2, 1, -1).astype(np.float32)
    proto = model.build(
        model.MatMul(model.given(np.ones((7, depth), np.float32)), np.tile(signs, (depth, 1)))
    )
    result = only(optimize(proto, literal(hybrid_int8=True, **ON_ACC)).run(model.feed))
    np.testing.assert_allclose(result, np.tile(depth * signs, (7, 1)), rtol=1e-6)


LOWEST = np.finfo(np.float32).min
POSITIONS = np.arange(70)
MASKS = {
    "causal": np.where(POSITIONS[:, None] >= POSITIONS, 0, -np.inf),
    "padding": np.where(np.reshape([3, 41], (2, 1, 1, 1)) > POSITIONS, 0, LOWEST),
    "one sequence all padding": np.where(np.reshape([0, 17], (2, 1, 1, 1)) > POSITIONS, 0, LOWEST),
    "a window": np.where(abs(POSITIONS[:, None] - POSITIONS) < 5, normal(70, 70), LOWEST),
    "all hidden, the last least": np.where(POSITIONS < 69, LOWEST, -1e31),
    "all hidden, nearly alike": np.where(POSITIONS < 9, -0.99e30, -1.01e30) * (POSITIONS != 3),
    "by query": normal(70, 1),
}


@pytest.mark.parametrize("mask", MASKS)
def test_attention_may_skip_the_keys_that_a_mask_hides(isa, mask):
    model = Model()
    query, key, value = (model.given(normal(2, 1, 70, 20, seed=seed)) for seed in range(3))
    scores = model.MatMul(query, model.Transpose(key, perm=[0, 1, 3, 2]))
    masked = model.Add(scores, model.given(MASKS[mask].astype(np.float32)))
    proto = model.build(model.MatMul(model.Softmax(masked, axis=-1), value))
    one, five = (optimize(proto, literal(**ON_ACC), threads=threads) for threads in (1, 5))
    assert ops(one) == ["Attention"]
    assert distance(one.run(model.feed), onnx_runtime(proto, model.feed)) < 2e-6
    np.testing.assert_array_equal(only(one.run(model.feed)), only(five.run(model.feed)))


@pytest.mark.parametrize("precision", [{}, FP16])
@pytest.mark.parametrize(
    ("queries", "keys", "depth", "width"),
    [(1, 37, 64, 64), (8, 8, 32, 32), (29, 5, 7, 45), (113, 100, 48, 3)],
)
def test_a_querys_answer_depends_on_neither_its_neighbours_nor_hidden_keys(
    isa, precision, queries, keys, depth, width
):
    model = Model()
    query, key = model.given(normal(2, 3, queries, depth)), model.given(normal(2, 1, depth, keys, scale=0.3))
    mask, value = model.given(normal(2, 1, 1, keys)), model.given(normal(2, 3, keys, width, seed=1))
    proto = model.build(
        model.MatMul(model.Softmax(model.Add(model.MatMul(query, key), mask), axis=-1), value)
    )
    network = optimize(proto, literal(**precision, **ON_ACC))
    assert "Attention" in ops(network)
    whole = network.run(model.feed)
    assert distance(whole, onnx_runtime(proto, model.feed)) < (3e-3 if precision else 2e-6)

    def padded(name, axis, filling):
        widths = [(0, 21 * (place == axis)) for place in range(4)]
        return np.pad(model.feed[name], widths, constant_values=filling)

    last = {query: model.feed[query][:, :, -1:], key: padded(key, 3, 1), value: padded(value, 2, 1)}
    alone = network.run(last | {mask: padded(mask, 3, -np.inf)})
    np.testing.assert_array_equal(only(alone), only(whole)[:, :, -1:])


def residual_block():
    model = Model()
    x = model.input("x", ["batch", 5, 20, 18])
    stem = model.Relu(model.Conv(x, normal(24, 5, 3, 3, scale=0.2), normal(24), pads=[1, 1, 1, 1]))
    spread = model.Clip(
        model.Conv(stem, normal(24, 1, 3, 3, scale=0.3), group=24, pads=[1, 1, 1, 1]), 0.0, 6.0
    )
    joined = model.Relu(model.Add(model.Conv(spread, normal(24, 24, 1, 1, scale=0.2)), stem))
    shifted = model.Tanh(model.Add(model.Conv(joined, normal(8, 24, 1, 1, scale=0.2)), normal(8, 1, 18)))
    pooled = model.MaxPool(model.Concat(joined, shifted, axis=1), kernel_shape=[2, 2], strides=[2, 2])
    return model.build(model.Softmax(model.Mul(pooled, model.GlobalAveragePool(pooled)), axis=1), joined)


@pytest.mark.parametrize("precision", [{}, FP16, BF16, BF16 | {"scope": "network"}])
@pytest.mark.parametrize(
    ("model", "feed"), [(encoder(), tokens(40, 9)), (residual_block(), {"x": normal(2, 5, 20, 18)})]
)
def test_fused_steps_give_the_bits_that_separate_ones_do(product_isa, precision, model, feed):
    network = optimize(model, Options(**precision, max_error=1.0, **ON_ACC))
    assert (network.summary.partitions, network.layers[0].backend) == (1, "CpuAcc")
    fused = network.run(feed)
    for name, separate in network.execute(feed, profile=True).outputs.items():
        np.testing.assert_array_equal(fused[name], separate)
    assert distance(fused, onnx_runtime(model, feed)) < (0.03 if precision else 1e-5)


def test_an_absorbed_layer_names_the_kernel_that_ran_it(isa):
    network = optimize(mlp(), Options(**BF16))
    assert ops(network) == [
        "ConvertFp32ToBf16",
        "FullyConnected",
        "Relu",
        "ConvertFp32ToBf16",
        "FullyConnected",
    ]
    assert {layer.kernel for layer in network.layers} == {f"fully_connected_bf16_{isa}"}


def test_concurrent_calls_give_the_single_threaded_answers():
    model = encoder(width=64)
    feeds = [tokens(length, 3) for length in range(4, 100, 3)]
    alone = optimize(model, Options(**FP16), threads=1)
    shared = optimize(model, Options(**FP16), threads=3)
    with ThreadPoolExecutor(6) as pool:
        for feed, outputs in zip(feeds * 3, pool.map(shared.run, feeds * 3), strict=True):
            np.testing.assert_array_equal(only(outputs), only(alone.run(feed)))


def test_large_outputs_are_the_callers_own_even_when_they_are_views_of_one_tensor():
    model, x = Model(), normal(1100, 1000)
    negated = model.Neg(model.input("x", [None, 1000]))
    network = optimize(model.build(negated, model.Reshape(negated, [-1])), literal(**ON_ACC), [x[:1]])
    whole, flat = network.run({"x": x}).values()
    network.run({"x": x + 1})
    np.testing.assert_array_equal(whole, -x)
    whole[:] = 0
    np.testing.assert_array_equal(flat, -x.ravel())


def test_an_empty_batch_runs():
    feed = {name: np.zeros((0, 5), np.int64) for name in ("input_ids", "attention_mask")}
    assert only(optimize(encoder(), Options(**FP16)).run(feed)).shape == (0, 5, 32)


def test_inputs_may_be_strided_unaligned_and_read_only():
    network, x = optimize(mlp(), Options(**ON_ACC)), normal(6, 32)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    for awkward in (np.asfortranarray(x), unaligned, x.astype(">f4")):
        np.testing.assert_array_equal(only(network.run({"x": awkward})), only(network.run({"x": x})))


BIG = np.iinfo(np.int64).max


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "complaint"),
    [
        ("Gather", [normal(4, 2), [4]], {}, "index 4 is outside an axis of size 4"),
        ("Gather", [normal(4, 2), [-BIG - 1]], {}, "outside an axis"),
        ("GatherND", [normal(4, 2), [[0, 2]]], {}, "index 2 is outside"),
        ("GatherElements", [normal(4, 2), [[0, 0, 0]]], {}, "do not suit"),
        ("Add", [normal(2), normal(3)], {}, r"\[2\] and \[3\] do not broadcast"),
        ("Div", [[1], [0]], {}, "divided by zero"),
        ("MatMul", [normal(2, 2, 3), normal(2, 4, 2)], {}, "cannot be multiplied"),
        ("MatMul", [normal(2, 3), normal(4, 2)], {}, "does not suit weights"),
        ("Reshape", [normal(6), [4, -1]], {}, "cannot be reshaped"),
        ("Reshape", [normal(6), [BIG, BIG]], {}, "too large"),
        ("Concat", [normal(2, 3), normal(2, 4)], {"axis": 0}, "cannot be joined"),
        ("Expand", [normal(1), [-3]], {}, "negative dimension"),
        ("Tile", [normal(2), [BIG]], {}, "too large"),
        ("Range", [-BIG, BIG, 1], {}, "too long"),
        ("Range", [0, 5, 0], {}, "step is zero"),
        ("Slice", [normal(4), [0], [4], [0], [0]], {}, "step is zero"),
        ("Squeeze", [normal(2), [0]], {}, "is not 1"),
        ("Unsqueeze", [normal(2), [0, 0]], {}, "repeat"),
        ("ConstantOfShape", [[2**20, 2**20]], {}, "over its limit"),
        ("MaxPool", [normal(1, 1, 2, 2)], {"kernel_shape": [3, 3]}, "smaller than the kernel"),
    ],
)
def test_data_that_does_not_suit_a_layer_is_refused_by_name(op, inputs, attributes, complaint):
    model = Model()
    network = optimize(
        model.build(getattr(model, op)(*map(model.given, inputs), name="it", **attributes)), literal(**ON_ACC)
    )
    with pytest.raises((engine.InvalidInput, engine.TooLarge), match=f'layer "it": .*{complaint}'):
        network.run(model.feed)


@pytest.mark.parametrize(
    ("mode", "pads"),
    [
        ("reflect", [0, -2, 1, 3]),
        ("edge", [-1, 2, 2, -3]),
        ("constant", [-5, 0, 6, 1]),
        ("constant", [0, 9, 0, -8]),
    ],
)
def test_a_pad_that_crops_agrees_with_onnx_runtime(mode, pads):
    model = Model()
    proto = model.build(model.Pad(model.given(normal(3, 7)), model.given(pads), mode=mode))
    network = optimize(proto, Options(backends=["CpuAcc"]), [model.feed])
    np.testing.assert_array_equal(only(network.run(model.feed)), only(onnx_runtime(proto, model.feed)))


def test_random_numbers_are_fresh_and_have_the_mean_and_scale_asked_for():
    model = Model()
    proto = model.build(model.RandomNormalLike(model.given(normal(300, 300)), mean=3.0, scale=2.0))
    network = optimize(proto, Options(backends=["CpuAcc"]), [model.feed])
    first, second = (only(network.run(model.feed)) for _ in range(2))
    assert abs(first.mean() - 3) < 0.1 and abs(first.std() - 2) < 0.1
    assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.05
