"""An output's error, taken so that large values cannot hide what happened to small ones.

One L2 norm over everything follows the loudest example, the largest column, and any offset that class scores share.
So each of those is also measured apart, and the worst counts.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from engine.accuracy.forms import MOST_COLUMNS, Form
from engine.ir.dtypes import Array

FAR_OVER = 3
"""No single example may err by more than this many times the budget."""
_ROUNDING_NOISE = 1e-6  # A column this much smaller than the largest is zero but for float32's rounding.
_LEAST_PROBABILITY = 1e-30
_CERTAINTY_SIZE = 0.5  # The least size of an example of probabilities: 0.001 for 0.002 is no large error.


@dataclass(frozen=True)
class Sample:
    """One answer and the original's, in float64, and zero wherever they do not count."""

    got: Array
    wanted: Array
    counted: Array

    def along(self, axis: int) -> "Sample":
        """With that axis last."""
        return Sample(*(np.moveaxis(part, axis, -1) for part in (self.got, self.wanted, self.counted)))

    def centred(self) -> "Sample":
        count = np.maximum(self.counted.sum(-1, keepdims=True), 1)
        got, wanted = (
            (its - its.sum(-1, keepdims=True) / count) * self.counted for its in (self.got, self.wanted)
        )
        return Sample(got, wanted, self.counted)

    def sums(self, axis: int | None) -> Array:
        """Squared errors, squared values and counts: one of each for every position along the axis."""
        axes = list(range(self.got.ndim))
        kept = [] if axis is None else [axes[axis]]
        squares = [np.einsum(part, axes, part, axes, kept) for part in (self.got - self.wanted, self.wanted)]
        counts = self.counted.sum(tuple(each for each in axes if each not in kept))
        return np.array([*squares, counts], np.float64).reshape(3, -1)


@dataclass(frozen=True)
class Deviation:
    error: float
    """The worst of: all the examples together, the median example, and each column."""
    worst_example: float
    clearest_change: float = 0
    """Of the rows whose top class changed: the largest lead that was lost, as a share of the row's spread."""

    @property
    def least_budget(self) -> float:
        return max(self.error, self.worst_example / FAR_OVER, self.clearest_change)

    @classmethod
    def of(cls, samples: Sequence[Sample], form: Form, *, has_independent_rows: bool) -> Self:
        views, change = [samples], 0.0
        if form.class_axis is not None and all(class_count(each.wanted, form) > 1 for each in samples):
            scores = [as_rows_of_scores(each, form) for each in samples]
            views.append([each.centred() for each in scores])
            change = _clearest_change(scores, are_probabilities=form.squashed_by == "Softmax")
        errors, worst = [_worst_column(samples, axis) for axis in form.column_axes], 0.0
        for view in views:
            by_example = [each.sums(0 if each.got.ndim > 1 - has_independent_rows else None) for each in view]
            sums = np.concatenate(by_example, axis=1)
            missed, size, count = sums[:, sums[2] > 0]
            if not count.size:
                continue
            sizes = _floored(np.sqrt(size / count), count) * np.sqrt(count)
            each = np.sqrt(missed) / np.maximum(sizes, _CERTAINTY_SIZE if form.squashed_by else 0)
            errors += [math.sqrt(missed.sum() / (size.sum() or 1)), float(np.median(each))]
            worst = max(worst, float(each.max()))
        return cls(max(errors, default=0), worst, change)


def class_count(scores: Array, form: Form) -> int:
    return int(scores.shape[_class_axis(scores, form)]) if scores.ndim else 1


def as_rows_of_scores(sample: Sample, form: Form) -> Sample:
    return sample.along(_class_axis(sample.wanted, form))


def _class_axis(scores: Array, form: Form) -> int:
    axis = form.class_axis if form.class_axis not in (None, -1) else scores.ndim - 1
    assert axis is not None
    while axis > 1 and scores.shape[axis] == 1:  # A convolutional head gives [batch, classes, 1, 1].
        axis -= 1
    return axis


def _floored(sizes: Array, counts: Array | int) -> Array:
    """Sizes to divide by. One of few numbers may be near zero by chance, which says nothing about its error."""
    usual = float(np.median(sizes)) or float(sizes.max()) or 1
    return np.asarray(np.where(sizes > 0, np.maximum(sizes, usual / np.power(counts, 2.0)), usual))


def _worst_column(samples: Sequence[Sample], axis: int) -> float:
    widths = {each.got.shape[axis] if each.got.ndim else 0 for each in samples}
    if len(widths) > 1 or not 1 < widths.pop() <= MOST_COLUMNS:
        return 0
    sums = np.sum([each.sums(axis) for each in samples], axis=0)
    missed, size, count = sums[:, sums[2] > 0]
    if not size.any():
        return 0
    sizes, overall = np.sqrt(size / count), math.sqrt(size.sum() / count.sum())
    # Under four numbers may all be small by chance.
    sizes = np.maximum(sizes, np.minimum(sizes * 16 / count**2, overall))
    sizes = np.where(sizes > _ROUNDING_NOISE * sizes.max(), sizes, overall)
    return float((np.sqrt(missed / count) / sizes).max())


def _clearest_change(samples: Sequence[Sample], *, are_probabilities: bool) -> float:
    lost, spreads, widths = [], [], []
    for sample in samples:
        rows = sample.counted.any(-1)
        got, wanted, counted = (part[rows] for part in (sample.got, sample.wanted, sample.counted))
        if are_probabilities:
            wanted = np.log(np.maximum(wanted, _LEAST_PROBABILITY)) * counted
        top = np.where(counted, wanted, -np.inf).max(-1)
        chosen = np.where(counted, got, -np.inf).argmax(-1)
        lost.append(top - np.take_along_axis(wanted, chosen[:, None], -1)[:, 0])
        spreads.append(top - wanted.sum(-1) / counted.sum(-1))
        widths.append(np.maximum(counted.sum(-1) - 1, 1))
    if not (leads := np.concatenate(lost)).any():
        return 0
    return float((leads / _floored(np.concatenate(spreads), np.concatenate(widths))).max())
