"""Columns: decoded records, held feature by feature, and the memory that their arrays take.

A format decodes many records at once into `Columns`. The stages cut, reorder and join those with the functions here,
and only at the end does tensors/ turn them into samples or batches. A row of a column is one record's value.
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

SMALL_BYTES = 2**13  # copying an array up to this size costs less than finding out whether it needs a copy
SPLIT_BYTES = 2**16  # from this size, a batch is cheaper to make by a call of its own than to copy out of a column
SENT_BYTES = 2**18  # a larger array leaves a worker through shared memory, and not inside the pickled message
LARGE_BYTES = 2**25  # from this size, `empty` uses the memory of freed arrays again

# A worker whose batches go straight to its parent sets this to a function that gives so many bytes of shared memory,
# or None. `empty` asks it first, so that large batches are decoded into the very memory that they are sent in.
shared_allocator: Callable[[int], Array | None] | None = None

# At most one freed allocation of each size. Only arrays in use keep an entry alive, so the last of them frees it.
_freed: weakref.WeakValueDictionary[int, deque[Array]] = weakref.WeakValueDictionary()


@dataclass(slots=True)
class RaggedColumn:
    """A column whose rows differ in length. `items` holds all rows' elements, end to end.

    The rows `[5, 6, 7]` and `[8]` have `items=[5, 6, 7, 8]` and `lengths=[3, 1]`.
    """

    items: Column
    lengths: Array

    def __len__(self) -> int:
        return len(self.lengths)

    def bounds(self) -> list[int]:
        """Where each row starts in `items`, and where the last one ends: `[0, 3, 4]` for the lengths `[3, 1]`."""
        return [0, *itertools.accumulate(self.lengths.tolist())]

    def heads(self, lengths: Array) -> RaggedColumn:
        """Shorten each row i to its first `lengths[i]` elements."""
        return _gather_rows(self.items, np.cumsum(self.lengths) - self.lengths, lengths)


@dataclass
class SplitArray:
    """A column that stands for one array, but is held as a separate array for each batch.

    Each tensor must have memory of its own, so a batch that is cut from a single array has to be copied. A batch that
    is one of these `arrays` does not.
    """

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
        """All rows, copied into one array."""
        return np.concatenate(self.arrays)

    def __getitem__(self, rows: slice | Array) -> Array | SplitArray:
        if not isinstance(rows, slice):
            return self.whole[rows]
        parts = [
            array[max(rows.start - start, 0) : rows.stop - start]
            for array, start in zip(self.arrays, self._edges, strict=False)
            if start < rows.stop and rows.start < start + len(array)
        ]
        if len(parts) > 1:
            return SplitArray(parts)
        return parts[0] if parts else self.arrays[0][:0]


# An array with the rows along its first axis, a list with an entry for each row, or one of the two classes above.
Column: TypeAlias = Array | SplitArray | list[Any] | RaggedColumn
Columns: TypeAlias = dict[str, Column]  # by the feature's name. All have the same number of rows.


def ranges(starts: Array, lengths: Array) -> Array:
    """Join `range(start, start + length)` for each pair: `ranges([10, 0], [2, 3])` is `[10, 11, 0, 1, 2]`."""
    shifts = starts - (np.cumsum(lengths) - lengths)
    return np.asarray(np.repeat(shifts, lengths) + np.arange(lengths.sum()))


def unsplit(column: Column) -> Array | list[Any] | RaggedColumn:
    """The column, with a `SplitArray` joined into one array."""
    return column.whole if isinstance(column, SplitArray) else column


def take(column: Column, rows: Array) -> Column:
    """The rows with these numbers, in this order."""
    if isinstance(column, RaggedColumn):
        starts = np.cumsum(column.lengths) - column.lengths
        return _gather_rows(column.items, starts[rows], column.lengths[rows])
    if isinstance(column, list):
        return [column[row] for row in rows.tolist()]
    return column[rows]


def _gather_rows(elements: Column, starts: Array, lengths: Array) -> RaggedColumn:
    """Make a column whose row i is a copy of the `lengths[i]` elements from `starts[i]`."""
    if not isinstance(elements, np.ndarray) or not elements.size or elements.dtype.hasobject:
        return RaggedColumn(take(elements, ranges(starts, lengths)), lengths)
    taken = np.empty((lengths.sum(), *elements.shape[1:]), elements.dtype)
    byte_spans = np.stack([starts, lengths], axis=1).astype(np.int64) * elements[:1].nbytes
    core.gather(elements.ravel().view(np.uint8), byte_spans, taken.ravel().view(np.uint8))
    return RaggedColumn(taken, lengths)


def cut(column: Column, start: int, stop: int) -> Column:
    """The rows from `start` up to `stop`. Arrays are viewed, not copied."""
    if isinstance(column, RaggedColumn):
        first, lengths = int(column.lengths[:start].sum()), column.lengths[start:stop]
        return RaggedColumn(cut(column.items, first, first + int(lengths.sum())), lengths)
    return column[start:stop]


def join(parts: Sequence[Any]) -> Column:
    """Join columns of one feature, end to end. Arrays whose rows differ in shape give a list of rows."""
    for part in parts:
        if type(part) is not np.ndarray or part.ndim != 1 or not part.size:
            break
    else:  # a wide table spends its time here
        return np.concatenate(parts)
    parts = list(map(unsplit, parts))
    first = parts[0]
    if len(parts) == 1 and type(first) is np.ndarray:
        return first.copy()
    if isinstance(first, RaggedColumn):
        return RaggedColumn(join([part.items for part in parts]), np.concatenate([part.lengths for part in parts]))
    parts = [part for part in parts if len(part)] or [first]
    if all(isinstance(part, np.ndarray) and part.shape[1:] == parts[0].shape[1:] for part in parts):
        return np.concatenate(parts)
    return stack_if_alike([row for part in parts for row in _rows(part)])


def _rows(part: Array | list[Any]) -> list[Any]:
    """List a column's rows. Those of an array stay arrays, where iterating over one axis would give scalars."""
    return part if isinstance(part, list) else [part[row, ...] for row in range(len(part))]


