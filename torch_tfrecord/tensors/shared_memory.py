"""Shared memory that carries large tensors from a worker to its parent, and is then used again. Linux only.

Fresh shared memory costs a page fault for every 4 kB on both sides, which is several times the work of reading a
batch. So a worker keeps a pool of segments, one for each large tensor on its way. A segment is an anonymous file,
which the parent opens as /proc/<worker>/fd/<n>. Its header tells both processes what state it is in:

    _FREE           The worker may fill it.
    a random token  It has been sent. The parent gets the same token, and so can tell that these are its bytes.
    _HELD           Tensors in the parent are views of it. It becomes free when the last of them has gone.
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

from torch_tfrecord.columns import empty
from torch_tfrecord.dtypes import Array

_MAX_SEGMENTS = 128  # in a worker's pool, and held by a parent: each takes a file descriptor or two
_HEADER_BYTES = 64
_TOKEN_BYTES = 16
_FREE, _HELD = bytes(_TOKEN_BYTES), b"\xff" * _TOKEN_BYTES


class Address(NamedTuple):
    """What the parent needs to receive the contents of a segment, once."""

    path: str
    token: bytes
    size: int


# In the worker


class SegmentPool:
    """A worker's segments.

    A sandbox may keep the parent out of /proc. So messages carry `probe`, the address of an empty segment, and the pool
    gives out nothing until the parent has received that one.
    """

    def __init__(self) -> None:
        self._segments: list[_Segment] = []
        self._lock = threading.RLock()
        self._requests = 0  # counts the calls of `allocate`, as a clock for how long a segment has been idle
        self._probe_segment: _Segment | None = None
        self.probe: Address | None = None
        with suppress(AttributeError, OSError, TypeError):  # this system has no memfd_create
            self._probe_segment = _Segment()
            self.probe = self._probe_segment.send()

    def allocate(self, size: int) -> Array | None:
        """Return an array of `size` bytes that lies in a segment, or None if no segment can be had."""
        if not self._probe_segment or self._probe_segment.header != _FREE:
            return None
        with self._lock, suppress(OSError):
            self.probe = None
            self._requests += 1
            # Drop the segments that have long been idle or held. One that is on its way still needs our descriptor.
            long_ago = self._requests - _MAX_SEGMENTS
            self._segments = [
                segment
                for segment in self._segments
                if segment.last_used > long_ago or segment.header not in (_FREE, _HELD)
            ]
            if reusable := [segment for segment in self._segments if segment.is_free_for(size)]:
                closest = min(reusable, key=lambda segment: abs(segment.size - size))
                return closest.allocate(size, self._requests)
            if len(self._segments) < _MAX_SEGMENTS:
                self._segments.append(_Segment())
                return self._segments[-1].allocate(size, self._requests)
        return None

    def send(self, contents: Array, disposable: bool = False) -> Address | None:
        """Copy bytes into a segment, and return its address for the parent. Returns None if no segment can be had.

        `disposable` says that the worker will not touch them again. If they lie in a segment, they then need no copy.
        """
        with self._lock:
            if disposable and (address := self._send_in_place(contents)):
                return address
            if (target := self.allocate(len(contents))) is None:
                return None
            target.data[:] = contents.data  # a copy by NumPy would release the GIL, and wait long to get it back
            return self._send_in_place(target)

    def _send_in_place(self, contents: Array) -> Address | None:
        pointer = contents.ctypes.data
        return next((segment.send() for segment in self._segments if segment.holds(pointer, len(contents))), None)


class _Segment:
    """One anonymous file, mapped in the worker: a header, and then `size` bytes of contents."""

    def __init__(self) -> None:
        # Conda's Python has no os.memfd_create. The flag is MFD_CLOEXEC.
        descriptor = ctypes.CDLL(None).memfd_create(b"torch_tfrecord", 1)
        if descriptor < 0:
            raise OSError("memfd_create failed.")
        weakref.finalize(self, os.close, descriptor)
        os.ftruncate(descriptor, _HEADER_BYTES)
        self._memory = mmap.mmap(descriptor, 0)
        self._path = f"/proc/{os.getpid()}/fd/{descriptor}"
        self.size = self.last_used = 0
        self._contents: Callable[[], Array | None] = lambda: None  # a weak reference to the worker's array over it
        self._unsent_pointer: int | None = None  # where that array starts, until it is sent

    @property
    def header(self) -> bytes:
        return self._memory[:_TOKEN_BYTES]

    def is_free_for(self, size: int) -> bool:
        """Whether the segment is within a factor of two of `size`, and neither process can see its contents."""
        return size // 2 <= self.size <= 2 * size and self.header == _FREE and self._contents() is None

    def allocate(self, size: int, now: int) -> Array:
        if size != self.size:  # a tensor that the user keeps must hold no more than its own bytes
            self._memory.resize(_HEADER_BYTES + size)
        contents = np.frombuffer(self._memory, np.uint8, size, _HEADER_BYTES)
        self.size, self.last_used = size, now
        self._contents, self._unsent_pointer = weakref.ref(contents), contents.ctypes.data
        return contents

    def holds(self, pointer: int, size: int) -> bool:
        """Whether the `size` bytes at `pointer` are exactly the segment's contents, and have not been sent."""
        return pointer == self._unsent_pointer and size == self.size and self._contents() is not None

    def send(self) -> Address:
        self._unsent_pointer = None
        self._memory[:_TOKEN_BYTES] = token = secrets.token_bytes(_TOKEN_BYTES)
        return Address(self._path, token, self.size)


