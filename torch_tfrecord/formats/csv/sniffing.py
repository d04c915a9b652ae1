"""Reading the top of a CSV file to find its delimiter, its decimal mark and where its table starts."""

from __future__ import annotations

import codecs
import itertools
import re
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from torch_tfrecord.errors import CorruptRecordError, DataError, quote
from torch_tfrecord.formats.csv.cells import BAD_QUOTE, Dialect, RowFramer
from torch_tfrecord.formats.text import ENCODING_FIX
from torch_tfrecord.records import LENGTH, START, new_table
from torch_tfrecord.storage.diagnosis import foreign_file
from torch_tfrecord.storage.framer import Damage
from torch_tfrecord.storage.shard import Shard
from torch_tfrecord.storage.streams import Opener

DELIMITERS = "\t;|,"  # where several fit, commas are more likely to be inside the values
_ROWS = 100
_HEAD_BYTES = 2**16
_LINE = re.compile(rb"[^\r\n]*(\r\n?|\n|$)")
_EXCEL_HINT = re.compile(rb'"?sep=([^\r\n])"?(\r\n?|\n)')
_COMMA_NUMBER = re.compile(r"[+-]?\d*,\d+([eE][+-]?\d+)?")
_POINT_NUMBER = re.compile(r"[+-]?\d*\.\d+([eE][+-]?\d+)?")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


class Row(NamedTuple):
    start: int
    stop: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


@dataclass
class Top:
    """The first rows of a file, after those that the user skips."""

    path: str
    data: bytes
    start: int
    delimiter: str
    rows: list[Row]

    def line(self, row: Row) -> int:
        return count_lines(self.data[: row.start]) + 1

    def error(self, row: Row, cause: str) -> DataError:
        text = self.data[row.start : row.stop].decode(errors="replace")
        shown = quote(text if len(text) <= 80 else f"{text[:77]}...")
        return DataError(f"line {self.line(row)} ({shown}) {cause}", path=self.path)

    def width(self) -> int:
        return _usual_width(self.rows)[1]

    def decimal(self) -> str:
        """A comma only where it cannot be the delimiter, and some number shows that it is not for thousands."""
        cells = [(row, cell) for row in self.rows for cell in row.cells] if self.delimiter != "," else []
        commas = [(row, cell) for row, cell in cells if _COMMA_NUMBER.fullmatch(cell)]
        if len(commas) <= sum(bool(_POINT_NUMBER.fullmatch(cell)) for _, cell in cells):
            return "."
        if all(_THOUSANDS.fullmatch(cell) for _, cell in commas):
            cause = f"holds {commas[0][1]}, whose comma may mark decimals or thousands."
            raise self.error(commas[0][0], f'{cause} Pass decimal=",", or save it without thousands separators.')
        return ","


def count_lines(data: bytes) -> int:
    return data.count(b"\n") + data.count(b"\r") - data.count(b"\r\n")


def read_top(shard: Shard, opener: Opener, delimiter: str | None, skip_rows: int, limit: int) -> Top:
    size = _HEAD_BYTES
    while True:
        try:
            data, whole = opener.read_head(shard, size)
        except Damage as damage:
            raise CorruptRecordError(damage.cause, path=shard.path, record=0, offset=0) from None
        if guess := foreign_file(data):
            raise CorruptRecordError(f"it is not CSV. {guess}", path=shard.path, record=0, offset=0)
        top = _top(shard.path, data, whole, delimiter, skip_rows, limit)
        if len(top.rows) >= 10 or len(data) < size or size > 2 * limit:
            break
        size *= 8
    if not top.rows and data[top.start :].strip(b" \t\r\n" + top.delimiter.encode()):
        cause = f"the first row is over max_record_bytes={limit}, or {BAD_QUOTE}"
        raise CorruptRecordError(cause, path=shard.path, record=0, offset=top.start)
    first = data[: top.rows[0].stop] if top.rows else b""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or first.count(0) * 3 > len(first):
        raise DataError(f"line 1 is not UTF-8 text. {ENCODING_FIX}", path=shard.path)
    return top


def _top(path: str, data: bytes, whole: bool, delimiter: str | None, skip_rows: int, limit: int) -> Top:
    start = len(codecs.BOM_UTF8) * data.startswith(codecs.BOM_UTF8)
    for line in itertools.islice(_LINE.finditer(data, start), skip_rows):
        start = line.end()
    if (hint := _EXCEL_HINT.match(data, start)) and hint[1].isascii():
        start, delimiter = hint.end(), delimiter or hint[1].decode()
    present = delimiter or [mark for mark in DELIMITERS if mark.encode() in data] or ","
    tops = [Top(path, data, start, mark, _rows(data, start, whole, mark, limit)) for mark in present]
    best = max(tops, key=_fit)
    if delimiter is None and _fit(best)[0] < 0.5:  # one column
        best = Top(path, data, start, ",", _rows(data, start, whole, ",", limit))
    if delimiter is None and _has_decimal_commas_only(best):
        best = Top(path, data, start, ";", _rows(data, start, whole, ";", limit))
    return best


def _fit(top: Top) -> tuple[float, int]:
    """The share of rows that the delimiter splits alike, and how many it could split at all."""
    count, width = _usual_width(top.rows)
    body = list(itertools.dropwhile(lambda row: len(row.cells) == 1, top.rows))
    return (count / max(len(body), len(top.rows) / 2, 2) if width > 1 else 0), len(body)


def _has_decimal_commas_only(top: Top) -> bool:
    """One name above rows such as 1,5: a single column, saved where the delimiter would have been ";"."""
    if top.delimiter != "," or len(top.rows) < 2 or len(top.rows[0].cells) > 1:
        return False
    return all(re.fullmatch(rb"[+-]?\d+(,\d+)?", top.data[row.start : row.stop]) for row in top.rows[1:])


def _usual_width(rows: list[Row]) -> tuple[int, int]:
    """How many rows have the commonest number of fields, and that number."""
    return max(((count, width) for width, count in Counter(len(row.cells) for row in rows).items()), default=(0, 0))


def _rows(data: bytes, start: int, whole: bool, delimiter: str, limit: int) -> list[Row]:
    """The rows up to the first that is not well formed."""
    table, framer = new_table(_ROWS), RowFramer(0, delimiter, limit)
    try:
        count, _ = framer.split(np.frombuffer(data, np.uint8)[start:], table, whole, False)
    except Damage:
        return []
    dialect = Dialect(delimiter, ".", ())
    spans = [(start + first, start + first + length) for first, length in table[:count, [START, LENGTH]].tolist()]
    return [Row(first, stop, dialect.cells(data[first:stop])) for first, stop in spans]
