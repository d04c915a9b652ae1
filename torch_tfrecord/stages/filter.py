"""The stage behind `Chain.filter` and `filter=`: it keeps the items for which a user's function is true.

`selected` serves `split` too. It takes each chunk with its mask, and does all that a stage which drops items must.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from torch_tfrecord.columns import join
from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import BadRow, quote, quote_some
from torch_tfrecord.features import Features
from torch_tfrecord.order.shares import ASSIGNED
from torch_tfrecord.stages import origins
from torch_tfrecord.stages.base import Context, Stage, Upstream, call_repr, without_empty
from torch_tfrecord.stages.batch import stacked
from torch_tfrecord.stages.chunk import SAMPLES_AT_ONCE, Chunk, Chunks, ItemQueue, State, joined
from torch_tfrecord.stages.fair_start import DropCounter
from torch_tfrecord.stages.functions import FunctionStage, call_on_items, items_to_look_at
from torch_tfrecord.tensors.sample import Sample, SampleColumns, padding_of

HOW_TO_COMPARE = (
    'In a sample, scalars are tensors, and text that is not declared as "str" is bytes. So compare with b"cat", and '
    'look up int(sample["label"]) in a set. dataset.take(1) shows a sample.'
)
_MOST_PADDED_ROWS = 1024  # in what a batched function gets, since one long list makes every row as long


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
        return selected(self, context, state, masks(context, upstream(context, state)), HOW_TO_COMPARE)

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
        return chunk if self.keys is None else with_only(context, chunk, self.keys, "filter(keys=)")


def with_only(context: Context, chunk: Chunk, keys: tuple[str, ...], asker: str) -> Chunk:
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


def selected(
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
