"""Decoding CSV rows that share one layout."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from torch_tfrecord.columns import Column, Columns
from torch_tfrecord.dtypes import INTEGERS, TEXT, Array, DoesNotFit, cast
from torch_tfrecord.errors import BadRow, CorruptRecordError, quote
from torch_tfrecord.features import Feature, Features
from torch_tfrecord.features.values import decode_text, shaped
from torch_tfrecord.formats.csv.cells import may_be_ids, respell
from torch_tfrecord.formats.csv.dialect import BAD_QUOTE, ENCODING_FIX, Dialect
from torch_tfrecord.native import codes
from torch_tfrecord.records import Records

_PARSED = ("int64", "float32", "float64")  # the dtypes that need no cast
_ENOUGH_WORDS = 20  # in one column of a chunk, to stop looking for numbers among them
FLOAT32_EXACT = 2**24  # up to which it holds every whole number


class BadCell(BadRow):
    """A cell that its feature cannot take: it is `missing`, `padded` with zeros, or else not of `dtype`."""

    padded = False

    def __init__(self, row: int, field: int, dtype: str, missing: bool, cause: str = "") -> None:
        super().__init__(row, cause)
        self.field, self.dtype, self.missing = field, dtype, missing


class BadWidth(BadRow):
    def __init__(self, row: int, expected: int, found: int) -> None:
        super().__init__(
            row, f"expected {expected} fields, found {found}.", CorruptRecordError, skippable=found < expected
        )
        self.expected, self.found = expected, found


def shape_of(name: str, spec: Feature) -> tuple[int, ...]:
    if not spec.storage.tabular:
        kinds = "a dtype, Hashed, Lookup, Fixed or Stack"
        raise ValueError(f"feature {quote(name)}: CSV columns are read as {kinds}, not {spec!r}.")
    return spec.storage.shape


def cell_type(spec: Feature) -> int:
    item = spec.storage.item
    if item.encoding == "text" or item.item_dtype in TEXT:
        return codes.AS_TEXT
    own = {"bool": codes.AS_BOOL, "float32": codes.AS_FLOAT32}
    return own.get(item.item_dtype, codes.AS_INT64 if item.item_dtype in INTEGERS else codes.AS_FLOAT64)


def takes_gaps(spec: Feature) -> bool:
    """Whether an empty cell has a value: the default, or else the id of the empty word."""
    storage: Any = spec.storage
    if storage.default is not None or storage.item.encoding != "text":
        return storage.default is not None
    try:
        storage.item.ids_of([b""])
    except BadRow:
        return False
    return True


@dataclass(frozen=True)
class Layout:
    dialect: Dialect
    names: tuple[str, ...]  # of all columns
    fields: tuple[tuple[int, ...], ...]  # the columns of each feature


def parse(
    dialect: Dialect, records: Records, types: bytes, ungrouped: Collection[int] = ()
) -> tuple[list[Array], Array, list[int]]:
    """As `Dialect.parse`, with a second look at cells that are not plain numbers, and each field's highest state.

    In the `ungrouped` fields, what may be a list of ids is no number.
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
            rows, texts = _respelled(records.data, spans[field], bad, dialect, types[field], field in ungrouped)
            if rows:
                again = replace(dialect, delimiter="\t").parse(Records.of(texts), types[field : field + 1])
                values[field][rows], states[field, rows] = again[0][0], again[1][0]
                highest[field] = int(states[field].max())
    return values, states, highest


def _respelled(
    data: Array, spans: Array, bad: Array, dialect: Dialect, kind: int, is_ungrouped: bool
) -> tuple[list[int], list[bytes]]:
    rows: list[int] = []
    texts = []
    for tried, row in enumerate(bad.tolist()):
        if tried - len(rows) >= _ENOUGH_WORDS:
            break
        start, length = spans[row].tolist()
        cell = data[start : start + length].tobytes().decode(errors="replace")
        if is_ungrouped and may_be_ids(cell.strip()):
            continue
        if text := respell(cell, dialect, kind in (codes.AS_INT64, codes.AS_BOOL), kind != codes.AS_PROBE):
            rows.append(row)
            texts.append(text.encode())
    return rows, texts


class _Reading(NamedTuple):
    """One column, as one feature takes it."""

    parse: int  # which pass over the rows gives it
    field: int
    item: Any
    default: Any
    is_inferred: bool


