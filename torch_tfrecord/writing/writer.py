"""Writing one TFRecord file: the public `TFRecordWriter`, and the `FrameWriter` behind it and behind every shard."""

from __future__ import annotations

import struct
import sys
import threading
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Self

import numpy as np
from isal import isal_zlib

from torch_tfrecord.formats.tfrecord import FRAME_BYTES
from torch_tfrecord.native import core
from torch_tfrecord.storage.compression import WINDOW_BITS, compression_name
from torch_tfrecord.storage.patterns import Path
from torch_tfrecord.storage.shard import SparseOffsets
from torch_tfrecord.threads import Promised, ThreadPool, result
from torch_tfrecord.writing.encoding import Encoder
from torch_tfrecord.writing.files import PendingFile, begin_file

WRITE_BYTES = 2**18  # are framed, compressed and written at a time. So many stay in a CPU core's cache throughout.
WRITABLE_COMPRESSIONS = ("gzip", "zlib", "none")
_HEADERS = {"none": b"", "gzip": bytes.fromhex("1f8b 0800 0000 0000 00ff"), "zlib": bytes.fromhex("789c")}
_END_OF_DEFLATE = bytes.fromhex("0300")  # an empty deflate block that is marked as the last


class TFRecordWriter:
    """Writes one TFRecord file, which TensorFlow reads too.

    The file takes its name when the writer is closed. Until then, and after an error, any earlier file of that name
    stays as it was. Threads may share a writer.

    No index is written, so arrays read back flat or as bytes until you declare their features. `write_shards` keeps
    dtypes and shapes.

    Args:
        path: A path or an fsspec URL. Folders are made as needed.
        compression: `"gzip"`, `"zlib"` or None.
        storage_options: Passed to fsspec, for a URL.

    Example:
        >>> with tfr.TFRecordWriter("pets.tfrecord") as writer:
        ...     writer.write({"label": 3, "text": "cat", "embedding": [0.5, 0.25]})
        >>> [sample["text"] for sample in tfr.TFRecordDataset("pets.tfrecord", {"text": "str"})]
        ['cat']
    """

    _frames: FrameWriter | None = None  # None once the writer is closed, and if `__init__` raised

    def __init__(
        self, path: Path, compression: str | None = None, *, storage_options: dict[str, Any] | None = None
    ) -> None:
        compression = compression_name(compression, WINDOW_BITS) or "none"
        self._lock = threading.Lock()
        self._encoder = Encoder(indexed=False)
        self._unwritten: list[bytes] = []
        self._unwritten_bytes = 0
        self._frames = FrameWriter(begin_file(path, storage_options), compression, ThreadPool())

    def write(self, record: Any) -> None:
        """Append one record. A value that cannot be stored raises a `FeatureError`, after which the writer can go on.

        Args:
            record: A dict of features, which is stored as an Example; a protobuf message, TensorFlow's too; or bytes.

        Example:
            >>> with tfr.TFRecordWriter("notes.tfrecord") as writer:
            ...     writer.write(b"any bytes")
            >>> list(tfr.read_records("notes.tfrecord"))
            [b'any bytes']
        """
        with self._lock:
            if self._frames is None or self._frames.file.closed:
                raise ValueError("The writer is closed, or an earlier write failed.")
            encoded = result(self._encoder.encode(record))
            self._unwritten.append(encoded)
            self._unwritten_bytes += len(encoded) + FRAME_BYTES
            if self._unwritten_bytes >= WRITE_BYTES:
                self._flush(self._frames)

    def close(self) -> None:
        """Finish the file and give it its name. The end of a `with` block does this, and a second call does nothing."""
        with self._lock:
            frames, self._frames = self._frames, None
            if frames is None:
                return
            if frames.file.closed:
                raise OSError(f"{frames.file.path} was not written, because an earlier write failed.")
            self._flush(frames)
            frames.finish()
            frames.file.commit()

    def _flush(self, frames: FrameWriter) -> None:
        # Otherwise an interrupt in here would leave a gap in a file that could still be closed.
        with frames.file.discarding_on_error():
            frames.write(iter(self._unwritten))
            self._unwritten, self._unwritten_bytes = [], 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None:
            self.close()
            return
        with self._lock:
            if self._frames:
                self._frames.file.discard()
            self._frames = None

    def __del__(self) -> None:
        # The records may be only some of those that were meant, so the file keeps its hidden name.
        if self._frames and not self._frames.file.closed:
            file = self._frames.file
            cause = f"{file.path} was not written, because its TFRecordWriter was never closed."
            warnings.warn(f"{cause} Use it in a `with` block. Its records are in {file.hidden_path}.", stacklevel=1)
            with suppress(Exception):  # the interpreter may be shutting down
                self._flush(self._frames)
                self._frames.finish()
                file.close()


class FrameWriter:
    """Puts each record in its TFRecord frame (a length and two checksums), compresses the frames and writes them.

    Every `WRITE_BYTES` are compressed independently, so that several threads can compress one file. The bytes do not
    depend on the number of threads. `offsets` counts the records, and keeps some of their offsets for an index.
    """

    def __init__(self, file: PendingFile, compression: str, pool: ThreadPool) -> None:
        self.file, self.offsets = file, SparseOffsets()
        self._compression, self._pool = compression, pool
        self._uncompressed_bytes = 0
        self._checksum = 1 if compression == "zlib" else 0  # Adler-32 starts at 1, and gzip's CRC-32 at 0
        self._queued: deque[Promised] = deque([_HEADERS[compression]])  # compressed, or being compressed

    def write(self, records: Iterator[bytes], max_records: int = sys.maxsize, max_bytes: int = sys.maxsize) -> None:
        """Write until `records` ends, or the file has `max_records`, or it reaches `max_bytes` before compression."""
        while self._uncompressed_bytes < max_bytes:
            room = min(WRITE_BYTES, max_bytes - self._uncompressed_bytes)
            frames, offsets = core.frame(records, max_records - self.offsets.count, room)
            if not frames:
                return
            self.offsets.add(np.frombuffer(offsets, np.int64) + self._uncompressed_bytes)
            self._uncompressed_bytes += len(frames)
            if self._compression == "none":
                self.file.write(frames)
            else:
                update = isal_zlib.crc32 if self._compression == "gzip" else isal_zlib.adler32
                self._checksum = update(frames, self._checksum)
                self._queued.append(self._pool.submit(_deflate, frames))
                self._write_queued(keep=self._pool.ahead)

    def finish(self) -> None:
        """Write what is still queued, and the trailer of a compressed stream. The file stays open."""
        if self._compression == "gzip":
            self._queued.append(_END_OF_DEFLATE + struct.pack("<II", self._checksum, self._uncompressed_bytes % 2**32))
        elif self._compression == "zlib":
            self._queued.append(_END_OF_DEFLATE + struct.pack(">I", self._checksum))
        self._write_queued(keep=0)

    def _write_queued(self, keep: int) -> None:
        while len(self._queued) > keep:
            self.file.write(result(self._queued.popleft()))


def _deflate(frames: bytearray) -> bytes:
    """Compress with no reference to earlier bytes, and end on a whole byte, so the results join into one stream."""
    compressor = isal_zlib.compressobj(wbits=-15)
    return compressor.compress(frames) + compressor.flush(isal_zlib.Z_SYNC_FLUSH)
