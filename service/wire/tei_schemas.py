"""The documents of Text Embeddings Inference's routes."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, PositiveInt, SkipValidation

from engine.tasks.base import TaskRequest
from service.wire.schemas import Schema

Direction = Annotated[
    Literal["left", "right"] | None,
    BeforeValidator(lambda given: given.lower() if isinstance(given, str) else given),
]


class TeiRequest(TaskRequest):
    """With `layers`, the reply is an object that has the usual one as its `result`."""

    truncate: bool | None = None
    """By default the upload's option `truncate` decides."""
    truncation_direction: Direction = None
    parameters: dict[str, Any] | None = None
    """huggingface_hub sends its arguments here. They count as the request's own fields."""


class TeiTextsRequest(TeiRequest):
    inputs: SkipValidation[str | list[str]]
    prompt_name: str | None = None


class TeiEmbedRequest(TeiTextsRequest):
    normalize: bool = True
    dimensions: PositiveInt | None = None


class TeiSimilarityRequest(TeiRequest):
    inputs: SkipValidation[dict[str, str | list[str]]]
    """`source_sentence` and `sentences`."""
    prompt_name: str | None = None


class TeiTokenizeRequest(TeiTextsRequest):
    add_special_tokens: bool = True


class TeiRerankRequest(TeiRequest):
    query: str
    texts: SkipValidation[list[str]]
    raw_scores: bool = False
    return_text: bool = False


class TeiPredictRequest(TeiRequest):
    inputs: SkipValidation[str | list[str] | list[list[str]]]
    """A text, a list of two that is a pair, or a list of lists of one or two."""
    raw_scores: bool = False
    top_k: PositiveInt | None = None


class TeiSparseValue(Schema):
    index: int
    value: float | None


class TeiRank(Schema):
    index: int
    score: float | None
    text: str | None = None


class TeiPrediction(Schema):
    label: str
    score: float | None


class TeiToken(Schema):
    id: int
    text: str
    special: bool
    start: int | None
    """In bytes of UTF-8, counting the prompt."""
    stop: int | None


class TeiInfo(Schema):
    model_id: str
    model_sha: str
    """The network's id."""
    model_dtype: str
    model_type: dict[str, dict[str, Any]]
    max_concurrent_requests: int
    max_input_length: int | None
    max_batch_tokens: int
    max_client_batch_size: int
    auto_truncate: bool
    version: str
