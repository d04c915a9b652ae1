"""Writing one file, so that it appears under its name whole or not at all.

`TFRecordWriter`, and each shard of a series, has a `FrameWriter` that puts its records in a `PendingFile`. A `Store`
only reads, so the functions at the end create, move and remove the files of one, on the local disk or through fsspec.
Their names are absolute, and spelled as the store spells them. Join the parts of a name with slashes, which URLs need
and Windows accepts.
"""

from __future__ import annotations

import glob
import os
import posixpath
import re
import secrets
import shutil
import struct
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import IO, Any, Self

import numpy as np
from isal import isal_zlib

from torch_tfrecord.errors import printable
from torch_tfrecord.index.files import FRAME_BYTES
from torch_tfrecord.native import core
from torch_tfrecord.storage.patterns import Path, open_store
from torch_tfrecord.storage.remote import RemoteStore
from torch_tfrecord.storage.stores import SparseOffsets, Store, StoreError
from torch_tfrecord.storage.streams import WINDOW_BITS, compression_name
from torch_tfrecord.threads import Promised, ThreadPool, result
from torch_tfrecord.writing.encoding import Encoder

WRITE_BYTES = 2**18  # are framed, compressed and written at a time. So many stay in a CPU core's cache throughout.
WRITABLE_COMPRESSIONS = ("gzip", "zlib", "none")
_HEADERS = {"none": b"", "gzip": bytes.fromhex("1f8b 0800 0000 0000 00ff"), "zlib": bytes.fromhex("789c")}
_END_OF_DEFLATE = bytes.fromhex("0300")  # an empty deflate block that is marked as the last

COPY_SECONDS = 30  # an object store may take this long over a copy, and a second more for each MB
_MOVES_AT_ONCE = 16  # in an object store
_ATOMIC_COPIES = {"s3", "gs"}  # the stores whose copy leaves the old file in place until the new one is whole
_WRITE_BACK_BYTES = 2**22  # a local disk is asked to start writing after every so many bytes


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

    Examples:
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
        self._frames = FrameWriter(_begin_file(path, storage_options), compression, ThreadPool())

    def write(self, record: Any) -> None:
        """Append one record. A value that cannot be stored raises a `FeatureError`, after which the writer can go on.

        Args:
            record: A dict of features, which is stored as an Example; a protobuf message, TensorFlow's too; or bytes.

        Examples:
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


class PendingFile:
    """A file that is written under the name `hidden`, until `commit` renames it to `name`. Any failure discards it."""

    def __init__(self, store: Store, name: str, hidden: str) -> None:
        self._store, self._name, self._hidden = store, name, hidden
        self.path, self.hidden_path = store.path(name), store.path(hidden)  # as messages show them
        self.size = 0
        self.tail = b""  # the last 8 bytes, which an index keeps
        self.closed = False
        with _store_errors(store, hidden):
            self._file: IO[bytes] = (
                store.system.open(hidden, "wb") if isinstance(store, RemoteStore) else open(hidden, "xb")  # noqa: SIM115
            )

    def write(self, data: bytes | bytearray) -> None:
        with self.discarding_on_error(), _store_errors(self._store, self._name):
            self._file.write(data)
            self.size += len(data)
            self.tail = (self.tail + data[-8:])[-8:]
            if self.size % _WRITE_BACK_BYTES < len(data) and not self._store.remote and hasattr(os, "posix_fadvise"):
                with suppress(OSError):  # Linux takes this as its cue to write, so the disk works while we encode
                    os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def close(self) -> None:
        """Finish the file under its hidden name. A local one is synced, so that it lasts through a power cut."""
        with self.discarding_on_error(), _store_errors(self._store, self._name):
            if not self._store.remote:
                self._file.flush()
                os.fsync(self._file.fileno())
            self._file.close()
            self.closed = True

    def commit(self) -> None:
        """Finish the file and give it its name, in place of any file that has it."""
        self.close()
        with self.discarding_on_error():
            move(self._store, [(self._hidden, self._name)])

    def write_whole(self, data: bytes) -> None:
        """Write all of the file and commit it, so that its name too lasts through a power cut."""
        self.write(data)
        self.commit()
        sync_folder(self._store, os.path.dirname(self._name))

    @contextmanager
    def discarding_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.discard()
            if isinstance(error, OSError) and error.errno and error.filename is None:
                error.filename = self.path  # "No space left on device" does not say which device
            raise

    def discard(self) -> None:
        """Close and remove the hidden file. Either step may fail as the write did, and must not hide that error."""
        self.closed = True
        with suppress(Exception):
            self._file.close()
        with suppress(Exception):
            remove(self._store, self._hidden)


def _begin_file(path: Path, storage_options: dict[str, Any] | None) -> PendingFile:
    """Open the file that will replace whatever is at a user's path or URL. Its folder is made if need be."""
    store, name = open_output(with_slashes(path), storage_options)
    existing, shown = store.entry(name), printable(store.path(name))
    if (existing and existing.is_folder) or not os.path.basename(path):
        raise IsADirectoryError(f"{shown} is a folder. Pass the name of the file to write.")
    if existing and existing.flaw and os.path.exists(name):
        raise ValueError(f"{shown} is a pipe or a device. Pass the name of a file to write.")
    make_folder(store, os.path.dirname(name))
    return PendingFile(store, name, hidden_beside(name))


