"""The cursors of the lanes that the conveyor does not serve.

Moving runs of records out of the shards that a reader has open, each in a lane.

The C core's conveyor moves the sound records of plain local files straight into the shuffle buffer. A lane
that meets anything else goes to a `Cursor`, from the same place on, and stays with it until it is released.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import DataError
from torch_tfrecord.native import backend, core
from torch_tfrecord.order.plan import MAX_LANES, START, Run
from torch_tfrecord.reading.cursor import Cursor, Readable
from torch_tfrecord.records import PASS, Records
from torch_tfrecord.storage.fetching import Extent, Fetcher
from torch_tfrecord.storage.shard import Shard
from torch_tfrecord.storage.streams import Opener
from torch_tfrecord.threads import side_by_side

_LANE, _ENDS_LANE = Run._fields.index("lane"), Run._fields.index("ends_lane")
_FORESEEN = 3 * MAX_LANES
_STOCK_ROWS = 256
_RUNS_AT_ONCE = 128


class _Stock(NamedTuple):
    """What a cursor gave last. A small buffer takes a few records from each lane in turn, and to read so few at a
    time would cost more than fetching them."""

    source: tuple[int, int]  # the shard and the pass
    numbers: range
    records: Records


class Cursors:
    """`take_over` closes a lane of the conveyor, and returns the shard, record and offset that it had come to."""

    def __init__(
        self,
        format: Readable,
        opener: Opener,
        tolerant: bool,
        conveys: Callable[[int], bool],
        take_over: Callable[[int], tuple[int, int, int] | None],
    ) -> None:
        self.remote = any(shard.store.remote for shard in format.shards)
        self._fetcher = Fetcher() if self.remote else None
        self._format, self._opener, self._tolerant = format, replace(opener, fetcher=self._fetcher), tolerant
        self._examined: set[Shard] = set()
        self._conveys, self._take_over = conveys, take_over
        self.open: dict[int, Cursor] = {}
        self._stocks: dict[int, _Stock] = {}
        self.taken = 0  # a bit for each lane that is open

    def at(self, lane: int, shard: int, number: int, likely_stop: int | None = None) -> Cursor:
        """The lane's cursor, at that record of that shard."""
        self._stocks.pop(lane, None)
        cursor = self._cursor(lane, shard, number)
        cursor.seek(number, likely_stop)
        return cursor

    def pour_first(self, run: Run, slots: core.Slots, picks: Array) -> int:
        """Put a run's first records in the slots. Returns how many: none only where an uncounted shard has ended."""
        count = min(len(picks), run.stop - run.start)
        if not (stock := self._stock_for(run) or self._restock(run, count)):
            self.release(run.lane)
            return 0
        table = stock.records.table[run.start - stock.numbers.start :][:count]
        slots.put(stock.records.data, table, picks)
        if run.start + len(table) == run.piece_stop:
            self.at(run.lane, run.shard, run.piece_stop).confirm()
        return len(table)

    def pour_stocked(self, runs: Array, slots: core.Slots, picks: Array) -> tuple[int, int]:
        """Put whole runs in the slots, while that takes no reading. Returns how many, and how many records."""
        done = moved = 0
        for lane, shard, start, stop, piece_stop, ends_lane, pass_number in runs[:_RUNS_AT_ONCE].tolist():
            if lane not in self._stocks or ends_lane or stop == piece_stop or moved + stop - start > len(picks):
                break
            source, numbers, (data, table) = self._stocks[lane]
            if source != (shard, pass_number) or start < numbers.start or stop > numbers.stop:
                break
            slots.put(data, table[start - numbers.start : stop - numbers.start], picks[moved:])
            done, moved = done + 1, moved + stop - start
        return done, moved

    def has_whole(self, run: Run) -> bool:
        stock = self._stock_for(run)
        return stock is not None and run.stop <= stock.numbers.stop

    def _stock_for(self, run: Run) -> _Stock | None:
        stock = self._stocks.get(run.lane)
        return stock if stock and stock.source == (run.shard, run.pass_number) and run.start in stock.numbers else None

    def _restock(self, run: Run, count: int) -> _Stock | None:
        cursor = self.at(run.lane, run.shard, run.start, run.piece_stop)
        records = cursor.read(max(count, min(_STOCK_ROWS, run.piece_stop - run.start)))
        if records is None:
            return None
        records.table[:, PASS] = run.pass_number
        numbers = range(run.start, run.start + records.size)
        self._stocks[run.lane] = _Stock((run.shard, run.pass_number), numbers, records)
        return self._stocks[run.lane]

    def open_ahead(self, runs: Array) -> None:
        """Set the threads to work on the coming runs. An error is left to be met again in its turn."""
        if not (self.remote or self._opener.executor):
            return
        with suppress(DataError, OSError):
            if self.remote:
                self._expect(self._extent(run) for run in _lane_starts(runs) if not self._continues(run))
            for run in map(Run._make, runs[:MAX_LANES].tolist()):
                if self._conveys(run.shard):
                    break
                if run.lane not in self.open:
                    self._cursor(run.lane, run.shard, run.start).approach(run.start, run.piece_stop)

    def expect_shards(self, numbers: Iterable[int]) -> None:
        """Say which shards will be opened next, at their starts."""
        with suppress(DataError, OSError):
            self._expect(Extent(shard, 0, shard.size) for shard in map(self._format.shards.__getitem__, numbers))

    def _continues(self, run: Run) -> bool:
        cursor = self.open.get(run.lane)
        if cursor is None or cursor.shard.number != run.shard:
            return False
        is_before = cursor.shard.offsets is None and cursor.number < run.start
        return cursor.number == run.start or is_before or self._stock_for(run) is not None

    def _extent(self, run: Run) -> Extent:
        """What `Cursor.approach` will open."""
        shard = self._format.shards[run.shard]
        entrance = shard.entrance(run.start)
        return Extent(shard, entrance[1] if entrance else 0, shard.offset_from(run.piece_stop))

    def _expect(self, extents: Iterable[Extent]) -> None:
        if not self._fetcher:
            return
        remote = [extent for extent in extents if extent.shard.store.remote]
        self._fetcher.expect(remote)
        # Telling a shard's compression and header takes requests too, so many shards are examined at once.
        if any(extent.shard not in self._examined for extent in remote[:MAX_LANES]):
            shards = dict.fromkeys(extent.shard for extent in remote if extent.shard not in self._examined)
            self._examined.update(shards)
            list(side_by_side(self._examine, shards))

    def _examine(self, shard: Shard) -> None:
        with suppress(DataError, OSError):
            self._opener.compression(shard)
            self._format.framer(shard)

    def _cursor(self, lane: int, shard: int, number: int) -> Cursor:
        cursor = self.open.get(lane)
        if cursor is None or cursor.shard.number != shard:
            self.release(lane)
            found = self._format.shards[shard]
            cursor = self.open[lane] = self._format.cursor(found, self._opener, self._tolerant)
            self.taken |= 1 << lane
            place = self._take_over(lane)
            if place and place[0] == shard and 0 < place[1] <= number:
                cursor.enter(*place[1:])
        return cursor

    def release(self, lane: int) -> None:
        self.taken &= ~(1 << lane)
        self._stocks.pop(lane, None)
        if cursor := self.open.pop(lane, None):
            cursor.close()

    def close(self) -> None:
        for lane in list(self.open):
            self.release(lane)
        if self._fetcher:
            self._fetcher.close()


