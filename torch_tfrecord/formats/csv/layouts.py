"""Matching features to the columns of one CSV file."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch_tfrecord.dtypes import TEXT
from torch_tfrecord.errors import DataError, FeatureError, quote, quote_some, require_int
from torch_tfrecord.features import Features, Stack
from torch_tfrecord.formats.csv.cells import Dialect
from torch_tfrecord.formats.csv.decoder import Layout, shape_of
from torch_tfrecord.formats.csv.header import Expectation, find_header, fold
from torch_tfrecord.formats.csv.sniffing import Top
from torch_tfrecord.formats.text import ENCODING_FIX


@dataclass
class CsvOptions:
    header: bool | None = None
    names: Sequence[str] | None = None
    delimiter: str | None = None
    decimal: str | None = None
    skip_rows: int = 0
    na_values: Any = ()
    encoding: str = "utf-8"

    def __post_init__(self) -> None:
        if not isinstance(self.header, bool | None):
            raise ValueError(f"header must be True, False or None, not {self.header!r}. To skip lines, use skip_rows=.")
        mark = self.delimiter
        if mark is not None and not (len(mark) == 1 and mark.isascii() and mark not in '"\r\n\0'):
            raise ValueError(f"delimiter must be one ASCII character that is no quote or line end, not {mark!r}.")
        if self.decimal not in (None, ".", ","):
            raise ValueError(f'decimal must be "." or ",", not {self.decimal!r}.')
        if self.names is not None and (isinstance(self.names, str) or len(set(self.names)) < len(self.names)):
            raise ValueError(f"names must be a list of distinct names, not {self.names!r}.")
        require_int("skip_rows", self.skip_rows, 0)
        values = [self.na_values] if isinstance(self.na_values, str | int | float) else self.na_values or ()
        self.na_values = tuple(sorted(str(value).strip() for value in values))


class Table(NamedTuple):
    """Where a file's data starts, and what its columns are called."""

    start: int
    dialect: Dialect
    names: tuple[str, ...]
    has_header: bool
    is_named: bool  # by a header or by names=


def column_names(features: Features) -> list[list[str]]:
    return [list(spec.names) if isinstance(spec, Stack) else [name] for name, spec in features.items()]


def _widths(features: Features) -> list[int]:
    return [math.prod(shape_of(name, spec)) for name, spec in features.items()]


def find_table(top: Top, options: CsvOptions, features: Features, header: bool | None, names: Sequence[str]) -> Table:
    """`features` and `names` say what to expect, where they are known."""
    specs: list[Any] = list(features.values())
    numeric = [
        spec.dtype not in TEXT for spec, width in zip(specs, _widths(features), strict=True) for _ in range(width)
    ]
    expected = Expectation(names, numeric if len(numeric) == top.width() else (), options.na_values)
    row = find_header(top, header, expected)
    dialect = Dialect(top.delimiter, options.decimal or top.decimal(), options.na_values)
    start = row.stop if row else top.start
    cells = row.cells if row else [""] * top.width()
    if row and not "".join(cells).isprintable() and any("\udc80" <= c <= "\udcff" for c in "".join(cells)):
        raise top.error(row, f"is not UTF-8 text. {ENCODING_FIX}")
    # Fields that are empty at the end of every row come from a trailing delimiter.
    rows = [other for other in top.rows if other.start >= (row.start if row else 0)]
    least = len(options.names or ()) or (0 if row else len(numeric))
    while len(cells) > max(least, 1) and not any(any(other.cells[len(cells) - 1 :]) for other in rows):
        cells = cells[:-1]
    if options.names is None:
        named = tuple(cell.strip() or f"column_{field}" for field, cell in enumerate(cells))
        return Table(start, dialect, named, bool(row), bool(row))
    if top.rows and len(options.names) != len(cells):
        raise top.error(row or top.rows[0], f"has {len(cells)} fields, but names= has {len(options.names)}. Name each.")
    return Table(start, dialect, tuple(options.names), bool(row), True)


def match_columns(table: Table, features: Features, in_order: bool, path: str) -> Layout:
    if table.is_named and not in_order:
        return Layout(table.dialect, table.names, _by_name(table.names, features, path))
    widths = _widths(features)
    if sum(widths) != len(table.names):
        cause = f"the features take {sum(widths)} columns in order, and the file has {len(table.names)}."
        raise FeatureError(f"{cause} Declare every column, or pass names= and pick some by name.", path=path)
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
        fix = "To take columns in order instead, pass header=False and skip the header with skip_rows=."
        raise FeatureError(f"{cause} {fix}", path=path)

    for name, columns, width in zip(features, column_names(features), _widths(features), strict=True):
        if width != len(columns):
            cause = f"feature {quote(name)} takes {width} columns, but a name picks one."
            raise FeatureError(f"{cause} Declare it as a Stack of some of: {quote_some(names)}.", path=path)
    return tuple(tuple(map(field, columns)) for columns in column_names(features))
