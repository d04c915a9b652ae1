"""Placing sequences in rows, and numbering them there."""

from __future__ import annotations

import itertools

import numpy as np

from torch_tfrecord.dtypes import Array


def best_fit(lengths: Array, row_length: int, rows: Array) -> None:
    room: list[int] = []
    for item, length in enumerate(lengths.tolist()):
        _, row = min(((left, row) for row, left in enumerate(room) if left >= length), default=(0, len(room)))
        if row == len(room):
            room.append(row_length)
        room[row] -= length
        rows[item] = row


def number_segments(sizes: Array, counts: Array, ids: Array, positions: Array) -> None:
    ids[:] = positions[:] = 0
    coming = iter(sizes.tolist())
    for row, count in enumerate(counts.tolist()):
        used = 0
        for number, size in enumerate(itertools.islice(coming, count), 1):
            ids[row, used : used + size], positions[row, used : used + size] = number, np.arange(size)
            used += size
