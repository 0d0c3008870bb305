"""What a network keeps in order to generate: how prompts become tokens, and tokens a step's feed."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from datetime import datetime
from typing import Any, Self

import numpy as np

from engine.description import TaskInfo, TensorInfo
from engine.errors import InvalidInput, TooLarge
from engine.generation.chat_template import ChatTemplate, Messages
from engine.generation.vocabulary import Vocabulary
from engine.ir import step
from engine.ir.dtypes import Array
from engine.ir.operators.cached_attention import PAGE_TOKENS
from engine.text.model import Conventions, TextModel
from engine.text.reading import Tokens

_MOST_CHARACTERS_PER_TOKEN = 32  # On average, over a whole context.
_MOST_CONTEXTS = 2  # The cache that one request of tensors may take.


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclass(frozen=True)
class Decoding:
    cached_values: int
    """For each token, in all layers."""
    cache_itemsize: int
    end_tokens: list[int]
    template: str | None
    named_tokens: dict[str, str]


class Decoder(TextModel):
    def __init__(
        self,
        info: TaskInfo,
        decoding: Decoding,
        vocabulary: Vocabulary,
        tokenizer: Array,
        *,
        isolated: bool = False,
    ) -> None:
        super().__init__(info, (), Conventions(), tokenizer, isolated=isolated)
        self.decoding, self.vocabulary = decoding, vocabulary
        self.context = info.max_tokens or 0
        source = decoding.template
        self._template = ChatTemplate(source, decoding.named_tokens, isolated=isolated) if source else None

    def page_bytes(self, *, is_wide: bool = False) -> int:
        return PAGE_TOKENS * self.decoding.cached_values * (4 if is_wide else self.decoding.cache_itemsize)

    def prompt(self, text: str) -> list[int]:
        """As the tokenizer frames it."""
        ids: list[int] = self.tokenizer.single.fill([self._split([text])])[0].tolist()
        return ids

    def chat_prompt(self, messages: Messages, now: datetime | None = None) -> list[int]:
        """A message that spells a special token gets ordinary ones, so its text cannot end its turn."""
        if self._template is None:
            raise InvalidInput("this model has no chat template. Send a prompt to /v1/completions.")
        self._check_length(sum(len(message["content"]) for message in messages))
        seam = secrets.token_hex(8)
        guarded = [
            {key: self.vocabulary.marks.sub(rf"\g<0>{seam}", text) for key, text in message.items()}
            for message in messages
        ]
        return self._split(self._template.render(guarded, now).split(seam))

    def feed(self, items: Sequence[Tokens]) -> dict[str, Array]:
        return self.completed({step.IDS: np.array([item.ids for item in items], np.int64)})

    def own_feed(self, item: Tokens) -> dict[str, Array]:
        """One token, since what a decoder is timed on is a step of generation."""
        return {step.IDS: np.array([item.ids[:1]], np.int64)}

    def completed(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """Each row is a text from its start, with a cache that lasts for this run."""
        rows, length = feed[step.IDS].shape
        if length > self.context:
            raise InvalidInput(
                f'"{step.IDS}" has {length:,} tokens in a row, and the model takes {self.context:,}.'
            )
        if (pages := rows * max(pages_for(length), 1)) > (most := _MOST_CONTEXTS * pages_for(self.context)):
            raise TooLarge(
                f'"{step.IDS}" needs {pages:,} pages of cache, over the limit of {most:,}. Send fewer rows.'
            )
        return {
            **feed,
            step.CACHE: np.empty((pages, self.page_bytes(is_wide=True)), np.uint8),
            step.PAGES: np.arange(pages, dtype=np.int32).reshape(rows, max(pages_for(length), 1)),
            step.OWNERS: np.repeat(np.arange(rows), length),
            step.POSITIONS: np.tile(np.arange(length), rows),
            step.WANTED: np.arange(rows * length).reshape(rows, length),
        }

    def to_document(self) -> dict[str, Any]:
        vocabulary = {name: getattr(self.vocabulary, name) for name in self.vocabulary.__dataclass_fields__}
        return {
            "decoding": asdict(self.decoding),
            "vocabulary": vocabulary,
            "tokenizer": self.tokenizer.document,
        }

    @classmethod
    def from_document(cls, document: Mapping[str, Any], info: TaskInfo, *, isolated: bool) -> Self:
        decoding, vocabulary = Decoding(**document["decoding"]), Vocabulary(**document["vocabulary"])
        return cls(info, decoding, vocabulary, document["tokenizer"], isolated=isolated)

    def items_in(self, sample: Any, inputs: Sequence[TensorInfo]) -> list[Tokens]:
        if isinstance(sample, Mapping | np.ndarray):
            raise InvalidInput("a decoder's samples are texts, not tensors.")
        texts = [sample] if isinstance(sample, str) else list(sample)
        return [Tokens(*self.tokenizer.single.fill([ids])) for ids in self.tokenizer.split(texts) if ids]

    def _split(self, parts: Sequence[str]) -> list[int]:
        self._check_length(sum(map(len, parts)))
        return [token for ids in self.tokenizer.split(parts) for token in ids]

    def _check_length(self, characters: int) -> None:
        if characters > self.context * min(self.vocabulary.longest, _MOST_CHARACTERS_PER_TOKEN):
            raise InvalidInput(
                f"the prompt has {characters:,} characters, far more than the {self.context:,} tokens that the "
                "model takes. Shorten it."
            )
