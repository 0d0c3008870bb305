"""Gives each of a decoder's weights a rung: int4, int8, 16 bits or float32. Its activations stay in float32."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from engine.accuracy.calibration import calibrate
from engine.ir import dtypes
from engine.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, HALVES, Array
from engine.ir.formats import INT8_TABLE, QUANTIZED_FORMATS, QuantizedFormat
from engine.ir.formats.blocks import INT4_BLOCKS, INT8_BLOCKS, TIED_TABLE
from engine.ir.graph import DATA, FULLY_CONNECTED, Graph, Layer
from engine.ir.operators.cached_attention import CACHED_ATTENTION, KEY, VALUE
from engine.ir.operators.rotary import ROTARY
from engine.ir.precision import Lowering, reading_weights_as, weight_slot
from engine.options import Options
from engine.passes.lower import is_embedding, lower
from engine.runtime.compiler import Compiler

CACHE = "the cache"
"""Stands for all the attention layers, which share one."""


class Rungs:
    """What can be lowered goes by a layer's name. A tied table goes with its head."""

    def __init__(self, step: Graph, options: Options, kept: Mapping[str, str]) -> None:
        """`kept` gives the reason for each layer that must stay in float32."""
        self.graph = graph = lower(step, Lowering())
        self._rounds_data = options.target == BFLOAT16 and options.effective_scope == "matmul"
        half = options.target or FLOAT16
        asked = next((each.decoder_weights for each in options.precisions if each.decoder_weights), None)
        ladder = [INT4_BLOCKS.name, INT8_BLOCKS.name, half, FLOAT32]
        self.ladder = ladder[ladder.index(asked or options.target or FLOAT32) :]
        self.products = [layer for layer in graph.layers if layer.kind == FULLY_CONNECTED]
        self._head = self.products[-1].name if self.products else ""
        self._encoded: dict[tuple[str, str], tuple[Array, ...]] = {}
        self.weights: dict[str, Array] = {}
        self.first: dict[str, str] = {CACHE: half if options.precisions else FLOAT32}
        self._reasons: dict[str, str] = {}
        for layer in graph.layers:
            if self._is_lowerable(layer) and "tied_to" not in layer.metadata:
                self.weights[layer.name] = graph.constants[layer.inputs[weight_slot(layer)]]
                self.first[layer.name] = self._lowest(layer)
        for layer in graph.layers:
            if layer.name in kept and (unit := _unit(layer)) in self.first:
                self.first[unit], self._reasons[unit] = FLOAT32, kept[layer.name]

    def next_wider(self, name: str, rung: str) -> str | None:
        wider = self.ladder[self.ladder.index(rung) + 1 :]
        return next((each for each in wider if not self._obstacle(name, each)), None)

    def calibrate(self, feeds: Sequence[Mapping[str, Array]], compiler: Compiler) -> list[str]:
        """Returns warnings. The head is left out: a tied table is also looked up, which the fit would spoil."""
        body = {
            layer.name: self.first[layer.name] for layer in self.products[:-1] if layer.name in self.first
        }
        graph, warnings = calibrate(self.lowered(body, {}, encodes=False), feeds, compiler)
        self._encoded |= {
            (each.name, each.weight_format): each.encoded for each in graph.layers if each.encoded
        }
        return warnings

    def lowered(self, rungs: Mapping[str, str], reasons: Mapping[str, str], *, encodes: bool = True) -> Graph:
        """What has no rung stays in float32."""

        def one(layer: Layer) -> Layer:
            unit = _unit(layer)
            why = reasons.get(unit) or self._reasons.get(unit)
            layer, rung = layer.because(why) if why else layer, rungs.get(unit, FLOAT32)
            if rung == FLOAT32:
                return layer
            if unit == CACHE:
                return _reading(layer, rung, KEY, VALUE)
            if rung in HALVES:
                rounds_data = self._rounds_data and layer.kind == FULLY_CONNECTED and unit != self._head
                return _reading(layer, rung, weight_slot(layer), *[DATA] * rounds_data)
            if layer.kind == "Gather" and unit == layer.name:
                return reading_weights_as(layer, INT8_TABLE)
            form = QUANTIZED_FORMATS[rung]
            layer = reading_weights_as(layer, TIED_TABLE if layer.kind == "Gather" else form)
            return replace(layer, encoded=self._parts(unit, form)) if encodes else layer

        return self.graph.with_layers(map(one, self.graph.layers))

    def _parts(self, name: str, form: QuantizedFormat) -> tuple[Array, ...]:
        if (name, form.name) not in self._encoded:
            self._encoded[name, form.name] = tuple(
                form.encode(self.weights[name], self._layer(name).attributes)
            )
        return self._encoded[name, form.name]

    def _layer(self, name: str) -> Layer:
        return next(layer for layer in self.graph.layers if layer.name == name)

    def _is_lowerable(self, layer: Layer) -> bool:
        """Weights that arrived quantized stay as they are, and so do tables of angles."""
        if layer.kind == FULLY_CONNECTED:
            return not layer.weight_format
        readers = self.graph.readers(layer.outputs[0])
        readers = [*readers, *(later for each in readers for later in self.graph.readers(each.outputs[0]))]
        return is_embedding(layer, self.graph) and all(reader.kind != ROTARY for reader in readers)

    def _lowest(self, layer: Layer) -> str:
        for rung in self.ladder:
            if not (obstacle := self._obstacle(layer.name, rung)):
                return rung
            self._reasons[layer.name] = obstacle
        return FLOAT32

    def _obstacle(self, name: str, rung: str) -> str | None:
        if rung == FLOAT32 or name == CACHE:
            return None
        layer, weights = self._layer(name), self.weights[name]
        if rung in HALVES:
            peak = dtypes.peak(weights)
            return f"a weight of {peak:.3g} overflows {rung}" if peak > dtypes.largest(rung) else None
        if rung == INT4_BLOCKS.name and (name == self._head or layer.kind == "Gather"):
            return "the tables and the head lose too much in 4 bits"
        return (INT8_TABLE if layer.kind == "Gather" else QUANTIZED_FORMATS[rung]).obstacle(
            weights, layer.attributes
        )


def _unit(layer: Layer) -> str:
    return CACHE if layer.kind == CACHED_ATTENTION else layer.metadata.get("tied_to", layer.name)


def _reading(layer: Layer, dtype: str, *slots: int) -> Layer:
    return replace(
        layer, reads=tuple(dtype if slot in slots else own for slot, own in enumerate(layer.reads))
    )
