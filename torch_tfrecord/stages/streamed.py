"""`StreamedChain`: a chain as `global_batch_size=` reads it. It checks the chain, opens its streams, and traces them.

The chain is cut in three. Each stream runs the stages up to the last one that has a state or changes the number of
items. The maps after that see only the items that this process keeps, and the batching comes last:

    dataset.filter(f).pack(n)  .map(g)      .batch(8).map(h)
    in each stream             item stages  batch stages
"""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

from torch_tfrecord.dtypes import Array
from torch_tfrecord.native import backend
from torch_tfrecord.order.global_batches import GlobalBatch
from torch_tfrecord.order.plan import SharedOrder
from torch_tfrecord.order.shares import Epoch, ReaderId
from torch_tfrecord.stages import origins
from torch_tfrecord.stages.base import AsStream, Context, Running
from torch_tfrecord.stages.batch import Batch
from torch_tfrecord.stages.bucket import Bucket
from torch_tfrecord.stages.chunk import Chunks, State
from torch_tfrecord.stages.functions import FunctionStage
from torch_tfrecord.stages.map import Map
from torch_tfrecord.stages.pipeline import Pipeline, require_equal_steps
from torch_tfrecord.stages.read import Read
from torch_tfrecord.stages.streams import Place, Stream

_STREAMS_IN_A_SHARD = 8  # with more, and a shard that must be read from its start, most reading is in vain
_COSTLY_BYTES = 2**27
_FEWEST_AT_ONCE = 16  # items that a map in a stream passes on, since the next stage has a cost for each chunk


