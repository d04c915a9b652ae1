"""Payloads in temporary files: to count them before they are cut into shards, and to shuffle more than memory holds."""

from __future__ import annotations

import itertools
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing

import numpy as np

from torch_tfrecord.native import core
from torch_tfrecord.order.hashing import derive, draws, permutation
from torch_tfrecord.records import Records, new_table
from torch_tfrecord.writing.sink import BLOCK_BYTES

# These decide the order for a seed.
SHUFFLE_BYTES = 2**26
PILES = 64  # files open at once, for each level of dealing
_OBJECT_BYTES = 96  # what a payload costs in memory beyond its length


class Spool:
    """Written, and then read once. The file has no name, so not even a kill leaves it behind."""

    def __init__(self, folder: str | None) -> None:
        self.count, self._folder = 0, folder or tempfile.gettempdir()
        self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115

    def extend(self, payloads: Iterator[bytes]) -> None:
        while True:
            frames, offsets = core.frame(payloads, sys.maxsize, BLOCK_BYTES)
            if not frames:
                return
            self.count += len(offsets) // 8
            try:
                self._file.write(np.array([len(frames), len(offsets) // 8], np.int64).tobytes() + frames)
                self._file.flush()
            except OSError as error:
                error.filename = self._folder
                raise

    def __iter__(self) -> Iterator[bytes]:
        self._file.seek(0)
        left = self.count
        while left:
            size, count = np.frombuffer(self._file.read(16), np.int64).tolist()
            records = Records(np.frombuffer(self._file.read(size), np.uint8), new_table(count))
            if core.split_tfrecords(records.data, records.table, size, True)[:2] != (count, size):
                raise OSError(f"A temporary file in {self._folder} came back damaged. Check that disk.")
            left -= count
            yield from core.slices(records.data, records.spans)
        self.close()

    def close(self) -> None:
        self._file.close()


def shuffled(payloads: Iterable[bytes], key: int, folder: str | None) -> Iterator[bytes]:
    """A uniform shuffle: deal the payloads to piles at random, then shuffle each pile, in memory once it fits.

    All the payloads have been read when the first comes.
    """
    payloads = iter(payloads)
    held = _handful(payloads)
    following = list(itertools.islice(payloads, 1))
    if not following:
        yield from map(held.__getitem__, permutation(key, len(held)).tolist())
        return
    with ExitStack() as stack:
        piles, dealt = [stack.enter_context(closing(Spool(folder))) for _ in range(PILES)], 0
        held.append(following.pop())
        while held:
            picks = draws(key, dealt, dealt + len(held), PILES)
            for number, pile in enumerate(piles):
                pile.extend(map(held.__getitem__, np.flatnonzero(picks == number).tolist()))
            dealt += len(held)
            held.clear()
            held = _handful(payloads)
        for number, pile in enumerate(piles):
            yield from shuffled(pile, derive(key, number), folder)


def _handful(payloads: Iterator[bytes]) -> list[bytes]:
    held, size = [], 0
    for payload in payloads:
        held.append(payload)
        size += len(payload) + _OBJECT_BYTES
        if size >= SHUFFLE_BYTES:
            break
    return held
