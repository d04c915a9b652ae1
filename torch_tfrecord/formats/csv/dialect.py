"""How a CSV file spells its cells, and splitting rows by that.

The arguments that say how CSV files are to be read.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import require_int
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


class _Assumed(str):
    """A default that can be told from the same value, given."""


USUAL_QUOTE: str = _Assumed('"')


@dataclass
class CsvOptions:
    header: bool | None = None
    names: Sequence[str] | None = None
    delimiter: str | None = None
    decimal: str | None = None
    skip_rows: int = 0
    na_values: Any = ()
    encoding: str = "utf-8"
    quote: str | None = USUAL_QUOTE
    escape: str | None = None
    short_rows: bool = False
    skip_footer: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.header, bool | None):
            raise ValueError(f"header must be True, False or None, not {self.header!r}. To skip lines, use skip_rows=.")
        if not isinstance(self.short_rows, bool):
            raise ValueError(f"short_rows must be True or False, not {self.short_rows!r}.")
        self._check_marks()
        if self.decimal not in (None, ".", ","):
            raise ValueError(f'decimal must be "." or ",", not {self.decimal!r}.')
        if self.names is not None and (isinstance(self.names, str) or len(set(self.names)) < len(self.names)):
            raise ValueError(f"names must be a list of distinct names, not {self.names!r}.")
        require_int("skip_rows", self.skip_rows, 0)
        if self.skip_footer is not None:
            require_int("skip_footer", self.skip_footer, 0)
        if isinstance(self.na_values, Mapping):
            raise ValueError("na_values must be a list, which holds for every column, not a dict.")
        values = [self.na_values] if isinstance(self.na_values, str | int | float) else self.na_values or ()
        self.na_values = tuple(sorted(str(value).strip() for value in values))

    def _check_marks(self) -> None:
        if self.delimiter == r"\s+":
            self.delimiter = WHITESPACE
        if self.escape == self.quote:  # Spark's way to ask for doubled quotes, which are always read
            self.escape = None
        if self.delimiter not in (None, WHITESPACE) and not _is_mark(self.delimiter, self.quote or ""):
            rule = f'one ASCII character that is no quote or line end, or "{WHITESPACE}"'
            raise ValueError(f"delimiter must be {rule}, not {self.delimiter!r}.")
        delimiter = "" if self.delimiter == WHITESPACE else self.delimiter or ","
        for name, mark in ("quote", self.quote), ("escape", self.escape):
            if mark is not None and not _is_mark(mark, f" \t{delimiter}"):
                rule = "None, or one ASCII character that is no blank, delimiter or line end"
                raise ValueError(f"{name} must be {rule}, not {mark!r}.")

    @property
    def doubts_quotes(self) -> bool:
        """Whether the caller has left it open that the files' quotes are text."""
        return isinstance(self.quote, _Assumed)

    @property
    def dialect(self) -> Dialect:
        """As far as it is given."""
        return Dialect(self.delimiter or "", self.quote and str(self.quote), self.escape, self.short_rows)


def _is_mark(mark: object, taken: str) -> bool:
    return isinstance(mark, str) and len(mark) == 1 and mark.isascii() and mark not in f"\r\n\0{taken}"
