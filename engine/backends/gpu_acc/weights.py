"""One partition's weights, which leave the device when another network needs the room and come back on next use."""

from collections.abc import Callable, MutableMapping, Sequence

import torch

from engine.backends.gpu_acc.tensors import from_array
from engine.ir.dtypes import Array

Uploaded = MutableMapping[tuple[str, bool], torch.Tensor]
"""What the partitions and trials of one model have on the device, by name and by whether channels come last."""


class Weights:
    """Used only during a turn on the device."""

    def __init__(
        self,
        constants: Sequence[tuple[str, Array, bool]],
        views: Sequence[tuple[str, str, int, int, int]],
        uploaded: Uploaded,
    ) -> None:
        """`views` are the constants that lie within joined ones, as `Joined.views` says."""
        self._views = views
        self.tensors: dict[str, torch.Tensor] = {}
        self._constants = constants
        self._uploaded = uploaded

    def is_of_the_same_network(self, other: "Weights") -> bool:
        return self._uploaded is other._uploaded

    def restore(self, upload: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """Uploads those that are not on the device."""
        for name, array, channels_last in self._constants[len(self.tensors) :]:
            tensor = self._uploaded.get((name, channels_last))
            if tensor is None:
                tensor = upload(from_array(array, channels_last=channels_last))
            self.tensors[name] = self._uploaded[name, channels_last] = tensor
        for name, whole, axis, start, size in (
            self._views if len(self.tensors) == len(self._constants) else ()
        ):
            self.tensors[name] = self.tensors[whole].narrow(axis, start, size)
