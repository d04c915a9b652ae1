"""The reference for reading: checksums, finding TFRecord frames and lines, and the pipeline that shuffles records.

The pipeline has no threads, opens no file and builds no batch. Every record is `put` into it, and comes out for Python
to decode. `_core.pyi` documents each method.
"""

from __future__ import annotations

import re
import struct
import sys
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from crcmod.predefined import mkPredefinedCrcFun

from torch_tfrecord.dtypes import Array
from torch_tfrecord.native import codes
from torch_tfrecord.native.reference.copies import slices
from torch_tfrecord.records import DAMAGE, LENGTH, NUMBER, START

_crc32c = mkPredefinedCrcFun("crc-32c")
# Where a header with a length under 4 GiB may start.
_SHORT_LENGTH = re.compile(rb"(?=.{4}\0{4}.{4})(?!\0{12})", re.DOTALL)
_NEWLINE = re.compile(rb"\n")

_CHUNK_BYTES = 3 * 2**20
_GROWTH = 4
_MASK = 2**64 - 1

_Record: TypeAlias = tuple[bytes, list[int]]  # its bytes, and its row of a `Records.table`


def crc32c(data: Any) -> int:
    return int(_crc32c(bytes(data)))


def _checks_out(view: memoryview, start: int, stop: int) -> bool:
    """Return whether the bytes from `start` to `stop` are followed by their checksum."""
    return codes.mask(crc32c(view[start:stop])) == int.from_bytes(view[stop : stop + 4], "little")


def split_tfrecords(data: Any, table: Array, limit: int, check: bool) -> tuple[int, int, int]:
    view, count, used = memoryview(data), 0, 0
    while count < len(table) and used + 12 <= len(view):
        if not _checks_out(view, used, used + 8):
            return count, used, codes.BAD_HEADER
        (length,) = struct.unpack_from("<Q", view, used)
        if length > limit:
            return count, used, codes.TOO_LARGE
        if used + 16 + length > len(view):
            break
        if check and not _checks_out(view, used + 12, used + 12 + length):
            return count, used, codes.BAD_PAYLOAD
        table[count] = used + 12, length, used, 0, 0, 0, 0
        count, used = count + 1, used + 16 + length
    return count, used, codes.FINE


def find_header(data: Any) -> int:
    view = memoryview(data)
    starts = (match.start() for match in _SHORT_LENGTH.finditer(view))
    return next((start for start in starts if _checks_out(view, start, start + 8)), -1)


def split_lines(data: Any, table: Array, limit: int, final: bool) -> tuple[int, int, int]:
    view, count, used = memoryview(data), 0, 0
    while count < len(table) and used < len(view):
        newline = _NEWLINE.search(view, used)
        stop = newline.start() if newline else len(view)
        length = stop - used - (stop > used and view[stop - 1] == ord("\r"))
        if length > limit:
            return count, used, codes.TOO_LARGE
        if not newline and not final:
            break
        table[count] = used, length, used, 0, 0, 0, 0
        count, used = count + 1, stop + bool(newline)
    return count, used, codes.FINE


@dataclass
class _Visit:
    """Runs that move forward through one shard, and the records that have been put for them."""

    source: tuple[int, int]  # the shard and the pass
    residue: int
    step: int
    last_stop: int = 0
    is_closing: bool = False
    records: deque[_Record] = field(default_factory=deque)


@dataclass
class _Run:
    visit: _Visit
    start: int
    stop: int


