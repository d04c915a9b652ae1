"""The iterator of `tfr.DataLoader`: it hands over the batches of its readers' messages, and keeps a log of them.

What a batch does to the state is logged when the batch arrives, for many at once. Handing one over then only counts
it, and the log works out a state from that count. So a batch that is fetched ahead shows in no state.
"""

from __future__ import annotations

import itertools
import warnings
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from time import perf_counter
from typing import Any, TypeAlias

import torch

from torch_tfrecord.native import core
from torch_tfrecord.pytorch.agreement import Agreement
from torch_tfrecord.pytorch.device import mover
from torch_tfrecord.pytorch.messages import StateDecoder
from torch_tfrecord.pytorch.shared_epoch import is_peek
from torch_tfrecord.pytorch.state import CommonState, LoaderState, RankState, StreamState, latest_places
from torch_tfrecord.tensors.transport import Message

# The log's entry for a batch: whether it is a repeat and whose it is, its samples, and its worker's state after it, as
# a function and its argument.
_Entry: TypeAlias = tuple[tuple[bool, int], int, Callable[[int], Any], int]
_BUILT = core.BuiltBatch  # which becomes tensors only as it is handed over


class IterationLog(ABC):
    """What one iteration has handed over, for the loader's `state_dict()` and `stats()`.

    It is apart from the `Receiver`, so that the loader can keep it without keeping the workers alive. The batches come
    from so many `workers`, the first in its `turn`.
    """

    def __init__(self, workers: int = 1, turn: int = 0) -> None:
        self.workers, self.turn = workers, turn
        self.asked = False  # the loop has asked for a batch
        self.repeating = self.ended = False
        self.batches = 0  # how many have been handed over
        self.waited = 0.0  # seconds
        self.started_at = perf_counter()
        self.stopped_at: float | None = None
        self._entries: list[_Entry] = []  # of recent and coming batches, in their order
        # The batches before those: how many, their samples, and each worker's last entry, with the newest at the end.
        self._old_batches = self._old_samples = 0
        self._old_entries: dict[tuple[bool, int], _Entry] = {}

    def expect(self, entries: Iterable[_Entry]) -> None:
        """Note the batches that come next. Of those that were handed over, only the last must still be told apart."""
        count = max(self.batches - 1 - self._old_batches, 0)
        for entry in self._entries[:count]:
            self._old_entries.pop(entry[0], None)
            self._old_entries[entry[0]] = entry
            self._old_samples += entry[1]
        self._entries, self._old_batches = [*self._entries[count:], *entries], self._old_batches + count

    @property
    def samples(self) -> int:
        return self._old_samples + sum(entry[1] for entry in self._entries[: self.batches - self._old_batches])

    def handed_over(self, without_last: bool) -> int:
        """`without_last` is for a wrapper that fetches ahead: it holds the last batch, unless it has seen the end."""
        return max(self.batches - (without_last and not self.ended), 0)

    def entries(self, without_last: bool) -> list[_Entry]:
        """Return some entries of the batches that were handed over, in order. Each worker's last is among them."""
        return [*self._old_entries.values(), *self._entries[: self.handed_over(without_last) - self._old_batches]]

    @abstractmethod
    def state(self, without_last: bool = False) -> Any:
        """Return this rank's state."""

    def stop_clock(self) -> None:
        self.stopped_at = self.stopped_at or perf_counter()

    @property
    def seconds(self) -> float:
        return (self.stopped_at or perf_counter()) - self.started_at


class RankLog(IterationLog):
    """The log of a rank whose readers begin at `start`. With streams, it is a `StreamLog` instead."""

    def __init__(self, common: CommonState, rank: int, start: RankState) -> None:
        super().__init__(len(start.readers), start.turn)
        self.common, self.rank, self.start = common, rank, start

    def state(self, without_last: bool = False) -> LoaderState:
        entries = self.entries(without_last)
        readers, repeats, turn = list(self.start.readers), list(self.start.repeats), self.start.turn
        if self.repeating and not repeats:
            repeats = [None] * len(readers)
        for (is_repeat, worker), _, state_after, count in {entry[0]: entry for entry in entries}.values():
            if is_repeat:
                repeats[worker] = state_after(count).stages
            else:
                readers[worker] = state_after(count)
        if entries:
            turn = (entries[-1][0][1] + 1) % len(readers)
        rank_state = self.start._replace(readers=readers, turn=turn, ended=self.ended, repeats=repeats)
        return LoaderState(self.common, {self.rank: rank_state})


