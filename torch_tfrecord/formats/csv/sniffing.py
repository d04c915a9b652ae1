"""Reading the top of a CSV file to find its delimiter and its first rows."""

from __future__ import annotations

import codecs
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from torch_tfrecord.errors import CorruptRecordError, DataError, quote
from torch_tfrecord.formats.csv.cells import BAD_QUOTE, MAX_COLUMNS, Dialect, RowFramer
from torch_tfrecord.formats.csv.spelling import number
from torch_tfrecord.formats.text import refuse_wide_encodings
from torch_tfrecord.records import LENGTH, START, new_table
from torch_tfrecord.storage.diagnosis import foreign_file
from torch_tfrecord.storage.framer import Damage
from torch_tfrecord.storage.shard import Shard
from torch_tfrecord.storage.streams import Opener

_OTHER_DELIMITERS = "\t;|"  # these go first where several fit: commas are more likely to be inside the values
_ROWS = 100
_HEAD_BYTES = 2**16
_WHOLE_BYTES = 2**20  # a file up to this size is read to its end, where a spreadsheet may have left a footer
_LINE = re.compile(rb"[^\r\n]*(\r\n?|\n|$)")
_EXCEL_HINT = re.compile(rb'"?sep=([\t !#-~])"?[,;\t]*(\r\n?|\n)', re.IGNORECASE)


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


@dataclass
class Top:
    """The first rows of a file, after those that the user skips."""

    path: str
    data: bytes
    is_whole: bool
    start: int
    delimiter: str
    limit: int
    is_headless: bool  # so nothing hangs on its first row

    @cached_property
    def rows(self) -> list[Row]:
        return list(itertools.islice(self._rows(self.start), _ROWS))

    @cached_property
    def width(self) -> int:
        return _usual_width(self.rows)[1]

    def all_rows(self, start: int) -> list[Row]:
        return list(self._rows(start))

    def text(self, row: Row) -> bytes:
        return self.data[row.start : row.stop]

    def shown(self, row: Row) -> str:
        text = self.text(row).decode(errors="replace")
        return text if len(text) <= 80 else f"{text[:77]}..."

    def line(self, row: Row) -> int:
        return count_lines(self.data[: row.start]) + 1

    def error(self, row: Row, cause: str) -> DataError:
        return DataError(f"line {self.line(row)} ({quote(self.shown(row))}) {cause}", path=self.path)

    def has_gap(self, above: Row, below: Row, table: list[Row]) -> bool:
        """Whether an empty row lies between two rows. That means nothing if the `table` is double-spaced."""
        gaps = [
            count_lines(self.data[a.stop : b.start]) > 1 for a, b in ((above, below), *itertools.pairwise(table[:2]))
        ]
        return gaps[0] and not any(gaps[1:])

    def _rows(self, start: int) -> Iterator[Row]:
        """The rows that are well formed. If a header may be the first that is not, there are none."""
        data, table = np.frombuffer(self.data, np.uint8), new_table(_ROWS)
        framer, dialect = RowFramer(0, self.delimiter, self.limit), Dialect(self.delimiter)
        may_resume, damages = self.is_headless, 0
        while damages < _ROWS:
            try:
                count, used = framer.split(data[start:], table, self.is_whole, False)
            except Damage:
                count, used, damages = 0, framer.resync(data[start:])[0] * may_resume, damages + 1
            for first, length in table[:count, [START, LENGTH]].tolist():
                text = self.data[start + first : start + first + length]
                if text.count(ord(self.delimiter)) < MAX_COLUMNS or dialect.width(text) <= MAX_COLUMNS:
                    yield Row(start + first, start + first + length, dialect.cells(text))
                elif not may_resume:
                    return
                may_resume = True
            if not used:
                return
            start += used


def count_lines(data: bytes) -> int:
    return data.count(b"\n") + data.count(b"\r") - data.count(b"\r\n")


def read_top(shard: Shard, opener: Opener, delimiter: str | None, skip_rows: int, limit: int, headless: bool) -> Top:
    size = _HEAD_BYTES if shard.size > _WHOLE_BYTES else _WHOLE_BYTES + 1
    while True:
        try:
            data, whole = opener.read_head(shard, size)
        except Damage as damage:
            raise CorruptRecordError(damage.cause, path=shard.path, record=0, offset=0) from None
        if guess := foreign_file(data):
            raise CorruptRecordError(f"it is not CSV. {guess}", path=shard.path, record=0, offset=0)
        refuse_wide_encodings(data, shard.path)
        start, named = _start(data, skip_rows)
        top = Top(shard.path, data, whole, start, delimiter or named or ",", limit, headless)
        top = top if delimiter or named else _best_split(top)
        if len(top.rows) >= (10 if size < _WHOLE_BYTES else 2) or len(data) < size or size - start > 2 * limit:
            break
        size = min(8 * size, start + 2 * limit + 1)
    if not top.rows and data[start:].strip(b" \t\r\n" + top.delimiter.encode()):
        cause = f"the first row is over max_record_bytes={limit} or {MAX_COLUMNS} fields, or {BAD_QUOTE}"
        cause += ' If spaces separate the columns, pass delimiter=" ".' * (b'" "' in data[start : start + 2**10])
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
    others = [replace(commas, delimiter=mark) for mark in _OTHER_DELIMITERS if mark.encode() in commas.data]
    best = max([*others, commas], key=_fit)
    if _fit(best)[0] < 0.5:  # one column
        best = commas
    return replace(commas, delimiter=";") if _has_decimal_commas_only(best) else best


def _fit(top: Top) -> tuple[float, int]:
    """The share of rows that the delimiter splits alike, and how many it could split at all."""
    count, width = _usual_width(top.rows)
    body = list(itertools.dropwhile(lambda row: len(row.cells) == 1, top.rows))
    return (count / max(len(body), len(top.rows) / 2, 2) if width > 1 else 0), len(body)


def _has_decimal_commas_only(top: Top) -> bool:
    """One name above 1,5 and 2 or 0,05: a single column, saved where the delimiter would have been ";"."""
    cells = [top.text(row) for row in top.rows[1:]]
    if top.delimiter != "," or not cells or len(top.rows[0].cells) > 1:
        return False
    is_one_column = any(b"," not in cell or re.search(rb",0\d", cell) for cell in cells)
    return is_one_column and all(re.fullmatch(rb"[+-]?\d+(,\d+)?", cell) for cell in cells)


def _usual_width(rows: list[Row]) -> tuple[int, int]:
    """How many rows have the commonest number of fields, and that number."""
    return max(((count, width) for width, count in Counter(len(row.cells) for row in rows).items()), default=(0, 0))
