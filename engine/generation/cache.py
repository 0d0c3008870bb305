"""The keys and values of all of a network's sequences, in pages of one block of memory."""

import heapq
import mmap
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from engine.generation.model import pages_for

_MOST_IDLE = 64


@dataclass(eq=False)
class Entry:
    owner: Hashable
    tokens: list[int] = field(default_factory=list)
    """Those whose keys and values it holds."""
    pages: list[int] = field(default_factory=list)


class PagedCache:
    """A page takes memory only while an entry has it. Not safe to use from several threads."""

    def __init__(self, page_bytes: int, pages: int) -> None:
        self.capacity = pages
        self.page_bytes = page_bytes
        self._memory = mmap.mmap(-1, pages * page_bytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with suppress(
            OSError, AttributeError
        ):  # A step reads all of a text's pages, a few kilobytes from each.
            self._memory.madvise(mmap.MADV_HUGEPAGE)
        self.array = np.frombuffer(self._memory, np.uint8).reshape(pages, page_bytes)
        self._free = list(range(pages))
        self._idle: list[Entry] = []  # Finished, and kept for a next turn. The oldest is first.

    @property
    def memory_bytes(self) -> int:
        return (self.capacity - len(self._free)) * self.page_bytes

    @property
    def room(self) -> int:
        """The pages that could be had without harm to a running sequence."""
        return len(self._free) + sum(len(entry.pages) for entry in self._idle)

    def open(self, owner: Hashable, tokens: Sequence[int]) -> Entry:
        """An entry with as many of the first tokens as this owner has left behind."""
        wanted = np.array(tokens, np.int64)
        found = [(_shared(wanted, each.tokens), each) for each in self._idle if each.owner == owner]
        count, best = max(found, key=lambda pair: pair[0], default=(0, None))
        entry, pages = Entry(owner, list(tokens[:count])), pages_for(count)
        if best is None or not count:
            return entry
        # With little in common it is another conversation, whose own next turn may still come.
        if 2 * count < len(best.tokens) and pages <= len(self._free):
            self.grow(entry, count)
            for page, source in zip(entry.pages, best.pages, strict=False):
                self.array[page] = self.array[source]
            return entry
        self._idle.remove(best)
        entry.pages, best.pages = best.pages[:pages], best.pages[pages:]
        self.release(best)
        return entry

    def grow(self, entry: Entry, tokens: int) -> None:
        """Gives it pages for that many. There must be `room`."""
        missing = pages_for(tokens) - len(entry.pages)
        while missing > len(self._free):
            self.release(self._idle.pop(0))
        entry.pages += [heapq.heappop(self._free) for _ in range(missing)]

    def keep(self, entry: Entry) -> None:
        self._idle.append(entry)
        if len(self._idle) > _MOST_IDLE:
            self.release(self._idle.pop(0))

    def release(self, entry: Entry) -> None:
        for page in entry.pages:
            heapq.heappush(self._free, page)
            start = -(-page * self.page_bytes // mmap.PAGESIZE) * mmap.PAGESIZE
            length = ((page + 1) * self.page_bytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
            with suppress(OSError, ValueError):
                self._memory.madvise(mmap.MADV_DONTNEED, start, max(length, 0))
        entry.tokens, entry.pages = [], []

    def release_idle(self) -> None:
        while self._idle:
            self.release(self._idle.pop())


def _shared(wanted: np.ndarray, held: list[int]) -> int:
    length = min(len(wanted), len(held))
    differences = np.flatnonzero(wanted[:length] != held[:length])
    return int(differences[0]) if len(differences) else length
