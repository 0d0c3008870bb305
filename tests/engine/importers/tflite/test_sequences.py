"""The LSTM and control flow against LiteRT."""

import numpy as np
import pytest

from engine import FIRST_EDITION, InvalidInput, optimize
from tests.engine.importers.tflite.files import Fused, Model, floats, i32, integers
from tests.engine.importers.tflite.oracle import DEFAULT, LiteRT, assert_matches, assert_streams, node_counts

BATCH, FEATURES, UNITS = 3, 5, 7


def lstm(*, steps=9, coupled=False, peepholes=False, projection=False, norms=False, bias=0, **options):
    width = 4 if projection else UNITS
    options = {"fusedActivationFunction": Fused.TANH, "timeMajor": False} | options

    def gates(seed, *shape, count=4, present=True):
        weights = [floats(*shape, seed=10 * seed + gate) / 2 if present else None for gate in range(count)]
        return [None, *weights[1:]] if coupled else weights

    model = Model()
    x = model.input(floats(*((steps, BATCH) if options["timeMajor"] else (BATCH, steps)), FEATURES))
    y = model.op(
        "UNIDIRECTIONAL_SEQUENCE_LSTM",
        x,
        *gates(1, UNITS, FEATURES),
        *gates(2, UNITS, width),
        *gates(3, UNITS, count=3, present=peepholes),
        *(None if vector is None else vector + bias for vector in gates(4, UNITS)),
        *((floats(width, UNITS), floats(width)) if projection else (None, None)),
        model.tensor(shape=(BATCH, width), isVariable=True),
        model.tensor(shape=(BATCH, UNITS), isVariable=True),
        *gates(5, UNITS, present=norms),
        **options,
    )
    return model.returns(y)


@pytest.mark.parametrize(
    "variant",
    [
        {},
        {"timeMajor": True},
        {"coupled": True},
        {"peepholes": True, "timeMajor": True},
        {"projection": True, "projClip": 0.4},
        {"norms": True, "peepholes": True},
        {"cellClip": 0.3},
        {"cellClip": 10.0, "steps": 41, "bias": 2},
        {"fusedActivationFunction": Fused.RELU},
    ],
    ids=str,
)
def test_sequence_lstm(variant):
    assert_matches(lstm(**variant), tolerance=1e-4)


@pytest.mark.parametrize("variant", [{"steps": 1}, {"steps": 3}, {"steps": 1, "projection": True}], ids=str)
def test_an_lstm_streams_through_its_state(variant):
    assert_streams(lstm(**variant))


def test_only_an_lstm_over_a_whole_sequence_may_be_sent_without_its_state():
    whole, streaming = lstm(), lstm(steps=1)
    [expected] = LiteRT(bytes(whole)).run(whole.feed).values()
    np.testing.assert_allclose(
        next(iter(optimize(bytes(whole)).run(whole.feed).values())), expected, atol=1e-4
    )
    with pytest.raises(InvalidInput, match="missing inputs"):
        optimize(bytes(streaming)).run(streaming.feed)
    stored = optimize(bytes(streaming), edition=FIRST_EDITION)
    assert len(stored.run(streaming.feed)) == len(stored.description.outdated) == 1


def test_lstm_is_one_node_when_its_cell_clip_cannot_be_reached():
    assert node_counts(lstm(steps=9, cellClip=10.0))["LSTM"] == 1
    assert node_counts(lstm(steps=11, cellClip=10.0))["LSTM"] == 0


@pytest.mark.parametrize("is_int8", [False, True], ids=["dynamic range", "int8"])
def test_quantised_lstm_runs_its_cell_in_float32(is_int8):
    model = Model()

    def tensor(dtype, scale, **fields):
        return {"dtype": dtype, "scale": scale} | fields if is_int8 else fields

    def gates(width):
        weights = (integers(UNITS, width, low=-127, high=128, dtype=np.int8, seed=gate) for gate in range(4))
        return [model.constant(matrix, scale=0.004) for matrix in weights]

    x = floats(BATCH, 9, FEATURES)
    biases = [floats(UNITS, seed=gate) for gate in range(4)]
    if is_int8:
        biases = [model.constant(i32(bias / 0.00016), scale=0.00016) for bias in biases]
    y = model.op(
        "UNIDIRECTIONAL_SEQUENCE_LSTM",
        model.input((x * 25).astype(np.int8), scale=0.04) if is_int8 else model.input(x),
        *gates(FEATURES),
        *gates(UNITS),
        *(None, None, None, *biases, None, None),
        model.tensor(**tensor(np.int8, 1 / 128, shape=(BATCH, UNITS), isVariable=True)),
        model.tensor(**tensor(np.int16, 2**-11, shape=(BATCH, UNITS), isVariable=True)),
        out=model.tensor(**tensor(np.int8, 1 / 128)),
        fusedActivationFunction=Fused.TANH,
    )
    if is_int8:
        model.table.operators[0].intermediates = [model.tensor(np.int8, scale=1 / 128) for _ in range(5)]
    assert_matches(model.returns(y), tolerance=0.01, steps=2)


def test_if_runs_the_chosen_branch():
    model, x = Model(), floats(1, 5, 7, 3)
    then, otherwise = model.subgraph(), model.subgraph()
    then.returns(then.op("MUL", then.input(x), floats(3)))
    otherwise.returns(otherwise.input(x))
    flag, image = model.input(np.array([True]), name="flag"), model.conv(model.input(x), 3, 3)
    model.returns(
        model.op("IF", flag, image, thenSubgraphIndex=then.index, elseSubgraphIndex=otherwise.index)
    )
    assert_matches(model, feeds=[model.feed | {"flag": np.array([flag])} for flag in (True, False)])


def test_while_carries_state_that_grows():
    model = Model()
    state = i32(0), i32(3), floats(1, 5), floats(5, 5)
    test, step = model.subgraph(), model.subgraph()
    count, limit, *_ = map(test.input, state)
    test.returns(test.op("LESS", count, limit, out=bool))
    count, limit, rows, weights = map(step.input, state)
    grown = step.op("CONCATENATION", rows, step.op("FULLY_CONNECTED", rows, weights, None), axis=0)
    step.returns(step.op("ADD", count, i32(1), out=np.int32), limit, grown, weights)

    inputs = state[0], model.input(state[1], name="limit"), model.input(state[2]), state[3]
    dtypes = [value.dtype for value in state]
    results = model.op(
        "WHILE", *inputs, out=dtypes, condSubgraphIndex=test.index, bodySubgraphIndex=step.index
    )
    model.returns(results[0], results[2])
    assert_matches(model, feeds=[model.feed | {"limit": i32(limit)} for limit in (3, 0)], tolerance=1e-4)


def test_composite_is_its_decomposition():
    model, x = Model(), floats(3, 5)
    parts = model.subgraph()
    inner = parts.input(x)
    parts.returns(parts.op("MUL", inner, parts.op("LOGISTIC", inner)))
    y = model.input(x)
    for _ in range(2):
        operator_options = {"decompositionSubgraphIndex": parts.index, "compositeAttributes": [0]}
        y = model.op("STABLEHLO_COMPOSITE", y, **operator_options)
        model.file.subgraphs[0].operators[-1].builtinOptions2.name = "test.silu"
    assert_matches(model.returns(y), kernels=DEFAULT)
