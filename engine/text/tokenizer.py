"""A model's tokenizer, with padding off and with truncation done here.

The library only splits texts. The special tokens around them are read from it once, so that a text's full
length is known before it is cut, and so that no request changes the tokenizer's settings.
"""

import threading
import weakref
from array import array
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import chain, pairwise
from typing import Any

import numpy as np
import xxhash

from engine.errors import InvalidInput, InvalidModel, OutOfResources
from engine.ir.dtypes import Array

# BERT's and RoBERTa's are smaller. They load within a tenth of a second, and a child would slow their requests.
_LARGE_DOCUMENT_BYTES = 1_500_000
_PROBES = ("a", "b")
_MOST_THREADS, _CHARACTERS_PER_THREAD = 4, 2048

_loaded: weakref.WeakValueDictionary[tuple[bytes, bool], "Tokenizer"] = weakref.WeakValueDictionary()
_loading = threading.Lock()
_helpers = ThreadPoolExecutor(2 * _MOST_THREADS, thread_name_prefix="tokenize")


@dataclass(frozen=True)
class Template:
    """The special tokens before, between and after the parts of an input."""

    ids: list[list[int]]
    types: list[list[int]]
    part_types: list[int]

    @property
    def length(self) -> int:
        return sum(map(len, self.ids))

    def fill(self, parts: Sequence[list[int]]) -> tuple[Array, Array]:
        """The token ids, and their type ids."""
        ids, types = list(self.ids[0]), list(self.types[0])
        for index, part in enumerate(parts):
            ids += part + self.ids[index + 1]
            types += [self.part_types[index]] * len(part) + self.types[index + 1]
        return np.array(ids, np.int32), np.array(types, np.int8)

    def fill_each(self, texts: Sequence[list[int]]) -> Iterator[tuple[Array, Array]]:
        """`fill` for many inputs of one part, as views of two arrays. Making an array costs more than a text."""
        (before, after), (first, last, own) = self.ids, map(bytes, (*self.types, self.part_types))
        ids, types, bounds = array("i"), bytearray(), [0]
        for text in texts:
            ids.fromlist([*before, *text, *after])
            types += first + own * len(text) + last
            bounds.append(len(ids))
        all_ids, all_types = np.frombuffer(ids, np.int32), np.frombuffer(types, np.int8)
        return ((all_ids[start:end], all_types[start:end]) for start, end in pairwise(bounds))


class Tokenizer:
    """Safe to use from several threads."""

    def __init__(self, document: Array, *, in_child: bool = False) -> None:
        """`document` holds the bytes of tokenizer.json."""
        self.document = document
        self._in_child = in_child
        self._restarting = threading.Lock()
        try:
            self._start()
            self.single, self.pair = self._template(_PROBES[:1]), self._template(_PROBES)
        except ValueError as error:
            raise InvalidModel(f'"tokenizer.json" cannot be used: {error!s:.200}') from None

    @classmethod
    def shared(cls, document: Array, *, isolated: bool = False) -> "Tokenizer":
        """One for all the networks that have this document. If `isolated`, a large one runs in a child process."""
        in_child = isolated and document.size > _LARGE_DOCUMENT_BYTES
        key = xxhash.xxh3_128_digest(document.data), in_child
        with _loading:
            if (tokenizer := _loaded.get(key)) is None:
                # A copy, since a mapped one would keep its network's file after that is deleted.
                tokenizer = _loaded[key] = cls(np.array(document), in_child=in_child)
            return tokenizer

    @property
    def memory_bytes(self) -> int:
        """Measured in a child, and otherwise estimated from the document's size."""
        return self._splitter.memory_bytes + self.document.size

    @property
    def is_predictable(self) -> bool:
        """Whether a short text is sure to take little time."""
        return self._splitter.is_predictable

    def split(self, texts: Sequence[str], threads: int = 1) -> list[list[int]]:
        """Each text's token ids, without special tokens."""
        count = (
            min(threads, _MOST_THREADS, len(texts), sum(map(len, texts)) // _CHARACTERS_PER_THREAD)
            if threads > 1
            else 1
        )
        if count < 2:
            return self.call("split", list(texts)) if texts else []
        size = -(-len(texts) // count)
        own, *shares = (list(texts[first : first + size]) for first in range(0, len(texts), size))
        others = _helpers.map(partial(self.call, "split"), shares)
        return list(chain(self.call("split", own), *others))

    def call(self, method: str, argument: object) -> Any:
        """Any method of `Splitter`."""
        splitter = self._splitter
        try:
            return splitter.call(method, argument)
        except ValueError as error:
            raise InvalidInput(f"a text cannot be tokenized: {error!s:.200}") from None
        except (OSError, EOFError):
            with self._restarting:
                if self._splitter is splitter:
                    self._close()
                    self._start()
            raise OutOfResources("the tokenizer's process ended, and was started again. Try again.") from None

    def _start(self) -> None:
        from engine.text.splitter import Splitter, SplitterProcess

        try:
            kind = SplitterProcess if self._in_child else Splitter
            self._splitter: Splitter | SplitterProcess = kind(self.document.tobytes())
        except (OSError, EOFError) as error:
            cause = str(error) or "it ended while it loaded"
            raise OutOfResources(
                f"the tokenizer's process did not start: {cause}. Try again shortly."
            ) from None
        # On a thread, since the last network may be dropped by an event loop, and closing takes a while.
        self._close = weakref.finalize(self, threading.Thread(target=self._splitter.close, daemon=True).start)
        self._close.atexit = False

    def _template(self, probes: tuple[str, ...]) -> Template:
        ids, types = self._splitter.call("framed", probes if len(probes) > 1 else probes[0])
        template, position = Template([], [], []), 0
        for part in self._splitter.call("split", list(probes)):
            starts = (at for at in range(position, len(ids)) if ids[at : at + len(part)] == part)
            if not part or (start := next(starts, None)) is None:
                raise ValueError("the places of its special tokens cannot be found.")
            template.ids.append(ids[position:start])
            template.types.append(types[position:start])
            template.part_types.append(types[start])
            position = start + len(part)
        template.ids.append(ids[position:])
        template.types.append(types[position:])
        return template


def share_room(lengths: Sequence[int], room: int) -> list[int]:
    """How many tokens each part keeps. The longer of a pair is cut first, as transformers does it."""
    if len(lengths) == 1 or sum(lengths) <= room:
        return [min(length, room) for length in lengths]
    shorter = min(*lengths, room // 2)
    return [room - shorter, shorter] if lengths[0] > lengths[1] else [shorter, room - shorter]
