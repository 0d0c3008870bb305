"""Steps for If, Loop and Scan. `program.py` compiles their bodies."""

from collections.abc import Sequence

import numpy as np

from engine.backends.cpu_acc._native import DType
from engine.backends.cpu_acc.steps import Prepared, Rule, Step, require, wanted_outputs
from engine.ir.control_flow import BODY, ELSE, THEN, carried_count, empty_stacks
from engine.ir.dtypes import numpy_dtype
from engine.ir.graph import Graph, Layer


def bodies_in_order(layer: Layer) -> list[Graph]:
    return [layer.bodies[key] for key in (THEN, ELSE, BODY) if key in layer.bodies]


def _control_flow(layer: Layer, graph: Graph) -> Step:
    require(layer.bodies, f"it does not run this {layer.op} as it was written")
    for body in layer.bodies.values():
        for tensor in (*(info.name for info in body.inputs), *body.results):
            require(body.dtype(tensor) in DType.__members__, f"it has no {body.dtype(tensor)} tensors")
    own, carried = list(layer.own_inputs), carried_count(layer)
    empties = [_empty(dtype, shape) for dtype, shape in empty_stacks(layer)]
    settings: dict[str, int | Sequence[int]] = {
        "captures": len(layer.captures),
        "carried": carried,
        "stacked": len(empties),
    }
    if layer.kind == "Loop":
        own += [""] * (2 - len(own))
        shapes = [info.shape or [] for info in layer.bodies[BODY].inputs[:2]]
        require(all(size == 1 for shape in shapes for size in shape), "its counters are not single values")
        settings["counter_ranks"] = list(map(len, shapes))
    if layer.kind == "Scan":
        for side, count in (("input", len(own) - carried), ("output", len(empties))):
            for name in (f"scan_{side}_axes", f"scan_{side}_directions"):
                settings[name] = values = layer.attributes.get(name, [0] * count)
                require(len(values) == count, f"its {name} do not suit its body")
    inputs: list[str | Prepared] = [*own, *layer.inputs[len(layer.own_inputs) :], *empties]
    return Step(layer.op.lower(), inputs, settings | wanted_outputs(layer))


def _empty(dtype: str, entry: Sequence[int]) -> Prepared:
    return Prepared(f"no {dtype} entries of {entry}", lambda: np.zeros((0, *entry), numpy_dtype(dtype)))


RULES: dict[str, Rule] = dict.fromkeys(("If", "Loop", "Scan"), _control_flow)
