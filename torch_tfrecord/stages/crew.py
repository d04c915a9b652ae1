"""Threads that take turns at drawing items and at working on them, with the caller's help whenever it would wait.

With a thread for each job, some would wait for a core, or for one another, while a core is idle.

There is one lock, and no executor or future: Ctrl-C can leave their locks held.
"""

from __future__ import annotations

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, Generic, TypeVar

from torch_tfrecord.storage.readahead import STORE_THREAD, may_wait

T = TypeVar("T")
U = TypeVar("U")
CLOSED = "The reader was closed by another thread."
_SPARE = 2  # drawn items that nobody works on yet. With fewer, drawing comes first.


@dataclass
class _Task:
    value: Any = None  # the item, and then its result
    error: BaseException | None = None
    done: bool = False


class Crew(Generic[T, U]):
    """`size` threads, of which one at a time draws. `ahead()` is how many items may be drawn and not handed over."""

    def __init__(
        self,
        function: Callable[[T], U],
        items: Generator[T, None, None],
        size: int,
        ahead: Callable[[], int],
        caller_helps: bool = True,
    ) -> None:
        self._function, self._items, self._size, self._ahead = function, items, size, ahead
        self._caller_helps = caller_helps
        self._lock, self._process = threading.RLock(), os.getpid()
        self._news = threading.Condition(self._lock)
        self._threads: list[threading.Thread] = []
        self._tasks: deque[_Task] = deque()  # in order, whether done or not
        self._spare: deque[_Task] = deque()
        self._drawing = self._ended = self._stopped = False

    def results(self) -> Generator[U, None, None]:
        """In the items' order, and an error in its turn."""
        try:
            for _ in range(self._size):
                self._threads.append(threading.Thread(target=self._serve, name=STORE_THREAD, daemon=True))
                self._threads[-1].start()
            yield from map(_outcome, iter(self._next_done, None))
        finally:
            # Ctrl-C must not wait for a long draw, so it leaves this to the reader, which stops earlier stages first.
            if not isinstance(sys.exception(), KeyboardInterrupt):
                self.stop()

    def stop(self) -> None:
        """End the threads, and close the items."""
        if os.getpid() != self._process or sys.is_finalizing():  # the threads are gone, perhaps with the lock
            return
        with self._lock:
            self._stopped, is_drawing = True, self._drawing
            self._spare.clear()
            self._tasks.clear()
            self._news.notify_all()
        if not is_drawing:  # or else the thread that draws closes them
            self._close_items()
        for thread in self._threads if may_wait() else ():
            if thread.is_alive():
                thread.join()

    def _close_items(self) -> None:
        with suppress(ValueError):  # another thread is closing them
            self._items.close()

    def _next_done(self) -> _Task | None:
        while True:
            with self._lock:
                if self._stopped:
                    raise CancelledError(CLOSED)
                if self._tasks and self._tasks[0].done:
                    self._news.notify_all()
                    return self._tasks.popleft()
                if self._ended and not self._tasks:
                    return None
                if not (self._spare and self._caller_helps):
                    self._news.wait()
                    continue
                task = self._spare.popleft()
            self._work(task, Exception)  # Ctrl-C does not wait for its turn

    def _serve(self) -> None:
        while job := self._next_job():
            job()
            del job  # it would keep a result in memory while this thread waits

    def _next_job(self) -> Callable[[], None] | None:
        with self._lock:
            while not self._stopped:
                may_draw = not (self._drawing or self._ended) and len(self._tasks) < self._ahead()
                if may_draw and len(self._spare) < _SPARE:
                    self._drawing = True
                    return self._draw
                if self._spare:
                    return partial(self._work, self._spare.popleft(), BaseException)
                self._news.wait()
        return None

    def _draw(self) -> None:
        try:
            drawn = [_Task(item) for item in islice(self._items, 1)]
        except BaseException as error:
            drawn = [_Task(error=error, done=True)]
        with self._lock:
            self._drawing, self._ended, was_stopped = False, not drawn or drawn[0].done, self._stopped
            if not was_stopped:
                self._tasks.extend(drawn)
                self._spare.extend(() if self._ended else drawn)
            self._news.notify_all()
        if was_stopped:
            self._close_items()

    def _work(self, task: _Task, deferred: type[BaseException]) -> None:
        try:
            task.value = self._function(task.value)
        except deferred as error:
            task.error = error
        with self._lock:
            task.done = True
            self._news.notify_all()


def _outcome(task: _Task) -> Any:
    if task.error is not None:
        raise task.error
    return task.value
