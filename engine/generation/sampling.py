"""Chooses the next token from its logits."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from engine.ir.dtypes import Array

_COLDEST = 1e-5
_GROUP = 256


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1
    top_p: float = 1
    top_k: int = 0
    """0 for no limit."""
    presence_penalty: float = 0
    frequency_penalty: float = 0
    seed: int | None = None


class Sampler:
    """For one sequence. It draws one number for each token, so a seed gives the same text in any batch."""

    def __init__(self, settings: Sampling) -> None:
        self._settings = settings
        self._counts: Counter[int] = Counter()

    @cached_property
    def _random(self) -> np.random.Generator:
        seed = self._settings.seed
        return np.random.default_rng(None if seed is None else seed % 2**64)

    def choose(self, logits: Array) -> int:
        settings = self._settings
        if self._counts and (settings.presence_penalty or settings.frequency_penalty):
            logits, counts = logits.copy(), np.array(list(self._counts.values()), np.float32)
            logits[list(self._counts)] -= settings.presence_penalty + settings.frequency_penalty * counts
        token = int(logits.argmax()) if settings.temperature < _COLDEST else self._draw(logits)
        self._counts[token] += 1
        return token

    def _draw(self, logits: Array) -> int:
        settings = self._settings
        weights = np.exp((logits - logits.max()) / np.float32(settings.temperature))
        if not 0 < settings.top_k < len(weights) and settings.top_p >= 1:
            return _weighted_choice(weights, self._random.random())
        if 0 < settings.top_k < len(weights):
            tokens = largest(logits, settings.top_k)
            total = weights[tokens].sum()
        else:  # Tokens this unlikely cannot together make up what `top_p` leaves out.
            total = weights.sum()
            tokens = np.flatnonzero(weights >= min((1 - settings.top_p) * total / len(weights), 1))
            tokens = tokens[np.argsort(-weights[tokens], kind="stable")]
        kept = tokens[: np.searchsorted(np.cumsum(weights[tokens], dtype=float), settings.top_p * total) + 1]
        return int(kept[_weighted_choice(weights[kept], self._random.random())])


def _weighted_choice(weights: Array, draw: float) -> int:
    """First a group, and then within it: a running sum over the whole vocabulary would be slow."""
    starts = np.arange(0, len(weights), _GROUP)
    group, draw = _landing(np.add.reduceat(weights, starts), draw)
    return group * _GROUP + _landing(weights[starts[group] :][:_GROUP], draw)[0]


def _landing(weights: Array, draw: float) -> tuple[int, float]:
    """The weight in which that share of the total falls, and how far into it."""
    ends = np.cumsum(weights, dtype=float)
    target = min(max(draw, 0), 1 - 1e-12) * ends[-1]
    index = int(np.searchsorted(ends, target, side="right"))
    return index, float(1 - (ends[index] - target) / weights[index])


def largest(values: Array, count: int) -> Array:
    """Their positions, largest first."""
    count = min(count, len(values))
    found = np.argpartition(values, -count)[-count:] if count else np.empty(0, np.int64)
    return found[np.lexsort((found, -values[found]))]


def log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True)))
