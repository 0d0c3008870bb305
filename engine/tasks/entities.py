"""Finds names and other spans in texts, with a model that labels each token."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby, pairwise
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from pydantic import SkipValidation

from engine.encoding.encoder import Encoder
from engine.errors import InvalidOptions
from engine.ir.dtypes import Array
from engine.tasks.base import Answers, Candidate, Extension, Limits, Reading, Schema, Task, TaskRequest
from engine.tasks.inputs import texts_in
from engine.text.model import TextModel
from engine.text.reading import Tokens, is_one_step

if TYPE_CHECKING:
    from engine.text.splitter import Piece

_OUTSIDE = "O"
# White space, or a letter of a script that has none between its words: Thai to Burmese, Khmer, Chinese, Japanese.
_BETWEEN_WORDS = re.compile(
    r"[\s\u0e00-\u109f\u1780-\u17ff\u2e80-\u9fff\uf900-\ufaff\uff00-\uff9f\U00020000-\U0003ffff]"
)


class EntitiesRequest(TaskRequest):
    input: SkipValidation[str | list[str]]
    """A text, or several. A long one is read in overlapping windows."""
    aggregation: Literal["first", "simple", "average", "max", "none"] = "first"
    """A word gets its `first` token's label, that of its tokens' `average` scores, or its surest token's (`max`).

    With `simple`, each token has its own. With `none`, tokens are not joined into entities either.
    """


class Entity(Schema):
    label: str
    score: float | None
    text: str
    start: int
    """In characters (Unicode code points)."""
    end: int


class EntitiesOfText(Schema):
    index: int
    entities: list[Entity]


class Entities(Schema):
    data: list[EntitiesOfText]


@dataclass(frozen=True, slots=True)
class _Window(Tokens):
    pieces: "Sequence[Piece]" = ()
    """Of the whole text."""
    span: slice = None  # type: ignore[assignment]
    """Which of them it holds."""
    lead: int = 0
    """How many special tokens come first."""


def _extend(model: Candidate) -> Extension | None:
    config, logits = model.folder.model_config, model.logits(3)
    if logits is None or model.modality != "text" or model.options.pooling or model.folder.steps:
        return None
    if not (config.is_a("ForTokenClassification") or len(config.id2label or ()) == (logits.shape or [0])[-1]):
        return None
    if model.options.prompts or model.options.default_prompt:
        raise InvalidOptions('entities are found in the text as it is sent. Leave "prompts" out.')
    return Extension(
        {"scores": model.head.scores(model.head.widened(logits.name), "Softmax")}, {"function": "softmax"}
    )


def _read(request: EntitiesRequest, encoder: Encoder, limits: Limits) -> Reading:
    assert isinstance(encoder, TextModel)
    texts, reader, template = texts_in(request.input, limits), encoder.reader(), encoder.tokenizer.single
    room = reader.max_tokens - template.length

    def steps() -> Iterator[Sequence[Tokens]]:
        for at, text in enumerate(texts):
            pieces = yield from reader.pieces(str(text), at)
            ids = [piece[0] for piece in pieces]
            yield [
                _Window(
                    *template.fill([ids[span]]),
                    source=at,
                    pieces=pieces,
                    span=span,
                    lead=len(template.ids[0]),
                )
                for span in _spans(len(ids), room)
            ]

    return Reading(steps(), is_one_step(texts))


def _spans(count: int, room: int) -> list[slice]:
    """Windows that overlap by half, so that no token is judged in a window's last quarter.

    Taggers are trained on short texts, and miss names there.
    """
    if count <= room:
        return [slice(0, room)] * bool(count)
    return [slice(start, start + room) for start in range(0, count - room // 4, max(room // 2, 1))]


def _finish(request: EntitiesRequest, answers: Answers) -> dict[str, Any]:
    texts = [request.input] if isinstance(request.input, str) else request.input
    data: list[dict[str, Any]] = [{"index": index, "entities": []} for index in range(len(texts))]
    for source, group in groupby(zip(answers.items, answers.rows, strict=True), lambda pair: pair[0].source):
        scored = list(group)
        units = _labelled(
            texts[source],
            scored[0][0].pieces,
            _scores_of_text(scored),
            answers.info.labels,
            request.aggregation,
        )
        for label, scores, start, end in units if request.aggregation == "none" else _joined(units):
            text = texts[source][start:end]
            if label != _OUTSIDE and text.strip():
                start += len(text) - len(text.lstrip())  # Some tokenizers count the space before a word.
                entity = {
                    "label": label,
                    "score": np.float32(sum(scores) / len(scores)),
                    "text": text.lstrip(),
                }
                data[source]["entities"].append(entity | {"start": start, "end": end})
    return {"data": data}


def _scores_of_text(scored: Sequence[tuple[_Window, Array]]) -> Array:
    """A window's first quarter is only context, but for the text's own start."""
    scores = np.empty((len(scored[0][0].pieces), scored[0][1].shape[-1]), np.float32)
    for window, rows in scored:
        own = scores[window.span]
        skipped = (window.span.stop - window.span.start) // 4 if window.span.start else 0
        own[skipped:] = rows[window.lead + skipped : window.lead + len(own)]
    return scores


_Unit = tuple[str, list[float], int, int]
"""A label, the scores of its parts, its first character, and the one after its last."""


def _words(text: str, pieces: "Sequence[Piece]") -> list[int]:
    """The number of each token's word. Some tokenizers take a Chinese sentence for one word, or any whole text."""

    def begins_word(before: "Piece", piece: "Piece") -> bool:
        (*_, end, word_before), (*_, start, _, word) = before, piece
        if word != word_before:
            return True
        # Tokens that share a letter stay together, and so does a lone space with what it precedes.
        last = max(end - 1, 0)
        return (
            start >= end and not text[last].isspace() and bool(_BETWEEN_WORDS.search(text, last, start + 1))
        )

    return list(accumulate((begins_word(*pair) for pair in pairwise(pieces)), initial=0))


def _labelled(
    text: str, pieces: "Sequence[Piece]", scores: Array, labels: Sequence[str], aggregation: str
) -> Iterator[_Unit]:
    words = range(len(pieces)) if aggregation in ("simple", "none") else _words(text, pieces)
    for _, group in groupby(range(len(pieces)), words.__getitem__):
        places = list(group)
        rows = scores[places[0] : places[-1] + 1]
        row = (
            rows.mean(axis=0)
            if aggregation == "average"
            else rows[rows.max(axis=1).argmax() if aggregation == "max" else 0]
        )
        yield labels[row.argmax()], [float(row.max())], pieces[places[0]][2], pieces[places[-1]][3]


def _joined(units: Iterator[_Unit]) -> list[_Unit]:
    """A unit continues an entity if it has the same tag, and its label does not say that one begins."""
    entities: list[_Unit] = []
    has_ended = True
    for label, scores, start, end in units:
        mark, tag = (label[0], label[2:]) if label[1:2] == "-" and label[0] in "BIELSU" else ("I", label)
        if not has_ended and mark not in "BSU" and entities[-1][0] == tag:
            entities[-1][1].extend(scores)
            entities[-1] = (*entities[-1][:3], end)
        else:
            entities.append((tag, scores, start, end))
        has_ended = mark in "ELSU"
    return entities


ENTITIES = Task(
    name="entities",
    summary="The entities in each text, with their places.",
    routes=("/v1/entities",),
    request=EntitiesRequest,
    reply=Entities,
    example={"model": "ner", "input": "Ada Lovelace lived in London."},
    extend=_extend,
    read=_read,
    finish=_finish,
)
