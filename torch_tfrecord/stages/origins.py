"""The origins table, which says for each item of a chunk which records it came from.

It is a 2-D array of int64 with a row for each item, and the columns below. It lets an error name its record, gives
each item random numbers of its own, and tells a resume on another layout which records were not yet delivered.

A stage that gives one item for one passes the table on. One that joins inputs calls `grouped`, and one that makes
several items of an input calls `branched`.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np

from torch_tfrecord.columns import ranges
from torch_tfrecord.dtypes import Array
from torch_tfrecord.order.hashing import derive, fold

# The first five columns identify an item. An item that is made of many records has the values of the first.
DATASET = 0  # the dataset's number in its chain
PASS = 1  # the pass in which the record was read
SHARD = 2
NUMBER = 3  # the record's number in its shard
BRANCH = 4  # 0 for the record's own sample, or a hash that tells apart the items that are made of one record
# Stages that reorder items give all that they hold before they take an item with a higher value here. It is the pass
# where a reader keeps its passes apart, and otherwise always 0.
DRAIN_PASS = 5
SAMPLES = 6  # how many samples the item holds: 1, or the size of a batch
COUNTED = 7  # how much the item counts towards the epoch's size
# All further columns hold the ids of the item's records, such as 8 for a batch of 8. Shorter rows end in `_NO_ID`.
# An id's high bits are the dataset's number. Its low bits are the record's step: how many left the buffer before it.
RECORD_IDS = 8
_NO_ID = -1
_STEP_BITS = 48


def of_records(places: Array, dataset: int, first: int, rows: Array | range, passes_apart: bool) -> Array:
    """Return the origins of samples that were just decoded, whose steps are `rows` on from `first`.

    `places` has three rows: the records' passes, their shards and their numbers.
    """
    steps = np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows
    made = np.empty((len(steps), RECORD_IDS + 1), np.int64, order="F")
    made[:, DATASET] = dataset
    made[:, PASS : NUMBER + 1] = places.T
    made[:, BRANCH] = 0
    made[:, DRAIN_PASS] = made[:, PASS] if passes_apart else 0
    made[:, SAMPLES:RECORD_IDS] = 1
    np.add(steps, first + (dataset << _STEP_BITS), out=made[:, RECORD_IDS])
    return made


def branched(table: Array, numbers: Array) -> Array:
    """Return the origins of new samples, of which the i-th is number `numbers[i]` of those made from row i."""
    table = table.copy()
    table[:, BRANCH] = fold(0, table[:, BRANCH], numbers).view(np.int64)
    table[:, SAMPLES:RECORD_IDS] = 1
    return table


def grouped(table: Array, sizes: Array) -> Array:
    """Return the origins of new items, such as batches, of which the i-th joins the next `sizes[i]` rows."""
    starts, ids = np.cumsum(sizes) - sizes, table[:, RECORD_IDS:]
    widest = int(sizes.max())
    if widest * len(sizes) > len(table):
        ids = np.full((widest * len(sizes), ids.shape[1]), _NO_ID)
        ids[ranges(np.arange(len(sizes)) * widest, sizes)] = table[:, RECORD_IDS:]
    made = np.concatenate([table[starts, :RECORD_IDS], ids.reshape(len(sizes), -1)], axis=1)
    made[:, SAMPLES:RECORD_IDS] = np.add.reduceat(table[:, SAMPLES:RECORD_IDS], starts)
    return made


def as_one(table: Array) -> Array:
    """Return the row by which an error names a batch of all these items."""
    origin = np.array(table[0])
    origin[SAMPLES] = len(table)
    return origin


def batched(table: Array, size: int) -> Array:
    """Do what `grouped` does for groups of one size, but only if the result is ever looked at."""
    count = len(table) // size
    return deferred(count, lambda: grouped(np.asarray(table), np.full(count, size)))


def deferred(rows: int, make: Callable[[], Array]) -> Array:
    """Return a stand-in for the table that `make` returns, which has so many rows.

    Batches that native threads have built usually reach the loader with no look at their origins. Making those would
    be most of the work that is left to Python.
    """
    return cast(Array, _Deferred(rows, make))


class _Deferred:
    def __init__(self, rows: int, make: Callable[[], Array]) -> None:
        self._rows, self._make = rows, make

    @cached_property
    def _table(self) -> Array:
        return self._make()

    def __len__(self) -> int:
        return self._rows

    def __getitem__(self, index: Any) -> Any:
        if type(index) is slice:
            return _Deferred(len(range(self._rows)[index]), lambda: self._table[index])
        return self._table[index]

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return self._table

    def __getattr__(self, name: str) -> Any:
        return getattr(self._table, name)


def packed(table: Array, counts: Array, offsets: Array) -> Array:
    """Return the origins of packed rows. The i-th joins `counts[i]` samples, from token `offsets[i]` of the first."""
    rows = grouped(table, counts)
    rows[:, BRANCH] = fold(0, rows[:, BRANCH], offsets).view(np.int64)
    rows[:, SAMPLES] = 1
    return rows


def with_drain_passes(table: Array, passes: list[int]) -> Array:
    """Return the table with these values for `DRAIN_PASS`. It is copied only if they differ."""
    if table[:, DRAIN_PASS].tolist() == passes:
        return table
    table = table.copy()
    table[:, DRAIN_PASS] = passes
    return table


def counted_singly(table: Array) -> Array:
    """Return a copy in which each item counts as 1 towards the epoch's size, even if it is a batch."""
    table = table.copy()
    table[:, COUNTED] = 1
    return table


