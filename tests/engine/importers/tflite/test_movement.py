"""Operators that pick, pad and rearrange elements, against LiteRT."""

import numpy as np
import pytest
from ai_edge_litert.schema_py_generated import MirrorPadMode, TensorType

from tests.engine.importers.tflite.files import Model, floats, i32, integers
from tests.engine.importers.tflite.oracle import DEFAULT, Fed, assert_matches, assert_operator, node_counts

X = floats(2, 3, 5, 7)
PADDINGS = [[0, 1], [2, 0], [1, 3], [0, 0]]


def constant_and_fed(name, values):
    return pytest.mark.parametrize(name, [values, Fed(i32(values))], ids=["constant", "run-time"])


@constant_and_fed("paddings", PADDINGS)
def test_pad(paddings):
    assert_operator("PAD", Fed(X), paddings)
    assert_operator("PADV2", Fed(X), paddings, np.float32([-1.5]))


@constant_and_fed("paddings", PADDINGS)
@pytest.mark.parametrize("mode", [MirrorPadMode.REFLECT, MirrorPadMode.SYMMETRIC])
def test_mirror_pad(paddings, mode):
    assert_operator("MIRROR_PAD", Fed(X), paddings, mode=mode)


@pytest.mark.parametrize("shape", [[6, -1], [2, 15, 7], [2, 3, 5, 1, 7], [7, 5, 6], [-1]], ids=str)
def test_reshape(shape):
    assert_operator("RESHAPE", X, shape)


def test_reshape_to_a_run_time_shape():
    assert_operator("RESHAPE", Fed(X), Fed(i32([5, -1, 3])))


def test_reshape_with_the_shape_in_its_options():
    assert_operator("RESHAPE", X, newShape=[-1, 35])


@pytest.mark.parametrize("axes", [[], [1], [-1, 1]], ids=str)
def test_squeeze(axes):
    assert_operator("SQUEEZE", floats(3, 1, 5, 1), squeezeDims=axes, dynamic=bool(axes))


@pytest.mark.parametrize("axis", [0, 2, -1])
def test_expand_dims(axis):
    assert_operator("EXPAND_DIMS", X, axis)


def test_transpose():
    assert_operator("TRANSPOSE", X, [2, 0, -1, 1])


@pytest.mark.parametrize("axis", [0, 2, -1])
def test_join(axis):
    assert_operator("CONCATENATION", Fed(X), X + 1, Fed(X * 2), axis=axis)
    assert_operator("PACK", Fed(X), X + 1, Fed(X * 2), axis=axis, valuesCount=3)


@pytest.mark.parametrize(("axis", "count"), [(1, 3), (-2, 5)])
def test_unpack(axis, count):
    assert_operator("UNPACK", X, out=[np.float32] * count, axis=axis, num=count)


@pytest.mark.parametrize("axis", [0, -1])
def test_split(axis):
    assert_operator("SPLIT", axis, Fed(floats(3, 5, 9)), out=[np.float32] * 3, numSplits=3)


@constant_and_fed("lengths", [2, -1, 1])
def test_split_v(lengths):
    assert_operator("SPLIT_V", Fed(X), lengths, -1, out=[np.float32] * 3, numSplits=3)


@constant_and_fed("repeats", [1, 2, 1, 3])
def test_tile(repeats):
    assert_operator("TILE", Fed(X), repeats)


@constant_and_fed("shape", [2, 3, 5, 7])
def test_broadcast_to(shape):
    assert_operator("BROADCAST_TO", Fed(floats(3, 1, 7)), shape)


def test_broadcast_args():
    assert_operator("BROADCAST_ARGS", Fed(i32([4, 1, 3, 0])), Fed(i32([5, 1, 1])))


@constant_and_fed("shape", [3, 5])
def test_fill(shape):
    assert_operator("FILL", shape, Fed(np.float32(2.5)), out=np.float32)


@pytest.mark.parametrize("bounds", [i32([9, -4, -3]), np.float32([0.5, 4, 0.75])], ids=str)
def test_range(bounds):
    assert_operator("RANGE", *map(Fed, bounds))


def test_shape_and_rank():
    assert_operator("SHAPE", X, out=np.int64, outType=TensorType.INT64)
    assert_operator("RANK", X, out=np.int32)


def test_shape_arithmetic_on_one_dynamic_size_is_not_run():
    model = Model()
    x = model.input(X, dynamic=[0])
    shape = model.op("SHAPE", x, out=np.int32, outType=TensorType.INT32)
    batch, height = (
        model.op(
            "STRIDED_SLICE", shape, i32([axis]), i32([axis + 1]), i32([1]), out=np.int32, shrinkAxisMask=1
        )
        for axis in (0, 1)
    )
    rows = model.op("MUL", height, i32(5), out=np.int32)
    model.returns(model.op("RESHAPE", x, model.op("PACK", batch, rows, i32(7), out=np.int32, valuesCount=3)))
    assert_matches(model)
    assert node_counts(model) == {"Reshape": 1}


