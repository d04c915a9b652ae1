"""Work in threads, with results and errors in the order that one thread would give.

`OrderedMap` is the one mechanism for mapping over items. A `ThreadPool` stands for a user's `threads=`: it starts such
maps for the stages, and ends them all together. `map_in_threads` is the short form, for requests to a store.

Work whose items only the caller may take goes to the pool's plain executor: `read_ahead`, where many streams share a
few threads, `map_ahead`, and the steps that a writer submits. Where `threads=` is not given, `fair_cores` says how
many a reader may have.
"""

from __future__ import annotations

import functools
import math
import os
import re
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import CancelledError, Executor, Future, ThreadPoolExecutor, wait
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, Generic, Self, TypeAlias, TypeVar

T = TypeVar("T")
U = TypeVar("U")
Promised: TypeAlias = bytes | Future[bytes]  # bytes that a thread may still be making

THREAD_PREFIX = "torch_tfrecord"  # the names of all our threads start with this
FETCH_THREAD = f"{THREAD_PREFIX}_fetch"  # and those of threads that wait for a store, with this
_CLOSED = "The reader was closed by another thread."
_NOT_THE_END = "A function raised StopIteration, which would pass for the end of the data. Raise another error."
_REQUEST_THREADS = 32
_ENOUGH_UNSTARTED = 2  # while fewer items than this wait for a thread, taking the next item comes before working
_MOST_BORROWED_PER_CORE = 4
_FORKED = "This iterator began to read before the process was forked. Give a worker the dataset, not the iterator."

_borrowed: dict[int, dict[int, int]] = {}  # by process, and then by the id of an open pool: how many threads it has

_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
# How many tasks a launcher has started on this machine, and in all. It may have given each task cores of its own.
_TASKS = {
    "OMPI_COMM_WORLD_LOCAL_SIZE": "OMPI_COMM_WORLD_SIZE",
    "MPI_LOCALNRANKS": "PMI_SIZE",
    "MV2_COMM_WORLD_LOCAL_SIZE": "MV2_COMM_WORLD_SIZE",
    "SLURM_STEP_TASKS_PER_NODE": "SLURM_STEP_NUM_TASKS",
}
_LIKELY_RANKS = 8  # on one machine, where no launcher says


@dataclass
class _Task:
    value: Any = None  # the item, and then its result
    error: BaseException | None = None
    done: bool = False

    def result(self) -> Any:
        if isinstance(self.error, StopIteration):
            raise RuntimeError(_NOT_THE_END) from self.error
        if self.error is not None:
            raise self.error
        return self.value


