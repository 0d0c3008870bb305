"""A vector for each text or image, or for each token."""

from binascii import b2a_base64
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from pydantic import PositiveInt, SkipValidation

from engine.description import TensorInfo
from engine.encoding.encoder import Encoder
from engine.encoding.folder import Mode, Normalize, Pooling, Step
from engine.errors import InvalidInput, InvalidModel, InvalidOptions
from engine.tasks.base import Answers, Candidate, CuttingRequest, Extension, Limits, Reading, Schema, Task
from engine.tasks.inputs import read_input
from engine.text.fitting import prompts_of

BEFORE_NORMALIZING = "embedding/before_normalizing"
_MODE_OF_OPTION: dict[str, Mode] = {"mean": "mean", "cls": "cls", "last": "lasttoken"}
_TOKEN_OUTPUTS = ("last_hidden_state", "token_embeddings")


class TokenVectorsRequest(CuttingRequest):
    input: SkipValidation[str | list[str]]
    """A text, or several. Token ids are refused."""
    prompt_name: str | None = None
    """Which of the model's prompts goes before each text. An empty name asks for none, not even the default."""


class EmbeddingsRequest(TokenVectorsRequest):
    modality: Literal["text", "image"] = "text"
    """With `image`, each input is a data URI, or a file in Base64."""
    encoding_format: Literal["float", "base64"] | None = None
    """`base64` is little-endian float32."""
    dimensions: PositiveInt | None = None
    """Keeps only the first numbers of each vector, for a model that was trained to allow it."""
    normalize: bool | None = None
    """Whether each vector has length 1. By default, as the model's folder says."""
    user: str | None = None
    """Has no effect."""


class Embedding(Schema):
    object: Literal["embedding"]
    index: int
    embedding: list[float | None] | str


class Embeddings(Schema):
    object: Literal["list"]
    data: list[Embedding]


class TokenVectorsOfText(Schema):
    index: int
    vectors: list[list[float | None]]
    """Special tokens and the prompt's have theirs too."""


class TokenVectors(Schema):
    data: list[TokenVectorsOfText]


def _extend(model: Candidate) -> Extension | None:
    folder, head, option = model.folder, model.head, model.options.pooling
    tokens, pooled, steps = _token_output(model), _pooled_output(model), _checked_steps(model)
    # A network of the first edition took any pooled output before its folder's steps.
    needs_tokens = (
        bool(steps) if folder.is_current else not all(getattr(step, "include_prompt", True) for step in steps)
    )
    if pooled and not (tokens and (option or needs_tokens)):
        if steps and folder.is_current and pooled.name != "sentence_embedding":
            raise InvalidModel(
                f'"modules.json" pools token vectors, and the model gives only "{pooled.name}". Export them too.'
            )
        if option:
            raise InvalidOptions('this model gives one row for each text already. Leave "pooling" out.')
        answer = before = head.widened(pooled.name)
        steps = ()
    elif tokens:
        steps = _with_pooling(steps, model)
        is_last = isinstance(steps[-1], Normalize)
        before = head.after(head.widened(tokens.name), steps[:-1] if is_last else steps)
        answer = head.after(before, steps[-1:]) if is_last else before
    else:
        return None
    facts: dict[str, Any] = {"token_vectors": tokens.name if tokens and model.modality == "text" else None}
    if steps and isinstance(steps[0], Pooling):
        facts |= {"pooling": "+".join(steps[0].modes), "normalized": answer != before}
    answers = {"embedding": answer} | ({BEFORE_NORMALIZING: before} if answer != before else {})
    width = (head.types[answer].shape or (None, None))[-1]
    if (
        folder.is_current
        and (kept := folder.pipeline_config.truncate_dim)
        and not (isinstance(width, int) and kept >= width)
    ):
        # sentence-transformers does not normalise again.
        return Extension({"embedding": head.first_numbers(answer, kept)}, facts | {"normalized": False})
    return Extension(answers, facts)


def _token_output(model: Candidate) -> TensorInfo | None:
    found = [info for info in model.outputs(3) if "logits" not in info.name]
    usual = [info for info in found if info.name in _TOKEN_OUTPUTS]
    return (
        _only(usual[:1] or found, model, "token vectors")
        if model.folder.is_current
        else next(iter(found), None)
    )


