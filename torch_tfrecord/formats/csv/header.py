"""Deciding whether a CSV file has a header, and on which row."""

from __future__ import annotations

import itertools
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from torch_tfrecord.errors import quote
from torch_tfrecord.formats.csv.cells import Row, has_gap, is_nearly_number, number
from torch_tfrecord.formats.csv.dialect import USUAL_MISSING
from torch_tfrecord.formats.csv.framing import RowFramer
from torch_tfrecord.formats.csv.sniffing import Top

_NUMERIC_WORDS = re.compile(r"[+-]?(inf|infinity)|true|false", re.IGNORECASE)
_YEAR = re.compile(r"(1[89]|2[01])\d\d", re.ASCII)
_BETWEEN_WORDS = re.compile(r"(?<=[^\W\d_])[ _]+(?=[^\W_])|(?<=\d)[ _]+(?=[^\W\d_])")
_TITLE_ROWS = 20  # how far down a header is looked for
_ASK = "Pass header=True if it names the columns, header=False if it is data, or skip_rows={line} if it is neither."


class Expectation(NamedTuple):
    """What the caller knows about the columns."""

    names: Sequence[str] = ()  # that a header would hold
    numeric: Sequence[bool] = ()  # for each column, if they are taken in order
    na_values: Sequence[str] = ()


class _Clue(Enum):
    """How a cell compares with the column below it."""

    WORD_OVER_NUMBERS = auto()
    LABEL_OVER_NUMBERS = auto()  # a year far from all values, or one of 0, 1, 2 over fractions
    NUMBER_OVER_NUMBERS = auto()
    REPEATED_TEXT = auto()
    SIMILAR_TEXT = auto()
    RARE_TEXT = auto()  # like only a stray cell or two
    OTHER_TEXT = auto()
    OUTLYING_TEXT = auto()  # a word over dates or codes, or over a few classes that it is not one of


def fold(name: str) -> str:
    """A column's name without what people and programs change in passing."""
    return _BETWEEN_WORDS.sub("", " ".join(unicodedata.normalize("NFKC", name).casefold().split()))


def find_header(top: Top, header: bool | None, expected: Expectation) -> tuple[Row | None, int]:
    """The header's row, if there is one, and where the data starts. Both are below any title."""
    if header is False or not top.rows:
        return None, top.start
    place = _place_of_names(top, expected)
    is_header = True
    if place is None:
        place = _below_title(top, header, expected)
        is_header = header or _decide(top, place, expected)
    row = top.rows[place]
    if not is_header:
        return None, row.start if place else top.start
    if fix := _row_names_fix(top, place):
        cause = f"has {len(row.cells)} fields, and the rows below have {top.width}."
        raise top.error(row, f"{cause}{fix} Otherwise quote values that hold the delimiter, or check delimiter=.")
    if header is None:
        _refuse_second_header(top, place + 1, expected)
    return row, row.stop


def _place_of_names(top: Top, expected: Expectation) -> int | None:
    """The row that holds every expected name, unless data may lie above it."""
    wanted = set(map(fold, expected.names))
    for place, row in enumerate(top.rows[:_TITLE_ROWS] if wanted else ()):
        if wanted <= set(map(fold, row.cells)):
            return place if not (place and _has_numbers(row)) or _verdict(top, place, expected) else None
        if not _is_title(row, top) and not _verdict(top, place, expected):
            break
    return None


def _below_title(top: Top, header: bool | None, expected: Expectation) -> int:
    rows, first = top.rows, top.rows[0]
    place = next((i for i, row in enumerate(rows[:_TITLE_ROWS]) if not _is_title(row, top)), 0)
    if not place or _verdict(top, place, expected):
        return place
    # A damaged first row is as narrow as a title, so with no header below it a title must be set apart.
    is_apart = all(row.is_comment for row in rows[:place]) or has_gap(
        top.data, rows[place - 1], rows[place], rows[place:]
    )
    if is_apart and all(row.is_note for row in rows[:place]):
        top.refuse_damage(top.start, rows[place].start, RowFramer(0, top.dialect, top.limit))
        return place
    if top.dialect.short_rows:
        return 0
    fix = f"If it is a title, pass skip_rows={top.line(rows[place]) - 1}."
    if len(first.cells) != top.width and (len(first.cells) == 1 or not _has_numbers(first)):
        cause = f"has {len(first.cells)} fields, and the rows below have {top.width}.{_row_names_fix(top, 0)}"
        raise top.error(first, f'{cause} {fix} Otherwise check delimiter=, which is ";" with decimal commas.')
    if header is None and first.filled == 1 and top.width > 2 and _verdict(top, 0, expected):
        raise top.error(first, f"names only one of {top.width} columns. {fix} Otherwise pass header=True.")
    return 0