def write_file(path: Path, data: bytes, storage_options: dict[str, Any] | None = None) -> None:
    """Write `data` to a path or URL, and replace any file that is there in one step."""
    _begin_file(path, storage_options).write_whole(data)


def open_output(path: Path, storage_options: dict[str, Any] | None) -> tuple[Store, str]:
    """Return the store that a user's path or URL is written to, and its absolute name there."""
    store, name = open_store(path, storage_options)
    if not store.remote:
        return store, os.path.abspath(name)
    if glob.has_magic(name):  # fsspec would take it for a pattern when it moves or removes files
        raise ValueError(f"{printable(store.path(name))}: a URL to write must not hold *, ? or [. Choose another.")
    return store, name


def with_slashes(path: Path) -> str:
    """Turn the backslashes that `os.path.join` puts in a URL on Windows into slashes, except in the user's name."""
    user, at, rest = os.fspath(path).rpartition("@")
    return user + at + rest.replace(os.path.sep, "/") if "://" in user + rest else os.fspath(path)


def hidden_beside(name: str) -> str:
    """Return a new name in the same folder, such as ".train.3fa85f64.partial". No pattern takes it for a shard."""
    return posixpath.join(os.path.dirname(name), f"{_hidden_stem(name)}.{secrets.token_hex(4)}.partial")


def leftovers_beside(store: Store, name: str) -> list[str]:
    """Return the hidden paths that other writers of `name` are working on, or left behind when they were killed."""
    folder = os.path.dirname(name)
    hidden = re.compile(re.escape(_hidden_stem(name)) + r"\.\w{8}\.partial")
    return [store.path(posixpath.join(folder, base)) for base in list_folder(store, folder) if hidden.fullmatch(base)]


def _hidden_stem(name: str) -> str:
    return "." + os.path.basename(name)[:50]  # a file's name may have 255 bytes, and one character may take four


def list_folder(store: Store, folder: str) -> list[str]:
    """Return the sorted base names that a folder holds at this moment. An absent folder holds none."""
    if not isinstance(store, RemoteStore):
        return sorted(os.listdir(folder)) if os.path.isdir(folder) else []
    store.system.invalidate_cache()
    try:
        return sorted(entry.base for entry in store.children(folder))
    except FileNotFoundError:
        return []


def make_folder(store: Store, folder: str) -> None:
    if not isinstance(store, RemoteStore):
        os.makedirs(folder, exist_ok=True)
    elif not _is_object_store(store):  # s3fs would make a bucket of a misspelled name
        with store.errors(folder):
            store.system.makedirs(folder, exist_ok=True)


