"""How far one set of answers is from another."""

import math
import re
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from engine import dtypes
from engine.description import OutputAccuracy
from engine.dtypes import Array
from engine.graph import FULLY_CONNECTED, Graph

_VIEWS = frozenset({"Cast", "Flatten", "Reshape", "Squeeze"})


def relative_error(actual: Sequence[Any], expected: Sequence[Any]) -> float:
    """One output's relative L2 error, pooled over the samples; absolute where the reference is zero.

    It is infinite if a shape changed, or if a value stopped or started being finite.
    """
    pairs = [_comparable(*pair) for pair in zip(actual, expected, strict=True)]
    if any(pair is None for pair in pairs):
        return math.inf
    got, wanted = (np.concatenate([pair[side] for pair in pairs if pair]) for side in (0, 1))
    return _norm(got - wanted) / (_norm(wanted) or 1)


def compare(actual: Sequence[Any], expected: Sequence[Any], *, is_scores: bool) -> OutputAccuracy:
    errors = [relative_error([got], [wanted]) for got, wanted in zip(actual, expected, strict=True)]
    worst = errors.index(max(errors))
    if math.isinf(errors[worst]):
        return OutputAccuracy(
            relative_error=None, max_abs_error=None, cosine=None, worst_sample=worst, top1_agreement=None
        )
    pairs = list(filter(None, map(_comparable, actual, expected)))
    got, wanted = (np.concatenate([pair[side] for pair in pairs]) for side in (0, 1))
    lengths = _norm(got), _norm(wanted)
    cosine = (
        float((got / lengths[0]) @ (wanted / lengths[1])) if all(lengths) else float(lengths[0] == lengths[1])
    )
    return OutputAccuracy(
        relative_error=relative_error(actual, expected),
        max_abs_error=float(np.abs(got - wanted).max(initial=0)),
        cosine=min(cosine, 1.0),
        worst_sample=worst,
        top1_agreement=_top1_agreement(actual, expected) if is_scores else None,
    )


def holds_class_scores(graph: Graph, output: str, tensor: str) -> bool:
    layer = graph.producers.get(tensor)
    while layer and layer.kind in _VIEWS:
        layer = graph.producers.get(layer.inputs[0])
    if layer is None or not dtypes.is_floating(graph.dtype(tensor)):
        return False
    named_so = re.search("logit|prob|score|class", output, re.IGNORECASE)
    return (
        bool(named_so)
        or layer.kind in ("Softmax", "LogSoftmax")
        or (layer.kind == FULLY_CONNECTED and graph.rank(tensor) == 2)
    )


def all_finite(value: Any) -> bool:
    return bool(np.isfinite(_flatten(value)[1]).all())


def is_comparable(value: Any) -> bool:
    """Whether an output holds anything that could be wrong."""
    if isinstance(value, np.ndarray) and value.dtype == object:
        return value.size > 0
    return bool(np.isfinite(_flatten(value)[1]).any())


def _top1_agreement(actual: Sequence[Array], expected: Sequence[Array]) -> float | None:
    matches = []
    for got, wanted in zip(actual, expected, strict=True):
        shape = list(wanted.shape)
        while len(shape) > 2 and shape[-1] == 1:  # A convolutional head gives [batch, classes, 1, 1].
            shape.pop()
        if not shape or shape[-1] < 2:
            return None
        best = [
            dtypes.convert(array, "float64").reshape(-1, shape[-1]).argmax(axis=1) for array in (got, wanted)
        ]
        matches += (best[0] == best[1]).tolist()
    return sum(matches) / len(matches) if matches else None


def _norm(values: Array) -> float:
    largest = float(np.abs(values).max(initial=0))
    return largest * float(np.linalg.norm(values / largest)) if 0 < largest < math.inf else largest


def _comparable(actual: Any, expected: Any) -> tuple[Array, Array] | None:
    """The finite values of both, or None if they differ in anything else."""
    (actual_form, got), (expected_form, wanted) = _flatten(actual), _flatten(expected)
    if actual_form != expected_form:
        return None
    finite = np.isfinite(wanted)
    if not np.isfinite(got[finite]).all() or not np.array_equal(
        got[~finite], wanted[~finite], equal_nan=True
    ):
        return None
    return got[finite], wanted[finite]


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
