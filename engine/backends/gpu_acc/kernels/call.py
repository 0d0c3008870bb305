"""What a kernel knows besides its inputs."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Call:
    attributes: Mapping[str, Any]
    opset: int
    dtype: torch.dtype
    place: torch.device
    output_count: int
    require: Callable[[torch.Tensor, range, str], None]
    """Fails the request, now or after the run, unless the integers are in range. `{}` stands for one that is not."""
    make_room: Callable[[int], None]
    """Raises if a result of this many elements is over the run's limit."""
    shared: dict[Any, Any]
    """What one layer has prepared for others, during one run."""
    add_norm: Callable[..., torch.Tensor | None] = lambda *arguments: None
    """The device's own."""

    def held(self, value: float) -> float:
        """PyTorch refuses a number beyond a tensor's range, where rounding gives infinity."""
        beyond = self.dtype.is_floating_point and abs(value) > torch.finfo(self.dtype).max
        return math.copysign(math.inf, value) if beyond else value


Kernel = Callable[..., torch.Tensor | Sequence[torch.Tensor]]


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is outside a tensor of rank {rank}")
    return axis % rank


def single(value: Any) -> Any:
    """A scalar that an exporter may have wrapped in a list."""
    while isinstance(value, list):
        [value] = value
    return value
