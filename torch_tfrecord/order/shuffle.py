"""The shuffle buffer, as arithmetic. `reading/buffer.py` applies it to records, and `shuffle` to any iterable.

With `min_after_dequeue` = m, m inputs rest in slots. At step t, input m + t arrives and a random draw picks one of
the m + 1: a resting input, whose slot the arrival takes, or (the draw m) the arrival itself. When the input ends, the
slots drain in a random order.

For example, m = 2 and the slots hold a and b. As c arrives, the draw 0 gives a, and leaves c and b in the slots. As d
arrives, the draw 2 gives d itself.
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
_STEPS_AT_ONCE = 2**13


class Picks:
    """The random draws of one buffer. They follow from its key, so its contents at any step can be worked out."""

    def __init__(self, key: int, slots: int) -> None:
        self.key, self._slots = key, slots
        self._first, self._ready = 0, np.empty(0, np.int64)

    def after(self, drain: int) -> Picks:
        """Return new picks for a buffer that has drained and fills again.

        `drain` is any number that tells this drain from the others. It is 0 if the buffer has not drained yet.
        """
        return Picks(derive(self.key, DRAIN, drain), self._slots) if drain else self

    def at(self, step: int, count: int) -> Array:
        if not self._first <= step <= self._first + len(self._ready) - count:
            # NumPy lets go of the GIL for each operation, so a thread does better with few, long ones.
            self._first, self._ready = step, draws(self.key, step, step + max(count, _STEPS_AT_ONCE), self._slots + 1)
        return self._ready[step - self._first : step - self._first + count]

    def drain(self, filled: int) -> Array:
        """Return the order in which the first `filled` slots empty at the end of the input."""
        return permutation(derive(self.key, DRAIN), filled)

    def residents(self, step: int) -> Array:
        """Return the input that rests in each slot before `step`, which arrived when that slot was last picked.

        Scanning back until every slot has been seen takes about m ln m draws, however late `step` is.
        """
        m = self._slots
        inputs = np.arange(m + 1)
        while step > 0 and (inputs[:m] < m).any():
            start = max(0, step - max(m, _STEPS_AT_ONCE))
            np.maximum.at(inputs, draws(self.key, start, step, m + 1), np.arange(start, step) + m)
            step = start
        return inputs[:m]

    def remaining(self, step: int, size: int | None, again: Array) -> tuple[Array, int]:
        """Find the inputs that are yet to be delivered after `step` steps.

        They are those that have not left the buffer, and those that left it at one of the steps `again`. `size` is
        the number of inputs, or None if they have no end. Returns a sorted array of the inputs that remain among
        those that have arrived, and the first input that has not arrived.
        """
        if not step:
            return np.empty(0, np.int64), 0
        m = self._slots
        # `steady` is the number of steps at which an input arrives. The drain follows them.
        filled, steady = (m, step) if size is None else (min(m, size), max(size - m, 0))
        first, last = min(int(again.min(initial=step)), steady), min(step, steady)
        resting = self.residents(first).tolist() if first else range(filled)
        slots = [*resting, 0]  # the extra slot is for the arrival
        left = []
        for arriving, pick in enumerate(draws(self.key, first, last, m + 1).tolist(), m + first):
            slots[m] = arriving
            left.append(slots[pick])
            slots[pick] = arriving
        # The inputs that rest in the slots follow, in the order in which they would drain.
        inputs = np.concatenate([np.array(left, np.int64), np.array(slots)[self.drain(filled)]])
        remaining = np.concatenate([inputs[again[again < first + len(inputs)] - first], inputs[step - first :]])
        return np.sort(remaining), filled + last


def shuffle(iterable: Iterable[T], min_after_dequeue: int, seed: int = 0) -> Iterator[T]:
    """Shuffle any iterable with a buffer, by the same rule as the datasets' `min_after_dequeue`.

    Each item is a uniform pick from a buffer of `min_after_dequeue + 1`, which drains in a random order at the end.
    The iterable is read only as far as needed, so it may be endless. No global random generator is used.

    Args:
        iterable: The items to shuffle.
        min_after_dequeue: How many items stay in the buffer after each pick. No item comes more than so many places
            early, and 0 keeps the order.
        seed: The same seed gives the same order.

    Examples:
        >>> list(tfr.shuffle(range(12), min_after_dequeue=4, seed=7))
        [4, 2, 1, 7, 8, 0, 3, 6, 5, 11, 9, 10]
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
