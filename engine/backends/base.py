"""What a backend must answer: is it available, does it take this layer, and how does a partition run."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Protocol, runtime_checkable

from engine.control import Run, RunControl
from engine.description import BackendInfo
from engine.errors import EngineError
from engine.ir.graph import Graph, Layer

Executable = Callable[[Sequence[Any], Run], Sequence[Any]]
"""A partition's inputs to its outputs, from any number of threads at once.

It raises `InvalidInput` with a message that starts with the layer at fault, calls `run.observer` for each
of its layers if there is one, and notes overflows in `run.overflows`.
"""

Shortcut = Callable[[Mapping[str, Any], RunControl | None], dict[str, Any] | None]
"""A whole request to its outputs. None unless the feed is just as expected and nothing went wrong."""


@dataclass(frozen=True)
class Expected:
    """An input of a network that is one partition."""

    name: str
    dtype: str
    shape: Sequence[int | None] | None
    position: int | None
    """Among the partition's inputs, if it is read."""


@dataclass(frozen=True)
class Screened:
    """An output of such a partition, and the values that it must not hold."""

    name: str | None
    """None if it is only watched."""
    position: int
    refuses: Literal["nothing", "nan", "non_finite"]
    first_column: bool = False
    """Whether one column speaks for all."""


Feed = Mapping[str, Any]


@dataclass(frozen=True)
class Texts:
    """What a text model that is one partition is given. Every input is [texts, tokens], with no padding."""

    samples: Sequence[Feed]
    """Of one text each, and of several lengths."""
    masks: Sequence[str]
    """The inputs that hold only ones."""
    max_tokens: int
    has_independent_rows: bool
    outputs: Sequence[str] = ()
    watched: Sequence[str] = ()
    """The partition's other outputs, in which a NaN is an alarm."""


@dataclass(frozen=True)
class JoinedTexts:
    how: str
    run: Callable[[Sequence[Feed], Sequence[str], Run], list[dict[str, Any] | None]]
    """For each feed, those outputs as it would get them alone; or None if it has to run alone."""


class BackendFailed(EngineError):
    """A backend's device or library failed. The request was not at fault, and another replica may answer it."""

    code = "overloaded"
    backend: ClassVar[str]


@runtime_checkable
class Packing(Protocol):
    """An executable that runs several requests, of any shapes, faster together than in turn."""

    def run_packed(self, requests: Sequence[Sequence[Any]], run: Run) -> Sequence[Sequence[Any]]:
        """For each request's inputs, the outputs that it would get alone."""


@dataclass(frozen=True)
class Partition:
    backend: str
    layers: tuple[Layer, ...]
    inputs: tuple[str, ...]
    """Constants are not among them."""
    outputs: tuple[str, ...]


@dataclass(frozen=True)
class Compiled:
    program: Any
    """JSON's types and NumPy arrays. It is saved as it is, and its arrays come back memory-mapped."""
    kernels: Mapping[str, str]
    """The kernel that runs each layer."""
    layers: Sequence[Layer] | None = None
    """What runs, if that is more than the partition's layers: a backend with a device adds its MemCopy layers."""


def snake_case(name: str) -> str:
    """An operator's name as kernels spell it."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name.replace("NaN", "Nan")).lower()


class Backend(ABC):
    """An instance serves one build, so it may keep what it derives from a constant by the constant's name."""

    id: ClassVar[str]
    is_reference: ClassVar[bool] = False
    """It helps to run the model as its author wrote it, which accuracy is measured against."""
    is_general: ClassVar[bool] = False
    """It runs nearly any float32 layer well. It takes small partitions, and models that nothing else gets right."""
    runs_control_flow: ClassVar[bool] = False
    """It is given an If, Loop or Scan whole when it has all of the layers inside."""
    compiles_bodies: ClassVar[bool] = False
    """It gets those bodies as graphs, converters and all, rather than written as ONNX again."""
    keeps_cache: ClassVar[bool] = False
    """It writes a decoder's keys and values in place."""
    is_unproven: ClassVar[bool] = False
    """It may take a layer and then get it wrong, so the guard suspects its layers first."""
    may_wait: ClassVar[bool] = False
    """However short a run is, it may have to wait for another network's turn on a device."""
    rounds_by_batch: ClassVar[bool] = False
    """A row's rounding depends on the size of its batch."""
    repeats_draws: ClassVar[bool] = False
    """A random layer with a seed draws the same numbers in every run."""
    weight_formats: ClassVar[Container[str]] = ()
    """The quantized formats that it multiplies. It is offered any other in float32, unless it `widens` it."""
    foreign_modules: ClassVar[tuple[str, ...]] = ()
    """The modules through which it runs code that we did not write. A server keeps such code in a worker."""
    runs_in_workers: ClassVar[bool] = True
    """False if one process must keep its device."""
    native_modules: ClassVar[tuple[str, ...]] = ()
    """Its compiled extensions. A saved network is stale when one of them changes."""

    @abstractmethod
    def info(self) -> BackendInfo: ...

    def import_libraries(self) -> None:  # noqa: B027
        """Those that it would otherwise import for its first network, if they are large."""

    @classmethod
    def failure(cls) -> str | None:
        """Why it can run nothing more in this process, if that has happened. Probes ask, so it never waits."""
        return None

    @abstractmethod
    def refusal(self, layer: Layer, graph: Graph) -> str | None:
        """Why this backend cannot run the layer in `layer.reads` and `layer.writes`; None if it can."""

    def weakness(self, layer: Layer, graph: Graph) -> str | None:
        """Why a later preference should get a layer that this backend takes, if there is one that takes it."""
        return None

    def unpaid_cost(self, partition: Partition, others: Sequence["Backend"]) -> str | None:
        """What starting this partition costs, if its layers would not repay that. `others` run the rest."""
        return None

    def as_run(self, layer: Layer) -> Layer:
        """A layer that this backend takes, in the dtypes that it will really read and write, with a reason."""
        return layer

    def widens(self, layer: Layer) -> bool:
        """Whether `as_run` gives the layer wider weights, where it has no kernel for their format."""
        return False

    def rounds_products(self, layer: Layer) -> bool:
        """Whether it multiplies in the layer's `product_dtype`. If not, it is offered the layer without one."""
        return False

    @abstractmethod
    def compile(self, partition: Partition, graph: Graph) -> Compiled: ...

    @staticmethod
    def rewritten(program: Any) -> Any:
        """The program with its runtime's own optimizations on, if it has any. It is used only if it agrees."""
        return None

    @abstractmethod
    def load(self, program: Any, threads: int) -> Executable: ...

    @staticmethod
    def shortcut(executable: Any, inputs: Sequence[Expected], outputs: Sequence[Screened]) -> Shortcut | None:
        """A way around Python for a network that is this one loaded partition, if the backend has one."""
        return None

    @staticmethod
    def join_texts(executable: Any, texts: Texts) -> JoinedTexts | None:
        """A way to give a device texts of many lengths in one run, if the backend has one and it works here."""
        return None
