"""Gives a reader's runs to its pipeline, and reads those that the pipeline cannot.

The pipeline's native reader loads the intact records of local files that are plain, or are TFRecords in gzip or zlib.
For any other shard, and from any unusual place on, a `Cursor` reads the records and puts them into the pipeline.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np

from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import DataError
from torch_tfrecord.native import backend, codes, core
from torch_tfrecord.order.plan import CLOSES, HANDLE, MAX_OPEN_SHARDS, NO_RUNS, RUN_SHARD, Run
from torch_tfrecord.reading.cursor import Cursor, Readable
from torch_tfrecord.records import PASS, Records
from torch_tfrecord.storage.stores import Shard
from torch_tfrecord.storage.streams import INFLATES_NATIVELY, Extent, Fetcher, Opener
from torch_tfrecord.threads import map_in_threads

_OPENINGS_AHEAD = 3 * MAX_OPEN_SHARDS  # that a remote store is told of
_RECORDS_AHEAD = 256  # a small buffer takes a few records from each shard in turn, too few for a call of a cursor
_RUNS_AT_ONCE = 4096
_BYTES_AT_ONCE = 2**20
_NEW_SHARDS_AT_ONCE = 2 * MAX_OPEN_SHARDS  # each is opened to be looked at, which the first batch has to wait for


class Cursors:
    """The cursors of the open shards that the native reader does not read."""

    def __init__(self, format: Readable, opener: Opener, skip_errors: bool, fetcher: Fetcher | None) -> None:
        self._fetcher = fetcher
        self._format, self._opener, self._skip_errors = format, replace(opener, fetcher=self._fetcher), skip_errors
        self._examined: set[Shard] = set()
        self._open: dict[int, Cursor] = {}  # by handle
        self._last_read: dict[int, tuple[int, range]] = {}  # by handle: the pass and the numbers of its latest records

    def has(self, run: Run) -> bool:
        return run.handle in self._open and self._open[run.handle].shard.number == run.shard

    def at(self, handle: int, shard: int, number: int, likely_stop: int | None = None) -> Cursor:
        """Return the handle's cursor, moved to record `number` of `shard`."""
        self._last_read.pop(handle, None)
        cursor = self.cursor(handle, shard)
        cursor.seek(number, likely_stop)
        return cursor

    def read(self, run: Run) -> Records | None:
        """Read a run's first records, and perhaps later ones. Returns None at an uncounted shard's end.

        A piece's last record waits for its own run, since the shard is checked against its count at that moment.
        """
        left = run.piece_stop - run.start - (run.stop < run.piece_stop)
        cursor = self.at(run.handle, run.shard, run.start, run.piece_stop)
        framing = self._format.framer(cursor.shard).framing
        if framing and framing.kind == codes.FIXED:  # records that overlap take far more memory than in the file
            left = min(left, _BYTES_AT_ONCE // framing.limit + 1)
        records = cursor.read(min(max(run.stop - run.start, _RECORDS_AHEAD), left))
        if records is not None:
            records.table[:, PASS] = run.pass_number
            self._last_read[run.handle] = run.pass_number, range(run.start, run.start + records.size)
        return records

    def open_ahead(self, runs: Array, is_native: Callable[[int], bool]) -> None:
        """Let threads fetch and inflate the coming runs. An error is ignored, since reading will meet it again."""
        if not (self._fetcher or self._opener.executor):
            return
        with suppress(DataError, OSError):
            if self._fetcher:
                self._expect(self._extent(run) for run in _openings(runs) if not self._continues(run))
            for run in map(Run._make, runs[:MAX_OPEN_SHARDS].tolist()):
                if is_native(run.shard):
                    break
                if run.handle not in self._open:
                    self.cursor(run.handle, run.shard).approach(run.start, run.piece_stop)

    def ask_ahead(self, runs: Array) -> None:
        assert self._fetcher
        with suppress(DataError, OSError):
            self._fetcher.expect(extent for extent in map(self._extent, _openings(runs)) if extent.shard.store.remote)
            self._fetcher.start_requests()

    def expect_shards(self, numbers: Iterable[int]) -> None:
        with suppress(DataError, OSError):
            self._expect(Extent(shard, 0, shard.size) for shard in map(self._format.shards.__getitem__, numbers))

    def _continues(self, run: Run) -> bool:
        """Return whether the handle's cursor can read a run without opening its shard anew."""
        if not self.has(run):
            return False
        cursor, (pass_number, numbers) = self._open[run.handle], self._last_read.get(run.handle, (0, range(0)))
        is_before = cursor.shard.offsets is None and cursor.number < run.start
        return cursor.number == run.start or is_before or (pass_number == run.pass_number and run.start in numbers)

    def _extent(self, run: Run) -> Extent:
        """Return the bytes that `Cursor.approach` will open for a run."""
        shard = self._format.shards[run.shard]
        seek_point = shard.seek_point(run.start)
        return Extent(shard, seek_point[1] if seek_point else 0, shard.offset_from(run.piece_stop))

    def _expect(self, extents: Iterable[Extent]) -> None:
        assert self._fetcher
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

    def cursor(self, handle: int, shard: int) -> Cursor:
        """Return the handle's cursor, which is a new one unless it has this shard open."""
        if handle not in self._open or self._open[handle].shard.number != shard:
            self.release(handle)
            self._open[handle] = self._format.cursor(self._format.shards[shard], self._opener, self._skip_errors)
        return self._open[handle]

    def release(self, handle: int) -> None:
        self._last_read.pop(handle, None)
        if cursor := self._open.pop(handle, None):
            cursor.close()

    def close(self) -> None:
        for handle in list(self._open):
            self.release(handle)
        if self._fetcher:
            self._fetcher.close()


def _openings(runs: Array) -> list[Run]:
    """Return the first few runs that may have to open a shard: each handle's first, and those after a `closes`."""
    order = np.argsort(runs[:, HANDLE], kind="stable")
    starts = np.diff(runs[order, HANDLE], prepend=-1) != 0
    starts[1:] |= runs[order[:-1], CLOSES] != 0
    return list(map(Run._make, runs[np.sort(order[starts])[:_OPENINGS_AHEAD]].tolist()))


class NativeShards:
    """Which shards of a dataset the native reader of one pipeline reads. Each is looked at when it first comes up."""

    def __init__(self, pipeline: core.Pipeline, format: Readable) -> None:
        self._pipeline, self.format, self.opener = pipeline, format, format.opener.for_pass()
        self.on_shard: Callable[[int], None] | None = None  # is told of each shard before its records enter
        self.reads_in_python = False  # a shard has come up that is not for the native reader at all
        self.looked_at: dict[int, bool] = {}  # by shard, whether it is for the native reader
        self._announced: set[int] = set()

    def announce(self, shard: int) -> None:
        if self.on_shard and shard not in self._announced:
            self._announced.add(shard)
            self.on_shard(shard)

    def has(self, shard: int) -> bool:
        if shard not in self.looked_at:
            self.looked_at[shard] = False
            with suppress(DataError, OSError):  # the shard's cursor meets the error again, in its turn
                self.looked_at[shard] = backend() == "native" and self._add(shard)
            self.reads_in_python |= not self.looked_at[shard]
        return self.looked_at[shard]

    def _add(self, number: int) -> bool:
        """Describe a shard to the native reader. Returns False if it is not one that the native reader can read."""
        shard = self.format.shards[number]
        framing = not shard.store.remote and self.format.framer(shard).framing
        if not framing or self.opener.encoding:
            return False
        compression = self.opener.compression(shard)
        inflates = INFLATES_NATIVELY and framing.kind == codes.TFRECORDS and compression in codes.NATIVE_COMPRESSIONS
        if not ((compression == "none" or inflates) and (file := self.opener.local_file(shard))):
            return False
        path, inode, modified = file
        has_offsets = isinstance(shard.offsets, np.ndarray) and compression == "none"
        offsets = np.ascontiguousarray(shard.offsets if has_offsets else (), np.int64)
        stored = os.fsencode(path), shard.size, inode, modified, codes.NATIVE_COMPRESSIONS.index(compression)
        count = -1 if shard.count is None else shard.count
        self.announce(number)
        self._pipeline.add_shard(number, *stored, framing, count, offsets, shard.stride, bool(shard.counted_by))
        return True


class OpenShards:
    """The runs that one reader, or one lane of its pipeline, is yet to read, and the shards that it has open for them.

    `executor()` gives the threads in which cursors inflate ahead. So many `readers` share one reader's requests.
    """

    def __init__(
        self,
        pipeline: core.Pipeline,
        native: NativeShards,
        skip_errors: bool,
        remote: bool,
        executor: Callable[[], Executor | None],
        readers: int,
    ) -> None:
        self.pipeline, self._native = pipeline, native
        self._skip_errors, self.remote, self._executor, self._readers = skip_errors, remote, executor, readers
        self.before_opening: Callable[[], None] | None = None  # may add runs, for a remote store to be told of
        self._runs, self._sent, self._last_sent = NO_RUNS, 0, 0  # the pipeline has been sent the first `_sent`
        self._residue, self._step = 0, 1

    @cached_property
    def _cursors(self) -> Cursors:
        opener = replace(self._native.opener, executor=self._executor() if self._native.reads_in_python else None)
        return Cursors(self._native.format, opener, self._skip_errors, Fetcher(self._readers) if self.remote else None)

    @property
    def arrived(self) -> int:
        """How many records have come to the shuffle buffer."""
        return codes.Status(*self.pipeline.status()).arrived

    def unread(self) -> Array:
        """Return the runs that have been added and are not finished."""
        return self._runs[self._sent - codes.Status(*self.pipeline.status()).runs_left :]

    def add(self, *tables: Array, residue: int = 0, step: int = 1) -> None:
        """Add runs for `send`. Only the records whose number is `residue` modulo `step` are wanted."""
        unread = self.unread()
        self._sent -= len(self._runs) - len(unread)
        self._runs, self._residue, self._step = np.concatenate([unread, *tables]), residue, step

    def send(self) -> bool:
        """Give the pipeline some of the added runs. Returns False if it has had them all."""
        runs = self._runs[self._sent : self._sent + _RUNS_AT_ONCE]
        shards = runs[:, RUN_SHARD].tolist()
        new = [shard for shard in dict.fromkeys(shards) if shard not in self._native.looked_at]
        if len(new) > _NEW_SHARDS_AT_ONCE and not self.remote:
            runs, new = runs[: shards.index(new[_NEW_SHARDS_AT_ONCE])], new[:_NEW_SHARDS_AT_ONCE]
        for shard in new:
            self._native.has(shard)
        if len(runs):
            self.pipeline.add_runs(np.ascontiguousarray(runs), self._residue, self._step)
        self._sent, self._last_sent = self._sent + len(runs), len(runs)
        return len(runs) > 0

    def runs_low(self, runs_left: int) -> bool:
        """Return whether it is time to `send` again, given how many runs the pipeline has left."""
        return self._last_sent > 0 and 2 * runs_left <= self._last_sent

    def open(self, handle: int, shard: int) -> None:
        """Open a shard before its turn, so that threads may read ahead."""
        if not self._native.has(shard):
            self._cursors.at(handle, shard, 0)

    def expect_shards(self, numbers: Iterable[int]) -> None:
        """Say which shards will be opened next, at their starts."""
        if self.remote:
            self._native.reads_in_python = True
            self._cursors.expect_shards(numbers)

    def ask_ahead(self) -> None:
        """Have a remote store begin to send what the first runs need."""
        if self.remote:
            self._cursors.ask_ahead(self.unread())

    def read_by_cursor(self) -> bool:
        """Put the records that the pipeline needs. Returns False at an uncounted shard's end."""
        start, number, offset = self.pipeline.awaited()
        cursors, run = self._cursors, Run._make(self.unread()[0].tolist())._replace(start=start)
        if not cursors.has(run):
            cursors.release(run.handle)
            if self.before_opening and self.remote:
                self.before_opening()
            if 0 < number <= start:  # the native reader has come so far
                cursors.cursor(run.handle, run.shard).enter(number, offset)
            cursors.open_ahead(self.unread(), self._native.has)
        if (records := cursors.read(run)) is None:
            return False
        self._native.announce(run.shard)
        self.pipeline.put(*records)
        if start + records.size == run.piece_stop:
            cursors.at(run.handle, run.shard, run.piece_stop).confirm()
        if run.closes and start + records.size >= run.stop:
            cursors.release(run.handle)
        return True

    def end_shard(self, handle: int) -> None:
        """Close a handle's shard, and drop all runs."""
        self.pipeline.end_shard(handle)
        self._runs, self._sent = NO_RUNS, 0
        if "_cursors" in vars(self):
            self._cursors.release(handle)

    def close(self) -> None:
        self.before_opening = self._native.on_shard = None
        self.pipeline.close()
        if "_cursors" in vars(self):
            self._cursors.close()
