"""The shards that a reader has open, each in a lane.

The C core's conveyor moves the sound records of plain local files straight into the shuffle buffer. A lane
that meets anything else goes to a `Cursor`, from the same place on, and stays with it until it is released.
"""

from __future__ import annotations

import os
from contextlib import suppress

import numpy as np

from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import DataError
from torch_tfrecord.formats.codec import Codec
from torch_tfrecord.native import backend, codes, core
from torch_tfrecord.order.mixing import MAX_LANES
from torch_tfrecord.order.plan import SHARD, Run
from torch_tfrecord.pipeline.tray import Tray
from torch_tfrecord.storage.cursor import Cursor
from torch_tfrecord.storage.streams import Opener


class Lanes:
    def __init__(self, codec: Codec, opener: Opener, tolerant: bool) -> None:
        self._codec, self._opener, self._tolerant = codec, opener, tolerant
        self.cursors: dict[int, Cursor] = {}
        self._taken = 0  # a bit for each lane in `cursors`
        self._conveyor = core.Conveyor(len(codec.shards)) if backend() == "native" else None
        self._admitted: dict[int, bool] = {}

    def conveys(self, shard: int) -> bool:
        if shard not in self._admitted:
            self._admitted[shard] = self._admit(shard)
        return self._admitted[shard]

    def _admit(self, number: int) -> bool:
        shard = self._codec.shards[number]
        framing = self._conveyor and self._codec.framer(shard).framing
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

    def pour(self, runs: Array, slots: core.Slots, picks: Array, tray: Tray | None) -> tuple[Array, int]:
        """Move records as `Feed.pour` does. Returns what is left of the runs, and how many records moved."""
        total = 0
        while self._conveyor:
            outlet = (tray.data, tray.table[tray.rows :], tray.used) if tray else ()
            stop, finished, moved, used = self._conveyor.pour(runs, self._taken, slots, picks[total:], *outlet)
            runs, total = runs[finished:], total + moved
            if tray:
                tray.rows, tray.used = tray.rows + moved, used
            if tray and stop == codes.TRAY_FULL:
                tray.grow()
                if total:  # whether a larger tray is wanted is for the caller to say
                    break
            elif stop != codes.NEW_SHARD or not self.conveys(int(runs[0, SHARD])):
                break
        return runs, total

    def cursor(self, lane: int, shard: int, number: int, likely_stop: int | None = None) -> Cursor:
        """The lane's cursor, at that record of that shard."""
        cursor = self._cursor(lane, shard, number)
        cursor.seek(number, likely_stop)
        return cursor

    def open_ahead(self, runs: Array) -> None:
        """Set the threads to work on the coming runs. An error is left to be met again in its turn."""
        with suppress(DataError, OSError):
            for run in map(Run._make, runs[:MAX_LANES].tolist() if self._opener.executor else ()):
                if self.conveys(run.shard):
                    break
                if run.lane not in self.cursors:
                    self._cursor(run.lane, run.shard, run.start).approach(run.start, run.piece_stop)

    def _cursor(self, lane: int, shard: int, number: int) -> Cursor:
        cursor = self.cursors.get(lane)
        if cursor is None or cursor.shard.number != shard:
            self.release(lane)
            found = self._codec.shards[shard]
            cursor = self.cursors[lane] = Cursor(found, self._codec.framer(found), self._opener, self._tolerant)
            self._taken |= 1 << lane
            place = self._conveyor and self._conveyor.leave(lane)
            if place and place[0] == shard and 0 < place[1] <= number:
                cursor.enter(*place[1:])
        return cursor

    def release(self, lane: int) -> None:
        self._taken &= ~(1 << lane)
        if cursor := self.cursors.pop(lane, None):
            cursor.close()

    def close(self) -> None:
        self._conveyor = None  # which closes its files
        for lane in list(self.cursors):
            self.release(lane)
