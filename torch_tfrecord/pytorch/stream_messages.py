"""How a rank's slice of the global batches is made, by its workers or its own process, and reaches the `Receiver`.

Workers divide the work in one of two ways, which give the same batches:

- By streams. Each reads some of the rank's streams and runs the item stages. The loop's process makes the batches.
- By turns. Each reads all of the rank's streams, but runs the later stages only for the batches of its turns.

A sender first sends the steps for which one of its streams has items of its own. It then says that it has run out, by
an empty message, and goes on with repeats for as long as it is asked.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property, partial
from multiprocessing.sharedctypes import RawArray
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import IterableDataset, get_worker_info

from torch_tfrecord.dtypes import Array
from torch_tfrecord.native.codes import Turns
from torch_tfrecord.order.global_batches import Slice
from torch_tfrecord.pytorch.messages import Note, finished, most_in_a_message, samples_in
from torch_tfrecord.pytorch.shared_epoch import SharedEpoch
from torch_tfrecord.pytorch.state import StreamState
from torch_tfrecord.stages.base import Context, Running, Upstream
from torch_tfrecord.stages.chunk import Chunk, Chunks, ItemQueue
from torch_tfrecord.stages.decoding import own_cores
from torch_tfrecord.stages.functions import Function
from torch_tfrecord.stages.pipeline import Pipeline
from torch_tfrecord.stages.streams import (
    OpenStreams,
    Place,
    Places,
    Stream,
    StreamedChain,
    end_to_end,
    in_lanes,
    no_state,
)
from torch_tfrecord.tensors.sample import SampleColumns
from torch_tfrecord.tensors.transport import Message
from torch_tfrecord.threads import ThreadPool

_NO_END = 2**40  # as a number of steps or items
_STEPS_BETWEEN_PLACES = 8  # that a worker sends. Working them out for every step could cost more than the step.
_MOST_OPENED_AT_ONCE = 16  # of remote streams, each of which first waits for several requests


@dataclass(frozen=True)
class RankSlice:
    """What one rank reads in one iteration, and how its workers divide that."""

    chain: StreamedChain
    to_hand_over: Pipeline  # `chain.pipeline`, for a sender that makes the batches
    finish: Function | None  # the loader's `collate_fn`, if it is still to be called
    start: StreamState
    rank: int
    ranks: int
    most_workers: int
    timed: bool

    @cached_property
    def slices(self) -> list[Slice]:
        return self.chain.global_batch.slices(self.rank, self.ranks)

    @cached_property
    def by_streams(self) -> bool:
        """Whether the workers divide the streams. That spares reading, but leaves functions of batches to the loop."""
        chain, streams = self.chain, len(self.slices)
        if min(streams, self.most_workers) < 2:
            return False
        streams_are_slow = chain.calls_user or (chain.decodes_slowly and not chain.read_in_lanes)
        return streams_are_slow or (streams >= self.most_workers and not self.finish)

    @property
    def workers(self) -> int:
        return min(self.most_workers, len(self.slices)) if self.by_streams else self.most_workers

    def slices_of(self, worker: int) -> list[Slice]:
        if not self.by_streams:
            return self.slices
        start, stop = (edge * len(self.slices) // self.workers for edge in (worker, worker + 1))
        return self.slices[start:stop]

    def width_of(self, worker: int) -> int:
        """Return how many of the rank's items in each step come from a worker's streams."""
        return sum(len(kept) for _, kept in self.slices_of(worker))

    @cached_property
    def per_message(self) -> int:
        """How many batches a worker sends at once or, by streams, its items of how many steps."""
        chain = self.chain
        if self.timed or chain.ends_by_itself or (self.finish and not self.by_streams):
            return 1
        return most_in_a_message(chain.pipeline, self.width_of(0) if self.by_streams else chain.batch_size)

    def turns_of(self, worker: int) -> Turns:
        """Return which of its streams' items a worker keeps, in the form that the native pipeline takes."""
        chain, size = self.chain, self.chain.batch_size
        kept = np.array([(items.start, items.stop) for _, items in self.slices_of(worker)], np.int64)
        turns = Turns(kept, chain.global_batch.part, _NO_END if chain.steps is None else chain.steps - self.start.step)
        if self.by_streams or (self.workers < 2 and not self.start.batches):
            return turns
        each = self.per_message * size
        turns = turns._replace(first=-self.start.batches * size, period=max(self.workers, 1) * each)
        return turns._replace(own_start=worker * each, own_stop=(worker + 1) * each)

    def context(self, running: Running) -> Context:
        """Return the context of the stages after the streams."""
        context = self.chain.context(self.start.epoch, running, ranks=self.ranks)
        return replace(context, batch_size=self.chain.batch_size, timed=self.timed)