def _row_names_fix(top: Top, place: int) -> str:
    """What to do if a row is one field short of all those below it, as the header of R's `write.table` is."""
    row, below = top.rows[place], top.rows[place + 1 :]
    if len(below) < 2 or not all(len(other.cells) == len(row.cells) + 1 and other.cells[-1] for other in below):
        return ""
    names = ", ".join(map(quote, ["row", *row.cells[:8]])) + ", ..." * (len(row.cells) > 8)
    return f" If they start with row names, as R writes them, pass skip_rows={top.line(row)} and names=[{names}]."


def _decide(top: Top, place: int, expected: Expectation) -> bool:
    row, verdict = top.rows[place], _verdict(top, place, expected)
    if not set(map(fold, expected.names)).isdisjoint(map(fold, row.cells)) and not _has_numbers(row):
        verdict = verdict or None  # a header with a misspelt name, or data that happens to hold a name
    if verdict is None or (not verdict and _may_number_columns(top, place)):
        raise top.error(row, f"may or may not be a header. {_ASK.format(line=top.line(row))}")
    return verdict


def _may_number_columns(top: Top, place: int) -> bool:
    """Whether a row is the 0, 1, 2 that pandas writes for unnamed columns, and the rows below do not carry it on."""
    first, *below = (row.cells for row in top.rows[place:])
    labels = first if first[0] else first[1:]
    if not below or labels != [str(field) for field in range(len(labels))] or not labels:
        return False
    if len(below) == 1 and below[0][0] not in ("1", str(len(first))):
        return True  # any two rows are evenly spaced
    return not all(_steps_evenly(column) for column in zip(first, *below, strict=False))


def _steps_evenly(column: Sequence[str]) -> bool:
    values = [value for value in map(number, column) if value is not None]
    steps = [right - left for left, right in itertools.pairwise(values)]
    return len(values) == len(column) and all(math.isclose(step, steps[0]) for step in steps)


def _refuse_second_header(top: Top, place: int, expected: Expectation) -> None:
    """Words there fail as bad cells. Years, and dashes for "no unit", would pass for data."""
    if place + 1 >= len(top.rows):
        return
    row = top.rows[place]
    is_dashes = len(row.cells) > 1 and set(row.cells) - {""} == {"-"} and "-" not in expected.na_values
    is_years = any(map(_YEAR.fullmatch, row.cells)) and _Clue.OUTLYING_TEXT in _clues(top, place, expected)
    if is_dashes or (is_years and _verdict(top, place, expected)):
        line = top.line(row)
        fix = f"skip_rows={line - 1} if it names the columns, or skip_rows={line} and names= if it is neither"
        raise top.error(row, f"may be units or a second header. Pass header=True if it is data, {fix}.")


def _is_number(cell: str) -> bool:
    return is_nearly_number(cell) or bool(_NUMERIC_WORDS.fullmatch(cell))


def _has_numbers(row: Row) -> bool:
    return any(map(_is_number, row.cells))


def _is_title(row: Row, top: Top) -> bool:
    """Narrower than the table, or padded to its width by a spreadsheet."""
    widest = max(other.filled for other in top.rows)
    if len(row.cells) < top.width:
        return row.filled < widest
    return row.filled <= (2 if widest > 3 else 1) < widest and not row.cells[-1] and not _has_numbers(row)


