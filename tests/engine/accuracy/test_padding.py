"""What an attention mask marks as padding is left out of every measure, and nothing else is."""

import numpy as np
import pytest
from onnx import ValueInfoProto

from engine import optimize
from engine.accuracy import padding
from tests.engine.accuracy.decoders import PAST, WIDTH, decoder
from tests.engine.models import (
    BF16,
    Model,
    distance,
    encoder,
    literal,
    normal,
    only,
    onnx_runtime,
    tokens,
    weights,
)


def errors(proto, feed, real):
    """By output: the error that is reported, and the one that is measured where `real` says."""
    network = optimize(proto, literal(**BF16), [feed])
    got, wanted = network.run(feed), onnx_runtime(proto, feed)
    return (
        [network.accuracy.outputs[name].overall_error for name in wanted],
        [distance(got[name][where], wanted[name][where]) for name, where in zip(wanted, real, strict=True)],
    )


def extended(*ends):
    """An encoder whose outputs are made from its last hidden state."""
    proto, model = encoder(blocks=1), Model(prefix="end/")
    outputs = [end(model, proto.graph.output[0].name) for end in ends]
    proto.graph.node.extend(model.nodes)
    proto.graph.initializer.extend(model.constants)
    proto.graph.input.extend(model.inputs)
    proto.graph.ClearField("output")
    proto.graph.output.extend(ValueInfoProto(name=name) for name in outputs)
    return proto


def test_every_measure_is_of_the_real_tokens():
    proto = extended(lambda model, x: model.MatMul(x, 1 + weights(32, 20) / 50, name="logits"))
    feed = tokens(40, 25, 3)
    network, real = optimize(proto, literal(**BF16), [feed]), feed["attention_mask"] == 1
    got, wanted = (
        np.float64(answer["logits.out"][real]) for answer in (network.run(feed), onnx_runtime(proto, feed))
    )
    report = network.accuracy.outputs["logits.out"]
    assert report.overall_error == pytest.approx(distance(got, wanted), 1e-3)
    assert report.max_abs_error == pytest.approx(np.abs(got - wanted).max(), 1e-3)
    assert report.top1_agreement == np.mean(got.argmax(1) == wanted.argmax(1)) < 1
    got, wanted = (scores - scores.mean(1, keepdims=True) for scores in (got, wanted))
    cosines = (got * wanted).sum(1) / np.linalg.norm(got, axis=1) / np.linalg.norm(wanted, axis=1)
    assert 1 - report.cosine == pytest.approx(1 - cosines.mean(), 1e-3)


def test_padding_is_found_on_any_axis_and_where_the_model_overwrites_it():
    def filled(model, x):
        return model.Where(model.Cast("attention_mask", to=9), model.ReduceMax(x, axes=[2], keepdims=0), -1e4)

    proto = extended(
        lambda model, x: model.Transpose(x, perm=[1, 0, 2]),
        lambda model, x: model.Reshape(x, [-1, 32]),
        filled,
    )
    feed = tokens(32, 9, 3)
    real = feed["attention_mask"] == 1
    reported, measured = errors(proto, feed, [real.T, real.ravel(), real])
    assert reported == pytest.approx(measured, 1e-3)


def test_an_output_that_merely_has_the_masks_shape_counts_whole():
    proto = extended(
        lambda model, x: model.Gather(x, 0, axis=1),
        lambda model, x: model.ReduceMean(x, axes=[1], keepdims=0),
        lambda model, x: model.MatMul(model.input("features", ["batch", "seq", 8]), weights(8, 8)),
    )
    reported, measured = errors(proto, tokens(32, 9, 3) | {"features": normal(3, 32, 8)}, [...] * 3)
    assert reported == pytest.approx(measured, 1e-3)


def test_a_mask_that_only_chooses_between_two_results_marks_no_padding():
    model = Model()
    x, mask = model.input("x", [2, 6, 8]), model.Unsqueeze(model.input("mask", [2, 6], bool), [2])
    proto = model.build(model.Where(mask, x, model.MatMul(x, weights(8, 8))))
    reported, measured = errors(proto, {"x": normal(2, 6, 8), "mask": normal(2, 6) > 0}, [...])
    assert reported == pytest.approx(measured, 1e-3)


@pytest.mark.parametrize("past", [0, 5])
def test_a_decoders_logits_and_cache_leave_their_padding_out(past):
    mask = np.ones((2, past + 6), np.int64)
    mask[0, -3:] = mask[1, : past // 2] = 0
    feed = {"input_ids": np.arange(12).reshape(2, 6), "position_ids": np.tile(past + np.arange(6), (2, 1))}
    feed |= {"attention_mask": mask} | {
        name: np.where(mask[:, None, :past, None], normal(2, 1, past, WIDTH), 100) for name in PAST
    }
    real = mask == 1
    reported, measured = errors(decoder(), feed, [real[:, past:], real[:, None], real[:, None]])
    assert reported == pytest.approx(measured, 1e-3)


def test_the_sources_mask_says_nothing_of_a_target_of_the_same_length():
    feed = {"input_ids": np.arange(12).reshape(2, 6), "position_ids": np.tile(np.arange(6), (2, 1))}
    feed |= dict.fromkeys(PAST, normal(2, 1, 0, WIDTH)) | {
        "attention_mask": np.ones((2, 6), np.int64),
        "encoder_attention_mask": tokens(6, 2)["attention_mask"],
        "encoder_hidden_states": normal(2, 6, WIDTH),
        "past_key_values.0.encoder.key": normal(2, 1, 6, WIDTH),
    }
    reported, measured = errors(decoder(cross=True), feed, [...] * 3)
    assert reported == pytest.approx(measured, 1e-3)


def test_what_the_first_samples_show_of_padding_serves_for_the_others(monkeypatch):
    asked, refilled = [], padding._refilled
    monkeypatch.setattr(padding, "_refilled", lambda *given: asked.append(given) or refilled(*given))
    proto, feeds = encoder(blocks=1), [tokens(length, 3) for length in range(6, 12)]
    network = optimize(proto, literal(**BF16), feeds)
    got, wanted = (
        np.concatenate([only(run(feed))[feed["attention_mask"] == 1] for feed in feeds])
        for run in (network.run, lambda feed: onnx_runtime(proto, feed))
    )
    assert only(network.accuracy.outputs).overall_error == pytest.approx(distance(got, wanted), 1e-3)
    assert len(asked) == 3
