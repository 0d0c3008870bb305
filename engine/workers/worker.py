"""The supervisor's side: starting a worker's processes, calling them, and ending those that fail."""

import logging
import os
import signal
import socket
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import psutil

from engine.control import RunControl
from engine.errors import Cancelled, OutOfResources, RunCrashed, RunEnded, TooLarge, WorkerBusy, WorkerLost
from engine.workers.channel import Channel, anonymous_file
from engine.workers.child import NUMBER_BYTES, Cluttered, Hosted
from engine.workers.forks import Fork, nursery_bytes

log = logging.getLogger(__name__)
log.addHandler(logging.NullHandler())

_POLL_SECONDS = 0.01
_LEAST_GRACE_SECONDS = 0.25
_FAULTS = {signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGSEGV, signal.SIGTRAP}
_LAST_WORDS_BYTES = 4000

_processes: "weakref.WeakSet[_Process]" = weakref.WeakSet()


class Worker:
    """Something that runs in a child process, which is replaced when it dies. Safe to use from several threads.

    A process takes one call at a time, so calls at once each get their own. They end when this is dropped.
    """

    def __init__(
        self,
        make: Callable[..., Hosted],
        *,
        files: Sequence[int] = (),
        imports: Sequence[str] = (),
        spare_bytes: int = 16 << 20,
    ) -> None:
        """Each process calls `make`, which must pickle, with its copies of the descriptors in `files`.

        The modules in `imports` are shared by all workers. `spare_bytes` are allowed beyond a call's limit.
        """
        self._start = partial(_Process, make, files, imports, spare_bytes)
        self._own: weakref.WeakSet[_Process] = weakref.WeakSet()
        self._idle: dict[bool, list[_Process]] = {False: [], True: []}  # By whether they are for suspects.
        self._lock = threading.Lock()
        self.memory_bytes = 0
        """What its processes hold between calls."""

    def start(self) -> None:
        """Spares the first call the wait, and raises what `make` raises."""
        self._idle[False].append(self._started())

    def call(self, request: Any, control: RunControl | None = None, extra_bytes: int = 0) -> Any:
        """Returns or raises as the hosted function does, or raises `WorkerLost`."""
        control = control or RunControl()
        control.raise_if_cancelled()
        idle = self._idle[control.is_suspect]
        while True:
            process, is_new = self._take(idle, control)
            try:
                return process.call(request, control, extra_bytes)
            except _Unfit:
                if is_new:
                    raise WorkerLost("the worker died as it started. Try again shortly.") from None
            finally:
                if process.is_alive:
                    idle.append(process)
                else:
                    self._count()

    def release_suspects(self) -> None:
        """Ends the idle processes that took suspect calls."""
        with suppress(IndexError):
            while True:
                self._idle[True].pop().close()
                self._count()

    def _take(self, idle: "list[_Process]", control: RunControl) -> "tuple[_Process, bool]":
        with suppress(IndexError):
            return idle.pop(), False
        if control.patience_seconds is not None:
            raise WorkerBusy
        return self._started(), True

    def _started(self) -> "_Process":
        try:
            process = self._start()
        except OSError as error:
            raise OutOfResources(f"a worker could not be started: {error}. Try again shortly.") from error
        with self._lock:
            self._own.add(process)
        self._count()
        return process

    def _count(self) -> None:
        with self._lock:
            self.memory_bytes = sum(process.resting_bytes for process in self._own if process.is_alive)


def worker_bytes() -> int:
    """What all workers hold now."""
    processes = (reference() for reference in _processes.data.copy())  # type: ignore[attr-defined]
    return nursery_bytes() + sum(process.resident_bytes() for process in processes if process)


class _Unfit(Exception):
    """The process has gone through no fault of this call, which another should take."""


