"""What must be known of a JSON text before a library parses it: its nesting, its size, and its tensors.

A parser holds the interpreter until it is done, and makes an object of 30 bytes or more for every value.
So large tensors are cut out of the text here, and later parsed slice by slice, straight into their arrays.
simdjson is no way out: on 100 MB of numbers it held the interpreter for 0.8 s and took 760 MB, and it refuses NaN.
"""

import re
import secrets
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from engine.errors import TooLarge
from service.errors import over_limit
from service.wire.pacing import Spool, paced, slices

MAX_RANK = 32
_SLICE_BYTES = 16 << 10
_FEW_QUOTES = 32  # In a slice. Up to so many, splitting it is quicker than marking each byte.

_NOT_IN_A_TENSOR = b'"{}:'
_SPACE = b" \t\r\n"
_NOT_STRUCTURE = bytes(set(range(256)) - set(b"[]{},"))
_VALUES_AS_ZEROS = bytes(code if code in b"[]," else ord("0") for code in range(256))
_BRACKETS_AS_SPACES = bytes.maketrans(b"[]", b"  ")
_OPENING = re.compile(rb"\[{1,%d}" % MAX_RANK)
_DEPTH_STEP = np.zeros(256, np.int8)
_DEPTH_STEP[list(b"[{")], _DEPTH_STEP[list(b"]}")] = 1, -1


@dataclass(frozen=True)
class TensorText:
    """Nested lists whose brackets and commas suit `shape`. What stands between them is not checked yet."""

    text: bytes
    start: int
    end: int
    shape: tuple[int, ...]

    def __repr__(self) -> str:
        return f"lists of shape {list(self.shape)}"

    def flat_lists(self) -> Iterator[bytes]:
        """The values in order, as short JSON lists."""
        for part in paced(self._between_commas()):
            yield b"[%b]" % self.text[part].translate(_BRACKETS_AS_SPACES)

    def _between_commas(self) -> Iterator[slice]:
        start = self.start
        while (comma := self.text.find(b",", start + _SLICE_BYTES, self.end)) >= 0:
            yield slice(start, comma)
            start = comma + 1
        yield slice(start, self.end)


def set_tensors_aside(text: bytes) -> tuple[bytes, Callable[[dict[str, Any]], object] | None]:
    """The text with a small object in place of each large tensor, and a parser's hook that swaps them back."""
    if len(text) <= 16 * _SLICE_BYTES or not (tensors := list(large_tensors(text))):
        return text, None
    token, kept, position = secrets.token_hex(16), [], 0
    for index, tensor in enumerate(tensors):
        inner = len(tensor.shape) - 1  # The stand-in nests as deep as the tensor does.
        stand_in = f'{{"{token}": {index}, "": {"[" * inner}0{"]" * inner}}}'
        kept += [text[position : tensor.start], stand_in.encode()]
        position = tensor.end
    return b"".join([*kept, text[position:]]), lambda item: tensors[item[token]] if token in item else item


def check_structure(text: bytes, max_depth: int, max_values: int | None, what: str) -> None:
    if len(text) <= (max_values or len(text)) and text.count(b"[") + text.count(b"{") <= max_depth:
        return
    depth = values = 0
    for _, piece in _without_strings(text):
        if not (marks := piece.translate(None, _NOT_STRUCTURE)):
            continue
        steps = _DEPTH_STEP[np.frombuffer(marks, np.uint8)]
        depths = depth + np.cumsum(steps)
        if depths.max() > max_depth:
            raise over_limit(f"the nesting of {what}", max_depth, "max_json_depth")
        depth = int(depths[-1])
        values += int(np.count_nonzero(steps >= 0))  # A value follows each comma and each opening.
        if max_values and values > max_values:
            refusal = over_limit(f"the number of values in {what}", max_values, "max_json_values")
            raise TooLarge(f"{refusal} A tensor's numbers do not count if all its rows have one length.")


