"""The columns of a CSV file: what they are called, which of them each feature takes, and what types they have.

`find_structure` names them, `match_columns` matches features to them, and `CellStatistics` infers their specs.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from torch_tfrecord.dtypes import FLOAT32_EXACT, Array
from torch_tfrecord.errors import BadRow, DataError, FeatureError, quote, quote_some
from torch_tfrecord.features import Features, Fixed
from torch_tfrecord.formats.base import BaseFormat
from torch_tfrecord.formats.csv.decoding import BadCell, ColumnMapping, cell_type, parse, shape_of
from torch_tfrecord.formats.csv.dialect import (
    WHITESPACE,
    CsvOptions,
    Dialect,
    find_decimal,
    is_nearly_number,
    is_utf8,
    may_be_ids,
    number,
)
from torch_tfrecord.formats.csv.framing import DataEnd
from torch_tfrecord.formats.csv.header import SPACES_FIX, ExpectedColumns, FileHead, find_header, fold
from torch_tfrecord.formats.inference import Statistics
from torch_tfrecord.formats.text import ENCODING_FIX
from torch_tfrecord.native import codes
from torch_tfrecord.records import SHARD, Records

_UNEVEN = f"If spaces align the columns, {SPACES_FIX}. If rows differ in length, pass short_rows=True."
_IN_ORDER = "To take columns in order instead, pass header=False and skip the header with skip_rows=."
_ENOUGH_BAD_ROWS = 20  # in one run of records, after which inference passes over the rest of the run
_ENOUGH_WORDS = 50  # different ones in one column, after which inference keeps no more
_STRAY_WORDS = 3  # up to this many different words among numbers are taken for mistakes
_FAILED_FORMULAS = frozenset(("#DIV/0!", "#VALUE!", "#NUM!", "#REF!", "#NAME?", "#NULL!"))


class FileStructure(NamedTuple):
    """What has been found out about one CSV file: where its data lies, its dialect, and its columns' names."""

    start: int  # the offset of the first row of data
    dialect: Dialect
    names: tuple[str, ...]  # of the columns: from `names=`, from the header, or else column_0, column_1...
    header: tuple[str, ...]  # the names in the header, or nothing if there is none
    is_named: bool  # whether `names` come from a header or from `names=`
    has_rows: bool  # a header counts as a row
    end: DataEnd | None = None  # None if that shows only when the whole file has been read
    labels: tuple[frozenset[str], ...] = ()  # for each column, the words that its first rows repeat


def column_names(features: Features) -> list[list[str]]:
    """For each feature, the names of the columns that it takes: those of a `Stack`, or else the feature's name."""
    return [list(spec.storage.names or [name]) for name, spec in features.items()]


def _widths(features: Features) -> list[int]:
    """For each feature, how many columns it takes."""
    return [math.prod(shape_of(name, spec)) for name, spec in features.items()]


