"""Each operator in PyTorch's terms, by the layer's kind.

A kernel takes a `Call` and its layer's inputs, and its result is rounded to the layer's dtype. It may be captured,
so it never reads a tensor's values, never copies from the host, and writes only to tensors that it made.
"""

from engine.backends.gpu_acc.kernels import axes, elementwise, lookups, movement, products, ragged, windows
from engine.backends.gpu_acc.kernels.call import Call, Kernel

__all__ = ["KERNELS", "Call"]

KERNELS: dict[str, Kernel] = {
    kind: kernel
    for family in (axes, elementwise, lookups, movement, products, ragged, windows)
    for kind, kernel in family.KERNELS.items()
}
