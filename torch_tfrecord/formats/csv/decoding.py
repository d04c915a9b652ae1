"""Decoding CSV rows into columns, and telling the user about rows and cells that cannot be decoded.

The C core parses all cells of many rows at once, and gives each cell a state: one of `codes.CELL_*`, such as fine,
missing or bad. Python looks only at the cells that are not fine.
"""

from __future__ import annotations

import math
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from torch_tfrecord.columns import Column, Columns
from torch_tfrecord.dtypes import FLOAT32_EXACT, INTEGERS, TEXT, Array, DoesNotFit, cast
from torch_tfrecord.errors import BadRow, CorruptRecordError, quote
from torch_tfrecord.features import Feature, Features
from torch_tfrecord.features.base import decode_text, group_into_rows
from torch_tfrecord.formats.csv.dialect import (
    BAD_QUOTE,
    WHITESPACE,
    Dialect,
    is_ambiguous_number,
    is_nearly_number,
    is_utf8,
    may_be_ids,
    number,
    respell,
)
from torch_tfrecord.formats.csv.header import fold
from torch_tfrecord.formats.plan import Parsing
from torch_tfrecord.formats.text import ENCODING_FIX
from torch_tfrecord.native import codes
from torch_tfrecord.records import Records

# The dtypes in which the parser gives numbers.
_PARSED = {codes.AS_INT64: "int64", codes.AS_BOOL: "int64", codes.AS_FLOAT32: "float32", codes.AS_FLOAT64: "float64"}
_ENOUGH_WORDS = 20  # cells of one column that are no numbers, after which the rest are not respelled
_FLOAT32_MAX = (2 - 2**-23) * 2**127


class BadCell(BadRow):
    """A cell that its feature cannot take. It is `missing`, `padded` with leading zeros, or else not a `dtype`.

    Unless a `cause` is given, `explain_cell` works one out when the error is shown.
    """

    def __init__(
        self, row: int, field: int, dtype: str, cause: str = "", missing: bool = False, padded: bool = False
    ) -> None:
        super().__init__(row, cause)
        self.field, self.dtype, self.missing, self.padded = field, dtype, missing, padded


class BadWidth(BadRow):
    """A row with too many fields, or too few."""

    def __init__(self, row: int, expected: int, found: int) -> None:
        cause = f"expected {expected} fields, found {found}."
        super().__init__(row, cause, CorruptRecordError, skippable=found < expected)
        self.expected, self.found = expected, found


@dataclass(frozen=True)
class ColumnMapping:
    """Which fields of a file's rows each feature takes. Files with equal mappings share a `RowDecoder`."""

    dialect: Dialect
    names: tuple[str, ...]  # of all the file's columns
    fields: tuple[tuple[int, ...], ...]  # for each feature, the fields that it takes


class _FieldPlan(NamedTuple):
    """How one feature reads one field."""

    parse: int  # which of the decoder's calls of the parser reads it
    field: int
    item: Any  # the spec of one value
    default: Any  # for a missing cell, or None
    is_inferred: bool


