"""Finding a CSV file's rows, and refusing those that a stray quote has joined."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from torch_tfrecord.containers.framer import Framer, Framing
from torch_tfrecord.decoders.csv.dialect import BAD_QUOTE, USUAL_MISSING, Dialect
from torch_tfrecord.decoders.csv.spelling import number
from torch_tfrecord.dtypes import Array
from torch_tfrecord.formats.csv.footer import Footer, HeldBack, Shortened
from torch_tfrecord.formats.text import line_end
from torch_tfrecord.native import codes, core
from torch_tfrecord.records import Records
from torch_tfrecord.storage.damage import Damage, too_large
from torch_tfrecord.storage.streams import Stream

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
