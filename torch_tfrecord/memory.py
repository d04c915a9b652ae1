"""Memory for batches: each array has its own, and a large one's is used again once nothing refers to it.

glibc does that itself below 32 MiB. A larger block goes back to the system, which then clears every page of
the next one.
"""

from __future__ import annotations

import math
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from torch_tfrecord.dtypes import Array

SMALL_BYTES = 2**13  # up to which a copy costs less than finding out whether it is needed
SENT_BYTES = 2**18  # above which an array leaves a worker in memory of its own
LARGE_BYTES = 2**25

# A worker whose batches go straight to its parent decodes them into the memory that they are sent in.
outbox: Callable[[int], Array | None] | None = None

# By size. Only the arrays that are in use keep an entry alive, so the last of them frees everything.
_spares: weakref.WeakValueDictionary[int, deque[Array]] = weakref.WeakValueDictionary()


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if outbox and size > SENT_BYTES and (room := outbox(size)) is not None:
        return room.view(dtype).reshape(shape)
    if size < LARGE_BYTES:
        return np.empty(shape, dtype)
    spares = _spares.setdefault(size, deque(maxlen=1))
    try:
        block = spares.pop()
    except IndexError:
        block = np.empty(size, np.uint8)
    # NumPy makes each view refer to the first array over foreign memory, so this one outlives them all.
    lent = np.frombuffer(block.data, dtype)
    weakref.finalize(lent, spares.append, block).atexit = False
    return lent.reshape(shape)


def owned(array: Array) -> Array:
    """The array, or a copy if it is a view that would keep alive more than an eighth as much again."""
    root: Any = array.base
    if root is None:
        return array
    if array.nbytes <= SMALL_BYTES:
        return array.copy()
    while (below := root.obj if isinstance(root, memoryview) else getattr(root, "base", None)) is not None:
        root = below
    if (root.nbytes if isinstance(root, np.ndarray) else memoryview(root).nbytes) <= array.nbytes * 9 // 8:
        return array
    copy = empty(array.shape, array.dtype)
    copy[...] = array
    return copy