class RowDecoder:
    """Decodes the rows of files that have the same `mapping`.

    The features in `inferred` had their types chosen from some of the rows. They refuse a cell that would have given
    them another type, such as 007. Those in `no_thousands` also refuse 101,205, which may be two ids.
    """

    def __init__(
        self, mapping: ColumnMapping, features: Features, inferred: Collection[str], no_thousands: Collection[str]
    ) -> None:
        self._no_thousands = {
            fields[0] for name, fields in zip(features, mapping.fields, strict=True) if name in no_thousands
        }
        self._dialect, self._width = replace(mapping.dialect, strict=bool(inferred)), len(mapping.names)
        # The `types` for each call of the parser. One call is enough, unless features read a field as different types.
        self._parses: list[bytearray] = []
        self._features: list[tuple[str, tuple[int, ...], list[_FieldPlan]]] = []
        for (name, spec), fields in zip(features.items(), mapping.fields, strict=True):
            item, shape, default = spec.storage.element, shape_of(name, spec), spec.storage.default
            defaults = [None] * len(fields) if default is None else item.defaults(default, shape)
            plans = [
                _FieldPlan(self._parse_for(field, cell_type(spec)), field, item, field_default, name in inferred)
                for field, field_default in zip(fields, defaults, strict=True)
            ]
            self._features.append((name, shape, plans))

    def _parse_for(self, field: int, kind: int) -> int:
        """Return which call of the parser reads `field` as `kind`. Adds a call if none can."""
        for place, types in enumerate(self._parses):
            if types[field] in (codes.AS_NOTHING, kind):
                types[field] = kind
                return place
        self._parses.append(bytearray(self._width))
        return self._parse_for(field, kind)

    def parsing(self) -> Parsing | None:
        """Do the work of `BaseFormat.parsing`."""
        if len(self._parses) != 1:
            return None
        types = bytes(self._parses[0])
        columns = {name: tuple(plan.field for plan in plans) for name, _, plans in self._features}
        numbers = {field: _PARSED[kind] for field, kind in enumerate(types) if kind in _PARSED}
        exact = [
            name for name, _, (plan, *_) in self._features if plan.is_inferred and plan.item.element_dtype == "float32"
        ]
        return Parsing(codes.CSV_ROWS, self._dialect.parse_arguments(types), columns, numbers, exact)

    def decode(self, records: Records) -> Columns:
        parses = [parse(self._dialect, records, bytes(types), self._no_thousands) for types in self._parses]
        columns: Columns = {}
        for name, shape, plans in self._features:
            parts = []
            for plan in plans:
                values, states, highest = parses[plan.parse]
                field = plan.field
                parts.append(self._convert(plan, records, values[field], states[field], highest[field]))
            columns[name] = _stack_fields(parts, shape) if shape else parts[0]
        return columns

    def _convert(self, plan: _FieldPlan, records: Records, values: Array, states: Array, highest: int) -> Any:
        """Turn one field's parsed values into the feature's dtype, with its default for missing cells.

        `highest` is the highest of the `states`. It is usually `CELL_FINE`, and then they need not be searched.
        """
        _, field, item, default, is_inferred = plan
        data, dtype = records.data, item.element_dtype
        is_word = _takes_words(item)
        is_required = default is None and not is_word
        if highest > codes.CELL_MISSING or (highest and is_required):
            is_refused = (states == codes.CELL_BAD) | ((states == codes.CELL_MISSING) & is_required)
            if is_refused.any():
                row = int(is_refused.argmax())
                raise BadCell(row, field, dtype, missing=bool(states[row] == codes.CELL_MISSING))
        if highest == codes.CELL_PADDED and is_inferred:
            raise BadCell(int((states == highest).argmax()), field, dtype, padded=True)
        if is_inferred and dtype == "float32" and (is_large := np.abs(values) >= FLOAT32_EXACT).any():
            self._refuse_rounding(records, np.flatnonzero(is_large), values, field)
        missing = states == codes.CELL_MISSING if highest and default is not None else None
        try:
            if item.encoding == "text":
                escaped = states if is_word and highest >= codes.CELL_ESCAPED else None
                return self._ids(plan, data, values, escaped, missing)
            if dtype in TEXT:
                cells: list[Any] = self._dialect.texts(data, values, states)
                cells = decode_text(cells, ENCODING_FIX) if dtype == "str" else cells
                for row in () if missing is None else np.flatnonzero(missing).tolist():
                    cells[row] = default
                return cells
            values = cast(values, dtype)
        except DoesNotFit as error:
            raise BadCell(error.position, field, dtype, f"{error}. Declare a wider dtype.") from None
        except BadRow as bad:
            raise BadCell(bad.row, field, dtype, bad.cause) from None
        if missing is None or default == 0:  # the parser gives 0 for a missing cell
            return values
        return np.where(missing, default, values)

    def _refuse_rounding(self, records: Records, rows: Array, values: Array, field: int) -> None:
        """Raise if float32 has changed one of the large numbers in these `rows`."""
        types = bytearray(self._width)
        types[field] = codes.AS_FLOAT64
        exact = parse(self._dialect, records.take(rows), bytes(types))[0][field]
        if len(rounded := rows[exact != values[rows]]):
            cause = "its type was inferred as float32 from smaller numbers, and that would round this one."
            raise BadCell(int(rounded[0]), field, "float32", f'{cause} Declare it as "float64" or "float32".')

    def _ids(self, plan: _FieldPlan, data: Array, spans: Array, escaped: Array | None, missing: Array | None) -> Any:
        """Turn the spans of words, or numbers, into ids. `escaped` has the cells' states, if some have escapes."""
        if escaped is not None:
            words = Records.of(self._dialect.texts(data, spans, escaped))
            data, spans = words.data, words.spans
        ids_of = partial(plan.item.ids, data) if _takes_words(plan.item) else plan.item.ids_of_numbers
        if missing is None:
            return ids_of(spans)
        ids, rows = np.full(len(spans), plan.default), np.flatnonzero(~missing)
        try:
            ids[rows] = ids_of(spans[rows])
        except BadRow as bad:
            raise BadRow(rows[bad.row], bad.cause) from None
        return ids


