"""Orders documents by how well they answer a query. It works on a classifier with one logit, or with two."""

import math
import re
import uuid
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import Field, PositiveInt, SkipValidation

from engine.description import TaskInfo
from engine.encoding.encoder import Encoder
from engine.errors import InvalidInput
from engine.tasks.base import Answers, CuttingRequest, Limits, Reading, Schema, Task
from engine.tasks.classification import sigmoid
from engine.tasks.inputs import listed, read_texts
from engine.text.reading import Documents

_RELEVANT = frozenset({"label1", "1", "relevant", "related", "match", "yes", "true"})
_DOCUMENTS_PER_SEARCH_UNIT = 100


class RerankRequest(CuttingRequest):
    query: str
    documents: SkipValidation[list[str | dict[str, object]]]
    """Texts, or objects with `text`."""
    top_n: PositiveInt | None = None
    max_tokens_per_doc: PositiveInt | None = None
    """Only this many of a document's first tokens count. By default all do."""
    max_chunks_per_doc: PositiveInt | None = None
    """Only this many of a long document's first windows count. By default all do."""
    rank_fields: Annotated[list[str], Field(min_length=1, max_length=32)] | None = None
    """The fields of each document that are scored, in this order and each on a line. By default, `text`."""
    return_documents: bool | None = None
    raw_scores: bool = False
    """Whether `relevance_score` is the logit."""
    priority: int | None = None
    """Has no effect."""


class Ranked(Schema):
    index: int
    relevance_score: float | None
    """From 0 to 1, unless the request said `"raw_scores": true`. A long document has its best window's."""
    document: dict[str, object] = Field(default_factory=dict)
    """Present if the request said `"return_documents": true`."""


class Ranking(Schema):
    id: str
    """Of this reply."""
    results: list[Ranked]
    """Best first, by their logits."""
    meta: dict[str, Any]
    """Cohere's: `api_version`, `billed_units`, `tokens` and `warnings`."""


def _relevant_label(labels: Sequence[str]) -> int | None:
    """Its position among two labels. None if their names tell of something else, such as a mood."""
    found = [at for at, label in enumerate(labels) if re.sub(r"[\W_]", "", label).lower() in _RELEVANT]
    return found[0] if len(labels) == 2 and len(found) == 1 else None


def _suits(info: TaskInfo) -> bool:
    has_two = info.function == "softmax" and _relevant_label(info.labels) is not None
    return "classify" in info.tasks and info.modality == "text" and (info.size == 1 or has_two)


def _read(request: RerankRequest, encoder: Encoder, limits: Limits) -> Reading:
    if not request.query:
        raise InvalidInput('"query" is empty.')
    pairs = []
    for index, document in enumerate(listed("documents", request.documents, limits)):
        fields = document if isinstance(document, dict) else {"text": document}
        lines = []
        for name in dict.fromkeys(request.rank_fields or ["text"]):
            if not isinstance(line := fields.get(name), str):
                raise InvalidInput(
                    f'document {index} has no string "{name:.80}". Send strings, or objects with a string '
                    'for each of "rank_fields", which is ["text"] by default.'
                )
            lines.append(line)
        pairs.append((request.query, "\n".join(lines)))
    documents = Documents(request.max_tokens_per_doc, request.max_chunks_per_doc)
    return read_texts(request, pairs, encoder, str(encoder.info.logits), documents=documents)


def _finish(request: RerankRequest, answers: Answers) -> dict[str, Any]:
    """By logits, since the scores of all very good documents round to 1."""
    rows, relevant = answers.matrix, _relevant_label(answers.info.labels)
    logits = np.full(len(request.documents), -np.inf, np.float32)
    with np.errstate(invalid="ignore"):
        # The sigmoid of two logits' difference is their softmax.
        of_windows = rows[:, 0] if relevant is None else rows[:, relevant] - rows[:, 1 - relevant]
        np.maximum.at(logits, [item.source for item in answers.items], of_windows)
    scores = logits if request.raw_scores else sigmoid(logits)
    order = np.argsort(-logits, kind="stable")[: request.top_n].tolist()
    results = [{"index": index, "relevance_score": scores[index]} for index in order]
    if request.return_documents:
        sent: Sequence[object] = request.documents
        if answers.as_sent and any(isinstance(document, dict) for document in sent):
            sent = answers.as_sent("documents")
        for result, index in zip(results, order, strict=True):
            document = request.documents[index]
            result["document"] = sent[index] if isinstance(document, dict) else {"text": document}
    meta = cohere_meta(answers, search_units=math.ceil(len(rows) / _DOCUMENTS_PER_SEARCH_UNIT))
    return {"id": str(uuid.uuid4()), "results": results, "meta": meta}


def cohere_meta(answers: Answers, **billed_units: int) -> dict[str, Any]:
    return {
        "api_version": {"version": "2" if answers.route.startswith("/v2/") else "1"},
        "billed_units": billed_units,
        "tokens": {"input_tokens": answers.tokens},
        "warnings": answers.warnings,
    }


RERANK = Task(
    name="rerank",
    summary="The documents, by how well they answer the query.",
    routes=("/v2/rerank", "/v1/rerank"),
    request=RerankRequest,
    reply=Ranking,
    example={"model": "reranker", "query": "refund", "documents": ["We pay you back.", "We ship."]},
    dialect="cohere",
    suits=_suits,
    leads=lambda info: info.size == 1,
    read=_read,
    finish=_finish,
)
