"""The Attention of `reduce_fp32_to_int8`, against float32."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import engine
from engine import Options, optimize
from engine.backends.cpu_acc.kernels import choose_for_int16_attention
from engine.control import Run
from tests.engine.models import (
    BF16,
    FP16,
    Model,
    distance,
    encoder,
    literal,
    named,
    normal,
    only,
    onnx_runtime,
    tokens,
)

INT8 = {"reduce_fp32_to_int8": True, "backends": ["CpuAcc"]}
LOWEST = np.finfo(np.float32).min

pytestmark = pytest.mark.skipif(not choose_for_int16_attention(), reason="only x86 has int16 attention")


def attention(*, masked=True, zeroes_nan=False):
    """Of any sizes, with the keys as [batch, head, key, depth]."""
    model = Model()
    query, key, value = (model.input(name, [None] * 4) for name in ("query", "key", "value"))
    scores = model.Mul(model.MatMul(query, model.Transpose(key, perm=[0, 1, 3, 2])), 0.25)
    weights = model.Softmax(model.Add(scores, model.input("mask", [None] * 4)) if masked else scores, axis=-1)
    if zeroes_nan:
        weights = model.Where(model.IsNaN(weights), 0.0, weights)
    return model.build(model.MatMul(weights, value))


SOURCE = attention()


def built(source=SOURCE, threads=2, **options):
    network = optimize(source, literal(**INT8 | options), threads=threads)
    assert kernels(network)[0].startswith("attention_int16_")
    return network


def kernels(network):
    return [layer.kernel for layer in network.layers if layer.op == "Attention"]


def operands(queries, keys, depth=32, width=32, seed=0):
    return {
        "query": normal(2, 2, queries, depth, seed=seed),
        "key": normal(2, 2, keys, depth, seed=seed + 1),
        "value": normal(2, 2, keys, width, seed=seed + 2),
        "mask": np.zeros((2, 1, 1, keys), np.float32),
    }


def mask_of(kind, queries, keys):
    query, key = np.arange(queries)[:, None], np.arange(keys)
    mask = {
        "open": 0 * key,
        "causal": np.where(key <= query + max(keys - queries, 0), 0, -np.inf),
        "padded": np.where(key < np.reshape([keys // 3, keys], (2, 1, 1, 1)), 0, LOWEST),
        "padded on the left": np.where(key >= keys // 2, 0, -10000),
        "a window with a bias": np.where(abs(query - key) < 9, normal(queries, keys), LOWEST),
    }[kind]
    return np.array(mask, np.float32, ndmin=4)


def test_it_is_within_a_thousandth_of_float32(product_isa):
    network = built()

    @settings(max_examples=40)
    @given(
        st.integers(1, 110),
        st.integers(1, 70) | st.integers(505, 530) | st.just(1100),
        st.integers(1, 80),
        st.integers(1, 80),
        st.sampled_from(["open", "causal", "padded", "padded on the left", "a window with a bias"]),
    )
    def check(queries, keys, depth, width, kind):
        feed = operands(queries, keys, depth, width) | {"mask": mask_of(kind, queries, keys)}
        assert distance(network.run(feed), onnx_runtime(SOURCE, feed)) < 1e-3

    check()


@pytest.mark.parametrize(("half", "limit"), [(FP16, 2e-3), (BF16 | {"scope": "network"}, 2e-2)])
def test_it_reads_and_writes_16_bits(product_isa, half, limit):
    source, feed = attention(masked=False), operands(53, 41, 20, 37)
    del feed["mask"]
    network = built(source, **half)
    assert {layer.dtype for layer in network.layers if layer.op == "Attention"} == {Options(**half).target}
    assert distance(network.run(feed), onnx_runtime(source, feed)) < limit


@pytest.mark.parametrize(("depth", "keys"), [(1, 1), (2, 15), (64, 16), (127, 512), (1024, 1500)])
def test_the_largest_sums_do_not_overflow(product_isa, depth, keys):
    """Every element has the most steps. The last key, of the other sign, weighs next to nothing."""
    signs = np.float32([1] * keys + [-1]).reshape(1, 1, -1, 1)
    feed = {"query": np.full((1, 1, 3, depth), 40 / depth, np.float32), "key": signs.repeat(depth, 3)}
    feed |= {"value": signs * 7, "mask": np.zeros((1, 1, 1, 1), np.float32)}
    assert_allclose(only(built().run(feed)), 7, rtol=1e-3)


@pytest.mark.parametrize("size", [1e-20, 1e-6, 1e6, 1e20])
def test_steps_follow_the_size_of_each_row(product_isa, size):
    feed = operands(20, 40)
    feed["query"] *= np.float32(size)
    feed["key"] /= np.float32(size)
    feed["value"] *= np.float32(size)
    feed["value"][:, :, 0] = 0
    feed["value"][:, :, -1] *= 1e6  # Only the last query sees it.
    feed["mask"] = mask_of("causal", 20, 40)
    found, exact = only(built().run(feed)), only(onnx_runtime(SOURCE, feed))
    assert distance(found[:, :, :-1], exact[:, :, :-1]) < 1e-3


def test_a_long_texts_small_weights_survive_beside_one_large(product_isa):
    """Each is under half a step of the first key's, and together they are a tenth of the whole."""
    feed = operands(1, 8192)
    feed["query"][:] = 0
    feed["value"][:] = 1
    feed["mask"][..., 0] = np.log(70000)
    assert_allclose(only(built().run(feed)), 1, rtol=0.01)


