"""`Records`: many undecoded records in one byte buffer.

This is the form in which records go from the shards, through the shuffle buffer, to a format's `decode`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import BadRow, CorruptRecordError

# The fields of a row of `Records.table`. native/src/core.h declares them in the same order.
START = 0  # where the record starts in `Records.data`
LENGTH = 1  # in bytes
OFFSET = 2  # where the record, with any header, starts in its uncompressed shard
SHARD = 3  # the shard's number in its dataset
NUMBER = 4  # the record's number in its shard
DAMAGE = 5  # 0 for an intact record, or else one of the values below
PASS = 6  # the pass in which the record was read
WIDTH = 7  # the number of fields

# The values of DAMAGE. Any larger one is the size in bytes of an unreadable stretch, which may hide many records.
MISSING_RECORD = 1  # the shard's count promised this record, but it was not found
ONE_RECORD = 2  # exactly one record is damaged


class Records(NamedTuple):
    """Records' bytes in the uint8 array `data`, and an int64 `table` with a row for each record.

    With `on_error="skip"` a damaged record keeps its row, so that damage moves no other record in the order. Its bytes
    are then the text that says what is wrong.
    """

    data: Array
    table: Array

    @property
    def size(self) -> int:
        """The number of records. `len()` would count the two fields of the tuple."""
        return len(self.table)

    @property
    def spans(self) -> Array:
        """The start and the length of each record in `data`, as an array of `[size, 2]`."""
        return np.ascontiguousarray(self.table[:, : LENGTH + 1])

    @property
    def payload_bytes(self) -> int:
        """The total length of the records. `data` may hold other bytes too."""
        return int(self.table[:, LENGTH].sum())

    def take(self, rows: Any) -> Records:
        """Select records by a slice, a mask or row numbers. The result shares `data`."""
        return Records(self.data, np.ascontiguousarray(self.table[rows]))

    def payload(self, row: int) -> bytes:
        """A copy of one record's bytes."""
        start, length = self.table[row, : LENGTH + 1]
        return self.data[start : start + length].tobytes()

    def damaged(self) -> list[BadRow]:
        """An error for each damaged record. Only reading that skips errors gives such records."""
        rows = np.flatnonzero(self.table[:, DAMAGE]).tolist()
        return [BadRow(row, self.payload(row).decode(), CorruptRecordError) for row in rows]

    @staticmethod
    def of(payloads: Sequence[bytes]) -> Records:
        """Make records of byte strings that come from no shard."""
        table = new_table(len(payloads))
        table[:, LENGTH] = [len(payload) for payload in payloads]
        table[:, START] = np.cumsum(table[:, LENGTH]) - table[:, LENGTH]
        return Records(np.frombuffer(b"".join(payloads), np.uint8), table)

    @staticmethod
    def join(parts: Sequence[Records]) -> Records:
        """Copy the parts, in order, into one byte buffer and one table."""
        tables = [part.table.copy() for part in parts]
        start = 0
        for part, table in zip(parts, tables, strict=True):
            table[:, START] += start
            start += len(part.data)
        return Records(np.concatenate([part.data for part in parts]), np.concatenate(tables))


def new_table(rows: int) -> Array:
    """A table of zeros for `rows` records."""
    return np.zeros((rows, WIDTH), np.int64)
