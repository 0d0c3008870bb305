"""What a weight format must say about itself."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from engine.ir.dtypes import Array
from engine.ir.graph import FULLY_CONNECTED

Attributes = Mapping[str, Any]
Parts = Sequence[Array]


@dataclass(frozen=True)
class WeightFormat:
    """A 16-bit float is a format as it stands: its values are rounded one by one."""

    name: str
    dtype: str
    """Of the array that holds the weights."""
    bits: int
    max_error: float
    """The budget of a network that uses it, unless the user gives one."""


class NodeWriter(Protocol):
    """Writes ONNX nodes. Each method returns the name of the tensor that it made."""

    opsets: Mapping[str, int]

    def add(self, op: str, *inputs: str, **attributes: Any) -> str: ...
    def constant(self, value: Any, dtype: str) -> str: ...
    def cast(self, tensor: str, dtype: str) -> str: ...
    def reduce(self, op: str, tensor: str, axes: Sequence[int]) -> str: ...
    def last_axis(self, op: str, tensor: str) -> str: ...
    def rounded(self, tensor: str) -> str: ...


class Calibrator(Protocol):
    """Serves layers that share an input or their weights."""

    def see(self, data: Array) -> None:
        """One float32 value of their input."""

    def encode(self) -> Sequence[Parts] | None:
        """The parts for each of the weights that it was made with; None if it saw nothing of use."""


@dataclass(frozen=True)
class QuantizedFormat(WeightFormat, ABC):
    """Stores a layer's weights as several arrays, its parts: integers first, then float32 scales.

    Every method gets the layer's attributes. A FullyConnected's `transposed` is the axis along which it sums.
    """

    kind: ClassVar[str] = FULLY_CONNECTED
    """The operator whose weights it stores: that, Conv or Gather."""

    kernel: str
    """Its word in the names of kernels."""
    rounds_input: bool
    """Whether its product also quantizes the layer's input, so that it differs from one with decoded weights."""
    companions: tuple["QuantizedFormat", ...] = ()
    """The formats that other operators get when this one is asked for."""
    adopts: tuple[str, ...] = ()
    """The formats whose parts it can read as they are."""

    def obstacle(self, weights: Array, attributes: Attributes) -> str | None:
        """Why these weights should stay as they are."""
        return None

    def calibrator(self, layers: Sequence[tuple[Array, Attributes]]) -> Calibrator | None:
        """For a format that encodes these float32 weights better once it has seen what they multiply."""
        return None

    def exported(self, parts: Parts, attributes: Attributes) -> tuple[Parts, Attributes] | None:
        """Other arrays and attributes for `write`, if ONNX wants another layout."""
        return None

    @abstractmethod
    def encode(self, weights: Array, attributes: Attributes) -> Parts: ...

    @abstractmethod
    def decode(self, parts: Parts, attributes: Attributes) -> Array:
        """The weights in float32."""

    @abstractmethod
    def multiply(self, data: Array, parts: Parts, attributes: Attributes) -> Array:
        """The definition of the layer, without `alpha` and the bias. Every kernel is tested against it.

        A FullyConnected's data comes as a matrix. A Gather's is its indices.
        """

    @abstractmethod
    def write(self, writer: NodeWriter, data: str, parts: Sequence[str], attributes: Attributes) -> str:
        """For an export: the nodes that compute `multiply` in float32, for data of any rank.

        A Conv's attributes always have its `kernel_shape` here.
        """
