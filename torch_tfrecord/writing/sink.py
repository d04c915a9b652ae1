"""Payloads into one file: framed, and compressed in blocks that threads can share out.

Payloads in temporary files: to count them before they are cut into shards, and to shuffle more than memory holds.
"""

from __future__ import annotations

import itertools
import struct
import sys
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing

import numpy as np
from isal import isal_zlib

from torch_tfrecord.native import core
from torch_tfrecord.order.hashing import derive, draws, permutation
from torch_tfrecord.records import Records, new_table
from torch_tfrecord.storage.shard import SparseOffsets
from torch_tfrecord.threads import Promised, Workers, result
from torch_tfrecord.writing.files import PendingFile

BLOCK_BYTES = 2**18  # stays in a core's cache from framing to writing
COMPRESSIONS = ("gzip", "zlib", "none")
_HEADERS = {"none": b"", "gzip": bytes.fromhex("1f8b 0800 0000 0000 00ff"), "zlib": bytes.fromhex("789c")}
_LAST_BLOCK = bytes.fromhex("0300")


def _deflate(frames: bytearray) -> bytes:
    """A block starts afresh and ends on a whole byte, so that the blocks join into one stream."""
    stream = isal_zlib.compressobj(wbits=-15)
    return stream.compress(frames) + stream.flush(isal_zlib.Z_SYNC_FLUSH)


class Sink:
    def __init__(self, file: PendingFile, compression: str, workers: Workers) -> None:
        self.file, self.offsets = file, SparseOffsets()
        self._compression, self._workers = compression, workers
        self._plain_bytes, self._checksum = 0, int(compression == "zlib")
        self._blocks: deque[Promised] = deque([_HEADERS[compression]])

    def take(self, payloads: Iterator[bytes], records: int = sys.maxsize, size: int = sys.maxsize) -> None:
        """Write until the file has so many records, or so many bytes before compression, or there are no more."""
        while self._plain_bytes < size:
            room = min(BLOCK_BYTES, size - self._plain_bytes)
            frames, offsets = core.frame(payloads, records - self.offsets.count, room)
            if not frames:
                return
            self.offsets.add(np.frombuffer(offsets, np.int64) + self._plain_bytes)
            self._plain_bytes += len(frames)
            if self._compression == "none":
                self.file.write(frames)
            else:
                update = isal_zlib.crc32 if self._compression == "gzip" else isal_zlib.adler32
                self._checksum = update(frames, self._checksum)
                self._blocks.append(self._workers.submit(_deflate, frames))
                self._write_blocks(self._workers.ahead)

    def finish(self) -> None:
        if self._compression == "gzip":
            self._blocks.append(_LAST_BLOCK + struct.pack("<II", self._checksum, self._plain_bytes % 2**32))
        elif self._compression == "zlib":
            self._blocks.append(_LAST_BLOCK + struct.pack(">I", self._checksum))
        self._write_blocks(0)

    def _write_blocks(self, left: int) -> None:
        while len(self._blocks) > left:
            self.file.write(result(self._blocks.popleft()))


# These decide the order for a seed.
SHUFFLE_BYTES = 2**26
PILES = 64  # files open at once, for each level of dealing
_OBJECT_BYTES = 96  # what a payload costs in memory beyond its length


class Spool:
    """Written, and then read once. The file has no name, so not even a kill leaves it behind."""

    def __init__(self, folder: str | None) -> None:
        self.count, self._folder = 0, folder or tempfile.gettempdir()
        self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115

    def extend(self, payloads: Iterator[bytes]) -> None:
        while True:
            frames, offsets = core.frame(payloads, sys.maxsize, BLOCK_BYTES)
            if not frames:
                return
            self.count += len(offsets) // 8
            try:
                self._file.write(np.array([len(frames), len(offsets) // 8], np.int64).tobytes() + frames)
                self._file.flush()
            except OSError as error:
                error.filename = self._folder
                raise

    def __iter__(self) -> Iterator[bytes]:
        self._file.seek(0)
        left = self.count
        while left:
            size, count = np.frombuffer(self._file.read(16), np.int64).tolist()
            records = Records(np.frombuffer(self._file.read(size), np.uint8), new_table(count))
            if core.split_tfrecords(records.data, records.table, size, True)[:2] != (count, size):
                raise OSError(f"A temporary file in {self._folder} came back damaged. Check that disk.")
            left -= count
            yield from core.slices(records.data, records.spans)
        self.close()

    def close(self) -> None:
        self._file.close()


def shuffled(payloads: Iterable[bytes], key: int, folder: str | None) -> Iterator[bytes]:
    """A uniform shuffle: deal the payloads to piles at random, then shuffle each pile, in memory once it fits.

    All the payloads have been read when the first comes.
    """
    payloads = iter(payloads)
    held = _handful(payloads)
    following = list(itertools.islice(payloads, 1))
    if not following:
        yield from map(held.__getitem__, permutation(key, len(held)).tolist())
        return
    with ExitStack() as stack:
        piles, assigned = [stack.enter_context(closing(Spool(folder))) for _ in range(PILES)], 0
        held.append(following.pop())
        while held:
            picks = draws(key, assigned, assigned + len(held), PILES)
            for number, pile in enumerate(piles):
                pile.extend(map(held.__getitem__, np.flatnonzero(picks == number).tolist()))
            assigned += len(held)
            held.clear()
            held = _handful(payloads)
        for number, pile in enumerate(piles):
            yield from shuffled(pile, derive(key, number), folder)


def _handful(payloads: Iterator[bytes]) -> list[bytes]:
    held, size = [], 0
    for payload in payloads:
        held.append(payload)
        size += len(payload) + _OBJECT_BYTES
        if size >= SHUFFLE_BYTES:
            break
    return held
