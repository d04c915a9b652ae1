"""Memory that a worker lends its parent, one box for each large tensor, on Linux.

Fresh shared memory costs a page fault for every 4 kB on both sides, which is several times the work of reading
a batch. So a box is used again, but only once nothing in the parent can see its contents.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import secrets
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np

from torch_tfrecord import columns as memory
from torch_tfrecord.dtypes import Array

_MOST_BOXES = 128  # for a worker to have, and for a parent to hold: each takes a file descriptor or two
_HEADER_BYTES = 64  # a box starts with the seal of what is on its way, or with one of these
_EMPTY, _HELD = bytes(16), b"\xff" * 16


class Address(NamedTuple):
    path: str
    seal: bytes
    size: int


class _Box:
    def __init__(self) -> None:
        # Conda's Python has no os.memfd_create. The flag is MFD_CLOEXEC.
        descriptor = ctypes.CDLL(None).memfd_create(b"torch_tfrecord", 1)
        if descriptor < 0:
            raise OSError("memfd_create failed.")
        weakref.finalize(self, os.close, descriptor)
        os.ftruncate(descriptor, _HEADER_BYTES)
        self._memory, self._path = mmap.mmap(descriptor, 0), f"/proc/{os.getpid()}/fd/{descriptor}"
        self.size = self.turn = 0
        self._room: Callable[[], Array | None] = lambda: None  # what this process can see of it
        self._unsent: int | None = None  # where that starts, until it is sent

    @property
    def seal(self) -> bytes:
        return self._memory[: len(_EMPTY)]

    def suits(self, size: int) -> bool:
        return size // 2 <= self.size <= 2 * size and self.seal == _EMPTY and self._room() is None

    def room(self, size: int, turn: int) -> Array:
        if size != self.size:  # a tensor that is kept must hold no more than its own bytes
            self._memory.resize(_HEADER_BYTES + size)
        room = np.frombuffer(self._memory, np.uint8, size, _HEADER_BYTES)
        self.size, self.turn, self._room, self._unsent = size, turn, weakref.ref(room), room.ctypes.data
        return room

    def holds(self, start: int, size: int) -> bool:
        return start == self._unsent and size == self.size and self._room() is not None

    def send(self) -> Address:
        self._unsent = None
        self._memory[: len(_EMPTY)] = seal = secrets.token_bytes(len(_EMPTY))
        return Address(self._path, seal, self.size)


class Mailbox:
    """A worker's boxes. A sandbox may keep its parent out of /proc, so none is lent before a trial comes back."""

    def __init__(self) -> None:
        self._boxes: list[_Box] = []
        self._lock, self._turn = threading.RLock(), 0
        self._trial: _Box | None = None
        self.trial: Address | None = None
        with suppress(AttributeError, OSError, TypeError):
            self._trial = _Box()
            self.trial = self._trial.send()

    def room(self, size: int) -> Array | None:
        """Bytes in a box, if one can be had."""
        if not self._trial or self._trial.seal != _EMPTY:
            return None
        with self._lock, suppress(OSError):
            self.trial, self._turn = None, self._turn + 1
            # Boxes that are idle, or that the parent keeps, are let go. One that is on its way needs our descriptor.
            oldest = self._turn - _MOST_BOXES
            self._boxes = [box for box in self._boxes if box.turn > oldest or box.seal not in (_EMPTY, _HELD)]
            if fitting := [box for box in self._boxes if box.suits(size)]:
                return min(fitting, key=lambda box: abs(box.size - size)).room(size, self._turn)
            if len(self._boxes) < _MOST_BOXES:
                self._boxes.append(_Box())
                return self._boxes[-1].room(size, self._turn)
        return None

    def lend(self, contents: Array, given_up: bool = False) -> Address | None:
        """Contents that are in a box already, and that nothing here will touch again, are not copied."""
        with self._lock:
            if given_up and (address := self._send(contents)):
                return address
            if (room := self.room(len(contents))) is None:
                return None
            room.data[:] = contents.data  # NumPy would let go of the GIL, and wait long to get it back
            return self._send(room)

    def _send(self, room: Array) -> Address | None:
        start = room.ctypes.data
        return next((box.send() for box in self._boxes if box.holds(start, len(room))), None)


_held: dict[mmap.mmap, bool] = {}  # the boxes that tensors here are views of, and whether each may be given back
_mappings: weakref.WeakValueDictionary[str, mmap.mmap] = weakref.WeakValueDictionary()  # by path
_recent: weakref.WeakValueDictionary[int, deque[mmap.mmap]] = weakref.WeakValueDictionary()  # by process


def _keep_held_boxes() -> None:
    """After a fork two processes see them, and neither knows when the other has done."""
    _held.update(dict.fromkeys(list(_held), False))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_keep_held_boxes, after_in_parent=_keep_held_boxes, after_in_child=_keep_held_boxes)


@contextmanager
def _opened(address: Address) -> Iterator[int]:
    descriptor = os.open(address.path, os.O_RDWR | os.O_NONBLOCK)
    try:
        if os.pread(descriptor, len(_EMPTY), 0) != address.seal:
            raise OSError("This batch has been received before, or its worker has ended.")
        yield descriptor
    finally:
        os.close(descriptor)


def recent_mappings() -> deque[mmap.mmap]:
    """While somebody holds this, boxes are mapped and not copied, and those in use stay mapped.

    Mapping a box anew for each batch would cost as much as the copy. A tensor must not hold this: it is many boxes.
    """
    return _recent.setdefault(os.getpid(), deque(maxlen=2 * _MOST_BOXES))


def collect(address: Address) -> Array:
    """A box's contents. It goes back at once if they are a copy, or else when their last view has gone."""
    recent = _recent.get(os.getpid())
    if recent is None or len(_held) >= _MOST_BOXES:
        return _copy_out(address)
    mapping = _mappings.get(address.path)
    if mapping is None or mapping[: len(_HELD)] != address.seal or len(mapping) < _HEADER_BYTES + address.size:
        with _opened(address) as descriptor:
            _mappings[address.path] = mapping = mmap.mmap(descriptor, 0)
    recent.append(mapping)
    _held[mapping] = True
    mapping[: len(_HELD)] = _HELD
    # NumPy makes each view refer to the first array over foreign memory, so this one outlives them all.
    contents = np.frombuffer(mapping, np.uint8, address.size, _HEADER_BYTES)
    weakref.finalize(contents, _give_back, mapping).atexit = False
    return contents


def _give_back(mapping: mmap.mmap) -> None:
    if _held.pop(mapping):
        mapping[: len(_EMPTY)] = _EMPTY


def _copy_out(address: Address) -> Array:
    contents, filled = memory.empty((address.size,), np.uint8), 0
    with _opened(address) as descriptor:
        while filled < address.size:  # one read gives 2 GiB at most
            filled += os.preadv(descriptor, [contents.data[filled:]], _HEADER_BYTES + filled)
        os.pwrite(descriptor, _EMPTY, 0)
    return contents
