"""The step of an int8 Conv, and the rule by which one writes the next one's bytes."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from engine.backends.cpu_acc import _native
from engine.backends.cpu_acc.fusion import Fused
from engine.backends.cpu_acc.kernels import choose_for_int8_filters
from engine.backends.cpu_acc.packing import PANEL_WIDTH, pack_filters
from engine.backends.cpu_acc.products import conv_settings
from engine.backends.cpu_acc.steps import MULTIPLIERS, Prepared, Step
from engine.ir.dtypes import Array
from engine.ir.graph import BIAS, DATA, SCALES, WEIGHTS, Graph, Layer

OP = "int8_conv"
_RANGE = ("low", "high", "least_span", "clips")


def conv(layer: Layer, graph: Graph) -> Step:
    weights, settings = conv_settings(layer, graph)
    groups = layer.attributes.get("group", 1)
    kernel = choose_for_int8_filters(weights, groups)

    def pack() -> Array:
        padding = [(0, -size % 4 if axis == 1 else 0) for axis, size in enumerate(weights.shape)]
        return pack_filters(np.pad(weights, padding), groups, kernel)

    filters = Prepared(f"bytes {kernel.number} {groups} of {layer.inputs[WEIGHTS]}", pack)
    low, high, least_span = map(float, graph.constants.get(layer.input(SCALES + 2), (0, 0, 0)))
    return Step(
        OP,
        [layer.inputs[DATA], filters, layer.input(BIAS), layer.input(SCALES), "", layer.input(SCALES + 1)],
        {**settings, "kernel": kernel.number} | ({"group": groups} if groups > 1 else {}),
        {"low": low, "high": high, "least_span": least_span, "clips": layer.attributes.get("clips", 0)},
        kernel="conv_int8",
        isa=kernel.isa,
    )


def hand_over_bytes(running: Sequence[Fused], graph: Graph) -> list[Fused]:
    """An int8 Conv quantizes its result for those that read it, and stores floats only if others need them."""
    steps = {fused.host.name: fused for fused in running}
    takers = defaultdict(list)
    for fused in running:
        data, *rest = fused.step.inputs or [""]
        if fused.step.op == OP and "round_through" not in fused.step.integers and data not in rest[:BIAS]:
            takers[data].append(fused.host.name)
    if not takers:
        return list(running)
    names = graph.tensor_names()

    def reading(name: str, data: str) -> Step:
        return replace(steps[name].step, inputs=[data, *steps[name].step.inputs[1:]])

    for name in [name for name, fused in steps.items() if fused.step.op == OP]:
        giver = steps[name]
        pool = _pool_after(giver, steps, graph)
        if not (readers := takers.get(result := (pool or giver).last.outputs[0])):
            continue
        first = steps[readers[0]].step
        # The giver's own kernel and columns stand for those of its readers.
        if (first.integers["channels"], _is_signed(first)) != (
            giver.step.integers["columns"],
            _is_signed(giver.step),
        ):
            continue
        alike = [reader for reader in readers if _coding(steps[reader].step) == _coding(first)]
        needs_floats = graph.is_result(result) or any(
            each.name not in alike for each in graph.readers(result)
        )
        # After a Relu, a MaxPool leaves the range of the pixels that it covers as it was.
        if pool and (needs_floats or not (giver.last.kind == "Relu" or first.numbers["clips"])):
            continue
        written = handed = names.fresh(f"{result}/bytes")
        if pool:
            written = names.fresh(handed)
            step = replace(reading(pool.host.name, written), op="byte_max_pool")
            steps[pool.host.name] = replace(pool, step=step, last=replace(pool.last, outputs=(handed,)))
        steps |= {reader: replace(steps[reader], step=reading(reader, handed)) for reader in alike}
        step = replace(
            giver.step.with_input(MULTIPLIERS + 1, first.inputs[MULTIPLIERS]),
            numbers={**giver.step.numbers, **{f"next_{key}": first.numbers[key] for key in _RANGE}},
        )
        outputs = (result, written) if needs_floats else (written,)
        steps[name] = replace(giver, step=step, last=replace(giver.last, outputs=outputs))
    return list(steps.values())


def _pool_after(giver: Fused, steps: Mapping[str, Fused], graph: Graph) -> Fused | None:
    """A MaxPool that can take bytes."""
    reader = graph.sole_reader(giver.last.outputs[0])
    pool = steps.get(reader.name) if reader else None
    if not pool or pool.step.op != "max_pool" or set(pool.host.attributes.get("dilations", ())) - {1}:
        return None
    is_whole = isinstance(columns := giver.step.integers["columns"], int) and columns % PANEL_WIDTH == 0
    return pool if is_whole and _kernel_of(giver.step).rows.name == "uint8" else None


def _kernel_of(step: Step) -> _native.ProductKernel:
    return next(each for each in _native.product_kernels() if each.number == step.integers["kernel"])


def _is_signed(step: Step) -> bool:
    return _kernel_of(step).rows.name == "int8"


def _coding(step: Step) -> tuple[object, ...]:
    return _is_signed(step), step.inputs[MULTIPLIERS], *(step.numbers[key] for key in _RANGE)
