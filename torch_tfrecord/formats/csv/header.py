"""Reading the first rows of a CSV file, and finding its delimiter and its header from them.

This is the first thing that is done with each file. A header is a row that holds the names that the user expects, or
that differs in kind from the rows below it, as words above numbers do. Titles and comments may come before it. In this
file, `place` is an index into `FileHead.rows`.
"""

from __future__ import annotations

import codecs
import itertools
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import CorruptRecordError, DataError, quote
from torch_tfrecord.formats.csv.dialect import (
    BAD_QUOTE,
    MAX_COLUMNS,
    USUAL_MISSING,
    WHITESPACE,
    CsvOptions,
    Dialect,
    is_nearly_number,
    number,
)
from torch_tfrecord.formats.csv.framing import Row, RowFramer, count_lines, has_gap, start_of_last_lines
from torch_tfrecord.formats.text import refuse_wide_encodings
from torch_tfrecord.records import LENGTH, START, new_table
from torch_tfrecord.storage.damage import Damage, foreign_file, unread_format
from torch_tfrecord.storage.stores import Shard
from torch_tfrecord.storage.streams import Opener

_OTHER_DELIMITERS = "\t;|"  # these win over a comma that fits as well, since values often hold commas
_HEAD_ROWS = 100
_HEAD_BYTES = 2**16
_WHOLE_BYTES = 2**20  # a file up to this size is read to its end at once
_LINE = re.compile(rb"[^\r\n]*(\r\n?|\n|$)")
_EXCEL_HINT = re.compile(rb'"?sep=([\t !#-~])"?[,;\t]*(\r\n?|\n)', re.IGNORECASE)  # a first line of "sep=;"
SPACES_FIX = f'pass delimiter="{WHITESPACE}" if any run of blanks separates them, or delimiter=" " if each space does'

_NUMERIC_WORDS = re.compile(r"[+-]?(inf|infinity)|true|false", re.IGNORECASE)
_YEAR = re.compile(r"(1[89]|2[01])\d\d", re.ASCII)
_BETWEEN_WORDS = re.compile(r"(?<=[^\W\d_])[ _]+(?=[^\W_])|(?<=\d)[ _]+(?=[^\W\d_])")
_TITLE_ROWS = 20  # how far down a header is looked for
_ASK = "Pass header=True if it names the columns, header=False if it is data, or skip_rows={line} if it is neither."


