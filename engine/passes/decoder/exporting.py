"""A decoder's step as published files are: the cache is inputs and outputs, read by ONNX Runtime's attention."""

from dataclasses import replace
from typing import Any

import numpy as np

from engine.description import TensorInfo
from engine.ir import step
from engine.ir.dtypes import FLOAT32
from engine.ir.graph import Graph, Layer, TensorType
from engine.ir.operators.cached_attention import CACHED_ATTENTION, KEY
from engine.ir.precision import as_declared
from engine.onnx_io.protos import code_of_dtype
from engine.passes.patterns import Rewriter

_RUNTIME = "com.microsoft"


def with_cache_ports(graph: Graph) -> Graph:
    return _Exporter(graph).run()


class _Exporter(Rewriter):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self._layers: list[Layer] = []
        self._inputs, self._outputs = [step.INPUTS[0]], list(graph.outputs)

    def run(self) -> Graph:
        mask = self._port(self._inputs, "attention_mask", "int64", ["batch", "total"])
        positions = self._port(self._inputs, "position_ids", "int64", ["batch", "sequence"])
        rows, int32 = self._add("Shape", "int64", step.IDS), code_of_dtype("int32")
        self._add("Reshape", "int64", positions, [-1], output=step.POSITIONS)
        every = self._add("Range", "int64", 0, self._add("Size", "int64", step.IDS), 1)
        self._add("Reshape", "int64", every, rows, output=step.WANTED)
        last = self._add("Sub", "int64", self._add("ReduceSum", "int64", mask, [1], keepdims=0), 1)
        total = self._add("Gather", "int64", self._add("Shape", "int64", mask), 1)
        lengths = [self._add("Cast", "int32", each, to=int32) for each in (last, total)]
        shape = self._add("Concat", "int64", rows, [-1], axis=0)
        for layer in self.graph.layers:
            if layer.kind == CACHED_ATTENTION:
                self._attend(layer, shape, lengths)
            else:
                self._layers.append(layer)
        return replace(
            self.finish(self._layers),
            inputs=tuple(self._inputs),
            outputs=tuple(self._outputs),
            results=(*self.graph.results, *(info.name for info in self._outputs[1:])),
            opsets={**self.graph.opsets, _RUNTIME: 1},
        ).pruned()

    def _attend(self, layer: Layer, shape: str, lengths: list[str]) -> None:
        settings, number = layer.attributes, len(self._outputs) // 2
        heads, groups = (
            (self.types[name].shape or ())[-1] // settings["depth"] for name in layer.inputs[: KEY + 1]
        )
        pasts, presents = (
            [
                self._port(
                    ports, f"{when}.{number}.{part}", FLOAT32, ["batch", groups, length, settings["depth"]]
                )
                for part in ("key", "value")
            ]
            for ports, when, length in (
                (self._inputs, "past_key_values", "past"),
                (self._outputs, "present", "total"),
            )
        )
        operands = [self._add("Reshape", FLOAT32, name, shape) for name in layer.inputs[:3]]
        window = settings["window"] or -1
        sizes = {
            "num_heads": heads,
            "kv_num_heads": groups,
            "local_window_size": window,
            "scale": settings["scale"],
        }
        mixed = self.tensor(f"{layer.name}/mixed", TensorType(FLOAT32))
        inputs = (*operands, *pasts, *lengths)
        self._append(Layer(layer.name, "GroupQueryAttention", inputs, (mixed, *presents), sizes, _RUNTIME))
        self._add("Reshape", FLOAT32, mixed, [-1, heads * settings["depth"]], output=layer.outputs[0])

    def _port(self, ports: list[TensorInfo], name: str, dtype: str, shape: list[Any]) -> str:
        ports.append(TensorInfo(name=name, dtype=dtype, shape=shape))
        self.types[name] = TensorType(dtype, tuple(shape))
        return name

    def _add(self, op: str, dtype: str, *inputs: object, output: str = "", **attributes: Any) -> str:
        name = self.layer_names.fresh(f"cache/{op}")
        given = (
            each if isinstance(each, str) else self.constant(f"{name}/constant", np.array(each))
            for each in inputs
        )
        output = output or self.tensor(f"{name}_output", TensorType(dtype))
        self._append(Layer(name, op, tuple(given), (output,), attributes))
        return output

    def _append(self, layer: Layer) -> None:
        self._layers.append(as_declared(layer, replace(self.graph, layers=(), types=self.types)))
