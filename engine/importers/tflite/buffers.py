"""A constant's bytes as an array: plain, two values to a byte, or sparse."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tflite
from numpy.typing import NDArray

from engine.errors import TooLarge
from engine.importers.tflite.values import DType

MAX_DENSE_BYTES = 2**31

INDEX_VECTORS = {
    tflite.SparseIndexVector.Int32Vector: tflite.Int32Vector,
    tflite.SparseIndexVector.Uint16Vector: tflite.Uint16Vector,
    tflite.SparseIndexVector.Uint8Vector: tflite.Uint8Vector,
}


class Inconsistent(Exception):
    """The message continues a sentence that names the tensor."""


def decode(
    stored: NDArray[np.uint8], dtype: DType, shape: Sequence[int], is_int4: bool, sparsity: Any
) -> NDArray[Any]:
    if any(size < 0 for size in shape):
        raise Inconsistent("has data but a negative size")
    if sparsity is None:
        return _elements(stored, dtype, math.prod(shape), is_int4).reshape(shape)
    if math.prod(shape) * dtype.itemsize > MAX_DENSE_BYTES:
        raise TooLarge(f"a sparse tensor of shape {list(shape)} would take over 2 GiB when made dense.")
    positions = _positions(sparsity, shape)
    dense = np.zeros(math.prod(shape), dtype)
    dense[positions] = _elements(stored, dtype, len(positions), is_int4)
    return dense.reshape(shape)


def _elements(stored: NDArray[np.uint8], dtype: DType, count: int, is_int4: bool) -> NDArray[Any]:
    needed = (count + 1) // 2 if is_int4 else count * dtype.itemsize
    if stored.size < needed:
        raise Inconsistent(f"needs {needed} bytes but has {stored.size}")
    if not is_int4:
        return stored[:needed].view(dtype)
    # The low half of a byte comes first. Shifting a signed byte right extends its sign.
    signed = stored[:needed].view(np.int8)
    return np.stack([(signed << 4) >> 4, signed >> 4], axis=1).reshape(-1)[:count]


def _positions(sparsity: Any, shape: Sequence[int]) -> NDArray[np.int64]:
    """The flat index of each stored element.

    The tensor is cut into blocks. Each level of the traversal walks one axis of the grid of blocks, or
    of a block, and is either dense or compressed like the columns of a CSR matrix.
    """
    traversal = [sparsity.TraversalOrder(level) for level in range(sparsity.TraversalOrderLength())]
    blocked = [sparsity.BlockMap(index) for index in range(sparsity.BlockMapLength())]
    if sorted(traversal) != list(range(len(shape) + len(blocked))) or (
        sparsity.DimMetadataLength() != len(traversal)
    ):
        raise Inconsistent("has a sparse layout for another rank")
    levels = {axis: sparsity.DimMetadata(level) for level, axis in enumerate(traversal)}

    sizes = list(shape)
    steps = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    for index, axis in enumerate(blocked):
        block = levels[len(shape) + index].DenseSize()
        if not 0 <= axis < len(shape) or block < 1 or sizes[axis] % block:
            raise Inconsistent("has sparse blocks that do not divide it")
        sizes.append(block)
        steps.append(steps[axis])
        sizes[axis] //= block
        steps[axis] *= block

    positions = np.zeros(1, np.int64)
    for axis, level in levels.items():
        if level.Format() == tflite.DimensionType.DENSE:
            positions = (positions[:, None] + np.arange(sizes[axis]) * steps[axis]).reshape(-1)
            continue
        segments = _index_vector(level.ArraySegmentsType(), level.ArraySegments())
        indices = _index_vector(level.ArrayIndicesType(), level.ArrayIndices())
        counts = np.diff(segments)
        if (
            len(counts) != len(positions)
            or counts.sum() != len(indices)
            or ((counts < 0) | (counts > sizes[axis])).any()
            or ((indices < 0) | (indices >= sizes[axis])).any()
        ):
            raise Inconsistent("has sparse indices that do not fit it")
        positions = np.repeat(positions, counts) + indices * steps[axis]
    return positions


def _index_vector(kind: int, table: Any) -> NDArray[np.int64]:
    if kind not in INDEX_VECTORS or table is None:
        raise Inconsistent("lacks its sparse indices")
    vector = INDEX_VECTORS[kind]()
    vector.Init(table.Bytes, table.Pos)
    return np.array(vector.ValuesAsNumpy() if vector.ValuesLength() else [], np.int64)
