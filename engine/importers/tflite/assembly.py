"""Turns collected nodes into a GraphProto: drops what nothing reads, and gives nodes their final names."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import onnx
from numpy.typing import NDArray
from onnx import numpy_helper

# Nodes that prepare or finish an operator's work. Another of its nodes gets the operator's name.
PLUMBING = frozenset(
    {"Cast", "DequantizeLinear", "Identity", "QuantizeLinear", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
)


@dataclass(frozen=True)
class _Entry:
    node: onnx.NodeProto
    label: str
    is_plumbing: bool


@dataclass
class Draft:
    inputs: list[onnx.ValueInfoProto] = field(default_factory=list)
    outputs: list[onnx.ValueInfoProto] = field(default_factory=list)
    constants: dict[str, NDArray[Any]] = field(default_factory=dict)
    hints: dict[str, onnx.ValueInfoProto] = field(default_factory=dict)
    """Shapes that ONNX could not infer again."""
    aliases: dict[str, str] = field(default_factory=dict)
    """Final names for node results."""
    _producers: dict[str, onnx.NodeProto] = field(default_factory=dict)
    _entries: list[_Entry] = field(default_factory=list)

    def add(self, node: onnx.NodeProto, label: str, *, is_arithmetic_on_sizes: bool) -> None:
        self._entries.append(_Entry(node, label, is_arithmetic_on_sizes or node.op_type in PLUMBING))
        self._producers.update(dict.fromkeys(node.output, node))

    def producer(self, name: str) -> onnx.NodeProto | None:
        return self._producers.get(name)

    def assemble(self, name: str, graph: onnx.GraphProto) -> onnx.GraphProto:
        """Fills `graph` in place, so that the weights are not copied again."""
        needed = {output.name for output in self.outputs}
        live = []
        for entry in reversed(self._entries):
            if not needed.isdisjoint(entry.node.output):
                live.append(entry)
                needed.update(name for node in _with_bodies(entry.node) for name in node.input)

        principals: dict[str, _Entry] = {}
        for entry in live:  # Backwards: the first node that does real work wins, or else the last.
            if entry.label not in principals or not entry.is_plumbing:
                principals[entry.label] = entry
        for label, entry in principals.items():
            entry.node.name = label

        graph.name = name
        graph.input.extend(self.inputs)
        graph.output.extend(self.outputs)
        graph.node.extend(entry.node for entry in reversed(live))
        inner = needed - {output.name for output in self.outputs}
        graph.value_info.extend(hint for name, hint in self.hints.items() if name in inner)
        for constant_name, data in self.constants.items():
            if constant_name in needed:
                graph.initializer.append(numpy_helper.from_array(data, constant_name))
        _rename(graph, self.aliases)
        return graph


def _with_bodies(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    yield node
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _with_bodies(inner)


def _rename(graph: onnx.GraphProto, aliases: Mapping[str, str]) -> None:
    for info in (*graph.output, *graph.value_info):
        info.name = aliases.get(info.name, info.name)
    for outer in graph.node:
        for node in _with_bodies(outer):
            node.input[:] = [aliases.get(name, name) for name in node.input]
            node.output[:] = [aliases.get(name, name) for name in node.output]
