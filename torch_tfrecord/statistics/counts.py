"""How often each whole number or word has come.

Counts are exact up to `limit` distinct values. Beyond that, rare values are forgotten as Misra and Gries proposed: each
value has a weight that rises with its count, all weights are lowered until few enough are left above 0, and the others
go. A count is then too low by at most the number of all values divided by `limit`.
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
        self._limit, self.is_exact = limit, True
        # Sorted distinct numbers, with their counts and weights. The first entry is the total, and the rest wait.
        self._parts: list[tuple[Array, Array, Array]] = []

    def add(self, block: Array) -> None:
        """Count some integers."""
        low = block.min()
        if int(block.max()) - int(low) < len(block):
            counts = np.bincount(block.astype(np.int64) - low.astype(np.int64))
            offsets = np.flatnonzero(counts)
            numbers, counts = offsets.astype(block.dtype) + low, counts[offsets]
        else:
            numbers, counts = np.unique(block, return_counts=True)
        self._parts.append((numbers, counts, counts))
        if sum(len(part[0]) for part in self._parts) >= 2 * len(self._parts[0][0]):  # so merging takes linear time
            self._merge()

    def _merge(self) -> None:
        numbers, counts, weights = map(np.concatenate, zip(*self._parts, strict=True))
        order = np.argsort(numbers, kind="stable")
        numbers = numbers[order]
        firsts = np.flatnonzero(np.concatenate([[True], numbers[1:] != numbers[:-1]]))
        numbers, counts, weights = numbers[firsts], *(np.add.reduceat(one[order], firsts) for one in (counts, weights))
        if self._limit and len(numbers) > self._limit:
            weights, self.is_exact = weights - _lowering(weights, self._limit), False
            numbers, counts, weights = (one[weights > 0] for one in (numbers, counts, weights))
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
        self._limit, self.is_exact = limit, True
        self._counts, self._weights = Counter[Any](), Counter[Any]()
        self._waiting: list[Any] = []

    def add(self, words: list[Any]) -> None:
        """Count some str or bytes."""
        self._waiting += words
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


def _lowering(weights: Array, limit: int) -> int:
    """Return the least amount that leaves at most `limit` of the weights above 0."""
    return int(np.sort(weights)[-limit - 1])
