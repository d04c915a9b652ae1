"""Reading the top of a CSV file to find its delimiter and its first rows."""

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
from torch_tfrecord.formats.csv.cells import Row, count_lines, start_of_last_lines
from torch_tfrecord.formats.csv.dialect import BAD_QUOTE, MAX_COLUMNS, WHITESPACE, CsvOptions, Dialect
from torch_tfrecord.formats.csv.framing import RowFramer
from torch_tfrecord.formats.text import refuse_wide_encodings
from torch_tfrecord.records import LENGTH, START, new_table
from torch_tfrecord.storage.damage import Damage, foreign_file, unread_format
from torch_tfrecord.storage.shard import Shard
from torch_tfrecord.storage.streams import Opener

_OTHER_DELIMITERS = "\t;|"  # these go first where several fit: commas are more likely to be inside the values
_ROWS = 100
_HEAD_BYTES = 2**16
_WHOLE_BYTES = 2**20  # a file up to this size is read to its end at once
_LINE = re.compile(rb"[^\r\n]*(\r\n?|\n|$)")
_EXCEL_HINT = re.compile(rb'"?sep=([\t !#-~])"?[,;\t]*(\r\n?|\n)', re.IGNORECASE)
SPACES_FIX = f'pass delimiter="{WHITESPACE}" if any run of blanks separates them, or delimiter=" " if each space does'


@dataclass
class Top:
    """The first rows of a file, without those that the user skips."""

    path: str
    data: bytes
    is_whole: bool
    start: int
    dialect: Dialect
    limit: int
    is_headless: bool  # so nothing hangs on its first row

    @cached_property
    def rows(self) -> list[Row]:
        spans = itertools.chain.from_iterable(part.tolist() for part in self.spans(self.start, _ROWS))
        rows: list[Row] = []
        for start, stop in spans:
            if stop - start < MAX_COLUMNS or self.dialect.width(self.data[start:stop]) <= MAX_COLUMNS:
                rows.append(self.row(start, stop))
            elif not (rows or self.is_headless):
                break
            if len(rows) == _ROWS:
                break
        return rows

    @cached_property
    def width(self) -> int:
        if self.dialect.short_rows:
            return max((len(row.cells) for row in self.rows), default=0)
        return _usual_width(self.rows)[1]

    def read_with(self, **marks: Any) -> Top:
        return replace(self, dialect=replace(self.dialect, **marks))

    def without_footer(self, lines: int | None, padding: bytes) -> Top:
        if not (self.is_whole and lines):
            return self
        return replace(self, data=self.data[: max(start_of_last_lines(self.data, lines, padding), self.start)])

    def row(self, start: int, stop: int) -> Row:
        return Row(start, stop, self.dialect.cells(self.data[start:stop]))

    def text(self, row: Row) -> bytes:
        return self.data[row.start : row.stop]

    def line(self, row: Row) -> int:
        return count_lines(self.data[: row.start]) + 1

    def error(self, row: Row, cause: str, hint: bool = True) -> DataError:
        hints = self._hints(row) if hint else ()
        return DataError(
            " ".join([f"line {self.line(row)} ({quote(row.shown(self.data))})", cause, *hints]), path=self.path
        )

    def _hints(self, row: Row) -> Iterator[str]:
        """A file that is split at the wrong marks fails in many ways, so each error names the likely options."""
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
        """The start and stop of the rows that are well formed. If a header may be the first that is not, none."""
        data, table = np.frombuffer(self.data, np.uint8), new_table(at_once)
        framer, may_resume, damages = RowFramer(0, self.dialect, self.limit), self.is_headless, 0
        while damages < _ROWS:
            try:
                count, used = framer.split(data[start:], table, self.is_whole, False)
            except Damage:
                count, used, damages = 0, framer.resync(data[start:])[0] if may_resume else 0, damages + 1
            yield start + table[:count, [START, LENGTH]].cumsum(axis=1)
            if not used:
                return
            start, may_resume = start + used, may_resume or count > 0

    def refuse_damage(self, start: int, stop: int, framer: RowFramer) -> None:
        """Lines above the data are never read as rows, so a stray quote there would drop some unseen."""
        data, table = np.frombuffer(self.data, np.uint8), new_table(_ROWS)
        try:
            while used := framer.split(data[start:stop], table, True, False)[1]:
                start += used
        except Damage as damage:
            cause = f"line {count_lines(self.data[:start]) + 1}: {damage.cause} Pass over a title with skip_rows=."
            raise CorruptRecordError(cause, path=self.path, record=0, offset=start) from None


