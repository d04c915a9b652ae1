"""Streams: readers that are the same on every layout, and the laying of their items end to end.

Stream s of S runs the chain as rank s of S would with no workers, whichever process reads it. In each step it gives
one *part* of a global batch: see order/global_batches.py. Once it has run out of its own items, it gives repeats.

    stream 0: Read -> ... -> Pack \\
    stream 1: Read -> ... -> Pack  > `rounds` -> Map -> Batch
    stream 2: Read -> ... -> Pack /

Items are taken in rounds of several steps, since Python's work for a round grows with the streams and not the steps.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import NamedTuple, TypeAlias

import numpy as np

from torch_tfrecord.columns import nbytes
from torch_tfrecord.dtypes import Array
from torch_tfrecord.native.codes import Turns
from torch_tfrecord.stages.chunk import SAMPLES_AT_ONCE, ChainState, Chunk, Chunks, State, StateAfter, gathered

_ROUND_BYTES = 12 * 2**20  # of columns
_ROUND_ROWS = 2**15


class Place(NamedTuple):
    """Where a stream stands. States store the fields in this order."""

    given: int = 0  # how many items it has given
    own: int | None = None  # how many of them were its own, if it has run out
    stages: State = None  # the state of its pipeline or, if it has run out, of the one that makes repeats


Places: TypeAlias = Callable[[], dict[int, Place]]  # by stream. Few are ever asked for, so they are worked out late.


class Stream:
    """One open stream, which goes on with item number `position`. It replays its chain from `start` up to there.

    `open_chunks(repeating, state)` opens its pipeline, or the one that makes repeats.
    """

    def __init__(self, open_chunks: Callable[[bool, State], Chunks], start: Place, position: int) -> None:
        self._open_chunks, self._start, self.position = open_chunks, start, position
        self._chunks: Chunks | None = None
        self._held: deque[Chunk] = deque()  # the items from `position` up to `_fetched`
        self._fetched, self.own = start.given, start.own
        self.place: Callable[[], Place] = lambda: start  # the latest that is known, up to `position`
        self.error: Exception | None = None  # it comes after the items that are held

    def fetch(self, count: int, with_repeats: bool) -> None:
        """Get the next `count` items ready, or as many as there are."""
        while self._fetched < self.position + count and not self.error and (with_repeats or self.own is None):
            try:
                if not self._chunks:
                    state = self._start.stages if self.own == self._start.own else None
                    self._chunks = self._open_chunks(self.own is not None, state)
                chunk = next(self._chunks, None)
            except Exception as error:
                self.error = error
                return
            if chunk is None:
                assert self.own is None  # repeats have no end
                self.own, self._chunks = self._fetched, None
                if self.own <= self.position:
                    self.place = partial(Place, self.own, self.own)
                continue
            passed = min(max(self.position - self._fetched, 0), chunk.size)
            if passed:
                self._note_place(self._fetched + passed, chunk, passed)
            if passed < chunk.size:
                self._held.append(chunk.cut(passed, chunk.size))
            self._fetched += chunk.size

    @property
    def ready(self) -> int:
        """How many items can be taken."""
        return max(self._fetched - self.position, 0)

    @property
    def own_ready(self) -> int:
        """How many of those are its own."""
        return self.ready if self.own is None else max(self.own - self.position, 0)

    def take(self, count: int) -> list[Chunk]:
        """Take items that are ready."""
        taken = []
        self.position += count
        while count:
            chunk = self._held.popleft()
            if chunk.size > count:
                self._held.appendleft(chunk.cut(count, chunk.size))
                chunk = chunk.cut(0, count)
            taken.append(chunk)
            count -= chunk.size
        if taken:
            self._note_place(self.position, taken[-1], taken[-1].size)
        return taken

    def _note_place(self, given: int, chunk: Chunk, count: int) -> None:
        own = self.own if self.own is not None and given > self.own else None
        self.place = partial(_place, given, own, chunk.state_after, count)


def _place(given: int, own: int | None, state_after: StateAfter, count: int) -> Place:
    return Place(given, own, state_after(count).state)


class OpenStreams:
    """The streams that one process reads, by their numbers, from `step` on. `turns` says which items it keeps.

    `each(function, streams)` calls a function on all of them, perhaps in threads. If `timed`, a round is a single step.
    """

    def __init__(
        self,
        streams: dict[int, Stream],
        turns: Turns,
        step: int,
        each: Callable[[Callable[[Stream], None], list[Stream]], None],
        timed: bool,
    ) -> None:
        self._streams, self._turns, self.step, self._each, self._timed = streams, turns, step, each, timed
        self._kept = [range(start, stop) for start, stop in turns.kept.tolist()]
        self._next_item, self._round_steps = turns.first, 1

    def places(self) -> Places:
        """Return where the streams stand, which is at `step` or before it."""
        return cache(partial(_places, {number: stream.place for number, stream in self._streams.items()}))

    def rounds(self, stop: int | None, batch_size: int) -> Iterator[Chunk]:
        """Yield the kept items of some steps at a time, in the order of the global batches.

        They end before step `stop` or, if that is None, at the first step for which no stream has an item of its own.
        """
        streams, part = list(self._streams.values()), self._turns.part
        while stop is None or self.step < stop:
            steps = self._round_steps if stop is None else min(self._round_steps, stop - self.step)
            self._each(partial(Stream.fetch, count=steps * part, with_repeats=stop is not None), streams)
            if stop is None:
                steps = min(steps, -(-max(stream.own_ready for stream in streams) // part))
                if not steps:
                    break
                if short := [stream for stream in streams if stream.ready < steps * part]:
                    self._each(partial(Stream.fetch, count=steps * part, with_repeats=True), short)
            steps = min(steps, *(stream.ready // part for stream in streams))
            if not steps:
                raise next(stream.error for stream in streams if stream.error and stream.ready < part)
            pieces = [piece for stream in streams for piece in stream.take(steps * part)]
            rows = self._in_own_turns(rows_by_step([part] * len(streams), self._kept, steps))
            self.step += steps
            self._size_next_round(pieces, steps)
            if len(rows):
                yield gathered(pieces, rows, batch_size, no_state)
            del pieces
        for stream in streams:  # a stream's last checks are made when it is asked for more than it has
            stream.fetch(1, with_repeats=False)
            if stream.error and not stream.ready:
                raise stream.error

    def _in_own_turns(self, rows: Array) -> Array:
        *_, own_start, own_stop, period = self._turns
        if not period:
            return rows
        items, self._next_item = self._next_item + np.arange(len(rows)), self._next_item + len(rows)
        return np.asarray(rows[(items >= 0) & (items % period >= own_start) & (items % period < own_stop)])

    def _size_next_round(self, pieces: list[Chunk], steps: int) -> None:
        """Columns are measured. Items that a user's function has made may be of any size, so few are made ahead."""
        rows, largest = SAMPLES_AT_ONCE, max(pieces, key=lambda piece: piece.size)
        if not any(isinstance(piece.items, list) for piece in pieces):
            assert not isinstance(largest.items, list)
            rows = min(_ROUND_BYTES * largest.size // max(nbytes(largest.items.columns), 1), _ROUND_ROWS)
        most_steps = 1 if self._timed else 4 * steps
        self._round_steps = max(min(rows // (self._turns.part * len(self._streams)), most_steps), 1)


def _places(places: dict[int, Callable[[], Place]]) -> dict[int, Place]:
    return {number: place() for number, place in places.items()}


def no_state(count: int) -> ChainState:
    """The stages after the streams have no state, and those of the streams are in their `Place`s."""
    return ChainState(None, {})


def rows_by_step(parts: Sequence[int], kept: Sequence[range], steps: int) -> Array:
    """Turn items that are listed source by source into items that are listed step by step, and return their rows.

    Source i has `parts[i]` items for each step, of which `kept[i]` are wanted. Two sources with 2 items for each of 2
    steps, all of them wanted, give the rows 0 1 4 5 2 3 6 7.
    """
    sizes, counts = np.array(parts), [len(items) for items in kept]
    firsts = np.repeat((np.cumsum(sizes) - sizes) * steps, counts) + [item for items in kept for item in items]
    return np.asarray(firsts + np.arange(steps)[:, None] * np.repeat(sizes, counts)).ravel()


def end_to_end(chunks: Sequence[Chunk], widths: Sequence[int], first: int, batch_size: int) -> Chunk:
    """Join chunks that hold `widths[i]` items of each step, for the steps that all have, less the `first` items."""
    steps = min(chunk.size // width for chunk, width in zip(chunks, widths, strict=True))
    chunks = [chunk.cut(0, steps * width) for chunk, width in zip(chunks, widths, strict=True)]
    return gathered(chunks, rows_by_step(widths, list(map(range, widths)), steps)[first:], batch_size, no_state)
