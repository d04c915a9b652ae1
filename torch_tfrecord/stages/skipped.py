"""Counting the records that `on_error="skip"` leaves out, warning of them, and giving up if most of the data is bad."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import cached_property

from torch_tfrecord.errors import DataError
from torch_tfrecord.formats.base import BaseFormat, Decoded
from torch_tfrecord.order.shares import ReaderId
from torch_tfrecord.records import DAMAGE, MISSING_RECORD, ONE_RECORD

_MAX_WARNINGS = 10
# How many bad places it takes to give up before the end of an epoch: half the records, within these bounds.
_FEWEST_TO_JUDGE = 1000
_MOST_TO_JUDGE = 100_000
_FEWEST_BYTES_TO_JUDGE = 4096


class SkippedRecords:
    """One reader's count of the records that it has skipped in one dataset.

    `seen` and `lost` are how many records it had read and skipped before a resume. `publish` takes this reader's count
    of skipped records, and returns that of its whole rank.
    """

    def __init__(self, format: BaseFormat, seen: int, lost: int, publish: Callable[[int], int]) -> None:
        self._format, self._publish = format, publish
        self._from_start, self._seen, self.lost = not seen, seen, lost
        self._bad_places = 0  # as `lost`, without the records that are only missing from the end of a short shard
        self._gap_bytes = 0  # in stretches of a shard that could not be split into records
        self._bytes = 0
        self._first_error: DataError | None = None
        publish(lost)

    def add_good(self, count: int, size: int) -> None:
        """Count some records of `size` bytes in all, none of which is bad."""
        self._seen += count
        self._bytes += size

    def add(self, decoded: Decoded) -> None:
        """Count some decoded records. Raises `DataError` as soon as it is clear that most of the data is bad."""
        records = decoded.records
        self.add_good(records.size, records.payload_bytes)
        for bad in decoded.bad:
            damage = int(records.table[bad.row, DAMAGE])
            self.lost += 1
            self._bad_places += damage != MISSING_RECORD
            self._gap_bytes += damage if damage > ONE_RECORD else 0
            if self._first_error is None or (damage != MISSING_RECORD and self._bad_places <= _MAX_WARNINGS):
                error = self._format.locate(records, bad)
                self._first_error = self._first_error or error
                warnings.warn(f"Skipped: {error.finding}", stacklevel=2)
        if decoded.bad:
            self._publish(self.lost)
            count, size, unreadable = self._totals
            enough = min(max(count // 2, _FEWEST_TO_JUDGE), _MOST_TO_JUDGE)
            if self._bad_places >= enough and 2 * self._bad_places > self._seen:
                raise self._give_up(f"{self.lost} of the first {self._seen} records")
            # A gap counts as one record however many it hides, so only its bytes tell.
            if unreadable > max(size // 2, _FEWEST_BYTES_TO_JUDGE):
                raise self._give_up(f"{unreadable} of {size} bytes")

    def finish(self, reader_id: ReaderId, rank_records: int | None, is_selection: bool = False) -> None:
        """At the end of an epoch, raise `DataError` if most of it was bad, or else warn of what was skipped.

        The whole rank is judged where `rank_records` says how many records it had, and otherwise this reader. Either
        may be only a part of the data, as a filter's selection is, and is then not condemned for fewer than 10 records.
        """
        if self._first_error is None:
            return
        lost, seen = (self._publish(self.lost), rank_records) if rank_records else (self.lost, self._seen)
        sees_all = not is_selection and (reader_id.world_size if rank_records else reader_id.readers) == 1
        if 2 * lost > seen and (sees_all or lost >= 10):
            raise self._give_up(f"{lost} of {seen} records")
        read_all_uncounted = not rank_records and reader_id.readers == 1 and self._from_start
        if read_all_uncounted and self._gap_bytes > max(self._bytes, _FEWEST_BYTES_TO_JUDGE):
            raise self._give_up(f"{self._gap_bytes} of {self._gap_bytes + self._bytes} bytes")
        if self.lost > min(self._bad_places, _MAX_WARNINGS):
            warnings.warn(f"This reader skipped {self.lost} records in all. See dataset.skipped.", stacklevel=2)

    @cached_property
    def _totals(self) -> tuple[int, int, int]:
        """The counted records of all shards, their bytes, and the bytes that counting found unreadable."""
        shards = self._format.shards
        count = sum(shard.count or 0 for shard in shards)
        return count, sum(shard.size for shard in shards), sum(shard.unreadable for shard in shards)

    def _give_up(self, amount: str) -> DataError:
        assert self._first_error
        cause = f'Most of the data is bad ({amount}), so on_error="skip" gives up.'
        return type(self._first_error)(f"{cause} The first was: {self._first_error.finding}")
