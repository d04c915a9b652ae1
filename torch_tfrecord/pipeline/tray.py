"""Records that have left the shuffle buffer, and are decoded together."""

from __future__ import annotations

import numpy as np

from torch_tfrecord.records import WIDTH, Records


class Tray:
    """The first `rows` of `table` and the first `used` bytes of `data` are filled."""

    __slots__ = ("data", "rows", "table", "used")

    def __init__(self, rows: int, size: int) -> None:
        self.data, self.table = np.empty(size, np.uint8), np.empty((rows, WIDTH), np.int64)
        self.rows = self.used = 0

    def reserve(self, rows: int) -> None:
        if self.rows + rows > len(self.table):
            self.table = np.concatenate([self.table, np.empty((max(len(self.table), rows), WIDTH), np.int64)])

    def grow(self) -> None:
        smaller, self.data = self.data, np.empty(2 * len(self.data) + 4096, np.uint8)
        self.data[: self.used] = smaller[: self.used]

    def records(self) -> Records:
        return Records(self.data[: self.used], self.table[: self.rows])
