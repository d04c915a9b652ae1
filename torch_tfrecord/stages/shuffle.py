"""Another shuffle buffer, over items.

Which items rest in it follows from its draws. So a state is the step, and the state of the stage before from a
time when none of them had arrived. Resuming replays from there, which is about m ln m items however late it is.

Where a reader's passes are kept apart, the buffer drains after each, and all this starts anew.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from torch_tfrecord.errors import require_int
from torch_tfrecord.order.hashing import derive
from torch_tfrecord.order.shuffle import Picks
from torch_tfrecord.stages import origins
from torch_tfrecord.stages import windows as replay
from torch_tfrecord.stages.base import Context, Stage, Upstream, spelled
from torch_tfrecord.stages.chunk import ChainState, Chunk, Chunks, PassByPass, Recutter, State
from torch_tfrecord.stages.origins import Held, Waiting
from torch_tfrecord.tensors.sample import opened

_TURNS = 64  # in which a buffer's worth of items passes. Each turn copies the origins of all that rest.
_FEWEST_AT_ONCE = 16


class _Place(NamedTuple):
    """The stage's state."""

    step: int = 0
    first: int = 0  # the input from which to replay
    upstream: State = None  # before that input
    drains: int = 0  # so far
    last_pass: int | None = None  # that enters before the next drain
    seen: list[int] | None = None  # how many inputs had arrived, and the checksum of those from `first` on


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

    def open(self, context: Context, upstream: Upstream, state: State) -> Chunks:
        place = _Place(**state or {})
        # The rank plays no part, so ranks in step hold the same places of their inputs.
        picks = Picks(derive(context.key, context.reader_id.worker, context.phase), self.slots)
        arriving = PassByPass(_unshared(upstream(context, place.upstream)))
        while arriving.begin_pass(place.last_pass):
            place = place._replace(upstream=arriving.rest().position(0).state, last_pass=arriving.last_pass)
            buffer, unchecked = _Buffer(self.slots, picks.after(place.drains), place), place.seen
            for step, chunk in buffer.chunks(arriving):
                if unchecked and (buffer.seen[0] >= unchecked[0] or step + chunk.size > place.step):
                    replay.require_same(unchecked, buffer.seen, self.label)
                    unchecked = None
                if step + chunk.size > place.step:
                    yield chunk.cut(max(place.step - step, 0), chunk.size)
            replay.require_same(unchecked, None, self.label)
            place = _Place(drains=place.drains + 1)
        replay.require_same(place.seen, None, self.label)


def _unshared(chunks: Chunks) -> Chunks:
    """A sample that is still a row of some columns would keep them all alive while it rests."""
    for chunk in chunks:
        for part in chunk.slices():
            yield part._replace(items=list(map(opened, part.as_list())))


class _Buffer:
    """Starts at input `first`. The slots of earlier inputs hold None, which leaves before the step to resume at."""

    def __init__(self, slots: int, picks: Picks, start: _Place) -> None:
        first = start.first
        self._slots, self._picks, self._start, self._arrived = slots, picks, start, first
        self._checksum, self._sweeps = 0, 0.0  # of all that have arrived
        self._at_once = min(max(slots // _TURNS, _FEWEST_AT_ONCE), slots + 1)
        # Inputs from which a replay could start, with the states and the checksums before them.
        self._marks = deque([(first, start.upstream, 0)])
        self._items: list[Any] = [None] * min(first, slots)
        self._origins = origins.widened(np.zeros((len(self._items), origins.TAGS), np.int64), origins.TAGS + 1)
        self._arrivals = np.full(len(self._items), first)

    @property
    def seen(self) -> list[int]:
        return [self._arrived, self._checksum]

    def chunks(self, arriving: Recutter) -> Iterator[tuple[int, Chunk]]:
        """Each chunk, with the step at which it starts."""
        end = self._fill(arriving.take(self._slots - len(self._items)))
        while chunk := arriving.take(self._at_once):
            before, end = end.state if end else self._start.upstream, chunk.position(chunk.size)
            yield self._arrived - self._slots, self._exchange(chunk, before, end)
        if end:
            yield from self._drain(end)

    def _fill(self, chunk: Chunk | None) -> ChainState | None:
        if not chunk:
            return None
        self._items += chunk.as_list()
        self._origins = origins.join([self._origins, chunk.origins])
        self._arrivals = np.append(self._arrivals, np.full(chunk.size, self._arrived))
        self._count(chunk)
        return chunk.position(chunk.size)

    def _count(self, chunk: Chunk) -> None:
        self._arrived, self._sweeps = self._arrived + chunk.size, chunk.sweeps
        self._checksum = (self._checksum + replay.checksum(chunk.origins)) % replay.MODULUS

    def _place(self, mark: tuple[int, State, int], step: int) -> _Place:
        first, upstream, checksum = mark
        seen = [self._arrived, (self._checksum - checksum) % replay.MODULUS]
        return _Place(step, first, upstream, self._start.drains, self._start.last_pass, seen)

    def _exchange(self, chunk: Chunk, before: State, end: ChainState) -> Chunk:
        step, mark = self._arrived - self._slots, self._oldest_mark()
        self._marks.append((self._arrived, before, self._checksum))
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
        self._origins = table[: self._slots]
        self._count(chunk)
        position = partial(_after, self._place(mark, step), end, (Held(Waiting(self._origins)),), Held(Waiting(left)))
        return Chunk(made, left, position, chunk.sweeps)

    def _drain(self, end: ChainState) -> Iterator[tuple[int, Chunk]]:
        order, mark = self._picks.drain(len(self._items)), self._oldest_mark()
        table, step = self._origins[order], self._arrived - len(order)
        waiting = Waiting(table)
        for start in range(0, len(order), self._at_once):
            stop = start + self._at_once
            made = [self._items[slot] for slot in order[start:stop].tolist()]
            position = partial(_after, self._place(mark, step + start), end, (), Held(waiting, start))
            yield step + start, Chunk(made, table[start:stop], position, self._sweeps)

    def _oldest_mark(self) -> tuple[int, State, int]:
        oldest = self._arrivals.min(initial=self._arrived)
        while len(self._marks) > 1 and self._marks[1][0] <= oldest:
            self._marks.popleft()
        return self._marks[0]


def _after(place: _Place, end: ChainState, resting: tuple[Held, ...], leaving: Held, count: int) -> ChainState:
    state = place._replace(step=place.step + count)._asdict()
    return end.holding(state, *resting, leaving._replace(delivered=leaving.delivered + count))
