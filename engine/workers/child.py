"""A worker's own side: it makes what it hosts, and then answers one call at a time."""

import faulthandler
import os
import resource
import socket
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from engine.control import RunControl
from engine.errors import EngineError, OutOfResources, TooLarge
from engine.workers import heap
from engine.workers.channel import Channel

Hosted = Callable[[Any, RunControl], Any]
"""From a request to its reply. Both must pickle."""

NUMBER_BYTES = 8
_IDLE_SECONDS = 1
_BUSY_SECONDS = 10
"""A worker that is never idle returns its free memory this often."""

_is_worker = False


class Cluttered(TooLarge):
    """A call ran out of memory, and what earlier calls left may be why."""


def is_worker() -> bool:
    return _is_worker


def serve(descriptors: Sequence[int]) -> NoReturn:
    """For a new fork. Each reply is a value and an error, of which one is None."""
    global _is_worker
    _is_worker = True
    try:
        calls, region, stops, output, *files = descriptors
        _settle(output)
        _Server(Channel(socket.socket(fileno=calls), region), stops).serve(files)
    except (EOFError, ConnectionError):
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _settle(output: int) -> None:
    for stream in (1, 2):
        os.dup2(output, stream)
    faulthandler.enable(all_threads=False)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A client could fill the disk with them.
    with suppress(OSError):  # If the kernel must end a process for memory: a build, then a worker.
        Path("/proc/self/oom_score_adj").write_text("900")
    np.random.seed()  # Or every fork would draw the same numbers.
    heap.keep_freed_memory()


class _Server:
    def __init__(self, channel: Channel, stops: int) -> None:
        self._channel = channel
        self._control = RunControl()
        self._number = self._stopped = 0
        self._resting_bytes = 0
        threading.Thread(target=self._heed_stops, args=(stops,), daemon=True).start()

    def serve(self, files: Sequence[int]) -> None:
        make, spare_bytes = self._channel.receive()
        hosted, error = _attempt(make, *files)
        del make
        heap.return_freed_memory()
        self._resting_bytes = heap.allocated_bytes() + spare_bytes
        self._channel.send((None, error))
        while True:
            busy_until = time.monotonic() + _BUSY_SECONDS
            self._answer(hosted)
            while time.monotonic() < busy_until and self._channel.has_news(_IDLE_SECONDS):
                self._answer(hosted)
            heap.return_freed_memory()

    def _answer(self, hosted: Hosted) -> None:
        request, max_bytes, extra_bytes = self._channel.receive()
        self._control = control = RunControl(max_bytes)
        self._number += 1
        if self._stopped == self._number:
            control.cancel()
        heap.limit_to(max_bytes and self._resting_bytes + max_bytes + extra_bytes)
        value, error = _attempt(hosted, request, control)
        heap.limit_to(None)
        if isinstance(error, TooLarge) and self._number > 1:
            heap.return_freed_memory()
            if heap.allocated_bytes() > self._resting_bytes:
                error = Cluttered(*error.args)
        try:
            self._channel.send((value, error))
        except (OSError, MemoryError) as fault:
            self._channel.send((None, OutOfResources(f"the worker could not pass on its results: {fault}")))

    def _heed_stops(self, stops: int) -> None:
        """The parent writes the number of the call that is to stop, which may not have begun here yet."""
        while number := os.read(stops, NUMBER_BYTES):
            self._stopped = int.from_bytes(number)
            if self._stopped == self._number:
                self._control.cancel()
        os._exit(0)


def _attempt(function: Callable[..., Any], *arguments: Any) -> tuple[Any, Exception | None]:
    """The error is a new one, since a traceback would keep the call's memory."""
    try:
        return function(*arguments), None
    except EngineError as error:
        return None, type(error)(*error.args)
    except MemoryError:
        return None, TooLarge("the run needs more memory than its limit allows.")
    except Exception:
        return None, RuntimeError(f"in a worker: {traceback.format_exc()}")
