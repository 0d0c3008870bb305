"""Convolutions, pools and resizes against LiteRT."""

import numpy as np
import pytest

from tests.engine.importers.tflite.files import SAME, VALID, Fused, Model, floats, i32
from tests.engine.importers.tflite.oracle import Fed, assert_matches, assert_operator

both_paddings = pytest.mark.parametrize("padding", [SAME, VALID], ids=["same", "valid"])
geometries = pytest.mark.parametrize(
    ("kernel", "stride", "dilation"),
    [((3, 3), (1, 1), (1, 1)), ((2, 5), (2, 3), (1, 1)), ((3, 2), (2, 1), (2, 3)), ((1, 2), (3, 7), (1, 1))],
    ids=str,
)


def window(padding, stride, dilation=None):
    dilations = {"dilationHFactor": dilation[0], "dilationWFactor": dilation[1]} if dilation else {}
    return {"padding": padding, "strideH": stride[0], "strideW": stride[1], **dilations}


@both_paddings
@geometries
def test_conv_2d(padding, kernel, stride, dilation):
    options = window(padding, stride, dilation)
    assert_operator("CONV_2D", floats(2, 11, 13, 3), floats(5, *kernel, 3), floats(5), **options)


@both_paddings
@geometries
def test_depthwise_conv_2d(padding, kernel, stride, dilation):
    options = window(padding, stride, dilation) | {"depthMultiplier": 2}
    assert_operator("DEPTHWISE_CONV_2D", floats(2, 11, 13, 3), floats(1, *kernel, 6), floats(6), **options)


def test_grouped_conv():
    operands = floats(1, 5, 7, 6), floats(9, 3, 3, 2), floats(9)
    assert_operator("CONV_2D", *operands, dynamic=False, **window(SAME, (1, 2)))


def test_conv_with_run_time_weights():
    operands = Fed(floats(1, 5, 7, 3)), Fed(floats(4, 3, 2, 3)), Fed(floats(4))
    assert_operator("CONV_2D", *operands, dynamic=False, **window(SAME, (1, 2)))


@pytest.mark.parametrize("activation", [Fused.RELU, Fused.RELU6, Fused.RELU_N1_TO_1])
def test_fused_activation(activation):
    options = window(SAME, (1, 1)) | {"fusedActivationFunction": activation}
    assert_operator("CONV_2D", floats(1, 5, 7, 3), floats(4, 3, 3, 3), floats(4), **options)


@both_paddings
def test_conv_3d(padding):
    options = window(padding, (2, 1), (1, 2)) | {"strideD": 2}
    assert_operator("CONV_3D", floats(1, 5, 7, 9, 2), floats(2, 3, 3, 2, 3), floats(3), **options)


@both_paddings
@pytest.mark.parametrize(
    ("kernel", "stride"), [((3, 3), (1, 1)), ((3, 4), (2, 2)), ((2, 5), (3, 2))], ids=str
)
@pytest.mark.parametrize("size", [(9, 12), (10, 11)], ids=str)
def test_transpose_conv(padding, kernel, stride, size):
    reach = kernel if padding == VALID else (1, 1)
    x = floats(2, *((n - k) // s + 1 for n, k, s in zip(size, reach, stride, strict=True)), 3)
    options = window(padding, stride) | {"fusedActivationFunction": Fused.RELU}
    assert_operator("TRANSPOSE_CONV", [2, *size, 5], floats(5, *kernel, 3), Fed(x), floats(5), **options)


def test_transpose_conv_whose_output_shape_follows_its_input():
    model = Model()
    x = model.input(floats(1, 3, 5, 2), dynamic=(0, 1, 2))
    shape = model.op("MUL", model.op("SHAPE", x, out=np.int32, outType=2), i32([1, 2, 2, 2]), out=np.int32)
    model.returns(model.op("TRANSPOSE_CONV", shape, floats(4, 5, 3, 2), x, **window(SAME, (2, 2))))
    [name] = model.feed
    assert_matches(model, feeds=[model.feed, {name: floats(2, 4, 1, 2)}])


@both_paddings
@pytest.mark.parametrize("name", ["AVERAGE_POOL_2D", "L2_POOL_2D", "MAX_POOL_2D"])
@pytest.mark.parametrize(("size", "stride"), [((2, 3), (2, 2)), ((4, 1), (1, 3)), ((7, 9), (1, 1))], ids=str)
def test_pool(name, padding, size, stride):
    options = window(padding, stride) | {"filterHeight": size[0], "filterWidth": size[1]}
    assert_operator(name, floats(2, 7, 9, 3), fusedActivationFunction=Fused.RELU_N1_TO_1, **options)


@pytest.mark.parametrize("name", ["AVERAGE_POOL_2D", "MAX_POOL_2D"])
def test_pool_whose_stride_skips_elements(name):
    assert_operator(name, floats(1, 10, 13, 2), filterHeight=2, filterWidth=3, **window(SAME, (5, 6)))


@pytest.mark.parametrize("name", ["RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"])
@pytest.mark.parametrize(
    "mode", [{"alignCorners": False}, {"alignCorners": True}, {"halfPixelCenters": True}], ids=str
)
@pytest.mark.parametrize("size", [[10, 21], [8, 3], [1, 13], [9, 14]], ids=str)
def test_resize(name, mode, size):
    assert_operator(name, floats(2, 5, 7, 3), size, **mode)


@pytest.mark.parametrize("name", ["RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"])
def test_resize_to_a_run_time_size(name):
    assert_operator(name, Fed(floats(1, 5, 7, 3)), Fed(i32([9, 4])), halfPixelCenters=True)


@pytest.mark.parametrize("name", ["DEPTH_TO_SPACE", "SPACE_TO_DEPTH"])
def test_space_and_depth(name):
    assert_operator(name, floats(2, 3, 9, 18), blockSize=3)


@pytest.mark.parametrize(
    ("shape", "blocks", "paddings"), [((2, 5, 7, 3), [2, 3], [[1, 0], [0, 2]]), ((2, 7, 3), [3], [[1, 1]])]
)
def test_space_to_batch(shape, blocks, paddings):
    assert_operator("SPACE_TO_BATCH_ND", floats(*shape), blocks, paddings)


@pytest.mark.parametrize(
    ("shape", "blocks", "crops"), [((12, 3, 5, 3), [2, 3], [[1, 0], [0, 2]]), ((6, 3, 5), [3], [[1, 1]])]
)
def test_batch_to_space(shape, blocks, crops):
    assert_operator("BATCH_TO_SPACE_ND", floats(*shape), blocks, crops)
