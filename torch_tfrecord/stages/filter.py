"""The stages behind `Chain.filter`, `filter=` and `Chain.split`, which keep some items and drop the others.

Each makes a mask for each chunk. `_selected` takes those, and does all that a stage which drops items must.
"""

from __future__ import annotations

import itertools
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeGuard

import numpy as np
import torch

from torch_tfrecord.columns import Column, RaggedColumn, join, ranges, unsplit
from torch_tfrecord.dtypes import Array, widen
from torch_tfrecord.errors import BadRow, quote, quote_some, require_int
from torch_tfrecord.features import Features
from torch_tfrecord.native import core
from torch_tfrecord.order.hashing import SPLIT, as_fractions, derive, fold
from torch_tfrecord.order.shares import ASSIGNED
from torch_tfrecord.records import Records
from torch_tfrecord.stages import origins
from torch_tfrecord.stages.base import Context, Stage, Upstream, call_repr, without_empty
from torch_tfrecord.stages.batch import stacked
from torch_tfrecord.stages.chunk import SAMPLES_AT_ONCE, Chunk, Chunks, ItemQueue, State, joined
from torch_tfrecord.stages.epoch_size import DropCounter
from torch_tfrecord.stages.functions import FunctionStage, call_on_items, items_to_look_at
from torch_tfrecord.stages.mix import Mix
from torch_tfrecord.stages.pipeline import Pipeline
from torch_tfrecord.tensors.plain import columns_of
from torch_tfrecord.tensors.sample import Sample, SampleColumns, padding_of

HOW_TO_COMPARE = (
    'In a sample, scalars are tensors, and text that is not declared as "str" is bytes. So compare with b"cat", and '
    'look up int(sample["label"]) in a set. dataset.take(1) shows a sample.'
)
_MOST_PADDED_ROWS = 1024  # in what a batched function gets, since one long list makes every row as long

_TOO_SMALL_A_PART = (
    "There are too few records, or values of by=, for so small a fraction. Raise it, or try another seed."
)


@dataclass(frozen=True, repr=False)
class Filter(FunctionStage):
    keys: tuple[str, ...] | None = None
    batched: bool = False

    name = "filter"
    keeps_count = False
    keeps_columns = True
    drops_inputs = True

    def __post_init__(self) -> None:
        if not isinstance(self.batched, bool):
            raise TypeError(f"batched must be True or False, not {self.batched!r}.")
        if self.batched and self.function.rng:
            cause = "The batches of filter(batched=True) have no set size, so random numbers could not be repeated."
            raise ValueError(f"{cause} Leave out batched=, or take a random part with split().")

    def __repr__(self) -> str:
        function, keys = self.function, self.keys and list(self.keys)
        return call_repr(self.name, function.function, keys=keys, batched=self.batched, rng=function.rng)

    @property
    def label(self) -> str:
        return self.function.name

    @property
    def selects_by(self) -> tuple[str, ...] | None:
        return self.keys

    def setting(self) -> dict[str, Any]:
        return {"filter": True}

    def features_after(self, features: Features) -> Features:
        return features

    def open(self, context: Context, upstream: Upstream, state: State) -> Chunks:
        masks = self._masks_by_batch if self.batched else self._masks_by_item
        return _selected(self, context, state, masks(context, upstream(context, state)), HOW_TO_COMPARE)

    def _masks_by_item(self, context: Context, chunks: Chunks) -> Iterator[tuple[Chunk, Array]]:
        size = min(context.batch_size, SAMPLES_AT_ONCE) if context.timed else SAMPLES_AT_ONCE
        slices = (part for chunk in chunks for part in chunk.slices(size))
        keeps = partial(self._keeps, context)
        for chunk, mask in call_on_items(
            context, slices, keeps, lambda part: items_to_look_at(self._seen(context, part))
        ):
            yield chunk, np.array(mask)

    def _keeps(self, context: Context, origin: Array, item: Any) -> bool:
        result = self.function.call(context, origin, item)
        return bool(self.function.guarded(context, origin, bool, result))  # `bool` raises for a tensor of many values

    def _masks_by_batch(self, context: Context, chunks: Chunks) -> Iterator[tuple[Chunk, Array]]:
        with closing(context.threads.map(partial(self._with_mask, context), _in_batches(context, chunks))) as results:
            yield from results

    def _with_mask(self, context: Context, chunk: Chunk) -> tuple[Chunk, Array]:
        seen = self._seen(context, chunk)
        if isinstance(seen.items, SampleColumns):  # the function may change its batch, and the columns go on
            copies = {name: join([column]) for name, column in seen.items.columns.items()}
            seen = seen._replace(items=SampleColumns(copies, seen.items.padding))
        try:
            (batch,) = stacked(context, seen, seen.size, None)
        except ValueError as error:
            error.add_note("That batch was for filter(batched=True). Pass it keys=, with only those that it needs.")
            raise
        result = self.function.call(context, origins.as_one(chunk.origins), batch)
        mask = result.numpy(force=True) if isinstance(result, torch.Tensor) else np.asarray(result)
        if mask.dtype != bool or mask.shape != (chunk.size,):
            cause = f"The function of filter(batched=True) got {chunk.size} samples, and must return as many bools."
            found = f"It gave {mask.dtype} of shape {list(mask.shape)}."
            raise TypeError(f'{cause} {found} Compare whole tensors, as in batch["label"] == 3, and text in a list.')
        return chunk, mask

    def _seen(self, context: Context, chunk: Chunk) -> Chunk:
        return chunk if self.keys is None else _with_only(context, chunk, self.keys, "filter(keys=)")


