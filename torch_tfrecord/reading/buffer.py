"""Drives a reader's native pipeline, which reads records, shuffles them as `order/shuffle.py` says, and builds batches.

The pipeline does all that is done for each record. It stops for whatever is rare or needs Python: more runs, the end
of a pass or of an uncounted shard, and records that only a cursor can read. `take_from` has the `ShuffleBuffer` see to
those, and its `Interleave` knows which runs come next.
"""

from __future__ import annotations

import warnings
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import DataError
from torch_tfrecord.native import codes, core
from torch_tfrecord.order.plan import NO_RUNS, RUN_START, RUN_STOP, Interleaving, Run, single_records
from torch_tfrecord.order.shuffle import Picks
from torch_tfrecord.order.uncounted import NO_STOP, ShardPart
from torch_tfrecord.reading.open_shards import OpenShards
from torch_tfrecord.records import WIDTH, Records

WARNING_BYTES = 2 * 2**30

EMPTY_DATASET = "The dataset has no records, so it cannot fill epoch_size= or run without end. Check the files."
_REMOTE_TABLES = 4  # tables of runs that are planned ahead, so that a remote store can be asked for them early
_SHARDS_AHEAD = 48
_ROUNDS = 64  # of turns, in one table of runs
_RECORDS_AT_ONCE = 2**16


class Built(NamedTuple):
    """Batches of one size that the pipeline has built by its plan."""

    batches: list[core.BuiltBatch]
    places: Array  # three rows: each record's pass, shard and number
    payload_bytes: int  # of those records

    @property
    def size(self) -> int:
        return int(self.places.shape[1])


class Changed(Exception):
    """The record that a state has the checksum of is another one now."""


class ShuffleBuffer:
    """Shuffles the records of an `Interleave` through `min_after_dequeue` slots. `key` decides the random draws.

    With `looks_ahead`, the pipeline's threads are kept supplied while the caller is away. If `shuffled` is given, it
    is the end of a pass, and the records after so many are not shuffled.
    """

    def __init__(
        self,
        pipeline: core.Pipeline,
        interleave: Interleave,
        key: int,
        min_after_dequeue: int,
        looks_ahead: bool,
        shuffled: int | None = None,
    ) -> None:
        self._pipeline, self._interleave, self._capacity = pipeline, interleave, min_after_dequeue
        self._first_picks = self._picks = Picks(key, min_after_dequeue)
        self._looks_ahead, self._shuffled = looks_ahead, shuffled
        self._passed_over = 0  # records of the interleave that never arrive, since a resumed reader has given them
        self._checksum: int | None = None
        self.failure: DataError | None = None
        self._finished = self._warned = False

    def start(self, step: int = 0, checked_step: int = 0, checksum: int | None = None) -> None:
        """Begin where `step` records have left. The one that left at `checked_step` must have the `checksum`."""
        interleave, draw, places = self._interleave, 0, np.empty(0, np.int64)
        if checked_step and isinstance(interleave, CountedInterleave):
            start, size = interleave.enter(checked_step - 1)
            self._picks = self._first_picks.after(start)
            draw = checked_step - start if size is None else min(checked_step - start, max(size - self._capacity, 0))
            self._passed_over = start + draw
            # Only the records that rest in the slots are read again.
            residents = start + self._picks.residents(draw) if draw else places
            places = np.argsort(residents)
            interleave.start_at(self._passed_over + len(residents), residents[places])
        self._checksum = checksum
        checked = -1 if checksum is None else checked_step - self._passed_over
        self._pipeline.begin(self._picks.key, draw, places, step - self._passed_over, checked)
        self._pipeline.stop_at(interleave.stop - self._passed_over)
        if self._shuffled == 0:
            self._pipeline.stop_shuffling()

    def attend(self, need: int) -> None:
        """Do what the pipeline's `wait` has asked for or, if nothing is needed yet, what soon will be."""
        status = codes.Status(*self._pipeline.status())
        if status.resting_bytes > WARNING_BYTES and not self._warned:
            self._warn(status.resting)
        has_checked = need == codes.READY or (need == codes.ENDED and not self.failure)
        if has_checked and self._checksum not in (None, status.checked):
            raise Changed
        if need not in (codes.READY, codes.WORKING, codes.ENDED):
            self._serve(need)
        elif self._looks_ahead and need != codes.ENDED and not self._finished and status.need != codes.NEEDS_RECORDS:
            self._serve(status.need, status.runs_left)

    def _serve(self, need: int, runs_left: int = 0) -> None:
        """Do what the pipeline's input needs. An error ends the input there."""
        interleave = self._interleave
        try:
            if need == codes.WORKING:
                interleave.plan_ahead(runs_left)
            elif need == codes.AT_LIMIT or (need == codes.NEEDS_RUNS and not interleave.add_runs()):
                self._end_pass()
            elif need == codes.SHARD_ENDED or (need == codes.NEEDS_RECORDS and not interleave.shards.read_by_cursor()):
                interleave.end_shard()
        except DataError as error:
            self.failure = error
            self._finish()

    def _end_pass(self) -> None:
        """Drain the slots. If another pass follows, it fills them again and has draws of its own."""
        status = codes.Status(*self._pipeline.status())
        order = self._picks.drain(status.resting)
        self._picks = self._first_picks.after(self._passed_over + status.arrived)
        self._pipeline.drain(order, self._picks.key)
        if self._passed_over + status.arrived == self._shuffled:
            self._pipeline.stop_shuffling()
        if self._interleave.next_pass():
            self._pipeline.stop_at(self._interleave.stop - self._passed_over)
        else:
            self._finish()

    def _finish(self) -> None:
        self._finished = True
        self._pipeline.finish()

    def _warn(self, resting: int) -> None:
        self._warned = True
        warnings.warn(
            f"The shuffle buffer has passed 2 GiB, with {resting} of min_after_dequeue={self._capacity} "
            "records in it. Every worker of every rank has such a buffer. Lower min_after_dequeue= if memory "
            "is short: shuffle_files mixes the records too.",
            stacklevel=2,
        )


