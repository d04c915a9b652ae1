"""The stage behind `Chain.pack`: it joins the samples' sequences into rows of one length.

The values of those sequences are called tokens. A segment is the stretch of a row that comes from one sample.
The stage comes first here, and then what checks its samples and turns them into columns of tokens.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch

from torch_tfrecord.columns import SPLIT_BYTES, RaggedColumn, SplitArray, ranges
from torch_tfrecord.dtypes import Array, DoesNotFit
from torch_tfrecord.errors import BadRow, quote, quote_some, require_int
from torch_tfrecord.features import Features, Fixed
from torch_tfrecord.native import core
from torch_tfrecord.order.hashing import derive
from torch_tfrecord.padding import (
    PAD_WITH_ZEROS,
    Padding,
    PadRule,
    ask_for_pads,
    doubt_about,
    require_known_names,
    with_pads,
)
from torch_tfrecord.stages import origins
from torch_tfrecord.stages.base import Context, Stage, Upstream, call_repr, without_empty
from torch_tfrecord.stages.chunk import ChainState, Chunk, Chunks, PassByPass, State, StateAfter, joined
from torch_tfrecord.stages.windows import checking_first, state_within_input, windows
from torch_tfrecord.tensors.conversion import fill_ends, numbers_as_tensor, to_array, unfit_pad_error
from torch_tfrecord.tensors.sample import SampleColumns, padding_of

# Best fit looks at so many rows' worth of tokens at a time, but no more samples. Changing these changes users' orders.
_WINDOW_ROWS = 128
_WINDOW_SAMPLES = 2**16
# All streams' windows together hold so many rows, unless that would leave one fewer than it needs to fill them well.
_ROWS_OF_STREAMS, _LEAST_WINDOW_ROWS = 2048, 32

_ADDED_KEYS = ("segment_ids", "positions")

# The features that are declared as lists of a fixed length, as pairs of a name and that length.
_FixedLengths: TypeAlias = set[tuple[str, int]]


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
        return [f"{name}_{added}" if self._by_key else added for added in _ADDED_KEYS]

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
        convert = partial(_as_tokens, context, self.keys, tuple(self.pad or ()), self._by_key)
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
            columns = self._rows(placed.items, 0, _token_counts(placed), counts, batch_starts)
            rows = Chunk(columns, table, partial(window.state_after, origins.WaitingItems(table), 0), chunk.full_passes)
            yield rows.cut(taken, rows.size)
            rows_given += rows.size - taken

    def _best_fit(self, context: Context, chunk: Chunk) -> tuple[Array, Array]:
        """Place the samples, longest first. Returns the row of each sample, and how many samples each row has."""
        for name, lengths in _token_counts(chunk).items():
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
        keys = list(_token_counts(chunk).items())[: None if self._by_key else 1]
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
    return np.concatenate([[0], np.cumsum(next(iter(_token_counts(chunk).values())))])


def _state_after(samples_after: StateAfter, table: Array, firsts: Array, offsets: Array, count: int) -> ChainState:
    before = samples_after(int(firsts[count]))
    return before._replace(state=state_within_input(table[firsts[count] :], int(offsets[count]), before.state))


# From samples of any form to ragged columns of the keys to join. Keys and pads are checked here, before the first row.


def _token_counts(chunk: Chunk) -> dict[str, Array]:
    """Return for each key how many tokens each sample has, in a chunk from `_as_tokens`."""
    assert isinstance(chunk.items, SampleColumns)
    return {name: column.lengths for name, column in chunk.items.columns.items() if isinstance(column, RaggedColumn)}


def _as_tokens(
    context: Context, keys: tuple[str, ...] | None, padded: tuple[str, ...], by_key: bool, chunks: Iterable[Chunk]
) -> Chunks:
    """Yield chunks with a ragged column for each of `keys`, and without the samples in which all those are empty.

    Without `keys`, the first sample chooses them. `padded` are the keys that `pack(pad=)` names. With `by_key`,
    each key has rows of its own length, so the keys of a sample need not be equally long.
    """
    padding: Padding = {}  # of the keys to join, once they are known
    fixed = set() if keys else _declared_lengths(context)
    checked: list[tuple[list[str], Padding]] = []  # the column names and pads of earlier chunks, which seldom differ
    for chunk in chunks:
        try:
            columnar = chunk.items if isinstance(chunk.items, SampleColumns) else None
            found = columnar.padding if columnar else padding_of(_dicts(chunk))
            kind = (list(columnar.columns) if columnar else [], found)
            if is_new := kind not in checked:
                checked.append(kind)
            names = tuple(padding) or keys or _variable_keys(chunk, fixed)
            if (is_new or not columnar) and not by_key:
                _require_no_others(_dicts(chunk.cut(0, 1) if columnar else chunk), None if keys else names, fixed)
            columns = {name: _column(chunk, name) for name in names}
            if not by_key:
                _require_equal_lengths(columns)
        except BadRow as bad:
            raise context.locate(chunk.origins, bad) from None
        if is_new:
            rules = _pad_rules(with_pads(found, context.hints.pad), names, padded)
            if len(names) > 1:
                # If a function stands before the next batch, that batch's pad= may name a key that is yet to be made.
                pad = context.hints.pad if context.hints.try_joining else None
                require_known_names(with_pads(found, pad), chunk.cut(0, 1).as_list()[0])
            padding = padding or rules
        tokens = chunk._replace(items=SampleColumns(dict(columns), padding))
        yield tokens.kept(np.any([column.lengths for column in columns.values()], axis=0))


def _pad_rules(rules: Padding, names: Sequence[str], padded: Sequence[str]) -> Padding:
    """Return the rule for each key to join.

    A sole key may be padded with 0 unasked, since "segment_ids" shows where. Among several keys one is likely the
    labels, for which 0 is a real value, so a doubtful pad is refused.
    """
    if unknown := [name for name in padded if name not in names]:
        raise ValueError(f"pad= names {quote(unknown[0])}, but pack() joins: {quote_some(names)}. Correct the name.")
    doubts = {name: doubt for name in names if (doubt := doubt_about(name, rules))}
    if doubts and len(names) > 1:
        raise ask_for_pads(doubts, "pack()")
    return {name: rules.get(name) or PAD_WITH_ZEROS for name in names}


def _dicts(chunk: Chunk) -> list[Any]:
    """Return the chunk's samples. Raises `BadRow` for one that is no dict."""
    samples = chunk.as_list()
    for row, sample in enumerate(samples):
        if not isinstance(sample, Mapping):
            raise BadRow(row, f"pack() joins the keys of dicts, but the item is a {type(sample).__name__}.")
    return samples


