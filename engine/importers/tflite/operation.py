"""What an operator's rule is given."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from engine.importers.tflite import sizes
from engine.importers.tflite.contents import Operator, Options, Subgraph, Tensor
from engine.importers.tflite.graph import Graph
from engine.importers.tflite.states import States
from engine.importers.tflite.values import Malformed, Unsupported, Value


@dataclass(frozen=True)
class Operation:
    """One operator, with its inputs converted."""

    graph: Graph
    operator: Operator
    operands: Sequence[Value | None]
    readers: Mapping[Tensor, Sequence[Operator]]
    subgraphs: Sequence[Subgraph]
    call: Callable[[Subgraph, Graph, Sequence[Value]], list[Value]]
    """Converts a subgraph into a graph, on the given inputs."""
    states: States

    @property
    def options(self) -> Options:
        return self.operator.options

    @property
    def output(self) -> Tensor:
        return self.operator.outputs[0]

    @property
    def inputs(self) -> list[Value]:
        return [self.input(index) for index in range(len(self.operands))]

    def has(self, index: int) -> bool:
        return index < len(self.operands) and self.operands[index] is not None

    def input(self, index: int) -> Value:
        if not self.has(index) or (value := self.operands[index]) is None:
            raise Malformed(f"input {index} is missing")
        return value

    def weights(self, index: int, data: Value) -> Value:
        """The input that multiplies `data`. Quantised weights stay so."""
        value = self.input(index)
        if value.quantization is None:
            return self.graph.cast(value, data.real_dtype) if not value.is_integer else value
        if data.quantization is None and value.constant is not None and value.dtype == np.uint8:
            # The first dynamic-range files stored signed weights under the type UINT8.
            symmetric = replace(value.quantization, zero_points=(0,) * len(value.quantization.scales))
            signed = value.constant.view(np.int8)
            return replace(value, dtype=signed.dtype, constant=signed, quantization=symmetric)
        return value

    def state(self, index: int, batch: sizes.Size, width: int, *, streams: bool) -> Value:
        return self.states.read(self.graph, self.operator.inputs[index], batch, width, streams=streams)

    def keep_state(self, index: int, value: Value) -> None:
        self.states.write(self.graph, self.operator.inputs[index], value)

    def integers(self, index: int, meaning: str) -> list[int]:
        """An input that has to be constant."""
        data = self._indices(index).constant
        if data is None:
            raise Unsupported(f"with {meaning} computed at run time")
        return [int(number) for number in data.reshape(-1)]

    def integer(self, index: int, meaning: str) -> int:
        numbers = self.integers(index, meaning)
        if len(numbers) != 1:
            raise Malformed(f"input {index} has {len(numbers)} elements; expected one, for {meaning}")
        return numbers[0]

    def sizes(self, index: int, count: int | None = None) -> list[sizes.Size]:
        """An input of a few integers, which may be computed at run time."""
        elements = sizes.elements(self.graph, self._indices(index))
        if count is not None and len(elements) != count:
            raise Malformed(f"input {index} has {len(elements)} elements; expected {count}")
        return elements

    def positive(self, *options: str) -> list[int]:
        for name in options:
            if self.options.integer(name) < 1:
                raise Malformed(f"{name} is {self.options.integer(name)}; it must be at least 1")
        return [self.options.integer(name) for name in options]

    def _indices(self, index: int) -> Value:
        value = self.input(index).raw
        if not value.is_integer:
            raise Malformed(f"input {index} is {value.dtype}; expected integers")
        return value


Rule = Callable[[Operation], Value | Sequence[Value]]
