"""Budgets in the task's terms, mixtures of precisions, and samples that the search does not see."""

import numpy as np
import pytest

import engine
from engine import Options, RaisedLayer, optimize
from engine.pipeline import verification
from engine.runtime.plan import Plan
from tests.engine.models import (
    BF16,
    FP16,
    Model,
    distance,
    mlp,
    named,
    normal,
    only,
    onnx_runtime,
    weights,
)

INT8 = {"hybrid_int8": True}
FEED = {"x": normal(200, 32)}


def widths(*sizes):
    """Products that cost about the same error in int8, and whose weights differ in size."""
    model = Model()
    x = model.input("x", ["rows", 32])
    for index, (depth, columns) in enumerate(zip((32, *sizes), sizes, strict=False)):
        x = model.MatMul(x, weights(depth, columns, index), name=f"fc{index}")
    return model.build(model.Identity(x, name="embedding"))


def weight_dtypes(network):
    return [layer.weight_dtype for layer in network.layers if layer.op == "FullyConnected"]


def cosine(got, wanted):
    return np.mean((got * wanted).sum(1) / np.linalg.norm(got, axis=1) / np.linalg.norm(wanted, axis=1))


@pytest.mark.parametrize(("half", "dtype"), [(FP16, "float16"), (BF16, "bfloat16"), ({}, "float32")])
def test_the_largest_weights_stay_in_int8_and_the_others_take_one_step(half, dtype):
    model = widths(32, 32, 256, 256, 32, 32)
    network = optimize(model, Options(**INT8, **half, max_error=0.016), [FEED])
    assert weight_dtypes(network) == [dtype, dtype, "int8", "int8", "int8", dtype]
    assert {raised.dtype for raised in network.accuracy.raised} == {dtype}
    assert distance(network.run(FEED), onnx_runtime(model, FEED)) <= 0.016


def test_of_layers_with_equal_weights_the_one_that_multiplies_the_most_stays_in_int8():
    model = Model()
    x = model.MatMul(model.input("x", ["rows", 50, 32]), weights(32, 32), name="each token")
    proto = model.build(
        model.MatMul(model.ReduceMax(x, axes=[1], keepdims=0), weights(32, 32), name="pooled")
    )
    samples = [normal(8, 50, 32)]
    whole = optimize(proto, Options(**INT8), samples).accuracy.relative_error
    assert weight_dtypes(optimize(proto, Options(**INT8, max_error=0.97 * whole), samples)) == [
        "int8",
        "float32",
    ]


def three_precisions():
    model = Model()
    x = model.MatMul(model.input("x", ["rows", 32]), weights(32, 32), name="calm")
    for name, size in (("wary", 5), ("touchy", 300)):
        large = weights(32, 32, size) * size
        both = np.concatenate([large + weights(32, 32, size + 1), -large])
        x = model.MatMul(model.Concat(x, x, axis=1), both, name=name)
    return model.build(x)


def test_a_layer_goes_to_float32_only_if_16_bits_fail_too_and_a_rebuild_is_the_same():
    options = Options(**INT8, **FP16, max_error=0.02)
    first = optimize(three_precisions(), options, [FEED])
    assert weight_dtypes(first) == ["int8", "float16", "float32"]
    assert "in int8" in named(first, "wary").reason

    stored = [RaisedLayer.model_validate_json(raised.model_dump_json()) for raised in first.accuracy.raised]
    again = optimize(three_precisions(), options, [FEED], raised=stored)
    assert (again.layers, again.accuracy) == (first.layers, first.accuracy)


def test_a_record_without_a_dtype_means_float32():
    old = RaisedLayer(name="fc0", sources=["fc0"], reason="it was so", cost=None)
    assert weight_dtypes(optimize(mlp(), Options(**INT8, **FP16), raised=[old])) == ["float32", "int8"]


