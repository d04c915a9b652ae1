"""Working ahead in threads, within a bound, with results and errors in their order."""

from __future__ import annotations

import itertools
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from contextlib import closing
from typing import TypeVar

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
