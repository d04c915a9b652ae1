"""Moving bytes: the shuffle buffer's slots, and copies into columns."""

from __future__ import annotations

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
    def __init__(self) -> None:
        self._slots: dict[int, tuple[bytes, list[int]]] = {}
        self._bytes = 0

    def _put(self, place: int, record: tuple[bytes, list[int]]) -> None:
        self._bytes += len(record[0]) - len(self._slots.get(place, (b"",))[0])
        self._slots[place] = record

    def store(self, data: Any, table: Array, places: Array) -> None:
        for place, record in zip(places.tolist(), _records(data, table), strict=True):
            self._put(place, record)

    def exchange(
        self, data: Any, table: Array, picks: Array, out: Array, out_table: Array, used: int
    ) -> tuple[int, int]:
        arriving, view = _records(data, table), out.data
        for done, pick in enumerate(picks.tolist()):
            payload, row = self._slots[pick] if pick in self._slots else arriving[done]
            if used + len(payload) > len(view):
                return done, used
            view[used : used + len(payload)] = payload
            out_table[done] = used, *row[START + 1 :]
            used += len(payload)
            if arriving and pick in self._slots:
                self._put(pick, arriving[done])
        return len(picks), used

    def held_bytes(self) -> int:
        return self._bytes


def _records(data: Any, table: Array) -> list[tuple[bytes, list[int]]]:
    return list(zip(slices(data, table[:, : LENGTH + 1]), table.tolist(), strict=True))
