"""How batches get from `tfr.DataLoader`'s readers to the training loop, each with its reader's state.

`tfr.DataLoader` runs torch's own loader on a `Sender`, a dataset whose items are messages of several batches. In the
loop's process, a `Receiver` hands those batches over one by one, and keeps the states in an `IterationLog`.

Few states are ever saved, so a `ReaderState` is made only when it is asked for. A worker must still send what that
takes, which includes the records that wait in its stages. Those change once in many batches, and are sent only then,
so the cost of a batch does not grow with the buffers.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.sharedctypes import RawArray
from time import perf_counter
from typing import Any, NamedTuple, TypeAlias

from torch.utils.data import IterableDataset, get_worker_info

from torch_tfrecord.dtypes import Array
from torch_tfrecord.order.shares import Epoch
from torch_tfrecord.pytorch.agreement import Agreement
from torch_tfrecord.pytorch.reader import Reader
from torch_tfrecord.pytorch.shared_epoch import SharedEpoch, is_peek
from torch_tfrecord.pytorch.state import CommonState, LoaderState, RankState, ReaderState
from torch_tfrecord.stages import origins
from torch_tfrecord.stages.base import Running
from torch_tfrecord.stages.chunk import ChainState, Chunk, StateAfter
from torch_tfrecord.stages.functions import Function
from torch_tfrecord.stages.origins import HeldItems, WaitingItems
from torch_tfrecord.tensors.transport import Message

_MESSAGE_BYTES = 2**22  # of stored records
_MOST_BATCHES_IN_A_MESSAGE = 16

_LazyState: TypeAlias = ReaderState | Callable[[], ReaderState]


class _Note(NamedTuple):
    """What a message says about its batches."""

    worker: int
    samples: list[int]  # the size of each batch
    states: list[_EncodedState | _LazyState]  # the reader's state after each batch, encoded if it comes from a worker
    last: bool = False  # this worker sends no more


class Sender(IterableDataset[Message]):
    """The dataset that torch's loader iterates, in each worker or in the loop's process. It yields messages.

    `reader` is that of worker 0, and `starts` has a state for each worker, or none to start the epoch. `finish` is the
    loader's `collate_fn`, to be called on each item, or None where the chain has already done its work.
    """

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
        messages = self._messages(reader, starts, running)
        running.close_with(messages)
        return messages

    def _messages(self, reader: Reader, starts: Sequence[ReaderState], running: Running) -> Iterator[Message]:
        in_worker = get_worker_info()
        worker = in_worker.id if in_worker and reader.reader_id.workers > 1 else 0
        reader_id = reader.reader_id._replace(worker=worker)
        reader = replace(reader, reader_id=reader_id, start=starts[worker] if starts else None)
        state_after = partial(
            _StateEncoder().encode if in_worker else _lazy_state, reader_id.rank, len(reader.pipeline.sources)
        )
        # Torch takes a message from each worker in turn. So that no worker's batches pile up, each sends one message
        # for every `size` batches: after a chunk that held more, empty messages make up the number.
        size = self._batches_per_message() if in_worker else 0
        due_in, message = size, Message([], _Note(worker, [], []))
        with closing(running):
            try:
                for chunk in self._chunks(reader, running):
                    message.items.extend(chunk.as_list())
                    message.extra.samples.extend(chunk.origins[:, origins.SAMPLES].tolist())
                    for count in range(1, chunk.size + 1):
                        message.extra.states.append(state_after(chunk.state_after, count))
                    due_in -= chunk.size
                    while due_in <= 0:
                        yield message
                        message = Message([], _Note(worker, [], []))
                        due_in = due_in + size if in_worker else 1
            except Exception:
                if message.items:  # an error comes after the batches before it
                    yield message
                raise
        yield replace(message, extra=message.extra._replace(last=True))

    def _chunks(self, reader: Reader, running: Running) -> Iterator[Chunk]:
        context = reader.context()
        for chunk in reader.open(self._shared, running):
            if not self._finish:
                yield chunk
                continue
            for single in chunk.singles():
                yield single._replace(items=[self._finish.call(context, single.origins[0], *single.as_list())])

    def _batches_per_message(self) -> int:
        """A message costs about as much as a small batch, so small batches share one.

        Batches go singly if a user's function made them, since they may then be of any size, and if the loader has a
        timeout, which torch applies to each message.
        """
        pipeline = self.reader.pipeline
        size_is_known = not self._finish and all(
            stage.keeps_columns or stage.makes_batches for stage in pipeline.stages
        )
        if self.reader.timed or not size_is_known:
            return 1
        if any(source.format.slow or not source.records for source in pipeline.sources):
            return 1
        record_bytes = max(source.size // (source.records or 1) for source in pipeline.sources) + 1
        return min(max(_MESSAGE_BYTES // (record_bytes * pipeline.item_size), 1), _MOST_BATCHES_IN_A_MESSAGE)


def _lazy_state(rank: int, datasets: int, state_after: StateAfter, count: int) -> _LazyState:
    """Return a function that makes the state after `count` items of a chunk, for a reader in the loop's process."""
    return partial(_state_now, rank, datasets, state_after, count)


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


