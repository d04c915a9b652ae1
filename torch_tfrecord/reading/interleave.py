"""The input of a reader's shuffle buffer: runs of records from several shards, which take turns.

A counted dataset's runs are known in advance. An uncounted one's are made here, as its shards turn out to end.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import DataError
from torch_tfrecord.native import core
from torch_tfrecord.order.plan import NO_RUNS, RUN_START, RUN_STOP, Interleaving, Run
from torch_tfrecord.order.uncounted import NO_STOP, ShardPart
from torch_tfrecord.reading.open_shards import OpenShards

EMPTY_DATASET = "The dataset has no records, so it cannot fill epoch_size= or run without end. Check the files."
DROP = -1  # the pick of a record that is not wanted
_REMOTE_TABLES = 4  # tables of runs that are planned ahead, so that a remote store can be asked for them early
_SHARDS_AHEAD = 48
_ROUNDS = 64  # of turns, in one table of runs
_RECORDS_AT_ONCE = 2**16


class Interleave(ABC):
    """Reads a reader's records into the slots of its shuffle buffer, in the order of its assignment."""

    size: int | None = None  # how many records it will give, where that is known and finite
    cycle: int | None = None  # if it is endless, how many records it gives before it has been through all the data
    _shards: OpenShards

    @abstractmethod
    def read(self, slots: core.Slots, picks: Array) -> int | None:
        """Read up to `len(picks)` records, each into the slot of its pick. Returns how many, or None at the end.

        Where passes are separated, each pass has such an end, and `next_pass` goes on from there.
        """

    @abstractmethod
    def next_pass(self) -> bool:
        """Go on after `read` has returned None. Returns whether there is another pass."""

    def close(self) -> None:
        self._shards.close()


class CountedInterleave(Interleave):
    """Follows runs that are known in advance. `plan(n)` yields their tables from record n on.

    `passes(n)` yields the start and size of each pass that is to be kept apart, from the pass of record n on.
    """

    def __init__(
        self,
        plan: Callable[[int], Iterator[Array]],
        size: int | None,
        cycle: int,
        shards: OpenShards,
        passes: Callable[[int], Iterator[tuple[int, int | None]]] | None = None,
    ) -> None:
        self.size, self.cycle, self._plan, self._shards = size, cycle, plan, shards
        self._passes_from = passes or (lambda _: iter([(0, size)]))
        self._place = 0  # how many records were read or skipped
        self.enter(0)
        self._tables: Iterator[Array] | None = None
        self._runs = NO_RUNS  # those that are planned, and yet to be read
        self._ahead = 0  # once no more runs than this are left, more are planned

    def enter(self, place: int) -> tuple[int, int | None]:
        """Go to the pass that holds record `place`, and return its start and size. `skip` must follow."""
        self._passes = self._passes_from(place)
        start, size = next(self._passes, (0, self.size))
        self._stop = NO_STOP if size is None else start + size
        return start, size

    def next_pass(self) -> bool:
        _, size = next(self._passes, (0, 0))
        self._stop += size or 0
        return bool(size)

    def read(self, slots: core.Slots, picks: Array) -> int | None:
        if self._place >= self._stop or not self._has_runs():
            return None
        self._runs, moved = self._shards.read(self._runs, slots, picks[: self._stop - self._place])
        self._place += moved
        return moved

    def skip(self, count: int) -> None:
        """Pass over records without reading them."""
        self._place += count
        if self._tables is None:
            self._tables = self._plan(count)
            return
        while count and self._has_runs():
            self._runs, passed = self._shards.skip(self._runs, count)
            count -= passed

    def _has_runs(self) -> bool:
        if len(self._runs) <= self._ahead:
            self._tables = self._tables or self._plan(0)
            tables = list(islice(self._tables, _REMOTE_TABLES if self._shards.remote else 1))
            self._runs = np.concatenate([self._runs, *tables])
            self._ahead = sum(map(len, tables)) if self._shards.remote else 0
            self._shards.expect_runs(self._runs)
        return len(self._runs) > 0


class _Place(NamedTuple):
    """An open shard, and the record at which its next turn starts."""

    handle: int
    start: int


