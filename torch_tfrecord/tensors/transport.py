"""Carries batches from a DataLoader's worker to its parent, in one message however many tensors they have.

Torch sends each tensor as fresh shared memory, at about a millisecond and a file descriptor each. So we pickle two
types in our own way when they enter a multiprocessing queue: `WorkerBatch`, under torch's loader, and `Message`, under
ours. Tensors of up to `SENT_BYTES` travel inside the pickle. A larger one takes the first of these ways that is open:
a segment from `shared_memory`, torch's shared memory, or the pickle after all. Each arrives with memory of its own.
"""

from __future__ import annotations

import functools
import io
import operator
import os
import pickle
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch.multiprocessing.reductions import reduce_tensor
from torch.utils.data import get_worker_info

from torch_tfrecord import columns
from torch_tfrecord.columns import SENT_BYTES, SMALL_BYTES, Columns
from torch_tfrecord.dtypes import Array
from torch_tfrecord.padding import Padding
from torch_tfrecord.tensors import internals
from torch_tfrecord.tensors.conversion import batch_parts, batches_from_parts, to_array, to_tensor
from torch_tfrecord.tensors.shared_memory import Address, SegmentPool, receive, recent_mappings

_MAX_PIPE_BYTES = 2**15  # up to this size, a pickle crosses quicker through the queue's pipe than in a segment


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
    mappings: object = None  # in the parent, `recent_mappings()`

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
            return _CallOnLoad(receive, address)
        if len(flat) > SENT_BYTES and get_worker_info():
            return _CallOnLoad(_from_torch_storage, _to_torch_storage(flat))
    return bytearray(contents)


@functools.cache
def _segment_pool(process_id: int) -> SegmentPool:
    """Return a process's pool. It is cached by process, so that a forked child does not use its parent's."""
    return SegmentPool()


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


def _load(pickled: Any, probe: Address | None) -> Any:
    if probe:
        with suppress(OSError):  # /proc is closed to us, or an earlier message brought the same probe
            receive(probe)
    try:
        return pickle.loads(pickled)
    except Exception as error:
        return _raise_in_training_loop(error)


def _reduce_message(message: Message) -> tuple[Any, ...]:
    load, arguments = _reduce_for_queue((message.items, message.extra))
    # The cache of mappings is unpickled first, because segments are mapped only while it exists.
    return _load_message, (_CallOnLoad(recent_mappings), _CallOnLoad(load, *arguments))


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
