"""A shard, and what is known about it. `patterns.py` makes shards, and `index/` fills in their counts and offsets."""

from __future__ import annotations

from dataclasses import dataclass
from fnmatch import fnmatchcase

import numpy as np

from torch_tfrecord.dtypes import Array
from torch_tfrecord.storage.stores import Entry, Store, unquoter


@dataclass(slots=True, eq=False)
class Shard:
    """One file of a dataset. An index or metadata file is also held as a `Shard`, with only the first three fields."""

    store: Store
    entry: Entry
    path: str  # as messages show it, with no secrets
    number: int = 0  # among the dataset's shards
    compression: str | None = None  # None until it has been detected

    # What an index or a scan has found
    count: int | None = None  # of records. A damaged place counts as one.
    counted_by: str | None = None  # the path of the index or metadata file that gave the count
    offsets: Array | range | None = None  # the byte offsets of records 0, stride, 2 * stride..., if it allows seeking
    stride: int = 1
    unreadable: int = 0  # how many of its stored bytes a scan found no record in
    garbled: tuple[str, int, int] | None = None  # a cause, record number and offset, if any record in it may be wrong

    # How it was found
    part: tuple[int, int] | None = None  # the start and stop of the records that a TFDS slice takes. It needs a count.
    tfds_folder: str | None = None  # where its TFDS metadata lies, if that is above the shard's folder
    patterns: tuple[str, ...] = ()  # the globs that matched its base name. Empty if the user named this very file.
    unnamed: frozenset[str] | None = None  # the files in its folder that were not passed, if a shell may have globbed
    lone_indexes: tuple[Shard, ...] = ()  # on a dataset's first shard: the indexes in searched folders with no shard

    @property
    def size(self) -> int:
        return self.entry.size

    def matches(self, base: str) -> bool:
        """Whether the patterns that found this shard would also have found a file called `base` in its folder."""
        plain = unquoter(self.entry.name)
        return any(fnmatchcase(plain(base), plain(pattern)) for pattern in self.patterns)

    def beside(self, base: str) -> str:
        """Return the path of a file called `base` in this shard's folder."""
        folder, _, rest = self.path.rpartition(self.entry.base)
        return folder + base + rest

    def uncounted(self) -> Shard:
        """Return the same file with no count or offsets, to read what it really holds and not what an index says."""
        return Shard(self.store, self.entry, self.path, self.number, self.compression)

    def head(self, size: int) -> bytes:
        """Return the first `size` bytes as they are stored."""
        return self.store.read_all(self.entry.name, 0, min(size, self.size))

    def tail(self) -> str:
        """Return the last 8 bytes, in hex. They hold the checksum of the last record, or of a compressed stream."""
        return self.store.read_all(self.entry.name, max(self.size - 8, 0), self.size).hex()

    def seek_point(self, number: int) -> tuple[int, int] | None:
        """Return where to seek for record `number`: the last record up to it whose offset is known, and that offset."""
        if self.offsets is None or not len(self.offsets):
            return None
        place = min(number // self.stride, len(self.offsets) - 1)
        return place * self.stride, int(self.offsets[place])

    def offset_from(self, number: int) -> int:
        """Return the first known offset from record `number` on, or else the shard's size."""
        place = -(-number // self.stride)
        return self.size if self.offsets is None or place >= len(self.offsets) else int(self.offsets[place])


class SparseOffsets:
    """Counts a shard's records as they are read or written, and keeps the offset of every `stride`-th.

    The stride doubles as the shard grows. One or two offsets remain per MiB, and at least 512 if there are that many.
    """

    def __init__(self) -> None:
        self.count, self.stride = 0, 1
        self._parts: list[Array] = []

    def add(self, offsets: Array) -> None:
        """Take the offsets of the next records."""
        self._parts.append(offsets[-self.count % self.stride :: self.stride].copy())
        self.count += len(offsets)
        while len(offsets) and self.count // self.stride > max(1024, offsets[-1] >> 19):
            self._parts = [self.offsets()[::2]]
            self.stride *= 2

    def offsets(self) -> Array:
        return np.concatenate([np.empty(0, np.int64), *self._parts])
