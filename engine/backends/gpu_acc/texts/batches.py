"""What the ways of joining texts have in common."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Protocol

import numpy as np

from engine.backends.base import Feed
from engine.backends.gpu_acc.steps import UPLOAD, Step
from engine.control import Run
from engine.ir.dtypes import Array

Answers = dict[int, dict[str, Array]]


class Unjoinable(Exception):
    """Why texts cannot run together in some way."""


class Way(Protocol):
    name: str

    def takes(self, feed: Feed) -> bool: ...

    def run(self, feeds: Mapping[int, Feed], wanted: Sequence[str], run: Run) -> Answers:
        """By the same numbers. It leaves out a batch that raised an alarm, whose feeds must run alone."""


def shape_of(feed: Feed) -> tuple[int, int]:
    """Its texts, and the tokens of each."""
    count, length = next(iter(feed.values())).shape
    return count, length


def bucket(size: int, least: int) -> int:
    """The next of 2, 3, 4, 6, 8, 12 and so on. Each bucket is a shape, and so a CUDA graph, of its own."""
    step = 1 << max((size - 1).bit_length() - 2, 0)
    return max(-(-size // step) * step, least)


def upload(name: str, dtype: str) -> Step:
    """For an input that the model does not have."""
    return Step(f"{name}/MemCopy", UPLOAD, (name,), (f"{name}_gpu",), {}, dtype)


def leading_to(steps: Sequence[Step], outputs: Iterable[str]) -> list[Step]:
    """A vector for each text does not need those of its tokens widened and copied to the host."""
    needed, kept = set(outputs), []
    for step in reversed(steps):
        if not needed.isdisjoint(step.outputs):
            kept.append(step)
            needed.update(step.inputs)
    return kept[::-1]


def holds_nan(outputs: Mapping[str, Array], names: Collection[str]) -> bool:
    return any(np.isnan(outputs[name]).any() for name in names if name in outputs)
