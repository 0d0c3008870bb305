"""Kinds of fault that would give a wrong value or a wrong label with no error."""

import numpy as np
import pytest

import engine
import engine.onnx_io.certainty
from engine import Options, optimize
from tests.engine.models import (
    BF16,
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
    weights,
)

HYBRID = {"hybrid_int8": True}
ON_ORT = {"backends": ["CpuOrt"]}


def fourth_moment(model, x):
    centred = model.Sub(x, model.ReduceMean(x, axes=[-1]))
    spread = model.Sqrt(model.Add(model.ReduceMean(model.Pow(centred, 4.0), axes=[-1]), 1e-5))
    return model.Add(model.Mul(model.Div(centred, spread), normal(8)), normal(8, seed=1))


def cubic_rms(model, x):
    spread = model.Sqrt(model.Add(model.ReduceMean(model.Pow(x, 4.0), axes=[-1]), 1e-5))
    return model.Mul(model.Div(x, spread), normal(8))


@pytest.mark.parametrize("options", [{}, ON_ORT, ON_ORT | {"guard": False}])
@pytest.mark.parametrize("lookalike", [fourth_moment, cubic_rms])
def test_a_lookalike_of_a_norm_is_answered_as_it_is_written(lookalike, options):
    model = Model()
    proto = model.build(lookalike(model, model.MatMul(model.input("x", ["n", 8]), normal(8, 8))))
    network, feed = optimize(proto, Options(**options)), {"x": normal(3, 8)}
    assert distance(network.run(feed), onnx_runtime(proto, feed)) < 1e-5
    assert network.accuracy.relative_error < 1e-5


def test_a_sample_of_zeros_does_not_vouch_for_a_lookalike():
    model = Model()
    proto = model.build(fourth_moment(model, model.input("x", ["n", 8])))
    network, feed = optimize(proto, Options(**ON_ORT), [np.zeros((1, 8))]), {"x": normal(3, 8)}
    assert distance(network.run(feed), onnx_runtime(proto, feed)) < 1e-5


def test_onnx_runtime_keeps_its_optimizations_only_where_they_agree(tmp_path):
    model = Model()
    between = model.MatMul(model.Relu(model.input("x", ["n", 8]), name="harmless"), normal(8, 8), name="fc")
    proto = model.build(fourth_moment(model, between))
    optimize(proto, Options(**ON_ORT, pin_backends={"fc": "CpuRef"})).save(tmp_path)
    network, feed = engine.load(tmp_path), {"x": normal(3, 8)}
    assert named(network, "harmless").reason is None
    assert "optimizations are off here, since they changed a sample's result" in network.layers[-1].reason
    assert distance(network.run(feed), onnx_runtime(proto, feed)) < 1e-5


def test_a_lookalike_in_a_branch_that_no_sample_enters_is_answered_as_it_is_written():
    model, taken, spared = Model(), Model(prefix="a"), Model(prefix="b")
    x = model.input("x", ["n", 8])
    branches = {
        "then_branch": taken.graph(taken.Relu(x)),
        "else_branch": spared.graph(fourth_moment(spared, x)),
    }
    proto = model.build(model.If(model.input("flag", [], bool), **branches))
    network = optimize(proto, Options(**ON_ORT), [{"x": normal(3, 8), "flag": True}])
    feed = {"x": normal(3, 8), "flag": np.array(False)}
    assert distance(network.run(feed), onnx_runtime(proto, feed)) < 1e-5


RESIZINGS = {
    "Resize by 0.7": lambda model, x: model.Resize(x, "", np.float32([1, 1, 0.7, 0.9]), mode="linear"),
    "ConvTranspose with SAME": lambda model, x: model.ConvTranspose(
        x, normal(4, 4, 1, 1), strides=[3, 3], auto_pad="SAME_UPPER"
    ),
    "ConvTranspose with SAME and output_padding": lambda model, x: model.ConvTranspose(
        x, normal(4, 4, 3, 3), strides=[2, 2], output_padding=[1, 1], auto_pad="SAME_LOWER"
    ),
    "MaxPool with ceil_mode": lambda model, x: model.MaxPool(
        x, kernel_shape=[2, 2], strides=[5, 5], ceil_mode=1
    ),
}


def reading_its_own_size(resize):
    model = Model()
    resized = resize(model, model.Conv(model.input("x", [1, 3, 10, 10]), normal(4, 3, 1, 1)))
    count = model.Cast(model.ReduceProd(model.Shape(resized)), to=1)
    return model.build(model.Add(resized, model.Expand(count, model.Shape(resized))))


