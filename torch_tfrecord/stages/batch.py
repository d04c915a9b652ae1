"""The stage behind `Chain.batch` and `batch_size=`: it pads and stacks samples into batches of tensors.

It has no state: the state after n batches is upstream's after n times their size.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from torch_tfrecord.errors import BadRow, require_int
from torch_tfrecord.features import Features
from torch_tfrecord.padding import Padding, with_pads
from torch_tfrecord.stages import origins
from torch_tfrecord.stages.base import Context, Stage, Upstream, call_repr
from torch_tfrecord.stages.chunk import ChainState, Chunk, Chunks, ItemQueue, State, StateAfter
from torch_tfrecord.stages.functions import Function
from torch_tfrecord.tensors.collation import BuiltBatches, require_keys_alike, stack_samples
from torch_tfrecord.tensors.conversion import to_batches
from torch_tfrecord.tensors.sample import SampleColumns
from torch_tfrecord.tensors.transport import deferred_batches

_STACKING = Function(stack_samples, "batching")  # so that its errors name their record


@dataclass(frozen=True, repr=False)
class Batch(Stage):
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
        try_joining = None if self.collate or self.size == 1 else require_same_keys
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


def require_same_keys(chunks: list[Chunk]) -> None:
    """Raise if the first items of these chunks are dicts with different keys, which cannot share a batch."""
    items = [chunk.items.columns if isinstance(chunk.items, SampleColumns) else chunk.items[0] for chunk in chunks]
    if all(isinstance(item, Mapping) for item in items):
        require_keys_alike(items)


def _state_after(samples_after: StateAfter, size: int, count: int) -> ChainState:
    return samples_after(count * size)