class _StateDecoder:
    """Decodes one worker's states in the loop's process. It must be given all of them, in their order."""

    def __init__(self) -> None:
        self._tables: dict[int, Array] = {}

    def decode(self, state: _EncodedState | _LazyState) -> _LazyState:
        if not isinstance(state, _EncodedState):
            return state
        tables = self._tables | state.new_tables
        self._tables = {key: tables[key] for key, _ in state.held}
        held_records = [tables[key][delivered:] for key, delivered in state.held]
        return partial(ReaderState.of, state.rank, state.datasets, state.chain_state, held_records)


@dataclass
class IterationLog:
    """What one iteration has handed over, for the loader's `state_dict()` and `stats()`.

    It is apart from the `Receiver`, so that the loader can keep it without keeping the workers alive.
    """

    common: CommonState
    rank: int
    start: RankState
    asked: bool = False  # the loop has asked for a batch
    ended: bool = False
    batches: int = 0
    samples: int = 0
    waited: float = 0  # seconds
    stopped_at: float | None = None

    def __post_init__(self) -> None:
        # These three follow the fields of `RankState`, and change with each batch.
        self.readers: list[_LazyState] = list(self.start.readers)
        self.repeats: list[_LazyState] = [ReaderState(self.rank, stages=stages) for stages in self.start.repeats]
        self.turn = self.start.turn
        self.before_last: tuple[list[_LazyState], list[_LazyState], int] | None = None  # the three, a batch ago
        self.started_at = perf_counter()

    def state(self, without_last: bool = False) -> LoaderState:
        """Return this rank's state.

        `without_last` is for a wrapper that fetches ahead: it still holds the last batch, unless it has seen the end.
        """
        readers, repeats, turn = self.readers, self.repeats, self.turn
        if without_last and self.before_last and not self.ended:
            readers, repeats, turn = self.before_last
        stages = [state.stages for state in _evaluated(repeats)]
        rank_state = self.start._replace(readers=_evaluated(readers), turn=turn, ended=self.ended, repeats=stages)
        return LoaderState(self.common, {self.rank: rank_state})

    def stop_clock(self) -> None:
        self.stopped_at = self.stopped_at or perf_counter()

    @property
    def seconds(self) -> float:
        return (self.stopped_at or perf_counter()) - self.started_at


def _evaluated(states: list[_LazyState]) -> list[ReaderState]:
    return [state() if callable(state) else state for state in states]


class _WorkerQueues:
    """Unpacks messages into a queue for each worker, and gives the batches in the turns that torch's loader would.

    It writes each worker's latest state into `states`, which is one of the log's two lists.
    """

    def __init__(
        self, messages: Iterator[Message], log: IterationLog, states: list[_LazyState], in_order: bool
    ) -> None:
        self._messages, self._log, self._states, self._in_order = messages, log, states, in_order
        self._queues: list[deque[tuple[Any, int, _LazyState]]] = [deque() for _ in states]
        self._decoders = [_StateDecoder() for _ in states]
        self._still_sending = set(range(len(states)))
        self._latest: Message | None = None  # keeps the workers' shared memory mapped for the next message

    def take(self) -> Any:
        """Return the next batch, or raise `StopIteration`."""
        log, worker = self._log, self.next_worker()
        if worker is None:
            raise StopIteration
        log.before_last = log.readers[:], log.repeats[:], log.turn
        batch, samples, self._states[worker] = self._queues[worker].popleft()
        log.turn = (worker + 1) % len(self._queues)
        log.batches += 1
        log.samples += samples
        return batch

    @property
    def queued(self) -> int:
        """How many batches have arrived and have not been taken."""
        return sum(map(len, self._queues))

    def next_worker(self) -> int | None:
        """Wait until the next batch has arrived, and return whose it is. Return None at the end."""
        queues, turn = self._queues, self._log.turn
        while not queues[turn]:
            must_wait = self._in_order and turn in self._still_sending
            if any(queues) and not must_wait:
                turn = (turn + 1) % len(queues)
                continue
            message = self._latest = next(self._messages, None)
            if message is None:
                return None
            worker, samples, states, last = message.extra
            decoded = map(self._decoders[worker].decode, states)
            queues[worker].extend(zip(message.items, samples, decoded, strict=True))
            if last:
                self._still_sending.remove(worker)
            turn = self._log.turn
        return turn


