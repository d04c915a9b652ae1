"""The shuffle buffer: `order.shuffle`'s arithmetic, applied to a feed's records."""

from __future__ import annotations

import warnings

import numpy as np

from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import DataError
from torch_tfrecord.native import core
from torch_tfrecord.order.shuffle import Picks
from torch_tfrecord.pipeline.feeds import CountedFeed, Feed
from torch_tfrecord.pipeline.tray import Tray
from torch_tfrecord.records import NO_RECORDS, Records

WARNING_BYTES = 2 * 2**30
_TRAY_BYTES = 8 * 2**20
_PICKS_AT_ONCE = 4096


class ShuffleBuffer:
    def __init__(self, feed: Feed, key: int, min_after_dequeue: int) -> None:
        self.step = 0  # how many records have left
        self._feed, self._picks, self._capacity = feed, Picks(key, min_after_dequeue), min_after_dequeue
        self._slots = core.Slots()
        self._filled = 0
        self._draining: Array | None = None  # the slots that have yet to leave, once the feed has ended
        self._failure: DataError | None = None
        self.record_bytes = 0  # lately, on average
        self._warned = False

    def seek(self, step: int) -> None:
        """Bring a new buffer to where it was after `step` records."""
        feed = self._feed
        if step and isinstance(feed, CountedFeed):
            self.step = step if feed.size is None else min(step, max(feed.size - self._capacity, 0))
            if self.step:
                self._restore(feed)
        while self.step < step and self.take(min(step - self.step, _PICKS_AT_ONCE)):
            pass

    def _restore(self, feed: CountedFeed) -> None:
        residents = self._picks.residents(self.step)
        slots = np.argsort(residents)
        inputs = residents[slots]
        position = done = 0
        while done < len(inputs):
            feed.skip(int(inputs[done]) - position)
            position = int(inputs[done])
            records = feed.read(min(int(inputs[-1]) + 1 - position, 4096))
            assert records is not None
            end = int(np.searchsorted(inputs, position + records.size))
            self._slots.store(*records.take(inputs[done:end] - position), slots[done:end])
            position, done = position + records.size, end
        self._filled = len(inputs)
        feed.skip(self._capacity + self.step - position)

    def take(self, count: int, least: int = 1) -> Records | None:
        """The next `count` records in a buffer of their own; fewer at the end, or if `least` of them fill a tray.

        An error waits for the next call if there are records to give first.
        """
        if self._failure:
            raise self._failure
        room = self.record_bytes + self.record_bytes // 8
        tray = Tray(min(count, _PICKS_AT_ONCE), min(count * room, max(min(least, _PICKS_AT_ONCE) * room, _TRAY_BYTES)))
        try:
            while self._filled < self._capacity and self._draining is None:
                self._fill()
            while tray.rows < count and (tray.rows < least or tray.used < _TRAY_BYTES):
                # Slots may be far larger than what arrives, so measure before taking many.
                fitting = _TRAY_BYTES // self.record_bytes if self.record_bytes else 0
                wanted = min(count - tray.rows, _PICKS_AT_ONCE, max(fitting, least - tray.rows, 1))
                tray.reserve(wanted)
                if self._draining is None:
                    self._replace(self._picks.at(self.step + tray.rows, wanted), tray)
                elif len(self._draining):
                    picks, self._draining = self._draining[:wanted], self._draining[wanted:]
                    self._exchange(NO_RECORDS, picks, tray)
                else:
                    break
                if tray.rows:
                    self.record_bytes = tray.used // tray.rows + 1
        except DataError as error:
            self._failure = error
            if not tray.rows:
                raise
        self.step += tray.rows
        self._check_size()
        return tray.records() if tray.rows else None

    def _fill(self) -> None:
        places = np.arange(self._filled, min(self._filled + _PICKS_AT_ONCE, self._capacity))
        stored = self._feed.pour(self._slots, places, None)
        if not stored and (records := self._read(len(places))):
            self._slots.store(*records, places[: records.size])
            stored = records.size
        self._filled += stored
        self.record_bytes = self._slots.held_bytes() // max(self._filled, 1)
        self._check_size()

    def _replace(self, picks: Array, tray: Tray) -> None:
        """Put some of the picks on the tray, and arriving records in their slots."""
        if not self._feed.pour(self._slots, picks, tray) and (records := self._read(len(picks))):
            self._exchange(records, picks[: records.size], tray)

    def _read(self, limit: int) -> Records | None:
        records = self._feed.read(limit)
        if records is None:
            self._draining = self._picks.drain(self._filled)
        return records

    def _exchange(self, arriving: Records, picks: Array, tray: Tray) -> None:
        while True:
            done, tray.used = self._slots.exchange(*arriving, picks, tray.data, tray.table[tray.rows :], tray.used)
            tray.rows += done
            if done == len(picks):
                return
            arriving, picks = Records(arriving.data, arriving.table[done:]), picks[done:]
            tray.grow()

    def _check_size(self) -> None:
        if not self._warned and self._slots.held_bytes() > WARNING_BYTES:
            self._warned = True
            warnings.warn(
                f"The shuffle buffer has passed 2 GiB, with {self._filled} of min_after_dequeue={self._capacity} "
                "records in it. Every worker of every rank has such a buffer. Lower min_after_dequeue= if memory "
                "is short: shuffle_files mixes the records too.",
                stacklevel=2,
            )
