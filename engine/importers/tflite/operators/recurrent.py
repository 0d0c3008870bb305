"""The sequence LSTM."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from tflite import ActivationFunctionType

from engine.importers.tflite.graph import Graph
from engine.importers.tflite.layout import squeeze, unsqueeze
from engine.importers.tflite.operation import Operation, Rule
from engine.importers.tflite.operators.activations import IN_CELLS, fused_activation
from engine.importers.tflite.sizes import size_of
from engine.importers.tflite.values import FLOAT32, Malformed, Unsupported, Value, constant, ints, show

Weights = dict[str, NDArray[Any]]

PROJECTION, PROJECTION_BIAS, OUTPUT_STATE, CELL_STATE = range(16, 20)
NORM_EPSILON = 1e-8


@dataclass(frozen=True)
class Cell:
    """Weights by gate: input, forget, cell and output. Without an input gate, i = 1 - f."""

    from_input: Weights
    from_output: Weights
    peepholes: Weights
    biases: Weights
    norms: Weights
    projection: NDArray[Any] | None
    projection_bias: NDArray[Any] | None

    @classmethod
    def read(cls, op: Operation) -> Self:
        def array(index: int) -> NDArray[Any] | None:
            if not op.has(index):
                return None
            data = op.weights(index, op.input(0)).as_float().constant
            if data is None:
                raise Unsupported("with weights computed at run time")
            return data if data.size else None

        def by_gate(first: int, gates: str = "ifco") -> Weights:
            return {
                gate: data for index, gate in enumerate(gates, first) if (data := array(index)) is not None
            }

        cell = cls(
            by_gate(1),
            by_gate(5),
            by_gate(9, "ifo"),
            by_gate(12),
            by_gate(20),
            array(PROJECTION),
            array(PROJECTION_BIAS),
        )
        cell._check(op.input(0))
        return cell

    @property
    def gates(self) -> str:
        return "ifco" if "i" in self.from_input else "fco"

    @property
    def units(self) -> int:
        return len(self.from_input["f"])

    @property
    def outputs(self) -> int:
        return self.units if self.projection is None else len(self.projection)

    def _check(self, x: Value) -> None:
        for weights in (self.from_input, self.from_output, self.biases):
            if not set(self.gates) <= set(weights):
                raise Malformed("a gate lacks its weights or its bias")
        expected = [
            (self.from_input, (self.units, x.shape[2] or self.from_input["f"].shape[-1])),
            (self.from_output, (self.units, self.outputs)),
            *((vectors, (self.units,)) for vectors in (self.peepholes, self.biases, self.norms)),
        ]
        for weights, shape in expected:
            for data in weights.values():
                if data.shape != shape:
                    raise Malformed(f"a gate has weights shaped {show(data.shape)}; expected {show(shape)}")


def _stacked(weights: Weights, gates: Sequence[str]) -> NDArray[Any]:
    return np.concatenate([weights[gate] for gate in gates])


def sequence_lstm(op: Operation) -> Value:
    x = op.input(0)
    if x.rank != 3:
        raise Malformed(f"it needs a tensor of rank 3, not {show(x.shape)}")
    if op.options.flag("diagonal_recurrent_tensors"):
        raise Unsupported("with diagonal recurrent weights")
    cell = Cell.read(op)
    time_first = (0, 1, 2) if op.options.flag("time_major") else (1, 0, 2)
    x = x.transposed(time_first)
    batch, widths = size_of(op.graph, x, 1), {OUTPUT_STATE: cell.outputs, CELL_STATE: cell.units}
    before = [op.state(index, batch, width, streams=x.shape[0] == 1) for index, width in widths.items()]
    *after, y = (_as_lstm if _fits_lstm(op, x, cell) else _as_scan)(op, x, cell, before)
    for index, state in zip(widths, after, strict=True):
        op.keep_state(index, state)
    return y.transposed(time_first)


def _fits_lstm(op: Operation, x: Value, cell: Cell) -> bool:
    """ONNX's LSTM cannot clip the cell state. That grows by under 1 a step, so short runs never need to."""
    clip, steps = op.options.real("cell_clip"), x.shape[0]
    return (
        op.options.integer("fused_activation_function") == ActivationFunctionType.TANH
        and (clip <= 0 or (steps is not None and steps <= clip))
        and cell.gates == "ifco"
        and cell.projection is None
        and not cell.norms
        and not cell.peepholes
    )


