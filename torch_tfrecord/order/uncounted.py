"""Dealing shards whose records are not counted."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from torch_tfrecord.dtypes import Array
from torch_tfrecord.order.hashing import hashes, permutation
from torch_tfrecord.order.plan import Interleaving
from torch_tfrecord.order.shares import ReaderId
from torch_tfrecord.order.starts import golden_step

NO_STOP = 2**62
_SLACK = 8  # a reader's share may be off by this part of it at each end, if that saves cutting a shard


class Stripe(NamedTuple):
    """The records of a shard whose numbers leave `phase` when divided by `step`, from `start` to `stop`."""

    shard: int
    phase: int
    step: int
    start: int = 0
    stop: int = NO_STOP
    shift: int = 0  # so many at its start are left until the pass's other stripes have begun
    run: int = 0  # records that it gives in one turn, if not the usual number


class Shards(NamedTuple):
    sizes: Sequence[int]  # in bytes
    count: Callable[[int], int]  # reads a shard to count it

    def order(self, assignment_key: int | None) -> Array:
        return np.arange(len(self.sizes)) if assignment_key is None else permutation(assignment_key, len(self.sizes))

    def records(self, stripe: Stripe) -> int:
        return max(min(stripe.stop, self.count(stripe.shard)) - stripe.start, 0)

    def size(self, stripe: Stripe) -> int:
        """About how many bytes its records take."""
        if (stripe.start, stripe.stop) == (0, NO_STOP):
            return self.sizes[stripe.shard]
        return self.sizes[stripe.shard] * self.records(stripe) // max(self.count(stripe.shard), 1)


def by_number(shards: Shards, reader_id: ReaderId, assignment_key: int | None) -> list[Stripe]:
    """A reader's part of one pass: about equally many shards for each, or a stripe of one. Nothing is counted."""
    order, phase, step = shards.order(assignment_key), 0, 1
    for place, places in ((reader_id.rank, reader_id.world_size), (reader_id.worker, reader_id.workers)):
        if len(order) >= places:
            order = order[place::places]
        else:
            turn, shard = divmod(place, len(order))
            phase, step = phase + step * turn, step * len(range(shard, places, len(order)))
            order = order[shard : shard + 1]
    return [Stripe(shard, phase, step) for shard in order.tolist()]


def by_size(shards: Shards, reader_id: ReaderId, assignment_key: int | None) -> list[Stripe]:
    """The same, with about equally many bytes for each. A shard that two readers share is counted, to cut it.

    Where all readers stop after equally many items, this keeps the records of small shards from coming more often.
    """
    order = shards.order(assignment_key).tolist()
    edges = [0, *itertools.accumulate(shards.sizes[shard] for shard in order)]

    def cut(reader: int) -> tuple[int, int]:
        """Where a reader's part starts: a place in `order`, and a record of that shard."""
        if reader in (0, reader_id.readers) or not edges[-1]:
            return len(order) * reader // reader_id.readers, 0
        byte = edges[-1] * reader // reader_id.readers
        at = bisect.bisect_right(edges, byte) - 1
        nearest = min(at, at + 1, key=lambda place: abs(edges[place] - byte))
        if abs(edges[nearest] - byte) * _SLACK * reader_id.readers <= edges[-1]:
            return nearest, 0
        return at, (byte - edges[at]) * shards.count(order[at]) // shards.sizes[order[at]]

    (first, start), (last, stop) = cut(reader_id.reader), cut(reader_id.reader + 1)
    return [
        Stripe(order[at], 0, 1, start if at == first else 0, stop if at == last else NO_STOP)
        for at in range(first, last + bool(stop))
    ]


def shuffled(assigned: list[Stripe], key: int) -> list[Stripe]:
    return [assigned[at] for at in np.argsort(hashes(key, np.array([stripe.shard for stripe in assigned]))).tolist()]


def rotated(assigned: list[Stripe], step: int, interleaving: Interleaving, shards: Shards) -> list[Stripe]:
    """The same records, from the place of a golden `step` on. Only the shards that are open first are counted."""
    sizes = list(map(shards.size, assigned))
    edges = [0, *itertools.accumulate(sizes)]
    if not edges[-1]:
        return assigned
    if interleaving.lanes == 1:
        byte = golden_step(step, edges[-1])
        at = bisect.bisect_right(edges, byte) - 1
        shift = (byte - edges[at]) * shards.records(assigned[at]) // sizes[at]
        return [assigned[at]._replace(shift=shift), *assigned[at + 1 :], *assigned[:at]]
    # With turns in proportion to their sizes, large and small shards are open for equally long.
    runs = (max(round(interleaving.run * size * len(assigned) / edges[-1]), 1) for size in sizes)
    assigned = [stripe._replace(run=run) for stripe, run in zip(assigned, runs, strict=True)]
    first = [
        stripe._replace(shift=golden_step(step, shards.records(stripe))) for stripe in assigned[: interleaving.lanes]
    ]
    return first + assigned[interleaving.lanes :]
