"""The loop's side: batches out of the workers' bundles, in the turns that torch's loader would give them."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from time import perf_counter
from typing import Any, TypeAlias

from torch_tfrecord.pytorch.agreement import Agreement
from torch_tfrecord.pytorch.sending import Decoder, Message
from torch_tfrecord.pytorch.state import Common, LoaderState, RankState, ReaderState
from torch_tfrecord.tensors.transport import Bundle

_Reports: TypeAlias = list[ReaderState | Callable[[], ReaderState]]


@dataclass
class Tally:
    """What one iteration has handed over. It outlives the iterator, and does not keep its workers alive."""

    common: Common
    rank: int
    start: RankState
    asked: bool = False  # for a batch
    ended: bool = False
    batches: int = 0
    samples: int = 0
    waited: float = 0
    stopped: float | None = None

    def __post_init__(self) -> None:
        self.reports: _Reports = list(self.start.readers)
        self.repeats: _Reports = [ReaderState(self.rank, [], stages=stages) for stages in self.start.repeats]
        self.turn, self.started = self.start.turn, perf_counter()
        self.before_last: tuple[_Reports, _Reports, int] | None = None  # those three, a batch ago

    def state(self, without_last: bool = False) -> LoaderState:
        """A wrapper that fetches ahead still holds the last batch, unless it has seen the end."""
        reports, repeats, turn = self.reports, self.repeats, self.turn
        if without_last and self.before_last and not self.ended:
            reports, repeats, turn = self.before_last
        stages = [report.stages for report in _made(repeats)]
        standing = self.start._replace(readers=_made(reports), turn=turn, ended=self.ended, repeats=stages)
        return LoaderState(self.common, {self.rank: standing})

    def stop(self) -> None:
        self.stopped = self.stopped or perf_counter()

    @property
    def seconds(self) -> float:
        return (self.stopped or perf_counter()) - self.started


def _made(reports: _Reports) -> list[ReaderState]:
    return [report() if callable(report) else report for report in reports]


class _Turns:
    """Hands over the batches of one run of the workers, and notes in `reports` where each worker then stands."""

    def __init__(self, bundles: Iterator[Bundle], tally: Tally, reports: _Reports, in_order: bool) -> None:
        self._bundles, self._tally, self._reports, self._in_order = bundles, tally, reports, in_order
        self._queues: list[deque[tuple[Any, int, Any]]] = [deque() for _ in reports]
        self._decoders = [Decoder() for _ in reports]
        self._sending = set(range(len(self._queues)))
        self._latest: Bundle | None = None  # keeps the memory that workers share mapped for the next one

    def take(self) -> Any:
        tally, worker = self._tally, self.next_worker()
        if worker is None:
            raise StopIteration
        tally.before_last = tally.reports[:], tally.repeats[:], tally.turn
        batch, samples, self._reports[worker] = self._queues[worker].popleft()
        tally.turn = (worker + 1) % len(self._queues)
        tally.batches += 1
        tally.samples += samples
        return batch

    @property
    def in_hand(self) -> int:
        return sum(map(len, self._queues))

    def next_worker(self) -> int | None:
        """Waits until the next batch is here. None at the end."""
        queues, turn = self._queues, self._tally.turn
        while not queues[turn]:
            others_wait = any(queues) and not (self._in_order and turn in self._sending)
            if others_wait:
                turn = (turn + 1) % len(queues)
                continue
            bundle = self._latest = next(self._bundles, None)
            if bundle is None:
                return None
            worker, samples, reports, last = bundle.extra
            reports = [self._decoders[worker].report(one) if isinstance(one, Message) else one for one in reports]
            queues[worker].extend(zip(bundle.items, samples, reports, strict=True))
            if last:
                self._sending.remove(worker)
            turn = self._tally.turn
        return turn


class Receiver(Iterator[Any]):
    """After an error it raises that error again: one that went on without a worker would hide the records it owes."""

    def __init__(self, bundles: Iterator[Bundle], tally: Tally, in_order: bool, on_end: Callable[[], None]) -> None:
        self._tally, self._in_order, self._on_end = tally, in_order, on_end
        self._turns: _Turns | None = _Turns(bundles, tally, tally.reports, in_order)
        self._failure: BaseException | None = None
        tally.waited = tally.seconds  # starting the workers
        weakref.finalize(self, tally.stop)

    def __next__(self) -> Any:
        if self._turns is None:
            raise self._failure or StopIteration
        tally, before = self._tally, perf_counter()
        tally.asked = True
        try:
            return self._next_batch(self._turns)
        except BaseException as error:
            self._turns = None
            tally.ended = isinstance(error, StopIteration)
            tally.stop()
            self._failure = None if tally.ended else error  # its traceback would keep persistent workers alive
            if tally.ended:
                self._on_end()
            self.close()
            raise
        finally:
            tally.waited += perf_counter() - before

    def _next_batch(self, turns: _Turns) -> Any:
        return turns.take()

    def close(self) -> None:
        """Tell whoever must know that no more batches will be taken."""


class AgreeingReceiver(Receiver):
    """Goes on with repeats after this rank's own batches, until all ranks have run out.

    It looks at least one batch ahead, so that a rank that has run out need not wait to hear of the next step.
    """

    def __init__(
        self,
        bundles: Iterator[Bundle],
        tally: Tally,
        in_order: bool,
        on_end: Callable[[], None],
        join: Callable[[], Agreement],
        start_repeats: Callable[[], Iterator[Bundle]],
    ) -> None:
        super().__init__(bundles, tally, in_order, on_end)
        self._join, self._start_repeats = join, start_repeats
        self._agreement: Agreement | None = None
        self._has_own, self._is_repeating = True, False
        self._error_ahead: Exception | None = None

    def _next_batch(self, turns: _Turns) -> Any:
        tally = self._tally
        if self._agreement is None:  # only now, since a trainer may make an iterator and never use it
            self._agreement = self._join()
            weakref.finalize(self, self._agreement.close)
            self._look_ahead(turns, self._agreement)
        if self._error_ahead:
            raise self._error_ahead
        if not self._agreement.takes_step(tally.batches):
            raise StopIteration
        if self._has_own:
            batch = turns.take()
            self._look_ahead(turns, self._agreement)
            return batch
        if not self._is_repeating:
            bundles, self._is_repeating = self._start_repeats(), True
            tally.repeats = tally.repeats or [ReaderState(tally.rank, [])] * len(tally.reports)
            turns = self._turns = _Turns(bundles, tally, tally.repeats, self._in_order)
        return turns.take()

    def _look_ahead(self, turns: _Turns, agreement: Agreement) -> None:
        try:
            self._has_own = turns.next_worker() is not None
        except Exception as error:  # it comes in its turn
            self._error_ahead = error
        else:
            taken = self._tally.batches  # a peek tells no more than it must, since the next iteration may have less
            agreement.tell(taken + (turns.in_hand if taken > 1 else self._has_own), ended=not self._has_own)

    def close(self) -> None:
        if self._agreement:
            self._agreement.close(failed=self._failure is not None)
