"""Samples of a tensor model from a table of numbers, in which each row is an example."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine import TensorInfo
from engine.errors import InvalidInput
from service.builds.tables import MOST_TITLE_ROWS, Row, is_number, plain_name, read_rows, usual_width
from service.errors import quoted

_NOT_FEATURES = frozenset({"", "id", "index", "unnamed:0", "label", "class", "target", "y"})
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_TEXTS_NEED_A_FOLDER = "Texts need the model's folder, with its tokenizer.json."

Feed = dict[str, NDArray[Any]]


def read_table(content: str, label: str, inputs: Sequence[TensorInfo]) -> list[Feed]:
    """One request with all the rows, or as many as the model's fixed batch size makes of them."""
    rows = read_rows(content, label)
    width = usual_width(rows)
    is_data = [len(row.filled) >= width and any(map(is_number, row.cells)) for row in rows]
    if True not in is_data[: MOST_TITLE_ROWS + 2]:
        raise InvalidInput(f"{label} does not begin with rows of numbers. {_TEXTS_NEED_A_FOLDER}")
    start = is_data.index(True)
    if _counts_its_columns(rows[start]):
        start += 1
    elif stray := next(filter(_is_mostly_values, rows[:start]), None):
        raise InvalidInput(f"line {stray.line} of {label} has fewer numbers than the rows below it.")
    header = (
        rows[start - 1] if start and len(rows[start - 1].filled) >= max(width - 1, min(width, 2)) else None
    )
    body = rows[start:]
    if not body:
        raise InvalidInput(f"{label} has a header and no rows.")
    arrays = {
        info.name: _array(body, columns, info, label)
        for info, columns in zip(inputs, _columns(header, body, inputs, label), strict=True)
    }
    batch = next((info.shape[0] for info in inputs if info.shape and isinstance(info.shape[0], int)), None)
    if len(inputs) == 1 and _is_one_example(inputs[0]):
        return [{name: example} for name, array in arrays.items() for example in array]
    if batch and len(body) % batch:
        raise InvalidInput(f"{label} has {len(body):,} rows, and the model takes exactly {batch} at a time.")
    step = batch or len(body)
    return [
        {name: array[first : first + step] for name, array in arrays.items()}
        for first in range(0, len(body), step)
    ]


def _counts_its_columns(row: Row) -> bool:
    """pandas calls columns 0, 1, 2 and so on, if they have no names. A label or an id may stand beside them."""
    names = [cell for cell in row.filled if plain_name(cell) not in _NOT_FEATURES]
    return len(names) > 2 and names == [str(number) for number in range(len(names))]


def _is_mostly_values(row: Row) -> bool:
    return 2 * sum(map(is_number, row.filled)) > len(row.filled) and not _counts_its_columns(row)


def _is_one_example(info: TensorInfo) -> bool:
    """Whether the input has no dimension for the batch."""
    return (
        info.shape is not None and len(info.shape) < 2 and all(isinstance(size, int) for size in info.shape)
    )


def _example_shape(info: TensorInfo) -> list[int]:
    sizes = [None] if info.shape is None else info.shape if _is_one_example(info) else info.shape[1:]
    return [size if isinstance(size, int) else -1 for size in sizes]


def _columns(
    header: Row | None, body: Sequence[Row], inputs: Sequence[TensorInfo], label: str
) -> list[list[int]]:
    """For each input, the columns that fill it."""
    names = [plain_name(cell) for cell in header.cells] if header else []
    if len(inputs) != 1:
        if missing := [info.name for info in inputs if names.count(plain_name(info.name)) != 1]:
            raise InvalidInput(
                f"the model has {len(inputs)} inputs, so {label} needs a header with one column for each, and it "
                f"lacks {quoted(missing[0])}. For inputs of several numbers, send an .npz."
            )
        return [[names.index(plain_name(info.name))] for info in inputs]

    shape = _example_shape(inputs[0])
    everything = range(max(len(row.cells) for row in body))
    # A column without any number holds labels or notes.
    numeric = [column for column in everything if any(is_number(row.cell(column)) for row in body)]
    features = [
        column for column in numeric if not header or plain_name(header.cell(column)) not in _NOT_FEATURES
    ]
    for columns in (features, numeric):
        if columns and (-1 in shape or len(columns) == math.prod(shape)):
            return [columns]
    raise InvalidInput(
        f"{label} has {len(numeric)} columns of numbers, and input {quoted(inputs[0].name)} takes "
        f'{math.prod(shape)} for each example. Leave other columns out, or call them "label" or "id" in a header.'
    )


def _array(body: Sequence[Row], columns: Sequence[int], info: TensorInfo, label: str) -> NDArray[Any]:
    if info.dtype == "string":
        values = np.array([[row.cell(column) for column in columns] for row in body])
    else:
        commas = [(row, column) for row in body for column in columns if "," in row.cell(column)]
        if commas and all(_THOUSANDS.fullmatch(row.cell(column)) for row, column in commas):
            raise _bad_cell(
                *commas[0], label, "whose comma may mark thousands or decimals. Write it without one"
            )
        values = np.array([[_number(row, column, label) for column in columns] for row in body])
    try:
        return values.reshape(len(body), *_example_shape(info))
    except ValueError:
        raise InvalidInput(
            f"a row of {label} does not say how to fill input {quoted(info.name)} {info.shape}. Send an .npz."
        ) from None


def _number(row: Row, column: int, label: str) -> int | float:
    if not is_number(cell := row.cell(column)):
        raise _bad_cell(row, column, label, "which is not a number")
    return int(cell) if re.fullmatch(r"[-+]?\d{1,18}", cell) else float(cell.replace(",", "."))


def _bad_cell(row: Row, column: int, label: str, fault: str) -> InvalidInput:
    return InvalidInput(
        f"line {row.line}, column {column + 1} of {label} holds {quoted(row.cell(column))}, {fault}."
    )
