"""Elementwise operators, reductions, norms and matrix products against LiteRT."""

import numpy as np
import pytest
from ai_edge_litert.schema_py_generated import TensorType

from tests.engine.importers.tflite.files import Fused, Model, floats, i32, integers
from tests.engine.importers.tflite.oracle import DEFAULT, Fed, assert_matches, assert_operator

X = floats(2, 3, 5, 7) * 3
POSITIVE = floats(2, 3, 5, 7, low=0.1)
FLAGS = X > 0


@pytest.mark.parametrize(
    "name",
    [
        *(
            "ABS",
            "CEIL",
            "COS",
            "ELU",
            "EXP",
            "FLOOR",
            "HARD_SWISH",
            "LOG_SOFTMAX",
            "LOGISTIC",
            "NEG",
            "RELU",
        ),
        *("RELU6", "RELU_0_TO_1", "RELU_N1_TO_1", "SIGN", "SIN", "SQUARE", "TANH", "ZEROS_LIKE"),
    ],
)
def test_unary(name):
    assert_operator(name, X)


@pytest.mark.parametrize("name", ["LOG", "RSQRT", "SQRT"])
def test_unary_on_positive_numbers(name):
    assert_operator(name, POSITIVE)


def test_round_takes_ties_to_even():
    assert_operator("ROUND", np.arange(-3, 3, 0.25, np.float32))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("GELU", {"approximate": False}),
        ("GELU", {"approximate": True}),
        ("LEAKY_RELU", {"alpha": 0.3}),
        ("SOFTMAX", {"beta": 1.0}),
        ("SOFTMAX", {"beta": 0.4}),
    ],
    ids=str,
)
def test_unary_with_options(name, options):
    assert_operator(name, X, **options)


def test_local_response_normalization():
    # LiteRT's reference kernel leaves out the window's last channel; its default kernel does not.
    options = {"radius": 2, "bias": 1.5, "alpha": 0.2, "beta": 0.6}
    assert_operator("LOCAL_RESPONSE_NORMALIZATION", X, kernels=DEFAULT, **options)


def test_l2_normalization_leaves_a_zero_vector_zero():
    assert_operator("L2_NORMALIZATION", X * (X[..., :1] > 0), fusedActivationFunction=Fused.NONE)


@pytest.mark.parametrize("shape", [(7,), (1, 1, 7), (3, 5, 7)], ids=str)
def test_prelu(shape):
    assert_operator("PRELU", X, floats(*shape))


@pytest.mark.parametrize(
    "name",
    ["ADD", "DIV", "FLOOR_DIV", "FLOOR_MOD", "MAXIMUM", "MINIMUM", "MUL", "SQUARED_DIFFERENCE", "SUB"],
)
def test_binary_broadcasts(name):
    assert_operator(name, Fed(X), Fed(floats(3, 1, 7)))
    assert_operator(name, floats(5, 1), Fed(X))


@pytest.mark.parametrize(
    "name", ["ADD", "BITWISE_XOR", "DIV", "FLOOR_DIV", "FLOOR_MOD", "MAXIMUM", "MINIMUM", "MUL", "SUB"]
)
def test_binary_on_integers_of_both_signs(name):
    assert_operator(name, integers(7, 4), i32([3, -3, 2, -5]))


@pytest.mark.parametrize("name", ["ADD", "DIV", "MUL", "SUB"])
def test_binary_with_fused_activation(name):
    assert_operator(name, X, floats(7), fusedActivationFunction=Fused.RELU6)


def test_pow():
    assert_operator("POW", POSITIVE, floats(5, 1))


def test_atan2_in_every_quadrant_and_on_the_axes():
    y, x = np.meshgrid(*[np.float32([-2, -0.5, 0, 1, 3])] * 2)
    assert_operator("ATAN2", Fed(y), Fed(x))


def test_add_n():
    assert_operator("ADD_N", Fed(X), Fed(POSITIVE), X * X)


@pytest.mark.parametrize("name", ["EQUAL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL", "NOT_EQUAL"])
@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_comparison(name, dtype):
    assert_operator(name, integers(3, 5, 7, low=0, high=3, dtype=dtype), np.ones(7, dtype), out=bool)


@pytest.mark.parametrize("name", ["LOGICAL_AND", "LOGICAL_OR"])
def test_logic(name):
    assert_operator(name, FLAGS, FLAGS[0, 0])


def test_logical_not():
    assert_operator("LOGICAL_NOT", FLAGS)


@pytest.mark.parametrize("condition", [FLAGS, np.array([True, False])], ids=["elements", "rows"])
def test_select(condition):
    assert_operator("SELECT", Fed(condition), Fed(X), POSITIVE, out=np.float32)


