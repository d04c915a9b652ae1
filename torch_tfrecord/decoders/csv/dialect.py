"""How a CSV file spells its cells, and splitting rows by that."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from torch_tfrecord.dtypes import Array
from torch_tfrecord.native import codes, core
from torch_tfrecord.records import Records

BAD_QUOTE = (
    "a quoted field is never closed, or has text after its closing quote. If quotes are text in this file, pass "
    'quote=None. If it writes \\" inside quotes, pass escape="\\\\". Otherwise double each quote inside quotes.'
)
ENCODING_FIX = 'Pass the file\'s encoding=, such as "cp1252" or "utf-16".'
WHITESPACE = "whitespace"  # as a delimiter, any run of spaces and tabs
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


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quote: str | None = '"'
    escape: str | None = None
    short_rows: bool = False
    decimal: str = "."
    is_decimal_sure: bool = False  # so the other mark separates thousands
    na_values: tuple[str, ...] = ()
    strict: bool = False  # see `codes.Syntax`

    @cached_property
    def syntax(self) -> codes.Syntax:
        marks = (self.delimiter, self.quote, self.escape)
        delimiter, quote, escape = (ord(mark) if mark and mark != WHITESPACE else codes.NO_MARK for mark in marks)
        return codes.Syntax(delimiter, quote, escape, self.short_rows, strict=self.strict)

    @property
    def separators(self) -> bytes:
        return b" \t" if self.delimiter == WHITESPACE else self.delimiter.encode()

    def parse(self, records: Records, types: bytes) -> tuple[list[Array], Array]:
        """Each field's values, and every cell's state as `[field, row]`. Raises as `core.parse_csv` does."""
        always = "".join(f"{spelling}\0" for spelling in self.na_values).encode()
        *buffers, states = core.parse_csv(
            records.data, records.table, types, self.syntax, ord(self.decimal), always, _USUAL
        )
        values = [
            np.frombuffer(buffer, _DTYPES.get(kind, np.int64)) for kind, buffer in zip(types, buffers, strict=True)
        ]
        return values, np.frombuffer(states, np.uint8).reshape(len(types), records.size)

    def width(self, row: bytes) -> int:
        """The row's fields, or 0 if its quotes are broken."""
        try:
            self.parse(Records.of([row]), b"")
        except ValueError as error:
            return int(error.args[2])
        return len(row.split(None if self.delimiter == WHITESPACE else self.separators))  # all its fields are empty

    def cells(self, row: bytes) -> list[str]:
        """One row's cells as text. Bytes that are not UTF-8 come as surrogates."""
        records, literal = Records.of([row]), replace(self, na_values=()) if self.na_values else self
        spans, states = literal.parse(records, bytes([codes.AS_TEXT]) * self.width(row))
        cells = self.texts(records.data, np.concatenate(spans), states[:, 0])
        return [cell.decode(errors="surrogateescape") for cell in cells]

    def texts(self, data: Array, spans: Array, states: Array) -> list[bytes]:
        """The values of cells that were parsed as text."""
        cells = core.slices(data, spans)
        for row in np.flatnonzero(states >= codes.CELL_ESCAPED).tolist():
            cells[row] = self._unescaped(cells[row], states[row] == codes.CELL_ESCAPED)
        return cells

    def _unescaped(self, cell: bytes, is_quoted: bool) -> bytes:
        quote, escape = (self.quote or "").encode(), (self.escape or "").encode()
        if not escape:
            return cell.replace(quote * 2, quote)
        pattern = b"%b([%b])" % (re.escape(escape), re.escape(quote + escape + self.separators + b"\r\n"))
        if is_quoted:
            return re.sub(b"%b|(%b){2}" % (pattern, re.escape(quote)), rb"\1\2", cell)
        return re.sub(pattern, rb"\1", cell)


def is_utf8(cell: str) -> bool:
    return not any("\udc80" <= character <= "\udcff" for character in cell)