class _StreamNote(NamedTuple):
    worker: int
    samples: Sequence[int] = ()  # the size of each batch
    origins: Array | None = None  # instead, where the items are not yet batches
    places: Sequence[tuple[int, Places]] = ()  # where the sender's streams stood at some steps


class StreamSender(IterableDataset[Message]):
    """The dataset that is iterated in each worker, or in the loop's process, as `Sender` is without streams."""

    auto_collation = False

    def __init__(self, work: RankSlice, shared: SharedEpoch) -> None:
        self.work, self._shared, self._used = work, shared, False
        self._next_epoch = RawArray("q", 1)

    def set_next(self, epoch: int) -> None:
        """Tell persistent workers which epoch to read next, from its start."""
        self._next_epoch[0] = epoch

    def __iter__(self) -> Iterator[Message]:
        work, running = self.work, Running()
        if self._used:
            work = replace(work, start=StreamState(work.start.setting, self._next_epoch[0]))
        self._used = True
        messages = self.fetch(work, running)
        running.close_with(messages)
        return messages

    def fetch(self, work: RankSlice, running: Running) -> Iterator[Message]:
        """Yield the messages. To tensors/internals.py, this is the `fetch` of a loader that makes no batches."""
        in_worker, chain = get_worker_info() if work.workers else None, work.chain
        worker = in_worker.id if in_worker else 0
        stop = _NO_END if chain.in_streams.head.endless else chain.steps
        with closing(running):
            sending = _Sending(work, worker, self._shared, running)
            if stop is None or work.start.step < stop:
                yield from sending.messages(stop)
            if chain.ends_by_itself and (work.ranks > 1 or work.by_streams):
                yield Message([], _StreamNote(worker))
                yield from sending.messages(_NO_END)
        yield Message([], _StreamNote(worker))


