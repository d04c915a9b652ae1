"""A shard's bytes, front to back: fetched, inflated and recoded as needed."""

from __future__ import annotations

import codecs
import os
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Protocol

from torch_tfrecord.errors import DataError
from torch_tfrecord.storage.compression import HEAD_BYTES, Chunks, detect, inflate
from torch_tfrecord.storage.diagnosis import LFS_POINTER
from torch_tfrecord.storage.framer import Damage
from torch_tfrecord.storage.shard import Shard
from torch_tfrecord.storage.stock import stocked
from torch_tfrecord.storage.stores import LocalStore, RemoteStore

REQUEST_BYTES = 4 * 2**20
_LOCAL_CHUNK = 2**19
_SHRANK = "the file shrank while in use. Restore it."
_CHANGED = "the file changed while in use. Make the dataset again once it is written."


class Stream(Protocol):
    def readinto(self, buffer: memoryview) -> int:
        """Fill some of `buffer`. 0 is the end of the shard."""

    def close(self) -> None: ...


@dataclass
class Opener:
    """Opens the shards of one dataset. Each pass over them uses a copy of its own."""

    recognises: Callable[[bytes], bool] | None = None  # whether a file starts as the plain format does
    encoding: str | None = None  # to recode from, where it is not UTF-8
    executor: Executor | None = None  # fetches and inflates ahead
    stamps: dict[int, tuple[int, int]] = field(default_factory=dict)  # each file as this pass first saw it

    def for_pass(self, executor: Executor | None = None) -> Opener:
        return Opener(self.recognises, self.encoding, executor)

    @property
    def has_checksums(self) -> bool:
        """Only a format whose records can be checked can also be recognised."""
        return self.recognises is not None

    def detect(self, shard: Shard) -> str:
        return detect(shard.head(HEAD_BYTES), self.recognises)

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
        stop = shard.size if likely_stop is None else likely_stop
        if self.compression(shard) == "none":
            chunks = self._stored(shard, start, stop)
        else:
            chunks = inflate(lambda: self._stored(shard, 0, shard.size), self.compression(shard))
        if self.encoding:
            chunks = _recode(chunks, self.encoding)
        return _ChunkStream(stocked(chunks, self.executor, shard.store.remote) if self.executor else chunks)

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

    def _stored(self, shard: Shard, start: int, likely_stop: int) -> Chunks:
        if not shard.store.remote:
            with closing(_LocalFile(shard, start, self)) as file:
                buffer = memoryview(bytearray(min(_LOCAL_CHUNK, shard.size + 1)))
                while count := file.readinto(buffer):
                    yield bytes(buffer[:count])
            return
        while start < shard.size:
            if start == likely_stop:
                yield b""  # what reads ahead stops here, so it fetches nothing that is not needed
            stop = min(start + REQUEST_BYTES, shard.size, likely_stop if start < likely_stop else shard.size)
            fetched = [_fetch(shard, start, stop)]
            start += len(fetched[0])
            yield fetched.pop()  # a name would keep it in memory until the next request


def _fetch(shard: Shard, start: int, stop: int) -> bytes:
    """Each request may meet another version of the object, so the last one, or one that fails, is followed up."""
    assert isinstance(shard.store, RemoteStore)
    try:
        chunk = shard.store.read(shard.entry.name, start, stop)
    except DataError:
        if not shard.store.has_changed(shard.entry):
            raise
    else:
        if start + len(chunk) < shard.size or not shard.store.has_changed(shard.entry):
            return chunk
    raise Damage(_CHANGED, fatal=True)


class _LocalFile:
    """Plain reads, not mmap: a mapped file that is truncated kills the process."""

    def __init__(self, shard: Shard, start: int, opener: Opener) -> None:
        assert isinstance(shard.store, LocalStore)
        self._shard, self._stamps, self._has_checksums = shard, opener.stamps, opener.has_checksums
        self._file = open(shard.store.locate(shard.entry.name), "rb", buffering=0)  # noqa: SIM115
        if start:
            self._file.seek(start)

    def readinto(self, buffer: memoryview) -> int:
        count = self._file.readinto(buffer) or 0
        now, size = os.fstat(self._file.fileno()), self._shard.size
        stamp = now.st_ino, now.st_mtime_ns
        # With no checksums, nothing would show that old offsets lead into the middle of other records.
        if not self._has_checksums and (now.st_size, now.st_mtime) != (size, self._shard.entry.modified):
            raise Damage(_SHRANK if now.st_size < size else _CHANGED, fatal=True)
        if now.st_size < size:
            if not count:
                raise Damage(_SHRANK)
        elif now.st_size > size or self._stamps.setdefault(self._shard.number, stamp) != stamp:
            raise Damage(_CHANGED, fatal=True)
        return count

    def close(self) -> None:
        self._file.close()


class _ChunkStream:
    def __init__(self, chunks: Chunks) -> None:
        self._chunks, self._left = chunks, memoryview(b"")

    def readinto(self, buffer: memoryview) -> int:
        if not self._left:
            self._left = memoryview(next(filter(None, self._chunks), b""))
        count = min(len(buffer), len(self._left))
        buffer[:count] = self._left[:count]
        self._left = self._left[count:]
        return count

    def close(self) -> None:
        self._chunks.close()


def _recode(chunks: Chunks, encoding: str) -> Chunks:
    with closing(chunks):
        try:
            for text in codecs.iterdecode(chunks, encoding):
                yield text.encode()
        except UnicodeError as error:
            raise Damage(f"the text is not {encoding} ({error}). Check encoding=.", fatal=True) from None
