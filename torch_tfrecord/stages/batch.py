"""The stages behind `Chain.batch`, `batch_size=` and `Chain.bucket`, which pad and stack samples into batches."""

from __future__ import annotations

import bisect
import operator
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from torch_tfrecord.columns import RaggedColumn, ranges
from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import BadRow, quote, quote_some, require_int
from torch_tfrecord.features import Features
from torch_tfrecord.order.hashing import derive, fold, permutation
from torch_tfrecord.padding import PAD_WITH_ZEROS, Padding, PadRule, with_pads
from torch_tfrecord.stages import origins
from torch_tfrecord.stages.base import Context, Stage, Upstream, call_repr
from torch_tfrecord.stages.chunk import ChainState, Chunk, Chunks, ItemQueue, State, StateAfter
from torch_tfrecord.stages.functions import Function, items_to_look_at
from torch_tfrecord.stages.windows import windows
from torch_tfrecord.tensors.collation import BuiltBatches, require_keys_alike, stack_samples
from torch_tfrecord.tensors.conversion import to_batches
from torch_tfrecord.tensors.sample import SampleColumns, padding_of
from torch_tfrecord.tensors.transport import deferred_batches

_STACKING = Function(stack_samples, "batching")  # so that its errors name their record


@dataclass(frozen=True, repr=False)
class Batch(Stage):
    """It has no state: the state after n batches is upstream's after n times their size."""

    size: int
    drop_last: bool = False
    pad: Mapping[str, Any] | None = None
    collate: Function | None = None
    deferred: bool = False  # the batches go straight to another process, and become tensors only there
    lazy: bool = False  # they go straight to an iterator, which calls each `BuiltBatch` as it hands it over

    name = "batch"
    makes_batches = True

    def __post_init__(self) -> None:
        require_int("A batch's size", self.size, 1)
        with_pads({}, self.pad)
        if self.pad is not None and self.collate:
            raise ValueError("Pass pad= or collate_fn=, not both. A collate_fn can call tfr.collate(samples, pad=...).")

    def __repr__(self) -> str:
        collate = self.collate and self.collate.function
        return call_repr(self.name, self.size, drop_last=self.drop_last, pad=self.pad, collate_fn=collate)

    def setting(self) -> dict[str, Any]:
        return {"batch_size": int(self.size), "drop_last": bool(self.drop_last)}

    def length(self, count: int) -> int:
        return count // self.size if self.drop_last else -(-count // self.size)

    @property
    def group(self) -> int:
        return int(self.size)

    def features_after(self, features: Features) -> Features:
        return {} if self.collate else features

    def padding_after(self, padding: Padding) -> Padding:
        return with_pads(padding, self.pad)

    def open(self, context: Context, upstream: Upstream, state: State) -> Chunks:
        try_joining = None if self.collate or self.size == 1 else _require_same_keys
        samples = ItemQueue(upstream(context.with_hints(pad=self.pad, try_joining=try_joining), state))
        while available := samples.available():
            # Columns become many batches in one go. Samples become one at a time, so that an error comes in its turn.
            several = not self.collate and available >= 2 * self.size and samples.holds_columns
            chunk = samples.take(available - available % self.size if several else self.size)
            if chunk is None or (chunk.size < self.size and self.drop_last):
                return
            size, items = min(self.size, chunk.size), chunk.items
            if isinstance(items, BuiltBatches) and items.size == size and items.pad is self.pad:
                batches: list[Any] = items.batches if self.lazy else [batch() for batch in items.batches]
                table = origins.batched(chunk.origins, size)
            else:
                if self.collate:
                    batches = [self.collate.call(context, chunk.origins[0], chunk.as_list())]
                else:
                    batches = stacked(context, chunk, size, self.pad, self.deferred)
                table = origins.grouped(chunk.origins, np.full(len(batches), size))
            yield Chunk(batches, table, partial(_state_after, chunk.state_after, size), chunk.full_passes)


