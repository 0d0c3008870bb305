"""A partition as two lists of steps over one table of slots: fused, to run; and one a layer, to inspect."""

from collections.abc import Sequence
from itertools import accumulate, chain
from typing import Any

import numpy as np

from engine.backends.base import Compiled, Partition
from engine.backends.cpu_acc.control_flow import bodies_in_order
from engine.backends.cpu_acc.fusion import Fused, fuse
from engine.backends.cpu_acc.groups import Group, group
from engine.backends.cpu_acc.int8_conv import hand_over_bytes
from engine.backends.cpu_acc.round_trips import Shortened
from engine.backends.cpu_acc.steps import RESIDUAL, Prepared, Step
from engine.backends.cpu_acc.translate import translate
from engine.ir import traits
from engine.ir.dtypes import FLOATS, SHORT_NAMES, Array
from engine.ir.graph import Graph, Layer
from engine.ir.rows import works_on_rows

_ABSENT = -1
_OVERWRITERS = frozenset({"conv", "depthwise_conv", "fully_connected"})


def compile_partition(partition: Partition, graph: Graph, isa: str, prepared: dict[str, Array]) -> Compiled:
    steps = {layer.name: translate(layer, graph) for layer in partition.layers}
    short = Shortened(partition.layers, steps, graph)
    fused, hosts = fuse(short.layers, short.steps, short.graph, short.sum_grids)
    hosts |= {name: hosts.get(host.name, host) for name, host in short.hosts.items()}
    slots = _Slots(graph, prepared)
    outputs = [(slots.of(name), graph.dtype(name)) for name in partition.outputs]
    kept = {slot for slot, _ in outputs}
    program: dict[str, Any] = {
        "isa": isa,
        "inputs": [(slots.of(name), graph.dtype(name)) for name in partition.inputs],
        "outputs": outputs,
        "fused": _schedule(group(hand_over_bytes(fused, short.graph), partition.outputs), slots, kept),
        "separate": _schedule(
            [Group([Fused(steps[layer.name], layer, layer)]) for layer in partition.layers], slots, kept
        ),
        "constants": list(slots.constants.items()),
        "slot_count": slots.count,
    }
    bodies = {
        layer.name: [
            compile_partition(_whole(body, partition), body, isa, prepared) for body in bodies_in_order(layer)
        ]
        for layer in partition.layers
        if layer.bodies
    }
    program["bodies"] = {name: [body.program for body in compiled] for name, compiled in bodies.items()}
    running = {layer.name: hosts.get(layer.name, layer) for layer in partition.layers}
    apart = {running[layer.name].name for layer in partition.layers if not works_on_rows(layer, graph)}
    for entry in program["fused"]:
        joined = "Leads" if entry["op"] == "fully_connected" else "Follows"
        entry["row_use"] = "Apart" if entry["layer"] in apart else joined
    kernels = {name: _kernel(host, short.steps[host.name], isa) for name, host in running.items()}
    for body in chain(*bodies.values()):
        kernels |= body.kernels
    return Compiled(program, kernels)


def _whole(body: Graph, outer: Partition) -> Partition:
    return Partition(outer.backend, body.layers, tuple(info.name for info in body.inputs), body.results)


class _Slots:
    def __init__(self, graph: Graph, prepared: dict[str, Array]) -> None:
        self.constants: dict[int, Array] = {}
        self._graph = graph
        self._prepared = prepared
        self._numbers: dict[tuple[bool, str], int] = {}

    @property
    def count(self) -> int:
        return len(self._numbers)

    def of(self, tensor: str | Prepared) -> int:
        if not tensor:
            return _ABSENT
        key = (True, tensor.key) if isinstance(tensor, Prepared) else (False, tensor)
        if key not in self._numbers:
            slot = self._numbers[key] = self.count
            if isinstance(tensor, Prepared):
                if tensor.key not in self._prepared:
                    self._prepared[tensor.key] = tensor.make()
                self.constants[slot] = self._prepared[tensor.key]
            elif tensor in self._graph.constants:
                self.constants[slot] = np.require(self._graph.constants[tensor], requirements=["C", "A"])
        return self._numbers[key]


def _schedule(groups: Sequence[Group], slots: _Slots, kept: set[int]) -> list[dict[str, Any]]:
    entries: list[dict[str, Any]] = [
        {
            "layer": fused.host.name,
            "op": fused.step.op,
            "inputs": [slots.of(tensor) for tensor in fused.step.inputs],
            "outputs": [slots.of(tensor) for tensor in fused.last.outputs if tensor],
            "tensors": [tensor for tensor in fused.last.outputs if tensor],
            "releases": [],
            "dtype": next(filter(None, fused.last.writes)),
            "dtypes": [dtype for dtype in fused.last.writes if dtype],
            "integers": {name: fused.step.listed(name) for name in fused.step.integers},
            "numbers": dict(fused.step.numbers),
        }
        for each in groups
        for fused in each.members
    ]
    ends = list(accumulate(len(each.members) for each in groups))
    for end, each in zip(ends, groups, strict=True):
        if each.op:
            entries[end - 1]["closes_group"] = (len(each.members), each.op)
    last_use = {slot: entry for entry in entries for slot in entry["inputs"] + entry["outputs"]}
    for slot, entry in last_use.items():
        if slot != _ABSENT and slot not in kept and slot not in slots.constants:
            entry["releases"].append(slot)
    for end, each in zip(ends, groups, strict=True):
        _mark_ending_residual(entries[end - len(each.members) : end])
    return entries


def _mark_ending_residual(group: Sequence[dict[str, Any]]) -> None:
    """A product may write over a residual that nothing reads later, nor meanwhile in its own group."""
    last, reads = group[-1], [slot for entry in group for slot in entry["inputs"]]
    for slot in last["inputs"][RESIDUAL : RESIDUAL + 1] if last["op"] in _OVERWRITERS else ():
        if slot in last["releases"] and reads.count(slot) == 1:
            last["integers"]["ends_residual"] = [1]


def _kernel(layer: Layer, step: Step, isa: str) -> str:
    name = step.kernel or step.op
    if layer.bodies:
        return f"native_{name}"
    if step.op.startswith("fully_connected") or step.op.endswith("conv") or layer.kind in traits.RECURRENT:
        return f"{name}_{step.isa or isa}"
    dtype = layer.writes[0] if layer.writes[0] in FLOATS else layer.reads[0]
    return f"{name}_{SHORT_NAMES.get(dtype, dtype)}_{step.isa or isa}"
