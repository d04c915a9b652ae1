"""TensorFlow 1's queues, queue runners and coordinator, for Python objects and threads.

    queue = RandomShuffleQueue(capacity=100, min_after_dequeue=10)
    coordinator = Coordinator()
    QueueRunner(queue, [range(50), range(50, 100)]).start(coordinator)
    try:
        for item in queue:
            ...
    finally:
        coordinator.request_stop()
        coordinator.join()

Blocking, closing and draining follow TensorFlow. Two things differ: a producer's exception is raised
by the consumer's next dequeue, and a call that times out loses nothing.
"""

from __future__ import annotations

import abc
import math
import operator
import random
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, MutableSequence
from types import TracebackType
from typing import Any, Generic, TypeVar

__all__ = [
    "CancelledError",
    "Coordinator",
    "EnqueueTimeoutError",
    "FIFOQueue",
    "OutOfRangeError",
    "Queue",
    "QueueRunner",
    "RandomShuffleQueue",
]

T = TypeVar("T")


class OutOfRangeError(Exception):
    """The queue is closed and holds too few items: the end of the data."""


class CancelledError(Exception):
    """The queue is closed and takes no more items."""


class EnqueueTimeoutError(TimeoutError):
    """The queue stayed full. `remaining` holds the items that did not go in."""

    remaining: list[Any]


class _Failure:
    """An exception that is raised many times without its traceback growing each time."""

    def __init__(self, error: BaseException) -> None:
        if isinstance(error, StopIteration):
            # Raised inside a consumer's __next__, it would pass for the end of the data.
            cause, error = error, RuntimeError("A producer raised StopIteration outside its __next__.")
            error.__cause__ = cause
        self._error = error
        self._origin: TracebackType | None = error.__traceback__

    def error(self) -> BaseException:
        return self._error.with_traceback(self._origin)


class Queue(abc.ABC, Generic[T]):
    """What both queues share. Blocked calls are served in the order they came, each to its end.

    `timeout` is in seconds. Iterating dequeues until the queue is closed and drained.
    """

    _items: MutableSequence[T]

    def __init__(self, capacity: int, min_after_dequeue: int) -> None:
        if operator.index(capacity) < 1 and capacity != -1:
            raise ValueError(f"capacity must be at least 1, or -1 for no bound, not {capacity}.")
        self._capacity = math.inf if capacity == -1 else capacity
        if not 0 <= operator.index(min_after_dequeue) < self._capacity:
            raise ValueError(
                f"min_after_dequeue must be at least 0 and below capacity={capacity}, not {min_after_dequeue}."
            )
        self._min_after_dequeue = min_after_dequeue
        # The lock is re-entrant, so a finalizer or a signal handler may close the queue.
        self._changed = threading.Condition(threading.RLock())
        self._enqueues: deque[object] = deque()
        self._dequeues: deque[object] = deque()
        self._closed = False
        self._cancelled = False
        self._failure: _Failure | None = None

    def enqueue(self, item: T, *, timeout: float | None = None) -> None:
        """Add one item, waiting while the queue is full. Raises `CancelledError` once it is closed."""
        self.enqueue_many((item,), timeout=timeout)

    def enqueue_many(self, items: Iterable[T], *, timeout: float | None = None) -> None:
        """Add the items as room appears, with no other call's items between them."""
        remaining = deque(items)
        deadline = _deadline(timeout)
        turn = object()

        def ready() -> bool:
            return self._cancelled or (self._enqueues[0] is turn and len(self._items) < self._capacity)

        with self._changed:
            if self._closed:
                raise CancelledError("The queue is closed.")
            self._enqueues.append(turn)
            try:
                while remaining:
                    if not self._wait(ready, deadline):
                        raise _enqueue_timeout(remaining, timeout)
                    if self._cancelled:
                        raise CancelledError("The queue was closed while this call waited for room.")
                    while remaining and len(self._items) < self._capacity:
                        self._items.append(remaining.popleft())
                    self._changed.notify_all()
            finally:
                self._enqueues.remove(turn)
                self._changed.notify_all()

    def dequeue(self, *, timeout: float | None = None) -> T:
        """Remove one item. Raises `OutOfRangeError` once the queue is closed and empty."""
        return self._dequeue(1, 1, timeout)[0]

    def dequeue_many(self, n: int, *, timeout: float | None = None) -> list[T]:
        """Remove `n` items. If a closed queue has fewer, they stay and `OutOfRangeError` is raised."""
        return self._dequeue(n, n, timeout)

    def dequeue_up_to(self, n: int, *, timeout: float | None = None) -> list[T]:
        """Like `dequeue_many`, but a closed queue gives its last items as a short list."""
        return self._dequeue(min(n, 1), n, timeout)

    def size(self) -> int:
        """The number of items queued, without those that a waiting `dequeue_many` has already taken."""
        with self._changed:
            return len(self._items)

    def close(self, cancel_pending_enqueues: bool = False) -> None:
        """Refuse new items and let the rest drain. Blocked enqueues go through unless they are cancelled."""
        with self._changed:
            self._closed = True
            self._cancelled |= cancel_pending_enqueues
            self._changed.notify_all()

    def __iter__(self) -> Iterator[T]:
        try:
            while True:
                yield self.dequeue()
        except OutOfRangeError:
            return

    @abc.abstractmethod
    def _take(self) -> T:
        """Remove the next item."""

    @abc.abstractmethod
    def _put_back(self, taken: list[T]) -> None:
        """Undo the calls of `_take` that gave `taken`, even if that overfills the queue."""

    def _dequeue(self, least: int, most: int, timeout: float | None) -> list[T]:
        if operator.index(most) < 0:
            raise ValueError(f"n must be at least 0, not {most}.")
        taken: list[T] = []
        deadline = _deadline(timeout)
        turn = object()

        def ready() -> bool:
            if self._failure or not most:
                return True
            return self._dequeues[0] is turn and (self._available() > 0 or self._draining())

        with self._changed:
            self._dequeues.append(turn)
            try:
                while self._wait(ready, deadline):
                    if self._failure:
                        raise self._failure.error()
                    left = len(taken) + len(self._items)
                    if self._draining() and left < least:
                        raise OutOfRangeError(f"The queue is closed: {least} asked for, {left} left.")
                    # Taking what there is makes room, so a call may ask for more than the capacity.
                    for _ in range(min(most - len(taken), self._available())):
                        taken.append(self._take())
                    if len(taken) == most or self._draining():
                        return taken
                    self._changed.notify_all()
                raise TimeoutError(f"The queue gave {len(taken)} of {most} in {timeout} s. None is lost.")
            except BaseException:
                self._put_back(taken)
                raise
            finally:
                self._dequeues.remove(turn)
                self._changed.notify_all()

    def _draining(self) -> bool:
        """Whether no item can arrive any more."""
        return self._cancelled or (self._closed and not self._enqueues)

    def _available(self) -> int:
        return len(self._items) - (0 if self._draining() else self._min_after_dequeue)

    def _wait(self, ready: Callable[[], bool], deadline: float | None) -> bool:
        return self._changed.wait_for(ready, None if deadline is None else deadline - time.monotonic())

    def _stop(self, failure: _Failure | None) -> None:
        with self._changed:
            self._failure = self._failure or failure
            self.close(cancel_pending_enqueues=True)