def _lane_starts(runs: Array) -> list[Run]:
    """The first few runs with which a lane starts, or starts anew."""
    order = np.argsort(runs[:, _LANE], kind="stable")
    starts = np.diff(runs[order, _LANE], prepend=-1) != 0
    starts[1:] |= runs[order[:-1], _ENDS_LANE] != 0
    return list(map(Run._make, runs[np.sort(order[starts])[:_FORESEEN]].tolist()))


class OpenShards:
    def __init__(self, format: Readable, opener: Opener, tolerant: bool) -> None:
        self._format, self._opener = format, opener
        self._cursors = Cursors(format, opener, tolerant, self._conveys, self._leave)
        self._conveyor = core.Conveyor(len(format.shards)) if backend() == "native" else None
        self._admitted: dict[int, bool] = {}
        self.remote = self._cursors.remote
        self.expect_runs, self.expect_shards = self._cursors.open_ahead, self._cursors.expect_shards

    def open(self, lane: int, shard: int) -> None:
        """Start on a shard before its turn, so that threads may read ahead."""
        if not self._conveys(shard):
            self._cursors.at(lane, shard, 0)

    def pour(self, runs: Array, slots: core.Slots, picks: Array) -> tuple[Array, int]:
        """Put records from the front of the runs in the slots, one for each of the first picks.

        Returns what is left of the runs, and how many records moved: none only where an uncounted shard has ended.
        """
        run = Run._make(runs[0].tolist())
        if self._conveyor and run.lane not in self._cursors.open and self._conveys(run.shard):
            finished, moved = self._conveyor.pour(runs, self._cursors.taken, slots, picks)
            if moved:
                return runs[finished:], moved
        if run.lane not in self._cursors.open:
            self._cursors.open_ahead(runs)
        elif self._cursors.has_whole(run):
            finished, moved = self._cursors.pour_stocked(runs, slots, picks)
            if moved:
                return runs[finished:], moved
        moved = self._cursors.pour_first(run, slots, picks)
        return self.skip(runs, moved) if moved else (runs, 0)

    def skip(self, runs: Array, count: int) -> tuple[Array, int]:
        """As `pour`, for up to `count` records of the first run, which are not read."""
        run = Run._make(runs[0].tolist())
        if run.start + count < run.stop:
            runs[0, START] += count
            return runs, count
        if run.ends_lane:
            self._cursors.release(run.lane)
        return runs[1:], run.stop - run.start

    def _conveys(self, shard: int) -> bool:
        if shard not in self._admitted:
            self._admitted[shard] = self._admit(shard)
        return self._admitted[shard]

    def _admit(self, number: int) -> bool:
        shard = self._format.shards[number]
        framing = self._conveyor and self._format.framer(shard).framing
        file = framing and self._opener.plain_file(shard)
        if not (self._conveyor and framing and file):
            return False
        path, inode, modified = file
        offsets = np.ascontiguousarray(shard.offsets if isinstance(shard.offsets, np.ndarray) else (), np.int64)
        count = -1 if shard.count is None else shard.count
        stamp = shard.size, inode, modified
        self._conveyor.admit(
            number, os.fsencode(path), *stamp, framing, count, offsets, shard.stride, bool(shard.counted_by)
        )
        return True

    def _leave(self, lane: int) -> tuple[int, int, int] | None:
        return self._conveyor.leave(lane) if self._conveyor else None

    def close(self) -> None:
        self._conveyor = None  # which closes its files
        self._cursors.close()
