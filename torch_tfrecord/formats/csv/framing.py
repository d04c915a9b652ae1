"""Finding the rows in a CSV file's bytes, and leaving out the lines at its end that are not data.

`RowFramer` finds rows, which may hold quoted line ends. `FooterFinder` decides where the data stops. A plain file's end
is read when the file is first opened, so its readers know where to stop. A compressed file's end cannot be reached
without the rest, so its last lines are held back as it is read. Both are judged by the same rule.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import DataError, quote
from torch_tfrecord.formats.csv.dialect import BAD_QUOTE, MAX_COLUMNS, USUAL_MISSING, Dialect, number
from torch_tfrecord.formats.text import skip_line
from torch_tfrecord.native import codes, core
from torch_tfrecord.reading.cursor import Framer, Framing
from torch_tfrecord.records import Records
from torch_tfrecord.storage.damage import Damage, too_large
from torch_tfrecord.storage.stores import Shard
from torch_tfrecord.storage.streams import Stream

_TOTAL = re.compile(r"(grand |sub[ -]?)?totals?\b|sum:?$", re.IGNORECASE)
_STATISTIC = re.compile(r"(average|avg|mean|median|count|(min|max)(imum)?|std|st ?dev)\b", re.IGNORECASE)
_LAST_LINES = 24  # in which a footer is looked for
_READ_BYTES = 2**14
_EVERY_FILE = "That applies to every file. If only some have a footer, delete it from those, or read them apart."
# Signs that quoted text is really one cell: thousands, punctuation, or a quote that a CSV writer has doubled.
_PROSE = re.compile(rb'\d,\d{3}\b|[,;] |""')
_JOINED = (
    "a quote here runs over {} lines that could each be a row. If quotes are text in this file, pass quote=None. "
    "If they enclose cells, say so with quote='\"'."
)
_BARE = (
    "the row has only delimiters, so it is a spacer or a sample with every value missing. Declare features= with a "
    "default for each to read such rows, or with one that has no default to pass over them."
)


@dataclass
class RowFramer(Framer):
    """Finds the rows of one CSV file. A record is a row without its line end, and empty lines are passed over."""

    start: int  # the bytes before the first row of data
    dialect: Dialect
    limit: int  # the most bytes that a row may have
    keep_bare: bool = False  # whether a bare row, which has nothing but delimiters, is a record
    width: int = 0  # the fields of a row, if rows are to be checked for stray quotes; see `_refuse_if_joined`
    line_at: Callable[[int], int] | None = None  # gives the line number of an offset, for errors
    refuses_bare: bool = False  # whether a bare row is an error, unless it is at the file's end
    stop: int | None = None  # the offset at which the footer starts, if that is known
    size: int = 0  # of the file, if `stop` is given
    footer: FooterFinder | None = None  # given if the footer must be found while the file is read
    labels: tuple[frozenset[str], ...] = ()  # for each column, the words that its first rows repeat
    on_joined: Callable[[], None] | None = None  # is called when a stray quote is found

    def __post_init__(self) -> None:
        self._syntax = self.dialect.syntax._replace(
            keep_bare=self.keep_bare, width=self.width, strict=self.refuses_bare
        )

    def where(self, offset: int) -> str:
        return f"line {self.line_at(offset)}: " if self.line_at else ""

    @property
    def framing(self) -> Framing:
        footer_bytes = 0 if self.stop is None else self.size - self.stop
        return Framing(codes.CSV_ROWS, self.start, footer_bytes, self.limit, 1, self._syntax)

    def without_footer(self, stream: Stream, offset: int) -> Stream:
        if self.footer:
            return _StreamWithoutFooter(stream, self.footer)
        return stream if self.stop is None else _StreamPrefix(stream, self.stop - offset)

    def split(self, data: Array, table: Array, final: bool, check: bool) -> tuple[int, int]:
        count, used, status = core.split_csv(data, table, self.limit, final, self._syntax)
        if status == codes.JOINED and not used:  # the first row is suspicious, so take it alone and look closer
            count, used, status = core.split_csv(data, table[:1], self.limit, final, self.dialect.syntax)
            self._refuse_if_joined(Records(data, table).payload(0))
        if not status or used:
            return count, used
        if status == codes.BARE_ROW:
            if data.tobytes().strip(b" \t\r\n" + self.dialect.separators):
                raise Damage(_BARE, fatal=True)
            return 0, len(data) if final or len(data) > self.limit else 0
        if status == codes.BAD_QUOTE:
            raise Damage(BAD_QUOTE, None)
        unclosed = "A quote in it is probably never closed: if quotes are text in this file, pass quote=None. "
        raise too_large(None, self.limit, None, unclosed if self.dialect.quote else "")

    def resync(self, data: Array) -> tuple[int, bool]:
        return skip_line(data, b"\r\n")

    def _refuse_if_joined(self, row: bytes) -> None:
        """Raise `Damage` if a stray quote seems to have joined several rows into this one.

        The C core has found that each line of `row` has a whole row's fields. With a delimiter such as a tab that is
        enough, since prose has no tabs. But prose has a comma or a semicolon in the right place now and then, so with
        those the first and last lines must also have similar cells.
        """
        lines = row.splitlines()
        first, last = map(replace(self.dialect, quote=None).cells, (lines[0], lines[-1]))
        pairs = list(zip(first, last, strict=False))
        agreeing = sum(above == below != "" or _kind(above) == _kind(below) == "number" for above, below in pairs)
        clash = any({_kind(above), _kind(below)} == {"number", "text"} for above, below in pairs)
        # The lines look like rows if some column agrees, or if both have one of the column's usual words.
        are_rows = agreeing > 0 or any(set(pair) <= labels for pair, labels in zip(pairs, self.labels, strict=False))
        is_standard = self.dialect.delimiter in (",", ";")
        if is_standard:
            if _PROSE.search(row) or len({line.count(self.dialect.separators) for line in lines}) > 1:
                is_joined = agreeing > 1
            else:
                is_joined = are_rows or (len(lines) > 2 and all(len(cell) > 1 for cell in first + last))
            if clash or not is_joined:
                return
        if self.on_joined:
            self.on_joined()
        # Where the quotes may be real, the later lines are pieces of a cell, and skipping must take them too.
        skip = None if are_rows and not is_standard else len(row)
        raise Damage(_JOINED.format(len(lines)), skip, gap=skip is not None)


def _kind(cell: str) -> str:
    if not cell or cell in USUAL_MISSING:
        return "missing"
    return "text" if number(cell) is None else "number"


class DataEnd(NamedTuple):
    """Where a file's data stops, and its footer starts."""

    stop: int  # an offset in the file
    notes: int = 0  # the rows of notes below `stop`, which are left out though the user gave no `skip_footer`


