"""Activations, alone or fused into another operator."""

from collections.abc import Callable
from typing import Any

from tflite import ActivationFunctionType as Fused

from engine.importers.tflite.graph import Graph
from engine.importers.tflite.layout import elementwise
from engine.importers.tflite.operation import Operation, Rule
from engine.importers.tflite.values import Unsupported, Value

Activation = Callable[[Graph, Value], Value]


def _node(op_type: str, **attributes: Any) -> Activation:
    return lambda graph, x: elementwise(graph, op_type, x, **attributes)


def _clip(low: float, high: float) -> Activation:
    return lambda graph, x: elementwise(graph, "Clip", x, x.scalar(low), x.scalar(high))


def _relu(graph: Graph, x: Value) -> Value:
    return elementwise(graph, "Max", x, x.scalar(0)) if x.is_integer else elementwise(graph, "Relu", x)


# The schema also lists TANH and SIGN_BIT, but LiteRT's kernels skip or refuse them outside recurrent cells.
FUSED: dict[int, Activation] = {
    Fused.NONE: lambda _, x: x,
    Fused.RELU: _relu,
    Fused.RELU_N1_TO_1: _clip(-1, 1),
    Fused.RELU6: _clip(0, 6),
}
IN_CELLS = FUSED | {Fused.TANH: _node("Tanh")}


def fused_activation(op: Operation, choices: dict[int, Activation] = FUSED) -> Activation:
    code = op.options.integer("fused_activation_function")
    if code not in choices:
        name = next((name for name, number in vars(Fused).items() if number == code), code)
        raise Unsupported(f"with the fused activation {name}")
    return choices[code]


def activated(op: Operation, x: Value) -> Value:
    return fused_activation(op)(op.graph, x)


def _alone(activation: Activation) -> Rule:
    return lambda op: activation(op.graph, op.input(0))


def leaky_relu(op: Operation) -> Value:
    return elementwise(op.graph, "LeakyRelu", op.input(0), alpha=op.options.real("alpha"))


def gelu(op: Operation) -> Value:
    approximate = "tanh" if op.options.flag("approximate") else "none"
    return elementwise(op.graph, "Gelu", op.input(0), approximate=approximate)


RULES: dict[str, Rule] = {
    "ELU": _alone(_node("Elu")),
    "GELU": gelu,
    "HARD_SWISH": _alone(_node("HardSwish")),
    "LEAKY_RELU": leaky_relu,
    "LOGISTIC": _alone(_node("Sigmoid")),
    "PRELU": lambda op: elementwise(op.graph, "PRelu", op.input(0), op.input(1).as_float()),
    "RELU": _alone(_relu),
    "RELU6": _alone(_clip(0, 6)),
    "RELU_0_TO_1": _alone(_clip(0, 1)),
    "RELU_N1_TO_1": _alone(_clip(-1, 1)),
    "TANH": _alone(_node("Tanh")),
}
