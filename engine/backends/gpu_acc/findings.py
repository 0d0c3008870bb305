"""A pass's results, and the tests for overflow and bad indices that it queued beside them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from engine.backends.gpu_acc.steps import Step


@dataclass
class Findings:
    """What a pass leaves behind."""

    on_device: dict[str, torch.Tensor] = field(default_factory=dict)
    on_host: dict[str, torch.Tensor] = field(default_factory=dict)
    sums: list[torch.Tensor] = field(default_factory=list)
    """Of the watched tensors, or their largest magnitudes. Either is finite only if every value is."""
    watched: list[Step] = field(default_factory=list)
    extremes: list[torch.Tensor] = field(default_factory=list)
    """The least and the greatest of each tensor of indices."""
    bounds: list[range] = field(default_factory=list)
    overflowed_on_host: bool = False
    largest: tuple[int, str] = (0, "")
    """The bytes of the largest tensor, and its layer."""

    def gather(self) -> None:
        """Leaves at most one tensor in each list, so that each is one copy to the host."""
        self.sums, self.extremes = (
            [torch.stack(each)] if each else [] for each in (self.sums, self.extremes)
        )

    def is_alarming(self, sums: Sequence[float], extremes: Sequence[int]) -> bool:
        finite = (
            math.isfinite(total) or (step.masked and total < 0)
            for total, step in zip(sums, self.watched, strict=True)
        )
        inside = (extreme in bounds for extreme, bounds in zip(extremes, self.bounds, strict=True))
        return self.overflowed_on_host or not (all(finite) and all(inside))

    def is_over_a_ceiling(self, sums: Sequence[float]) -> bool:
        return any(0 < step.ceiling < total for total, step in zip(sums, self.watched, strict=True))
