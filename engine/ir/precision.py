"""The dtypes and the weight format in which a layer runs, and the float32 form that it can fall back to."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from engine.ir import traits
from engine.ir.dtypes import FLOAT32, HALVES, is_tensor
from engine.ir.formats import HALF_FORMATS, HYBRID_INT8, QUANTIZED_FORMATS, QuantizedFormat, WeightFormat
from engine.ir.formats.exact import OWN_SCHEME
from engine.ir.graph import FULLY_CONNECTED, SCALES, WEIGHTS, Graph, Layer

Scope = Literal["network", "matmul", "weights"]


@dataclass(frozen=True)
class Lowering:
    """What is asked of the lowering pass. The default asks nothing."""

    half: str | None = None
    scope: Scope | None = None
    """What `half` reaches."""
    quantized: QuantizedFormat | None = None
    guard: bool = True
    attention: str = ""
    """The `product_dtype` of Attention layers."""

    def format_for(self, layer: Layer) -> QuantizedFormat | None:
        family = (self.quantized, *self.quantized.companions) if self.quantized else ()
        return next((each for each in family if each.kind == layer.kind), None)

    @property
    def formats(self) -> list[WeightFormat]:
        return [each for each in (self.quantized, HALF_FORMATS.get(self.half or "")) if each]


def quantized_format(layer: Layer) -> QuantizedFormat | None:
    return QUANTIZED_FORMATS.get(layer.weight_format)


def stored_format(layer: Layer) -> QuantizedFormat | None:
    """The format of the arrays that it has as inputs. Until converters are inserted it may read another."""
    form = QUANTIZED_FORMATS.get(str(layer.attributes.get("format")))
    return form if form and form.kind == layer.kind else None


def model_rounds_rows(layer: Layer) -> bool:
    """Whether the model rounds its data as the hybrid kernel does, which a float32 product would leave out."""
    return "asymmetric_inputs" in layer.metadata and stored_format(layer) is HYBRID_INT8


def came_quantized(layer: Layer) -> bool:
    """Whether it multiplies the model's own integers by data that the model rounds. No other form is truer."""
    is_hybrid = quantized_format(layer) is HYBRID_INT8
    return layer.weight_format in OWN_SCHEME or (is_hybrid and model_rounds_rows(layer))


def narrow_formats(layer: Layer) -> list[WeightFormat]:
    halves = [HALF_FORMATS[dtype] for dtype in sorted(layer.dtypes & HALVES)]
    return [*halves, *filter(None, [quantized_format(layer)])]


def weight_slot(layer: Layer) -> int:
    return 0 if layer.kind == "Gather" else WEIGHTS


def scales_slot(layer: Layer) -> int:
    """Where the further parts of quantized weights start: after the operator's own inputs."""
    return 2 if layer.kind == "Gather" else SCALES


def weight_parts(layer: Layer, inputs: Sequence[Any]) -> list[Any]:
    """Of a quantized layer's inputs, those that its format made."""
    return [inputs[weight_slot(layer)], *inputs[scales_slot(layer) :]]


def weights_key(layer: Layer) -> Hashable:
    """Layers for which it is equal read one array of weights."""
    axes = (layer.attributes.get(name) for name in ("transposed", "group"))
    return (*weight_parts(layer, layer.inputs), layer.weight_format, *axes)


def reading_weights_as(layer: Layer, form: QuantizedFormat | str) -> Layer:
    """A layer that reads its weights in a quantized format, or in a float dtype."""
    dtype, name = (form, "") if isinstance(form, str) else (form.dtype, form.name)
    slot = weight_slot(layer)
    return replace(layer, reads=(*layer.reads[:slot], dtype, *layer.reads[slot + 1 :]), weight_format=name)


def is_lowered(layer: Layer) -> bool:
    return bool(layer.product_dtype) or (layer.reads, layer.writes) != (layer.wide_reads, layer.wide_writes)


def in_float32(layer: Layer) -> Layer:
    return replace(
        layer,
        reads=layer.wide_reads,
        writes=layer.wide_writes,
        weight_format="",
        encoded=(),
        product_dtype="",
    )


def as_declared(layer: Layer, graph: Graph) -> Layer:
    """The layer, reading and writing each tensor in the dtype that the model gave it."""
    reads, writes = tuple(map(graph.dtype, layer.inputs)), tuple(map(graph.dtype, layer.outputs))
    wide_reads, wide_writes, stored = reads, writes, ""
    if not _has_fixed_dtypes(layer, graph):
        wide_reads, wide_writes = _widened(reads), _widened(writes)
    if layer.kind == FULLY_CONNECTED or stored_format(layer):
        slot, stored = weight_slot(layer), layer.attributes.get("format", "")
        wide_reads = (*wide_reads[:slot], FLOAT32, *wide_reads[slot + 1 :])
    return replace(
        layer,
        reads=reads,
        writes=writes,
        wide_reads=wide_reads,
        wide_writes=wide_writes,
        weight_format=stored,
    )


def _has_fixed_dtypes(layer: Layer, graph: Graph) -> bool:
    """Whether the operator can only be evaluated in the dtypes that the model gave it."""
    tensors = (tensor for tensor in layer.inputs + layer.outputs if tensor)
    return (
        layer.kind in traits.DTYPE_BOUND
        or layer.has_subgraph
        or not all(is_tensor(graph.dtype(tensor)) for tensor in tensors)
    )


def _widened(dtypes: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(FLOAT32 if dtype in HALVES else dtype for dtype in dtypes)