class StreamedChain:
    """`pipeline` is the dataset's, with the loader's batching. A chain that streams cannot run is a `ValueError`."""

    def __init__(self, pipeline: Pipeline, global_batch: GlobalBatch) -> None:
        self.pipeline, self.global_batch = pipeline, global_batch
        stages = pipeline.stages
        self.first_batch_stage = len(stages)
        in_streams = _without_last_maps(pipeline)
        self.batch_size, drop_last = 1, False
        if in_streams.after and isinstance(batch := in_streams.after[-1], Batch):
            self.batch_size, drop_last = batch.group, batch.drop_last
            self.first_batch_stage = len(in_streams.stages) - 1
            in_streams = _without_last_maps(replace(in_streams, after=in_streams.after[:-1]))
        self.first_item_stage = len(in_streams.stages)
        _require_free_of_batches(pipeline, in_streams, self.first_batch_stage)
        self.in_streams = in_streams.for_streams(global_batch.streams)
        # A mix that cycles has no remainder of its own, and never comes to the end of its datasets.
        remainders = set() if pipeline.head.cycles else {read.rules.remainder for read in pipeline.head.reads}
        _require_whole_batches(self.in_streams, remainders)
        self._drops = self.in_streams.has_length and (drop_last or "drop" in remainders)
        self.steps = self._steps() if self.in_streams.has_length else None  # the global batches of an epoch
        self._orders = [SharedOrder() for _ in pipeline.sources]
        # What must stay the same for a state to fit.
        sources = [[source.identity, source.streamed] for source in self.in_streams.sources]
        sizes = {"global_batch_size": global_batch.size, "streams": global_batch.streams}
        self.setting = in_streams.setting() | sizes | {"sources": sources}
        self.setting |= {"drop_last": True} if self._drops else {}

    # What it is

    @property
    def ends_by_itself(self) -> bool:
        """Whether the epoch ends where all streams have run out, which nobody knows beforehand."""
        return self.steps is None and not self.in_streams.head.endless

    @property
    def calls_user(self) -> bool:
        """Whether each stream runs code of the user's."""
        functions = (isinstance(stage, FunctionStage) for stage in self.in_streams.all_stages)
        return any(functions) or any(source.format.calls_user for source in self.pipeline.sources)

    @property
    def decodes_slowly(self) -> bool:
        return any(source.format.slow for source in self.pipeline.sources)

    @property
    def read_in_lanes(self) -> Read | None:
        """The dataset, if the native pipeline can take the streams' turns by itself: see stages/lanes.py."""
        pipeline = self.in_streams
        is_plain = pipeline.is_seekable and not pipeline.stages and not pipeline.masks
        return pipeline.head if is_plain and isinstance(pipeline.head, Read) and backend() == "native" else None

    @property
    def has_repeats(self) -> bool:
        """Whether an epoch may be filled with repeats, of which the user has not asked for any by a size or a mix."""
        pipeline = self.in_streams
        if self.steps is None:
            return self.ends_by_itself
        (size, streams), items = self.global_batch, pipeline.items or 0
        # Each part of a mix without weights evens out the streams for itself, all through the epoch.
        parts_repeat = pipeline.head.gives_whole_parts and pipeline.length(ReaderId(0, streams)) * streams > items
        return (self.steps * size > items or parts_repeat) and not (pipeline.head.epoch_size or pipeline.head.cycles)

    def batches_per_step(self, ranks: int) -> int:
        return self.global_batch.batches(self.batch_size, ranks)

    def length(self, ranks: int) -> int:
        """Return how many batches each rank has in an epoch. If that is unknown, the pipeline raises `TypeError`."""
        steps = self.in_streams.length(ReaderId()) if self.steps is None else self.steps
        return steps * self.batches_per_step(ranks)

    def _steps(self) -> int:
        pipeline, (size, streams), part = self.in_streams, self.global_batch, self.global_batch.part
        each = pipeline.length(ReaderId(0, streams))
        return min(each // part, (pipeline.items or 0) // size) if self._drops else -(-each // part)

    def check_repeats(self) -> None:
        """Unshuffled records are read for evaluation, which unmarked repeats would spoil. Refuse sure ones."""
        pipeline, (size, streams) = self.in_streams, self.global_batch
        if not self.has_repeats or self.pipeline.shuffles or all(read.remainder_chosen for read in pipeline.head.reads):
            return
        choices = (
            'Say what to do, with remainder= on the dataset: "mask" marks the repeats false in "_valid", for exact '
            'metrics; "pad" leaves them unmarked'
        )
        if self.steps is None:
            warnings.warn(f"Streams that have run out repeat items until all have. {choices}.", stacklevel=3)
            return
        cause = f"{pipeline.items} unshuffled items do not divide evenly among {streams} streams"
        fix = f'{choices}; "drop" leaves out the last global batch. For training, shuffle with min_after_dequeue=.'
        raise ValueError(f"{cause} and global batches of {size}, so some would repeat. {fix}")

    def warn_of_shared_shards(self) -> None:
        streams = self.global_batch.streams
        for source in self.in_streams.sources:
            shards, is_sequential = len(source.format.shards), source.streamed or source.records is None
            if is_sequential and streams > _STREAMS_IN_A_SHARD * shards and source.size > _COSTLY_BYTES:
                warnings.warn(
                    f"{streams} streams share {shards} compressed or uncounted shard{'s' * (shards > 1)}, which each "
                    "must read from the start. Pass fewer streams=, or make more shards with `torch-tfrecord reshard`.",
                    stacklevel=3,
                )

    # Reading it

    def context(self, epoch: int, running: Running, stream: int = 0, **role: Any) -> Context:
        """Return the context of a stream, or of the stages after all streams. `role` has fields of `AsStream`."""
        return Context(
            ReaderId(stream, self.global_batch.streams),
            Epoch(epoch, epoch, epoch),
            max(self.global_batch.part, _FEWEST_AT_ONCE),
            no_repeats=self.ends_by_itself,
            fills_to=0 if self._drops else (self.steps or 0) * self.global_batch.part,
            stream=AsStream(self._orders, **role),
            sources=self.in_streams.sources,
            report_skipped=lambda dataset, count: 0,  # one stream alone is too little to judge the data by
            running=running,
        )

    def open_stream(self, context: Context, step: int, places: Mapping[int, Place]) -> Stream:
        """Return the stream that `context` is of, at `step`. Unless that is arithmetic, it replays from `places`."""
        position, place = step * self.global_batch.part, places.get(context.reader_id.rank, Place())
        if self.in_streams.is_seekable:
            place = Place(position, None, self.in_streams.state_at(context, position))
        return Stream(partial(self._open_chunks, context), place if place.given <= position else Place(), position)

    def _open_chunks(self, context: Context, repeating: bool, state: State) -> Chunks:
        if not repeating:
            return self.in_streams.open(context, state)
        return self.in_streams.repeats().open(replace(context, repeating=True), state)

    # Tracing it

    def keys(self, epoch: int, step: int, places: Mapping[int, Place]) -> list[str] | None:
        """Return the keys of the records in one global batch, or None if the epoch has ended before it.

        An item knows only the steps at which its records were read. So each stream is first brought near the batch,
        and then read on from there with a trace of all its records. The trace thus stays small.
        """
        streams = range(self.global_batch.streams)
        if self.steps is not None and step >= self.steps:
            return None
        if not self.in_streams.is_seekable:
            found = [self._approach(epoch, step, places, stream) for stream in streams]
            if self.ends_by_itself and not any(has_own for _, has_own in found):
                return None
            places = {stream: place for stream, (place, _) in enumerate(found)}
        return [key for stream in streams for key in self._keys_of_part(epoch, step, places, stream)]

    def _approach(self, epoch: int, step: int, places: Mapping[int, Place], number: int) -> tuple[Place, bool]:
        """Return a stream's place at a step or at the end of its own items, and whether it has any of those left."""
        with closing(Running()) as running:
            stream = self.open_stream(self.context(epoch, running, number), step, places)
            stream.fetch(1, with_repeats=False)
            if stream.error:
                raise stream.error
            return stream.place(), stream.own_ready > 0

    def _keys_of_part(self, epoch: int, step: int, places: Mapping[int, Place], number: int) -> list[str]:
        keys: list[str] = []
        trace: list[Array] = []
        left = self.global_batch.part
        with closing(Running()) as running:
            stream = self.open_stream(self.context(epoch, running, number, trace=trace.append), step, places)
            for with_repeats in False, True:  # repeats come from another pipeline, whose steps start again
                stream.fetch(left, with_repeats)
                if stream.error and stream.ready < left:
                    raise stream.error
                chunks = stream.take(min(left, stream.ready))
                left -= sum(chunk.size for chunk in chunks)
                for dataset, shard, record in origins.traced([chunk.origins for chunk in chunks], trace):
                    keys.append(f"{self.in_streams.sources[dataset].format.shards[shard].path}:{record}")
                trace.clear()
        return keys


def _without_last_maps(pipeline: Pipeline) -> Pipeline:
    """Leave out the maps at the end. They give one item for one, so an epoch's size counts the same without them."""

    def stripped(stages: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(itertools.dropwhile(lambda stage: isinstance(stage, Map), reversed(stages)))[::-1]

    after = stripped(pipeline.after)
    return Pipeline(pipeline.head, pipeline.before if after else stripped(pipeline.before), after)


def _require_whole_batches(pipeline: Pipeline, remainders: set[str]) -> None:
    """Refuse an epoch that cannot end on a whole global batch in the way that the user has asked for."""
    require_equal_steps(pipeline, 1)
    if "keep" in remainders and not pipeline.head.endless:
        cause = 'Every global batch is whole, so remainder="keep" cannot be met.'
        raise ValueError(f'{cause} Pass remainder="mask", which marks the repeats that fill the last ones.')
    if "drop" in remainders and not (pipeline.head.endless or pipeline.has_length):
        cause = 'The streams would end at different steps, which remainder="drop" cannot even out.'
        raise ValueError(f"{cause} Leave it out, or set the epoch's size by with_epoch_size().")


def _require_free_of_batches(pipeline: Pipeline, in_streams: Pipeline, first_batch_stage: int) -> None:
    """Refuse whatever would make the global batches depend on how they are cut into batches."""
    if any(isinstance(stage, Bucket) for stage in pipeline.all_stages):
        cause = "bucket() makes batches of any size, so they cannot make up a global_batch_size=."
        raise ValueError(f"{cause} Use pack(), or batch by the loader's batch_size=.")
    if in_streams.batched:
        cause = "global_batch_size= counts samples, so only map() may follow the batching."
        raise ValueError(f"{cause} Mix, filter, shuffle and set the size first, and batch once, at the end.")
    if any(stage.random for stage in pipeline.stages[first_batch_stage:]):
        cause = "The random numbers of a map() after the batching would change with batch_size."
        raise ValueError(f"{cause} With global_batch_size=, put it before the batching.")