def _declared_lengths(context: Context) -> _FixedLengths:
    """Return the features of this pipeline's datasets that are lists of a fixed length, and so not sequences."""
    features = [source.format.features for source in context.pipeline_sources]
    storages = [(name, spec.storage) for specs in features for name, spec in specs.items()]
    shapes = [(name, storage.decoded[1]) for name, storage in storages if not (storage.many or storage.steps)]
    return {(name, shape[0]) for name, shape in shapes if shape and len(shape) == 1}


def _variable_keys(chunk: Chunk, fixed: _FixedLengths) -> list[str]:
    """Return the keys to join where the user gave none: those that are sequences in the first sample."""
    (sample,) = _dicts(chunk.cut(0, 1))
    names = [name for name, value in sample.items() if _varies(name, value, fixed)]
    if isinstance(chunk.items, SampleColumns):  # an empty list of words looks like one of numbers
        names = [name for name in names if not isinstance(sample[name], list)]
    if not names:
        cause = f"pack() found no list of numbers whose length varies, among: {quote_some(map(str, sample))}."
        raise BadRow(0, f"{cause} Declare one as VarLen, or pass keys=.")
    return names


def _varies(name: str, value: Any, fixed: _FixedLengths) -> bool:
    return _is_sequence(value) and (name, len(value)) not in fixed


def _require_no_others(samples: list[Any], chosen: Sequence[str] | None, fixed: _FixedLengths) -> None:
    """Refuse a key that `pack` would overwrite. If the first sample chose the keys, also refuse any other sequence."""
    for row, sample in enumerate(samples):
        for name in sample:
            if name in _ADDED_KEYS:
                cause = f"pack() adds {quote(name)}, which the sample has already."
                raise BadRow(row, f"{cause} Rename it or leave it out, in a map() before pack().")
            if chosen is None or name in chosen or not _varies(name, value := sample[name], fixed):
                continue
            if not isinstance(value, list | tuple) or value:  # an empty list may be one of words
                declared = any(name == fixed_name for fixed_name, _ in fixed)
                cause = "is declared with a fixed length, but varies" if declared else "is a list in only some samples"
                raise BadRow(row, f"{quote(name)} {cause}. Tell pack() whether to join it, with keys=.")


def _is_sequence(value: Any) -> bool:
    """Whether the value is a flat list or array of numbers. A list is judged by its first item."""
    if isinstance(value, list | tuple):
        return all(isinstance(item, int | float) or _is_array(item, 0) for item in value[:1])
    return _is_array(value, 1)


def _is_array(value: Any, axes: int) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray | np.number | np.bool_) and value.ndim == axes


def _column(chunk: Chunk, name: str) -> RaggedColumn:
    """Return one key of all samples as a ragged column, without making samples where that can be avoided."""
    column = chunk.items.columns.get(name) if isinstance(chunk.items, SampleColumns) else None
    if isinstance(column, RaggedColumn) and isinstance(column.items, np.ndarray) and column.items.ndim == 1:
        return column
    if isinstance(column, np.ndarray) and column.ndim == 2:
        return RaggedColumn(column.reshape(-1), np.full(len(column), column.shape[1]))
    if isinstance(column, list) and all(isinstance(row, np.ndarray) and row.ndim == 1 for row in column):
        rows = column
    else:
        rows = [_sequence(row, sample, name) for row, sample in enumerate(_dicts(chunk))]
    return RaggedColumn(np.concatenate([row for row in rows if len(row)] or rows), np.array(list(map(len, rows))))


def _sequence(row: int, sample: Mapping[str, Any], name: str) -> Array:
    if name not in sample:
        raise BadRow(row, f"pack() joins {quote(name)}, but the sample has: {quote_some(map(str, sample))}.")
    value = sample[name]
    if not _is_sequence(value):
        raise BadRow(row, f"pack() joins lists of numbers, which {quote(name)} is not. Leave it out of keys=.")
    value = numbers_as_tensor(value) if isinstance(value, list | tuple) else value
    array = to_array(value) if isinstance(value, torch.Tensor) else value
    if array is None:
        cause = f"pack() cannot join {quote(name)}, which is sparse, is on a GPU, has a gradient or has a rare dtype."
        raise BadRow(row, f"{cause} Convert it, or leave it out of keys=.")
    return array


def _require_equal_lengths(columns: Mapping[str, RaggedColumn]) -> None:
    first, *others = columns
    expected = columns[first].lengths
    for name in others:
        lengths = columns[name].lengths
        if (lengths != expected).any():
            row = int((lengths != expected).argmax())
            cause = f"{quote(first)} has {expected[row]} values and {quote(name)} has {lengths[row]}."
            fix = "name them with keys=, or give each a length of its own, in a dict."
            raise BadRow(row, f"{cause} The keys that pack() joins must be equally long: {fix}")
