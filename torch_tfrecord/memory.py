"""Memory for large batches, which is used again once nothing refers to it.

glibc does that itself below 32 MiB. A larger block goes back to the system, which then clears every page of
the next one.
"""

from __future__ import annotations

import math
import weakref
from collections import deque

import numpy as np
from numpy.typing import DTypeLike

from torch_tfrecord.dtypes import Array

LARGE_BYTES = 2**25

# By size. Only the arrays that are in use keep an entry alive, so the last of them frees everything.
_spares: weakref.WeakValueDictionary[int, deque[Array]] = weakref.WeakValueDictionary()


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    size = math.prod(shape) * np.dtype(dtype).itemsize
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
