"""A dataset's records: their format, and which of each shard's belong to it."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from torch_tfrecord.dtypes import Array
from torch_tfrecord.formats.codec import Codec
from torch_tfrecord.order.mixing import IN_ORDER, Mixing, choose_mixing
from torch_tfrecord.pipeline.options import Options

HOW_TO_COUNT = "Pass scan=True to count them or, for TFRecord, run `torch-tfrecord index` on the shards once."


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
        stops = np.array([shard.count for shard in shards] if counted else [], np.int64)
        # Base names only: data may move between a checkpoint and its resume.
        listing = "\0".join(f"{shard.entry.base}\0{shard.size}" for shard in shards)
        return Source(
            codec,
            np.zeros_like(stops),
            stops,
            size=sum(shard.size for shard in shards),
            streamed=any(shard.offsets is None and shard.count != 0 for shard in shards),
            remote=any(shard.store.remote for shard in shards),
            shards_digest=hashlib.sha256(listing.encode(errors="surrogatepass")).digest(),
        )

    @cached_property
    def records(self) -> int | None:
        return int((self.stops - self.starts).sum()) if len(self.stops) else None

    @cached_property
    def fingerprint(self) -> str:
        bounds = self.starts.astype("<i8").tobytes() + self.stops.astype("<i8").tobytes()
        return hashlib.sha256(self.shards_digest + bounds + bytes([self.streamed, self.remote])).hexdigest()[:16]

    def part(self, first: int, last: int) -> Source:
        """Records `first` to `last`, in the order of the files."""
        counts = self.stops - self.starts
        before = np.cumsum(counts) - counts
        starts, stops = (self.starts + np.clip(edge - before, 0, counts) for edge in (first, last))
        return replace(self, starts=starts, stops=stops, size=self.size * (last - first) // (self.records or 1))

    def mixing(self, options: Options, world_size: int) -> Mixing:
        if not options.shuffle_files:
            return IN_ORDER
        shards = int(np.count_nonzero(self.stops > self.starts))
        return choose_mixing(
            self.records or 0,
            self.size,
            shards,
            options.min_after_dequeue,
            world_size,
            self.streamed,
            self.remote,
        )
