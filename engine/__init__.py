"""Lower a model to fp16, bf16 or integers, place its layers on backends, and run it."""

import importlib
import os
from typing import TYPE_CHECKING, Any

# ONNX Runtime uploads telemetry unless this is set before its first import. Every entry point passes here.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

if TYPE_CHECKING:
    from engine.exports import *  # noqa: F403
    from engine.pipeline.optimizer import optimize as optimize
else:

    def __getattr__(name: str) -> Any:
        """On first use. A command's help needs no NumPy, and a process that only serves needs no onnx."""
        if name == "optimize":
            return importlib.import_module("engine.pipeline.optimizer").optimize
        exports = importlib.import_module("engine.exports")
        if name == "__all__":
            return [*exports.__all__, "optimize"]
        if name not in exports.__all__:
            raise AttributeError(f"module 'engine' has no attribute {name!r}")
        return globals().setdefault(name, getattr(exports, name))
