"""Turns texts into tokens, and tokens into feeds."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Self

import numpy as np

from engine.backends.base import Texts
from engine.description import TaskInfo, TensorInfo
from engine.encoding.encoder import Encoder, Input
from engine.errors import InvalidInput, did_you_mean
from engine.ir.dtypes import Array, numpy_dtype
from engine.runtime.feeds import check_feed
from engine.text.builtin_texts import PAIRS, TEXTS
from engine.text.reading import Documents, Reader, Text, Tokens
from engine.text.tokenizer import Tokenizer

_TRIAL_LENGTHS = (7, 18, 11, 23)


@dataclass(frozen=True)
class Conventions:
    lowercases: bool = False
    cuts_left: bool = False
    pools_prompt: bool = True
    first_position: int = 0
    padding_id: int | None = None
    """A token that takes no position, as in RoBERTa: it gets its id for one."""
    tokens_by_prompt: dict[str, int] = field(default_factory=dict)


class TextModel(Encoder):
    """An input holds `ids`, `ones`, `zeros`, `types` or `positions`, or each token's weight in a mode of pooling."""

    modality = "text"
    threads = 1
    """That tokenize a bulk request. More than one pay only where a device does the network's work."""

    def __init__(
        self,
        info: TaskInfo,
        inputs: Sequence[Input],
        conventions: Conventions,
        tokenizer: Array,
        *,
        isolated: bool = False,
    ) -> None:
        """`tokenizer` holds the bytes of tokenizer.json. If `isolated`, a large one runs in a child process."""
        self.info = info
        self.inputs = inputs
        self._conventions = conventions
        self.tokenizer = Tokenizer.shared(tokenizer, isolated=isolated)

    @property
    def shared_memory(self) -> Mapping[int, int]:
        return {id(self.tokenizer): self.tokenizer.memory_bytes}

    def tokenize(
        self,
        texts: Sequence[Text],
        *,
        truncate: bool | None = None,
        prompt_name: str | None = None,
        documents: Documents | None = None,
    ) -> list[Tokens]:
        """A text that is too long is refused, unless `truncate`, or by default the upload's option, cuts it.

        With `documents`, a pair that is too long becomes several windows instead, each with the pair's `source`.
        """
        reader = self.reader(truncate=truncate, prompt_name=prompt_name, documents=documents)
        return [tokens for step in reader.steps(texts) for tokens in step]

    def reader(
        self,
        *,
        truncate: bool | None = None,
        prompt_name: str | None = None,
        documents: Documents | None = None,
        cuts_left: bool | None = None,
    ) -> Reader:
        """For a caller that reads in steps, so that it can give up or let others take a turn."""
        conventions, name = self._conventions, self._prompt_name(prompt_name)
        assert self.info.max_tokens is not None
        return Reader(
            self.tokenizer,
            conventions.tokens_by_prompt.get(name, self.info.max_tokens),
            truncate=self.info.truncate if truncate is None else truncate,
            prompt=self.info.prompts.get(name, ""),
            pools_prompt=conventions.pools_prompt,
            lowercases=conventions.lowercases,
            cuts_left=conventions.cuts_left if cuts_left is None else cuts_left,
            documents=documents,
            threads=self.threads,
        )

    def feed(self, items: Sequence[Tokens]) -> dict[str, Array]:
        return {
            wanted.name: self._rows(wanted.content, items, numpy_dtype(wanted.dtype))
            for wanted in self.inputs
        }

    def own_feed(self, item: Tokens) -> dict[str, Array]:
        feed = self.feed([item])
        return {wanted.name: feed[wanted.name] for wanted in self.inputs if not wanted.is_added}

    def completed(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        shape = feed[self._name_of("ids")].shape
        added = (wanted for wanted in self.inputs if wanted.is_added)
        return {**feed, **{wanted.name: np.zeros(shape, wanted.dtype) for wanted in added}}

    def items_in(self, sample: Any, inputs: Sequence[TensorInfo]) -> list[Tokens]:
        """A model that reads no pairs takes one as two texts."""
        if isinstance(sample, Mapping | np.ndarray):
            return self._tokens_in(
                check_feed(inputs, sample if isinstance(sample, Mapping) else {inputs[0].name: sample})
            )
        are_two = isinstance(sample, tuple | list) and "classify" not in self.info.tasks
        return self.tokenize(sample if are_two else [sample], truncate=True)

    def built_in_samples(self) -> Sequence[Text]:
        return PAIRS if self.info.tasks[0] == "rerank" or self.info.entailment is not None else TEXTS

    def trial_texts(self, *, has_independent_rows: bool) -> Texts:
        """For a backend that joins texts: real ones, cut to lengths that it has to pad or pack."""
        texts = sorted(self.tokenize(self.built_in_samples(), truncate=True), key=len, reverse=True)
        samples = [
            self.feed([Tokens(text.ids[:length], text.types[:length])])
            for text, length in zip(texts, _TRIAL_LENGTHS, strict=False)
        ]
        masks = [wanted.name for wanted in self.inputs if wanted.content == "ones"]
        return Texts(samples, masks, self.info.max_tokens or 0, has_independent_rows)

    def _tokens_in(self, feed: Mapping[str, Array]) -> list[Tokens]:
        """The rows of a feed that someone else tokenized, without their padding."""
        ids = feed[self._name_of("ids")]
        masks = feed.get(self._name_of("ones"), np.ones_like(ids)) != 0
        types = feed.get(self._name_of("types"), np.zeros_like(ids))
        if not ids.shape == masks.shape == types.shape:
            raise InvalidInput("its inputs differ in shape.")
        rows = zip(ids, types, masks, strict=True)
        return [Tokens(row[mask], row_types[mask]) for row, row_types, mask in rows if mask.any()]

    def to_document(self) -> dict[str, Any]:
        return {
            "inputs": [asdict(wanted) for wanted in self.inputs],
            "conventions": asdict(self._conventions),
            "tokenizer": self.tokenizer.document,
        }

    @classmethod
    def from_document(cls, document: Mapping[str, Any], info: TaskInfo, *, isolated: bool) -> Self:
        inputs = [Input(**wanted) for wanted in document["inputs"]]
        return cls(
            info, inputs, Conventions(**document["conventions"]), document["tokenizer"], isolated=isolated
        )

    def _name_of(self, content: str) -> str:
        return next((wanted.name for wanted in self.inputs if wanted.content == content), "")

    def _prompt_name(self, name: str | None) -> str:
        prompts = self.info.prompts
        if name is None:
            return self.info.default_prompt_name or ""
        if name and name not in prompts:
            known = ", ".join(f'"{known}"' for known in prompts) or "none"
            raise InvalidInput(
                f'the model has no prompt "{name:.80}"; it has {known}.{did_you_mean(name, prompts)}'
            )
        return name

    def _rows(self, content: str, texts: Sequence[Tokens], dtype: np.dtype[Any]) -> Array:
        match content:
            case "ids":
                return np.array([text.ids for text in texts], dtype)
            case "types":
                return np.array([text.types for text in texts], dtype)
            case "ones" | "zeros":
                return np.full((len(texts), len(texts[0])), content == "ones", dtype)
            case "positions":
                first, padding = self._conventions.first_position, self._conventions.padding_id
                counts = np.array([text.ids for text in texts]) != padding
                return np.where(counts, first + np.cumsum(counts, 1) - 1, first - 1).astype(dtype)
        return np.array([_pooling_weights(content, len(text), text.unpooled) for text in texts], dtype)


def _pooling_weights(mode: str, length: int, unpooled: int) -> Array:
    positions = np.arange(length)
    if mode == "cls":
        return np.asarray(positions == (unpooled if unpooled < length else 0))
    weights = (positions >= unpooled) * (positions + 1 if mode == "weightedmean" else 1)
    total = max(weights.sum(), 1)
    return np.asarray(weights / (np.sqrt(total) if mode == "mean_sqrt_len_tokens" else total))
