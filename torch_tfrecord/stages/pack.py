"""Joining sequences into rows of one length."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from torch_tfrecord.columns import PIECE_BYTES, Pieces, Ragged, ranges
from torch_tfrecord.dtypes import Array, DoesNotFit
from torch_tfrecord.errors import BadRow, require_int
from torch_tfrecord.native import core
from torch_tfrecord.order.hashing import derive
from torch_tfrecord.padding import Padding, PadRule, with_pads
from torch_tfrecord.stages import origins, replay
from torch_tfrecord.stages.chunk import Chunk, Chunks, PassByPass, Position, Positions, State, joined
from torch_tfrecord.stages.job import Job
from torch_tfrecord.stages.stage import Stage, Upstream, spelled, without_empty
from torch_tfrecord.stages.tokens import ADDED, as_tokens, lengths_of
from torch_tfrecord.stages.windows import windows
from torch_tfrecord.tensors.padded import fill_ends, unfit_pad
from torch_tfrecord.tensors.sample import Block

# Best fit looks at so many rows' worth of samples at a time. Changing these changes users' orders.
_WINDOW_ROWS = 128
_WINDOW_SAMPLES = 2**16


@dataclass(frozen=True, repr=False)
class Pack(Stage):
    row_length: int
    keys: tuple[str, ...] | None
    split: bool
    pad: Mapping[str, Any] | None = None
    rolls: bool = False  # each window's rows start at another of them, from epoch 1 on

    name = "pack"
    keeps_count = False
    keeps_columns = True
    makes_items = True

    def __post_init__(self) -> None:
        require_int("pack()'s length", self.row_length, 1)
        if self.keys is not None and not (self.keys and all(isinstance(key, str) for key in self.keys)):
            raise TypeError(f"keys must be a list of names, not {self.keys!r}.")
        with_pads({}, self.pad)

    def __repr__(self) -> str:
        call = spelled(self.name, self.row_length, keys=self.keys, pad=self.pad)
        return call if self.split else f"{call[:-1]}, split=False)"

    @property
    def reorders(self) -> bool:
        return not self.split

    @property
    def ends_short(self) -> bool:
        return self.split

    def for_short_epochs(self) -> Pack:
        """Best fit leaves the shortest samples for a window's last rows, which such epochs might never come to."""
        return replace(self, rolls=True)

    def setting(self) -> dict[str, Any]:
        return {"pack": int(self.row_length), "keys": self.keys and list(self.keys), "split": bool(self.split)}

    def padding_after(self, padding: Padding) -> Padding:
        return {}

    def open(self, job: Job, upstream: Upstream, state: State) -> Chunks:
        job = replace(job, pad={**(job.pad or {}), **(self.pad or {})})
        convert = partial(as_tokens, job, self.keys, tuple(self.pad or ()))
        trying = replace(job, try_joining=lambda firsts: list(convert(firsts)))
        chunks = upstream(trying, state["upstream"] if state else None)
        tokens = without_empty(convert(chunks), "pack(), which leaves out empty sequences")
        if self.split:
            return self._end_to_end(
                job, replay.checking_first(state, tokens, self.label), state["taken"] if state else 0
            )
        return self._by_best_fit(job, tokens, state)

    def _end_to_end(self, job: Job, chunks: Chunks, taken: int) -> Chunks:
        """A state is the place of the sample in which the next row starts, and how many of its tokens are `taken`."""
        parts: list[Chunk] = []
        held, made = -taken, 0
        for chunk in chunks:
            ends = held + np.cumsum(_lengths(chunk))
            if ends[-1] < self.row_length:
                parts.append(chunk)
                held = int(ends[-1])
                continue
            if parts:  # only the samples that finish a row are joined to those before, since joining copies them
                used = int(np.searchsorted(ends, self.row_length)) + 1
                rows, rest, taken = self._cut_rows(joined([*parts, chunk.cut(0, used)]), taken, 1)
                chunk, ends, made = chunk.cut(used - rest.size, chunk.size), ends - self.row_length, made + 1
                yield rows
            count, held = divmod(int(ends[-1]), self.row_length)
            if count:
                rows, chunk, taken = self._cut_rows(
                    chunk, taken, count, range(-made % job.batch_size, count, job.batch_size)
                )
                made += count
                yield rows
            parts = [chunk.detached()] if chunk.size else []
        if held > 0:
            yield self._cut_rows(joined(parts), taken, 1)[0]

    def _cut_rows(self, chunk: Chunk, taken: int, count: int, batches: range = range(0)) -> tuple[Chunk, Chunk, int]:
        """`count` rows, the samples that are left, and how many tokens the rows have taken of the first of those."""
        assert isinstance(chunk.items, Block)
        bounds = np.concatenate([[0], np.cumsum(_lengths(chunk))])
        edges = np.minimum(taken + np.arange(count + 1) * self.row_length, bounds[-1])
        firsts = np.searchsorted(bounds, edges, "right") - 1  # the sample in which each row starts
        offsets = edges - bounds[firsts]
        counts = np.searchsorted(bounds, edges[1:]) - firsts[:-1]
        members, row = ranges(firsts[:-1], counts), np.repeat(np.arange(count), counts)
        sizes = np.minimum(bounds[members + 1], edges[row + 1]) - np.maximum(bounds[members], edges[row])
        table = origins.packed(chunk.origins[members], counts, offsets[:-1])
        block = self._rows(chunk.items, int(edges[0]), sizes, counts, batches)
        rows = Chunk(block, table, partial(_after, chunk.position, chunk.origins, firsts, offsets), chunk.sweeps)
        return rows, chunk.cut(int(firsts[-1]), chunk.size), int(offsets[-1])

    def _by_best_fit(self, job: Job, samples: Chunks, state: State) -> Chunks:
        given = 0
        for window, chunk, taken in windows(samples, state, self._window, self.label):
            lengths = _lengths(chunk)
            if lengths.max() > self.row_length:
                cause = f"the sample has {lengths.max()} values, more than pack()'s rows of {self.row_length}."
                bad = BadRow(int(lengths.argmax()), f"{cause} Pass split=True, or cut it with max_len=.")
                raise job.locate(chunk.origins, bad)
            longest_first = np.argsort(-lengths, kind="stable")
            rows = np.empty(chunk.size, np.int64)
            core.best_fit(lengths[longest_first], self.row_length, rows)
            # Rows come in the order of the samples that opened them, and not longest first.
            openers = np.empty(chunk.size, np.int64)
            openers[longest_first] = longest_first[np.unique(rows, return_index=True)[1]][rows]
            _, places, counts = np.unique(openers, return_inverse=True, return_counts=True)
            if self.rolls and job.epoch.lap:
                roll = derive(job.key, window.number) % len(counts)
                places, counts = (places + roll) % len(counts), np.roll(counts, roll)
            placed = chunk.take(np.argsort(places, kind="stable"), chunk.position)
            assert isinstance(placed.items, Block)
            table = origins.packed(placed.origins, counts, np.zeros_like(counts))
            batches = range(taken + -given % job.batch_size, len(counts), job.batch_size)
            block = self._rows(placed.items, 0, _lengths(placed), counts, batches)
            made = Chunk(block, table, partial(window.after, origins.Waiting(table), 0), chunk.sweeps)
            yield made.cut(taken, made.size)
            given += made.size - taken

    def _window(self, samples: PassByPass) -> Chunk | None:
        parts: list[Chunk] = []
        tokens, room = _WINDOW_ROWS * self.row_length, _WINDOW_SAMPLES
        while tokens > 0 and room and (available := samples.available()):
            ends = np.cumsum(_lengths(samples.rest())[:available])
            count = min(int(np.searchsorted(ends, tokens)) + 1, len(ends), room)
            parts += filter(None, [samples.take(count)])
            tokens, room = tokens - int(ends[count - 1]), room - count
        return joined(parts) if parts else None

    def _rows(self, tokens: Block, skip: int, sizes: Array, counts: Array, batches: range) -> Block:
        """Row i has the next `counts[i]` segments, of these `sizes`, from token `skip` on.

        Batches will probably start at `batches`. Each gets arrays of its own, and then needs no copy.
        """
        filled = np.add.reduceat(sizes, np.cumsum(counts) - counts)
        first_segments = [0, *itertools.accumulate(counts.tolist())]
        first_tokens = list(itertools.accumulate(filled.tolist(), initial=skip))
        starts = batches if 8 * self.row_length * batches.step >= PIECE_BYTES else ()
        pieces = []
        for start, stop in itertools.pairwise(sorted({0, *starts, len(counts)})):
            shape, used, rows = (stop - start, self.row_length), slice(first_tokens[start], first_tokens[stop]), {}
            for name, column in tokens.columns.items():
                assert isinstance(column, Ragged) and isinstance(column.items, np.ndarray)
                rows[name] = _in_rows(name, column.items[used], filled[start:stop], shape, tokens.padding[name])
            added = {name: np.empty(shape, np.int64) for name in ADDED}
            segments = sizes[first_segments[start] : first_segments[stop]]
            core.number_segments(segments, counts[start:stop], *added.values())
            pieces.append(rows | added)
        if len(pieces) == 1:
            return Block(dict(pieces[0]), {})
        return Block({name: Pieces([piece[name] for piece in pieces]) for name in pieces[0]}, {})


def _in_rows(name: str, values: Array, filled: Array, shape: tuple[int, int], rule: PadRule | None) -> Array:
    if len(values) == shape[0] * shape[1]:
        return values.reshape(shape)
    rows = np.empty(shape, values.dtype)
    core.pad_rows(np.ascontiguousarray(values), filled, values.itemsize, rows)
    try:
        fill_ends(rows, filled, rule and rule.value)
    except DoesNotFit as error:
        raise unfit_pad(name, error) from None
    return rows


def _lengths(chunk: Chunk) -> Array:
    assert isinstance(chunk.items, Block)
    return lengths_of(chunk.items.columns)


def _after(position: Positions, table: Array, firsts: Array, offsets: Array, count: int) -> Position:
    before = position(int(firsts[count]))
    return before._replace(state=replay.within(table[firsts[count] :], int(offsets[count]), before.state))
