"""A shard's bytes, front to back: fetched, inflated and recoded as needed."""

from __future__ import annotations

import codecs
import os
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from typing import Protocol

from torch_tfrecord.errors import DataError
from torch_tfrecord.storage.compression import HEAD_BYTES, Chunks, detect, inflate
from torch_tfrecord.storage.damage import CHANGED, LFS_POINTER, Damage, other_compression
from torch_tfrecord.storage.fetching import Extent, Fetcher, fetch_in_turn
from torch_tfrecord.storage.shard import Shard
from torch_tfrecord.storage.stores import LocalStore
from torch_tfrecord.threads import read_ahead

_LOCAL_CHUNK = 2**19
_SEAM = 2**14
_AHEAD_BYTES = 3 * 2**19  # for each open shard
_SHRANK = "the file shrank while in use. Restore it."


class Stream(Protocol):
    def readinto(self, buffer: memoryview) -> int:
        """Fill some of `buffer`. 0 is the end of the shard."""

    def lend(self, held: int) -> memoryview | None:
        """The last `held` bytes again and more after them, if the stream has them in one piece."""

    def close(self) -> None: ...


@dataclass
class Opener:
    """Opens the shards of one dataset. Each pass over them uses a copy of its own."""

    recognises: Callable[[bytes], bool] | None = None  # whether a file starts as the plain format does
    encoding: str | None = None  # to recode from, where it is not UTF-8
    executor: Executor | None = None  # inflates ahead
    fetcher: Fetcher | None = None
    stamps: dict[int, tuple[int, int]] = field(default_factory=dict)  # each file as this pass first saw it

    def for_pass(self, executor: Executor | None = None) -> Opener:
        return Opener(self.recognises, self.encoding, executor)

    @property
    def has_checksums(self) -> bool:
        """Only a format whose records can be checked can also be recognised."""
        return self.recognises is not None

    def detect(self, shard: Shard) -> str:
        head = shard.head(HEAD_BYTES)
        # With no checksums, these bytes would pass for records.
        if not self.has_checksums and shard.compression is None and (found := other_compression(head)):
            raise DataError(found, path=shard.path)
        return detect(head, self.recognises)

    def compression(self, shard: Shard) -> str:
        if shard.compression is None:
            shard.compression = self.detect(shard)
        return shard.compression

    def can_enter(self, shard: Shard) -> bool:
        return self.encoding is None and self.compression(shard) == "none"

    def open(self, shard: Shard, start: int = 0, likely_stop: int | None = None) -> Stream:
        """`start` needs `can_enter`. `likely_stop` only sizes the requests."""
        if self.can_enter(shard) and not shard.store.remote:
            return _LocalFile(shard, start, self)
        stop = shard.size if likely_stop is None else min(likely_stop, shard.size)
        extent = Extent(shard, start, stop if self.compression(shard) == "none" else shard.size)
        stages = ExitStack()
        try:
            return _ChunkStream(stages.enter_context(closing(self._plain(extent, stages))), stages.close)
        except BaseException:  # the threads may just have been stopped
            stages.close()
            raise

    def _plain(self, extent: Extent, stages: ExitStack) -> Chunks:
        shard, chunks = extent.shard, self._stored(extent, stages)
        if (compression := self.compression(shard)) != "none":
            chunks = inflate(chunks, compression, lambda: self.for_pass()._stored(Extent(shard, 0, shard.size), stages))
        if self.encoding:
            chunks = _recode(chunks, self.encoding)
        if self.executor and not self.can_enter(shard):
            chunks = read_ahead(chunks, self.executor, _AHEAD_BYTES)
        return chunks

    def plain_file(self, shard: Shard) -> tuple[str, int, int] | None:
        """The path, inode and modification time of a local shard that can be read as it is."""
        if not isinstance(shard.store, LocalStore) or not self.can_enter(shard):
            return None
        head = bytearray(len(LFS_POINTER))
        with closing(_LocalFile(shard, 0, self)) as file, suppress(Damage):
            file.readinto(memoryview(head))
            if head != LFS_POINTER and shard.number in self.stamps:
                return shard.store.locate(shard.entry.name), *self.stamps[shard.number]
        return None

    def read_head(self, shard: Shard, size: int) -> tuple[bytes, bool]:
        """Up to `size` plain bytes from the start, and whether they are the whole shard."""
        buffer, filled = memoryview(bytearray(size)), 0
        with closing(self.for_pass().open(shard, 0, size)) as stream:
            try:
                while filled < size and (count := stream.readinto(buffer[filled:])):
                    filled += count
            except Damage:
                if not filled:
                    raise
                return bytes(buffer[:filled]), False
        return bytes(buffer[:filled]), filled < size

    def _stored(self, extent: Extent, stages: ExitStack) -> Chunks:
        """The extent, and then the rest of the shard, which is fetched only if it is asked for."""
        shard = extent.shard
        if not shard.store.remote:
            return _local_chunks(stages.enter_context(closing(_LocalFile(shard, extent.start, self))), shard.size)
        likely = stages.enter_context(closing(self.fetcher.fetch(extent) if self.fetcher else fetch_in_turn(extent)))
        rest = fetch_in_turn(Extent(shard, max(extent.start, extent.stop), shard.size))
        return (chunk for part in (likely, rest) for chunk in part)


