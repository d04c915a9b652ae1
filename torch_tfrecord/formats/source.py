"""A dataset's records: their format, and which of each shard's belong to it."""

from __future__ import annotations

import hashlib
import os
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import DataError
from torch_tfrecord.formats.codec import Codec
from torch_tfrecord.order.plan import Mixing, choose_mixing
from torch_tfrecord.storage.shard import Shard

HOW_TO_COUNT = (
    "Pass scan=True to count them or, for TFRecord, CSV and text, run `torch-tfrecord index` on the shards once."
)


def _size_of_part(shard: Shard) -> int:
    return shard.size * (shard.part[1] - shard.part[0]) // shard.count if shard.part and shard.count else shard.size


def _digest_of(shards: list[Shard], bases: list[str]) -> bytes:
    """Base names only: data may move between a checkpoint and its resume."""
    listing = "\0".join(f"{base}\0{shard.size}" for base, shard in zip(bases, shards, strict=True))
    return hashlib.sha256(listing.encode(errors="surrogatepass")).digest()


@dataclass(frozen=True)
class Source:
    """Shard i gives records `starts[i]:stops[i]`. Both are empty where counts are unknown."""

    codec: Codec
    starts: Array
    stops: Array
    size: int
    streamed: bool
    remote: bool
    shards_digest: bytes

    @staticmethod
    def of(codec: Codec) -> Source:
        shards = codec.shards
        counted = all(shard.count is not None for shard in shards)
        if not counted and (sliced := next((shard for shard in shards if shard.part), None)):
            cause = "split= takes a part of this shard, but the counts in dataset_info.json do not match the files."
            raise DataError(f"{cause} Restore them, or pass scan=True.", path=sliced.path)
        parts = [np.minimum(s.part, s.count or 0) if s.part else (0, s.count) for s in shards] if counted else []
        starts, stops = np.array(parts, np.int64).reshape(-1, 2).T
        return Source(
            codec,
            starts,
            stops,
            size=sum(map(_size_of_part, shards)),
            streamed=any(shard.offsets is None and shard.count != 0 for shard in shards),
            remote=any(shard.store.remote for shard in shards),
            shards_digest=_digest_of(shards, [shard.entry.base for shard in shards]),
        )

    @cached_property
    def records(self) -> int | None:
        return int((self.stops - self.starts).sum()) if len(self.stops) else None

    @cached_property
    def identity(self) -> str:
        """Of the records, wherever they are kept."""
        return self._digest(b"")

    @cached_property
    def fingerprint(self) -> str:
        """Of all that decides their order."""
        return self._digest(bytes([self.streamed, self.remote]))

    def signed_fingerprint(self) -> str:
        """As version 1 of a state has it, for which a URL's signature was part of a shard's name."""
        shards = self.codec.shards
        bases = [os.path.basename(shard.store.signed(shard.entry.name)) for shard in shards]
        return replace(self, shards_digest=_digest_of(shards, bases)).fingerprint

    def _digest(self, more: bytes) -> str:
        bounds = self.starts.astype("<i8").tobytes() + self.stops.astype("<i8").tobytes()
        return hashlib.sha256(self.shards_digest + bounds + more).hexdigest()[:16]

    def part(self, first: int, last: int) -> Source:
        """Records `first` to `last`, in the order of the files."""
        counts = self.stops - self.starts
        before = np.cumsum(counts) - counts
        starts, stops = (self.starts + np.clip(edge - before, 0, counts) for edge in (first, last))
        return replace(self, starts=starts, stops=stops, size=self.size * (last - first) // (self.records or 1))

    def mixing(self, min_after_dequeue: int, world_size: int) -> Mixing:
        shards = int(np.count_nonzero(self.stops > self.starts))
        return choose_mixing(
            self.records or 0,
            self.size,
            shards,
            min_after_dequeue,
            world_size,
            self.streamed,
            self.remote,
        )
