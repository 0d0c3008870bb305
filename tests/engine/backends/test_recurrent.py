"""CpuAcc's LSTM, GRU and RNN, against ONNX Runtime."""

import itertools
import threading

import numpy as np
import onnx
import pytest

from engine import Options, RunControl, optimize
from engine.backends.cpu_acc import ISA_VARIABLE
from engine.backends.cpu_acc.kernels import usable_sets
from engine.errors import Cancelled, InvalidInput, TooLarge
from tests.engine.models import BF16, FP16, Model, distance, literal, normal, onnx_runtime

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
VARIANTS = [
    ("RNN", {}),
    ("RNN", {"activations": ["Relu"]}),
    ("GRU", {}),
    ("GRU", {"linear_before_reset": 1}),
    ("LSTM", {}),
    ("LSTM", {"activations": ["Sigmoid", "Relu", "Sigmoid"]}),
]
NATIVE = {"backends": ["CpuAcc"]}


def recurrent(op, direction="forward", *, full=True, steps=5, batch=3, hidden=19, wanted=None, **attributes):
    """With `full`, it has every optional input."""
    model, sides, rows = Model(), 1 + (direction == "bidirectional"), GATES[op] * hidden
    if "activations" in attributes:
        attributes["activations"] = attributes["activations"] * sides
    x = model.given(normal(steps, batch, 7))
    inputs = [normal(sides, rows, 7, scale=0.4), normal(sides, rows, hidden, seed=1, scale=hidden**-0.5)]
    if full:
        lengths = np.int32([(steps - 2 * row) % (steps + 1) for row in range(batch)])
        inputs += [normal(sides, 2 * rows), model.given(lengths), model.given(normal(sides, batch, hidden))]
        if op == "LSTM":
            inputs += [model.given(normal(sides, batch, hidden, seed=2)), normal(sides, 3 * hidden)]
    outputs = getattr(model, op)(
        x,
        *inputs,
        name="cell",
        outputs=2 + (op == "LSTM"),
        direction=direction,
        hidden_size=hidden,
        **attributes,
    )
    if wanted:
        outputs = model.nodes[-1].output[:] = [name * (at in wanted) for at, name in enumerate(outputs)]
    return model.build(*filter(None, outputs)), model.feed


@pytest.mark.parametrize(("op", "attributes"), VARIANTS, ids=str)
def test_every_direction_agrees_with_onnx_runtime(op, attributes):
    for direction, full in itertools.product(("forward", "reverse", "bidirectional"), (True, False)):
        model, feed = recurrent(op, direction, full=full, batch=4, **attributes)
        network = optimize(model, Options(**NATIVE), [feed])
        assert distance(network.run(feed), onnx_runtime(model, feed)) < 1e-5


@pytest.mark.parametrize("isa", [name for name, base in usable_sets().items() if name == base])
@pytest.mark.parametrize("op", GATES)
def test_long_sequences_agree_in_every_precision_and_instruction_set(op, isa, monkeypatch):
    monkeypatch.setenv(ISA_VARIABLE, isa)
    model, feed = recurrent(op, "bidirectional", steps=23, batch=14, hidden=40)
    for options, dtype, limit in (({}, "float32", 1e-5), (FP16, "float16", 3e-3), (BF16, "bfloat16", 2e-2)):
        network = optimize(model, literal(**options, **NATIVE), [feed], threads=2)
        assert [layer.weight_dtype for layer in network.layers if layer.op == op] == [dtype]
        assert distance(network.run(feed), onnx_runtime(model, feed)) < limit


@pytest.mark.parametrize("wanted", [(1,), (2,), (0, 2)], ids=str)
def test_outputs_may_be_omitted(wanted, tmp_path):
    model, feed = recurrent("LSTM", wanted=wanted)
    network = optimize(model, Options(**FP16, scope="weights", **NATIVE), [feed])
    assert distance(network.run(feed), onnx_runtime(model, feed)) < 2e-3
    assert network.execute(feed, debug=True).measurements["cell"].ms > 0
    network.export_onnx(tmp_path / "export.onnx")
    onnx.checker.check_model(tmp_path / "export.onnx")
    assert distance(onnx_runtime(tmp_path / "export.onnx", feed), network.run(feed)) < 1e-5


@pytest.mark.parametrize("op", GATES)
def test_no_batch_gives_nothing_and_no_steps_leave_the_state(op):
    model, feed = recurrent(op, "bidirectional")
    model.graph.node[0].input[4] = ""
    del model.graph.input[1], feed["input1"]
    network = optimize(model, Options(**NATIVE), [feed])
    y, *state = network.run({name: value[:, :0] for name, value in feed.items()}).values()
    assert y.shape == (5, 2, 0, 19) and {value.shape for value in state} == {(2, 0, 19)}
    y, *state = network.run(feed | {"input0": normal(0, 3, 7)}).values()
    assert y.shape == (0, 2, 3, 19)
    np.testing.assert_array_equal(state, list(feed.values())[1:])


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"input0": normal(5, 3, 8)}, r"must be \[steps, batch, 7\]"),
        ({"input1": np.int32([1, 6, 1])}, "length of 6 does not suit 5 steps"),
        ({"input1": np.int32([1, -1, 1])}, "length of -1"),
        ({"input1": np.int32([1])}, "sequence lengths have the shape"),
        ({"input2": normal(1, 2, 19)}, r"hidden state has the shape \[1, 2, 19\]"),
        ({"input3": normal(2, 3, 19)}, "cell state"),
    ],
)
def test_inputs_that_do_not_fit_are_refused_by_name(change, complaint):
    model, feed = recurrent("LSTM")
    with pytest.raises(InvalidInput, match=f'"cell".*{complaint}'):
        optimize(model, Options(**NATIVE), [feed]).run(feed | change)


def test_a_long_sequence_obeys_the_runs_limits():
    model, feed = recurrent("LSTM", full=False, hidden=512, wanted=(1,))
    network, control = optimize(model, Options(**NATIVE), [feed]), RunControl()
    threading.Timer(0.05, control.cancel).start()
    with pytest.raises(Cancelled):
        network.execute({"input0": np.zeros((2_000_000, 1, 7), np.float32)}, control=control)
    with pytest.raises(TooLarge, match='"cell"'):
        network.execute({"input0": np.zeros((1, 10_000, 7), np.float32)}, control=RunControl(2**20))


def test_a_clipped_cell_goes_to_onnx_runtime():
    model, feed = recurrent("LSTM", clip=0.5)
    [layer] = optimize(model, samples=[feed]).layers
    assert layer.backend == "CpuOrt" and '"clip"' in layer.reason
