"""Running a reader's stages ahead in threads, without changing their order."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from typing import Any, TypeAlias, TypeVar

from torch_tfrecord.queues import Coordinator, FIFOQueue, QueueRunner

T = TypeVar("T")
U = TypeVar("U")
Stage: TypeAlias = Generator[T, None, None]
_POOL = "torch_tfrecord"


class _Stopped(Exception):
    """Ends the stages of a reader that was closed. A plain stop would look like the end of the data."""


class Background:
    """With no threads, everything runs in the caller's."""

    def __init__(self, threads: int) -> None:
        self._threads, self._process = threads, os.getpid()
        self._coordinator = Coordinator()
        self._runners: list[threading.Thread] = []
        self.executor = ThreadPoolExecutor(threads, _POOL) if threads else None

    def map(self, function: Callable[[T], U], items: Stage[T]) -> Stage[U]:
        """One thread draws `items` and queues a future for each, so results and errors keep their order."""
        if self.executor is None:
            with closing(items):
                yield from map(_without_stop_iteration(function), items)
            return
        queue: FIFOQueue[Future[U]] = FIFOQueue(self._threads)
        (runner,) = QueueRunner(queue, [_futures(self.executor, function, items)]).start(self._coordinator)
        self._runners.append(runner)
        try:
            yield from map(Future.result, queue)
        finally:
            if self._may_wait():
                queue.close(cancel_pending_enqueues=True)
                runner.join()

    def stop(self) -> None:
        """End all threads. In a forked child there are none, and their locks may be held for ever."""
        if self.executor and os.getpid() == self._process:
            self._coordinator.request_stop(_Stopped())
            self.executor.shutdown(wait=self._may_wait(), cancel_futures=True)
            if self._may_wait():
                with suppress(_Stopped):
                    self._coordinator.join()

    def _may_wait(self) -> bool:
        """The garbage collector can close a reader from one of the reader's own threads."""
        thread = threading.current_thread()
        return os.getpid() == self._process and thread not in self._runners and not thread.name.startswith(_POOL)


def _without_stop_iteration(function: Callable[[T], U]) -> Callable[[T], U]:
    def call(item: T) -> U:
        try:
            return function(item)
        except StopIteration as error:
            raise RuntimeError("A transform, filter or format raised StopIteration.") from error

    return call


def _futures(executor: ThreadPoolExecutor, function: Callable[[T], U], items: Stage[T]) -> Stage[Future[U]]:
    with closing(items):
        try:
            for item in items:
                yield executor.submit(_without_stop_iteration(function), item)
        except Exception as error:
            failed: Future[Any] = Future()
            failed.set_exception(error)
            yield failed
