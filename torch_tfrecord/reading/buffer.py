"""The shuffle buffer: `order.shuffle`'s arithmetic, applied to a feed's records."""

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
_TRAY_BYTES = 8 * 2**20
_PICKS_AT_ONCE = 4096


class ShuffleBuffer:
    def __init__(self, feed: Interleave, key: int, min_after_dequeue: int) -> None:
        self.step = 0  # how many records have left
        self.record_bytes = 0  # lately, on average
        self._feed, self._capacity = feed, min_after_dequeue
        self._first_picks = self._picks = Picks(key, min_after_dequeue)
        self._start = 0  # the step at which the feed's present pass began
        self._slots = core.Slots(min(min_after_dequeue, sys.maxsize if feed.size is None else feed.size))
        self._draining: Array | None = None  # the slots that have yet to be picked, once that pass has ended
        self._failure: DataError | None = None
        self._warned = False

    def seek(self, step: int) -> None:
        """Bring a new buffer to where it was after `step` records."""
        feed = self._feed
        if step and isinstance(feed, CountedInterleave):
            start, size = feed.enter(step - 1)
            self._begin_pass(start)
            self.step = step if size is None else min(step, start + max(size - self._capacity, 0))
            if self.step > start:
                self._restore(feed)
            elif start:
                feed.skip(start)
        while self.step < step and self.take(min(step - self.step, _PICKS_AT_ONCE)):
            pass

    def _begin_pass(self, start: int) -> None:
        self._start, self._picks, self._draining = start, self._first_picks.after(start), None

    def _restore(self, feed: CountedInterleave) -> None:
        """Go through the feed from the oldest resident on. That reads no run that the first reading did not."""
        residents = self._picks.residents(self.step - self._start) + self._start
        places = np.argsort(residents)
        inputs, position = residents[places], 0
        while (done := self._slots.resting) < len(inputs):
            first = int(inputs[done])
            feed.skip(first - position)
            end = np.searchsorted(inputs, first + _PICKS_AT_ONCE)
            picks = np.full(inputs[end - 1] + 1 - first, DROP)
            picks[inputs[done:end] - first] = places[done:end]
            moved = feed.pour(self._slots, picks)
            assert moved  # a cursor raises, or gives holes, where a counted shard ends early
            position = first + moved
        feed.skip(self._capacity + self.step - position)

    def take(self, count: int, least: int = 1) -> Records | None:
        """A tray of the next `count` records; fewer at the end, or if `least` or more of them fill it.

        Its `data` may be the buffer's whole memory, in which these records stay for as long as it is referred to.
        An error waits for a later call if there are records to give first.
        """
        slots = self._slots
        try:
            while slots.waiting < count and (slots.waiting < least or slots.waiting_bytes < _TRAY_BYTES):
                if self._failure or not self._pick(min(count - slots.waiting, _PICKS_AT_ONCE)):
                    break
        except DataError as error:
            self._failure = error
        if not slots.waiting:
            if self._failure:
                raise self._failure
            return None
        data, table, size = slots.tray(count, least, _TRAY_BYTES)
        tray = Records(np.frombuffer(data, np.uint8), np.frombuffer(table, np.int64).reshape(-1, WIDTH))
        self.step += tray.size
        self.record_bytes = size // tray.size + 1
        return tray

    def _pick(self, count: int) -> bool:
        """Fill empty slots, or else pick up to `count` records for the tray. False once none is left."""
        slots = self._slots
        if self._draining is not None and len(self._draining):
            picks, self._draining = self._draining[:count], self._draining[count:]
            slots.drain(picks)
            return True
        if self._draining is not None:
            if not self._feed.next_pass():
                return False
            self._begin_pass(self.step + slots.waiting)
        if slots.resting < self._capacity:
            picks = np.arange(slots.resting, min(slots.resting + _PICKS_AT_ONCE, self._capacity))
        else:
            picks = self._picks.at(self.step + slots.waiting - self._start, count)
        if self._feed.pour(slots, picks) is None:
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
