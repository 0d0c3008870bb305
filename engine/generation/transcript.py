"""Turns tokens into text that is safe to send: whole characters, and nothing that may yet become a stop string."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Scored:
    token: bytes
    logprob: float | None
    """None for a prompt's first token, which nothing predicts."""
    likeliest: Sequence[tuple[bytes, float]] = ()


@dataclass(frozen=True)
class Piece:
    text: str
    scored: Sequence[tuple[int, Scored]] = ()
    """Each token with the character at which it starts."""


class Transcript:
    def __init__(self, stops: Sequence[str] = (), *, strips_space: bool = False) -> None:
        self.is_stopped = False
        self._stops = stops
        self._strips_space = strips_space
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._released = 0  # In characters.
        self._held = ""
        self._scored: list[
            tuple[int, int, Scored]
        ] = []  # With its first character, and the one after its last.

    def skip(self, characters: int) -> None:
        """For text that went ahead."""
        self._released += characters

    def add(self, content: bytes, scored: Scored | None = None, *, is_last: bool = False) -> Piece:
        """What can now be released."""
        if self._strips_space and content:
            content, self._strips_space = content.removeprefix(b" "), False
        start = self._released + len(self._held)
        self._held += self._decoder.decode(content, is_last)
        if scored:
            is_partial = bool(self._decoder.getstate()[0])
            self._scored.append((start, self._released + len(self._held) + is_partial, scored))
        if found := [at for stop in self._stops if (at := self._held.find(stop)) >= 0]:
            self.is_stopped, count = True, min(found)
        else:
            count = len(self._held) if is_last else self._first_possible_stop()
        text, self._held = self._held[:count], self._held[count:]
        self._released += count
        # A token that reaches into a stop string would give that away.
        ready = [(start, scored) for start, end, scored in self._scored if end <= self._released]
        del self._scored[: len(ready)]
        return Piece(text, ready)

    def _first_possible_stop(self) -> int:
        held = self._held
        starts = (at for at in range(len(held)) if any(stop.startswith(held[at:]) for stop in self._stops))
        return next(starts, len(held))
