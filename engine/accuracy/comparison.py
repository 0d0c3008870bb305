"""How far one set of answers is from another."""

import itertools
import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from engine.accuracy.deviation import Deviation, Sample, as_rows_of_scores, class_count
from engine.accuracy.forms import Form
from engine.description import OutputAccuracy
from engine.ir import dtypes
from engine.ir.dtypes import Array

Padding = Sequence[Array | None]
"""For each sample, where the output is padding, which no measure counts."""


def relative_error(actual: Sequence[Any], expected: Sequence[Any], padding: Padding = ()) -> float:
    """One output's relative L2 error, pooled over the samples; absolute where the reference is zero.

    It is infinite if a shape changed, or if a value stopped or started being finite, padding included.
    """
    return _pooled([_Gap.of(*sample) for sample in itertools.zip_longest(actual, expected, padding)])


@dataclass(frozen=True)
class Comparison:
    """One output on all the samples. Without a `form`, its error is one L2 norm."""

    actual: Sequence[Any]
    expected: Sequence[Any]
    padding: Padding
    form: Form | None
    has_independent_rows: bool

    @cached_property
    def deviation(self) -> Deviation:
        if self.form is None or self._samples is None:
            errors = [_pooled([gap]) for gap in self._gaps]
            return Deviation(_pooled(self._gaps), 0 if self.form is None else max(errors))
        return Deviation.of(self._samples, self.form, has_independent_rows=self.has_independent_rows)

    def report(self) -> OutputAccuracy:
        errors = [_pooled([gap]) for gap in self._gaps]
        worst = errors.index(max(errors))
        if math.isinf(errors[worst]):
            return OutputAccuracy(worst_sample=worst)
        form, samples, agreement = self.form or Form(), self._samples, None
        if samples and holds_vectors(self.expected, form):
            rows = [as_rows_of_scores(sample, form) for sample in samples]
            views = [rows] if form.class_axis is None else [rows, [sample.centred() for sample in rows]]
            cosine = min(_mean_cosine((each.got, each.wanted) for each in view) for view in views)
            agreement = None if form.class_axis is None else _top1_agreement(rows)
        else:  # All of its numbers are one vector.
            pairs = zip(*filter(None, (_comparable(*sample) for sample in self._zipped)), strict=True)
            got, wanted = map(np.concatenate, pairs)
            cosine = _mean_cosine([(got, wanted)])
        return OutputAccuracy(
            relative_error=self.deviation.error,
            overall_error=_pooled(self._gaps),
            worst_example_error=self.deviation.worst_example if self.form else errors[worst],
            least_max_error=self.deviation.least_budget,
            max_abs_error=max(gap.largest for gap in self._gaps),
            cosine=cosine,
            worst_sample=worst,
            top1_agreement=agreement,
        )

    @property
    def _zipped(self) -> Iterable[tuple[Any, Any, Array | None]]:
        return itertools.zip_longest(self.actual, self.expected, self.padding)

    @cached_property
    def _gaps(self) -> "list[_Gap]":
        return [_Gap.of(*sample) for sample in self._zipped]

    @cached_property
    def _samples(self) -> list[Sample] | None:
        """None unless they are tensors of floats that agree in shape and in what is not finite."""
        samples = []
        for actual, expected, padding in self._zipped:
            if not (_is_of_floats(expected) and (aligned := _aligned(actual, expected, padding))):
                return None
            got, wanted, counted = (part.reshape(expected.shape) for part in aligned)
            if not counted.all():
                got, wanted = np.where(counted, got, 0), np.where(counted, wanted, 0)
            samples.append(Sample(got, wanted, counted))
        peak = max(_largest(sample.wanted) for sample in samples)
        if peak and not 1e-100 < peak < 1e100:  # Its square would leave float64.
            samples = [Sample(each.got / peak, each.wanted / peak, each.counted) for each in samples]
        return samples


def holds_vectors(expected: Sequence[Any], form: Form | None) -> bool:
    return all(_is_of_floats(value) and class_count(value, form or Form()) > 1 for value in expected)


def _is_of_floats(value: Any) -> bool:
    return isinstance(value, np.ndarray) and dtypes.is_floating(value.dtype.name)


def all_finite(value: Any) -> bool:
    return bool(np.isfinite(_flatten(value)[1]).all())


def is_comparable(value: Any) -> bool:
    """Whether an output holds anything that could be wrong."""
    if isinstance(value, np.ndarray) and value.dtype == object:
        return value.size > 0
    return bool(np.isfinite(_flatten(value)[1]).any())


