"""Between NumPy's arrays and PyTorch's tensors on the host."""

import math
from functools import cache
from typing import Any

import numpy as np
import torch

from engine.ir.dtypes import BFLOAT16, Array, numpy_dtype


@cache
def torch_dtype(kind: str | np.dtype[Any]) -> torch.dtype:
    """NumPy takes microseconds to name a dtype."""
    dtype: torch.dtype = getattr(torch, kind if isinstance(kind, str) else kind.name)
    return dtype


def as_array(tensor: torch.Tensor) -> Array:
    """A view. PyTorch does not know NumPy's bfloat16, so that goes by way of its bits."""
    is_bfloat16 = tensor.dtype == torch.bfloat16
    array: Array = (tensor.view(torch.int16) if is_bfloat16 else tensor).numpy()
    return array.view(numpy_dtype(BFLOAT16)) if is_bfloat16 else array


def filled(tensor: torch.Tensor, array: Array) -> torch.Tensor:
    """Copies, since PyTorch takes neither a read-only array nor a reversed one."""
    as_array(tensor)[...] = array
    return tensor


def from_array(array: Array, *, channels_last: bool = False) -> torch.Tensor:
    layout = torch.channels_last if channels_last else torch.contiguous_format
    dtype = torch_dtype(array.dtype)
    return filled(torch.empty(array.shape, dtype=dtype, device="cpu", memory_format=layout), array)


def peak(tensor: torch.Tensor) -> torch.Tensor:
    """The largest magnitude, or NaN if there is one."""
    return torch.linalg.vector_norm(tensor, math.inf, dtype=torch.float32)
