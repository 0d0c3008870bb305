"""The record that describes a task, and what its functions are given."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, Generic, Literal, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from engine.description import TaskInfo, TensorInfo
from engine.encoding.encoder import Encoder, Item
from engine.images.decoding import MOST_PIXELS
from engine.ir import dtypes
from engine.ir.dtypes import Array

if TYPE_CHECKING:  # A process that only serves never loads the onnx package.
    from engine.encoding.folder import Folder
    from engine.options import Options
    from engine.tasks.head import Head


class Schema(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)


class TaskRequest(Schema):
    model_config = ConfigDict(extra="forbid", strict=True)

    model: str | None = None
    """An id, a name or `name:version`. By default, the only named network with the task, or the server's default."""
    layers: bool = False
    """Whether to list the layers that ran."""
    timeout_ms: Annotated[float, Field(gt=0)] | None = None
    """A deadline sooner than the server's own."""

    @property
    def takes(self) -> str:
        """The modality of its inputs."""
        return getattr(self, "modality", "text")


class CuttingRequest(TaskRequest):
    truncate: bool | None = None
    """Whether a text that is too long is cut. Otherwise it is refused, or for reranking scored in windows.

    By default the upload's option `truncate` decides.
    """
    truncation_direction: Literal["left", "right"] | None = None
    """Which end is cut off. By default, the one that the model's folder names."""


@dataclass(frozen=True)
class Candidate:
    """A model that is being built, as a task examines it."""

    head: "Head"
    folder: "Folder"
    options: "Options"
    modality: str

    def outputs(self, rank: int) -> list[TensorInfo]:
        """Those of floats."""
        found = self.head.graph.outputs
        return [info for info in found if dtypes.is_floating(info.dtype) and len(info.shape or ()) == rank]

    def logits(self, rank: int) -> TensorInfo | None:
        return next((info for info in self.outputs(rank) if info.name == "logits"), None)


@dataclass(frozen=True)
class Extension:
    """What a task has added to a model."""

    answers: Mapping[str, str]
    """Tensors by the names of their outputs. The first is the answer, which is held to the budget."""
    facts: Mapping[str, Any] = field(default_factory=dict)
    """Fields of `TaskInfo`."""


@dataclass(frozen=True)
class Limits:
    max_texts: int = 2048
    max_images: int = 256
    max_image_pixels: int = MOST_PIXELS


@dataclass(frozen=True)
class Reading:
    """A request's inputs on their way to items."""

    steps: Iterator[Sequence[Item]]
    """Each does a bounded share of the work, and gives the items that it has finished."""
    is_brief: bool
    """Whether all the steps together are no more than one share."""
    outputs: tuple[str, ...] = ()
    """Those of the network that the task wants. By default, the answer."""
    is_instant: bool = False
    """Whether all the steps are sure to be too short to be worth another thread."""
    count: int | None = None
    """Given if there will be so many items, all of one length. The first can then run while the rest are read."""


@dataclass(frozen=True)
class Answers:
    info: TaskInfo
    items: Sequence[Any]
    outputs: Mapping[str, Sequence[Array]]
    """A row for each item."""
    warnings: list[str] = field(default_factory=list)
    route: str = ""
    as_sent: Callable[[str], Sequence[object]] | None = None
    """The items of a list in the request, as they were before parsing could change a number."""

    @property
    def rows(self) -> Sequence[Array]:
        """Of the first output that the task wanted."""
        return next(iter(self.outputs.values()))

    @property
    def matrix(self) -> Array:
        return np.array(self.rows, np.float32) if self.items else np.empty((0, self.info.size), np.float32)

    @property
    def tokens(self) -> int:
        return sum(map(len, self.items)) if self.info.modality == "text" else 0


Request = TypeVar("Request", bound=TaskRequest)


@dataclass(frozen=True, kw_only=True)
class Task(Generic[Request]):
    name: str
    summary: str
    routes: tuple[str, ...]
    request: type[Request]
    reply: type[Schema]
    """The fields of its own. The service adds those that every reply has."""
    example: Mapping[str, Any]
    dialect: Literal["openai", "cohere"] = "openai"
    """Whose clients must be able to read its errors."""

    extend: Callable[[Candidate], Extension | None] = lambda model: None
    """Adds the task's layers to a model that it recognises."""
    suits: Callable[[TaskInfo], bool] = lambda info: False
    """Whether it also works on a network that another task extended."""
    leads: Callable[[TaskInfo], bool] = lambda info: False
    """Whether such a network was in fact made for this task."""
    read: Callable[[Request, Encoder, Limits], Reading]
    finish: Callable[[Request, Answers], dict[str, Any]]
