"""TensorFlow 1's blocking queues. Users get them from `queues`, which adds the threads that fill them."""

from __future__ import annotations

import abc
import math
import operator
import random
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, MutableSequence
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class OutOfRangeError(Exception):
    """Raised by a dequeue when the queue is closed and holds too few items. It marks the end of the data.

    Example:
        >>> queue = tfr.queues.FIFOQueue(capacity=2)
        >>> queue.close()
        >>> queue.dequeue()
        Traceback (most recent call last):
        torch_tfrecord.blocking_queues.OutOfRangeError: The queue is closed: 1 asked for, 0 left.
    """


class CancelledError(Exception):
    """Raised by an enqueue when the queue is closed.

    Example:
        >>> queue = tfr.queues.FIFOQueue(capacity=2)
        >>> queue.close()
        >>> queue.enqueue("a")
        Traceback (most recent call last):
        torch_tfrecord.blocking_queues.CancelledError: The queue is closed.
    """


class EnqueueTimeoutError(TimeoutError):
    """Raised by an enqueue when the queue stays full. `remaining` holds the items that did not go in.

    Example:
        >>> try:
        ...     tfr.queues.FIFOQueue(capacity=2).enqueue_many([1, 2, 3], timeout=0)
        ... except tfr.queues.EnqueueTimeoutError as error:
        ...     print(error.remaining)
        [3]
    """

    remaining: list[Any]


