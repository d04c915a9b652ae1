"""A reader's input: records from its shards, in the order that they enter the shuffle buffer."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch_tfrecord.errors import DataError
from torch_tfrecord.order.mixing import Mixing
from torch_tfrecord.order.plan import Run, Stripe
from torch_tfrecord.records import NUMBER, Records
from torch_tfrecord.storage.cursor import Cursor

NO_RECORDS = "The dataset has no records, so it cannot fill epoch_size= or run without end. Check the files."


class Feed(ABC):
    size: int | None = None  # how many records it will give, where that is known and finite
    cycle: int | None = None  # how many an endless feed gives before it has been through all the data

    @abstractmethod
    def read(self, limit: int) -> Records | None:
        """From one to `limit` records, valid until the next call. None at the end."""

    @abstractmethod
    def close(self) -> None: ...


class CountedFeed(Feed):
    """Follows a plan. `runs(n)` gives the plan's runs from its record n on."""

    def __init__(
        self,
        runs: Callable[[int], Iterator[Run]],
        size: int | None,
        cycle: int,
        cursor: Callable[[int], Cursor],
    ) -> None:
        self.size, self.cycle = size, cycle
        self._plan, self._cursor = runs, cursor
        self._runs: Iterator[Run] | None = None
        self._run = Run(0, 0, 0, 0, 0, False)
        self._next = 0  # the record of `_run` to read
        self._lanes: dict[int, Cursor] = {}

    def skip(self, count: int) -> None:
        """Pass over records without reading them."""
        if self._runs is None:
            self._runs = self._plan(count)
            return
        while count and self._advance():
            step = min(count, self._run.stop - self._next)
            self._next, count = self._next + step, count - step

    def _advance(self) -> bool:
        """Move to the next run if this one is used up. A piece is confirmed only now, since that reads on."""
        run = self._run
        if self._next < run.stop:
            return True
        if cursor := self._lanes.get(run.lane):
            if cursor.number == run.piece_stop == run.stop:
                cursor.confirm()
            if run.ends_lane:
                self._lanes.pop(run.lane).close()
        self._runs = self._runs or self._plan(0)
        self._run = next(self._runs, Run(-1, 0, 0, 0, 0, False))
        self._next = self._run.start
        return self._run.lane >= 0

    def read(self, limit: int) -> Records | None:
        if not self._advance():
            return None
        run = self._run
        cursor = self._lanes.get(run.lane)
        if cursor is None or cursor.shard.number != run.shard:
            if cursor:
                cursor.close()
            cursor = self._lanes[run.lane] = self._cursor(run.shard)
        cursor.seek(self._next, run.piece_stop)
        records = cursor.read(min(limit, run.stop - self._next))
        assert records is not None  # a cursor raises, or gives holes, where a counted shard ends early
        self._next += records.size
        return records

    def close(self) -> None:
        while self._lanes:
            self._lanes.popitem()[1].close()


@dataclass
class _Lane:
    stripe: Stripe
    cursor: Cursor


class StripedFeed(Feed):
    """Reads shards of unknown length in turns. An endless one has seen all shards after `period` passes."""

    def __init__(
        self,
        passes: Iterator[list[Stripe]],
        mixing: Mixing,
        cursor: Callable[[int], Cursor],
        period: int | None = None,
        size: int | None = None,
    ) -> None:
        self.size = size
        self._passes, self._mixing, self._cursor, self._period = passes, mixing, cursor, period
        self._waiting: deque[Stripe] = deque()
        self._lanes: deque[_Lane] = deque()
        self._turn = mixing.run  # records that the first lane may still give
        self._begun = self._given = 0

    def read(self, limit: int) -> Records | None:
        while self._given != self.size and (self._lanes or self._waiting or self._begin_pass()):
            while self._waiting and len(self._lanes) < self._mixing.lanes:
                stripe = self._waiting.popleft()
                self._lanes.append(_Lane(stripe, self._cursor(stripe.shard)))
                self._lanes[-1].cursor.seek(0)
            (_, phase, step), cursor = self._lanes[0].stripe, self._lanes[0].cursor
            wanted = min(limit, self._turn, limit if self.size is None else self.size - self._given)
            records = cursor.read((phase - cursor.number) % step + (wanted - 1) * step + 1)
            if records is None:
                self._lanes.popleft().cursor.close()
                self._turn = self._mixing.run
                continue
            if step > 1:
                records = records.take(records.table[:, NUMBER] % step == phase)
            self._given += records.size
            self._turn -= records.size
            if not self._turn:
                self._lanes.rotate(-1)
                self._turn = self._mixing.run
            if records.size:
                return records
        return None

    def _begin_pass(self) -> bool:
        if self._begun == self._period:
            self.cycle = self._given
            if not self.cycle:
                raise DataError(NO_RECORDS)
        self._begun += 1
        self._waiting.extend(next(self._passes, ()))
        return bool(self._waiting)

    def close(self) -> None:
        while self._lanes:
            self._lanes.pop().cursor.close()