@pytest.mark.parametrize(("queries", "keys"), [(1, 37), (8, 8), (29, 5), (113, 100), (20, 700)])
def test_an_answer_depends_on_no_neighbour_hidden_key_or_thread(product_isa, queries, keys):
    feed = operands(queries, keys, 24, 40) | {"mask": normal(2, 1, 1, keys)}
    expected, network = only(built(threads=5).run(feed))[1:, :, -1:], built(threads=1)
    for before, after in [(0, 0), (0, 21), *[(13, 2)] * (keys < 490)]:
        rows = [(0, 0), (0, 0), (before, after), (0, 0)]
        alone = {name: np.pad(feed[name][1:], rows, constant_values=1e9) for name in ("key", "value")}
        alone["mask"] = np.pad(feed["mask"][1:], [(0, 0), *rows[:3]], constant_values=LOWEST)
        assert_array_equal(only(network.run(alone | {"query": feed["query"][1:, :, -1:]})), expected)


def test_a_text_gets_the_same_bits_alone_padded_and_packed(product_isa):
    network, batch = built(encoder()), tokens(70, 9, 33)
    texts = [
        {name: array[row : row + 1, :length] for name, array in batch.items()}
        for row, length in enumerate(batch["attention_mask"].sum(axis=1))
    ]
    for text, padded, packed in zip(
        texts, only(network.run(batch)), network._plan.run_each(texts, Run()), strict=True
    ):
        alone = only(network.run(text))
        assert_array_equal(only(packed), alone)
        assert_array_equal(padded[: alone.shape[1]], alone[0])


@pytest.mark.parametrize("zeroes_nan", [False, True])
@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("name", ["query", "key", "value"])
def test_what_is_not_finite_spoils_the_rows_that_meet_it_and_no_others(product_isa, name, poison, zeroes_nan):
    network, feed = built(attention(zeroes_nan=zeroes_nan)), operands(9, 21)
    expected = only(network.run(feed))
    feed[name][1, 0, 4, 17] = poison
    expected[1, 0, 4 if name == "query" else slice(None)] = np.nan
    assert_array_equal(only(network.run(feed)), expected)


@pytest.mark.parametrize("zeroes_nan", [False, True])
def test_rows_with_nothing_to_see_are_as_in_float32(product_isa, zeroes_nan):
    source, feed = attention(zeroes_nan=zeroes_nan), operands(4, 9)
    feed["mask"] = np.float32([0, -np.inf, LOWEST, 0]).reshape(1, 1, 4, 1)
    network = built(source)
    assert_allclose(only(network.run(feed)), only(onnx_runtime(source, feed)), atol=2e-3)
    assert_array_equal(only(network.run(operands(4, 0))), np.zeros((2, 2, 4, 32)))