def read_top(shard: Shard, opener: Opener, options: CsvOptions, limit: int, headless: bool) -> Top:
    """The dialect's delimiter is found from the file if it is empty."""
    dialect = options.dialect
    size = _HEAD_BYTES if shard.size > _WHOLE_BYTES else _WHOLE_BYTES + 1
    while True:
        try:
            data, whole = opener.read_head(shard, size)
        except Damage as damage:
            raise CorruptRecordError(damage.cause, path=shard.path, record=0, offset=0) from None
        if found := unread_format(data):
            raise DataError(found, path=shard.path)
        if guess := foreign_file(data):
            raise CorruptRecordError(f"it is not CSV. {guess}", path=shard.path, record=0, offset=0)
        refuse_wide_encodings(data, shard.path)
        start, named = _start(data, options.skip_rows)
        top = Top(shard.path, data, whole, start, dialect, limit, headless)
        if not dialect.delimiter:
            commas = top.read_with(delimiter=",").without_footer(options.skip_footer, f",{_OTHER_DELIMITERS}".encode())
            top = top.read_with(delimiter=named) if named else _best_split(commas)
        if whole and options.skip_footer:
            top = replace(top, data=data).without_footer(options.skip_footer, top.dialect.separators)
            data = top.data
        if len(top.rows) >= (10 if size < _WHOLE_BYTES else 2) or len(data) < size or size - start > 2 * limit:
            break
        size = min(8 * size, start + 2 * limit + 1)
    if not top.rows and data[start:].strip(b" \t\r\n" + top.dialect.separators):
        cause = f"the first row is over max_record_bytes={limit} or {MAX_COLUMNS} fields, or {BAD_QUOTE}"
        if b'" "' in data[start : start + 2**10]:
            cause += f" If spaces separate the columns, {SPACES_FIX}."
        line = count_lines(data[: len(data) - len(data[start:].lstrip())]) + 1
        raise CorruptRecordError(f"line {line}: {cause}", path=shard.path, record=0, offset=start)
    return top


def _start(data: bytes, skip_rows: int) -> tuple[int, str | None]:
    """Where the rows start, and the delimiter if a line for Excel names it."""
    start = len(codecs.BOM_UTF8) * data.startswith(codecs.BOM_UTF8)
    for line in itertools.islice(_LINE.finditer(data, start), skip_rows):
        start = line.end()
    hint = _EXCEL_HINT.match(data, start)
    return (hint.end(), hint[1].decode()) if hint else (start, None)


def _best_split(commas: Top) -> Top:
    taken = (commas.dialect.quote, commas.dialect.escape)
    marks = [mark for mark in _OTHER_DELIMITERS if mark.encode() in commas.data and mark not in taken]
    others = [commas.read_with(delimiter=mark) for mark in marks]
    best = max([*others, commas], key=_fit)
    for other in others if _fit(best)[0] < 1 else ():
        if not other.rows and _fit(other.read_with(quote=None))[0] == 1:
            return other  # its first row has a stray quote, which is then what the error names
    if _fit(best)[0] < 0.5 and commas.dialect.short_rows:
        best = max([*others, commas], key=lambda top: sum(len(row.cells) > 1 for row in top.rows))
    elif _fit(best)[0] < 0.5:  # one column
        best = commas
    return commas.read_with(delimiter=";") if _has_decimal_commas_only(best) else best


def _fit(top: Top) -> tuple[float, int]:
    """The share of rows that the delimiter splits alike, and how many it could split at all."""
    count, width = _usual_width(top.rows)
    body = list(itertools.dropwhile(lambda row: len(row.cells) == 1, top.rows))
    return (count / max(len(body), len(top.rows) / 2, 2) if width > 1 else 0), len(body)


def _has_decimal_commas_only(top: Top) -> bool:
    """One name above 1,5 and 2 or 0,05: a single column, saved where the delimiter would have been ";"."""
    cells = [top.text(row) for row in top.rows[1:]]
    if top.dialect.delimiter != "," or not cells or len(top.rows[0].cells) > 1:
        return False
    is_one_column = any(b"," not in cell or re.search(rb",0\d", cell) for cell in cells)
    return is_one_column and all(re.fullmatch(rb"[+-]?\d+(,\d+)?", cell) for cell in cells)


def _usual_width(rows: list[Row]) -> tuple[int, int]:
    """How many rows have the commonest number of fields, and that number."""
    return max(((count, width) for width, count in Counter(len(row.cells) for row in rows).items()), default=(0, 0))
