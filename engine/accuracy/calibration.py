"""Runs the samples in float32, and lets each weight format fit its weights to what they multiply."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from engine.accuracy.padding import attention_masks, padded_tokens
from engine.control import Run
from engine.errors import InvalidInput, TooLarge
from engine.ir import dtypes, traits
from engine.ir.dtypes import FLOAT32, Array
from engine.ir.formats import QUANTIZED_FORMATS
from engine.ir.formats.base import Calibrator
from engine.ir.graph import DATA, FULLY_CONNECTED, WEIGHTS, Graph, Layer, Names, TensorType
from engine.ir.precision import in_float32, weights_key
from engine.passes.patterns import Rewriter
from engine.runtime.compiler import Compiler

Feed = Mapping[str, Any]


@dataclass(frozen=True)
class _Group:
    """Layers that share an input or their weights, and so one calibration."""

    layers: Sequence[Layer]
    weights: Sequence[Hashable]
    calibrator: Calibrator


def needs_calibration(lowered: Graph) -> bool:
    return any(_group(layers, lowered) for layers in _sharing(lowered))


def calibrate(lowered: Graph, feeds: Sequence[Feed], compiler: Compiler) -> tuple[Graph, list[str]]:
    """The graph with `encoded` on every layer that could be calibrated, and a warning about the rest."""
    groups = [group for layers in _sharing(lowered) if (group := _group(layers, lowered))]
    if not groups:
        return lowered, []
    if not feeds:
        dtype = QUANTIZED_FORMATS[groups[0].layers[0].weight_format].dtype
        return lowered, [
            f"{dtype} is uncalibrated, since there are no samples. Upload some for a smaller error."
        ]
    encoded, missed = dict[str, tuple[Array, ...]](), list[str]()
    # BLAS's own threads spin between its many small products, which costs several times the work on a busy server.
    with threadpool_limits(1, "blas"), ThreadPoolExecutor(compiler.threads) as pool:
        with np.errstate(all="ignore"):
            _show_samples(lowered, groups, feeds, compiler)
        # Each is let go once it is done, since what it gathered is large.
        for names, found in pool.map(_encode, (groups.pop() for _ in range(len(groups)))):
            encoded |= found
            missed += [] if found else names
    calibrated = lowered.map_layers(lambda layer, _: replace(layer, encoded=encoded.get(layer.name, ())))
    return calibrated, [_explain(missed)] if missed else []


def _encode(group: _Group) -> tuple[list[str], dict[str, tuple[Array, ...]]]:
    """Its layers' names, and each one's parts if the samples were of use."""
    with np.errstate(all="ignore"):
        found = group.calibrator.encode()
    parts = dict(zip(group.weights, found, strict=True)) if found else {}
    encoded = {layer.name: tuple(parts[weights_key(layer)]) for layer in group.layers if parts}
    return [layer.name for layer in group.layers], encoded


def _sharing(graph: Graph) -> list[list[Layer]]:
    leaders: dict[Hashable, Hashable] = {}

    def leader(key: Hashable) -> Hashable:
        while leaders.setdefault(key, key) != key:
            leaders[key] = key = leaders[leaders[key]]
        return key

    # Weights that arrive quantized would only be rounded twice.
    layers = [
        layer
        for layer in graph.all_layers
        if layer.weight_format and layer.kind in traits.WEIGHTED and not layer.attributes.get("format")
    ]
    for layer in layers:
        leaders[leader(weights_key(layer))] = leader((layer.inputs[DATA], layer.weight_format))
    sets = defaultdict(list)
    for layer in layers:
        sets[leader(weights_key(layer))].append(layer)
    return list(sets.values())


def _group(layers: Sequence[Layer], graph: Graph) -> _Group | None:
    distinct = {weights_key(layer): layer for layer in layers}
    weights = [
        (dtypes.convert(graph.all_constants[layer.inputs[WEIGHTS]], FLOAT32), layer.attributes)
        for layer in distinct.values()
    ]
    calibrator = QUANTIZED_FORMATS[layers[0].weight_format].calibrator(weights)
    return _Group(layers, list(distinct), calibrator) if calibrator else None


def _show_samples(graph: Graph, groups: Sequence[_Group], feeds: Sequence[Feed], compiler: Compiler) -> None:
    probed, probes = _with_probes(graph.map_layers(lambda layer, _: in_float32(layer)), groups)
    # A light body would otherwise go to a backend whole, and show nothing of its inside.
    plan = compiler.varied({}, may_move=False).build(probed).plan
    masks, padding = attention_masks(graph), list[Array]()

    def observe(layer: str, ms: float, tensors: Mapping[str, Any]) -> None:
        if group := probes.get(layer):
            [data] = tensors.values()
            is_rows = group.layers[0].kind == FULLY_CONNECTED
            group.calibrator.see(_without_padding(data, padding) if is_rows else data)

    for feed in feeds:
        found = (padded_tokens(mask.info, feed[mask.info.name]) for mask in masks)
        padding[:] = [padded for padded in found if padded is not None]
        try:
            plan.run(feed, Run(observer=observe))
        except (InvalidInput, TooLarge):
            return  # The guard meets the same fault, and deals with it.


def _with_probes(graph: Graph, groups: Sequence[_Group]) -> tuple[Graph, dict[str, _Group]]:
    """Copies each group's inputs to float32 by layers of their own, since a run shows only what layers write."""
    group_of = {layer.name: group for group in groups for layer in group.layers}
    names, probes = Names(layer.name for layer in graph.all_layers), dict[str, _Group]()

    def probed(body: Graph) -> Graph:
        rewriter, layers, copies = Rewriter(body), list[Layer](), dict[tuple[str, int], str]()
        for layer in body.layers:
            if not (group := group_of.get(layer.name)):
                layers.append(layer)
                continue
            data, wide = layer.inputs[DATA], (FLOAT32,)
            if (data, id(group)) not in copies:
                name = names.fresh(f"{layer.name}/probe")
                copy = copies[data, id(group)] = rewriter.tensor(
                    name, TensorType(FLOAT32, body.types[data].shape)
                )
                # Every backend has a Concat, and no pass removes it.
                probe = Layer(
                    name, "Concat", (data,), (copy,), {"axis": 0}, wide_reads=wide, wide_writes=wide
                )
                layers.append(in_float32(probe))
                probes[name] = group
            layers.append(replace(layer, inputs=(copies[data, id(group)], *layer.inputs[1:])))
        return rewriter.finish(layers).map_bodies(probed)

    return probed(graph), probes


def _without_padding(data: Array, padding: Sequence[Array]) -> Array:
    fitting = [padded for padded in padding if data.shape[:-1] in (padded.shape, (padded.size,))]
    return data.reshape(-1, data.shape[-1])[~fitting[0].ravel()] if len(fitting) == 1 else data


def _explain(missed: Sequence[str]) -> str:
    others = f" and {len(missed) - 1} more" if len(missed) > 1 else ""
    return (
        f'int8 is uncalibrated in layer "{missed[-1]}"{others}, since no sample gives it a finite '
        "value other than zero. Upload samples that reach it."
    )
