"""Stacking samples into batches."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from torch_tfrecord.errors import BadRow, require_int
from torch_tfrecord.padding import Padding, with_pads
from torch_tfrecord.stages import origins
from torch_tfrecord.stages.base import Context, Stage, Upstream, spelled
from torch_tfrecord.stages.chunk import ChainState, Chunk, Chunks, Recutter, State, StateAfter
from torch_tfrecord.stages.functions import Function
from torch_tfrecord.tensors.collation import require_keys_alike, stack_samples
from torch_tfrecord.tensors.conversion import to_batches
from torch_tfrecord.tensors.sample import SampleColumns
from torch_tfrecord.tensors.transport import deferred_batches

_STACKING = Function(stack_samples, "batching")


@dataclass(frozen=True, repr=False)
class Batch(Stage):
    size: int
    drop_last: bool = False
    pad: Mapping[str, Any] | None = None
    collate: Function | None = None
    deferred: bool = False  # the batches go straight to another process, and become tensors only there

    name = "batch"
    makes_batches = True

    def __post_init__(self) -> None:
        require_int("A batch's size", self.size, 1)
        with_pads({}, self.pad)
        if self.pad is not None and self.collate:
            raise ValueError("Pass pad= or collate_fn=, not both. A collate_fn can call tfr.collate(samples, pad=...).")

    def __repr__(self) -> str:
        collate = self.collate and self.collate.function
        return spelled(self.name, self.size, drop_last=self.drop_last, pad=self.pad, collate_fn=collate)

    def setting(self) -> dict[str, Any]:
        return {"batch_size": int(self.size), "drop_last": bool(self.drop_last)}

    def length(self, count: int) -> int:
        return count // self.size if self.drop_last else -(-count // self.size)

    @property
    def group(self) -> int:
        return int(self.size)

    @property
    def ends_short(self) -> bool:
        return True

    def padding_after(self, padding: Padding) -> Padding:
        return with_pads(padding, self.pad)

    def open(self, context: Context, upstream: Upstream, state: State) -> Chunks:
        trial = None if self.collate or self.size == 1 else require_same_keys
        samples = Recutter(upstream(replace(context, pad=self.pad, try_joining=trial), state))
        while available := samples.available():
            # Columns become many batches in one go. Samples wait for theirs, so that an error comes in its turn.
            several = (
                not self.collate and available >= 2 * self.size and isinstance(samples.rest().items, SampleColumns)
            )
            chunk = samples.take(available - available % self.size if several else self.size)
            if chunk is None or (chunk.size < self.size and self.drop_last):
                return
            size = min(self.size, chunk.size)
            if self.collate:
                batches = [self.collate.call(context, chunk.origins[0], chunk.as_list())]
            else:
                batches = stacked(context, chunk, size, self.pad, self.deferred)
            table = origins.grouped(chunk.origins, np.full(len(batches), size))
            yield Chunk(batches, table, partial(_after, chunk.position, size), chunk.sweeps)


def stacked(
    context: Context, chunk: Chunk, size: int, pad: Mapping[str, Any] | None, deferred: bool = False
) -> list[Any]:
    """A batch for each `size` rows of columns, or the one batch of some samples."""
    if isinstance(chunk.items, list):
        return [_STACKING.guarded(context, chunk.origins[0], stack_samples, chunk.items, pad)]
    try:
        make = deferred_batches if deferred else to_batches
        return make(chunk.items.columns, with_pads(chunk.items.padding, pad), size)
    except BadRow as bad:
        raise context.locate(chunk.origins, bad) from None


def require_same_keys(chunks: list[Chunk]) -> None:
    items = [chunk.items.columns if isinstance(chunk.items, SampleColumns) else chunk.items[0] for chunk in chunks]
    if all(isinstance(item, Mapping) for item in items):
        require_keys_alike(items)


def _after(position: StateAfter, size: int, count: int) -> ChainState:
    return position(count * size)
