"""The stage behind `Chain.shuffle`: a shuffle buffer like a dataset's, but for the items of any stage.

Which items are in the buffer at any step follows from its random draws. So a state is the step, and upstream's state
from a time when none of those items had arrived. A resume replays from there. For m slots that takes about m ln m
items, however late in the epoch it is.

Where a reader keeps its passes apart, the buffer drains after each pass, and all this starts anew.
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
from torch_tfrecord.stages.base import Context, Stage, StateAt, Upstream, call_repr
from torch_tfrecord.stages.chunk import ChainState, Chunk, Chunks, ItemQueue, PassByPass, State
from torch_tfrecord.stages.origins import HeldItems, WaitingItems
from torch_tfrecord.stages.windows import CHECKSUM_MODULUS, origins_checksum, require_same_inputs
from torch_tfrecord.tensors.sample import ensure_filled

# A buffer's worth of items passes in so many chunks. More would cost time: each copies the origins of all slots.
_CHUNKS_PER_BUFFER = 64
_FEWEST_AT_ONCE = 16


class _ShuffleState(NamedTuple):
    """The field names are the keys of stored states. Items and inputs are numbered from the last drain on."""

    step: int = 0  # how many items have left the buffer
    first: int = 0  # the input from which to replay
    upstream: State = None  # before that input
    drains: int = 0  # how often the buffer has drained
    last_pass: int | None = None  # the last pass that enters before the next drain
    seen: list[int] | None = None  # how many inputs had arrived, and the checksum of those from `first` on


class _ReplayPoint(NamedTuple):
    """An input from which a replay could start, with upstream's state and the checksum of all inputs before it."""

    first: int
    upstream: State
    checksum: int


