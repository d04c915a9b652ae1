"""Moving runs of records out of the shards that a reader has open, each in a lane.

The C core's conveyor moves the sound records of plain local files straight into the shuffle buffer. A lane
that meets anything else goes to a `Cursor`, from the same place on, and stays with it until it is released.
"""

from __future__ import annotations

import os

import numpy as np

from torch_tfrecord.draw.cursors import Cursors
from torch_tfrecord.dtypes import Array
from torch_tfrecord.formats.base import Codec
from torch_tfrecord.native import backend, core
from torch_tfrecord.order.plan import START, Run
from torch_tfrecord.storage.streams import Opener


class Lanes:
    def __init__(self, codec: Codec, opener: Opener, tolerant: bool) -> None:
        self._codec, self._opener = codec, opener
        self._cursors = Cursors(codec, opener, tolerant, self._conveys, self._leave)
        self._conveyor = core.Conveyor(len(codec.shards)) if backend() == "native" else None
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

    def _leave(self, lane: int) -> tuple[int, int, int] | None:
        return self._conveyor.leave(lane) if self._conveyor else None

    def close(self) -> None:
        self._conveyor = None  # which closes its files
        self._cursors.close()
