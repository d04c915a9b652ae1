"""Leaving out the lines at the end of a CSV file that are not data.

A plain file's end is read when the file is first opened, so its readers know where to stop. A compressed file's end
cannot be reached without the rest, so its last lines are held back as it is read. Both are judged by one rule.

Finding a CSV file's rows, and refusing those that a stray quote has joined.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import DataError, quote
from torch_tfrecord.formats.csv.cells import Row, count_lines, has_gap, number, start_of_last_lines
from torch_tfrecord.formats.csv.dialect import BAD_QUOTE, MAX_COLUMNS, USUAL_MISSING, Dialect
from torch_tfrecord.formats.text import line_end
from torch_tfrecord.native import codes, core
from torch_tfrecord.reading.cursor import Framer, Framing
from torch_tfrecord.records import Records
from torch_tfrecord.storage.damage import Damage, too_large
from torch_tfrecord.storage.shard import Shard
from torch_tfrecord.storage.streams import Stream

_TOTAL = re.compile(r"(grand |sub[ -]?)?totals?\b|sum:?$", re.IGNORECASE)
_STATISTIC = re.compile(r"(average|avg|mean|median|count|(min|max)(imum)?|std|st ?dev)\b", re.IGNORECASE)
_LAST_LINES = 24  # in which a footer is looked for
_READ_BYTES = 2**14
_EVERY_FILE = "That applies to every file. If only some have a footer, delete it from those, or read them apart."


class End(NamedTuple):
    """Where a file's data stops."""

    stop: int
    notes: int = 0  # how many were found below that, and are left out unasked


@dataclass(frozen=True)
class Footer:
    """The rule for one file, whose data begins at `start`. `lines` is the user's `skip_footer`."""

    path: str
    start: int
    dialect: Dialect
    width: int
    lines: int | None
    limit: int

    @property
    def longest(self) -> int:
        return self.limit + 2**20

    def doubtful_from(self, tail: bytes) -> int:
        """What lies before this place is data, if the file ends with `tail` or goes on. 0 if more must be seen."""
        return start_of_last_lines(tail, _LAST_LINES if self.lines is None else self.lines, self.dialect.separators)

    def end_in(self, tail: bytes, offset: int) -> End:
        """`tail` is the file from `offset` on."""
        place = self.doubtful_from(tail)
        if self.lines is None:
            notes = self._notes(tail, place)
            return End(offset + (notes[0].start if notes else len(tail)), len(notes))
        if not place and len(tail) >= self.longest:
            cause = f"the last {self.lines} lines are longer than max_record_bytes={self.limit}."
            raise DataError(f"{cause} Check skip_footer=, or raise that limit.", path=self.path)
        return End(offset + place)

    def end_of_plain(self, shard: Shard) -> End:
        size = _READ_BYTES
        while True:
            offset = max(shard.size - size, self.start)
            tail = shard.store.read_all(shard.entry.name, offset, shard.size) if offset < shard.size else b""
            if offset == self.start or size >= self.longest or self.doubtful_from(tail):
                return self.end_in(tail, offset)
            size = min(8 * size, self.longest)

    def _notes(self, tail: bytes, place: int) -> list[Row]:
        """The last rows, if they cannot be data. Raises where they may or may not be."""
        rows = self._last_rows(tail, place) if self.width > 1 else []
        end = len(rows)
        while end > 1 and rows[end - 1].is_note:
            end -= 1
        # A row that was cut short is as narrow as a note, so a note must also be set apart.
        first = end
        while first < len(rows) and not (rows[first].is_comment or has_gap(tail, rows[first - 1], rows[first], rows)):
            first += 1
        while end and _is_summary(rows[end - 1]):
            end -= 1
        for row in rows[end:first]:
            if _TOTAL.match(_label(row)) and re.search(r"\d", "".join(row.cells)):
                raise self._ask(tail, row, "a row of totals")
        notes = rows[first:]
        if any(self.dialect.short_rows or len(row.cells) >= self.width for row in notes):
            raise self._ask(tail, notes[0], "a note")
        return notes

    def _last_rows(self, tail: bytes, place: int) -> list[Row]:
        """Seen from the file's end, a line starts a row if the quotes from there on are even."""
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

    def _ask(self, tail: bytes, row: Row, kind: str) -> DataError:
        lines = count_lines(tail[row.start :].rstrip(b" \t\r\n" + self.dialect.separators)) + 1
        place, them = ("the last line", "it") if lines == 1 else (f"line {lines} from the end", "those lines")
        cause = f"{place} ({quote(row.shown(tail))}) may be {kind}."
        fix = f"Pass skip_footer={lines} to leave {them} out, or skip_footer=0 if every line is data."
        return DataError(f"{cause} {fix} {_EVERY_FILE}", path=self.path)


