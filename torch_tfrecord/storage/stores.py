"""Where files are kept: what every store does, and the local disk."""

from __future__ import annotations

import errno
import glob
import os
import re
import stat
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from io import FileIO
from typing import NamedTuple

from torch_tfrecord.errors import MissingShardError
from torch_tfrecord.storage.failures import Refused

UNLISTED = "The pattern leads into this folder, which may hold shards. If it holds none, leave it out of the pattern."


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


def as_in_shell(pattern: str, is_folder: Callable[[str], bool]) -> str:
    """The pattern as Python and fsspec must be given it. A folder that exists is meant as spelled, brackets and all."""
    folder = os.path.dirname(pattern)
    while glob.has_magic(folder) and not is_folder(folder):
        folder = os.path.dirname(folder)
    parts = pattern[len(folder) :].replace("[^", "[!").split("/")
    return glob.escape(folder) + "/".join(part if part == "**" else re.sub(r"\*+", "*", part) for part in parts)


class Store(ABC):
    remote: bool
    origin = ""  # the host or archive, where names leave that out. It may hold a secret.

    def signed(self, name: str) -> str:
        """The name with any secret that the user's URL had."""
        return name

    @abstractmethod
    def entry(self, name: str) -> Entry | None: ...

    @abstractmethod
    def glob(self, pattern: str, also: str | None = None) -> list[Entry]:
        """As in a shell, a wildcard does not lead into a folder whose name starts with a dot.

        `also` is a second pattern for the last part. A folder that cannot be listed is an error.
        """

    @abstractmethod
    def children(self, folder: str, wanted: Callable[[str], bool] = bool) -> list[Entry]:
        """The entries of a folder whose base names are `wanted`."""

    @abstractmethod
    def read(self, name: str, start: int, stop: int) -> bytes:
        """Some of a range of bytes: at least one byte, unless the file ends first."""

    @abstractmethod
    def path(self, name: str) -> str:
        """The name as users spell it, less its secrets."""

    def url(self, name: str) -> str:
        """The same with its secrets, to sort and compare by."""
        return self.path(name)

    def readable_children(self, folder: str, wanted: Callable[[str], bool] = bool) -> list[Entry]:
        """No entries, if the folder is absent or may not be listed."""
        try:
            return self.children(folder, wanted)
        except (PermissionError, FileNotFoundError, NotADirectoryError):
            return []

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
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.EINVAL):  # the last is Windows's, for a wildcard
                raise
            flaw = "it is a link to a file that does not exist. Fetch that file, or remove the link."
            return Entry(name, 0, None, False, flaw=flaw) if os.path.islink(self.locate(name)) else None
        entry = Entry(name, found.st_size, found.st_mtime, stat.S_ISDIR(found.st_mode))
        if entry.is_folder or stat.S_ISREG(found.st_mode):
            return entry
        return entry._replace(flaw="it is a pipe or a device, which cannot be read twice. Save it to a file first.")

    def _entries(self, names: Iterable[str]) -> list[Entry]:
        return [entry for name in names if (entry := self.entry(name))]

    def glob(self, pattern: str, also: str | None = None) -> list[Entry]:
        pattern = as_in_shell(pattern, lambda name: os.path.isdir(self.locate(name)))
        self._require_listable(pattern.rstrip("/"))
        names = self._glob(pattern) + (self._glob(os.path.join(os.path.dirname(pattern), also)) if also else [])
        return self._entries(dict.fromkeys(names))

    def _glob(self, pattern: str) -> list[str]:
        return glob.glob(pattern, root_dir=self._root, recursive=True)

    def _require_listable(self, pattern: str) -> None:
        """Python's glob passes over a folder that it may not enter. Each disk has a lost+found, which holds no data."""
        folder, base = os.path.split(pattern)
        searched = pattern if base == "**" else folder
        if glob.has_magic(searched):
            self._require_listable(folder)
            mode = os.R_OK | os.X_OK if glob.has_magic(base) else os.X_OK
            for name in self._glob(os.path.join(searched, "")):
                if not os.access(self.locate(name), mode) and "lost+found" not in name:
                    raise Refused(f"access is refused. {UNLISTED}", path=name)

    def children(self, folder: str, wanted: Callable[[str], bool] = bool) -> list[Entry]:
        return self._entries(os.path.join(folder, base) for base in os.listdir(self.locate(folder)) if wanted(base))

    def open(self, name: str) -> FileIO:
        try:
            return FileIO(self.locate(name))
        except FileNotFoundError:
            cause = "the file was deleted or moved while in use. Restore it, or make the dataset again."
            raise MissingShardError(cause, path=name) from None

    def read(self, name: str, start: int, stop: int) -> bytes:
        with self.open(name) as file:
            file.seek(start)
            return file.read(stop - start)

    def path(self, name: str) -> str:
        return name
