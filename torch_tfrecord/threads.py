"""Threads that take turns at drawing items and at working on them, with the caller's help whenever it would wait.

With a thread for each job, some would wait for a core, or for one another, while a core is idle.

There is one lock, and no executor or future: Ctrl-C can leave their locks held.

Working ahead in threads, within a bound, with results and errors in their order.

Running a reader's stages ahead in threads, without changing their order.

Slow steps in threads, with their results in the order of asking.
"""

from __future__ import annotations

import itertools
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import CancelledError, Executor, Future, ThreadPoolExecutor, wait
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, Generic, TypeAlias, TypeVar

T = TypeVar("T")
U = TypeVar("U")
STORE_THREAD = "torch_tfrecord"  # how the names of all our threads start
FETCH_THREAD = f"{STORE_THREAD}_fetch"
_SIDE_BY_SIDE = 32


def may_wait(needed: str = STORE_THREAD) -> bool:
    """Whether this thread may wait for work that needs threads of that name, or fsspec's.

    The garbage collector can run finalizers in any of them, even from one that has no name yet.
    """
    return not threading.current_thread().name.startswith((needed, "fsspecIO", "Dummy"))


def side_by_side(function: Callable[[T], U], items: Iterable[T]) -> Generator[U, None, None]:
    """As `map`, for calls that wait on a store. No thread is left when it ends or is closed."""
    items = iter(items)
    first = list(itertools.islice(items, 2 * _SIDE_BY_SIDE))
    if len(first) < 2:
        yield from map(function, first)
        return
    pool = ThreadPoolExecutor(_SIDE_BY_SIDE, FETCH_THREAD)
    try:
        futures = deque(pool.submit(function, item) for item in first)
        while futures:
            yield futures.popleft().result()
            futures.extend(pool.submit(function, item) for item in itertools.islice(items, 1))
    finally:
        pool.shutdown(cancel_futures=True)


def read_ahead(chunks: Generator[bytes, None, None], executor: Executor, limit: int) -> Generator[bytes, None, None]:
    """The same chunks, drawn in `executor` from now on, until `limit` bytes wait.

    No thread is held while there is no room, so many of these can share a few threads. Closing it closes `chunks`.
    """
    ahead = _ahead(chunks, executor, limit)
    next(ahead)
    return ahead


def _ahead(chunks: Generator[bytes, None, None], executor: Executor, limit: int) -> Generator[bytes, None, None]:
    ready: deque[bytes] = deque()
    news, closed, process = threading.Event(), threading.Event(), os.getpid()
    made = taken = 0  # each has one writer
    drawer: int | None = None

    def draw() -> bool:
        """Returns whether there may be more."""
        nonlocal made, drawer
        drawer = threading.get_ident()
        try:
            for chunk in chunks:
                made += len(chunk)
                ready.append(chunk)
                news.set()
                if made - taken >= limit or closed.is_set():
                    return True
            return False
        finally:
            drawer = None

    def order() -> Future[bool]:
        future = executor.submit(draw)
        future.add_done_callback(lambda _: news.set())
        return future

    drawing = order()
    try:
        yield b""
        while True:
            while not ready and not drawing.done():
                news.wait()
                news.clear()
            if not ready and not drawing.result():  # an error comes only after the chunks before it
                return
            chunk = [ready.popleft()] if ready else []  # a name would keep it in memory until the next one
            taken += sum(map(len, chunk))
            if made - taken < limit and drawing.done() and not drawing.exception() and drawing.result():
                drawing = order()
            if chunk:
                yield chunk.pop()
    finally:
        # A forked child has no threads to wait for, and their locks may be held for ever.
        if os.getpid() == process:
            closed.set()
            if may_wait(FETCH_THREAD) and drawer != threading.get_ident():
                with closing(chunks):
                    wait([] if drawing.cancel() else [drawing])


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


Promised: TypeAlias = bytes | Future[bytes]


class Workers:
    """With no threads, each step is done at once."""

    def __init__(self, threads: int = 0) -> None:
        self._pool = ThreadPoolExecutor(threads, "torch_tfrecord") if threads else None
        self.ahead = 4 * threads

    def submit(self, step: Callable[..., bytes], *arguments: Any) -> Promised:
        return self._pool.submit(step, *arguments) if self._pool else step(*arguments)

    def in_order(self, items: Iterable[Promised]) -> Iterator[bytes]:
        waiting: deque[Promised] = deque()
        for item in items:
            waiting.append(item)
            if len(waiting) > self.ahead:
                yield result(waiting.popleft())
        yield from map(result, waiting)

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)


def result(item: Promised) -> bytes:
    return item if isinstance(item, bytes) else item.result()