class UncountedInterleave(Interleave):
    """Reads shards of unknown length in turns, and opens the next whenever one ends.

    `passes` yields the parts of shards to read in each pass. If the reader cycles, it has seen all shards after
    `period` passes. Reading stops after `size` records, if that is given.
    """

    def __init__(
        self,
        passes: Iterator[list[ShardPart]],
        interleaving: Interleaving,
        shards: OpenShards,
        period: int | None,
        size: int | None,
        separates_passes: bool = False,
    ) -> None:
        self._passes, self._interleaving, self._shards = passes, interleaving, shards
        self._period, self.size, self._separates_passes = period, size, separates_passes
        self._waiting: deque[ShardPart] = deque()
        self._parts: dict[int, ShardPart] = {}  # those that are open, by handle
        self._runs = NO_RUNS  # whole rounds of their turns, planned as if no shard would end
        self._past_stops = 0  # the number of runs from the first that lies past its part's stop to the last
        self._open: list[_Place] = []  # where each open shard goes on after the planned runs
        self._begun = 0  # passes
        self._given = 0  # records

    def next_pass(self) -> bool:
        return self._given != self.size and self._begin_pass()

    def read(self, slots: core.Slots, picks: Array) -> int | None:
        if self._given == self.size or not self._has_runs():
            return None
        if self.size is not None:
            picks = picks[: self.size - self._given]
        run = Run._make(self._runs[0].tolist())
        _, residue, step, *_ = self._parts[run.handle]  # only a pass's sole shard ever has a step
        first, moved = (residue - run.start) % step, 0
        if step > 1:
            wanted = picks[: _RECORDS_AT_ONCE // step + 1]
            picks = np.full(first + (len(wanted) - 1) * step + 1, DROP)
            picks[first::step] = wanted
        if usable := len(self._runs) - self._past_stops:
            left, moved = self._shards.read(self._runs[:usable], slots, picks)
            self._runs = self._runs[usable - len(left) :]
        if not moved:
            self._end_shard()
        given = len(range(first, moved, step))
        self._given += given
        return given

    def _has_runs(self) -> bool:
        if not (self._open or self._waiting) and ((self._separates_passes and self._begun) or not self._begin_pass()):
            return False
        if not len(self._runs):
            self._open_shards()
            self._plan_rounds()
        return True

    def _begin_pass(self) -> bool:
        while not self._waiting:  # a reader may get nothing of a pass
            if self._begun == self._period:
                self.cycle = self._given
                if not self.cycle:
                    raise DataError(EMPTY_DATASET)
            self._begun += 1
            if (parts := next(self._passes, None)) is None:
                return False
            self._waiting.extend(parts)
        return True

    def _open_shards(self) -> None:
        free = set(range(self._interleaving.open_shards)) - self._parts.keys()
        if free and self._waiting:
            self._shards.expect_shards([part.shard for part in islice(self._waiting, _SHARDS_AHEAD)])
        while free and self._waiting:
            handle, part = free.pop(), self._waiting.popleft()
            self._parts[handle] = part
            self._open.append(_Place(handle, part.start + part.shift))
            self._shards.open(handle, part.shard)

    def _plan_rounds(self) -> None:
        handles, starts = np.array(self._open).T
        shards, _, _, _, ends, _, turns = np.array([self._parts[place.handle] for place in self._open]).T
        turns, rounds = np.where(turns, turns, self._interleaving.run), _ROUNDS
        if len(handles) == 1:  # a sole shard need not take turns
            turns, rounds = np.array([_RECORDS_AT_ONCE]), 1
        self._open = list(map(_Place, handles.tolist(), (starts + turns * rounds).tolist()))
        starts = starts + turns * np.arange(rounds)[:, None]
        stops = np.minimum(starts + turns, ends)
        columns = np.broadcast_arrays(handles, shards, starts, stops, NO_STOP, stops == ends, self._begun - 1)
        self._runs = np.stack(columns, axis=-1).reshape(-1, len(columns))
        empty = np.flatnonzero(self._runs[:, RUN_START] >= self._runs[:, RUN_STOP])
        self._past_stops = len(self._runs) - int(empty[0]) if len(empty) else 0

    def _end_shard(self) -> None:
        """Close the shard of the first run, whose part has ended. The other shards go on from their next turns."""
        runs = map(Run._make, self._runs[: len(self._open)].tolist())
        ended, *others = [_Place(run.handle, run.start) for run in runs] + self._open
        self._open, self._runs = others[: len(self._open) - 1], NO_RUNS
        if (part := self._parts.pop(ended.handle)).shift:
            self._waiting.append(part._replace(stop=part.start + part.shift, shift=0))
