"""Everything the engine raises on purpose. `code` is a stable, machine-readable name for the fault."""

import difflib
import re
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

_NUMBER_OR_FLAG = re.compile(r"[-+]?\.?\d[\d.e+-]{0,40}|true|false", re.IGNORECASE)


class EngineError(Exception):
    code: ClassVar[str] = "build_failed"


class InvalidOptions(EngineError):
    code = "invalid_options"


class ConflictingPrecision(InvalidOptions):
    code = "conflicting_precision"


class NoBackend(EngineError):
    code = "no_backend"


class InvalidModel(EngineError):
    code = "invalid_model"


class UnsupportedLayer(EngineError):
    code = "unsupported_layer"


class BuildFailed(EngineError):
    code = "build_failed"


class InvalidInput(EngineError):
    code = "invalid_input"


class TooLarge(EngineError):
    """A model, or the memory that one run needs, is over a limit."""

    code = "too_large"


class Cancelled(EngineError):
    """A run was stopped through its `RunControl`."""

    code = "deadline_exceeded"


class DamagedNetwork(EngineError):
    """Saved files are incomplete, altered, or from another engine or CPU. Build the network again."""

    code = "overloaded"


class OutOfResources(EngineError):
    """The machine has no memory or file handles to spare for now. The saved files are sound."""

    code = "overloaded"


class WorkerLost(EngineError):
    """The process that ran a network's foreign code died. The next run gets a new one."""

    code = "overloaded"


class RunCrashed(WorkerLost):
    """It died of a fault that the run's inputs brought about."""

    code = "invalid_input"


class RunEnded(Cancelled):
    """A run did not stop when it was told to, so its process was ended."""


class WorkerBusy(EngineError):
    """A run would have to wait for longer than its `RunControl` has patience for."""

    code = "overloaded"


def did_you_mean(name: str, candidates: Iterable[str]) -> str:
    """A sentence to append to an error about a misspelt name; empty unless a candidate is close to it."""
    by_lowercase = {candidate.lower(): candidate for candidate in candidates}
    nearest = difflib.get_close_matches(name.lower()[:200], by_lowercase, n=1, cutoff=0.6)
    return f' Did you mean "{by_lowercase[nearest[0]]}"?' if nearest else ""


def without_quotes(value: object) -> str:
    """A sentence to append to an error about a number or a flag; empty unless it was given as text."""
    return " Write it without quotes." if isinstance(value, str) and _NUMBER_OR_FLAG.fullmatch(value) else ""


def what_it_should_be(fault: Mapping[str, Any]) -> str:
    """One of pydantic's errors, as the end of a sentence."""
    takes_no_text = fault["type"] in ("bool_type", "float_type", "int_type")
    return f"{fault['msg'].replace('Input', 'it', 1)}.{without_quotes(fault['input']) * takes_no_text}"