class OrderedMap(Generic[T, U]):
    """Maps `function` over `items` in `threads` threads. At most `ahead()` items are taken and not yet handed over.

    Each thread does whatever is needed next: it takes an item from `items`, which only one may do at a time, or it
    calls the function. If `caller_helps`, the caller calls the function too whenever it would otherwise wait. With a
    thread for each kind of work, some would wait for a core, or for one another, while a core is idle.

    There is one lock, and no executor or future, since Ctrl-C can leave their locks held.
    """

    def __init__(
        self,
        function: Callable[[T], U],
        items: Generator[T, None, None],
        threads: int,
        ahead: Callable[[], int],
        caller_helps: bool = True,
        name: str = THREAD_PREFIX,
    ) -> None:
        self._function, self._items, self._ahead, self._caller_helps = function, items, ahead, caller_helps
        self._size, self._name, self._process = threads, name, os.getpid()
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._threads: list[threading.Thread] = []
        self._tasks: deque[_Task] = deque()  # in order, whether done or not
        self._unstarted: deque[_Task] = deque()
        self._taking = self._exhausted = self.stopped = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop(join=True)

    def results(self) -> Generator[U, None, None]:
        """Start the threads, and yield the results in the items' order. An error is raised in its item's turn."""
        try:
            for _ in range(self._size):
                self._threads.append(threading.Thread(target=self._serve, name=self._name, daemon=True))
                self._threads[-1].start()
            yield from map(_Task.result, iter(self._next_done, None))
        finally:
            # Ctrl-C must not wait for a slow item. It leaves stopping to the owner, which stops earlier stages first.
            if not isinstance(sys.exception(), KeyboardInterrupt):
                self.stop(join=may_wait())

    def stop(self, join: bool) -> None:
        """Tell the threads to end, and close the items. With `join`, wait until the threads have ended."""
        if os.getpid() != self._process or sys.is_finalizing():  # the threads are gone, perhaps with the lock
            return
        with self._lock:
            self.stopped, is_taking = True, self._taking
            self._unstarted.clear()
            self._tasks.clear()
            self._changed.notify_all()
        if not is_taking:  # or else the thread that is taking an item closes them
            self._close_items()
        for thread in self._threads:
            if join and thread.is_alive():
                thread.join()

    def _close_items(self) -> None:
        with suppress(ValueError):  # another thread is closing them
            self._items.close()

    def _next_done(self) -> _Task | None:
        """The caller's side: wait, or help, until the first task is done. Returns None after the last task."""
        if os.getpid() != self._process:
            raise RuntimeError(_FORKED)
        while True:
            with self._lock:
                if self.stopped:
                    raise CancelledError(_CLOSED)
                if self._tasks and self._tasks[0].done:
                    self._changed.notify_all()
                    return self._tasks.popleft()
                if self._exhausted and not self._tasks:
                    return None
                if not (self._unstarted and self._caller_helps):
                    self._changed.wait()
                    continue
                task = self._unstarted.popleft()
            self._work(task, deferred=Exception)  # Ctrl-C is no `Exception`, so it is raised at once

    def _serve(self) -> None:
        while step := self._next_step():
            step()
            del step  # it would keep a result in memory while this thread waits

    def _next_step(self) -> Callable[[], None] | None:
        """A thread's side: wait until there is something to do, and return it. Returns None once stopped."""
        with self._lock:
            while not self.stopped:
                may_take = not (self._taking or self._exhausted) and len(self._tasks) < self._ahead()
                if may_take and len(self._unstarted) < _ENOUGH_UNSTARTED:
                    self._taking = True
                    return self._take_item
                if self._unstarted:
                    return partial(self._work, self._unstarted.popleft(), BaseException)
                self._changed.wait()
        return None

    def _take_item(self) -> None:
        try:
            task = next(map(_Task, self._items), None)
        except BaseException as error:
            task = _Task(error=error, done=True)
        with self._lock:
            self._taking, was_stopped = False, self.stopped
            self._exhausted = task is None or task.done
            if task and not was_stopped:
                self._tasks.append(task)
                if not task.done:
                    self._unstarted.append(task)
            self._changed.notify_all()
        if was_stopped:
            self._close_items()

    def _work(self, task: _Task, deferred: type[BaseException]) -> None:
        """Call the function. An error of the class `deferred` is kept until the task's turn comes."""
        try:
            task.value = self._function(task.value)
        except deferred as error:
            task.error = error
        with self._lock:
            task.done = True
            self._changed.notify_all()