@dataclass(frozen=True)
class FooterFinder:
    """Decides which of one file's last lines are not data.

    With `skip_footer`, they are that many lines. Without it, notes that are set apart from the data are left out, and
    what may or may not be data, such as a row of totals, is an error.
    """

    path: str
    start: int  # the offset of the first row of data
    dialect: Dialect
    width: int  # the fields of a row
    lines: int | None  # the user's `skip_footer`
    limit: int  # the most bytes that a row may have

    @property
    def longest(self) -> int:
        """The most bytes at a file's end that are held or read in search of its footer."""
        return self.limit + 2**20

    def earliest_start(self, tail: bytes) -> int:
        """The place in `tail` before which all is data, whether the file ends with `tail` or goes on.

        It is 0 if `tail` has too few lines to tell.
        """
        return start_of_last_lines(tail, _LAST_LINES if self.lines is None else self.lines, self.dialect.separators)

    def end_in(self, tail: bytes, offset: int) -> DataEnd:
        """Find the end of the data in `tail`, which is the file from `offset` to its end."""
        place = self.earliest_start(tail)
        if self.lines is None:
            notes = self._notes(tail, place)
            return DataEnd(offset + (notes[0].start if notes else len(tail)), len(notes))
        if not place and len(tail) >= self.longest:
            cause = f"the last {self.lines} lines are longer than max_record_bytes={self.limit}."
            raise DataError(f"{cause} Check skip_footer=, or raise that limit.", path=self.path)
        return DataEnd(offset + place)

    def end_of_plain(self, shard: Shard) -> DataEnd:
        """Find the end of the data in an uncompressed shard, by reading more and more of its end."""
        size = _READ_BYTES
        while True:
            offset = max(shard.size - size, self.start)
            tail = shard.store.read_all(shard.entry.name, offset, shard.size) if offset < shard.size else b""
            if offset == self.start or size >= self.longest or self.earliest_start(tail):
                return self.end_in(tail, offset)
            size = min(8 * size, self.longest)

    def _notes(self, tail: bytes, place: int) -> list[Row]:
        """The last rows of `tail`, below `place`, if they cannot be data. Raises if they may or may not be."""
        rows = self._last_rows(tail, place) if self.width > 1 else []
        # The rows from `end` on look like notes. Those from `first` on are taken to be notes.
        end = len(rows)
        while end > 1 and rows[end - 1].is_note:
            end -= 1
        # A row that was cut short is as narrow as a note, so a note must be a comment or follow an empty line.
        first = end
        while first < len(rows) and not (rows[first].is_comment or has_gap(tail, rows[first - 1], rows[first], rows)):
            first += 1
        while end and _is_summary(rows[end - 1]):
            end -= 1
        for row in rows[end:first]:
            if _TOTAL.match(_label(row)) and re.search(r"\d", "".join(row.cells)):
                raise self._ambiguous(tail, row, "a row of totals")
        notes = rows[first:]
        if any(self.dialect.short_rows or len(row.cells) >= self.width for row in notes):
            raise self._ambiguous(tail, notes[0], "a note")
        return notes

    def _last_rows(self, tail: bytes, place: int) -> list[Row]:
        """The last rows of `tail`, from `place` at the earliest, with up to three that look like data.

        They are found backwards: a line starts a row if the number of quotes from there to the end is even.
        """
        marks = [re.escape(mark.encode()) for mark in (self.dialect.quote, self.dialect.escape) if mark]
        pattern = b"%b[%b]|(%b)" % (marks[1], b"".join(marks), marks[0]) if len(marks) == 2 else b"".join(marks)
        blanks = b" \t\r\n" + self.dialect.separators
        rows: list[Row] = []
        lines = tail[place : len(tail.rstrip(blanks))].splitlines(keepends=True)
        start, quotes = place + sum(map(len, lines)), 0
        stop = start + len(tail[start:].splitlines()[0]) if start < len(tail) else start
        for line in reversed(lines):
            start -= len(line)
            quotes += sum(map(bool, re.findall(pattern, line))) if self.dialect.quote else 0
            if quotes % 2:
                continue
            text = tail[start:stop].rstrip(b"\r\n")
            if text.strip(blanks):
                if not 0 < self.dialect.width(text) <= MAX_COLUMNS:  # reading will report it
                    break
                rows.insert(0, Row(start, start + len(text), self.dialect.cells(text)))
                if sum(not (row.is_note or _is_summary(row)) for row in rows) > 2:
                    break
            stop = start
        return rows

    def _ambiguous(self, tail: bytes, row: Row, kind: str) -> DataError:
        """The error that asks the user whether `row`, and the lines below it, are data."""
        lines = count_lines(tail[row.start :].rstrip(b" \t\r\n" + self.dialect.separators)) + 1
        place, them = ("the last line", "it") if lines == 1 else (f"line {lines} from the end", "those lines")
        cause = f"{place} ({quote(row.excerpt(tail))}) may be {kind}."
        fix = f"Pass skip_footer={lines} to leave {them} out, or skip_footer=0 if every line is data."
        return DataError(f"{cause} {fix} {_EVERY_FILE}", path=self.path)


