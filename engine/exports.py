"""The names that `engine` offers, but for `optimize`."""

from engine.backends import backend_failures, check_backends, import_libraries, list_backends
from engine.control import ModelLimits, RunControl
from engine.description import (
    Accuracy,
    BackendInfo,
    Batching,
    Description,
    LayerInfo,
    RaisedLayer,
    Summary,
    TaskInfo,
    TensorInfo,
)
from engine.editions import EDITION, FIRST_EDITION
from engine.encoding.encoder import DEVICE_TOKENS, Encoder, Item, batches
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
from engine.generation.model import Decoder
from engine.generation.sampling import Sampling
from engine.generation.sequence import Completion, Wishes
from engine.ir.dtypes import dtype_name, numpy_dtype
from engine.network import Network, load
from engine.options import TEXT_OPTIONS, Options
from engine.pipeline.timing import Timing, Timings, time_networks
from engine.runtime.feeds import convert_tensor
from engine.runtime.host import default_threads, fingerprint, memory_limit
from engine.runtime.measurements import LayerMeasurement
from engine.runtime.runner import RunResult, uses_a_device
from engine.saving import read_description, read_example_inputs
from engine.text.model import TextModel
from engine.text.reading import Tokens
from engine.workers import worker_bytes

__all__ = [
    "DEVICE_TOKENS",
    "EDITION",
    "FIRST_EDITION",
    "TEXT_OPTIONS",
    "Accuracy",
    "BackendInfo",
    "Batching",
    "BuildFailed",
    "Cancelled",
    "Completion",
    "ConflictingPrecision",
    "DamagedNetwork",
    "Decoder",
    "Description",
    "Encoder",
    "EngineError",
    "InvalidInput",
    "InvalidModel",
    "InvalidOptions",
    "Item",
    "LayerInfo",
    "LayerMeasurement",
    "ModelLimits",
    "Network",
    "NoBackend",
    "Options",
    "RaisedLayer",
    "RunControl",
    "RunResult",
    "Sampling",
    "Summary",
    "TaskInfo",
    "TensorInfo",
    "TextModel",
    "Timing",
    "Timings",
    "Tokens",
    "TooLarge",
    "UnsupportedLayer",
    "Wishes",
    "backend_failures",
    "batches",
    "check_backends",
    "convert_tensor",
    "default_threads",
    "dtype_name",
    "fingerprint",
    "import_libraries",
    "list_backends",
    "load",
    "memory_limit",
    "numpy_dtype",
    "read_description",
    "read_example_inputs",
    "time_networks",
    "uses_a_device",
    "worker_bytes",
]
