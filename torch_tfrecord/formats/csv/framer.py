"""Finding a CSV file's rows, and refusing those that a stray quote has joined."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from torch_tfrecord.containers.framer import Framer, Framing
from torch_tfrecord.decoders.csv.dialect import BAD_QUOTE, USUAL_MISSING, Dialect
from torch_tfrecord.decoders.csv.spelling import number
from torch_tfrecord.dtypes import Array
from torch_tfrecord.formats.text import line_end
from torch_tfrecord.native import codes, core
from torch_tfrecord.records import Records
from torch_tfrecord.storage.damage import Damage, too_large

_PROSE = re.compile(rb'\d,\d{3}\b|[,;] |""')  # thousands, punctuation, or a quote that a writer has doubled
_JOINED = (
    "a quote here runs over {} lines that could each be a row. If quotes are text in this file, pass quote=None. "
    "If they enclose cells, say so with quote='\"'."
)


@dataclass
class RowFramer(Framer):
    start: int
    dialect: Dialect
    limit: int
    keep_bare: bool = False  # whether a row of nothing but delimiters is a record
    footer: frozenset[bytes] = frozenset()  # the file's last rows, which are not records and are like no other
    width: int = 0  # of a row, if quotes that run over lines of that many fields are to be doubted
    line_at: Callable[[int], int] | None = None
    warn: Callable[[bytes, str], None] | None = None  # of a row that is in doubt, and is read all the same

    def __post_init__(self) -> None:
        self._syntax = self.dialect.syntax._replace(keep_bare=self.keep_bare, width=self.width)

    def where(self, offset: int) -> str:
        return f"line {self.line_at(offset)}: " if self.line_at else ""

    @property
    def framing(self) -> Framing | None:
        return None if self.footer else Framing(codes.CSV_ROWS, self.start, 0, self.limit, 1, self._syntax)

    def split(self, data: Array, table: Array, final: bool, check: bool) -> tuple[int, int]:
        count, used, status = core.split_csv(data, table, self.limit, final, self._syntax)
        if status == codes.JOINED and not used:
            count, used, status = core.split_csv(data, table[:1], self.limit, final, self.dialect.syntax)
            self._doubt(Records(data, table).payload(0))
        while self.footer and count and Records(data, table).payload(count - 1) in self.footer:
            count -= 1
        if not status or used:
            return count, used
        if status == codes.BAD_QUOTE:
            raise Damage(BAD_QUOTE, None)
        unclosed = "A quote in it is probably never closed: if quotes are text in this file, pass quote=None. "
        raise too_large(None, self.limit, None, unclosed if self.dialect.quote else "")

    def resync(self, data: Array) -> tuple[int, bool]:
        return line_end(data, b"\r\n")

    def _doubt(self, row: bytes) -> None:
        """The row's lines have a row's fields each. That is an error if their cells are alike too.

        Quoted prose has a comma in the right place now and then, so commas need more proof than tabs.
        """
        lines = row.splitlines()
        first, last = map(replace(self.dialect, quote=None).cells, (lines[0], lines[-1]))
        pairs = list(zip(first, last, strict=False))
        agreeing = sum(above == below != "" or _kind(above) == _kind(below) == "number" for above, below in pairs)
        clash = any({_kind(above), _kind(below)} == {"number", "text"} for above, below in pairs)
        is_filled = all(len(cell) > 1 for cell in first + last)
        if self.dialect.delimiter not in (",", ";"):
            is_joined = agreeing > 0 or (is_filled and not clash)
        elif clash and not agreeing:
            return
        elif _PROSE.search(row) or len({line.count(self.dialect.separators) for line in lines}) > 1:
            is_joined = agreeing > 1 and not clash
        else:
            is_joined = not clash and (agreeing > 0 or (is_filled and len(lines) > 2))
        if is_joined:
            raise Damage(_JOINED.format(len(lines)), None)
        if self.warn:
            self.warn(lines[0], _JOINED.format(len(lines)))


def _kind(cell: str) -> str:
    if not cell or cell in USUAL_MISSING:
        return "missing"
    return "text" if number(cell) is None else "number"
