"""The loop's side: batches out of the workers' bundles, in the turns that torch's loader would give them."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from torch_tfrecord.loader.state import Common, LoaderState, Report, Standing
from torch_tfrecord.tensors.transport import Bundle


@dataclass
class Tally:
    """What one iteration has handed over. It outlives the iterator, and does not keep its workers alive."""

    common: Common
    rank: int
    start: Standing
    asked: bool = False  # for a batch
    ended: bool = False
    batches: int = 0
    samples: int = 0
    waited: float = 0
    stopped: float | None = None

    def __post_init__(self) -> None:
        self.reports: list[Report | Callable[[], Report]] = list(self.start.readers)
        self.turn, self.started = self.start.turn, perf_counter()

    def state(self) -> LoaderState:
        reports = [report() if callable(report) else report for report in self.reports]
        return LoaderState(
            self.common, {self.rank: self.start._replace(readers=reports, turn=self.turn, ended=self.ended)}
        )

    @property
    def seconds(self) -> float:
        return (self.stopped or perf_counter()) - self.started


class Receiver(Iterator[Any]):
    """After an error it raises that error again: one that went on without a worker would hide the records it owes."""

    def __init__(self, bundles: Iterator[Bundle], tally: Tally, in_order: bool) -> None:
        self._bundles, self._tally, self._in_order = bundles, tally, in_order
        self._queues: list[deque[tuple[Any, int, Any]]] = [deque() for _ in tally.reports]
        self._sending = set(range(len(self._queues)))
        self._latest: Bundle | None = None  # keeps the memory that workers share mapped for the next one
        self._failure: BaseException | None = None
        tally.waited = tally.seconds  # starting the workers

    def __next__(self) -> Any:
        if self._failure is not None:
            raise self._failure
        tally, before = self._tally, perf_counter()
        tally.asked = True
        try:
            worker = self._next_worker()
        except BaseException as error:
            self._bundles, self._latest = iter(()), None
            tally.ended, tally.stopped = isinstance(error, StopIteration), tally.stopped or perf_counter()
            self._failure = None if tally.ended else error  # its traceback would keep persistent workers alive
            raise
        finally:
            tally.waited += perf_counter() - before
        batch, samples, tally.reports[worker] = self._queues[worker].popleft()
        tally.turn = (worker + 1) % len(self._queues)
        tally.batches += 1
        tally.samples += samples
        return batch

    def _next_worker(self) -> int:
        queues, turn = self._queues, self._tally.turn
        while not queues[turn]:
            others_wait = any(queues) and not (self._in_order and turn in self._sending)
            if others_wait:
                turn = (turn + 1) % len(queues)
                continue
            bundle = self._latest = next(self._bundles)
            worker, samples, reports, last = bundle.extra
            queues[worker].extend(zip(bundle.items, samples, reports, strict=True))
            if last:
                self._sending.remove(worker)
            turn = self._tally.turn
        return turn

    def __del__(self) -> None:
        self._tally.stopped = self._tally.stopped or perf_counter()
