"""JSON from clients, and JSON to them."""

import json
import math
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
import orjson
from pydantic import BaseModel, ValidationError

from engine.errors import did_you_mean
from service.errors import MalformedRequest, over_limit, quoted

Model = TypeVar("Model", bound=BaseModel)

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
_DEPTH_STEP = np.zeros(256, np.int8)
_DEPTH_STEP[list(b"[{")], _DEPTH_STEP[list(b"]}")] = 1, -1
_SCAN_BYTES = 1 << 20


def parse_json(text: bytes, max_depth: int, what: str = "the body") -> Any:
    if _nests_deeper(text, max_depth):
        raise over_limit(f"the nesting of {what}", max_depth, "max_json_depth")
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        pass
    if not text.strip():
        raise MalformedRequest(f"{what} is empty; it should be a JSON object.")
    try:
        # Slower, but it takes a byte-order mark, UTF-16, NaN and Infinity.
        document = json.loads(text, parse_float=_finite_float)
        json.dumps(document, ensure_ascii=False).encode()  # It also takes lone surrogates; this does not.
    except UnicodeError:
        raise MalformedRequest(f"{what} is not valid Unicode. Send JSON as UTF-8.") from None
    except json.JSONDecodeError as error:
        found = error.doc[error.pos : error.pos + 20]
        raise MalformedRequest(
            f"{what} is not valid JSON: {error.msg.removesuffix(' at')} at line {error.lineno} column "
            f"{error.colno}, where it {f'reads {found!r}' if found else 'ends'}."
        ) from None
    except (ValueError, RecursionError) as error:
        raise MalformedRequest(f"{what} is not valid JSON: {error!s:.200}.") from None
    return document


def parse_request(model: type[Model], text: bytes, max_depth: int) -> Model:
    document = parse_json(text, max_depth)
    if not isinstance(document, dict):
        raise MalformedRequest(f"the body must be a JSON object, not {quoted(json.dumps(document))}.")
    try:
        return model.model_validate(document)
    except ValidationError as error:
        faults = error.errors(include_url=False, include_input=False)[:5]
        raise MalformedRequest(" ".join(_explain(fault, model) for fault in faults)) from None


def dump_json(document: object) -> bytes:
    return orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS)


def _explain(fault: Mapping[str, Any], model: type[BaseModel]) -> str:
    field = ".".join(map(str, fault["loc"]))
    if fault["type"] == "missing":
        return f"the field {quoted(field)} is missing."
    if fault["type"] == "extra_forbidden":
        return f"unknown field {quoted(field)}.{did_you_mean(field, model.model_fields)}"
    return f"the field {quoted(field)} is wrong: {fault['msg'].replace('Input', 'it', 1)}."


def _finite_float(digits: str) -> float:
    if math.isinf(number := float(digits)):
        raise ValueError(f"the number {digits:.40} is out of range")
    return number


def _nests_deeper(text: bytes, limit: int) -> bool:
    """Without parsing, which would first build the nest."""
    if text.count(b"[") + text.count(b"{") <= limit:
        return False
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    depth = quotes = 0
    for start in range(0, len(marks), _SCAN_BYTES):
        part = marks[start : start + _SCAN_BYTES]
        quotes_so_far = quotes + np.cumsum(part == ord('"'))
        depths = depth + np.cumsum(_DEPTH_STEP[part] * (quotes_so_far % 2 == 0))
        if depths.max() > limit:
            return True
        depth, quotes = int(depths[-1]), int(quotes_so_far[-1])
    return False
