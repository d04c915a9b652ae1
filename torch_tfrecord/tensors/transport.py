"""Carries batches from a DataLoader's worker to its parent, in one message however many tensors they have.

Torch sends each tensor as fresh shared memory, at about a millisecond and a file descriptor each. So we pickle two
types in our own way when they enter a multiprocessing queue: `WorkerBatch`, under torch's loader, and `Message`, under
ours. Tensors of up to `SENT_BYTES` travel inside the pickle. A larger one takes the first of these ways that is open:
a segment, torch's shared memory, or the pickle after all. Each arrives with memory of its own.

A *segment* is shared memory that is used again, on Linux only. Fresh shared memory costs a page fault for every 4 kB on
both sides, which is several times the work of reading a batch. So a worker keeps a pool of segments, one for each large
tensor on its way. Each is an anonymous file, which the parent opens as /proc/<worker>/fd/<n>. Its header tells both
processes what state it is in:

    _FREE           The worker may fill it.
    a random token  It has been sent. The parent gets the same token, and so can tell that these are its bytes.
    _HELD           Tensors in the parent are views of it. It becomes free when the last of them has gone.
"""

from __future__ import annotations

import ctypes
import functools
import io
import mmap
import operator
import os
import pickle
import secrets
import threading
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.multiprocessing.reductions import reduce_tensor
from torch.utils.data import get_worker_info

from torch_tfrecord import columns
from torch_tfrecord.columns import SENT_BYTES, SMALL_BYTES, Columns, empty
from torch_tfrecord.dtypes import Array
from torch_tfrecord.padding import Padding
from torch_tfrecord.tensors import internals
from torch_tfrecord.tensors.conversion import batch_parts, batches_from_parts, to_array, to_tensor

_MAX_PIPE_BYTES = 2**15  # up to this size, a pickle crosses quicker through the queue's pipe than in a segment

_MAX_SEGMENTS = 128  # in a worker's pool, and held by a parent: each takes a file descriptor or two
_HEADER_BYTES = 64
_TOKEN_BYTES = 16
_FREE, _HELD = bytes(_TOKEN_BYTES), b"\xff" * _TOKEN_BYTES