def take_from(pipeline: core.Pipeline, buffers: Sequence[ShuffleBuffer]) -> tuple[Built | Records, int] | None:
    """Return the next chunk and the checksum of its first record, or None at the end. There is a buffer for each lane.

    The chunk is built if the pipeline has a plan that its records fit. If reading fails, the records that left the
    buffer before that come first, and a later call raises the error.
    """
    taken = None
    while not taken:
        need = pipeline.wait()
        turn = pipeline.turn() if len(buffers) > 1 else 0
        buffers[turn].attend(need)
        if need == codes.ENDED:
            for buffer in buffers[turn], *buffers:
                if buffer.failure:
                    raise buffer.failure
            return None
        taken = pipeline.take() if need == codes.READY else None
    made, table, checksum, size = taken
    if isinstance(made, list):
        return Built(made, np.frombuffer(table, np.int64).reshape(3, -1), size), checksum
    return Records(np.frombuffer(made, np.uint8), np.frombuffer(table, np.int64).reshape(-1, WIDTH)), checksum


# The buffer's input: runs of records from several shards, which take turns


class Interleave(ABC):
    """Gives a reader's runs to its `shards`, in the order of its assignment.

    A counted dataset's runs are known in advance. An uncounted one's are made as its shards turn out to end.
    """

    size: int | None = None  # how many records it will give, where that is known and finite
    cycle: int | None = None  # if it is endless, how many records it gives before it has been through all the data
    stop: int  # how many it will have given at the end of this pass, at most
    shards: OpenShards

    @abstractmethod
    def add_runs(self) -> bool:
        """Add more runs, once all have been read. Returns False at the end.

        Where passes are separated, each pass has such an end, or ends at `stop`. `next_pass` goes on from there.
        """

    @abstractmethod
    def next_pass(self) -> bool:
        """Go on after the end of a pass. Returns whether there is another."""

    @abstractmethod
    def plan_ahead(self, runs_left: int) -> None:
        """Add more runs before they are needed, if few are left and the next ones are known."""

    def end_shard(self) -> None:
        """Go on after the first run has met the end of its shard."""
        raise AssertionError("A cursor raises, or gives damaged records, where a counted shard ends early.")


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
        passes: Callable[[int], Iterator[tuple[int, int | None]]],
    ) -> None:
        self.size, self.cycle, self._plan, self.shards = size, cycle, plan, shards
        self._passes_from = passes
        self.enter(0)
        self._tables = plan(0)
        self._ahead = 0  # once no more runs than this are left, more are planned
        shards.before_opening = self._plan_if_few_are_left

    def enter(self, place: int) -> tuple[int, int | None]:
        """Go to the pass that holds record `place`, and return its start and size. `start_at` must follow."""
        self._passes = self._passes_from(place)
        start, size = next(self._passes, (0, self.size))
        self.stop = NO_STOP if size is None else start + size
        return start, size

    def start_at(self, place: int, earlier: Array) -> None:
        """Give the records from `place` on, after only those in the sorted array `earlier`."""
        self._tables = _thinned(self._plan(int(earlier[0])), earlier, place) if len(earlier) else self._plan(place)

    def next_pass(self) -> bool:
        _, size = next(self._passes, (0, 0))
        self.stop += size or 0
        return bool(size)

    def add_runs(self) -> bool:
        self._plan_if_few_are_left()
        return self.shards.send()

    def plan_ahead(self, runs_left: int) -> None:
        if self.shards.runs_low(runs_left):
            self.add_runs()

    def _plan_if_few_are_left(self) -> None:
        if len(self.shards.unread()) <= self._ahead:
            tables = list(islice(self._tables, _REMOTE_TABLES if self.shards.remote else 1))
            self._ahead = sum(map(len, tables)) // (1 if self.shards.remote else 2)
            self.shards.add(*tables)


