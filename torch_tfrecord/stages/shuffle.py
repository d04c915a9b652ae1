"""Another shuffle buffer, over items.

Which items rest in it follows from its draws. So a state is the step, and the state of the stage before from a
time when none of them had arrived. Resuming replays from there, which is about m ln m items however late it is.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import require_int
from torch_tfrecord.order.hashing import derive
from torch_tfrecord.order.shuffle import Picks
from torch_tfrecord.stages import origins
from torch_tfrecord.stages.chunk import Chunk, Chunks, Position, Recutter, State
from torch_tfrecord.stages.job import Job
from torch_tfrecord.stages.stage import Stage, Upstream, spelled
from torch_tfrecord.tensors.sample import opened

_TURNS = 64  # in which a buffer's worth of items passes. Each turn copies the origins of all that rest.
_FEWEST_AT_ONCE = 16


@dataclass(frozen=True, repr=False)
class Shuffle(Stage):
    slots: int

    name = "shuffle"

    def __post_init__(self) -> None:
        require_int("min_after_dequeue", self.slots, 0)

    def __repr__(self) -> str:
        return spelled(self.name, self.slots)

    @property
    def reorders(self) -> bool:
        return True

    def setting(self) -> dict[str, Any]:
        return {"shuffle": int(self.slots)}

    def open(self, job: Job, upstream: Upstream, state: State) -> Chunks:
        delivered, first, inner = (state["step"], state["first"], state["upstream"]) if state else (0, 0, None)
        # The rank plays no part, so ranks in step hold the same places of their inputs.
        picks = Picks(derive(job.key, job.seat.worker, job.phase), self.slots)
        arriving = Recutter(_unshared(upstream(job, inner)))
        for step, chunk in _Buffer(self.slots, picks, first, inner).chunks(arriving):
            if step + chunk.size > delivered:
                yield chunk.cut(max(delivered - step, 0), chunk.size)


def _unshared(chunks: Chunks) -> Chunks:
    """A sample that is still a row of some columns would keep them all alive while it rests."""
    for chunk in chunks:
        for part in chunk.slices():
            yield part._replace(items=list(map(opened, part.as_list())))


class _Buffer:
    """Starts at input `first`. The slots of earlier inputs hold None, which leaves before the step to resume at."""

    def __init__(self, slots: int, picks: Picks, first: int, state: State) -> None:
        self._slots, self._picks, self._arrived = slots, picks, first
        self._at_once = min(max(slots // _TURNS, _FEWEST_AT_ONCE), slots + 1)
        self._marks = deque([(first, state)])  # inputs from which a replay could start, with the states before them
        self._items: list[Any] = [None] * min(first, slots)
        self._origins = origins.widened(np.zeros((len(self._items), origins.TAGS), np.int64), origins.TAGS + 1)
        self._arrivals = np.full(len(self._items), first)

    def chunks(self, arriving: Recutter) -> Iterator[tuple[int, Chunk]]:
        """Each chunk, with the step at which it starts."""
        end = self._fill(arriving.take(self._slots - len(self._items)))
        while chunk := arriving.take(self._at_once):
            end = chunk.position(chunk.size)
            yield self._arrived - self._slots, self._exchange(chunk, end)
        if end:
            yield from self._drain(end)

    def _fill(self, chunk: Chunk | None) -> Position | None:
        if not chunk:
            return None
        self._items += chunk.as_list()
        self._origins = origins.join([self._origins, chunk.origins])
        self._arrivals = np.append(self._arrivals, np.full(chunk.size, self._arrived))
        self._arrived += chunk.size
        return chunk.position(chunk.size)

    def _exchange(self, chunk: Chunk, end: Position) -> Chunk:
        step, mark = self._arrived - self._slots, self._oldest_mark()
        self._marks.append((self._arrived, chunk.position(0).state))
        # Places from `slots` on are those of the arriving items.
        table, items = origins.join([self._origins, chunk.origins]), self._items
        items += chunk.as_list()
        places: dict[int, int] = {}
        leaving = []
        for place, pick in enumerate(self._picks.at(step, chunk.size).tolist(), self._slots):
            if pick < self._slots:
                place, places[pick] = places.get(pick, pick), place
            leaving.append(place)
        made, left = [items[place] for place in leaving], table[leaving]
        for slot, place in places.items():
            items[slot] = items[place]
        del items[self._slots :]
        table[list(places)], self._arrivals[list(places)] = table[list(places.values())], self._arrived
        self._origins, self._arrived = table[: self._slots], self._arrived + chunk.size
        position = partial(_after, mark, step, end, self._origins, left)
        return Chunk(made, left, position, chunk.sweeps)

    def _drain(self, end: Position) -> Iterator[tuple[int, Chunk]]:
        order, mark = self._picks.drain(len(self._items)), self._oldest_mark()
        table, step = self._origins[order], self._arrived - len(order)
        for start in range(0, len(order), self._at_once):
            stop = start + self._at_once
            made = [self._items[slot] for slot in order[start:stop].tolist()]
            position = partial(_after, mark, step + start, end, table[stop:], table[start:stop])
            yield step + start, Chunk(made, table[start:stop], position)

    def _oldest_mark(self) -> tuple[int, State]:
        oldest = self._arrivals.min(initial=self._arrived)
        while len(self._marks) > 1 and self._marks[1][0] <= oldest:
            self._marks.popleft()
        return self._marks[0]


def _after(mark: tuple[int, State], step: int, end: Position, resting: Array, leaving: Array, count: int) -> Position:
    return end.holding({"step": step + count, "first": mark[0], "upstream": mark[1]}, resting, leaving[count:])
