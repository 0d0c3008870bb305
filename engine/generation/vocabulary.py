"""The bytes of each token, so that text can be written as it comes, without a call to the tokenizer."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from engine.errors import InvalidModel
from engine.ir.dtypes import Array

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
# Byte-level BPE spells a printable byte as itself, and the others as the characters from 256 on.
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
_FALLBACK = re.compile(r"<0x([0-9A-F]{2})>")


@dataclass(frozen=True)
class Vocabulary:
    content: Array
    ends: Array
    """Of each token's bytes in `content`."""
    special: list[int]
    """These mark structure, and are left out of text."""
    strips_space: bool
    """Whether a text's first token has a space that is not part of the text."""

    @classmethod
    def of(cls, document: bytes, size: int) -> Self:
        """From tokenizer.json. A model may have more logits than tokens, and those are empty."""
        tokenizer = json.loads(document)
        decoder = tokenizer.get("decoder") or {}
        steps = {step.get("type"): step for step in decoder.get("decoders", [decoder])}
        if not (steps.keys() & {"ByteLevel", "Metaspace", "Replace"}) or not steps.keys() <= _KNOWN:
            raise InvalidModel(
                f'"tokenizer.json" has the decoder {sorted(map(str, steps))}. Only byte-level and SentencePiece '
                "tokenizers can generate text."
            )
        own = tokenizer["model"]["vocab"]
        numbered = own.items() if isinstance(own, dict) else ((entry[0], at) for at, entry in enumerate(own))
        spelt = {number: _bytes_of(token, steps) for token, number in numbered}
        added = tokenizer.get("added_tokens") or []
        spelt |= {token["id"]: token["content"].encode() for token in added}
        pieces = [spelt.get(number, b"") for number in range(size)]
        return cls(
            np.frombuffer(b"".join(pieces), np.uint8),
            np.cumsum([0, *map(len, pieces)]),
            [token["id"] for token in added if token.get("special") and token["id"] < size],
            "Strip" in steps or steps.get("Metaspace", {}).get("prepend_scheme", "never") != "never",
        )

    def spelling(self, token: int) -> bytes:
        return self.content[self.ends[token] : self.ends[token + 1]].tobytes()

    def text_bytes(self, token: int) -> bytes:
        return b"" if token in self._special else self.spelling(token)

    @cached_property
    def longest(self) -> int:
        return int(np.diff(self.ends).max())

    @cached_property
    def marks(self) -> re.Pattern[str]:
        """Matches the first character of each special token."""
        endings = defaultdict(list)
        for text in (self.spelling(token).decode(errors="replace") for token in self.special):
            if text[1:]:
                endings[re.escape(text[0])].append(re.escape(text[1:]))
        return re.compile(
            "|".join(f"{first}(?={'|'.join(rest)})" for first, rest in endings.items()) or "(?!)"
        )

    @cached_property
    def _special(self) -> frozenset[int]:
        return frozenset(self.special)


_KNOWN = {"ByteFallback", "ByteLevel", "Fuse", "Metaspace", "Replace", "Strip"}


def _bytes_of(token: str, steps: Mapping[str, Any]) -> bytes:
    if "ByteLevel" in steps:
        return bytes(map(_BYTE_OF.__getitem__, token)) if set(token) <= _BYTE_OF.keys() else token.encode()
    if "ByteFallback" in steps and (byte := _FALLBACK.fullmatch(token)):
        return bytes.fromhex(byte[1])
    return token.replace("\u2581", " ").encode()
