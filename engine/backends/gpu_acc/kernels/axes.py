"""Norms, softmax and reductions. The libraries sum 16-bit values in float32."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from engine.backends.gpu_acc.kernels.call import Call, Kernel, axis_of, single
from engine.ir.graph import epsilon_of


def _layer_normalization(
    call: Call, x: Tensor, scale: Tensor, bias: Tensor | None = None, residual: Tensor | None = None
) -> Tensor:
    epsilon = epsilon_of(call.attributes)
    if residual is not None:
        fits = x.shape == residual.shape and x.shape[-1:] == scale.shape and x.numel()
        if fits and (fused := call.add_norm(x, residual, scale, bias, epsilon)) is not None:
            return fused
        x = x + residual
    row = x.shape[axis_of(call.attributes.get("axis", -1), x.ndim) :]
    if all((each.shape, each.dtype) == (row, x.dtype) for each in (scale, bias) if each is not None):
        return functional.layer_norm(x, row, scale, bias, epsilon)
    scaled = functional.layer_norm(x.float(), row, eps=epsilon) * scale
    return scaled if bias is None else scaled + bias


def _per_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.float().reshape(*values.shape, *[1] * (x.ndim - 1 - values.ndim))


def _batch_normalization(call: Call, x: Tensor, *parameters: Tensor) -> Tensor:
    scale, bias, mean, variance = (_per_channel(values, x) for values in parameters)
    factor = scale / torch.sqrt(variance + epsilon_of(call.attributes))
    return torch.addcmul(bias, x - mean, factor)


def _instance_normalization(call: Call, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    normal = functional.layer_norm(x.float(), x.shape[2:], eps=epsilon_of(call.attributes))
    return torch.addcmul(_per_channel(bias, x), normal, _per_channel(scale, x))


def _softmax(function: Callable[[Tensor, int], Tensor]) -> Kernel:
    def kernel(call: Call, x: Tensor) -> Tensor:
        axis = axis_of(call.attributes.get("axis", -1 if call.opset >= 13 else 1), x.ndim)
        return function(x, axis) if call.opset >= 13 else function(x.flatten(axis), axis).reshape(x.shape)

    return kernel


def _reduction(function: Callable[..., Tensor], of_nothing: float) -> Kernel:
    def kernel(call: Call, x: Tensor, given: list[int] | None = None) -> Tensor:
        axes = [axis_of(axis, x.ndim) for axis in call.attributes.get("axes", given) or ()]
        if not axes and not call.attributes.get("noop_with_empty_axes"):
            axes = list(range(x.ndim))
        if not axes:  # PyTorch would take that for all of them.
            return function(x[None], dim=0)
        keeps = bool(call.attributes.get("keepdims", 1))
        if not x.numel():
            limits = None if x.is_floating_point() else torch.iinfo(x.dtype)
            value = min(max(of_nothing, limits.min), limits.max) if limits else of_nothing
            return torch.full_like(x.sum(axes, keeps), value)
        return function(x, dim=sorted(set(axes)), keepdim=keeps)

    return kernel


def _cumulative_sum(call: Call, x: Tensor, axis: int | list[int]) -> Tensor:
    return (x.float() if x.is_floating_point() else x).cumsum(axis_of(single(axis), x.ndim))


KERNELS: dict[str, Kernel] = {
    "BatchNormalization": _batch_normalization,
    "CumSum": _cumulative_sum,
    "InstanceNormalization": _instance_normalization,
    "LayerNormalization": _layer_normalization,
    # Some of PyTorch's softmax kernels would round their exponentials too.
    "LogSoftmax": _softmax(lambda x, axis: torch.log_softmax(x.float(), axis)),
    "ReduceL2": _reduction(torch.linalg.vector_norm, 0),
    "ReduceMax": _reduction(torch.amax, -math.inf),
    "ReduceMean": _reduction(torch.mean, math.nan),
    "ReduceMin": _reduction(torch.amin, math.inf),
    "ReduceSum": _reduction(torch.sum, 0),
    "Softmax": _softmax(lambda x, axis: torch.softmax(x if axis == x.ndim - 1 else x.float(), axis)),
}
