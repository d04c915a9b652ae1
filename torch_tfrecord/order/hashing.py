"""Random numbers as a pure function of a key and a step, so that resuming needs no generator's state.

The hash is ours because NumPy does not promise that its generators give the same numbers in every release.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from torch_tfrecord.dtypes import Array

# Each use derives its keys from one of these, so that no two uses get the same random numbers.
ASSIGNMENT, ORDER, BUFFER, DRAIN, MIX, STAGE, DECODER, SPLIT = range(8)

_MASK = 2**64 - 1
_GOLDEN = 0x9E3779B97F4A7C15


def _scramble(x: Any) -> Any:
    """SplitMix64's finaliser, for an int or an array of uint64."""
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    x = (x ^ x >> 27) * 0x94D049BB133111EB & _MASK
    return x ^ x >> 31


def derive(*parts: int) -> int:
    """Make one key from several numbers, such as a seed and an epoch. Unlike a sum, it tells (1, 0) from (0, 1)."""
    key = 0
    for part in parts:
        key = _scramble((key ^ _scramble(int(part) + _GOLDEN & _MASK)) + _GOLDEN & _MASK)
    return key


def hashes(key: int | Array, numbers: Array) -> Array:
    """Return a random uint64 for each number. Distinct numbers get distinct hashes."""
    return np.asarray(_scramble(numbers.astype(np.uint64) * np.uint64(_GOLDEN) + np.asarray(key, np.uint64)))


def fold(key: int, *columns: Array) -> Array:
    """Derive many keys at once, one from each row of the columns: `fold(0, a, b)[i]` is `derive(a[i], b[i])`."""
    keys = np.uint64(key)
    for column in columns:
        keys = _scramble((keys ^ _scramble(column.astype(np.uint64) + np.uint64(_GOLDEN))) + np.uint64(_GOLDEN))
    return np.asarray(keys)


def as_fractions(hashed: Array) -> Array:
    """Turn hashes into floats that are spread evenly from 0 up to 1."""
    return np.asarray((hashed >> np.uint64(11)) / 2**53)


def permutation(key: int, size: int) -> Array:
    """Return `range(size)` in a random order."""
    return np.argsort(hashes(key, np.arange(size)))


def draws(key: int, start: int, stop: int, choices: int) -> Array:
    """Return a uniform random draw from `range(choices)` at each step from `start` to `stop`."""
    return (hashes(key, np.arange(start, stop)) % np.uint64(choices)).view(np.int64)


def golden_step(step: int, size: int) -> int:
    """Return a place in `range(size)`. Each step moves on by the golden ratio, which spreads any number evenly."""
    return step * _GOLDEN % 2**64 * size >> 64
