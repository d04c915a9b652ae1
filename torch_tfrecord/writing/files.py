"""Files that appear under their names whole, or not at all.

Changing files on the local disk, or on anything that fsspec can write to.
"""

from __future__ import annotations

import glob
import os
import posixpath
import re
import secrets
import shutil
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import IO, Any

from torch_tfrecord.errors import printable
from torch_tfrecord.storage.patterns import Path, open_store
from torch_tfrecord.storage.remote import RemoteStore
from torch_tfrecord.storage.stores import Store, StoreError

_MOVES_AT_ONCE = 16
COPY_SECONDS = 30  # that a store may take over a copy, and one more for each MB
_REPLACING_AT_ONCE = {"s3", "gs"}  # the stores whose copy leaves the old file in place until the new one is whole


class Target(ABC):
    """Names are the store's own, and absolute. Join them with slashes, which URLs need and Windows takes."""

    def __init__(self, store: Store) -> None:
        self.store = store

    def errors(self, name: str) -> AbstractContextManager[None]:
        """For calls on an open file."""
        return nullcontext()

    @abstractmethod
    def create(self, name: str) -> IO[bytes]:
        """Open a new file."""

    @abstractmethod
    def make_folder(self, folder: str) -> None: ...

    @abstractmethod
    def move(self, moves: Iterable[tuple[str, str]]) -> None:
        """Each file appears whole under its new name. None is still moving when this returns or raises."""

    @abstractmethod
    def remove(self, name: str) -> None:
        """Remove a file or a whole folder, if it is there."""

    @abstractmethod
    def names(self, folder: str) -> list[str]:
        """What a folder holds now, if it is there."""

    def write_back(self, file: IO[bytes]) -> None:  # noqa: B027
        """Begin to put what has been written on its medium."""

    def sync(self, file: IO[bytes]) -> None:  # noqa: B027
        """Make a file last through a power cut."""

    def sync_folder(self, folder: str) -> None:  # noqa: B027
        """The same for the moves in a folder."""


class Disk(Target):
    def create(self, name: str) -> IO[bytes]:
        return open(name, "xb")

    def make_folder(self, folder: str) -> None:
        os.makedirs(folder, exist_ok=True)

    def move(self, moves: Iterable[tuple[str, str]]) -> None:
        for source, target in moves:
            os.replace(source, target)

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            shutil.rmtree(name) if os.path.isdir(name) else os.remove(name)

    def names(self, folder: str) -> list[str]:
        return sorted(os.listdir(folder)) if os.path.isdir(folder) else []

    def write_back(self, file: IO[bytes]) -> None:
        if hasattr(os, "posix_fadvise"):  # Linux takes this as its cue, so the disk works while we encode
            with suppress(OSError):
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def sync(self, file: IO[bytes]) -> None:
        file.flush()
        os.fsync(file.fileno())

    def sync_folder(self, folder: str) -> None:
        with suppress(OSError):  # not every system allows it
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


class Remote(Target):
    store: RemoteStore

    @property
    def _innermost(self) -> Any:
        return getattr(self.store.system, "fs", self.store.system)

    @property
    def _is_object_store(self) -> bool:
        """Whether it has no folders, and moves a file by copying it. Those are the asynchronous ones."""
        return bool(self._innermost.async_impl)

    def errors(self, name: str) -> AbstractContextManager[None]:
        return self.store.errors(name)

    def create(self, name: str) -> IO[bytes]:
        with self.errors(name):
            file: IO[bytes] = self.store.system.open(name, "wb")
        return file

    def make_folder(self, folder: str) -> None:
        if not self._is_object_store:  # s3fs would make a bucket of a misspelled name
            with self.errors(folder):
                self.store.system.makedirs(folder, exist_ok=True)

    def move(self, moves: Iterable[tuple[str, str]]) -> None:
        if self._is_object_store:
            with ThreadPoolExecutor(_MOVES_AT_ONCE) as pool:
                list(pool.map(lambda pair: self._replace(*pair), moves))
        else:
            for source, target in moves:
                self._replace(source, target)

    def _replace(self, source: str, target: str) -> None:
        """A file that is in the way steps aside until its successor is there, on stores that need it.

        SMB and WebHDFS do not rename over a file. Azure empties it as soon as a copy starts.
        """
        if not self._is_object_store:
            try:
                return self._move(source, target)
            except OSError:
                if self._size(source) is None or self._size(target) is None:
                    raise
        elif _REPLACING_AT_ONCE & set(self._innermost.protocol) or self._size(target) is None:
            return self._move(source, target)
        folder, base = posixpath.split(target)
        aside = posixpath.join(folder, f".{base[:50]}.{secrets.token_hex(4)}.old")
        old_size = self._size(target)
        try:
            self._move(target, aside)
            self._move(source, target)
        except BaseException:
            if self._size(aside) == old_size:
                self.remove(target)
                self._move(aside, target)
            else:
                self.remove(aside)
            raise
        self.remove(aside)
        return None

    def _move(self, source: str, target: str) -> None:
        system = self.store.system
        if self._is_object_store:  # `mv` would list the folders for each file, and not wait for the copy
            size = self._size(source)
            with self.errors(target):
                system.cp_file(source, target)
            self._await_copy(target, size or 0)
            with self.errors(target):
                system.rm_file(source)
        else:
            with self.errors(target):
                system.mv(source, target)
            if self._size(source) is not None:  # fsspec does not read WebHDFS's answer
                cause = "the store did not rename a file to this name. Check the rights to the folder."
                raise StoreError(cause, path=self.store.path(target))

    def _await_copy(self, name: str, size: int) -> None:
        """Azure answers before it has copied. Until then the new file is empty."""
        seconds = COPY_SECONDS + size / 1e6
        deadline, pause = time.monotonic() + seconds, 0.01
        while self._size(name) != size:
            if time.monotonic() > deadline:
                cause = f"the store has not finished a copy to this name in {seconds:.0f} seconds. Write it again."
                raise StoreError(cause, path=self.store.path(name))
            time.sleep(pause)
            pause = min(2 * pause, 1)

    def _size(self, name: str) -> int | None:
        """Of the file as it is now, if there is one."""
        self.store.forget(name)
        entry = self.store.entry(name)
        return entry.size if entry and not entry.is_folder else None

    def remove(self, name: str) -> None:
        self.store.system.invalidate_cache()
        with suppress(FileNotFoundError), self.errors(name):
            self.store.system.rm(name, recursive=True)

    def names(self, folder: str) -> list[str]:
        self.store.system.invalidate_cache()
        try:
            return sorted(entry.base for entry in self.store.children(folder))
        except FileNotFoundError:
            return []