class Pipeline:
    def __init__(self, shards: int, capacity: int, threads: int, cutting: codes.Cutting, *_: object) -> None:
        self._capacity, self._cutting, self._rows = capacity, cutting, cutting.least_rows
        self._runs: deque[_Run] = deque()
        self._visits: dict[int, _Visit] = {}
        self._slots: dict[int, _Record] = {}
        self._draining: deque[int] = deque()
        self._left: list[_Record] = []  # those that have left the buffer
        self._arrived = self._resting_bytes = self._left_bytes = 0
        self._limit, self._checked = sys.maxsize, -1
        self._was_put = self._is_finishing = False
        self.begin(0, 0, np.empty(0, np.int64), 0, -1)

    def begin(self, key: int, draw: int, places: Array, discarded: int, checked: int) -> None:
        self._key, self._draw, self._places = key, draw, deque(places.tolist())
        self._to_discard, self._to_check = discarded, checked

    def add_runs(self, runs: Array, residue: int, step: int) -> None:
        for handle, shard, start, stop, _, closes, pass_number in runs.tolist():
            visit = self._visits.get(handle)
            if not visit or visit.is_closing or visit.source != (shard, pass_number) or start < visit.last_stop:
                visit = self._visits[handle] = _Visit((shard, pass_number), residue, step)
            visit.last_stop, visit.is_closing = stop, closes
            self._runs.append(_Run(visit, start, stop))

    def end_shard(self, handle: int) -> None:
        for run in self._runs:
            run.visit.last_stop, run.visit.is_closing = 0, False
        self._runs.clear()
        self._visits.pop(handle, None)

    def awaited(self) -> tuple[int, int, int]:
        return self._runs[0].start, 0, 0

    def put(self, data: Any, table: Array) -> None:
        self._runs[0].visit.records.extend(zip(slices(data, table[:, : LENGTH + 1]), table.tolist(), strict=True))
        self._was_put = True

    def stop_at(self, limit: int) -> None:
        self._limit = limit

    def drain(self, order: Array, key: int) -> None:
        self._draining, self._key, self._draw = deque(order.tolist()), key, 0

    def finish(self) -> None:
        self._runs, self._is_finishing = deque([self._runs[0]] if self._was_put else []), True

    def wait(self) -> int:
        self._was_put = False
        while not self._is_full() and self._need() == codes.WORKING:
            if self._draining:
                self._leave(self._vacate(self._draining.popleft()))
            else:
                self._follow(self._runs[0])
        if self._is_full() or self._is_finishing:
            return codes.READY if self._left else codes.ENDED
        return self._need()

    def status(self) -> tuple[int, int, int, int, int, int]:
        return self._need(), len(self._runs), self._arrived, len(self._slots), self._resting_bytes, self._checked

    def take(self) -> tuple[bytes, bytearray, int, int]:
        taken, self._left, self._left_bytes = self._left, [], 0
        self._rows = min(_GROWTH * self._rows, self._cutting.most_rows)
        table = np.array([row for _, row in taken], np.int64)
        table[:, START] = np.cumsum(table[:, LENGTH]) - table[:, LENGTH]
        data = b"".join(payload for payload, _ in taken)
        return data, bytearray(table.tobytes()), _checksum(taken[0]), len(data)

    def close(self) -> None:
        self._slots.clear()

    def _need(self) -> int:
        if self._draining:
            return codes.WORKING
        if self._arrived >= self._limit:
            return codes.AT_LIMIT
        if not self._runs:
            return codes.NEEDS_RUNS
        return codes.WORKING if self._runs[0].visit.records else codes.NEEDS_RECORDS

    def _is_full(self) -> bool:
        count = len(self._left)
        return count >= self._rows or (self._left_bytes >= _CHUNK_BYTES and count % self._cutting.least_rows == 0)

    def _follow(self, run: _Run) -> None:
        """Take one record off the run's visit. It arrives, unless it lies before the run or between its steps."""
        record = run.visit.records.popleft()
        number = record[1][NUMBER]
        if number < run.start:
            return
        run.start += 1
        if run.start == run.stop:
            self._runs.popleft()
        if (number - run.visit.residue) % run.visit.step == 0:
            self._arrive(record)

    def _arrive(self, record: _Record) -> None:
        self._arrived += 1
        if len(self._slots) < self._capacity:
            pick = self._places.popleft() if self._places else len(self._slots)
        else:
            pick = _hash(self._key, self._draw) % (self._capacity + 1)
            self._draw += 1
            self._leave(record if pick == self._capacity else self._vacate(pick))
        if pick < self._capacity:
            self._slots[pick] = record
            self._resting_bytes += len(record[0])

    def _vacate(self, slot: int) -> _Record:
        self._resting_bytes -= len(self._slots[slot][0])
        return self._slots.pop(slot)

    def _leave(self, record: _Record) -> None:
        if not self._to_discard:
            self._left.append(record)
            self._left_bytes += len(record[0])
            return
        if self._to_check == 0:
            self._checked = _checksum(record)
        self._to_discard, self._to_check = self._to_discard - 1, self._to_check - 1


def _hash(key: int, step: int) -> int:
    """`hashes` of order/hashing.py, for one step."""
    x = step * 0x9E3779B97F4A7C15 + key & _MASK
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    x = (x ^ x >> 27) * 0x94D049BB133111EB & _MASK
    return x ^ x >> 31


def _checksum(record: _Record) -> int:
    payload, row = record
    return 0 if row[DAMAGE] else crc32c(payload[: 2**16])


class BuiltBatch:
    """None is ever made."""


class Items:
    _unread: Iterator[Any]

    def __iter__(self) -> Items:
        return self

    def __next__(self) -> Any:
        for item in self._unread:
            return item
        return self._refill()

    def _refill(self) -> Any:
        raise NotImplementedError
