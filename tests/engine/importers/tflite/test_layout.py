"""Layout changes cancel, and the lazy bookkeeping behind that never changes an answer."""

import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.importers.tflite import convert
from tests.engine.importers.tflite.files import SAME, VALID, Model, floats, i32
from tests.engine.importers.tflite.oracle import assert_matches, node_counts


def test_a_residual_network_transposes_only_its_input_and_output():
    model = Model()
    image = model.input(floats(2, 9, 11, 3), dynamic=[0])
    x = model.op("PRELU", model.conv(image, 5, 3), floats(1, 1, 5))
    x = model.op("ADD", x, model.op("PAD", image, i32([[0, 0], [0, 0], [0, 0], [0, 2]])))
    gate = model.conv(model.op("MEAN", x, i32([1, 2]), keepDims=True), 5, 5, size=1)
    x = model.op("MUL", x, model.op("LOGISTIC", gate))
    small = model.op("MAX_POOL_2D", x, padding=SAME, strideH=2, strideW=2, filterHeight=2, filterWidth=2)
    x = model.op("CONCATENATION", x, model.op("RESIZE_BILINEAR", small, i32([9, 11])), axis=-1)
    x = model.op("STRIDED_SLICE", x, i32([0, 1, 0, 2]), i32([9, 8, 11, 9]), i32([1, 1, 2, 1]))
    model.returns(model.op("SOFTMAX", model.conv(x, 4, 7), beta=1.0))
    assert_matches(model)
    assert node_counts(model)["Transpose"] == 2


def test_one_dimensional_convolutions_stay_channels_first_between_their_reshapes():
    model = Model()
    x = model.input(floats(2, 13, 3), dynamic=[0])
    for _ in range(3):
        x = model.conv(model.op("EXPAND_DIMS", x, i32(1)), 3, 3)
        x = model.op("ADD", model.op("RESHAPE", x, i32([-1, 13, 3])), floats(3))
    assert_matches(model.returns(x))
    assert node_counts(model)["Transpose"] == 2


def test_a_channels_first_model_needs_no_transpose():
    model = Model()
    x = model.conv(model.op("TRANSPOSE", model.input(floats(1, 3, 5, 7)), i32([0, 2, 3, 1])), 4, 3)
    assert_matches(model.returns(model.op("TRANSPOSE", x, i32([0, 3, 1, 2]))))
    assert node_counts(model) == {"Conv": 1}


def test_detection_heads_share_one_transpose():
    model = Model()
    features = model.conv(model.input(floats(1, 5, 7, 3)), 6, 3)
    heads = [model.conv(features, 2 * width, 6, size=1) for width in (4, 3)]
    model.returns(*(model.op("RESHAPE", head, i32([1, 70, -1])) for head in heads))
    assert_matches(model)
    assert node_counts(model)["Transpose"] == 2


def test_padding_ends_up_beside_its_convolution():
    model = Model()
    x = model.op("PAD", model.input(floats(1, 5, 7, 3)), i32([[0, 0], [1, 1], [1, 1], [0, 0]]))
    assert_matches(model.returns(model.conv(x, 4, 3, padding=VALID)))
    assert [node.op_type for node in convert(bytes(model)).graph.node] == [
        "Transpose",
        "Pad",
        "Conv",
        "Transpose",
    ]


def regrouped(draw, shape):
    """A shape of the same size, made by splitting and merging neighbouring axes."""
    factors = [part for size in shape for part in ((2, size // 2) if size % 2 == 0 else (size,))]
    sizes = [1]
    for factor in factors:
        if len(sizes) < 5 and draw(st.booleans()):
            sizes.append(factor)
        else:
            sizes[-1] *= factor
    assert math.prod(sizes) == math.prod(shape)
    return sizes


@settings(max_examples=120)
@given(st.data())
def test_any_chain_of_movements_matches_litert(data):
    draw, model = data.draw, Model()
    array = floats(*draw(st.lists(st.sampled_from([1, 2, 3, 4, 6]), min_size=2, max_size=4)))
    x = model.input(array, dynamic=draw(st.sets(st.integers(0, 3))))
    for _ in range(draw(st.integers(1, 3))):
        order = draw(st.permutations(range(array.ndim)))
        x, array = model.op("TRANSPOSE", x, i32(order)), array.transpose(order)
        axis = draw(st.integers(0, array.ndim - 1))
        match draw(st.sampled_from(["reshape", "reshape", "expand", "sum", "add", "join"])):
            case "reshape":
                array = array.reshape(regrouped(draw, array.shape))
                derived = draw(st.integers(0, array.ndim))
                x = model.op(
                    "RESHAPE", x, i32([-1 if i == derived else n for i, n in enumerate(array.shape)])
                )
            case "expand" if array.ndim < 5:
                x, array = model.op("EXPAND_DIMS", x, i32(axis)), np.expand_dims(array, axis)
            case "sum" if array.ndim > 1:
                x, array = model.op("SUM", x, i32(axis), keepDims=False), array.sum(axis)
            case "add":
                x = model.op("ADD", x, model.input(floats(*array.shape[axis:], seed=1)))
            case "join":
                x, array = model.op("CONCATENATION", x, array, axis=axis), np.concatenate([array] * 2, axis)
    assert_matches(model.returns(x))