def target_for(store: Store, name: str) -> tuple[Target, str]:
    """Where a store's file is written, and its name there."""
    if not isinstance(store, RemoteStore):
        return Disk(store), os.path.abspath(name)
    if glob.has_magic(name):  # fsspec would take it for a pattern when it moves or removes files
        raise ValueError(f"{printable(store.path(name))}: a URL to write must not hold *, ? or [. Choose another.")
    return Remote(store), name


def open_target(path: Path, storage_options: dict[str, Any] | None) -> tuple[Target, str]:
    return target_for(*open_store(path, storage_options))


_WRITE_BACK_BYTES = 2**22


def with_slashes(path: Path) -> str:
    """On Windows, `os.path.join` puts backslashes in a URL. Only a user's name may keep one."""
    user, at, rest = os.fspath(path).rpartition("@")
    return user + at + rest.replace(os.path.sep, "/") if "://" in user + rest else os.fspath(path)


def hidden_beside(name: str) -> str:
    """A new name that no pattern takes for a shard."""
    return posixpath.join(os.path.dirname(name), f"{_hidden_stem(name)}.{secrets.token_hex(4)}.partial")


def leftovers_beside(target: Target, name: str) -> list[str]:
    """What other writers of `name` are working on, or left behind when they were killed."""
    folder, hidden = os.path.dirname(name), re.compile(re.escape(_hidden_stem(name)) + r"\.\w{8}\.partial")
    return [target.store.path(posixpath.join(folder, base)) for base in target.names(folder) if hidden.fullmatch(base)]


def _hidden_stem(name: str) -> str:
    return "." + os.path.basename(name)[:50]  # a name may have 255 bytes, and a character four


class PendingFile:
    """Written under the name `hidden`, which `commit` changes to `name`. Any failure discards it."""

    def __init__(self, target: Target, name: str, hidden: str) -> None:
        self._target, self._name, self._hidden = target, name, hidden
        self.path, self.hidden_path = target.store.path(name), target.store.path(hidden)
        self.size, self.tail, self.closed = 0, b"", False
        self._file = target.create(hidden)

    def write(self, data: bytes | bytearray) -> None:
        with self.guarded(), self._target.errors(self._name):
            self._file.write(data)
            self.size, self.tail = self.size + len(data), (self.tail + data[-8:])[-8:]
            if self.size % _WRITE_BACK_BYTES < len(data):
                self._target.write_back(self._file)

    def close(self) -> None:
        """Finish the file under its hidden name."""
        with self.guarded(), self._target.errors(self._name):
            self._target.sync(self._file)
            self._file.close()
            self.closed = True

    def commit(self) -> None:
        self.close()
        with self.guarded():
            self._target.move([(self._hidden, self._name)])

    def put(self, data: bytes) -> None:
        """Write a whole file, so that it lasts through a power cut."""
        self.write(data)
        self.commit()
        self._target.sync_folder(os.path.dirname(self._name))

    @contextmanager
    def guarded(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.discard()
            if isinstance(error, OSError) and error.errno and error.filename is None:
                error.filename = self.path  # "No space left on device" does not say which device
            raise

    def discard(self) -> None:
        """Each step may fail as the write did, and must not hide that error."""
        self.closed = True
        with suppress(Exception):
            self._file.close()
        with suppress(Exception):
            self._target.remove(self._hidden)


def replacing(path: Path, storage_options: dict[str, Any] | None) -> PendingFile:
    """What will replace the file at a user's path or URL."""
    target, name = open_target(with_slashes(path), storage_options)
    found, shown = target.store.entry(name), printable(target.store.path(name))
    if (found and found.is_folder) or not os.path.basename(path):
        raise IsADirectoryError(f"{shown} is a folder. Pass the name of the file to write.")
    if found and found.flaw and os.path.exists(name):
        raise ValueError(f"{shown} is a pipe or a device. Pass the name of a file to write.")
    target.make_folder(os.path.dirname(name))
    return PendingFile(target, name, hidden_beside(name))


def write_file(path: Path, data: bytes, storage_options: dict[str, Any] | None = None) -> None:
    """Replace a file, on any store, in one step."""
    replacing(path, storage_options).put(data)