class FIFOQueue(Queue[T]):
    """Items leave in the order they came. `capacity=-1` sets no bound."""

    _items: deque[T]

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity, 0)
        self._items = deque()

    def _take(self) -> T:
        return self._items.popleft()

    def _put_back(self, taken: list[T]) -> None:
        self._items.extendleft(reversed(taken))


class RandomShuffleQueue(Queue[T]):
    """Each item leaves by a uniform pick from all that are queued.

    Until the queue is closed, `min_after_dequeue` items stay behind. How many there are to pick from
    depends on thread timing, so `seed` fixes the order only with one producer and
    `capacity == min_after_dequeue + 1`.
    """

    def __init__(self, capacity: int, min_after_dequeue: int, seed: int | None = None) -> None:
        super().__init__(capacity, min_after_dequeue)
        self._items = []
        self._random = random.Random(None if seed is None else operator.index(seed))

    def _take(self) -> T:
        items = self._items
        pick = self._random.randrange(len(items))
        items[pick], items[-1] = items[-1], items[pick]
        return items.pop()

    def _put_back(self, taken: list[T]) -> None:
        self._items.extend(taken)


class Coordinator:
    """Stops a group of threads together, and keeps the first error among them."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._queues: list[Queue[Any]] = []
        self._threads: list[threading.Thread] = []
        self._failure: _Failure | None = None
        self._stopped_at: float | None = None

    def should_stop(self) -> bool:
        """Whether `request_stop` has been called."""
        return self._stopped_at is not None

    def request_stop(self, error: BaseException | None = None) -> None:
        """Close the queues of all runners, cancel their blocked enqueues and wake their consumers.

        With an `error`, every later dequeue raises it, and so does `join`. Without one, or with an
        `OutOfRangeError`, consumers may drain what is queued.
        """
        with self._lock:
            if self._failure is None and error is not None and not isinstance(error, OutOfRangeError):
                self._failure = _Failure(error)
            if self._stopped_at is None:
                self._stopped_at = time.monotonic()
            queues = list(self._queues)
        # Outside the lock: a finalizer may call this in a thread that holds a queue's lock.
        for queue in queues:
            queue._stop(self._failure)

    def join(
        self,
        threads: Iterable[threading.Thread] | None = None,
        stop_grace_period_secs: float = 120.0,
        ignore_live_threads: bool = False,
    ) -> None:
        """Wait for the runners' threads and for `threads`, then raise the first error, if there was one.

        A thread still alive `stop_grace_period_secs` after the stop is a `RuntimeError`, unless
        `ignore_live_threads` is set.
        """
        with self._lock:
            group = dict.fromkeys([*self._threads, *(threads or ())])
        group.pop(threading.current_thread(), None)
        for thread in group:
            # A wait no longer than the grace period cannot overrun one that starts meanwhile.
            while thread.is_alive() and self._stopped_at is None:
                thread.join(min(max(stop_grace_period_secs, 0.05), threading.TIMEOUT_MAX))
            if thread.is_alive() and self._stopped_at is not None:
                left = self._stopped_at + stop_grace_period_secs - time.monotonic()
                thread.join(min(left, threading.TIMEOUT_MAX))
        if self._failure:
            raise self._failure.error()
        alive = [thread.name for thread in group if thread.is_alive()]
        if alive and not ignore_live_threads:
            raise RuntimeError(f"Still running {stop_grace_period_secs} s after the stop: {', '.join(alive)}.")

    def _register(self, queue: Queue[Any], threads: list[threading.Thread]) -> None:
        with self._lock:
            self._queues.append(queue)
            self._threads.extend(threads)
        if self.should_stop():
            queue._stop(self._failure)


class QueueRunner(Generic[T]):
    """Feeds `queue` from each of `producers` in a thread of its own, and closes it when the last ends.

    A producer is any iterable, another queue included. As in TensorFlow, the `OutOfRangeError` of a
    queue it reads from is its end. Any other exception stops the coordinator and reaches the consumers.
    """

    def __init__(self, queue: Queue[T], producers: Iterable[Iterable[T]]) -> None:
        self._queue = queue
        self._producers = list(producers)
        if not self._producers:
            raise ValueError("producers is empty: a QueueRunner needs at least one iterable.")
        self._running = len(self._producers)
        self._lock = threading.Lock()

    def start(self, coordinator: Coordinator) -> list[threading.Thread]:
        """Start the daemon threads and return them. `coordinator.join()` waits for them."""
        with self._lock:
            # From here only its thread holds a producer, which is thus freed when that thread ends.
            producers, self._producers = self._producers, []
        if not producers:
            raise RuntimeError("This QueueRunner has been started before. Build a new one.")
        threads = [
            threading.Thread(target=self._run, args=(producer, coordinator), name=f"QueueRunner-{number}", daemon=True)
            for number, producer in enumerate(producers)
        ]
        coordinator._register(self._queue, threads)
        try:
            for thread in threads:
                thread.start()
        except BaseException as error:
            # The queue would wait for ever for the threads that did not start.
            coordinator.request_stop(error)
            raise
        return threads

    def _run(self, producer: Iterable[T], coordinator: Coordinator) -> None:
        try:
            self._feed(producer, coordinator)
        except OutOfRangeError:
            pass
        except BaseException as error:
            _release_locals(error)
            if not (isinstance(error, CancelledError) and coordinator.should_stop()):
                coordinator.request_stop(error)
        del producer  # A stored traceback keeps this frame alive.
        with self._lock:
            self._running -= 1
            last = not self._running
        if coordinator.should_stop():
            # The stop may not have reached this queue yet, and a plain close would hide its error.
            self._queue._stop(coordinator._failure)
        elif last:
            self._queue.close()

    def _feed(self, producer: Iterable[T], coordinator: Coordinator) -> None:
        items = iter(producer)
        try:
            if coordinator.should_stop():
                return
            for item in items:
                try:
                    self._queue.enqueue(item)
                except CancelledError:
                    return
                del item  # It may be large, and the next may be long in coming.
                if coordinator.should_stop():
                    return
        finally:
            if isinstance(items, Generator):
                items.close()


def _deadline(timeout: float | None) -> float | None:
    return None if timeout is None else time.monotonic() + timeout


def _enqueue_timeout(remaining: Iterable[Any], timeout: float | None) -> EnqueueTimeoutError:
    error = EnqueueTimeoutError(f"The queue stayed full for {timeout} s. See this error's `remaining`.")
    error.remaining = list(remaining)
    return error


def _release_locals(error: BaseException | None) -> None:
    """A queue keeps its error for good, and the error's frames would keep the producer and its files."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__
