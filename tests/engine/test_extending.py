"""The worked examples of docs/internals/extending.md, run as they are printed."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import engine
from engine import Options
from engine.backends import BACKENDS
from engine.ir.formats import QUANTIZED_FORMATS
from engine.passes import simplify
from tests.engine.models import FP16, Model, distance, mlp, named, normal, only, onnx_runtime, weights
from tests.engine.placement.toys import install

EXAMPLES = {}
for code in re.findall(
    r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/internals/extending.md").read_text(), re.S
):
    exec(code, EXAMPLES)
INT12 = EXAMPLES["INT12"]


@pytest.fixture
def int12(monkeypatch):
    monkeypatch.setitem(QUANTIZED_FORMATS, INT12.name, INT12)
    own = Options.lowering.fget
    monkeypatch.setattr(Options, "lowering", property(lambda self: replace(own(self), quantized=INT12)))


def test_a_new_format_is_lowered_run_saved_and_exported(int12, tmp_path):
    model, matrix, feed = Model(), weights(32, 8), {"x": normal(4, 32)}
    proto = model.build(model.MatMul(model.input("x", ["n", 32]), matrix, name="fc"))
    network = engine.optimize(proto, Options(backends=["CpuRef"]), [feed])
    step = np.abs(matrix).max() / 2047
    expected = feed["x"] @ (np.rint(matrix / step) * step)

    assert (named(network, "fc").weight_dtype, named(network, "fc").kernel) == (
        "int16",
        "fully_connected_int12_reference",
    )
    assert network.accuracy.max_error == 0.02
    network.save(tmp_path)
    network.export_onnx(tmp_path / "model.onnx")
    for outputs in (engine.load(tmp_path).run(feed), onnx_runtime(str(tmp_path / "model.onnx"), feed)):
        assert distance(only(outputs), expected) < 1e-6 < distance(only(outputs), feed["x"] @ matrix)


def test_the_guard_raises_it(int12):
    network = engine.optimize(mlp(), Options(backends=["CpuRef"], max_error=1e-5))
    assert {raised.name for raised in network.accuracy.raised} == {"fc0", "fc1"}


def test_a_backend_without_its_kernel_falls_back_and_says_so(int12):
    layer = named(engine.optimize(mlp(), Options(backends=["CpuAcc"])), "fc0")
    assert layer.weight_dtype == "float32"
    assert "it has no int12 arithmetic" in layer.reason


def test_a_new_pass_merges_two_transposes(monkeypatch):
    monkeypatch.setattr(simplify, "_MATCHERS", (*simplify._MATCHERS, EXAMPLES["match_double_transpose"]))
    model = Model()
    first = model.Transpose(model.given(normal(2, 3, 4)), perm=[1, 0, 2], name="first")
    proto = model.build(model.Transpose(first, perm=[0, 2, 1], name="second"))
    network = engine.optimize(proto)
    assert [layer.sources for layer in network.layers] == [["first", "second"]]
    assert distance(network.run(model.feed), onnx_runtime(proto, model.feed)) == 0


def test_a_new_backend_gets_its_layers_and_is_saved_with_them(monkeypatch, tmp_path):
    install(monkeypatch, EXAMPLES["Rectifier"], *BACKENDS)
    engine.optimize(mlp(), Options(**FP16)).save(tmp_path)
    feed = {"x": normal(3, 32)}
    result = engine.load(tmp_path).execute(feed, profile=True)
    [relu] = (layer for layer in result.layers if layer.op == "Relu")
    assert (relu.backend, relu.dtype, relu.kernel) == ("Rectifier", "float32", "relu_numpy")
    assert relu.name in result.measurements
    assert distance(result.outputs, onnx_runtime(mlp(), feed)) < 2e-3