def test_the_guard_raises_it_where_scores_need_more_digits():
    """All keys share one huge column, which takes their steps and cancels in the softmax."""
    plain, hard = operands(16, 16), operands(16, 16)
    hard["key"][..., 0] = 30000
    kept, raised = (optimize(SOURCE, Options(**INT8, max_error=0.02), [feed]) for feed in (plain, hard))
    assert kernels(kept)[0].startswith("attention_int16_")
    assert distance(kept.run(hard), onnx_runtime(SOURCE, hard)) > 0.02
    [record] = raised.accuracy.raised
    assert record.dtype == "float32" and "lowering it alone" in named(raised, record.name).reason
    again = optimize(SOURCE, Options(**INT8, max_error=0.02), [plain], raised=[record])
    for network in (raised, again):
        assert kernels(network)[0].startswith("attention_fp32_")
        assert distance(network.run(hard), onnx_runtime(SOURCE, hard)) < 0.02


@pytest.mark.parametrize(
    ("options", "edition"),
    [
        (INT8 | {"keep_fp32": ["Softmax"]}, engine.EDITION),
        ({"hybrid_int8": True}, engine.EDITION),
        (INT8, engine.FIRST_EDITION),
    ],
)
def test_it_stays_in_float32_unless_a_new_network_asks(options, edition):
    [kernel] = kernels(optimize(encoder(blocks=1), Options(**options), edition=edition))
    assert kernel.startswith("attention_fp32_")


@pytest.mark.parametrize(
    ("tokens", "has_cache", "reason"),
    [
        (15, False, "under 16 queries"),
        (None, True, "it reads a cache"),
        (16, False, None),
        (None, False, None),
    ],
)
def test_it_stays_in_float32_where_few_queries_meet_each_key(tokens, has_cache, reason):
    model = Model()
    x = model.input("x", [1, tokens, 2, 8])
    query, key, value = (
        model.Transpose(model.Tanh(model.Mul(x, by)), perm=[0, 2, 1, 3]) for by in (1.0, 2.0, 3.0)
    )
    if has_cache:
        key, value = (model.Concat(model.given(normal(1, 2, 5, 8)), new, axis=2) for new in (key, value))
    weights = model.Softmax(model.MatMul(query, model.Transpose(key, perm=[0, 1, 3, 2])), axis=-1)
    network = optimize(model.build(model.MatMul(weights, value)), literal(**INT8))
    [layer] = [layer for layer in network.layers if layer.op == "Attention"]
    assert layer.kernel.startswith("attention_fp32_" if reason else "attention_int16_")
    assert reason in layer.reason if reason else layer.reason is None


def test_an_infinity_that_float32_survives_is_run_again():
    feed = operands(9, 21)
    network = optimize(SOURCE, Options(**INT8), [feed])
    feed["query"][..., 0], feed["key"][0, 0, 3, 0] = 1, -np.inf
    result = network.execute(feed)
    assert result.overflowed and kernels(result)[0].startswith("attention_fp32_")
    assert distance(result.outputs, onnx_runtime(SOURCE, feed)) < 1e-6


@pytest.mark.parametrize("backend", ["CpuOrt", "CpuRef"])
def test_other_backends_multiply_floats_and_say_so(backend):
    feed = operands(9, 21)
    network = optimize(SOURCE, Options(**INT8 | {"backends": [backend]}), [feed])
    [layer] = network.layers
    assert layer.reason == f"{backend}: it has no int16 products, so it multiplies floats"
    assert distance(network.run(feed), onnx_runtime(SOURCE, feed)) < 1e-6


@pytest.mark.parametrize("half", [{}, FP16])
def test_it_is_saved_whole_and_exported_in_floats(tmp_path, half):
    network, feed = built(**half), operands(9, 21)
    network.save(tmp_path / "saved")
    assert_array_equal(only(engine.load(tmp_path / "saved").run(feed)), only(network.run(feed)))
    network.export_onnx(tmp_path / "model.onnx")
    assert distance(onnx_runtime(tmp_path / "model.onnx", feed), network.run(feed)) < 2e-3