def _pooled_output(model: Candidate) -> TensorInfo | None:
    found = [info for info in model.outputs(2) if "embed" in info.name]
    if not model.folder.is_current:
        return next(iter(found), None)
    # A text encoder's pooler was trained for another purpose. An image encoder's gives its features.
    found = found or [
        info for info in model.outputs(2) if model.modality == "image" and info.name == "pooler_output"
    ]
    return _only([info for info in found if info.name == "sentence_embedding"] or found, model, "vectors")


def _only(found: Sequence[TensorInfo], model: Candidate, content: str) -> TensorInfo | None:
    if len(found) > 1:
        raise InvalidModel(
            f'both "{found[0].name}" and "{found[1].name}" may be the model\'s {content}. Export it with only one.'
        )
    return next(iter(found), None)


def _checked_steps(model: Candidate) -> tuple[Step, ...]:
    steps = model.folder.steps
    is_pooling = [isinstance(step, Pooling) for step in steps]
    if is_pooling and (not is_pooling[0] or any(is_pooling[1:])):
        raise InvalidModel('"modules.json" must list exactly one Pooling step, straight after the encoder.')
    if any(prompts_of(model.folder, model.options).values()):
        return steps
    # With no prompt to leave out, the plainer layers will do.
    return tuple(replace(step, include_prompt=True) if isinstance(step, Pooling) else step for step in steps)


def _with_pooling(steps: tuple[Step, ...], model: Candidate) -> tuple[Step, ...]:
    option = model.options.pooling
    if steps and isinstance(steps[0], Pooling):
        if option and steps[0].modes != (_MODE_OF_OPTION.get(option),):
            raise InvalidOptions(
                f'"pooling" is "{option}", but the folder says {" and ".join(steps[0].modes)}. Leave the option out.'
            )
        return steps
    if option not in _MODE_OF_OPTION and model.folder.is_current:
        raise InvalidOptions(
            "the folder does not say how token vectors become one vector, and a wrong guess would give wrong "
            'vectors. Set "pooling" (--pooling) to mean, cls or last, as the model\'s card says.'
        )
    return Pooling((_MODE_OF_OPTION[option or "mean"],)), Normalize()


def _read(request: EmbeddingsRequest, encoder: Encoder, limits: Limits) -> Reading:
    info = encoder.info
    if (request.dimensions or 0) > info.size:
        raise InvalidInput(f'"dimensions" is {request.dimensions}, and the vectors have {info.size}.')
    is_raw = request.normalize is False and info.normalized and info.pooling
    output = BEFORE_NORMALIZING if is_raw else info.output
    return read_input(request, request.input, encoder, limits, output, prompt_name=request.prompt_name)


def _finish(request: EmbeddingsRequest, answers: Answers) -> dict[str, Any]:
    info, vectors = answers.info, answers.matrix
    if is_shortened := (request.dimensions or info.size) < info.size:
        vectors = np.ascontiguousarray(vectors[:, : request.dimensions])
        answers.warnings.append(
            f"each vector is the first {request.dimensions} of {info.size} numbers, which suits only a model "
            "that was trained to be shortened."
        )
    wants_unit = info.normalized if request.normalize is None else request.normalize
    if wants_unit and (is_shortened or not info.normalized):
        vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    rows: Iterable[object] = vectors
    if request.encoding_format == "base64":
        rows = [b2a_base64(row, newline=False).decode() for row in vectors.astype("<f4", copy=False)]
    data = [{"object": "embedding", "index": index, "embedding": row} for index, row in enumerate(rows)]
    return {"object": "list", "data": data}


EMBED = Task(
    name="embed",
    summary="A vector for each text or image.",
    routes=("/v1/embeddings",),
    request=EmbeddingsRequest,
    reply=Embeddings,
    example={"model": "minilm", "input": ["A text."]},
    extend=_extend,
    read=_read,
    finish=_finish,
)

EMBED_TOKENS = Task(
    name="embed_tokens",
    summary="A vector for each token, before pooling.",
    routes=("/v1/token-vectors",),
    request=TokenVectorsRequest,
    reply=TokenVectors,
    example={"model": "minilm", "input": ["A text."]},
    suits=lambda info: info.token_vectors is not None,
    read=lambda request, encoder, limits: read_input(
        request,
        request.input,
        encoder,
        limits,
        str(encoder.info.token_vectors),
        prompt_name=request.prompt_name,
    ),
    finish=lambda request, answers: {
        "data": [
            {"index": index, "vectors": np.ascontiguousarray(row, np.float32)}
            for index, row in enumerate(answers.rows)
        ]
    },
)
