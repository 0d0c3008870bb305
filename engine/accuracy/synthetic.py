"""Makes up requests for a model that came without samples."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from engine import dtypes
from engine.description import TensorInfo
from engine.dtypes import Array
from engine.graph import Graph

_SEED = 16
_SAMPLES = 3
_WORDS = np.array(["the", "quick", "model", "answers", "a", "question"], object)
_VIEWS = frozenset({"Cast", "Flatten", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"})
_TYPICAL_RATE = 16_000


@dataclass(frozen=True)
class _Guess:
    batch: int
    length: int
    """For every other dynamic dimension."""
    positive: bool = False
    """Floats in (0.1, 1) and integers of 1, for models that take logarithms or divide."""
    inner_is_batch: bool = False
    """For recurrent state, whose batch dimension lies between others."""


_GUESSES = (
    _Guess(2, 16),
    _Guess(2, 16, positive=True),
    _Guess(1, 64),
    _Guess(3, 3),
    _Guess(1, 224),
    _Guess(1, 512),
    _Guess(1, 512, inner_is_batch=True),
    _Guess(1, 4096),
    _Guess(1, 1),
    _Guess(1, 1, positive=True),
)
_LARGEST_TENSOR = 2**24
_LARGEST_GROWTH = 2**17
"""The most by which guessed dimensions may multiply a tensor's size."""


def candidate_samples(graph: Graph) -> Iterator[list[dict[str, Any]]]:
    """Sets of requests, the likeliest to suit the model first. The same model always gets the same ones."""
    if not all(dtypes.is_tensor(info.dtype) for info in graph.inputs):
        return
    tried = set()
    for guess in _GUESSES:
        shapes = tuple(_shape(graph, info, guess) for info in graph.inputs)
        if (shapes, guess.positive) in tried or any(map(_is_too_large, graph.inputs, shapes)):
            continue
        tried.add((shapes, guess.positive))
        random = np.random.default_rng(_SEED)
        yield [
            {
                info.name: dtypes.convert(
                    np.asarray(_values(graph, info, shape, guess, random, index)), info.dtype
                )
                for info, shape in zip(graph.inputs, shapes, strict=True)
            }
            for index in range(_SAMPLES if graph.inputs else 1)
        ]


def _is_too_large(info: TensorInfo, shape: tuple[int, ...]) -> bool:
    fixed = math.prod(size for size in info.shape or () if isinstance(size, int))
    return math.prod(shape) > min(_LARGEST_TENSOR, fixed * _LARGEST_GROWTH)


def _shape(graph: Graph, info: TensorInfo, guess: _Guess) -> tuple[int, ...]:
    dims: list[int | str | None] = [None, None] if info.shape is None else info.shape
    sizes = [
        size if isinstance(size, int) else guess.length if axis else guess.batch
        for axis, size in enumerate(dims)
    ]
    for axis, size in enumerate(dims):
        if isinstance(size, str) and re.search("channel", size, re.IGNORECASE):
            sizes[axis] = 3
        elif (isinstance(size, str) and re.search("batch", size, re.IGNORECASE)) or (
            guess.inner_is_batch and not isinstance(size, int) and axis < len(dims) - 1
        ):
            sizes[axis] = guess.batch
        elif isinstance(size, str):  # A name means one size.
            sizes[axis] = sizes[dims.index(size)]
    for layer in graph.readers(info.name):  # The first weights may tell a width that the input leaves open.
        weights = graph.constants.get(layer.input(1))
        if weights is None or weights.ndim < 2 or not sizes or layer.attributes.get("transA"):
            continue
        if layer.kind in ("Gemm", "MatMul"):
            sizes[-1] = weights.shape[-1 if layer.attributes.get("transB") else -2]
        elif layer.kind == "Conv":
            sizes += [guess.length] * (weights.ndim - len(sizes))
            sizes[1] = weights.shape[1] * layer.attributes.get("group", 1)
    return tuple(sizes)


def _values(
    graph: Graph,
    info: TensorInfo,
    shape: tuple[int, ...],
    guess: _Guess,
    random: np.random.Generator,
    index: int,
) -> Array:
    if info.dtype == "string":
        return np.asarray(random.choice(_WORDS, shape))
    if "mask" in info.name.lower() and shape:
        mask = np.ones(shape)
        if len(shape) > 1 and shape[-1] > 3 and index > 0:  # The last row is padded.
            mask[-1:, ..., shape[-1] * 2 // 3 :] = 0
        return mask
    if info.dtype == "bool":
        return random.integers(0, 2, shape) if shape else np.array(index % 2 == 0)
    if not dtypes.is_integer(info.dtype):
        return random.uniform(0.1, 1, shape) if guess.positive else random.standard_normal(shape)
    if info.name.lower() in ("sr", "sample_rate", "sampling_rate"):
        return np.full(shape, _TYPICAL_RATE)
    if rows := _table_rows(graph, info.name):
        return random.integers(0, rows, shape)
    if info.dtype in ("uint8", "int8"):
        return random.integers(0, 256, shape) - 128 * (info.dtype == "int8")
    return np.ones(shape) if guess.positive else random.integers(0, 4, shape)


def _table_rows(graph: Graph, tensor: str) -> int | None:
    """The size of the smallest table that the tensor indexes."""
    sizes, pending = [], [tensor]
    while pending:
        name = pending.pop()
        for layer in graph.readers(name):
            if layer.kind in _VIEWS and layer.inputs[0] == name:
                pending.append(layer.outputs[0])
            elif (
                layer.kind == "Gather"
                and layer.inputs[1] == name
                and (shape := graph.types[layer.inputs[0]].shape)
            ):
                sizes.append(shape[layer.attributes.get("axis", 0)])
    return min((size for size in sizes if isinstance(size, int)), default=None)
