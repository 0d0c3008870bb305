"""Fits int8 weights to what their layer was seen to multiply."""

import math

import numpy as np

from engine.ir.dtypes import Array

# Correlations are kept within blocks of this depth, so that time and memory grow as the weights do.
_LARGEST_BLOCK = 1024
_DAMPING = 0.01
_STRIDE, _ROWS_AT_ONCE = 32, 256
# A channel that was quiet in the samples may not stay so. It is taken for this share of the usual one.
_QUIETEST = 0.25
_SHARE_OF_WEIGHTS = 0.375


class Moments:
    """Of rows that a product multiplies. A row has `groups` runs of `depth` values, each with its own weights."""

    def __init__(self, depth: int, groups: int = 1) -> None:
        self.count = 0
        self._depth, self._groups = depth, groups
        self._blocks = math.ceil(depth / _LARGEST_BLOCK)
        self._size = math.ceil(depth / self._blocks)
        self._products = np.zeros((groups * self._blocks, self._size, self._size), np.float32)
        self._waiting: list[Array] = []

    def add(self, rows: Array) -> None:
        """It keeps them, so they must not change."""
        self.count += len(rows)
        self._waiting.append(rows)
        if sum(map(len, self._waiting)) >= _ROWS_AT_ONCE:
            self._sum_up()

    def is_usable(self) -> bool:
        self._sum_up()
        return bool(np.isfinite(self._products).all() and self._products.any())

    def round(
        self,
        weights: Array,
        multipliers: Array,
        limits: tuple[int, int] = (-127, 127),
        scales: Array | None = None,
    ) -> Array:
        """Whole steps for weights of [groups * depth, columns], whose rows are times `multipliers`.

        The weights are given in steps. Where a column's steps differ in size, `scales` has each weight's.

        Each weight's rounding error is passed on to the weights of correlated channels that are still to be
        rounded (GPTQ), so that the errors cancel in the product.
        """
        order, feedback = self._feedback(multipliers)
        exact = np.take_along_axis(self._in_blocks(weights), order[..., None], axis=1)
        steps, errors, sizes = np.empty_like(exact), np.empty_like(exact), np.ones_like(exact[..., :1])
        if scales is not None:
            sizes = np.take_along_axis(self._in_blocks(scales.astype(exact.dtype)), order[..., None], axis=1)
        inverses = np.divide(1, sizes, out=np.zeros_like(sizes), where=sizes != 0)
        for first in range(0, self._size, _STRIDE):
            end = min(first + _STRIDE, self._size)
            earlier = feedback[:, first:end, :first] @ errors[:, :first]
            wanted = exact[:, first:end] + earlier * inverses[:, first:end]
            for k in range(first, end):
                recent = feedback[:, k : k + 1, first:k] @ errors[:, first:k]
                np.rint(wanted[:, k - first] + recent[:, 0] * inverses[:, k]).clip(*limits, out=steps[:, k])
                np.multiply(exact[:, k] - steps[:, k], sizes[:, k], out=errors[:, k])
        return self._from_blocks(np.take_along_axis(steps, np.argsort(order)[..., None], axis=1))

    def _feedback(self, multipliers: Array) -> tuple[Array, Array]:
        """The order of rounding, loudest channel first; and how much of each earlier error each weight takes."""
        self._sum_up()
        factors = self._in_blocks(multipliers[:, None].astype(np.float64))
        order = np.empty((len(self._products), self._size), np.int64)
        feedback = np.empty_like(self._products)
        # Few rows show correlations that are not there.
        trust = self.count / (self.count + self._size / 2)
        for block, products in enumerate(self._products):
            moments = products * (factors[block] * factors[block].T)
            squares = np.diagonal(moments).copy()
            moments *= trust
            np.fill_diagonal(moments, squares + (_DAMPING * squares.mean() or 1))
            rising = np.argsort(squares, kind="stable")
            lower = np.linalg.cholesky(moments[np.ix_(rising, rising)])
            order[block], feedback[block] = rising[::-1], (lower / np.diagonal(lower)).T[::-1, ::-1]
        return order, feedback

    def _sum_up(self) -> None:
        if any(map(len, self._waiting)):
            blocks = self._in_blocks(np.concatenate(self._waiting).T)
            for products, block in zip(self._products, blocks, strict=True):
                products += block @ block.T
        self._waiting.clear()

    def _in_blocks(self, array: Array) -> Array:
        """[groups * depth, n] to [blocks, size, n], with zeros to fill each group's last block."""
        runs = array.reshape(self._groups, self._depth, -1)
        if missing := self._blocks * self._size - self._depth:
            runs = np.pad(runs, [(0, 0), (0, missing), (0, 0)])
        return runs.reshape(len(self._products), self._size, -1)

    def _from_blocks(self, blocks: Array) -> Array:
        runs = blocks.reshape(self._groups, self._blocks * self._size, -1)[:, : self._depth]
        return runs.reshape(self._groups * self._depth, -1)


def balance(peaks: Array, weight_sizes: Array, lean: float = 0) -> Array:
    """Multipliers for a layer's channels, by which its weights are divided (SmoothQuant).

    Steps are shared by all channels of a row, and of a column of weights. A channel that matters more than the
    others must stand out in one or the other, so that is divided between them. The multipliers are at most 1.

    With a `lean` of 1 the weights bear it all, and the louder half of the channels use all of the data's steps.
    """
    effects = peaks.astype(np.float64) * weight_sizes
    if not effects.any():
        return np.ones(len(peaks), np.float32)
    quietest, share = (least + (1 - least) * lean for least in (_QUIETEST, _SHARE_OF_WEIGHTS))
    multipliers = weight_sizes / np.maximum(effects, quietest * np.median(effects[effects > 0])) ** share
    return np.asarray(np.maximum(multipliers / multipliers.max(), 1e-20), np.float32)
