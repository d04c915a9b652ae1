"""How a CSV file spells its cells and its numbers.

`CsvOptions` is what the user has said about all files. A `Dialect` is what holds for one file, whether it was given or
found, and splits that file's rows into cells. The functions at the end deal with numbers as people and spreadsheets
write them, which the C core's parser refuses: thousands separators, full-width digits, or 5.0 for 5.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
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
WHITESPACE = "whitespace"  # as a delimiter, any run of spaces and tabs
MAX_COLUMNS = 2**18

# These mean "missing" only in a column of numbers. In text, "NA" may be Namibia.
USUAL_MISSING = (
    *("NA", "na", "Na", "N/A", "n/a", "N/a", "#N/A", "#NA", "<NA>", "NaN", "nan", "NAN"),
    *("NULL", "null", "Null", "None", "none", "NONE", "\\N", "?", "-", "--", "."),
    *("#N/A N/A", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN"),
)
_USUAL_MISSING_BYTES = "".join(f"{spelling}\0" for spelling in USUAL_MISSING).encode()
_DTYPES: dict[int, Any] = {
    codes.AS_FLOAT32: np.dtype(np.float32),
    codes.AS_FLOAT64: np.dtype(np.float64),
    codes.AS_PROBE: np.dtype(np.float64),
    codes.AS_TEXT: np.dtype((np.int64, 2)),
}

# Full-width digits and signs, the typographic minus, and the other spellings of two thousands separators.
_PLAIN = {code + 0xFEE0: chr(code) for code in b"0123456789+-.,"} | {0x2212: "-", 0x2019: "'", 0x202F: "\xa0"}
_REAL = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d{1,4})?", re.IGNORECASE | re.ASCII)  # 1.5 or 1,5e3
# 1,234,567.8 or 1 234: the first group is the thousands separator, and the third is the fraction.
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([.,' \xa0])\d{3}(\1\d{3})*((?!\1)[.,]\d+)?", re.ASCII)
_AMBIGUOUS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}", re.ASCII)
_LIST = re.compile(r"\d+(,\d+){2,}")  # 3,17,8
_IDS = re.compile(r"(0|[1-9]\d*)(,(0|[1-9]\d*))+", re.ASCII)
_ACCOUNTING_NEGATIVE = re.compile(r"\((.+)\)|(.+)-")  # (12.5) or 12.5-
_LONGEST_NUMBER = 100  # characters


@dataclass(frozen=True)
class Dialect:
    """The characters with which one file marks its cells, quotes, decimals and missing values."""

    delimiter: str  # one character, or `WHITESPACE`. It is empty until it has been found from the file.
    quote: str | None = '"'
    escape: str | None = None
    short_rows: bool = False  # whether a row may lack its last cells
    decimal: str = "."
    is_decimal_sure: bool = False  # the user or some cell has settled `decimal`, so the other mark groups thousands
    na_values: tuple[str, ...] = ()  # spellings of "missing" that hold in every column, also of text
    strict: bool = False  # whether to report whole numbers with leading zeros; see `codes.Syntax`

    @cached_property
    def syntax(self) -> codes.Syntax:
        """The dialect as the C core takes it."""
        marks = (self.delimiter, self.quote, self.escape)
        delimiter, quote, escape = (ord(mark) if mark and mark != WHITESPACE else codes.NO_MARK for mark in marks)
        return codes.Syntax(delimiter, quote, escape, self.short_rows, strict=self.strict)

    @property
    def separators(self) -> bytes:
        """The bytes that may stand between two cells."""
        return b" \t" if self.delimiter == WHITESPACE else self.delimiter.encode()

    def parse(self, records: Records, types: bytes) -> tuple[list[Array], Array]:
        """Parse rows in the C core. `types` has one of `codes.AS_*` for each field.

        Returns an array of values for each field, and a `codes.CELL_*` for every cell, as `[field, row]`. The values of
        a text field are its spans in `records.data`. A row with broken quotes or another number of fields raises
        `ValueError(status, row, fields found)`.
        """
        *buffers, states = core.parse_csv(records.data, records.table, *self.parse_arguments(types))
        values = [
            np.frombuffer(buffer, _DTYPES.get(kind, np.int64)) for kind, buffer in zip(types, buffers, strict=True)
        ]
        return values, np.frombuffer(states, np.uint8).reshape(len(types), records.size)

    def parse_arguments(self, types: bytes) -> tuple[bytes, codes.Syntax, int, bytes, bytes]:
        """What the C core's parser must be told, besides the rows."""
        always = "".join(f"{spelling}\0" for spelling in self.na_values).encode()
        return types, self.syntax, ord(self.decimal), always, _USUAL_MISSING_BYTES

    def width(self, row: bytes) -> int:
        """The number of fields in a row, or 0 if its quotes are broken."""
        try:
            self.parse(Records.of([row]), b"")
        except ValueError as error:
            return int(error.args[2])  # the parser was told to expect no fields, and says how many it found
        return len(row.split(None if self.delimiter == WHITESPACE else self.separators))  # all its fields are empty

    def cells(self, row: bytes) -> list[str]:
        """One row's cells as text. Bytes that are not UTF-8 come as surrogates."""
        records = Records.of([row])
        literal = replace(self, na_values=()) if self.na_values else self
        spans, states = literal.parse(records, bytes([codes.AS_TEXT]) * self.width(row))
        cells = self.texts(records.data, np.concatenate(spans), states[:, 0])
        return [cell.decode(errors="surrogateescape") for cell in cells]

    def texts(self, data: Array, spans: Array, states: Array) -> list[bytes]:
        """The bytes of cells that `parse` gave as spans, with doubled quotes and escapes undone."""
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
    """Whether a cell from `Dialect.cells` was valid UTF-8."""
    return not any("\udc80" <= character <= "\udcff" for character in cell)


