"""The shuffle buffer: `order.shuffle`'s arithmetic, applied to a feed's records."""

from __future__ import annotations

import warnings

import numpy as np

from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import DataError
from torch_tfrecord.native import core
from torch_tfrecord.order.shuffle import Picks
from torch_tfrecord.pipeline.feeds import CountedFeed, Feed
from torch_tfrecord.records import LENGTH, Records, new_table

WARNING_BYTES = 2 * 2**30
TRAY_BYTES = 8 * 2**20  # at which a tray that need not be a whole batch is full
_NO_RECORDS = Records(np.empty(0, np.uint8), new_table(0))


class ShuffleBuffer:
    def __init__(self, feed: Feed, key: int, min_after_dequeue: int) -> None:
        self.step = 0  # how many records have left
        self._feed, self._picks, self._capacity = feed, Picks(key, min_after_dequeue), min_after_dequeue
        self._slots = core.Slots()
        self._filled = 0
        self._draining: Array | None = None  # the slots that have yet to leave, once the feed has ended
        self._failure: DataError | None = None
        self._record_bytes = 0  # lately, on average
        self._warned = False

    def seek(self, step: int) -> None:
        """Bring a new buffer to where it was after `step` records."""
        feed = self._feed
        if step and isinstance(feed, CountedFeed):
            self.step = step if feed.size is None else min(step, max(feed.size - self._capacity, 0))
            if self.step:
                self._restore(feed)
        while self.step < step and self.take(min(step - self.step, 4096), TRAY_BYTES):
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

    def take(self, count: int, max_bytes: int | None = None) -> Records | None:
        """The next `count` records in a buffer of their own; fewer at the end, or once `max_bytes` is reached.

        An error waits for the next call if there are records to give first.
        """
        if self._failure:
            raise self._failure
        room = count * (self._record_bytes + self._record_bytes // 8)
        tray, table = np.empty(min(room, max_bytes or room), np.uint8), new_table(min(count, 2**16))
        rows = used = 0
        try:
            while rows < count and (max_bytes is None or used < max_bytes):
                wanted = count - rows
                if max_bytes:  # slots may be far larger than what arrives, so measure before taking many
                    wanted = min(wanted, max(max_bytes // self._record_bytes, 1) if self._record_bytes else 1)
                arriving, picks = self._next_picks(wanted, self.step + rows)
                if not len(picks):
                    break
                if rows + len(picks) > len(table):
                    table = np.concatenate([table, new_table(max(len(table), len(picks)))])
                while True:
                    done, used = self._slots.exchange(*arriving, picks, tray, table[rows:], used)
                    rows += done
                    if done == len(picks):
                        break
                    arriving, picks = Records(arriving.data, arriving.table[done:]), picks[done:]
                    smaller, tray = tray, np.empty(2 * len(tray) + 4096, np.uint8)
                    tray[:used] = smaller[:used]
                self._record_bytes = used // rows + 1
        except DataError as error:
            self._failure = error
            if not rows:
                raise
        self.step += rows
        self._check_size()
        return Records(tray[:used], table[:rows]) if rows else None

    def _next_picks(self, wanted: int, step: int) -> tuple[Records, Array]:
        while self._draining is None:
            filling = self._filled < self._capacity
            records = self._feed.read(self._capacity - self._filled if filling else wanted)
            if records is None:
                self._draining = self._picks.drain(self._filled)
            elif not filling:
                return records, self._picks.at(step, records.size)
            else:
                self._slots.store(*records, np.arange(self._filled, self._filled + records.size))
                self._filled += records.size
                self._record_bytes = self._record_bytes or int(records.table[0, LENGTH])
                self._check_size()
        picks, self._draining = self._draining[:wanted], self._draining[wanted:]
        return _NO_RECORDS, picks

    def _check_size(self) -> None:
        if not self._warned and self._slots.held_bytes() > WARNING_BYTES:
            self._warned = True
            warnings.warn(
                f"The shuffle buffer has passed 2 GiB, with {self._filled} of min_after_dequeue={self._capacity} "
                "records in it. Every worker of every rank has such a buffer. Lower min_after_dequeue= if memory "
                "is short: shuffle_files mixes the records too.",
                stacklevel=2,
            )
