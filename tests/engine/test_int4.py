"""`reduce_fp32_to_int4` on a model that is no decoder."""

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

import engine

INT4 = {"reduce_fp32_to_int4": True}
RANDOM = np.random.default_rng(0)
SIZES = (100, 64, 64, 40)
MIXING = RANDOM.standard_normal((12, SIZES[0]), np.float32)


def rows(count):
    """Their channels are correlated, as real activations are."""
    noise = 0.1 * RANDOM.standard_normal((count, SIZES[0]), np.float32)
    return {"x": RANDOM.standard_normal((count, len(MIXING)), np.float32) @ MIXING + noise}


def chain():
    weights = [RANDOM.standard_normal(SIZES[at : at + 2], np.float32) / 8 for at in range(3)]
    names = ("x", "a", "b", "y")
    graph = helper.make_graph(
        [helper.make_node("MatMul", [names[at], f"w{at}"], [names[at + 1]], f"layer{at}") for at in range(3)],
        "chain",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["rows", SIZES[0]])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["rows", SIZES[-1]])],
        [numpy_helper.from_array(array, f"w{at}") for at, array in enumerate(weights)],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), weights


MODEL, WEIGHTS = chain()
SAMPLES, UNSEEN = [rows(8) for _ in range(60)], rows(200)
EXACT = np.linalg.multi_dot([UNSEEN["x"], *WEIGHTS])


def error(found, expected=EXACT):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def build(samples=SAMPLES, raised=(), **options):
    return engine.optimize(MODEL, INT4 | {"backends": ["CpuAcc"]} | options, samples, raised=raised)


def test_fitting_on_samples_leaves_less_error_on_other_rows():
    fitted, plain = (error(build(samples, guard=False).run(UNSEEN)["y"]) for samples in (SAMPLES, None))
    assert fitted < 0.6 * plain < 0.1


@pytest.mark.parametrize("more", [{}, {"reduce_fp32_to_fp16": True}])
def test_the_reference_and_the_export_compute_what_the_kernel_does(more, tmp_path):
    network = build(guard=False, **more)
    network.export_onnx(tmp_path / "model.onnx")
    found = network.run(UNSEEN)["y"]
    assert error(build(guard=False, backends=["CpuRef"], **more).run(UNSEEN)["y"], found) < 0.02
    assert error(onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, UNSEEN)[0], found) < 0.02


def test_the_guard_raises_layers_to_int8_first():
    network = build(max_error=0.03)
    assert {layer.dtype for layer in network.accuracy.raised} == {"int8"}
    assert error(network.run(UNSEEN)["y"]) < 0.03
    assert build(max_error=0.03, raised=network.accuracy.raised).summary == network.summary
