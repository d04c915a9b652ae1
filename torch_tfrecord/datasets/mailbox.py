"""Memory that a worker lends its parent for one batch at a time, on Linux.

Fresh shared memory costs a page fault for every 4 kB on both sides, which is several times the work of reading
a batch. A box is used again and again. The parent copies the batch out, so nothing that was handed out is reused.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import secrets
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np

from torch_tfrecord import memory
from torch_tfrecord.dtypes import Array

_MOST_BOXES = 16
_HEADER_BYTES = 64  # a box starts with the seal of what it holds, or with `_EMPTY`
_EMPTY = bytes(16)


class Address(NamedTuple):
    path: str
    seal: bytes
    size: int


class _Box:
    def __init__(self, size: int) -> None:
        # Conda's Python has no os.memfd_create. The flag is MFD_CLOEXEC.
        self.size, descriptor = size, ctypes.CDLL(None).memfd_create(b"torch_tfrecord", 1)
        if descriptor < 0:
            raise OSError("memfd_create failed.")
        weakref.finalize(self, os.close, descriptor)
        os.ftruncate(descriptor, _HEADER_BYTES + size)
        self._memory, self._path = mmap.mmap(descriptor, 0), f"/proc/{os.getpid()}/fd/{descriptor}"

    @property
    def is_empty(self) -> bool:
        return self._memory[: len(_EMPTY)] == _EMPTY

    def lend(self, size: int) -> tuple[Address, Array]:
        self._memory[: len(_EMPTY)] = seal = secrets.token_bytes(len(_EMPTY))
        return Address(self._path, seal, size), np.frombuffer(self._memory, np.uint8, size, _HEADER_BYTES)


class Mailbox:
    """A worker's boxes. A sandbox may keep its parent out of /proc, so none is lent before a trial comes back."""

    def __init__(self) -> None:
        self._boxes: list[_Box] = []
        self._lock = threading.Lock()
        self._trial: _Box | None = None
        self.trial: Address | None = None
        with suppress(AttributeError, OSError, TypeError):
            self._trial = _Box(0)
            self.trial, _ = self._trial.lend(0)

    def lend(self, size: int) -> tuple[Address, Array] | None:
        if not (self._trial and self._trial.is_empty):
            return None
        with self._lock:
            self.trial = None
            self._boxes = [box for box in self._boxes if box.size >= size or not box.is_empty]
            if not any(box.is_empty for box in self._boxes) and len(self._boxes) < _MOST_BOXES:
                self._boxes.append(_Box(2 * size))  # pages that are never touched cost nothing
            return next((box.lend(size) for box in self._boxes if box.is_empty and box.size >= size), None)


@contextmanager
def _opened(address: Address) -> Iterator[int]:
    descriptor = os.open(address.path, os.O_RDWR | os.O_NONBLOCK)
    try:
        if os.pread(descriptor, len(_EMPTY), 0) != address.seal:
            raise OSError("This batch has been received before, or its worker has ended.")
        yield descriptor
        os.pwrite(descriptor, _EMPTY, 0)
    finally:
        os.close(descriptor)


def collect(address: Address) -> Array:
    """Copy a box's contents out, and give the box back."""
    contents, filled = memory.empty((address.size,), np.uint8), 0
    with _opened(address) as descriptor:
        while filled < address.size:  # one read gives 2 GiB at most
            filled += os.preadv(descriptor, [contents.data[filled:]], _HEADER_BYTES + filled)
    return contents
