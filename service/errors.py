"""What the service raises on purpose, besides the engine's errors. Neither kind knows about HTTP."""

import errno
import logging
from typing import ClassVar

from pydantic import BaseModel

from engine.errors import EngineError, TooLarge

log = logging.getLogger(__name__)

INTERNAL_ERROR = "internal_error"
_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class CannotStart(Exception):
    """The operator must change something."""


class ServiceError(Exception):
    code: ClassVar[str]


class MalformedRequest(ServiceError):
    code = "malformed_request"


class Unauthorized(ServiceError):
    code = "unauthorized"


class Forbidden(ServiceError):
    code = "forbidden"


class NotFound(ServiceError):
    code = "not_found"


class InUse(ServiceError):
    code = "in_use"


class MeaningChanged(ServiceError):
    """A name would come to stand for another task, or for vectors that do not compare with its earlier ones."""

    code = "meaning_changed"


class Overloaded(ServiceError):
    code = "overloaded"


class StoreUnavailable(ServiceError):
    code = "store_unavailable"


class DeadlineExceeded(ServiceError):
    code = "deadline_exceeded"


class ClientGone(ServiceError):
    """Seen only in the log and the metrics, since nobody is left to read the reply."""

    code = "client_gone"


class JobCancelled(ServiceError):
    code = "cancelled"


class StorageFull(ServiceError):
    code = "storage_full"

    def __init__(self, detail: str = "the server's disk is full") -> None:
        super().__init__(f"{detail}. Nothing was lost: delete networks or add space, then try again.")


class Problem(BaseModel):
    """The body of every error reply."""

    error: str
    """What is wrong and how to mend it."""
    code: str
    """A stable name for the kind of fault."""

    model_config = {"use_attribute_docstrings": True}


class Reported(Exception):
    """A problem that a child process met."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem.error)
        self.code = problem.code


def is_disk_full(error: BaseException) -> bool:
    if isinstance(error, OSError) and error.errno is not None:
        return error.errno in _NO_SPACE
    # obstore gives the operating system's error as text only.
    return any(f"(os error {number})" in str(error) for number in _NO_SPACE)


def as_problem(error: BaseException) -> Problem:
    """What a client is told about an exception. One that nobody meant to raise is logged instead."""
    if isinstance(error, MemoryError):
        error = TooLarge("the server ran out of memory on this request. Send a smaller one.")
    elif isinstance(error, OSError) and is_disk_full(error):
        error = StorageFull()
    if isinstance(error, ServiceError | EngineError | Reported):
        return Problem(error=str(error).encode(errors="replace").decode(), code=error.code)
    log.error("unexpected error", exc_info=error)
    return Problem(error="the server met a fault of its own; its log has the details.", code=INTERNAL_ERROR)


def quoted(text: object) -> str:
    """A client's text, cut to a length that suits an error message."""
    text = str(text)
    return f'"{text}"' if len(text) <= 100 else f'"{text[:100]}..."'


def over_limit(what: str, limit: int, setting: str) -> TooLarge:
    return TooLarge(f"{what} is over the limit of {limit:,} (the server's --{setting.replace('_', '-')}).")