class _Sending:
    """One worker's share of a rank's slice, or all of it if there are no workers."""

    def __init__(self, work: RankSlice, worker: int, shared: SharedEpoch, running: Running) -> None:
        self._work, self._chain, self._worker, self._shared = work, work.chain, worker, shared
        self._slices, self._turns, self._context = work.slices_of(worker), work.turns_of(worker), work.context(running)
        self._reports = work.by_streams or not worker  # workers that take turns would all report the same
        self._places: deque[tuple[int, Places]] = deque()  # that are yet to be sent
        self._skipped: dict[tuple[int, int], int] = {}  # by stream and dataset
        self._pool = ThreadPool(self._chain.pipeline.head.threads or 0)
        running.thread_pools.append(self._pool)

    def messages(self, stop: int | None) -> Iterator[Message]:
        """Yield the messages up to step `stop`, or until the streams have run out."""
        work, chain, context = self._work, self._chain, self._context
        last_stage = chain.first_batch_stage if work.by_streams else len(chain.pipeline.stages)
        chunks = work.to_hand_over.open_stages(chain.first_item_stage, last_stage, context, self._kept(stop))
        if work.finish and not work.by_streams:
            chunks = finished(chunks, work.finish, context)
        if work.workers:
            chunks = _cut(chunks, work.width_of(self._worker) if work.by_streams else 1, work.per_message)
        for chunk in chunks:
            places = [self._places.popleft() for _ in range(len(self._places))]
            if work.workers:
                places = [(step, partial(dict, work_out())) for step, work_out in places]
            if not work.by_streams:
                yield Message(chunk.as_list(), _StreamNote(self._worker, samples_in(chunk), None, places))
                continue
            items: Any = chunk.items
            if isinstance(items, SampleColumns):
                items = [SampleColumns(items.columns, items.padding)]  # without what it has cached
            yield Message(items, _StreamNote(self._worker, (), np.asarray(chunk.origins), places))

    def _kept(self, stop: int | None) -> Upstream:
        """Return what opens the items that this sender keeps of its streams."""
        if not (read := self._chain.read_in_lanes):
            return lambda *_: self._rounds(stop)
        contexts = (self._context_of(stream) for stream, _ in self._slices)
        assignments = [one for context in contexts for one in self._chain.in_streams.assignments(context)]
        return partial(in_lanes, read, assignments, self._turns, self._work.start.step * self._turns.part)

    def _context_of(self, stream: int) -> Context:
        work = self._work
        role = {"ranks": work.ranks, "in_process": len(self._slices)}
        context = replace(work.chain.context(work.start.epoch, self._context.running, stream, **role), timed=work.timed)
        return replace(context, report_skipped=partial(self._report_skipped, stream)) if self._reports else context

    def _report_skipped(self, stream: int, dataset: int, count: int) -> int:
        """Add to the rank's count. Returns how many of the dataset's records this sender's streams have skipped."""
        self._shared.count_skipped(self._skipped, (stream, dataset), count)
        return sum(lost for (_, other), lost in list(self._skipped.items()) if other == dataset)

    @cached_property
    def _streams(self) -> OpenStreams:
        start = self._work.start
        streams = {
            stream: self._chain.open_stream(self._context_of(stream), start.step, start.places)
            for stream, _ in self._slices
        }
        return OpenStreams(streams, self._turns, start.step, self._each, self._work.timed)

    def _rounds(self, stop: int | None) -> Chunks:
        streams, every = self._streams, _STEPS_BETWEEN_PLACES if self._work.workers else 1
        noted, batch_size = streams.step, _NO_END if self._work.by_streams else self._chain.batch_size
        for chunk in streams.rounds(stop, batch_size):
            if self._reports and not self._chain.in_streams.is_seekable and streams.step >= noted + every:
                self._places.append((noted := streams.step, streams.places()))
            yield chunk
            del chunk

    def _each(self, function: Callable[[Stream], None], streams: list[Stream]) -> None:
        """Call a function on each stream, in threads where that pays. Each of those takes neighbouring streams."""
        chain, given = self._chain, self._chain.pipeline.head.threads
        is_first = self._streams.step == self._work.start.step
        threads = own_cores(self._context) if given is None else given
        if given is None and is_first and any(source.remote for source in chain.pipeline.sources):
            threads = _MOST_OPENED_AT_ONCE
        threads = min(threads, len(streams))
        call = partial(_call_on_each, function)
        edges = (len(streams) * thread // max(threads, 1) for thread in range(threads + 1))
        groups = (streams[start:stop] for start, stop in itertools.pairwise(edges))
        if chain.calls_user and 0 < (given or 0) < len(self._slices):  # too few for each stream to have its own
            list(self._pool.map(call, groups))
        elif not chain.calls_user and threads > 1 and (is_first or chain.decodes_slowly):
            list(self._pool.share(call, groups, threads - 1, lambda: threads))
        else:
            call(streams)


def _call_on_each(function: Callable[[Stream], None], streams: list[Stream]) -> None:
    for stream in streams:
        function(stream)


def _cut(chunks: Chunks, size: int, count: int) -> Chunks:
    """Yield chunks of `count` times `size` items. Before an error, the last has as many times `size` as there are."""
    failure: list[Exception] = []

    def up_to_error() -> Chunks:
        try:
            yield from chunks
        except Exception as error:
            failure.append(error)

    items = ItemQueue(up_to_error())
    while (chunk := items.take(size * count)) and chunk.size >= size:
        yield chunk.cut(0, chunk.size - chunk.size % size)
    if failure:
        raise failure[0]


# In the training loop's process


class Arrivals:
    """Turns the senders' messages into those that a `Receiver` takes, each with the places of the streams before it."""

    def __init__(self, work: RankSlice, messages: Iterator[Message], pins: bool) -> None:
        self._work, self._messages, self._pins = work, messages, pins
        senders = range(max(work.workers, 1))
        self._queues: list[deque[Message]] = [deque() for _ in senders]
        self._places: list[Places] = [dict for _ in senders]
        self._places_ahead: list[deque[tuple[int, Places]]] = [deque() for _ in senders]  # each with its step
        self._batches = work.start.batches  # from the start of the first step
        self._to_leave_out = work.start.batches * work.chain.batch_size

    def next_phase(self) -> Generator[Message, None, None]:
        """Yield the batches until the rank has run out or, once that has happened, those that are all repeats."""
        work = self._work
        per_step = work.chain.batches_per_step(work.ranks)
        for message in self._by_streams() if work.by_streams else self._by_turns():
            for sender, ahead in enumerate(self._places_ahead):
                while ahead and ahead[0][0] <= work.start.step + self._batches // per_step:
                    self._places[sender] = ahead.popleft()[1]
            message.extra = Note(0, message.extra.samples, partial(_merged, tuple(self._places)))
            self._batches += len(message.items)
            yield message.pin_memory() if self._pins else message

    def _receive(self) -> Message:
        message = next(self._messages, None)
        assert message  # a sender ends only after it has said that it has run out, and if no more is wanted then
        self._places_ahead[message.extra.worker].extend(message.extra.places)
        return message

    def _by_turns(self) -> Iterator[Message]:
        """All workers run out at one step, so they say so in turns that follow each other."""
        still_reading = len(self._queues)
        while still_reading:
            if (message := self._receive()).items:
                yield message
            else:
                still_reading -= 1

    def _by_streams(self) -> Iterator[Message]:
        chain, finish = self._work.chain, self._work.finish
        with closing(Running()) as running:
            context, stages = self._work.context(running), (chain.first_batch_stage, len(chain.pipeline.stages))
            chunks = chain.pipeline.open_stages(*stages, context, lambda *_: self._items())
            for chunk in finished(chunks, finish, context) if finish else chunks:
                yield Message(chunk.as_list(), _StreamNote(0, samples_in(chunk)))

    def _items(self) -> Chunks:
        """Yield the rank's items, which are a message from each worker laid end to end."""
        still_reading = len(self._queues)
        widths = list(map(self._work.width_of, range(still_reading)))
        while True:
            for queue in self._queues:
                if not self._first_of(queue).items:
                    queue.popleft()
                    still_reading -= 1
            if not still_reading:
                return
            chunks = [_as_chunk(self._first_of(queue)) for queue in self._queues]
            for queue in self._queues:
                queue.popleft()
            first, self._to_leave_out = self._to_leave_out, 0
            yield end_to_end(chunks, widths, first, self._work.chain.batch_size)

    def _first_of(self, queue: deque[Message]) -> Message:
        while not queue:
            message = self._receive()
            self._queues[message.extra.worker].append(message)
        return queue[0]


def _as_chunk(message: Message) -> Chunk:
    first = message.items[0]
    return Chunk(first if isinstance(first, SampleColumns) else message.items, message.extra.origins, no_state)


def _merged(places: tuple[Places, ...], count: int) -> dict[int, Place]:
    return {stream: place for of_sender in places for stream, place in of_sender().items()}
