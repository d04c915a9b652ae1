"""ArrayRecord shards, through the `array-record` package, which checks each chunk's hash.

The package finds records by number and tells no byte offsets, so here a record's offset is its number.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import CorruptRecordError, DataError, printable
from torch_tfrecord.reading.cursor import Cursor, Framer
from torch_tfrecord.records import DAMAGE, NUMBER, OFFSET, ONE_RECORD, SHARD, SHORTFALL, Records
from torch_tfrecord.storage.damage import too_large
from torch_tfrecord.storage.shard import Shard
from torch_tfrecord.storage.stores import LocalStore
from torch_tfrecord.storage.streams import Opener

_SIGNATURE = b"\x83\xaf\x70\xd1\x0d\x88\x4a\x3f"
# Reading ahead uses the package's pool of threads, which a forked worker does not inherit.
_NO_READAHEAD = "readahead_buffer_size:0,max_parallelism:0"
_READ_BYTES = 2**18
_MAX_ROWS = 4096
_MAX_IDLE = 16
_LARGE_GROUP = 2**22


def is_array_record(shard: Shard) -> bool:
    """The package reads by path, so only a local file can be one."""
    try:
        return isinstance(shard.store, LocalStore) and shard.head(len(_SIGNATURE)) == _SIGNATURE
    except OSError:
        return False  # reading will report it


class ArrayRecords(Framer):
    """Opens the shards of one dataset. Opening parses a shard's whole index, so a few idle readers are kept."""

    def __init__(self, path: str, limit: int) -> None:
        try:
            from array_record.python.array_record_module import ArrayRecordReader
        except ImportError as error:
            cause = 'it is an ArrayRecord file. To read those, run `pip install "torch_tfrecord[array-record]"`.'
            raise DataError(cause, path=path) from error
        self._path, self.limit, self._reader = path, limit, ArrayRecordReader
        self._idle: dict[tuple[int, str], Any] = {}  # by process too, since a fork shares the file's position

    def __reduce__(self) -> tuple[Any, ...]:
        return ArrayRecords, (self._path, self.limit)

    def split(self, data: Array, table: Array, final: bool, check: bool) -> tuple[int, int]:
        raise NotImplementedError("only the package finds these records, so they have a cursor of their own")

    def take(self, shard: Shard) -> Any:
        """Raises `RuntimeError` for a damaged file, as the reader's own methods do."""
        now = shard.store.entry(shard.entry.name)
        if not now or (now.size, now.modified) != (shard.size, shard.entry.modified):
            raise DataError("the file changed or went while in use. Make the dataset again.", path=shard.path)
        if (idle := self._idle.pop((os.getpid(), shard.path), None)) is not None:
            return idle
        if not (isinstance(shard.store, LocalStore) and shard.head(len(_SIGNATURE)) == _SIGNATURE):
            cause = f"it is not a local ArrayRecord file, and {printable(self._path)} is."
            raise DataError(f"{cause} Narrow the pattern, or restore the file.", path=shard.path)
        path = os.fsencode(shard.store.locate(shard.entry.name))
        reader = self._reader(path, _NO_READAHEAD, file_reader_buffer_size=_READ_BYTES // 4)
        if not reader.ok():
            reader.close()  # which raises the cause
        return reader

    def give_back(self, shard: Shard, reader: Any) -> None:
        """A reader holds its last group of records, so only those of small groups are worth their memory."""
        if not _has_large_groups(reader, shard):
            self._idle[os.getpid(), shard.path] = reader
        for key in list(self._idle)[:-_MAX_IDLE]:
            self._idle.pop(key, None)

    def count(self, shards: list[Shard]) -> None:
        """Each shard ends with its count, so this is no scan."""
        self._idle.clear()  # no file stays open until iterating begins
        for shard in shards:
            in_order = False
            if not shard.size:
                shard.count = shard.count or 0
            elif not shard.count:
                try:
                    reader = self.take(shard)
                    shard.count, in_order = reader.num_records(), _has_large_groups(reader, shard)
                except RuntimeError:  # one damaged place, which reading will report
                    shard.count, shard.unreadable = 1, shard.size
            # A group is decoded whole, so the blocks of a large one keep their order, as those of a gzip shard do.
            shard.offsets = None if in_order else range(shard.count or 0)


def _group_size(reader: Any) -> int:
    found = re.search(r"group_size:(\d+)", reader.writer_options_string() or "")
    return max(int(found[1]), 1) if found else 1


def _has_large_groups(reader: Any, shard: Shard) -> bool:
    group = min(_group_size(reader), reader.num_records())
    return bool(group > 1 and group * shard.size > _LARGE_GROUP * reader.num_records())


class ArrayRecordCursor(Cursor):
    """Damage costs the group of records that it lies in, or all of them if it is in the shard's index."""

    def __init__(self, shard: Shard, files: ArrayRecords, opener: Opener, tolerant: bool) -> None:
        super().__init__(shard, files, opener, tolerant)
        self._files = files
        self._reader: Any = None
        self._lost, self._cause = range(0), ""  # the records of the last damaged place

    def close(self) -> None:
        if self._reader is not None:
            self._files.give_back(self.shard, self._reader)
        self._reader = None

    def approach(self, number: int, likely_stop: int | None) -> None:
        self.number = number

    def confirm(self) -> None:
        """The count was checked when the shard was opened."""

    def chunks(self, check: bool = True) -> Iterator[Records]:
        self.seek(0)
        while records := self.read(_MAX_ROWS):
            yield records

    def read(self, limit: int) -> Records | None:
        payloads = self._payloads(min(limit, _MAX_ROWS)) if self.number not in self._lost else []
        if payloads:
            return self._placed(Records.of(payloads))
        if self.number not in self._lost:
            return None
        if not self._tolerant:
            raise CorruptRecordError(self._cause, path=self.shard.path, record=self.number, skippable=True)
        holes = Records.of([self._cause.encode()] * min(limit, self._lost.stop - self.number, _MAX_ROWS))
        holes.table[:, DAMAGE] = SHORTFALL
        if self.number == self._lost.start:
            holes.table[0, DAMAGE] = ONE_RECORD
        return self._placed(holes)

    def _payloads(self, limit: int) -> list[bytes]:
        """The records up to the next damage, which is noted."""
        payloads: list[bytes] = []
        if not self._open():
            return payloads
        size, reader = 0, self._reader
        group, count = _group_size(reader), reader.num_records()
        try:
            if reader.record_index() != self.number:
                reader.seek(self.number)
            for number in range(self.number, min(self.number + limit, count)):
                payload = reader.read()
                if len(payload) > self._files.limit:
                    self._lose(number, 1, too_large(len(payload), self._files.limit, None).cause)
                    break
                payloads.append(payload)
                size += len(payload)
                if size >= _READ_BYTES:
                    break
        except RuntimeError as error:
            self._reader = None  # it fails from now on
            start = (self.number + len(payloads)) // group * group
            self._lose(start, min(group, count - start), f"the data is damaged ({error}). Restore the file.")
        return payloads

    def _open(self) -> bool:
        shard = self.shard
        if self._reader is None and (shard.size or shard.count):
            try:
                reader = self._files.take(shard)
            except RuntimeError as error:
                cause = f"the ArrayRecord file is cut short or damaged, or is plain Riegeli ({error}). Restore it."
                self._lose(0, shard.count or 1, cause)
                return False
            if shard.count not in (None, count := reader.num_records()):
                cause = f"it holds {count} records, and {printable(shard.counted_by or '')} gives {shard.count}."
                raise DataError(f"{cause} Restore the one that changed.", path=shard.path)
            self._reader = reader
        return self._reader is not None

    def _lose(self, start: int, count: int, cause: str) -> None:
        self._lost, self._cause = range(start, start + count), printable(cause)

    def _placed(self, records: Records) -> Records:
        records.table[:, SHARD] = self.shard.number
        records.table[:, NUMBER] = records.table[:, OFFSET] = np.arange(self.number, self.number + records.size)
        self.number += records.size
        return records
