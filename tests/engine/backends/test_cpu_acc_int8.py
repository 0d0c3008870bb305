"""CpuAcc's steps for `reduce_fp32_to_int8`, against the formats' definitions on CpuRef."""

from dataclasses import replace

import numpy as np
import pytest

import engine
from engine.backends.cpu_acc import _native
from engine.backends.cpu_acc.kernels import usable_sets
from engine.ir.formats import INT8_FILTERS
from engine.ir.formats.pairs import has_safe_pairs
from engine.passes.lower import lower
from tests.engine.models import FP16, Model, distance, encoder, literal, normal, only, onnx_runtime, tokens


def build(proto, samples, backend="CpuAcc", **options):
    return engine.optimize(proto, literal(reduce_fp32_to_int8=True, backends=[backend], **options), samples)


def assert_agrees(proto, samples, feed, share=0.3, **options):
    """A value on the edge between two steps may fall either way, so they differ by a share of int8's error."""
    ours, defined = (build(proto, samples, backend, **options) for backend in ("CpuAcc", "CpuRef"))
    assert [layer.weight_dtype for layer in ours.layers] == [layer.weight_dtype for layer in defined.layers]
    expected = defined.run(feed)
    error = distance(expected, onnx_runtime(proto, feed))
    assert distance(ours.run(feed), expected) <= share * error < share * 0.06
    return ours


