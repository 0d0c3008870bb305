"""FullyConnected, MatMul and Attention."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from engine.backends.gpu_acc.kernels.call import Call, Kernel
from engine.ir.graph import ATTENTION, FULLY_CONNECTED

_VECTOR_BYTES = 16
# Added to this in float32, a score loses all its digits.
_SWALLOWING = -(2.0**27)


def _fully_connected(
    call: Call, data: Tensor, weights: Tensor, bias: Tensor | None = None, scales: None = None
) -> Tensor | Sequence[Tensor]:
    weights = weights.t() if call.attributes["transposed"] else weights
    if data.ndim == 0 or weights.ndim != 2 or data.shape[-1] != weights.shape[0]:
        raise ValueError(
            f"an input of shape {list(data.shape)} does not suit weights of shape {list(weights.shape)}"
        )
    rows = data.reshape(math.prod(data.shape[:-1]), data.shape[-1])
    weights, alpha = weights.to(rows.dtype), call.attributes["alpha"]
    if rows.dtype != call.dtype:
        result = torch.mm(rows, weights, out_dtype=call.dtype)
        result = result if alpha == 1 else result.mul_(alpha)
        result = result if bias is None else result.add_(bias)
    elif activation := call.attributes.get("activation"):
        assert bias is not None
        result = torch._addmm_activation(bias, rows, weights, alpha=alpha, use_gelu=activation == "Gelu")
    elif bias is not None:
        result = torch.addmm(bias, rows, weights, alpha=alpha)
    else:
        result = rows @ weights if alpha == 1 else torch.addmm(rows.new_zeros(1), rows, weights, alpha=alpha)
    result = result.reshape(*data.shape[:-1], weights.shape[1])
    return result.split(list(widths), -1) if (widths := call.attributes.get("joined")) else result


@dataclass(frozen=True)
class _Mask:
    """A mask as the fused kernels can take it: in the query's dtype, finite, and with a zero in every row.

    They disagree about a row that is masked whole, and some give NaN for it, so such rows are dealt with outside.
    """

    source: Tensor
    addend: Tensor
    keeps_scores: Tensor
    """0 where float32 would lose the scores in the mask, and so attend to all keys alike."""
    is_open: Tensor
    """0 where every key is masked with minus infinity."""


def _prepared(call: Call, mask: Tensor, keys: int, dtype: torch.dtype) -> _Mask:
    zeroes_nan = call.attributes["zeroes_nan"]
    key = (id(mask), keys, dtype, zeroes_nan)  # The entry holds the mask, so its id stays its own.
    if key not in call.shared:
        wide = _with_heads(mask.float(), len(call.attributes["query_order"]))
        top = wide.amax(-1, keepdim=True)
        floor = max(_SWALLOWING, torch.finfo(dtype).min)
        shifted = (wide - top).clamp_(min=floor)
        # Rows that start on whole vectors, or the library would pad them again for each layer.
        addend = mask.new_zeros((*wide.shape[:-1], -(-keys // 16) * 16), dtype=dtype)[..., :keys]
        addend.copy_(shifted.nan_to_num_(0) if zeroes_nan else shifted)
        call.shared[key] = _Mask(mask, addend, (top > _SWALLOWING).to(dtype), (top > -math.inf).to(dtype))
    prepared: _Mask = call.shared[key]
    return prepared


def _with_heads(x: Tensor, rank: int) -> Tensor:
    x = x[(None,) * (rank - x.ndim)]
    return x.unsqueeze(1) if rank == 3 else x


def aligned(x: Tensor) -> Tensor:
    """The fused kernels load whole vectors, and fault on a view whose rows do not start on one."""
    vector = _VECTOR_BYTES // x.element_size()
    suits = x.stride(-1) == 1 and not any(
        offset % vector for offset in (x.storage_offset(), *x.stride()[:-1])
    )
    return x if suits or x.shape[-1] % vector else x.clone(memory_format=torch.contiguous_format)


def _attention(call: Call, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
    given, rank = call.attributes, query.ndim
    query, key, value = (
        _with_heads(x.permute(given[f"{role}_order"]), rank)
        for role, x in (("query", query), ("key", key), ("value", value))
    )
    key = key.transpose(-1, -2)
    if query.shape[-1] != key.shape[-1] or key.shape[-2] != value.shape[-2]:
        shapes = ", ".join(str(list(x.shape)) for x in (query, key, value))
        raise ValueError(f"queries, keys and values of shapes {shapes} do not suit one another")
    keys, scale = key.shape[-2], given["scale"]
    leading = [x.shape[:2] for x in (query, key, value)]
    rows = np.broadcast_shapes(
        (*np.broadcast_shapes(*leading), query.shape[2]),
        () if mask is None else _with_heads(mask, rank).shape[:3],
    )
    if 0 in (*rows, keys, value.shape[-1]):
        mixed = query.new_zeros((*rows, value.shape[-1]))
    else:
        prepared = None if mask is None else _prepared(call, mask, keys, query.dtype)
        query = query * prepared.keeps_scores if prepared else query
        query = -query if scale < 0 else query  # The kernels take a row's maximum before they scale it.
        query, key, value = (aligned(x.expand(*rows[:2], -1, -1)) for x in (query, key, value))
        addend = prepared.addend if prepared else None
        mixed = functional.scaled_dot_product_attention(query, key, value, addend, scale=abs(scale))
        if prepared and given["zeroes_nan"]:
            mixed.mul_(prepared.is_open)
    return (mixed.squeeze(1) if rank == 3 else mixed).permute(given["output_order"])


KERNELS: dict[str, Kernel] = {
    ATTENTION: _attention,
    FULLY_CONNECTED: _fully_connected,
    "MatMul": lambda call, left, right: left @ right,
}