class StreamLog(IterationLog):
    """The log of an iteration that begins at `start`, which is on its layout."""

    def __init__(self, start: StreamState) -> None:
        super().__init__()
        self.start = start
        self.is_counted = False  # as an epoch that is over

    def position(self, without_last: bool) -> StreamState:
        """Return the step, and how many of its batches have been handed over. The places are those of the start."""
        return self.start.after(self.handed_over(without_last))

    def state(self, without_last: bool = False) -> StreamState:
        start = self.start
        if self.ended:
            return StreamState(start.setting, start.epoch + 1, ended=True)
        entries = self.entries(without_last)
        places = latest_places(start.places, entries[-1][2](1)) if entries else start.places
        return self.position(without_last)._replace(places=places)


class _WorkerQueues(Iterator[Any]):
    """Unpacks messages into a queue for each worker, and gives the batches in the turns that torch's loader would.

    A batch moves on to `ready`, and into the log, as soon as its turn is certain.
    """

    def __init__(self, messages: Iterator[Message], log: IterationLog, in_order: bool, turn: int) -> None:
        self._messages, self._log, self._in_order, self.turn = messages, log, in_order, turn
        self.ready: deque[Any] = deque()
        self.arrived = 0  # how many batches the messages have brought
        self._made_ready = 0
        self._queues: list[deque[tuple[Any, _Entry]]] = [deque() for _ in range(log.workers)]
        self._decoders = [StateDecoder() for _ in self._queues]
        self._still_sending = set(range(len(self._queues)))
        self._mappings: object = None  # keeps the workers' shared memory mapped for the next message
        self._error: Exception | None = None

    def __next__(self) -> Any:
        if not self.ready and not self.wait_for(self._made_ready):
            raise StopIteration
        batch = self.ready.popleft()
        return batch() if type(batch) is _BUILT else batch

    def wait_for(self, number: int) -> bool:
        """Wait until the batch with this number, from 0, has been made ready. Return False if there is none."""
        while self._made_ready <= number:
            if self._error:
                raise self._error
            try:
                message = next(self._messages, None)
            except Exception as error:  # more than one caller may look ahead, and each must hear of it
                self._error = error
                raise
            self._mappings = message and message.mappings
            if message is None:
                return False
            self._unpack(message)
        return True

    def _unpack(self, message: Message) -> None:
        worker, samples, states, last = message.extra
        whose, state_after = (self._log.repeating, worker), self._decoders[worker].decode(states)
        entries: Iterable[_Entry]
        entries = zip(itertools.repeat(whose), samples, itertools.repeat(state_after), itertools.count(1))
        batches = message.items
        self.arrived += len(batches)
        if len(self._queues) > 1:
            self._queues[worker].extend(zip(batches, entries, strict=True))
            if last:
                self._still_sending.remove(worker)
            in_turn = list(self._in_turn())
            batches, entries = [batch for batch, _ in in_turn], [entry for _, entry in in_turn]
        self.ready.extend(batches)
        self._made_ready += len(batches)
        self._log.expect(entries)

    def _in_turn(self) -> Iterator[tuple[Any, _Entry]]:
        """Take batches from the queues, until it is the turn of a worker that must be waited for."""
        queues, turn = self._queues, self.turn
        while any(queues):
            queue, must_wait = queues[turn], self._in_order and turn in self._still_sending
            turn = (turn + 1) % len(queues)
            if queue:
                self.turn = turn
                yield queue.popleft()
            elif must_wait:
                return


