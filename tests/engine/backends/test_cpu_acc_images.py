"""CpuAcc's layers of CNNs: at sizes that take their special paths, and beside ONNX Runtime."""

import itertools

import numpy as np
import pytest

import engine
from engine import Options, optimize
from tests.engine.models import BF16, FP16, Model, distance, literal, normal, only, onnx_runtime

ON_ACC = {"backends": ["CpuAcc"]}
LAYOUTS = pytest.mark.parametrize("channels_last", [False, True])


def image_of(model, values, channels_last):
    if not channels_last:
        return model.given(values)
    order = [0, values.ndim - 1, *range(1, values.ndim - 1)]
    return model.Transpose(model.given(np.moveaxis(values, 1, -1)), perm=order)


def distance_from_onnx_runtime(model, result):
    proto = model.build(result)
    return distance(
        optimize(proto, literal(**ON_ACC), threads=3).run(model.feed), onnx_runtime(proto, model.feed)
    )


@pytest.mark.parametrize("precision", [{}, BF16, FP16 | {"scope": "weights"}])
@pytest.mark.parametrize(
    ("image", "filters", "settings"),
    [
        ((2, 32, 8, 8), (32, 3, 3), {"pads": [1, 1, 1, 1]}),  # Winograd's.
        ((3, 37, 13, 9), (41, 3, 3), {"pads": [2, 0, 1, 1]}),
        ((1, 33, 5, 231), (48, 3, 3), {}),
        ((2, 16, 45, 38), (33, 3, 3), {"pads": [1, 1, 1, 1]}),
        ((1, 16, 14, 14), (16, 3, 3), {"pads": [1, 1, 1, 1]}),
        ((1, 20, 14, 14), (150, 3, 3), {"pads": [1, 1, 1, 1]}),
        (
            (2, 3, 45, 40),
            (20, 7, 7),
            {"strides": [2, 2], "pads": [3, 3, 3, 3]},
        ),  # In bands, from odd channels.
        ((1, 5, 8, 13), (17, 2, 3), {"strides": [1, 2]}),
        ((2, 37, 70, 45), (37, 3, 5), {"group": 37, "pads": [1, 2, 0, 2]}),  # Depthwise, in several bands.
        ((1, 20, 90, 61), (20, 3, 3), {"group": 20, "strides": [2, 3], "dilations": [2, 1]}),
        ((2, 24, 19, 23), (36, 3, 3), {"group": 4}),
        ((2, 40, 33, 29), (50, 1, 1), {"strides": [2, 3]}),  # A FullyConnected over pixels.
        ((2, 3, 9, 37), (1, 5, 5), {"pads": [2, 2, 2, 2]}),  # Spread over neighbouring pixels.
        ((1, 8, 4, 41), (5, 3, 9), {"strides": [1, 3]}),
        ((2, 1, 300), (1, 64), {"strides": [2], "auto_pad": "SAME_LOWER"}),
    ],
)
def test_the_special_convolutions(product_isa, precision, image, filters, settings):
    model = Model()
    kernel = normal(filters[0], image[1] // settings.get("group", 1), *filters[1:])
    result = model.Conv(model.given(normal(*image)), kernel, normal(filters[0]), **settings)
    shape = only(onnx_runtime(model.build(result), model.feed)).shape
    proto = model.build(model.Relu(model.Add(result, model.given(normal(*shape)))))
    actual, expected = (
        optimize(proto, literal(**precision, backends=[name])).run(model.feed)
        for name in ("CpuAcc", "CpuRef")
    )
    assert distance(actual, expected) < 1e-6


def padded_3x3(data, filters):
    model = Model()
    result = model.Conv(
        model.given(data), normal(filters, data.shape[1], 3, 3), normal(filters), pads=[1] * 4
    )
    return model.build(result), model.feed


@pytest.mark.parametrize(
    ("image", "filters"),
    [
        ((2, 37, 7, 8), 41),
        ((1, 130, 14, 14), 50),
        ((3, 16, 9, 15), 16),
        ((2, 70, 29, 27), 100),
        ((1, 16, 6, 211), 17),
    ],
)
def test_large_winograd_patches_err_by_less_than_their_rounding(product_isa, image, filters):
    proto, feed = padded_3x3(normal(*image), filters)
    actual, expected = (
        only(optimize(proto, literal(**FP16, backends=[name])).run(feed)) for name in ("CpuAcc", "CpuRef")
    )
    np.testing.assert_allclose(actual, expected, rtol=2**-10, atol=2e-5 * np.abs(expected).max())
    assert np.mean(actual == expected) > 0.95


@pytest.mark.parametrize("precision", [{}, FP16])
@pytest.mark.parametrize("side", [7, 14, 28])
def test_an_image_has_the_same_bits_in_any_batch_and_on_any_threads(precision, side):
    model, images = Model(), normal(5, 64, side, side)
    wide = model.Conv(model.input("x", ["n", 64, side, side]), normal(272, 64, 1, 1))
    proto = model.build(model.Conv(wide, normal(300, 272, 3, 3) / 50, pads=[1] * 4))
    expected = only(optimize(proto, literal(**precision, **ON_ACC), threads=1).run({"x": images}))
    for threads in (2, 7, 16):
        network = optimize(proto, literal(**precision, **ON_ACC), threads=threads)
        for count in (1, 2, 5):
            np.testing.assert_array_equal(only(network.run({"x": images[:count]})), expected[:count])


@pytest.mark.parametrize("side", [7, 17])
def test_an_infinity_in_a_large_winograd_patch_reaches_only_its_own_windows(side):
    data = normal(1, 20, side, side)
    data[0, 3, 4, 5] = np.inf
    proto, feed = padded_3x3(data, 24)
    actual = only(optimize(proto, literal(**FP16, **ON_ACC)).run(feed))
    np.testing.assert_allclose(actual, only(onnx_runtime(proto, feed)), rtol=0.01, atol=0.05)


@LAYOUTS
@pytest.mark.parametrize("coordinates", ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"])
@pytest.mark.parametrize("rounding", ["linear", "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
def test_resize_picks_the_pixels_that_onnx_runtime_does(channels_last, coordinates, rounding):
    settings = {"mode": "linear"} if rounding == "linear" else {"nearest_mode": rounding}
    scales = [("", np.float32([1, 1, *pair])) for pair in [(2, 2), (0.5, 1.5), (1.01, 2.7), (0.3, 1)]]
    sizes = [("", "", np.array([2, 5, *pair])) for pair in [(1, 20), (9, 7), (41, 33), (12, 1)]]
    for target in scales + sizes:
        model = Model(18)
        x = image_of(model, normal(2, 5, 12, 10), channels_last)
        resized = model.Resize(x, *target, coordinate_transformation_mode=coordinates, **settings)
        assert distance_from_onnx_runtime(model, resized) < 1e-6, target


NEAR_TIES = [
    (14, {"sizes": 19}, {}),
    (20, {"sizes": 6}, {"nearest_mode": "round_prefer_ceil"}),
    (7, {"sizes": 2}, {"nearest_mode": "round_prefer_ceil", "coordinate_transformation_mode": "asymmetric"}),
    (4, {"scales": 1.2}, {}),
    (4, {"scales": 1.2}, {"mode": "linear"}),
]


def resized_line(size, target, settings):
    model = Model(18)
    given = ["", np.array([1, target["sizes"]])] if "sizes" in target else [np.float32([1, target["scales"]])]
    return model, model.Resize(model.given(normal(1, size)), "", *given, **settings)


@pytest.mark.parametrize("case", NEAR_TIES)
def test_resize_at_a_tie_that_float32_misses_and_by_a_scale_near_one(case):
    assert distance_from_onnx_runtime(*resized_line(*case)) == 0


def test_an_empty_batch_may_be_reflected_by_any_amount():
    model = Model()
    proto = model.build(model.Pad(model.given(normal(0, 3)), [0, 5, 0, 5], mode="reflect"))
    assert only(optimize(proto, literal(**ON_ACC)).run(model.feed)).shape == (0, 13)


@pytest.mark.parametrize(
    ("image", "kernel", "settings"),
    [
        ((8, 5, 70, 32), (21, 8, 8), {"strides": [2, 2], "pads": [3, 0, 9, 1]}),
        ((2, 4, 150, 90), (33, 2, 2), {"strides": [3, 2], "dilations": [2, 1], "output_padding": [2, 1]}),
        ((3, 8, 2000), (1, 2048), {"strides": [256]}),
        ((2, 1, 0), (5, 2), {}),
    ],
)
def test_transposed_convolution_needs_little_more_memory_than_its_result(image, kernel, settings):
    model = Model()
    weights = normal(image[1], *kernel)
    proto = model.build(
        model.ConvTranspose(model.given(normal(*image)), weights, normal(kernel[0]), **settings)
    )
    expected = onnx_runtime(proto, model.feed)
    control = engine.RunControl(
        max_bytes=2 * only(expected).nbytes + 6 * 2**20
    )  # It is held in both layouts.
    actual = optimize(proto, literal(**ON_ACC)).execute(model.feed, control=control).outputs
    assert distance(actual, expected) < 1e-6


@LAYOUTS
@pytest.mark.parametrize("mode", ["edge", "reflect"])
@pytest.mark.parametrize("pads", [[0, 0, 3, 0, 0, 0, 1, 6], [1, 2, 0, 0, 0, 1, 0, 0]])
def test_padding_from_the_edges(channels_last, mode, pads):
    model = Model()
    padded = model.Pad(image_of(model, normal(2, 5, 4, 7), channels_last), pads, mode=mode)
    assert distance_from_onnx_runtime(model, padded) == 0


@pytest.mark.parametrize(
    "settings",
    [
        {"strides": [2, 2], "pads": [1, 1, 1, 1], "output_padding": [1, 1]},
        {"strides": [5, 1], "dilations": [2, 3], "pads": [0, 4, 2, 0]},
        {"auto_pad": "VALID"},
    ],
)
def test_transposed_convolution(isa, settings):
    model = Model()
    result = model.ConvTranspose(
        model.given(normal(2, 20, 17, 13)), normal(20, 35, 3, 4), normal(35), **settings
    )
    assert distance_from_onnx_runtime(model, result) < 1e-6


@LAYOUTS
@pytest.mark.parametrize("shape", [(2, 3, 150, 140), (1, 1100, 9, 8), (2, 7, 5000)])
def test_instance_normalization_of_large_images_far_from_zero(channels_last, shape):
    values, model = normal(*shape) + 100, Model()
    result = model.InstanceNormalization(
        image_of(model, values, channels_last), normal(shape[1]), np.zeros(shape[1], np.float32)
    )
    planes = values.astype(np.float64).reshape(*shape[:2], -1)
    expected = (planes - planes.mean(2, keepdims=True)) / np.sqrt(planes.var(2, keepdims=True) + 1e-5)
    actual = only(optimize(model.build(result), literal(**ON_ACC)).run(model.feed)).reshape(planes.shape)
    np.testing.assert_allclose(actual, expected * normal(shape[1])[:, None], atol=2e-4)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int64, np.uint8])
def test_every_transposition_moves_bits_unchanged(isa, dtype):
    noise = np.random.default_rng(0).bytes(3 * 7 * 70 * 130 * np.dtype(dtype).itemsize)
    values = np.frombuffer(noise, dtype).reshape(3, 7, 70, 130)
    for order in itertools.permutations(range(4)):
        model = Model()
        proto = model.build(model.Transpose(model.given(values), perm=order))
        actual = only(optimize(proto, literal(**ON_ACC)).run(model.feed))
        assert actual.tobytes() == values.transpose(order).tobytes(), order


@pytest.mark.parametrize("later_use", ["none", "itself", "a view", "as data"])
def test_a_residual_is_written_over_only_when_nothing_else_reads_it(later_use):
    model = Model()
    x = model.given(normal(1, 16, 40, 40))
    residual, other = (model.Conv(x, normal(16, 16, 1, 1, seed=seed)) for seed in (1, 2))
    kept = {"itself": [residual], "a view": [model.Reshape(residual, [1, 16, 1600])]}.get(later_use, [])
    window = model.Conv(
        residual if later_use == "as data" else other, normal(16, 16, 5, 1), pads=[2, 0, 2, 0]
    )
    total = model.Add(window, residual)
    proto = model.build(total, *(model.Mul(each, model.ReduceMax(total, keepdims=0)) for each in kept))
    network = optimize(proto, literal(**ON_ACC))
    assert distance(network.run(model.feed), onnx_runtime(proto, model.feed)) < 1e-6


@LAYOUTS
@pytest.mark.parametrize(
    "pads", [[0, 1, 0, 0, 0, 4, 0, 0], [0, 0, 0, 2, 0, 0, 0, 1], [1, 0, 2, 0, 0, 3, 0, 1]]
)
def test_padding_a_large_image_with_a_value(channels_last, pads):
    model = Model()
    padded = model.Pad(image_of(model, normal(2, 5, 70, 60), channels_last), pads, 1.5)
    assert distance_from_onnx_runtime(model, padded) == 0


@pytest.mark.parametrize("function", ["Relu", "Tanh"])
def test_a_conv_that_rounds_for_the_next_changes_no_bit(product_isa, function):
    model = Model()
    first = model.Conv(model.given(normal(1, 6, 9, 9)), normal(20, 6, 3, 3), normal(20), pads=[1] * 4)
    proto = model.build(model.Conv(getattr(model, function)(first), normal(18, 20, 1, 1)))
    network = optimize(proto, literal(**BF16, **ON_ACC))
    fused = network.run(model.feed)
    np.testing.assert_array_equal(only(fused), only(network.execute(model.feed, profile=True).outputs))
    assert distance(fused, onnx_runtime(proto, model.feed)) < 0.02


@pytest.mark.parametrize("window", [{}, {"strides": [2, 2]}])
def test_a_convolution_gives_the_same_bits_however_it_is_shared_out(window):
    model = Model()
    proto = model.build(
        model.Conv(model.given(normal(1, 20, 14, 14)), normal(200, 20, 3, 3), pads=[1] * 4, **window)
    )
    one, *more = (optimize(proto, literal(**ON_ACC), threads=n).run(model.feed) for n in (1, 2, 5, 9))
    assert distance(one, onnx_runtime(proto, model.feed)) < 1e-6
    for outputs in more:
        np.testing.assert_array_equal(only(outputs), only(one))


def segmenter():
    """Something of each family: SiLU, squeeze and excite, split channels, tokens from pixels, and two ways up."""
    model = Model()

    def conv(x, channels, filters, size=1, **settings):
        kernel = normal(
            filters, channels, size, size, seed=len(model.nodes), scale=(channels * size**2) ** -0.5
        )
        return model.Conv(x, kernel, normal(filters), pads=[size // 2] * 4, **settings)

    def gated(x, op):
        return model.Mul(x, getattr(model, op)(x))

    stem = gated(conv(model.input("x", ["batch", 3, 24, 20]), 3, 32, 3, strides=[2, 2]), "Sigmoid")
    deep = gated(model.Add(conv(stem, 1, 32, 3, group=32), normal(32, 1, 1)), "HardSigmoid")
    excited = model.Mul(deep, model.Sigmoid(conv(model.GlobalAveragePool(deep), 32, 32)))
    left, right = model.Split(excited, [12, 20], axis=1, outputs=2)
    left = model.PRelu(model.BatchNormalization(left, *[1 + normal(12, scale=0.1)] * 4), normal(12, 1, 1))
    tokens = model.Transpose(model.Reshape(right, [0, 20, -1]), perm=[0, 2, 1])
    mixed = model.Transpose(model.MatMul(tokens, normal(20, 20, scale=0.2)), perm=[0, 2, 1])
    joined = model.Concat(left, model.Reshape(mixed, [0, 20, 12, 10]), axis=1)
    learned = model.ConvTranspose(joined, normal(32, 8, 2, 2, scale=0.2), strides=[2, 2])
    stretched = model.Resize(
        model.Clip(conv(joined, 32, 8), -1.0, 0.3), "", np.float32([1, 1, 2, 2]), mode="linear"
    )
    return model.build(model.DepthToSpace(conv(model.Add(learned, stretched), 8, 12, 3), blocksize=2))


@pytest.mark.parametrize("precision", [{}, FP16, BF16, BF16 | {"scope": "network"}])
def test_a_cnn_is_one_partition_and_fusing_it_changes_no_bit(isa, precision):
    model, feed = segmenter(), {"x": normal(2, 3, 24, 20)}
    network = optimize(model, Options(**precision, max_error=1.0, **ON_ACC))
    assert (network.summary.partitions, network.layers[0].backend) == (1, "CpuAcc")
    gates = [layer.kernel for layer in network.layers if layer.op in ("Sigmoid", "HardSigmoid")]
    assert all("conv" in kernel for kernel in gates), gates
    fused = network.run(feed)
    np.testing.assert_array_equal(only(fused), only(network.execute(feed, profile=True).outputs))
    assert distance(fused, onnx_runtime(model, feed)) < (0.03 if precision else 1e-5)


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "complaint"),
    [
        ("Resize", [normal(1, 2), "", np.float32([1, -2])], {}, "cannot be scaled by -2"),
        ("Resize", [normal(1, 2), "", np.float32([1, np.nan])], {}, "cannot be scaled"),
        ("Resize", [normal(1, 2), "", np.float32([2])], {}, "1 scales or sizes do not suit"),
        ("Resize", [normal(1, 0), "", "", np.array([1, 4])], {}, "cannot be resized"),
        ("Resize", [normal(1, 2), "", "", np.array([1, 2**62])], {"mode": "linear"}, "too large"),
        ("Pad", [normal(3), [3, 0]], {"mode": "reflect"}, "too large for"),
        ("Pad", [normal(0), [1, 0]], {"mode": "edge"}, "too large for"),
        ("DepthToSpace", [normal(1, 6, 2, 2)], {"blocksize": 2}, "no blocks of side 2"),
        ("ConvTranspose", [normal(1, 3, 2), normal(2, 2, 2).tolist()], {}, "over 2 channels"),
        ("ConvTranspose", [normal(1, 2, 1), normal(2, 2, 2).tolist()], {"pads": [1, 1]}, "too small"),
        ("InstanceNormalization", [normal(1, 3, 2), normal(2), normal(2)], {}, "does not suit the channels"),
    ],
)
def test_images_that_do_not_suit_a_layer_are_refused_by_name(op, inputs, attributes, complaint):
    """Arrays arrive with the request, and lists are constants."""
    model = Model()
    constant = {"Pad": np.int64}.get(op, np.float32)
    names = [
        model.given(value) if isinstance(value, np.ndarray) else value and np.array(value, constant)
        for value in inputs
    ]
    if len(inputs) == 4:  # ONNX wants to know how many sizes there are.
        model.inputs[-1].type.tensor_type.shape.dim[0].dim_value = 2
    network = optimize(model.build(getattr(model, op)(*names, name="it", **attributes)), literal(**ON_ACC))
    with pytest.raises((engine.InvalidInput, engine.TooLarge), match=f'layer "it": .*{complaint}'):
        network.run(model.feed)