def _stack_fields(parts: list[Any], shape: tuple[int, ...]) -> Column:
    """Make one column with rows of `shape` from the columns of a feature's fields."""
    if isinstance(parts[0], list):
        return group_into_rows([cell for row in zip(*parts, strict=True) for cell in row], shape)
    return np.ascontiguousarray(np.array(parts).T).reshape(-1, *shape)


def parse(
    dialect: Dialect, records: Records, types: bytes, no_thousands: Collection[int] = ()
) -> tuple[list[Array], Array, list[int]]:
    """Call `Dialect.parse`, and then try again with the cells that are numbers in an unusual spelling.

    Returns the values, the states, and each field's highest state. Raises `BadRow` for a malformed row. In the fields
    that are in `no_thousands`, a cell that may be a list of ids stays bad.
    """
    try:
        values, states = dialect.parse(records, types)
    except ValueError as error:
        status, row, found = error.args
        if status == codes.BAD_QUOTE:
            raise BadRow(row, BAD_QUOTE, CorruptRecordError) from None
        raise BadWidth(row, len(types), found) from None
    highest = states.max(axis=1, initial=0).tolist()
    if max(highest, default=0) >= codes.CELL_BAD and (is_bad := states == codes.CELL_BAD).any():
        fields = is_bad.any(axis=1)
        spans, _ = dialect.parse(records, np.where(fields, codes.AS_TEXT, codes.AS_NOTHING).astype(np.uint8).tobytes())
        for field in np.flatnonzero(fields).tolist():
            bad = np.flatnonzero(is_bad[field])
            rows, texts = _respelled(records.data, spans[field], bad, dialect, types[field], field in no_thousands)
            if rows:
                one_field = replace(dialect, delimiter="\t")  # which no number holds
                new_values, new_states = one_field.parse(Records.of(texts), types[field : field + 1])
                values[field][rows], states[field, rows] = new_values[0], new_states[0]
                highest[field] = int(states[field].max())
    return values, states, highest


def _respelled(
    data: Array, spans: Array, bad: Array, dialect: Dialect, kind: int, no_thousands: bool
) -> tuple[list[int], list[bytes]]:
    """Return those of one field's `bad` rows that are numbers after all, and their plain spellings."""
    rows: list[int] = []
    texts, whole = [], kind in (codes.AS_INT64, codes.AS_BOOL)
    for tried, row in enumerate(bad.tolist()):
        if tried - len(rows) >= _ENOUGH_WORDS:
            break
        start, length = spans[row].tolist()
        cell = data[start : start + length].tobytes().decode(errors="replace")
        if no_thousands and may_be_ids(cell.strip()):
            continue
        if text := respell(cell, dialect, whole, declared=kind != codes.AS_PROBE):
            rows.append(row)
            texts.append(text.encode())
    return rows, texts


def shape_of(name: str, spec: Feature) -> tuple[int, ...]:
    """The shape of the cells that a feature takes from a row. Raises for a spec that cannot read CSV."""
    if not spec.storage.tabular:
        kinds = "a dtype, Hashed, Lookup, Fixed or Stack"
        raise ValueError(f"feature {quote(name)}: CSV columns are read as {kinds}, not {spec!r}.")
    return spec.storage.shape


def _takes_words(item: Any) -> bool:
    """Whether an element turns a cell's text into an id. A `Lookup` of numbers does not: 7 may be saved as 7.0."""
    return bool(item.encoding == "text" and item.kind == codes.BYTES)


def cell_type(spec: Feature) -> int:
    """The `codes.AS_*` with which the parser is to read a feature's cells."""
    item = spec.storage.element
    if _takes_words(item) or item.element_dtype in TEXT:
        return codes.AS_TEXT
    if item.encoding == "text":  # a `Lookup` of numbers, in which true and false are 1 and 0, as `vocabulary` has them
        return codes.AS_BOOL
    special = {"bool": codes.AS_BOOL, "float32": codes.AS_FLOAT32}
    return special.get(item.element_dtype, codes.AS_INT64 if item.element_dtype in INTEGERS else codes.AS_FLOAT64)


def takes_missing(spec: Feature) -> bool:
    """Whether a feature has a value for an empty cell: its default, or else the id of the empty word."""
    storage: Any = spec.storage
    if storage.default is not None or not _takes_words(storage.element):
        return storage.default is not None
    try:
        storage.element.ids_of([b""])
    except BadRow:
        return False
    return True


