"""Many records in one buffer: what flows from the shards, through the shuffle, to a decoder."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import BadRow, CorruptRecordError

# The columns of a record table. native/src/core.h declares the same layout.
START = 0  # of the record in `data`
LENGTH = 1
OFFSET = 2  # of the record's frame in its uncompressed shard
SHARD = 3
NUMBER = 4  # of the record in its shard
DAMAGE = 5  # 0 for a record. A hole has one of the values below, and its data is the cause, as text.
PASS = 6  # over the data, in which the record was read
WIDTH = 7

SHORTFALL = 1  # a record that a count promised
ONE_RECORD = 2  # anything larger is the size in bytes of a gap that may hide many records


class Records(NamedTuple):
    """A uint8 buffer, and a table with one row for each record in it.

    A damaged record keeps its place in the order as a hole, so that damage moves no other record.
    """

    data: Array
    table: Array

    @property
    def size(self) -> int:
        return len(self.table)

    @property
    def spans(self) -> Array:
        """The start and length of each record."""
        return np.ascontiguousarray(self.table[:, : LENGTH + 1])

    @property
    def payload_bytes(self) -> int:
        return int(self.table[:, LENGTH].sum())

    def take(self, rows: Any) -> Records:
        return Records(self.data, np.ascontiguousarray(self.table[rows]))

    def payload(self, row: int) -> bytes:
        start, length = self.table[row, : LENGTH + 1]
        return self.data[start : start + length].tobytes()

    def holes(self) -> list[BadRow]:
        """The damaged places among records that were read tolerantly."""
        rows = np.flatnonzero(self.table[:, DAMAGE]).tolist()
        return [BadRow(row, self.payload(row).decode(), CorruptRecordError) for row in rows]

    @staticmethod
    def of(payloads: Sequence[bytes]) -> Records:
        table = new_table(len(payloads))
        table[:, LENGTH] = [len(payload) for payload in payloads]
        table[:, START] = np.cumsum(table[:, LENGTH]) - table[:, LENGTH]
        return Records(np.frombuffer(b"".join(payloads), np.uint8), table)

    @staticmethod
    def join(parts: Sequence[Records]) -> Records:
        tables = [part.table.copy() for part in parts]
        start = 0
        for part, table in zip(parts, tables, strict=True):
            table[:, START] += start
            start += len(part.data)
        return Records(np.concatenate([part.data for part in parts]), np.concatenate(tables))


def new_table(rows: int) -> Array:
    return np.zeros((rows, WIDTH), np.int64)
