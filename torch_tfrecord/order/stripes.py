"""Dealing shards whose records are not counted."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from torch_tfrecord.order.hashing import derive, hashes, permutation
from torch_tfrecord.order.mixing import Mixing
from torch_tfrecord.order.rotation import golden_step
from torch_tfrecord.order.shares import Seat

NO_STOP = 2**62


class Stripe(NamedTuple):
    """The records of a shard whose numbers leave `phase` when divided by `step`, from `start` to `stop`.

    With a `start`, the records before it follow after the pass's other stripes.
    """

    shard: int
    phase: int
    step: int
    start: int = 0
    stop: int = NO_STOP
    run: int = 0  # records that it gives in one turn, if not the usual number


def stripes(shards: int, seat: Seat, deal_key: int | None, order_key: int, rolls: tuple[int, int]) -> list[Stripe]:
    """A reader's part of one pass: whole shards, or a stripe of one.

    `rolls` moves the shards on before they are dealt to the ranks, and a rank's before they are dealt to its workers.
    """
    order = np.arange(shards) if deal_key is None else permutation(deal_key, shards)
    phase, step = 0, 1
    for place, places, roll in (seat.rank, seat.world_size, rolls[0]), (seat.worker, seat.workers, rolls[1]):
        if roll and len(order) % places:
            order = np.roll(order, derive(roll, places) % len(order))
        if len(order) >= places:
            order = order[place::places]
        else:
            turn, shard = divmod(place, len(order))
            phase, step = phase + step * turn, step * len(range(shard, places, len(order)))
            order = order[shard : shard + 1]
    order = np.sort(order) if deal_key is None else order[np.argsort(hashes(order_key, order))]
    return [Stripe(shard, phase, step) for shard in order.tolist()]


def rotated(
    dealt: list[Stripe], step: int, mixing: Mixing, sizes: Sequence[int], count: Callable[[int], int]
) -> list[Stripe]:
    """The same records, from the place of a golden `step` on. Only the shards that are open first are counted."""
    edges = [0, *itertools.accumulate(sizes[stripe.shard] for stripe in dealt)]
    if not edges[-1]:
        return dealt
    if mixing.lanes == 1:
        byte = golden_step(step, edges[-1])
        at = bisect.bisect_right(edges, byte) - 1
        start = (byte - edges[at]) * count(dealt[at].shard) // sizes[dealt[at].shard]
        return [dealt[at]._replace(start=start), *dealt[at + 1 :], *dealt[:at]]
    # With turns in proportion to their sizes, large and small shards are open for equally long.
    dealt = [one._replace(run=max(round(mixing.run * sizes[one.shard] * len(dealt) / edges[-1]), 1)) for one in dealt]
    first = [stripe._replace(start=golden_step(step, count(stripe.shard))) for stripe in dealt[: mixing.lanes]]
    return first + dealt[mixing.lanes :]
