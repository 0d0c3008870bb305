"""Which layers GpuAcc takes, and what planning must know of each. `kernels/` computes them."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from engine.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOATS, HALVES
from engine.ir.graph import ATTENTION, DATA, FULLY_CONNECTED, WEIGHTS, Graph, Layer, Opaque
from engine.ir.precision import reading_weights_as
from engine.ir.windows import Resampling, Window

_INDICES = frozenset({"int64", "int32"})
_NUMBERS = FLOATS | _INDICES | {"int8", "uint8"}
_ALL = _NUMBERS | {"bool"}

Limit = Callable[[Layer, Graph], str | None]


@dataclass(frozen=True)
class Operator:
    dtypes: frozenset[str] = _ALL
    """Of its first input."""
    sizes: tuple[int, ...] = ()
    """The inputs that the host must know. The kernel gets them as Python values."""
    scalars: tuple[int, ...] = ()
    """The inputs that the kernel gets as Python values if they are scalar constants."""
    limit: Limit = lambda layer, graph: None


def refusal(layer: Layer, graph: Graph, floats: Collection[str]) -> str | None:
    if lacking := sorted((layer.dtypes & FLOATS) - set(floats)):
        return f"this GPU has no {lacking[0]} arithmetic"
    if layer.is_converter:
        return None
    operator = OPERATORS.get(layer.kind)
    if operator is None:
        return f"it has no {layer.kind} kernel"
    if graph.opset < 7:
        return f"it does not run opset {graph.opset}"
    if lacking := sorted(layer.dtypes - _ALL):
        return f"it has no {lacking[0]} tensors"
    if layer.reads[0] not in operator.dtypes:
        return f"it has no {layer.op} for {layer.reads[0]}"
    if not all(layer.outputs) if layer.kind == "Split" else (any(layer.outputs[1:]) or not layer.outputs[0]):
        return f"its {layer.op} does not give these outputs"
    if any(isinstance(value, Opaque) for value in layer.attributes.values()):
        return f"its {layer.op} cannot take these attributes"
    return operator.limit(layer, graph)


def as_run(layer: Layer, floats: Collection[str]) -> Layer:
    if layer.weight_format:
        return _in_16_bits(layer, floats)
    half = layer.reads[DATA] if layer.kind == "Conv" else None
    if half not in HALVES or layer.writes[0] != FLOAT32:
        return layer
    rounded = replace(layer, reads=tuple(dtype and half for dtype in layer.reads), writes=(half,))
    return rounded.because(f"GpuAcc: cuDNN gives a {half} Conv a {half} bias and result")


def size_inputs(layer: Layer) -> list[str]:
    operator = OPERATORS.get(layer.kind)
    return [name for slot in (operator.sizes if operator else ()) if (name := layer.input(slot))]


def _in_16_bits(layer: Layer, floats: Collection[str]) -> Layer:
    """Float32 data becomes bfloat16 where the GPU has it: that is as precise as int8, and does not overflow."""
    data = layer.reads[DATA]
    half = data if data in HALVES else BFLOAT16 if BFLOAT16 in floats else FLOAT16
    narrowed = reading_weights_as(replace(layer, reads=(half, *layer.reads[WEIGHTS:])), half)
    return narrowed.because(
        f"GpuAcc: it has no kernel for {layer.weight_format} weights, so it runs this layer in {half}"
    )


def _conv(layer: Layer, graph: Graph) -> str | None:
    shape = graph.types[layer.inputs[WEIGHTS]].shape
    if shape is None or not 3 <= len(shape) <= 5 or 0 in shape:
        return f"its {layer.op} needs weights of one to three spatial dimensions"
    window = Window.of(layer.attributes, [size if isinstance(size, int) else 1 for size in shape[2:]])
    if layer.kind == "ConvTranspose" and ("output_shape" in layer.attributes or window.pads_itself):
        return "its ConvTranspose needs explicit padding"
    return window.refusal()


def _pool(layer: Layer, graph: Graph) -> str | None:
    window = Window.of(layer.attributes, layer.attributes["kernel_shape"])
    if len(window.kernel) > 2:
        return f"its {layer.op} has at most two spatial dimensions"
    if layer.kind == "AveragePool" and any(step > 1 for step in window.dilations):
        return "its AveragePool has no dilation"
    return window.refusal()


def _resize(layer: Layer, graph: Graph) -> str | None:
    return Resampling.of(layer.attributes).refusal(graph.opset)


def _without(*attributes: str) -> Limit:
    def limit(layer: Layer, graph: Graph) -> str | None:
        given = next((name for name in attributes if layer.attributes.get(name)), None)
        return given and f'its {layer.op} does not take "{given}"'

    return limit


def _alike(names: str, operator: Operator) -> dict[str, Operator]:
    return dict.fromkeys(names.split(), operator)


OPERATORS: dict[str, Operator] = {
    # Products and windows.
    **_alike(f"{FULLY_CONNECTED} {ATTENTION} MatMul GlobalAveragePool GlobalMaxPool", Operator(FLOATS)),
    **_alike("Conv ConvTranspose", Operator(FLOATS, limit=_conv)),
    **_alike("AveragePool MaxPool", Operator(FLOATS, limit=_pool)),
    # Elementwise.
    **_alike(
        "Abs Add Max Min Mul Neg Sub Sum Greater GreaterOrEqual Less LessOrEqual Div", Operator(_NUMBERS)
    ),
    **_alike("And Cast Equal Not Or Where Xor", Operator()),
    **_alike(
        "Ceil Cos Elu Erf Exp Floor Gelu HardSigmoid HardSwish IsNaN LeakyRelu Log Pow PRelu Reciprocal Relu "
        "Sigmoid Sin Softplus Sqrt Tanh",
        Operator(FLOATS),
    ),
    "Clip": Operator(FLOATS | _INDICES, scalars=(1, 2)),
    "Mod": Operator(_INDICES),
    # Along axes.
    **_alike("InstanceNormalization LayerNormalization LogSoftmax Softmax", Operator(FLOATS)),
    **_alike("ReduceL2 ReduceMean", Operator(FLOATS, sizes=(1,))),
    **_alike("ReduceMax ReduceMin ReduceSum", Operator(FLOATS | _INDICES, sizes=(1,))),
    "BatchNormalization": Operator(FLOATS, limit=_without("training_mode")),
    "CumSum": Operator(FLOATS | _INDICES, sizes=(1,), limit=_without("exclusive", "reverse")),
    # Shapes, lookups and movement.
    **_alike("Concat Flatten GatherElements Shape Size Transpose", Operator()),
    **_alike("Expand Reshape Split Squeeze Tile Trilu Unsqueeze", Operator(sizes=(1,))),
    "ConstantOfShape": Operator(sizes=(0,)),
    "Gather": Operator(scalars=(1,)),
    "GatherND": Operator(limit=_without("batch_dims")),
    "Pad": Operator(sizes=(1, 2, 3)),
    "Range": Operator(FLOATS | _INDICES, sizes=(0, 1, 2)),
    "Resize": Operator(FLOATS, sizes=(1, 2, 3), limit=_resize),
    "Slice": Operator(sizes=(1, 2, 3, 4)),
}