def _label(row: Row) -> str:
    """The row's first cell that is not empty."""
    return next(filter(None, row.cells), "")


def _is_summary(row: Row) -> bool:
    return bool(_TOTAL.match(_label(row)) or _STATISTIC.match(_label(row)))


class _StreamPrefix:
    """The first `size` bytes of a stream."""

    def __init__(self, source: Stream, size: int) -> None:
        self._source, self._left = source, size

    def readinto(self, buffer: memoryview) -> int:
        count = self._source.readinto(buffer[: self._left]) if self._left > 0 else 0
        self._left -= count
        return count

    def read_view(self, held: int) -> None:
        return None

    def close(self) -> None:
        self._source.close()


class _StreamWithoutFooter:
    """A whole file's stream without its footer. It holds the last lines back until the stream has ended."""

    def __init__(self, source: Stream, footer: FooterFinder) -> None:
        self._source, self._footer = source, footer
        self._ready = memoryview(b"")  # bytes that are known to be data
        self._held, self._offset = b"", 0  # the bytes after those, which may be the footer, and their offset
        self._has_ended = False
        self._damage: Damage | None = None  # that ended the source, and is raised after the last data

    def readinto(self, buffer: memoryview) -> int:
        while not (self._ready or self._has_ended):
            self._read_more()
        if not self._ready and self._damage:
            raise self._damage
        count = min(len(buffer), len(self._ready))
        buffer[:count], self._ready = self._ready[:count], self._ready[count:]
        return count

    def _read_more(self) -> None:
        more, footer = self._read_source(), self._footer
        data, header = self._held + more, max(footer.start - self._offset, 0)
        if more:
            data_bytes = min(max(footer.earliest_start(data), header, len(data) - footer.longest), len(data))
        else:
            data_bytes = footer.end_in(data[header:], header).stop
        self._ready, self._held, self._has_ended = memoryview(data)[:data_bytes], data[data_bytes:], not more
        self._offset += data_bytes

    def _read_source(self) -> memoryview:
        try:
            if view := self._source.read_view(0):
                return view
            buffer = memoryview(bytearray(_READ_BYTES))
            return buffer[: self._source.readinto(buffer)]
        except Damage as damage:  # the rows before it come first
            if damage.fatal:
                raise
            self._damage = damage
            return memoryview(b"")

    def read_view(self, held: int) -> None:
        return None

    def close(self) -> None:
        self._source.close()


