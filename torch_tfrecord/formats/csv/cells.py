"""Splitting CSV into rows and cells, for a given delimiter."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from torch_tfrecord.dtypes import Array
from torch_tfrecord.formats.text import line_end
from torch_tfrecord.native import codes, core
from torch_tfrecord.records import Records
from torch_tfrecord.storage.framer import Damage, Framer, Framing, too_large

BAD_QUOTE = 'a quoted field is never closed, or has text after its closing quote. Inside quotes, write " as "".'

MAX_COLUMNS = 2**18

# These mean "missing" only in a column of numbers. In text, "NA" may be Namibia.
USUAL_MISSING = (
    *("NA", "na", "Na", "N/A", "n/a", "N/a", "#N/A", "#NA", "<NA>", "NaN", "nan", "NAN"),
    *("NULL", "null", "Null", "None", "none", "NONE", "\\N", "?", "-", "--", "."),
    *("#N/A N/A", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN"),
)
_USUAL = "".join(f"{spelling}\0" for spelling in USUAL_MISSING).encode()
_DTYPES: dict[int, Any] = {
    codes.AS_FLOAT32: np.dtype(np.float32),
    codes.AS_FLOAT64: np.dtype(np.float64),
    codes.AS_PROBE: np.dtype(np.float64),
    codes.AS_TEXT: np.dtype((np.int64, 2)),
}


@dataclass
class RowFramer(Framer):
    start: int
    delimiter: str
    limit: int
    keep_bare: bool = False  # whether a row of nothing but delimiters is a record
    line_at: Callable[[int], int] | None = None
    footer: frozenset[bytes] = frozenset()  # the file's last rows, which are not records and are like no other

    def where(self, offset: int) -> str:
        return f"line {self.line_at(offset)}: " if self.line_at else ""

    @property
    def framing(self) -> Framing | None:
        if self.footer:
            return None
        return Framing(codes.CSV_ROWS, self.start, 0, self.limit, 1, ord(self.delimiter), self.keep_bare)

    def split(self, data: Array, table: Array, final: bool, check: bool) -> tuple[int, int]:
        count, used, status = core.split_csv(data, table, self.limit, final, ord(self.delimiter), self.keep_bare)
        while self.footer and count and Records(data, table).payload(count - 1) in self.footer:
            count -= 1
        if not status or used:
            return count, used
        if status == codes.BAD_QUOTE:
            raise Damage(BAD_QUOTE, None)
        raise too_large(None, self.limit, None, "A quote in it is probably never closed. ")

    def resync(self, data: Array) -> tuple[int, bool]:
        return line_end(data, b"\r\n")


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    decimal: str = "."
    is_decimal_sure: bool = False  # so the other mark separates thousands
    na_values: tuple[str, ...] = ()

    def parse(self, records: Records, types: bytes) -> tuple[list[Array], Array]:
        """Each field's values, and every cell's state as `[field, row]`. Raises as `core.parse_csv` does."""
        always = "".join(f"{spelling}\0" for spelling in self.na_values).encode()
        *buffers, states = core.parse_csv(
            records.data, records.table, types, ord(self.delimiter), ord(self.decimal), always, _USUAL
        )
        values = [
            np.frombuffer(buffer, _DTYPES.get(kind, np.int64)) for kind, buffer in zip(types, buffers, strict=True)
        ]
        return values, np.frombuffer(states, np.uint8).reshape(len(types), records.size)

    def width(self, row: bytes) -> int:
        try:
            Dialect(self.delimiter).parse(Records.of([row]), b"")
        except ValueError as error:
            return int(error.args[2])
        return row.count(self.delimiter.encode()) + 1  # all its fields are empty

    def cells(self, row: bytes) -> list[str]:
        """One row's cells as text. Bytes that are not UTF-8 come as surrogates."""
        records = Records.of([row])
        spans, states = Dialect(self.delimiter).parse(records, bytes([codes.AS_TEXT]) * self.width(row))
        return [
            cell.decode(errors="surrogateescape")
            for cell in unescaped(records.data, np.concatenate(spans), states[:, 0])
        ]


def is_utf8(cell: str) -> bool:
    return not any("\udc80" <= character <= "\udcff" for character in cell)


def unescaped(data: Array, spans: Array, states: Array) -> list[bytes]:
    cells = core.slices(data, spans)
    for row in np.flatnonzero(states == codes.CELL_ESCAPED).tolist():
        cells[row] = cells[row].replace(b'""', b'"')
    return cells
