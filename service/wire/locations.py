"""Looks into a model's file without parsing it, so that a large one takes no memory."""

import mmap
import re
from os import PathLike
from pathlib import Path

# The entry of a tensor's `external_data` whose key is "location", up to the length of its value.
_LOCATION = re.compile(rb"\x0a\x08location\x12([\x01-\x7f]|[\x80-\xff][\x01-\x07])")


def external_data_names(model: str | PathLike[str]) -> list[str]:
    """Relative to the model's folder."""
    if not Path(model).stat().st_size:
        return []
    with Path(model).open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        names = []
        for found in _LOCATION.finditer(content):
            length = found[1][0] & 0x7F | sum(found[1][1:]) << 7
            names.append(content[found.end() : found.end() + length].decode(errors="replace"))
    paths = map(Path, dict.fromkeys(names))
    return [path.as_posix() for path in paths if not path.is_absolute() and ".." not in path.parts]


def may_take_tokens(model: Path) -> bool:
    if not model.stat().st_size:
        return False
    with model.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(b"input_ids") >= 0
