"""Texts laid end to end, with offsets. A run's shape is its count of tokens, so a few CUDA graphs serve all."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain

import numpy as np
import torch

from engine.backends.base import Feed, Texts
from engine.backends.gpu_acc.interpreter import Schedule
from engine.backends.gpu_acc.runner import Runner
from engine.backends.gpu_acc.texts.batches import Answers, Unjoinable, bucket, holds_nan, leading_to, shape_of
from engine.backends.gpu_acc.texts.recipe import FIRSTS, LASTS, LONGEST, OFFSETS, SLOTS, STARTS, Walk
from engine.control import Run
from engine.ir.dtypes import Array

_FEWEST_TOKENS, _MOST_TOKENS = 64, 16384
_WIDEST_TENSOR_BYTES = 2**29
# Attention takes about a fifth longer for a loose limit on the lengths, or for many empty texts. So both are coarse.
_LONGEST = (128, 512, 1024)
_FEWEST_SLOTS, _SLOT_GROWTH = 16, 4
_LENGTHS_KEPT = 1024

Group = tuple[int, Feed, int, int]
"""A feed's number, its arrays and those of its length, its count of texts, and that length."""


class Packed:
    name = "packed"

    def __init__(self, runner: Runner, texts: Texts) -> None:
        def walk(length: int) -> Walk:
            start = Walk(runner.opset, runner.constants, texts.samples[0], texts.masks, length)
            return start.through(runner.steps)

        first = walk(max(shape_of(feed)[1] for feed in texts.samples))
        recipe = first.recipe
        if missing := set(texts.outputs) - recipe.outputs.keys():
            raise Unjoinable(f'"{missing.pop()}" does not depend on the tokens')

        @lru_cache(_LENGTHS_KEPT)
        def sides(length: int) -> Mapping[str, Array] | None:
            """None if the model does something else at this length."""
            try:
                found = walk(length)
            except Unjoinable:
                return None
            return found.sides if found.recipe.is_like(recipe) else None

        self._runner, self._recipe, self._sides = runner, recipe, sides
        self._watched = [name for name in texts.watched if name in recipe.outputs]
        self._inputs = {
            name: (1, True) for name in texts.samples[0] if name not in texts.masks
        } | recipe.sides
        self._most_tokens = min(_MOST_TOKENS, _WIDEST_TENSOR_BYTES // first.bytes_per_token)
        self._schedules: dict[tuple[str, ...], Schedule] = {}

    def takes(self, feed: Feed) -> bool:
        return self._sides(shape_of(feed)[1]) is not None

    def run(self, feeds: Mapping[int, Feed], wanted: Sequence[str], run: Run) -> Answers:
        names = (*wanted, *self._watched)
        if names not in self._schedules:
            self._schedules[names] = Schedule(leading_to(self._recipe.steps, names), self._runner.opset)
        answers: Answers = {}
        for groups in self._batches(feeds):
            if (outputs := self._run_batch(groups, self._schedules[names], run)) is None:
                continue
            texts = tokens = 0
            for at, _, count, length in groups:
                answers[at] = {
                    name: outputs[name][0, tokens : tokens + count * length].reshape(
                        count, length, *outputs[name].shape[2:]
                    )
                    if self._recipe.outputs[name]
                    else outputs[name][texts : texts + count]
                    for name in wanted
                }
                texts, tokens = texts + count, tokens + count * length
        return answers

    def _batches(self, feeds: Mapping[int, Feed]) -> Iterator[list[Group]]:
        groups, tokens = list[Group](), 0
        for at, feed in feeds.items():
            count, length = shape_of(feed)
            if groups and tokens + count * length > self._most_tokens:
                yield groups
                groups, tokens = [], 0
            groups.append((at, {**feed, **(self._sides(length) or {})}, count, length))
            tokens += count * length
        if groups:
            yield groups

    def _run_batch(self, groups: Sequence[Group], schedule: Schedule, run: Run) -> Mapping[str, Array] | None:
        lengths = np.repeat([length for *_, length in groups], [count for *_, count, _ in groups])
        layout = _Layout(lengths)
        given = {}
        for name in schedule.uploads & self._inputs.keys():
            axis, by_token = self._inputs[name]
            if name in self._recipe.sides:
                parts = list(chain.from_iterable([arrays[name]] * count for _, arrays, count, _ in groups))
            else:
                parts = [arrays[name].reshape(1, -1) for _, arrays, _, _ in groups]
            given[name] = np.concatenate(parts, axis).take(layout.sources if by_token else layout.slots, axis)
        given |= {name: _PLACES[name](layout) for name in schedule.uploads & _PLACES.keys()}
        key = (len(layout.sources), len(layout.slots), layout.longest)
        constants = self._recipe.fixed | {LONGEST: torch.tensor(layout.longest)}
        outputs = self._runner.run_schedule(schedule, key, given, constants, run)
        return None if outputs is None or holds_nan(outputs, self._watched) else outputs


class _Layout:
    """Where the texts lie in a run of a bucket's size.

    Attention leaves rows that are in no text unwritten, and their garbage would trip the tests for overflow. So
    copies of the longest text fill the spare rows, and the spare slots, which are empty, read the first text.

        rows    | text 0 | text 1     | copy of 1  | copy.|
        offsets 0        3            8            13     16 16 16
        slots   0, 1, 0, 0, 0, 0
    """

    def __init__(self, lengths: Array) -> None:
        tokens, model = int(lengths.sum()), int(lengths.argmax())
        length, start = int(lengths[model]), int(lengths[:model].sum())
        rows = bucket(tokens, _FEWEST_TOKENS)
        ends = np.concatenate([lengths.cumsum(), np.arange(tokens + length, rows, length)])
        count = _FEWEST_SLOTS
        while count <= len(ends):
            count *= _SLOT_GROWTH
        self.longest = next(limit for limit in _LONGEST if limit >= length)
        self.sources = np.concatenate([np.arange(tokens), start + np.arange(rows - tokens) % length])
        """For each row, the token that it holds."""
        self.slots = np.zeros(count, np.int32)
        self.slots[: len(lengths)] = np.arange(len(lengths))
        self.offsets = np.full(count + 1, rows, np.int32)
        self.offsets[0], self.offsets[1 : len(ends) + 1] = 0, ends


_PLACES: dict[str, Callable[[_Layout], Array]] = {
    OFFSETS: lambda layout: layout.offsets,
    SLOTS: lambda layout: layout.slots,
    FIRSTS: lambda layout: layout.offsets[layout.slots],
    LASTS: lambda layout: layout.offsets[layout.slots + 1] - 1,
    STARTS: lambda layout: layout.offsets[:-1].repeat(np.diff(layout.offsets)),
}
