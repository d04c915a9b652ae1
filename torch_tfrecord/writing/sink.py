"""Payloads into one file: framed, and compressed in blocks that threads can share out."""

from __future__ import annotations

import struct
import sys
from collections import deque
from collections.abc import Iterator

import numpy as np
from isal import isal_zlib

from torch_tfrecord.native import core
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