def _with_only(context: Context, chunk: Chunk, keys: tuple[str, ...], asker: str) -> Chunk:
    """Return the chunk with only these keys in each item. An item that lacks one is an error, which names `asker`."""
    items = chunk.items
    for row, item in enumerate(items if isinstance(items, list) else [items.columns]):
        if not isinstance(item, Mapping):
            cause = f"{asker} takes the keys of dicts, but the item is a {type(item).__name__}."
            raise context.locate(chunk.origins, BadRow(row, f"{cause} Call it before the map() that makes those."))
        if absent := [key for key in keys if key not in item]:
            cause = f"{asker} names {quote(absent[0])}, but the sample has: {quote_some(map(str, item))}."
            raise context.locate(chunk.origins, BadRow(row, cause))
    if isinstance(items, list):
        return chunk._replace(
            items=[Sample({key: item[key] for key in keys}, _rules(padding_of([item]), keys)) for item in items]
        )
    return chunk._replace(items=SampleColumns({key: items.columns[key] for key in keys}, _rules(items.padding, keys)))


def _rules(padding: Mapping[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: padding[key] for key in keys if key in padding}


def _in_batches(context: Context, chunks: Chunks) -> Chunks:
    """Pass on columns as they come, and gather samples, which a `map` passes on a few at a time."""
    items = ItemQueue(chunks)
    while items.available():
        if isinstance(columns := items.rest().items, SampleColumns):
            is_padded = any(columns.padding.values())
            yield from filter(None, [items.take(min(items.in_hand, _MOST_PADDED_ROWS) if is_padded else items.in_hand)])
            continue
        parts, count = list[Chunk](), 0
        while not parts or (count < SAMPLES_AT_ONCE and not context.timed and items.look_ahead()):
            count += items.available()
            parts += filter(None, [items.take(items.in_hand)])
        yield joined(parts)


def _selected(
    stage: Stage, context: Context, state: State, masked: Iterator[tuple[Chunk, Array]], advice: str
) -> Chunks:
    """Return the items at which the masks are true. `advice` is for a user whose stage keeps nothing at all."""

    def kept() -> Chunks:
        drops, kept_any, seen_any = DropCounter(context), False, False
        for chunk, mask in masked:
            has_kept = bool(mask.any())
            drops.add(int(mask.argmax()) if has_kept else len(mask), then_kept=has_kept)
            kept_any, seen_any = kept_any or has_kept, True
            yield chunk.kept(mask)
        is_whole = state is None and context.hints.record_kind == ASSIGNED and not context.earlier_layouts
        # On several ranks or streams, only their loader can tell: see `DataLoader.__iter__`.
        is_empty = is_whole and not kept_any and context.reader_id.world_size == 1 and not context.stream
        # The last worker to end speaks for all, and may itself have had no item.
        if is_empty and context.report_nothing_kept(context.dataset) and (seen_any or context.reader_id.workers > 1):
            what = "this epoch" if context.demand.items else "the whole dataset"
            warnings.warn(f"{stage.label} keeps nothing of {what}. {advice}", stacklevel=2)

    return without_empty(kept(), stage.label, advice)


@dataclass(frozen=True, repr=False)
class Split(Stage):
    """Keeps the items whose hash falls into one part of the range from 0 to 1.

    Users rely on a record staying in its part, so the hashes here must never change.
    """

    fractions: tuple[float, ...]
    part: int  # which of them this stage keeps
    by: str | None
    seed: int
    depth: int  # how many splits with this `by` and `seed` come before it, whose hashes would divide nothing

    name = "split"
    keeps_count = False
    keeps_columns = True
    drops_inputs = True

    def __repr__(self) -> str:
        return f"{call_repr(self.name, list(self.fractions), by=self.by, seed=self.seed or None)}[{self.part}]"

    @property
    def label(self) -> str:
        return f"split()[{self.part}]"

    @property
    def selects_by(self) -> tuple[str, ...]:
        return () if self.by is None else (self.by,)

    def setting(self) -> dict[str, Any]:
        return {"part of split": [*self._range, self.by, self.seed]}

    @property
    def _range(self) -> list[float]:
        sums = [0.0, *itertools.accumulate(self.fractions)]
        return [edge / sums[-1] for edge in sums[self.part : self.part + 2]]

    def open(self, context: Context, upstream: Upstream, state: State) -> Chunks:
        return _selected(self, context, state, self._masks(context, upstream(context, state)), _TOO_SMALL_A_PART)

    def _masks(self, context: Context, chunks: Chunks) -> Iterator[tuple[Chunk, Array]]:
        key, (low, high) = derive(SPLIT, self.seed, self.depth), self._range
        for chunk in chunks:
            if self.by is None:
                hashes = fold(key, _shard_hashes(context, chunk.origins), chunk.origins[:, origins.NUMBER])
            else:
                (column,) = columns_of(
                    _with_only(context, chunk, (self.by,), "split(by=)").items, flatten=False
                ).values()
                hashes = fold(key, _row_hashes(column, self.by))
            points = as_fractions(hashes)
            yield chunk, (low <= points) & (points < high)


def split_parts(
    pipeline: Pipeline, fractions: Sequence[float], by: str | None, seed: int
) -> list[tuple[Pipeline, Split]]:
    """Return the pipeline of each part of a split, with the stage that it has gained."""
    shares = tuple(map(float, fractions)) if np.ndim(fractions) == 1 else ()
    if not shares or min(shares) <= 0 or not math.isclose(sum(shares), 1, abs_tol=1e-6):
        raise ValueError(
            f"split() takes a list of fractions above 0 that add up to 1, such as [0.9, 0.1], not {fractions!r}."
        )
    if not isinstance(by, str | None):
        raise TypeError(f"by must be the name of one feature, not {by!r}. To go by several, join them in a map().")
    require_int("seed", seed, -(2**63))
    if any(stage.joins_items for stage in pipeline.head.inner_stages):
        raise ValueError(
            "The parts of this chain are batched or packed, so an item has several records. Split each first."
        )
    stages, place = (*pipeline.before, *pipeline.after), _place(pipeline, by)
    if by is not None:
        if changing := next(filter(_changes_values, stages[place:]), None):
            cause = f"split(by=) comes before batching, but {changing.function.name} may change {quote(by)} after it."
            raise ValueError(f"{cause} Split first, and then batch each part and map its batches.")
        Pipeline(pipeline.head, after=stages[:place]).require_keys([by], "split(by=)")
    depth, *others = _depths(pipeline, by, seed)
    if others:
        cause = "Only some parts of this chain have been split with this by= and seed=, so no hash suits them all."
        raise ValueError(f"{cause} Pass another seed=, or split each part by itself.")
    edge = len(pipeline.before) + (place < len(pipeline.before))
    parts = []
    for part in range(len(shares)):
        split = Split(shares, part, by, int(seed), depth)
        longer = (*stages[:place], split, *stages[place:])
        parts.append((replace(pipeline, before=longer[:edge], after=longer[edge:]), split))
    return parts


def _place(pipeline: Pipeline, by: str | None) -> int:
    """Return how many stages come before the split.

    It must come before samples are joined, since those that share a batch or a row change with the order. It comes as
    early as it can, so that no work is done for the other parts, but it leaves an epoch's size counting what it did.
    """
    stages = (*pipeline.before, *pipeline.after)
    place = next((at for at, stage in enumerate(stages) if stage.joins_items), len(stages))
    while place and (place != len(pipeline.before) or not pipeline.before):
        stage = stages[place - 1]
        if isinstance(stage, Split) or (by is not None and _changes_values(stage)):
            break
        place -= 1
    return place


def _changes_values(stage: Stage) -> TypeGuard[FunctionStage]:
    return isinstance(stage, FunctionStage) and not stage.keeps_columns


def _depths(pipeline: Pipeline, by: str | None, seed: int) -> set[int]:
    """Return how many splits with these arguments each of the pipeline's datasets has been through."""
    own = sum(isinstance(stage, Split) and (stage.by, stage.seed) == (by, seed) for stage in pipeline.stages)
    parts = pipeline.head.pipelines if isinstance(pipeline.head, Mix) else ()
    return {own + depth for part in parts for depth in _depths(part, by, seed)} or {own}


def _shard_hashes(context: Context, table: Array) -> Array:
    """Return for each item a hash of its shard's name, without the folder."""
    places, inverse = np.unique(table[:, origins.DATASET] << 32 | table[:, origins.SHARD], return_inverse=True)
    shards = [context.sources[place >> 32].format.shards[place & 2**32 - 1] for place in places.tolist()]
    return np.asarray(_text_hashes([shard.entry.base for shard in shards])[inverse])


def _row_hashes(column: Column, name: str) -> Array:
    """Return a hash of each row. It depends on the values alone, so a list of one has that of its value."""
    if isinstance(column, RaggedColumn):
        items, lengths = _row_hashes(column.items, name), column.lengths
        weights = 2 * ranges(np.zeros_like(lengths), lengths).astype(np.uint64) + np.uint64(1)
        sums = np.concatenate([np.zeros(1, np.uint64), np.cumsum(items * weights)])
        ends = np.cumsum(lengths)
        return np.asarray(sums[ends] - sums[ends - lengths])
    if isinstance(column := unsplit(column), np.ndarray):
        array = widen(column)
        if array.ndim == 1:
            return _number_hashes(array, name)
        return _row_hashes(RaggedColumn(array.reshape(-1), np.full(len(array), math.prod(array.shape[1:]))), name)
    assert isinstance(column, list)
    if all(isinstance(row, str | bytes) for row in column):
        return _text_hashes(column)
    return np.array([_value_hash(row, name) for row in column], np.uint64)


def _value_hash(value: Any, name: str) -> int:
    if value is None:
        return 0
    if isinstance(value, list):
        return int(_row_hashes(RaggedColumn(value, np.array([len(value)])), name)[0])
    if not isinstance(value, str | bytes | np.ndarray):
        raise TypeError(f"split(by={quote(name)}) takes numbers or text, not a {type(value).__name__}.")
    return int(_row_hashes(value[None] if isinstance(value, np.ndarray) else [value], name)[0])


def _number_hashes(numbers: Array, name: str) -> Array:
    """7 and 7.0 get the same hash, since a column of ids is read as floats where one is missing. NaN gets 0."""
    if numbers.dtype.kind in "biu":
        return fold(0, numbers)
    if numbers.dtype.kind != "f":
        raise TypeError(f"split(by={quote(name)}) takes whole numbers, floats or text, not {numbers.dtype}.")
    floats = numbers.astype(np.float64)
    is_whole = (floats == np.floor(floats)) & (np.abs(floats) < 2**63)
    bits = np.where(is_whole, np.where(is_whole, floats, 0).astype(np.int64), floats.view(np.int64))
    return np.where(np.isnan(floats), np.uint64(0), fold(0, bits))


def _text_hashes(texts: list[Any]) -> Array:
    """Text has the hash of its UTF-8. Empty text gets 0, as every other way to be missing does."""
    words = Records.of([text.encode(errors="surrogatepass") if isinstance(text, str) else text for text in texts])
    hashes = np.empty(words.size, np.int64)
    core.hash_buckets(words.data, words.spans, 2**63 - 1, hashes)
    return np.asarray(hashes * (words.spans[:, 1] > 0)).view(np.uint64)
