"""How often each whole number or word has come.

Counts are exact up to `limit` distinct values. Beyond that, rare values are forgotten as Misra and Gries proposed: each
value has a weight that rises with its count, all weights are lowered until few enough are left above 0, and the others
go. From then on, a number that comes only once in its block is forgotten at once. Each of the two can make a count too
low by the number of all values divided by `limit`, but a value that is common throughout loses nothing.
"""

from __future__ import annotations

import heapq
from collections import Counter
from typing import Any

import numpy as np

from torch_tfrecord.dtypes import Array

_BLOCK_WORDS = 2**16


class NumberCounts:
    def __init__(self, limit: int | None) -> None:
        self._limit, self.is_exact, self.total = limit, True, 0
        # Sorted distinct numbers, with their counts and weights. The first entry is the total, and the rest wait.
        self._parts: list[tuple[Array, Array, Array]] = []

    def add(self, block: Array) -> None:
        """Count some int64 or uint64."""
        low, self.total = block.min(), self.total + len(block)
        span, offsets = int(block.max()) - int(low), (block - low).view(np.uint64)
        if span < 2 * len(block):
            counts = np.bincount(offsets.view(np.int64))
            found = np.flatnonzero(counts > (0 if self.is_exact else 1))
            counts = counts[found]
        else:
            found, counts = _runs(np.sort(offsets.astype(np.uint32 if span < 2**32 else np.uint64)), not self.is_exact)
        numbers = found.astype(block.dtype) + low
        self._parts.append((numbers, counts, counts))
        # Waiting makes merging take linear time.
        if sum(len(part[0]) + 1 for part in self._parts) >= 2 * len(self._parts[0][0]):
            self._merge()

    def _merge(self) -> None:
        numbers, counts, weights = map(np.concatenate, zip(*self._parts, strict=True))
        order = np.argsort(numbers, kind="stable")
        numbers = numbers[order]
        lasts = _lasts(numbers)
        numbers = numbers[lasts]
        counts, weights = (np.diff(np.cumsum(one[order])[lasts], prepend=0) for one in (counts, weights))
        if self._limit and len(numbers) > self._limit:
            weights, self.is_exact = weights - _lowering(weights, self._limit), False
            kept = np.flatnonzero(weights > 0)
            numbers, counts, weights = numbers[kept], counts[kept], weights[kept]
        self._parts = [(numbers, counts, weights)]

    def commonest(self, most: int | None, least_count: int = 1) -> tuple[list[tuple[Any, int]], int]:
        """Return up to `most` values with their counts, commonest first and ties by value, and how many are known."""
        if len(self._parts) > 1:
            self._merge()
        numbers, counts, _ = self._parts[0]
        order = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts >= least_count)][:most]
        return list(zip(numbers[order].tolist(), counts[order].tolist(), strict=True)), len(numbers)


class WordCounts:
    def __init__(self, limit: int | None) -> None:
        self._limit, self.is_exact, self.total = limit, True, 0
        self._counts, self._weights = Counter[Any](), Counter[Any]()
        self._waiting: list[Any] = []

    def add(self, words: list[Any]) -> None:
        """Count some str or bytes."""
        self._waiting += words
        self.total += len(words)
        whole = len(self._waiting) - len(self._waiting) % _BLOCK_WORDS
        for start in range(0, whole, _BLOCK_WORDS):
            self._add_block(self._waiting[start : start + _BLOCK_WORDS])
        del self._waiting[:whole]

    def _add_block(self, words: list[Any]) -> None:
        self._counts.update(words)
        if not self._limit:
            return
        self._weights.update(words)
        if len(self._weights) > self._limit:
            lowering, self.is_exact = _lowering(np.fromiter(self._weights.values(), np.int64), self._limit), False
            self._weights = Counter(
                {word: weight - lowering for word, weight in self._weights.items() if weight > lowering}
            )
            self._counts = Counter({word: self._counts[word] for word in self._weights})

    def commonest(self, most: int | None, least_count: int = 1) -> tuple[list[tuple[Any, int]], int]:
        """Do what `NumberCounts.commonest` does."""
        self._add_block(self._waiting)
        self._waiting = []
        pairs = [pair for pair in self._counts.items() if pair[1] >= least_count]
        ordered = heapq.nsmallest(most or len(pairs), pairs, lambda pair: (-pair[1], type(pair[0]) is str, pair[0]))
        return ordered, len(self._counts)


def _runs(ordered: Array, only_repeated: bool) -> tuple[Array, Array]:
    """Return the distinct values of a sorted array, or only those that it repeats, and how often each comes."""
    if only_repeated:
        ordered = ordered[np.flatnonzero(ordered[1:] == ordered[:-1])]
    lasts = _lasts(ordered)
    return ordered[lasts], np.diff(lasts, prepend=-1) + only_repeated


def _lasts(ordered: Array) -> Array:
    """Return where each run of equal values ends in a sorted array."""
    return np.flatnonzero(np.append(ordered[1:] != ordered[:-1], len(ordered) > 0))


def _lowering(weights: Array, limit: int) -> int:
    """Return the least amount that leaves at most `limit` of the weights above 0."""
    return int(np.sort(weights)[-limit - 1])
