"""Samples, the accuracy report, the search, and the float32 rerun."""

import math

import numpy as np
import pytest

import engine
import engine.passes.gelu
from engine import Options, optimize
from engine.accuracy.search import search
from engine.runtime.plan import Plan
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


def cancelling():
    """Five products. The third subtracts nearly equal numbers, which magnifies whatever is rounded in it."""
    model = Model()
    x = model.input("x", ["rows", 16])
    for index in range(2):
        x = model.MatMul(x, weights(16, 16, index), name=f"fc{index}")
    large = weights(16, 16, 7) * 200
    x = model.MatMul(
        model.Concat(x, x, axis=1), np.concatenate([large + weights(16, 16, 8), -large]), name="touchy"
    )
    for index in range(2, 4):
        x = model.MatMul(x, weights(16, 16, index), name=f"fc{index}")
    return model.build(x)


@pytest.mark.parametrize("precision", [FP16, BF16, {"hybrid_int8": True}])
def test_the_search_raises_the_one_harmful_layer_and_says_what_it_cost(precision):
    model, feed = cancelling(), {"x": normal(8, 16)}
    network = optimize(model, Options(**precision), [feed])
    [raised] = network.accuracy.raised
    assert raised.name == "touchy"
    assert raised.cost > network.accuracy.max_error
    assert f"{raised.cost:.3g}" in named(network, "touchy").reason
    assert [layer.name for layer in network.layers if layer.weight_dtype == "float32"] == ["touchy"]
    assert distance(network.run(feed), onnx_runtime(model, feed)) <= network.accuracy.max_error


def test_the_search_finds_few_culprits_among_many_in_few_trials():
    harm = {f"layer{index}": 1e-4 for index in range(1000)} | {
        "layer17": 0.5,
        "layer600": 0.02,
        "layer601": 0.008,
    }
    trials = []

    def error_of(lowered):
        trials.append(lowered)
        return math.hypot(*(harm[name] for name in lowered))

    assert search(list(harm), error_of, 0.01) == {"layer17": 0.5, "layer600": 0.02}
    assert len(trials) < 60


def test_a_rebuild_starts_from_the_layers_raised_before():
    first = optimize(cancelling(), Options(**FP16))
    again = optimize(cancelling(), Options(**FP16, max_error=10.0), raised=first.accuracy.raised)
    assert named(again, "touchy").dtype == "float32"
    assert again.accuracy.raised == first.accuracy.raised


def test_without_the_guard_the_error_is_still_told():
    network = optimize(cancelling(), literal(**BF16))
    assert network.accuracy.relative_error > 0.05
    assert any("need a max_error" in warning for warning in network.warnings)


def test_a_budget_that_our_float32_cannot_meet_serves_the_model_as_it_came():
    network = optimize(encoder(), Options(**FP16, max_error=0))
    assert network.summary.weight_bytes_by_dtype.keys() == {"float32"}
    assert network.accuracy.relative_error == 0
    assert "served as it was written" in network.warnings[-2]
    with pytest.raises(engine.BuildFailed, match="does not meet max_error of 0"):
        optimize(encoder(), Options(**FP16, max_error=0, backends=["CpuAcc"]))


def test_the_report_matches_an_independent_measurement():
    model = mlp(width=10)
    feeds = [{"x": normal(300, 10)}, {"x": normal(200, 10) + 50}, {"x": np.zeros((1, 10))}]
    network = optimize(model, Options(**BF16), feeds)
    got = [only(network.run(feed)).astype(float) for feed in feeds]
    wanted = [only(onnx_runtime(model, {"x": np.float32(feed["x"])})).astype(float) for feed in feeds]
    all_got, all_wanted = np.concatenate(got), np.concatenate(wanted)

    report = only(network.accuracy.outputs)
    assert network.accuracy.samples == "uploaded"
    assert report.overall_error == pytest.approx(distance(all_got, all_wanted), 1e-3)
    assert report.max_abs_error == pytest.approx(np.abs(all_got - all_wanted).max(), 1e-3)
    all_got, all_wanted = (scores - scores.mean(1, keepdims=True) for scores in (all_got, all_wanted))
    assert report.cosine == pytest.approx(
        np.mean(
            (all_got * all_wanted).sum(1)
            / np.linalg.norm(all_got, axis=1)
            / np.linalg.norm(all_wanted, axis=1)
        ),
        1e-8,
    )
    assert report.worst_sample == np.argmax(list(map(distance, got, wanted)))
    assert report.top1_agreement == np.mean(all_got.argmax(1) == all_wanted.argmax(1))
    assert network.accuracy.inputs["x"].shapes == [[300, 10], [200, 10], [1, 10]]
    assert network.warnings == []


