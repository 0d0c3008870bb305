"""SVDF against LiteRT."""

import numpy as np
import pytest

from engine.errors import InvalidModel, UnsupportedLayer
from engine.importers.tflite import convert
from tests.engine.importers.tflite.files import Fused, Model, floats, integers
from tests.engine.importers.tflite.oracle import assert_matches, assert_streams

BATCH, INPUTS, FILTERS, MEMORY = 3, 16, 12, 5


def svdf(graph, x, *, weights=None, bias=True, state=None, rank=2, **options):
    weights = weights or (floats(FILTERS, INPUTS), floats(FILTERS, MEMORY))
    state = state or graph.tensor(shape=(BATCH, FILTERS * MEMORY), isVariable=True)
    bias = floats(FILTERS // rank) if bias is True else bias
    return graph.op("SVDF", x, *weights, bias, state, rank=rank, **options)


def int8(*shape):
    return integers(*shape, low=-127, high=128, dtype=np.int8)


@pytest.mark.parametrize("activation", [Fused.NONE, Fused.RELU, Fused.RELU6, Fused.TANH])
@pytest.mark.parametrize(("rank", "bias"), [(1, True), (2, None), (4, True)])
def test_in_float32(rank, bias, activation):
    model = Model()
    x = model.input(floats(BATCH, INPUTS), dynamic=[0] * (rank == 2))
    y = svdf(model, x, rank=rank, bias=bias, fusedActivationFunction=activation)
    assert_matches(model.returns(y))


@pytest.mark.parametrize("asymmetric", [False, True])
def test_with_dynamic_range_weights(asymmetric):
    model = Model()
    weights = [model.constant(int8(FILTERS, size), scale=0.01) for size in (INPUTS, MEMORY)]
    x = model.input(floats(BATCH, INPUTS))
    y = svdf(model, x, weights=weights, asymmetricQuantizeInputs=asymmetric)
    assert_matches(model.returns(y))


@pytest.mark.parametrize("state_scale", [2**-10, 2**-15], ids=["in range", "saturated"])
@pytest.mark.parametrize("zero_point", [-128, 3])
def test_in_integers(zero_point, state_scale):
    model = Model()
    time_weights = integers(FILTERS, MEMORY, low=-9000, high=9000, dtype=np.int16)
    y = svdf(
        model,
        model.input(int8(BATCH, INPUTS), scale=0.02, zero_point=5),
        weights=[
            model.constant(int8(FILTERS, INPUTS), scale=0.005),
            model.constant(time_weights, scale=1e-4),
        ],
        bias=model.constant(integers(FILTERS // 2) * 10**6, scale=1e-4 * state_scale),
        state=model.tensor(np.int16, (BATCH, FILTERS * MEMORY), scale=state_scale, isVariable=True),
        out=model.tensor(np.int8, scale=0.04, zero_point=zero_point),
        fusedActivationFunction=Fused.RELU,
    )
    assert_matches(model.returns(y), steps=1)


def test_earlier_frames_count_through_the_state():
    model = Model()
    assert_streams(model.returns(svdf(model, model.input(floats(BATCH, INPUTS)))))


def test_a_state_that_would_not_be_zero_is_refused():
    shared, calling = Model(), Model()
    x, state = shared.input(floats(BATCH, INPUTS)), shared.tensor(shape=(BATCH, 60), isVariable=True)
    shared.returns(svdf(shared, x, state=state), svdf(shared, x, state=state))
    body = calling.subgraph()
    body.returns(svdf(body, body.input(floats(BATCH, INPUTS))))
    x = calling.input(floats(BATCH, INPUTS))
    calling.returns(calling.op("STABLEHLO_COMPOSITE", x, decompositionSubgraphIndex=body.index))
    for model in (shared, calling):
        with pytest.raises(
            UnsupportedLayer, match="SVDF in a called subgraph, or with a state that is shared"
        ):
            convert(bytes(model))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"rank": 5}, "rank of 5 does not divide its 12 filters"),
        ({"rank": 0, "bias": None}, "rank is 0"),
        ({"weights": (floats(12, INPUTS), floats(8, MEMORY))}, r"shaped \[3, 16\], \[12, 16\], \[8, 5\]"),
    ],
)
def test_operands_that_do_not_fit_are_named(fault, message):
    model = Model()
    with pytest.raises(InvalidModel, match=message):
        convert(bytes(model.returns(svdf(model, model.input(floats(BATCH, INPUTS)), **fault))))
