"""Numbers and options in the words that tables use."""

import math
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from engine.precisions import PRECISIONS

MISSING = "-"
_SPANS = (("d", 86_400), ("h", 3600), ("min", 60))


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5 or unit == "GB":
            break
        count /= 1000
    return f"{count:.3g} {unit}" if count < 999.5 else f"{count:,.0f} {unit}"


def milliseconds(ms: float | None) -> str:
    if ms is None:
        return MISSING
    return f"{ms:,.{3 if ms < 1 else 2 if ms < 10 else 1 if ms < 100 else 0}f} ms"


def error(value: float | None) -> str:
    if value is None:
        return MISSING
    return f"{value:.1e}" if 0 < value < 1e-4 else f"{value:.2g}"


def percent(fraction: float | None) -> str:
    if fraction is None:
        return MISSING
    return f"{min(fraction, 0.999):.1%}" if fraction < 1 else f"{fraction:.0%}"  # Nearly all is not all.


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def age(moment: datetime) -> str:
    seconds = (datetime.now(UTC) - moment).total_seconds()
    return next((f"{seconds // span:.0f} {unit}" for unit, span in _SPANS if seconds >= span), "now")


def shape(dimensions: Sequence[int | str | None] | None) -> str:
    if dimensions is None:
        return "any shape"
    return "[" + ", ".join("?" if length is None else str(length) for length in dimensions) + "]"


def precision(options: Mapping[str, Any]) -> str:
    """What was asked for. A network's `summary.precision` says what its weights are."""
    return "+".join(each.name for each in PRECISIONS if options.get(each.option)) or "float32"


def speedup(ratio: float | None) -> str:
    return MISSING if ratio is None else f"{ratio:.2f}x"


def cosine(value: float | None) -> str:
    return MISSING if value is None else f"{math.floor(value * 1e5 + 1e-6) / 1e5:.5f}"  # Nearly 1 is not 1.
