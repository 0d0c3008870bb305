"""A partition's layers as steps: which run on the host, and the MemCopy layers between the host and the device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from engine.backends.base import Partition
from engine.backends.gpu_acc.operators import OPERATORS, Operator, size_inputs
from engine.backends.gpu_acc.survey import Survey
from engine.ir import traits
from engine.ir.dtypes import HALVES
from engine.ir.graph import OWN_DOMAIN, Graph, Layer
from engine.ir.rows import mixed_axes

UPLOAD, DOWNLOAD, CONVERT = "Upload", "Download", "Convert"
_SMALL_CONSTANT = 64


@dataclass(frozen=True)
class Step:
    layer: str
    kind: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    attributes: Mapping[str, Any]
    dtype: str
    on_host: bool = False
    values: Sequence[int] = ()
    """The inputs that are read on the host, and passed as Python values."""
    mixes: Sequence[int] | None = None
    """Its layer's `mixed_axes`."""
    watched: bool = False
    """Whether a plain run tests that its outputs are finite."""
    masked: bool = False
    """Whether minus infinity passes that test."""
    ceiling: float = 0
    """If it is set, the test is that no value is larger, whatever its sign."""

    @property
    def narrows(self) -> bool:
        return self.dtype in HALVES

    @property
    def device_inputs(self) -> list[str]:
        if self.on_host or self.kind == UPLOAD:
            return []
        return [name for slot, name in enumerate(self.inputs) if name and slot not in self.values]

    @property
    def host_inputs(self) -> list[str]:
        """Those whose values the host computes with."""
        if self.kind in traits.MEASURES:
            return []
        return [
            name for slot, name in enumerate(self.inputs) if name and (self.on_host or slot in self.values)
        ]


def lay_out(partition: Partition, graph: Graph, survey: Survey) -> list[tuple[Layer, Step]]:
    """Each layer as it is reported, with its step, in the order in which they run."""
    host_layers = _host_layers(partition, graph)
    on_host = {*partition.inputs, *(name for layer in host_layers for name in layer.outputs)}
    twins: dict[str, str] = {}  # The name on the device of a tensor that is on both sides.
    laid: list[tuple[Layer, Step]] = []

    def copy(kind: str, tensor: str) -> tuple[Layer, Step]:
        twin = twins[tensor] = survey.tensor_names.fresh(f"{tensor}_gpu")
        inputs, outputs = ((tensor,), (twin,)) if kind == UPLOAD else ((twin,), (tensor,))
        name, dtypes = survey.layer_names.fresh(f"{tensor}/MemCopy"), (graph.dtype(tensor),)
        layer = Layer(
            name,
            "MemCopy",
            inputs,
            outputs,
            domain=OWN_DOMAIN,
            reads=dtypes,
            writes=dtypes,
            backend=partition.backend,
        )
        return layer, Step(name, kind, inputs, outputs, {}, dtypes[0])

    downloads = []
    for layer in partition.layers:
        step = _step(layer, graph, survey, layer in host_layers)
        for name in step.device_inputs:
            if name in on_host and name not in twins:
                laid.append(copy(UPLOAD, name))
        if not step.on_host:
            downloads += [copy(DOWNLOAD, name) for name in step.outputs if name in partition.outputs]
        inputs = tuple(
            name if name in on_host and (step.on_host or slot in step.values) else twins.get(name, name)
            for slot, name in enumerate(layer.inputs)
        )
        outputs = tuple(twins.get(name, name) for name in step.outputs)
        laid.append(
            (replace(layer, inputs=inputs, outputs=outputs), replace(step, inputs=inputs, outputs=outputs))
        )
    return laid + downloads


def _step(layer: Layer, graph: Graph, survey: Survey, on_host: bool) -> Step:
    operator, dtype = OPERATORS.get(layer.kind, Operator()), layer.writes[0]
    constants = {slot: graph.constants.get(layer.input(slot)) for slot in operator.scalars}
    scalars = [slot for slot, array in constants.items() if array is not None and array.ndim == 0]
    return Step(
        layer.name,
        CONVERT if layer.is_converter else layer.kind,
        layer.inputs,
        tuple(filter(None, layer.outputs)),
        dict(layer.attributes),
        dtype,
        on_host,
        values=[*operator.sizes, *scalars],
        mixes=mixed_axes(layer, graph),
        masked=layer.outputs[0] in survey.masked,
    )


def _host_layers(partition: Partition, graph: Graph) -> set[Layer]:
    """Whatever computes a size that a layer needs, and any other small arithmetic on sizes."""
    layers, needed = set(), set[str]()
    for layer in reversed(partition.layers):
        needed.update(size_inputs(layer))
        if layer.kind not in traits.MEASURES and not needed.isdisjoint(layer.outputs):
            layers.add(layer)
            needed.update(filter(None, layer.inputs))

    small = {""} | {name for name, array in graph.constants.items() if array.size <= _SMALL_CONSTANT}
    for layer in partition.layers:
        if layer.kind in traits.MEASURES or (
            small.issuperset(layer.inputs)
            and layer.kind not in traits.PRODUCTS
            and layer.kind not in traits.SIZE_INPUTS
        ):
            layers.add(layer)
            small.update(layer.outputs)
    return layers
