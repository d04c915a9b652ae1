"""One TFRecord file."""

from __future__ import annotations

import threading
import warnings
from contextlib import suppress
from typing import Any, Self

from torch_tfrecord.formats.tfrecord import FRAME_BYTES
from torch_tfrecord.storage.compression import WINDOW_BITS, compression_name
from torch_tfrecord.storage.patterns import Path
from torch_tfrecord.threads import Workers, result
from torch_tfrecord.writing.encoding import Encoder
from torch_tfrecord.writing.files import replacing
from torch_tfrecord.writing.sink import BLOCK_BYTES, Sink


class TFRecordWriter:
    """Writes a file that TensorFlow reads too. `compression` is `"gzip"`, `"zlib"` or None.

        with TFRecordWriter("train.tfrecord") as writer:
            writer.write({"label": 3, "text": "cat", "embedding": [0.5, 0.25]})

    `path` may be an fsspec URL. The file takes its name when it is closed. Until then, and after an error, what
    was there stays. Threads may share a writer.
    """

    _sink: Sink | None = None

    def __init__(
        self, path: Path, compression: str | None = None, *, storage_options: dict[str, Any] | None = None
    ) -> None:
        compression = compression_name(compression, WINDOW_BITS) or "none"
        self._lock, self._encoder = threading.Lock(), Encoder(indexed=False)
        self._held: list[bytes] = []
        self._held_bytes = 0
        self._sink = Sink(replacing(path, storage_options), compression, Workers())

    def write(self, record: Any) -> None:
        """Append a dict of features, a protobuf message, or bytes."""
        with self._lock:
            if self._sink is None or self._sink.file.closed:
                raise ValueError("The writer is closed, or an earlier write failed.")
            payload = result(self._encoder.encode(record))
            self._held.append(payload)
            self._held_bytes += len(payload) + FRAME_BYTES
            if self._held_bytes >= BLOCK_BYTES:
                self._flush(self._sink)

    def _flush(self, sink: Sink) -> None:
        with sink.file.guarded():  # an interrupt in here would leave a gap in a file that could still be closed
            sink.take(iter(self._held))
            self._held, self._held_bytes = [], 0

    def close(self) -> None:
        with self._lock:
            sink, self._sink = self._sink, None
            if sink is None:
                return
            if sink.file.closed:
                raise OSError(f"{sink.file.path} was not written, because an earlier write failed.")
            self._flush(sink)
            sink.finish()
            sink.file.commit()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None:
            self.close()
            return
        with self._lock:
            if self._sink:
                self._sink.file.discard()
            self._sink = None

    def __del__(self) -> None:
        if self._sink and not self._sink.file.closed:
            file = self._sink.file
            cause = f"{file.path} was not written, because its TFRecordWriter was never closed."
            warnings.warn(f"{cause} Use it in a `with` block. Its records are in {file.hidden_path}.", stacklevel=1)
            with suppress(Exception):  # the interpreter may be shutting down
                self._flush(self._sink)
                self._sink.finish()
                file.close()
