"""Finds what cannot be converted, so that one error can list all of it."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from engine.errors import UnsupportedLayer
from engine.importers.tflite.contents import Operator, Subgraph, Tensor
from engine.importers.tflite.operators import RULES, TAKE_COMPLEX, TAKE_STATE

NAMES_SHOWN = 3


class Refusals:
    def __init__(self) -> None:
        self._operators: set[Operator] = set()
        self._places: dict[str, list[str]] = defaultdict(list)

    def __bool__(self) -> bool:
        return bool(self._places)

    def __contains__(self, operator: Operator) -> bool:
        return operator in self._operators

    def add(self, operator: Operator, what: str) -> None:
        self._operators.add(operator)
        self._places[what].extend(tensor.name for tensor in operator.outputs[:1])

    def add_boundary(self, tensor: Tensor, what: str) -> None:
        self._places[f"inputs or outputs with {what}"].append(tensor.name)

    def raise_if_any(self) -> None:
        if self:
            listed = "; ".join(what + _at(names) for what, names in self._places.items())
            raise UnsupportedLayer(
                f"the TFLite model uses operators that are not supported: {listed}. "
                "Export it without them, or as ONNX."
            )


def survey(subgraphs: Sequence[Subgraph], main: Subgraph) -> Refusals:
    """What can be told without converting. The rules find the rest."""
    refusals, with_own_state = Refusals(), _with_own_state(main)
    for operator in _reachable(subgraphs, main):
        if operator.is_custom:
            refusals.add(operator, f'custom operator "{operator.name}"')
        elif operator.name not in RULES:
            refusals.add(operator, operator.name)
        elif operator.options.flag("quant_spec"):
            refusals.add(operator, f"{operator.name} with its own way to quantise inputs (quant_spec)")
        elif operator.name == "SVDF" and operator not in with_own_state:
            refusals.add(operator, "SVDF in a called subgraph, or with a state that is shared")
        elif faults := [
            fault
            for tensor in operator.inputs + operator.outputs
            if tensor and (fault := _fault(tensor, operator.name))
        ]:
            refusals.add(operator, f"{operator.name} with {faults[0]}")
    for tensor in main.inputs + main.outputs:
        if fault := _fault(tensor, None):
            refusals.add_boundary(tensor, fault)
    return refusals


def _with_own_state(main: Subgraph) -> set[Operator]:
    """The operators that run once and share no variable, and so find theirs at zero."""
    variables = {
        operator: [tensor for tensor in operator.inputs if tensor and tensor.is_variable]
        for operator in main.operators
    }
    uses = Counter(tensor for tensors in variables.values() for tensor in tensors)
    return {operator for operator, tensors in variables.items() if all(uses[each] == 1 for each in tensors)}


def _fault(tensor: Tensor, operator_name: str | None) -> str | None:
    if tensor.dtype == np.complex64 and (operator_name not in TAKE_COMPLEX or tensor.data is not None):
        return "COMPLEX64 tensors"
    if tensor.is_variable and operator_name not in TAKE_STATE:
        return "variable tensors"
    return tensor.unsupported


def _reachable(subgraphs: Sequence[Subgraph], main: Subgraph) -> Iterator[Operator]:
    queue = [subgraphs.index(main)]
    seen = set(queue)
    for index in queue:
        for operator in subgraphs[index].operators:
            yield operator
            queue.extend(sorted(set(operator.called_subgraphs) - seen))
            seen.update(operator.called_subgraphs)


def _at(names: Sequence[str]) -> str:
    shown = ", ".join(f'"{name:.100}"' for name in names[:NAMES_SHOWN])
    more = f" and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else ""
    return f" (at {shown}{more})" if names else ""
