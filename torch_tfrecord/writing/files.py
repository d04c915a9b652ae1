"""Files that appear under their names whole, or not at all."""

from __future__ import annotations

import os
import secrets
from contextlib import suppress

from torch_tfrecord.storage.patterns import Path


def local_path(path: Path) -> str:
    path = os.path.expanduser(os.fspath(path))
    if "://" in path:
        raise ValueError(f"{path}: only local files can be written. Write to a folder, then upload it.")
    return path


def hidden_beside(path: str) -> str:
    """A new name that no pattern takes for a shard."""
    folder, base = os.path.split(os.path.abspath(path))
    return os.path.join(folder, f".{base[:100]}.{secrets.token_hex(4)}.partial")


def sync_folder(folder: str) -> None:
    """Make renames last through a power cut, on the systems that allow it."""
    with suppress(OSError):
        descriptor = os.open(folder or ".", os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class PendingFile:
    """Written under a hidden name until `commit`. Any failure discards it."""

    def __init__(self, path: str) -> None:
        self.path, self.hidden = os.path.abspath(path), hidden_beside(path)
        if os.path.isdir(path):
            raise IsADirectoryError(f"{path} is a folder. Pass the name of the file to write.")
        os.makedirs(os.path.dirname(self.path), exist_ok=True)
        self._file = open(self.hidden, "xb", buffering=2**18)  # noqa: SIM115

    @property
    def closed(self) -> bool:
        return self._file.closed

    def write(self, data: bytes) -> None:
        try:
            self._file.write(data)
        except BaseException:
            self.discard()
            raise

    def commit(self) -> None:
        try:
            self._file.flush()
            os.fsync(self._file.fileno())
            self._file.close()
            os.replace(self.hidden, self.path)
        except BaseException:
            self.discard()
            raise

    def discard(self) -> None:
        with suppress(OSError):  # closing flushes, which fails again on a full disk
            self._file.close()
        with suppress(FileNotFoundError):
            os.remove(self.hidden)


def write_file(path: str, data: bytes) -> None:
    file = PendingFile(path)
    file.write(data)
    file.commit()
