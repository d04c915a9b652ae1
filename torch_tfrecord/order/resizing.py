"""Finds the records that an epoch has yet to deliver, when it is resumed with another layout.

What remains of each old reader is the records that rested in its shuffle buffer or in later stages, and the rest of
its input. End to end these make one list, which the new readers divide. If two old readers had 30 records left each,
the second of three new readers gets the last 10 of the first and the first 10 of the second.

The list's length takes only counting. So a new reader works out just its stretch, from the one or two old readers that
it covers, and a stored state needs only to describe the earlier layouts and how far their readers had come.
"""

from __future__ import annotations

import base64
import bisect
import itertools
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from torch_tfrecord.dtypes import Array
from torch_tfrecord.order.assignment import Assignment, Demand
from torch_tfrecord.order.plan import RUN_START, RUN_STOP, Interleaving, single_records
from torch_tfrecord.order.shares import ASSIGNED, ReaderId, endless_before, endless_pass
from torch_tfrecord.order.shuffle import Picks

_LONGEST_STAY = 60  # a record rests in a buffer for more steps than 60 times its size with a chance of 1 in 10^26

# The list of records that an epoch had yet to deliver when its layout changed.
Remaining: TypeAlias = "RemainingRecords | Delivered"


class BufferState(NamedTuple):
    """The state of a reader's shuffle buffer: how many records have left it, and which of them later stages hold."""

    steps: int = 0
    held: str = ""  # a bit for each step, from the last one backwards, deflated and in base64
    attempt: int = 0  # the reader's `Assignment.attempt`

    def holding(self, steps: Array) -> BufferState:
        """Return this state, with the records that left the buffer at `steps` marked as held by later stages."""
        steps = steps[steps < self.steps]
        if not len(steps):
            return self
        bits = np.zeros(self.steps - steps.min(), bool)
        bits[self.steps - 1 - steps] = True
        return self._replace(held=base64.b64encode(zlib.compress(np.packbits(bits).tobytes(), 1)).decode())

    def held_steps(self) -> Array:
        """Return the steps that `holding` marked."""
        packed = zlib.decompress(base64.b64decode(self.held)) if self.held else b""
        return self.steps - 1 - np.flatnonzero(np.unpackbits(np.frombuffer(packed, np.uint8)))


def layout_of(assignment: Assignment) -> dict[str, Any]:
    """Describe a reader's layout as plain data, for a stored state.

    When the layout is given up, two keys are added. "starts" has each rank's iteration, head start and preceding
    items, and "drawn" has each reader's `BufferState`.
    """
    reader_id = assignment.reader_id
    sizes = {"world_size": reader_id.world_size, "workers": reader_id.workers, "batch_size": assignment.batch_size}
    return sizes | {"mixing": list(assignment.interleaving), "demand": list(assignment.demand)}


def with_remaining(assignment: Assignment, layouts: list[dict[str, Any]]) -> Assignment:
    """Return the assignment that reads only what the epoch's earlier `layouts`, oldest first, have left."""
    return replace(assignment, remaining=_remaining_after(assignment, layouts))


