"""What an epoch still owes when its layout changes.

Each old reader owes the records that rested in its buffer or in later stages, and the rest of its input. End to
end they are one list, which the new readers divide. Its length takes only counting, and a new reader works out
just its own stretch, from the one or two old readers that it covers.
"""

from __future__ import annotations

import base64
import bisect
import itertools
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from torch_tfrecord.dtypes import Array
from torch_tfrecord.order.assignment import ASSIGNED, Assignment, Remaining
from torch_tfrecord.order.plan import ENDS_LANE, START, STOP, Interleaving
from torch_tfrecord.order.shares import ReaderId, endless_before, endless_pass
from torch_tfrecord.order.shuffle import Picks
from torch_tfrecord.order.starts import Demand

_LONGEST_STAY = 60  # times its size, that a record rests in a buffer: longer has a chance of 1 in 10^26


class BufferState(NamedTuple):
    """How many records have left a reader's buffer, and which of those later stages still hold."""

    steps: int = 0
    held: str = ""  # a bit for each step back from the last, deflated
    attempt: int = 0  # as in its `Assignment`

    def holding(self, steps: Array) -> BufferState:
        steps = steps[steps < self.steps]
        if not len(steps):
            return self
        bits = np.zeros(self.steps - steps.min(), bool)
        bits[self.steps - 1 - steps] = True
        return self._replace(held=base64.b64encode(zlib.compress(np.packbits(bits).tobytes(), 1)).decode())

    def held_steps(self) -> Array:
        packed = zlib.decompress(base64.b64decode(self.held)) if self.held else b""
        return self.steps - 1 - np.flatnonzero(np.unpackbits(np.frombuffer(packed, np.uint8)))


class Delivered(NamedTuple):
    """A debt whose records have all been delivered. Its figures still place the readers that came after it."""

    size: int
    next_pass: int
    changes: int

    def runs(self, first: int, last: int) -> Iterator[Array]:
        assert first >= last
        return iter(())


class RemainingRecords:
    """`assignments` has that of a reader of each old rank, and `buffer_state` an entry for each reader. One rank's
    serve for all that were in step."""

    def __init__(self, assignments: Sequence[Assignment], buffer_state: Sequence[BufferState]) -> None:
        assignment = assignments[0]
        _, world_size, _, workers = assignment.reader_id
        reader_ids = (
            ReaderId(rank, world_size, worker, workers) for rank in range(world_size) for worker in range(workers)
        )
        places = ((reader_id, buffer_state[reader_id.reader % len(buffer_state)]) for reader_id in reader_ids)
        self._readers = [
            (replace(assignments[reader_id.rank % len(assignments)], reader_id=reader_id, attempt=own.attempt), own)
            for reader_id, own in places
        ]
        self.earlier = assignment.remaining
        self.changes: int = assignment.remaining.changes + 1 if assignment.remaining else 1
        # Endless readers owe up to the end of the last pass that any of them has begun.
        self.next_pass = max(itertools.starmap(_passes_begun, self._readers)) if assignment.is_endless(ASSIGNED) else 0
        self._edges = [0, *itertools.accumulate(itertools.starmap(self._count, self._readers))]
        self.size = self._edges[-1]

    @property
    def is_past_earlier_layouts(self) -> bool:
        """Whether none of these records comes from the debt before, so that a state need no longer describe it."""
        return all(
            buffer_state.held_steps().min(initial=buffer_state.steps)
            >= assignment.inherited.real + _LONGEST_STAY * assignment.slots(ASSIGNED)
            for assignment, buffer_state in self._readers
        )

    def _end(self, assignment: Assignment) -> int:
        if assignment.share:
            return assignment.share.real
        through = endless_before(assignment.reader_id_in(ASSIGNED), assignment.records or 0, self.next_pass)
        return assignment.inherited.real + through - assignment.endless_start

    def _count(self, assignment: Assignment, buffer_state: BufferState) -> int:
        end = self._end(assignment)
        return max(end - buffer_state.steps, 0) + int(np.count_nonzero(buffer_state.held_steps() < end))

    def runs(self, first: int, last: int) -> Iterator[Array]:
        """Tables of the runs of places `first` to `last` of the list."""
        while first < last:
            reader = bisect.bisect_right(self._edges, first) - 1
            stop = min(last, self._edges[reader + 1])
            yield from _first(_owed_by(*self._readers[reader], first - self._edges[reader]), stop - first)
            first = stop


def layout_of(assignment: Assignment) -> dict[str, Any]:
    """As plain data, what deals have in common on one layout and not on another.

    When it ends, "starts" is added, with each rank's lap, head start and preceding items, and "drawn".
    """
    reader_id = assignment.reader_id
    sizes = {"world_size": reader_id.world_size, "workers": reader_id.workers, "batch_size": assignment.batch_size}
    return sizes | {"mixing": list(assignment.interleaving), "demand": list(assignment.demand)}


