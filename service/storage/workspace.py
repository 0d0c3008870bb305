"""Temporary folders, on the same disk as the cache so that a finished build is moved in by a rename."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


class Workspace:
    """One process's share of `root`. It holds a lock on it, so an unlocked share is a dead process's."""

    def __init__(self, root: Path) -> None:
        root.mkdir(parents=True, exist_ok=True)
        self._root = root.resolve()
        with _locked(self._root, fcntl.LOCK_EX):
            self._folder = Path(tempfile.mkdtemp(dir=self._root))
            self._lock = os.open(self._folder, os.O_RDONLY)
            fcntl.flock(self._lock, fcntl.LOCK_EX)

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._folder))

    def free_bytes(self) -> int:
        return shutil.disk_usage(self._folder).free

    def sweep(self) -> None:
        with _locked(self._root, fcntl.LOCK_EX):
            for share in self._root.iterdir():
                with suppress(OSError), _locked(share, fcntl.LOCK_EX | fcntl.LOCK_NB):
                    remove_folder(share)

    def close(self) -> None:
        remove_folder(self._folder)
        os.close(self._lock)


def remove_folder(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _locked(folder: Path, operation: int) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, operation)
        yield
    finally:
        os.close(descriptor)
