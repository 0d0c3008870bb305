"""The graph that every stage reads and returns.

It is immutable and refers to tensors by name, so the guard's search can lower and place one simplified
graph many times over without copying a weight. It imports nothing from onnx, which a serving process
therefore never has to load.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from engine.description import TensorInfo
from engine.ir.dtypes import Array

OWN_DOMAIN = "narrowcast"
FULLY_CONNECTED = f"{OWN_DOMAIN}.FullyConnected"
ATTENTION = f"{OWN_DOMAIN}.Attention"
DATA, WEIGHTS, BIAS, SCALES = range(4)
MASK = 3

Dim = int | str | None
"""A size; a symbol, which stands for the same size wherever it appears; or nothing known."""


def epsilon_of(attributes: Mapping[str, Any]) -> float:
    """What a norm adds to its variance."""
    return float(attributes.get("epsilon", 1e-5))


@dataclass(frozen=True)
class TensorType:
    dtype: str
    shape: tuple[Dim, ...] | None = None


@dataclass(frozen=True)
class Opaque:
    """A serialised ONNX attribute that no stage looks inside, such as a subgraph that runs as it was written."""

    proto: bytes
    is_subgraph: bool = False


@dataclass(frozen=True, eq=False)
class Layer:
    name: str
    op: str
    inputs: tuple[str, ...]
    """An omitted optional input is "". The tensors that subgraphs capture come last."""
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    domain: str = ""
    captures: tuple[str, ...] = ()
    """The names by which subgraphs know the last inputs."""
    bodies: Mapping[str, "Graph"] = field(default_factory=dict)
    """The subgraphs of an If, Loop or Scan, by attribute. Each takes its own inputs, then the captures."""
    metadata: Mapping[str, str] = field(default_factory=dict)
    sources: tuple[str, ...] = ()

    # Lowering and assignment fill in the rest.
    reads: tuple[str, ...] = ()
    """The dtype in which each input is read. Until converters are inserted it may differ from the tensor's."""
    writes: tuple[str, ...] = ()
    wide_reads: tuple[str, ...] = ()
    """The dtypes in which the ONNX operator is evaluated: float32 for every narrow one it can do without."""
    wide_writes: tuple[str, ...] = ()
    weight_format: str = ""
    """The quantized format in which it reads its weights, if any."""
    encoded: tuple[Array, ...] = ()
    """Its weights in that format, where calibration has made them already."""
    product_dtype: str = ""
    """The integers to which an Attention rounds what it multiplies, if any."""
    backend: str = ""
    is_stepped: bool = False
    """Whether the plan runs its bodies, partition by partition. Otherwise its backend gets it whole."""
    fell_back: bool = False
    reasons: tuple[str, ...] = ()

    @property
    def kind(self) -> str:
        """The operator, with its domain unless that is ONNX's own."""
        return f"{self.domain}.{self.op}" if self.domain else self.op

    @property
    def is_converter(self) -> bool:
        return self.domain == OWN_DOMAIN and self.op.startswith("Convert")

    @property
    def has_subgraph(self) -> bool:
        return bool(self.bodies) or any(
            isinstance(value, Opaque) and value.is_subgraph for value in self.attributes.values()
        )

    @property
    def own_inputs(self) -> tuple[str, ...]:
        return self.inputs[: len(self.inputs) - len(self.captures)]

    @property
    def captured(self) -> dict[str, str]:
        """The outer tensor behind each capture."""
        return dict(zip(self.captures, self.inputs[len(self.own_inputs) :], strict=True))

    def inner_layers(self) -> Iterator[tuple["Layer", "Graph"]]:
        for body in self.bodies.values():
            yield from body.walk()

    @property
    def dtypes(self) -> frozenset[str]:
        return frozenset(self.reads + self.writes) - {""}

    @property
    def epsilon(self) -> float:
        return epsilon_of(self.attributes)

    def input(self, slot: int) -> str:
        return self.inputs[slot] if slot < len(self.inputs) else ""

    def because(self, *reasons: str) -> Self:
        return replace(self, reasons=self.reasons + reasons) if reasons else self