def test_an_offset_that_the_scores_share_does_not_hide_their_error():
    model = Model()
    proto = model.build(model.MatMul(model.input("x", [64, 8]), 1 + weights(8, 20) * 1e-3))
    unguarded = optimize(proto, literal(**BF16))
    assert only(unguarded.accuracy.outputs).overall_error < 0.01 < 0.5 < unguarded.accuracy.relative_error
    assert any("top choice" in warning for warning in unguarded.warnings)
    assert optimize(proto, Options(**BF16)).accuracy.top1_agreement == 1
    assert only(optimize(encoder(), Options(**BF16)).accuracy.outputs).top1_agreement is None


def test_synthetic_samples_respect_tables_and_bring_a_warning():
    network = optimize(encoder(), Options(**FP16))
    assert network.accuracy.samples == "synthetic"
    assert 50 < network.accuracy.inputs["input_ids"].max < 100
    assert (network.accuracy.inputs["attention_mask"].min, network.accuracy.inputs["attention_mask"].max) == (
        0,
        1,
    )
    assert "synthetic" in network.warnings[0]


def test_a_model_that_no_guess_suits_is_lowered_only_without_the_guard():
    model = Model()
    proto = model.build(model.Reshape(model.input("x", ["n"]), [7, 11]))
    with pytest.raises(engine.InvalidInput, match="no request could be made up"):
        optimize(proto, Options(**FP16))
    network = optimize(proto, literal(**FP16))
    assert (network.accuracy.samples, network.accuracy.relative_error) == ("none", None)
    assert "Upload samples" in network.warnings[0]
    assert only(network.run({"x": np.ones(77)})).shape == (7, 11)


@pytest.mark.parametrize("sample", [np.full((1, 32), np.nan), np.zeros((0, 32))])
def test_samples_that_leave_nothing_to_compare_measure_nothing(sample):
    with pytest.raises(engine.InvalidInput, match="nothing to compare"):
        optimize(mlp(depth=1), Options(**FP16), [sample])
    network = optimize(mlp(depth=1), Options(), [sample])
    assert network.accuracy.relative_error is None
    assert "not measured" in network.warnings[0]


def test_an_open_width_is_read_from_the_first_weights():
    model = Model()
    network = optimize(model.build(model.MatMul(model.input("x", None), weights(37, 2))))
    assert network.accuracy.inputs["x"].shapes == [[2, 37]]


def test_a_rerun_that_overflows_too_says_so():
    model = Model()
    result = optimize(model.build(model.Cast(model.input("x", [1]), to=10)), Options(**FP16)).execute(
        {"x": [1e6]}
    )
    assert "still overflows" in result.warnings[1]


def test_a_random_output_of_a_branch_that_runs_as_written_is_not_judged():
    model, branch = Model(), Model(prefix="branch/")
    x = model.MatMul(model.input("x", [2, 8]), weights(8, 8), name="fc")
    body = branch.graph(branch.Cast(branch.Cast(branch.RandomNormalLike(x), to=8), to=1))  # By way of text.
    noisy = model.If(model.input("flag", [], bool), then_branch=body, else_branch=body, name="noisy")
    network = optimize(model.build(x, noisy), Options(**FP16))
    assert list(network.accuracy.outputs) == ["fc.out"]
    assert named(network, "fc").dtype == "float16"
    assert 'output "noisy.out" is random' in " ".join(network.warnings)


@pytest.mark.parametrize(
    ("sample", "complaint"),
    [
        ({"x": np.ones((2, 5))}, r"sample 1: input \"x\" has shape \[2, 5\]"),
        ({"y": 1}, 'sample 1: unknown input "y"'),
    ],
)
def test_a_bad_sample_is_named(sample, complaint):
    with pytest.raises(engine.InvalidInput, match=complaint):
        optimize(mlp(), Options(), [np.ones((1, 32)), sample])


def squashed():
    """An infinity inside gives a finite, wrong answer."""
    model = Model()
    grown = model.MatMul(model.input("x", ["rows", 8]), np.eye(8, dtype=np.float32) * 100, name="grow")
    return model.build(model.Sigmoid(model.Div(grown, 40_000.0)))


def test_a_tensor_near_the_limit_keeps_its_producer_and_readers_in_float32():
    network = optimize(squashed(), Options(**FP16), [np.full((1, 8), 400)])
    assert [layer.op for layer in network.layers if layer.dtype == "float16"] == [
        "Sigmoid",
        "ConvertFp16ToFp32",
    ]
    assert "reaches 4e+04" in named(network, "grow").reason


