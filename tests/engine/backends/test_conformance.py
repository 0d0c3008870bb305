"""Holds every backend to CpuRef, for each operator and dtype that it claims."""

import os
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine import ModelLimits
from engine.backends import BACKENDS, backend_class
from engine.backends.cpu_acc import ISA_VARIABLE
from engine.backends.cpu_acc.kernels import usable_sets
from engine.backends.cpu_acc.translate import RULES
from engine.control import Run
from engine.importers import import_model
from engine.ir import traits
from engine.passes.lower import lower
from engine.passes.simplify import simplify
from engine.placement.assign import Policy
from engine.runtime.compiler import Compiler
from tests.engine.backends.cases import CASES, Draw
from tests.engine.backends.decoder_cases import OWN_CASES, graph_of
from tests.engine.models import BF16, FP16, literal

PRECISIONS = [{}, FP16, BF16 | {"scope": "network"}]
STORAGE_PRECISIONS = [half | {"scope": scope} for half in (FP16, BF16) for scope in ("matmul", "weights")]
EXTRA_PRECISIONS = {
    "Conv": STORAGE_PRECISIONS,
    "FullyConnected": [*STORAGE_PRECISIONS, {"hybrid_int8": True}, FP16 | {"hybrid_int8": True}],
    "ConvTranspose": STORAGE_PRECISIONS[1::2],
    "Gather": STORAGE_PRECISIONS[1::2],
}
RIVALS = [
    (backend.id, isa)
    for backend in BACKENDS
    for isa in (usable_sets() if backend.id == "CpuAcc" else [""])
    if backend.id != "CpuRef" and backend().info().available
]


def plan_on(graph, backend, isa=""):
    with mock.patch.dict(os.environ, {ISA_VARIABLE: isa}):
        return Compiler(Policy.of(literal(backends=[backend]), {}), threads=2).build(graph).plan


def assert_agrees(actual, expected, dtype):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected)
        return
    # Sums may differ in their last float32 bits, and that may tip one rounding to 16 bits.
    last_place = float(ml_dtypes.finfo(dtype).eps)
    np.testing.assert_allclose(actual, expected, last_place, 3e-6 * np.abs(expected).max(initial=1))
    if dtype != "float32":
        assert np.count_nonzero(np.abs(actual - expected) > 1e-5) <= 2 + expected.size // 50


@pytest.mark.parametrize("op", CASES)
@settings(max_examples=int(os.environ.get("CONFORMANCE_EXAMPLES", "12")))
@given(data=st.data())
def test_backends_agree_with_cpu_ref(op, data):
    draw = Draw(data)
    outputs = CASES[op](draw, op)
    graph = simplify(
        import_model(draw.build(*([outputs] if isinstance(outputs, str) else outputs)), ModelLimits())
    )

    for precision in PRECISIONS + EXTRA_PRECISIONS.get(op, []):
        lowered = lower(graph, literal(**precision).lowering)
        reference = plan_on(lowered, "CpuRef")
        expected = reference.run(draw.feed, Run())
        [wanted] = [layer for layer in reference.layers if layer.op == op]
        for backend, isa in RIVALS:
            if backend == "CpuOrt" and precision:
                continue  # It claims float32 alone.
            base = usable_sets().get(isa, isa)
            if isa != base and op not in ("Conv", "ConvTranspose", "FullyConnected"):
                continue  # An extension has only product kernels.
            plan = plan_on(lowered, backend, isa)
            [ran] = [layer for layer in plan.layers if layer.op == op]
            assert (ran.dtype, ran.output_dtype, ran.weight_dtype) == (
                wanted.dtype,
                wanted.output_dtype,
                wanted.weight_dtype,
            )
            assert ran.backend == backend
            assert ran.kernel.endswith((isa, base)) if backend == "CpuAcc" else ran.kernel == "onnxruntime"
            for name, actual in plan.run(draw.feed, Run()).items():
                assert_agrees(actual, expected[name], ran.output_dtype.replace("uint8", "float32"))


@pytest.mark.parametrize("op", OWN_CASES)
@settings(max_examples=int(os.environ.get("CONFORMANCE_EXAMPLES", "12")))
@given(data=st.data())
def test_a_decoders_layers_agree_with_cpu_ref(op, data):
    """No file has these, so each case is written as a layer. Its steps share a cache, if it has one."""
    attributes, constants, steps = OWN_CASES[op](Draw(data))
    graph = lower(graph_of(op, attributes, steps[0], constants), literal().lowering)

    def answers(plan):
        kept = {name: steps[0][name].copy() for name in steps[0].keys() & {"cache"}}
        return [plan.run(feed | kept, Run())["y"] for feed in steps]

    expected = answers(plan_on(graph, "CpuRef"))
    for backend, isa in RIVALS:
        if op == "CachedAttention" and not backend_class(backend).keeps_cache:
            continue
        plan = plan_on(graph, backend, isa)
        assert [(layer.op, layer.backend) for layer in plan.layers] == [(op, backend)]
        for actual, wanted in zip(answers(plan), expected, strict=True):
            assert_agrees(actual, wanted, "float32")


def test_no_backend_of_the_cpu_is_left_out():
    assert {backend for backend, _ in RIVALS} == {"CpuAcc", "CpuOrt"}


def test_every_operator_of_cpu_acc_has_a_case():
    tested_apart = traits.CONTROL_FLOW | traits.RECURRENT | traits.RANDOM
    assert {kind.rpartition(".")[2] for kind in RULES.keys() - tested_apart} == {*CASES, *OWN_CASES}
