"""Randomness as a pure function. The hash is ours because NumPy does not promise stable streams."""

from __future__ import annotations

from typing import Any

import numpy as np

from torch_tfrecord.dtypes import Array

# What a key is used for, so that no two uses share a stream.
ASSIGNMENT, ORDER, BUFFER, DRAIN, MIX, STAGE, DECODER = range(7)

_MASK = 2**64 - 1
_GOLDEN = 0x9E3779B97F4A7C15


def _scramble(x: Any) -> Any:
    """SplitMix64's finaliser, for an int or an array of uint64."""
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    x = (x ^ x >> 27) * 0x94D049BB133111EB & _MASK
    return x ^ x >> 31


def derive(*parts: int) -> int:
    """One key from several numbers. Unlike a sum, it tells (1, 0) from (0, 1)."""
    key = 0
    for part in parts:
        key = _scramble((key ^ _scramble(int(part) + _GOLDEN & _MASK)) + _GOLDEN & _MASK)
    return key


def hashes(key: int | Array, numbers: Array) -> Array:
    """A uint64 for each number. Distinct numbers get distinct hashes."""
    return np.asarray(_scramble(numbers.astype(np.uint64) * np.uint64(_GOLDEN) + np.asarray(key, np.uint64)))


def fold(key: int, *columns: Array) -> Array:
    """A key for each row of some columns. From a `key` of 0 it is `derive` of the row."""
    keys = np.uint64(key)
    for column in columns:
        keys = _scramble((keys ^ _scramble(column.astype(np.uint64) + np.uint64(_GOLDEN))) + np.uint64(_GOLDEN))
    return np.asarray(keys)


def permutation(key: int, size: int) -> Array:
    return np.argsort(hashes(key, np.arange(size)))


def draws(key: int, start: int, stop: int, choices: int) -> Array:
    """The uniform pick from `range(choices)` at each step from `start` to `stop`."""
    return (hashes(key, np.arange(start, stop)) % np.uint64(choices)).view(np.int64)