def shortened(assignment: Assignment, layouts: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Replace all layouts but the last by a summary, if none of the records that they left still remains.

    This keeps the state of an endless dataset from growing with each change of layout.
    """
    remaining = _remaining_after(assignment, layouts)
    if not isinstance(remaining, RemainingRecords) or not remaining.earlier or not remaining.is_past_earlier_layouts:
        return layouts
    return [{"paid": [remaining.earlier.size, remaining.earlier.next_pass, remaining.earlier.changes]}, layouts[-1]]


def _remaining_after(assignment: Assignment, layouts: list[dict[str, Any]]) -> Remaining | None:
    """Go through the layouts in order. The readers of each divided what the one before had left."""
    remaining: Remaining | None = None
    for layout in layouts:
        if "paid" in layout:
            remaining = Delivered(*layout["paid"])
            continue
        old = replace(
            assignment,
            reader_id=ReaderId(world_size=layout["world_size"], workers=layout["workers"]),
            interleaving=Interleaving(*layout["mixing"]),
            batch_size=layout["batch_size"],
            demand=Demand(*layout["demand"]),
            remaining=remaining,
        )
        ranks = [
            replace(old, epoch=old.epoch._replace(iteration=iteration), already_read=already_read, preceding=preceding)
            for iteration, already_read, preceding in layout["starts"]
        ]
        remaining = RemainingRecords(ranks, [BufferState(*fields) for fields in layout["drawn"]])
    return remaining


class Delivered(NamedTuple):
    """Stands for remaining records that have all been delivered since. Later readers' inputs still depend on it."""

    size: int  # how many records the list has
    next_pass: int  # the pass with which an endless dataset goes on after the list
    changes: int  # how often the layout has changed in this epoch

    def runs(self, first: int, last: int) -> Iterator[Array]:
        assert first >= last
        return iter(())


class RemainingRecords:
    """The list of records that the readers of one layout have left. `Delivered` explains its attributes.

    `ranks` has an assignment for each old rank, and `states` a state for each old reader. If all ranks were equally
    far along, the entries of one rank serve for all.
    """

    def __init__(self, ranks: Sequence[Assignment], states: Sequence[BufferState]) -> None:
        _, world_size, _, workers = ranks[0].reader_id
        self._readers: list[_OldReader] = []
        for rank, worker in itertools.product(range(world_size), range(workers)):
            reader_id = ReaderId(rank, world_size, worker, workers)
            state = states[reader_id.reader % len(states)]
            assignment = replace(ranks[rank % len(ranks)], reader_id=reader_id, attempt=state.attempt)
            self._readers.append(_OldReader(assignment, state))
        self.earlier: Remaining | None = ranks[0].remaining  # what the layout before had left to this one
        self.changes: int = self.earlier.changes + 1 if self.earlier else 1
        # For an endless dataset, the list goes up to the end of the last pass that any reader has begun.
        is_endless = ranks[0].is_endless(ASSIGNED)
        self.next_pass: int = max(reader.passes_begun() for reader in self._readers) if is_endless else 0
        self._edges = [0, *itertools.accumulate(reader.size(self.next_pass) for reader in self._readers)]
        self.size: int = self._edges[-1]

    @property
    def is_past_earlier_layouts(self) -> bool:
        """Whether no record of the list comes from `earlier`, which a stored state then need not describe."""
        return all(
            state.held_steps().min(initial=state.steps)
            >= assignment.share_of_remaining.real + _LONGEST_STAY * assignment.slots(ASSIGNED)
            for assignment, state in self._readers
        )

    def runs(self, first: int, last: int) -> Iterator[Array]:
        """Yield tables of runs for places `first` to `last` of the list."""
        while first < last:
            reader = bisect.bisect_right(self._edges, first) - 1
            stop = min(last, self._edges[reader + 1])
            yield from _first_records(self._readers[reader].runs(first - self._edges[reader]), stop - first)
            first = stop


class _OldReader(NamedTuple):
    """A reader of an earlier layout, and how far it had come."""

    assignment: Assignment
    state: BufferState

    def passes_begun(self) -> int:
        """Count the passes of an endless dataset from which a record has entered the reader's buffer."""
        assignment, steps = self.assignment, self.state.steps
        arrived = steps + assignment.slots(ASSIGNED) if steps else 0
        start, size = next(assignment.passes(ASSIGNED, max(steps - 1, 0)))
        if size is not None:
            arrived = min(arrived, start + size)  # nothing arrives while the buffer drains
        place = assignment.endless_start + max(arrived - assignment.share_of_remaining.real, 0)
        at_least = assignment.remaining.next_pass if assignment.remaining else 0
        if not place or not assignment.records:
            return at_least
        return max(endless_pass(assignment.reader_id_in(ASSIGNED), assignment.records, place - 1) + 1, at_least)

    def size(self, next_pass: int) -> int:
        """Count the reader's remaining records. Those of an endless dataset end before `next_pass`."""
        assignment, state = self
        if assignment.share:
            end = assignment.share.real
        else:
            through = endless_before(assignment.reader_id_in(ASSIGNED), assignment.records or 0, next_pass)
            end = assignment.share_of_remaining.real + through - assignment.endless_start
        return max(end - state.steps, 0) + int(np.count_nonzero(state.held_steps() < end))

    def runs(self, skip: int) -> Iterator[Array]:
        """Yield tables of runs for the reader's remaining records, less the first `skip`."""
        undelivered, first_unread = self._undelivered_inputs()
        if skip < len(undelivered):
            tables = self.assignment.runs(ASSIGNED, int(undelivered[skip]))
            yield from _records_at(tables, undelivered[skip:] - undelivered[skip])
        yield from self.assignment.runs(ASSIGNED, first_unread + max(skip - len(undelivered), 0))

    def _undelivered_inputs(self) -> tuple[Array, int]:
        """Return the inputs that rest in the buffer or in later stages, and the first input that was never read."""
        assignment, steps, held = self.assignment, self.state.steps, self.state.held_steps()
        picks = Picks(assignment.buffer_key(ASSIGNED), assignment.slots(ASSIGNED))
        found, first_unread = [np.empty(0, np.int64)], 0
        for start, size in assignment.passes(ASSIGNED, int(held.min(initial=max(steps - 1, 0)))):
            if start >= steps:
                break
            inputs, arrived = picks.after(start).remaining(steps - start, size, held[held >= start] - start)
            found.append(start + inputs)
            first_unread = start + arrived
        return np.concatenate(found), first_unread


def _records_at(tables: Iterator[Array], places: Array) -> Iterator[Array]:
    """Yield a run of one record for each of the sorted `places`, which count records along the tables' runs."""
    for table in tables:
        ends = np.cumsum(table[:, RUN_STOP] - table[:, RUN_START])
        inside = places[places < ends[-1]]
        if len(inside):
            yield single_records(table, ends, inside)
        places = places[len(inside) :] - ends[-1]
        if not len(places):
            return


def _first_records(tables: Iterator[Array], count: int) -> Iterator[Array]:
    for table in tables:
        ends = np.cumsum(table[:, RUN_STOP] - table[:, RUN_START])
        if ends[-1] >= count:
            last = int(np.searchsorted(ends, count))
            table[last, RUN_STOP] -= ends[last] - count
            yield table[: last + 1]
            return
        count -= int(ends[-1])
        yield table
