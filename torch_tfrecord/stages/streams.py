"""Runs a chain as streams: the readers of `global_batch_size=`, which are the same on every layout.

Stream s of S runs the chain as rank s of S would with no workers, whichever process reads it. In each step it gives
one *part* of a global batch: see order/global_batches.py. Once it has run out of its own items, it gives repeats.

The chain is cut in three. Each stream runs the stages up to the last one that has a state or changes the number of
items. The maps after that see only the items that this process keeps, and the batching comes last:

    dataset.filter(f).pack(n)  .map(g)      .batch(8).map(h)
    in each stream             item stages  batch stages
"""

from __future__ import annotations

import itertools
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from torch_tfrecord.columns import nbytes
from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import DataError
from torch_tfrecord.formats.base import Decoded
from torch_tfrecord.native import backend
from torch_tfrecord.native.codes import Turns
from torch_tfrecord.order.assignment import Assignment
from torch_tfrecord.order.global_batches import GlobalBatch
from torch_tfrecord.order.plan import SharedOrder
from torch_tfrecord.order.shares import ASSIGNED, REPEATED, Epoch, ReaderId
from torch_tfrecord.reading.buffer import EMPTY_DATASET, Built, CountedInterleave, ShuffleBuffer, take_from
from torch_tfrecord.records import Records
from torch_tfrecord.stages import origins
from torch_tfrecord.stages.base import AsStream, Context, Running
from torch_tfrecord.stages.batch import Batch, Bucket
from torch_tfrecord.stages.chunk import SAMPLES_AT_ONCE, ChainState, Chunk, Chunks, State, StateAfter, gathered
from torch_tfrecord.stages.decoding import Decoding
from torch_tfrecord.stages.functions import FunctionStage
from torch_tfrecord.stages.map import Map
from torch_tfrecord.stages.pipeline import Pipeline, require_equal_steps
from torch_tfrecord.stages.read import Read

_STREAMS_IN_A_SHARD = 8  # with more, and a shard that must be read from its start, most reading is in vain
_COSTLY_BYTES = 2**27
_FEWEST_AT_ONCE = 16  # items that a map in a stream passes on, since the next stage has a cost for each chunk

_ROUND_BYTES = 12 * 2**20  # of columns
_ROUND_ROWS = 2**15


class StreamedChain:
    """A chain as `global_batch_size=` reads it. This checks the chain, opens its streams, and traces them.

    `pipeline` is the dataset's, with the loader's batching. A chain that streams cannot run is a `ValueError`.
    """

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
        functions = (isinstance(stage, FunctionStage) for stage in self.in_streams.all_stages)
        return any(functions) or any(source.format.calls_user for source in self.pipeline.sources)

    @property
    def decodes_slowly(self) -> bool:
        return any(source.format.slow for source in self.pipeline.sources)

    @property
    def read_in_lanes(self) -> Read | None:
        """The dataset, if the native pipeline can take the streams' turns by itself: see `in_lanes`."""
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


# One stream, and the laying of several streams' items end to end


class Place(NamedTuple):
    """Where a stream stands. States store the fields in this order."""

    given: int = 0  # how many items it has given
    own: int | None = None  # how many of them were its own, if it has run out
    stages: State = None  # the state of its pipeline or, if it has run out, of the one that makes repeats


Places: TypeAlias = Callable[[], dict[int, Place]]  # by stream. Few are ever asked for, so they are worked out late.