# In the parent

_held: dict[mmap.mmap, bool] = {}  # the segments that tensors here are views of, and whether each may be freed
_mappings: weakref.WeakValueDictionary[str, mmap.mmap] = weakref.WeakValueDictionary()  # by path
_recent: weakref.WeakValueDictionary[int, deque[mmap.mmap]] = weakref.WeakValueDictionary()  # by process id


def recent_mappings() -> deque[mmap.mmap]:
    """Return the cache of this process's latest mappings. Only while somebody holds it does `receive` map segments.

    Mapping a segment anew for each batch would cost as much as copying it, so the cache keeps it mapped for its next
    use. A tensor must not hold the cache, which would keep many segments alive.
    """
    return _recent.setdefault(os.getpid(), deque(maxlen=2 * _MAX_SEGMENTS))


def receive(address: Address) -> Array:
    """Return a segment's contents: as a view, which frees the segment when it has gone, or else as a copy."""
    recent = _recent.get(os.getpid())
    if recent is None or len(_held) >= _MAX_SEGMENTS:
        return _copy_and_free(address)
    mapping = _mappings.get(address.path)
    # A cached mapping may be of an earlier segment at this path, or from before the segment grew.
    if mapping is None or mapping[:_TOKEN_BYTES] != address.token or len(mapping) < _HEADER_BYTES + address.size:
        with _open_segment(address) as descriptor:
            _mappings[address.path] = mapping = mmap.mmap(descriptor, 0)
    recent.append(mapping)
    _held[mapping] = True
    mapping[:_TOKEN_BYTES] = _HELD
    # NumPy makes each view refer to the first array over foreign memory, so this one outlives them all.
    contents = np.frombuffer(mapping, np.uint8, address.size, _HEADER_BYTES)
    weakref.finalize(contents, _free, mapping).atexit = False
    return contents


@contextmanager
def _open_segment(address: Address) -> Iterator[int]:
    descriptor = os.open(address.path, os.O_RDWR | os.O_NONBLOCK)
    try:
        if os.pread(descriptor, _TOKEN_BYTES, 0) != address.token:
            raise OSError("This batch has been received before, or its worker has ended.")
        yield descriptor
    finally:
        os.close(descriptor)


def _copy_and_free(address: Address) -> Array:
    contents, copied = empty((address.size,), np.uint8), 0
    with _open_segment(address) as descriptor:
        while copied < address.size:  # one read gives 2 GiB at most
            copied += os.preadv(descriptor, [contents.data[copied:]], _HEADER_BYTES + copied)
        os.pwrite(descriptor, _FREE, 0)
    return contents


def _free(mapping: mmap.mmap) -> None:
    if _held.pop(mapping):
        mapping[:_TOKEN_BYTES] = _FREE


def _never_free_held() -> None:
    """After a fork two processes see the held segments, and neither knows when the other has done with them."""
    _held.update(dict.fromkeys(list(_held), False))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_never_free_held, after_in_parent=_never_free_held, after_in_child=_never_free_held)
