"""One item for one."""

from __future__ import annotations

from functools import partial
from typing import Any

from torch_tfrecord.dtypes import Array
from torch_tfrecord.stages import origins
from torch_tfrecord.stages.base import Context, Upstream
from torch_tfrecord.stages.chunk import Chunk, Chunks, State
from torch_tfrecord.stages.functions import FunctionStage, results
from torch_tfrecord.tensors.sample import transformed

_FEWEST_FOR_A_THREAD = 16


class Map(FunctionStage):
    name = "map"

    def open(self, context: Context, upstream: Upstream, state: State) -> Chunks:
        for piece, made in results(context, _pieces(context, upstream(context, state)), partial(self._call, context)):
            yield Chunk(made, piece.origins, piece.position, piece.sweeps)

    def _call(self, context: Context, origin: Array, item: Any) -> Any:
        return transformed(partial(self.function.call, context, origin), item, self.function.name, context.padding)


def _pieces(context: Context, chunks: Chunks) -> Chunks:
    """Results may be large, so no more are made ahead than about a batch, which is about to be asked for anyway."""
    threads = context.background.threads
    size = max(context.batch_size // threads, _FEWEST_FOR_A_THREAD) if threads else context.batch_size
    for chunk in chunks:
        if size == 1 or context.holds_many or chunk.origins[0, origins.SAMPLES] > 1:
            yield from chunk.singles()
        else:
            yield from chunk.slices(size)
