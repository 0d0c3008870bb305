"""Steps for LSTM, GRU and RNN."""

import numpy as np
from onnx import AttributeProto

from engine.backends.cpu_acc._native import Unary
from engine.backends.cpu_acc.kernels import choose_kernel
from engine.backends.cpu_acc.packing import pack_panels
from engine.backends.cpu_acc.steps import Prepared, Rule, Step, constant_input, require, wanted_outputs
from engine.ir.dtypes import FLOAT32, FLOATS, SHORT_NAMES
from engine.ir.graph import Graph, Layer

_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_DEFAULT_FUNCTIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_BACKWARDS = {"forward": [0], "reverse": [1], "bidirectional": [0, 1]}
_W, _R, _INPUT_COUNT = 1, 2, 8


def _recurrent(layer: Layer, graph: Graph) -> Step:
    given, op = layer.attributes, layer.op
    require(layer.reads[0] in FLOATS, f"it has no {op} for {layer.reads[0]}")
    for name in ("clip", "input_forget", "layout"):
        require(not given.get(name), f'its {op} cannot take "{name}"')
    backwards = _BACKWARDS.get(given.get("direction", "forward"), [])
    usual = _DEFAULT_FUNCTIONS[op] * len(backwards)
    named = AttributeProto.FromString(given["activations"].proto).strings if "activations" in given else ()
    functions = [name.decode(errors="replace").title() for name in named] or usual
    require(
        len(functions) == len(usual) and set(functions) <= {"Relu", "Sigmoid", "Tanh"},
        f"its {op} takes only Relu, Sigmoid and Tanh",
    )
    w, r = (constant_input(layer, graph, slot, "weights") for slot in (_W, _R))
    require(w.ndim == r.ndim == 3 and w.size and r.size, "its weights are malformed")
    hidden = r.shape[2]
    require(
        w.shape[:2] == r.shape[:2] == (len(backwards), _GATES[op] * hidden)
        and given.get("hidden_size", hidden) == hidden
        and layer.reads[_W] == layer.reads[_R],
        "its weights do not suit each other",
    )
    dtype = SHORT_NAMES[layer.reads[_W]]
    kernel = choose_kernel(dtype, FLOAT32, windows=True)

    def panels(slot: int, first: int = 0, end: int | None = None) -> Prepared:
        name = layer.inputs[slot]
        return Prepared(
            f"gates {first} to {end} for {kernel.number} of {name}",
            lambda: pack_panels(np.swapaxes(graph.constants[name][:, first:end], 1, 2), kernel),
        )

    inputs: list[str | Prepared] = list(map(layer.input, range(_INPUT_COUNT)))
    inputs[_W], inputs[_R] = panels(_W), panels(_R, end=2 * hidden if op == "GRU" else None)
    settings = {
        "backwards": backwards,
        "columns": hidden,
        "depth": w.shape[2],
        "function": [Unary[name].value for name in functions],
        "kernel": kernel.number,
        "linear_before_reset": given.get("linear_before_reset", 0),
    }
    return Step(
        op.lower(),
        inputs + [panels(_R, first=2 * hidden)] * (op == "GRU"),
        settings | wanted_outputs(layer),
        kernel=f"{op.lower()}_{dtype}",
        isa=kernel.isa,
    )


RULES: dict[str, Rule] = dict.fromkeys(_GATES, _recurrent)
