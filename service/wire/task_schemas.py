"""What the service adds to each task's reply, and the documents of OpenAI's and Cohere's other routes."""

from functools import cache
from typing import Any, Literal

from pydantic import Field, PositiveInt, SkipValidation, create_model

from engine.tasks.base import TaskRequest
from service.wire.schemas import LayerRun, Schema, Timing


class Usage(Schema):
    prompt_tokens: int
    """Those that ran, special tokens included."""
    total_tokens: int


class TaskReply(Schema):
    model: str
    network_id: str
    usage: Usage
    timing: Timing
    """`compute_ms` adds up the request's runs, divided by how many ran side by side."""
    layers: list[LayerRun] = Field(default_factory=list)
    """Present if the request said `"layers": true`."""
    warnings: list[str]


@cache
def reply_of(own: type[Any]) -> type[Any]:
    """A task's whole reply, from the fields of its own."""
    return create_model(f"{own.__name__}Reply", __base__=(own, TaskReply))


class CohereEmbedRequest(TaskRequest):
    input_type: Literal["search_query", "search_document", "classification", "clustering", "image"] | None = (
        None
    )
    """Chooses the model's prompt of that name. For the first two, names such as `query` and `passage` do too."""
    texts: SkipValidation[list[str] | None] = None
    images: SkipValidation[list[str] | None] = None
    """Data URIs."""
    embedding_types: list[Literal["float", "base64"]] | None = None
    output_dimension: PositiveInt | None = None
    truncate: Literal["NONE", "START", "END"] | None = None
    """By default the upload's option `truncate` decides."""
    priority: int | None = None
    """Has no effect."""

    @property
    def takes(self) -> str:
        return "image" if self.images else "text"


class CohereEmbeddings(Schema):
    id: str
    response_type: Literal["embeddings_by_type"]
    embeddings: dict[str, list[list[float | None] | str]]
    texts: list[str]
    meta: dict[str, Any]


class ListedTask(Schema):
    name: str
    summary: str
    route: str
    example: dict[str, Any]


class ListedPrecision(Schema):
    name: str
    option: str
    summary: str
    dtype: str
    """What it makes of the weights."""
    is_half: bool
    """One of 16 bits combines with one of the others."""


class TaskList(Schema):
    precisions: list[ListedPrecision]
    tasks: list[ListedTask]


class ListedModel(Schema):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "narrowcast"


class ModelList(Schema):
    object: Literal["list"] = "list"
    data: list[ListedModel]


class OpenAiError(Schema):
    message: str
    type: str
    param: None = None
    code: str


class OpenAiProblem(Schema):
    error: OpenAiError


class CohereProblem(Schema):
    message: str
    code: str


class TeiProblem(Schema):
    error: str
    error_type: Literal["Validation", "Overloaded", "Backend"]
    code: str
