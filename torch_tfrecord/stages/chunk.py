"""What flows between stages: many items, where each came from, and where the reader stands after any of them."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from torch_tfrecord.columns import Columns, Ragged, cut_all, join_all, take_all
from torch_tfrecord.dtypes import Array
from torch_tfrecord.order.resizing import BufferState
from torch_tfrecord.stages import origins
from torch_tfrecord.tensors.sample import SampleColumns

State: TypeAlias = dict[str, Any] | None  # plain data, with the state of the stage before inside it. None is the start.
SAMPLES_AT_ONCE = 256  # thousands alive at once would keep the garbage collector busy


class ChainState(NamedTuple):
    """`state` resumes the same reader exactly. The rest says what it still owes, should the layout change."""

    state: State
    buffer_state: dict[int, BufferState]  # for each dataset, how many records have left its buffer
    held: tuple[origins.Held, ...] = ()  # items from those records that stages have yet to deliver
    given: int = 0  # how much of the quota has been delivered

    def holding(self, state: State, *held: origins.Held) -> ChainState:
        """As a stage sees it that has these items in hand."""
        counted = sum(one.counted for one in held)
        return ChainState(state, self.buffer_state, (*self.held, *held), self.given - counted)

    def with_state(self, **more: Any) -> ChainState:
        return self._replace(state=(self.state or {}) | more)


StateAfter: TypeAlias = Callable[[int], ChainState]


class Chunk(NamedTuple):
    """`position(n)` is where the reader stands once the first n items are delivered. It may be called much later,
    and from another thread, so it must depend on nothing that changes, and must not keep the items alive."""

    items: SampleColumns | list[Any]  # columns stay columns until a user's function needs samples
    origins: Array
    position: StateAfter
    sweeps: float = 0  # how often an endless reader has surely been through all its data

    @property
    def size(self) -> int:
        return len(self.origins)

    def as_list(self) -> list[Any]:
        return self.items if isinstance(self.items, list) else self.items.samples(self.size)

    def cut(self, start: int, stop: int) -> Chunk:
        if not start and stop >= self.size:
            return self
        if isinstance(self.items, list):
            items: SampleColumns | list[Any] = self.items[start:stop]
        else:
            items = SampleColumns(cut_all(self.items.columns, start, stop), self.items.padding)
        position = partial(_from, self.position, start) if start else self.position
        return Chunk(items, self.origins[start:stop], position, self.sweeps)

    def slices(self, size: int = SAMPLES_AT_ONCE) -> Iterator[Chunk]:
        return (self.cut(start, start + size) for start in range(0, self.size, size))

    def singles(self) -> Iterator[Chunk]:
        for part in self.slices():
            yield from part._replace(items=part.as_list()).slices(1)

    def kept(self, verdicts: Array) -> Chunk:
        rows = np.flatnonzero(verdicts)
        return self if len(rows) == self.size else self.take(rows, partial(_after_rows, self.position, rows))

    def detached(self) -> Chunk:
        """The same, with positions that no longer refer to the chunks that it was cut or joined from."""
        return self._replace(position=list(map(self.position, range(self.size + 1))).__getitem__)

    def take(self, rows: Array, position: StateAfter) -> Chunk:
        if isinstance(self.items, list):
            items: SampleColumns | list[Any] = [self.items[row] for row in rows.tolist()]
        else:
            items = SampleColumns(take_all(self.items.columns, rows), self.items.padding)
        return Chunk(items, self.origins[rows], position, self.sweeps)


Chunks: TypeAlias = Generator[Chunk, None, None]


def _from(position: StateAfter, start: int, count: int) -> ChainState:
    return position(start + count)


def _after_rows(position: StateAfter, rows: Array, count: int) -> ChainState:
    return position(int(rows[count - 1]) + 1 if count else 0)


def joined(parts: Sequence[Chunk]) -> Chunk:
    if len(parts) == 1:
        return parts[0]
    blocks = [part.items for part in parts if isinstance(part.items, SampleColumns)]
    if len(blocks) == len(parts) and all(_alike(block, blocks[0]) for block in blocks[1:]):
        items: SampleColumns | list[Any] = SampleColumns(
            join_all([block.columns for block in blocks]), blocks[0].padding
        )
    else:
        items = [item for part in parts for item in part.as_list()]
    edges = [0, *itertools.accumulate(part.size for part in parts)]
    position = partial(_across, [part.position for part in parts], edges)
    return Chunk(items, origins.join([part.origins for part in parts]), position, parts[-1].sweeps)


def _alike(one: SampleColumns, other: SampleColumns) -> bool:
    """The datasets of a mix may differ in anything."""
    if one.padding and one.padding is other.padding:  # so both come from one dataset
        return True
    return one.padding == other.padding and _kinds(one.columns) == _kinds(other.columns)


def _kinds(columns: Columns) -> dict[str, Any]:
    innermost = {name: column.items if isinstance(column, Ragged) else column for name, column in columns.items()}
    return {name: getattr(column, "dtype", None) for name, column in innermost.items()}


def _across(positions: list[StateAfter], edges: list[int], count: int) -> ChainState:
    part = max(bisect.bisect_left(edges, count) - 1, 0)
    return positions[part](count - edges[part])


class Recutter:
    """Gives the items of some chunks in chunks of other sizes."""

    def __init__(self, chunks: Iterator[Chunk]) -> None:
        self._chunks = chunks
        self._chunk: Chunk | None = None
        self._used = 0

    @property
    def in_hand(self) -> int:
        """How many items can be taken without drawing another chunk."""
        return self._chunk.size - self._used if self._chunk else 0

    def available(self) -> int:
        """As `in_hand`, after drawing a chunk if none is left. 0 only at the end."""
        while not self.in_hand:
            chunk = self._draw()
            if chunk is None:
                break
            self._chunk, self._used = chunk, 0
        return self.in_hand

    def _draw(self) -> Chunk | None:
        return next(self._chunks, None)

    def rest(self) -> Chunk:
        """What is in hand, without taking it."""
        assert self._chunk
        return self._chunk.cut(self._used, self._chunk.size)

    def take(self, count: int) -> Chunk | None:
        """The next `count` items, or fewer at the end."""
        parts = []
        while count and (size := min(self.available(), count)):
            assert self._chunk
            parts.append(self._chunk.cut(self._used, self._used + size))
            self._used, count = self._used + size, count - size
        return joined(parts) if parts else None


class PassByPass(Recutter):
    """Comes to an end before each new pass of a reader that keeps its passes apart."""

    last_pass = 0  # that it gives
    _highest = 0  # pass in the chunk in hand

    def begin_pass(self, last_pass: int | None = None) -> bool:
        """Give the pass of the next item, or else up to `last_pass`. False if there is no next item."""
        if not super().available():
            return False
        assert self._chunk
        self.last_pass = int(self._chunk.origins[self._used, origins.CYCLE]) if last_pass is None else last_pass
        return True

    def _draw(self) -> Chunk | None:
        if chunk := super()._draw():
            self._highest = max(chunk.origins[:, origins.CYCLE].tolist(), default=0)
        return chunk

    def available(self) -> int:
        count = super().available()
        if not count or self._highest <= self.last_pass:
            return count
        assert self._chunk
        later = self._chunk.origins[self._used :, origins.CYCLE] > self.last_pass
        return int(later.argmax()) if later.any() else count
