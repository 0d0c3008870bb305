"""How large a step's result can be, given how large its inputs are. What cannot overflow needs no test."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from engine.backends.gpu_acc.steps import CONVERT, Step
from engine.ir import traits
from engine.ir.dtypes import Array
from engine.ir.graph import BIAS, DATA, FULLY_CONNECTED, WEIGHTS

_NO_LARGER = traits.RESHAPES | {CONVERT, "AveragePool", "GlobalAveragePool", "MaxPool", "Relu", "Transpose"}
_WILD_GAIN = 2.0**80


@dataclass(frozen=True)
class Bound:
    size: float = math.inf
    """No value is larger. If it is infinite, nothing is known."""
    norm: str = ""
    """The norm that it comes from, whose NaNs it may hold as well."""
    is_natural: bool = False
    """Whether no value is negative."""


class Magnitudes:
    def __init__(self, constants: Mapping[str, Array], sums: dict[Hashable, float]) -> None:
        """`sums` keeps what has been read from the weights, for the model's next trial."""
        self._constants = constants
        self._sums = sums

    def of_sums(self, step: Step, bounds: Mapping[str, Bound]) -> Bound:
        """A product's, before any activation."""
        return self._through(step, bounds, self._gain(step))

    def of_result(self, step: Step, bounds: Mapping[str, Bound]) -> Bound:
        """Before it is rounded to the step's dtype."""
        data = bounds.get(step.inputs[DATA], Bound())
        if step.kind == "LayerNormalization" and step.inputs[WEIGHTS] in self._constants:
            width = self._constants[step.inputs[WEIGHTS]].size
            # A scale of one number says nothing of the row's width.
            if width > 1 and step.attributes.get("axis", -1) == -1:
                return Bound(
                    math.sqrt(width) * self._largest(step, WEIGHTS) + self._largest(step, BIAS), step.layer
                )
        if step.kind in _NO_LARGER:
            return data
        if data.size == math.inf:
            return Bound()
        if step.attributes.get("activation") == "Relu":
            # Of data that is not negative, only the positive weights can raise what a Relu lets through.
            is_rising = data.is_natural and step.attributes.get("alpha", 1) > 0
            return replace(self._through(step, bounds, self._gain(step, is_rising)), is_natural=True)
        if step.kind in traits.WEIGHTED:
            return self.of_sums(step, bounds)
        return _sum(data, bounds.get(step.inputs[1], Bound())) if step.kind == "Add" else Bound()

    def has_tame_weights(self, step: Step) -> bool:
        """Whether they are finite, and too small to make a sum overflow on data that passes its test."""
        return self._gain(step) + self._largest(step, BIAS) < _WILD_GAIN

    def widens(self, step: Step) -> bool:
        """Whether it is a Conv that writes more channels than it reads."""
        weights = self._constants.get(step.inputs[WEIGHTS]) if step.kind == "Conv" else None
        return weights is not None and len(weights) > weights.shape[1] * step.attributes.get("group", 1)

    def _through(self, step: Step, bounds: Mapping[str, Bound], gain: float) -> Bound:
        data = bounds.get(step.inputs[DATA], Bound())
        residual = [bounds.get(name, Bound()) for name in step.inputs[BIAS + 1 :] if name]
        size = gain * data.size + self._largest(step, BIAS)
        return _sum(Bound(size, data.norm), *residual) if math.isfinite(size) else Bound()

    def _gain(self, step: Step, positive: bool = False) -> float:
        axis = 1 if step.kind == FULLY_CONNECTED and not step.attributes["transposed"] else 0
        return abs(float(step.attributes.get("alpha", 1))) * self._largest(step, WEIGHTS, axis, positive)

    def _largest(self, step: Step, slot: int, axis: int | None = None, positive: bool = False) -> float:
        """Among the magnitudes of a constant input; or with `axis`, among their sums at each index of it."""
        if slot >= len(step.inputs) or not (name := step.inputs[slot]):
            return 0
        if name not in self._constants:
            return math.inf
        if (key := (name, axis, positive)) not in self._sums:
            values = self._constants[name].astype(np.float32)
            sizes = np.maximum(values, 0) if positive else np.abs(values)
            if axis is not None:
                sizes = sizes.sum(tuple(set(range(sizes.ndim)) - {axis}), np.float64)
            largest = float(sizes.max(initial=0))
            self._sums[key] = math.inf if math.isnan(largest) else largest
        return self._sums[key]


def _sum(first: Bound, *others: Bound) -> Bound:
    if any(other.norm != first.norm for other in others):
        return Bound()
    return Bound(first.size + sum(other.size for other in others), first.norm)