def lists_of_object(text: bytes) -> Iterator[tuple[slice, Any]]:
    """For each list that is a value of the outermost object: its key, and where its own brackets and commas are.

    The text must be valid JSON.
    """
    depth, found = 0, []
    for offset, piece in _without_strings(text):
        codes = np.frombuffer(piece, np.uint8)
        steps = _DEPTH_STEP[codes]
        depths = depth + np.cumsum(steps)
        depth = int(depths[-1])
        levels = depths + (steps < 0)  # A closing bracket belongs to what it closes.
        places = np.flatnonzero(((steps != 0) | (codes == ord(",")) | (codes == ord(":"))) & (levels <= 2))
        found.append(np.stack([offset + places, levels[places]]))
    places, levels = np.concatenate(found, axis=1)
    # The outermost marks are a brace, then a colon and a comma or a brace for each key.
    outer = np.flatnonzero(levels == 1)
    for before, colon, after in paced(zip(outer[::2], outer[1::2], outer[2::2], strict=False)):
        if text[places[colon + 1]] == ord("["):
            yield slice(places[before] + 1, places[colon]), places[colon + 1 : after]


def _without_strings(text: bytes) -> Iterator[tuple[int, bytes]]:
    """Slices of the text and their offsets, with a quote in place of every byte of a string.

    A slice that lies within a string is left out.
    """
    in_string = escaped = False
    for part in slices(0, len(text), _SLICE_BYTES):
        piece = b"_" + text[part][1:] if escaped else text[part]
        if b"\\" in piece:
            piece = piece.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        escaped = piece.endswith(b"\\")
        has_quote = b'"' in piece
        if in_string and not has_quote:
            continue
        parts = piece.split(b'"', _FEW_QUOTES) if has_quote else [piece]
        if len(parts) > _FEW_QUOTES:
            codes = np.frombuffer(piece, np.uint8)
            inside = np.logical_xor.accumulate(codes == ord('"')) ^ in_string
            piece, in_string = np.where(inside, ord('"'), codes).tobytes(), bool(inside[-1])
        else:
            strings = slice(0 if in_string else 1, None, 2)
            parts[strings] = [b'"' * len(string) for string in parts[strings]]
            piece, in_string = b'"'.join(parts), in_string ^ (len(parts) % 2 == 0)
        yield part.start, piece


def large_tensors(text: bytes) -> Iterator[TensorText]:
    """Those that are the value of a key, as every tensor of a request is, and outlast a slice."""
    start, after_colon = 0, False
    for offset, piece in _without_strings(text):
        if not (found := [at for mark in _NOT_IN_A_TENSOR if (at := piece.find(mark)) >= 0]):
            continue
        end = offset + min(found)
        if after_colon and end - start >= _SLICE_BYTES and (tensor := _tensor_within(text, start, end)):
            yield tensor
        last = max(map(piece.rfind, _NOT_IN_A_TENSOR))
        start, after_colon = offset + last + 1, piece[last] == ord(":")


def _tensor_within(text: bytes, start: int, end: int) -> TensorText | None:
    start, end = text.find(b"[", start, end), text.rfind(b"]", start, end) + 1
    if not 0 <= start < end:
        return None
    marks, previous = Spool(end - start), b""
    for part in slices(start, end, _SLICE_BYTES):
        outline = text[part].translate(_VALUES_AS_ZEROS, _SPACE)
        codes = np.frombuffer(previous + outline, np.uint8)
        opens, closes, values = codes == ord("["), codes == ord("]"), codes == ord("0")
        # An empty list, or a value outside the innermost lists: "[]", "0[" or "]0".
        if (opens[:-1] & closes[1:] | values[:-1] & opens[1:] | closes[:-1] & values[1:]).any():
            return None
        marks.write(outline.translate(None, b"0"))
        previous = outline[-1:] or previous
    return TensorText(text, start, end, shape) if (shape := _shape_of(marks.finish())) else None


def _shape_of(marks: bytes) -> tuple[int, ...] | None:
    """From brackets and commas alone: `[[,,],[,,]]` is (2, 3). None unless each list repeats its first item."""
    rank = opening.end() if (opening := _OPENING.match(marks)) else 0
    codes = np.frombuffer(marks, np.uint8)
    shape: tuple[int, ...] = ()
    period = 1  # The marks of an item and its comma.
    for start in reversed(range(rank)):
        # The first list of this level ends where a bracket stands in place of the comma after an item.
        separators = codes[start + period :: period]
        count = 1 + int(np.argmax(separators != ord(","))) if separators.size else 0
        items = codes[start + 1 : start + count * period]
        if (
            not count
            or separators[count - 1] != ord("]")
            or not np.array_equal(items[period:], items[:-period])
        ):
            return None
        shape, period = (count, *shape), count * period + 2
    return shape if period - 1 == len(marks) else None
