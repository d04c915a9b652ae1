"""Matching features to the columns of one CSV file.

Choosing a feature for each CSV column.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import DataError, FeatureError, quote, quote_some
from torch_tfrecord.features import Features, Fixed
from torch_tfrecord.formats.csv.cells import find_decimal, is_nearly_number, may_be_ids, number
from torch_tfrecord.formats.csv.decoding import FLOAT32_EXACT, Layout, cell_type, shape_of
from torch_tfrecord.formats.csv.dialect import ENCODING_FIX, WHITESPACE, CsvOptions, Dialect, is_utf8
from torch_tfrecord.formats.csv.framing import End
from torch_tfrecord.formats.csv.header import Expectation, find_header, fold
from torch_tfrecord.formats.csv.sniffing import SPACES_FIX, Top
from torch_tfrecord.native import codes

_UNEVEN = f"If spaces align the columns, {SPACES_FIX}. If rows differ in length, pass short_rows=True."
_IN_ORDER = "To take columns in order instead, pass header=False and skip the header with skip_rows=."


class Table(NamedTuple):
    """Where a file's data lies, and what its columns are called."""

    start: int
    dialect: Dialect
    names: tuple[str, ...]
    header: tuple[str, ...]  # its cells, if there is one
    is_named: bool  # by a header or by names=
    has_rows: bool  # if only a header
    end: End | None = None  # unless that shows only when the file has been read
    labels: tuple[frozenset[str], ...] = ()  # of each column: the words that its first rows repeat


def column_names(features: Features) -> list[list[str]]:
    return [list(spec.storage.names or [name]) for name, spec in features.items()]


def _widths(features: Features) -> list[int]:
    return [math.prod(shape_of(name, spec)) for name, spec in features.items()]


def find_table(
    top: Top, options: CsvOptions, features: Features, header: bool | None, names: Sequence[str], doubts_commas: bool
) -> Table:
    """`features` and `names` say what to expect, where they are known. For `doubts_commas`, see `find_decimal`."""
    sized = zip(features.values(), _widths(features), strict=True)
    numeric = [cell_type(spec) != codes.AS_TEXT for spec, width in sized for _ in range(width)]
    if options.delimiter is None and len(numeric) != 1:
        _refuse_spaced_columns(top, len(options.names or numeric))
    expected = Expectation(names, numeric if len(numeric) == top.width else (), options.na_values)
    row, start = find_header(top, header, expected)
    cells = row.cells if row else [""] * top.width
    if row and not is_utf8("".join(cells)) and options.names is None:
        raise top.error(row, f"is not UTF-8 text. {ENCODING_FIX}")
    body = [other.cells for other in top.rows if other.start >= start]
    # Fields that are empty at the end of every row come from a trailing delimiter.
    least = len(options.names or ()) or (0 if row else len(numeric))
    if options.short_rows and not row:  # the longest rows may come later
        cells += [""] * (least - len(cells))
    cells = cells[: max(least, 1, *map(_used_width, [cells, *body]))]
    if options.names is not None and top.rows and len(options.names) != len(cells):
        raise top.error(row or top.rows[0], f"has {len(cells)} fields, but names= has {len(options.names)}. Name each.")
    decimal, is_sure = (
        (options.decimal, True) if options.decimal else find_decimal(body, top.dialect.delimiter, doubts_commas)
    )
    na_values = _missing_spellings(options.na_values, decimal)
    own = tuple(cell.strip() or f"column_{field}" for field, cell in enumerate(cells))
    return Table(
        start,
        replace(top.dialect, decimal=decimal, is_decimal_sure=is_sure, na_values=na_values),
        own if options.names is None else tuple(options.names),
        own if row else (),
        bool(row or options.names),
        bool(top.rows),
        labels=tuple(map(_repeated_words, zip(*(row for row in body if len(row) >= len(cells)), strict=False))),
    )


def _repeated_words(column: Sequence[str]) -> frozenset[str]:
    return frozenset(cell for cell, count in Counter(column).items() if count > 1 and cell[:1].isalpha())


