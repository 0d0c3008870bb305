"""A weight for each word of the vocabulary, most of them zero, from a masked-language head (SPLADE)."""

from typing import Any

import numpy as np

from engine.encoding.folder import Splade, unsupported
from engine.errors import InvalidModel
from engine.tasks.base import Answers, Candidate, Extension, Schema, Task
from engine.tasks.embedding import TokenVectorsRequest
from engine.tasks.inputs import read_input


class SparseVector(Schema):
    index: int
    indices: list[int]
    """The ids of the tokens whose weight is not zero, in rising order."""
    values: list[float | None]


class SparseVectors(Schema):
    data: list[SparseVector]


def _extend(model: Candidate) -> Extension | None:
    steps, head = model.folder.steps or (Splade(),) * (model.options.pooling == "splade"), model.head
    if not (steps and isinstance(step := steps[0], Splade)):
        return None
    if (logits := model.logits(3)) is None or len(steps) > 1 or model.options.pooling not in (None, "splade"):
        raise InvalidModel(
            'a sparse vector needs the "logits" of a masked-language head, and no other step or pooling.'
        )
    if (most := model.folder.pipeline_config.max_active_dims) is not None:
        raise unsupported("config_sentence_transformers.json", "max_active_dims", most)
    weights = head.widened(logits.name)
    if step.pooling_strategy == "max":  # The functions below only rise, so they need only the largest.
        weights = head.along("pooling", "ReduceMax", weights, 1, keepdims=0)
    weights = head.add("pooling", "Relu", weights)
    for _ in range(1 + (step.activation_function == "log1p_relu")):
        weights = head.add("pooling", "Log", head.add("pooling", "Add", weights, np.array(1, np.float32)))
    if step.pooling_strategy == "sum":
        weights = head.along("pooling", "ReduceSum", weights, 1, keepdims=0)
    return Extension({"sparse_embedding": weights}, {"pooling": f"splade {step.pooling_strategy}"})


def _finish(request: TokenVectorsRequest, answers: Answers) -> dict[str, Any]:
    kept = ((row, np.flatnonzero(row)) for row in answers.rows)
    return {
        "data": [{"index": index, "indices": at, "values": row[at]} for index, (row, at) in enumerate(kept)]
    }


EMBED_SPARSE = Task(
    name="embed_sparse",
    summary="A sparse vector for each text.",
    routes=("/v1/sparse-vectors",),
    request=TokenVectorsRequest,
    reply=SparseVectors,
    example={"model": "splade", "input": ["A text."]},
    extend=_extend,
    read=lambda request, encoder, limits: read_input(
        request, request.input, encoder, limits, prompt_name=request.prompt_name
    ),
    finish=_finish,
)
