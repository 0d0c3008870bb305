"""The threads on which all networks run."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor


class RunThreads:
    """Work goes on in its thread, whose core is warm, until other work waits for one. Then they take turns."""

    def __init__(self, count: int) -> None:
        self._executor = ThreadPoolExecutor(count, thread_name_prefix="run")
        self._lock = threading.Lock()
        self._spare = count  # Below zero while work waits.
        self._is_closed = False

    def repeat(self, work: Callable[[], bool]) -> None:
        """Calls `work` until it returns False."""
        with self._lock:
            self._spare -= 1
        self._executor.submit(self._take_turn, work)

    def close(self) -> None:
        self._is_closed = True
        self._executor.shutdown(wait=False, cancel_futures=True)

    def _take_turn(self, work: Callable[[], bool]) -> None:
        try:
            while work() and not self._is_closed:
                if self._spare < 0:
                    return self.repeat(work)
        finally:
            with self._lock:
                self._spare += 1
