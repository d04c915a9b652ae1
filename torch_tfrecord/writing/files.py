"""Writing files so that each appears under its name whole, or not at all.

A `Store` only reads. The functions here create, move and remove the files of one, on the local disk or through
fsspec. Their names are absolute, and spelled as the store spells them. Join the parts of a name with slashes, which
URLs need and Windows accepts.
"""

from __future__ import annotations

import glob
import os
import posixpath
import re
import secrets
import shutil
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import IO, Any

from torch_tfrecord.errors import printable
from torch_tfrecord.storage.patterns import Path, open_store
from torch_tfrecord.storage.remote import RemoteStore
from torch_tfrecord.storage.stores import Store, StoreError

COPY_SECONDS = 30  # an object store may take this long over a copy, and a second more for each MB
_MOVES_AT_ONCE = 16  # in an object store
_ATOMIC_COPIES = {"s3", "gs"}  # the stores whose copy leaves the old file in place until the new one is whole
_WRITE_BACK_BYTES = 2**22  # a local disk is asked to start writing after every so many bytes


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


def begin_file(path: Path, storage_options: dict[str, Any] | None) -> PendingFile:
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
    begin_file(path, storage_options).write_whole(data)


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