def _missing_spellings(na_values: tuple[str, ...], decimal: str) -> tuple[str, ...]:
    """Python's floats have a point, whatever the file's decimal mark."""
    floats = [text for text in na_values if str(number(text)) == text]
    return tuple(dict.fromkeys([*na_values, *(text.replace(".", decimal) for text in floats)]))


def _used_width(cells: list[str]) -> int:
    return next((field + 1 for field in reversed(range(len(cells))) if cells[field]), 0)


def _refuse_spaced_columns(top: Top, declared: int) -> None:
    """Numbers with spaces between them would pass for one column of text, or for the first of a few between tabs."""
    is_aligned = any("  " in row.cells[0] for row in top.rows)
    if top.width != 1 and not (is_aligned and top.dialect.delimiter == "\t" and declared != top.width):
        return
    rows = top.read_with(delimiter=WHITESPACE).rows[1 if top.width == 1 else 0 :]
    if len({len(row.cells) for row in rows}) != 1 or len(rows[0].cells) <= top.width:
        return
    is_number = np.array([[number(cell) is not None for cell in row.cells] for row in rows])
    if is_number.mean() > 0.5 or (is_aligned and top.width == 1 and is_number.all(axis=0).any()):
        otherwise = f"If the spaces are part of a value, pass delimiter={quote(top.dialect.delimiter)}."
        raise top.error(rows[0], f"seems to have spaces between its columns: {SPACES_FIX}. {otherwise}", hint=False)


def renamed_like(table: Table, first: Table) -> Table:
    """`names=` is in the order of the first file's header, which a later file may not share."""
    names = dict(zip(map(fold, first.header), first.names, strict=False))
    if sorted(map(fold, table.header)) != sorted(names) or not names:
        return table
    return table._replace(names=tuple(names[fold(cell)] for cell in table.header))


def match_columns(table: Table, features: Features, in_order: bool, path: str) -> Layout:
    if table.is_named and not in_order:
        return Layout(table.dialect, table.names, _by_name(table.names, features, path))
    widths = _widths(features)
    if sum(widths) != len(table.names):
        cause = f"the features take {sum(widths)} columns in order, and the file has {len(table.names)}."
        fix = "Declare every column, or pass names= and pick some by name, or check delimiter=."
        raise FeatureError(f"{cause} {fix} {_UNEVEN}", path=path)
    edges = [0, *itertools.accumulate(widths)]
    return Layout(table.dialect, table.names, tuple(tuple(range(*pair)) for pair in itertools.pairwise(edges)))


def _by_name(names: tuple[str, ...], features: Features, path: str) -> tuple[tuple[int, ...], ...]:
    folded = [fold(name) for name in names]
    exact, loose = ({name: field for field, name in enumerate(spelling)} for spelling in (names, folded))
    exact_counts, loose_counts = Counter(names), Counter(folded)

    def field(name: str) -> int:
        if exact_counts[name] == 1 or loose_counts[fold(name)] == 1:
            return exact[name] if exact_counts[name] == 1 else loose[fold(name)]
        if loose_counts[fold(name)]:
            raise DataError(f"several columns are called {quote(name)}. Pass names= to tell them apart.", path=path)
        cause = f"feature {quote(name)}: no column has that name. The columns are: {quote_some(names)}."
        if len(names) == 1 and name in names[0].split():
            cause += f" {_UNEVEN}"
        raise FeatureError(f"{cause} {_IN_ORDER}", path=path)

    for name, columns, width in zip(features, column_names(features), _widths(features), strict=True):
        if width != len(columns):
            cause = f"feature {quote(name)} takes {width} columns, but a name picks one."
            raise FeatureError(f"{cause} Declare it as a Stack of some of: {quote_some(names)}. {_IN_ORDER}", path=path)
    return tuple(tuple(map(field, columns)) for columns in column_names(features))


_STRAY_WORDS = 3
_FAILED_FORMULAS = frozenset(("#DIV/0!", "#VALUE!", "#NUM!", "#REF!", "#NAME?", "#NULL!"))


