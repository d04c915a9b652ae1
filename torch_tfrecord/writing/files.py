"""Files that appear under their names whole, or not at all."""

from __future__ import annotations

import os
import posixpath
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from torch_tfrecord.errors import printable
from torch_tfrecord.storage.patterns import Path
from torch_tfrecord.writing.targets import Target, open_target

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
