"""The models in tests/cases, which break other converters."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from engine import Options, optimize
from tests.engine.models import BF16, FP16, distance, literal, onnx_runtime

FOLDER = Path(__file__).parents[2] / "cases"
NAMES = sorted(path.stem for path in FOLDER.glob("*.onnx"))
# How many matrix layers really must stay in float32.
HARMFUL = {
    ("activation-overflow", "float16"): 2,
    ("huge-weights", "float16"): 1,
    ("range-positions", "float16"): 1,
    ("range-positions", "bfloat16"): 1,
}


def load(name):
    arrays = []
    for part in ("inputs", "expected"):
        with np.load(FOLDER / f"{name}.{part}.npz") as file:
            arrays.append(dict(file))
    return FOLDER / f"{name}.onnx", *arrays


@pytest.mark.parametrize("backends", [None, ["CpuRef", "CpuOrt"]])
@pytest.mark.parametrize("precision", [FP16, BF16, BF16 | {"scope": "network"}])
@pytest.mark.parametrize("name", NAMES)
def test_a_case_is_within_budget_with_its_harmless_layers_lowered(name, precision, backends):
    path, feed, expected = load(name)
    options = Options(**precision, backends=backends)
    network = optimize(path, options)
    result = network.execute(feed)

    assert distance(result.outputs, expected) <= options.tolerance.default_max_error
    assert not result.overflowed
    wide = [
        layer
        for layer in network.layers
        if layer.op in ("FullyConnected", "Conv") and layer.dtype != options.target
    ]
    assert len(wide) == HARMFUL.get((name, options.target), 0)
    assert all(layer.reason for layer in wide)


@pytest.mark.parametrize(
    "name", ["activation-overflow", "finfo-min-mask", "huge-weights", "range-positions", "tiny-epsilon"]
)
def test_without_the_guard_these_really_break(name):
    path, feed, expected = load(name)
    outputs = optimize(path, literal(**FP16, backends=["CpuRef"])).run(feed)
    with np.errstate(all="ignore"):
        assert not distance(outputs, expected) <= 0.01


@pytest.mark.parametrize("precision", [FP16, BF16, BF16 | {"scope": "network"}, {"hybrid_int8": True}])
@pytest.mark.parametrize("name", NAMES)
def test_the_exported_model_is_standard_and_gives_the_networks_answer(name, precision, tmp_path):
    path, feed, _ = load(name)
    network = optimize(path, Options(**precision))
    network.export_onnx(tmp_path / "lowered.onnx")
    onnx.checker.check_model(tmp_path / "lowered.onnx", full_check=True)
    if "reduce_fp32_to_bf16" in precision:  # ONNX Runtime cannot run it.
        evaluator = ReferenceEvaluator(str(tmp_path / "lowered.onnx"))
        exported = dict(zip(evaluator.output_names, evaluator.run(None, feed), strict=True))
        # Inside a bfloat16 operator such as Softmax, the evaluator rounds after every step.
        assert distance(exported, network.run(feed)) < (2**-7 if "scope" in precision else 5e-4)
        assert distance(optimize(tmp_path / "lowered.onnx", literal()).run(feed), network.run(feed)) < 2e-3
    else:
        assert distance(onnx_runtime(tmp_path / "lowered.onnx", feed), network.run(feed)) < 2e-3
