"""Gives each layer the first backend that takes it, as typed or else in float32."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from engine.backends import backend_ids, create_backends, list_backends
from engine.backends.base import Backend
from engine.errors import UnsupportedLayer
from engine.ir import traits
from engine.ir.control_flow import MISFIT
from engine.ir.graph import Graph, Layer
from engine.ir.precision import in_float32, is_lowered
from engine.options import Placement

Exclusions = Mapping[str, Mapping[str, str]]
"""By layer and then by backend: why that backend is not to be asked."""


@dataclass(frozen=True)
class Policy:
    backends: Mapping[str, Backend]
    """Those that are available."""
    preferences: Sequence[str]
    pins: Mapping[str, str] = field(default_factory=dict)
    """By layer name, or by a converter's operator."""
    may_move_for_speed: bool = False
    unavailable: Mapping[str, str] = field(default_factory=dict)
    barred: Exclusions = field(default_factory=dict)

    @classmethod
    def of(cls, asked: Placement, pins: Mapping[str, str]) -> Self:
        unavailable = {info.id: info.reason or "" for info in list_backends() if not info.available}
        backends = {name: backend for name, backend in create_backends().items() if name not in unavailable}
        preferences = [name for name in asked.backends or backend_ids() if name in backends]
        named = {*(asked.backends or ()), *pins.values()}
        missed = {name: reason for name, reason in unavailable.items() if name in named}
        return cls(backends, preferences, pins, may_move_for_speed=asked.backends is None, unavailable=missed)

    @property
    def warnings(self) -> list[str]:
        return [
            f"{name} is unavailable, so it was passed over: {reason}."
            for name, reason in self.unavailable.items()
        ]

    def without(self, backend: str, reason: str) -> Self:
        return replace(
            self,
            backends={name: other for name, other in self.backends.items() if name != backend},
            preferences=[name for name in self.preferences if name != backend],
            unavailable={**self.unavailable, backend: reason},
        )

    def pin(self, layer: Layer) -> str | None:
        return self.pins.get(layer.op if layer.is_converter else layer.name)


def assign(graph: Graph, policy: Policy, exclusions: Exclusions) -> Graph:
    assigner, written, layers = _Assigner(graph, policy, exclusions), dict[str, str](), []
    for layer in graph.layers:
        if layer.kind in traits.MEASURES:  # They read no values, so they never need a converter.
            layer = replace(layer, reads=(written.get(layer.inputs[0], graph.dtype(layer.inputs[0])),))
        if layer.bodies:
            layers.append(_assign_bodies(layer, graph, policy, exclusions))
        else:
            layers.append(assigner.place(layer, [policy.pin(layer), *policy.preferences]))
        written |= zip(layer.outputs, layers[-1].writes, strict=True)
    return assigner.finish(layers)


def _assign_bodies(layer: Layer, graph: Graph, policy: Policy, exclusions: Exclusions) -> Layer:
    """Control flow goes with most of its layers. The plan steps it, unless their backend can take it whole."""
    layer = replace(
        layer, bodies={key: assign(body, policy, exclusions) for key, body in layer.bodies.items()}
    )
    inner = list(layer.inner_layers())
    used = Counter(each.backend for each, _ in inner)
    backend = used.most_common(1)[0][0] if used else _for_empty_bodies(layer, policy, exclusions)
    taker = policy.backends[backend]
    is_whole = (
        len(used) <= 1
        and taker.runs_control_flow
        and backend not in exclusions.get(layer.name, ())
        and not any(each.is_stepped for each, _ in inner)
        and (
            taker.refusal(layer, graph) is None
            if taker.compiles_bodies
            else MISFIT not in layer.metadata and not any(_needs_converters(*each) for each in inner)
        )
    )
    return replace(layer, backend=backend, is_stepped=not is_whole)


def _for_empty_bodies(layer: Layer, policy: Policy, exclusions: Exclusions) -> str:
    allowed = (name for name in policy.preferences if name not in exclusions.get(layer.name, ()))
    whole = (name for name in allowed if policy.backends[name].runs_control_flow)
    for name in (policy.pin(layer), *whole, *policy.preferences):
        if name and name in policy.backends:
            return name
    raise UnsupportedLayer(f'no requested backend is available for layer "{layer.name}".')


