"""Folds neighbours into FullyConnected and Conv steps. The kernel rounds as the separate steps would."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from engine.backends.cpu_acc._native import DType, Unary
from engine.backends.cpu_acc.packing import PANEL_WIDTH
from engine.backends.cpu_acc.round_trips import ADD_ON_GRIDS
from engine.backends.cpu_acc.steps import RESIDUAL, SUM_GRIDS, Step, grid_input
from engine.ir.dtypes import BFLOAT16, FLOAT32, HALVES
from engine.ir.graph import DATA, Graph, Layer
from engine.ir.grids import Grid

_PRODUCTS = frozenset({"fully_connected", "conv", "depthwise_conv", "narrow_conv", "int8_conv"})
_RELU = Step("activation", (), {"function": Unary.Relu.value}, {"alpha": 0, "beta": 0})


@dataclass(frozen=True)
class Fused:
    step: Step
    host: Layer
    """The layer whose kernel runs."""
    last: Layer
    """The layer whose outputs the step writes."""


def fuse(
    layers: Sequence[Layer], steps: Mapping[str, Step], graph: Graph, sum_grids: Mapping[str, Sequence[Grid]]
) -> tuple[list[Fused], dict[str, Layer]]:
    """The steps that run, and for each absorbed layer its host."""
    hosts: dict[str, Layer] = {}
    by_last_layer: dict[str, Fused] = {}

    def joins(fused: Fused, reader: Layer, op: str) -> bool:
        is_free = reader.name in steps and reader.name not in hosts
        return is_free and steps[reader.name].op == op and reader.dtypes == set(fused.last.writes)

    def follower(fused: Fused, op: str) -> Layer | None:
        reader = graph.sole_reader(fused.last.outputs[0])
        return reader if reader and joins(fused, reader, op) else None

    def gate(fused: Fused) -> list[Layer]:
        """The two layers of x * f(x), as exporters write SiLU."""
        readers = graph.readers(result := fused.last.outputs[0])
        if len(readers) != 2 or graph.is_result(result):
            return []
        function, product = readers
        fits = joins(fused, function, "activation") and joins(fused, product, "mul")
        return readers if fits and graph.sole_reader(function.outputs[0]) is product else []

    def widener(fused: Fused) -> Layer | None:
        reader = graph.sole_reader(fused.last.outputs[0])
        widens = reader and reader.name in steps and reader.is_converter and reader.writes == (FLOAT32,)
        return reader if widens else None

    def narrower(fused: Fused) -> Layer | None:
        """Relu commutes with rounding, so a Conv that does no more can write bf16 and spare half the traffic."""
        step, reader = fused.step, graph.sole_reader(fused.last.outputs[0])
        only_clamps = (
            step.integers.get("function", Unary.Relu.value) == Unary.Relu.value
            and "gates" not in step.integers
        )
        fits = step.op == "conv" and only_clamps and fused.last.writes == (FLOAT32,)
        narrows = reader and reader.name in steps and reader.is_converter and reader.writes == (BFLOAT16,)
        return reader if fits and narrows else None

    def through_converter(fused: Fused) -> Fused:
        """A product in float32 can round its sums for a 16-bit Add or activation, and so take those in."""
        reader = graph.sole_reader(fused.last.outputs[0])
        is_wide = fused.step.op in ("fully_connected", "conv", "depthwise_conv") and fused.host.writes == (
            FLOAT32,
        )
        if not (is_wide and reader and reader.name in steps and reader.is_converter):
            return fused
        rounded = replace(fused, last=reader)
        add = follower(rounded, "add")
        if not (follower(rounded, "activation") or (add and add.inputs[0] != add.inputs[1])):
            return fused
        hosts[reader.name] = fused.host
        return rounded

    def with_add_on_grids(conv: Layer) -> Fused | None:
        """A model's own roundings around an Add, which an int8 Conv of whole panels can do in its registers."""
        step, add = steps[conv.name], follower(Fused(steps[conv.name], conv, conv), ADD_ON_GRIDS)
        if not add or step.op != "int8_conv" or add.inputs[0] == add.inputs[1]:
            return None
        if "group" in step.integers or step.listed("columns")[0] % PANEL_WIDTH:
            return None
        own = add.inputs.index(conv.outputs[0])
        residual, grids = add.inputs[1 - own], sum_grids[add.name]
        grid, maker = grids[1 - own], graph.producers.get(residual)
        if maker and maker.name in sum_grids and sum_grids[maker.name][-1] == grid:
            grid = Grid(0, 0, "")  # It is on that grid already.
        step = step.with_input(RESIDUAL, residual).with_input(
            SUM_GRIDS, grid_input(grids[own], grid, grids[2])
        )
        hosts[add.name] = conv
        return Fused(_activated(step, _RELU) if steps[add.name].numbers["floor"] == 0 else step, conv, add)

    for layer in reversed(layers):
        if steps[layer.name].op not in _PRODUCTS:
            continue
        if on_grids := with_add_on_grids(layer):
            by_last_layer[on_grids.last.name] = on_grids
            continue
        fused = through_converter(Fused(steps[layer.name], layer, layer))
        add = follower(fused, "add") if fused.step.op != "narrow_conv" else None  # Its rows are padded.
        if add and add.inputs[0] != add.inputs[1]:
            residual = next(name for name in add.inputs if name != fused.last.outputs[0])
            fused = Fused(fused.step.with_input(RESIDUAL, residual), layer, add)
            hosts[add.name] = layer
        if activation := follower(fused, "activation"):
            fused = Fused(_activated(fused.step, steps[activation.name]), layer, activation)
            hosts[activation.name] = layer
        elif gating := gate(fused):
            fused = Fused(_activated(fused.step, steps[gating[0].name], gates=1), layer, gating[1])
            hosts |= {part.name: layer for part in gating}
        # A residual that broadcasts is added after the kernel, and so before any widening.
        has_residual = any(fused.step.inputs[RESIDUAL : RESIDUAL + 1])
        if not has_residual and (converter := narrower(fused)):
            fused = Fused(fused.step, layer, converter)
            hosts[converter.name] = layer
        elif not has_residual and (converter := widener(fused)):
            integers = {**fused.step.integers, "widens_from": DType[fused.last.writes[0]].value}
            fused = Fused(replace(fused.step, integers=integers), layer, converter)
            hosts[converter.name] = layer
        by_last_layer[fused.last.name] = fused

    by_host = {fused.host.name: fused for fused in by_last_layer.values()}
    for layer in layers:
        narrows = layer.is_converter and layer.writes[0] in HALVES and layer.name not in hosts
        if not narrows or graph.is_result(narrow := layer.outputs[0]):
            continue
        readers = [by_host.get(reader.name) for reader in graph.readers(narrow)]
        takers = [fused for fused in readers if fused and fused.step.inputs[DATA] == narrow]
        used_otherwise = any(narrow in fused.step.inputs[1:] for fused in takers)
        if takers and len(takers) == len(readers) and not used_otherwise:
            hosts[layer.name] = takers[0].host
            for fused in takers:
                integers = {**fused.step.integers, "round_through": DType[layer.writes[0]].value}
                step = replace(
                    fused.step, inputs=[layer.inputs[0], *fused.step.inputs[1:]], integers=integers
                )
                by_last_layer[fused.last.name] = replace(fused, step=step)

    running = [
        by_last_layer.get(layer.name) or Fused(steps[layer.name], layer, layer)
        for layer in layers
        if layer.name in by_last_layer or not (layer.name in hosts or layer.name in by_host)
    ]
    return running, hosts


def _activated(product: Step, function: Step, **more: int) -> Step:
    return replace(
        product,
        integers={**product.integers, **function.integers, **more},
        numbers={**product.numbers, **function.numbers},
    )
