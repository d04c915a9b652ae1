"""Keeping some items."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from torch_tfrecord.dtypes import Array
from torch_tfrecord.stages.base import Context, Upstream, without_empty
from torch_tfrecord.stages.chunk import SAMPLES_AT_ONCE, Chunk, Chunks, State
from torch_tfrecord.stages.fair_start import Gap
from torch_tfrecord.stages.functions import FunctionStage, results
from torch_tfrecord.tensors.sample import SampleColumns


class Filter(FunctionStage):
    name = "filter"
    keeps_count = False
    keeps_columns = True
    drops_inputs = True

    @property
    def one_for_each_record(self) -> bool:
        return True

    @property
    def label(self) -> str:
        return self.function.name

    def setting(self) -> dict[str, Any]:
        return {"filter": True}

    def open(self, context: Context, upstream: Upstream, state: State) -> Chunks:
        return without_empty(self._kept(context, upstream(context, state)), self.function.name)

    def _kept(self, context: Context, chunks: Chunks) -> Chunks:
        size = min(context.batch_size, SAMPLES_AT_ONCE) if context.timed else SAMPLES_AT_ONCE
        pieces, gap = (piece for chunk in chunks for piece in chunk.slices(size)), Gap(context)
        for piece, verdicts in results(context, pieces, partial(self._passes, context), _to_look_at):
            if gap.left:
                gap.note([*verdicts, True].index(True), any(verdicts))
            yield piece.kept(np.array(verdicts))

    def _passes(self, context: Context, origin: Array, item: Any) -> bool:
        return bool(self.function.guarded(context, origin, bool, self.function.call(context, origin, item)))


def _to_look_at(piece: Chunk) -> list[Any]:
    """A filter reads few keys, and it is the rows that go on, not these samples."""
    if isinstance(piece.items, list):
        return piece.items
    return SampleColumns(piece.items.columns, piece.items.padding, by_key=True).samples(piece.size)
