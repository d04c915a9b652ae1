"""Getting batches from a worker to its parent in one message, each tensor with memory of its own.

Torch sends each storage as fresh shared memory, at about a millisecond and a file descriptor each. Here small
tensors travel inside the pickle, and large ones in the mailbox.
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

from torch_tfrecord import columns as memory
from torch_tfrecord.columns import Columns
from torch_tfrecord.dtypes import Array
from torch_tfrecord.padding import Padding
from torch_tfrecord.tensors import internals
from torch_tfrecord.tensors.conversion import assemble, prepare, to_array, to_tensor
from torch_tfrecord.tensors.shared_memory import Address, Mailbox, collect, recent_mappings

_PIPE_BYTES = 2**15  # up to which the pipe is quicker than a box


class Parcel(dict[str, Any]):
    """A batch inside a worker. It arrives as a plain dict."""

    def __copy__(self) -> Parcel:
        return Parcel(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def for_parent(batch: Any) -> Any:
    return Parcel(batch) if type(batch) is dict and get_worker_info() else batch


@dataclass
class Bundle:
    """Several batches of any structure, and a note about them, that cross together.

    Their large tensors are not copied in the parent. That is quickest if it holds one Bundle until the next has come.
    """

    items: list[Any]
    extra: Any
    mappings: object = None

    def pin_memory(self) -> Bundle:
        return Bundle(internals.pinned(self.items), self.extra, self.mappings)


class _Call:
    """Is unpickled as the result of a call."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def deferred_batches(columns: Columns, padding: Padding, size: int) -> list[Any]:
    """Stand-ins for `to_batches`, which a Bundle delivers as those batches. They share one copy of the columns.

    A worker then spends nothing on each small tensor, which is most of the cost of a wide table. Large ones
    may be sent as they lie, so the caller must not use the columns again.
    """
    if get_worker_info():
        memory.outbox = _mailbox(os.getpid()).room
    parts, starts = prepare(columns, padding, size)
    for name, part in parts.items():
        if isinstance(part, np.ndarray) and part[:size].nbytes > memory.SMALL_BYTES:  # the parent would copy it again
            parts[name] = [to_tensor(part[start : start + size]) for start in starts]
    parts = {name: list(map(_given_up, part)) if type(part) is list else part for name, part in parts.items()}
    batches = _Call(assemble, parts, starts)
    return [_Call(operator.getitem, batches, number) for number in range(len(starts))]


@dataclass
class _GivenUp:
    array: Array

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, _described(self.array, functools.partial(_apart, given_up=True))


def _given_up(value: Any) -> Any:
    array = to_array(value) if isinstance(value, torch.Tensor) and value.nbytes > memory.SENT_BYTES else None
    return value if array is None else _GivenUp(array)


def compact(value: Any) -> Any:
    """What is unpickled as `value`, but carries only its tensors' own bytes, and not all that they are views of."""
    if type(value) in (list, tuple):
        return type(value)(map(compact, value))
    if type(value) is dict:
        return {key: compact(item) for key, item in value.items()}
    if not isinstance(value, torch.Tensor):
        return value
    array = to_array(value) if type(value) is torch.Tensor else None
    if array is None or array.nbytes > memory.SENT_BYTES:
        return _detached(value)
    return _Call(_rebuild, *_described(array, bytearray))


def _detached(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _described(array: Any, carry: Callable[[Any], Any]) -> tuple[Any, ...]:
    """The arguments of `_rebuild`."""
    if array.flags.c_contiguous:
        return array.shape, array.dtype, carry(pickle.PickleBuffer(array)), None
    array = array.copy("K")  # keeps channels_last
    return array.shape, array.dtype, carry(pickle.PickleBuffer(array.ravel("K"))), array.strides


def _rebuild(shape: tuple[int, ...], dtype: Any, store: Any, strides: tuple[int, ...] | None) -> torch.Tensor:
    return to_tensor(np.ndarray(shape, dtype, store, 0, strides))


class _Packer(ForkingPickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is not torch.Tensor:
            return NotImplemented
        array = to_array(value)
        if array is None:
            return reduce_tensor(_detached(value))
        return _rebuild, _described(array, _apart if array.nbytes > memory.SENT_BYTES else _within)


def _within(contents: pickle.PickleBuffer) -> Any:
    return contents


def _apart(contents: pickle.PickleBuffer, given_up: bool = False) -> Any:
    """What is unpickled as these bytes, by the quickest way that is open."""
    flat = np.frombuffer(contents.raw(), np.uint8)
    with suppress(OSError, RuntimeError):  # no shared memory is to be had
        if address := _mailbox(os.getpid()).lend(flat, given_up):
            return _Call(collect, address)
        if len(flat) > memory.SENT_BYTES and get_worker_info():
            return _Call(_bytes_of, _shared(flat))
    return bytearray(contents)


@functools.cache
def _mailbox(process: int) -> Mailbox:
    return Mailbox()


def _shared(contents: Array) -> Any:
    return torch.from_numpy(contents).share_memory_().untyped_storage()


def _bytes_of(storage: torch.UntypedStorage) -> Array:
    return torch.empty(0, dtype=torch.uint8).set_(storage).numpy()


def _post(message: Any) -> tuple[Any, ...]:
    """Only the pickler of multiprocessing's queues comes here: any other pickle may be loaded twice, or never."""
    file = io.BytesIO()
    try:
        _Packer(file, 5).dump(message)
    except Exception:  # the queue would print it and drop the batch, and the parent would hang
        return _refuse, (traceback.format_exc(),)
    pickled = _apart(pickle.PickleBuffer(file.getbuffer())) if file.tell() > _PIPE_BYTES else file.getvalue()
    return _receive, (pickled, _mailbox(os.getpid()).trial)


def _receive(pickled: Any, trial: Address | None) -> Any:
    if trial:
        with suppress(OSError):
            collect(trial)
    try:
        return pickle.loads(pickled)
    except Exception as error:
        return _failed(error)


def _post_bundle(bundle: Bundle) -> tuple[Any, ...]:
    # The order matters: what keeps boxes mapped must be unpickled before they are.
    receive, arguments = _post((bundle.items, bundle.extra))
    return _receive_bundle, (_Call(recent_mappings), _Call(receive, *arguments))


def _receive_bundle(mappings: object, contents: tuple[list[Any], Any] | _Failure) -> Bundle | _Failure:
    return contents if isinstance(contents, _Failure) else Bundle(*contents, mappings)


def _refuse(cause: str) -> _Failure:
    return _failed(TypeError(f"A worker cannot send its batch, which holds something that cannot be pickled.\n{cause}"))


@dataclass
class _Failure:
    error: Exception

    def pin_memory(self) -> None:
        raise self.error


def _failed(error: Exception) -> _Failure:
    """Torch's pinning thread dies of an error in unpickling, but hands the loop one that it meets in pinning."""
    if threading.current_thread().name.endswith("(_pin_memory_loop)"):
        return _Failure(error)
    raise error


ForkingPickler.register(Parcel, lambda parcel: _post(dict(parcel)))
ForkingPickler.register(Bundle, _post_bundle)
internals.register_mapping(Parcel, lambda parcel: None, lambda items, _: Parcel(items))