@pytest.mark.parametrize(
    ("placement", "size", "layer"),
    [
        ({"backends": ["CpuAcc"]}, 700, "grow"),
        ({"backends": ["CpuRef"]}, 700, "grow"),
        ({"backends": ["CpuAcc"], "scope": "matmul"}, 70_000, "grow"),
        (
            {"backends": ["CpuAcc"], "pin_backends": {"ConvertFp32ToFp16": "CpuOrt"}},
            70_000,
            "x/ConvertFp32ToFp16",
        ),
    ],
)
def test_an_overflow_at_run_time_is_answered_in_float32(placement, size, layer, tmp_path):
    model = squashed()
    optimize(model, Options(**FP16, **placement), [normal(4, 8)]).save(tmp_path)
    network, feed = engine.load(tmp_path), {"x": np.full((2, 8), size, np.float32)}
    resting = network.memory_bytes

    result = network.execute(feed)
    assert distance(result.outputs, onnx_runtime(model, feed)) < 1e-6
    assert f'layer "{layer}"' in result.warnings[0]
    assert {ran.dtype for ran in result.layers} == {"float32"}
    assert network.memory_bytes > resting

    network.release_float32()
    calm = network.execute({"x": normal(2, 8)})
    assert (calm.warnings, calm.layers, network.memory_bytes) == ([], network.layers, resting)
    assert network.execute(feed, rerun=False).overflowed


def test_without_the_guard_an_overflow_is_only_reported():
    result = optimize(squashed(), literal(**FP16)).execute({"x": np.full((1, 8), 700)})
    assert only(result.outputs).max() == 1
    assert "may be wrong" in result.warnings[0]


@pytest.mark.parametrize(
    "ending",
    [
        lambda model, x: x,
        lambda model, x: model.MatMul(x, np.eye(8, dtype=np.float32)),
        lambda model, x: model.MatMul(weights(2, 2), x),
    ],
    ids=["itself", "as a product's data", "as a product's weights"],
)
def test_a_nan_that_no_overflow_made_is_also_answered_in_float32(ending):
    model = Model()
    same = np.eye(8, dtype=np.float32)
    x = model.MatMul(model.input("x", [2, 8]), same)
    proto, feed = model.build(ending(model, model.Div(x, model.MatMul(x, 2 * same)))), {"x": normal(2, 8)}
    feed["x"][1, 5] = 1e-9
    result = optimize(proto, Options(**FP16, max_error=1.0)).execute(feed)
    assert "not finite in lowered precision" in result.warnings[0]
    assert distance(result.outputs, onnx_runtime(proto, feed)) < 1e-5


def test_a_layer_that_cpu_ref_gets_wrong_moves_and_the_rest_stays_lowered():
    model = Model()
    x = model.Conv(model.given(normal(1, 2, 10, 10)), normal(4, 2, 1, 1), name="conv")
    proto = model.build(model.Resize(x, "", np.float32([1, 1, 0.7, 0.7]), name="resize"))
    network = optimize(proto, Options(**FP16, backends=["CpuRef", "CpuOrt"]))
    assert (named(network, "conv").backend, named(network, "conv").dtype) == ("CpuRef", "float16")
    assert "differed from ONNX Runtime" in named(network, "resize").reason
    assert distance(network.run(model.feed), onnx_runtime(proto, model.feed)) < 0.01


def test_a_faulty_layer_is_looked_for_on_the_smallest_sample(monkeypatch):
    model = Model()
    proto = model.build(model.Resize(model.input("x", [1, 2, None, 10]), "", np.float32([1, 1, 0.7, 0.7])))
    watched, run = set(), Plan.run

    def noting(plan, feed, state, *rest):
        watched.update([feed["x"].shape[2]] * bool(state.observer))
        return run(plan, feed, state, *rest)

    monkeypatch.setattr(Plan, "run", noting)
    optimize(proto, Options(backends=["CpuRef", "CpuOrt"]), [normal(1, 2, 1000, 10), normal(1, 2, 10, 10)])
    assert watched == {10}


def test_an_infinite_input_is_not_an_overflow():
    assert not optimize(squashed(), Options(**FP16)).execute({"x": np.full((1, 8), np.inf)}).overflowed


def test_if_the_float32_network_cannot_load_the_overflowed_answer_is_withheld(tmp_path):
    optimize(squashed(), Options(**FP16)).save(tmp_path)
    (tmp_path / "graph.bin").write_bytes(b"gone")
    with pytest.raises(engine.DamagedNetwork, match="float32 network did not load"):
        engine.load(tmp_path).run({"x": np.full((1, 8), 700)})


def test_a_rewrite_that_changes_the_answer_is_abandoned(monkeypatch):
    monkeypatch.setitem(engine.passes.gelu._CURVES, "Erf", ("none", [0, 0.1]))
    model = Model()
    x = model.given(normal(4, 8))
    proto = model.build(model.Mul(model.Mul(x, model.Add(model.Erf(model.Mul(x, 0.1)), 1.0)), 0.5))
    network = optimize(proto, Options(**FP16))
    assert distance(network.run(model.feed), onnx_runtime(proto, model.feed)) < 1e-6
    assert any("served as it was written" in warning for warning in network.warnings)
