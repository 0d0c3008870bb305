"""Integer weights with a float16 scale for each block of 32 along the depth. Rows become int8 in such blocks too.

The parts are the steps, and the scales as [blocks, outputs], flattened. Calibration adds `multipliers` for the
input's channels, which the steps undo.
"""

from collections.abc import Sequence

import numpy as np

from engine.ir import dtypes
from engine.ir.dtypes import FLOAT32, INT8, Array
from engine.ir.formats.base import Attributes, Calibrator, NodeWriter, Parts, QuantizedFormat
from engine.ir.formats.fitting import Moments, balance
from engine.ir.formats.int8_table import INT8_TABLE
from engine.ir.formats.steps import product_obstacle, symmetric_steps

BLOCK = 32
_SMALLEST_PEAK, _LARGEST_PEAK = 1e-4, 6e4  # Beyond these, float16 could not hold the scales.
# Where a block's largest weight may land, in steps. Clipping it can pay, and so can a grid that fits the rest.
_INT4_REACHES = (-8.0, -7.6, -7.2, -6.8, -8.4, -8.8, -9.3, -9.9, 7.0)
_COLUMNS_AT_ONCE = 2048


def _in_blocks(matrix: Array) -> Array:
    """[depth, n] to [blocks, 32, n]."""
    missing = -len(matrix) % BLOCK
    whole = np.pad(matrix, [(0, missing), (0, 0)]) if missing else matrix
    return whole.reshape(len(whole) // BLOCK, BLOCK, matrix.shape[1])


def _by_depth(array: Array, attributes: Attributes) -> Array:
    return array.T if attributes.get("transposed", 1) else array


class BlockMatrix(QuantizedFormat):
    @property
    def limits(self) -> tuple[int, int]:
        return (-8, 7) if self.bits == 4 else (-127, 127)

    def obstacle(self, weights: Array, attributes: Attributes) -> str | None:
        if obstacle := product_obstacle(weights, 0):
            return obstacle
        if len(_by_depth(weights, attributes)) < BLOCK:
            return f"it sums fewer than the {BLOCK} weights of a block"
        fits = _SMALLEST_PEAK <= dtypes.peak(weights) <= _LARGEST_PEAK
        return None if fits else "its weights are too small or too large for float16 scales"

    def calibrator(self, layers: Sequence[tuple[Array, Attributes]]) -> Calibrator:
        return _Calibrator(self, layers)

    def scales(self, matrix: Array, importance: Array) -> Array:
        """For [depth, outputs]: those that leave the least squared error, weighed by each channel's importance."""
        firsts = range(0, matrix.shape[1], _COLUMNS_AT_ONCE)
        parts = (np.ascontiguousarray(matrix[:, first : first + _COLUMNS_AT_ONCE]) for first in firsts)
        weights = _in_blocks(importance[:, None].astype(np.float32)).swapaxes(1, 2)
        return np.hstack([self._fitted(_in_blocks(part), weights) for part in parts]).astype(np.float16)

    def _fitted(self, blocks: Array, importance: Array) -> Array:
        low, high = blocks.min(axis=1), blocks.max(axis=1)
        if self.bits == 8:
            return np.asarray(np.maximum(-low, high) / 127)
        peaks = np.where(high > -low, high, low)
        shares = blocks / np.where(peaks == 0, 1, peaks)[:, None]
        best, most = np.full_like(peaks, 1 / _INT4_REACHES[0]), np.zeros_like(peaks)
        for reach in _INT4_REACHES:
            steps = np.rint(shares * np.float32(reach)).clip(*self.limits)
            along, length = ((importance @ (steps * other))[:, 0] for other in (shares, steps))
            scale = along / np.maximum(length, 1e-30)  # By least squares, which explains scale * along.
            best, most = np.where(scale * along > most, scale, best), np.maximum(scale * along, most)
        return np.asarray(best * peaks)

    def encode(self, weights: Array, attributes: Attributes) -> Parts:
        matrix = _by_depth(dtypes.convert(weights, FLOAT32), attributes)
        scales = self.scales(matrix, np.ones(len(matrix)))
        steps = np.rint(matrix / _divisors(scales, len(matrix))).clip(*self.limits)
        return self.stored(steps, scales, attributes)

    def stored(self, steps: Array, scales: Array, attributes: Attributes) -> Parts:
        steps = np.ascontiguousarray(_by_depth(steps.astype(np.int8), attributes))
        return dtypes.convert(steps, self.dtype), scales.ravel()

    def decode(self, parts: Parts, attributes: Attributes) -> Array:
        steps = _by_depth(parts[0].astype(np.int8), attributes)
        scales = parts[1].astype(np.float32).reshape(-1, steps.shape[1])
        matrix = steps * np.repeat(scales, BLOCK, axis=0)[: len(steps)]
        return _by_depth(matrix * parts[2][:, None] if parts[2:] else matrix, attributes)

    def multiply(self, data: Array, parts: Parts, attributes: Attributes) -> Array:
        weights = _by_depth(self.decode(parts[:2], attributes), attributes)
        if data.shape[1] != len(weights):
            raise ValueError("the depths differ")
        blocks = _in_blocks((data * parts[2] if parts[2:] else data).T)
        steps, scales = symmetric_steps(blocks, 1)
        return np.asarray(
            (steps * scales).reshape(len(blocks) * BLOCK, len(data))[: len(weights)].T @ weights
        )

    def exported(self, parts: Parts, attributes: Attributes) -> tuple[Parts, Attributes]:
        steps = _by_depth(parts[0].astype(np.int8), attributes)
        raised = (
            (_in_blocks(steps).astype(np.int16) + 2 ** (self.bits - 1)).astype(np.uint8).transpose(2, 0, 1)
        )
        packed = raised[..., ::2] | raised[..., 1::2] << 4 if self.bits == 4 else raised
        scales = parts[1].astype(np.float32).reshape(-1, steps.shape[1]).T
        arrays = [np.ascontiguousarray(each) for each in (packed, scales, *parts[2:])]
        return arrays, {"K": len(steps), "N": steps.shape[1]}

    def write(self, writer: NodeWriter, data: str, parts: Sequence[str], attributes: Attributes) -> str:
        return writer.add(
            "MatMulNBits",
            writer.add("Mul", data, parts[2]) if parts[2:] else data,
            *parts[:2],
            domain="com.microsoft",
            K=attributes["K"],
            N=attributes["N"],
            bits=self.bits,
            block_size=BLOCK,
            accuracy_level=4,  # Rows in int8.
        )


class TiedTable(BlockMatrix):
    """An embedding table that is also the weights of a decoder's head, and so has that product's parts."""

    kind = "Gather"

    def multiply(self, data: Array, parts: Parts, attributes: Attributes) -> Array:
        return np.take(self.decode(parts, attributes), data, axis=0)

    def write(self, writer: NodeWriter, data: str, parts: Sequence[str], attributes: Attributes) -> str:
        raised, scales = (writer.add("Gather", part, data) for part in parts)
        steps = writer.add("Sub", writer.cast(raised, FLOAT32), writer.constant(128, FLOAT32))
        scales = writer.add("Reshape", scales, writer.constant([0, -1, 1], "int64"))
        rows = writer.add("Reshape", writer.add("Mul", steps, scales), writer.constant([0, -1], "int64"))
        return writer.add("Gather", rows, writer.constant(np.arange(attributes["K"]), "int64"), axis=1)


def _divisors(scales: Array, depth: int) -> Array:
    wide = scales.astype(np.float32)
    return np.repeat(np.where(wide == 0, np.float32(np.inf), wide), BLOCK, axis=0)[:depth]


class _Calibrator:
    def __init__(self, form: BlockMatrix, layers: Sequence[tuple[Array, Attributes]]) -> None:
        self._form = form
        self._attributes = [attributes for _, attributes in layers]
        self._matrices = [_by_depth(weights, attributes) for weights, attributes in layers]
        self._squares = np.zeros(len(self._matrices[0]))
        self._seen = Moments(len(self._squares))

    def see(self, data: Array) -> None:
        rows = data.reshape(-1, len(self._squares))
        rows = rows[np.isfinite(rows).all(axis=1)]
        # A few tokens, such as a text's first, can be thousands of times the others, and would decide everything.
        lengths = np.sqrt(np.square(rows, dtype=np.float64).sum(axis=1, keepdims=True))
        usual = 4 * np.median(lengths) if len(rows) else 0
        rows = rows * np.minimum(usual / np.maximum(lengths, 1e-30), 1).astype(np.float32)
        self._squares += np.square(rows, dtype=np.float64).sum(axis=0)
        self._seen.add(rows)

    def encode(self) -> Sequence[Parts] | None:
        if not self._seen.is_usable():
            return None
        together = np.concatenate(self._matrices, axis=1)  # One pass rounds them all.
        sizes = np.sqrt(np.square(together, dtype=np.float64).sum(axis=1))
        multipliers = balance(np.sqrt(self._squares), sizes)
        multipliers = np.maximum(multipliers / np.median(multipliers), np.float32(1e-3))
        together = together / multipliers[:, None]
        importance = self._squares * multipliers**2
        scales = self._form.scales(together, importance / importance.mean() + 0.01)
        exact = together / _divisors(scales, len(together))
        steps = self._seen.round(
            exact, multipliers, self._form.limits, np.repeat(scales, BLOCK, 0)[: len(exact)]
        )
        ends = np.cumsum([matrix.shape[1] for matrix in self._matrices])[:-1]
        return [
            (*self._form.stored(own, own_scales, attributes), multipliers)
            for attributes, own, own_scales in zip(
                self._attributes, np.hsplit(steps, ends), np.hsplit(scales, ends), strict=True
            )
        ]


INT4_BLOCKS = BlockMatrix(
    "int4_blocks",
    "int4",
    bits=4,
    max_error=0.15,
    kernel="int4_blocks",
    rounds_input=True,
    companions=(INT8_TABLE,),
)
INT8_BLOCKS = BlockMatrix(
    "int8_blocks", INT8, bits=8, max_error=0.15, kernel="int8_blocks", rounds_input=True
)
TIED_TABLE = TiedTable(
    "int8_tied_table", INT8, bits=8, max_error=0.15, kernel="int8_blocks", rounds_input=False
)
