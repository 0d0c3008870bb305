"""Hugging Face's `tokenizers`, in this process or in a child.

The library holds Python's lock while it loads, for over a second if the vocabulary is large. A child spares a
server that pause, and gives all of its memory back when it ends.

The child runs this file as a script. It imports nothing of the engine, which would triple its time to start.
"""

import ctypes
import os
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import LifoQueue
from typing import Any

import tokenizers
from tokenizers import models, normalizers, pre_tokenizers

Piece = tuple[int, str, int, int, int]
"""A token: its id, its spelling, its first character, the one after its last, and the number of its word."""

_CHANNELS = 8  # How many calls a child serves at once.
_BYTES_PER_DOCUMENT_BYTE = 20  # BERT's vocabulary takes 15 in memory, and XLM-R's 31.
_PLAIN_PRE_TOKENIZERS = (pre_tokenizers.BertPreTokenizer, pre_tokenizers.ByteLevel)
_trim_heap = getattr(ctypes.CDLL(None), "malloc_trim", lambda _: None)


class Splitter:
    """Its methods raise `ValueError` for whatever the library refuses."""

    def __init__(self, document: bytes) -> None:
        try:
            self._library = tokenizers.Tokenizer.from_str(document.decode("utf-8-sig"))
        except Exception as error:  # The library raises plain Exceptions.
            raise ValueError(str(error)) from None
        self._library.no_padding()
        self._library.no_truncation()
        self.memory_bytes = len(document) * _BYTES_PER_DOCUMENT_BYTE
        # Other stages may hold a pattern of the model's own, which can backtrack or make a text grow.
        self.is_predictable = (
            isinstance(self._library.normalizer, normalizers.BertNormalizer | None)
            and isinstance(self._library.pre_tokenizer, _PLAIN_PRE_TOKENIZERS)
            and isinstance(self._library.model, models.BPE | models.WordLevel | models.WordPiece)
        )

    def call(self, method: str, argument: object) -> Any:
        return getattr(self, method)(argument)

    def split(self, texts: list[str]) -> list[list[int]]:
        return [found.ids for found in self._encode(texts, add_special_tokens=False)]

    def framed(self, text: str | tuple[str, ...]) -> tuple[list[int], list[int]]:
        """The ids and the type ids, with the special tokens."""
        [found] = self._encode([text], add_special_tokens=True)
        return found.ids, found.type_ids

    def pieces(self, text: str) -> list[Piece]:
        [found] = self._encode([text], add_special_tokens=False, with_offsets=True)
        columns = zip(found.ids, found.tokens, found.offsets, found.word_ids, strict=True)
        return [(number, token, start, end, word) for number, token, (start, end), word in columns]

    def spelling(self, ids: list[int]) -> list[str]:
        return [self._library.id_to_token(number) or "" for number in ids]

    def close(self) -> None:
        del self._library
        _trim_heap(ctypes.c_size_t(0))

    def _encode(self, texts: list[Any], *, add_special_tokens: bool, with_offsets: bool = False) -> list[Any]:
        encode = self._library.encode_batch if with_offsets else self._library.encode_batch_fast
        try:
            return list(encode(texts, add_special_tokens=add_special_tokens))
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # A panic in the library is not an Exception.
            raise ValueError(str(error)) from None


class SplitterProcess:
    """A `Splitter` in a child. Once that has died, its methods raise `OSError` or `EOFError`."""

    is_predictable = False

    def __init__(self, document: bytes) -> None:
        ours, theirs = zip(*(socket.socketpair() for _ in range(_CHANNELS)), strict=True)
        self._channels = [Connection(end.detach()) for end in ours]
        self._idle: LifoQueue[Connection] = LifoQueue()
        descriptors = [end.fileno() for end in theirs]
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", __file__, *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=descriptors,
                start_new_session=True,  # Ctrl-C is for the server, which lets its requests finish.
            )
        finally:
            for end in theirs:
                end.close()
        try:
            self._channels[0].send(document)
            self.memory_bytes: int = _unpacked(self._channels[0].recv())
        except BaseException:
            self.close()
            raise
        for channel in self._channels:
            self._idle.put(channel)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()

    def call(self, method: str, argument: object) -> Any:
        channel = self._idle.get()
        try:
            channel.send((method, argument))
            return _unpacked(channel.recv())
        finally:
            self._idle.put(channel)


def _unpacked(reply: Any) -> Any:
    if isinstance(reply, ValueError):
        raise reply
    return reply


def _answer_calls(splitter: Splitter, channel: Connection) -> None:
    """The parent's end closes when it exits or is killed, which ends this process too."""
    try:
        while True:
            method, argument = channel.recv()
            try:
                reply = splitter.call(method, argument)
            except ValueError as error:
                reply = error
            channel.send(reply)
    finally:
        os._exit(0)


def _serve(channels: list[Connection]) -> None:
    import psutil

    try:
        splitter = Splitter(channels[0].recv())
    except ValueError as error:
        channels[0].send(error)
        return
    _trim_heap(ctypes.c_size_t(0))
    channels[0].send(psutil.Process().memory_info().rss)
    for channel in channels[1:]:
        threading.Thread(target=_answer_calls, args=(splitter, channel)).start()
    _answer_calls(splitter, channels[0])


if __name__ == "__main__":
    with suppress(OSError, EOFError):  # The parent has gone.
        _serve([Connection(int(descriptor)) for descriptor in sys.argv[1:]])