def _verdict(top: Top, place: int, expected: Expectation) -> bool | None:
    """Whether a row differs in kind from those below it. None where the file leaves that open."""
    clues = _clues(top, place, expected)
    words, numbers = clues[_Clue.WORD_OVER_NUMBERS], clues[_Clue.NUMBER_OVER_NUMBERS]
    repeated, outlying = clues[_Clue.REPEATED_TEXT], clues[_Clue.OUTLYING_TEXT]
    if words:
        return True if words > repeated and not numbers else None
    if repeated:
        return False
    if numbers:
        is_odd = outlying or clues[_Clue.OTHER_TEXT] or _is_lone_row_of_years(top, place)
        return None if is_odd and not any(expected.numeric) else False
    if labels := clues[_Clue.LABEL_OVER_NUMBERS]:  # one odd number proves nothing, and 0, 1 may well be data
        has_years = any(map(_YEAR.fullmatch, top.rows[place].cells))
        is_backed = clues[_Clue.OTHER_TEXT] or clues[_Clue.RARE_TEXT] or 1 < labels < clues.total()
        return True if outlying or (has_years and is_backed) else None
    if outlying:
        return True
    if any(expected.numeric) or not clues:
        return False
    return True if place + 1 == len(top.rows) and not expected.numeric else None


def _is_lone_row_of_years(top: Top, place: int) -> bool:
    """Such as "country,2020,2021" with nothing below, which an export of no rows leaves."""
    cells = top.rows[place].cells
    numbers = list(filter(_is_number, cells))
    return place + 1 == len(top.rows) and len(numbers) < len(cells) and all(map(_YEAR.fullmatch, numbers))


def _clues(top: Top, place: int, expected: Expectation) -> Counter[_Clue]:
    row, missing = top.rows[place], {"", *USUAL_MISSING, *expected.na_values}
    below = [other.cells for other in top.rows[place + 1 :] if other.cells != row.cells]
    counts_up = _counts_up(row)
    clues: Counter[_Clue] = Counter()
    for field, cell in enumerate(row.cells):
        if cell in missing:
            continue
        column = [cells[field] for cells in below if field < len(cells) and cells[field] not in missing]
        declared = field < len(expected.numeric) and expected.numeric[field]
        if declared or (2 * sum(map(_is_number, column)) > len(column) if column else _is_number(cell)):
            clues[_number_clue(cell, column, counts_up)] += 1
        else:
            clues[_text_clue(cell, column)] += 1
    return clues


def _number_clue(cell: str, column: list[str], counts_up: bool) -> _Clue:
    if not _is_number(cell):
        return _Clue.WORD_OVER_NUMBERS
    if len(column) >= 3 and (counts_up or _YEAR.fullmatch(cell)):
        is_far = _YEAR.fullmatch(cell) and not any(1500 <= (number(other) or 0) <= 2500 for other in column)
        if is_far or (counts_up and not any(other.lstrip("-").isdigit() for other in column)):
            return _Clue.LABEL_OVER_NUMBERS
    return _Clue.NUMBER_OVER_NUMBERS


def _text_clue(cell: str, column: list[str]) -> _Clue:
    counts, shape, shapes = Counter(column), _shape(cell), Counter(map(_shape, column))
    if cell in counts:
        return _Clue.REPEATED_TEXT
    is_word_over_codes = len(column) >= 3 and "9" not in shape and all("9" in other for other in shapes)
    if is_word_over_codes or (len(column) >= 10 * len(counts) > 10 and min(counts.values()) >= 3):
        return _Clue.OUTLYING_TEXT
    is_phrase = len(cell.split()) > 3 and any(len(other.split()) > 3 for other in column)
    if is_phrase or not column or shapes[shape] >= min(max(shapes.values()), 3):
        return _Clue.SIMILAR_TEXT
    return _Clue.RARE_TEXT if shape in shapes else _Clue.OTHER_TEXT


def _shape(cell: str) -> str:
    """The kinds of character in a cell's start: "AK-12" gives "A-9"."""
    kinds = ("9" if c.isdigit() else "A" if c.isupper() else "a" if c.isalpha() else c for c in cell[:40])
    return "".join(kind for kind, _ in itertools.groupby(kinds))


def _counts_up(row: Row) -> bool:
    """Such as the 0, 1, 2 that pandas writes for unnamed columns."""
    cells = [cell for cell in row.cells if _is_number(cell)]
    if len(cells) < 2 or not all(cell.isdecimal() for cell in cells):
        return False
    return all(int(left) + 1 == int(right) for left, right in itertools.pairwise(cells))
