"""From the flat values of a feature, and each row's count of them, to the column that its spec asks for."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from torch_tfrecord.columns import Column, Ragged
from torch_tfrecord.dtypes import TEXT, Array, DoesNotFit, cast
from torch_tfrecord.errors import BadRow
from torch_tfrecord.features import Fixed, Image, Raw, VarLen, default_values
from torch_tfrecord.formats.images import decode_images
from torch_tfrecord.formats.raw import decode_raw
from torch_tfrecord.native import core

Counts: TypeAlias = int | Array  # one int where every row has the same count


class Absent(BadRow):
    """A required feature has no values."""


def each(counts: Counts, rows: int) -> Array:
    return np.full(rows, counts, np.int64) if isinstance(counts, int) else counts


def by_row(counts: Counts, rows: int, decode: Callable[[], Column]) -> Column:
    """Run a decoder of items, and lay a bad item at the door of its row."""
    try:
        return decode()
    except BadRow as bad:
        bad.row = int(np.searchsorted(np.cumsum(each(counts, rows)), bad.row, "right"))
        raise


def decode_values(
    spec: Fixed | VarLen | Raw | Image,
    data: Array,
    values: Array,
    counts: Counts,
    rows: int,
    sizes: Mapping[str, Array],
) -> Column:
    """`values` are numbers, or spans of `data`. `sizes` holds the features that a Raw's shape names."""
    if isinstance(spec, VarLen):
        return _var_len(spec, data, values, each(counts, rows), sizes)
    if isinstance(spec, Fixed):
        return _fixed(spec, data, values, counts, rows)
    _require_count(counts, rows, 1, "bytes", optional=False)
    return _items(spec, data, values, sizes)


def decode_text(items: list[bytes], fix: str) -> list[str]:
    try:
        return [item.decode() for item in items]
    except UnicodeDecodeError as error:
        found = error.object[max(error.start - 10, 0) : error.start + 10]
        raise BadRow(items.index(error.object), f"expected UTF-8 text, found {found!r}. {fix}") from None


def shaped(items: Any, shape: tuple[int, ...]) -> Column:
    """Flat items as rows of `shape`. Bytes and str become nested lists."""
    if not isinstance(items, list):
        array: Array = items.reshape(-1, *shape)
        return array
    for size in reversed(shape):
        items = [items[start : start + size] for start in range(0, len(items), size)]
    return list(items)


def _items(kind: str | Raw | Image, data: Array, values: Array, sizes: Mapping[str, Array]) -> Column:
    if isinstance(kind, Raw):
        return decode_raw(kind, data, values, sizes)
    if isinstance(kind, Image):
        return decode_images(kind, data, values)
    if kind in TEXT:
        items = core.slices(data, values)
        return items if kind == "bytes" else decode_text(items, 'Declare it as "bytes".')
    try:
        return cast(values, kind)
    except DoesNotFit as error:
        raise BadRow(error.position, f"{error}. Declare a wider dtype.") from None


def _require_count(counts: Counts, rows: int, expected: int, dtype: str, optional: bool) -> None:
    if isinstance(counts, int) and counts == expected:
        return
    found = each(counts, rows)
    wrong = (found != expected) & ((found != 0) | (not optional))
    if wrong.any():
        row = int(wrong.argmax())
        cause = f"expected {expected} {dtype}, found {found[row] or 'none'}."
        if found[row]:
            raise BadRow(row, f'{cause} Declare it as VarLen("{dtype}"), or Fixed("{dtype}", ({found[row]},)).')
        raise Absent(row, f'{cause} Declare it as VarLen("{dtype}"), or as a Fixed with a default=.')


def _fixed(spec: Fixed, data: Array, values: Array, counts: Counts, rows: int) -> Column:
    size = math.prod(spec.shape)
    _require_count(counts, rows, size, spec.dtype, optional=spec.default is not None)
    items: Any = by_row(counts, rows, lambda: _items(spec.dtype, data, values, {}))
    if len(items) < rows * size:
        default = default_values(spec.default, spec.dtype, spec.shape)
        filled = np.tile(default, rows)
        filled[np.repeat(each(counts, rows) != 0, size)] = np.array(items, object) if spec.dtype in TEXT else items
        items = filled.tolist() if spec.dtype in TEXT else filled
    return shaped(items, spec.shape)


def _var_len(spec: VarLen, data: Array, values: Array, counts: Array, sizes: Mapping[str, Array]) -> Column:
    size = math.prod(spec.shape)
    if size > 1 and (counts % size).any():
        row = int((counts % size != 0).argmax())
        cause = f"expected a multiple of {size} values for shape {spec.shape}, found {counts[row]}."
        raise BadRow(row, f"{cause} Correct the shape.")
    if spec.max_len is not None and counts.max(initial=0) > spec.max_len * size:
        kept = Ragged(values, counts).heads(np.minimum(counts, spec.max_len * size))
        values, counts = np.asarray(kept.items), kept.lengths
    sizes = spread(sizes, counts)
    items = by_row(counts, len(counts), lambda: _items(spec.dtype, data, values, sizes))
    return Ragged(shaped(items, spec.shape) if spec.shape else items, counts // size)


def spread(sizes: Mapping[str, Array], counts: Array) -> dict[str, Array]:
    """Give each item its row's sizes."""
    return {name: np.repeat(values, counts) for name, values in sizes.items()}
