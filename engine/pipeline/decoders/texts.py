"""The token sequences on which a decoder is calibrated and judged."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Self

import numpy as np

from engine.errors import InvalidInput
from engine.generation.generator import Generator
from engine.generation.model import Decoder
from engine.generation.sampling import Sampling
from engine.generation.sequence import Completion, Wishes
from engine.ir.dtypes import Array
from engine.text.builtin_texts import TEXTS
from engine.text.reading import Tokens

_LONGEST, _WRITTEN, _OPENING = 512, 128, 12
_JUDGED, _CALIBRATING = 1536, 6144
_FEWEST_TO_DIVIDE, _ONE_CHAT_IN = 8, 5
_ANY_DAY = datetime(2025, 1, 15)  # Some templates tell the date, and a rebuild must fit the same weights.


@dataclass(frozen=True)
class Texts:
    calibrating: Sequence[Array]
    searching: Sequence[Array]
    held_out: Sequence[Array]
    """Neither calibration nor the search sees these, unless the texts were too few to divide."""

    @staticmethod
    def tokens_wanted(*, calibrates: bool) -> int:
        return 2 * _JUDGED + _CALIBRATING * calibrates

    @classmethod
    def divided(cls, texts: Sequence[Array]) -> Self:
        shuffled = [texts[index] for index in np.random.default_rng(0).permutation(len(texts))]
        if len(texts) < _FEWEST_TO_DIVIDE:
            return cls(shuffled, shuffled, shuffled)
        held_out = _first(shuffled, min(_JUDGED, sum(map(len, texts)) // 3))
        rest = shuffled[len(held_out) :]
        # They overlap only where there are too few for both.
        return cls(_first(rest[::-1], _CALIBRATING), _first(rest, _JUDGED), held_out)


def _first(texts: Sequence[Array], tokens: int) -> list[Array]:
    ends = np.cumsum([len(text) for text in texts])
    return list(texts[: max(int(np.searchsorted(ends, tokens, side="right")), 1)])


def from_samples(model: Decoder, samples: Sequence[Any]) -> list[Array]:
    """A long text is cut into several."""
    length = min(_LONGEST, model.context)
    whole = [
        item.ids.astype(np.int64) for item in model.sample_items(samples, ()) if isinstance(item, Tokens)
    ]
    parts = (ids[start : start + length] for ids in whole for start in range(0, len(ids), length))
    return [part for part in parts if len(part) > 1]


def written_by(model: Decoder, generator: Generator, tokens: int) -> list[Array]:
    """It goes on from the first words of built-in texts, or answers them, drawing from its own distribution."""
    length, texts = min(_WRITTEN, model.context), sorted(TEXTS, key=len, reverse=True)

    def opening(seed: int) -> list[int]:
        text = texts[seed % len(texts)]
        if seed % _ONE_CHAT_IN == _ONE_CHAT_IN - 1:
            with suppress(InvalidInput):  # It has no template, or one that wants other messages.
                asked = model.chat_prompt([{"role": "user", "content": text[:80]}], _ANY_DAY)
                if len(asked) < 0.75 * length:
                    return asked
        return model.prompt(text)[: min(_OPENING, length - 1)]

    sequences = [
        Completion(model, prompt, Wishes(length - len(prompt), Sampling(seed=seed), ignore_eos=True))
        for seed in range(max(tokens // _WRITTEN, 1))
        if (prompt := opening(seed))
    ]
    generator.complete(sequences, 4096)
    return [np.array(each.tokens) for each in sequences]