def test_a_budget_is_not_loosened_for_weights_that_arrive_in_int8():
    model = Model()
    steps = np.random.default_rng(0).integers(-127, 128, (32, 32), np.int8)
    proto = model.build(model.MatMul(model.input("x", ["rows", 32]), model.DequantizeLinear(steps, 0.01)))
    given = Options(**FP16, max_error=0.01)
    for options in (given, Options(**given.changed())):
        assert optimize(proto, options).accuracy.max_error == 0.01


@pytest.mark.parametrize("least", [0.9999, 0.99999])
def test_min_cosine_is_met_and_replaces_the_default_error(least):
    model = widths(*[32] * 6)
    network = optimize(model, Options(**INT8, **FP16, min_cosine=least), [FEED])
    assert least <= cosine(
        *(np.float64(only(answer)) for answer in (network.run(FEED), onnx_runtime(model, FEED)))
    )
    assert ("int8" in weight_dtypes(network)) == (least == 0.9999)
    assert "float32" not in weight_dtypes(network)
    assert (network.accuracy.max_error, network.accuracy.min_cosine) == (None, least)


def test_a_loose_cosine_allows_more_than_the_default_error():
    network = optimize(three_precisions(), Options(**FP16, min_cosine=0.9), [FEED])
    assert network.accuracy.relative_error > 0.05
    assert weight_dtypes(network) == ["float16"] * 3
    both = optimize(three_precisions(), Options(**FP16, min_cosine=0.9, max_error=0.01), [FEED])
    assert both.accuracy.relative_error <= 0.01


@pytest.mark.parametrize("least", [0.97, 1.0])
def test_min_top1_agreement_is_met(least):
    model = Model()
    x = model.MatMul(model.input("x", ["rows", 32]), weights(32, 32), name="body")
    proto = model.build(model.MatMul(x, 1 + weights(32, 20) / 10, name="head"))
    assert (
        optimize(proto, Options(**INT8, guard=False), [FEED]).accuracy.outputs["head.out"].top1_agreement
        < 0.9
    )
    network = optimize(proto, Options(**INT8, min_top1_agreement=least), [FEED])
    assert np.mean(only(network.run(FEED)).argmax(1) == only(onnx_runtime(proto, FEED)).argmax(1)) >= least
    assert network.accuracy.top1_agreement >= least
    assert least == 1 or weight_dtypes(network) == ["int8", "float32"]


@pytest.mark.parametrize("option", ["min_cosine", "min_top1_agreement"])
def test_a_budget_that_suits_no_output_is_refused_unless_the_network_is_stored(option):
    options = Options(**FP16, **{option: 0.9})
    with pytest.raises(engine.InvalidOptions, match=f"{option} cannot be measured"):
        optimize(widths(32, 1), options, [FEED])
    assert optimize(widths(32, 1), options, [FEED], edition=engine.FIRST_EDITION).accuracy.max_error == 0.01


def test_without_the_guard_a_broken_cosine_is_told():
    network = optimize(mlp(), Options(**INT8, min_cosine=0.9999999, guard=False), [FEED])
    assert "under min_cosine of 0.9999999" in network.warnings[0]


def test_a_default_error_that_is_given_beside_another_budget_is_part_of_the_id():
    assert Options(**FP16, max_error=0.01).changed() == FP16
    assert Options(**FP16, max_error=0.01, min_cosine=0.9).changed()["max_error"] == 0.01
    with pytest.raises(engine.InvalidOptions, match="min_top1_agreement"):
        Options(min_top1_agreement=99)


@pytest.mark.parametrize("samples", [[FEED], np.split(FEED["x"], 10)], ids=["one batch", "several"])
def test_a_quarter_of_enough_samples_is_kept_from_the_search(samples, monkeypatch):
    seen, start = set(), engine.accuracy.segments.Trials.__init__

    def spy(self, graph, segments, feeds):
        seen.update(row.tobytes() for feed in feeds for row in feed["x"])
        start(self, graph, segments, feeds)

    monkeypatch.setattr(engine.accuracy.segments.Trials, "__init__", spy)
    model = widths(*[32] * 6)
    network = optimize(model, Options(**INT8, **FP16, max_error=0.015), samples)
    unseen = {"x": np.stack([row for row in FEED["x"] if row.tobytes() not in seen])}
    assert network.accuracy.held_out.examples == len(unseen["x"]) == 50
    got, wanted = only(network.run(unseen)), only(onnx_runtime(model, unseen))
    assert network.accuracy.held_out.relative_error == pytest.approx(distance(got, wanted), 0.1)


