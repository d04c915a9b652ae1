"""The `min_after_dequeue` buffer, as arithmetic.

m records rest in slots. At step t, input m + t arrives and a draw picks one of the m + 1: a resting record,
whose slot the arrival takes, or (the draw m) the arrival itself. When the input ends, the slots drain in a
random order.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import TypeVar

import numpy as np

from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import require_int
from torch_tfrecord.order.hashing import BUFFER, DRAIN, derive, draws, permutation

T = TypeVar("T")
_STEPS_AT_ONCE, _MOST_STEPS_AT_ONCE = 2**13, 2**15


class Picks:
    """The draws of one buffer, computed many steps at a time."""

    def __init__(self, key: int, slots: int) -> None:
        self._key, self._slots = key, slots
        self._first, self._ready = 0, np.empty(0, np.int64)

    def after(self, drain: int) -> Picks:
        """Those of a buffer that has drained and starts anew. Each drain has a number of its own, and 0 is none."""
        return Picks(derive(self._key, DRAIN, drain), self._slots) if drain else self

    def at(self, step: int, count: int) -> Array:
        if not self._first <= step <= self._first + len(self._ready) - count:
            # NumPy lets go of the GIL for each operation, so a thread does better with few, long ones.
            ahead = max(count, _STEPS_AT_ONCE, min(4 * len(self._ready), _MOST_STEPS_AT_ONCE))
            self._first, self._ready = step, draws(self._key, step, step + ahead, self._slots + 1)
        return self._ready[step - self._first : step - self._first + count]

    def drain(self, filled: int) -> Array:
        return permutation(derive(self._key, DRAIN), filled)

    def residents(self, step: int) -> Array:
        """The input that rests in each slot before `step`: the one that arrived when it was last picked.

        Scanning back until every slot has been seen takes about m ln m draws, however late `step` is.
        """
        m = self._slots
        inputs = np.arange(m + 1)
        while step > 0 and (inputs[:m] < m).any():
            start = max(0, step - max(m, _STEPS_AT_ONCE))
            np.maximum.at(inputs, draws(self._key, start, step, m + 1), np.arange(start, step) + m)
            step = start
        return inputs[:m]

    def owed(self, step: int, size: int | None, again: Array) -> tuple[Array, int]:
        """Of `size` inputs, those that have not left after `step` steps, or left at one of the steps `again`.

        Returns a sorted array of them, and the input from which on all are owed.
        """
        if not step:
            return np.empty(0, np.int64), 0
        m = self._slots
        filled, steady = (m, step) if size is None else (min(m, size), max(size - m, 0))
        first, last = min(int(again.min(initial=step)), steady), min(step, steady)
        slots, left = [*(self.residents(first).tolist() if first else range(filled)), 0], []
        for arriving, pick in enumerate(draws(self._key, first, last, m + 1).tolist(), m + first):
            slots[m] = arriving
            left.append(slots[pick])
            slots[pick] = arriving
        # Those that rest in the slots follow, in the order in which they would drain.
        inputs = np.concatenate([np.array(left, np.int64), np.array(slots)[self.drain(filled)]])
        owed = np.concatenate([inputs[again[again < first + len(inputs)] - first], inputs[step - first :]])
        return np.sort(owed), filled + last


def shuffle(iterable: Iterable[T], min_after_dequeue: int, seed: int = 0) -> Iterator[T]:
    """Yield each item by a uniform pick from a buffer of `min_after_dequeue + 1`, which drains at the end.

    >>> sorted(shuffle(range(5), min_after_dequeue=2))
    [0, 1, 2, 3, 4]
    """
    require_int("min_after_dequeue", min_after_dequeue, 0)
    require_int("seed", seed, -(2**63))
    return _shuffled(iter(iterable), min_after_dequeue, Picks(derive(BUFFER, seed), min_after_dequeue))


def _shuffled(items: Iterator[T], m: int, picks: Picks) -> Iterator[T]:
    slots = list(itertools.islice(items, m))
    endless = (pick for step in itertools.count(0, 256) for pick in picks.at(step, 256).tolist())
    for item, pick in zip(items, endless, strict=False):
        if pick < m:
            item, slots[pick] = slots[pick], item
        yield item
    for pick in picks.drain(len(slots)).tolist():
        yield slots[pick]
