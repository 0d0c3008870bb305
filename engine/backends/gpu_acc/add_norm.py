"""Add and LayerNormalization as one Triton kernel, which spares writing the sum and reading it again.

Triton comes with PyTorch for CUDA. It compiles the kernel on first use, and needs a C compiler for that.
"""

import torch
import triton
import triton.language as tl

_VALUES_PER_WARP, _MOST_WARPS = 256, 8


@triton.jit  # type: ignore[untyped-decorator]
def _add_norm(x, residual, scale, bias, out, width, epsilon, block: tl.constexpr):  # type: ignore[no-untyped-def]
    columns = tl.arange(0, block)
    inside = columns < width
    places = tl.program_id(0).to(tl.int64) * width + columns
    total = tl.load(x + places, inside, 0).to(tl.float32) + tl.load(residual + places, inside, 0).to(
        tl.float32
    )
    total = total.to(out.dtype.element_ty).to(tl.float32)  # It rounds, and overflows, as the Add alone would.
    centred = tl.where(inside, total - tl.sum(total, 0) / width, 0)
    normal = centred * tl.rsqrt(tl.sum(centred * centred, 0) / width + epsilon)
    result = normal * tl.load(scale + columns, inside).to(tl.float32) + tl.load(bias + columns, inside).to(
        tl.float32
    )
    tl.store(out + places, result.to(out.dtype.element_ty), inside)


def add_norm(
    x: torch.Tensor, residual: torch.Tensor, scale: torch.Tensor, bias: torch.Tensor, epsilon: float
) -> torch.Tensor:
    """A row is one block of threads."""
    x, residual, width = x.contiguous(), residual.contiguous(), len(scale)
    out, block = torch.empty_like(x), triton.next_power_of_2(width)
    warps = min(max(block // _VALUES_PER_WARP, 1), _MOST_WARPS)
    _add_norm[(x.numel() // width,)](
        x, residual, scale, bias, out, width, epsilon, block=block, num_warps=warps
    )
    return out
