"""TensorFlow 1's queues, queue runners and coordinator, for Python objects and threads. A dataset needs none of them.

Blocking, closing and draining follow TensorFlow. Two things differ: a producer's exception is raised by the consumer's
next dequeue, and a call that times out loses nothing. `QueueRunner` has an example of all the parts together.
"""

from __future__ import annotations

import threading
import time
import traceback
from collections.abc import Generator, Iterable
from typing import Any, Generic, TypeVar

from torch_tfrecord.blocking_queues import (
    CancelledError,
    EnqueueTimeoutError,
    Failure,
    FIFOQueue,
    OutOfRangeError,
    Queue,
    RandomShuffleQueue,
)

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


class Coordinator:
    """Stops a group of threads together, and keeps the first error among them.

    Example:
        >>> coordinator = tfr.queues.Coordinator()
        >>> coordinator.request_stop()
        >>> coordinator.should_stop()
        True
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._queues: list[Queue[Any]] = []
        self._threads: list[threading.Thread] = []
        self._failure: Failure | None = None
        self._stopped_at: float | None = None

    def should_stop(self) -> bool:
        """Whether `request_stop` has been called."""
        return self._stopped_at is not None

    def request_stop(self, error: BaseException | None = None) -> None:
        """Close the queues of all runners, cancel their blocked enqueues and wake their consumers.

        Args:
            error: What every later dequeue raises, and `join` too. With None or an `OutOfRangeError`, consumers may
                drain what is queued.

        Example:
            >>> tfr.queues.Coordinator().request_stop(ValueError("bad record"))
        """
        with self._lock:
            if self._failure is None and error is not None and not isinstance(error, OutOfRangeError):
                self._failure = Failure(error)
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

        Example:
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

    Example:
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

        Example:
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
