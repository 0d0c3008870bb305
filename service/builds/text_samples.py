"""Sample texts as users keep them: lines of text, a table with labels beside the texts, or JSON Lines."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from engine import TaskInfo
from engine.errors import InvalidInput, TooLarge
from service.builds.tables import (
    MOST_TITLE_ROWS,
    Row,
    is_number,
    plain_name,
    read_rows,
    read_unicode,
    usual_width,
)
from service.errors import MalformedRequest, quoted
from service.storage.records import Blob, text_suffix
from service.wire.documents import parse_json

Text = str | tuple[str, str]

_MAX_DEPTH = 64
_QUERIES = ("query", "question")
_DOCUMENTS = ("document", "text", "passage", "doc", "context", "answer", "positive")
_PAIR_NAMES = (
    ("text", "textpair"),
    *((query, document) for query in _QUERIES for document in _DOCUMENTS),
    ("premise", "hypothesis"),
    ("sentence1", "sentence2"),
    ("text1", "text2"),
    ("texta", "textb"),
    ("anchor", "positive"),
)
_TEXT_NAMES = frozenset(
    {*_QUERIES, *_DOCUMENTS, "texts", "sentence", "sentences", "input", "content", "review", "message"}
) - {"positive"}  # Alone, it is a label.
_LABEL_NAMES = frozenset({"label", "labels", "labeltext", "class", "category", "target", "score", "id"})
_WORD = re.compile(r"[\w./+:-]{1,40}", re.ASCII)
_MOST_WORDS_IN_LABEL = 3
_NAME_THE_COLUMNS = (
    'Add a header that calls the texts\' column "text", or a pair\'s columns "text" and "text_pair".'
)


@dataclass(frozen=True)
class Reader:
    """What the model that reads the texts does with two of them in a row."""

    pairs: Literal["together", "apart", "never"]
    labels: Collection[str] = ()

    @classmethod
    def of(cls, task: TaskInfo) -> "Reader":
        if task.tasks[0] == "rerank" or task.entailment is not None:
            return cls("together", task.labels)
        return cls("never" if task.labels else "apart", task.labels)


def read_texts(path: Path, blob: Blob, reader: Reader) -> list[Text]:
    label, suffix = f"the sample {quoted(blob.name)}", text_suffix(blob)
    content = read_unicode(path, label)
    if suffix != ".jsonl" and _has_csv_header(content):
        suffix = ".csv"
    if suffix == ".jsonl":
        texts = _by_line(
            content, label, lambda line: _from_json(line, lambda fields: _named_fields(fields, reader))
        )
    elif suffix == ".txt" and "\t" not in content:
        # A text ends with its line, so a quotation mark that is left open never joins two.
        lines = enumerate(content.split("\n"), 1)
        rows = [Row(number, row.cells) for number, line in lines for row in read_rows(line, label, "\t")]
        texts = _from_table(rows, label, reader)
    else:
        rows = read_rows(content, label, None if suffix == ".csv" else "\t")
        texts = _from_table(rows, label, reader, is_table=suffix != ".txt", may_be_ragged=suffix != ".csv")
    if not texts:
        raise InvalidInput(f"{label} holds no text.")
    return texts


def read_texts_of_first_release(path: Path, blob: Blob) -> list[Text]:
    """A network that 0.1 stored was calibrated on these, and would answer differently with any others."""

    def from_columns(line: str) -> Text:
        first, *rest = (column.strip() for column in line.split("\t") if column.strip())
        return (first, rest[0]) if rest else first

    def pick(fields: dict[str, Any]) -> Any:
        fields = {name.lower(): field for name, field in fields.items()}
        pairs = (names for names in (("text", "text_pair"), ("query", "document")) if {*names} <= {*fields})
        return next(([fields[name] for name in names] for names in pairs), fields.get("text"))

    label, is_json = f"the sample {quoted(blob.name)}", text_suffix(blob) == ".jsonl"
    read = (lambda line: _from_json(line, pick)) if is_json else from_columns
    return _by_line(read_unicode(path, label), label, read)


def _has_csv_header(content: str) -> bool:
    """Such as "text,label", in a file that is named as another kind."""
    cells = re.split("[,;|]", content.lstrip().partition("\n")[0].replace('"', ""))
    known = _TEXT_NAMES | _LABEL_NAMES | {name for pair in _PAIR_NAMES for name in pair}
    return (
        len(cells) > 1
        and all(map(_WORD.fullmatch, cells))
        and any(plain_name(cell) in known for cell in cells)
    )


def _by_line(content: str, label: str, read: Callable[[str], Text]) -> list[Text]:
    texts = []
    for number, line in enumerate(map(str.strip, content.split("\n")), 1):
        try:
            texts += [read(line)] if line else []
        except ValueError as error:
            raise InvalidInput(f"line {number} of {label} {error}.") from None
    return texts


def _from_json(line: str, pick: Callable[[dict[str, Any]], Any]) -> Text:
    try:
        value = parse_json(line.encode(errors="replace"), _MAX_DEPTH, "")
    except TooLarge:
        raise ValueError(f"nests deeper than {_MAX_DEPTH}") from None
    except MalformedRequest as error:
        cause = str(error).strip().replace(" line 1 column", " column")
        raise ValueError(f"{cause} Put one whole value on each line") from None
    match pick(value) if isinstance(value, dict) else value:
        case str(text) | [str(text)]:
            return text
        case [str(first), str(second)]:
            return first, second
    raise ValueError('is not a string, a pair of them, {"text": ...} or {"query": ..., "document": ...}')


def _half_a_pair(fields: dict[str, Any], reader: Reader) -> str | None:
    """Whether a model of pairs would get one text, while a sentence beside it under another name is dropped."""
    names = list(fields)
    if reader.pairs != "together" or len(places := _named_places(names)) != 1:
        return None
    [known] = (names[place] for place in places)
    for name, value in fields.items():
        is_sentence = isinstance(value, str) and len(value.split()) > _MOST_WORDS_IN_LABEL
        if is_sentence and name != known and plain_name(name) not in _LABEL_NAMES:
            return (
                f'has {quoted(known)} and {quoted(name)}. If they are a pair, call them "text" and "text_pair", '
                "and otherwise leave one out"
            )
    return None


def _named_fields(fields: dict[str, Any], reader: Reader) -> list[Any]:
    given = [(name, value) for name, value in fields.items() if value is not None]
    if fault := _half_a_pair(dict(given), reader):
        raise ValueError(fault)
    return [given[place][1] for place in _named_places([name for name, _ in given])]


def _named_places(names: Sequence[str]) -> list[int]:
    """Where the text is, or the two of a pair. Empty if no name says so."""
    plain = [plain_name(name) for name in names]
    pair = next((pair for pair in _PAIR_NAMES if {*pair} <= {*plain}), None)
    found = [place for place, name in enumerate(plain) if name in (pair or _TEXT_NAMES)]
    if len(found) > (2 if pair else 1):
        listed = " and ".join(quoted(names[place]) for place in found[:5])
        raise ValueError(f'has {listed}. Call only the text "text", or a pair "text" and "text_pair"')
    return [plain.index(name) for name in pair] if pair else found


def _from_table(
    rows: list[Row], label: str, reader: Reader, *, is_table: bool = False, may_be_ragged: bool = False
) -> list[Text]:
    if found := _named_header(rows, label):
        start, columns = found
        header, rows = rows[start], rows[start + 1 :]
        _check_width(rows, len(header.cells), label)
        if rows and (fault := _half_a_pair(dict(zip(header.cells, rows[0].cells, strict=False)), reader)):
            raise InvalidInput(f"line {header.line} of {label} {fault}.")
        return [text for row in rows if (text := _text_in(row, columns, label))]
    if all(len(row.filled) == 1 for row in rows):
        if rows and plain_name(rows[0].filled[0]) in _LABEL_NAMES:
            raise InvalidInput(
                f"{label} has only the column {quoted(rows[0].filled[0])}. {_NAME_THE_COLUMNS}"
            )
        has_header = is_table and len(rows) > 2 and _is_header([Row(row.line, row.filled) for row in rows])
        return [row.filled[0] for row in rows[has_header:]]

    body = _without_titles(rows)
    if _may_be_sentences(body, reader):
        raise InvalidInput(
            f"line {body[0].line} of {label} may be one text with its punctuation, or {len(body[0].filled)} "
            f"columns. {_NAME_THE_COLUMNS} For a plain text on each line, use a .txt file."
        )
    if any(len(row.filled) != len(body[0].filled) for row in body):
        if not may_be_ragged:  # The commas are likely the texts' own.
            raise _ambiguous(max(body, key=lambda row: len(row.filled)), label)
        return [_from_ragged_row(row, label, reader) for row in rows]
    body = [Row(row.line, row.filled) for row in body]
    names = body.pop(0).cells if _is_header(body) else [""] * len(body[0].cells)
    columns = _text_columns(body, names, reader)
    if len(columns) not in ((1,) if reader.pairs == "never" else (1, 2)):
        raise _ambiguous(body[0], label)
    return [_text_in(row, columns, label) for row in body]


def _named_header(rows: Sequence[Row], label: str) -> tuple[int, list[int]] | None:
    """Its position among the rows, and its columns of text. Only titles may stand above it."""
    for start, row in enumerate(rows[: MOST_TITLE_ROWS + 1]):
        try:
            if columns := _named_places(row.cells):
                return start, columns
        except ValueError as error:
            raise InvalidInput(f"line {row.line} of {label} {error}.") from None
        if len(row.filled) >= usual_width(rows) > 1:
            break
    return None


def _without_titles(rows: list[Row]) -> list[Row]:
    start = next(index for index, row in enumerate(rows) if len(row.filled) > 1)
    return rows[start:] if start <= MOST_TITLE_ROWS and start < len(rows) - start else rows


def _may_be_sentences(rows: Sequence[Row], reader: Reader) -> bool:
    """Unless a label's name, or one of the model's own labels in each row, shows that they have columns."""
    labels = {name.lower() for name in reader.labels}
    has_header = any(plain_name(cell) in _LABEL_NAMES for cell in rows[0].cells)
    are_labelled = all(any(cell.lower() in labels for cell in row.cells) for row in rows)
    return 2 * sum(row.reads_as_prose for row in rows) >= len(rows) and not (has_header or are_labelled)


def _is_header(rows: Sequence[Row]) -> bool:
    """Whether the first row has a name above a column of numbers, or only words above sentences."""
    first, *rest = rows
    if not rest or any(map(is_number, first.cells)):
        return False
    columns = list(zip(*(row.cells for row in rest), strict=True))
    return (
        any(plain_name(cell) in _LABEL_NAMES for cell in first.cells)
        or any(all(map(is_number, column)) for column in columns)
        or (
            all(
                _WORD.fullmatch(cell) and cell not in column
                for cell, column in zip(first.cells, columns, strict=True)
            )
            and any(all(" " in cell for cell in column) for column in columns)
        )
    )


def _text_columns(rows: Sequence[Row], names: Sequence[str], reader: Reader) -> list[int]:
    columns = dict(enumerate(zip(*(row.cells for row in rows), strict=True)))
    labels = {name.lower() for name in reader.labels}
    columns = {
        place: cells
        for place, cells in columns.items()
        if plain_name(names[place]) not in _LABEL_NAMES
        and not all(is_number(cell) or cell.lower() in labels for cell in cells)
    }
    # A query may be one word, and is often repeated, so a model of pairs keeps two columns.
    wanted = 2 if reader.pairs == "together" else 1
    likely = [place for place, cells in columns.items() if not _look_like_labels(cells)]
    return likely if wanted <= len(likely) else list(columns)


def _look_like_labels(cells: Sequence[str]) -> bool:
    are_brief = all(len(cell.split()) <= _MOST_WORDS_IN_LABEL for cell in cells)
    return all(map(_WORD.fullmatch, cells)) or (are_brief and 2 * len(set(cells)) <= len(cells))


def _from_ragged_row(row: Row, label: str, reader: Reader) -> Text:
    first, *rest = row.filled
    if not rest:
        return first
    if len(rest) > 1 or reader.pairs == "never" or is_number(rest[0]):
        raise _ambiguous(row, label)
    return first, rest[0]


def _check_width(rows: Sequence[Row], width: int, label: str) -> None:
    for row in rows:
        if any(row.cells[width:]):
            raise InvalidInput(
                f"line {row.line} of {label} has more cells than the header's {width}. "
                "Put a text that holds the separator in double quotes."
            )


def _text_in(row: Row, columns: Sequence[int], label: str) -> Text:
    first, *rest = map(row.cell, columns)
    if rest and rest[0] and not first:
        raise InvalidInput(f"line {row.line} of {label} has nothing in column {columns[0] + 1}.")
    return (first, rest[0]) if rest and rest[0] else first


def _ambiguous(row: Row, label: str) -> InvalidInput:
    return InvalidInput(
        f"line {row.line} of {label} has {len(row.filled)} columns, and nothing says which of them this model "
        f"should read. {_NAME_THE_COLUMNS} For a plain text on each line, use a .txt file without tabs."
    )