@dataclass(frozen=True, repr=False)
class Shuffle(Stage):
    slots: int

    name = "shuffle"
    reorders = True
    seekable = True

    def __post_init__(self) -> None:
        require_int("min_after_dequeue", self.slots, 0)

    def __repr__(self) -> str:
        return call_repr(self.name, self.slots)

    def setting(self) -> dict[str, Any]:
        return {"shuffle": int(self.slots)}

    def open(self, context: Context, upstream: Upstream, state: State) -> Chunks:
        start = _ShuffleState(**state or {})
        picks = self._picks(context)
        inputs = PassByPass(_without_columns(upstream(context, start.upstream)))
        while inputs.begin_pass(start.last_pass):
            start = start._replace(upstream=inputs.rest().state_after(0).state, last_pass=inputs.last_pass)
            buffer, unchecked = _Buffer(self.slots, picks.after(start.drains), start), start.seen
            for step, chunk in buffer.chunks(inputs):
                is_new = step + chunk.size > start.step  # and not only replayed
                if unchecked and (buffer.seen[0] >= unchecked[0] or is_new):
                    require_same_inputs(unchecked, buffer.seen, self.label)
                    unchecked = None
                if is_new:
                    yield chunk.cut(max(start.step - step, 0), chunk.size)
            require_same_inputs(unchecked, None, self.label)
            start = _ShuffleState(drains=start.drains + 1)
        require_same_inputs(start.seen, None, self.label)

    def _picks(self, context: Context) -> Picks:
        # The rank is not in the key. So at each step all ranks hold the same places of their inputs, and the state of
        # one rank can resume another. A stream has a state of its own, and so draws of its own.
        reader = context.reader_id.rank if context.stream else context.reader_id.worker
        return Picks(derive(context.key, reader, context.hints.record_kind), self.slots)

    def for_streams(self, streams: int) -> Shuffle:
        return Shuffle(-(-self.slots // streams))

    def state_at(self, context: Context, count: int, inputs: int | None, upstream_at: StateAt) -> State:
        exchanges = count if inputs is None else min(count, max(inputs - self.slots, 0))  # the drain follows those
        first = int(self._picks(context).residents(exchanges).min(initial=exchanges)) if exchanges else 0
        return _ShuffleState(count, first, upstream_at(first))._asdict()


def _without_columns(chunks: Chunks) -> Chunks:
    """Give each sample its own values. One that is still a row of columns would keep them all alive in the buffer."""
    for chunk in chunks:
        for part in chunk.slices():
            yield part._replace(items=list(map(ensure_filled, part.as_list())))


class _Buffer:
    """The buffer from one drain to the next.

    On a resume it begins at input `start.first`. The slots of earlier inputs hold None. Those all leave before
    `start.step`, and so are never delivered.
    """

    def __init__(self, slots: int, picks: Picks, start: _ShuffleState) -> None:
        self._slots, self._picks, self._start = slots, picks, start
        self._at_once = min(max(slots // _CHUNKS_PER_BUFFER, _FEWEST_AT_ONCE), slots + 1)
        self._arrived = start.first  # how many inputs have
        self._checksum = 0  # of those from `start.first` on
        self._full_passes = 0.0
        self._replay_points = deque([_ReplayPoint(start.first, start.upstream, 0)])
        # For each slot: its item, the item's origin, and the first input of the chunk in which the item came.
        self._items: list[Any] = [None] * min(start.first, slots)
        self._origins = origins.placeholders(len(self._items))
        self._arrivals = np.full(len(self._items), start.first)

    @property
    def seen(self) -> list[int]:
        return [self._arrived, self._checksum]

    def chunks(self, inputs: ItemQueue) -> Iterator[tuple[int, Chunk]]:
        """Fill the buffer, exchange items until the inputs end, and drain it. Yields each chunk with its first step."""
        end = self._fill(inputs.take(self._slots - len(self._items)))
        while chunk := inputs.take(self._at_once):
            before = end.state if end else self._start.upstream
            end = chunk.state_after(chunk.size)
            yield self._arrived - self._slots, self._exchange(chunk, before, end)
        if end:
            yield from self._drain(end)

    def _fill(self, chunk: Chunk | None) -> ChainState | None:
        """Put the inputs into empty slots, and return upstream's state after them."""
        if not chunk:
            return None
        self._items += chunk.as_list()
        self._origins = origins.join([self._origins, chunk.origins])
        self._arrivals = np.append(self._arrivals, np.full(chunk.size, self._arrived))
        self._count(chunk)
        return chunk.state_after(chunk.size)

    def _exchange(self, chunk: Chunk, before: State, end: ChainState) -> Chunk:
        """Take in the chunk's items, and return as many. `before` and `end` are upstream's states around the chunk."""
        step, point = self._arrived - self._slots, self._latest_replay_point()
        self._replay_points.append(_ReplayPoint(self._arrived, before, self._checksum))
        # The arriving items are appended to the slots, so that every item has a place in `items` and `table`.
        table, items = origins.join([self._origins, chunk.origins]), self._items
        items += chunk.as_list()
        refilled: dict[int, int] = {}  # for each slot that was picked, the place of the item that is now in it
        leaving = []
        for place, pick in enumerate(self._picks.at(step, chunk.size).tolist(), self._slots):
            if pick < self._slots:  # or else the arriving item itself leaves
                place, refilled[pick] = refilled.get(pick, pick), place
            leaving.append(place)
        leaving_items, leaving_table = [items[place] for place in leaving], table[leaving]
        for slot, place in refilled.items():
            items[slot] = items[place]
        del items[self._slots :]
        table[list(refilled)] = table[list(refilled.values())]
        self._arrivals[list(refilled)] = self._arrived
        self._origins = table[: self._slots]
        self._count(chunk)
        staying = (HeldItems(WaitingItems(self._origins)),)
        state_after = partial(
            _state_after, self._state(point, step), end, staying, HeldItems(WaitingItems(leaving_table))
        )
        return Chunk(leaving_items, leaving_table, state_after, chunk.full_passes)

    def _drain(self, end: ChainState) -> Iterator[tuple[int, Chunk]]:
        order, point = self._picks.drain(len(self._items)), self._latest_replay_point()
        table, step = self._origins[order], self._arrived - len(order)
        waiting = WaitingItems(table)
        for start in range(0, len(order), self._at_once):
            stop = start + self._at_once
            items = [self._items[slot] for slot in order[start:stop].tolist()]
            state_after = partial(_state_after, self._state(point, step + start), end, (), HeldItems(waiting, start))
            yield step + start, Chunk(items, table[start:stop], state_after, self._full_passes)

    def _count(self, chunk: Chunk) -> None:
        self._arrived, self._full_passes = self._arrived + chunk.size, chunk.full_passes
        self._checksum = (self._checksum + origins_checksum(chunk.origins)) % CHECKSUM_MODULUS

    def _latest_replay_point(self) -> _ReplayPoint:
        """Return the last point before which no item in the buffer had arrived, and forget the earlier ones."""
        oldest = self._arrivals.min(initial=self._arrived)
        while len(self._replay_points) > 1 and self._replay_points[1].first <= oldest:
            self._replay_points.popleft()
        return self._replay_points[0]

    def _state(self, point: _ReplayPoint, step: int) -> _ShuffleState:
        seen = [self._arrived, (self._checksum - point.checksum) % CHECKSUM_MODULUS]
        return _ShuffleState(step, point.first, point.upstream, self._start.drains, self._start.last_pass, seen)


def _state_after(
    start: _ShuffleState, end: ChainState, staying: tuple[HeldItems, ...], leaving: HeldItems, count: int
) -> ChainState:
    state = start._replace(step=start.step + count)._asdict()
    return end.holding(state, *staying, leaving._replace(delivered=leaving.delivered + count))