def _thinned(tables: Iterator[Array], kept: Array, stop: int) -> Iterator[Array]:
    """Leave out of the runs all records before `stop` that are not `kept`. The runs start at record `kept[0]`.

    This reads no run that the first reading did not, and each open shard still moves only forward.
    """
    place = int(kept[0])
    for runs in tables:
        ends = place + np.cumsum(runs[:, RUN_STOP] - runs[:, RUN_START])
        first, last = np.searchsorted(kept, [place, ends[-1]]).tolist()
        for start in range(first, last, _RECORDS_AT_ONCE):
            yield single_records(runs, ends, kept[start : min(start + _RECORDS_AT_ONCE, last)])
        place = int(ends[-1])
        if place > stop:
            rest, past_stop = runs[ends > stop], ends[ends > stop][0] - stop
            rest[0, RUN_START] = max(rest[0, RUN_START], rest[0, RUN_STOP] - past_stop)
            yield rest
            break
    yield from tables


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
        separates_passes: bool,
    ) -> None:
        self._passes, self._interleaving, self.shards = passes, interleaving, shards
        self._period, self.size, self._separates_passes = period, size, separates_passes
        self.stop = NO_STOP if size is None else size
        self._waiting: deque[ShardPart] = deque()
        self._parts: dict[int, ShardPart] = {}  # those that are open, by handle
        # Whole rounds of their turns are planned as if no shard would end. These are the runs from the first that lies
        # past its part's stop, which are not added.
        self._past_stops = NO_RUNS
        self._open: list[_Place] = []  # where each open shard goes on after the planned runs
        self._begun = 0  # passes

    def next_pass(self) -> bool:
        return self.shards.arrived != self.size and self._begin_pass()

    def plan_ahead(self, runs_left: int) -> None:
        if self.shards.runs_low(runs_left):
            self.shards.send()

    def add_runs(self) -> bool:
        if self.shards.send():
            return True
        if len(self._past_stops):
            self.end_shard()
        elif self._open or self._waiting or (not (self._separates_passes and self._begun) and self._begin_pass()):
            self._open_shards()
            self._plan_rounds()
        else:
            return False
        return True

    def _begin_pass(self) -> bool:
        while not self._waiting:  # a reader may get nothing of a pass
            if self._begun == self._period:
                self.cycle = self.shards.arrived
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
            self.shards.expect_shards([part.shard for part in islice(self._waiting, _SHARDS_AHEAD)])
        while free and self._waiting:
            handle, part = free.pop(), self._waiting.popleft()
            self._parts[handle] = part
            self._open.append(_Place(handle, part.start + part.shift))
            self.shards.open(handle, part.shard)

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
        runs = np.stack(columns, axis=-1).reshape(-1, len(columns))
        usable = np.append(runs[:, RUN_START] >= runs[:, RUN_STOP], True).argmax()
        _, residue, step, *_ = self._parts[int(handles[0])]  # only a pass's sole shard ever has a step
        self._past_stops = runs[usable:]
        self.shards.add(runs[:usable], residue=residue, step=step)
        self.shards.send()

    def end_shard(self) -> None:
        """Close the shard of the first run, whose part has ended. The other shards go on from their next turns."""
        runs = np.concatenate([self.shards.unread(), self._past_stops])[: len(self._open)]
        ended, *others = [_Place(run.handle, run.start) for run in map(Run._make, runs.tolist())] + self._open
        self._open, self._past_stops = others[: len(self._open) - 1], NO_RUNS
        self.shards.end_shard(ended.handle)
        if (part := self._parts.pop(ended.handle)).shift:
            self._waiting.append(part._replace(stop=part.start + part.shift, shift=0))
