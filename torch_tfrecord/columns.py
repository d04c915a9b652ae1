"""Decoded records, stored feature by feature."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from torch_tfrecord.dtypes import Array


@dataclass(slots=True)
class Ragged:
    """Rows of different lengths: row i is the next `lengths[i]` items of `items`."""

    items: Column
    lengths: Array

    def __len__(self) -> int:
        return len(self.lengths)

    def bounds(self) -> list[int]:
        return [0, *itertools.accumulate(self.lengths.tolist())]

    def heads(self, lengths: Array) -> Ragged:
        """The first `lengths[i]` items of each row."""
        return Ragged(take(self.items, ranges(np.cumsum(self.lengths) - self.lengths, lengths)), lengths)


# An array with the rows along its first axis, a list with an item for each row, or ragged rows.
Column: TypeAlias = Array | list[Any] | Ragged
Columns: TypeAlias = dict[str, Column]


def ranges(starts: Array, lengths: Array) -> Array:
    """`range(start, start + length)` for each pair, end to end."""
    shifts = starts - (np.cumsum(lengths) - lengths)
    return np.asarray(np.repeat(shifts, lengths) + np.arange(lengths.sum()))


def take(column: Column, rows: Array) -> Column:
    if isinstance(column, Ragged):
        starts, lengths = (np.cumsum(column.lengths) - column.lengths)[rows], column.lengths[rows]
        return Ragged(take(column.items, ranges(starts, lengths)), lengths)
    if isinstance(column, list):
        return [column[row] for row in rows.tolist()]
    return column[rows]


def cut(column: Column, start: int, stop: int) -> Column:
    """A run of rows, without copying arrays."""
    if isinstance(column, Ragged):
        first, lengths = int(column.lengths[:start].sum()), column.lengths[start:stop]
        return Ragged(cut(column.items, first, first + int(lengths.sum())), lengths)
    return column[start:stop]


def join(parts: Sequence[Any]) -> Column:
    """One feature's columns, end to end."""
    first = parts[0]
    if len(parts) == 1 and type(first) is np.ndarray:
        return first.copy()
    if isinstance(first, Ragged):
        return Ragged(join([part.items for part in parts]), np.concatenate([part.lengths for part in parts]))
    parts = [part for part in parts if len(part)] or [first]
    if all(isinstance(part, np.ndarray) and part.shape[1:] == parts[0].shape[1:] for part in parts):
        return np.concatenate(parts)
    return stack_if_alike([row for part in parts for row in _rows(part)])


def _rows(part: Array | list[Any]) -> list[Any]:
    """Iterating over an array of one axis would give scalars, which are not arrays."""
    return part if isinstance(part, list) else [part[row, ...] for row in range(len(part))]


def stack_if_alike(items: list[Any]) -> Column:
    """Arrays of one shape become one array. Anything else stays a list."""
    if items and isinstance(items[0], np.ndarray) and all(item.shape == items[0].shape for item in items):
        return np.stack(items)
    return items


def cut_all(columns: Columns, start: int, stop: int) -> Columns:
    rows = slice(start, stop)
    return {
        name: cut(column, start, stop) if isinstance(column, Ragged) else column[rows]
        for name, column in columns.items()
    }


def take_all(columns: Columns, rows: Array) -> Columns:
    return {name: take(column, rows) for name, column in columns.items()}


def join_all(parts: Sequence[Columns]) -> Columns:
    if len(parts) == 1:
        return parts[0]
    return {name: join([part[name] for part in parts]) for name in parts[0]}