@dataclass
class FileHead:
    """The first bytes of a CSV file, and the rows that one dialect finds in them."""

    path: str
    data: bytes  # from the start of the file
    is_whole: bool  # whether that is all of the file
    start: int  # of the first row, after a byte order mark and the lines that the user skips
    dialect: Dialect
    limit: int  # the most bytes that a row may have
    has_no_header: bool  # whether that is known already, so that a bad first row can be passed over

    @cached_property
    def rows(self) -> list[Row]:
        """The first hundred rows that are well formed."""
        spans = itertools.chain.from_iterable(part.tolist() for part in self.spans(self.start, _HEAD_ROWS))
        rows: list[Row] = []
        for start, stop in spans:
            if stop - start < MAX_COLUMNS or self.dialect.width(self.data[start:stop]) <= MAX_COLUMNS:
                rows.append(self.row(start, stop))
            elif not (rows or self.has_no_header):
                break
            if len(rows) == _HEAD_ROWS:
                break
        return rows

    @cached_property
    def width(self) -> int:
        """The number of fields that most rows have or, with `short_rows`, that the widest has."""
        if self.dialect.short_rows:
            return max((len(row.cells) for row in self.rows), default=0)
        return _usual_width(self.rows)[1]

    def read_with(self, **marks: Any) -> FileHead:
        """The same bytes, read with some fields of the dialect changed."""
        return replace(self, dialect=replace(self.dialect, **marks))

    def without_footer(self, lines: int | None, padding: bytes) -> FileHead:
        """The same head without its last `lines`, if it is the whole file."""
        if not (self.is_whole and lines):
            return self
        return replace(self, data=self.data[: max(start_of_last_lines(self.data, lines, padding), self.start)])

    def row(self, start: int, stop: int) -> Row:
        return Row(start, stop, self.dialect.cells(self.data[start:stop]))

    def text(self, row: Row) -> bytes:
        return self.data[row.start : row.stop]

    def line(self, row: Row) -> int:
        """The number of the line on which a row starts, from 1."""
        return count_lines(self.data[: row.start]) + 1

    def error(self, row: Row, cause: str, hint: bool = True) -> DataError:
        """An error that quotes `row` and goes on with `cause`. With `hint`, it also names options that may help."""
        hints = self._hints(row) if hint else ()
        place = f"line {self.line(row)} ({quote(row.excerpt(self.data))})"
        return DataError(" ".join([place, cause, *hints]), path=self.path)

    def _hints(self, row: Row) -> Iterator[str]:
        """Yield the options that may suit this file better. A wrong dialect makes a file fail in many ways."""
        if len(self.text(row).splitlines()) > 1:
            yield "If quotes are text in this file, pass quote=None."
        if self.width == 1 or self.dialect.delimiter in (" ", "\t"):
            spaced = self.read_with(delimiter=WHITESPACE)
            if _fit(spaced)[0] > 0.9 and (spaced.width != self.width or _fit(spaced) > _fit(self)):
                yield f"If spaces align the columns, {SPACES_FIX}."
        if self.width == 1 and b"\t" in self.text(row):
            yield 'If tabs separate the columns and rows differ in length, pass delimiter="\\t" and short_rows=True.'
        elif not self.dialect.short_rows and _usual_width(self.rows)[0] < len(self.rows):
            yield "If rows may lack their last cells, pass short_rows=True."

    def spans(self, start: int, at_once: int) -> Iterator[Array]:
        """Yield the start and stop of the well-formed rows from `start` on, as arrays of up to `at_once` rows.

        Bad rows are passed over. But if the very first row is bad and may be a header, nothing is found.
        """
        data, table = np.frombuffer(self.data, np.uint8), new_table(at_once)
        framer = RowFramer(0, self.dialect, self.limit)
        may_resume, damages = self.has_no_header, 0
        while damages < _HEAD_ROWS:
            try:
                count, used = framer.split(data[start:], table, self.is_whole, False)
            except Damage:
                count, used = 0, framer.resync(data[start:])[0] if may_resume else 0
                damages += 1
            yield start + table[:count, [START, LENGTH]].cumsum(axis=1)
            if not used:
                return
            start, may_resume = start + used, may_resume or count > 0

    def refuse_damage(self, start: int, stop: int, framer: RowFramer) -> None:
        """Raise if the lines between `start` and `stop`, which lie above the data, have a stray quote.

        They are never read as records, so rows that such a quote has swallowed would be lost unseen.
        """
        data, table = np.frombuffer(self.data, np.uint8), new_table(_HEAD_ROWS)
        try:
            while used := framer.split(data[start:stop], table, True, False)[1]:
                start += used
        except Damage as damage:
            cause = f"line {count_lines(self.data[:start]) + 1}: {damage.cause} Pass over a title with skip_rows=."
            raise CorruptRecordError(cause, path=self.path, record=0, offset=start) from None


