"""Messages between two processes that take turns. They lie in shared memory, and a socket says when.

    | lengths of the parts | the pickle | an array's bytes | another's | ...      each part 64-byte aligned

The memory is an anonymous file, so it needs neither /dev/shm nor a writable disk, and no crash leaves it behind.
"""

import mmap
import os
import pickle
import select
import socket
import struct
import tempfile
import time
from collections.abc import Iterator, Sequence
from typing import Any

_REGION_BYTES = 8 << 20
"""A message that fits reuses the same pages. A larger one brings a file of its own, which goes with its arrays."""
_SPIN_SECONDS = 0.0005  # Waking a core that sleeps can take longer than a small run.
_ALIGNMENT = 64
_NOTICE = struct.Struct("=Q?")  # How many parts there are, and whether a file follows.


def anonymous_file(size: int = _REGION_BYTES) -> int:
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("narrowcast")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    try:
        os.ftruncate(descriptor, size)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


class Channel:
    """One end. Once the other has gone, `send` raises `ConnectionError`, and `receive` that or `EOFError`."""

    def __init__(self, connection: socket.socket, region: int) -> None:
        self._socket = connection
        self._region = memoryview(mmap.mmap(region, 0))
        self._poll = select.poll()
        self._poll.register(connection, select.POLLIN)

    def has_news(self, seconds: float) -> bool:
        """Waits for a message, or for the other end to go."""
        until = time.perf_counter() + min(seconds, _SPIN_SECONDS)
        while time.perf_counter() < until:
            if self._poll.poll(0):
                return True
            os.sched_yield()
        return bool(self._poll.poll(seconds * 1000))

    def send(self, message: Any) -> None:
        arrays: list[pickle.PickleBuffer] = []
        pickled = pickle.dumps(message, protocol=5, buffer_callback=arrays.append)
        parts = [memoryview(pickled), *(array.raw() for array in arrays)]
        lengths = [len(part) for part in parts]
        spans = list(_spans(lengths))
        is_large = spans[-1].stop > _REGION_BYTES
        table, notice = struct.pack(f"={len(parts)}Q", *lengths), _NOTICE.pack(len(parts), is_large)
        if not is_large:
            self._region[: len(table)] = table
            for span, part in zip(spans, parts, strict=True):
                self._region[span] = part
            self._socket.sendall(notice)
            return
        with open(anonymous_file(spans[-1].stop), "wb") as file:  # Writing lets other threads run.
            file.write(table)
            for span, part in zip(spans, parts, strict=True):
                file.write(bytes(span.start - file.tell()))
                file.write(part)
            file.flush()
            self._socket.sendall(notice)
            socket.send_fds(self._socket, [b"f"], [file.fileno()])

    def receive(self) -> Any:
        if not (notice := self._socket.recv(_NOTICE.size)):
            raise EOFError
        count, is_large = _NOTICE.unpack(notice)
        memory = self._receive_file() if is_large else self._region
        pickled, *arrays = (memory[span] for span in _spans(struct.unpack_from(f"={count}Q", memory)))
        return pickle.loads(pickled, buffers=arrays if is_large else map(bytearray, arrays))

    def close(self) -> None:
        self._socket.close()

    def _receive_file(self) -> memoryview:
        _, descriptors, _, _ = socket.recv_fds(self._socket, 1, 1)
        if not descriptors:
            raise EOFError
        try:
            return memoryview(mmap.mmap(descriptors[0], 0))
        finally:
            os.close(descriptors[0])


def _spans(lengths: Sequence[int]) -> Iterator[slice]:
    end = 8 * len(lengths)
    for length in lengths:
        start = end + -end % _ALIGNMENT
        yield slice(start, end := start + length)