class ThreadPool:
    """Python's threads for one chain while it is read, or for one writer. With none, the caller does all the work.

    `threads` is the user's number. Without one, our own work may still `borrow` a few.
    """

    def __init__(self, threads: int = 0) -> None:
        self.size = threads
        self.ahead = 4 * threads  # how many submitted steps a writer lets wait
        self.executor = ThreadPoolExecutor(threads, THREAD_PREFIX) if threads else None  # starts threads as needed
        self._user_calls = threading.Semaphore(threads)
        self._maps: weakref.WeakValueDictionary[int, OrderedMap[Any, Any]] = weakref.WeakValueDictionary()
        self._process, self._closed = os.getpid(), False

    def borrow(self, threads: int) -> int:
        """Return how many of so many threads this pool may start, of the few that all pools of a process share."""
        lent = _borrowed.setdefault(os.getpid(), {})
        threads = max(min(threads, _MOST_BORROWED_PER_CORE * (os.cpu_count() or 1) - sum(list(lent.values()))), 0)
        if threads and not self._closed:
            lent[id(self)] = lent.get(id(self), 0) + threads
        return threads

    def executor_of(self, threads: int) -> Executor | None:
        """Return the pool's executor. If it has none, it borrows up to so many threads for one."""
        if not self.executor and (threads := self.borrow(threads)):
            self.executor = ThreadPoolExecutor(threads, THREAD_PREFIX)
        self.require_running()
        return self.executor

    def map(self, function: Callable[[T], U], items: Generator[T, None, None]) -> Generator[U, None, None]:
        """Map a user's function. The caller never helps, since its thread may have modes such as autocast.

        At most `threads` calls run at once, over all stages. Each map has one thread more, to take items meanwhile.
        """
        if not self.size:
            return self._map_in_caller(function, items)
        size = self.size + 1
        limited = partial(self._call_limited, function)
        return self._start(OrderedMap(limited, items, size, lambda: size, caller_helps=False))

    def share(
        self, function: Callable[[T], U], items: Generator[T, None, None], threads: int, ahead: Callable[[], int]
    ) -> Generator[U, None, None]:
        """Map one of our functions, such as decoding. The caller shares the work whenever it would wait."""
        if not threads:
            return self._map_in_caller(function, items)
        return self._start(OrderedMap(function, items, threads, ahead))

    def map_ahead(self, function: Callable[[T], U], items: Iterator[T], threads: int) -> Generator[U, None, None]:
        """Map one of our functions over items that a user's function makes, so that only the caller may take them."""
        executor = self.executor_of(threads) if threads else None
        if not executor:
            yield from map(partial(self._call, function), items)
            return
        waiting: deque[Future[U]] = deque()
        while True:
            try:
                waiting.append(executor.submit(self._call, function, next(items)))
            except Exception as error:  # the end of the items, or an error, comes after the results before it
                yield from (waiting.popleft().result() for _ in range(len(waiting)))
                if isinstance(error, StopIteration):
                    return
                raise
            while waiting and (len(waiting) > 4 * threads or waiting[0].done()):
                yield waiting.popleft().result()

    def submit(self, step: Callable[..., bytes], *arguments: Any) -> Promised:
        """Start one step of a writer, such as compressing. With no threads it is done at once."""
        return self.executor.submit(step, *arguments) if self.executor else step(*arguments)

    def in_order(self, items: Iterable[Promised]) -> Iterator[bytes]:
        """Yield the bytes of each item. `items` is iterated in the caller's thread, and `ahead` items in advance."""
        waiting: deque[Promised] = deque()
        for item in items:
            waiting.append(item)
            if len(waiting) > self.ahead:
                yield result(waiting.popleft())
        yield from map(result, waiting)

    def require_running(self) -> None:
        """Raise if the pool has been closed. Long loops call this, so that closing need not wait for their end."""
        if self._closed:
            raise CancelledError(_CLOSED)

    def close(self) -> None:
        """End all threads. In a forked child there are none, and their locks may be held for ever."""
        self._closed = True
        if os.getpid() != self._process:
            return
        for alive in reversed(self._maps.valuerefs()):  # the earlier stages first, since the later ones wait for them
            if mapping := alive():
                mapping.stop(join=may_wait())
        if self.executor:
            self.executor.shutdown(cancel_futures=True)
        _borrowed.get(self._process, {}).pop(id(self), None)

    def _start(self, mapping: OrderedMap[T, U]) -> Generator[U, None, None]:
        self._maps[id(mapping)] = mapping
        self.require_running()
        return mapping.results()

    def _map_in_caller(self, function: Callable[[T], U], items: Generator[T, None, None]) -> Generator[U, None, None]:
        """The caller may itself be a thread of a mix, so it too must notice that the pool is closed."""
        with closing(items):
            yield from map(partial(self._call, function), items)

    def _call_limited(self, function: Callable[[T], U], item: T) -> U:
        with self._user_calls:
            return self._call(function, item)

    def _call(self, function: Callable[[T], U], item: T) -> U:
        self.require_running()
        try:
            return function(item)
        except StopIteration as error:
            raise RuntimeError(_NOT_THE_END) from error


def result(item: Promised) -> bytes:
    """Return the bytes, waiting for them if a thread is still making them."""
    return item if isinstance(item, bytes) else item.result()


def map_in_threads(function: Callable[[T], U], items: Iterable[T]) -> Generator[U, None, None]:
    """Like `map`, for calls that mostly wait for a store. No thread is left once it has ended or is closed."""
    items = iter(items)
    first = list(islice(items, _REQUEST_THREADS))  # no more threads are started than there are items
    if len(first) < 2:
        yield from (function(item) for item in first)
        return
    all_items = (item for item in chain(first, items))
    ahead = 2 * _REQUEST_THREADS
    with OrderedMap(function, all_items, len(first), lambda: ahead, caller_helps=False, name=FETCH_THREAD) as mapping:
        yield from mapping.results()