def sync_folder(store: Store, folder: str) -> None:
    """Make the renames in a local folder last through a power cut."""
    if store.remote:
        return
    with suppress(OSError):  # not every system allows it
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def remove(store: Store, name: str) -> None:
    """Remove a file or a whole folder, if it is there."""
    with suppress(FileNotFoundError):
        if isinstance(store, RemoteStore):
            store.system.invalidate_cache()
            with store.errors(name):
                store.system.rm(name, recursive=True)
        elif os.path.isdir(name):
            shutil.rmtree(name)
        else:
            os.remove(name)


def move(store: Store, moves: Iterable[tuple[str, str]]) -> None:
    """Rename files, given as (source, target). Each appears whole, and none is still moving when this ends."""
    if not isinstance(store, RemoteStore):
        for source, target in moves:
            os.replace(source, target)
    elif _is_object_store(store):
        with ThreadPoolExecutor(_MOVES_AT_ONCE) as pool:
            list(pool.map(lambda pair: _replace_remote(store, *pair), moves))
    else:
        for source, target in moves:
            _replace_remote(store, source, target)


def _replace_remote(store: RemoteStore, source: str, target: str) -> None:
    """Move `source` onto `target`, which may exist.

    SMB and WebHDFS do not rename over a file, and Azure empties it as soon as a copy starts. On such a store the old
    file is moved aside first, and is put back if the new one does not arrive.
    """
    if not _is_object_store(store):
        try:
            return _move_remote(store, source, target)
        except OSError:
            if _size(store, source) is None or _size(store, target) is None:
                raise
    elif _ATOMIC_COPIES & set(_inner_system(store).protocol) or _size(store, target) is None:
        return _move_remote(store, source, target)
    folder, base = posixpath.split(target)
    aside = posixpath.join(folder, f".{base[:50]}.{secrets.token_hex(4)}.old")
    old_size = _size(store, target)
    try:
        _move_remote(store, target, aside)
        _move_remote(store, source, target)
    except BaseException:
        if _size(store, aside) == old_size:
            remove(store, target)
            _move_remote(store, aside, target)
        else:
            remove(store, aside)
        raise
    remove(store, aside)
    return None


def _move_remote(store: RemoteStore, source: str, target: str) -> None:
    system = store.system
    if _is_object_store(store):  # fsspec's `mv` would list the folders for each file, and not wait for the copy
        size = _size(store, source)
        with store.errors(target):
            system.cp_file(source, target)
        _await_copy(store, target, size or 0)
        with store.errors(target):
            system.rm_file(source)
    else:
        with store.errors(target):
            system.mv(source, target)
        if _size(store, source) is not None:  # fsspec does not read WebHDFS's answer
            cause = "the store did not rename a file to this name. Check the rights to the folder."
            raise StoreError(cause, path=store.path(target))


def _await_copy(store: RemoteStore, name: str, size: int) -> None:
    """Wait until a copy has its full size. Azure answers before it has copied, and until then the new file is empty."""
    seconds = COPY_SECONDS + size / 1e6
    deadline, pause = time.monotonic() + seconds, 0.01
    while _size(store, name) != size:
        if time.monotonic() > deadline:
            cause = f"the store has not finished a copy to this name in {seconds:.0f} seconds. Write it again."
            raise StoreError(cause, path=store.path(name))
        time.sleep(pause)
        pause = min(2 * pause, 1)


def _size(store: RemoteStore, name: str) -> int | None:
    """Ask the server, and no cache, for a file's size. Returns None if there is no such file."""
    store.forget(name)
    entry = store.entry(name)
    return entry.size if entry and not entry.is_folder else None


def _is_object_store(store: RemoteStore) -> bool:
    """Whether the store has no folders, and moves a file by copying it. In fsspec, those are the asynchronous ones."""
    return bool(_inner_system(store).async_impl)


def _inner_system(store: RemoteStore) -> Any:
    """Return the file system that holds the files, looking through a wrapper such as `dir://`."""
    return getattr(store.system, "fs", store.system)


def _store_errors(store: Store, name: str) -> AbstractContextManager[None]:
    """Turn a remote store's errors into ours. The local disk's stay as they are."""
    return store.errors(name) if isinstance(store, RemoteStore) else nullcontext()
