"""Decoded records, stored feature by feature.

Memory for batches: each array has its own, and a large one's is used again once nothing refers to it.

glibc does that itself below 32 MiB. A larger block goes back to the system, which then clears every page of
the next one.
"""

from __future__ import annotations

import itertools
import math
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from torch_tfrecord.dtypes import Array
from torch_tfrecord.native import core

SMALL_BYTES = 2**13  # up to which a copy costs less than finding out whether it is needed
SENT_BYTES = 2**18  # above which an array leaves a worker in memory of its own
LARGE_BYTES = 2**25

# A worker whose batches go straight to its parent decodes them into the memory that they are sent in.
outbox: Callable[[int], Array | None] | None = None

# By size. Only the arrays that are in use keep an entry alive, so the last of them frees everything.
_spares: weakref.WeakValueDictionary[int, deque[Array]] = weakref.WeakValueDictionary()


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if outbox and size > SENT_BYTES and (room := outbox(size)) is not None:
        return room.view(dtype).reshape(shape)
    if size < LARGE_BYTES:
        return np.empty(shape, dtype)
    spares = _spares.setdefault(size, deque(maxlen=1))
    try:
        block = spares.pop()
    except IndexError:
        block = np.empty(size, np.uint8)
    # NumPy makes each view refer to the first array over foreign memory, so this one outlives them all.
    lent = np.frombuffer(block.data, dtype)
    weakref.finalize(lent, spares.append, block).atexit = False
    return lent.reshape(shape)


def owned(array: Array) -> Array:
    """The array, or a copy if it is a view that would keep alive more than an eighth as much again."""
    root: Any = array.base
    if root is None:
        return array
    if array.nbytes <= SMALL_BYTES:
        return array.copy()
    while (below := root.obj if isinstance(root, memoryview) else getattr(root, "base", None)) is not None:
        root = below
    if (root.nbytes if isinstance(root, np.ndarray) else memoryview(root).nbytes) <= array.nbytes * 9 // 8:
        return array
    copy = empty(array.shape, array.dtype)
    copy[...] = array
    return copy


PIECE_BYTES = 2**16  # from which copying a batch out of a column costs more than a call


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
        return _runs(self.items, np.cumsum(self.lengths) - self.lengths, lengths)


@dataclass
class Pieces:
    """An array that was made a batch at a time, so that each batch can have its memory without a copy."""

    arrays: list[Array]

    def __len__(self) -> int:
        return self._edges[-1]

    @cached_property
    def _edges(self) -> list[int]:
        return [0, *itertools.accumulate(map(len, self.arrays))]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.arrays[0].dtype

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays)

    @cached_property
    def whole(self) -> Array:
        return np.concatenate(self.arrays)

    def __getitem__(self, rows: slice | Array) -> Array | Pieces:
        if not isinstance(rows, slice):
            return self.whole[rows]
        parts = [
            array[max(rows.start - start, 0) : rows.stop - start]
            for array, start in zip(self.arrays, self._edges, strict=False)
            if start < rows.stop and rows.start < start + len(array)
        ]
        if len(parts) > 1:
            return Pieces(parts)
        return parts[0] if parts else self.arrays[0][:0]


# An array with the rows along its first axis, a list with an item for each row, or ragged rows.
Column: TypeAlias = Array | Pieces | list[Any] | Ragged
Columns: TypeAlias = dict[str, Column]


def ranges(starts: Array, lengths: Array) -> Array:
    """`range(start, start + length)` for each pair, end to end."""
    shifts = starts - (np.cumsum(lengths) - lengths)
    return np.asarray(np.repeat(shifts, lengths) + np.arange(lengths.sum()))


def take(column: Column, rows: Array) -> Column:
    if isinstance(column, Ragged):
        return _runs(column.items, (np.cumsum(column.lengths) - column.lengths)[rows], column.lengths[rows])
    if isinstance(column, list):
        return [column[row] for row in rows.tolist()]
    return column[rows]


def _runs(items: Column, starts: Array, lengths: Array) -> Ragged:
    """Row i is the `lengths[i]` items from `starts[i]`."""
    if not isinstance(items, np.ndarray) or not items.size or items.dtype.hasobject:
        return Ragged(take(items, ranges(starts, lengths)), lengths)
    taken = np.empty((lengths.sum(), *items.shape[1:]), items.dtype)
    spans = np.stack([starts, lengths], axis=1).astype(np.int64) * items[:1].nbytes
    core.gather(items.ravel().view(np.uint8), spans, taken.ravel().view(np.uint8))
    return Ragged(taken, lengths)


def cut(column: Column, start: int, stop: int) -> Column:
    """A run of rows, without copying arrays."""
    if isinstance(column, Ragged):
        first, lengths = int(column.lengths[:start].sum()), column.lengths[start:stop]
        return Ragged(cut(column.items, first, first + int(lengths.sum())), lengths)
    return column[start:stop]


def join(parts: Sequence[Any]) -> Column:
    """One feature's columns, end to end."""
    parts = [part.whole if isinstance(part, Pieces) else part for part in parts]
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


def nbytes(columns: Columns) -> int:
    """The bytes of the values, counting a character of text as one."""
    return sum(map(_nbytes, columns.values()))


def _nbytes(value: Any) -> int:
    if isinstance(value, Ragged):
        return _nbytes(value.items) + value.lengths.nbytes
    if not isinstance(value, list):
        return len(value) if isinstance(value, bytes | str) else getattr(value, "nbytes", 8)
    is_text = value and isinstance(value[0], bytes | str)
    return 8 * len(value) + sum(map(len if is_text else _nbytes, value))
