"""Moving bytes: the shuffle buffer's slots, and copies into columns."""

from __future__ import annotations

from collections import deque
from typing import Any

import numpy as np

from torch_tfrecord.dtypes import Array
from torch_tfrecord.records import LENGTH, START


def slices(data: Any, spans: Array) -> list[bytes]:
    view = memoryview(data)
    return [bytes(view[start : start + length]) for start, length in spans.tolist()]


def gather(data: Any, spans: Array, out: Array) -> None:
    out.reshape(-1).view(np.uint8)[:] = np.frombuffer(b"".join(slices(data, spans)), np.uint8)


def pad_rows(items: Array, lengths: Array, item_bytes: int, out: Array) -> None:
    out.view(np.uint8).fill(0)
    out[np.arange(out.shape[1]) < lengths[:, None]] = items


def to_planes(pixels: Array, channels: int, out: Array) -> None:
    out[:] = pixels.reshape(*out.shape[1:], channels).transpose(2, 0, 1)


class Slots:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._resting: dict[int, tuple[bytes, list[int]]] = {}
        self._waiting: deque[tuple[bytes, list[int]]] = deque()
        self.resting_bytes = self.waiting_bytes = 0

    @property
    def resting(self) -> int:
        return len(self._resting)

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def put(self, data: Any, table: Array, picks: Array) -> None:
        records = zip(slices(data, table[:, : LENGTH + 1]), table.tolist(), strict=True)
        for pick, record in zip(picks[: len(table)].tolist(), records, strict=True):
            if pick >= 0:
                self._vacate(pick)
                self._resting[pick] = record
                self.resting_bytes += len(record[0])
            if pick >= self._capacity:
                self._vacate(pick)

    def drain(self, picks: Array) -> None:
        for pick in picks.tolist():
            self._vacate(pick)

    def tray(self, most: int, least: int, room: int) -> tuple[bytes, bytearray, int]:
        payloads: list[bytes] = []
        rows, size = [], 0
        while self._waiting and len(payloads) < most and (len(payloads) < least or size < room):
            payload, row = self._waiting.popleft()
            payloads.append(payload)
            rows.append([size, *row[START + 1 :]])
            size += len(payload)
        self.waiting_bytes -= size
        return b"".join(payloads), bytearray(np.array(rows, np.int64).tobytes()), size

    def _vacate(self, pick: int) -> None:
        if record := self._resting.pop(pick, None):
            self._waiting.append(record)
            self.resting_bytes -= len(record[0])
            self.waiting_bytes += len(record[0])
