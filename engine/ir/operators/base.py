"""What an operator of our own must say about itself."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Flag, auto
from typing import Any, Protocol, TypeVar

from engine.ir.dtypes import Array
from engine.ir.formats.base import NodeWriter
from engine.ir.graph import Layer

Tensor = TypeVar("Tensor")


class Trait(Flag):
    """Each puts the operator in the set of `engine.ir.traits` that has its name, and is explained there."""

    ACTIVATIONS = auto()
    BOUNDED = auto()
    KEEPING_NON_FINITE = auto()
    NORMS = auto()
    PRODUCTS = auto()
    SATURATING = auto()
    WEIGHTED = auto()


class Mixing(Protocol[Tensor]):
    """The ways in which a layer combines values. The proof that requests stay apart follows them."""

    def input(self, slot: int) -> Tensor: ...
    def transposed(self, tensor: Tensor, order: Sequence[int]) -> Tensor: ...
    def product(self, left: Tensor, right: Tensor) -> Tensor:
        """As MatMul."""

    def joined(self, tensor: Tensor, *slots: int) -> Tensor:
        """Broadcast, value by value, with those of the inputs that the layer has."""

    def across(self, tensor: Tensor, first_axis: int) -> Tensor:
        """Each value comes to depend on all others along that axis and the later ones."""


@dataclass(frozen=True)
class OwnOperator:
    """A layer that simplification makes. It has one output."""

    kind: str
    traits: Trait
    compute: Callable[..., Array]
    """Its definition, which every kernel is tested against: of the attributes, then the inputs, never 16-bit."""
    write: Callable[[NodeWriter, Layer], object]
    """Spells it in standard ONNX, for an export and for ONNX Runtime. The last node gives the result."""
    mixes: Callable[[Mixing[Any], Layer], Any]
    standard_since: float = math.inf
    """The opset from which ONNX has it too."""
    bias: int | None = None
    """The input that is only added to the result, and so may vanish in 16 bits."""
    mask: int | None = None
    """The input that is added before a softmax. It stays in float32, with whatever computes it."""


def scaled(writer: NodeWriter, tensor: str, factor: float, dtype: str) -> str:
    return tensor if factor == 1 else writer.add("Mul", tensor, writer.constant(factor, dtype))
