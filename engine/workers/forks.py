"""Workers are forks of one process that has made their imports. So they start in milliseconds and share memory.

The process that uses them cannot fork, since it has threads. It holds a socket for each fork, the leash. When it lets
go, or dies, the fork is killed and reaped, so no process id is ever signalled after it could have been reused.
"""

import atexit
import gc
import importlib
import os
import selectors
import signal
import socket
import struct
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from engine.workers.child import serve

_NUMBER = struct.Struct("=i")
_ORDER_BYTES = 256  # The names of the modules to import first, padded with spaces.
_MOST_DESCRIPTORS = 16


class Fork:
    def __init__(self, imports: Sequence[str], descriptors: Sequence[int]) -> None:
        self._leash, theirs = socket.socketpair()
        with theirs:
            try:
                _nursery.order(imports, [theirs.fileno(), *descriptors])
            except OSError:
                self._leash.close()
                raise
        if (pid := self._read_number()) is None:
            self._leash.close()
            raise ChildProcessError("no process could be made")
        self.pid = pid

    def end(self) -> int | None:
        """Kills it unless it has died. Returns the exit status, or minus the signal, if that is known."""
        with suppress(OSError):
            self._leash.shutdown(socket.SHUT_WR)
        return self._read_number()

    def close(self) -> None:
        """As `end`, without waiting."""
        self._leash.close()

    def _read_number(self) -> int | None:
        with suppress(OSError, struct.error):
            return int(_NUMBER.unpack(self._leash.recv(_NUMBER.size))[0])
        return None


class _Nursery:
    """The process that forks. It starts on first need, and again if it has died."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        atexit.register(self._stop)

    def order(self, imports: Sequence[str], descriptors: Sequence[int]) -> None:
        with self._lock:
            if self._running is None or self._running[0].poll() is not None:
                self._stop()
                self._running = self._start()
            socket.send_fds(self._running[1], [" ".join(imports).encode().ljust(_ORDER_BYTES)], descriptors)

    def resident_bytes(self) -> int:
        with suppress(psutil.Error):
            if running := self._running:
                return int(psutil.Process(running[0].pid).memory_info().rss)
        return 0

    @staticmethod
    def _start() -> tuple[subprocess.Popen[bytes], socket.socket]:
        environment = {
            name: value
            for name, value in os.environ.items()
            if not (name.upper().startswith("AWS_") or name.upper().endswith("_KEYS"))
        }
        environment["PYTHONPATH"] = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
        environment["CUDA_VISIBLE_DEVICES"] = ""  # One process keeps the GPU, and shares out its memory.
        flags = ["-P", *["-S"] * sys.flags.no_site]
        ours, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, *flags, "-c", f"import {__name__}; {__name__}.main()"]
            process = subprocess.Popen(
                command, stdin=theirs.fileno(), stdout=subprocess.DEVNULL, env=environment, process_group=0
            )
        return process, ours

    def _stop(self) -> None:
        if self._running:
            process, orders = self._running
            self._running = None
            orders.close()
            with suppress(subprocess.TimeoutExpired):
                process.wait(1)


_nursery = _Nursery()
nursery_bytes = _nursery.resident_bytes


def main() -> None:
    """The nursery's own side. Orders arrive on standard input."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A server that is told to stop first finishes its runs.
    orders, watched = socket.socket(fileno=sys.stdin.fileno()), selectors.PollSelector()
    watched.register(orders, selectors.EVENT_READ)
    leashes: dict[socket.socket, int] = {}

    def fork() -> None:
        names, descriptors, _, _ = socket.recv_fds(orders, _ORDER_BYTES, _MOST_DESCRIPTORS)
        if not names:
            os.killpg(0, signal.SIGKILL)
        leash = socket.socket(fileno=descriptors.pop(0))
        for name in names.decode().split():
            importlib.import_module(name)
        gc.freeze()  # A collection would write to every shared page.
        if (pid := os.fork()) == 0:
            for connection in (orders, leash, *leashes):
                connection.close()
            serve(descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
        leashes[leash] = pid
        watched.register(leash, selectors.EVENT_READ, leash)
        with suppress(ConnectionError):
            leash.sendall(_NUMBER.pack(pid))

    def reap(leash: socket.socket) -> None:
        watched.unregister(leash)
        os.kill(pid := leashes.pop(leash), signal.SIGKILL)
        with leash, suppress(ConnectionError):
            leash.sendall(_NUMBER.pack(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])))

    try:
        while True:
            for key, _ in watched.select():
                if key.data:
                    reap(key.data)
                else:
                    fork()
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)  # The forks go on, and each exits when its own sockets close.
