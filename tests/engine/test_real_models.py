"""Models from real exporters, against ONNX Runtime."""

import numpy as np
import pytest

from benchmarks import zoo
from engine import Options, optimize
from tests.engine.fallbacks import fallbacks
from tests.engine.models import BF16, FP16, distance, normal, onnx_runtime


def tone(length):
    time = np.arange(length) / 22050
    return np.float32(sum(np.sin(2 * np.pi * 220 * k * time) / k for k in range(1, 5)) / 4)


REQUESTS = {
    "basic_pitch": lambda: [tone(43844).reshape(1, -1, 1)],
    "iris_mlp_pytorch": lambda: [np.float32([[5.1, 3.5, 1.4, 0.2], [6.7, 3.0, 5.2, 2.3]])],
    "mnist_cntk": lambda: [np.float32(normal(1, 1, 28, 28) > 1) * 255],
    "silero_vad": lambda: [tone(576)[None], np.zeros((2, 1, 128), np.float32), np.array(16000)],
    "squeezenet_fp16": lambda: [np.float16(normal(1, 3, 224, 224) * 40)],
}


@pytest.mark.parametrize("precision", [FP16, BF16])
@pytest.mark.parametrize("name", REQUESTS)
def test_a_public_model_meets_its_budget(shared_models, name, precision):
    path = shared_models / f"{name}.onnx"
    unseen = optimize(path, Options(**precision))
    feed = dict(zip((info.name for info in unseen.inputs), REQUESTS[name](), strict=True))
    sampled, expected = optimize(path, Options(**precision), [feed]), onnx_runtime(path, feed)
    assert fallbacks(unseen) + fallbacks(sampled) == []
    assert unseen.accuracy.relative_error <= unseen.accuracy.max_error
    assert distance(unseen.run(feed), expected) <= unseen.accuracy.max_error
    assert distance(sampled.run(feed), expected) <= sampled.accuracy.max_error
    assert any(layer.weight_dtype in ("float16", "bfloat16") for layer in sampled.layers)


ENCODER_DECODER_AND_CNN = ["minilm", "distilgpt2", "resnet50"]
# More encoders, for which CI has no time. They are tested wherever they have been exported.
EXTRA_MODELS = [name for name in ("distilbert", "vit") if (zoo.FOLDER / f"{name}.onnx").exists()]


def model_path(name):
    is_at_hand = name not in zoo.EXPORTS or (zoo.FOLDER / f"{name}.onnx").exists()
    if not is_at_hand:
        pytest.importorskip("torch", reason=f"exporting {name} needs PyTorch: scripts/install --dev --gpu")
    return zoo.path_of(name)


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "limit"), [(FP16, 0.01), (BF16, 0.02)])
@pytest.mark.parametrize("name", ENCODER_DECODER_AND_CNN + EXTRA_MODELS)
def test_a_large_model_runs_whole_on_cpu_acc_in_16_bits(name, precision, limit):
    path, options = model_path(name), Options(**precision)
    feed = zoo.sentences(name) if name in zoo.TEXT_MODELS else zoo.request(name, seed=1)
    network = optimize(path, options)
    error = distance(network.run(feed), onnx_runtime(path, feed))
    print(f"{name} in {options.target}: {error:.2g}")

    assert error < limit
    assert fallbacks(network) == []
    assert network.summary.partitions == 1
    products = [layer for layer in network.layers if layer.op in ("FullyConnected", "Conv")]
    assert len(products) > 24
    assert {(layer.backend, layer.dtype, layer.weight_dtype) for layer in products} == {
        ("CpuAcc", options.target, options.target)
    }
    if precision == FP16:
        assert network.summary.weight_bytes_by_dtype["float16"] >= 0.95 * network.summary.weight_bytes_after
