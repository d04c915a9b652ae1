"""How batches get from `tfr.DataLoader`'s readers to the training loop, each with its reader's state.

A `Sender` is a dataset whose items are messages of several batches. Torch's loader runs it in each worker. With no
workers, `tfr.DataLoader` iterates it directly. receiver.py hands the batches over one by one.

Few states are ever saved, so a `ReaderState` is made only when it is asked for. A worker must still send what that
takes, which includes the records that wait in its stages. Those change once in many batches, and are sent only then,
so the cost of a batch does not grow with the buffers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from multiprocessing.sharedctypes import RawArray
from typing import Any, NamedTuple, TypeAlias

from torch.utils.data import IterableDataset, get_worker_info

from torch_tfrecord.dtypes import Array
from torch_tfrecord.native import core
from torch_tfrecord.order.shares import Epoch
from torch_tfrecord.pytorch.reader import Reader
from torch_tfrecord.pytorch.shared_epoch import SharedEpoch
from torch_tfrecord.pytorch.state import ReaderState
from torch_tfrecord.stages import origins
from torch_tfrecord.stages.base import Context, Running
from torch_tfrecord.stages.chunk import ChainState, Chunk, Chunks, StateAfter
from torch_tfrecord.stages.functions import Function
from torch_tfrecord.stages.origins import HeldItems, WaitingItems
from torch_tfrecord.stages.pipeline import Pipeline
from torch_tfrecord.tensors.transport import Message

_MESSAGE_BYTES = 2**22  # of stored records
_MOST_BATCHES_IN_A_MESSAGE = 16

ReaderStateAfter: TypeAlias = Callable[[int], ReaderState]  # gives the state after so many batches of a message


class Note(NamedTuple):
    worker: int
    samples: list[int]  # the size of each batch
    states: list[_EncodedState] | Callable[[int], Any]  # a worker cannot send the function, so it sends a list
    last: bool = False  # this worker sends no more


class Sender(IterableDataset[Message]):
    """The dataset that is iterated in each worker, or in the loop's process. It yields messages.

    `reader` is that of worker 0, and `starts` has a state for each worker, or none to start the epoch. `finish` is the
    loader's `collate_fn`, to be called on each item, or None where the chain has already done its work.
    """

    auto_collation = False  # see `fetch`

    def __init__(
        self, reader: Reader, starts: Sequence[ReaderState], finish: Function | None, shared: SharedEpoch
    ) -> None:
        self.reader, self._starts, self._finish, self._shared = reader, starts, finish, shared
        self._next_iteration = RawArray("q", len(reader.epoch) + 1)  # shared memory, which `set_next` writes
        self._used = False

    def set_next(self, epoch: Epoch, repeating: bool) -> None:
        """Tell persistent workers, which keep their copies of this dataset, what to read in their next iteration."""
        self._next_iteration[:] = *epoch, repeating

    def __iter__(self) -> Iterator[Message]:
        reader, starts = self.reader, self._starts
        if self._used:
            *epoch, repeating = self._next_iteration
            reader, starts = replace(reader, epoch=Epoch(*epoch), earlier_layouts=None, repeating=bool(repeating)), ()
        self._used = True
        running = Running()
        messages = self.fetch(reader, starts, running)
        running.close_with(messages)
        return messages

    def fetch(self, reader: Reader, starts: Sequence[ReaderState], running: Running) -> Iterator[Message]:
        """Yield the messages. To tensors/internals.py, this is the `fetch` of a loader that makes no batches."""
        in_worker = get_worker_info()
        worker = in_worker.id if in_worker and reader.reader_id.workers > 1 else 0
        reader_id = reader.reader_id._replace(worker=worker)
        reader = replace(reader, reader_id=reader_id, start=starts[worker] if starts else None)
        rank, datasets = reader_id.rank, len(reader.pipeline.sources)
        with closing(running):
            chunks = reader.open(self._shared, running)
            if self._finish:
                chunks = finished(chunks, self._finish, reader.context())
            if in_worker:
                yield from self._from_worker(chunks, worker, partial(_StateEncoder().encode, rank, datasets))
            else:
                yield from map(partial(_local_message, rank, datasets), chunks)

    def _from_worker(self, chunks: Chunks, worker: int, encode: Callable[..., _EncodedState]) -> Iterator[Message]:
        # Torch takes a message from each worker in turn. So that no worker's batches pile up, each sends one message
        # for every `size` batches: after a chunk that held more, empty messages make up the number.
        due_in = size = self._batches_per_message()
        message = Message([], Note(worker, [], []))
        try:
            for chunk in chunks:
                message.items.extend(chunk.as_list())
                message.extra.samples.extend(chunk.origins[:, origins.SAMPLES].tolist())
                message.extra.states.extend(encode(chunk.state_after, count) for count in range(1, chunk.size + 1))
                due_in -= chunk.size
                while due_in <= 0:
                    yield message
                    message = Message([], Note(worker, [], []))
                    due_in += size
        except Exception:
            if message.items:  # an error comes after the batches before it
                yield message
            raise
        yield replace(message, extra=message.extra._replace(last=True))

    def _batches_per_message(self) -> int:
        """Batches go singly if `collate_fn` made them, and if the loader has a timeout, which torch applies to each."""
        pipeline = self.reader.pipeline
        return 1 if self.reader.timed or self._finish else most_in_a_message(pipeline, pipeline.item_size)


def most_in_a_message(pipeline: Pipeline, samples: int) -> int:
    """Return how many batches of so many samples share a message, which costs about as much as one small batch.

    Batches go singly if a user's function made them, since they may then be of any size.
    """
    if not all(stage.keeps_columns or stage.makes_batches for stage in pipeline.stages):
        return 1
    if any(source.format.slow or not source.records for source in pipeline.sources):
        return 1
    record_bytes = max(source.size // (source.records or 1) for source in pipeline.sources) + 1
    return min(max(_MESSAGE_BYTES // (record_bytes * samples), 1), _MOST_BATCHES_IN_A_MESSAGE)


def finished(chunks: Chunks, finish: Function, context: Context) -> Chunks:
    for chunk in chunks:
        for single in chunk.singles():
            yield single._replace(items=[finish.call(context, single.origins[0], *single.as_list())])


def samples_in(chunk: Chunk) -> list[int]:
    """Return the size of each item. Built batches know theirs, so their origins need not be made."""
    if isinstance(chunk.items, list) and type(chunk.items[0]) is core.BuiltBatch:
        return list(map(len, chunk.items))
    return list(chunk.origins[:, origins.SAMPLES].tolist())


def _local_message(rank: int, datasets: int, chunk: Chunk) -> Message:
    state_after = partial(_state_now, rank, datasets, chunk.state_after)
    return Message(chunk.as_list(), Note(0, samples_in(chunk), state_after))


def _state_now(rank: int, datasets: int, state_after: StateAfter, count: int) -> ReaderState:
    chain_state = state_after(count)
    return ReaderState.of(rank, datasets, chain_state, [held.record_ids for held in chain_state.held])


class _EncodedState(NamedTuple):
    """A worker's state after one batch. It refers by id to the tables of waiting records that were sent before."""

    rank: int
    datasets: int
    chain_state: ChainState  # without its `held`
    held: list[tuple[int, int]]  # the id of each table, and how many of its items have been delivered
    new_tables: dict[int, Array]  # by id, the tables that the previous state did not refer to


