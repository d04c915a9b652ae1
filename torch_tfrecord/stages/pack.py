"""The stage behind `Chain.pack`: it joins the samples' sequences into rows of one length.

pack_inputs.py first turns the samples into columns of tokens. A segment is the stretch of a row that comes from one
sample.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from torch_tfrecord.columns import SPLIT_BYTES, RaggedColumn, SplitArray, ranges
from torch_tfrecord.dtypes import Array, DoesNotFit
from torch_tfrecord.errors import BadRow, quote, quote_some, require_int
from torch_tfrecord.features import Features, Fixed
from torch_tfrecord.native import core
from torch_tfrecord.order.hashing import derive
from torch_tfrecord.padding import Padding, PadRule, with_pads
from torch_tfrecord.stages import origins
from torch_tfrecord.stages.base import Context, Stage, Upstream, call_repr, without_empty
from torch_tfrecord.stages.chunk import ChainState, Chunk, Chunks, PassByPass, State, StateAfter, joined
from torch_tfrecord.stages.pack_inputs import ADDED_KEYS, as_tokens, token_counts
from torch_tfrecord.stages.windows import checking_first, state_within_input, windows
from torch_tfrecord.tensors.conversion import fill_ends, unfit_pad_error
from torch_tfrecord.tensors.sample import SampleColumns

# Best fit looks at so many rows' worth of tokens at a time, but no more samples. Changing these changes users' orders.
_WINDOW_ROWS = 128
_WINDOW_SAMPLES = 2**16
# All streams' windows together hold so many rows, unless that would leave one fewer than it needs to fill them well.
_ROWS_OF_STREAMS, _LEAST_WINDOW_ROWS = 2048, 32


@dataclass(frozen=True, repr=False)
class Pack(Stage):
    """With `split`, samples are laid end to end and cut where a row ends. Without, they are placed by best fit."""

    row_length: int | dict[str, int]  # one for all keys, or one for each
    keys: tuple[str, ...] | None
    split: bool
    pad: Mapping[str, Any] | None = None
    max_segments: int | None = None
    rotates: bool = False  # from epoch 1 on, each window gives its rows starting from a random one
    window_rows: int = _WINDOW_ROWS

    name = "pack"
    keeps_count = False
    keeps_columns = True
    makes_items = True
    joins_items = True

    def __post_init__(self) -> None:
        for length in self.row_length.values() if isinstance(self.row_length, dict) else [self.row_length]:
            require_int("pack()'s length", length, 1)
        if self.max_segments is not None:
            require_int("max_segments", self.max_segments, 1)
        with_pads({}, self.pad)
        if not isinstance(self.row_length, dict):
            return
        if self.split:
            raise ValueError("A length for each key needs split=False, since a sample's keys must stay in one row.")
        if {*(self.keys or ())} != {*self.row_length}:
            raise ValueError(
                f"pack() joins the keys that have a length: {quote_some(self.row_length)}. Leave out keys=."
            )
        if taken := [key for name in self.row_length for key in self._added_keys(name) if key in self.row_length]:
            raise ValueError(f"pack() adds {quote(taken[0])}, which it is also asked to join. Rename that in a map().")

    def __repr__(self) -> str:
        keys = None if self._by_key else self.keys
        call = call_repr(self.name, self.row_length, keys=keys, pad=self.pad, max_segments=self.max_segments)
        return call if self.split else f"{call[:-1]}, split=False)"

    @property
    def _by_key(self) -> bool:
        return isinstance(self.row_length, dict)

    def _length_of(self, name: str) -> int:
        return int(self.row_length[name] if isinstance(self.row_length, dict) else self.row_length)

    def _added_keys(self, name: str) -> list[str]:
        """Return the keys that have the segment ids and the positions of the key `name`."""
        return [f"{name}_{added}" if self._by_key else added for added in ADDED_KEYS]

    @property
    def reorders(self) -> bool:
        return not self.split

    def for_short_epochs(self) -> Pack:
        """Best fit leaves the shortest samples for a window's last rows, which such epochs might never come to."""
        return replace(self, rotates=True)

    def for_streams(self, streams: int) -> Pack:
        return replace(self, window_rows=min(max(_ROWS_OF_STREAMS // streams, _LEAST_WINDOW_ROWS), _WINDOW_ROWS))

    def setting(self) -> dict[str, Any]:
        length = list(map(self._length_of, self.keys or ())) if self._by_key else self._length_of("")
        setting = {"pack": length, "keys": self.keys and list(self.keys), "split": bool(self.split)}
        return setting | ({"max_segments": int(self.max_segments)} if self.max_segments else {})

    def features_after(self, features: Features) -> Features:
        made: Features = {}
        for name, spec in features.items():
            dtype, shape = spec.storage.decoded
            is_list = spec.storage.many != spec.storage.steps and shape == ()
            if shape is not None and (name in self.keys if self.keys else is_list):
                made[name] = Fixed(dtype, (self._length_of(name),))
                made |= dict.fromkeys(self._added_keys(name), Fixed("int64", (self._length_of(name),)))
        return made

    def padding_after(self, padding: Padding) -> Padding:
        return {}

    def open(self, context: Context, upstream: Upstream, state: State) -> Chunks:
        context = context.with_hints(pad={**(context.hints.pad or {}), **(self.pad or {})})
        convert = partial(as_tokens, context, self.keys, tuple(self.pad or ()), self._by_key)
        asking = context.with_hints(try_joining=lambda firsts: list(convert(firsts)))
        chunks = upstream(asking, state["upstream"] if state else None)
        tokens = without_empty(convert(chunks), "pack(), which leaves out empty sequences")
        if self.split:
            return self._end_to_end(context, checking_first(state, tokens, self.label), state["taken"] if state else 0)
        return self._by_best_fit(context, tokens, state)

    def _end_to_end(self, context: Context, chunks: Chunks, taken: int) -> Chunks:
        """Yield the rows for `split=True`. `taken` is how many tokens of the next sample are in earlier rows.

        The state is that number, and upstream's state from before that sample.
        """
        length, most_segments = self._length_of(""), self.max_segments or self._length_of("")
        unfinished: list[Chunk] = []  # the samples of a row that is not yet full
        tokens, segments, rows_made = -taken, 0, 0  # the first two are of that row
        for chunk in chunks:
            ends = tokens + _bounds(chunk)[1:]
            if ends[-1] < length and segments + chunk.size < most_segments:
                unfinished.append(chunk)
                tokens, segments = int(ends[-1]), segments + chunk.size
                continue
            if unfinished:  # only the samples that finish that row are joined to it, since joining copies them
                used = min(int(np.searchsorted(ends, length)) + 1, most_segments - segments)
                edges = np.array([taken, taken + min(ends[used - 1], length)])
                rows, rest, taken = self._cut_rows(joined([*unfinished, chunk.cut(0, used)]), edges)
                chunk, rows_made = chunk.cut(used - rest.size, chunk.size), rows_made + 1
                yield rows
            bounds = _bounds(chunk)
            edges = self._edges_of_full_rows(bounds, taken)
            if count := len(edges) - 1:
                rows, chunk, taken = self._cut_rows(chunk, edges, _batch_starts(context, 0, rows_made, count))
                rows_made += count
                yield rows
            unfinished = [chunk.detached()] if chunk.size else []
            tokens, segments = int(bounds[-1] - edges[-1]), chunk.size
        if tokens > 0:
            yield self._cut_rows(joined(unfinished), np.array([taken, taken + tokens]))[0]

    def _edges_of_full_rows(self, bounds: Array, taken: int) -> Array:
        """Return where rows start and end among the tokens of samples with these `bounds`, from token `taken` on."""
        length = self._length_of("")
        if not self.max_segments:
            return np.arange(taken, bounds[-1] + 1, length)
        edges = [taken]
        while True:
            after_last = int(np.searchsorted(bounds, edges[-1], "right")) - 1 + self.max_segments
            end = min(edges[-1] + length, bounds[after_last]) if after_last < len(bounds) else edges[-1] + length
            if end > bounds[-1]:
                return np.array(edges)
            edges.append(end)

    def _cut_rows(self, chunk: Chunk, edges: Array, batch_starts: range = range(0)) -> tuple[Chunk, Chunk, int]:
        """Cut the samples into rows, which start and end at these `edges` among all their tokens.

        Returns the rows, the samples that are left, and how many tokens the rows have taken of the first of those.
        """
        assert isinstance(chunk.items, SampleColumns)
        bounds, count = _bounds(chunk), len(edges) - 1
        firsts = np.searchsorted(bounds, edges, "right") - 1  # the sample in which each row starts
        offsets = edges - bounds[firsts]  # and the token of that sample
        counts = np.searchsorted(bounds, edges[1:]) - firsts[:-1]  # how many segments each row has
        sample, row = ranges(firsts[:-1], counts), np.repeat(np.arange(count), counts)  # of each segment
        sizes = np.minimum(bounds[sample + 1], edges[row + 1]) - np.maximum(bounds[sample], edges[row])
        table = origins.packed(chunk.origins[sample], counts, offsets[:-1])
        columns = self._rows(
            chunk.items, int(edges[0]), dict.fromkeys(chunk.items.columns, sizes), counts, batch_starts
        )
        state_after = partial(_state_after, chunk.state_after, chunk.origins, firsts, offsets)
        rest = chunk.cut(int(firsts[-1]), chunk.size)
        return Chunk(columns, table, state_after, chunk.full_passes), rest, int(offsets[-1])

    def _by_best_fit(self, context: Context, samples: Chunks, state: State) -> Chunks:
        """Yield the rows for `split=False`, a window at a time. The state is that of a `Window`."""
        rows_given = 0
        for window, chunk, taken in windows(samples, state, self._take_window, self.label):
            row_of_sample, counts = self._best_fit(context, chunk)
            if self.rotates and context.epoch.iteration:
                shift = derive(context.key, window.number) % len(counts)
                row_of_sample, counts = (row_of_sample + shift) % len(counts), np.roll(counts, shift)
            placed = chunk.take(np.argsort(row_of_sample, kind="stable"), chunk.state_after)
            assert isinstance(placed.items, SampleColumns)
            table = origins.packed(placed.origins, counts, np.zeros_like(counts))
            batch_starts = _batch_starts(context, taken, rows_given, len(counts))
            columns = self._rows(placed.items, 0, token_counts(placed), counts, batch_starts)
            rows = Chunk(columns, table, partial(window.state_after, origins.WaitingItems(table), 0), chunk.full_passes)
            yield rows.cut(taken, rows.size)
            rows_given += rows.size - taken

    def _best_fit(self, context: Context, chunk: Chunk) -> tuple[Array, Array]:
        """Place the samples, longest first. Returns the row of each sample, and how many samples each row has."""
        for name, lengths in token_counts(chunk).items():
            if lengths.max() > (length := self._length_of(name)):
                what = quote(name) if self._by_key else "the sample"
                cause = f"{what} has {lengths.max()} values, more than pack()'s rows of {length}."
                fix = "Raise that length" if self._by_key else "Pass split=True"
                raise context.locate(
                    chunk.origins, BadRow(int(lengths.argmax()), f"{cause} {fix}, or cut it with max_len=.")
                )
        needs, room = self._needs(chunk)
        longest_first = np.argsort(-(needs / room).sum(axis=1), kind="stable")
        rows = np.empty(chunk.size, np.int64)
        core.best_fit(needs[longest_first], room, rows)
        # Rows are renumbered in the order of the samples that opened them, so that they do not come longest first.
        openers = np.empty(chunk.size, np.int64)
        openers[longest_first] = longest_first[np.unique(rows, return_index=True)[1]][rows]
        _, row_of_sample, counts = np.unique(openers, return_inverse=True, return_counts=True)
        return row_of_sample, counts

    def _needs(self, chunk: Chunk) -> tuple[Array, Array]:
        """Return what each sample takes of a row, and what a row has: tokens of each length, and perhaps segments."""
        keys = list(token_counts(chunk).items())[: None if self._by_key else 1]
        needs, room = [lengths for _, lengths in keys], [self._length_of(name) for name, _ in keys]
        if self.max_segments:
            needs, room = [*needs, np.ones(chunk.size, np.int64)], [*room, min(self.max_segments, _WINDOW_SAMPLES)]
        return np.stack(needs, axis=1), np.array(room, np.int64)

    def _take_window(self, samples: PassByPass) -> Chunk | None:
        """Take samples until they need `window_rows` rows in any one way."""
        parts: list[Chunk] = []
        needed, places, is_full = 0, _WINDOW_SAMPLES, False
        while places and not is_full and (available := samples.available()):
            needs, room = self._needs(samples.rest())
            ends = needed + np.cumsum(needs[: min(available, places)], axis=0)
            fills = (ends >= self.window_rows * room).any(axis=1)
            is_full = fills[-1]
            count = int(fills.argmax()) + 1 if is_full else len(ends)
            parts += filter(None, [samples.take(count)])
            needed, places = ends[count - 1], places - count
        return joined(parts) if parts else None

    def _rows(
        self, tokens: SampleColumns, skip: int, sizes: Mapping[str, Array], counts: Array, batch_starts: range
    ) -> SampleColumns:
        """Return the columns of packed rows. Row i has the next `counts[i]` segments of `sizes`, from token `skip` on.

        A later `batch` will probably start its batches at the rows `batch_starts`. If they are large, each gets arrays
        of its own here, and then needs no copy.
        """
        is_large = 8 * max(map(self._length_of, sizes)) * batch_starts.step >= SPLIT_BYTES
        pieces = list(itertools.pairwise(sorted({0, *(batch_starts if is_large else ()), len(counts)})))
        first_segments = [0, *itertools.accumulate(counts.tolist())]
        made: dict[str, list[Array]] = {name: [] for name in sizes}
        for name, column in tokens.columns.items():
            assert isinstance(column, RaggedColumn) and isinstance(column.items, np.ndarray)
            filled = np.add.reduceat(sizes[name], first_segments[:-1])
            first_tokens = list(itertools.accumulate(filled.tolist(), initial=skip))
            added = [key for key in self._added_keys(name) if key not in made]
            for start, stop in pieces:
                shape, values = (
                    (stop - start, self._length_of(name)),
                    column.items[first_tokens[start] : first_tokens[stop]],
                )
                made[name].append(_in_rows(name, values, filled[start:stop], shape, tokens.padding[name]))
                if added:
                    numbers = [np.empty(shape, np.int64) for _ in added]
                    segments = sizes[name][first_segments[start] : first_segments[stop]]
                    core.number_segments(segments, counts[start:stop], *numbers)
                    for key, array in zip(added, numbers, strict=True):
                        made.setdefault(key, []).append(array)
        return SampleColumns(
            {key: arrays[0] if len(pieces) == 1 else SplitArray(arrays) for key, arrays in made.items()}, {}
        )


def _batch_starts(context: Context, first: int, given: int, count: int) -> range:
    """Return where batches will start among rows `first` to `count`, which follow so many `given` ones."""
    return range(0) if context.stream else range(first + -given % context.batch_size, count, context.batch_size)


def _in_rows(name: str, values: Array, filled: Array, shape: tuple[int, int], rule: PadRule | None) -> Array:
    """Return an array whose row i has the next `filled[i]` of the values, and then the pad."""
    if len(values) == shape[0] * shape[1]:
        return values.reshape(shape)
    rows = np.empty(shape, values.dtype)
    core.pad_rows(np.ascontiguousarray(values), filled, values.itemsize, rows)
    try:
        fill_ends(rows, filled, rule and rule.value)
    except DoesNotFit as error:
        raise unfit_pad_error(name, error) from None
    return rows


def _bounds(chunk: Chunk) -> Array:
    """Return where each sample starts among all tokens, and where the last ends. The keys must be equally long."""
    return np.concatenate([[0], np.cumsum(next(iter(token_counts(chunk).values())))])


def _state_after(samples_after: StateAfter, table: Array, firsts: Array, offsets: Array, count: int) -> ChainState:
    before = samples_after(int(firsts[count]))
    return before._replace(state=state_within_input(table[firsts[count] :], int(offsets[count]), before.state))
