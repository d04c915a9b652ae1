"""Reads runs of records from a reader's open shards into its shuffle buffer. A run's `handle` says which open shard.

The C core's native reader moves the intact records of plain local files straight into the buffer. When it meets
anything else, a `Cursor` takes over that handle from the same place on, and keeps it until the shard is closed.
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
from torch_tfrecord.order.plan import CLOSES, HANDLE, MAX_OPEN_SHARDS, RUN_START, Run
from torch_tfrecord.reading.cursor import Cursor, Readable
from torch_tfrecord.records import PASS, Records
from torch_tfrecord.storage.shard import Shard
from torch_tfrecord.storage.streams import Extent, Fetcher, Opener
from torch_tfrecord.threads import map_in_threads

_OPENINGS_AHEAD = 3 * MAX_OPEN_SHARDS  # that a remote store is told of
_RECORDS_AHEAD = 256
_RUNS_AT_ONCE = 128


class _ReadAhead(NamedTuple):
    """The records that a cursor gave last, which may be more than its run needed.

    A small shuffle buffer takes a few records from each open shard in turn. A call to the cursor for so few would
    cost more than fetching them.
    """

    source: tuple[int, int]  # the shard and the pass
    numbers: range
    records: Records


class Cursors:
    """The cursors of the open shards that the native reader does not read.

    `is_native(shard)` says whether the native reader can read a shard. `take_over(handle)` makes it close the shard
    that it has open there, and returns the shard, record and offset that it had come to.
    """

    def __init__(
        self,
        format: Readable,
        opener: Opener,
        skip_errors: bool,
        is_native: Callable[[int], bool],
        take_over: Callable[[int], tuple[int, int, int] | None],
    ) -> None:
        self.remote = any(shard.store.remote for shard in format.shards)
        self._fetcher = Fetcher() if self.remote else None
        self._format, self._opener, self._skip_errors = format, replace(opener, fetcher=self._fetcher), skip_errors
        self._examined: set[Shard] = set()
        self._is_native, self._take_over = is_native, take_over
        self.open: dict[int, Cursor] = {}  # by handle
        self._ahead: dict[int, _ReadAhead] = {}
        self.taken = 0  # a bit for each handle that has a cursor

    def at(self, handle: int, shard: int, number: int, likely_stop: int | None = None) -> Cursor:
        """Return the handle's cursor, moved to record `number` of `shard`."""
        self._ahead.pop(handle, None)
        cursor = self._cursor(handle, shard, number)
        cursor.seek(number, likely_stop)
        return cursor

    def read_first(self, run: Run, slots: core.Slots, picks: Array) -> int:
        """Put a run's first records in the slots. Returns how many, which is 0 only at an uncounted shard's end."""
        count = min(len(picks), run.stop - run.start)
        if not (ahead := self._ahead_for(run) or self._read_ahead(run, count)):
            self.release(run.handle)
            return 0
        table = ahead.records.table[run.start - ahead.numbers.start :][:count]
        slots.put(ahead.records.data, table, picks)
        if run.start + len(table) == run.piece_stop:
            self.at(run.handle, run.shard, run.piece_stop).confirm()
        return len(table)

    def put_read_ahead(self, runs: Array, slots: core.Slots, picks: Array) -> tuple[int, int]:
        """Put whole runs in the slots for as long as they have been read ahead. Returns the runs and records done."""
        done = moved = 0
        for handle, shard, start, stop, piece_stop, closes, pass_number in runs[:_RUNS_AT_ONCE].tolist():
            if handle not in self._ahead or closes or stop == piece_stop or moved + stop - start > len(picks):
                break
            source, numbers, (data, table) = self._ahead[handle]
            if source != (shard, pass_number) or start < numbers.start or stop > numbers.stop:
                break
            slots.put(data, table[start - numbers.start : stop - numbers.start], picks[moved:])
            done, moved = done + 1, moved + stop - start
        return done, moved

    def has_whole(self, run: Run) -> bool:
        """Return whether all of a run has been read ahead."""
        ahead = self._ahead_for(run)
        return ahead is not None and run.stop <= ahead.numbers.stop

    def _ahead_for(self, run: Run) -> _ReadAhead | None:
        ahead = self._ahead.get(run.handle)
        return ahead if ahead and ahead.source == (run.shard, run.pass_number) and run.start in ahead.numbers else None

    def _read_ahead(self, run: Run, count: int) -> _ReadAhead | None:
        cursor = self.at(run.handle, run.shard, run.start, run.piece_stop)
        records = cursor.read(max(count, min(_RECORDS_AHEAD, run.piece_stop - run.start)))
        if records is None:
            return None
        records.table[:, PASS] = run.pass_number
        numbers = range(run.start, run.start + records.size)
        self._ahead[run.handle] = _ReadAhead((run.shard, run.pass_number), numbers, records)
        return self._ahead[run.handle]

    def open_ahead(self, runs: Array) -> None:
        """Let threads fetch and inflate the coming runs. An error is ignored, since reading will meet it again."""
        if not (self.remote or self._opener.executor):
            return
        with suppress(DataError, OSError):
            if self.remote:
                self._expect(self._extent(run) for run in _openings(runs) if not self._continues(run))
            for run in map(Run._make, runs[:MAX_OPEN_SHARDS].tolist()):
                if self._is_native(run.shard):
                    break
                if run.handle not in self.open:
                    self._cursor(run.handle, run.shard, run.start).approach(run.start, run.piece_stop)

    def expect_shards(self, numbers: Iterable[int]) -> None:
        """Say which shards will be opened next, at their starts."""
        with suppress(DataError, OSError):
            self._expect(Extent(shard, 0, shard.size) for shard in map(self._format.shards.__getitem__, numbers))

    def _continues(self, run: Run) -> bool:
        """Return whether the handle's cursor can read a run without opening its shard anew."""
        cursor = self.open.get(run.handle)
        if cursor is None or cursor.shard.number != run.shard:
            return False
        is_before = cursor.shard.offsets is None and cursor.number < run.start
        return cursor.number == run.start or is_before or self._ahead_for(run) is not None

    def _extent(self, run: Run) -> Extent:
        """Return the bytes that `Cursor.approach` will open for a run."""
        shard = self._format.shards[run.shard]
        seek_point = shard.seek_point(run.start)
        return Extent(shard, seek_point[1] if seek_point else 0, shard.offset_from(run.piece_stop))

    def _expect(self, extents: Iterable[Extent]) -> None:
        if not self._fetcher:
            return
        remote = [extent for extent in extents if extent.shard.store.remote]
        self._fetcher.expect(remote)
        # Telling a shard's compression and header takes requests too, so many shards are examined at once.
        if any(extent.shard not in self._examined for extent in remote[:MAX_OPEN_SHARDS]):
            shards = dict.fromkeys(extent.shard for extent in remote if extent.shard not in self._examined)
            self._examined.update(shards)
            list(map_in_threads(self._examine, shards))

    def _examine(self, shard: Shard) -> None:
        with suppress(DataError, OSError):
            self._opener.compression(shard)
            self._format.framer(shard)

    def _cursor(self, handle: int, shard: int, number: int) -> Cursor:
        cursor = self.open.get(handle)
        if cursor is None or cursor.shard.number != shard:
            self.release(handle)
            found = self._format.shards[shard]
            cursor = self.open[handle] = self._format.cursor(found, self._opener, self._skip_errors)
            self.taken |= 1 << handle
            place = self._take_over(handle)
            if place and place[0] == shard and 0 < place[1] <= number:
                cursor.enter(*place[1:])
        return cursor

    def release(self, handle: int) -> None:
        self.taken &= ~(1 << handle)
        self._ahead.pop(handle, None)
        if cursor := self.open.pop(handle, None):
            cursor.close()

    def close(self) -> None:
        for handle in list(self.open):
            self.release(handle)
        if self._fetcher:
            self._fetcher.close()


