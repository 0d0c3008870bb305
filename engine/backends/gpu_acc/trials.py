"""Small tests of the fused kernels on the device at hand. One that fails, or is wrong, is not used."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from engine.backends.gpu_acc.device import Device
from engine.backends.gpu_acc.faults import is_out_of_memory
from engine.backends.gpu_acc.kernels.windows import channels_last, fused_conv
from engine.backends.gpu_acc.tensors import peak, torch_dtype


def _whole_numbers(*shapes: tuple[int, ...]) -> list[Tensor]:
    """Their sums are exact in bfloat16."""
    random = np.random.default_rng(0)
    return [torch.from_numpy(random.integers(-1, 2, shape).astype(np.float32)) for shape in shapes]


def _agree(found: Tensor, expected: Tensor) -> bool:
    return bool(
        torch.allclose(found.to("cpu", torch.float32), expected, rtol=0.02, atol=0.02, equal_nan=True)
    )


def _peak(device: Device, dtype: torch.dtype) -> bool:
    """A fused Relu is safe only if the test of its data sees a NaN."""
    for value in (-3, math.nan, -math.inf):
        [x] = _whole_numbers((5, 1001))
        x[3, 77] = value
        if not _agree(peak(x.to(device.place, dtype)), torch.tensor(abs(float(value)))):
            return False
    return True


def _conv(device: Device, dtype: torch.dtype) -> bool:
    """cuDNN's Conv with bias, residual and Relu, which few programs use."""
    x, weights, bias, residual = given = _whole_numbers((2, 32, 9, 9), (32, 32, 3, 3), (32,), (2, 32, 9, 9))
    expected = functional.conv2d(x, weights, bias, padding=1)
    moved = [channels_last(tensor.to(device.place, dtype)) for tensor in given]
    for added, answer in ((None, expected), (moved[3], expected + residual)):
        # Without a residual, PyTorch has cuDNN add zero times the unwritten result. This leaves NaN there.
        torch.full_like(moved[3], math.nan)
        found = fused_conv(moved[0], moved[1], moved[2], added, ([1, 1], [1, 1], [1, 1]))
        if not torch.allclose(found.to("cpu", torch.float32), answer.relu(), atol=0.1):
            return False
    return True


def _joined(device: Device, dtype: torch.dtype) -> bool:
    """The parts of a joined product, and of its weights, are views whose rows lie apart."""
    x, weights = _whole_numbers((24, 32), (32, 48))
    rows, whole = x.to(device.place, dtype), weights.to(device.place, dtype)
    parts = ((rows @ whole)[:, 16:32], rows @ whole[:, 16:32])
    return all(_agree(part, x @ weights[:, 16:32]) for part in parts)


def _add_norm(device: Device, dtype: torch.dtype) -> bool:
    for width in (24, 768):
        x, residual, scale, bias = given = _whole_numbers((2, 5, width), (2, 5, width), (width,), (width,))
        x[1, 2, 3] = math.inf
        moved = [tensor.to(device.place, dtype) for tensor in given]
        found = device.add_norm(moved[0], moved[1], moved[2], moved[3], 0.25)
        if found is None or not _agree(
            found, functional.layer_norm(x + residual, [width], scale, bias, 0.25)
        ):
            return False
    return True


_TRIALS: dict[str, Callable[[Device, torch.dtype], bool]] = {
    "add_norm": _add_norm,
    "conv": _conv,
    "joined": _joined,
    "peak": _peak,
}


def works(device: Device, kernel: str, dtype: str) -> bool:
    if (kernel, dtype) not in device.tried:
        with device.turn(), device.exact():
            try:
                device.tried[kernel, dtype] = _TRIALS[kernel](device, torch_dtype(dtype))
            except RuntimeError as error:
                if is_out_of_memory(error):
                    raise
                device.wait()  # It raises if the device is lost.
                device.tried[kernel, dtype] = False
    return device.tried[kernel, dtype]