def placeholders(count: int) -> Array:
    """Return `count` rows that stand for no record."""
    return _widened(np.zeros((count, RECORD_IDS), np.int64), RECORD_IDS + 1)


def join(tables: Sequence[Array]) -> Array:
    """Return the rows of all `tables`, which may differ in width."""
    width = max(table.shape[1] for table in tables)
    return np.concatenate([_widened(table, width) for table in tables])


def _widened(table: Array, width: int) -> Array:
    if table.shape[1] >= width:
        return table
    return np.concatenate([table, np.full((len(table), width - table.shape[1]), _NO_ID)], axis=1)


def key_of(key: int, origin: Array, dataset_shift: int) -> int:
    """Return the key of one item's random numbers, from a stage's key and the item's row."""
    return derive(key, origin[DATASET] - dataset_shift, *origin[PASS : BRANCH + 1].tolist())


def records_in(table: Array) -> Array:
    return np.asarray((table[:, RECORD_IDS:] != _NO_ID).sum(axis=1))


def steps_of(record_ids: Sequence[Array], dataset: int) -> Array:
    """Return the steps of one dataset's records among some arrays of record ids."""
    flat = np.concatenate([np.empty(0, np.int64), *(ids.ravel() for ids in record_ids)])
    return np.asarray(flat[flat >> _STEP_BITS == dataset] - (dataset << _STEP_BITS))


def traced(tables: Sequence[Array], trace: Sequence[Array]) -> list[list[int]]:
    """Return the dataset, shard and number of each record that the items in `tables` are made of, once, in their order.

    `trace` has the origins of those records as they were read. Where an id was given anew, the later record counts.
    """
    ids = dict.fromkeys(itertools.chain.from_iterable(table[:, RECORD_IDS:].ravel().tolist() for table in tables))
    ids.pop(_NO_ID, None)
    read = (table[np.isin(table[:, RECORD_IDS], list(ids))] for table in trace)
    found = {row[0]: row[1:] for table in read for row in table[:, [RECORD_IDS, DATASET, SHARD, NUMBER]].tolist()}
    return [found[record] for record in ids]


class WaitingItems:
    """The origins of the items that wait in a stage, in the order in which they will leave.

    There may be millions, and a state is worked out after every batch. So their running sums are made only once.
    """

    def __init__(self, table: Array) -> None:
        self.table = table
        self._sums: dict[int | None, Array] = {}

    def sum_from(self, row: int, dataset: int | None) -> int:
        """Return how many records of `dataset` the items from `row` on hold. For None, sum their `COUNTED`."""
        if dataset not in self._sums:
            if dataset is None:
                counts = self.table[:, COUNTED]
            else:
                counts = (self.table[:, RECORD_IDS:] >> _STEP_BITS == dataset).sum(axis=1)
            self._sums[dataset] = np.concatenate([[0], np.cumsum(counts)])
        return int(self._sums[dataset][-1] - self._sums[dataset][row])


class HeldItems(NamedTuple):
    """The items that a stage has not yet delivered: all of `waiting` but the first `delivered`.

    Their records have left the shuffle buffer, so a resume on another layout must be told to read them again.
    """

    waiting: WaitingItems
    delivered: int = 0

    @property
    def record_ids(self) -> Array:
        """The ids of the items' records, with a row for each item."""
        return self.waiting.table[self.delivered :, RECORD_IDS:]

    @property
    def counted(self) -> int:
        """How much the items count towards the epoch's size."""
        return self.waiting.sum_from(self.delivered, None)

    def records_of(self, dataset: int) -> int:
        return self.waiting.sum_from(self.delivered, dataset)