@pytest.mark.parametrize("kind", RESIZINGS)
def test_a_size_that_the_run_could_contradict_is_not_folded(kind):
    proto, feed = reading_its_own_size(RESIZINGS[kind]), {"x": normal(1, 3, 10, 10)}
    network = optimize(proto)
    assert distance(network.run(feed), onnx_runtime(proto, feed)) < 1e-6
    assert not any("as it was written" in warning for warning in network.warnings)


def test_a_size_that_is_certain_is_folded():
    network = optimize(reading_its_own_size(lambda model, x: model.Resize(x, "", np.float32([1, 1, 2, 0.5]))))
    assert "Shape" not in [layer.op for layer in network.layers]


def test_a_run_that_was_cancelled_does_not_keep_a_later_build_from_folding():
    proto = reading_its_own_size(lambda model, x: x)
    network = optimize(proto, Options(backends=["CpuRef"]))
    network.execute({"x": normal(1, 3, 10, 10)}, control=(control := engine.RunControl()))
    control.cancel()
    assert "ReduceProd" not in [layer.op for layer in optimize(proto, Options(backends=["CpuAcc"])).layers]


@pytest.mark.parametrize("guard", [True, False])
def test_a_network_that_fails_on_its_samples_is_never_given_out(monkeypatch, guard):
    monkeypatch.setattr(engine.onnx_io.certainty, "_exactly_resized", lambda *_: {0, 1, 2, 3})
    proto, feed = reading_its_own_size(RESIZINGS["Resize by 0.7"]), {"x": normal(1, 3, 10, 10)}
    network = optimize(proto, Options(guard=guard))
    assert distance(network.run(feed), onnx_runtime(proto, feed)) < 1e-6
    assert "served as it was written" in network.warnings[-1]
    with pytest.raises(engine.BuildFailed, match="Add CpuOrt"):
        optimize(proto, Options(guard=guard, backends=["CpuAcc"]))


CENTRES = 40 + normal(4, 8)
FAR, NEAR = {"x": normal(16, 8)}, {"x": CENTRES + normal(4, 8, seed=3, scale=0.1)}


def distances(ending):
    """The squared distance is a small difference of large numbers, which rounding can make negative."""
    model = Model()
    x = model.input("x", ["n", 8])
    squares = model.Add(model.ReduceSumSquare(x, axes=[1]), model.MatMul(x, -2 * CENTRES.T, name="fc"))
    return model.build(ending(model, model.Sqrt(model.Add(squares, (CENTRES**2).sum(axis=1)), name="root")))


@pytest.mark.parametrize("precision", [HYBRID, BF16])
@pytest.mark.parametrize(
    "ending",
    [
        lambda model, x: x,
        lambda model, x: model.ArgMin(x, axis=1),
        lambda model, x: model.Where(model.Less(x, 1.0), 1.0, 0.0),
        lambda model, x: model.SequenceConstruct(x),
    ],
    ids=["returned", "lost in an ArgMin", "lost in a comparison", "in a sequence"],
)
def test_a_nan_that_lowering_made_is_answered_in_float32(precision, ending):
    proto = distances(ending)
    network = optimize(proto, Options(**precision), [FAR])
    assert named(network, "fc").weight_dtype != "float32"
    result = network.execute(NEAR)
    np.testing.assert_allclose(only(result.outputs), only(onnx_runtime(proto, NEAR)), atol=0.02)
    assert 'layer "root" gave a NaN' in result.warnings[0]
    assert not network.execute(FAR).overflowed


@pytest.mark.parametrize(
    "decide",
    [
        lambda model, y: model.ArgMin(model.Sub(model.Div(y, y, name="pole"), np.float32(range(8))), axis=1),
        lambda model, y: model.Greater(model.Mul(y, model.Reciprocal(y, name="pole")), 0.5),
        lambda model, y: model.Cast(
            model.ReduceSum(model.Mul(y, model.Log(model.Abs(y), name="pole"))), to=6
        ),
    ],
    ids=["0 / 0 in an ArgMin", "0 * inf in a comparison", "0 * log 0 in a Cast"],
)
def test_a_nan_from_a_value_that_was_rounded_to_zero_is_answered_in_float32(decide):
    model = Model()
    proto = model.build(decide(model, model.MatMul(model.input("x", [1, 8]), np.eye(8, dtype=np.float32))))
    plain, faint = ({"x": np.float32([[first, *[3] * 7]])} for first in (3, 1e-4))
    network = optimize(proto, Options(**HYBRID), [plain])
    result = network.execute(faint)
    np.testing.assert_array_equal(only(result.outputs), only(onnx_runtime(proto, faint)))
    assert 'layer "pole" gave a NaN' in result.warnings[0]
    assert not network.execute(plain).overflowed