def find_structure(
    head: FileHead,
    options: CsvOptions,
    features: Features,
    header: bool | None,
    names: Sequence[str],
    doubts_commas: bool,
) -> FileStructure:
    """Work out a file's structure from its first rows, except for where its data ends.

    `features` and `names` say which columns to expect, and may be empty. `header` is as the user's option.
    `doubts_commas` is passed to `find_decimal`.
    """
    sized = zip(features.values(), _widths(features), strict=True)
    numeric = [cell_type(spec) != codes.AS_TEXT for spec, width in sized for _ in range(width)]
    if options.delimiter is None and len(numeric) != 1:
        _refuse_spaced_columns(head, len(options.names or numeric))
    expected = ExpectedColumns(names, numeric if len(numeric) == head.width else (), options.na_values)
    row, start = find_header(head, header, expected)
    cells = row.cells if row else [""] * head.width
    if row and not is_utf8("".join(cells)) and options.names is None:
        raise head.error(row, f"is not UTF-8 text. {ENCODING_FIX}")
    body = [other.cells for other in head.rows if other.start >= start]
    # Fields that are empty at the end of every row come from a trailing delimiter.
    least = len(options.names or ()) or (0 if row else len(numeric))
    if options.short_rows and not row:  # the longest rows may come later
        cells += [""] * (least - len(cells))
    cells = cells[: max(least, 1, *map(_used_width, [cells, *body]))]
    if options.names is not None and head.rows and len(options.names) != len(cells):
        cause = f"has {len(cells)} fields, but names= has {len(options.names)}. Name each."
        raise head.error(row or head.rows[0], cause)
    if options.decimal:
        decimal, is_sure = options.decimal, True
    else:
        decimal, is_sure = find_decimal(body, head.dialect.delimiter, doubts_commas)
    na_values = _missing_spellings(options.na_values, decimal)
    file_names = tuple(cell.strip() or f"column_{field}" for field, cell in enumerate(cells))
    return FileStructure(
        start=start,
        dialect=replace(head.dialect, decimal=decimal, is_decimal_sure=is_sure, na_values=na_values),
        names=file_names if options.names is None else tuple(options.names),
        header=file_names if row else (),
        is_named=bool(row or options.names),
        has_rows=bool(head.rows),
        labels=tuple(map(_repeated_words, zip(*(row for row in body if len(row) >= len(cells)), strict=False))),
    )


def _repeated_words(column: Sequence[str]) -> frozenset[str]:
    return frozenset(cell for cell, count in Counter(column).items() if count > 1 and cell[:1].isalpha())


def _missing_spellings(na_values: tuple[str, ...], decimal: str) -> tuple[str, ...]:
    """Add "-9,5" for `na_values=[-9.5]` if the decimal mark is a comma, since Python spells floats with a point."""
    floats = [text for text in na_values if str(number(text)) == text]
    return tuple(dict.fromkeys([*na_values, *(text.replace(".", decimal) for text in floats)]))


def _used_width(cells: list[str]) -> int:
    """The number of cells up to the last one that is not empty."""
    return next((field + 1 for field in reversed(range(len(cells))) if cells[field]), 0)


def _refuse_spaced_columns(head: FileHead, declared: int) -> None:
    """Raise if the file seems to be numbers with spaces between them. The features take `declared` columns.

    Such numbers would pass for one column of text, or for the first of a few columns between tabs.
    """
    is_aligned = any("  " in row.cells[0] for row in head.rows)
    if head.width != 1 and not (is_aligned and head.dialect.delimiter == "\t" and declared != head.width):
        return
    rows = head.read_with(delimiter=WHITESPACE).rows[1 if head.width == 1 else 0 :]
    if len({len(row.cells) for row in rows}) != 1 or len(rows[0].cells) <= head.width:
        return
    is_number = np.array([[number(cell) is not None for cell in row.cells] for row in rows])
    if is_number.mean() > 0.5 or (is_aligned and head.width == 1 and is_number.all(axis=0).any()):
        otherwise = f"If the spaces are part of a value, pass delimiter={quote(head.dialect.delimiter)}."
        raise head.error(rows[0], f"seems to have spaces between its columns: {SPACES_FIX}. {otherwise}", hint=False)


def renamed_like(structure: FileStructure, first: FileStructure) -> FileStructure:
    """Give a later file the `names=` that its columns have in the `first` file.

    `names=` is in the order of the first file's header, and a later header may have the same columns in another order.
    """
    names = dict(zip(map(fold, first.header), first.names, strict=False))
    if sorted(map(fold, structure.header)) != sorted(names) or not names:
        return structure
    return structure._replace(names=tuple(names[fold(cell)] for cell in structure.header))


def match_columns(structure: FileStructure, features: Features, in_order: bool, path: str) -> ColumnMapping:
    """Find the fields of each feature: by name, unless the file has no names or the features are `in_order`."""
    if structure.is_named and not in_order:
        return ColumnMapping(structure.dialect, structure.names, _by_name(structure.names, features, path))
    widths = _widths(features)
    if sum(widths) != len(structure.names):
        cause = f"the features take {sum(widths)} columns in order, and the file has {len(structure.names)}."
        fix = "Declare every column, or pass names= and pick some by name, or check delimiter=."
        raise FeatureError(f"{cause} {fix} {_UNEVEN}", path=path)
    edges = [0, *itertools.accumulate(widths)]
    fields = tuple(tuple(range(*pair)) for pair in itertools.pairwise(edges))
    return ColumnMapping(structure.dialect, structure.names, fields)


