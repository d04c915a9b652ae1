"""A reader's input: records from its shards, in the order that they enter the shuffle buffer."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import DataError
from torch_tfrecord.native import core
from torch_tfrecord.order.mixing import Mixing
from torch_tfrecord.order.plan import NO_RUNS, START, Run, Stripe
from torch_tfrecord.pipeline.lanes import Lanes
from torch_tfrecord.pipeline.tray import Tray
from torch_tfrecord.records import NO_RECORDS, NUMBER, Records

EMPTY_DATASET = "The dataset has no records, so it cannot fill epoch_size= or run without end. Check the files."
_NO_STOP = 2**62


class Feed(ABC):
    size: int | None = None  # how many records it will give, where that is known and finite
    cycle: int | None = None  # how many an endless feed gives before it has been through all the data
    _lanes: Lanes

    @abstractmethod
    def pour(self, slots: core.Slots, picks: Array, tray: Tray | None) -> int:
        """The quick way: exchange the next records for the picked slots, or with no tray store them there.

        Returns how many moved. If none did, it is `read`'s turn.
        """

    @abstractmethod
    def read(self, limit: int) -> Records | None:
        """Up to `limit` records, valid until the next call. None at the end."""

    def close(self) -> None:
        self._lanes.close()


class CountedFeed(Feed):
    """Follows a plan. `plan(n)` gives its tables of runs from record n on."""

    def __init__(self, plan: Callable[[int], Iterator[Array]], size: int | None, cycle: int, lanes: Lanes) -> None:
        self.size, self.cycle, self._plan, self._lanes = size, cycle, plan, lanes
        self._tables: Iterator[Array] | None = None
        self._runs = NO_RUNS  # what is left of the current table
        self._finished: Run | None = None  # by a cursor, which has yet to be confirmed

    def skip(self, count: int) -> None:
        """Pass over records without reading them."""
        if self._tables is None:
            self._tables = self._plan(count)
            return
        while count and self._advance():
            run = Run(*self._runs[0].tolist())
            step = min(count, run.stop - run.start)
            self._use(run, step)
            count -= step

    def _use(self, run: Run, count: int) -> None:
        if run.start + count < run.stop:
            self._runs[0, START] += count
        else:
            self._runs, self._finished = self._runs[1:], run

    def _advance(self) -> bool:
        """Whether there is another run. A piece is confirmed only now, since that reads on."""
        if run := self._finished:
            self._finished = None
            cursor = self._lanes.cursors.get(run.lane)
            if cursor and cursor.number == run.piece_stop == run.stop:
                cursor.confirm()
            if run.ends_lane:
                self._lanes.release(run.lane)
        if not len(self._runs):
            self._tables = self._tables or self._plan(0)
            self._runs = next(self._tables, NO_RUNS)
        return len(self._runs) > 0

    def pour(self, slots: core.Slots, picks: Array, tray: Tray | None) -> int:
        if not self._advance():
            return 0
        self._runs, moved = self._lanes.pour(self._runs, slots, picks, tray)
        return moved

    def read(self, limit: int) -> Records | None:
        if not self._advance():
            return None
        run = Run(*self._runs[0].tolist())
        if run.lane not in self._lanes.cursors:
            self._lanes.open_ahead(self._runs)
        cursor = self._lanes.cursor(run.lane, run.shard, run.start, run.piece_stop)
        records = cursor.read(min(limit, run.stop - run.start))
        assert records is not None  # a cursor raises, or gives holes, where a counted shard ends early
        self._use(run, records.size)
        return records


@dataclass(slots=True)
class _Open:
    lane: int
    stripe: Stripe
    number: int = 0  # of the shard's next record


class StripedFeed(Feed):
    """Reads shards of unknown length in turns. An endless one has seen all shards after `period` passes."""

    def __init__(
        self, passes: Iterator[list[Stripe]], mixing: Mixing, lanes: Lanes, period: int | None, size: int | None
    ) -> None:
        self._passes, self._run, self._lanes, self._period, self.size = passes, mixing.run, lanes, period, size
        self._waiting: deque[Stripe] = deque()
        self._free = list(range(mixing.lanes))
        self._open: deque[_Open] = deque()
        self._turn = mixing.run  # records that the first open shard may still give
        self._begun = self._given = 0

    def pour(self, slots: core.Slots, picks: Array, tray: Tray | None) -> int:
        runs, ahead, turn = [], [0] * (len(self._free) + len(self._open)), self._turn
        wanted = self._advance(len(picks))
        for shard in itertools.cycle(self._open):
            if not wanted or shard.lane in self._lanes.cursors:
                break
            start, count = shard.number + ahead[shard.lane], min(turn, wanted)
            runs.append((shard.lane, shard.stripe.shard, start, start + count, _NO_STOP, 0))
            ahead[shard.lane] += count
            wanted, turn = wanted - count, self._run
        left = moved = self._lanes.pour(np.array(runs, np.int64), slots, picks, tray)[1] if runs else 0
        while left:
            count = min(left, self._turn)
            self._open[0].number += count
            self._use(count)
            left -= count
        return moved

    def read(self, limit: int) -> Records | None:
        wanted = min(self._advance(limit), self._turn)
        if not wanted:
            return None
        shard = self._open[0]
        number, phase, step = shard.stripe
        cursor = self._lanes.cursor(shard.lane, number, shard.number)
        records = cursor.read((phase - cursor.number) % step + (wanted - 1) * step + 1)
        if records is None:
            self._lanes.release(shard.lane)
            self._free.append(self._open.popleft().lane)
            self._turn = self._run
            return NO_RECORDS
        shard.number = cursor.number
        if step > 1:
            records = records.take(records.table[:, NUMBER] % step == phase)
        self._use(records.size)
        return records

    def _use(self, count: int) -> None:
        self._given += count
        self._turn -= count
        if not self._turn:
            self._open.rotate(-1)
            self._turn = self._run

    def _advance(self, limit: int) -> int:
        """Open shards in the free lanes. Returns how many of `limit` records may yet come."""
        if self._given == self.size or not (self._open or self._waiting or self._begin_pass()):
            return 0
        while self._waiting and self._free:
            shard = _Open(self._free.pop(), self._waiting.popleft())
            self._open.append(shard)
            if shard.stripe.step > 1 or not self._lanes.conveys(shard.stripe.shard):
                self._lanes.cursor(shard.lane, shard.stripe.shard, 0)
        return limit if self.size is None else min(limit, self.size - self._given)

    def _begin_pass(self) -> bool:
        if self._begun == self._period:
            self.cycle = self._given
            if not self.cycle:
                raise DataError(EMPTY_DATASET)
        self._begun += 1
        self._waiting.extend(next(self._passes, ()))
        return bool(self._waiting)
