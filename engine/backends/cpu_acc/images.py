"""Steps for the layers of a CNN that multiply no matrices: resampling, padding and per-channel normalisation."""

import numpy as np

from engine.backends.cpu_acc.steps import Refusal, Rule, Step, constant_input, filled, require
from engine.ir.dtypes import FLOATS
from engine.ir.graph import Graph, Layer
from engine.ir.windows import RESIZE_COORDINATES, RESIZE_ROUNDINGS, Resampling

_LARGEST_BLOCK = 2**15


def _resize(layer: Layer, graph: Graph) -> Step:
    how = Resampling.of(layer.attributes)
    if refusal := how.refusal(graph.opset):
        raise Refusal(refusal)
    require(
        how.mode == "nearest" or layer.reads[0] in FLOATS, f"it has no linear Resize for {layer.reads[0]}"
    )
    require("axes" not in layer.attributes, "its Resize takes no axes")
    # Exporters fill the slot that they do not use with an empty tensor.
    targets = [name for name in layer.inputs[2:] if name and graph.types[name].shape != (0,)]
    require(len(targets) == 1, "its Resize needs either scales or sizes")
    integers = {  # The enums in resize.cpp have the same order.
        "coordinates": RESIZE_COORDINATES.index(how.coordinates),
        "rounding": RESIZE_ROUNDINGS.index(how.rounding),
    }
    return Step(f"resize_{how.mode}", [layer.inputs[0], *targets], integers)


def _pad(layer: Layer, graph: Graph) -> Step:
    mode = layer.attributes.get("mode", "constant")
    require(mode in ("constant", "edge", "reflect"), f"its Pad has no {mode} mode")
    require(not layer.input(3), "its Pad takes no axes")
    fixed = {"pads": layer.attributes["pads"]} if "pads" in layer.attributes else {}
    if mode != "constant":
        settings = {**fixed, "reflects": int(mode == "reflect")}
        return Step("pad_from_edges", [layer.inputs[0], "", layer.input(1)], settings, kernel="pad")
    value = (
        constant_input(layer, graph, 2, "values")
        if layer.input(2)
        else np.asarray(layer.attributes.get("value", 0))
    )
    require(value.size == 1, "its Pad needs a single value")
    return Step("pad", [layer.inputs[0], filled(value, layer.writes[0]), layer.input(1)], fixed)


def _depth_to_space(layer: Layer, graph: Graph) -> Step:
    side, mode = layer.attributes.get("blocksize", 0), layer.attributes.get("mode", "DCR")
    require(0 < side < _LARGEST_BLOCK and mode in ("DCR", "CRD"), "its blocks are malformed")
    return Step("depth_to_space", layer.inputs, {"blocksize": side, "channels_first": int(mode == "CRD")})


def _normalization(layer: Layer, graph: Graph) -> Step:
    require(layer.dtypes <= FLOATS, f"it has no {layer.op} for {layer.reads[0]}")
    require(not layer.attributes.get("training_mode"), f"its {layer.op} does not train")
    require(layer.attributes.get("spatial", 1), f"its {layer.op} has one mean for each channel")
    require((graph.rank(layer.inputs[0]) or 0) > 1, f"its {layer.op} needs a known axis of channels")
    op = "batch_normalization" if layer.op == "BatchNormalization" else "instance_normalization"
    return Step(op, layer.inputs, numbers={"epsilon": layer.epsilon})


def _global_max_pool(layer: Layer, graph: Graph) -> Step:
    rank = graph.rank(layer.inputs[0]) or 0
    require(rank > 2 and layer.reads[0] in FLOATS, "its GlobalMaxPool needs a float image of known rank")
    return Step("reduce_max", layer.inputs, {"axes": range(2, rank), "keepdims": 1})


RULES: dict[str, Rule] = {
    "BatchNormalization": _normalization,
    "DepthToSpace": _depth_to_space,
    "GlobalMaxPool": _global_max_pool,
    "InstanceNormalization": _normalization,
    "Pad": _pad,
    "Resize": _resize,
}
