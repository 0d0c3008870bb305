"""Other tests assert that `fallbacks` finds nothing. That means something only while it can find each kind."""

import pytest

import engine.passes.gelu
from engine import Options, optimize
from tests.engine.fallbacks import fallbacks
from tests.engine.models import FP16, Model, mlp, normal
from tests.engine.placement.toys import install, toy


def assert_found(network, sign):
    assert any(sign in text for text in fallbacks(network)), fallbacks(network)


def test_a_sound_build_has_none():
    assert fallbacks(optimize(mlp(), Options(**FP16))) == []


def test_a_rewrite_that_changes_the_answer(monkeypatch):
    monkeypatch.setitem(engine.passes.gelu._CURVES, "Erf", ("none", [0, 0.1]))
    model = Model()
    x = model.given(normal(4, 8))
    gelu = model.Mul(model.Mul(x, model.Add(model.Erf(model.Mul(x, 0.1)), 1.0)), 0.5)
    assert_found(optimize(model.build(gelu), Options(**FP16)), "as it was written")
    with pytest.raises(engine.BuildFailed, match="disagrees with the original"):
        optimize(model.build(gelu), Options(**FP16, backends=["CpuAcc"]))
    stored = optimize(model.build(gelu), Options(**FP16, backends=["CpuAcc"]), edition=engine.FIRST_EDITION)
    assert_found(stored, "nothing narrower was found")


def test_a_partition_that_does_not_compile(monkeypatch):
    install(monkeypatch, toy("CpuAcc", compiles=False), toy("CpuRef"))
    assert_found(optimize(mlp()), "placed again")


def test_an_operator_that_cpu_ref_gets_wrong(monkeypatch):
    monkeypatch.setattr("onnx.reference.ops.op_atan.Atan._run", lambda self, x: (x,))
    model = Model()
    proto = model.build(model.Atan(model.given(normal(4, 8))))
    assert_found(optimize(proto, Options(backends=["CpuRef", "CpuOrt"])), "on the samples it failed")
