"""Elementwise arithmetic, comparisons and logic."""

import math
from functools import partial, reduce

import numpy as np

from engine.importers.tflite.graph import Graph
from engine.importers.tflite.layout import elementwise, unsqueeze
from engine.importers.tflite.operation import Operation, Rule
from engine.importers.tflite.operators.activations import activated
from engine.importers.tflite.values import Value

UNARY = {
    "ABS": "Abs",
    "CEIL": "Ceil",
    "COS": "Cos",
    "EXP": "Exp",
    "FLOOR": "Floor",
    "LOG": "Log",
    "LOGICAL_NOT": "Not",
    "NEG": "Neg",
    "ROUND": "Round",
    "SIGN": "Sign",
    "SIN": "Sin",
    "SQRT": "Sqrt",
}
BINARY = {
    "ADD": "Add",
    "BITWISE_XOR": "BitwiseXor",
    "DIV": "Div",
    "EQUAL": "Equal",
    "GREATER": "Greater",
    "GREATER_EQUAL": "GreaterOrEqual",
    "LESS": "Less",
    "LESS_EQUAL": "LessOrEqual",
    "LOGICAL_AND": "And",
    "LOGICAL_OR": "Or",
    "MAXIMUM": "Max",
    "MINIMUM": "Min",
    "MUL": "Mul",
    "POW": "Pow",
    "SUB": "Sub",
}
# On booleans these stand for logic, which ONNX spells differently.
ON_BOOLEANS = {"Add": "Or", "Max": "Or", "Min": "And", "Mul": "And"}


def unary(op_type: str, op: Operation) -> Value:
    return elementwise(op.graph, op_type, op.input(0))


def binary(op_type: str, op: Operation) -> Value:
    if op.input(0).dtype == np.bool_:
        op_type = ON_BOOLEANS.get(op_type, op_type)
    return activated(op, elementwise(op.graph, op_type, op.input(0), op.input(1)))


def square(graph: Graph, x: Value) -> Value:
    return elementwise(graph, "Mul", x, x)


def floor_mod(op: Operation) -> Value:
    node = partial(elementwise, op.graph)
    x, y = op.input(0), op.input(1)
    if x.is_integer:
        return node("Mod", x, y)
    # For floats ONNX has only C's remainder, which takes the sign of x instead of y.
    remainder = node("Mod", x, y, fmod=1)
    opposed = node("Less", node("Mul", remainder, node("Sign", y)), x.scalar(0))
    return node("Where", opposed, node("Add", remainder, y), remainder)


def floor_div(op: Operation) -> Value:
    node = partial(elementwise, op.graph)
    x, y = op.input(0), op.input(1)
    if x.is_integer:
        return node("Div", node("Sub", x, floor_mod(op)), y)
    return node("Floor", node("Div", x, y))


def atan2(op: Operation) -> Value:
    node = partial(elementwise, op.graph)
    y, x = op.input(0), op.input(1)
    zero = x.scalar(0)
    slope = node("Where", node("Equal", y, zero), zero, node("Div", y, node("Abs", x)))
    angle = node("Atan", slope)
    half_turn = node("Where", node("Less", y, zero), x.scalar(-math.pi), x.scalar(math.pi))
    return node("Where", node("Less", x, zero), node("Sub", half_turn, angle), angle)


def where(graph: Graph, condition: Value, x: Value, y: Value) -> Value:
    node = partial(elementwise, graph)
    if x.dtype == np.bool_:  # ONNX Runtime has no Where for booleans.
        return node("Or", node("And", condition, x), node("And", node("Not", condition), y))
    return node("Where", condition, x, y)


def select(op: Operation) -> Value:
    """Unlike SELECT_V2, a vector of conditions picks whole rows."""
    condition, x = op.input(0), op.input(1)
    if condition.rank == 1:
        condition = unsqueeze(op.graph, condition, range(1, x.rank))
    return where(op.graph, condition, x, op.input(2))


RULES: dict[str, Rule] = {
    **{name: partial(unary, op_type) for name, op_type in UNARY.items()},
    **{name: partial(binary, op_type) for name, op_type in BINARY.items()},
    "ADD_N": lambda op: reduce(partial(elementwise, op.graph, "Add"), op.inputs[1:], op.input(0)),
    "ATAN2": atan2,
    "FLOOR_DIV": floor_div,
    "FLOOR_MOD": floor_mod,
    "NOT_EQUAL": lambda op: elementwise(op.graph, "Not", binary("Equal", op)),
    "RSQRT": lambda op: elementwise(op.graph, "Reciprocal", unary("Sqrt", op)),
    "SELECT": select,
    "SELECT_V2": lambda op: where(op.graph, op.input(0), op.input(1), op.input(2)),
    "SQUARE": lambda op: square(op.graph, op.input(0)),
    "SQUARED_DIFFERENCE": lambda op: square(op.graph, binary("Sub", op)),
}
