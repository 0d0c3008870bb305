"""Keeps ONNX Runtime from the inputs that it is known to fail on. A worker contains those that are not known."""

import itertools
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from engine.backends.cpu_ort.session import EMPTY_INPUT
from engine.ir import traits
from engine.ir.graph import Graph
from engine.onnx_io.protos import nested_graphs, subgraphs

_FIRST_OPSET = 11  # With Where, and with Equal for every integer.


def avert_known_crashes(model: onnx.ModelProto, graph: Graph, owners: dict[str, str]) -> None:
    """Each new node joins `owners`, under its layer."""
    if graph.opset < _FIRST_OPSET:
        return
    types, numbers = (
        {name: kind for each in graph.graphs() for name, kind in each.types.items()},
        itertools.count(),
    )
    for body in reversed(list(nested_graphs(model.graph))):
        for position in reversed(range(len(body.node))):
            node = body.node[position]
            guard = _Guard(f"narrowcast.guard{next(numbers)}")
            if node.domain:
                continue
            if node.op_type in traits.RECURRENT or _scans_a_later_axis(node):
                slot = -1 if node.op_type == "Scan" else 0
                node.input[slot] = guard.unless_empty(node.input[slot])
            elif node.op_type in ("Div", "Mod") and (kind := types.get(node.input[1])):
                divisor = graph.constants.get(node.input[1])
                if kind.dtype in ("int32", "int64") and (divisor is None or (divisor == -1).any()):
                    guard.without_minus_one(node, kind.dtype)
            elif node.op_type == "Loop":
                for slot in range(len(node.input) - 2, len(node.output)):
                    if (kind := types.get(node.output[slot])) and kind.dtype == "string":
                        _Guard(f"narrowcast.guard{next(numbers)}").copy_output(
                            next(iter(subgraphs(node))), 1 + slot
                        )
            for added in reversed(guard.nodes):
                body.node.insert(position, added)
                owners[added.name] = owners.get(node.name, node.name)


def _scans_a_later_axis(node: onnx.NodeProto) -> bool:
    return node.op_type == "Scan" and any(
        any(each.ints) for each in node.attribute if each.name.endswith("_axes")
    )


class _Guard:
    """The nodes that go ahead of one node."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.nodes: list[onnx.NodeProto] = []

    def unless_empty(self, tensor: str) -> str:
        """The tensor again, by way of a Gather whose index is out of range if it is empty."""
        is_empty = self._add("Equal", self._add("Size", tensor), self._constant(0))
        zero = self._add("Gather", self._constant([0]), self._add("Cast", is_empty, to=TensorProto.INT64))
        self.nodes[-1].name += EMPTY_INPUT
        return self._add("Reshape", tensor, self._add("Add", self._add("Shape", tensor), zero))

    def without_minus_one(self, node: onnx.NodeProto, dtype: str) -> None:
        """The CPU traps on the least integer over -1. Negating both gives the same, and wraps as NumPy does."""
        dividend, divisor = node.input
        one = self._constant(1, dtype)
        sign = self._add("Where", self._add("Equal", divisor, self._constant(-1, dtype)), divisor, one)
        node.input[:] = [self._add("Mul", dividend, sign), self._add("Mul", divisor, sign)]

    def copy_output(self, body: onnx.GraphProto, slot: int) -> None:
        """A Loop moves strings out of what its trips give, which empties any that a later trip gives again."""
        output = body.output[slot]
        output.name = self._add("Where", self._constant(True, "bool"), output.name, output.name)
        body.node.extend(self.nodes)

    def _constant(self, value: Any, dtype: str = "int64") -> str:
        return self._add("Constant", value=numpy_helper.from_array(np.array(value, dtype)))

    def _add(self, op: str, *inputs: str, **attributes: Any) -> str:
        name = f"{self._name}.{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name
