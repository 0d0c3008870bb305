"""JSON from clients, and JSON to them."""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import pairwise
from typing import Any, TypeVar

import orjson
from pydantic import BaseModel, ValidationError

from engine.errors import did_you_mean, what_it_should_be
from service.errors import MalformedRequest, quoted
from service.wire.json_scan import (
    TensorText,
    check_structure,
    large_tensors,
    lists_of_object,
    set_tensors_aside,
)

Model = TypeVar("Model", bound=BaseModel)

# What people type in place of JSON. Each pattern starts at the last character before the parser's fault.
_SLIPS = {
    r".?```": "Remove the Markdown code fence around it.",
    r".?(//|/\*|#)": "JSON has no comments.",
    r",[]}]": "Remove the comma after the last item.",
    r".?['\u2018\u2019\u201c\u201d\u201e]": "JSON takes only straight double quotes.",
    r".?(True|False|None)\b": "JSON spells these true, false and null.",
    r"[{,]\w+\s*:": "Names need double quotes, which a shell may have removed.",
}


def parse_json(text: bytes, max_depth: int, what: str = "the body", max_values: int | None = None) -> Any:
    """With `max_values`, each large tensor comes back unparsed, as a `TensorText`, and is not counted."""
    text = _in_utf8(text, what)
    text, restore = set_tensors_aside(text) if max_values else (text, None)
    check_structure(text, max_depth, max_values, what)
    if not text or text.isspace():
        raise MalformedRequest(f"{what} is empty; it should be a JSON object.")
    with _explained(what, whole=restore is None):
        return _load(text, restore)


def parse_numbers(label: str, tensor: TensorText) -> Iterator[list[Any]]:
    """The tensor's values in order, a few thousand at a time."""
    with _explained(label, whole=False):
        yield from map(_load, tensor.flat_lists())


def items_as_sent(body: bytes, field: str) -> list[bytes]:
    """The JSON of each item of a field's list, from a body that `parse_request` has accepted."""
    body = _in_utf8(body, "the body")
    for tensor in large_tensors(body):  # Their numbers are not checked yet.
        for _ in parse_numbers("the body", tensor):
            pass
    *_, marks = (marks for key, marks in lists_of_object(body) if orjson.loads(body[key]) == field)
    return [body[start + 1 : end] for start, end in pairwise(marks.tolist())]


def parse_request(model: type[Model], text: bytes, max_depth: int, max_values: int | None = None) -> Model:
    return validate_request(model, parse_object(text, max_depth, max_values))


def parse_object(text: bytes, max_depth: int, max_values: int | None) -> dict[str, Any]:
    document = parse_json(text, max_depth, max_values=max_values)
    if not isinstance(document, dict):
        raise MalformedRequest(
            f"the body must be a JSON object, not {quoted(json.dumps(document, default=repr))}."
        )
    return document


def validate_request(model: type[Model], document: dict[str, Any]) -> Model:
    try:
        return model.model_validate(document)
    except ValidationError as error:
        faults = error.errors(include_url=False)[:5]
        raise MalformedRequest(" ".join(_explain(fault, model) for fault in faults)) from None


def dump_json(document: object) -> bytes:
    return orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS)


def _in_utf8(text: bytes, what: str) -> bytes:
    """The scans read bytes, so they need UTF-8."""
    if (encoding := json.detect_encoding(text)).startswith("utf-8"):
        return text
    with _explained(what):
        return text.decode(encoding).encode()


def _load(text: bytes, object_hook: Callable[[dict[str, Any]], object] | None = None) -> Any:
    if object_hook is None:
        with suppress(orjson.JSONDecodeError):
            return orjson.loads(text)
    # Slower, but it takes a byte-order mark, NaN and Infinity.
    document = json.loads(text.decode("utf-8-sig"), parse_float=_finite_float, object_hook=object_hook)
    if b"\\u" in text:  # It also takes escapes of lone surrogates; this does not.
        json.dumps(document, ensure_ascii=False, default=repr).encode()
    return document


@contextmanager
def _explained(what: str, whole: bool = True) -> Iterator[None]:
    """Unless the `whole` text was parsed, a line and a column would mislead."""
    try:
        yield
    except UnicodeError:
        raise MalformedRequest(f"{what} is not valid Unicode. Send JSON as UTF-8.") from None
    except json.JSONDecodeError as error:
        found = error.doc[error.pos : error.pos + 40]
        around = error.doc[max(error.pos - 1000, 0) : error.pos].rstrip()[-1:] + found
        hint = next((f" {advice}" for slip, advice in _SLIPS.items() if re.match(slip, around)), "")
        place = f" at line {error.lineno} column {error.colno}" if whole else ""
        raise MalformedRequest(
            f"{what} is not valid JSON: {error.msg.removesuffix(' at')}{place}, "
            f"where it {f'reads {found[:20]!r}' if found else 'ends'}.{hint}"
        ) from None
    except (ValueError, RecursionError) as error:
        raise MalformedRequest(f"{what} is not valid JSON: {error!s:.200}.") from None


def _explain(fault: Mapping[str, Any], model: type[BaseModel]) -> str:
    field = ".".join(map(str, fault["loc"]))
    if fault["type"] == "missing":
        return f"the field {quoted(field)} is missing."
    if fault["type"] == "extra_forbidden":
        return f"unknown field {quoted(field)}.{did_you_mean(field, model.model_fields)}"
    return f"the field {quoted(field)} is wrong: {what_it_should_be(fault)}"


def _finite_float(digits: str) -> float:
    if math.isinf(number := float(digits)):
        raise ValueError(f"the number {digits:.40} is out of range")
    return number
