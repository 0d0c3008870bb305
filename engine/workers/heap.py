"""A process's memory. In a worker, the kernel's limit covers all of it, the characters of strings included."""

import ctypes
import resource

import psutil

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_LARGE_BLOCK_BYTES = 2 << 20
_LEAST_FREE_BYTES = 4 << 20
_LIBC = ctypes.CDLL(None)


def keep_freed_memory() -> None:
    """Makes glibc's heap an arena that all runtimes share, so that a run need not pay for fresh pages."""
    if hasattr(_LIBC, "mallopt"):
        _LIBC.mallopt(_M_MMAP_MAX, 0)
        _LIBC.mallopt(_M_TRIM_THRESHOLD, -1)


def return_large_blocks_at_once() -> None:
    """For a process that copies gigabytes of weights. In glibc's heap, the holes would add half as much again."""
    if hasattr(_LIBC, "mallopt"):
        _LIBC.mallopt(_M_MMAP_THRESHOLD, _LARGE_BLOCK_BYTES)


def return_freed_memory() -> None:
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(ctypes.c_size_t(0))


def allocated_bytes() -> int:
    """What `limit_to` bounds: private, writable memory, whether or not it has been touched."""
    use = psutil.Process().memory_info()
    return int(getattr(use, "data", use.vms))


def is_nearly_full() -> bool:
    """Freed memory is kept, so this stays true after an allocation has failed."""
    limit, _ = resource.getrlimit(resource.RLIMIT_DATA)
    return limit != resource.RLIM_INFINITY and limit - allocated_bytes() < _LEAST_FREE_BYTES


def limit_to(size: int | None) -> None:
    """Past it, an allocation fails."""
    _, most = resource.getrlimit(resource.RLIMIT_DATA)
    is_within = size is not None and (most == resource.RLIM_INFINITY or size < most)
    resource.setrlimit(resource.RLIMIT_DATA, (size if size and is_within else most, most))
