"""The rungs by which a layer is promoted.

    int4 -> int8 -> 16 bits, if those were asked for -> 16-bit weights with float32 data -> float32

A rung is named by its dtype, but for `WIDE_DATA`. Weights that arrived quantized stay so on that rung, since a
wider copy would be no more exact. A layer whose data the model rounds as well has no rungs,
unless it was quantized anew. Its highest is then the form that it came in.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from engine.description import RaisedLayer
from engine.ir.dtypes import FLOAT32, HALVES, INT8
from engine.ir.formats.blocks import INT4_BLOCKS, INT8_BLOCKS
from engine.ir.formats.exact import INT8_WEIGHTS, OWN_SCHEME
from engine.ir.graph import Graph, Layer
from engine.ir.precision import (
    came_quantized,
    in_float32,
    is_lowered,
    model_rounds_rows,
    reading_weights_as,
    stored_format,
    weight_slot,
)
from engine.passes.lower import stored_weight_slots

WIDE_DATA = "wide data"


def rung_of(raised: RaisedLayer) -> str:
    return WIDE_DATA if raised.weight_dtype else raised.dtype


class Ladder:
    def __init__(self, lowered: Graph, unquantized: Callable[[], Graph]) -> None:
        self.lowered = lowered
        self.layers = {
            layer.name: layer
            for layer in lowered.all_layers
            if is_lowered(layer) and not came_quantized(layer)
        }
        """Those that can be promoted, in their order."""
        self._unquantized = unquantized

    @cached_property
    def quantized_sizes(self) -> dict[str, int]:
        """How many weights each layer has, where they are in a quantized format."""
        return {name: self._size(layer) for name, layer in self.layers.items() if layer.weight_format}

    @cached_property
    def half_sizes(self) -> dict[str, int]:
        """The same for the layers whose weights can stay narrow when their data is float32."""
        return {name: self._size(layer) for name, layer in self._with_wide_data.items()}

    @cached_property
    def in_4_bits(self) -> list[str]:
        """These have int8 as a rung too."""
        return [name for name, layer in self.layers.items() if layer.weight_format == INT4_BLOCKS.name]

    def next_wider(self, name: str) -> str:
        """The rung above a quantized format."""
        if name in self._as_they_arrived:
            return WIDE_DATA
        layer = self._in_16_bits.get(name) if name in self.quantized_sizes else None
        return layer.reads[weight_slot(layer)] if layer else FLOAT32

    def for_wide_data(self, name: str) -> str:
        """The lowest rung on which the layer's data is float32 and we have not quantized its weights."""
        return WIDE_DATA if name in self._with_wide_data else FLOAT32

    def rounds_data(self, name: str) -> bool:
        """Whether it does so in 16 bits, once its weights are not quantized."""
        layer, wide = self._unquantized_form(name), self._with_wide_data.get(name)
        return wide is None or (wide.reads, wide.writes) != (layer.reads, layer.writes)

    def record(
        self, name: str, rung: str, reason: str, cost: float | None = None, **more: Any
    ) -> RaisedLayer:
        if (rung := self._reachable(name, rung)) == WIDE_DATA:
            form = self._with_wide_data[name]
            rung, more["weight_dtype"] = FLOAT32, form.reads[weight_slot(form)]
        sources = list(self.layers[name].sources)
        return RaisedLayer(name=name, sources=sources, reason=reason, cost=cost, dtype=rung, **more)

    def promote(self, graph: Graph, rungs: Mapping[str, str], reasons: Mapping[str, str]) -> Graph:
        """`graph` is the lowered one, or a part of it."""

        def promoted(layer: Layer) -> Layer:
            if (rung := rungs.get(layer.name)) is None:
                return layer
            if (rung := self._reachable(layer.name, rung)) == FLOAT32:
                form = in_float32(layer)
            elif rung == INT8:
                form = reading_weights_as(replace(layer, encoded=()), INT8_BLOCKS)
            else:
                form = (self._with_wide_data if rung == WIDE_DATA else self._in_16_bits)[layer.name]
            return form.because(reasons[layer.name]) if layer.name in reasons else form

        return graph.map_layers(lambda layer, _: promoted(layer))

    def _reachable(self, name: str, rung: str) -> str:
        stops_short = rung == FLOAT32 and name in self.layers and model_rounds_rows(self.layers[name])
        return WIDE_DATA if stops_short else rung

    def _size(self, layer: Layer) -> int:
        return self.lowered.all_constants[layer.inputs[weight_slot(layer)]].size

    def _unquantized_form(self, name: str) -> Layer:
        return self._as_they_arrived.get(name) or self._in_16_bits.get(name, self.layers[name])

    @cached_property
    def _as_they_arrived(self) -> dict[str, Layer]:
        forms = {}
        for name, layer in self.layers.items():
            stored = stored_format(layer)
            if stored and stored.name in INT8_WEIGHTS.adopts and not model_rounds_rows(layer):
                stored = INT8_WEIGHTS
            if (
                stored
                and stored.name not in OWN_SCHEME
                and (model_rounds_rows(layer) or not stored.rounds_input)
            ):
                forms[name] = reading_weights_as(in_float32(layer), stored)
        return forms

    @cached_property
    def _in_16_bits(self) -> dict[str, Layer]:
        return {
            layer.name: layer
            for layer in (self._unquantized().all_layers if self.quantized_sizes else ())
            if layer.name in self.quantized_sizes and layer.reads[weight_slot(layer)] in HALVES
        }

    @cached_property
    def _with_wide_data(self) -> dict[str, Layer]:
        forms = dict(self._as_they_arrived)
        for name, graph in (
            (each.name, graph) for each, graph in self.lowered.walk() if each.name in self.layers
        ):
            layer = self._unquantized_form(name)
            slots = stored_weight_slots(layer, graph)
            if slots and all(layer.reads[slot] in HALVES for slot in slots):
                reads = (layer.reads[at] if at in slots else wide for at, wide in enumerate(layer.wide_reads))
                forms[name] = replace(in_float32(layer), reads=tuple(reads))
        return forms
