"""ArrayRecord files, which `TFRecordFormat` reads through the `array-record` package.

Such a file stores its records in groups, each compressed and hashed as one, and ends with a table of the groups. The
package checks the hashes. It finds records by number and gives no byte offsets, so here a record's offset is its
number, and a cursor does the work that a framer does in other formats.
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
from torch_tfrecord.records import DAMAGE, MISSING_RECORD, NUMBER, OFFSET, ONE_RECORD, SHARD, Records
from torch_tfrecord.storage.damage import ARRAY_RECORD, too_large
from torch_tfrecord.storage.stores import LocalStore, Shard
from torch_tfrecord.storage.streams import Opener

# Reading ahead uses the package's pool of threads, which a forked worker does not inherit.
_NO_READAHEAD = "readahead_buffer_size:0,max_parallelism:0"
_READ_BYTES = 2**18
_MAX_ROWS = 4096
_MAX_IDLE = 16  # files that are kept open while no cursor uses them
_LARGE_GROUP = 2**22  # bytes


def is_array_record(shard: Shard) -> bool:
    """Whether a shard is a local ArrayRecord file. The package reads by path, so it cannot read a remote one."""
    try:
        return isinstance(shard.store, LocalStore) and shard.head(len(ARRAY_RECORD)) == ARRAY_RECORD
    except OSError:
        return False  # reading will report it


class ArrayRecordFiles(Framer):
    """Opens the ArrayRecord shards of one dataset, as instances of the package's `ArrayRecordReader`.

    Opening a file parses its whole table of groups, so a few are kept open between uses. This class is a `Framer` only
    so that a format can hold it in a framer's place. `path` is the shard that showed the dataset to be ArrayRecord.
    """

    def __init__(self, path: str, limit: int) -> None:
        try:
            from array_record.python.array_record_module import ArrayRecordReader
        except ImportError as error:
            cause = 'it is an ArrayRecord file. To read those, run `pip install "torch_tfrecord[array-record]"`.'
            raise DataError(cause, path=path) from error
        self._path, self.limit, self._open = path, limit, ArrayRecordReader
        # By process id and path. A forked worker must not use its parent's files, whose offsets it shares.
        self._idle: dict[tuple[int, str], Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return ArrayRecordFiles, (self._path, self.limit)

    def split(self, data: Array, table: Array, final: bool, check: bool) -> tuple[int, int]:
        raise NotImplementedError("only the package finds these records, so `ArrayRecordCursor` reads them")

    def take(self, shard: Shard) -> Any:
        """Return an open file for the caller's sole use. A damaged one raises `RuntimeError`, as the package does."""
        now = shard.store.entry(shard.entry.name)
        if not now or (now.size, now.modified) != (shard.size, shard.entry.modified):
            raise DataError("the file changed or went while in use. Make the dataset again.", path=shard.path)
        if (idle := self._idle.pop((os.getpid(), shard.path), None)) is not None:
            return idle
        if not (isinstance(shard.store, LocalStore) and shard.head(len(ARRAY_RECORD)) == ARRAY_RECORD):
            cause = f"it is not a local ArrayRecord file, and {printable(self._path)} is."
            raise DataError(f"{cause} Narrow the pattern, or restore the file.", path=shard.path)
        path = os.fsencode(shard.store.locate(shard.entry.name))
        file = self._open(path, _NO_READAHEAD, file_reader_buffer_size=_READ_BYTES // 4)
        if not file.ok():
            file.close()  # which raises the cause
        return file

    def give_back(self, shard: Shard, file: Any) -> None:
        """Keep a file from `take` for the next caller, unless its groups are large: it holds the last one in memory."""
        if not _has_large_groups(file, shard):
            self._idle[os.getpid(), shard.path] = file
        for key in list(self._idle)[:-_MAX_IDLE]:
            self._idle.pop(key, None)

    def count(self, shards: list[Shard]) -> None:
        """Give the shards their counts. Each file stores its count, so no records are read."""
        self._idle.clear()  # no file stays open until iterating begins
        for shard in shards:
            in_order = False
            if not shard.size:
                shard.count = shard.count or 0
            elif not shard.count:
                try:
                    file = self.take(shard)
                    shard.count, in_order = file.num_records(), _has_large_groups(file, shard)
                except RuntimeError:  # count it as one damaged record, which reading will report
                    shard.count, shard.unreadable = 1, shard.size
            # A group is decompressed whole, so a shard of large groups is read in order, as a gzip shard is.
            shard.offsets = None if in_order else range(shard.count or 0)


def _group_size(file: Any) -> int:
    """The number of records in each of the file's groups."""
    found = re.search(r"group_size:(\d+)", file.writer_options_string() or "")
    return max(int(found[1]), 1) if found else 1


def _has_large_groups(file: Any, shard: Shard) -> bool:
    group = min(_group_size(file), file.num_records())
    return bool(group > 1 and group * shard.size > _LARGE_GROUP * file.num_records())


class ArrayRecordCursor(Cursor):
    """Reads one ArrayRecord shard.

    Damage loses the group of records that it lies in, or all records if it lies in the file's table of groups.
    """

    def __init__(self, shard: Shard, files: ArrayRecordFiles, opener: Opener, skip_errors: bool) -> None:
        super().__init__(shard, files, opener, skip_errors)
        self._files = files
        self._file: Any = None
        self._lost_numbers, self._cause = range(0), ""  # of the last damage that was found

    def close(self) -> None:
        if self._file is not None:
            self._files.give_back(self.shard, self._file)
        self._file = None

    def approach(self, number: int, likely_stop: int | None) -> None:
        self.number = number

    def confirm(self) -> None:
        """Do nothing, because the count was checked when the shard was opened."""

    def read_all(self, check: bool = True) -> Iterator[Records]:
        self.seek(0)
        while records := self.read(_MAX_ROWS):
            yield records

    def read(self, limit: int) -> Records | None:
        payloads = self._read_payloads(min(limit, _MAX_ROWS)) if self.number not in self._lost_numbers else []
        if payloads:
            return self._with_numbers(Records.of(payloads))
        if self.number not in self._lost_numbers:
            return None
        if not self._skip_errors:
            raise CorruptRecordError(self._cause, path=self.shard.path, record=self.number, skippable=True)
        count = min(limit, self._lost_numbers.stop - self.number, _MAX_ROWS)
        damaged = Records.of([self._cause.encode()] * count)
        damaged.table[:, DAMAGE] = MISSING_RECORD
        if self.number == self._lost_numbers.start:
            damaged.table[0, DAMAGE] = ONE_RECORD
        return self._with_numbers(damaged)

    def _read_payloads(self, limit: int) -> list[bytes]:
        """Read up to `limit` records. At damage, note it and return the records before it."""
        payloads: list[bytes] = []
        if not self._open():
            return payloads
        size, file = 0, self._file
        group, count = _group_size(file), file.num_records()
        try:
            if file.record_index() != self.number:
                file.seek(self.number)
            for number in range(self.number, min(self.number + limit, count)):
                payload = file.read()
                if len(payload) > self._files.limit:
                    self._note_damage(number, 1, too_large(len(payload), self._files.limit, None).cause)
                    break
                payloads.append(payload)
                size += len(payload)
                if size >= _READ_BYTES:
                    break
        except RuntimeError as error:
            self._file = None  # after an error, all its methods fail
            start = (self.number + len(payloads)) // group * group
            self._note_damage(start, min(group, count - start), f"the data is damaged ({error}). Restore the file.")
        return payloads

    def _open(self) -> bool:
        """Open the shard if need be, and return whether there is a file to read from."""
        shard = self.shard
        if self._file is None and (shard.size or shard.count):
            try:
                file = self._files.take(shard)
            except RuntimeError as error:
                cause = f"the ArrayRecord file is cut short or damaged, or is plain Riegeli ({error}). Restore it."
                self._note_damage(0, shard.count or 1, cause)
                return False
            if shard.count not in (None, count := file.num_records()):
                cause = f"it holds {count} records, and {printable(shard.counted_by or '')} gives {shard.count}."
                raise DataError(f"{cause} Restore the one that changed.", path=shard.path)
            self._file = file
        return self._file is not None

    def _note_damage(self, start: int, count: int, cause: str) -> None:
        self._lost_numbers, self._cause = range(start, start + count), printable(cause)

    def _with_numbers(self, records: Records) -> Records:
        """Fill in the records' shard and numbers, and move past them."""
        records.table[:, SHARD] = self.shard.number
        records.table[:, NUMBER] = records.table[:, OFFSET] = np.arange(self.number, self.number + records.size)
        self.number += records.size
        return records
