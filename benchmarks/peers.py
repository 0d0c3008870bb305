"""The runtimes that Narrowcast is measured against, at their defaults but for the thread count."""

import os
import sys
import tempfile
from pathlib import Path

from timing import Runner

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# OpenVINO falls back to a stub that sends nothing when its telemetry package cannot be imported.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]


def onnx_runtime(model: Path, threads: int) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return lambda feed: session.run(None, feed)


def onnx_runtime_int8(model: Path, threads: int, operators: list[str] | None = None) -> Runner:
    from onnxruntime.quantization import quantize_dynamic

    with tempfile.TemporaryDirectory() as folder:
        quantize_dynamic(model, Path(folder) / "int8.onnx", operators)
        return onnx_runtime(Path(folder) / "int8.onnx", threads)


def onnx_runtime_int8_products(model: Path, threads: int) -> Runner:
    """Its int8 Conv is several times slower than its float32 one, so a model with many is faster without."""
    return onnx_runtime_int8(model, threads, ["MatMul", "Gemm"])


def openvino(model: Path, threads: int) -> Runner:
    return openvino_default(model, threads, INFERENCE_PRECISION_HINT="f32")


def openvino_default(model: Path, threads: int, **hints: str) -> Runner:
    """In bf16, on a CPU that has instructions for it."""
    import openvino

    settings = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY", **hints}
    request = openvino.Core().compile_model(model, "CPU", settings).create_infer_request()
    return lambda feed: request.infer(feed, share_inputs=True, share_outputs=True)
