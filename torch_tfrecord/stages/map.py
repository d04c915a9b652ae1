"""The stage behind `Chain.map`, `transform=` and `batch_transform=`: a user's function makes one item of each.

It has no state, and its items have the origins and the states of their inputs.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch.jit import ScriptFunction, ScriptModule

from torch_tfrecord.dtypes import Array
from torch_tfrecord.stages import origins
from torch_tfrecord.stages.base import Context, Stage, Upstream
from torch_tfrecord.stages.batch import Batch
from torch_tfrecord.stages.chunk import Chunk, Chunks, State
from torch_tfrecord.stages.functions import FunctionStage, call_on_items
from torch_tfrecord.tensors.sample import ensure_filled, transformed

_FEWEST_FOR_A_THREAD = 16


@dataclass(frozen=True, repr=False)
class Map(FunctionStage):
    keeps_blanks: bool = False  # its results are stacked at once, so their untouched keys need not be made

    name = "map"
    seekable = True

    def open(self, context: Context, upstream: Upstream, state: State) -> Chunks:
        chunks = _small_chunks(context, upstream(context, state))
        is_script = isinstance(self.function.function, ScriptFunction | ScriptModule)
        for chunk, results in call_on_items(context, chunks, partial(self._call, context, is_script)):
            yield Chunk(results, chunk.origins, chunk.state_after, chunk.full_passes)

    def _call(self, context: Context, is_script: bool, origin: Array, item: Any) -> Any:
        function = self.function
        if is_script:  # TorchScript bypasses the methods of a dict
            ensure_filled(item)
        call = partial(function.call, context, origin)
        return transformed(call, item, function.name, context.padding, self.keeps_blanks)


def keeping_blanks(stages: list[Stage], is_stacked: bool) -> tuple[Stage, ...]:
    """Return the stages, with `keeps_blanks` set on each map that only other maps part from our own stacking.

    `is_stacked` says that the last stage's items go straight to default collation, which is ours too.
    """
    marked = list(stages)
    for at, stage in reversed(list(enumerate(stages))):
        if isinstance(stage, Map):
            marked[at] = replace(stage, keeps_blanks=is_stacked)
        else:
            is_stacked = isinstance(stage, Batch) and not stage.collate
    return tuple(marked)


def _small_chunks(context: Context, chunks: Chunks) -> Chunks:
    """Cut the chunks so that only about one batch of results, which may be large, is made before it is asked for."""
    threads = context.threads.size
    size = max(context.batch_size // threads, _FEWEST_FOR_A_THREAD) if threads else context.batch_size
    for chunk in chunks:
        if size == 1 or context.hints.large_items or chunk.origins[0, origins.SAMPLES] > 1:
            yield from chunk.singles()
        else:
            yield from chunk.slices(size)
