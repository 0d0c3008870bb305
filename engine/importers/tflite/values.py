"""Tensors as the operator rules see them.

Two things about a value may be pending: a transposition and a dequantisation. Neither costs anything
until an ONNX node reads the value, so a transposition that is undone before then never runs.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

Shape = tuple[int | None, ...]
Order = tuple[int, ...]
DType = np.dtype[Any]

FLOAT32 = np.dtype(np.float32)
INT64 = np.dtype(np.int64)


class Malformed(Exception):
    """An operator breaks the format's rules. The message continues a sentence that names it."""


class Unsupported(Exception):
    """A valid use of an operator that has no conversion. The message follows the operator's name."""


@dataclass(frozen=True)
class Quantization:
    """real = scale * (stored - zero_point), for the whole tensor or for each index along `axis`."""

    scales: tuple[float, ...]
    zero_points: tuple[int, ...]
    axis: int | None = None


@dataclass(frozen=True, eq=False)
class Value:
    name: str
    dtype: DType
    """The stored type; see `real_dtype`."""
    shape: Shape
    order: Order
    """Axis `i` of this value is axis `order[i]` of the ONNX tensor called `name`."""
    quantization: Quantization | None = None
    constant: NDArray[Any] | None = None
    partial: np.ma.MaskedArray[Any, Any] | None = None
    """The elements known so far of a small integer tensor, such as a shape with one dynamic size."""

    @classmethod
    def named(cls, name: str, dtype: DTypeLike, shape: Shape) -> Self:
        return cls(name, np.dtype(dtype), shape, tuple(range(len(shape))))

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def real_dtype(self) -> DType:
        return FLOAT32 if self.quantization else self.dtype

    @property
    def is_integer(self) -> bool:
        return self.real_dtype.kind in "iu"

    @property
    def is_transposed(self) -> bool:
        return self.order != tuple(range(self.rank))

    @property
    def stored(self) -> Self:
        """This value with its axes as they lie in memory. `.transposed(self.order)` leads back."""
        return self.transposed(inverse(self.order))

    @property
    def raw(self) -> Self:
        """The stored integers of a quantised value, as plain numbers."""
        return replace(self, quantization=None)

    def transposed(self, permutation: Sequence[int]) -> Self:
        if sorted(permutation) != list(range(self.rank)):
            raise Malformed(
                f"it needs {len(permutation)} distinct axes of a tensor shaped {show(self.shape)}"
            )
        if list(permutation) == list(range(self.rank)):
            return self
        shape = tuple(self.shape[axis] for axis in permutation)
        if self.constant is None:
            order = tuple(self.order[axis] for axis in permutation)
            return replace(self, shape=shape, order=order, partial=None)
        quantization = self.quantization
        if quantization and quantization.axis is not None:
            quantization = replace(quantization, axis=permutation.index(quantization.axis))
        return replace(
            self, shape=shape, constant=self.constant.transpose(permutation), quantization=quantization
        )

    def axis(self, axis: int) -> int:
        return checked_axis(axis, self.rank)

    def scalar(self, number: float) -> "Value":
        """A constant that can stand beside this value in arithmetic."""
        return constant(number, self.real_dtype)

    def as_float(self) -> "Value":
        """A quantised constant as the real numbers that it stands for; any other value as it is."""
        if self.constant is None or self.quantization is None:
            return self
        along = [-1 if axis == self.quantization.axis else 1 for axis in range(self.rank)]
        scales = np.array(self.quantization.scales, FLOAT32).reshape(along)
        zero_points = np.array(self.quantization.zero_points, FLOAT32).reshape(along)
        return constant((self.constant.astype(FLOAT32) - zero_points) * scales, name=self.name)


def constant(data: ArrayLike, dtype: DTypeLike | None = None, name: str = "") -> Value:
    array = np.asarray(data, dtype)
    return Value(name, array.dtype, array.shape, tuple(range(array.ndim)), constant=array)


def ints(data: ArrayLike) -> Value:
    return constant(data, INT64)


def inverse(order: Sequence[int]) -> Order:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def checked_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise Malformed(f"axis {axis} is outside a tensor of rank {rank}")
    return axis % rank


def refined(shape: Shape, hint: Shape | None) -> Shape:
    """`shape`, with its dynamic sizes filled in from `hint`."""
    if hint is None or len(hint) != len(shape):
        return shape
    return tuple(hinted if size is None else size for size, hinted in zip(shape, hint, strict=True))


def show(shape: Shape) -> str:
    return f"[{', '.join('?' if size is None else str(size) for size in shape)}]"
