"""A layer as the native step loop takes it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from engine.ir.dtypes import Array, convert
from engine.ir.graph import Graph, Layer
from engine.ir.grids import Grid

RESIDUAL = 4
"""The input of a product step that is added to its result, after data, weights, bias and column scales."""
MULTIPLIERS = 5
"""The input by which a calibrated int8 product multiplies its data's channels, before it quantizes them."""
SUM_GRIDS = 8
"""The input with the grids to which an int8 Conv rounds its result, its residual, and their sum."""


class Refusal(Exception):
    """Why CpuAcc does not take a layer."""


@dataclass(frozen=True)
class Prepared:
    """A constant made at compile time. Steps that give the same key share one."""

    key: str
    make: Callable[[], Array] = field(compare=False)


@dataclass(frozen=True)
class Step:
    op: str
    inputs: Sequence[str | Prepared]
    integers: Mapping[str, int | Sequence[int]] = field(default_factory=dict)
    numbers: Mapping[str, float] = field(default_factory=dict)
    kernel: str = ""
    """The name that users see, where the operator's own says too little."""
    isa: str = ""
    """The instruction set of its product kernel, if it has one."""

    def with_input(self, position: int, tensor: str | Prepared) -> Self:
        inputs = [*self.inputs, *[""] * (position + 1 - len(self.inputs))]
        inputs[position] = tensor
        return replace(self, inputs=inputs)

    def listed(self, name: str) -> list[int]:
        value = self.integers[name]
        return [value] if isinstance(value, int) else list(value)


Rule = Callable[[Layer, Graph], Step]


def require(condition: object, refusal: str) -> None:
    if not condition:
        raise Refusal(refusal)


def constant_input(layer: Layer, graph: Graph, slot: int, role: str) -> Array:
    require(layer.input(slot) in graph.constants, f"its {layer.op} needs constant {role}")
    return graph.constants[layer.inputs[slot]]


def wanted_outputs(layer: Layer) -> dict[str, Sequence[int]]:
    """For an operator whose outputs may be omitted."""
    return {"wanted": [position for position, tensor in enumerate(layer.outputs) if tensor]}


def grid_input(*grids: Grid) -> Prepared:
    numbers = [number for grid in grids for number in (grid.step, grid.lowest)]
    return Prepared(f"grids {numbers}", lambda: np.array(numbers, np.float32))


def filled(value: float | int | Array, dtype: str) -> Prepared:
    array = convert(np.asarray(value).reshape(()), dtype)
    return Prepared(f"{dtype} {array.tobytes().hex()}", lambda: array)