def test_a_nan_that_the_model_makes_and_discards_costs_no_rerun():
    model = Model()
    y = model.MatMul(model.input("x", ["n", 8]), weights(8, 8))
    network = optimize(model.build(model.Where(model.Greater(y, 1.0), model.Sqrt(y), 1.0)), Options(**BF16))
    assert not network.execute(FAR, rerun=False).overflowed


def test_an_output_that_holds_minus_infinity_still_has_its_nan_noticed():
    mask = np.float32([0] * 7 + [-np.inf])
    model = Model()
    x = model.MatMul(model.input("x", [1, 8]), np.eye(8, dtype=np.float32))
    network = optimize(model.build(model.Add(model.Div(x, x), mask)), Options(**HYBRID), [np.ones((1, 8))])
    assert not network.execute({"x": np.ones((1, 8))}, rerun=False).overflowed
    result = network.execute({"x": [[1e-4, 1, 1, 1, 1, 1, 1, 1]]})
    np.testing.assert_array_equal(only(result.outputs), [1 + mask])
    assert result.overflowed


def test_an_index_that_lowering_made_invalid_is_answered_in_float32():
    model = Model()
    position = model.Cast(model.MatMul(model.input("x", [1, 2]), np.eye(2, dtype=np.float32)), to=7)
    proto = model.build(model.Gather(np.arange(300, dtype=np.float32), position))
    network, feed = optimize(proto, Options(**BF16), [[[1.0, 2.0]]]), {"x": [[299.9, 3]]}
    assert network.execute(feed, rerun=False).overflowed
    result = network.execute(feed)
    assert only(result.outputs).tolist() == [[299, 3]]
    assert "an index or a size was not valid" in result.warnings[0]
    with pytest.raises(engine.InvalidInput):
        network.run({"x": [[400, 3]]})


def test_an_index_that_the_caller_got_wrong_loads_no_float32_network():
    network = optimize(encoder(), Options(**FP16))
    resting = network.memory_bytes
    with pytest.raises(engine.InvalidInput):
        network.execute({"input_ids": [[100]], "attention_mask": [[1]]}, rerun=False)
    assert network.memory_bytes == resting


def lookup():
    model = Model()
    rows = model.Gather(normal(1000, 16), model.input("ids", ["n"], np.int64), name="table")
    return model.build(model.MatMul(rows, weights(16, 16)))


@pytest.mark.parametrize(
    ("options", "reason"), [(BF16, 'scope "weights" does'), (HYBRID, "only FullyConnected weights")]
)
def test_a_large_table_left_in_float32_has_a_reason_and_brings_a_warning(options, reason):
    network = optimize(lookup(), Options(**options))
    assert reason in named(network, "table").reason
    assert "only 2% of the weights were lowered" in network.warnings[-1]
    assert reason in network.warnings[-1]


def test_a_build_that_lowers_nothing_says_why():
    assert "CpuOrt: it has no float16" in optimize(mlp(), literal(**FP16, **ON_ORT)).warnings[-1]
    assert 'keep_fp32 has "*"' in optimize(mlp(), Options(**BF16, keep_fp32=["*"])).warnings[-1]
    model = Model()
    network = optimize(model.build(model.Relu(model.input("x", [4]))), Options(**HYBRID))
    assert "nothing was lowered to int8" in network.warnings[-1]


def test_a_build_that_lowers_what_was_asked_does_not_warn():
    assert optimize(lookup(), Options(**FP16), [[1, 2]]).warnings == []


def test_the_phase_of_a_spectrum_has_onnx_runtimes_sign():
    """As PyTorch exports `angle`. In the first bin the imaginary part is zero, but for rounding."""
    model = Model(17)
    signal = model.given(np.random.default_rng(0).uniform(-2, -1, (1, 200)).astype(np.float32))
    spectrum = model.STFT(signal, np.int64(5), np.hanning(21)[:20].astype(np.float32), np.int64(20))
    real, imaginary = (model.Gather(spectrum, np.int64(part), axis=3) for part in range(2))
    half_turn = model.Where(model.Greater(imaginary, 0.0), np.float32(np.pi), np.float32(-np.pi))
    angle = model.Atan(model.Div(imaginary, real))
    proto = model.build(model.Where(model.Less(real, 0.0), model.Add(angle, half_turn), angle))
    found = only(optimize(proto, samples=[model.feed]).run(model.feed))
    np.testing.assert_allclose(found, only(onnx_runtime(proto, model.feed)), atol=1e-4)