def width_fix(bad: BadWidth, row: bytes, dialect: Dialect) -> str:
    """Advice for a row with the wrong number of fields. The options under which it would fit come first."""
    others = {"quote=None": replace(dialect, quote=None), 'escape="\\\\"': replace(dialect, escape="\\")}
    if dialect.delimiter == "\t":
        others[f'delimiter="{WHITESPACE}"'] = replace(dialect, delimiter=WHITESPACE)
    fixes = [f"It would fit with {name}." for name, other in others.items() if other.width(row) == bad.expected]
    if dialect.delimiter == " ":
        fixes.append(f'If runs of spaces align the columns, pass delimiter="{WHITESPACE}".')
    if dialect.quote and (lines := len(row.splitlines())) > 1:
        fixes.append(f"It runs over {lines} lines. If quotes are text in this file, pass quote=None.")
    if bad.found > bad.expected:
        fixes.append(f"Quote values that hold {quote(dialect.delimiter)}, or check delimiter=.")
        fixes.append("If rows differ in length, pass short_rows=True and names= for the longest.")
    else:
        fixes.append("If rows may lack their last cells, pass short_rows=True.")
        fixes.append("Otherwise the row is cut short, or is a note. Mend it.")
        fixes.append("If every file has such a footer, leave it out with skip_footer=.")
    return " ".join(fixes)


def explain_cell(bad: BadCell, cell: str, name: str, dialect: Dialect, inferred: bool, is_first_row: bool) -> str:
    """The cause of a `BadCell` in the column `name`, with advice. `is_first_row` means just below the header."""
    if bad.cause:
        return bad.cause
    if not is_utf8(cell):
        return f"it is not UTF-8 text. {ENCODING_FIX}"
    found = "an empty cell" if not cell else f"the missing value {quote(cell)}" if bad.missing else quote(cell[:80])
    fix, spec = _cell_fix(bad, cell, name, dialect, is_first_row)
    if inferred and may_be_ids(cell) and dialect.delimiter not in ",;" and not bad.missing:
        fix, spec = _list_fix(cell, dialect), '"str"'
    if inferred:
        fix += f" Its type was inferred. To choose it, pass features={{{quote(name)}: {spec}, ...}}."
    return f"expected {bad.dtype}, found {found}. {fix}"


def _list_fix(cell: str, dialect: Dialect) -> str:
    """Advice for a cell such as 101,205, which may be a list, a fraction or a number with thousands."""
    fixes = ['If it is a list, declare "str".']
    if cell.count(",") == 1 and not dialect.is_decimal_sure:
        fixes.append('If it is a fraction, pass decimal=",".')
    if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+", cell):
        fixes.append('If commas mark thousands, pass decimal=".".')
    return " ".join(fixes)


def _cell_fix(bad: BadCell, cell: str, name: str, dialect: Dialect, is_first_row: bool) -> tuple[str, str]:
    """Return advice for a bad cell, and the code of a spec that would take it."""
    if bad.missing:
        return "Give the feature a default=.", 'tfr.Fixed("float32", default=float("nan"))'
    if bad.padded:
        return 'Its leading zeros would be lost. Declare it as "str" to keep them, or as a number.', '"str"'
    if is_ambiguous_number(cell) and not dialect.is_decimal_sure:
        mark, other = (",", ".") if "," in cell else (".", ",")
        fix = f'Pass decimal="{mark}" if its "{mark}" marks decimals, or decimal="{other}" if it marks thousands.'
        return fix, '"float32"'
    is_number = bool(respell(cell, dialect, whole=False, declared=True))
    if is_number and (size := abs(number(cell) or 0)) > _FLOAT32_MAX:
        spec = '"str"' if math.isinf(size) or cell.lstrip("+-").isdigit() else '"float64"'
        return f"It does not fit. Declare it as {spec}, or add it to na_values=.", spec
    if bad.dtype in INTEGERS and is_number:
        spec = '"str"' if cell.lstrip("+-").isdigit() else '"float32"'
        return f"Declare it as {spec}.", spec
    if is_number:
        return "Its spaces may separate thousands, or several values.", '"float32"'
    if may_be_ids(cell) and dialect.delimiter not in ",;" and not dialect.is_decimal_sure:
        return _list_fix(cell, dialect), '"str"'
    if number(cell) is not None:
        return f'The decimal mark is taken to be "{dialect.decimal}". Check decimal=, or declare "str".', '"str"'
    if is_nearly_number(cell):
        return 'Save negative numbers with a minus sign in front, or declare "str".', '"str"'
    if fold(cell) == fold(name):
        bad.skippable = True
        return "It looks like a second header. Remove the line.", '"str"'
    units = " If the line holds units, pass over it with skip_rows= and give names=." * is_first_row
    return f'Correct it, add it to na_values=, or declare "str".{units}', '"str"'
