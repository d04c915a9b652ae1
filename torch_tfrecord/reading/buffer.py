"""The shuffle buffer: the arithmetic of `order/shuffle.py`, applied to records on their way to the decoder."""

from __future__ import annotations

import sys
import warnings

import numpy as np

from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import DataError
from torch_tfrecord.native import core
from torch_tfrecord.order.shuffle import Picks
from torch_tfrecord.reading.interleave import DROP, CountedInterleave, Interleave
from torch_tfrecord.records import WIDTH, Records

WARNING_BYTES = 2 * 2**30
_TAKE_BYTES = 8 * 2**20  # at which `take` returns fewer records than it was asked for
_PICKS_AT_ONCE = 4096


class ShuffleBuffer:
    """Shuffles the records of an `Interleave`. `key` decides the random draws.

    The records lie in `core.Slots`. They rest in a slot until they are picked, and then wait in a queue for `take`.
    """

    def __init__(self, interleave: Interleave, key: int, min_after_dequeue: int) -> None:
        self.step = 0  # how many records have left
        self._interleave, self._capacity = interleave, min_after_dequeue
        self._first_picks = self._picks = Picks(key, min_after_dequeue)
        self._start = 0  # the step at which the present pass began
        self._slots = core.Slots(min(min_after_dequeue, sys.maxsize if interleave.size is None else interleave.size))
        self._draining: Array | None = None  # the slots that have yet to be picked, once that pass has ended
        self._failure: DataError | None = None
        self._warned = False

    def seek(self, step: int) -> None:
        """Bring a new buffer to the state in which `step` records have left it."""
        interleave = self._interleave
        if step and isinstance(interleave, CountedInterleave):
            start, size = interleave.enter(step - 1)
            self._begin_pass(start)
            self.step = step if size is None else min(step, start + max(size - self._capacity, 0))
            if self.step > start:
                self._restore(interleave)
            elif start:
                interleave.skip(start)
        while self.step < step and self.take(min(step - self.step, _PICKS_AT_ONCE)):
            pass

    def _begin_pass(self, start: int) -> None:
        self._start, self._picks, self._draining = start, self._first_picks.after(start), None

    def _restore(self, interleave: CountedInterleave) -> None:
        """Fill the slots with the records that rested in them at `self.step`.

        This goes through the input from the oldest of those on, so it reads no run that the first reading did not.
        """
        residents = self._picks.residents(self.step - self._start) + self._start
        places = np.argsort(residents)
        inputs, next_input = residents[places], 0
        while (done := self._slots.resting) < len(inputs):
            first = int(inputs[done])
            interleave.skip(first - next_input)
            end = np.searchsorted(inputs, first + _PICKS_AT_ONCE)
            picks = np.full(inputs[end - 1] + 1 - first, DROP)
            picks[inputs[done:end] - first] = places[done:end]
            moved = interleave.read(self._slots, picks)
            assert moved  # a cursor raises, or gives damaged records, where a counted shard ends early
            next_input = first + moved
        interleave.skip(self._capacity + self.step - next_input)

    def take(self, count: int, least: int = 1) -> Records | None:
        """Return the next `count` records, or None at the end.

        There are fewer near the end, or once `least` or more of them have 8 MiB. Their `data` may be the buffer's
        whole memory, in which they stay unchanged for as long as it is referred to. If reading fails, the records
        that were picked before come first, and a later call raises the error.
        """
        slots = self._slots
        try:
            while slots.waiting < count and (slots.waiting < least or slots.waiting_bytes < _TAKE_BYTES):
                if self._failure or not self._pick(min(count - slots.waiting, _PICKS_AT_ONCE)):
                    break
        except DataError as error:
            self._failure = error
        if not slots.waiting:
            if self._failure:
                raise self._failure
            return None
        data, table, _ = slots.take(count, least, _TAKE_BYTES)
        records = Records(np.frombuffer(data, np.uint8), np.frombuffer(table, np.int64).reshape(-1, WIDTH))
        self.step += records.size
        return records

    def _pick(self, count: int) -> bool:
        """Fill empty slots, or else pick up to `count` records. Returns False once none is left."""
        slots = self._slots
        if self._draining is not None and len(self._draining):
            picks, self._draining = self._draining[:count], self._draining[count:]
            slots.drain(picks)
            return True
        if self._draining is not None:
            if not self._interleave.next_pass():
                return False
            self._begin_pass(self.step + slots.waiting)
        if slots.resting < self._capacity:
            picks = np.arange(slots.resting, min(slots.resting + _PICKS_AT_ONCE, self._capacity))
        else:
            picks = self._picks.at(self.step + slots.waiting - self._start, count)
        if self._interleave.read(slots, picks) is None:
            self._draining = self._picks.drain(slots.resting)
        if slots.resting_bytes > WARNING_BYTES and not self._warned:
            self._warned = True
            warnings.warn(
                f"The shuffle buffer has passed 2 GiB, with {slots.resting} of min_after_dequeue={self._capacity} "
                "records in it. Every worker of every rank has such a buffer. Lower min_after_dequeue= if memory "
                "is short: shuffle_files mixes the records too.",
                stacklevel=2,
            )
        return True