def read_file_head(shard: Shard, opener: Opener, options: CsvOptions, limit: int, has_no_header: bool) -> FileHead:
    """Read the first rows of a shard, and find its delimiter unless `options` give it. Raises if it is not CSV."""
    dialect = options.dialect
    size = _HEAD_BYTES if shard.size > _WHOLE_BYTES else _WHOLE_BYTES + 1
    while True:  # read more, until there are enough rows to judge by
        try:
            data, whole = opener.read_head(shard, size)
        except Damage as damage:
            raise CorruptRecordError(damage.cause, path=shard.path, record=0, offset=0) from None
        if found := unread_format(data):
            raise DataError(found, path=shard.path)
        if guess := foreign_file(data):
            raise CorruptRecordError(f"it is not CSV. {guess}", path=shard.path, record=0, offset=0)
        refuse_wide_encodings(data, shard.path)
        start, named = _start_of_rows(data, options.skip_rows)
        head = FileHead(shard.path, data, whole, start, dialect, limit, has_no_header)
        if not dialect.delimiter:
            commas = head.read_with(delimiter=",").without_footer(options.skip_footer, f",{_OTHER_DELIMITERS}".encode())
            head = head.read_with(delimiter=named) if named else _with_best_delimiter(commas)
        if whole and options.skip_footer:
            head = replace(head, data=data).without_footer(options.skip_footer, head.dialect.separators)
            data = head.data
        if len(head.rows) >= (10 if size < _WHOLE_BYTES else 2) or len(data) < size or size - start > 2 * limit:
            break
        size = min(8 * size, start + 2 * limit + 1)
    if not head.rows and data[start:].strip(b" \t\r\n" + head.dialect.separators):
        cause = f"the first row is over max_record_bytes={limit} or {MAX_COLUMNS} fields, or {BAD_QUOTE}"
        if b'" "' in data[start : start + 2**10]:
            cause += f" If spaces separate the columns, {SPACES_FIX}."
        line = count_lines(data[: len(data) - len(data[start:].lstrip())]) + 1
        raise CorruptRecordError(f"line {line}: {cause}", path=shard.path, record=0, offset=start)
    return head


def _start_of_rows(data: bytes, skip_rows: int) -> tuple[int, str | None]:
    """Where the rows start, and the delimiter if a line that is meant for Excel names it."""
    start = len(codecs.BOM_UTF8) * data.startswith(codecs.BOM_UTF8)
    for line in itertools.islice(_LINE.finditer(data, start), skip_rows):
        start = line.end()
    hint = _EXCEL_HINT.match(data, start)
    return (hint.end(), hint[1].decode()) if hint else (start, None)


def _with_best_delimiter(commas: FileHead) -> FileHead:
    """Return the head as read with the delimiter that fits best. `commas` is the head as read with commas."""
    taken = (commas.dialect.quote, commas.dialect.escape)
    marks = [mark for mark in _OTHER_DELIMITERS if mark.encode() in commas.data and mark not in taken]
    others = [commas.read_with(delimiter=mark) for mark in marks]
    best = max([*others, commas], key=_fit)
    fit = _fit(best)[0]
    for other in others:
        if fit < 1 and not other.rows and _fit(other.read_with(quote=None))[0] == 1:
            return other  # its first row has a stray quote, which is then what the error names
    if fit < 0.5 and commas.dialect.short_rows:
        best = max([*others, commas], key=lambda head: sum(len(row.cells) > 1 for row in head.rows))
    elif fit < 0.5:  # one column
        best = commas
    return commas.read_with(delimiter=";") if _has_decimal_commas_only(best) else best


def _fit(head: FileHead) -> tuple[float, int]:
    """How well the head's delimiter fits, as a key to sort by.

    First comes the fraction of rows that it splits into the usual number of fields, and then the number of rows from
    the first one that it splits at all.
    """
    count, width = _usual_width(head.rows)
    body = list(itertools.dropwhile(lambda row: len(row.cells) == 1, head.rows))
    return (count / max(len(body), len(head.rows) / 2, 2) if width > 1 else 0), len(body)


def _has_decimal_commas_only(head: FileHead) -> bool:
    """Whether the file is one name above values such as 1,5 and 2, or 0,05.

    That is a single column with decimal commas, saved by a program whose delimiter would have been ";".
    """
    cells = [head.text(row) for row in head.rows[1:]]
    if head.dialect.delimiter != "," or not cells or len(head.rows[0].cells) > 1:
        return False
    is_one_column = any(b"," not in cell or re.search(rb",0\d", cell) for cell in cells)
    return is_one_column and all(re.fullmatch(rb"[+-]?\d+(,\d+)?", cell) for cell in cells)


