"""Changing files on the local disk, or on anything that fsspec can write to."""

from __future__ import annotations

import glob
import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import IO, Any

from torch_tfrecord.errors import printable
from torch_tfrecord.storage.patterns import Path, open_store
from torch_tfrecord.storage.remote import RemoteStore
from torch_tfrecord.storage.stores import Store

_MOVES_AT_ONCE = 16


class Target(ABC):
    """Names are the store's own, and absolute."""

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
    def _is_object_store(self) -> bool:
        """Whether it has no folders, and moves a file by copying it. Those are the asynchronous ones."""
        system = self.store.system
        return bool(getattr(system, "fs", system).async_impl)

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
        system, copies = self.store.system, self._is_object_store

        def move(pair: tuple[str, str]) -> None:
            with self.errors(pair[1]):
                if copies:  # `mv` would list the folders for each file
                    system.cp_file(*pair)
                    system.rm_file(pair[0])
                else:
                    system.mv(*pair)

        with ThreadPoolExecutor(_MOVES_AT_ONCE if copies else 1) as pool:
            list(pool.map(move, moves))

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