class Queue(abc.ABC, Generic[T]):
    """The base of `FIFOQueue` and `RandomShuffleQueue`. Iterating over a queue dequeues until it is closed and empty.

    Blocked calls are served in the order they came, each to its end. Any `timeout` is in seconds, and None waits for
    ever. A call that passes it raises `TimeoutError`, and no item is lost.

    Args:
        capacity: How many items the queue holds before an enqueue waits, or -1 for no bound.
        min_after_dequeue: How many items a dequeue leaves behind, until the queue is closed.

    Example:
        >>> queue = tfr.queues.FIFOQueue(capacity=2)
        >>> queue.dequeue(timeout=0)
        Traceback (most recent call last):
        TimeoutError: The queue gave 0 of 1 in 0 s. None is lost.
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
        # The calls in progress, oldest first. Only the first of each kind may move items.
        self._enqueues: deque[object] = deque()
        self._dequeues: deque[object] = deque()
        self._closed = False
        self._cancelled = False
        self._failure: Failure | None = None

    def enqueue(self, item: T, *, timeout: float | None = None) -> None:
        """Add `item`, waiting up to `timeout` while the queue is full. Raises `CancelledError` once it is closed.

        Example:
            >>> tfr.queues.FIFOQueue(capacity=2).enqueue({"label": 3})
        """
        self.enqueue_many((item,), timeout=timeout)

    def enqueue_many(self, items: Iterable[T], *, timeout: float | None = None) -> None:
        """Add `items` as room appears, for up to `timeout` in all, with no other call's items between them.

        Example:
            >>> tfr.queues.FIFOQueue(capacity=5).enqueue_many(range(3), timeout=1.0)
        """
        remaining = deque(items)
        deadline = _deadline(timeout)
        this_call = object()

        def ready() -> bool:
            return self._cancelled or (self._enqueues[0] is this_call and len(self._items) < self._capacity)

        with self._changed:
            if self._closed:
                raise CancelledError("The queue is closed.")
            self._enqueues.append(this_call)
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
                self._enqueues.remove(this_call)
                self._changed.notify_all()

    def dequeue(self, *, timeout: float | None = None) -> T:
        """Remove and return one item, waiting up to `timeout`. A closed, empty queue raises `OutOfRangeError`.

        Example:
            >>> queue = tfr.queues.FIFOQueue(capacity=2)
            >>> queue.enqueue("a")
            >>> queue.dequeue()
            'a'
        """
        return self._dequeue(1, 1, timeout)[0]

    def dequeue_many(self, n: int, *, timeout: float | None = None) -> list[T]:
        """Remove and return `n` items, waiting up to `timeout`. `n` may be more than the capacity.

        If a closed queue has fewer, they stay in it and `OutOfRangeError` is raised.

        Example:
            >>> queue = tfr.queues.FIFOQueue(capacity=5)
            >>> queue.enqueue_many(range(3))
            >>> queue.dequeue_many(2)
            [0, 1]
        """
        return self._dequeue(n, n, timeout)

    def dequeue_up_to(self, n: int, *, timeout: float | None = None) -> list[T]:
        """Like `dequeue_many(n, timeout=timeout)`, but a closed queue gives its last items as a short list.

        Example:
            >>> queue = tfr.queues.FIFOQueue(capacity=5)
            >>> queue.enqueue_many(range(3))
            >>> queue.close()
            >>> queue.dequeue_up_to(5)
            [0, 1, 2]
        """
        return self._dequeue(min(n, 1), n, timeout)

    def size(self) -> int:
        """Return the number of items queued, without those that a waiting `dequeue_many` has already taken."""
        with self._changed:
            return len(self._items)

    def close(self, cancel_pending_enqueues: bool = False) -> None:
        """Refuse new items, and let consumers drain the rest.

        Args:
            cancel_pending_enqueues: Make blocked enqueues raise `CancelledError`. Otherwise they still go through.

        Example:
            >>> tfr.queues.FIFOQueue(capacity=2).close(cancel_pending_enqueues=True)
        """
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
        """Remove `most` items or, from a queue that is draining, what is left if that is at least `least`."""
        if operator.index(most) < 0:
            raise ValueError(f"n must be at least 0, not {most}.")
        taken: list[T] = []
        deadline = _deadline(timeout)
        this_call = object()

        def ready() -> bool:
            if self._failure or not most:
                return True
            return self._dequeues[0] is this_call and (self._available() > 0 or self._draining())

        with self._changed:
            self._dequeues.append(this_call)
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
                self._dequeues.remove(this_call)
                self._changed.notify_all()

    def _draining(self) -> bool:
        """Whether no item can arrive any more."""
        return self._cancelled or (self._closed and not self._enqueues)

    def _available(self) -> int:
        return len(self._items) - (0 if self._draining() else self._min_after_dequeue)

    def _wait(self, ready: Callable[[], bool], deadline: float | None) -> bool:
        return self._changed.wait_for(ready, None if deadline is None else deadline - time.monotonic())

    def _stop(self, failure: Failure | None) -> None:
        """Close the queue for its coordinator. With a `failure`, every later dequeue raises that."""
        with self._changed:
            self._failure = self._failure or failure
            self.close(cancel_pending_enqueues=True)


class FIFOQueue(Queue[T]):
    """A `Queue` whose items leave in the order they came.

    Args:
        capacity: How many items the queue holds before an enqueue waits, or -1 for no bound.

    Example:
        >>> queue = tfr.queues.FIFOQueue(capacity=5)
        >>> queue.enqueue_many("abc")
        >>> queue.close()
        >>> list(queue)
        ['a', 'b', 'c']
    """

    _items: deque[T]

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity, 0)
        self._items = deque()

    def _take(self) -> T:
        return self._items.popleft()

    def _put_back(self, taken: list[T]) -> None:
        self._items.extendleft(reversed(taken))


class RandomShuffleQueue(Queue[T]):
    """A `Queue` in which each dequeue picks uniformly at random from all the items that are queued.

    Args:
        capacity: How many items the queue holds before an enqueue waits, or -1 for no bound.
        min_after_dequeue: How many items a dequeue leaves behind, until the queue is closed. More mix better.
        seed: Seeds the picks. How many items there are to pick from depends on thread timing, so this fixes the order
            only with one producer and `capacity == min_after_dequeue + 1`.

    Example:
        >>> queue = tfr.queues.RandomShuffleQueue(capacity=10, min_after_dequeue=3)
        >>> queue.enqueue_many(range(5))
        >>> len(queue.dequeue_many(2)), queue.size()
        (2, 3)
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


class Failure:
    """Holds an exception that is raised many times, so that its traceback does not grow each time."""

    def __init__(self, error: BaseException) -> None:
        if isinstance(error, StopIteration):
            # Raised inside a consumer's __next__, it would pass for the end of the data.
            cause, error = error, RuntimeError("A producer raised StopIteration outside its __next__.")
            error.__cause__ = cause
        self._error, self._traceback = error, error.__traceback__

    def error(self) -> BaseException:
        return self._error.with_traceback(self._traceback)


def _deadline(timeout: float | None) -> float | None:
    return None if timeout is None else time.monotonic() + timeout


def _enqueue_timeout(remaining: Iterable[Any], timeout: float | None) -> EnqueueTimeoutError:
    error = EnqueueTimeoutError(f"The queue stayed full for {timeout} s. See this error's `remaining`.")
    error.remaining = list(remaining)
    return error
