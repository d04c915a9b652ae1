"""The bytes of remote shards: one request at a time, or many ahead of a reader."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple

from torch_tfrecord.errors import DataError
from torch_tfrecord.storage.compression import Chunks
from torch_tfrecord.storage.damage import CHANGED, Damage
from torch_tfrecord.storage.remote import RemoteStore
from torch_tfrecord.storage.shard import Shard
from torch_tfrecord.threads import FETCH_THREAD, may_wait

REQUEST_BYTES = 4 * 2**20
REQUESTS_AHEAD = 32  # under way or waiting to be read: two for each lane, since lanes move in step


class Extent(NamedTuple):
    """Stored bytes of a shard that are read from front to back."""

    shard: Shard
    start: int
    stop: int

    @property
    def store(self) -> RemoteStore:
        assert isinstance(self.shard.store, RemoteStore)
        return self.shard.store

    def requests(self) -> Iterator[Extent]:
        for start in range(self.start, self.stop, REQUEST_BYTES):
            yield Extent(self.shard, start, min(start + REQUEST_BYTES, self.stop))


def fetch_in_turn(extent: Extent) -> Chunks:
    for request in extent.requests():
        yield _fetch(request, request.stop == extent.shard.size)


def _fetch(request: Extent, is_last: bool, earlier: Iterable[Future[bytes]] = ()) -> bytes:
    """Each request may meet another version of the object, so the last one, or one that fails, is followed up."""
    store, entry = request.store, request.shard.entry
    try:
        chunk = store.read_all(entry.name, request.start, request.stop)
    except DataError:
        if not store.has_changed(entry):
            raise
    else:
        wait(earlier)
        if not (is_last and store.has_changed(entry)):
            return chunk
    raise Damage(CHANGED, fatal=True)


class _Download:
    def __init__(self, extent: Extent) -> None:
        self.stop, self.requests = extent.stop, extent.requests()
        self.pending: deque[Future[bytes]] = deque()

    def cancel(self) -> None:
        while self.pending:
            self.pending.pop().cancel()


class Fetcher:
    """Shares a reader's requests among its open extents, and gives what they leave to those that come next."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(REQUESTS_AHEAD, FETCH_THREAD)  # which starts no thread until it has work
        self._process = os.getpid()
        self._lock = threading.RLock()  # shards are inflated in other threads
        self._open: list[_Download] = []
        self._coming: dict[Extent, _Download] = {}

    def expect(self, extents: Iterable[Extent]) -> None:
        """Say what will be opened next, in order. What was fetched for anything else is dropped."""
        wanted = dict.fromkeys(extent for extent in extents if not extent.store.serial)
        with self._lock:
            before = self._coming
            self._coming = {extent: before.get(extent) or _Download(extent) for extent in wanted}
            for extent in before.keys() - wanted:
                before[extent].cancel()

    def fetch(self, extent: Extent) -> Chunks:
        """Requests start with the first read, so that extents which are opened together get equal shares."""
        if extent.store.serial:
            return fetch_in_turn(extent)
        chunks = self._chunks(extent)
        next(chunks)
        return chunks

    def _chunks(self, extent: Extent) -> Chunks:
        with self._lock:
            download = self._coming.pop(extent, None) or _Download(extent)
            self._open.append(download)
        try:
            yield b""
            while future := self._take(download):
                yield future.result()
        finally:
            if os.getpid() == self._process:  # in a forked child the locks may be held for ever
                with self._lock:
                    self._open = [other for other in self._open if other is not download]
                    download.cancel()

    def _take(self, download: _Download) -> Future[bytes] | None:
        with self._lock:
            self._top_up()
            if not download.pending:
                return None
            future = download.pending[0]
        wait([future])  # until then it counts as a request ahead
        with self._lock:
            download.pending.popleft()
            self._top_up()
        return future

    def _top_up(self) -> None:
        downloads = [*self._open, *self._coming.values()]
        room = REQUESTS_AHEAD - sum(len(download.pending) for download in downloads)
        share = max(REQUESTS_AHEAD // len(self._open), 1)
        for place, download in enumerate(downloads):
            least = int(place < len(self._open))  # what is open never waits for room
            while len(download.pending) < (share if room > 0 else least) and (request := next(download.requests, None)):
                is_last = request.stop == download.stop
                earlier = [future for future in download.pending if is_last and not future.done()]
                download.pending.append(self._pool.submit(_fetch, request, is_last, earlier))
                room -= 1

    def close(self) -> None:
        if os.getpid() == self._process:
            self.expect(())
            self._pool.shutdown(wait=may_wait(FETCH_THREAD))
