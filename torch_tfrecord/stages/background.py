"""Running a reader's stages ahead in threads, without changing their order."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Generator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import Any, TypeVar

from torch_tfrecord.stages.crew import CLOSED, Crew
from torch_tfrecord.storage.readahead import STORE_THREAD

T = TypeVar("T")
U = TypeVar("U")


class Background:
    """With no threads, everything runs in the caller's."""

    def __init__(self, threads: int) -> None:
        self.threads, self._process, self._stopped = threads, os.getpid(), False
        self.inflaters = ThreadPoolExecutor(threads, STORE_THREAD) if threads else None
        self._turns = threading.Semaphore(threads)
        self._crews: list[Crew[Any, Any]] = []

    def map(self, function: Callable[[T], U], items: Generator[T, None, None]) -> Generator[U, None, None]:
        """For a user's functions, which must not see the caller's thread and its modes, such as autocast.

        No more than `threads` of them run at once, over all stages. The crew has one more, which can draw meanwhile.
        """
        if not self.threads:
            return self._in_caller(function, items)
        size = self.threads + 1
        return self._start(Crew(partial(self._in_turn, function), items, size, lambda: size, caller_helps=False))

    def share(
        self, function: Callable[[T], U], items: Generator[T, None, None], ahead: Callable[[], int]
    ) -> Generator[U, None, None]:
        """As `map`, for work that the caller may as well do while it waits."""
        if not self.threads:
            return self._in_caller(function, items)
        return self._start(Crew(function, items, self.threads, ahead))

    def _in_caller(self, function: Callable[[T], U], items: Generator[T, None, None]) -> Generator[U, None, None]:
        """The caller may be a thread of a mix, and is then stopped like any other."""
        with closing(items):
            yield from map(partial(self._if_running, function), items)

    def _start(self, crew: Crew[T, U]) -> Generator[U, None, None]:
        self._crews.append(crew)
        self.require_running()
        return crew.results()

    def _in_turn(self, function: Callable[[T], U], item: T) -> U:
        with self._turns:
            return self._if_running(function, item)

    def _if_running(self, function: Callable[[T], U], item: T) -> U:
        self.require_running()
        return function(item)

    def require_running(self) -> None:
        if self._stopped:
            raise CancelledError(CLOSED)

    def stop(self) -> None:
        """End all threads. In a forked child there are none, and their locks may be held for ever."""
        self._stopped = True
        if not self.inflaters or os.getpid() != self._process:
            return
        for crew in reversed(self._crews):  # the earlier stages first, since the later ones wait for them
            crew.stop()
        self.inflaters.shutdown(cancel_futures=True)