def _needs_converters(layer: Layer, graph: Graph) -> bool:
    return layer.reads + layer.writes != tuple(map(graph.dtype, layer.inputs + layer.outputs))


def assign_converters(graph: Graph, policy: Policy, exclusions: Exclusions) -> Graph:
    """A converter that a fallback made necessary goes with the layer that fell back, if it can."""
    assigner = _Assigner(graph, policy, exclusions)

    def place(converter: Layer) -> Layer:
        neighbours = [graph.producers.get(converter.inputs[0]), *graph.readers(converter.outputs[0])]
        cause = next((layer for layer in neighbours if layer and layer.fell_back), None)
        placed = assigner.place(
            converter, [policy.pin(converter), cause.backend if cause else None, *policy.preferences]
        )
        if cause and placed.backend == cause.backend != policy.preferences[0]:
            return placed.because(f'it runs beside "{cause.name}", which fell back to float32')
        return placed

    placed = assigner.finish([place(layer) if layer.is_converter else layer for layer in graph.layers])
    return placed.map_bodies(lambda body: assign_converters(body, policy, exclusions))


class _Assigner:
    def __init__(self, graph: Graph, policy: Policy, exclusions: Exclusions) -> None:
        self._graph = graph
        self._policy = policy
        self._exclusions = exclusions
        self._failures: list[str] = []

    def place(self, layer: Layer, candidates: Iterable[str | None]) -> Layer:
        refusals: list[str] = []
        last_resort = None
        for name in dict.fromkeys(filter(None, candidates)):
            placed, refusal = self._offer(layer, name)
            if placed is None:
                refusals.append(refusal)
                continue
            placed = placed.because(*refusals, *filter(None, [refusal]))
            weakness = self._policy.backends[name].weakness(placed, self._graph)
            if name == self._policy.pin(layer):
                return placed.because(f"it was pinned to {name}")
            if weakness is None:
                return placed
            last_resort = last_resort or placed
            refusals.append(f"{name}: {weakness}")
        if last_resort:
            return last_resort
        signature = f"{', '.join(filter(None, layer.reads))} to {', '.join(filter(None, layer.writes))}"
        self._failures.append(f'"{layer.name}" ({layer.op}, {signature}): {"; ".join(refusals)}')
        return layer

    def _offer(self, layer: Layer, name: str) -> tuple[Layer | None, str]:
        """The layer as the backend takes it, if it does; and why it did not take it as typed."""
        if name not in self._policy.backends:
            return None, f"{name} is unavailable: {self._policy.unavailable[name]}"
        if excluded := self._exclusions.get(layer.name, {}).get(name):
            return None, f"{name}: {excluded}"
        backend = self._policy.backends[name]
        if layer.product_dtype and not backend.rounds_products(layer):
            reason = f"{name}: it has no {layer.product_dtype} products, so it multiplies floats"
            layer = replace(layer, product_dtype="").because(reason)
        if layer.weight_format and not (
            layer.weight_format in backend.weight_formats or backend.widens(layer)
        ):
            refusal: str | None = f"it has no {layer.weight_format} arithmetic"
        else:
            refusal = backend.refusal(layer, self._graph)
        if refusal is None:
            return replace(backend.as_run(layer), backend=name), ""
        wide = in_float32(layer)
        if layer.is_converter or not is_lowered(layer) or backend.refusal(wide, self._graph):
            return None, f"{name}: {refusal}"
        return replace(
            wide, backend=name, fell_back=True
        ), f"{name}: {refusal}, so it runs this layer in float32"

    def finish(self, layers: Iterable[Layer]) -> Graph:
        if self._failures:
            count = f"{len(self._failures)} layers" if len(self._failures) > 1 else "this layer"
            raise UnsupportedLayer(f"no requested backend can run {count}: {'. '.join(self._failures)}.")
        return self._graph.with_layers(layers)
