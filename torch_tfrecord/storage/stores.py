"""Where files are kept: the local disk, or anything that fsspec can open."""

from __future__ import annotations

import glob
import os
import posixpath
import stat
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from datetime import datetime
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch_tfrecord.errors import DataError

ATTEMPTS = 8  # for each remote request, with pauses that double
FIRST_PAUSE = 0.05


class Entry(NamedTuple):
    name: str  # as its store knows it
    size: int
    modified: float | None
    is_folder: bool
    version: str | None = None  # what an object store changes whenever the content does
    flaw: str | None = None  # why it cannot be read, which matters only if it is asked for

    @property
    def base(self) -> str:
        return os.path.basename(self.name)


class Store(ABC):
    remote: bool

    @abstractmethod
    def entry(self, name: str) -> Entry | None: ...

    @abstractmethod
    def glob(self, pattern: str) -> list[Entry]:
        """As in a shell, a wildcard does not lead into a folder whose name starts with a dot."""

    @abstractmethod
    def children(self, folder: str, wanted: Callable[[str], bool] = bool) -> list[Entry]:
        """The entries of a folder whose base names are `wanted`."""

    @abstractmethod
    def read(self, name: str, start: int, stop: int) -> bytes:
        """Some of a range of bytes: at least one byte, unless the file ends first."""

    @abstractmethod
    def path(self, name: str) -> str:
        """The name as users spell it."""

    def read_all(self, name: str, start: int, stop: int) -> bytes:
        parts = []
        while start < stop and (part := self.read(name, start, stop)):
            parts.append(part)
            start += len(part)
        return b"".join(parts)


class LocalStore(Store):
    remote = False

    def __init__(self) -> None:
        self._root = os.getcwd()  # relative names outlive a chdir, which Hydra and Ray both do

    def locate(self, name: str) -> str:
        return os.path.join(self._root, name)

    def entry(self, name: str) -> Entry | None:
        try:
            found = os.stat(self.locate(name))
        except (FileNotFoundError, NotADirectoryError):
            flaw = "it is a link to a file that does not exist. Fetch that file, or remove the link."
            return Entry(name, 0, None, False, flaw=flaw) if os.path.islink(self.locate(name)) else None
        entry = Entry(name, found.st_size, found.st_mtime, stat.S_ISDIR(found.st_mode))
        if entry.is_folder or stat.S_ISREG(found.st_mode):
            return entry
        return entry._replace(flaw="it is a pipe or a device, which cannot be read twice. Save it to a file first.")

    def _entries(self, names: Iterable[str]) -> list[Entry]:
        return [entry for name in names if (entry := self.entry(name))]

    def glob(self, pattern: str) -> list[Entry]:
        folder = os.path.dirname(pattern)
        while glob.has_magic(folder) and not os.path.isdir(self.locate(folder)):
            folder = os.path.dirname(folder)
        # A folder that exists is meant as it is spelled, brackets and all.
        pattern = glob.escape(folder) + pattern[len(folder) :].replace("[^", "[!")
        return self._entries(glob.glob(pattern, root_dir=self._root, recursive=True))

    def children(self, folder: str, wanted: Callable[[str], bool] = bool) -> list[Entry]:
        return self._entries(os.path.join(folder, base) for base in os.listdir(self.locate(folder)) if wanted(base))

    def read(self, name: str, start: int, stop: int) -> bytes:
        with open(self.locate(name), "rb") as file:
            file.seek(start)
            return file.read(stop - start)

    def path(self, name: str) -> str:
        return name


class RemoteStore(Store):
    """Connects on first use in each process, since a connection does not survive a fork."""

    remote = True

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        self._url, self._options = url, options
        self._connection: tuple[int, Any, str] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_connection": None}

    def _connect(self) -> tuple[int, Any, str]:
        if self._connection is None or self._connection[0] != os.getpid():
            from fsspec.core import url_to_fs

            system, name = url_to_fs(self._url, **self._options)
            system.invalidate_cache()
            self._connection = os.getpid(), system, name
        return self._connection

    @property
    def name(self) -> str:
        """The store's own name for the URL it was made from."""
        return self._connect()[2]

    @property
    def _system(self) -> Any:
        return self._connect()[1]

    def entry(self, name: str) -> Entry | None:
        try:
            return self._entry(self._system.info(name) | {"name": name})
        except FileNotFoundError:
            return None

    def glob(self, pattern: str) -> list[Entry]:
        named = [part for part in pattern.split("/") if part.startswith(".")]

        def is_hidden(part: str) -> bool:
            return part.startswith(".") and not any(part == own or fnmatchcase(part, own) for own in named)

        found = self._system.glob(pattern, detail=True).values()
        return [self._entry(info) for info in found if not any(map(is_hidden, info["name"].split("/")))]

    def children(self, folder: str, wanted: Callable[[str], bool] = bool) -> list[Entry]:
        found = {info["name"].rstrip("/"): info for info in self._system.ls(folder, detail=True)}
        found.pop(folder.rstrip("/"), None)
        return [self._entry(info) for name, info in found.items() if wanted(posixpath.basename(name))]

    def _entry(self, info: dict[str, Any]) -> Entry:
        name, is_folder = info["name"].rstrip("/"), info["type"] == "directory"
        if info.get("size") is None and not is_folder:  # an HTTP listing gives names only
            info = self._system.info(name)
            if info.get("size") is None:
                raise DataError("the server does not give its size. Copy it first.", path=self.path(name))
        modified = info.get("LastModified") or info.get("mtime")
        modified = modified.timestamp() if isinstance(modified, datetime) else modified
        version = str(info.get("ETag") or info.get("etag") or "").strip('"') or None
        return Entry(name, info.get("size") or 0, modified if isinstance(modified, float) else None, is_folder, version)

    def has_changed(self, entry: Entry) -> bool:
        """Ask the server again. One that does not answer is no evidence of a change."""
        try:
            self._system.invalidate_cache(entry.name)
            now = self.entry(entry.name)
        except Exception:
            return False
        return bool(
            now and (now.size != entry.size or (now.version and entry.version and now.version != entry.version))
        )

    def read(self, name: str, start: int, stop: int) -> bytes:
        for attempt in range(ATTEMPTS):
            # A connection that cannot last for one request may last for a smaller one.
            end = start + max((stop - start) >> attempt, 1)
            try:
                data = bytes(self._system.cat_file(name, start=start, end=end))
                if not data:
                    raise ConnectionError("no bytes came")
            except Exception as error:
                final = attempt == ATTEMPTS - 1 or isinstance(error, FileNotFoundError | PermissionError)
                if final:
                    cause = f"reading failed after {attempt + 1} attempts: {error!r}."
                    fix = "Check the connection and storage_options=, and that the file is still as it was."
                    raise DataError(f"{cause} {fix}", path=self.path(name), offset=start) from error
                time.sleep(FIRST_PAUSE * 2**attempt)
            else:
                if len(data) > end - start:
                    raise DataError("the server ignores byte ranges. Copy the file first.", path=self.path(name))
                return data
        raise AssertionError("the last attempt returns or raises")

    def path(self, name: str) -> str:
        return str(self._system.unstrip_protocol(name))


def open_store(path: str | os.PathLike[str], storage_options: dict[str, Any] | None) -> tuple[Store, str]:
    """The store that holds a path or URL, and its name there."""
    path = os.fspath(path).removeprefix("file://")
    if "://" not in path:
        return LocalStore(), os.path.expanduser(path)
    store = RemoteStore(path, storage_options or {})
    return store, store.name