def _local_chunks(file: _LocalFile, size: int) -> Chunks:
    buffer = memoryview(bytearray(min(_LOCAL_CHUNK, size + 1)))
    while count := file.readinto(buffer):
        yield bytes(buffer[:count])


class _LocalFile:
    """Plain reads, not mmap: a mapped file that is truncated kills the process."""

    def __init__(self, shard: Shard, start: int, opener: Opener) -> None:
        assert isinstance(shard.store, LocalStore)
        self._shard, self._stamps, self._has_checksums = shard, opener.stamps, opener.has_checksums
        self._file = shard.store.open(shard.entry.name)
        if start:
            self._file.seek(start)

    def readinto(self, buffer: memoryview) -> int:
        count = self._file.readinto(buffer) or 0
        now, size = os.fstat(self._file.fileno()), self._shard.size
        stamp = now.st_ino, now.st_mtime_ns
        is_as_listed = (now.st_size, now.st_mtime) == (size, self._shard.entry.modified)
        if now.st_size < size:
            # With no checksums, nothing would show that old offsets lead into the middle of other records.
            if not count or not self._has_checksums:
                raise Damage(_SHRANK, fatal=not self._has_checksums)
        elif not is_as_listed or self._stamps.setdefault(self._shard.number, stamp) != stamp:
            raise Damage(CHANGED, fatal=True)
        return count

    def lend(self, held: int) -> None:
        return None

    def close(self) -> None:
        self._file.close()


class _ChunkStream:
    """Only the seams are copied: enough of each chunk to finish the record that the one before it began."""

    def __init__(self, chunks: Chunks, close: Callable[[], None]) -> None:
        self._chunks, self._close = chunks, close
        self._chunk, self._at = memoryview(b""), 0

    def readinto(self, buffer: memoryview) -> int:
        if self._at == len(self._chunk):
            self._chunk, self._at = memoryview(next(filter(None, self._chunks), b"")), 0
        part = self._chunk[self._at :][: min(len(buffer), max(_SEAM, 3 * self._at))]
        buffer[: len(part)] = part
        self._at += len(part)
        return len(part)

    def lend(self, held: int) -> memoryview | None:
        if not held <= self._at < len(self._chunk):
            return None
        start, self._at = self._at - held, len(self._chunk)
        return self._chunk[start:]

    def close(self) -> None:
        self._close()


def _recode(chunks: Chunks, encoding: str) -> Chunks:
    try:
        for text in codecs.iterdecode(chunks, encoding):
            yield text.encode()
    except UnicodeError as error:
        raise Damage(f"the text is not {encoding} ({error}). Check encoding=.", fatal=True) from None
