"""Texts padded to a few lengths, for a model that cannot be packed. Its own mask must hide the padding."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
import torch

from engine.backends.base import Feed, Texts
from engine.backends.gpu_acc.interpreter import Schedule
from engine.backends.gpu_acc.kernels.ragged import PADDED_POOL, POOLS
from engine.backends.gpu_acc.runner import Runner
from engine.backends.gpu_acc.steps import Step
from engine.backends.gpu_acc.texts.batches import (
    Answers,
    Unjoinable,
    bucket,
    holds_nan,
    leading_to,
    shape_of,
    upload,
)
from engine.control import Run
from engine.ir.dtypes import FLOATS, Array
from engine.ir.graph import ATTENTION, DATA

_LENGTHS = upload("padded/lengths", "int64")
_WIDTH = "padded/width"
_TOKEN_AXIS = 1
_SHORTEST = 16
_CHEAP_TOKENS = 2048  # Up to here, padding a text far beyond its bucket costs less than another run.


class Padded:
    name = "padded"

    def __init__(self, runner: Runner, texts: Texts) -> None:
        if not texts.has_independent_rows:
            raise Unjoinable("the rows of a batch are not proved to stay apart")
        if not runner.read_on_host.isdisjoint(texts.samples[0]):
            raise Unjoinable("a size depends on the tokens")
        self._runner, self._texts = runner, texts
        mixers = [at for at, step in enumerate(runner.steps) if step.kind in (ATTENTION, "MatMul")]
        head = max(mixers, default=-1) + 1
        self._steps = [_LENGTHS, *runner.steps[:head], *map(self._without_padding, runner.steps[head:])]
        self._schedules: dict[tuple[str, ...], Schedule] = {}

        # Only its values can show whether an output has a row for each token.
        ends = sorted(texts.samples, key=shape_of)[:: len(texts.samples) - 1]
        short, long = (runner.answer(feed, Run()) for feed in ends)
        self._by_token = {name for name in texts.outputs if short[name].shape != long[name].shape}
        # The same kernels run on both, so the slightest difference is the padding's.
        samples = dict(enumerate(texts.samples))
        zeros, repeats = (self.run(samples, texts.outputs, Run(), fill) for fill in ("zeros", "repeats"))
        for at, outputs in zeros.items():
            if not all(
                np.array_equal(value, repeats.get(at, {}).get(name, ())) for name, value in outputs.items()
            ):
                raise Unjoinable("the model's answer depends on its padding")

    def takes(self, feed: Feed) -> bool:
        return True

    def run(
        self,
        feeds: Mapping[int, Feed],
        wanted: Sequence[str],
        run: Run,
        fill: Literal["zeros", "repeats"] = "zeros",
    ) -> Answers:
        names = (*wanted, *self._texts.watched)
        if names not in self._schedules:
            self._schedules[names] = Schedule(leading_to(self._steps, names), self._runner.opset)
        answers: Answers = {}
        for batch, width in self._batches(feeds):
            given = self._padded([feeds[at] for at in batch], width, fill)
            outputs = self._runner.run_schedule(
                self._schedules[names], shape_of(given), given, {_WIDTH: torch.tensor(width)}, run
            )
            # A row of padding that its mask hides whole may be NaN, and that can spread.
            if outputs is None or holds_nan(outputs, names) or not outputs.keys() >= set(wanted):
                continue
            first = 0
            for at in batch:
                count, length = shape_of(feeds[at])
                rows = {name: outputs[name][first : first + count] for name in wanted}
                answers[at] = {
                    name: part[:, :length] if name in self._by_token else part for name, part in rows.items()
                }
                first += count
        return answers

    def _batches(self, feeds: Mapping[int, Feed]) -> Iterator[tuple[list[int], int]]:
        """The feeds of each run, and the length that they are padded to."""
        batch, rows, width = list[int](), 0, 0
        for at in sorted(feeds, key=lambda at: -shape_of(feeds[at])[1]):
            count, length = shape_of(feeds[at])
            own = min(bucket(length, _SHORTEST), self._texts.max_tokens)
            if batch and own < width and (rows + count) * width > _CHEAP_TOKENS:
                yield batch, width
                batch, rows, width = [], 0, 0
            batch.append(at)
            rows, width = rows + count, max(width, own)
        if batch:
            yield batch, width

    def _padded(self, feeds: Sequence[Feed], width: int, fill: str) -> dict[str, Array]:
        lengths = np.repeat([shape_of(feed)[1] for feed in feeds], [shape_of(feed)[0] for feed in feeds])
        rows = np.arange(bucket(len(lengths), 1)) % len(lengths)  # Spare rows repeat the first.
        inside = np.arange(width) < lengths[:, None]
        given = {}
        for name in feeds[0]:
            tokens = np.concatenate([feed[name] for feed in feeds], axis=None)
            is_filled = fill == "repeats" and name not in self._texts.masks and tokens.dtype.kind == "i"
            padded = np.full(inside.shape, tokens.max() * is_filled, tokens.dtype)
            padded[inside] = tokens
            given[name] = padded[rows]
        return given | {_LENGTHS.inputs[0]: lengths[rows]}

    def _without_padding(self, step: Step) -> Step:
        """Pooling has no mask, since a text is not padded on any other backend."""
        given = self._runner.constants.get(step.inputs[1]) if len(step.inputs) > 1 else None
        axes = step.attributes.get("axes", None if given is None or given.size != 1 else given.tolist())
        if step.on_host or step.dtype not in FLOATS or not (step.kind in POOLS or step.kind == "Gather"):
            return step
        if step.kind == "Gather":
            function, pools = "last", axes == -1 and step.attributes.get("axis") == _TOKEN_AXIS
        else:
            function, pools = POOLS[step.kind], axes == [_TOKEN_AXIS]
        settings = {
            "function": function,
            "keepdims": function != "last" and step.attributes.get("keepdims", 1),
        }
        inputs = (step.inputs[DATA], _LENGTHS.outputs[0], _WIDTH)
        return (
            replace(step, kind=PADDED_POOL, inputs=inputs, attributes=settings, values=(2,))
            if pools
            else step
        )