def stack_if_alike(rows: list[Any]) -> Column:
    """Stack the rows if they are arrays of one shape. Otherwise they stay a list."""
    if rows and isinstance(rows[0], np.ndarray) and all(row.shape == rows[0].shape for row in rows):
        return np.stack(rows)
    return rows


def take_from_all(parts: Sequence[Columns], rows: Array, batch_size: int) -> Columns:
    """Do what `take_all(join_all(parts), rows)` does. Large batches get arrays of their own, by a single copy."""
    edges = np.cumsum([0, *(len(next(iter(part.values()), ())) for part in parts)])
    owners = np.searchsorted(edges, rows, "right") - 1
    is_first = (np.diff(rows, prepend=-2) != 1) | (rows == edges[owners]) | (np.arange(len(rows)) % batch_size == 0)
    firsts = np.flatnonzero(is_first)  # of the stretches of rows that are neighbours in one part and in one batch
    starts = rows[firsts] - edges[owners[firsts]]
    stretches = owners[firsts].tolist(), starts.tolist(), (starts + np.diff(firsts, append=len(rows))).tolist()
    batch_edges = [*np.flatnonzero(firsts % batch_size == 0).tolist(), len(firsts)]

    def taken(columns: list[Any]) -> Column:
        shapes = {column.shape[1:] if isinstance(column, np.ndarray) else None for column in columns}
        if len(shapes) > 1 or None in shapes or columns[0][:1].nbytes * batch_size < SPLIT_BYTES:
            return take(join(columns), rows)
        views = [columns[owner][start:stop] for owner, start, stop in zip(*stretches, strict=True)]
        return SplitArray([np.concatenate(views[start:stop]) for start, stop in itertools.pairwise(batch_edges)])

    return {name: taken([part[name] for part in parts]) for name in parts[0]}


def cut_all(columns: Columns, start: int, stop: int) -> Columns:
    rows = slice(start, stop)
    return {
        name: cut(column, start, stop) if isinstance(column, RaggedColumn) else column[rows]
        for name, column in columns.items()
    }


def take_all(columns: Columns, rows: Array) -> Columns:
    return {name: take(column, rows) for name, column in columns.items()}


def join_all(parts: Sequence[Columns]) -> Columns:
    """Apply `join` to every feature. A single part is returned as it is."""
    if len(parts) == 1:
        return parts[0]
    return {name: join([part[name] for part in parts]) for name in parts[0]}


def nbytes(columns: Columns) -> int:
    """Estimate the memory that the columns take. A character of text counts as one byte."""
    return sum(map(_nbytes, columns.values()))


def _nbytes(value: Any) -> int:
    if isinstance(value, RaggedColumn):
        return _nbytes(value.items) + value.lengths.nbytes
    if not isinstance(value, list):
        return len(value) if isinstance(value, bytes | str) else getattr(value, "nbytes", 8)
    is_text = value and isinstance(value[0], bytes | str)
    return 8 * len(value) + sum(map(len if is_text else _nbytes, value))


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """`np.empty` for the arrays of batches. A large array's memory is used again once nothing refers to it.

    glibc does that itself below 32 MiB. It gives a larger allocation back to the system, which then has to clear every
    page of the next one.
    """
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if shared_allocator and size > SENT_BYTES and (shared := shared_allocator(size)) is not None:
        return shared.view(dtype).reshape(shape)
    if size < LARGE_BYTES:
        return np.empty(shape, dtype)
    freed = _freed.setdefault(size, deque(maxlen=1))
    try:
        allocation = freed.pop()
    except IndexError:
        allocation = np.empty(size, np.uint8)
    # To NumPy this memory is foreign, so every later view refers to `array`, which is therefore the last to go.
    array = np.frombuffer(allocation.data, dtype)
    weakref.finalize(array, freed.append, allocation).atexit = False
    return array.reshape(shape)


def owned(array: Array) -> Array:
    """Return the array, or a copy if it is a view that keeps over 9/8 of its own size alive.

    A tensor made of the result can be kept without keeping a whole column.
    """
    root: Any = array.base
    if root is None:
        return array
    if array.nbytes <= SMALL_BYTES:
        return array.copy()
    while (below := root.obj if isinstance(root, memoryview) else getattr(root, "base", None)) is not None:
        root = below
    kept_alive = root.nbytes if hasattr(root, "nbytes") else memoryview(root).nbytes
    if kept_alive <= array.nbytes * 9 // 8:
        return array
    copy = empty(array.shape, array.dtype)
    copy[...] = array
    return copy