def _by_name(names: tuple[str, ...], features: Features, path: str) -> tuple[tuple[int, ...], ...]:
    """The fields of each feature, among columns called `names`. An exact match wins over one of folded names."""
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


class CellStatistics(Statistics):
    """Infers a spec for each of the columns `names` from its cells.

    `mapping_of` takes a shard's number, and says in which fields that shard has those columns.
    """

    def __init__(
        self, format: BaseFormat, options: CsvOptions, names: Sequence[str], mapping_of: Callable[[int], ColumnMapping]
    ) -> None:
        super().__init__()
        self._format, self._options, self._mapping_of = format, options, mapping_of
        self._columns = {name: _ColumnCells() for name in names}

    def specs(self, chosen: Features, skip_errors: bool) -> Features:
        """A spec for each column: the one in `chosen`, or else the one that suits its cells.

        Raises for a column that would be misread, because it may hold lists or is numbers with a few mistakes. With
        `skip_errors` the second kind is read as numbers, so that the rows with mistakes are skipped.
        """
        specs: Features = {}
        for name, column in self._columns.items():
            if name in chosen:
                specs[name] = chosen[name]
                continue
            has_mistakes = column.is_numbers_with_mistakes()
            if has_mistakes and not skip_errors and column.first_word:
                raise column.first_word
            specs[name] = spec = column.spec(ignore_words=has_mistakes)
            if column.first_list and not column.shows_thousands and spec.dtype != "str":
                raise column.first_list
        return specs

    def without_thousands(self) -> set[str]:
        """The columns in which no cell has shown that commas mark thousands."""
        return {name for name, column in self._columns.items() if not column.shows_thousands}

    def add(self, records: Records) -> list[BadRow]:
        """Takes the rows of one shard. Malformed rows are passed over and not refused, since reading reports them."""
        mapping = self._mapping_of(records.table[0, SHARD])
        for _ in range(_ENOUGH_BAD_ROWS):
            try:
                self._add_rows(records, mapping)
                break
            except BadRow as bad:
                self._add_rows(records.take(slice(bad.row)), mapping)
                records = records.take(slice(bad.row + 1, None))
            if not records.size:
                break
        return []

    def _add_rows(self, records: Records, mapping: ColumnMapping) -> None:
        dialect, width = mapping.dialect, len(mapping.names)
        is_wanted = np.isin(np.arange(width), mapping.fields)
        types = (is_wanted * np.uint8(codes.AS_PROBE)).tobytes()
        values, states, _ = parse(dialect, records, types)
        if self._options.doubts_lists(dialect) and (records.data == ord(",")).any():
            _, plain_states = dialect.parse(records, types)
            self._add_commas(records, mapping, (plain_states == codes.CELL_BAD) & (states != codes.CELL_BAD))
        spans = None
        for column, (place,) in zip(self._columns.values(), mapping.fields, strict=True):
            column.add(values[place], states[place])
            rows = np.flatnonzero(states[place] == codes.CELL_BAD)[:200]
            if len(rows) and len(column.words) < _ENOUGH_WORDS:
                spans = spans or parse(dialect, records, bytes([codes.AS_TEXT]) * width)[0]
                cells = dialect.texts(records.data, spans[place][rows], states[place][rows])
                column.add_words([cell.decode(errors="replace") for cell in cells], dialect)
                if not column.first_word:
                    column.first_word = self._format.locate(records, BadCell(rows[0], place, "float32"))
        self.records += records.size

    def _add_commas(self, records: Records, mapping: ColumnMapping, is_respelled: Array) -> None:
        """Note whether the cells that became numbers only by respelling may be lists, or surely have thousands."""
        if not is_respelled.any():
            return
        spans, states = mapping.dialect.parse(records, bytes([codes.AS_TEXT]) * len(mapping.names))
        for column, (place,) in zip(self._columns.values(), mapping.fields, strict=True):
            rows = np.flatnonzero(is_respelled[place])
            cells = mapping.dialect.texts(records.data, spans[place][rows], states[place][rows])
            for row, cell in zip(rows.tolist(), cells, strict=True):
                if may_be_ids(cell.decode().strip()):
                    column.first_list = column.first_list or self._format.locate(records, BadCell(row, place, "int64"))
                elif b"," in cell:
                    column.shows_thousands = True


