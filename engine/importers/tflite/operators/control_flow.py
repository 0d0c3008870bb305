"""Operators that run other subgraphs."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from engine.importers.tflite.contents import Subgraph
from engine.importers.tflite.graph import Graph
from engine.importers.tflite.layout import reshape
from engine.importers.tflite.operation import Operation, Rule
from engine.importers.tflite.values import INT64, Malformed, Shape, Unsupported, Value


def _subgraph(op: Operation, role: str) -> Subgraph:
    return op.subgraphs[op.options.integer(f"{role}_subgraph_index")]


def _common_shape(first: Shape, second: Shape) -> Shape:
    if len(first) != len(second):
        raise Unsupported("whose rank is known only at run time")
    return tuple(a if a == b else None for a, b in zip(first, second, strict=True))


def _condition(graph: Graph, value: Value) -> Value:
    if value.dtype != np.bool_:
        raise Malformed(f"its condition is {value.dtype}, not bool")
    return reshape(graph, value, ())


def _check_types(first: Sequence[Value], second: Sequence[Value]) -> None:
    if [value.dtype for value in first] != [value.dtype for value in second]:
        raise Malformed("its subgraphs disagree on the number or types of their results")


def if_rule(op: Operation) -> list[Value]:
    condition = _condition(op.graph, op.input(0))
    bodies, results = {}, []
    for role in ("then", "else"):
        branch = op.graph.nested(role)
        results.append(op.call(_subgraph(op, role), branch, op.inputs[1:]))
        bodies[f"{role}_branch"] = branch.body(results[-1])
    _check_types(*results)
    like = [replace(a, shape=_common_shape(a.shape, b.shape)) for a, b in zip(*results, strict=True)]
    return op.graph.emit_control("If", [condition], like, **bodies)


def while_rule(op: Operation) -> list[Value]:
    test, step, values = _subgraph(op, "cond"), _subgraph(op, "body"), op.inputs
    if not len(step.inputs) == len(step.outputs) == len(values) or len(test.outputs) != 1:
        raise Malformed("its subgraphs do not match its inputs")
    # What the body hands back untouched is read from outside the loop, so weights stay constants.
    carried = [index for index, tensor in enumerate(step.inputs) if step.outputs[index] is not tensor]
    if not carried:
        raise Malformed("its body changes nothing, so it could never end")
    shapes = [values[index].shape for index in carried]
    while True:  # Each pass makes dynamic the sizes that the body was seen to change.
        body = op.graph.nested("body")
        body.new_input(INT64, ())
        body.new_input(np.bool_, ())
        state = list(values)
        for index, shape in zip(carried, shapes, strict=True):
            value = values[index]
            state[index] = replace(body.new_input(value.dtype, shape), quantization=value.quantization)
        updated = op.call(step, body, state)
        _check_types(state, updated)
        settled = [_common_shape(state[index].shape, updated[index].shape) for index in carried]
        if settled == shapes:
            break
        shapes = settled

    first, again = (
        _condition(graph, op.call(test, graph, inputs)[0])
        for graph, inputs in ((op.graph, values), (body, updated))
    )
    results = op.graph.emit_control(
        "Loop",
        [None, first, *(values[index] for index in carried)],
        [state[index] for index in carried],
        body=body.body([again, *(updated[index] for index in carried)]),
    )
    final = dict(zip(carried, results, strict=True))
    return [final.get(index, value) for index, value in enumerate(values)]


RULES: dict[str, Rule] = {
    "IF": if_rule,
    "STABLEHLO_COMPOSITE": lambda op: op.call(_subgraph(op, "decomposition"), op.graph, op.inputs),
    "WHILE": while_rule,
}
