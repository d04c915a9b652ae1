"""The stage behind `Chain.filter` and `filter=`: it keeps the items for which a user's function is true."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from torch_tfrecord.dtypes import Array
from torch_tfrecord.stages.base import Context, Upstream, without_empty
from torch_tfrecord.stages.chunk import SAMPLES_AT_ONCE, Chunk, Chunks, State
from torch_tfrecord.stages.fair_start import DropCounter
from torch_tfrecord.stages.functions import FunctionStage, call_on_items
from torch_tfrecord.tensors.sample import SampleColumns


class Filter(FunctionStage):
    name = "filter"
    keeps_count = False
    keeps_columns = True
    drops_inputs = True

    @property
    def label(self) -> str:
        return self.function.name

    def setting(self) -> dict[str, Any]:
        return {"filter": True}

    def open(self, context: Context, upstream: Upstream, state: State) -> Chunks:
        return without_empty(self._kept(context, upstream(context, state)), self.label)

    def _kept(self, context: Context, chunks: Chunks) -> Chunks:
        size = min(context.batch_size, SAMPLES_AT_ONCE) if context.timed else SAMPLES_AT_ONCE
        slices = (part for chunk in chunks for part in chunk.slices(size))
        drops = DropCounter(context)
        for chunk, keep in call_on_items(context, slices, partial(self._keeps, context), _items_to_test):
            if drops.left:
                drops.add(keep.index(True) if any(keep) else len(keep), then_kept=any(keep))
            yield chunk.kept(np.array(keep))

    def _keeps(self, context: Context, origin: Array, item: Any) -> bool:
        result = self.function.call(context, origin, item)
        return bool(self.function.guarded(context, origin, bool, result))  # `bool` raises for a tensor of many values


def _items_to_test(chunk: Chunk) -> list[Any]:
    """Return samples that make each value only when it is read. A filter reads few keys, and the columns go on."""
    if isinstance(chunk.items, list):
        return chunk.items
    return SampleColumns(chunk.items.columns, chunk.items.padding, by_key=True).samples(chunk.size)