def may_wait(needed: str = THREAD_PREFIX) -> bool:
    """Whether the current thread may wait for work that needs fsspec's thread, or threads whose names start `needed`.

    It may not if it is one of those. The garbage collector can run a finalizer in any thread, even in one that is just
    starting and is still called "Dummy".
    """
    return not threading.current_thread().name.startswith((needed, "fsspecIO", "Dummy"))


def read_ahead(pieces: Generator[bytes, None, None], executor: Executor, limit: int) -> Generator[bytes, None, None]:
    """Return the same pieces of a stream, which `executor` starts to read at once, until `limit` bytes wait.

    A stream holds no thread while it is at its limit, so many streams can share a few. Closing it closes `pieces`.
    """
    ahead = _read_ahead(pieces, executor, limit)
    next(ahead)  # starts the reading, and enters the `try` whose `finally` ends it
    return ahead


def _read_ahead(pieces: Generator[bytes, None, None], executor: Executor, limit: int) -> Generator[bytes, None, None]:
    ready: deque[bytes] = deque()
    changed, closed, process = threading.Event(), threading.Event(), os.getpid()
    bytes_read = bytes_taken = 0  # only one thread writes each, so they need no lock
    filling_thread: int | None = None

    def fill() -> bool:
        """Read up to the limit, and return whether the stream may have more."""
        nonlocal bytes_read, filling_thread
        filling_thread = threading.get_ident()
        try:
            for piece in pieces:
                bytes_read += len(piece)
                ready.append(piece)
                changed.set()
                if bytes_read - bytes_taken >= limit or closed.is_set():
                    return True
            return False
        finally:
            filling_thread = None

    def start_filling() -> Future[bool]:
        future = executor.submit(fill)
        future.add_done_callback(lambda _: changed.set())
        return future

    filling = start_filling()
    try:
        yield b""
        while True:
            while not ready and not filling.done():
                changed.wait()
                changed.clear()
            if not ready and not filling.result():  # so an error is raised only after the pieces before it
                return
            taken = [ready.popleft()] if ready else []  # a plain variable would keep the piece alive after the yield
            bytes_taken += sum(map(len, taken))
            is_paused = filling.done() and not filling.exception() and filling.result()
            if is_paused and bytes_read - bytes_taken < limit:
                filling = start_filling()
            if taken:
                yield taken.pop()
    finally:
        # A forked child has no threads to wait for, and their locks may be held for ever.
        if os.getpid() == process:
            closed.set()
            if may_wait(FETCH_THREAD) and filling_thread != threading.get_ident():
                with closing(pieces):
                    if not filling.cancel():
                        wait([filling])


def fair_cores(world_size: int, workers: int) -> int:
    """Return the cores of one of a rank's `workers`, in a job of `world_size` processes. That is at least 1."""
    machine = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else machine
    world_size = max(world_size, _count("WORLD_SIZE"))
    launched = [(_count(here), _count(in_all)) for here, in_all in _TASKS.items() if _count(here) and _count(in_all)]
    if launched:
        tasks, ranks_in_task = launched[0][0], math.ceil(world_size / launched[0][1])
    else:
        tasks, ranks_in_task = 1, min(world_size, _LIKELY_RANKS)
    of_task = min(allowed, machine / tasks, _quota() / tasks)
    return max(int(of_task / (_count("LOCAL_WORLD_SIZE") or ranks_in_task) / workers), 1)


def _count(variable: str) -> int:
    """Return the number that a variable starts with, or 0. Slurm writes 8 tasks on each of 2 machines as "8(x2)"."""
    found = re.match(r"\d+", os.environ.get(variable, ""))
    return int(found[0]) if found else 0


@functools.cache
def _quota() -> float:
    """Return how many cores' time this process's cgroup may use, as a container's CPU limit sets it."""
    folders = [_CGROUPS, _CGROUPS / "cpu"]  # where a container sees its own, with version 2 and with version 1
    with suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                own = Path(name.lstrip("/"))
                folders += [_CGROUPS / controllers / folder for folder in (own, *own.parents)]
    quotas = [math.inf]
    for folder in folders:
        for names in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:
            with suppress(OSError, ValueError):  # "max" means no limit, and so does -1
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                quotas.append(quota / period if quota > 0 else math.inf)
    return min(quotas)
