"""LiteRT keeps a recurrent operator's state from call to call. A server cannot, so its callers carry it."""

from dataclasses import replace

import numpy as np

from engine.importers.tflite.contents import Tensor
from engine.importers.tflite.graph import Graph
from engine.importers.tflite.sizes import Size, join
from engine.importers.tflite.values import FLOAT32, Unsupported, Value, constant


class States:
    def __init__(self, main: Graph, *, exposes: bool) -> None:
        """Unless it `exposes` them, every run starts from zeros."""
        self._main, self._exposes = main, exposes
        self.inputs: dict[Tensor, Value] = {}
        self.required: set[Tensor] = set()
        self.latest: dict[Tensor, Value] = {}
        self.were_needed = False

    def read(self, graph: Graph, tensor: Tensor | None, batch: Size, width: int, *, streams: bool) -> Value:
        """In float32. An operator that `streams` takes one step a call, so zeros would be a wrong default."""
        self.were_needed = True
        state = constant(np.zeros((1, width), np.float32))
        if self._exposes and graph is self._main and tensor and tensor.is_variable:
            if tensor not in self.inputs:
                self.inputs[tensor] = graph.new_input(FLOAT32, (None, width), graph.names.unique(tensor.name))
            self.required |= {tensor} if streams else set()
            state = self.latest.get(tensor, self.inputs[tensor])
        elif self._exposes and streams:
            raise Unsupported(
                "that takes one step a call inside a called subgraph, where its state would be lost"
            )
        shape = (batch if isinstance(batch, int) else None, width)
        return replace(graph.emit("Expand", state, join(graph, [batch, width]), shape=shape), shape=shape)

    def write(self, graph: Graph, tensor: Tensor | None, value: Value) -> None:
        if tensor in self.inputs and graph is self._main:
            self.latest[tensor] = value
