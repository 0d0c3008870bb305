"""One prompt on its way to a completion."""

import itertools
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from engine.errors import InvalidInput
from engine.generation.model import Decoder
from engine.generation.sampling import Sampler, Sampling, largest, log_softmax
from engine.generation.transcript import Piece, Scored, Transcript
from engine.ir.dtypes import Array

_ages = itertools.count()


@dataclass(frozen=True)
class Wishes:
    max_tokens: int | None = None
    """By default, until the context is full."""
    sampling: Sampling = Sampling()  # noqa: RUF009
    stop: Sequence[str] = ()
    ignore_eos: bool = False
    logprobs: int | None = None
    """How many of the likeliest tokens to give beside each one."""
    echo: bool = False
    starts_text: bool = False
    """Whether the completion is a text of its own, as a chat's answer is, and does not go on from the prompt."""


class Completion:
    """`Generator.step` advances it. `pieces` has the text that is ready, and may be emptied from another thread."""

    is_cut = False

    def __init__(self, model: Decoder, prompt: Sequence[int], wishes: Wishes, source: int = 0) -> None:
        room = model.context - len(prompt)
        if not prompt:
            raise InvalidInput("the prompt is empty.")
        if room < (1 if wishes.max_tokens is None else wishes.max_tokens):
            asked = f" and {wishes.max_tokens:,} more are asked for" if wishes.max_tokens and room > 0 else ""
            raise InvalidInput(
                f"the prompt has {len(prompt):,} tokens{asked}, and the model's context holds {model.context:,}. "
                f"Shorten it{', or ask for fewer' * bool(asked)}."
            )
        self.source, self.wishes, self.age = source, wishes, next(_ages)
        self.tokens, self.prompt_tokens = list(prompt), len(prompt)
        self.max_tokens = room if wishes.max_tokens is None else wishes.max_tokens
        self.owner: Hashable = None
        """Only sequences of one owner share a cache."""
        self.pieces: deque[Piece] = deque()
        self.finish_reason: Literal["stop", "length"] | None = None
        self.reused_tokens = 0
        self.is_wide = False
        """Whether it has overflowed, and goes on in float32."""
        self.is_closed = False
        self.first_wanted = 0 if wishes.echo and wishes.logprobs is not None else len(prompt) - 1
        """The first position whose logits it has yet to see."""
        self._model, self._sampler = model, Sampler(wishes.sampling)
        strips = model.vocabulary.strips_space
        self._transcript = Transcript(wishes.stop, strips_space=strips and wishes.starts_text)
        self._echo = Transcript(strips_space=strips)
        for position in range(self.first_wanted + 1) if wishes.echo else ():
            first = (
                Scored(model.vocabulary.spelling(prompt[0]), None) if wishes.logprobs is not None else None
            )
            self._repeat(position, first)
        if not self.max_tokens and self.first_wanted == len(prompt) - 1:
            self.finish_reason = "length"

    def __len__(self) -> int:
        return self.prompt_tokens

    @property
    def completion_tokens(self) -> int:
        return len(self.tokens) - self.prompt_tokens

    def see(self, logits: Array) -> None:
        """Those at `first_wanted`."""
        self.first_wanted = position = self.first_wanted + 1
        if position < self.prompt_tokens:
            self._repeat(position, self._scored(logits, self.tokens[position]))
        elif not self.max_tokens:
            self.finish_reason = "length"
        else:
            self._append(self._sampler.choose(logits), logits)

    def _repeat(self, position: int, scored: Scored | None) -> None:
        """A special token is spelt out if the prompt spelt it, and not if the tokenizer added it."""
        vocabulary, (before, after) = self._model.vocabulary, self._model.tokenizer.single.ids
        spell = (
            vocabulary.spelling if len(before) <= position < len(self) - len(after) else vocabulary.text_bytes
        )
        content, is_last = spell(self.tokens[position]), position + 1 == len(self)
        self._emit(piece := self._echo.add(content, scored, is_last=is_last))
        self._transcript.skip(len(piece.text))

    def _append(self, token: int, logits: Array) -> None:
        self.tokens.append(token)
        ends = token in self._model.decoding.end_tokens and not self.wishes.ignore_eos
        is_last = ends or self.completion_tokens == self.max_tokens
        content = b"" if ends else self._model.vocabulary.text_bytes(token)
        self._emit(
            self._transcript.add(content, None if ends else self._scored(logits, token), is_last=is_last)
        )
        if is_last or self._transcript.is_stopped:
            self.finish_reason = "stop" if ends or self._transcript.is_stopped else "length"

    def _emit(self, piece: Piece) -> None:
        if piece.text or piece.scored:
            self.pieces.append(piece)

    def _scored(self, logits: Array, token: int) -> Scored | None:
        """By the model's own distribution, before temperature and penalties."""
        if self.wishes.logprobs is None:
            return None
        logprobs, spelling = np.maximum(log_softmax(logits), -9999), self._model.vocabulary.spelling
        likeliest = [
            (spelling(each), float(logprobs[each])) for each in largest(logprobs, self.wishes.logprobs)
        ]
        return Scored(spelling(token), float(logprobs[token]), likeliest)
