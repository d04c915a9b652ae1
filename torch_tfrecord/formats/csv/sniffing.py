"""Reading the first rows of a CSV file, and finding its delimiter from them.

This is the first thing that is done with each file. header.py and columns.py then work on the `FileHead`.
"""

from __future__ import annotations

import codecs
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import CorruptRecordError, DataError, quote
from torch_tfrecord.formats.csv.dialect import BAD_QUOTE, MAX_COLUMNS, WHITESPACE, CsvOptions, Dialect
from torch_tfrecord.formats.csv.framing import Row, RowFramer, count_lines, start_of_last_lines
from torch_tfrecord.formats.text import refuse_wide_encodings
from torch_tfrecord.records import LENGTH, START, new_table
from torch_tfrecord.storage.damage import Damage, foreign_file, unread_format
from torch_tfrecord.storage.shard import Shard
from torch_tfrecord.storage.streams import Opener

_OTHER_DELIMITERS = "\t;|"  # these win over a comma that fits as well, since values often hold commas
_HEAD_ROWS = 100
_HEAD_BYTES = 2**16
_WHOLE_BYTES = 2**20  # a file up to this size is read to its end at once
_LINE = re.compile(rb"[^\r\n]*(\r\n?|\n|$)")
_EXCEL_HINT = re.compile(rb'"?sep=([\t !#-~])"?[,;\t]*(\r\n?|\n)', re.IGNORECASE)  # a first line of "sep=;"
SPACES_FIX = f'pass delimiter="{WHITESPACE}" if any run of blanks separates them, or delimiter=" " if each space does'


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
        return DataError(
            " ".join([f"line {self.line(row)} ({quote(row.excerpt(self.data))})", cause, *hints]), path=self.path
        )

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
