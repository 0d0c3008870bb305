"""Rows of cells from a file that a spreadsheet saved or a person typed."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from engine.errors import InvalidInput

MOST_TITLE_ROWS = 5
_SEPARATORS = "\t;,|"
_SNIFFED_ROWS = 200
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)


@dataclass(frozen=True)
class Row:
    line: int
    cells: list[str]
    reads_as_prose: bool = False
    """Whether its separators stand as in a sentence: before a space, or among a number's thousands."""

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def read_unicode(path: Path, label: str) -> str:
    """Every line of the result ends in a line feed alone."""
    content = path.read_bytes()
    try:
        return content.decode(json.detect_encoding(content)).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeError:
        raise InvalidInput(f"{label} is not valid Unicode. Save it as UTF-8.") from None


def read_rows(text: str, label: str, separator: str | None = None) -> list[Row]:
    """Without the empty ones. By default, the separator is the one that splits the rows most evenly."""
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    if hint := re.match(r'"?sep=(.)"?\n', text, re.IGNORECASE):  # Excel's own way to name it.
        separator, text = hint[1], text[hint.end() - 1 :]
    separator = separator or _likeliest_separator(text)
    try:
        return _split(text, label, separator, csv.QUOTE_MINIMAL)
    except InvalidInput:
        if separator != "\t":
            raise
    # Programs that write tabs seldom quote, so there a stray quotation mark is part of the text.
    return _split(text, label, separator, csv.QUOTE_NONE)


def usual_width(rows: Sequence[Row]) -> int:
    """The commonest number of filled cells, and the larger of two that are as common."""
    counts = Counter(len(row.filled) for row in rows)
    return max(counts, key=lambda width: (counts[width], width), default=0)


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def plain_name(name: str) -> str:
    """The one spelling of a column's or a field's name."""
    return re.sub(r"[\s_-]", "", name).lower()


def _split(text: str, label: str, separator: str, quoting: Any) -> list[Row]:
    lines = io.StringIO(text).readlines()
    reader = csv.reader(lines, delimiter=separator, quoting=quoting, skipinitialspace=True, strict=True)
    punctuation = re.compile(rf'(?<!"){re.escape(separator)} (?! *")|(?<=\d),(?=\d{{3}}(?!\d))')
    rows, line = [], 1
    try:
        for cells in reader:
            typed = lines[line - 1]
            is_prose = separator in ",;|" and 0 < len(punctuation.findall(typed)) >= typed.count(separator)
            rows.append(Row(line, [cell.strip() for cell in cells], is_prose))
            line = reader.line_num + 1
    except csv.Error:
        raise InvalidInput(
            f"line {line} of {label} has a quotation mark that does not enclose its cell. "
            "Put the whole cell in quotes, and double those inside it."
        ) from None
    return [row for row in rows if row.filled]


def _likeliest_separator(text: str) -> str:
    best, most_even = ",", 0.5
    for separator in _SEPARATORS:
        widths: Counter[int] = Counter()
        with suppress(csv.Error):
            rows = filter(None, csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True))
            widths.update(map(len, islice(rows, _SNIFFED_ROWS)))
        split = max((count for width, count in widths.items() if width > 1), default=0)
        # A tie goes to the earlier: commas are common inside cells, and tabs are not.
        if split > most_even * widths.total():
            best, most_even = separator, split / widths.total()
    return best