def _label(row: Row) -> str:
    return next(filter(None, row.cells), "")


def _is_summary(row: Row) -> bool:
    return bool(_TOTAL.match(_label(row)) or _STATISTIC.match(_label(row)))


class Shortened:
    """The first `size` bytes of a stream."""

    def __init__(self, source: Stream, size: int) -> None:
        self._source, self._left = source, size

    def readinto(self, buffer: memoryview) -> int:
        count = self._source.readinto(buffer[: self._left]) if self._left > 0 else 0
        self._left -= count
        return count

    def lend(self, held: int) -> None:
        return None

    def close(self) -> None:
        self._source.close()


class HeldBack:
    """A whole file's stream without its footer, which is known only once the stream has ended."""

    def __init__(self, source: Stream, footer: Footer) -> None:
        self._source, self._footer = source, footer
        self._ready, self._held, self._offset = memoryview(b""), b"", 0  # `_held` lies at `_offset` in the file
        self._has_ended = False
        self._damage: Damage | None = None  # that ended it

    def readinto(self, buffer: memoryview) -> int:
        while not (self._ready or self._has_ended):
            self._read_more()
        if not self._ready and self._damage:
            raise self._damage
        count = min(len(buffer), len(self._ready))
        buffer[:count], self._ready = self._ready[:count], self._ready[count:]
        return count

    def _read_more(self) -> None:
        chunk, footer = self._next_chunk(), self._footer
        data, header = self._held + chunk, max(footer.start - self._offset, 0)
        if chunk:
            free = min(max(footer.doubtful_from(data), header, len(data) - footer.longest), len(data))
        else:
            free = footer.end_in(data[header:], header).stop
        self._ready, self._held, self._has_ended = memoryview(data)[:free], data[free:], not chunk
        self._offset += free

    def _next_chunk(self) -> memoryview:
        try:
            if lent := self._source.lend(0):
                return lent
            buffer = memoryview(bytearray(_READ_BYTES))
            return buffer[: self._source.readinto(buffer)]
        except Damage as damage:  # the rows before it come first
            if damage.fatal:
                raise
            self._damage = damage
            return memoryview(b"")

    def lend(self, held: int) -> None:
        return None

    def close(self) -> None:
        self._source.close()


_PROSE = re.compile(rb'\d,\d{3}\b|[,;] |""')  # thousands, punctuation, or a quote that a writer has doubled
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
    start: int
    dialect: Dialect
    limit: int
    keep_bare: bool = False  # whether a row of nothing but delimiters is a record
    width: int = 0  # of a row, if quotes that run over lines of that many fields are to be doubted
    line_at: Callable[[int], int] | None = None
    refuses_bare: bool = False  # whether such a row is an error, unless it is at the file's end
    stop: int | None = None  # of the data, in a file of `size` bytes whose footer is known
    size: int = 0
    footer: Footer | None = None  # that is yet to be found
    labels: tuple[frozenset[str], ...] = ()  # of each column: the words that its first rows repeat
    on_joined: Callable[[], None] | None = None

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
            return HeldBack(stream, self.footer)
        return stream if self.stop is None else Shortened(stream, self.stop - offset)

    def split(self, data: Array, table: Array, final: bool, check: bool) -> tuple[int, int]:
        count, used, status = core.split_csv(data, table, self.limit, final, self._syntax)
        if status == codes.JOINED and not used:
            count, used, status = core.split_csv(data, table[:1], self.limit, final, self.dialect.syntax)
            self._doubt(Records(data, table).payload(0))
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
        return line_end(data, b"\r\n")

    def _doubt(self, row: bytes) -> None:
        """The row's lines have a row's fields each. Between commas that is an error only if their cells are alike too.

        Prose has no tabs, but it has a comma in the right place now and then.
        """
        lines = row.splitlines()
        first, last = map(replace(self.dialect, quote=None).cells, (lines[0], lines[-1]))
        pairs = list(zip(first, last, strict=False))
        agreeing = sum(above == below != "" or _kind(above) == _kind(below) == "number" for above, below in pairs)
        clash = any({_kind(above), _kind(below)} == {"number", "text"} for above, below in pairs)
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
