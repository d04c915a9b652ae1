"""A shard, and what is known about it."""

from __future__ import annotations

from dataclasses import dataclass
from fnmatch import fnmatchcase
from urllib.parse import unquote

import numpy as np

from torch_tfrecord.dtypes import Array
from torch_tfrecord.storage.stores import Entry, Store, is_http


@dataclass(slots=True, eq=False)
class Shard:
    store: Store
    entry: Entry
    path: str
    number: int = 0  # among the dataset's shards
    compression: str | None = None  # None until someone has looked
    count: int | None = None  # of records. A damaged place counts as one.
    counted_by: str | None = None  # the index or metadata file that gave the count
    offsets: Array | range | None = None  # of every `stride`-th record, where the shard can be entered midway
    stride: int = 1
    part: tuple[int, int] | None = None  # the records that belong to the dataset, if not all. It needs a count.
    tfds_folder: str | None = None  # where its TFDS metadata lies, if that is above its own folder
    unreadable: int = 0  # how many of its stored bytes a scan found no record in
    garbled: tuple[str, int, int] | None = None  # the cause, record and offset, if any of its records may be wrong
    patterns: tuple[str, ...] = ()  # that found it among the names in its folder. Empty if it was named itself.
    unnamed: frozenset[str] | None = None  # the rest of its folder, if a shell may have expanded a glob to its name
    lone_indexes: tuple[Shard, ...] = ()  # on a dataset's first shard: those of searched folders that have no shard

    @property
    def size(self) -> int:
        return self.entry.size

    def matches(self, base: str) -> bool:
        """Whether a file of this name beside it would have been found too."""
        plain = unquote if is_http(self.entry.name) else str
        return any(fnmatchcase(plain(base), plain(pattern)) for pattern in self.patterns)

    def beside(self, base: str) -> str:
        """The path of another file in its folder."""
        folder, _, rest = self.path.rpartition(self.entry.base)
        return folder + base + rest

    def uncounted(self) -> Shard:
        """The same file, to be read for what it holds and not for what an index says."""
        return Shard(self.store, self.entry, self.path, self.number, self.compression)

    def head(self, size: int) -> bytes:
        return self.store.read_all(self.entry.name, 0, min(size, self.size))

    def tail(self) -> str:
        """The last bytes, in hex. They hold the checksum of the last record, or of the whole stream."""
        return self.store.read_all(self.entry.name, max(self.size - 8, 0), self.size).hex()

    def entrance(self, number: int) -> tuple[int, int] | None:
        """The number and offset of the last record up to `number` whose offset is known."""
        if self.offsets is None or not len(self.offsets):
            return None
        place = min(number // self.stride, len(self.offsets) - 1)
        return place * self.stride, int(self.offsets[place])

    def offset_from(self, number: int) -> int:
        """The first known offset from record `number` on, or the shard's size."""
        place = -(-number // self.stride)
        return self.size if self.offsets is None or place >= len(self.offsets) else int(self.offsets[place])


class SparseOffsets:
    """Collects every 2^k-th offset of a shard: one or two per MiB, and no fewer than 512 if it has that many."""

    def __init__(self) -> None:
        self.count, self.stride = 0, 1
        self._parts: list[Array] = []

    def add(self, offsets: Array) -> None:
        self._parts.append(offsets[-self.count % self.stride :: self.stride].copy())
        self.count += len(offsets)
        while len(offsets) and self.count // self.stride > max(1024, offsets[-1] >> 19):
            self._parts = [self.offsets()[::2]]
            self.stride *= 2

    def offsets(self) -> Array:
        return np.concatenate([np.empty(0, np.int64), *self._parts])