def _usual_width(rows: list[Row]) -> tuple[int, int]:
    """How many rows have the commonest number of fields, and that number."""
    return max(((count, width) for width, count in Counter(len(row.cells) for row in rows).items()), default=(0, 0))


class ExpectedColumns(NamedTuple):
    """What the user's arguments say about a file's columns."""

    names: Sequence[str] = ()  # that a header would hold
    numeric: Sequence[bool] = ()  # whether each column is declared as numbers, if features take them in order
    na_values: Sequence[str] = ()


class _Clue(Enum):
    """How a cell compares with the column below it."""

    WORD_OVER_NUMBERS = auto()
    LABEL_OVER_NUMBERS = auto()  # a year far from all values, or one of 0, 1, 2 over fractions
    NUMBER_OVER_NUMBERS = auto()
    REPEATED_TEXT = auto()  # the same text is further down
    SIMILAR_TEXT = auto()  # it has the same kinds of character as the cells below
    RARE_TEXT = auto()  # it is similar to only a stray cell or two
    OTHER_TEXT = auto()  # it is similar to none
    OUTLYING_TEXT = auto()  # a word over dates or codes, or over a few classes that it is not one of


def fold(name: str) -> str:
    """A column's name without what people and programs change in passing, for comparing names.

    "Sepal Length", "sepal_length" and "SepalLength" all give "sepallength".
    """
    return _BETWEEN_WORDS.sub("", " ".join(unicodedata.normalize("NFKC", name).casefold().split()))


def find_header(head: FileHead, header: bool | None, expected: ExpectedColumns) -> tuple[Row | None, int]:
    """Return the header's row, if there is one, and the offset at which the data starts. Both are below any title.

    `header` is the user's option. If it is None and the file leaves the question open, this raises.
    """
    if header is False or not head.rows:
        return None, head.start
    place = _row_with_names(head, expected)
    is_header = True
    if place is None:
        place = _row_below_title(head, header, expected)
        is_header = header or _decide(head, place, expected)
    row = head.rows[place]
    if not is_header:
        return None, row.start if place else head.start
    if fix := _row_names_fix(head, place):
        cause = f"has {len(row.cells)} fields, and the rows below have {head.width}."
        raise head.error(row, f"{cause}{fix} Otherwise quote values that hold the delimiter, or check delimiter=.")
    if header is None:
        _refuse_second_header(head, place + 1, expected)
    return row, row.stop


def _row_with_names(head: FileHead, expected: ExpectedColumns) -> int | None:
    """The place of the row that holds every expected name. None if there is none, or if data may lie above it."""
    wanted = set(map(fold, expected.names))
    for place, row in enumerate(head.rows[:_TITLE_ROWS] if wanted else ()):
        if wanted <= set(map(fold, row.cells)):
            may_be_data = place and _has_numbers(row) and not _looks_like_header(head, place, expected)
            return None if may_be_data else place
        if not _is_title(row, head) and not _looks_like_header(head, place, expected):
            break
    return None


def _row_below_title(head: FileHead, header: bool | None, expected: ExpectedColumns) -> int:
    """The place of the first row that is no title. Raises if the rows above it may be titles or damaged data."""
    rows, first = head.rows, head.rows[0]
    place = next((i for i, row in enumerate(rows[:_TITLE_ROWS]) if not _is_title(row, head)), 0)
    if not place or _looks_like_header(head, place, expected):
        return place
    # A damaged first row is as narrow as a title. So with no header, a title must be a comment or have a gap below it.
    are_comments = all(row.is_comment for row in rows[:place])
    is_apart = are_comments or has_gap(head.data, rows[place - 1], rows[place], rows[place:])
    if is_apart and all(row.is_note for row in rows[:place]):
        head.refuse_damage(head.start, rows[place].start, RowFramer(0, head.dialect, head.limit))
        return place
    if head.dialect.short_rows:
        return 0
    fix = f"If it is a title, pass skip_rows={head.line(rows[place]) - 1}."
    if len(first.cells) != head.width and (len(first.cells) == 1 or not _has_numbers(first)):
        cause = f"has {len(first.cells)} fields, and the rows below have {head.width}.{_row_names_fix(head, 0)}"
        raise head.error(first, f'{cause} {fix} Otherwise check delimiter=, which is ";" with decimal commas.')
    if header is None and first.filled == 1 and head.width > 2 and _looks_like_header(head, 0, expected):
        raise head.error(first, f"names only one of {head.width} columns. {fix} Otherwise pass header=True.")
    return 0


