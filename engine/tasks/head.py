"""Adds the layers that turn a model's outputs into one answer for each text or image.

A text is never padded, so these layers need no mask.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from engine.description import TensorInfo
from engine.encoding.encoder import Input
from engine.encoding.folder import Dense, Mode, Normalize, Pooling, Step
from engine.errors import InvalidModel
from engine.ir.dtypes import FLOAT32, Array
from engine.ir.graph import Graph, Layer, TensorType
from engine.onnx_io.inference import infer_outputs
from engine.onnx_io.protos import code_of_dtype
from engine.passes.patterns import Rewriter

_TOKEN_AXIS = 1
_SHORTEST_NORM = 1e-12  # As in torch.nn.functional.normalize.
_ACTIVATIONS = {"Tanh": "Tanh", "ReLU": "Relu", "Sigmoid": "Sigmoid"}
# The opset from which each operator takes its axes as an input.
_AXES_AS_INPUT = {"ReduceSum": 13, "Unsqueeze": 13, "ReduceL2": 18, "ReduceMax": 18, "ReduceMean": 18}


class Head(Rewriter):
    """Each method takes a tensor's name, adds layers, and gives the name of their result."""

    def __init__(self, source: Graph) -> None:
        super().__init__(source)
        self.inputs: list[Input] = []
        self.kept_in_float32: dict[str, str] = {}
        self._layers: list[Layer] = []
        self._own = source.layers

    def widened(self, tensor: str) -> str:
        if self.types[tensor].dtype == FLOAT32:
            return tensor
        return self.add("widen", "Cast", tensor, to=code_of_dtype(FLOAT32))

    def after(self, tensor: str, steps: Sequence[Step]) -> str:
        for step in steps:
            match step:
                case Pooling():
                    parts = [self._pooled(tensor, mode, step.include_prompt) for mode in step.modes]
                    tensor = self.add("pooling", "Concat", *parts, axis=1) if len(parts) > 1 else parts[0]
                case Dense():
                    tensor = self._dense(tensor, step)
                case Normalize():
                    norm = self.along("normalize", "ReduceL2", tensor, 1, keepdims=1)
                    floored = self.add("normalize", "Max", norm, np.array(_SHORTEST_NORM, np.float32))
                    tensor = self.add("normalize", "Div", tensor, floored)
        return tensor

    def scores(self, logits: str, function: str) -> str:
        result = self.add("scores", function, logits, **({"axis": -1} if function == "Softmax" else {}))
        self.kept_in_float32[self._layers[-1].name] = "16 bits would make scores near 0 or 1 equal"
        return result

    def first_numbers(self, vectors: str, count: int) -> str:
        return self.add("truncate", "Gather", vectors, np.arange(count), axis=1)

    def normalize_pixels(self, pixels: TensorInfo) -> None:
        """Puts layers ahead of the model, which multiply and shift its input by two added ones."""
        for content in ("scales", "shifts"):
            name = self.tensor(f"preprocess/{content}", TensorType(FLOAT32, (None, 3, 1, 1)))
            self.inputs.append(Input(name, FLOAT32, content, is_added=True))
        scales, shifts = (wanted.name for wanted in self.inputs[-2:])
        result = self.add("preprocess", "Add", self.add("preprocess", "Mul", pixels.name, scales), shifts)
        self.types[result] = self.types[pixels.name]
        self.kept_in_float32 |= {layer.name: "it prepares the image" for layer in self._layers}
        own = (
            replace(layer, inputs=tuple(result if name == pixels.name else name for name in layer.inputs))
            for layer in self._own
        )
        self._own, self._layers = (*self._layers, *own), []

    def with_answers(self, answers: Mapping[str, str]) -> Graph:
        """The model, with the added layers and inputs, and with these tensors by name as its last outputs."""

        def described(name: str, tensor: str) -> TensorInfo:
            sizes = self.types[tensor].shape or (None, None)
            return TensorInfo(
                name=name, dtype=FLOAT32, shape=[size if isinstance(size, int) else None for size in sizes]
            )

        source = self.graph
        added = [described(self.tensor(name, self.types[tensor]), tensor) for name, tensor in answers.items()]
        return replace(
            self.finish([*self._own, *self._layers]),
            inputs=(*source.inputs, *(described(wanted.name, wanted.name) for wanted in self.inputs)),
            outputs=(*source.outputs, *added),
            results=(*source.results, *answers.values()),
        )

    def _pooled(self, tokens: str, mode: Mode, include_prompt: bool) -> str:
        if mode == "lasttoken" or (mode == "cls" and include_prompt):
            position = np.array(0 if mode == "cls" else -1)
            return self.add("pooling", "Gather", tokens, position, axis=_TOKEN_AXIS)
        if mode in ("mean", "max") and include_prompt:
            return self.along("pooling", f"Reduce{mode.title()}", tokens, _TOKEN_AXIS, keepdims=0)
        if mode == "max":
            raise InvalidModel(
                "max pooling cannot leave out a prompt, as the folder asks with include_prompt."
            )
        weights = self.tensor(f"pooling/{mode}_weights", TensorType(FLOAT32, (None, None)))
        self.inputs.append(Input(weights, FLOAT32, mode, is_added=True))
        weighted = self.add("pooling", "Mul", tokens, self.along("pooling", "Unsqueeze", weights, 2))
        return self.along("pooling", "ReduceSum", weighted, _TOKEN_AXIS, keepdims=0)

    def _dense(self, vectors: str, step: Dense) -> str:
        result = self._linear(vectors, step.weights, step.bias)
        if step.activation in _ACTIVATIONS:
            result = self.add("dense", _ACTIVATIONS[step.activation], result)
        elif step.activation == "GELU":
            result = self._gelu(result)
        elif step.activation != "Identity":
            known = ", ".join([*_ACTIVATIONS, "GELU", "Identity"])
            raise InvalidModel(f'a Dense step has the activation "{step.activation:.80}"; known are {known}.')
        if not step.has_residual:
            return result
        residual = vectors if step.residual_weights is None else self._linear(vectors, step.residual_weights)
        return self.add("dense", "Add", result, residual)

    def _linear(self, vectors: str, weights: Array, bias: Array | None = None) -> str:
        bias = np.zeros(weights.shape[:1], np.float32) if bias is None else bias
        return self.add("dense", "Gemm", vectors, weights, bias, transB=1)

    def _gelu(self, x: str) -> str:
        """Written out, since the model's opset may be older than Gelu."""
        root_two, one, half = (np.array(value, np.float32) for value in (2**0.5, 1, 0.5))
        gate = self.add("dense", "Add", self.add("dense", "Erf", self.add("dense", "Div", x, root_two)), one)
        return self.add("dense", "Mul", self.add("dense", "Mul", x, gate), half)

    def along(self, step: str, op: str, tensor: str, axis: int, **attributes: Any) -> str:
        if self.graph.opset >= _AXES_AS_INPUT[op]:
            return self.add(step, op, tensor, np.array([axis]), **attributes)
        return self.add(step, op, tensor, axes=[axis], **attributes)

    def add(self, step: str, op: str, *inputs: str | Array, **attributes: Any) -> str:
        name = self.layer_names.fresh(f"{step}/{op}")
        given = (
            each if isinstance(each, str) else self.constant(f"{name}/constant", each) for each in inputs
        )
        output = self.tensor(f"{name}/output", TensorType(FLOAT32))
        layer = Layer(name, op, tuple(given), (output,), attributes, sources=(name,))
        self.types |= infer_outputs(layer, self.types, self.constants, self.graph.opsets)
        self._layers.append(layer)
        return output
