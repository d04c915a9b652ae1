"""Files that appear under their names whole, or not at all."""

from __future__ import annotations

import glob
import os
import secrets
from contextlib import suppress
from typing import NoReturn

from torch_tfrecord.errors import printable
from torch_tfrecord.storage.patterns import Path


def local_path(path: Path) -> str:
    path = os.path.expanduser(os.fspath(path).removeprefix("file://"))
    if "://" in path:
        raise ValueError(f"{printable(path)}: only local files can be written. Write to a folder, then upload it.")
    return path


def hidden_beside(path: str) -> str:
    """A new name that no pattern takes for a shard."""
    return f"{_hidden_stem(path)}.{secrets.token_hex(4)}.partial"


def leftovers_beside(path: str) -> list[str]:
    """What other writers of `path` are working on, or left behind when they were killed."""
    return sorted(glob.glob(f"{glob.escape(_hidden_stem(path))}.????????.partial"))


def _hidden_stem(path: str) -> str:
    folder, base = os.path.split(os.path.abspath(path))
    return os.path.join(folder, "." + base[:50])  # a name may have 255 bytes, and a character four


def sync_folder(folder: str) -> None:
    """Make renames last through a power cut, on the systems that allow it."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class PendingFile:
    """Written under a hidden name until `commit`. Any failure discards it."""

    def __init__(self, path: str) -> None:
        self.path, self.hidden = os.path.abspath(path), hidden_beside(path)
        if os.path.isdir(path) or not os.path.basename(path):
            raise IsADirectoryError(f"{printable(path)} is a folder. Pass the name of the file to write.")
        if os.path.exists(path) and not os.path.isfile(path):
            raise ValueError(f"{printable(path)} is a pipe or a device. Pass the name of a file to write.")
        os.makedirs(os.path.dirname(self.path), exist_ok=True)
        self._file = open(self.hidden, "xb", buffering=2**18)  # noqa: SIM115

    @property
    def closed(self) -> bool:
        return self._file.closed

    def write(self, data: bytes) -> None:
        try:
            self._file.write(data)
        except BaseException as error:
            self._fail(error)

    def commit(self) -> None:
        try:
            self._file.flush()
            os.fsync(self._file.fileno())
            self._file.close()
            os.replace(self.hidden, self.path)
        except BaseException as error:
            self._fail(error)

    def _fail(self, error: BaseException) -> NoReturn:
        self.discard()
        if isinstance(error, OSError) and error.errno and error.filename is None:
            error.filename = self.path  # "No space left on device" does not say which device
        raise error

    def discard(self) -> None:
        with suppress(OSError):  # closing flushes, which fails again on a full disk
            self._file.close()
        with suppress(FileNotFoundError):
            os.remove(self.hidden)


def write_file(path: str, data: bytes) -> None:
    file = PendingFile(path)
    file.write(data)
    file.commit()