class Row(NamedTuple):
    """One of a file's first or last rows: where it lies in the bytes that were read, and its cells."""

    start: int
    stop: int
    cells: list[str]

    @property
    def filled(self) -> int:
        """The number of cells that are not empty."""
        return sum(map(bool, self.cells))

    @property
    def is_note(self) -> bool:
        """Whether the row has text in its first cell, and nothing else."""
        return self.filled == 1 and bool(self.cells[0]) and number(self.cells[0]) is None

    @property
    def is_comment(self) -> bool:
        return bool(re.match(r"#[ #]|```", self.cells[0]))

    def excerpt(self, data: bytes) -> str:
        """The start of the row's text in `data`, for an error."""
        text = data[self.start : self.stop].decode(errors="replace")
        return text if len(text) <= 80 else f"{text[:77]}..."


def count_lines(data: bytes) -> int:
    """The number of line ends in `data`, of any of the three kinds."""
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


def has_gap(data: bytes, above: Row, below: Row, rows: list[Row]) -> bool:
    """Whether an empty line sets `below` apart from `above`. Never if `rows` show that the file is double-spaced."""
    gaps = [count_lines(data[a.stop : b.start]) > 1 for a, b in ((above, below), *itertools.pairwise(rows[:2]))]
    return gaps[0] and not any(gaps[1:])