class RowDecoder:
    def __init__(
        self, layout: Layout, features: Features, inferred: Collection[str], ungrouped: Collection[str]
    ) -> None:
        """The features that are `inferred` to be numbers refuse what would have given them another type.

        The `ungrouped` ones also refuse 101,205.
        """
        self._ungrouped = {fields[0] for name, fields in zip(features, layout.fields, strict=True) if name in ungrouped}
        self._dialect, self._width = replace(layout.dialect, strict=bool(inferred)), len(layout.names)
        # A column that two features read as different types is parsed once for each.
        self._passes: list[bytearray] = []
        self._plan: list[tuple[str, tuple[int, ...], list[_Reading]]] = []
        for (name, spec), fields in zip(features.items(), layout.fields, strict=True):
            item, shape, default = spec.storage.item, shape_of(name, spec), spec.storage.default
            defaults = [None] * len(fields) if default is None else item.defaults(default, shape)
            readings = [
                _Reading(self._pass_for(field, cell_type(spec)), field, item, one, name in inferred)
                for field, one in zip(fields, defaults, strict=True)
            ]
            self._plan.append((name, shape, readings))

    def _pass_for(self, field: int, kind: int) -> int:
        for number, types in enumerate(self._passes):
            if types[field] in (codes.AS_NOTHING, kind):
                types[field] = kind
                return number
        self._passes.append(bytearray(self._width))
        return self._pass_for(field, kind)

    def decode(self, records: Records) -> Columns:
        passes = [parse(self._dialect, records, bytes(types), self._ungrouped) for types in self._passes]
        columns: Columns = {}
        for name, shape, readings in self._plan:
            parts = []
            for reading in readings:
                (values, states, highest), field = passes[reading.parse], reading.field
                parts.append(self._convert(reading, records, values[field], states[field], highest[field]))
            columns[name] = _side_by_side(parts, shape) if shape else parts[0]
        return columns

    def _convert(self, reading: _Reading, records: Records, values: Array, states: Array, worst: int) -> Any:
        """`worst` is the highest of the states, which spares most columns a look at them."""
        _, field, item, default, is_inferred = reading
        data, is_word, dtype = records.data, item.encoding == "text", item.item_dtype
        is_required = default is None and not is_word
        if worst > codes.CELL_MISSING or (worst and is_required):
            is_refused = (states == codes.CELL_BAD) | ((states == codes.CELL_MISSING) & is_required)
            if is_refused.any():
                row = int(is_refused.argmax())
                raise BadCell(row, field, dtype, bool(states[row] == codes.CELL_MISSING))
        if worst == codes.CELL_PADDED and is_inferred:
            padded = BadCell(int((states == worst).argmax()), field, dtype, False)
            padded.padded = True
            raise padded
        if is_inferred and dtype == "float32" and (is_large := np.abs(values) >= FLOAT32_EXACT).any():
            self._refuse_rounding(records, np.flatnonzero(is_large), values, field)
        gaps = states == codes.CELL_MISSING if worst and default is not None else None
        try:
            if is_word:
                return self._ids(reading, data, values, states if worst >= codes.CELL_ESCAPED else None, gaps)
            if dtype in TEXT:
                cells: list[Any] = self._dialect.texts(data, values, states)
                cells = decode_text(cells, ENCODING_FIX) if dtype == "str" else cells
                for row in () if gaps is None else np.flatnonzero(gaps).tolist():
                    cells[row] = default
                return cells
            values = values if dtype in _PARSED else cast(values, dtype)
        except DoesNotFit as error:
            raise BadCell(error.position, field, dtype, False, f"{error}. Declare a wider dtype.") from None
        except BadRow as bad:
            raise BadCell(bad.row, field, dtype, False, bad.cause) from None
        return values if gaps is None or default == 0 else np.where(gaps, default, values)  # gaps are parsed as 0

    def _refuse_rounding(self, records: Records, rows: Array, values: Array, field: int) -> None:
        types = bytearray(self._width)
        types[field] = codes.AS_FLOAT64
        exact = parse(self._dialect, records.take(rows), bytes(types))[0][field]
        if len(rounded := rows[exact != values[rows]]):
            cause = "its type was inferred as float32 from smaller numbers, and that would round this one."
            raise BadCell(int(rounded[0]), field, "float32", False, f'{cause} Declare it as "float64" or "float32".')

    def _ids(self, reading: _Reading, data: Array, spans: Array, escaped: Array | None, gaps: Array | None) -> Any:
        """`escaped` holds the states, if some cell's bytes are not yet its word."""
        if escaped is not None:
            words = Records.of(self._dialect.texts(data, spans, escaped))
            data, spans = words.data, words.spans
        if gaps is None:
            return reading.item.ids(data, spans)
        ids, rows = np.full(len(spans), reading.default), np.flatnonzero(~gaps)
        try:
            ids[rows] = reading.item.ids(data, spans[rows])
        except BadRow as bad:
            raise BadRow(rows[bad.row], bad.cause) from None
        return ids


def _side_by_side(parts: list[Any], shape: tuple[int, ...]) -> Column:
    if isinstance(parts[0], list):
        return shaped([cell for row in zip(*parts, strict=True) for cell in row], shape)
    return np.ascontiguousarray(np.array(parts).T).reshape(-1, *shape)