def stacked(
    context: Context, chunk: Chunk, size: int, pad: Mapping[str, Any] | None, deferred: bool = False
) -> list[Any]:
    """Return a batch for each `size` rows of a chunk of columns, or a single batch of a chunk of samples."""
    if isinstance(chunk.items, list):
        return [_STACKING.guarded(context, chunk.origins[0], stack_samples, chunk.items, pad)]
    try:
        make = deferred_batches if deferred else to_batches
        return make(chunk.items.columns, with_pads(chunk.items.padding, pad), size)
    except BadRow as bad:
        raise context.locate(chunk.origins, bad) from None


def _require_same_keys(chunks: list[Chunk]) -> None:
    """Raise if the first items of these chunks are dicts with different keys, which cannot share a batch."""
    items = [chunk.items.columns if isinstance(chunk.items, SampleColumns) else chunk.items[0] for chunk in chunks]
    if all(isinstance(item, Mapping) for item in items):
        require_keys_alike(items)


def _state_after(samples_after: StateAfter, size: int, count: int) -> ChainState:
    return samples_after(count * size)


@dataclass(frozen=True, repr=False)
class Bucket(Stage):
    """Takes a window of samples, sorts them by length, cuts them into batches, and gives those in random order.

    Samples of similar length need little padding. Its state is that of a `Window`.
    """

    key: str | Function  # a function gives a sample's length
    batch_size: int | None
    max_tokens: int | None
    window: int
    pad: Mapping[str, Any] | None

    name = "bucket"
    keeps_count = False
    makes_batches = True
    reorders = True

    def __post_init__(self) -> None:
        if not isinstance(self.key, str | Function):
            raise TypeError(
                f"bucket() takes the key whose length counts, or a function that gives it, not {self.key!r}."
            )
        if self.batch_size is None and self.max_tokens is None:
            raise ValueError("bucket() needs batch_size=, max_tokens= or both.")
        for name in "batch_size", "max_tokens":
            if getattr(self, name) is not None:
                require_int(name, getattr(self, name), 1)
        require_int("window (a batch's size, or more)", self.window, self.batch_size or 1)
        with_pads({}, self.pad)

    def __repr__(self) -> str:
        sizes = {"batch_size": self.batch_size, "max_tokens": self.max_tokens, "window": self.window}
        return call_repr(self.name, self.key if isinstance(self.key, str) else self.key.function, **sizes, pad=self.pad)

    def setting(self) -> dict[str, Any]:
        sizes = {name: getattr(self, name) for name in ("batch_size", "max_tokens", "window")}
        return {"bucket": self.key if isinstance(self.key, str) else "a function"} | {
            name: size and int(size) for name, size in sizes.items()
        }

    def padding_after(self, padding: Padding) -> Padding:
        return with_pads(padding, self.pad)

    def open(self, context: Context, upstream: Upstream, state: State) -> Chunks:
        asking = context.with_hints(pad=self.pad, try_joining=_require_same_keys)
        chunks = upstream(asking, state["upstream"] if state else None)
        for window, chunk, taken in windows(chunks, state, lambda samples: samples.take(self.window), self.label):
            by_length, edges = self._sorted_batches(context, chunk)
            # The rank is not in the key, so at each step all ranks have batches of about the same length.
            key = derive(context.key, context.reader_id.worker, context.hints.record_kind, window.number)
            order = permutation(key, len(edges) - 1)
            starts, sizes = edges[order], np.diff(edges)[order]
            table = origins.grouped(chunk.origins[by_length[ranges(starts, sizes)]], sizes)
            waiting = origins.WaitingItems(table)
            for at in range(taken, len(order)):
                members = chunk.take(by_length[starts[at] : starts[at] + sizes[at]], chunk.state_after)
                batches = stacked(context, members, members.size, self.pad)
                yield Chunk(batches, table[at : at + 1], partial(window.state_after, waiting, at), chunk.full_passes)

    def _sorted_batches(self, context: Context, chunk: Chunk) -> tuple[Array, Array]:
        """Return a window's rows sorted by length, and the edges at which that list is cut into batches."""
        rule = self._rule(chunk)
        try:
            lengths = self._lengths(context, chunk, rule)
        except BadRow as bad:
            raise context.locate(chunk.origins, bad) from None
        # Equal lengths would bring a sample's copies together, so first copies are batched apart from later ones.
        copies = self._copy_numbers(chunk.origins)
        by_length = np.lexsort((lengths, copies))
        padded_lengths = np.maximum(lengths[by_length], rule.length or 0)
        groups = np.split(padded_lengths, np.cumsum(np.bincount(copies))[:-1])
        sizes = [size for group in groups for size in self._batch_sizes(group.tolist())]
        return by_length, np.cumsum([0, *sizes])

    def _copy_numbers(self, table: Array) -> Array:
        """Return for each sample how often it comes earlier in the window, from other passes."""
        numbers = np.zeros(len(table), np.int64)
        if np.ptp(table[:, origins.PASS]):
            ids = fold(0, *table[:, [origins.DATASET, origins.SHARD, origins.NUMBER, origins.BRANCH]].T)
            order = np.argsort(ids, kind="stable")
            numbers[order] = np.arange(len(table)) - np.searchsorted(ids[order], ids[order])
        return numbers

    def _rule(self, chunk: Chunk) -> PadRule:
        """Return how the key will be padded. That says which axis is its length, and whether that is fixed."""
        if not isinstance(self.key, str):
            return PAD_WITH_ZEROS
        if isinstance(chunk.items, SampleColumns):
            padding = chunk.items.padding
        else:
            padding = padding_of(chunk.items) if isinstance(chunk.items[0], Mapping) else {}
        rule = with_pads(padding, self.pad).get(self.key) or PAD_WITH_ZEROS
        if self.max_tokens and rule.length and rule.length > self.max_tokens:
            cause = f"pad= gives {quote(self.key)} a length of {rule.length}"
            raise ValueError(f"{cause}, over bucket()'s max_tokens={self.max_tokens}. Raise that, or lower length=.")
        return rule

    def _lengths(self, context: Context, chunk: Chunk, rule: PadRule) -> Array:
        """Return each sample's length. Raises `BadRow` for one that has none, or is too long."""
        key, columns = self.key, chunk.items.columns if isinstance(chunk.items, SampleColumns) else {}
        if not isinstance(key, str):
            results = map(partial(key.call, context), chunk.origins, items_to_look_at(chunk))
            lengths = np.array([_as_length(row, result) for row, result in enumerate(results)])
        elif isinstance(column := columns.get(key), RaggedColumn) and not rule.axis:
            lengths = column.lengths
        else:
            lengths = np.array([_length_of(key, row, sample, rule.axis) for row, sample in enumerate(chunk.as_list())])
        if self.max_tokens and lengths.max() > self.max_tokens:
            what = quote(key) if isinstance(key, str) else "the sample"
            cause = f"{what} has length {lengths.max()}, over bucket()'s max_tokens={self.max_tokens}."
            raise BadRow(int(lengths.argmax()), f"{cause} Raise that, or cut it with max_len= or a map().")
        return lengths

    def _batch_sizes(self, lengths: list[int]) -> Iterator[int]:
        """Cut sorted lengths into the largest batches that are allowed. A batch's last sample sets its width."""
        start = 0
        while start < len(lengths):
            sizes = range(1, min(self.batch_size or len(lengths), len(lengths) - start) + 1)
            if self.max_tokens:
                sizes = sizes[: bisect.bisect_right(sizes, self.max_tokens, key=lambda n: n * lengths[start + n - 1])]
            yield sizes[-1]
            start += sizes[-1]


def _length_of(key: str, row: int, sample: Any, axis: int) -> int:
    if not isinstance(sample, Mapping) or key not in sample:
        found = f"has: {quote_some(map(str, sample))}" if isinstance(sample, Mapping) else "is not a dict"
        raise BadRow(row, f"bucket() goes by {quote(key)}, but the sample {found}.")
    try:
        return int(np.shape(sample[key])[axis]) if axis else len(sample[key])
    except (TypeError, ValueError, IndexError):
        found = f"no axis {axis}. Correct pad=" if axis else "no length. Name a list"
        raise BadRow(row, f"bucket() goes by {quote(key)}, which has {found}.") from None


def _as_length(row: int, result: Any) -> int:
    with suppress(TypeError):
        if (length := operator.index(result)) >= 0:
            return length
    raise BadRow(row, f"bucket()'s function gave {result!r:.80}. Return the sample's length, as a whole number.")
