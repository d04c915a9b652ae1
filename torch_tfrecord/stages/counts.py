"""Counting single shards of an uncounted dataset, for a reader that has to start in the middle of one."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable
from multiprocessing.sharedctypes import RawArray
from typing import Any

from torch_tfrecord.formats.base import Codec
from torch_tfrecord.index.scan import walk
from torch_tfrecord.tensors import internals


class LateCounts:
    """Each shard is counted once. The counts are in shared memory, so they outlive an epoch's workers."""

    def __init__(self, shards: int) -> None:
        self._counts = RawArray("q", shards)  # each plus 1, so that 0 is unknown

    def __reduce_ex__(self, protocol: Any) -> Any:
        return super().__reduce_ex__(protocol) if internals.is_spawning() else (LateCounts, (len(self._counts),))

    def of(self, codec: Codec, require_running: Callable[[], None], number: int) -> int:
        shard = codec.shards[number]
        if shard.count is not None:
            return shard.count
        if not self._counts[number]:
            count = 0
            for records in walk(codec, shard.uncounted(), tolerant=True, check=False):
                require_running()
                count += records.size
            self._counts[number] = count + 1
        return int(self._counts[number]) - 1

    def estimate(self, codec: Codec, require_running: Callable[[], None]) -> int:
        """Of all shards' records, from the one that holds the middle byte when they are ordered by size."""
        shards = sorted(codec.shards, key=lambda shard: shard.size)
        ends = list(itertools.accumulate(shard.size for shard in shards))
        middling = shards[bisect.bisect_left(ends, ends[-1] / 2)]
        return self.of(codec, require_running, middling.number) * ends[-1] // max(middling.size, 1)