def _remaining_after(assignment: Assignment, layouts: list[dict[str, Any]]) -> Remaining | None:
    remaining: Remaining | None = None
    for layout in layouts:
        if "paid" in layout:
            remaining = Delivered(*layout["paid"])
            continue
        reader_id = ReaderId(world_size=layout["world_size"], workers=layout["workers"])
        old = replace(
            assignment,
            reader_id=reader_id,
            interleaving=Interleaving(*layout["mixing"]),
            batch_size=layout["batch_size"],
            remaining=remaining,
        )
        old = replace(old, demand=Demand(*layout["demand"]))
        assignments = [
            replace(old, epoch=old.epoch._replace(iteration=iteration), head_start=head_start, preceding=preceding)
            for iteration, head_start, preceding in layout["starts"]
        ]
        remaining = RemainingRecords(assignments, [BufferState(*buffer_state) for buffer_state in layout["drawn"]])
    return remaining


def with_remaining(assignment: Assignment, layouts: list[dict[str, Any]]) -> Assignment:
    return replace(assignment, remaining=_remaining_after(assignment, layouts))


def shortened(assignment: Assignment, layouts: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Leave out all layouts but the last if nothing is owed from them, so an endless stream's state does not grow."""
    remaining = _remaining_after(assignment, layouts)
    if not isinstance(remaining, RemainingRecords) or not remaining.earlier or not remaining.is_past_earlier_layouts:
        return layouts
    return [{"paid": [remaining.earlier.size, remaining.earlier.next_pass, remaining.earlier.changes]}, layouts[-1]]


def _passes_begun(assignment: Assignment, buffer_state: BufferState) -> int:
    read = buffer_state.steps + assignment.slots(ASSIGNED) if buffer_state.steps else 0
    start, size = next(assignment.passes(ASSIGNED, max(buffer_state.steps - 1, 0)))
    place = assignment.endless_start + max(
        (read if size is None else min(read, start + size)) - assignment.inherited.real, 0
    )
    at_least = assignment.remaining.next_pass if assignment.remaining else 0
    if not place or not assignment.records:
        return at_least
    return max(endless_pass(assignment.reader_id_in(ASSIGNED), assignment.records, place - 1) + 1, at_least)


def _scattered(assignment: Assignment, buffer_state: BufferState) -> tuple[Array, int]:
    """The inputs that rest in the buffer or in later stages, and the input from which on all are owed."""
    picks, held = Picks(assignment.buffer_key(ASSIGNED), assignment.slots(ASSIGNED)), buffer_state.held_steps()
    found, rest = [np.empty(0, np.int64)], 0
    for start, size in assignment.passes(ASSIGNED, int(held.min(initial=max(buffer_state.steps - 1, 0)))):
        if start >= buffer_state.steps:
            break
        inputs, after = picks.after(start).owed(buffer_state.steps - start, size, held[held >= start] - start)
        found.append(inputs + start)
        rest = after + start
    return np.concatenate(found), rest


def _owed_by(assignment: Assignment, buffer_state: BufferState, skip: int) -> Iterator[Array]:
    scattered, rest = _scattered(assignment, buffer_state)
    if skip < len(scattered):
        yield from _chosen(assignment.runs(ASSIGNED, int(scattered[skip])), scattered[skip:] - scattered[skip])
    yield from assignment.runs(ASSIGNED, rest + max(skip - len(scattered), 0))


def _chosen(tables: Iterator[Array], places: Array) -> Iterator[Array]:
    """A run of one record for each of some sorted places."""
    for table in tables:
        ends = np.cumsum(table[:, STOP] - table[:, START])
        inside = places[places < ends[-1]]
        rows = np.searchsorted(ends, inside, "right")
        runs, after = table[rows], ends[rows] - inside - 1
        runs[:, STOP] -= after
        runs[:, START] = runs[:, STOP] - 1
        runs[:, ENDS_LANE] &= after == 0
        if len(runs):
            yield runs
        places = places[len(inside) :] - ends[-1]
        if not len(places):
            return


def _first(tables: Iterator[Array], count: int) -> Iterator[Array]:
    """The runs of the first `count` records."""
    for table in tables:
        ends = np.cumsum(table[:, STOP] - table[:, START])
        if ends[-1] >= count:
            last = int(np.searchsorted(ends, count))
            table[last, STOP] -= ends[last] - count
            yield table[: last + 1]
            return
        count -= int(ends[-1])
        yield table