class Receiver(Iterator[Any]):
    """What `iter(loader)` returns. It calls `on_end` when the epoch has run to its end.

    After an error it raises that error again, since going on without a worker would hide that records remain.
    """

    def __init__(
        self, messages: Iterator[Message], log: IterationLog, in_order: bool, on_end: Callable[[], None]
    ) -> None:
        self._log, self._in_order, self._on_end = log, in_order, on_end
        self._queues: _WorkerQueues | None = _WorkerQueues(messages, log, log.readers, in_order)
        self._failure: BaseException | None = None
        log.waited = log.seconds  # for the workers to start
        weakref.finalize(self, log.stop_clock)

    def __next__(self) -> Any:
        if self._queues is None:
            raise self._failure or StopIteration
        log, before = self._log, perf_counter()
        log.asked = True
        try:
            return self._next_batch(self._queues)
        except BaseException as error:
            self._queues = None
            log.ended = isinstance(error, StopIteration)
            log.stop_clock()
            self._failure = None if log.ended else error  # a kept StopIteration would keep persistent workers alive
            if log.ended:
                self._on_end()
            self.close()
            raise
        finally:
            log.waited += perf_counter() - before

    def _next_batch(self, queues: _WorkerQueues) -> Any:
        return queues.take()

    def close(self) -> None:
        """Tell the other ranks, if they must know, that no more batches will be taken."""


class AgreeingReceiver(Receiver):
    """A `Receiver` for ranks with different numbers of batches: one that runs out gives repeats until all have.

    It looks at least one batch ahead, so that a rank that has run out need not wait to hear of the next step.
    """

    def __init__(
        self,
        messages: Iterator[Message],
        log: IterationLog,
        in_order: bool,
        on_end: Callable[[], None],
        join_agreement: Callable[[], Agreement],
        start_repeats: Callable[[], Iterator[Message]],
    ) -> None:
        super().__init__(messages, log, in_order, on_end)
        self._join_agreement, self._start_repeats = join_agreement, start_repeats
        self._agreement: Agreement | None = None
        self._has_run_out = self._is_repeating = False
        self._error_ahead: Exception | None = None

    def _next_batch(self, queues: _WorkerQueues) -> Any:
        log = self._log
        if self._agreement is None:  # not sooner, since a trainer may make an iterator and never use it
            self._agreement = self._join_agreement()
            weakref.finalize(self, self._agreement.close)
            self._look_ahead(queues, self._agreement)
        if self._error_ahead:
            raise self._error_ahead
        if not self._agreement.takes_step(log.batches):
            raise StopIteration
        if not self._has_run_out:
            batch = queues.take()
            self._look_ahead(queues, self._agreement)
            return batch
        if not self._is_repeating:
            messages, self._is_repeating = self._start_repeats(), True
            log.repeats = log.repeats or [ReaderState(log.rank)] * len(log.readers)
            queues = self._queues = _WorkerQueues(messages, log, log.repeats, self._in_order)
        return queues.take()

    def _look_ahead(self, queues: _WorkerQueues, agreement: Agreement) -> None:
        """Wait for the next batch, and tell the other ranks how many this rank is sure to have."""
        try:
            self._has_run_out = queues.next_worker() is None
        except Exception as error:  # it is raised when the loop asks for that batch
            self._error_ahead = error
            return
        taken = self._log.batches
        # What may be a peek promises no more than it must, since the iteration after it may have fewer batches.
        ahead = int(not self._has_run_out) if is_peek(taken) else queues.queued
        agreement.tell(taken + ahead, ended=self._has_run_out)

    def close(self) -> None:
        if self._agreement:
            self._agreement.close(failed=self._failure is not None)