class _Process:
    def __init__(
        self, make: Callable[..., Hosted], files: Sequence[int], imports: Sequence[str], spare_bytes: int
    ) -> None:
        self.is_alive = True
        self._calls = 0
        self._owes_reply = False
        held = ExitStack()
        self._release = weakref.finalize(self, held.close)
        with ExitStack() as theirs:
            calls, their_calls = socket.socketpair()
            held.enter_context(calls)
            theirs.enter_context(their_calls)
            theirs.callback(os.close, region := anonymous_file())
            their_stops, self._stops = _pipe(theirs, held)
            self._output, their_output = _pipe(held, theirs)
            for end in (self._output, their_output):  # What does not fit is lost, and nobody waits.
                os.set_blocking(end, False)
            self._channel = Channel(calls, region)
            self._fork = Fork(imports, [their_calls.fileno(), region, their_stops, their_output, *files])
            held.callback(self._fork.close)
        started = time.monotonic()
        try:
            self._channel.send((make, spare_bytes))
            _, error = self._channel.receive()
            use = psutil.Process(self._fork.pid).memory_full_info()
        except (EOFError, ConnectionError, psutil.Error):
            raise WorkerLost(f"the worker died as it started, with {self._bury()[1]}.") from None
        if error:
            self.close()
            raise error
        # Waiting for longer than a new process takes to start would only hold up the next call.
        self._grace_seconds = max(time.monotonic() - started, _LEAST_GRACE_SECONDS)
        self.resting_bytes: int = use.uss
        self._shared_bytes = use.rss - use.uss
        _processes.add(self)

    def resident_bytes(self) -> int:
        with suppress(psutil.Error):
            if self.is_alive:
                return max(int(psutil.Process(self._fork.pid).memory_info().rss - self._shared_bytes), 0)
        return 0

    def call(self, request: Any, control: RunControl, extra_bytes: int) -> Any:
        if self._owes_reply:
            self._catch_up(control)
        try:
            self._channel.send((request, control.max_bytes, extra_bytes))
        except ConnectionError:
            self.close()
            raise _Unfit from None
        except OSError as error:
            raise OutOfResources(f"the inputs could not be passed to the worker: {error}") from error
        self._calls += 1
        self._owes_reply = True
        if control.patience_seconds is None:
            self._wait(control)
        elif not self._channel.has_news(control.patience_seconds):
            raise WorkerBusy
        value, fault = self._receive()
        if isinstance(fault, Cluttered):
            self.close()
            raise _Unfit if self._calls > 1 else TooLarge(*fault.args)
        if fault:
            raise fault
        return value

    def close(self) -> None:
        self.is_alive = False
        self._release()

    def _catch_up(self, control: RunControl) -> None:
        """Drops the reply to a call whose caller could not wait."""
        if control.patience_seconds is not None and not self._channel.has_news(0):
            raise WorkerBusy
        try:
            self._stop()
            self._receive()
        except WorkerLost:
            raise _Unfit from None

    def _wait(self, control: RunControl) -> None:
        while not self._channel.has_news(_POLL_SECONDS):
            try:
                control.raise_if_cancelled()
            except Cancelled:
                self._stop()

    def _stop(self) -> None:
        with suppress(BrokenPipeError):
            os.write(self._stops, self._calls.to_bytes(NUMBER_BYTES))
        if not self._channel.has_news(self._grace_seconds):
            log.warning("a run did not stop when it was told to, so its worker was ended")
            self.close()
            raise RunEnded("the run did not stop when it was told to, so its worker was ended.")

    def _receive(self) -> tuple[Any, Exception | None]:
        try:
            value, fault = self._channel.receive()
        except (EOFError, ConnectionError):
            is_fault, how = self._bury()
            if is_fault:
                raise RunCrashed(
                    f"the runtime crashed on these inputs, with {how}. Look for an empty tensor, or for an "
                    "extreme index or size."
                ) from None
            raise WorkerLost(
                f"the network's worker died during the run, with {how}. The system may have run out of "
                "memory. Try again shortly."
            ) from None
        except Exception as error:  # Half a message may be left.
            self.close()
            raise WorkerLost(f"the worker's reply could not be read: {error}") from error
        self._owes_reply = False
        return value, fault

    def _bury(self) -> tuple[bool, str]:
        """Whether it died of its own fault, and how it died."""
        status, last_words = self._fork.end(), b""
        with suppress(BlockingIOError):
            last_words = os.read(self._output, 1 << 16)[-_LAST_WORDS_BYTES:]
        self.close()
        if status is None:
            how = "an unknown status"
        else:
            how = f"signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exit status {status}"
        log.warning("a worker died with %s. It wrote: %s", how, last_words.decode(errors="replace"))
        return -(status or 0) in _FAULTS, how


def _pipe(reader: ExitStack, writer: ExitStack) -> tuple[int, int]:
    """Each end is closed with its stack."""
    reading, writing = os.pipe()
    reader.callback(os.close, reading)
    writer.callback(os.close, writing)
    return reading, writing