def test_axes_worked_out_from_the_rank_count_as_constant():
    model = Model()
    x = model.input(X, dynamic=[0, 1])
    axes = model.op("RANGE", i32(1), model.op("RANK", x, out=np.int32), i32(1), out=np.int32)
    assert_matches(model.returns(model.op("REDUCE_MAX", x, axes, keepDims=False)))


@constant_and_fed("starts", [1, 0, 2, 3])
@constant_and_fed("lengths", [1, 3, -1, 2])
def test_slice(starts, lengths):
    assert_operator("SLICE", Fed(X), starts, lengths)


@pytest.mark.parametrize(
    ("starts", "ends", "steps", "masks"),
    [
        ([0, 1, -4, 1], [2, 99, -1, 7], [1, 1, 2, 3], {"beginMask": 0}),
        ([1, 2, 3, 5], [0, 0, -9, 1], [1, -1, -2, -1], {"beginMask": 0b1001, "endMask": 0b0011}),
        ([1, 0, -1, 2], [2, 3, 0, 5], [1, 1, 1, 1], {"shrinkAxisMask": 0b0101}),
        ([1, 1], [2, 3], [1, 1], {"beginMask": 0}),
        ([1, 0, 2], [2, 0, 7], [1, 1, 2], {"ellipsisMask": 0b010}),
        ([1, 0, 0, 0], [2, 0, 4, 0], [1, 1, 2, 1], {"newAxisMask": 0b1000, "ellipsisMask": 0b0010}),
        ([1, 0, 1, 0, 0], [2, 0, 3, 5, 7], [1] * 5, {"shrinkAxisMask": 0b001, "newAxisMask": 0b010}),
    ],
    ids=["clamped", "backwards", "shrink", "short", "ellipsis", "new axes", "shrink and new"],
)
def test_strided_slice(starts, ends, steps, masks):
    assert_operator("STRIDED_SLICE", X, starts, ends, steps, **masks)
    assert_operator("STRIDED_SLICE", Fed(X), Fed(i32(starts)), Fed(i32(ends)), steps, **masks)


def test_strided_slice_whose_ends_are_offsets():
    assert_operator("STRIDED_SLICE", X, [0, 1, 1, 2], [1, 2, 3, 4], [1, 1, 1, 1], offset=True)


def test_empty_slices():
    assert_operator("STRIDED_SLICE", floats(5), [3], [1], [1], endMask=0)
    assert_operator("STRIDED_SLICE", floats(5), [-9], [0], [-1], endMask=1)


@pytest.mark.parametrize("axes", [[0], [1, 2]], ids=str)
def test_reverse(axes):
    assert_operator("REVERSE_V2", X, axes)


def test_reverse_sequence():
    assert_operator("REVERSE_SEQUENCE", X, [7, 1, 4], seqDim=3, batchDim=1)


@pytest.mark.parametrize("shape", [(), (4,), (4, 3)], ids=str)
@pytest.mark.parametrize("axis", [0, 2, -1])
def test_gather(shape, axis):
    assert_operator("GATHER", Fed(X), Fed(integers(*shape, low=0, high=2)), axis=axis)


@pytest.mark.parametrize(("axis", "shared"), [(1, 1), (3, 1), (2, 2), (3, -1)])
def test_batched_gather(axis, shared):
    assert_operator("GATHER", Fed(X), Fed(integers(2, 3, 4, low=0, high=3)), axis=axis, batchDims=shared)


def test_gather_nd():
    assert_operator("GATHER_ND", Fed(X), Fed(integers(4, 5, 3, low=0, high=2)), dynamic=False)


@pytest.mark.parametrize("kind", ["MAX", "MIN", "PROD", "SUM"])
@pytest.mark.parametrize("x", [floats(5, 3), integers(5)], ids=["float", "int"])
def test_unsorted_segments(kind, x):
    assert_operator(f"UNSORTED_SEGMENT_{kind}", Fed(x), Fed(i32([2, 0, -1, 2, 3])), 4)


def test_embedding_lookup():
    assert_operator("EMBEDDING_LOOKUP", i32([4, 0, 4, 8]), floats(9, 5), out=np.float32)


def test_scatter_nd_sums_repeated_indices():
    assert_operator("SCATTER_ND", [[0, 1], [2, 4], [0, 1]], Fed(floats(3, 7)), [3, 5, 7])


@pytest.mark.parametrize("starts", [[0, 1, 2, 0], [5, -1, 9, 9]], ids=["inside", "clamped"])
def test_dynamic_update_slice(starts):
    assert_operator("DYNAMIC_UPDATE_SLICE", Fed(X), Fed(floats(2, 1, 3, 7)), Fed(i32(starts)))


@pytest.mark.parametrize("axis", [-1, 0, 1])
def test_one_hot_leaves_indices_out_of_range_off(axis):
    indices = i32([[0, 4, -1], [2, 5, 3]])
    assert_operator("ONE_HOT", indices, 5, np.float32(2), np.float32(-1), out=np.float32, axis=axis)


def test_where_lists_coordinates():
    assert_operator("WHERE", X > 1, out=np.int64, kernels=DEFAULT)
