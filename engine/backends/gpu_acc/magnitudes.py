"""How large a step's result can be, given how large its inputs are. What cannot overflow needs no test."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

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


class Magnitudes:
    def __init__(self, constants: Mapping[str, Array], sums: dict[tuple[str, int | None], float]) -> None:
        """`sums` keeps what has been read from the weights, for the model's next trial."""
        self._constants = constants
        self._sums = sums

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
        if step.kind in _NO_LARGER or data.size == math.inf:
            return data
        if step.kind in traits.WEIGHTED:
            residual = [bounds.get(name, Bound()) for name in step.inputs[BIAS + 1 :] if name]
            size = self._gain(step) * data.size + self._largest(step, BIAS)
            return _sum(Bound(size, data.norm), *residual)
        return _sum(data, bounds.get(step.inputs[1], Bound())) if step.kind == "Add" else Bound()

    def has_tame_weights(self, step: Step) -> bool:
        """Whether they are finite, and too small to make a sum overflow on data that passes its test."""
        return self._gain(step) + self._largest(step, BIAS) < _WILD_GAIN

    def widens(self, step: Step) -> bool:
        """Whether it is a Conv that writes more channels than it reads."""
        weights = self._constants.get(step.inputs[WEIGHTS]) if step.kind == "Conv" else None
        return weights is not None and len(weights) > weights.shape[1] * step.attributes.get("group", 1)

    def _gain(self, step: Step) -> float:
        axis = 1 if step.kind == FULLY_CONNECTED and not step.attributes["transposed"] else 0
        return abs(float(step.attributes.get("alpha", 1))) * self._largest(step, WEIGHTS, axis)

    def _largest(self, step: Step, slot: int, axis: int | None = None) -> float:
        """Among the magnitudes of a constant input; or with `axis`, among their sums at each index of it."""
        if slot >= len(step.inputs) or not (name := step.inputs[slot]):
            return 0
        if name not in self._constants:
            return math.inf
        if (name, axis) not in self._sums:
            sizes = np.abs(self._constants[name].astype(np.float32))
            if axis is not None:
                sizes = sizes.sum(tuple(set(range(sizes.ndim)) - {axis}), np.float64)
            largest = float(sizes.max(initial=0))
            self._sums[name, axis] = math.inf if math.isnan(largest) else largest
        return self._sums[name, axis]


def _sum(first: Bound, *others: Bound) -> Bound:
    if any(other.norm != first.norm for other in others):
        return Bound()
    return Bound(first.size + sum(other.size for other in others), first.norm)
