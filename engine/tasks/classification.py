"""A label for each text, pair or image: one of the model's own, or with an NLI model one of the request's."""

from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, PositiveInt, SkipValidation

from engine.encoding.encoder import Encoder
from engine.errors import InvalidInput, InvalidOptions, TooLarge
from engine.ir.dtypes import Array
from engine.tasks.base import Answers, Candidate, CuttingRequest, Extension, Limits, Reading, Schema, Task
from engine.tasks.inputs import read_input, read_texts, texts_in

_USUAL_TEMPLATE = "This example is {}."


class ClassifyRequest(CuttingRequest):
    input: SkipValidation[str | list[str | tuple[str, str]]]
    """A text, or a list of texts or of pairs."""
    modality: Literal["text", "image"] = "text"
    """With `image`, each input is a data URI, or a file in Base64."""
    top_k: PositiveInt | None = None
    """Keeps only this many scores, the highest first."""
    raw_scores: bool = False
    """Whether `scores` are the logits."""
    labels: (
        Annotated[list[Annotated[str, Field(min_length=1, max_length=1000)]], Field(min_length=1)] | None
    ) = None
    """For an NLI model: labels of your own to choose among."""
    template: Annotated[str, Field(max_length=1000)] | None = None
    """The sentence that each label is put into, at `{}`. By default, "This example is {}."."""
    multi_label: bool = False
    """Whether each of the `labels` is scored alone. Otherwise their scores add up to 1."""


class Classified(Schema):
    index: int
    label: str
    """The one with the highest score."""
    scores: dict[str, float | None]


class Classes(Schema):
    data: list[Classified]


def _extend(model: Candidate) -> Extension | None:
    if (logits := model.logits(2)) is None or model.folder.steps:
        return None
    if model.options.pooling:
        raise InvalidOptions('this model gives one row for each text already. Leave "pooling" out.')
    if unused := model.options.prompts.keys() - {
        model.options.default_prompt or model.folder.pipeline_config.default_prompt_name
    }:
        raise InvalidOptions(
            f'no request to a classifier or a reranker can name the prompt "{min(unused):.80}". '
            'Make it the "default_prompt", or leave it out.'
        )
    config, size = model.folder.model_config, (logits.shape or [None])[-1]
    classes = size if isinstance(size, int) else len(config.id2label or ())
    function = "sigmoid" if classes == 1 or config.problem_type == "multi_label_classification" else "softmax"
    if config.problem_type == "regression":
        function = "none"
    if model.folder.asks_for_sigmoids():
        function = "sigmoid"
    answer = model.head.widened(logits.name)
    answer = answer if function == "none" else model.head.scores(answer, function.title())
    named = (config.id2label or {}).items() if model.modality == "text" and classes > 1 else ()
    entailment = next(
        (index for index, label in named if str(label).lower().startswith("entail") and 0 <= index < classes),
        None,
    )
    return Extension(
        {"scores": answer}, {"function": function, "logits": logits.name, "entailment": entailment}
    )


def _read(request: ClassifyRequest, encoder: Encoder, limits: Limits) -> Reading:
    info = encoder.info
    assert info.logits is not None
    if request.labels is None:
        if request.template or request.multi_label:
            raise InvalidInput('"template" and "multi_label" go with "labels".')
        return read_input(request, request.input, encoder, limits, info.output, info.logits, takes_pairs=True)
    if info.entailment is None:
        raise InvalidInput(
            '"labels" need an NLI model, one of whose own labels is "entailment". This one has none.'
        )
    if len(set(request.labels)) < len(request.labels):
        raise InvalidInput('"labels" has a label twice.')
    if (template := request.template or _USUAL_TEMPLATE).count("{}") != 1:
        raise InvalidInput('"template" needs {} where the label goes, and only once.')
    texts = texts_in(request.input, limits)
    if (count := len(texts) * len(request.labels)) > limits.max_texts:
        raise TooLarge(
            f"the texts and labels make {count:,} pairs, over the server's --max-texts of {limits.max_texts:,}."
        )
    hypotheses = [template.replace("{}", label, 1) for label in request.labels]
    pairs = [(str(text), hypothesis) for text in texts for hypothesis in hypotheses]
    return read_texts(request, pairs, encoder, info.logits, per_source=len(hypotheses))


def _finish(request: ClassifyRequest, answers: Answers) -> dict[str, Any]:
    labels = request.labels or answers.info.labels
    if request.labels:
        logits, scores = _zero_shot(request, answers)
    else:
        logits, scores = np.array(answers.outputs[str(answers.info.logits)], np.float32), answers.matrix
    data = []
    # By logits, since scores near 0 or 1 may be equal.
    for index, (ranked, shown) in enumerate(
        zip(logits, logits if request.raw_scores else scores, strict=True)
    ):
        order = _highest(ranked, request.top_k or 1)
        kept = order if request.top_k else range(len(labels))
        data.append(
            {"index": index, "label": labels[order[0]], "scores": {labels[at]: shown[at] for at in kept}}
        )
    return {"data": data}


def _highest(values: Array, count: int) -> list[int]:
    """Their positions, with the earlier of two equals first and any NaN last."""
    negated, count = -values, min(count, len(values))
    near = np.flatnonzero(~(negated > np.partition(negated, count - 1)[count - 1]))
    return list(near[np.argsort(negated[near], kind="stable")[:count]].tolist())


def _zero_shot(request: ClassifyRequest, answers: Answers) -> tuple[Array, Array]:
    """The logits and the scores, with a column for each of the request's labels."""
    info, count = answers.info, len(request.labels or ())
    rows = answers.matrix.reshape(-1, count, info.size)
    entailed = rows[..., info.entailment]
    if request.multi_label or count == 1:
        named = (
            index for index, label in enumerate(info.labels) if label.lower().startswith(("contra", "not"))
        )
        logits = entailed - rows[..., next(named, 0 if info.entailment else -1)]
        return logits, sigmoid(logits)
    weights = np.exp(entailed - entailed.max(axis=1, keepdims=True))
    return entailed, weights / weights.sum(axis=1, keepdims=True)


def sigmoid(logits: Array) -> Array:
    with np.errstate(invalid="ignore"):
        return np.asarray(np.exp(-np.logaddexp(0, -logits)))


CLASSIFY = Task(
    name="classify",
    summary="Each text's or image's label, and its score for every label.",
    routes=("/v1/classify",),
    request=ClassifyRequest,
    reply=Classes,
    example={"model": "mood", "input": "Lovely!"},
    extend=_extend,
    read=_read,
    finish=_finish,
)