def _row_names_fix(head: FileHead, place: int) -> str:
    """Advice for a row that is one field short of all below it, as the header of R's `write.table` is. Else empty."""
    row, below = head.rows[place], head.rows[place + 1 :]
    if len(below) < 2 or not all(len(other.cells) == len(row.cells) + 1 and other.cells[-1] for other in below):
        return ""
    names = ", ".join(map(quote, ["row", *row.cells[:8]])) + ", ..." * (len(row.cells) > 8)
    return f" If they start with row names, as R writes them, pass skip_rows={head.line(row)} and names=[{names}]."


def _decide(head: FileHead, place: int, expected: ExpectedColumns) -> bool:
    """Whether a row is the header. Raises if that cannot be told."""
    row, verdict = head.rows[place], _looks_like_header(head, place, expected)
    if not set(map(fold, expected.names)).isdisjoint(map(fold, row.cells)) and not _has_numbers(row):
        verdict = verdict or None  # a header with a misspelt name, or data that happens to hold a name
    if verdict is None or (not verdict and _may_number_columns(head, place)):
        raise head.error(row, f"may or may not be a header. {_ASK.format(line=head.line(row))}")
    return verdict


def _may_number_columns(head: FileHead, place: int) -> bool:
    """Whether a row is the 0, 1, 2 that pandas writes for unnamed columns, and the rows below do not carry it on."""
    first, *below = (row.cells for row in head.rows[place:])
    labels = first if first[0] else first[1:]
    if not below or labels != [str(field) for field in range(len(labels))] or not labels:
        return False
    if len(below) == 1 and below[0][0] not in ("1", str(len(first))):
        return True  # any two rows are evenly spaced
    return not all(_steps_evenly(column) for column in zip(first, *below, strict=False))


def _steps_evenly(column: Sequence[str]) -> bool:
    """Whether the cells are numbers with equal differences, such as 0, 3, 6."""
    values = [value for value in map(number, column) if value is not None]
    steps = [right - left for left, right in itertools.pairwise(values)]
    return len(values) == len(column) and all(math.isclose(step, steps[0]) for step in steps)


def _refuse_second_header(head: FileHead, place: int, expected: ExpectedColumns) -> None:
    """Raise if the row below the header may hold units, or be a second header.

    Words in such a row will fail as bad cells anyway. But years, and dashes for "no unit", would pass for data.
    """
    if place + 1 >= len(head.rows):
        return
    row = head.rows[place]
    is_dashes = len(row.cells) > 1 and set(row.cells) - {""} == {"-"} and "-" not in expected.na_values
    is_years = any(map(_YEAR.fullmatch, row.cells)) and _Clue.OUTLYING_TEXT in _clues(head, place, expected)
    if is_dashes or (is_years and _looks_like_header(head, place, expected)):
        line = head.line(row)
        fix = f"skip_rows={line - 1} if it names the columns, or skip_rows={line} and names= if it is neither"
        raise head.error(row, f"may be units or a second header. Pass header=True if it is data, {fix}.")


def _is_number(cell: str) -> bool:
    return is_nearly_number(cell) or bool(_NUMERIC_WORDS.fullmatch(cell))


def _has_numbers(row: Row) -> bool:
    return any(map(_is_number, row.cells))


