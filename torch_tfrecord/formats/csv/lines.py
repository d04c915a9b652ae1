"""Lines and rows in a stretch of a CSV file."""

from __future__ import annotations

import itertools
import re
from typing import NamedTuple

from torch_tfrecord.decoders.csv.spelling import number


class Row(NamedTuple):
    start: int
    stop: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))

    @property
    def is_note(self) -> bool:
        """Whether it is one piece of text, on a line of its own."""
        return self.filled == 1 and bool(self.cells[0]) and number(self.cells[0]) is None

    @property
    def is_comment(self) -> bool:
        return bool(re.match(r"#[ #]|```", self.cells[0]))

    def shown(self, data: bytes) -> str:
        text = data[self.start : self.stop].decode(errors="replace")
        return text if len(text) <= 80 else f"{text[:77]}..."


def count_lines(data: bytes) -> int:
    return data.count(b"\n") + data.count(b"\r") - data.count(b"\r\n")


def start_of_last_lines(data: bytes, count: int, padding: bytes) -> int:
    """Where the last `count` lines start, or 0. Those at the very end with only blanks or `padding` do not count."""
    start, stop = len(data), len(data.rstrip(b" \t\r\n" + padding))
    for _ in range(count):
        newline = data.rfind(b"\n", 0, stop)
        start = max(newline, data.rfind(b"\r", newline + 1, stop)) + 1
        if not start:
            break
        stop = start - 1 - data.endswith(b"\r\n", 0, start)
    return start


def has_gap(data: bytes, above: Row, below: Row, table: list[Row]) -> bool:
    """Whether an empty row lies between two rows. That means nothing if the `table` is double-spaced."""
    gaps = [count_lines(data[a.stop : b.start]) > 1 for a, b in ((above, below), *itertools.pairwise(table[:2]))]
    return gaps[0] and not any(gaps[1:])
