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
from torch_tfrecord.order.assignment import OWN, Deal, Debt
from torch_tfrecord.order.plan import ENDS_LANE, START, STOP, Mixing
from torch_tfrecord.order.shares import Seat, endless_before, endless_pass
from torch_tfrecord.order.shuffle import Picks
from torch_tfrecord.order.starts import Demand

_LONGEST_STAY = 60  # times its size, that a record rests in a buffer: longer has a chance of 1 in 10^26


class Drawn(NamedTuple):
    """How many records have left a reader's buffer, and which of those later stages still hold."""

    steps: int = 0
    held: str = ""  # a bit for each step back from the last, deflated
    attempt: int = 0  # as in its `Deal`

    def holding(self, steps: Array) -> Drawn:
        steps = steps[steps < self.steps]
        if not len(steps):
            return self
        bits = np.zeros(self.steps - steps.min(), bool)
        bits[self.steps - 1 - steps] = True
        return self._replace(held=base64.b64encode(zlib.compress(np.packbits(bits).tobytes(), 1)).decode())

    def held_steps(self) -> Array:
        packed = zlib.decompress(base64.b64decode(self.held)) if self.held else b""
        return self.steps - 1 - np.flatnonzero(np.unpackbits(np.frombuffer(packed, np.uint8)))


class Paid(NamedTuple):
    """A debt whose records have all been delivered. Its figures still place the readers that came after it."""

    size: int
    next_pass: int
    changes: int

    def runs(self, first: int, last: int) -> Iterator[Array]:
        assert first >= last
        return iter(())


class Owed:
    """`deals` has that of a reader of each old rank, and `drawn` an entry for each reader. One rank's serve for
    all that were in step."""

    def __init__(self, deals: Sequence[Deal], drawn: Sequence[Drawn]) -> None:
        deal = deals[0]
        _, world_size, _, workers = deal.seat
        seats = (Seat(rank, world_size, worker, workers) for rank in range(world_size) for worker in range(workers))
        places = ((seat, drawn[seat.reader % len(drawn)]) for seat in seats)
        self._readers = [
            (replace(deals[seat.rank % len(deals)], seat=seat, attempt=own.attempt), own) for seat, own in places
        ]
        self.earlier = deal.debt
        self.changes: int = deal.debt.changes + 1 if deal.debt else 1
        # Endless readers owe up to the end of the last pass that any of them has begun.
        self.next_pass = max(itertools.starmap(_passes_begun, self._readers)) if deal.is_endless(OWN) else 0
        self._edges = [0, *itertools.accumulate(itertools.starmap(self._count, self._readers))]
        self.size = self._edges[-1]

    @property
    def settles_earlier_debt(self) -> bool:
        """Whether none of these records comes from the debt before, so that a state need no longer describe it."""
        return all(
            drawn.held_steps().min(initial=drawn.steps) >= deal.inherited.real + _LONGEST_STAY * deal.slots(OWN)
            for deal, drawn in self._readers
        )

    def _end(self, deal: Deal) -> int:
        if deal.share:
            return deal.share.real
        through = endless_before(deal.seat_in(OWN), deal.records or 0, self.next_pass)
        return deal.inherited.real + through - deal.endless_start

    def _count(self, deal: Deal, drawn: Drawn) -> int:
        end = self._end(deal)
        return max(end - drawn.steps, 0) + int(np.count_nonzero(drawn.held_steps() < end))

    def runs(self, first: int, last: int) -> Iterator[Array]:
        """Tables of the runs of places `first` to `last` of the list."""
        while first < last:
            reader = bisect.bisect_right(self._edges, first) - 1
            stop = min(last, self._edges[reader + 1])
            yield from _first(_owed_by(*self._readers[reader], first - self._edges[reader]), stop - first)
            first = stop


def layout_of(deal: Deal) -> dict[str, Any]:
    """As plain data, what deals have in common on one layout and not on another.

    When it ends, "starts" is added, with each rank's lap, head start and preceding items, and "drawn".
    """
    seat = deal.seat
    sizes = {"world_size": seat.world_size, "workers": seat.workers, "batch_size": deal.batch_size}
    return sizes | {"mixing": list(deal.mixing), "demand": list(deal.demand)}


def _debt_after(deal: Deal, layouts: list[dict[str, Any]]) -> Debt | None:
    debt: Debt | None = None
    for layout in layouts:
        if "paid" in layout:
            debt = Paid(*layout["paid"])
            continue
        seat = Seat(world_size=layout["world_size"], workers=layout["workers"])
        old = replace(deal, seat=seat, mixing=Mixing(*layout["mixing"]), batch_size=layout["batch_size"], debt=debt)
        old = replace(old, demand=Demand(*layout["demand"]))
        deals = [
            replace(old, epoch=old.epoch._replace(lap=lap), head_start=head_start, preceding=preceding)
            for lap, head_start, preceding in layout["starts"]
        ]
        debt = Owed(deals, [Drawn(*drawn) for drawn in layout["drawn"]])
    return debt


def with_debt(deal: Deal, layouts: list[dict[str, Any]]) -> Deal:
    return replace(deal, debt=_debt_after(deal, layouts))


def shortened(deal: Deal, layouts: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Leave out all layouts but the last if nothing is owed from them, so an endless stream's state does not grow."""
    debt = _debt_after(deal, layouts)
    if not isinstance(debt, Owed) or not debt.earlier or not debt.settles_earlier_debt:
        return layouts
    return [{"paid": [debt.earlier.size, debt.earlier.next_pass, debt.earlier.changes]}, layouts[-1]]


def _passes_begun(deal: Deal, drawn: Drawn) -> int:
    read = drawn.steps + deal.slots(OWN) if drawn.steps else 0
    start, size = next(deal.passes(OWN, max(drawn.steps - 1, 0)))
    place = deal.endless_start + max((read if size is None else min(read, start + size)) - deal.inherited.real, 0)
    at_least = deal.debt.next_pass if deal.debt else 0
    if not place or not deal.records:
        return at_least
    return max(endless_pass(deal.seat_in(OWN), deal.records, place - 1) + 1, at_least)


def _scattered(deal: Deal, drawn: Drawn) -> tuple[Array, int]:
    """The inputs that rest in the buffer or in later stages, and the input from which on all are owed."""
    picks, held = Picks(deal.buffer_key(OWN), deal.slots(OWN)), drawn.held_steps()
    found, rest = [np.empty(0, np.int64)], 0
    for start, size in deal.passes(OWN, int(held.min(initial=max(drawn.steps - 1, 0)))):
        if start >= drawn.steps:
            break
        inputs, after = picks.after(start).owed(drawn.steps - start, size, held[held >= start] - start)
        found.append(inputs + start)
        rest = after + start
    return np.concatenate(found), rest


def _owed_by(deal: Deal, drawn: Drawn, skip: int) -> Iterator[Array]:
    scattered, rest = _scattered(deal, drawn)
    if skip < len(scattered):
        yield from _chosen(deal.runs(OWN, int(scattered[skip])), scattered[skip:] - scattered[skip])
    yield from deal.runs(OWN, rest + max(skip - len(scattered), 0))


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
