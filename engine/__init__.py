"""Lower a model to fp16, bf16 or int8 weights, place its layers on backends, and run it."""

import os
from typing import TYPE_CHECKING, Any

# ONNX Runtime uploads telemetry unless this is set before its first import. Every entry point passes here.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

from engine.backends import backend_failures, check_backends, list_backends
from engine.control import ModelLimits, RunControl
from engine.description import (
    Accuracy,
    BackendInfo,
    Batching,
    Description,
    LayerInfo,
    RaisedLayer,
    Summary,
    TensorInfo,
    TextInfo,
)
from engine.editions import EDITION, FIRST_EDITION
from engine.errors import (
    BuildFailed,
    Cancelled,
    ConflictingPrecision,
    DamagedNetwork,
    EngineError,
    InvalidInput,
    InvalidModel,
    InvalidOptions,
    NoBackend,
    TooLarge,
    UnsupportedLayer,
)
from engine.ir.dtypes import dtype_name, numpy_dtype
from engine.options import Options
from engine.pipeline.timing import Timing, Timings, time_networks
from engine.runtime.feeds import convert_tensor
from engine.runtime.host import default_threads, fingerprint, memory_limit
from engine.runtime.network import (
    LayerMeasurement,
    Network,
    RunResult,
    load,
    read_description,
    read_example_inputs,
)
from engine.text.model import TextModel, Tokens

__all__ = [
    "EDITION",
    "FIRST_EDITION",
    "Accuracy",
    "BackendInfo",
    "Batching",
    "BuildFailed",
    "Cancelled",
    "ConflictingPrecision",
    "DamagedNetwork",
    "Description",
    "EngineError",
    "InvalidInput",
    "InvalidModel",
    "InvalidOptions",
    "LayerInfo",
    "LayerMeasurement",
    "ModelLimits",
    "Network",
    "NoBackend",
    "Options",
    "RaisedLayer",
    "RunControl",
    "RunResult",
    "Summary",
    "TensorInfo",
    "TextInfo",
    "TextModel",
    "Timing",
    "Timings",
    "Tokens",
    "TooLarge",
    "UnsupportedLayer",
    "backend_failures",
    "check_backends",
    "convert_tensor",
    "default_threads",
    "dtype_name",
    "fingerprint",
    "list_backends",
    "load",
    "memory_limit",
    "numpy_dtype",
    "optimize",
    "read_description",
    "read_example_inputs",
    "time_networks",
]

if TYPE_CHECKING:
    from engine.pipeline.optimizer import optimize
else:

    def __getattr__(name: str) -> Any:
        # Building needs the onnx package. A process that only serves saved networks never loads it.
        if name != "optimize":
            raise AttributeError(f"module 'engine' has no attribute {name!r}")
        from engine.pipeline.optimizer import optimize

        return optimize
