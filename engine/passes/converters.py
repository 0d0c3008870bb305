"""Makes a graph well typed: each tensor reaches each reader in the dtype that the reader asked for.

A tensor exists once in each dtype that is asked of it. So readers share a converter, no converter undoes
another, and every form of a constant is made from the model's own values.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

import xxhash

from engine.ir import dtypes
from engine.ir.dtypes import FLOAT32, SHORT_NAMES, Array
from engine.ir.graph import OWN_DOMAIN, Graph, Layer, TensorType
from engine.ir.precision import (
    quantized_format,
    scales_slot,
    stored_format,
    weight_parts,
    weight_slot,
    weights_key,
)
from engine.passes.patterns import Rewriter

ConstantCache = dict[Hashable, list[tuple[str, Array]]]
"""The arrays of each form of a constant, by name, kept across the trials of one build."""


def insert_converters(graph: Graph, cache: ConstantCache) -> Graph:
    """The new converters have no backend yet."""
    return _Typer(graph, cache).run().map_bodies(lambda body: insert_converters(body, cache))


class _Typer(Rewriter):
    def __init__(self, graph: Graph, cache: ConstantCache) -> None:
        super().__init__(graph)
        self._cache = cache
        forms = (
            () if graph.namespace else cache.values()
        )  # In a body, the outer graph has reserved their names.
        for name, array in dict(entry for arrays in forms for entry in arrays).items():
            self.constant(name, array)
        self._layers: list[Layer] = []
        self._written_as: dict[str, str] = {}
        self._converted: dict[tuple[str, str], str] = {}

    def run(self) -> Graph:
        for layer in self.graph.layers:
            self._add(self._with_weights(layer))
        results = tuple(self._in_dtype(name, self.graph.dtype(name)) for name in self.graph.results)
        return replace(self.finish(self._layers), results=results).pruned()

    def _add(self, layer: Layer) -> None:
        inputs = tuple(map(self._in_dtype, layer.inputs, layer.reads))
        if layer.kind == "Cast" and layer.reads == layer.writes:
            self._written_as[layer.outputs[0]] = inputs[0]
            return
        for name, dtype in zip(layer.outputs, layer.writes, strict=True):
            if name and dtype != self.graph.dtype(name):
                self._written_as[name] = self._variant(name, dtype)
        outputs = tuple(self._written_as.get(name, name) for name in layer.outputs)
        self._layers.append(replace(layer, inputs=inputs, outputs=outputs))

    def _variant(self, tensor: str, dtype: str) -> str:
        return self.tensor(f"{tensor}_{SHORT_NAMES[dtype]}", TensorType(dtype, self.types[tensor].shape))

    def _in_dtype(self, tensor: str, dtype: str) -> str:
        source = self._written_as.get(tensor, tensor)
        if not tensor or (own := self.types[source].dtype) == dtype:
            return source
        if source in self.constants:
            return self._form(
                (source, dtype), source, lambda: [dtypes.convert(self.constants[source], dtype)]
            )[0]
        if (source, dtype) not in self._converted:
            result = tensor if dtype == self.graph.dtype(tensor) else self._variant(tensor, dtype)
            self._converted[source, dtype] = result
            op = f"Convert{SHORT_NAMES[own].title()}To{SHORT_NAMES[dtype].title()}"
            name = self.layer_names.fresh(f"{tensor}/{op}")
            wide = (FLOAT32,)
            self._layers.append(
                Layer(
                    name,
                    op,
                    (source,),
                    (result,),
                    domain=OWN_DOMAIN,
                    reads=(own,),
                    writes=(dtype,),
                    wide_reads=wide,
                    wide_writes=wide,
                )
            )
        return self._converted[source, dtype]

    def _form(self, key: Hashable, constant: str, make: Callable[[], Sequence[Array]]) -> list[str]:
        """The names of the arrays that hold another form of a constant."""
        if key not in self._cache:
            first, *scales = make()
            dtype = dtypes.dtype_name(first.dtype)
            name = self.constant(f"{constant}_{SHORT_NAMES.get(dtype, dtype)}", first)
            self._cache[key] = [(name, first), *(self._scales(constant, array) for array in scales)]
        for name, array in self._cache[key]:  # Another body may have made them.
            self.constants[name] = array
            self.types[name] = TensorType(dtypes.dtype_name(array.dtype), array.shape)
        return [name for name, _ in self._cache[key]]

    def _scales(self, constant: str, array: Array) -> tuple[str, Array]:
        """Equal ones are one constant, by which a backend can tell that layers quantize their input alike."""
        key = (array.dtype, array.shape, xxhash.xxh3_128_digest(array.tobytes()))
        if key not in self._cache:
            self._cache[key] = [(self.constant(f"{constant}_scales", array), array)]
        return self._cache[key][0]

    def _with_weights(self, layer: Layer) -> Layer:
        """Decodes weights that are stored in another format than they are read in, and encodes the reverse."""
        stored, wanted = stored_format(layer), quantized_format(layer)
        if stored is wanted:
            return layer
        attributes = {name: value for name, value in layer.attributes.items() if name != "format"}
        attributes |= {"format": wanted.name} if wanted else {}
        if stored and wanted and stored.name in wanted.adopts:
            return replace(layer, attributes=attributes)
        parts = weight_parts(layer, layer.inputs)

        def make() -> Sequence[Array]:
            if wanted and layer.encoded:
                return layer.encoded
            arrays = [self.constants[name] for name in parts]
            weights = stored.decode(arrays, layer.attributes) if stored else arrays[0]
            return wanted.encode(weights, layer.attributes) if wanted else [weights]

        weights, *scales = self._form((weights_key(layer), bool(layer.encoded)), parts[0], make)
        slot, count = weight_slot(layer), scales_slot(layer)

        def with_scales(values: tuple[str, ...], added: Sequence[str]) -> tuple[str, ...]:
            return (*(*values, "")[:count], *added)

        return replace(
            layer,
            inputs=with_scales((*layer.inputs[:slot], weights, *layer.inputs[slot + 1 :]), scales),
            reads=with_scales(layer.reads, [self.types[name].dtype for name in scales]),
            wide_reads=with_scales(layer.wide_reads, [FLOAT32] * len(scales)),
            attributes=attributes,
            encoded=(),
        )
