"""Which records an item came from: a table of int64 with a row for each item."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from torch_tfrecord import records
from torch_tfrecord.columns import ranges
from torch_tfrecord.dtypes import Array
from torch_tfrecord.order.hashing import derive, fold

# An item's identity, which keys its random numbers. One that is made of many records has that of the first.
DATASET, PASS, SHARD, NUMBER = range(4)
BRANCH = 4  # tells apart the items that are made of one record
CYCLE = 5  # buffers and windows are emptied when this rises: the pass, if the reader keeps its passes apart
SAMPLES = 6  # 1, or the size of a batch
COUNTED = 7  # how many of the items that the quota counts it is made of
# From here on, a tag for each of its records: the dataset, and the step at which the record left that one's buffer.
TAGS = 8
_NO_TAG = -1
_STEP_BITS = 48


def of_records(table: Array, dataset: int, steps: Array, passes_apart: bool) -> Array:
    made = np.empty((len(table), TAGS + 1), np.int64, order="F")
    made[:, DATASET], made[:, BRANCH], made[:, SAMPLES:TAGS] = dataset, 0, 1
    made[:, PASS], made[:, SHARD] = table[:, records.PASS], table[:, records.SHARD]
    made[:, NUMBER] = table[:, records.NUMBER]
    made[:, CYCLE] = made[:, PASS] if passes_apart else 0
    made[:, TAGS] = steps + (dataset << _STEP_BITS)
    return made


def key_of(key: int, origin: Array) -> int:
    return derive(key, *origin[: BRANCH + 1].tolist())


def branched(table: Array, numbers: Array) -> Array:
    """For items that are each the `numbers`-th to be made of the item in that row."""
    table = table.copy()
    table[:, BRANCH], table[:, SAMPLES:TAGS] = fold(0, table[:, BRANCH], numbers).view(np.int64), 1
    return table


def packed(table: Array, counts: Array, numbers: Array) -> Array:
    """For rows that are each made of the next `counts[i]` samples, and begin at token `numbers[i]` of the first."""
    rows = grouped(table, counts)
    rows[:, BRANCH], rows[:, SAMPLES] = fold(0, rows[:, BRANCH], numbers).view(np.int64), 1
    return rows


def in_cycles(table: Array, cycles: list[int]) -> Array:
    if table[:, CYCLE].tolist() == cycles:
        return table
    table = table.copy()
    table[:, CYCLE] = cycles
    return table


def counted_singly(table: Array) -> Array:
    table = table.copy()
    table[:, COUNTED] = 1
    return table


def widened(table: Array, width: int) -> Array:
    if table.shape[1] >= width:
        return table
    return np.concatenate([table, np.full((len(table), width - table.shape[1]), _NO_TAG)], axis=1)


def join(tables: Sequence[Array]) -> Array:
    width = max(table.shape[1] for table in tables)
    return np.concatenate([widened(table, width) for table in tables])


def grouped(table: Array, sizes: Array) -> Array:
    """For items that are each made of the next `sizes[i]` items."""
    starts, tags = np.cumsum(sizes) - sizes, table[:, TAGS:]
    widest = int(sizes.max())
    if widest * len(sizes) > len(table):
        tags = np.full((widest * len(sizes), tags.shape[1]), _NO_TAG)
        tags[ranges(np.arange(len(sizes)) * widest, sizes)] = table[:, TAGS:]
    made = np.concatenate([table[starts, :TAGS], tags.reshape(len(sizes), -1)], axis=1)
    made[:, SAMPLES:TAGS] = np.add.reduceat(table[:, SAMPLES:TAGS], starts)
    return made


def records_in(table: Array) -> Array:
    """How many records each item is made of."""
    return np.asarray((table[:, TAGS:] != _NO_TAG).sum(axis=1))


def steps_of(tags: Sequence[Array], dataset: int) -> Array:
    """The steps of one dataset's records among some tables of tags."""
    flat = np.concatenate([np.empty(0, np.int64), *(table.ravel() for table in tags)])
    return np.asarray(flat[flat >> _STEP_BITS == dataset] - (dataset << _STEP_BITS))


class Waiting:
    """The origins of items that wait in a stage, in the order in which they leave.

    There may be millions, and a position is taken after every batch. So their sums are made only once.
    """

    def __init__(self, table: Array) -> None:
        self.table = table
        self._sums: dict[int | None, Array] = {}

    def sum_from(self, row: int, dataset: int | None) -> int:
        """How many records of `dataset` the items from `row` on are made of or, for None, how many counted items."""
        if dataset not in self._sums:
            table = self.table
            each = table[:, COUNTED] if dataset is None else (table[:, TAGS:] >> _STEP_BITS == dataset).sum(axis=1)
            self._sums[dataset] = np.concatenate([[0], np.cumsum(each)])
        return int(self._sums[dataset][-1] - self._sums[dataset][row])


class Held(NamedTuple):
    """What a stage has yet to deliver of some items."""

    waiting: Waiting
    delivered: int = 0

    @property
    def tags(self) -> Array:
        return self.waiting.table[self.delivered :, TAGS:]

    @property
    def counted(self) -> int:
        return self.waiting.sum_from(self.delivered, None)

    def records_of(self, dataset: int) -> int:
        return self.waiting.sum_from(self.delivered, dataset)