@dataclass(frozen=True, eq=False)
class Graph:
    layers: tuple[Layer, ...]
    """In an order in which they can run. Their names are unique, also among the layers of all bodies."""
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    results: tuple[str, ...]
    """The tensor that holds each output."""
    constants: Mapping[str, Array]
    types: Mapping[str, TensorType]
    opsets: Mapping[str, int]
    reserved: frozenset[str] = frozenset()
    """Names that opaque subgraphs define, which a new tensor must avoid."""
    outdated: tuple[str, ...] = ()
    """Where a later edition would read its file otherwise."""
    namespace: "Namespace | None" = None
    """The names of the whole model, while a pass is at work in this body of it."""

    @property
    def opset(self) -> int:
        return self.opsets[""]

    @cached_property
    def producers(self) -> Mapping[str, Layer]:
        return {tensor: layer for layer in self.layers for tensor in layer.outputs if tensor}

    @cached_property
    def _readers(self) -> Mapping[str, list[Layer]]:
        readers = defaultdict(list)
        for layer in self.layers:
            for tensor in dict.fromkeys(layer.inputs):
                readers[tensor].append(layer)
        return readers

    @cached_property
    def _result_set(self) -> frozenset[str]:
        return frozenset(self.results)

    def readers(self, tensor: str) -> list[Layer]:
        return self._readers.get(tensor, []) if tensor else []

    def is_result(self, tensor: str) -> bool:
        return tensor in self._result_set

    def sole_reader(self, tensor: str) -> Layer | None:
        readers = self.readers(tensor)
        return readers[0] if len(readers) == 1 and not self.is_result(tensor) else None

    def dtype(self, tensor: str) -> str:
        return self.types[tensor].dtype if tensor else ""

    def rank(self, tensor: str) -> int | None:
        shape = self.types[tensor].shape
        return None if shape is None else len(shape)

    def with_layers(self, layers: Iterable[Layer]) -> Self:
        return replace(self, layers=tuple(layers))

    def graphs(self) -> Iterator["Graph"]:
        """Itself, and every body at any depth."""
        yield self
        for layer in self.layers:
            for body in layer.bodies.values():
                yield from body.graphs()

    def walk(self) -> Iterator[tuple[Layer, "Graph"]]:
        """Every layer at any depth, with the graph that holds it. A layer comes before those of its bodies."""
        for layer in self.layers:
            yield layer, self
            if layer.bodies:
                yield from layer.inner_layers()

    @cached_property
    def all_layers(self) -> tuple[Layer, ...]:
        return tuple(layer for layer, _ in self.walk())

    @cached_property
    def all_constants(self) -> Mapping[str, Array]:
        """A name means the same array in every body."""
        return {name: array for graph in self.graphs() for name, array in graph.constants.items()}

    def map_layers(self, change: Callable[[Layer, "Graph"], Layer]) -> Self:
        """Changes every layer at any depth, innermost first."""

        def with_bodies(layer: Layer) -> Layer:
            return replace(layer, bodies={key: body.map_layers(change) for key, body in layer.bodies.items()})

        return self.with_layers(
            change(with_bodies(each) if each.bodies else each, self) for each in self.layers
        )

    def map_bodies(self, change: Callable[["Graph"], "Graph"]) -> Self:
        """Runs a pass on each body of its own layers. The names that the pass coins are new to the whole model."""
        if not any(layer.bodies for layer in self.layers):
            return self
        names = Namespace(self.tensor_names(), self.layer_names())
        return self.with_layers(
            replace(layer, bodies={key: names.lent_to(change, body) for key, body in layer.bodies.items()})
            for layer in self.layers
        )

    def renamed(self, names: Mapping[str, str]) -> Self:
        """With other names for some of its own tensors."""

        def new(tensors: Iterable[str]) -> tuple[str, ...]:
            return tuple(names.get(tensor, tensor) for tensor in tensors)

        return replace(
            self.with_layers(
                replace(each, inputs=new(each.inputs), outputs=new(each.outputs)) for each in self.layers
            ),
            inputs=tuple(
                info.model_copy(update={"name": names.get(info.name, info.name)}) for info in self.inputs
            ),
            results=new(self.results),
            constants=dict(zip(new(self.constants), self.constants.values(), strict=True)),
            types=dict(zip(new(self.types), self.types.values(), strict=True)),
        )

    def pruned(self) -> Self:
        """Without the layers and constants that no output depends on."""
        needed, kept = set(self.results), []
        for layer in reversed(self.layers):
            if any(tensor and tensor in needed for tensor in layer.outputs):
                kept.append(layer)
                needed.update(layer.inputs)
        constants = {name: array for name, array in self.constants.items() if name in needed}
        return replace(self, layers=tuple(reversed(kept)), constants=constants)

    def tensor_names(self) -> "Names":
        if self.namespace:
            return self.namespace.tensors
        inner = (name for graph in self.graphs() for name in (*graph.types, *graph.reserved))
        return Names([*inner, *(output.name for output in self.outputs)])

    def layer_names(self) -> "Names":
        return self.namespace.layers if self.namespace else Names(layer.name for layer in self.all_layers)


class Names:
    """Hands out names that nothing else has."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._last_suffix: dict[str, int] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._taken

    def __iter__(self) -> Iterator[str]:
        return iter(self._taken)

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            suffix = self._last_suffix[wanted] = self._last_suffix.get(wanted, 1) + 1
            name = f"{wanted}_{suffix}"
        self._taken.add(name)
        return name


@dataclass(frozen=True)
class Namespace:
    tensors: Names
    layers: Names

    def lent_to(self, change: Callable[[Graph], Graph], body: Graph) -> Graph:
        return replace(change(replace(body, namespace=self)), namespace=None)
