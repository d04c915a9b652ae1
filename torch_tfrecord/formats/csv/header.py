"""Deciding whether a CSV file has a header, and on which row."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from torch_tfrecord.formats.csv.cells import USUAL_MISSING
from torch_tfrecord.formats.csv.sniffing import Row, Top

_NUMBER = re.compile(r"[+-]?((\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?|inf|infinity)|true|false", re.IGNORECASE)
_TITLE_ROWS = 20  # how far down a header is looked for
_ASK = "Pass header=True if it names the columns, header=False if it is data, or skip_rows={line} if it is neither."


class Expectation(NamedTuple):
    """What the caller knows about the columns."""

    names: Sequence[str] = ()  # that a header would hold
    numeric: Sequence[bool] = ()  # for each column, if they are taken in order
    na_values: Sequence[str] = ()


def fold(name: str) -> str:
    """A column's name without what people and programs change in passing."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def find_header(top: Top, header: bool | None, expected: Expectation) -> Row | None:
    """The header's row, below any title, or None where the file starts with data."""
    if header is False or not top.rows:
        return None
    first, wanted = top.rows[0], {fold(name) for name in expected.names}
    hits = [len(wanted & set(map(fold, row.cells))) for row in top.rows[:_TITLE_ROWS]]
    if max(hits):
        place = hits.index(max(hits))
        if not place or (2 * max(hits) >= len(wanted) and all(_is_title(row, top) for row in top.rows[:place])):
            return top.rows[place]
    place = next((i for i, row in enumerate(top.rows[:_TITLE_ROWS]) if not _is_title(row, top)), 0)
    if place and _looks_like_header(top.rows[place], top.rows[place + 1 :], expected):
        return top.rows[place]
    if place and len(first.cells) != top.width() and (len(first.cells) == 1 or not _numbers_in(first)):
        lines = top.line(top.rows[place]) - 1
        cause = f"has {len(first.cells)} fields, and the rows below have {top.width()}."
        raise top.error(first, f"{cause} If it is a title, pass skip_rows={lines}. Otherwise check delimiter=.")
    verdict = header or _looks_like_header(first, top.rows[1:], expected)
    if verdict is None:
        raise top.error(first, f"may or may not be a header. {_ASK.format(line=top.line(first))}")
    return first if verdict else None


def _numbers_in(row: Row) -> int:
    return sum(bool(_NUMBER.fullmatch(cell)) for cell in row.cells)


def _is_title(row: Row, top: Top) -> bool:
    """Narrower than the table, or padded to its width by a spreadsheet."""
    widest = max(other.filled for other in top.rows)
    if len(row.cells) < top.width():
        return row.filled < widest
    return row.filled <= (2 if widest > 3 else 1) < widest and not _numbers_in(row) and not row.cells[-1]


def _looks_like_header(row: Row, below: list[Row], expected: Expectation) -> bool | None:
    """Whether the row differs in kind from those below it. None where the file leaves that open."""
    missing = {"", *USUAL_MISSING, *expected.na_values}
    words_over_numbers = numbers_over_numbers = 0
    repeats: list[bool] = []  # for each text column, whether the row's text comes again
    for field, cell in enumerate(row.cells):
        column = [
            other.cells[field] for other in below if field < len(other.cells) and other.cells[field] not in missing
        ]
        numeric = 2 * sum(bool(_NUMBER.fullmatch(other)) for other in column) > len(column)
        if not column and not expected.numeric:
            numeric = bool(_NUMBER.fullmatch(cell))
        if cell in missing:
            continue
        if numeric or (field < len(expected.numeric) and expected.numeric[field]):
            numbers_over_numbers += bool(_NUMBER.fullmatch(cell))
            words_over_numbers += not _NUMBER.fullmatch(cell)
        else:
            repeats.append(cell in column)
    if words_over_numbers:
        return None if numbers_over_numbers else True
    if _counts_up(row, below) or any(other.cells == row.cells for other in below if not numbers_over_numbers):
        return False if expected.numeric and not numbers_over_numbers else None
    if expected.numeric or not repeats or any(repeats):
        return False
    return True if not below and not numbers_over_numbers else None


def _counts_up(row: Row, below: list[Row]) -> bool:
    """Years, or the 0, 1, 2 that pandas writes for unnamed columns, over numbers that are not whole."""
    cells = [cell for cell in row.cells if cell]
    if (
        len(cells) < 2
        or len(below) < 3
        or not all(cell.isascii() and cell.isdigit() and len(cell) < 9 for cell in cells)
    ):
        return False
    consecutive = [int(cell) - int(cells[0]) for cell in cells] == list(range(len(cells)))
    return consecutive and not any(cell.lstrip("-").isdigit() for other in below for cell in other.cells[-2:])
