"""A worker's memory. The kernel's limit covers all of it, the characters of strings included."""

import ctypes
import resource

import psutil

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_LIBC = ctypes.CDLL(None)


def keep_freed_memory() -> None:
    """Makes glibc's heap an arena that all runtimes share, so that a run need not pay for fresh pages."""
    if hasattr(_LIBC, "mallopt"):
        _LIBC.mallopt(_M_MMAP_MAX, 0)
        _LIBC.mallopt(_M_TRIM_THRESHOLD, -1)


def return_freed_memory() -> None:
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(ctypes.c_size_t(0))


def allocated_bytes() -> int:
    """What `limit_to` bounds: private, writable memory, whether or not it has been touched."""
    use = psutil.Process().memory_info()
    return int(getattr(use, "data", use.vms))


def limit_to(size: int | None) -> None:
    """Past it, an allocation fails."""
    _, most = resource.getrlimit(resource.RLIMIT_DATA)
    is_within = size is not None and (most == resource.RLIM_INFINITY or size < most)
    resource.setrlimit(resource.RLIMIT_DATA, (size if size and is_within else most, most))
