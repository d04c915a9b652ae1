"""How finely shards are cut and interleaved. Changing a number here changes users' orders."""

from __future__ import annotations

from typing import NamedTuple

_MIB = 2**20
_WHOLE_SHARD = 2**62
_MAX_BLOCKS = 2**19  # keeps a plan under a second and 100 MB
MAX_LANES = 16  # shards or blocks open at once
_SOURCES = 32  # how many places of the data a full buffer should hold records from


class Mixing(NamedTuple):
    block: int  # records that are dealt to readers, and permuted, as one
    lanes: int  # blocks or shards that are read side by side
    run: int  # records taken from one lane at a time
    streamed: bool  # a shard can be read from its start only, so its blocks keep their order

    def hides_places(self, min_after_dequeue: int) -> bool:
        """Whether a record's place in its block hardly matters, since the buffer holds the open blocks twice over."""
        return not self.streamed and 2 * (self.block - 1) * self.lanes <= min_after_dequeue


IN_ORDER = Mixing(_WHOLE_SHARD, 1, _WHOLE_SHARD, True)


def run_length(min_after_dequeue: int) -> int:
    return max(4, min_after_dequeue // _SOURCES)


def unknown_mixing(min_after_dequeue: int) -> Mixing:
    return Mixing(_WHOLE_SHARD, MAX_LANES, run_length(min_after_dequeue), True)


def choose_mixing(
    records: int,
    size: int,
    shards: int,
    min_after_dequeue: int,
    world_size: int,
    streamed: bool,
    remote: bool,
) -> Mixing:
    """Blocks are small for small data and about 1 MiB for large. Nothing here depends on the workers, so
    ranks agree even if their worker counts differ."""
    run = run_length(min_after_dequeue)
    per_mib = records * _MIB // max(size, 1)
    if remote and not streamed:
        block = 4 * per_mib
    else:
        block = min(per_mib, max(records // (128 * max(4, world_size)), min(run, records // 128)))
    block = max(_floor_power(block), _floor_power(2 * records // _MAX_BLOCKS))
    if streamed:
        # With small blocks every reader inflates every shard. That is cheap for small data, and no worse
        # than skipping to one's own part where shards are too few to go round.
        cheap = (size <= 256 * _MIB and not remote) or shards < max(2, world_size)
        return Mixing(block if cheap else _WHOLE_SHARD, MAX_LANES, run, True)
    lanes = min(MAX_LANES, -(-block // run))
    return Mixing(block, lanes, run if lanes > 1 else block, False)


def _floor_power(number: int) -> int:
    """Indexes keep an offset every 2^k records, so such blocks start on one."""
    return 1 << max(number, 1).bit_length() - 1