@dataclass
class _ColumnCells:
    """What the cells of one column have looked like. A "word" is a cell that the parser could not read as a number."""

    # How many cells have had each of the states `codes.CELL_*`.
    states: Array = field(default_factory=lambda: np.zeros(codes.CELL_BOOL + 1, np.int64))
    largest: float = 0.0  # the greatest absolute value
    is_padded: bool = False  # some whole number has leading zeros, as postal codes have
    has_lists: bool = False  # some cell is a list of ids, such as 3,4 where the comma cannot be a decimal mark
    words: dict[str, bool] = field(default_factory=dict)  # the first few, and whether each stands for a number
    first_word: DataError | None = None  # the error for the first cell that is no number
    first_list: DataError | None = None  # the error for the first cell such as 101,205, which was counted as a number
    shows_thousands: bool = False  # some cell has a comma and cannot be a list, such as 1,024 or 1,234.5

    def add(self, values: Array, states: Array) -> None:
        is_padded = states == codes.CELL_PADDED
        self.is_padded |= bool(is_padded.any())
        states = np.where(is_padded, codes.CELL_WHOLE, states)
        self.states += np.bincount(states, minlength=len(self.states))
        is_number = np.isfinite(values) | (states == codes.CELL_HUGE)
        self.largest = max(self.largest, float(np.abs(values[is_number]).max(initial=0)))

    def add_words(self, words: Sequence[str], dialect: Dialect) -> None:
        if dialect.delimiter not in ",;":
            has_points = dialect.is_decimal_sure and dialect.decimal == "."
            self.has_lists |= any(may_be_ids(word) and (has_points or word.count(",") > 1) for word in words)
        self.words |= {word: is_nearly_number(word) or word in _FAILED_FORMULAS for word in words}

    def is_numbers_with_mistakes(self) -> bool:
        """Whether the column is numbers except for a few stray words, or numbers in a spelling that is not parsed.

        To call such a column text would be to misread it.
        """
        if self.is_padded or (self.has_lists and not self.states[codes.CELL_FINE]):
            return False
        numbers, words = self.states[[codes.CELL_FINE, codes.CELL_WHOLE]].sum(), self.states[codes.CELL_BAD]
        stray = len(self.words) <= _STRAY_WORDS and numbers >= (3 if words <= _STRAY_WORDS else 10) * words
        return bool(self.words) and (stray or all(self.words.values()))

    def spec(self, ignore_words: bool) -> Fixed:
        """The spec that takes every cell that was seen. With `ignore_words`, it need not take the words."""
        real, missing, words, _, whole, huge, bools = self.states.tolist()
        is_text = (words and not ignore_words) or self.is_padded or (bools and (real or whole))
        if is_text or (huge and not real) or math.isinf(self.largest):
            return Fixed("str", default="")
        if bools:
            return Fixed("float32", default=math.nan) if missing else Fixed("bool")
        if whole and not (real or missing):
            return Fixed("int64")
        if not real and self.largest >= 2**53:
            return Fixed("str", default="")  # ids too large for any float, of which some are missing
        return Fixed("float64" if self.largest >= FLOAT32_EXACT - 0.5 else "float32", default=math.nan)


def from_record_default(entry: Any) -> Fixed:
    """The spec for an entry of TensorFlow's `record_defaults`: a value, a list of one value or none, or a dtype."""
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
