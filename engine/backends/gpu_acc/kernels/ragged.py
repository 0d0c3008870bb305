"""The steps that work along the tokens, for texts that are packed end to end or padded. texts/ makes them."""

import math

import torch
from torch import Tensor

from engine.backends.gpu_acc.kernels.call import Call, Kernel
from engine.backends.gpu_acc.kernels.products import aligned

PACKED_ATTENTION, PACKED_CUM_SUM, PACKED_PICK, PACKED_POOL, PADDED_POOL = (
    "PackedAttention", "PackedCumSum", "PackedPick", "PackedPool", "PaddedPool",
)  # fmt: skip
POOLS = {"ReduceMax": "max", "ReduceMean": "mean", "ReduceSum": "sum"}


def _packed_attention(
    call: Call, query: Tensor, key: Tensor, value: Tensor, offsets: Tensor, longest: int
) -> Tensor:
    given = call.attributes
    query, value = query.permute(given["query_order"]), value.permute(given["value_order"])
    key, heads = key.permute(given["key_order"]).transpose(-1, -2), query.shape[:-2]
    # The library takes [tokens, heads, size]. Unlike its public wrapper, this call keeps its form between releases.
    query, key, value = (aligned(x.flatten(0, -3).transpose(0, 1)) for x in (query, key, value))
    mixed = torch.ops.aten._flash_attention_forward(
        query,
        key,
        value,
        offsets,
        offsets,
        longest,
        longest,
        0.0,
        given["causal"],
        False,
        scale=given["scale"],
    )[0]
    return mixed.transpose(0, 1).unflatten(0, heads).permute(given["output_order"])


def _packed_cumulative_sum(call: Call, x: Tensor, starts: Tensor) -> Tensor:
    totals = x.cumsum(axis := call.attributes["axis"])
    return totals - (totals - x).index_select(axis, starts)


def _packed_pick(call: Call, x: Tensor, places: Tensor) -> Tensor:
    return x.movedim(call.attributes["axis"], 0).index_select(0, places).reshape(-1, *call.attributes["row"])


def _packed_pool(call: Call, x: Tensor, offsets: Tensor, slots: Tensor) -> Tensor:
    tokens = x.movedim(call.attributes["axis"], 0).float().contiguous()
    # Its safety is a look at the offsets, for which the host would wait.
    pooled = torch.segment_reduce(tokens, call.attributes["function"], offsets=offsets, unsafe=True)
    return pooled.index_select(0, slots).reshape(-1, *call.attributes["row"])


def _padded_pool(call: Call, x: Tensor, lengths: Tensor, width: int) -> Tensor:
    if x.ndim != 3:  # It works along features or classes, which all count.
        lengths = torch.full_like(lengths, x.shape[1])
    elif x.shape[1] != width:
        raise ValueError("it pools along an axis that is not the tokens'")
    function, counts = call.attributes["function"], lengths.reshape(-1, *[1] * (x.ndim - 1))
    positions = torch.arange(x.shape[1], device=call.place).reshape(-1, *[1] * (x.ndim - 2))
    left_out = positions != counts - 1 if function == "last" else positions >= counts
    if function == "max":
        pooled = x.masked_fill(left_out, -math.inf).amax(1, keepdim=True)
    else:
        pooled = x.masked_fill(left_out, 0).sum(1, keepdim=True, dtype=torch.float32)
    pooled = pooled / counts if function == "mean" else pooled
    return pooled if call.attributes["keepdims"] else pooled.squeeze(1)


KERNELS: dict[str, Kernel] = {
    PACKED_ATTENTION: _packed_attention,
    PACKED_CUM_SUM: _packed_cumulative_sum,
    PACKED_PICK: _packed_pick,
    PACKED_POOL: _packed_pool,
    PADDED_POOL: _padded_pool,
}
