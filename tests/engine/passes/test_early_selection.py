"""One position is chosen before the layers that would compute the others in vain, and only then."""

import numpy as np
import pytest

import engine
from engine import optimize
from tests.engine.models import Model, distance, literal, normal, onnx_runtime, ops, weights
from tests.engine.passes.test_simplify import simplified

END = np.iinfo(np.int64).max
SELECTIONS = {
    "first": lambda model, x: model.Gather(x, 0, axis=1),
    "last": lambda model, x: model.Gather(x, -1, axis=-2),
    "first, kept as an axis": lambda model, x: model.Slice(x, [0], [1], [1]),
    "last, kept as an axis": lambda model, x: model.Slice(x, [-1], [END], [1], [1]),
}


def tokens_of(model):
    model.feed["x"] = normal(2, 5, 8)
    return model.Softmax(model.input("x", ["batch", "seq", 8]), axis=1)


def feed_forward(model, x, norm_axis=2):
    hidden = model.Relu(model.Add(model.MatMul(x, weights(8, 12)), normal(12)))
    joined = model.Add(model.Mul(model.MatMul(hidden, weights(12, 8)), normal(8)), x)
    return model.LayerNormalization(joined, normal(8), normal(8, seed=1), axis=norm_axis), hidden


@pytest.mark.parametrize("selection", SELECTIONS)
def test_a_block_runs_on_the_chosen_token_alone(selection):
    model = Model()
    block, _ = feed_forward(model, tokens_of(model))
    assert simplified(model, SELECTIONS[selection](model, block)) == [
        "Softmax", "Slice" if "axis" in selection else "Gather",
        "FullyConnected", "Relu", "FullyConnected", "Mul", "Add", "LayerNormalization",
    ]  # fmt: skip


def test_what_is_also_an_output_is_computed_whole():
    model = Model()
    block, hidden = feed_forward(model, tokens_of(model))
    assert simplified(model, SELECTIONS["first"](model, block), hidden) == [
        "Softmax", "FullyConnected", "Relu", "Gather", "FullyConnected", "Mul", "Gather", "Add", "LayerNormalization",
    ]  # fmt: skip


@pytest.mark.parametrize(
    "choose",
    [
        lambda model, x: model.Gather(x, 0, axis=2),
        lambda model, x: model.Gather(x, [0], axis=1),
        lambda model, x: model.Slice(x, [0], [2], [1]),
        lambda model, x: model.Slice(x, [0, 0], [1, 1], [1, 2]),
        lambda model, x: model.Gather(model.Add(x, normal(5, 8)), 0, axis=1),
        lambda model, x: model.Gather(model.LayerNormalization(x, normal(5, 8), axis=1), 0, axis=1),
        lambda model, x: model.Gather(model.Softmax(x, axis=1), 0, axis=1),
    ],
)
def test_other_choices_and_layers_that_mix_positions_stay(choose):
    model = Model()
    model.feed["x"] = normal(2, 5, 8)
    product = model.MatMul(model.input("x", ["batch", 5, 8]), weights(8, 8))
    assert simplified(model, choose(model, product))[0] == "FullyConnected"


def test_inputs_whose_lengths_differ_are_still_refused():
    model = Model()
    left, right = (model.input(name, ["batch", "seq", 8]) for name in ("left", "right"))
    proto = model.build(model.Gather(model.Add(model.MatMul(left, weights(8, 8)), right), 0, axis=1))
    network, feed = optimize(proto, literal()), {"left": normal(2, 5, 8), "right": normal(2, 1, 8)}
    assert distance(network.run(feed), onnx_runtime(proto, feed)) < 1e-6, ops(network)
    with pytest.raises(engine.InvalidInput, match="do not broadcast"):
        network.run(feed | {"right": normal(2, 4, 8)})
