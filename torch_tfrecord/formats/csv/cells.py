"""Numbers as people and spreadsheets write them: decimal commas, thousands separators, 5.0 for 5.

Lines and rows in a stretch of a CSV file.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import NamedTuple

from torch_tfrecord.formats.csv.dialect import Dialect

# Full-width digits and signs, the typographic minus, and the other spellings of two thousands separators.
_PLAIN = {code + 0xFEE0: chr(code) for code in b"0123456789+-.,"} | {0x2212: "-", 0x2019: "'", 0x202F: "\xa0"}
_REAL = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d{1,4})?", re.IGNORECASE | re.ASCII)
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([.,' \xa0])\d{3}(\1\d{3})*((?!\1)[.,]\d+)?", re.ASCII)
_EITHER_WAY = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}", re.ASCII)
_LIST = re.compile(r"\d+(,\d+){2,}")
_IDS = re.compile(r"(0|[1-9]\d*)(,(0|[1-9]\d*))+", re.ASCII)
_ACCOUNTANTS = re.compile(r"\((.+)\)|(.+)-")
_LONGEST = 100  # characters


def number(cell: str) -> float | None:
    """The value of a cell that is a number under some decimal mark. Where both marks fit, the one it holds."""
    text = cell.translate(_PLAIN) if len(cell) <= _LONGEST else ""
    if not _REAL.fullmatch(text) and (grouped := _GROUPED.fullmatch(text)):
        text = text.replace(grouped[1], "")
    return float(text.replace(",", ".")) if _REAL.fullmatch(text) else None


def is_nearly_number(cell: str) -> bool:
    negative = _ACCOUNTANTS.fullmatch(cell)
    return number(negative[1] or negative[2] if negative else cell) is not None


def reads_two_ways(cell: str) -> bool:
    """1,234 and 1.234 are each a fraction to some people and over a thousand to others."""
    return bool(_EITHER_WAY.fullmatch(cell))


def may_be_ids(cell: str) -> bool:
    """3,4 may be two ids. 3,04 and -3,4 are fractions."""
    return bool(_IDS.fullmatch(cell))


def find_decimal(rows: Sequence[Sequence[str]], delimiter: str, doubts_commas: bool) -> tuple[str, bool]:
    """The decimal mark, and whether some number proves it.

    With `doubts_commas` nobody has said that the cells are numbers, so between tabs 3,4 is no proof.
    """
    cells = [cell for row in rows for cell in row if ("," in cell or "." in cell) and len(cell) <= _LONGEST]
    marks = [_mark_shown(cell) for cell in cells]
    if marks.count(",") > marks.count(".") and delimiter != ",":
        is_shown = any(mark == "," and not may_be_ids(cell) for cell, mark in zip(cells, marks, strict=True))
        if delimiter == ";" or ((is_shown or not doubts_commas) and not _may_be_lists(rows)):
            return ",", True
    if "." in marks:
        return ".", True
    # Where semicolons are the custom, so is a point between thousands. Such a cell must not parse unasked.
    return "," if delimiter == ";" and any(reads_two_ways(cell) and "." in cell for cell in cells) else ".", False


def _mark_shown(cell: str) -> str | None:
    if reads_two_ways(cell):
        return None
    if _REAL.fullmatch(cell):
        return "," if "," in cell else "."
    grouped = _GROUPED.fullmatch(cell)
    if grouped and grouped[3]:
        return grouped[3][0]
    return "." if grouped and grouped[1] == "," else None  # 192.168.100.200 proves nothing


def _may_be_lists(rows: Sequence[Sequence[str]]) -> bool:
    """A column of labels holds 3, 17 and now and then 8,20. In one of fractions, most cells have a comma."""
    columns = zip(*(row for row in rows if len(row) == len(rows[-1])), strict=True)
    return not any(
        2 * sum(_mark_shown(cell) == "," for cell in column if "," in cell) >= sum(map(bool, column[1:])) > 0
        and not any(map(_LIST.fullmatch, column))
        for column in columns
    )


def respell(cell: str, dialect: Dialect, whole: bool, declared: bool) -> str | None:
    """The cell as the parser takes it, if it can mean only one number. With `whole`, that must be an integer.

    "100 200" may be a list or a telephone number, so it counts only in a column that is `declared` numeric.
    """
    text, mark = cell.strip().translate(_PLAIN), dialect.decimal
    if len(text) > _LONGEST or (reads_two_ways(text) and not dialect.is_decimal_sure):
        return None
    grouped = _GROUPED.fullmatch(text)
    if grouped and grouped[1] != mark and (declared or grouped[1] != " "):
        text = text.replace(grouped[1], "")
    elif dialect.delimiter == ";" and not dialect.is_decimal_sure:  # the first fraction comes late
        text = text.replace(",", mark)
    if not _REAL.fullmatch(text) or ("," if mark == "." else ".") in text:
        return None
    if not whole:
        return text
    value = Decimal(text.replace(",", "."))
    return str(int(value)) if value.adjusted() < 19 and value == value.to_integral_value() else None


class Row(NamedTuple):
    start: int
    stop: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))

    @property
    def is_note(self) -> bool:
        """Whether it is one piece of text, on a line of its own."""
        return self.filled == 1 and bool(self.cells[0]) and number(self.cells[0]) is None

    @property
    def is_comment(self) -> bool:
        return bool(re.match(r"#[ #]|```", self.cells[0]))

    def shown(self, data: bytes) -> str:
        text = data[self.start : self.stop].decode(errors="replace")
        return text if len(text) <= 80 else f"{text[:77]}..."


def count_lines(data: bytes) -> int:
    return data.count(b"\n") + data.count(b"\r") - data.count(b"\r\n")


def start_of_last_lines(data: bytes, count: int, padding: bytes) -> int:
    """Where the last `count` lines start, or 0. Those at the very end with only blanks or `padding` do not count."""
    start, stop = len(data), len(data.rstrip(b" \t\r\n" + padding))
    for _ in range(count):
        newline = data.rfind(b"\n", 0, stop)
        start = max(newline, data.rfind(b"\r", newline + 1, stop)) + 1
        if not start:
            break
        stop = start - 1 - data.endswith(b"\r\n", 0, start)
    return start


def has_gap(data: bytes, above: Row, below: Row, table: list[Row]) -> bool:
    """Whether an empty row lies between two rows. That means nothing if the `table` is double-spaced."""
    gaps = [count_lines(data[a.stop : b.start]) > 1 for a, b in ((above, below), *itertools.pairwise(table[:2]))]
    return gaps[0] and not any(gaps[1:])