@dataclass
class Tally:
    """What the cells of one column have looked like."""

    states: Array = field(default_factory=lambda: np.zeros(codes.CELL_BOOL + 1, np.int64))
    largest: float = 0.0
    is_padded: bool = False  # some whole number has leading zeros, as codes have
    has_lists: bool = False  # of ids, such as 3,4 where the comma is known to be no decimal mark
    words: dict[str, bool] = field(default_factory=dict)  # the first few, and whether each stands for a number
    first_word: DataError | None = None
    first_list: DataError | None = None  # for a cell such as 101,205, which was counted as a number
    shows_thousands: bool = False  # by a cell that is no list, such as 1,024 or 1,234.5

    def add(self, values: Array, states: Array) -> None:
        is_padded = states == codes.CELL_PADDED
        self.is_padded |= bool(is_padded.any())
        states = np.where(is_padded, codes.CELL_WHOLE, states)
        self.states += np.bincount(states, minlength=len(self.states))
        self.largest = max(
            self.largest, float(np.abs(values[np.isfinite(values) | (states == codes.CELL_HUGE)]).max(initial=0))
        )

    def wants_words(self) -> bool:
        return len(self.words) < 50

    def add_words(self, words: Sequence[str], dialect: Dialect) -> None:
        if dialect.delimiter not in ",;":
            has_points = dialect.is_decimal_sure and dialect.decimal == "."
            self.has_lists |= any(may_be_ids(word) and (has_points or word.count(",") > 1) for word in words)
        self.words |= {word: is_nearly_number(word) or word in _FAILED_FORMULAS for word in words}

    def is_spoiled(self) -> bool:
        """Whether it is numbers but for a stray word or their spelling. To call that text would be to misread."""
        if self.is_padded or (self.has_lists and not self.states[codes.CELL_FINE]):
            return False
        numbers, words = self.states[[codes.CELL_FINE, codes.CELL_WHOLE]].sum(), self.states[codes.CELL_BAD]
        stray = len(self.words) <= _STRAY_WORDS and numbers >= (3 if words <= _STRAY_WORDS else 10) * words
        return bool(self.words) and (stray or all(self.words.values()))

    def feature(self) -> Fixed:
        real, missing, text, _, whole, huge, bools = self.states.tolist()
        if text or self.is_padded or (huge and not real) or math.isinf(self.largest) or (bools and (real or whole)):
            return Fixed("str", default="")
        if bools:
            return Fixed("float32", default=math.nan) if missing else Fixed("bool")
        if whole and not (real or missing):
            return Fixed("int64")
        if not real and self.largest >= 2**53:
            return Fixed("str", default="")  # identifiers with gaps, which no float can hold
        return Fixed("float64" if self.largest >= FLOAT32_EXACT - 0.5 else "float32", default=math.nan)


def from_record_default(entry: Any) -> Fixed:
    """An entry of TensorFlow's `record_defaults`: a value, a list of one or none, or a dtype."""
    entry = getattr(entry, "as_numpy_dtype", entry)  # TensorFlow's dtypes and tensors
    entry = np.asarray(entry) if hasattr(entry, "__tf_tensor__") else entry
    if isinstance(entry, type | np.dtype) or type(entry).__name__ == "dtype":
        return Fixed("bytes" if entry in (object, np.object_) else entry)
    values = entry.tolist() if hasattr(entry, "tolist") else entry
    values = list(values) if isinstance(values, list | tuple) else [values]
    if len(values) > 1:
        raise ValueError(f"An entry of record_defaults holds one value or none, not {entry!r}.")
    default = values[0] if values else None
    if isinstance(default, str | bytes):
        return Fixed(type(default), default=default)
    if hasattr(entry, "dtype"):
        return Fixed("str" if getattr(entry.dtype, "kind", "") in ("U", "S", "O") else entry.dtype, default=default)
    # TensorFlow makes a Python int an int32. We keep to int64, which torch's losses and embeddings take.
    return Fixed("float32" if default is None else type(default), default=default)
