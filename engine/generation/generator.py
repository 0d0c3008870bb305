"""The step that all of a network's sequences share. There are no phases: each step spends a budget of tokens."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from engine.control import RunControl
from engine.errors import InvalidInput, TooLarge
from engine.generation.cache import Entry, PagedCache
from engine.generation.model import Decoder, pages_for
from engine.generation.sequence import Completion
from engine.ir import step
from engine.ir.operators.cached_attention import PAGE_TOKENS
from engine.runtime.runner import RunResult

_DEFAULT_CACHE_BYTES = 2 << 30
# While someone waits for a next token, prompts get this share of the budget.
_SHARE_BESIDE_OTHERS = 8
_MOST_SCORED = 64  # A prompt's rows of logits in one step.
_WIDE_SHARE = 4  # Of the limit on the cache, again, for sequences that overflowed.

RunStep = Callable[[dict[str, Any], RunControl | None, bool], RunResult]
"""Runs a feed; in float32, if the flag says so."""


@dataclass(frozen=True)
class _Share:
    sequence: Completion
    entry: Entry
    start: int
    end: int

    @property
    def wanted(self) -> range:
        return range(max(self.start, self.sequence.first_wanted), self.end)


class Generator:
    """Safe to use from several threads. A sequence gets the same logits, to the bit, whoever shares its steps."""

    def __init__(self, model: Decoder, run: RunStep) -> None:
        self._model, self._run = model, run
        self._caches: dict[bool, PagedCache] = {}  # By whether it is for float32 reruns.
        self._entries: dict[Completion, Entry] = {}
        self._closed: deque[Completion] = deque()
        self._was_wide = False
        self._lock = threading.Lock()

    @property
    def memory_bytes(self) -> int:
        return sum(cache.memory_bytes for cache in list(self._caches.values()))

    def complete(self, sequences: Sequence[Completion], max_tokens: int = 512) -> None:
        try:
            while waiting := [each for each in sequences if not each.finish_reason]:
                self.step(waiting, max_tokens)
        finally:
            self.close(sequences)

    def step(
        self,
        sequences: Sequence[Completion],
        max_tokens: int,
        control: RunControl | None = None,
        rerun: bool = True,
    ) -> RunResult:
        """A step that fails, or overflows without `rerun`, advances nobody. `control.max_bytes` limits the cache."""
        try:
            with self._lock:
                self._release_closed()
                waiting = [each for each in sequences if not (each.finish_reason or each.is_closed)]
                result = self._advance(waiting, max_tokens, control, rerun)
        finally:
            self.close(())
        return result

    def close(self, sequences: Iterable[Completion]) -> None:
        """Frees the cache of those that are unfinished. It never waits: a step that is running does it."""
        for sequence in sequences:
            sequence.is_closed = True
            self._closed.append(sequence)
        if self._closed and self._lock.acquire(blocking=False):
            try:
                self._release_closed()
            finally:
                self._lock.release()

    def release_idle(self) -> None:
        """Forgets finished conversations, unless a step is running."""
        if self._lock.acquire(blocking=False):
            try:
                for cache in self._caches.values():
                    cache.release_idle()
            finally:
                self._lock.release()

    def _release_closed(self) -> None:
        while self._closed:
            self._evict(self._closed.popleft())

    def _evict(self, sequence: Completion) -> None:
        if entry := self._entries.pop(sequence, None):
            self._caches[sequence.is_wide].release(entry)

    def _advance(
        self, sequences: Sequence[Completion], max_tokens: int, control: RunControl | None, rerun: bool
    ) -> RunResult:
        kinds = {each.is_wide for each in sequences}  # If there are both, they take turns.
        self._was_wide = is_wide = not self._was_wide if len(kinds) > 1 else any(kinds)
        cache = self._cache(is_wide, control)
        shares = self._plan([each for each in sequences if each.is_wide == is_wide], cache, max_tokens)
        result = self._run(_feed(shares, cache), control, is_wide)
        if result.overflowed:
            for share in shares if rerun else ():
                self._evict(share.sequence)
                share.sequence.is_wide = True
            return result
        logits = result.outputs.pop(step.LOGITS)[0]
        if not np.isfinite(logits[:, 0]).all():  # What is not finite in a row reaches every column.
            raise InvalidInput("the model's own logits are not finite for this prompt.")
        rows = iter(logits)
        for share in shares:
            sequence = share.sequence
            share.entry.tokens += sequence.tokens[share.start : share.end]
            for _ in share.wanted:
                sequence.see(next(rows))
            if sequence.finish_reason:
                (cache.release if is_wide else cache.keep)(self._entries.pop(sequence))
        return result

    def _cache(self, is_wide: bool, control: RunControl | None) -> PagedCache:
        if is_wide not in self._caches:
            limit = ((control and control.max_bytes) or _DEFAULT_CACHE_BYTES) // (
                _WIDE_SHARE if is_wide else 1
            )
            page_bytes = self._model.page_bytes(is_wide=is_wide)
            self._caches[is_wide] = PagedCache(page_bytes, max(limit // page_bytes, 1))
        return self._caches[is_wide]

    def _plan(self, sequences: Sequence[Completion], cache: PagedCache, max_tokens: int) -> list[_Share]:
        for sequence in sorted(sequences, key=_age):
            self._make_room(sequence, cache)
        ready = [(each, entry) for each in sequences if (entry := self._entries.get(each))]
        ready.sort(key=lambda pair: len(pair[0].tokens) - len(pair[1].tokens))
        prompts = sum(len(each.tokens) - len(entry.tokens) > 1 for each, entry in ready)
        budget = max_tokens // _SHARE_BESIDE_OTHERS if prompts < len(ready) else max_tokens
        shares = []
        for sequence, entry in ready:
            start, count = len(entry.tokens), len(sequence.tokens) - len(entry.tokens)
            if count > 1:  # Prompts share evenly, and what a short one leaves goes to the others.
                scorable = max(sequence.first_wanted - start, 0) + _MOST_SCORED
                count = max(min(count, budget // prompts, scorable), 1)
                budget, prompts = budget - count, prompts - 1
            shares.append(_Share(sequence, entry, start, start + count))
        return shares

    def _make_room(self, sequence: Completion, cache: PagedCache) -> None:
        """For all its tokens so far. The youngest give way, and are computed again later, so the oldest always ends."""
        most = cache.capacity * PAGE_TOKENS
        if sequence.wishes.max_tokens is None and sequence.prompt_tokens < most:
            sequence.max_tokens = min(sequence.max_tokens, most - sequence.prompt_tokens)
        if (needed := max(sequence.prompt_tokens + sequence.max_tokens, len(sequence.tokens))) > most:
            raise TooLarge(
                f"the prompt and its completion need a cache of {needed:,} tokens, and the limit on a run's memory "
                f"holds {most:,}."
            )
        entry = self._entries.get(sequence)
        missing = pages_for(len(sequence.tokens)) - (len(entry.pages) if entry else 0)
        if missing > 0 and missing > cache.room:
            younger = (
                each for each in self._entries if each.age > sequence.age and each.is_wide == sequence.is_wide
            )
            for victim in sorted(younger, key=_age, reverse=True):
                if missing > cache.room:
                    self._evict(victim)
            if missing > cache.room:
                self._evict(sequence)
                return
        if entry is None:
            known = sequence.tokens[: sequence.first_wanted]
            entry = self._entries[sequence] = cache.open(sequence.owner, known)
            if not sequence.completion_tokens:
                sequence.reused_tokens = len(entry.tokens)
        cache.grow(entry, len(sequence.tokens))


def _age(sequence: Completion) -> int:
    return sequence.age


def _feed(shares: Sequence[_Share], cache: PagedCache) -> dict[str, Any]:
    ids, owners, positions, wanted = list[int](), list[int](), list[int](), list[int]()
    pages = np.zeros((len(shares), max((len(share.entry.pages) for share in shares), default=0)), np.int32)
    for owner, share in enumerate(shares):
        wanted += (len(ids) + position - share.start for position in share.wanted)
        ids += share.sequence.tokens[share.start : share.end]
        owners += [owner] * (share.end - share.start)
        positions += range(share.start, share.end)
        pages[owner, : len(share.entry.pages)] = share.entry.pages
    return {
        step.IDS: np.array([ids], np.int64),
        step.CACHE: cache.array,
        step.PAGES: pages,
        step.OWNERS: np.array(owners, np.int64),
        step.POSITIONS: np.array(positions, np.int64),
        step.WANTED: np.array([wanted], np.int64),
    }