@pytest.mark.parametrize(("x", "y"), [(X, floats(7)), (POSITIVE > 1, floats(7) > 0)], ids=["float", "bool"])
def test_select_v2_broadcasts(x, y):
    assert_operator("SELECT_V2", Fed(FLAGS[0, :, :, :1]), Fed(x), y, out=x.dtype)


@pytest.mark.parametrize(
    ("x", "dtype"),
    [(X, np.int32), (X.round(), bool), (FLAGS, np.float32), (integers(3, 5), np.int64), (X, np.float16)],
)
def test_cast(x, dtype):
    assert_operator("CAST", x, out=dtype)


@pytest.mark.parametrize("name", ["MEAN", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD", "SUM"])
@pytest.mark.parametrize(("axes", "keep"), [([1, 2], False), (-1, True), ([0, 3, -1], False)], ids=str)
def test_reduction(name, axes, keep):
    assert_operator(name, POSITIVE, axes, keepDims=keep)


def test_reduction_over_no_axes_changes_nothing():
    assert_operator("SUM", X, [], keepDims=False)


@pytest.mark.parametrize(("name", "flags"), [("REDUCE_ALL", X > -3), ("REDUCE_ANY", X > 3)])
def test_logical_reduction(name, flags):
    assert_operator(name, flags, [2], keepDims=False)


@pytest.mark.parametrize("name", ["ARG_MAX", "ARG_MIN"])
@pytest.mark.parametrize(("axis", "dtype"), [(1, "INT32"), (-1, "INT64")])
def test_first_extreme_index(name, axis, dtype):
    assert_operator(name, X.round(), axis, out=dtype, outputType=getattr(TensorType, dtype))


@pytest.mark.parametrize("count", [3, Fed(i32(2))], ids=["constant", "run-time"])
def test_top_k(count):
    assert_operator("TOPK_V2", Fed(X), count, out=[np.float32, np.int32])


@pytest.mark.parametrize("exclusive", [False, True])
@pytest.mark.parametrize("reverse", [False, True])
def test_cumsum(exclusive, reverse):
    assert_operator("CUMSUM", X, -2, exclusive=exclusive, reverse=reverse)


@pytest.mark.parametrize("shape", [(3, 7), (2, 3, 7), (2, 3, 5, 7)], ids=str)
@pytest.mark.parametrize("keep", [False, True])
def test_fully_connected(shape, keep):
    options = {"keepNumDims": keep, "fusedActivationFunction": Fused.RELU}
    assert_operator("FULLY_CONNECTED", floats(*shape), floats(9, 7), floats(9), **options)


def test_fully_connected_flattens_whatever_makes_a_row():
    assert_operator("FULLY_CONNECTED", X, floats(9, 35), None, keepNumDims=False)


@pytest.mark.parametrize("keep", [False, True])
def test_fully_connected_with_run_time_weights(keep):
    assert_operator("FULLY_CONNECTED", Fed(X), Fed(floats(9, 7)), Fed(floats(9)), keepNumDims=keep)


@pytest.mark.parametrize("adjoint_x", [False, True])
@pytest.mark.parametrize("adjoint_y", [False, True])
def test_batch_matmul(adjoint_x, adjoint_y):
    x = X.swapaxes(-1, -2).copy() if adjoint_x else X
    matrix = (9, 7) if adjoint_y else (7, 9)
    assert_operator("BATCH_MATMUL", Fed(x), Fed(floats(3, *matrix)), adjX=adjoint_x, adjY=adjoint_y)
    assert_operator("BATCH_MATMUL", x, floats(1, *matrix), adjX=adjoint_x, adjY=adjoint_y)


@pytest.mark.parametrize("name", ["COMPLEX_ABS", "IMAG", "REAL", "CAST"])
@pytest.mark.parametrize(("shape", "lengths"), [((3, 1, 13), [1, 16]), ((3, 5, 11), [4, 8])], ids=str)
def test_spectrum(name, shape, lengths):
    model = Model()
    spectrum = model.op("RFFT2D", model.input(floats(*shape), dynamic=[0]), i32(lengths), out=np.complex64)
    rows = model.op("RESHAPE", spectrum, i32([-1, lengths[1] // 2 + 1]), out=np.complex64)
    assert_matches(model.returns(model.op(name, rows)), kernels=DEFAULT)


def test_real_numbers_cast_to_complex_have_no_imaginary_part():
    model = Model()
    numbers = model.op("CAST", model.input(X), out=np.complex64)
    assert_matches(model.returns(model.op("REAL", numbers), model.op("IMAG", numbers)), kernels=DEFAULT)