class Stream:
    """One open stream, which goes on with item number `position`. It replays its chain from `start` up to there.

    `open_chunks(repeating, state)` opens its pipeline, or the one that makes repeats.
    """

    def __init__(self, open_chunks: Callable[[bool, State], Chunks], start: Place, position: int) -> None:
        self._open_chunks, self._start, self.position = open_chunks, start, position
        self._chunks: Chunks | None = None
        self._held: deque[Chunk] = deque()  # the items from `position` up to `_fetched`
        self._fetched, self.own = start.given, start.own
        self.place: Callable[[], Place] = lambda: start  # the latest that is known, up to `position`
        self.error: Exception | None = None  # it comes after the items that are held

    def fetch(self, count: int, with_repeats: bool) -> None:
        """Get the next `count` items ready, or as many as there are."""
        while self._fetched < self.position + count and not self.error and (with_repeats or self.own is None):
            try:
                if not self._chunks:
                    state = self._start.stages if self.own == self._start.own else None
                    self._chunks = self._open_chunks(self.own is not None, state)
                chunk = next(self._chunks, None)
            except Exception as error:
                self.error = error
                return
            if chunk is None:
                assert self.own is None  # repeats have no end
                self.own, self._chunks = self._fetched, None
                if self.own <= self.position:
                    self.place = partial(Place, self.own, self.own)
                continue
            passed = min(max(self.position - self._fetched, 0), chunk.size)
            if passed:
                self._note_place(self._fetched + passed, chunk, passed)
            if passed < chunk.size:
                self._held.append(chunk.cut(passed, chunk.size))
            self._fetched += chunk.size

    @property
    def ready(self) -> int:
        """How many items can be taken."""
        return max(self._fetched - self.position, 0)

    @property
    def own_ready(self) -> int:
        """How many of those are its own."""
        return self.ready if self.own is None else max(self.own - self.position, 0)

    def take(self, count: int) -> list[Chunk]:
        taken = []
        self.position += count
        while count:
            chunk = self._held.popleft()
            if chunk.size > count:
                self._held.appendleft(chunk.cut(count, chunk.size))
                chunk = chunk.cut(0, count)
            taken.append(chunk)
            count -= chunk.size
        if taken:
            self._note_place(self.position, taken[-1], taken[-1].size)
        return taken

    def _note_place(self, given: int, chunk: Chunk, count: int) -> None:
        own = self.own if self.own is not None and given > self.own else None
        self.place = partial(_place, given, own, chunk.state_after, count)


def _place(given: int, own: int | None, state_after: StateAfter, count: int) -> Place:
    return Place(given, own, state_after(count).state)


