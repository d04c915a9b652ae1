"""TensorFlow 1's queues, queue runners and coordinator, for Python objects and threads. A dataset needs none of them.

Blocking, closing and draining follow TensorFlow. Two things differ: a producer's exception is raised by the consumer's
next dequeue, and a call that times out loses nothing. `QueueRunner` has an example of all the parts together.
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
    """Raised by a dequeue when the queue is closed and holds too few items. It marks the end of the data.

    Examples:
        >>> queue = tfr.queues.FIFOQueue(capacity=2)
        >>> queue.close()
        >>> queue.dequeue()
        Traceback (most recent call last):
        torch_tfrecord.queues.OutOfRangeError: The queue is closed: 1 asked for, 0 left.
    """


class CancelledError(Exception):
    """Raised by an enqueue when the queue is closed.

    Examples:
        >>> queue = tfr.queues.FIFOQueue(capacity=2)
        >>> queue.close()
        >>> queue.enqueue("a")
        Traceback (most recent call last):
        torch_tfrecord.queues.CancelledError: The queue is closed.
    """


class EnqueueTimeoutError(TimeoutError):
    """Raised by an enqueue when the queue stays full. `remaining` holds the items that did not go in.

    Examples:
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

    Examples:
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
        self._failure: _Failure | None = None

    def enqueue(self, item: T, *, timeout: float | None = None) -> None:
        """Add `item`, waiting up to `timeout` while the queue is full. Raises `CancelledError` once it is closed.

        Examples:
            >>> tfr.queues.FIFOQueue(capacity=2).enqueue({"label": 3})
        """
        self.enqueue_many((item,), timeout=timeout)

    def enqueue_many(self, items: Iterable[T], *, timeout: float | None = None) -> None:
        """Add `items` as room appears, for up to `timeout` in all, with no other call's items between them.

        Examples:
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

        Examples:
            >>> queue = tfr.queues.FIFOQueue(capacity=2)
            >>> queue.enqueue("a")
            >>> queue.dequeue()
            'a'
        """
        return self._dequeue(1, 1, timeout)[0]

    def dequeue_many(self, n: int, *, timeout: float | None = None) -> list[T]:
        """Remove and return `n` items, waiting up to `timeout`. `n` may be more than the capacity.

        If a closed queue has fewer, they stay in it and `OutOfRangeError` is raised.

        Examples:
            >>> queue = tfr.queues.FIFOQueue(capacity=5)
            >>> queue.enqueue_many(range(3))
            >>> queue.dequeue_many(2)
            [0, 1]
        """
        return self._dequeue(n, n, timeout)

    def dequeue_up_to(self, n: int, *, timeout: float | None = None) -> list[T]:
        """Like `dequeue_many(n, timeout=timeout)`, but a closed queue gives its last items as a short list.

        Examples:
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

        Examples:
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

    def _stop(self, failure: _Failure | None) -> None:
        """Close the queue for its coordinator. With a `failure`, every later dequeue raises that."""
        with self._changed:
            self._failure = self._failure or failure
            self.close(cancel_pending_enqueues=True)


class FIFOQueue(Queue[T]):
    """A `Queue` whose items leave in the order they came.

    Args:
        capacity: How many items the queue holds before an enqueue waits, or -1 for no bound.

    Examples:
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

    Examples:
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


class _Failure:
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


class Coordinator:
    """Stops a group of threads together, and keeps the first error among them.

    Examples:
        >>> coordinator = tfr.queues.Coordinator()
        >>> coordinator.request_stop()
        >>> coordinator.should_stop()
        True
    """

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

        Args:
            error: What every later dequeue raises, and `join` too. With None or an `OutOfRangeError`, consumers may
                drain what is queued.

        Examples:
            >>> tfr.queues.Coordinator().request_stop(ValueError("bad record"))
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
        """Wait for the runners' threads to end, and then raise the first error, if there was one.

        Args:
            threads: Other threads to wait for.
            stop_grace_period_secs: How long a thread may live on after `request_stop`, before `RuntimeError` is raised.
            ignore_live_threads: Return at the end of that period, without the error.

        Examples:
            >>> tfr.queues.Coordinator().join(stop_grace_period_secs=5)
        """
        with self._lock:
            group = dict.fromkeys([*self._threads, *(threads or ())])
        group.pop(threading.current_thread(), None)
        for thread in group:
            # The stop may come during a wait, so no wait is longer than the grace period.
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
    """Fills a queue from several iterables, each in its own thread, and closes the queue when the last has ended.

    Args:
        queue: The queue to fill.
        producers: Any iterables, other queues included. As in TensorFlow, an `OutOfRangeError` from a queue that a
            producer reads is that producer's end. Any other exception stops the coordinator and reaches the consumers.

    Examples:
        >>> queue = tfr.queues.RandomShuffleQueue(capacity=50, min_after_dequeue=10)
        >>> coordinator = tfr.queues.Coordinator()
        >>> threads = tfr.queues.QueueRunner(queue, [range(50), range(50, 100)]).start(coordinator)
        >>> try:
        ...     print(sum(queue))
        ... finally:
        ...     coordinator.request_stop()
        ...     coordinator.join()
        4950
    """

    def __init__(self, queue: Queue[T], producers: Iterable[Iterable[T]]) -> None:
        self._queue = queue
        self._producers = list(producers)
        if not self._producers:
            raise ValueError("producers is empty: a QueueRunner needs at least one iterable.")
        self._running = len(self._producers)
        self._lock = threading.Lock()

    def start(self, coordinator: Coordinator) -> list[threading.Thread]:
        """Start a daemon thread for each producer, and return the threads. `coordinator` stops and joins them.

        Examples:
            >>> runner = tfr.queues.QueueRunner(tfr.queues.FIFOQueue(capacity=5), [range(3)])
            >>> threads = runner.start(tfr.queues.Coordinator())
        """
        with self._lock:
            # From here on only its thread refers to a producer, so the producer is freed when that thread ends.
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
            self._enqueue_all(producer, coordinator)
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

    def _enqueue_all(self, producer: Iterable[T], coordinator: Coordinator) -> None:
        items = iter(producer)
        try:
            if coordinator.should_stop():
                return
            for item in items:
                try:
                    self._queue.enqueue(item)
                except CancelledError:
                    return
                del item  # It may be large, and the next item may take long.
                if coordinator.should_stop():
                    return
        finally:
            if isinstance(items, Generator):
                items.close()


def _release_locals(error: BaseException | None) -> None:
    """Clear an error's frames. A queue keeps its error for good, and they would keep the producer and its files."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__
