"""Whatever the scales in a model and its samples, what is published meets its budget. The check here is its own."""

import numpy as np
import pytest

from engine import Options, optimize
from tests.engine.models import Model, only, onnx_runtime

PRECISIONS = [
    {"reduce_fp32_to_fp16": True},
    {"reduce_fp32_to_bf16": True},
    {"hybrid_int8": True},
    {"reduce_fp32_to_int8": True},
    {"reduce_fp32_to_int8": True, "reduce_fp32_to_fp16": True},
]
SLACK = 1.001  # For the rounding of the check itself.


def random_case(random):
    def matrix(depth, columns):
        return np.float32(random.standard_normal((depth, columns)) / depth**0.5)

    def scales(count, chance):
        return np.float32(10 ** random.uniform(-2, 3, count) if random.random() < chance else np.ones(count))

    rows, width, columns = random.integers(24, 120), random.choice([16, 48]), random.choice([2, 3, 10, 40])
    model = Model()
    x = model.input("x", ["rows", int(width)])
    for _ in range(random.integers(1, 4)):
        x = model.Relu(model.MatMul(x, matrix(width, width)))
    shared = matrix(width, 1) * random.choice([0, 0, 30])
    head = (matrix(width, columns) + np.float32(shared)) * scales(columns, 0.4)
    proto = model.build(
        model.Add(model.MatMul(x, head), np.full(columns, random.choice([0, 0, 50]), np.float32))
    )
    data = random.standard_normal((rows, width)) * scales(rows, 0.4)[:, None] * scales(width, 0.2)
    return proto, np.float32(data)


def norms(values, axis=None):
    return np.linalg.norm(values, axis=axis)


@pytest.mark.parametrize("seed", range(60))
def test_a_published_network_meets_its_budget_in_every_view(seed):
    random = np.random.default_rng(seed)
    proto, data = random_case(random)
    budget = float(random.choice([0.005, 0.02, 0.05, 0.15]))
    network = optimize(proto, Options(**PRECISIONS[seed % len(PRECISIONS)], max_error=budget), [data])
    got = np.float64(only(network.run({"x": data})))
    wanted = np.float64(only(onnx_runtime(proto, {"x": data})))
    budget *= SLACK
    assert network.accuracy.relative_error <= budget

    assert (norms(got - wanted, 0) <= budget * norms(wanted, 0)).all(), "each column"
    centred = [scores - scores.mean(1, keepdims=True) for scores in (got, wanted)]
    for ours, theirs in ((got, wanted), centred):
        assert norms(ours - theirs) <= budget * norms(theirs), "all together"
        # A row of few numbers may be near zero by chance.
        sizes = np.maximum(norms(theirs, 1), np.median(norms(theirs, 1)) / wanted.shape[1] ** 2)
        errors = norms(ours - theirs, 1) / sizes
        assert np.median(errors) <= budget, "the usual example"
        assert errors.max() <= 3 * budget, "the worst example"

    lead = wanted.max(1) - wanted[np.arange(len(got)), got.argmax(1)]
    spread = centred[1].max(1)
    assert (lead <= budget * np.maximum(spread, np.median(spread))).all(), "only close calls change"
