"""A reader's input: which runs of records enter the shuffle buffer, and in what order."""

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
from torch_tfrecord.order.plan import NO_RUNS, START, STOP, Interleaving, Run
from torch_tfrecord.order.uncounted import NO_STOP, Stripe
from torch_tfrecord.reading.open_shards import OpenShards

EMPTY_DATASET = "The dataset has no records, so it cannot fill epoch_size= or run without end. Check the files."
DROP = -1  # the pick of a record that is not wanted
_REMOTE_TABLES = 4  # of runs, that are known ahead so that a store can be asked for them
_SHARDS_AHEAD = 48
_ROUNDS = 64  # of turns, in one table of runs
_RECORDS_AT_ONCE = 2**16


class Interleave(ABC):
    size: int | None = None  # how many records it will give, where that is known and finite
    cycle: int | None = None  # how many an endless feed gives before it has been through all the data
    _lanes: OpenShards

    @abstractmethod
    def pour(self, slots: core.Slots, picks: Array) -> int | None:
        """Put the next records in the slots, one for each of the first picks. Returns how many, or None at the end.

        A feed that separates its passes comes to an end after each.
        """

    @abstractmethod
    def next_pass(self) -> bool:
        """Go on after an end, if there is more."""

    def close(self) -> None:
        self._lanes.close()


class CountedInterleave(Interleave):
    """Follows a plan. `plan(n)` gives its tables of runs from record n on.

    `passes(n)` gives the start and size of each pass that is to be kept apart, from that of record n on.
    """

    def __init__(
        self,
        plan: Callable[[int], Iterator[Array]],
        size: int | None,
        cycle: int,
        lanes: OpenShards,
        passes: Callable[[int], Iterator[tuple[int, int | None]]] | None = None,
    ) -> None:
        self.size, self.cycle, self._plan, self._lanes = size, cycle, plan, lanes
        self._passes_from = passes or (lambda _: iter([(0, size)]))
        self._place = 0  # how many records were poured or skipped
        self.enter(0)
        self._tables: Iterator[Array] | None = None
        self._runs = NO_RUNS  # that are known, and yet to be read
        self._ahead = 0  # with no more runs than this, it is time for more tables

    def enter(self, place: int) -> tuple[int, int | None]:
        """Make the pass that holds a record the present one, and return its start and size. `skip` must follow."""
        self._passes = self._passes_from(place)
        start, size = next(self._passes, (0, self.size))
        self._stop = NO_STOP if size is None else start + size
        return start, size

    def next_pass(self) -> bool:
        _, size = next(self._passes, (0, 0))
        self._stop += size or 0
        return bool(size)

    def pour(self, slots: core.Slots, picks: Array) -> int | None:
        if self._place >= self._stop or not self._has_runs():
            return None
        self._runs, moved = self._lanes.pour(self._runs, slots, picks[: self._stop - self._place])
        self._place += moved
        return moved

    def skip(self, count: int) -> None:
        """Pass over records without reading them."""
        self._place += count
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
    start: int


class UncountedInterleave(Interleave):
    """Reads shards of unknown length in turns. An endless one has seen all shards after `period` passes."""

    def __init__(
        self,
        passes: Iterator[list[Stripe]],
        interleaving: Interleaving,
        lanes: OpenShards,
        period: int | None,
        size: int | None,
        separates_passes: bool = False,
    ) -> None:
        self._passes, self._mixing, self._lanes, self._period, self.size = passes, interleaving, lanes, period, size
        self._separates_passes = separates_passes
        self._waiting: deque[Stripe] = deque()
        self._stripes: dict[int, Stripe] = {}  # that are open, by lane
        self._runs = NO_RUNS  # whole rounds of their turns, as if none would end
        self._past_stops = 0  # how many of those runs there are from the first on that lies past its stripe's stop
        self._open: list[_Place] = []  # where the round after those starts
        self._begun = self._given = 0

    def next_pass(self) -> bool:
        return self._given != self.size and self._begin_pass()

    def pour(self, slots: core.Slots, picks: Array) -> int | None:
        if self._given == self.size or not self._has_runs():
            return None
        if self.size is not None:
            picks = picks[: self.size - self._given]
        run = Run._make(self._runs[0].tolist())
        _, phase, step, *_ = self._stripes[run.lane]  # only a pass's sole shard ever has a step
        first, moved = (phase - run.start) % step, 0
        if step > 1:
            own = picks[: _RECORDS_AT_ONCE // step + 1]
            picks = np.full(first + (len(own) - 1) * step + 1, DROP)
            picks[first::step] = own
        if usable := len(self._runs) - self._past_stops:
            left, moved = self._lanes.pour(self._runs[:usable], slots, picks)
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
        while not self._waiting:  # a reader may be dealt nothing of a pass
            if self._begun == self._period:
                self.cycle = self._given
                if not self.cycle:
                    raise DataError(EMPTY_DATASET)
            self._begun += 1
            if (stripes := next(self._passes, None)) is None:
                return False
            self._waiting.extend(stripes)
        return True

    def _open_shards(self) -> None:
        free = set(range(self._mixing.lanes)) - self._stripes.keys()
        if free and self._waiting:
            self._lanes.expect_shards([stripe.shard for stripe in islice(self._waiting, _SHARDS_AHEAD)])
        while free and self._waiting:
            lane, stripe = free.pop(), self._waiting.popleft()
            self._stripes[lane] = stripe
            self._open.append(_Place(lane, stripe.start + stripe.shift))
            self._lanes.open(lane, stripe.shard)

    def _plan_rounds(self) -> None:
        lanes, starts = np.array(self._open).T
        shards, _, _, _, ends, _, turns = np.array([self._stripes[place.lane] for place in self._open]).T
        turns, rounds = np.where(turns, turns, self._mixing.run), _ROUNDS
        if len(lanes) == 1:  # a sole shard takes turns with none
            turns, rounds = np.array([_RECORDS_AT_ONCE]), 1
        self._open = list(map(_Place, lanes.tolist(), (starts + turns * rounds).tolist()))
        starts = starts + turns * np.arange(rounds)[:, None]
        stops = np.minimum(starts + turns, ends)
        columns = np.broadcast_arrays(lanes, shards, starts, stops, NO_STOP, stops == ends, self._begun - 1)
        self._runs = np.stack(columns, axis=-1).reshape(-1, len(columns))
        empty = np.flatnonzero(self._runs[:, START] >= self._runs[:, STOP])
        self._past_stops = len(self._runs) - int(empty[0]) if len(empty) else 0

    def _end_shard(self) -> None:
        """The first run found its stripe at an end. The other shards go on from their next turns."""
        runs = map(Run._make, self._runs[: len(self._open)].tolist())
        ended, *others = [_Place(run.lane, run.start) for run in runs] + self._open
        self._open, self._runs = others[: len(self._open) - 1], NO_RUNS
        if (stripe := self._stripes.pop(ended.lane)).shift:
            self._waiting.append(stripe._replace(stop=stripe.start + stripe.shift, shift=0))
