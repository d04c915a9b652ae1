"""Decoding CSV rows that share one layout."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from torch_tfrecord.columns import Column, Columns
from torch_tfrecord.dtypes import INTEGERS, TEXT, Array, DoesNotFit, cast
from torch_tfrecord.errors import BadRow, CorruptRecordError, quote
from torch_tfrecord.features import Feature, Features, Fixed, Stack, default_values
from torch_tfrecord.formats.csv.cells import BAD_QUOTE, Dialect, unescaped
from torch_tfrecord.formats.csv.spelling import respell
from torch_tfrecord.formats.text import ENCODING_FIX
from torch_tfrecord.formats.values import decode_text, shaped
from torch_tfrecord.native import codes
from torch_tfrecord.records import Records

_ENOUGH_WORDS = 20  # in one column of a chunk, to stop looking for numbers among them


class BadCell(BadRow):
    """A cell that its feature cannot take: it is `missing`, or else not of `dtype`."""

    def __init__(self, row: int, field: int, dtype: str, missing: bool, cause: str = "") -> None:
        super().__init__(row, cause)
        self.field, self.dtype, self.missing = field, dtype, missing


def shape_of(name: str, spec: Feature) -> tuple[int, ...]:
    if isinstance(spec, Stack):
        return (len(spec.names),)
    if not isinstance(spec, Fixed):
        raise ValueError(f"feature {quote(name)}: CSV columns are read as a dtype, Fixed or Stack, not {spec!r}.")
    return tuple(spec.shape)


def _cell_type(dtype: str) -> int:
    if dtype in (*TEXT, "bool"):
        return codes.AS_BOOL if dtype == "bool" else codes.AS_TEXT
    return codes.AS_INT64 if dtype in INTEGERS else codes.AS_FLOAT32 if dtype == "float32" else codes.AS_FLOAT64


@dataclass(frozen=True)
class Layout:
    dialect: Dialect
    names: tuple[str, ...]  # of all columns
    fields: tuple[tuple[int, ...], ...]  # the columns of each feature


def parse(dialect: Dialect, records: Records, types: bytes) -> tuple[list[Array], Array]:
    """As `Dialect.parse`, with a second look at the cells that are not plain numbers."""
    try:
        values, states = dialect.parse(records, types)
    except ValueError as error:
        status, row, found = error.args
        cause = BAD_QUOTE if status == codes.BAD_QUOTE else _wrong_width(len(types), found, dialect.delimiter)
        raise BadRow(row, cause, CorruptRecordError) from None
    is_bad = states == codes.CELL_BAD
    if is_bad.any():
        fields = is_bad.any(axis=1)
        spans, _ = dialect.parse(records, np.where(fields, codes.AS_TEXT, codes.AS_NOTHING).astype(np.uint8).tobytes())
        for field in np.flatnonzero(fields).tolist():
            rows, texts = _respelled(records.data, spans[field], np.flatnonzero(is_bad[field]), dialect, types[field])
            if rows:
                again = replace(dialect, delimiter="\t").parse(Records.of(texts), types[field : field + 1])
                values[field][rows], states[field, rows] = again[0][0], again[1][0]
    return values, states


def _wrong_width(expected: int, found: int, delimiter: str) -> str:
    if found > expected:
        fix = f"Quote values that hold {quote(delimiter)}, or check delimiter=."
    else:
        fix = 'The row is cut short, or is a note or a footer. Mend or remove it, or pass on_error="skip".'
    return f"expected {expected} fields, found {found}. {fix}"


def _respelled(data: Array, spans: Array, bad: Array, dialect: Dialect, kind: int) -> tuple[list[int], list[bytes]]:
    rows: list[int] = []
    texts = []
    for tried, row in enumerate(bad.tolist()):
        if tried - len(rows) >= _ENOUGH_WORDS:
            break
        start, length = spans[row].tolist()
        cell = data[start : start + length].tobytes().decode(errors="replace")
        if text := respell(cell, dialect, kind in (codes.AS_INT64, codes.AS_BOOL), kind != codes.AS_PROBE):
            rows.append(row)
            texts.append(text.encode())
    return rows, texts


class RowDecoder:
    def __init__(self, layout: Layout, features: Features) -> None:
        self.layout = layout
        # A column that two features read as different types is parsed once for each.
        self._passes: list[bytearray] = []
        self._plan: list[tuple[str, Any, tuple[int, ...], list[tuple[int, int]]]] = []
        for (name, spec), fields in zip(features.items(), layout.fields, strict=True):
            assert isinstance(spec, Fixed | Stack)
            places = [(self._pass_for(field, _cell_type(spec.dtype)), field) for field in fields]
            self._plan.append((name, spec, shape_of(name, spec), places))

    def _pass_for(self, field: int, kind: int) -> int:
        for number, types in enumerate(self._passes):
            if types[field] in (codes.AS_NOTHING, kind):
                types[field] = kind
                return number
        self._passes.append(bytearray(len(self.layout.names)))
        return self._pass_for(field, kind)

    def decode(self, records: Records) -> Columns:
        parsed = [parse(self.layout.dialect, records, bytes(types)) for types in self._passes]
        flagged: list[Any] = [states.any(axis=1).tolist() for _, states in parsed]
        columns: Columns = {}
        for name, spec, shape, places in self._plan:
            parts: list[Any] = []
            for position, (number, field) in enumerate(places):
                values = parsed[number][0][field]
                if flagged[number][field] or spec.dtype not in ("int64", "float32", "float64"):
                    values = _convert(records, values, parsed[number][1][field], field, spec, shape, position)
                parts.append(values)
            columns[name] = _side_by_side(parts, shape) if shape else parts[0]
        return columns


def _convert(
    records: Records,
    values: Array,
    states: Array,
    field: int,
    spec: Any,
    shape: tuple[int, ...],
    position: int,
) -> Any:
    missing = states == codes.CELL_MISSING
    refused = (states == codes.CELL_BAD) | (missing & (spec.default is None))
    if refused.any():
        row = int(refused.argmax())
        raise BadCell(row, field, spec.dtype, bool(missing[row]))
    default = default_values(spec.default, spec.dtype, shape)[position] if missing.any() else None
    try:
        if spec.dtype in TEXT:
            cells: list[Any] = unescaped(records.data, values, states)
            cells = decode_text(cells, ENCODING_FIX) if spec.dtype == "str" else cells
            return (
                cells
                if default is None
                else [default if gap else cell for cell, gap in zip(cells, missing, strict=True)]
            )
        values = cast(values, spec.dtype)
    except DoesNotFit as error:
        raise BadCell(error.position, field, spec.dtype, False, f"{error}. Declare a wider dtype.") from None
    except BadRow as bad:
        raise BadCell(bad.row, field, spec.dtype, False, bad.cause) from None
    if default is not None:
        values[missing] = default
    return values


def _side_by_side(parts: list[Any], shape: tuple[int, ...]) -> Column:
    if isinstance(parts[0], list):
        return shaped([cell for row in zip(*parts, strict=True) for cell in row], shape)
    return np.ascontiguousarray(np.array(parts).T).reshape(-1, *shape)