class Receiver(Iterator[Any]):
    """What `iter(loader)` returns. It calls `on_end` when the epoch has run to its end.

    After an error it raises that error again, since going on without a worker would hide that records remain.
    """

    def __init__(
        self,
        messages: Iterator[Message],
        log: IterationLog,
        in_order: bool,
        on_end: Callable[[], None],
        device: torch.device | None,
    ) -> None:
        self._log, self._in_order, self._on_end = log, in_order, on_end
        self._move = mover(device) if device else None
        self._failure: BaseException | None = None
        self.warning_if_empty = ""  # is given if the iteration ends with no batch
        self._open(messages, log.turn)
        log.waited = log.seconds  # for the workers to start
        weakref.finalize(self, log.stop_clock)

    def _open(self, messages: Iterator[Message], turn: int) -> None:
        queues = _WorkerQueues(messages, self._log, self._in_order, turn)
        self._queues: _WorkerQueues | None = queues
        self._batches = self._move(queues) if self._move else queues
        self._at_hand = deque() if self._move else queues.ready  # the batches that need nothing but counting

    def __next__(self) -> Any:
        if self._at_hand:  # after a training step the caches are cold, and each further line costs a microsecond
            self._log.batches += 1
            batch = self._at_hand.popleft()
            return batch() if type(batch) is _BUILT else batch
        if self._queues is None:
            raise self._failure or StopIteration
        log, before = self._log, perf_counter()
        log.asked = True
        try:
            batch = self._next_batch(self._queues)
            log.batches += 1
            return batch
        except BaseException as error:
            self._queues, self._batches, self._at_hand = None, iter(()), deque()
            log.ended = isinstance(error, StopIteration)
            log.stop_clock()
            self._failure = None if log.ended else error  # a kept StopIteration would keep persistent workers alive
            if log.ended:
                self._on_end()
            self.close()
            if log.ended and not log.batches and self.warning_if_empty:
                warnings.warn(self.warning_if_empty, stacklevel=2)
            raise
        finally:
            log.waited += perf_counter() - before

    def _next_batch(self, queues: _WorkerQueues) -> Any:
        return next(self._batches)

    def refuse(self, error: Exception) -> None:
        """Give no more batches, but raise this error instead. It has no effect once the iteration is over."""
        if self._queues is not None:
            self._queues, self._batches, self._at_hand = None, iter(()), deque()
            self.close()
            self._failure = error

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
        device: torch.device | None,
        join_agreement: Callable[[], Agreement],
        start_repeats: Callable[[], Iterator[Message]],
    ) -> None:
        super().__init__(messages, log, in_order, on_end, device)
        self._join_agreement, self._start_repeats = join_agreement, start_repeats
        self._agreement: Agreement | None = None
        self._has_run_out = False
        self._error_ahead: Exception | None = None

    def _open(self, messages: Iterator[Message], turn: int) -> None:
        super()._open(messages, turn)
        self._at_hand = deque()  # every step must be agreed on

    def _next_batch(self, queues: _WorkerQueues) -> Any:
        log = self._log
        if self._agreement is None:  # not sooner, since a trainer may make an iterator and never use it
            self._agreement = self._join_agreement()
            weakref.finalize(self, self._agreement.close)
            self._look_ahead(queues, self._agreement, 0)
        if self._error_ahead:
            raise self._error_ahead
        if not self._agreement.takes_step(log.batches):
            raise StopIteration
        if self._has_run_out and not log.repeating:
            self._open(self._start_repeats(), queues.turn)
            log.repeating = True
        batch = next(self._batches)
        if not self._has_run_out:
            self._look_ahead(queues, self._agreement, log.batches + 1)
        return batch

    def _look_ahead(self, queues: _WorkerQueues, agreement: Agreement, taken: int) -> None:
        """Wait for the next batch, and tell the other ranks how many this rank is sure to have."""
        try:
            self._has_run_out = not queues.wait_for(taken)
        except Exception as error:  # it is raised when the loop asks for that batch
            self._error_ahead = error
            return
        # What may be a peek promises no more than it must, since the iteration after it may have fewer batches.
        ahead = int(not self._has_run_out) if is_peek(taken) else queues.arrived - taken
        agreement.tell(taken + ahead, ended=self._has_run_out)

    def close(self) -> None:
        if self._agreement:
            self._agreement.close(failed=self._failure is not None)
