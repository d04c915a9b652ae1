"""`Chunk`, in which items travel between stages, and the means to cut and join chunks.

A chunk has many items, the records that each came from, and the reader's state after each. Cut, filter and join chunks
only by the functions here, which keep those three in line.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from torch_tfrecord.columns import Columns, RaggedColumn, join_all, take_all, take_from_all
from torch_tfrecord.dtypes import Array
from torch_tfrecord.order.resizing import BufferState
from torch_tfrecord.stages import origins
from torch_tfrecord.tensors.sample import SampleColumns

SAMPLES_AT_ONCE = 256  # thousands alive at once would keep the garbage collector busy

# A stage's state: data that JSON can hold, with the state of the stage before nested in it. None is an epoch's start.
State: TypeAlias = dict[str, Any] | None


class ChainState(NamedTuple):
    """Where one reader stands after some item, as seen from one stage.

    `state` alone resumes the same reader. The other fields say which records it has delivered, so that the rest can be
    divided anew if the layout changes. Most stages replace `state` and leave the others as they are.
    """

    state: State
    buffer_state: dict[int, BufferState]  # for each dataset's number, how many records have left its buffer
    held: tuple[origins.HeldItems, ...] = ()  # the items from those records that still wait in some stage
    given: int = 0  # how many items have been delivered, as the epoch's size counts them

    def holding(self, state: State, *held: origins.HeldItems) -> ChainState:
        """Return this as seen from a later stage, which has the given `state` and still holds these items."""
        counted = sum(items.counted for items in held)
        return ChainState(state, self.buffer_state, (*self.held, *held), self.given - counted)

    def with_state(self, **entries: Any) -> ChainState:
        return self._replace(state=(self.state or {}) | entries)


# Takes a number n from 0 to a chunk's size, and returns where the reader stands once its first n items are delivered.
StateAfter: TypeAlias = Callable[[int], ChainState]


class Chunk(NamedTuple):
    """Many items on their way from one stage to the next.

    `state_after` is a function because few states are ever asked for. It may be called much later, and from another
    thread, so it must depend on nothing that changes and must not keep the items alive. That is why stages build it
    with `partial` from a module's function, and not as a closure.
    """

    items: SampleColumns | list[Any]  # columns stay columns until a user's function needs samples
    origins: Array  # a row for each item: see origins.py
    state_after: StateAfter
    # At least how many times an endless reader has been through all its data, as a fraction. See `without_empty`.
    full_passes: float = 0

    @property
    def size(self) -> int:
        return len(self.origins)

    def as_list(self) -> list[Any]:
        """Return the items as a list. Columns are turned into samples."""
        return self.items if isinstance(self.items, list) else self.items.samples(self.size)

    def cut(self, start: int, stop: int) -> Chunk:
        if not start and stop >= self.size:
            return self
        if isinstance(self.items, list):
            items: SampleColumns | list[Any] = self.items[start:stop]
        else:
            items = self.items.cut(start, stop)
        state_after = partial(_state_after_cut, self.state_after, start) if start else self.state_after
        return Chunk(items, self.origins[start:stop], state_after, self.full_passes)

    def slices(self, size: int = SAMPLES_AT_ONCE) -> Iterator[Chunk]:
        """Cut the chunk into chunks of `size` items. The last may have fewer."""
        return (self.cut(start, start + size) for start in range(0, self.size, size))

    def singles(self) -> Iterator[Chunk]:
        """Cut the chunk into chunks that each hold a list of one item."""
        for part in self.slices():
            yield from part._replace(items=part.as_list()).slices(1)

    def kept(self, mask: Array) -> Chunk:
        """Return the chunk of the items at which `mask` is true. It may be empty."""
        rows = np.flatnonzero(mask)
        return self if len(rows) == self.size else self.take(rows, partial(_state_after_kept, self.state_after, rows))

    def take(self, rows: Array, state_after: StateAfter) -> Chunk:
        """Return the chunk of the items at `rows`, in that order. Only the caller can know their states."""
        if isinstance(self.items, list):
            items: SampleColumns | list[Any] = [self.items[row] for row in rows.tolist()]
        else:
            items = SampleColumns(take_all(self.items.columns, rows), self.items.padding)
        return Chunk(items, self.origins[rows], state_after, self.full_passes)

    def detached(self) -> Chunk:
        """Return a copy with all states worked out, so that repeated cuts and joins do not nest ever more functions."""
        states = [self.state_after(count) for count in range(self.size + 1)]
        return self._replace(state_after=states.__getitem__)


Chunks: TypeAlias = Generator[Chunk, None, None]


def joined(parts: Sequence[Chunk]) -> Chunk:
    """Return one chunk with the items of all `parts`. They stay columns if all parts have the same kinds of columns."""
    if len(parts) == 1:
        return parts[0]
    items: SampleColumns | list[Any]
    if columnar := _as_columns(parts):
        items = SampleColumns(join_all([samples.columns for samples in columnar]), columnar[0].padding)
    else:
        items = [item for part in parts for item in part.as_list()]
    edges = [0, *itertools.accumulate(part.size for part in parts)]
    state_after = partial(_state_after_joined, [part.state_after for part in parts], edges)
    return Chunk(items, origins.join([part.origins for part in parts]), state_after, parts[-1].full_passes)


def gathered(parts: Sequence[Chunk], rows: Array, batch_size: int, state_after: StateAfter) -> Chunk:
    """Return the items at `rows` of all `parts` together, in that order. Only the caller can know their states.

    They will probably be stacked `batch_size` at a time.
    """
    if not (columnar := _as_columns(parts)):
        return joined(parts).take(rows, state_after)
    columns = take_from_all([samples.columns for samples in columnar], rows, batch_size)
    table = origins.join([part.origins for part in parts])[rows]
    return Chunk(SampleColumns(columns, columnar[0].padding), table, state_after)


def _as_columns(parts: Sequence[Chunk]) -> list[SampleColumns]:
    """Return the items of all parts if they are columns that can be joined, and otherwise none."""
    columnar = [part.items for part in parts if isinstance(part.items, SampleColumns)]
    can_join = len(columnar) == len(parts) and all(_can_join(other, columnar[0]) for other in columnar[1:])
    return columnar if can_join else []


def _can_join(first: SampleColumns, second: SampleColumns) -> bool:
    """Whether both have the same keys, dtypes and pads. The datasets of a mix may differ in any of them."""
    if first.padding and first.padding is second.padding:  # so both come from one dataset
        return True
    return first.padding == second.padding and _dtypes(first.columns) == _dtypes(second.columns)


def _dtypes(columns: Columns) -> dict[str, Any]:
    innermost = {name: column.items if isinstance(column, RaggedColumn) else column for name, column in columns.items()}
    return {name: getattr(column, "dtype", None) for name, column in innermost.items()}


def _state_after_cut(whole_after: StateAfter, start: int, count: int) -> ChainState:
    return whole_after(start + count)


def _state_after_kept(whole_after: StateAfter, rows: Array, count: int) -> ChainState:
    return whole_after(int(rows[count - 1]) + 1 if count else 0)


def _state_after_joined(parts_after: list[StateAfter], edges: list[int], count: int) -> ChainState:
    part = max(bisect.bisect_left(edges, count) - 1, 0)
    return parts_after[part](count - edges[part])


class ItemQueue:
    """Lets a stage take any number of items at a time, whatever the sizes of the chunks that they arrive in."""

    def __init__(self, chunks: Iterator[Chunk]) -> None:
        self._chunks = chunks
        self._chunk: Chunk | None = None
        self._ahead: list[Chunk | Exception | None] = []  # what `look_ahead` has fetched
        self._used = 0
        self.in_hand = 0  # how many items can be taken without fetching another chunk

    @property
    def holds_columns(self) -> bool:
        return bool(self._chunk and isinstance(self._chunk.items, SampleColumns))

    def available(self) -> int:
        """Fetch a chunk if no item is in hand, and return how many are. That is 0 only at the end."""
        while not self.in_hand:
            self._chunk = None  # it would stay in memory while the next is made
            if (chunk := self._fetch()) is None:
                break
            self._chunk, self._used, self.in_hand = chunk, 0, chunk.size
        return self.in_hand

    def rest(self) -> Chunk:
        """Return the items in hand, without taking them."""
        assert self._chunk
        return self._chunk.cut(self._used, self._chunk.size)

    def take(self, count: int) -> Chunk | None:
        """Take the next `count` items, or fewer at the end. Returns None if there are none."""
        parts = []
        while count and (size := min(self.available(), count)):
            assert self._chunk
            parts.append(self._chunk.cut(self._used, self._used + size))
            self._used, self.in_hand, count = self._used + size, self.in_hand - size, count - size
        return joined(parts) if parts else None

    def look_ahead(self) -> int:
        """Fetch the chunk after the one in hand, and return its size. An error waits for its turn, and gives 0."""
        if not self._ahead:
            try:
                self._ahead.append(next(self._chunks, None))
            except Exception as error:
                self._ahead.append(error)
        return self._ahead[0].size if isinstance(self._ahead[0], Chunk) else 0

    def _fetch(self) -> Chunk | None:
        fetched = self._ahead.pop() if self._ahead else next(self._chunks, None)
        if isinstance(fetched, Exception):
            raise fetched
        return fetched


class PassByPass(ItemQueue):
    """An `ItemQueue` that seems to end wherever the origins' `DRAIN_PASS` rises, until `begin_pass` is called again.

    A stage that reorders items reads through one, so that it gives all items of a pass before any of the next.
    """

    last_pass = 0  # the items of later passes are held back
    _highest_in_hand = 0

    def begin_pass(self, last_pass: int | None = None) -> bool:
        """Let items through up to `last_pass`, or else up to the next item's pass. False if there is no next item."""
        if not super().available():
            return False
        assert self._chunk
        self.last_pass = int(self._chunk.origins[self._used, origins.DRAIN_PASS]) if last_pass is None else last_pass
        return True

    def available(self) -> int:
        count = super().available()
        if not count or self._highest_in_hand <= self.last_pass:
            return count
        assert self._chunk
        later = self._chunk.origins[self._used :, origins.DRAIN_PASS] > self.last_pass
        return int(later.argmax()) if later.any() else count

    def _fetch(self) -> Chunk | None:
        if chunk := super()._fetch():
            self._highest_in_hand = max(chunk.origins[:, origins.DRAIN_PASS].tolist(), default=0)
        return chunk
