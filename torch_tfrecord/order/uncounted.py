"""Divides shards among the readers, for a dataset whose records are not counted.

Without counts there are no blocks to permute, so readers get whole shards where they can. `reading/buffer.py`
lets the shards take turns, and finds out where each ends by reading it.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from torch_tfrecord.dtypes import Array
from torch_tfrecord.order.hashing import golden_step, hashes, permutation
from torch_tfrecord.order.plan import Interleaving
from torch_tfrecord.order.shares import ReaderId

NO_STOP = 2**62
_SLACK = 8  # each end of a reader's bytes may be off by an eighth of them, if that saves cutting a shard


class ShardPart(NamedTuple):
    """The records from `start` to `stop` of a shard whose numbers leave `residue` when divided by `step`.

    `ShardPart(5, 0, 1)` is all of shard 5, and `ShardPart(5, 1, 3)` is its records 1, 4, 7 and so on.
    """

    shard: int
    residue: int
    step: int
    start: int = 0
    stop: int = NO_STOP
    shift: int = 0  # so many records at its start are put off until the pass's other parts have begun
    run: int = 0  # records that it gives in one turn, or 0 for the usual number


class Shards(NamedTuple):
    """What can be known about uncounted shards."""

    sizes: Sequence[int]  # in bytes
    count: Callable[[int], int]  # counts one shard by reading it through, so it is called for few

    def order(self, assignment_key: int | None) -> Array:
        return np.arange(len(self.sizes)) if assignment_key is None else permutation(assignment_key, len(self.sizes))

    def records(self, part: ShardPart) -> int:
        """Count the records between a part's start and stop."""
        return max(min(part.stop, self.count(part.shard)) - part.start, 0)

    def size(self, part: ShardPart) -> int:
        """Estimate how many bytes those records take."""
        if (part.start, part.stop) == (0, NO_STOP):
            return self.sizes[part.shard]
        return self.sizes[part.shard] * self.records(part) // max(self.count(part.shard), 1)


def by_number(shards: Shards, reader_id: ReaderId, assignment_key: int | None) -> list[ShardPart]:
    """Return a reader's part of one pass, such that all get about equally many shards. Nothing is counted.

    The shards are divided among the ranks, and then a rank's among its workers. If they are too few, several readers
    share one: with two shards and three ranks, ranks 0 and 2 take the even and the odd records of the first.
    """
    order, residue, step = shards.order(assignment_key), 0, 1
    for place, places in ((reader_id.rank, reader_id.world_size), (reader_id.worker, reader_id.workers)):
        if len(order) >= places:
            order = order[place::places]
        else:
            turn, shard = divmod(place, len(order))
            sharers = len(range(shard, places, len(order)))
            residue, step = residue + step * turn, step * sharers
            order = order[shard : shard + 1]
    return [ShardPart(shard, residue, step) for shard in order.tolist()]


def by_size(shards: Shards, reader_id: ReaderId, assignment_key: int | None) -> list[ShardPart]:
    """Return a reader's part of one pass, such that all get about equally many bytes.

    Where all readers stop after equally many items, this keeps the records of small shards from coming more often.
    A shard that two readers share is counted, in order to cut it.
    """
    order = shards.order(assignment_key).tolist()
    edges = [0, *itertools.accumulate(shards.sizes[shard] for shard in order)]

    def cut(reader: int) -> tuple[int, int]:
        """Return where a reader's part starts: a place in `order`, and a record of that shard."""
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
        ShardPart(order[at], 0, 1, start if at == first else 0, stop if at == last else NO_STOP)
        for at in range(first, last + bool(stop))
    ]


def shuffled(parts: list[ShardPart], key: int) -> list[ShardPart]:
    return [parts[at] for at in np.argsort(hashes(key, np.array([part.shard for part in parts]))).tolist()]


def rotated(parts: list[ShardPart], step: int, interleaving: Interleaving, shards: Shards) -> list[ShardPart]:
    """Return the same records, starting from the place that `golden_step` gives for `step`: see `assignment.py`.

    To find that place, only the shards that are open first have to be counted.
    """
    sizes = list(map(shards.size, parts))
    edges = [0, *itertools.accumulate(sizes)]
    if not edges[-1]:
        return parts
    open_shards = interleaving.open_shards
    if open_shards == 1:
        byte = golden_step(step, edges[-1])
        at = bisect.bisect_right(edges, byte) - 1
        shift = (byte - edges[at]) * shards.records(parts[at]) // sizes[at]
        return [parts[at]._replace(shift=shift), *parts[at + 1 :], *parts[:at]]
    # With turns in proportion to their sizes, large and small shards are open for equally long.
    runs = (max(round(interleaving.run * size * len(parts) / edges[-1]), 1) for size in sizes)
    parts = [part._replace(run=run) for part, run in zip(parts, runs, strict=True)]
    first = [part._replace(shift=golden_step(step, shards.records(part))) for part in parts[:open_shards]]
    return first + parts[open_shards:]