class _StateEncoder:
    """Encodes one worker's states, in their order."""

    def __init__(self) -> None:
        self._sent: dict[int, WaitingItems] = {}  # keeps the objects alive, so that no other gets the same id

    def encode(self, rank: int, datasets: int, state_after: StateAfter, count: int) -> _EncodedState:
        chain_state = state_after(count)
        current = {id(held.waiting): held.waiting for held in chain_state.held}
        new_tables = {key: HeldItems(waiting).record_ids for key, waiting in current.items() if key not in self._sent}
        self._sent = current
        delivered = [(id(held.waiting), held.delivered) for held in chain_state.held]
        return _EncodedState(rank, datasets, chain_state._replace(held=()), delivered, new_tables)


class StateDecoder:
    """Decodes one worker's states in the loop's process. It must be given all of them, in their order."""

    def __init__(self) -> None:
        self._tables: dict[int, Array] = {}

    def decode(self, states: list[_EncodedState] | ReaderStateAfter) -> ReaderStateAfter:
        return states if callable(states) else partial(_nth_state, list(map(self._decode_one, states)))

    def _decode_one(self, state: _EncodedState) -> Callable[[], ReaderState]:
        tables = self._tables | state.new_tables
        self._tables = {key: tables[key] for key, _ in state.held}
        held_records = [tables[key][delivered:] for key, delivered in state.held]
        return partial(ReaderState.of, state.rank, state.datasets, state.chain_state, held_records)


def _nth_state(states: list[Callable[[], ReaderState]], count: int) -> ReaderState:
    return states[count - 1]()