class _DefaultStr(str):
    """A default value that can be told apart from an equal string that the user has passed."""


USUAL_QUOTE: str = _DefaultStr('"')


@dataclass
class CsvOptions:
    """The arguments of `CSVDataset` that say how files are read, checked. That class explains them."""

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
        """Check the delimiter, quote and escape, and accept pandas's and Spark's spellings of them."""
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
        """Whether the user has left `quote` at its default, so that the files' quotes may be mere text."""
        return isinstance(self.quote, _DefaultStr)

    def doubts_lists(self, dialect: Dialect) -> bool:
        """Whether 101,205 may be two ids in a file of this dialect, even though its decimal mark is a point."""
        return self.decimal is None and dialect.delimiter not in ",;"

    @property
    def dialect(self) -> Dialect:
        """The dialect as far as the user has given it."""
        return Dialect(self.delimiter or "", self.quote and str(self.quote), self.escape, self.short_rows)


def _is_mark(mark: object, taken: str) -> bool:
    """Whether `mark` is one ASCII character that is no line end and is not already `taken`."""
    return isinstance(mark, str) and len(mark) == 1 and mark.isascii() and mark not in f"\r\n\0{taken}"


def number(cell: str) -> float | None:
    """The value of a cell that is a number under either decimal mark, or None. The ambiguous 1,234 gives 1.234."""
    text = cell.translate(_PLAIN) if len(cell) <= _LONGEST_NUMBER else ""
    if not _REAL.fullmatch(text) and (grouped := _GROUPED.fullmatch(text)):
        text = text.replace(grouped[1], "")
    return float(text.replace(",", ".")) if _REAL.fullmatch(text) else None


def is_nearly_number(cell: str) -> bool:
    """Whether a cell is a number, or a negative one as accountants write it."""
    negative = _ACCOUNTING_NEGATIVE.fullmatch(cell)
    return number(negative[1] or negative[2] if negative else cell) is not None


def is_ambiguous_number(cell: str) -> bool:
    """Whether a cell is like 1,234 or 1.234, which is a fraction to some people and over a thousand to others."""
    return bool(_AMBIGUOUS.fullmatch(cell))


def may_be_ids(cell: str) -> bool:
    """Whether a cell may be a list of ids, as 3,4 may. 3,04 and -3,4 can only be fractions."""
    return bool(_IDS.fullmatch(cell))


def find_decimal(rows: Sequence[Sequence[str]], delimiter: str, doubts_commas: bool) -> tuple[str, bool]:
    """Return the decimal mark of a file with these first rows, and whether some number proves it.

    `doubts_commas` means that nobody has declared the cells to be numbers. Then, unless semicolons are the delimiter,
    3,4 proves nothing, since it may be two ids.
    """
    cells = [cell for row in rows for cell in row if ("," in cell or "." in cell) and len(cell) <= _LONGEST_NUMBER]
    marks = [_decimal_mark_of(cell) for cell in cells]
    if marks.count(",") > marks.count(".") and delimiter != ",":
        is_shown = any(mark == "," and not may_be_ids(cell) for cell, mark in zip(cells, marks, strict=True))
        if delimiter == ";" or ((is_shown or not doubts_commas) and not _may_be_lists(rows)):
            return ",", True
    if "." in marks:
        return ".", True
    # Countries that use semicolons also write 1.234 for thousands. Assuming a comma makes such a cell an error.
    if delimiter == ";" and any(is_ambiguous_number(cell) and "." in cell for cell in cells):
        return ",", False
    return ".", False


def _decimal_mark_of(cell: str) -> str | None:
    """The decimal mark that one cell proves, if it proves any."""
    if is_ambiguous_number(cell):
        return None
    if _REAL.fullmatch(cell):
        return "," if "," in cell else "."
    grouped = _GROUPED.fullmatch(cell)
    if grouped and grouped[3]:
        return grouped[3][0]
    return "." if grouped and grouped[1] == "," else None  # 192.168.100.200 proves nothing


def _may_be_lists(rows: Sequence[Sequence[str]]) -> bool:
    """Whether the commas in these rows may all separate ids, because no column looks like one of fractions.

    A column of labels holds 3, 17 and now and then 8,20. In a column of fractions, most cells have a comma.
    """
    columns = zip(*(row for row in rows if len(row) == len(rows[-1])), strict=True)
    return not any(
        2 * sum(_decimal_mark_of(cell) == "," for cell in column if "," in cell) >= sum(map(bool, column[1:])) > 0
        and not any(map(_LIST.fullmatch, column))
        for column in columns
    )


def respell(cell: str, dialect: Dialect, whole: bool, declared: bool) -> str | None:
    """Rewrite a cell so that the C core's parser takes it, or return None unless it can mean only one number.

    With `whole`, that number must be an integer. "100 200" may be a list or a telephone number, so it counts as a
    number only in a column that is `declared` numeric.
    """
    text, mark = cell.strip().translate(_PLAIN), dialect.decimal
    if len(text) > _LONGEST_NUMBER or (is_ambiguous_number(text) and not dialect.is_decimal_sure):
        return None
    grouped = _GROUPED.fullmatch(text)
    if grouped and grouped[1] != mark and (declared or grouped[1] != " "):
        text = text.replace(grouped[1], "")
    elif dialect.delimiter == ";" and not dialect.is_decimal_sure:  # the file's first rows had no fraction to go by
        text = text.replace(",", mark)
    if not _REAL.fullmatch(text) or ("," if mark == "." else ".") in text:
        return None
    if not whole:
        return text
    value = Decimal(text.replace(",", "."))
    return str(int(value)) if value.adjusted() < 19 and value == value.to_integral_value() else None
