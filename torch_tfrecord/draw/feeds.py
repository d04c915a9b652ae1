"""A reader's input: which runs of records enter the shuffle buffer, and in what order."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from torch_tfrecord.draw.lanes import Lanes
from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import DataError
from torch_tfrecord.native import core
from torch_tfrecord.order.mixing import Mixing
from torch_tfrecord.order.plan import NO_RUNS, START, Run, Stripe

EMPTY_DATASET = "The dataset has no records, so it cannot fill epoch_size= or run without end. Check the files."
DROP = -1  # the pick of a record that is not wanted
_NO_STOP = 2**62
_REMOTE_TABLES = 4  # of runs, that are known ahead so that a store can be asked for them
_SHARDS_AHEAD = 48
_ROUNDS = 64  # of turns, in one table of runs
_RECORDS_AT_ONCE = 2**16


class Feed(ABC):
    size: int | None = None  # how many records it will give, where that is known and finite
    cycle: int | None = None  # how many an endless feed gives before it has been through all the data
    _lanes: Lanes

    @abstractmethod
    def pour(self, slots: core.Slots, picks: Array) -> int | None:
        """Put the next records in the slots, one for each of the first picks. Returns how many, or None at the end."""

    def close(self) -> None:
        self._lanes.close()


class CountedFeed(Feed):
    """Follows a plan. `plan(n)` gives its tables of runs from record n on."""

    def __init__(self, plan: Callable[[int], Iterator[Array]], size: int | None, cycle: int, lanes: Lanes) -> None:
        self.size, self.cycle, self._plan, self._lanes = size, cycle, plan, lanes
        self._tables: Iterator[Array] | None = None
        self._runs = NO_RUNS  # that are known, and yet to be read
        self._ahead = 0  # with no more runs than this, it is time for more tables

    def pour(self, slots: core.Slots, picks: Array) -> int | None:
        if not self._has_runs():
            return None
        self._runs, moved = self._lanes.pour(self._runs, slots, picks)
        return moved

    def skip(self, count: int) -> None:
        """Pass over records without reading them."""
        if self._tables is None:
            self._tables = self._plan(count)
            return
        while count and self._has_runs():
            self._runs, passed = self._lanes.skip(self._runs, count)
            count -= passed

    def _has_runs(self) -> bool:
        if len(self._runs) <= self._ahead:
            self._tables = self._tables or self._plan(0)
            tables = list(islice(self._tables, _REMOTE_TABLES if self._lanes.remote else 1))
            self._runs = np.concatenate([self._runs, *tables])
            self._ahead = sum(map(len, tables)) if self._lanes.remote else 0
            self._lanes.expect_runs(self._runs)
        return len(self._runs) > 0


class _Place(NamedTuple):
    lane: int
    shard: int
    start: int


class StripedFeed(Feed):
    """Reads shards of unknown length in turns. An endless one has seen all shards after `period` passes."""

    def __init__(
        self, passes: Iterator[list[Stripe]], mixing: Mixing, lanes: Lanes, period: int | None, size: int | None
    ) -> None:
        self._passes, self._mixing, self._lanes, self._period, self.size = passes, mixing, lanes, period, size
        self._waiting: deque[Stripe] = deque()
        self._runs = NO_RUNS  # whole rounds of the open shards' turns, as if none would end
        self._open: list[_Place] = []  # where the round after those starts
        self._phase, self._step = 0, 1  # only a pass's sole shard is ever a stripe
        self._begun = self._given = 0

    def pour(self, slots: core.Slots, picks: Array) -> int | None:
        if self._given == self.size or not self._has_runs():
            return None
        if self.size is not None:
            picks = picks[: self.size - self._given]
        first = (self._phase - int(self._runs[0, START])) % self._step
        if self._step > 1:
            own = picks[: _RECORDS_AT_ONCE // self._step + 1]
            picks = np.full(first + (len(own) - 1) * self._step + 1, DROP)
            picks[first :: self._step] = own
        self._runs, moved = self._lanes.pour(self._runs, slots, picks)
        if not moved:
            self._end_shard()
        given = len(range(first, moved, self._step))
        self._given += given
        return given

    def _has_runs(self) -> bool:
        if not (self._open or self._waiting or self._begin_pass()):
            return False
        if not len(self._runs):
            self._open_shards()
            self._runs = self._rounds()
        return True

    def _begin_pass(self) -> bool:
        if self._begun == self._period:
            self.cycle = self._given
            if not self.cycle:
                raise DataError(EMPTY_DATASET)
        self._begun += 1
        self._waiting.extend(next(self._passes, ()))
        return bool(self._waiting)

    def _open_shards(self) -> None:
        free = set(range(self._mixing.lanes)) - {place.lane for place in self._open}
        if free and self._waiting:
            self._lanes.expect_shards([stripe.shard for stripe in islice(self._waiting, _SHARDS_AHEAD)])
        while free and self._waiting:
            shard, self._phase, self._step = self._waiting.popleft()
            self._open.append(_Place(free.pop(), shard, 0))
            self._lanes.open(self._open[-1].lane, shard)

    def _rounds(self) -> Array:
        # A sole shard takes turns with none.
        turn, rounds = (self._mixing.run, _ROUNDS) if len(self._open) > 1 else (_RECORDS_AT_ONCE, 1)
        lanes, shards, starts = np.array(self._open).T
        starts = starts + turn * np.arange(rounds)[:, None]
        columns = np.broadcast_arrays(lanes, shards, starts, starts + turn, _NO_STOP, False, self._begun - 1)
        self._open = [place._replace(start=place.start + turn * rounds) for place in self._open]
        return np.stack(columns, axis=-1).reshape(-1, len(columns))

    def _end_shard(self) -> None:
        """The first run found its shard at an end. The other shards go on from their next turns."""
        runs = map(Run._make, self._runs[: len(self._open)].tolist())
        places = [_Place(run.lane, run.shard, run.start) for run in runs] + self._open
        self._open, self._runs = places[1 : len(self._open)], NO_RUNS
