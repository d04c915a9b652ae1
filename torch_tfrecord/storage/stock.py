"""Making a shard's chunks ahead in threads, so that interleaved shards are fetched and inflated side by side."""

from __future__ import annotations

from collections import deque
from concurrent.futures import Executor, Future, wait
from contextlib import closing
from threading import Event

from torch_tfrecord.storage.compression import Chunks

_STOCK_BYTES = 3 * 2**19  # for each open shard
_REMOTE_LOW_BYTES = 2**19  # more is fetched only below this, since a whole request arrives at once
_PART_BYTES = 2**20  # a larger chunk is cut up, so that its memory is freed as it is used


def stocked(chunks: Chunks, executor: Executor, remote: bool) -> Chunks:
    """The same bytes, and the work starts now. It pauses at an empty chunk until what follows is asked for."""
    ahead = _ahead(chunks, executor, _REMOTE_LOW_BYTES if remote else _STOCK_BYTES)
    next(ahead)
    return ahead


def _ahead(chunks: Chunks, executor: Executor, low: int) -> Chunks:
    stock: deque[bytes] = deque()
    news = Event()
    made = taken = 0  # bytes. Each has one writer.

    def restock() -> bool:
        """Returns whether there may be more."""
        nonlocal made
        for chunk in chunks:
            made += len(chunk)
            stock.extend([chunk[at : at + _PART_BYTES] for at in range(0, len(chunk) or 1, _PART_BYTES)])
            news.set()
            if not chunk or made - taken >= _STOCK_BYTES:
                return True
        return False

    def order() -> Future[bool]:
        future = executor.submit(restock)
        future.add_done_callback(lambda _: news.set())
        return future

    with closing(chunks):
        restocking = order()
        try:
            yield b""
            while True:
                while not stock and not restocking.done():
                    news.wait()
                    news.clear()
                if not stock and not restocking.result():  # an error comes only after the chunks before it
                    return
                chunk = stock.popleft() if stock else b""
                taken += len(chunk)
                has_more = restocking.done() and not restocking.exception() and restocking.result()
                if has_more and made - taken < low and all(stock):
                    restocking = order()
                yield chunk
        finally:
            if not restocking.cancel():
                wait([restocking])