def test_calibrated_int8_is_judged_on_examples_that_it_was_not_fitted_to(monkeypatch):
    fitted, calibrate = set(), verification.calibrate

    def spy(graph, feeds, compiler):
        fitted.update(row.tobytes() for feed in feeds for row in feed["x"])
        return calibrate(graph, feeds, compiler)

    monkeypatch.setattr(verification, "calibrate", spy)
    model, samples = widths(*[128] * 4), np.split(FEED["x"][:32], 32)
    network = optimize(
        model, Options(reduce_fp32_to_int8=True, **FP16, max_error=0.012, backends=["CpuRef"]), samples
    )
    errors = {
        number: distance(network.run({"x": row}), onnx_runtime(model, {"x": row}))
        for number, row in enumerate(samples)
        if row.tobytes() not in fitted
    }
    unseen = {"x": FEED["x"][list(errors)]}
    assert (len(fitted), network.accuracy.held_out.examples) == (16, 8)
    assert {"int8", "float16"} == set(weight_dtypes(network))
    error = distance(network.run(unseen), onnx_runtime(model, unseen))
    assert only(network.accuracy.outputs).overall_error == pytest.approx(error, 1e-3)
    assert error <= 0.012
    assert network.accuracy.outputs["embedding.out"].worst_sample == max(errors, key=errors.get)


def test_a_build_says_when_the_samples_were_too_few_to_keep_any_from_calibration():
    network = optimize(widths(128), Options(reduce_fp32_to_int8=True), [normal(15, 32)])
    assert "measured on the samples that it was calibrated on" in network.warnings[0]


def test_few_samples_or_rows_that_interact_are_not_divided():
    assert optimize(mlp(), Options(**FP16), [normal(8, 32)]).accuracy.held_out is None
    model = Model()
    proto = model.build(model.Softmax(model.input("x", ["rows", 32]), axis=0))
    assert optimize(proto, Options(**FP16), [FEED]).accuracy.held_out is None


def test_a_fault_that_one_row_shows_is_mended_wherever_that_row_is():
    """The large weights cancel, and meet nothing but zeros except in one row."""
    model = Model()
    x = model.MatMul(model.input("x", ["rows", 8]), np.diag(np.float32(range(1, 9))), name="calm")
    large = np.zeros((8, 8), np.float32)
    large[0] = 5000
    both = np.concatenate([large + weights(8, 8), -large])
    proto = model.build(model.MatMul(model.Concat(x, x, axis=1), both, name="touchy"))
    held_out = []
    for row in range(0, 16, 2):
        sample = normal(16, 8) * np.float32(np.arange(8) > 0)
        sample[row, 0] = 1
        network = optimize(proto, Options(**FP16), [sample])
        assert [raised.name for raised in network.accuracy.raised] == ["touchy"]
        again = optimize(proto, Options(**FP16), [sample], raised=network.accuracy.raised)
        assert again.accuracy == network.accuracy
        held_out.append(network.accuracy.held_out)
    assert 0 < held_out.count(None) < len(held_out)


def test_small_samples_run_together_and_each_keeps_its_own_error(monkeypatch):
    rows, run = [], Plan.run
    monkeypatch.setattr(
        Plan, "run", lambda plan, feed, *more: rows.append(len(feed["x"])) or run(plan, feed, *more)
    )
    model, samples = mlp(), [{"x": normal(1 + number % 2, 32, seed=number)} for number in range(40)]
    network = optimize(model, Options(**INT8), samples)
    assert {1, 19, 32, 8} <= set(rows)
    errors = [distance(network.run(feed), onnx_runtime(model, feed)) for feed in samples]
    [found] = network.accuracy.outputs.values()
    assert found.worst_sample == np.argmax(errors)
    assert min(errors) < found.overall_error < max(errors)