class WorkerBatch(dict[str, Any]):
    """A batch inside a worker, whose type makes the queue pickle it in our way. It arrives as a plain dict."""

    def __copy__(self) -> WorkerBatch:
        return WorkerBatch(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """Serves every pickler but the queue's."""
        return dict, (dict(self),)


def for_parent(batch: Any) -> Any:
    """In a worker, turn a plain dict into a `WorkerBatch`. Otherwise return the batch as it is."""
    return WorkerBatch(batch) if type(batch) is dict and get_worker_info() else batch


@dataclass
class Message:
    """Several batches, of any structure, that cross from a worker together.

    The parent maps their large tensors and does not copy them. That is quickest if it holds each message until the next
    has come, since the segments then stay mapped.
    """

    items: list[Any]
    extra: Any  # what the sender has to say about the items, which is not pinned
    mappings: object = None  # in the parent, `_recent_mappings()`

    def pin_memory(self) -> Message:
        """Called by torch's loader under `pin_memory=True`."""
        return Message(internals.pinned(self.items), self.extra, self.mappings)


def deferred_batches(decoded: Columns, padding: Padding, size: int) -> list[Any]:
    """Return a placeholder for each batch of `to_batches`. Sent in a `Message`, they arrive as those batches.

    The worker pads, but small columns cross whole, once for all the batches, and the parent cuts them into tensors.
    The worker then spends nothing on each small tensor, which is most of the cost of a wide table. Large arrays may be
    sent without a copy, so the caller must not use the columns again.
    """
    if get_worker_info():  # from here on, large arrays are decoded straight into segments
        columns.shared_allocator = _segment_pool(os.getpid()).allocate
    parts, starts = batch_parts(decoded, padding, size)
    for name, part in parts.items():
        # Large batches are cut here, or the parent would copy them again to cut them.
        if isinstance(part, np.ndarray) and part[:size].nbytes > SMALL_BYTES:
            parts[name] = [to_tensor(part[start : start + size]) for start in starts]
    parts = {name: list(map(_mark_disposable, part)) if type(part) is list else part for name, part in parts.items()}
    batches = _CallOnLoad(batches_from_parts, parts, starts)
    return [_CallOnLoad(operator.getitem, batches, number) for number in range(len(starts))]


def compact_for_pickle(value: Any) -> Any:
    """Return something that any pickle loads as `value`, but that holds only the bytes of its tensors.

    Torch would store all the memory that a tensor is a view of.
    """
    if type(value) in (list, tuple):
        return type(value)(map(compact_for_pickle, value))
    if type(value) is dict:
        return {key: compact_for_pickle(item) for key, item in value.items()}
    if not isinstance(value, torch.Tensor):
        return value
    array = to_array(value) if type(value) is torch.Tensor else None
    if array is None or array.nbytes > SENT_BYTES:
        return _detached_copy(value)
    return _CallOnLoad(_rebuild, *_rebuild_arguments(array, bytearray))


# Pickling one tensor


class _CallOnLoad:
    """Is unpickled as the result of `function(*arguments)`."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


class _TensorPickler(ForkingPickler):
    """The queue's pickler, but with our ways for plain tensors. Those that NumPy cannot view go by torch's way."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not torch.Tensor:
            return NotImplemented
        array = to_array(value)
        if array is None:
            return reduce_tensor(_detached_copy(value))
        return _rebuild, _rebuild_arguments(array, _outside_pickle if array.nbytes > SENT_BYTES else _inside_pickle)


@dataclass
class _Disposable:
    """A large array that the worker will not touch again, and so need not copy. It is unpickled as a tensor."""

    array: Array

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, _rebuild_arguments(self.array, functools.partial(_outside_pickle, disposable=True))


def _mark_disposable(value: Any) -> Any:
    array = to_array(value) if isinstance(value, torch.Tensor) and value.nbytes > SENT_BYTES else None
    return value if array is None else _Disposable(array)


def _detached_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _rebuild_arguments(array: Any, carry: Callable[[Any], Any]) -> tuple[Any, ...]:
    """Describe an array for `_rebuild`. `carry` takes its bytes, and returns what is pickled in their place."""
    if array.flags.c_contiguous:
        return array.shape, array.dtype, carry(pickle.PickleBuffer(array)), None
    array = array.copy("K")  # keeps channels_last
    return array.shape, array.dtype, carry(pickle.PickleBuffer(array.ravel("K"))), array.strides


def _rebuild(shape: tuple[int, ...], dtype: Any, contents: Any, strides: tuple[int, ...] | None) -> torch.Tensor:
    return to_tensor(np.ndarray(shape, dtype, contents, 0, strides))


def _inside_pickle(contents: pickle.PickleBuffer) -> Any:
    return contents


def _outside_pickle(contents: pickle.PickleBuffer, disposable: bool = False) -> Any:
    """Put bytes in shared memory, and return something that is unpickled as them. With none to be had, copy them."""
    flat = np.frombuffer(contents.raw(), np.uint8)
    with suppress(OSError, RuntimeError):
        if address := _segment_pool(os.getpid()).send(flat, disposable):
            return _CallOnLoad(_receive, address)
        if len(flat) > SENT_BYTES and get_worker_info():
            return _CallOnLoad(_from_torch_storage, _to_torch_storage(flat))
    return bytearray(contents)


@functools.cache
def _segment_pool(process_id: int) -> _SegmentPool:
    """Return a process's pool. It is cached by process, so that a forked child does not use its parent's."""
    return _SegmentPool()


def _to_torch_storage(contents: Array) -> Any:
    return torch.from_numpy(contents).share_memory_().untyped_storage()


def _from_torch_storage(storage: torch.UntypedStorage) -> Array:
    return torch.empty(0, dtype=torch.uint8).set_(storage).numpy()


# Pickling all that is put in the queue at once


def _reduce_for_queue(value: Any) -> tuple[Any, ...]:
    """Pickle `value` in the worker, and return the function and the arguments that load it in the parent.

    A segment must be received exactly once. So this is registered only with the pickler of multiprocessing's queues:
    any other pickle may be loaded twice, or never.
    """
    file = io.BytesIO()
    try:
        _TensorPickler(file, 5).dump(value)
    except Exception:  # the queue would print it and drop the batch, and the parent would hang
        return _cannot_be_pickled, (traceback.format_exc(),)
    is_large = file.tell() > _MAX_PIPE_BYTES
    pickled = _outside_pickle(pickle.PickleBuffer(file.getbuffer())) if is_large else file.getvalue()
    return _load, (pickled, _segment_pool(os.getpid()).probe)


def _load(pickled: Any, probe: _Address | None) -> Any:
    if probe:
        with suppress(OSError):  # /proc is closed to us, or an earlier message brought the same probe
            _receive(probe)
    try:
        return pickle.loads(pickled)
    except Exception as error:
        return _raise_in_training_loop(error)


def _reduce_message(message: Message) -> tuple[Any, ...]:
    load, arguments = _reduce_for_queue((message.items, message.extra))
    # The cache of mappings is unpickled first, because segments are mapped only while it exists.
    return _load_message, (_CallOnLoad(_recent_mappings), _CallOnLoad(load, *arguments))


def _load_message(mappings: object, contents: tuple[list[Any], Any] | _Failure) -> Message | _Failure:
    return contents if isinstance(contents, _Failure) else Message(*contents, mappings)


def _cannot_be_pickled(cause: str) -> _Failure:
    error = TypeError(f"A worker cannot send its batch, which holds something that cannot be pickled.\n{cause}")
    return _raise_in_training_loop(error)


@dataclass
class _Failure:
    """Takes the place of a batch that could not be loaded, and raises the error when it is pinned."""

    error: Exception

    def pin_memory(self) -> None:
        raise self.error


def _raise_in_training_loop(error: Exception) -> _Failure:
    """Raise an error of unpickling or, in torch's pinning thread, put it off until the batch is pinned.

    That thread dies of an error in unpickling, but passes one in pinning on to the training loop.
    """
    if threading.current_thread().name.endswith("(_pin_memory_loop)"):
        return _Failure(error)
    raise error


ForkingPickler.register(WorkerBatch, lambda batch: _reduce_for_queue(dict(batch)))
ForkingPickler.register(Message, _reduce_message)
internals.register_mapping(WorkerBatch, lambda batch: None, lambda items, _: WorkerBatch(items))


class _Address(NamedTuple):
    """What the parent needs to receive the contents of a segment, once."""

    path: str
    token: bytes
    size: int


# Segments, in the worker


class _SegmentPool:
    """A worker's segments.

    A sandbox may keep the parent out of /proc. So messages carry `probe`, the address of an empty segment, and the pool
    gives out nothing until the parent has received that one.
    """

    def __init__(self) -> None:
        self._segments: list[_Segment] = []
        self._lock = threading.RLock()
        self._requests = 0  # counts the calls of `allocate`, as a clock for how long a segment has been idle
        self._probe_segment: _Segment | None = None
        self.probe: _Address | None = None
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

    def send(self, contents: Array, disposable: bool = False) -> _Address | None:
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

    def _send_in_place(self, contents: Array) -> _Address | None:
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

    def send(self) -> _Address:
        self._unsent_pointer = None
        self._memory[:_TOKEN_BYTES] = token = secrets.token_bytes(_TOKEN_BYTES)
        return _Address(self._path, token, self.size)


# Segments, in the parent

_held: dict[mmap.mmap, bool] = {}  # the segments that tensors here are views of, and whether each may be freed
_mappings: weakref.WeakValueDictionary[str, mmap.mmap] = weakref.WeakValueDictionary()  # by path
_recent: weakref.WeakValueDictionary[int, deque[mmap.mmap]] = weakref.WeakValueDictionary()  # by process id


def _recent_mappings() -> deque[mmap.mmap]:
    """Return the cache of this process's latest mappings. Only while somebody holds it does `_receive` map segments.

    Mapping a segment anew for each batch would cost as much as copying it, so the cache keeps it mapped for its next
    use. A tensor must not hold the cache, which would keep many segments alive.
    """
    return _recent.setdefault(os.getpid(), deque(maxlen=2 * _MAX_SEGMENTS))


def _receive(address: _Address) -> Array:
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
def _open_segment(address: _Address) -> Iterator[int]:
    descriptor = os.open(address.path, os.O_RDWR | os.O_NONBLOCK)
    try:
        if os.pread(descriptor, _TOKEN_BYTES, 0) != address.token:
            raise OSError("This batch has been received before, or its worker has ended.")
        yield descriptor
    finally:
        os.close(descriptor)


def _copy_and_free(address: _Address) -> Array:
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