def _openings(runs: Array) -> list[Run]:
    """Return the first few runs that may have to open a shard: each handle's first, and those after a `closes`."""
    order = np.argsort(runs[:, HANDLE], kind="stable")
    starts = np.diff(runs[order, HANDLE], prepend=-1) != 0
    starts[1:] |= runs[order[:-1], CLOSES] != 0
    return list(map(Run._make, runs[np.sort(order[starts])[:_OPENINGS_AHEAD]].tolist()))


class OpenShards:
    """The shards that one reader has open. Each run goes to the native reader, or else to a cursor."""

    def __init__(self, format: Readable, opener: Opener, skip_errors: bool) -> None:
        self._format, self._opener = format, opener
        self._cursors = Cursors(format, opener, skip_errors, self._is_native, self._close_native)
        self._native = core.NativeReader(len(format.shards)) if backend() == "native" else None
        self._native_shards: dict[int, bool] = {}  # by shard, for those that have been looked at
        self.remote = self._cursors.remote
        self.expect_runs, self.expect_shards = self._cursors.open_ahead, self._cursors.expect_shards

    def open(self, handle: int, shard: int) -> None:
        """Open a shard before its turn, so that threads may read ahead."""
        if not self._is_native(shard):
            self._cursors.at(handle, shard, 0)

    def read(self, runs: Array, slots: core.Slots, picks: Array) -> tuple[Array, int]:
        """Read up to `len(picks)` records from the front of the runs, each into the slot of its pick.

        Returns what is left of the runs, and the number of records, which is 0 only at an uncounted shard's end.
        """
        run = Run._make(runs[0].tolist())
        if self._native and run.handle not in self._cursors.open and self._is_native(run.shard):
            finished, moved = self._native.read(runs, self._cursors.taken, slots, picks)
            if moved:
                return runs[finished:], moved
        if run.handle not in self._cursors.open:
            self._cursors.open_ahead(runs)
        elif self._cursors.has_whole(run):
            finished, moved = self._cursors.put_read_ahead(runs, slots, picks)
            if moved:
                return runs[finished:], moved
        moved = self._cursors.read_first(run, slots, picks)
        return self.skip(runs, moved) if moved else (runs, 0)

    def skip(self, runs: Array, count: int) -> tuple[Array, int]:
        """Pass over up to `count` records of the first run without reading them. Returns the same as `read`."""
        run = Run._make(runs[0].tolist())
        if run.start + count < run.stop:
            runs[0, RUN_START] += count
            return runs, count
        if run.closes:
            self._cursors.release(run.handle)
        return runs[1:], run.stop - run.start

    def _is_native(self, shard: int) -> bool:
        if shard not in self._native_shards:
            self._native_shards[shard] = self._add_to_native(shard)
        return self._native_shards[shard]

    def _add_to_native(self, number: int) -> bool:
        """Describe a shard to the native reader. Returns False if it is not one that the native reader can read."""
        shard = self._format.shards[number]
        framing = self._native and self._format.framer(shard).framing
        file = framing and self._opener.plain_file(shard)
        if not (self._native and framing and file):
            return False
        path, inode, modified = file
        offsets = np.ascontiguousarray(shard.offsets if isinstance(shard.offsets, np.ndarray) else (), np.int64)
        count = -1 if shard.count is None else shard.count
        stamp = shard.size, inode, modified
        self._native.add_shard(
            number, os.fsencode(path), *stamp, framing, count, offsets, shard.stride, bool(shard.counted_by)
        )
        return True

    def _close_native(self, handle: int) -> tuple[int, int, int] | None:
        return self._native.close_shard(handle) if self._native else None

    def close(self) -> None:
        self._native = None  # which closes its files
        self._cursors.close()
