"""Getting a dict of tensors from a worker to its parent in one piece.

Torch sends each storage as shared memory of its own, at about a millisecond and a file descriptor each.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from torch_tfrecord.datasets.mailbox import Address, Mailbox, collect

_PIPE_BYTES = 2**15  # up to which the pipe is quicker than a mailbox
_UNSHARED_BYTES = 2**18  # and than fresh shared memory
_ALIGNMENT = 64


class Parcel(dict[str, Any]):
    """A batch inside a worker. It arrives as a plain dict."""

    def __copy__(self) -> Parcel:
        return Parcel(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return unpack, pack(self)


def for_parent(batch: Any) -> Any:
    return Parcel(batch) if type(batch) is dict and get_worker_info() else batch


@functools.cache
def _mailbox(process: int) -> Mailbox:
    return Mailbox()


def _post(parcel: Parcel) -> tuple[Any, ...]:
    """Only the pickler of multiprocessing's queues comes here: any other pickle may be loaded twice, or never."""
    mailbox = _mailbox(os.getpid())

    def room(size: int) -> tuple[Any, Any]:
        try:
            return (size > _PIPE_BYTES and mailbox.lend(size)) or _own_room(size)
        except (OSError, RuntimeError):  # the queue would print it and drop the batch, and the parent would hang
            store = bytearray(size)
            return store, store

    return _receive, (*pack(parcel, room), mailbox.trial)


def _receive(others: dict[str, Any], layout: list[Any], store: Any, trial: Address | None) -> dict[str, Any]:
    if trial:
        with suppress(OSError):
            collect(trial)
    return unpack(others, layout, collect(store) if isinstance(store, Address) else store)


ForkingPickler.register(Parcel, _post)


def _own_room(size: int) -> tuple[Any, Any]:
    store = bytearray(size) if size <= _UNSHARED_BYTES or not get_worker_info() else _shared(size)
    return store, _memory(store)


def pack(values: Mapping[str, Any], room: Callable[[int], tuple[Any, Any]] = _own_room) -> tuple[Any, ...]:
    """The arguments of `unpack`: the values that are not plain tensors, where the tensors lie, and their bytes."""
    others, layout, arrays, size = dict(values), [], [], 0
    for name, value in values.items():
        if type(value) is not torch.Tensor:
            continue
        try:
            array = value.numpy()
        except (TypeError, RuntimeError):  # bfloat16, sparse, on a GPU, or with a gradient
            others[name] = value.detach().clone().requires_grad_(value.requires_grad)
            continue
        others[name] = None
        strides = None if array.flags.c_contiguous else np.empty_like(array).strides  # keeps channels_last
        layout.append((name, array.shape, array.dtype.str, size, strides))
        arrays.append(array)
        size += -(-array.nbytes // _ALIGNMENT) * _ALIGNMENT
    store, memory = room(size)
    for (_, shape, dtype, offset, strides), array in zip(layout, arrays, strict=True):
        np.ndarray(shape, dtype, memory, offset, strides)[...] = array
    return others, layout, store


def unpack(others: dict[str, Any], layout: list[Any], store: Any) -> dict[str, Any]:
    memory = _memory(store)
    for name, shape, dtype, offset, strides in layout:
        others[name] = torch.from_numpy(np.ndarray(shape, dtype, memory, offset, strides))
    return others


def _shared(size: int) -> torch.Tensor:
    # As default_collate does. share_memory_() would first allocate the bytes and then copy them.
    return torch.empty(0, dtype=torch.uint8).set_(torch.UntypedStorage._new_shared(size))


def _memory(store: Any) -> Any:
    return store.numpy() if isinstance(store, torch.Tensor) else store
