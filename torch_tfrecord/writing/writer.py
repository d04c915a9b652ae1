"""One TFRecord file."""

from __future__ import annotations

import struct
import warnings
from typing import Any, Self

from torch_tfrecord.native import codes, core
from torch_tfrecord.storage.compression import WINDOW_BITS, compression_name
from torch_tfrecord.storage.patterns import Path
from torch_tfrecord.writing.encoding import Encoder
from torch_tfrecord.writing.files import PendingFile, local_path


def _checksum(data: bytes) -> bytes:
    return struct.pack("<I", codes.mask(core.crc32c(data)))


class TFRecordWriter:
    """Writes a file that TensorFlow reads too. `compression` is `"gzip"`, `"zlib"` or None.

        with TFRecordWriter("train.tfrecord") as writer:
            writer.write({"label": 3, "text": "cat", "embedding": [0.5, 0.25]})

    The file takes its name when it is closed. Until then, and after an error, what was there stays.
    """

    _file: PendingFile | None = None

    def __init__(self, path: Path, compression: str | None = None) -> None:
        bits = WINDOW_BITS.get(compression_name(compression) or "none")
        self._deflater: Any = None
        if bits:
            from isal import isal_zlib

            self._deflater = isal_zlib.compressobj(wbits=bits)
        self._file = PendingFile(local_path(path))

    def write(self, record: Any) -> None:
        """Append a dict of features, a protobuf message, or bytes."""
        if self._file is None or self._file.closed:
            raise ValueError("The writer is closed, or an earlier write failed.")
        payload = Encoder(indexed=False).encode(record)
        length = struct.pack("<Q", len(payload))
        frame = b"".join((length, _checksum(length), payload, _checksum(payload)))
        self._file.write(self._deflater.compress(frame) if self._deflater else frame)

    def close(self) -> None:
        file, self._file = self._file, None
        if file is None:
            return
        if file.closed:
            raise OSError(f"{file.path} was not written, because an earlier write failed.")
        if self._deflater:
            file.write(self._deflater.flush())
        file.commit()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None:
            self.close()
        elif self._file:
            self._file.discard()
            self._file = None

    def __del__(self) -> None:
        if self._file and not self._file.closed:
            cause = f"{self._file.path} was not written, because its TFRecordWriter was never closed."
            warnings.warn(f"{cause} Use it in a `with` block. Its records are in {self._file.hidden}.", stacklevel=1)
