"""Joining sequences into rows of one length.

The sequences that `pack` joins, as ragged columns, whatever form the samples have.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from torch_tfrecord.columns import PIECE_BYTES, Columns, Pieces, Ragged, ranges
from torch_tfrecord.dtypes import Array, DoesNotFit
from torch_tfrecord.errors import BadRow, quote, quote_some, require_int
from torch_tfrecord.native import core
from torch_tfrecord.order.hashing import derive
from torch_tfrecord.padding import ZEROS, Padding, PadRule, ask_for_pads, doubt_about, require_known_names, with_pads
from torch_tfrecord.stages import origins
from torch_tfrecord.stages import windows as replay
from torch_tfrecord.stages.base import Context, Stage, Upstream, spelled, without_empty
from torch_tfrecord.stages.chunk import ChainState, Chunk, Chunks, PassByPass, State, StateAfter, joined
from torch_tfrecord.stages.windows import windows
from torch_tfrecord.tensors.conversion import fill_ends, of_numbers, to_array, unfit_pad
from torch_tfrecord.tensors.sample import SampleColumns, padding_of

ADDED = ("segment_ids", "positions")


def as_tokens(
    context: Context, keys: tuple[str, ...] | None, padded: tuple[str, ...], chunks: Iterable[Chunk]
) -> Chunks:
    """Chunks of just the `keys`, without the samples in which they are empty. `pack(pad=)` names the `padded`."""
    padding: Padding = {}
    fixed = set() if keys else _declared_lengths(context)
    checked: list[tuple[list[str], Padding]] = []  # the keys and rules of earlier chunks, of which there are few
    for chunk in chunks:
        try:
            block = chunk.items if isinstance(chunk.items, SampleColumns) else None
            kind = (list(block.columns), block.padding) if block else ([], padding_of(_dicts(chunk)))
            if is_new := kind not in checked:
                checked.append(kind)
            names = tuple(padding) or keys or _variable_keys(chunk, fixed)
            if is_new or not block:
                _require_no_others(_dicts(chunk.cut(0, 1) if block else chunk), None if keys else names, fixed)
            columns: Columns = {name: _column(chunk, name) for name in names}
            _require_equal(columns)
        except BadRow as bad:
            raise context.locate(chunk.origins, bad) from None
        if is_new:
            rules = _rules(with_pads(kind[1], context.pad), names, padded)
            if len(names) > 1:  # a later batch's pad= may be for a key that a function is yet to make
                require_known_names(
                    with_pads(kind[1], context.pad if context.try_joining else None), chunk.cut(0, 1).as_list()[0]
                )
            padding = padding or rules
        yield chunk._replace(items=SampleColumns(columns, padding)).kept(lengths_of(columns) > 0)


def _rules(rules: Padding, names: Sequence[str], padded: Sequence[str]) -> Padding:
    """A sole key may be padded with 0, since "segment_ids" shows where. Among several, one is likely the labels."""
    if unknown := [name for name in padded if name not in names]:
        raise ValueError(f"pad= names {quote(unknown[0])}, but pack() joins: {quote_some(names)}. Correct the name.")
    doubts = {name: doubt for name in names if (doubt := doubt_about(name, rules))}
    if doubts and len(names) > 1:
        raise ask_for_pads(doubts, "pack()")
    return {name: rules.get(name) or ZEROS for name in names}


def lengths_of(columns: Columns) -> Array:
    column = next(iter(columns.values()))
    assert isinstance(column, Ragged)
    return column.lengths


def _dicts(chunk: Chunk) -> list[Any]:
    samples = chunk.as_list()
    for row, sample in enumerate(samples):
        if not isinstance(sample, Mapping):
            raise BadRow(row, f"pack() joins the keys of dicts, but the item is a {type(sample).__name__}.")
    return samples


def _declared_lengths(context: Context) -> set[tuple[str, int]]:
    """The names of the features that are lists of a fixed length, each with that length."""
    storages = [(name, spec.storage) for source in context.own_sources for name, spec in source.format.features.items()]
    shapes = [(name, storage.decoded[1]) for name, storage in storages if not (storage.many or storage.steps)]
    return {(name, shape[0]) for name, shape in shapes if shape and len(shape) == 1}


def _variable_keys(chunk: Chunk, fixed: set[tuple[str, int]]) -> list[str]:
    (sample,) = _dicts(chunk.cut(0, 1))
    names = [name for name, value in sample.items() if _varies(name, value, fixed)]
    if isinstance(chunk.items, SampleColumns):  # an empty list of words looks like one of numbers
        names = [name for name in names if not isinstance(sample[name], list)]
    if not names:
        cause = f"pack() found no list of numbers whose length varies, among: {quote_some(map(str, sample))}."
        raise BadRow(0, f"{cause} Declare one as VarLen, or pass keys=.")
    return names


def _varies(name: str, value: Any, fixed: set[tuple[str, int]]) -> bool:
    return _is_sequence(value) and (name, len(value)) not in fixed


def _require_no_others(samples: list[Any], joined: Sequence[str] | None, fixed: set[tuple[str, int]]) -> None:
    """No key may be overwritten. Where the first sample chose the `joined` keys, no later one may have more to join."""
    for row, sample in enumerate(samples):
        for name in sample:
            if name in ADDED:
                cause = f"pack() adds {quote(name)}, which the sample has already."
                raise BadRow(row, f"{cause} Rename it or leave it out, in a map() before pack().")
            if joined is None or name in joined or not _varies(name, value := sample[name], fixed):
                continue
            if not isinstance(value, list | tuple) or value:  # an empty list may be one of words
                declared = any(name == one for one, _ in fixed)
                cause = "is declared with a fixed length, but varies" if declared else "is a list in only some samples"
                raise BadRow(row, f"{quote(name)} {cause}. Tell pack() whether to join it, with keys=.")


def _is_sequence(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(isinstance(item, int | float) or _is_array(item, 0) for item in value[:1])
    return _is_array(value, 1)


def _is_array(value: Any, axes: int) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray | np.number | np.bool_) and value.ndim == axes


def _column(chunk: Chunk, name: str) -> Ragged:
    column = chunk.items.columns.get(name) if isinstance(chunk.items, SampleColumns) else None
    if isinstance(column, Ragged) and isinstance(column.items, np.ndarray) and column.items.ndim == 1:
        return column
    if isinstance(column, np.ndarray) and column.ndim == 2:
        return Ragged(column.reshape(-1), np.full(len(column), column.shape[1]))
    if isinstance(column, list) and all(isinstance(row, np.ndarray) and row.ndim == 1 for row in column):
        rows = column
    else:
        rows = [_sequence(row, sample, name) for row, sample in enumerate(_dicts(chunk))]
    return Ragged(np.concatenate([row for row in rows if len(row)] or rows), np.array(list(map(len, rows))))


def _sequence(row: int, sample: Mapping[str, Any], name: str) -> Array:
    if name not in sample:
        raise BadRow(row, f"pack() joins {quote(name)}, but the sample has: {quote_some(map(str, sample))}.")
    value = sample[name]
    if not _is_sequence(value):
        raise BadRow(row, f"pack() joins lists of numbers, which {quote(name)} is not. Leave it out of keys=.")
    value = of_numbers(value) if isinstance(value, list | tuple) else value
    array = to_array(value) if isinstance(value, torch.Tensor) else value
    if array is None:
        cause = f"pack() cannot join {quote(name)}, which is sparse, is on a GPU, has a gradient or has a rare dtype."
        raise BadRow(row, f"{cause} Convert it, or leave it out of keys=.")
    return array


def _require_equal(columns: Columns) -> None:
    (first, *others), lengths = columns, lengths_of(columns)
    for name in others:
        own = lengths_of({name: columns[name]})
        if (own != lengths).any():
            row = int((own != lengths).argmax())
            cause = f"{quote(first)} has {lengths[row]} values and {quote(name)} has {own[row]}."
            raise BadRow(row, f"{cause} The keys that pack() joins must be equally long: name them with keys=.")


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

    def open(self, context: Context, upstream: Upstream, state: State) -> Chunks:
        context = replace(context, pad={**(context.pad or {}), **(self.pad or {})})
        convert = partial(as_tokens, context, self.keys, tuple(self.pad or ()))
        trying = replace(context, try_joining=lambda firsts: list(convert(firsts)))
        chunks = upstream(trying, state["upstream"] if state else None)
        tokens = without_empty(convert(chunks), "pack(), which leaves out empty sequences")
        if self.split:
            return self._end_to_end(
                context, replay.checking_first(state, tokens, self.label), state["taken"] if state else 0
            )
        return self._by_best_fit(context, tokens, state)

    def _end_to_end(self, context: Context, chunks: Chunks, taken: int) -> Chunks:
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
                    chunk, taken, count, range(-made % context.batch_size, count, context.batch_size)
                )
                made += count
                yield rows
            parts = [chunk.detached()] if chunk.size else []
        if held > 0:
            yield self._cut_rows(joined(parts), taken, 1)[0]

    def _cut_rows(self, chunk: Chunk, taken: int, count: int, batches: range = range(0)) -> tuple[Chunk, Chunk, int]:
        """`count` rows, the samples that are left, and how many tokens the rows have taken of the first of those."""
        assert isinstance(chunk.items, SampleColumns)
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

    def _by_best_fit(self, context: Context, samples: Chunks, state: State) -> Chunks:
        given = 0
        for window, chunk, taken in windows(samples, state, self._window, self.label):
            lengths = _lengths(chunk)
            if lengths.max() > self.row_length:
                cause = f"the sample has {lengths.max()} values, more than pack()'s rows of {self.row_length}."
                bad = BadRow(int(lengths.argmax()), f"{cause} Pass split=True, or cut it with max_len=.")
                raise context.locate(chunk.origins, bad)
            longest_first = np.argsort(-lengths, kind="stable")
            rows = np.empty(chunk.size, np.int64)
            core.best_fit(lengths[longest_first], self.row_length, rows)
            # Rows come in the order of the samples that opened them, and not longest first.
            openers = np.empty(chunk.size, np.int64)
            openers[longest_first] = longest_first[np.unique(rows, return_index=True)[1]][rows]
            _, places, counts = np.unique(openers, return_inverse=True, return_counts=True)
            if self.rolls and context.epoch.iteration:
                roll = derive(context.key, window.number) % len(counts)
                places, counts = (places + roll) % len(counts), np.roll(counts, roll)
            placed = chunk.take(np.argsort(places, kind="stable"), chunk.position)
            assert isinstance(placed.items, SampleColumns)
            table = origins.packed(placed.origins, counts, np.zeros_like(counts))
            batches = range(taken + -given % context.batch_size, len(counts), context.batch_size)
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

    def _rows(self, tokens: SampleColumns, skip: int, sizes: Array, counts: Array, batches: range) -> SampleColumns:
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
            return SampleColumns(dict(pieces[0]), {})
        return SampleColumns({name: Pieces([piece[name] for piece in pieces]) for name in pieces[0]}, {})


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
    assert isinstance(chunk.items, SampleColumns)
    return lengths_of(chunk.items.columns)


def _after(position: StateAfter, table: Array, firsts: Array, offsets: Array, count: int) -> ChainState:
    before = position(int(firsts[count]))
    return before._replace(state=replay.within(table[firsts[count] :], int(offsets[count]), before.state))
