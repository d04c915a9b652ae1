"""How the messages of stream_senders.py become a rank's batches, in the training loop's process."""

from __future__ import annotations

from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing
from functools import partial

from torch_tfrecord.pytorch.messages import Note, finished, samples_in
from torch_tfrecord.pytorch.stream_senders import RankSlice, StreamNote
from torch_tfrecord.stages.base import Running
from torch_tfrecord.stages.chunk import Chunk, Chunks
from torch_tfrecord.stages.streams import Place, Places, end_to_end, no_state
from torch_tfrecord.tensors.sample import SampleColumns
from torch_tfrecord.tensors.transport import Message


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
                yield Message(chunk.as_list(), StreamNote(0, samples_in(chunk)))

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
