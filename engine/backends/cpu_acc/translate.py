"""Which layers CpuAcc takes, and the step that each becomes. One function answers both, so they cannot differ."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from engine.backends.base import snake_case
from engine.backends.cpu_acc import (
    control_flow,
    decoding,
    images,
    int8_conv,
    own_quantization,
    products,
    recurrent,
)
from engine.backends.cpu_acc._native import DType, Unary
from engine.backends.cpu_acc.steps import Refusal, Rule, Step, constant_input, filled, require
from engine.ir import dtypes, traits
from engine.ir.dtypes import FLOATS
from engine.ir.formats.blocks import TIED_TABLE
from engine.ir.formats.exact import INT4_WEIGHTS
from engine.ir.graph import Graph, Layer, Opaque

_INDICES = frozenset({"int64", "int32"})
_FORMAT_RULES = own_quantization.FORMAT_RULES | decoding.FORMAT_RULES
_ACTIVATION_DEFAULTS = {"HardSigmoid": (0.2, 0.5), "LeakyRelu": (0.01, 0.0)}


def translate(layer: Layer, graph: Graph) -> Step:
    if layer.is_converter:
        return Step("cast", layer.inputs, kernel="convert")
    if layer.kind not in RULES:
        raise Refusal(f"it has no {layer.kind} kernel")
    require(graph.opset >= 7, f"it does not run opset {graph.opset}")
    for dtype in sorted(layer.dtypes - ({INT4_WEIGHTS.dtype} if layer.weight_format else set())):
        require(dtype in DType.__members__, f"it has no {dtype} tensors")
    if layer.kind in traits.RECURRENT | traits.CONTROL_FLOW:
        require(any(layer.outputs), "every output is omitted")
    else:
        has_several = layer.kind in ("DynamicQuantizeLinear", "Split")
        require(has_several or not any(layer.outputs[1:]), f"its {layer.op} has one output only")
        require(layer.outputs[0] and (not has_several or all(layer.outputs)), "an output is omitted")
    for name, value in layer.attributes.items():
        is_read = not isinstance(value, Opaque) or (name == "activations" and layer.kind in traits.RECURRENT)
        require(is_read, f'its {layer.op} cannot take this "{name}"')
    return _FORMAT_RULES.get(layer.weight_format, RULES[layer.kind])(layer, graph)


def _direct(**defaults: int | None) -> Rule:
    """The native operator of the same name. It gets these attributes; one whose default is None only if given."""

    def rule(layer: Layer, graph: Graph) -> Step:
        given = {name: layer.attributes.get(name, default) for name, default in defaults.items()}
        op = snake_case(layer.op)
        return Step(op, layer.inputs, {name: value for name, value in given.items() if value is not None})

    return rule


def _only(allowed: frozenset[str], rule: Rule) -> Rule:
    def checked(layer: Layer, graph: Graph) -> Step:
        require(layer.reads[0] in allowed, f"it has no {layer.op} for {layer.reads[0]}")
        return rule(layer, graph)

    return checked


def _of_two(layer: Layer, graph: Graph) -> Step:
    require(len(layer.inputs) == 2, f"its {layer.op} takes exactly two inputs")
    return Step("add" if layer.op == "Sum" else layer.op.lower(), layer.inputs)


def _activation_step(layer: Layer, function: str, alpha: float, beta: float) -> Step:
    kernel = snake_case(function)
    return Step(
        "activation",
        layer.inputs[:1],
        {"function": Unary[function].value},
        {"alpha": alpha, "beta": beta},
        kernel,
    )


def _activation(layer: Layer, graph: Graph) -> Step:
    alpha, beta = _ACTIVATION_DEFAULTS.get(layer.op, (0.0, 0.0))
    function = "GeluTanh" if layer.attributes.get("approximate") == "tanh" else layer.op
    return _activation_step(
        layer, function, layer.attributes.get("alpha", alpha), layer.attributes.get("beta", beta)
    )


def _absolute(layer: Layer, graph: Graph) -> Step:
    return _activation(layer, graph) if layer.reads[0] in FLOATS else Step("abs", layer.inputs)


def _clip(layer: Layer, graph: Graph) -> Step:
    def bound(slot: int, attribute: str, default: float) -> float:
        if not layer.input(slot):
            return float(layer.attributes.get(attribute, default))
        value = constant_input(layer, graph, slot, "bounds")
        require(value.size == 1, "its Clip needs scalar bounds")
        return float(value.reshape(()))

    return _activation_step(layer, "Clip", bound(1, "min", -math.inf), bound(2, "max", math.inf))


def _constant_of_shape(layer: Layer, graph: Graph) -> Step:
    value = np.asarray(layer.attributes.get("value", 0.0))
    require(value.size == 1, "its ConstantOfShape needs a single value")
    return Step("constant_of_shape", [layer.inputs[0], filled(value, layer.writes[0])])


def _layer_normalization(layer: Layer, graph: Graph) -> Step:
    axis, rank = layer.attributes.get("axis", -1), graph.rank(layer.inputs[0])
    row_rank = -axis if axis < 0 else (rank or 0) - axis
    for name in filter(None, layer.inputs[1:]):
        own_rank = graph.rank(name)
        require(
            own_rank is not None and own_rank <= row_rank,
            "its LayerNormalization needs one scale for all rows",
        )
    inputs = [*layer.inputs[:2], layer.input(2) or filled(0, dtypes.FLOAT32)]
    return Step("layer_norm", inputs, {"axis": axis}, {"epsilon": layer.epsilon})


def _softmax(layer: Layer, graph: Graph) -> Step:
    flattens = graph.opset < 13
    step = _direct(axis=1 if flattens else -1)(layer, graph)
    return replace(step, integers={**step.integers, "flattens": int(flattens)})


def _conv(layer: Layer, graph: Graph) -> Step:
    return int8_conv.conv(layer, graph) if layer.weight_format else products.conv(layer, graph)


def _gather(layer: Layer, graph: Graph) -> Step:
    if head := decoding.tied_head(layer, graph):
        return decoding.lookup_in(translate(head, graph), layer)
    if layer.weight_format:
        require(layer.weight_format != TIED_TABLE.name, "its table is stored only in its head's panels")
        return Step("gather_int8", layer.inputs)
    return _direct(axis=0)(layer, graph)


def _gather_nd(layer: Layer, graph: Graph) -> Step:
    require(not layer.attributes.get("batch_dims"), "its GatherND has no batch dimensions")
    return Step("gather_nd", layer.inputs)


def _scatter_nd(layer: Layer, graph: Graph) -> Step:
    require(layer.attributes.get("reduction", "none") == "none", "its ScatterND has no reduction")
    return Step("scatter_nd", layer.inputs)


def _random_normal_like(layer: Layer, graph: Graph) -> Step:
    require("seed" not in layer.attributes, "it draws no numbers from a seed")
    require(layer.writes[0] in FLOATS, f"it draws no {layer.writes[0]} numbers")
    numbers = {"mean": layer.attributes.get("mean", 0.0), "scale": layer.attributes.get("scale", 1.0)}
    return Step("random_normal_like", layer.inputs, numbers=numbers)


def _cumulative_sum(layer: Layer, graph: Graph) -> Step:
    require(not any(layer.attributes.values()), "its CumSum is neither exclusive nor reversed")
    return Step("cum_sum", layer.inputs)


def _transpose(layer: Layer, graph: Graph) -> Step:
    order: Sequence[int] = layer.attributes.get("perm", ())
    require(sorted(order) == list(range(len(order))), f"{order} is not a permutation")
    return _direct(perm=None)(layer, graph)


def _each(names: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


_reduction = _direct(axes=None, keepdims=1, noop_with_empty_axes=0)

RULES: dict[str, Rule] = {
    **{kind: _only(FLOATS, rule) for kind, rule in products.RULES.items()},
    **control_flow.RULES,
    **decoding.RULES,
    **recurrent.RULES,
    **images.RULES,
    **own_quantization.RULES,
    "Conv": _only(FLOATS, _conv),
    # Elementwise.
    **_each("Add Div Max Min Mul Sub Sum", _of_two),
    **_each("And Equal Greater GreaterOrEqual Less LessOrEqual Not Or Xor Cast Where", _direct()),
    **_each("Ceil Cos Floor IsNaN Log Pow Sin Softplus", _only(FLOATS, _direct())),
    **_each(
        "Erf Exp Gelu HardSigmoid HardSwish LeakyRelu Neg Reciprocal Relu Sigmoid Sqrt Tanh",
        _only(FLOATS, _activation),
    ),
    "Abs": _only(FLOATS | _INDICES, _absolute),
    "PRelu": _only(FLOATS, _of_two),
    "Clip": _only(FLOATS, _clip),
    # Along axes.
    **_each("ReduceL2 ReduceMean", _only(FLOATS, _reduction)),
    **_each("LogSoftmax Softmax", _only(FLOATS, _softmax)),
    "CumSum": _only(FLOATS | _INDICES, _cumulative_sum),
    "LayerNormalization": _only(FLOATS, _layer_normalization),
    **_each("ReduceMax ReduceMin ReduceSum", _only(FLOATS | _INDICES, _reduction)),
    # Shapes, lookups and movement.
    **_each("Expand NonZero Range Size Tile", _direct()),
    **_each("Concat GatherElements", _direct(axis=0)),
    **_each("Squeeze Unsqueeze", _direct(axes=None)),
    "ConstantOfShape": _constant_of_shape,
    "Flatten": _direct(axis=1),
    "Gather": _gather,
    "GatherND": _gather_nd,
    "RandomNormalLike": _random_normal_like,
    "Reshape": _direct(allowzero=0),
    "ScatterND": _scatter_nd,
    "Shape": _direct(start=0, end=2**31),
    "Slice": _direct(starts=None, ends=None, axes=None),
    "Split": _direct(axis=0, split=None, num_outputs=None),
    "Transpose": _transpose,
    "Trilu": _direct(upper=1),
}
