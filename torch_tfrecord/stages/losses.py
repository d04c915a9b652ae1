"""Keeping account of what `on_error="skip"` skips, and knowing when to give up."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import cached_property

from torch_tfrecord.errors import DataError
from torch_tfrecord.formats.base import Codec, Decoded
from torch_tfrecord.order.shares import Seat
from torch_tfrecord.records import DAMAGE, ONE_RECORD, SHORTFALL

MAX_WARNINGS = 10
# How many bad places it takes to give up before the end of an epoch: half the records, within these bounds.
FEWEST_TO_JUDGE = 1000
MOST_TO_JUDGE = 100_000
FEWEST_BYTES_TO_JUDGE = 4096


class Losses:
    """`publish` takes this reader's count of skipped records, and returns that of its whole rank."""

    def __init__(self, codec: Codec, seen: int, lost: int, publish: Callable[[int], int]) -> None:
        self._codec, self._publish = codec, publish
        self._from_start, self._seen, self.lost = not seen, seen, lost
        self._places = self._gap_bytes = self._bytes = 0
        self._first: DataError | None = None
        publish(lost)

    def add(self, decoded: Decoded) -> None:
        tray = decoded.tray
        self._seen += tray.size
        self._bytes += tray.payload_bytes
        for bad in decoded.bad:
            damage = int(tray.table[bad.row, DAMAGE])
            self.lost += 1
            self._places += damage != SHORTFALL
            self._gap_bytes += damage if damage > ONE_RECORD else 0
            if self._first is None or (damage != SHORTFALL and self._places <= MAX_WARNINGS):
                error = self._codec.locate(tray, bad)
                self._first = self._first or error
                warnings.warn(f"Skipped: {error.finding}", stacklevel=2)
        if decoded.bad:
            self._publish(self.lost)
            records, size, unreadable = self._totals
            enough = min(max(records // 2, FEWEST_TO_JUDGE), MOST_TO_JUDGE)
            if self._places >= enough and 2 * self._places > self._seen:
                raise self._give_up(f"{self.lost} of the first {self._seen} records")
            # A gap counts as one record however many it hides, so only its bytes tell.
            if unreadable > max(size // 2, FEWEST_BYTES_TO_JUDGE):
                raise self._give_up(f"{unreadable} of {size} bytes")

    @cached_property
    def _totals(self) -> tuple[int, int, int]:
        shards = self._codec.shards
        return sum(s.count or 0 for s in shards), sum(s.size for s in shards), sum(s.unreadable for s in shards)

    def finish(self, seat: Seat, rank_records: int | None) -> None:
        """Judge by the whole rank where its records are counted. A few records are too few to judge a part by."""
        if self._first is None:
            return
        lost, seen = (self._publish(self.lost), rank_records) if rank_records else (self.lost, self._seen)
        sees_all = seat.world_size == 1 if rank_records else seat.readers == 1
        if 2 * lost > seen and (sees_all or lost >= 10):
            raise self._give_up(f"{lost} of {seen} records")
        unscanned = not rank_records and seat.readers == 1 and self._from_start
        if unscanned and self._gap_bytes > max(self._bytes, FEWEST_BYTES_TO_JUDGE):
            raise self._give_up(f"{self._gap_bytes} of {self._gap_bytes + self._bytes} bytes")
        if self.lost > min(self._places, MAX_WARNINGS):
            warnings.warn(f"This reader skipped {self.lost} records in all. See dataset.skipped.", stacklevel=2)

    def _give_up(self, amount: str) -> DataError:
        assert self._first
        cause = f'Most of the data is bad ({amount}), so on_error="skip" gives up.'
        return type(self._first)(f"{cause} The first was: {self._first.finding}")