def conv(model, x, channels, filters, size=3, **attributes):
    weights = normal(filters, channels, size, size, seed=len(model.nodes), scale=1 / size / channels**0.5)
    return model.Conv(x, weights, normal(filters, scale=0.1), pads=[size // 2] * 4, **attributes)


def blocks(activation="Relu", width=64):
    """A stem, a block with a shortcut, and two without. Widths that are multiples of 16 have kernels of their own."""
    model = Model()
    bounds = (-0.5, 1.5) if activation == "Clip" else ()

    def active(x):
        return getattr(model, activation)(x, *bounds)

    x = active(conv(model, model.input("x", ["n", 3, "h", "w"]), 3, 16))
    x = model.MaxPool(x, kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 1])
    inner = conv(model, active(conv(model, x, 16, 16, strides=[2, 2])), 16, width, 1)
    x = active(model.Add(inner, conv(model, x, 16, width, 1, strides=[2, 2])))
    # This residual is an output too, so it must not be written over.
    y = model.Add(conv(model, conv(model, x, width, width, 1), width, width, 1), x)
    return model.build(model.Add(conv(model, y, width, width), y), y)


IMAGES = normal(3, 3, 11, 9)
# Within the samples' range, far beyond it, nothing at all, and far weaker.
MIXED = {"x": np.concatenate([IMAGES[:2], IMAGES[2:] * 30, IMAGES[:1] * 0, IMAGES[2:], IMAGES[:1] / 30])}


def test_an_encoder_agrees(product_isa):
    network = assert_agrees(encoder(blocks=1), [tokens(9, 5)], tokens(4, 7), share=0.5)
    kernels = {layer.kernel.rsplit("_int8_")[0] for layer in network.layers if layer.weight_dtype == "int8"}
    assert kernels == {"gather", "fully_connected"}


@pytest.mark.parametrize("index", [-101, 100])
def test_a_table_checks_its_indices(index):
    with pytest.raises(engine.errors.InvalidInput, match=f"index {index} is outside"):
        build(encoder(blocks=0), None).run(tokens(2) | {"input_ids": np.array([[-100, index]])})


@pytest.mark.parametrize(
    ("shape", "filters", "attributes"),
    [
        ((3, 12, 10), (20, 3, 7, 7), {"strides": [2, 2], "pads": [3, 2, 1, 0]}),
        ((8, 7, 7), (70, 8, 1, 1), {}),
        ((5, 7, 7), (4, 5, 1, 1), {"strides": [2, 3]}),
        (
            (12, 9, 9),
            (6, 6, 3, 2),
            {"group": 2, "dilations": [2, 3], "auto_pad": "NOTSET", "pads": [2, 1, 0, 3]},
        ),
        ((16, 30), (40, 8, 5), {"group": 2, "auto_pad": "SAME_LOWER"}),
        # AMX loads sixteen windows where they lie, if they are evenly spaced and their taps are whole registers.
        ((64, 3, 21), (40, 64, 3, 3), {"pads": [1] * 4}),
        ((576, 5, 7), (33, 576, 1, 1), {}),
        ((128, 3, 45), (16, 128, 2, 3), {"strides": [1, 2], "dilations": [1, 2]}),
    ],
)
def test_a_conv_agrees(shape, filters, attributes, product_isa):
    model, images = Model(), normal(3, *shape) + 0.5
    x = model.input("x", ["n", *shape])
    proto = model.build(model.Conv(x, normal(*filters), normal(filters[0]), **attributes))
    images[1] *= 9
    network = assert_agrees(proto, [images[::2]], {"x": images}, share=0.1)
    assert network.layers[0].kernel.startswith("conv_int8_")


@pytest.mark.parametrize("shape", [(7, 7), (1, 13), (3, 25)])
@pytest.mark.parametrize("attributes", [{"pads": [1, 0, 0, 2]}, {"pads": [1] * 4, "dilations": [1, 2]}])
def test_windows_that_reach_into_the_padding_of_positive_images_agree(shape, attributes, product_isa):
    """Their zero point is zero, so a kernel may leave those taps out."""
    model, images = Model(), np.abs(normal(3, 8, *shape))
    proto = model.build(model.Conv(model.input("x", ["n", 8, *shape]), normal(80, 8, 2, 3), **attributes))
    assert_agrees(proto, [images], {"x": images}, share=0.1)


def test_bytes_that_are_handed_on_are_those_of_separate_steps(product_isa):
    network = assert_agrees(blocks(), [IMAGES], MIXED, share=0.7)
    [stage] = network._plan._stages
    assert [len(step["outputs"]) for step in stage.program["fused"]].count(2) == 2
    is_signed = network.layers[0].kernel.endswith("sdot")
    assert ("byte_max_pool" in {step["op"] for step in stage.program["fused"]}) != is_signed
    assert sum("next_low" in step["numbers"] for step in stage.program["fused"]) >= 4
    separate = network._plan.run(MIXED, engine.control.Run(observer=lambda *_: None))
    np.testing.assert_equal(network.run(MIXED), separate)


@pytest.mark.parametrize("threads", [3, 16])
def test_a_conv_gives_the_same_on_any_number_of_threads(threads):
    proto, feed = blocks(width=144), {"x": normal(2, 3, 45, 21)}
    options = literal(reduce_fp32_to_int8=True, backends=["CpuAcc"])
    alone, shared = (engine.optimize(proto, options, [feed], threads=count) for count in (1, threads))
    np.testing.assert_equal(shared.run(feed), alone.run(feed))


def test_kernels_of_two_instruction_sets_hand_each_other_bytes(monkeypatch):
    """As AMX and VNNI do, since the depth of a Conv decides between them."""
    offered = [each for each in _native.product_kernels() if each.reads_windows and each.rows.name == "uint8"]
    offered = [each for each in offered if each.format in ("hybrid", "windows") and each.isa in usable_sets()]
    expected = build(blocks(), [IMAGES])
    for kernel in offered:
        monkeypatch.setattr(
            "engine.backends.cpu_acc.int8_conv.choose_for_int8_filters",
            lambda weights, groups, kernel=kernel: kernel if weights.shape[-1] == 3 else offered[-1],
        )
        network = build(blocks(), [IMAGES])
        assert sum("next_low" in step["numbers"] for step in network._plan._stages[0].program["fused"]) >= 4
        assert distance(network.run(MIXED), expected.run(MIXED)) < 2e-3


@pytest.mark.parametrize(
    ("activation", "width", "samples", "options"),
    [
        ("Relu", 64, None, {}),
        ("Relu", 64, [IMAGES], {}),
        ("Relu", 24, [IMAGES], {}),
        ("Relu", 48, [IMAGES], {}),
        ("Relu", 80, [IMAGES], {}),
        ("Clip", 32, [IMAGES], {}),
        ("Clip", 64, [IMAGES], {}),
        ("HardSwish", 32, [IMAGES], {}),
        ("Relu", 32, [IMAGES], FP16),
        ("Relu", 32, [IMAGES], {"reduce_fp32_to_bf16": True, "keep_fp32": ["Conv0"]}),
    ],
)
def test_an_image_does_not_depend_on_its_batch(activation, width, samples, options):
    network = assert_agrees(blocks(activation, width), samples, MIXED, share=1, **options)
    images = np.insert(MIXED["x"], 1, np.nan, axis=0)
    together = network.run({"x": images})
    assert all(np.isnan(output[1]).all() for output in together.values())
    for row, image in enumerate(images):
        alone = network.run({"x": image[None]})
        np.testing.assert_equal(alone, {name: output[row, None] for name, output in together.items()})


@pytest.mark.parametrize("filters", [16, 64])
def test_a_range_that_came_with_the_model_saturates(filters, product_isa, monkeypatch):
    def lower_with_clips(graph, asked):
        lowered = lower(graph, asked)
        return lowered.with_layers(
            replace(each, attributes={**each.attributes, "clips": 1}) if each.weight_format else each
            for each in lowered.layers
        )

    monkeypatch.setattr("engine.pipeline.optimizer.lower", lower_with_clips)
    model = Model()
    proto = model.build(conv(model, conv(model, model.input("x", ["n", 3, 11, 9]), 3, filters), filters, 8))
    ours, defined = (build(proto, [IMAGES], backend).run(MIXED) for backend in ("CpuAcc", "CpuRef"))
    assert distance(ours, defined) < 0.003 < 0.5 < distance(defined, onnx_runtime(proto, MIXED))


def test_a_deep_conv_hands_on_an_image_that_outgrows_the_samples():
    model, images = Model(), normal(2, 128, 5, 5)
    x = model.Relu(conv(model, model.input("x", ["n", 128, 5, 5]), 128, 64))
    feed = {"x": images * np.float32([1, 9]).reshape(2, 1, 1, 1)}
    assert_agrees(model.build(conv(model, x, 64, 8)), [images], feed)


@pytest.mark.parametrize("backend", ["CpuAcc", "CpuRef"])
@pytest.mark.parametrize("width", [24, 32, 64, 128])
def test_a_weak_image_keeps_its_digits(backend, width, product_isa):
    """Without biases, every layer's input is as weak as the image."""
    model = Model()
    x = model.Relu(model.Conv(model.input("x", ["n", 3, 11, 9]), normal(width, 3, 3, 3)))
    x = model.Conv(model.MaxPool(x, kernel_shape=[2, 2]), normal(width, width, 3, 3))
    proto = model.build(model.Conv(x, normal(8, width, 1, 1)))
    feed = {"x": normal(6, 3, 11, 9) * np.float32([1, 0.3, 0.2, 0.1, 1e-2, 1e-6]).reshape(6, 1, 1, 1)}
    got, wanted = only(build(proto, [IMAGES], backend).run(feed)), only(onnx_runtime(proto, feed))
    errors = list(map(distance, got, wanted))
    assert max(errors) < 0.12
    assert max(errors[3:]) < errors[0]


def test_an_empty_batch_gives_empty_outputs():
    outputs = build(blocks(), [IMAGES]).run({"x": IMAGES[:0]})
    assert {output.shape for output in outputs.values()} == {(0, 64, 3, 5)}


def test_a_residual_may_broadcast_between_two_convs():
    model = Model()
    x = model.Add(conv(model, model.input("x", [1, 3, 6, 6]), 3, 16), normal(4, 16, 1, 1))
    feed = {"x": normal(1, 3, 6, 6)}
    assert_agrees(model.build(conv(model, model.Relu(x), 16, 8)), [feed], feed, share=0.5)


def test_our_filters_have_safe_pairs_and_others_are_exact_too(product_isa, monkeypatch):
    full = np.full((16, 8, 1, 1), 127, np.float32)
    assert has_safe_pairs(INT8_FILTERS.encode(full, {})[0])
    monkeypatch.setattr(
        type(INT8_FILTERS), "encode", lambda *_: (full.astype(np.int8), np.ones(16, np.float32))
    )
    model = Model()
    network = build(model.build(model.Conv(model.input("x", [1, 8, 2, 2]), full)), None)
    assert (only(network.run({"x": np.full((1, 8, 2, 2), 255, np.float32)})) == 8 * 127 * 255).all()