class OpenStreams:
    """The streams that one process reads, by their numbers, from `step` on. `turns` says which items it keeps.

    Items are taken in rounds of several steps, since Python's work for a round grows with the streams and not the
    steps. If `timed`, a round is a single step. `each(function, streams)` calls a function on all, perhaps in threads.
    """

    def __init__(
        self,
        streams: dict[int, Stream],
        turns: Turns,
        step: int,
        each: Callable[[Callable[[Stream], None], list[Stream]], None],
        timed: bool,
    ) -> None:
        self._streams, self._turns, self.step, self._each, self._timed = streams, turns, step, each, timed
        self._kept = [range(start, stop) for start, stop in turns.kept.tolist()]
        self._next_item, self._round_steps = turns.first, 1

    def places(self) -> Places:
        """Return where the streams stand, which is at `step` or before it."""
        return cache(partial(_places, {number: stream.place for number, stream in self._streams.items()}))

    def rounds(self, stop: int | None, batch_size: int) -> Iterator[Chunk]:
        """Yield the kept items of some steps at a time, in the order of the global batches.

        They end before step `stop` or, if that is None, at the first step for which no stream has an item of its own.
        """
        streams, part = list(self._streams.values()), self._turns.part
        while stop is None or self.step < stop:
            steps = self._round_steps if stop is None else min(self._round_steps, stop - self.step)
            self._each(partial(Stream.fetch, count=steps * part, with_repeats=stop is not None), streams)
            if stop is None:
                steps = min(steps, -(-max(stream.own_ready for stream in streams) // part))
                if not steps:
                    break
                if short := [stream for stream in streams if stream.ready < steps * part]:
                    self._each(partial(Stream.fetch, count=steps * part, with_repeats=True), short)
            steps = min(steps, *(stream.ready // part for stream in streams))
            if not steps:
                raise next(stream.error for stream in streams if stream.error and stream.ready < part)
            pieces = [piece for stream in streams for piece in stream.take(steps * part)]
            rows = self._in_own_turns(_rows_by_step([part] * len(streams), self._kept, steps))
            self.step += steps
            self._size_next_round(pieces, steps)
            if len(rows):
                yield gathered(pieces, rows, batch_size, no_state)
            del pieces
        for stream in streams:  # a stream's last checks are made when it is asked for more than it has
            stream.fetch(1, with_repeats=False)
            if stream.error and not stream.ready:
                raise stream.error

    def _in_own_turns(self, rows: Array) -> Array:
        *_, own_start, own_stop, period = self._turns
        if not period:
            return rows
        items, self._next_item = self._next_item + np.arange(len(rows)), self._next_item + len(rows)
        return np.asarray(rows[(items >= 0) & (items % period >= own_start) & (items % period < own_stop)])

    def _size_next_round(self, pieces: list[Chunk], steps: int) -> None:
        """Columns are measured. Items that a user's function has made may be of any size, so few are made ahead."""
        rows, largest = SAMPLES_AT_ONCE, max(pieces, key=lambda piece: piece.size)
        if not any(isinstance(piece.items, list) for piece in pieces):
            assert not isinstance(largest.items, list)
            rows = min(_ROUND_BYTES * largest.size // max(nbytes(largest.items.columns), 1), _ROUND_ROWS)
        most_steps = 1 if self._timed else 4 * steps
        self._round_steps = max(min(rows // (self._turns.part * len(self._streams)), most_steps), 1)


def _places(places: dict[int, Callable[[], Place]]) -> dict[int, Place]:
    return {number: place() for number, place in places.items()}


def no_state(count: int) -> ChainState:
    """The stages after the streams have no state, and those of the streams are in their `Place`s."""
    return ChainState(None, {})


def _rows_by_step(parts: Sequence[int], kept: Sequence[range], steps: int) -> Array:
    """Turn items that are listed source by source into items that are listed step by step, and return their rows.

    Source i has `parts[i]` items for each step, of which `kept[i]` are wanted. Two sources with 2 items for each of 2
    steps, all of them wanted, give the rows 0 1 4 5 2 3 6 7.
    """
    sizes, counts = np.array(parts), [len(items) for items in kept]
    firsts = np.repeat((np.cumsum(sizes) - sizes) * steps, counts) + [item for items in kept for item in items]
    return np.asarray(firsts + np.arange(steps)[:, None] * np.repeat(sizes, counts)).ravel()


def end_to_end(chunks: Sequence[Chunk], widths: Sequence[int], first: int, batch_size: int) -> Chunk:
    """Join chunks that hold `widths[i]` items of each step, for the steps that all have, less the `first` items."""
    steps = min(chunk.size // width for chunk, width in zip(chunks, widths, strict=True))
    chunks = [chunk.cut(0, steps * width) for chunk, width in zip(chunks, widths, strict=True)]
    return gathered(chunks, _rows_by_step(widths, list(map(range, widths)), steps)[first:], batch_size, no_state)


def in_lanes(
    read: Read, assignments: Sequence[Assignment], turns: Turns, position: int, context: Context, _: State
) -> Chunks:
    """Yield the kept samples of the streams that have these assignments, from the item at `position` of each.

    They are what `OpenStreams` gives for a counted dataset with no stages. But here each stream has a *lane* in a
    single native pipeline, and the lanes take their turns in C. So native threads build whole batches as they do
    without streams, and only the records that are kept are decoded.
    """
    if not read.source.records:
        raise DataError(EMPTY_DATASET)
    decoding = Decoding(read, context, assignments[0].slots(ASSIGNED), 0, turns)

    def taken() -> Generator[tuple[Built | Records, int], None, None]:
        with decoding:
            stop = position + turns.steps * turns.part
            buffers = [_lane(decoding, number, one, position, stop) for number, one in enumerate(assignments)]
            yield from iter(partial(take_from, decoding.pipeline, buffers), None)

    with closing(decoding.decoded(taken())) as results:
        for made, _checksum in results:
            assert not isinstance(made, Records)
            samples, places = decoding.samples(made)
            if size := places.shape[1]:
                table = origins.deferred(size, partial(origins.of_records, places, 0, 0, range(size), False))
                yield Chunk(samples, table, no_state)
            if isinstance(made, Decoded) and made.bad:
                raise read.source.format.locate(made.records, made.bad[0])


def _lane(decoding: Decoding, number: int, assignment: Assignment, position: int, stop: int) -> ShuffleBuffer:
    """Start one lane. Where the assigned records end before `stop`, repeats follow unshuffled, as from `EpochSize`."""
    assert assignment.records
    assigned = assignment.size(ASSIGNED)
    repeats = 0 if assigned is None else max(stop - assigned, 0)

    def runs(skip: int) -> Iterator[Array]:
        yield from assignment.runs(ASSIGNED, skip)
        yield from assignment.runs(REPEATED, 0) if repeats else ()

    def passes(step: int) -> Iterator[tuple[int, int | None]]:
        return itertools.chain(assignment.passes(ASSIGNED, step), [(assigned or 0, repeats)] if repeats else [])

    shards = decoding.lanes[number]
    interleave = CountedInterleave(runs, assigned and assigned + repeats, assignment.records, shards, passes)
    key, slots = assignment.buffer_key(ASSIGNED), assignment.slots(ASSIGNED)
    buffer = ShuffleBuffer(shards.pipeline, interleave, key, slots, decoding.threads > 0, assigned if repeats else None)
    buffer.start(position, position)
    interleave.add_runs()  # so that all lanes load at once
    shards.ask_ahead()
    return buffer
