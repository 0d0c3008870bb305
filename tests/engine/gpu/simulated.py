"""A stand-in for a CUDA device, on the CPU. It is strict wherever CUDA is, and has the libraries' known vices.

Its capture notes the operators that PyTorch dispatches, and its replay runs only those, on the same buffers. So
work that a real graph would miss, or a value that it would bake in, shows as a wrong answer.
"""

import math
import weakref
from collections import Counter
from contextlib import nullcontext
from itertools import pairwise

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves

from engine.backends.gpu_acc.device import Device

aten = torch.ops.aten
WAITS = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten.lift_fresh}
PRODUCTS = {aten.mm, aten.addmm, aten.bmm, aten.convolution, aten._addmm_activation}


def tensors_in(values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


def relu_that_drops_nan(x):
    return torch.where(x > 0, x, 0)


def wide_product(left, right, out_dtype):
    assert (left.dtype, out_dtype) == (right.dtype, torch.float32)
    return left.float() @ right.float()


def activated_product(bias, left, right, *, alpha=1, use_gelu=False):
    assert bias.dtype == left.dtype == right.dtype
    wide = torch.addmm(bias.float(), left.float(), right.float(), alpha=alpha)
    return (aten.gelu(wide, approximate="tanh") if use_gelu else relu_that_drops_nan(wide)).to(left.dtype)


def conv_add_relu(x, weights, residual, alpha, bias, *window):
    images = [x, weights] + [residual] * (residual is not None)
    assert all(image.is_contiguous(memory_format=torch.channels_last) for image in images)
    assert {each.dtype for each in (*images, bias)} == {x.dtype}
    wide = torch.nn.functional.conv2d(x.float(), weights.float(), bias.float(), *window)
    if residual is not None:
        assert residual.shape == wide.shape
        wide += alpha * residual
    return relu_that_drops_nan(wide).to(x.dtype)


def flash_attention(
    query, key, value, offsets, key_offsets, longest, longest_key, dropout, causal, debug, *, scale
):
    assert query.dtype in (torch.float16, torch.bfloat16) and offsets.dtype == torch.int32
    assert query.ndim == 3 and query.shape[-1] % 8 == 0 and (offsets.diff() >= 0).all()
    assert all(x.stride(-1) == 1 and x.storage_offset() % 8 == 0 for x in (query, key, value))
    mixed = torch.full(query.shape, math.nan, dtype=query.dtype)  # Rows that are in no text stay unwritten.
    for start, end in pairwise(offsets.tolist()):
        if 0 < end - start <= longest:
            own = (x[None, start:end].transpose(1, 2).float() for x in (query, key, value))
            found = torch.nn.functional.scaled_dot_product_attention(*own, is_causal=causal, scale=scale)
            mixed[start:end] = found[0].transpose(0, 1)
    return mixed, *(torch.zeros(1) for _ in range(4))


CUDA_KERNELS = {
    aten._flash_attention_forward.default: flash_attention,
    aten.mm.dtype: wide_product,
    aten._addmm_activation.default: activated_product,
    aten.cudnn_convolution_add_relu.default: conv_add_relu,
    aten.cudnn_convolution_relu.default: lambda x, weights, *rest: conv_add_relu(x, weights, None, 0, *rest),
}


class Libraries(TorchDispatchMode):
    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        device, kwargs = self.device, kwargs or {}
        if operator.overloadpacket in PRODUCTS and device._lock.locked():
            matmul = torch.backends.cuda.matmul
            assert matmul.fp32_precision == torch.backends.cudnn.conv.fp32_precision == "ieee"
            assert not matmul.allow_bf16_reduced_precision_reduction
        if device.captured is not None:
            assert operator.overloadpacket not in WAITS, f"{operator} would wait for the device, in a capture"
            assert all(map(is_on_device, tensors_in((args, kwargs)))), (
                f"{operator} reads the host in a capture"
            )
            assert tensors_in(args) or kwargs["device"] == device.place, (
                f"{operator} makes a tensor on the host"
            )
        result = device.launch(operator, args, kwargs)
        if device.captured is not None and not operator.is_view:
            device.captured.append((operator, args, kwargs, list(map(put_on_device, tensors_in(result)))))
        return result


def put_on_device(tensor):
    tensor.untyped_storage().is_on_device = True
    return tensor


def is_on_device(tensor):
    return hasattr(tensor.untyped_storage(), "is_on_device")


class Simulated(Device):
    def __init__(self):
        # The index tells a tensor that is made on the device from one that is made on the host.
        super().__init__(torch.device("cpu", 1), "cpu (a stand-in for tests)", memory_bytes=2**36)
        self.kernels = dict(CUDA_KERNELS)
        self.free_bytes = math.inf
        self.uploaded, self.staged = weakref.WeakValueDictionary(), weakref.WeakValueDictionary()
        self.pinned_bytes = 0
        self.lost = False
        self.captured = None
        self.last_capture = []
        self.counts = Counter()

    def launch(self, operator, args, kwargs):
        if not self._indices_are_in_range(operator, args):
            self.lost = True
            self.wait()
        result = self.kernels.get(operator, operator)(*args, **kwargs)
        needed = sum(tensor.nbytes for tensor in tensors_in(result)) * (not operator.is_view)
        if needed > self.free_bytes - sum(kept.nbytes for kept in self.recordings.kept.values()):
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return result

    @staticmethod
    def _indices_are_in_range(operator, args):
        if operator.overloadpacket in (aten.index_select, aten.gather):
            pairs = [(args[2], args[0].shape[args[1]])]
        else:
            pairs = zip(args[1], args[0].shape, strict=False) if operator.overloadpacket is aten.index else ()
        return all(((indices >= 0) & (indices < size)).all() for indices, size in pairs)

    def selected(self):
        return nullcontext() if _get_current_dispatch_mode() else Libraries(self)

    def staging(self, shape, dtype):
        buffer = torch.empty(shape, dtype=dtype)
        self.staged[id(buffer)] = buffer
        self.pinned_bytes = max(self.pinned_bytes, bytes_of(self.staged))
        return buffer

    def staging_bytes(self):
        return self.pinned_bytes

    def release_staging(self):
        self.pinned_bytes = bytes_of(self.staged)

    def upload(self, tensor):
        self.counts["uploads"] += 1
        if bytes_of(self.uploaded) + tensor.nbytes > self.max_bytes:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        copy = put_on_device(super().upload(tensor))
        self.uploaded[id(copy)] = copy
        return copy

    def wait(self):
        assert self.captured is None, "a wait during a capture"
        self.counts["waits"] += 1
        if self.lost:
            raise RuntimeError("CUDA error: device-side assert triggered")

    def capture(self, work):
        self.counts["captures"] += 1
        self.captured = launches = []
        try:
            result = work()
        finally:
            self.captured = None
        assert launches, "an empty graph"
        self.last_capture = [operator.overloadpacket.__name__ for operator, *_ in launches]
        made = [tensor for _, args, _, results in launches for tensor in results if not aliases(tensor, args)]
        for tensor in made:  # A capture computes nothing.
            tensor.fill_(math.nan if tensor.is_floating_point() else 1)

        def replay():
            self.counts["replays"] += 1
            with _disable_current_modes():
                for operator, args, kwargs, results in launches:
                    fresh = tensors_in(self.kernels.get(operator, operator)(*args, **kwargs))
                    for buffer, values in zip(results, fresh, strict=True):
                        if not aliases(buffer, args):
                            buffer.copy_(values)

        return replay, result, sum(tensor.nbytes for tensor in made)

    def add_norm(self, x, residual, scale, bias, epsilon):
        assert x.shape == residual.shape and x.shape[-1:] == scale.shape == bias.shape
        assert x.dtype == residual.dtype == scale.dtype == bias.dtype
        return torch.nn.functional.layer_norm(x + residual, scale.shape, scale, bias, epsilon)

    def release_memory(self):
        self.counts["releases"] += 1


def bytes_of(tensors):
    return sum(held.nbytes for reference in tensors.valuerefs() if (held := reference()) is not None)


def aliases(tensor, args):
    return any(tensor.untyped_storage() is given.untyped_storage() for given in tensors_in(args))
