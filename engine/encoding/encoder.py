"""What a network keeps in order to take texts or images: it turns them into items, and items into feeds."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, ClassVar, Protocol, Self

import numpy as np

from engine.description import TaskInfo, TensorInfo
from engine.errors import InvalidInput
from engine.ir.dtypes import Array

MOST_SAMPLES = 512
DEVICE_TOKENS = 16384
"""Of one run on a GPU."""


class Item(Protocol):
    """One text, one window of a text, or one image, ready to run."""

    @property
    def source(self) -> int:
        """The position of its input in the request."""

    @property
    def is_cut(self) -> bool: ...

    def __len__(self) -> int:
        """What it costs to run, in tokens. Items of one length have tensors of one shape."""


@dataclass(frozen=True)
class Input:
    name: str
    dtype: str
    content: str
    """What its encoder fills it with."""
    is_added: bool = False
    """Whether the layers that we added read it, rather than the model's own."""


class Encoder(ABC):
    modality: ClassVar[str]
    info: TaskInfo
    inputs: Sequence[Input]

    @abstractmethod
    def feed(self, items: Sequence[Any]) -> dict[str, Array]:
        """For items of one length."""

    @abstractmethod
    def own_feed(self, item: Any) -> dict[str, Array]:
        """What the model as it came takes for the item."""

    @abstractmethod
    def completed(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """A feed of the model's own inputs, with added ones that leave its own outputs as they are."""

    @abstractmethod
    def items_in(self, sample: Any, inputs: Sequence[TensorInfo]) -> Sequence[Item]:
        """A sample may also be a request of tensors."""

    @abstractmethod
    def built_in_samples(self) -> Sequence[Any]: ...

    @abstractmethod
    def to_document(self) -> dict[str, Any]: ...

    @classmethod
    @abstractmethod
    def from_document(cls, document: Mapping[str, Any], info: TaskInfo, *, isolated: bool) -> Self: ...

    @property
    def neutral_inputs(self) -> Mapping[str, Array]:
        """For an export: constants for the added inputs that the model's own outputs depend on."""
        return {}

    @property
    def shared_memory(self) -> Mapping[int, int]:
        """The bytes of what it may share with other networks, by identity."""
        return {}

    def sample_items(self, samples: Sequence[Any], inputs: Sequence[TensorInfo]) -> list[Item]:
        found: list[Item] = []
        for index in _some_of(len(samples)):
            try:
                found += self.items_in(samples[index], inputs)
            except InvalidInput as error:
                raise InvalidInput(f"sample {index}: {error}") from error
        if not found:
            raise InvalidInput("the samples hold no tokens.")
        return [found[index] for index in _some_of(len(found))]


def batches(items: Sequence[Item], max_tokens: int, threads: int = 1) -> list[list[int]]:
    """The items' positions, shortest first, in batches within `max_tokens`. A longer item is alone.

    Where it can, a batch has as many items for each of the `threads`.
    """
    lengths = list(map(len, items))
    order = sorted(range(len(items)), key=lengths.__getitem__)
    totals = list(accumulate(sorted(lengths), initial=0))
    found, start = [], 0
    while start < len(order):
        count = max(bisect_right(totals, totals[start] + max_tokens) - 1 - start, 1)
        if threads < count < len(order) - start:
            count -= count % threads
        found.append(order[start : start + count])
        start += count
    return found


def group_by_length(items: Sequence[Item], shares: int) -> list[list[int]]:
    """The items' positions. Those in one group can share a feed without padding. A length has up to `shares` groups."""
    groups = defaultdict(list)
    for position, item in enumerate(items):
        groups[len(item)].append(position)
    return [group[share::shares] for group in groups.values() for share in range(min(shares, len(group)))]


def _some_of(count: int) -> list[int]:
    return sorted(np.random.default_rng(0).permutation(count)[:MOST_SAMPLES].tolist())
