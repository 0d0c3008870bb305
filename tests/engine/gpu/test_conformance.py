"""Holds GpuAcc to CpuRef in each of its three ways of running: plainly, replayed, and layer by layer."""

import os

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine import ModelLimits, UnsupportedLayer, optimize
from engine.backends.gpu_acc.operators import OPERATORS
from engine.control import Run
from engine.importers import import_model
from engine.passes.lower import lower
from engine.passes.simplify import simplify
from tests.engine.backends import cases as shared
from tests.engine.backends.test_conformance import EXTRA_PRECISIONS, PRECISIONS, assert_agrees, plan_on
from tests.engine.backends.test_cpu_acc_images import NEAR_TIES, resized_line
from tests.engine.gpu import cases as own
from tests.engine.models import distance, literal, onnx_runtime

CASES = shared.CASES | own.CASES
# The libraries round a Conv before its bias, and attention's shares before they are applied.
ROUNDED_TWICE = ("Attention", "Conv", "ConvTranspose")


def other_values(feed):
    return {name: np.flip(array) if array.dtype.kind == "f" else array for name, array in feed.items()}


@pytest.mark.parametrize("op", [kind.rpartition(".")[2] for kind in OPERATORS])
@settings(max_examples=int(os.environ.get("CONFORMANCE_EXAMPLES", "6")))
@given(data=st.data())
def test_gpu_acc_agrees_with_cpu_ref(device, op, data):
    draw = shared.Draw(data)
    outputs = CASES[op](draw, op)
    model = draw.build(*([outputs] if isinstance(outputs, str) else outputs))
    graph = simplify(import_model(model, ModelLimits()))

    for precision in PRECISIONS + [extra for extra in EXTRA_PRECISIONS.get(op, []) if "scope" in extra]:
        lowered = lower(graph, literal(**precision).lowering)
        reference = plan_on(lowered, "CpuRef")
        try:
            plan = plan_on(lowered, "GpuAcc")
        except UnsupportedLayer as error:
            assert "has no dilation" in str(error)
            return
        [wanted], [ran] = ([layer for layer in each.layers if layer.op == op] for each in (reference, plan))
        rounds = (op, precision.get("scope")) == ("Conv", "matmul")
        assert (ran.dtype, ran.weight_dtype) == (wanted.dtype, wanted.weight_dtype)
        assert ran.output_dtype == (wanted.dtype if rounds else wanted.output_dtype)

        expected = reference.run(draw.feed, Run())
        runs = [Run(), Run(), Run(observer=lambda *_: None)]
        answers = [plan.run(draw.feed, runs[0])]
        plan.run(other_values(draw.feed), Run())  # This one is recorded.
        answers += [plan.run(draw.feed, run) for run in runs[1:]]
        assert not any(run.overflows for run in runs)
        for name, actual in (pair for answer in answers for pair in answer.items()):
            if op in ROUNDED_TWICE:
                assert (actual.dtype, actual.shape) == (expected[name].dtype, expected[name].shape)
                allowed = max(5e-5, 2 * float(ml_dtypes.finfo(ran.output_dtype).eps))
                np.testing.assert_allclose(
                    actual, expected[name], 0, allowed * np.abs(expected[name]).max(initial=1)
                )
            else:
                assert_agrees(actual, expected[name], ran.output_dtype)


def test_every_operator_has_a_kernel(simulated):
    from engine.backends.gpu_acc.kernels import KERNELS, ragged

    assert KERNELS.keys() == {*OPERATORS, "Convert", *ragged.KERNELS}


@pytest.mark.parametrize("case", NEAR_TIES)
def test_resize_near_ties_picks_what_onnx_runtime_does(device, case):
    model, result = resized_line(*case)
    proto = model.build(result)
    network = optimize(proto, literal(backends=["GpuAcc"]))
    assert distance(network.run(model.feed), onnx_runtime(proto, model.feed)) == 0
