"""Chooses among the instruction sets and product kernels that passed the self-check."""

import logging
import os
from functools import cache

import numpy as np

from engine.backends.cpu_acc import ISA_VARIABLE, _native
from engine.backends.cpu_acc._native import ProductKernel
from engine.ir.dtypes import BFLOAT16, FLOAT32, Array
from engine.ir.formats.pairs import BLOCK, has_safe_pairs

# A kernel must beat an earlier one by this factor, so that noise does not change the choice between builds.
_CLEAR_LEAD = 1.15
_TILE_BYTES = 64  # Of a row of an AMX register.
_TIMED_DEPTHS = (192, 384, 768, 1536)

_log = logging.getLogger(__name__)


def usable_sets() -> dict[str, str]:
    """Each with the width of vector that it builds on."""
    return {each.name: each.base for each in _native.instruction_sets() if not each.fault}


def sets_in_use() -> list[str]:
    """The width of vector, then the extensions that may multiply. Empty if the one that is forced is unusable."""
    usable = usable_sets()
    if forced := os.environ.get(ISA_VARIABLE):
        return list(dict.fromkeys([usable[forced], forced])) if forced in usable else []
    widths = [name for name, base in usable.items() if name == base]
    return [*widths[:1], *(name for name, base in usable.items() if name != base and base in widths)]


@cache
def self_check_failures() -> tuple[str, ...]:
    failures = tuple(
        f"{each.name} failed its self-check and is not used: {each.fault}"
        for each in _native.instruction_sets()
        if each.fault
    )
    for failure in failures:
        _log.warning("CpuAcc: %s", failure)
    return failures


def choose_kernel(weight_format: str, rows: str, *, windows: bool = False) -> ProductKernel:
    """For data of the dtype `rows`. With `windows`, it must read a convolution's windows where they lie."""
    forced = bool(os.environ.get(ISA_VARIABLE))
    return _choose(tuple(sets_in_use()), forced, weight_format, rows, windows)


def choose_for_int8_matrix(weights: Array) -> ProductKernel:
    """For weights of [depth, columns]."""
    formats = _window_formats()
    suits = "short_sums" in formats and "hybrid" not in formats and _is_paired(weights.T)
    return choose_kernel("short_sums" if suits else "hybrid", FLOAT32)


def choose_for_int8_filters(weights: Array, groups: int) -> ProductKernel:
    formats = _window_formats()
    if "hybrid" in formats:
        is_tiled = groups == 1 and weights.shape[1] % _TILE_BYTES == 0
        depth = max((each for each in _TIMED_DEPTHS if is_tiled and each <= weights[0].size), default=0)
        return _choose_for_windows(tuple(sets_in_use()), depth)
    if "short_sums" in formats and groups == 1 and weights.shape[1] % BLOCK == 0:
        return choose_kernel("short_sums", FLOAT32)
    is_paired = "paired_windows" in formats and _is_paired(weights)
    return choose_kernel("paired_windows" if is_paired else "windows", FLOAT32)


def choose_for_int16_attention() -> ProductKernel | None:
    """None on a CPU that multiplies floats as fast."""
    sets = sets_in_use()
    return next((each for each in _native.product_kernels() if each.isa in sets and each.attends), None)


def _window_formats() -> set[str]:
    """With `hybrid` among them, the CPU has a dot product of bytes."""
    sets = sets_in_use()
    return {each.format for each in _native.product_kernels() if each.isa in sets and each.reads_windows}


def _is_paired(weights: Array) -> bool:
    # Weights are still floats when a layer is only offered.
    return weights.dtype != np.int8 or has_safe_pairs(weights)


@cache
def _choose(
    sets: tuple[str, ...], forced: bool, weight_format: str, rows: str, windows: bool
) -> ProductKernel:
    best, *rivals = (
        kernel
        for kernel in sorted(_native.product_kernels(), key=lambda kernel: kernel.isa == sets[0])
        if kernel.isa in sets
        and kernel.format == weight_format
        and (kernel.rows.name != BFLOAT16 or rows == BFLOAT16)
        and (kernel.reads_windows or not windows)
    )
    for rival in [] if forced else rivals:
        if _seconds(rival.number) * _CLEAR_LEAD < _seconds(best.number):
            best = rival
    return best


@cache
def _choose_for_windows(sets: tuple[str, ...], depth: int) -> ProductKernel:
    """AMX multiplies faster than the vector kernel, which finishes its sums faster. So depth decides between them."""
    usable = [
        kernel
        for kernel in _native.product_kernels()
        if kernel.isa in sets and kernel.format == "hybrid" and kernel.reads_windows
    ]
    tiled = [kernel for kernel in usable if kernel.isa.endswith("amx")]
    vectors = next((kernel for kernel in usable if kernel not in tiled), usable[0])  # The widest comes first.
    if depth and tiled and tiled[0].time_convolution(depth) * _CLEAR_LEAD < vectors.time_convolution(depth):
        return tiled[0]
    return vectors


@cache
def _seconds(number: int) -> float:
    return next(kernel for kernel in _native.product_kernels() if kernel.number == number).time()