def _as_lstm(op: Operation, x: Value, cell: Cell, states: Sequence[Value]) -> list[Value]:
    """The last states, then the sequence."""
    graph = op.graph
    w, r, bias = (_stacked(weights, "iofc") for weights in (cell.from_input, cell.from_output, cell.biases))
    biases = np.concatenate([bias, np.zeros_like(bias)])
    weights = [constant(data[None]) for data in (w, r, biases)]
    inputs = [x, *weights, None, *(unsqueeze(graph, state, [0]) for state in states)]
    y, *last = graph.emit_many("LSTM", inputs, [None] * 3, hidden_size=cell.units)
    return [*(squeeze(graph, state, [0]) for state in last), squeeze(graph, y, [1])]


def _as_scan(op: Operation, x: Value, cell: Cell, states: Sequence[Value]) -> list[Value]:
    """The input's share of every step is one matrix product, outside the loop."""
    graph, batch = op.graph, x.shape[1]
    driven = graph.emit("MatMul", x, constant(_stacked(cell.from_input, cell.gates).T))
    if not cell.norms:
        driven = graph.emit("Add", driven, constant(_stacked(cell.biases, cell.gates)))
    body = graph.nested("step")
    inputs = [
        body.new_input(FLOAT32, shape) for shape in (states[0].shape, states[1].shape, driven.shape[1:])
    ]
    output, state = _step(op, body, cell, *inputs)
    sequence = Value.named("", FLOAT32, (x.shape[0], batch, cell.outputs))
    step = body.body([output, state, output])
    return graph.emit_control("Scan", [*states, driven], [*states, sequence], body=step, num_scan_inputs=1)


def _step(
    op: Operation, body: Graph, cell: Cell, output: Value, state: Value, driven: Value
) -> tuple[Value, Value]:
    node, activation = body.emit, partial(fused_activation(op, IN_CELLS), body)
    sums = node("Add", driven, node("MatMul", output, constant(_stacked(cell.from_output, cell.gates).T)))
    count = len(cell.gates)
    parts = body.emit_many("Split", [sums, ints([cell.units] * count)], [None] * count, axis=1)

    def gate(name: str, state: Value) -> Value:
        total = parts[cell.gates.index(name)]
        if name in cell.peepholes:
            total = node("Add", total, node("Mul", state, constant(cell.peepholes[name])))
        if cell.norms:
            scale, bias = constant(cell.norms[name]), constant(cell.biases[name])
            total = node("LayerNormalization", total, scale, bias, epsilon=NORM_EPSILON)
        return activation(total) if name == "c" else node("Sigmoid", total)

    def clipped(value: Value, option: str) -> Value:
        limit = op.options.real(option)
        return node("Clip", value, value.scalar(-limit), value.scalar(limit)) if limit > 0 else value

    forget = gate("f", state)
    admit = gate("i", state) if "i" in cell.gates else node("Sub", forget.scalar(1), forget)
    state = clipped(
        node("Add", node("Mul", forget, state), node("Mul", admit, gate("c", state))), "cell_clip"
    )
    output = node("Mul", gate("o", state), activation(state))
    if cell.projection is not None:
        output = node("MatMul", output, constant(cell.projection.T))
        if cell.projection_bias is not None:
            output = node("Add", output, constant(cell.projection_bias))
        output = clipped(output, "proj_clip")
    return output, state


RULES: dict[str, Rule] = {"UNIDIRECTIONAL_SEQUENCE_LSTM": sequence_lstm}