def _is_title(row: Row, head: FileHead) -> bool:
    """Whether a row is narrower than the data, or is a cell or two that a spreadsheet has padded to full width."""
    widest = max(other.filled for other in head.rows)
    if len(row.cells) < head.width:
        return row.filled < widest
    return row.filled <= (2 if widest > 3 else 1) < widest and not row.cells[-1] and not _has_numbers(row)


def _looks_like_header(head: FileHead, place: int, expected: ExpectedColumns) -> bool | None:
    """Whether a row differs in kind from those below it. None if the file leaves that open."""
    clues = _clues(head, place, expected)
    words, numbers = clues[_Clue.WORD_OVER_NUMBERS], clues[_Clue.NUMBER_OVER_NUMBERS]
    repeated, outlying = clues[_Clue.REPEATED_TEXT], clues[_Clue.OUTLYING_TEXT]
    if words:
        return True if words > repeated and not numbers else None
    if repeated:
        return False
    if numbers:
        is_odd = outlying or clues[_Clue.OTHER_TEXT] or _is_lone_row_of_years(head, place)
        return None if is_odd and not any(expected.numeric) else False
    if labels := clues[_Clue.LABEL_OVER_NUMBERS]:  # one odd number proves nothing, and 0, 1 may well be data
        has_years = any(map(_YEAR.fullmatch, head.rows[place].cells))
        is_backed = clues[_Clue.OTHER_TEXT] or clues[_Clue.RARE_TEXT] or 1 < labels < clues.total()
        return True if outlying or (has_years and is_backed) else None
    if outlying:
        return True
    if any(expected.numeric) or not clues:
        return False
    return True if place + 1 == len(head.rows) and not expected.numeric else None


def _is_lone_row_of_years(head: FileHead, place: int) -> bool:
    """Whether a row is like "country,2020,2021" and has nothing below it, as in an export of no rows."""
    cells = head.rows[place].cells
    numbers = list(filter(_is_number, cells))
    return place + 1 == len(head.rows) and len(numbers) < len(cells) and all(map(_YEAR.fullmatch, numbers))


def _clues(head: FileHead, place: int, expected: ExpectedColumns) -> Counter[_Clue]:
    """Compare each cell of a row with the column below it, and count the results."""
    row, missing = head.rows[place], {"", *USUAL_MISSING, *expected.na_values}
    below = [other.cells for other in head.rows[place + 1 :] if other.cells != row.cells]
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
    counts, pattern, patterns = Counter(column), _pattern(cell), Counter(map(_pattern, column))
    if cell in counts:
        return _Clue.REPEATED_TEXT
    is_word_over_codes = len(column) >= 3 and "9" not in pattern and all("9" in other for other in patterns)
    if is_word_over_codes or (len(column) >= 10 * len(counts) > 10 and min(counts.values()) >= 3):
        return _Clue.OUTLYING_TEXT
    is_phrase = len(cell.split()) > 3 and any(len(other.split()) > 3 for other in column)
    if is_phrase or not column or patterns[pattern] >= min(max(patterns.values()), 3):
        return _Clue.SIMILAR_TEXT
    return _Clue.RARE_TEXT if pattern in patterns else _Clue.OTHER_TEXT


def _pattern(cell: str) -> str:
    """The kinds of character in a cell's start: "AK-12" gives "A-9"."""
    kinds = ("9" if c.isdigit() else "A" if c.isupper() else "a" if c.isalpha() else c for c in cell[:40])
    return "".join(kind for kind, _ in itertools.groupby(kinds))


def _counts_up(row: Row) -> bool:
    """Whether a row's numbers go up by one, as do the 0, 1, 2 that pandas writes for unnamed columns."""
    cells = [cell for cell in row.cells if _is_number(cell)]
    if len(cells) < 2 or not all(cell.isdecimal() for cell in cells):
        return False
    return all(int(left) + 1 == int(right) for left, right in itertools.pairwise(cells))