@dataclass(frozen=True)
class _Gap:
    """Between one answer and the reference: the L2 norms of the difference and of the reference."""

    difference: float
    reference: float
    largest: float

    @classmethod
    def of(cls, actual: Any, expected: Any, padding: Array | None) -> Self:
        if (pair := _comparable(actual, expected, padding)) is None:
            return cls(math.inf, 0, math.inf)
        difference = pair[0] - pair[1]
        return cls(_norm(difference), _norm(pair[1]), _largest(difference))


def _pooled(gaps: Sequence[_Gap]) -> float:
    return math.hypot(*(gap.difference for gap in gaps)) / (math.hypot(*(gap.reference for gap in gaps)) or 1)


def _mean_cosine(pairs: Iterable[tuple[Array, Array]]) -> float:
    """Of the vectors along the last axis."""
    cosines = np.concatenate(
        [
            np.empty(0),
            *(
                _cosines(*(side.reshape(-1, side.shape[-1]) for side in pair))
                for pair in pairs
                if pair[0].size
            ),
        ]
    )
    return float(cosines.mean()) if cosines.size else 1.0


def _cosines(got: Array, wanted: Array) -> Array:
    """For each row that is not zero on both sides."""
    peaks = [np.abs(side).max(axis=1, keepdims=True, initial=0) for side in (got, wanted)]
    x, y = (side / np.where(peak, peak, 1) for side, peak in zip((got, wanted), peaks, strict=True))
    lengths = np.sqrt(np.einsum("ij,ij->i", x, x) * np.einsum("ij,ij->i", y, y))
    cosines = np.einsum("ij,ij->i", x, y) / np.where(lengths, lengths, 1)
    return np.asarray(np.clip(cosines[np.maximum(*peaks)[:, 0] > 0], -1, 1))


def _top1_agreement(samples: Sequence[Sample]) -> float | None:
    def choices(sample: Sample, scores: Array) -> Array:
        return np.asarray(np.where(sample.counted, scores, -np.inf)[sample.counted.any(-1)].argmax(-1))

    matches = np.concatenate([choices(each, each.got) == choices(each, each.wanted) for each in samples])
    return float(matches.mean()) if matches.size else None


def _largest(values: Array) -> float:
    return float(max(values.max(initial=0), -values.min(initial=0)))


def _norm(values: Array) -> float:
    largest = _largest(values)
    if not 0 < largest < math.inf:
        return largest
    scaled = values / largest
    # Not BLAS, whose threads would spin against those of the network that runs next.
    return largest * math.sqrt(np.einsum("i,i", scaled, scaled))


def _comparable(actual: Any, expected: Any, padding: Array | None) -> tuple[Array, Array] | None:
    """The finite values of both that are not padding, or None if they differ in anything but those."""
    if (aligned := _aligned(actual, expected, padding)) is None:
        return None
    got, wanted, counted = aligned
    return (got, wanted) if counted.all() else (got[counted], wanted[counted])


def _aligned(actual: Any, expected: Any, padding: Array | None) -> tuple[Array, Array, Array] | None:
    """The numbers of both, and which of them count."""
    (actual_form, got), (expected_form, wanted) = _flatten(actual), _flatten(expected)
    if actual_form != expected_form:
        return None
    counted = np.isfinite(wanted)
    if not np.array_equal(np.isfinite(got), counted) or not np.array_equal(
        got[~counted], wanted[~counted], equal_nan=True
    ):
        return None
    if padding is not None:
        counted &= ~np.broadcast_to(padding, expected.shape).reshape(-1)
    return got, wanted, counted


def _flatten(value: Any) -> tuple[Hashable, Array]:
    """Everything about an output that is not a number, and its numbers."""
    if isinstance(value, dict):
        keys = sorted(value)
        return tuple(keys), np.array([value[key] for key in keys], np.float64).reshape(-1)
    if value is None or isinstance(value, list):
        parts = [_flatten(item) for item in value or ()]
        return tuple(form for form, _ in parts), np.concatenate(
            [np.empty(0), *(numbers for _, numbers in parts)]
        )
    array = np.asarray(value)
    if array.dtype.kind in "OUS":
        return (array.shape, tuple(array.flat)), np.empty(0)
    if array.dtype.kind == "c":
        return array.shape, array.astype(np.complex128).reshape(-1).view(np.float64)
    return array.shape, dtypes.convert(array, "float64").reshape(-1)
