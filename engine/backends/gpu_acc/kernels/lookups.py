"""Gather and its relatives.

An index out of range trips an assertion on the device, after which CUDA is useless until the process ends. So
every index is brought into range before a library sees it, and the request fails afterwards if one was not.
"""

import torch
from torch import Tensor

from engine.backends.gpu_acc.kernels.call import Call, Kernel, axis_of


def _complaint(size: int) -> str:
    return f"index {{}} is outside an axis of size {size}"


def _inside(call: Call, indices: Tensor, size: int) -> Tensor:
    if not size and indices.numel():
        raise ValueError("an axis of size 0 has no index")
    call.require(indices, range(-size, size), _complaint(size))
    return indices.long().remainder(max(size, 1))


def _unsuitable(table: Tensor, indices: Tensor) -> ValueError:
    return ValueError(f"indices of shape {list(indices.shape)} do not suit {list(table.shape)}")


def _gather(call: Call, table: Tensor, indices: Tensor | int) -> Tensor:
    axis = axis_of(call.attributes.get("axis", 0), table.ndim)
    size = table.shape[axis]
    if isinstance(indices, int):
        if not -size <= indices < size:
            raise ValueError(_complaint(size).format(indices))
        return table.select(axis, indices)
    shape = torch.Size([*table.shape[:axis], *indices.shape, *table.shape[axis + 1 :]])
    call.make_room(shape.numel())
    return table.index_select(axis, _inside(call, indices, size).reshape(-1)).reshape(shape)


def _gather_elements(call: Call, table: Tensor, indices: Tensor) -> Tensor:
    axis = axis_of(call.attributes.get("axis", 0), table.ndim)
    others = (other for other in range(table.ndim) if other != axis)
    if indices.ndim != table.ndim or any(indices.shape[other] > table.shape[other] for other in others):
        raise _unsuitable(table, indices)
    return table.gather(axis, _inside(call, indices, table.shape[axis]))


def _gather_nd(call: Call, table: Tensor, indices: Tensor) -> Tensor:
    if not (indices.ndim and 0 < indices.shape[-1] <= table.ndim):
        raise _unsuitable(table, indices)
    # Flat, since PyTorch reads a tensor of rank 0 on the host when it is an index.
    columns = indices.reshape(-1, indices.shape[-1]).unbind(1)
    picked = table[
        tuple(_inside(call, column, size) for column, size in zip(columns, table.shape, strict=False))
    ]
    return picked.reshape((*indices.shape[:-1], *table.shape[len(columns) :]))


KERNELS: dict[str, Kernel] = {"Gather": _gather, "GatherElements": _gather_elements, "GatherND": _gather_nd}
