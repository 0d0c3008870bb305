"""What `profile` and `debug` record of each layer."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from engine.ir import dtypes


@dataclass(frozen=True)
class LayerMeasurement:
    """The range and the count are of the layer's numeric outputs, and are taken only for `debug`."""

    ms: float
    min: float | None = None
    max: float | None = None
    non_finite: int | None = None


@dataclass
class Measurer:
    """An observer that keeps no tensor, so it can go to a worker and back."""

    takes_ranges: bool
    found: dict[str, LayerMeasurement] = field(default_factory=dict)

    def __call__(self, layer: str, ms: float, tensors: Mapping[str, Any]) -> None:
        self.add(layer, _with_range(ms, tensors) if self.takes_ranges else LayerMeasurement(ms))

    def add(self, layer: str, measured: LayerMeasurement) -> None:
        self.found[layer] = _joined(self.found[layer], measured) if layer in self.found else measured


def _with_range(ms: float, tensors: Mapping[str, Any]) -> LayerMeasurement:
    numeric = [
        value
        for value in tensors.values()
        if isinstance(value, np.ndarray) and value.dtype.kind not in "OUSc"
    ]
    if not numeric:
        return LayerMeasurement(ms)
    ends = [end for array in numeric for end in dtypes.finite_range(array) or ()]
    with np.errstate(all="ignore"):
        non_finite = sum(array.size - np.count_nonzero(np.isfinite(array)) for array in numeric)
    return LayerMeasurement(ms, min(ends, default=None), max(ends, default=None), int(non_finite))


def _joined(one: LayerMeasurement, other: LayerMeasurement) -> LayerMeasurement:
    """Two trips of a layer in a loop."""
    ends = [end for end in (one.min, one.max, other.min, other.max) if end is not None]
    count = None if one.non_finite is None else one.non_finite + (other.non_finite or 0)
    return LayerMeasurement(one.ms + other.ms, min(ends, default=None), max(ends, default=None), count)
