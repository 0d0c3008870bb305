"""What PyTorch's exceptions mean."""

from engine.errors import EngineError

# The libraries' own failures to allocate are plain RuntimeErrors.
_NO_MEMORY = ("out of memory", "ALLOC_FAILED", "ALLOCATION_FAILED", "can't allocate memory")


class DeviceFailed(EngineError):
    """The request was not at fault, and another replica may answer it."""

    code = "overloaded"


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and any(words in str(error) for words in _NO_MEMORY)


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")
