"""Slow steps in threads, with their results in the order of asking."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeAlias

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
