"""Requests that CpuAcc packs get what each gets alone, whatever the graph does between its products."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from engine import Cancelled, InvalidInput, Options, RunControl, TooLarge, optimize
from engine.control import Run
from tests.engine.models import FP16, Model, normal, onnx_runtime, weights

lanes = pytest.importorskip("engine.backends.cpu_acc.lanes")

WIDTH = 24
LENGTHS = [(1, 3), (2, 40), (1, 1), (1, 81), (3, 17), (1, 50), (1, 3)]


def product(model, x):
    return model.MatMul(x, weights(WIDTH, WIDTH))


def over_tokens(model, x):
    return model.ReduceMax(x, axes=[1])


BETWEEN = {
    "rows only": lambda m, x: m.LayerNormalization(m.Add(m.Tanh(product(m, x)), x), normal(WIDTH)),
    "a residual that broadcasts": lambda m, x: m.Add(product(m, x), over_tokens(m, x)),
    "a product that broadcasts": lambda m, x: m.Add(product(m, over_tokens(m, x)), x),
    "one number for each row": lambda m, x: m.Mul(product(m, x), m.ReduceMax(x, axes=[2])),
    "a norm that is written out": lambda m, x: m.Div(
        y := product(m, x), m.Sqrt(m.ReduceMean(m.Pow(y, 2.0), axes=[-1]))
    ),
    "a choice and a softmax in each row": lambda m, x: m.Softmax(
        m.Where(m.Less(y := product(m, x), 0.0), x, y)
    ),
    "a constant that adds rows": lambda m, x: m.Mul(product(m, over_tokens(m, x)), normal(5, WIDTH)),
    "a norm over tokens": lambda m, x: m.LayerNormalization(product(m, x), np.float32([2]), axis=1),
    "a softmax over tokens": lambda m, x: m.Softmax(product(m, x), axis=1),
    "rows as wide as the text": lambda m, x: m.MatMul(
        m.Tanh(m.MatMul(product(m, x), m.Transpose(x, perm=[0, 2, 1]))), x
    ),
}


def built(between, threads=2, **options):
    model = Model()
    x = model.input("x", ["batch", "seq", WIDTH])
    source = model.build(product(model, between(model, model.Tanh(product(model, x)))))
    return source, optimize(source, Options(backends=["CpuAcc"], **options), threads=threads)._plan


def feeds():
    random = np.random.default_rng(0)
    return [{"x": random.standard_normal((*shape, WIDTH), np.float32)} for shape in LENGTHS]


def only(outputs):
    [output] = outputs.values()
    return output


@pytest.mark.parametrize(
    ("count", "on_one_thread"),
    [(3, False), (len(LENGTHS), False), (len(LENGTHS), True)],
    ids=["one lane", "a lane for each thread", "one thread"],
)
@pytest.mark.parametrize("name", BETWEEN)
def test_each_request_gets_its_own_answer(name, count, on_one_thread):
    source, plan = built(BETWEEN[name])
    for feed, outputs in zip(
        feeds(), plan.run_each(feeds()[:count], Run(on_one_thread=on_one_thread)), strict=False
    ):
        assert_allclose(only(outputs), only(onnx_runtime(source, feed)), atol=1e-4)


def test_the_rows_are_really_joined(monkeypatch):
    """A step that is wrongly said to keep rows apart then mixes the requests."""
    monkeypatch.setattr("engine.backends.cpu_acc.program.works_on_rows", lambda layer, graph: True)
    source, plan = built(lambda model, x: model.Softmax(x, axis=0))
    found = np.concatenate([only(outputs) for outputs in plan.run_each(feeds()[::6], Run())], axis=1)
    together = np.concatenate([feed["x"] for feed in feeds()[::6]], axis=1).swapaxes(0, 1)
    assert_allclose(found.swapaxes(0, 1), only(onnx_runtime(source, {"x": together})), atol=1e-4)


def test_an_overflow_a_fault_a_limit_and_a_cancellation_all_come_through():
    _, plan = built(BETWEEN["rows only"], **FP16)
    plan.run_each([*feeds(), {"x": np.full((1, 2, WIDTH), 1e6, np.float32)}], run := Run())
    assert run.overflows
    with pytest.raises(InvalidInput, match="does not suit"):
        plan.run_each([*feeds(), {"x": normal(1, 2, WIDTH + 1)}], Run())
    with pytest.raises(TooLarge):
        plan.run_each(feeds(), Run(RunControl(1000)))
    (control := RunControl()).cancel()
    with pytest.raises(Cancelled):
        plan.run_each(feeds(), Run(control))


@given(st.lists(st.integers(0, 700), min_size=1, max_size=12), st.integers(1, 4))
def test_every_request_is_dealt_to_one_lane(rows, threads):
    dealt = lanes.deal(rows, threads)
    assert sorted(position for lane in dealt for position in lane) == list(range(len(rows)))
    assert len(dealt) == 1 or len(dealt) >= threads
