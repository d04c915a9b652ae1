"""How streams make up a global batch, and which slice of it each rank takes.

A global batch of 12 from 4 streams has a *part* of 3 items from each, end to end. Three ranks take 4 items each:

    stream   0 0 0 1 1 1 2 2 2 3 3 3
    rank     0 0 0 0 1 1 1 1 2 2 2 2

So streams 1 and 2 are each read by two ranks, which keep different items of them.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from torch_tfrecord.errors import require_int

_MOST_DEFAULT_STREAMS = 64
_LARGEST_GLOBAL_BATCH = 2**32


class Slice(NamedTuple):
    """The items that one rank keeps of each part of one stream."""

    stream: int
    items: range


class GlobalBatch(NamedTuple):
    size: int
    streams: int

    @staticmethod
    def of(size: int, streams: int | None) -> GlobalBatch:
        """Check the loader's arguments, and choose the number of streams if it is not given."""
        require_int("global_batch_size", size, 1)
        if size > _LARGEST_GLOBAL_BATCH:
            raise ValueError(f"global_batch_size counts samples or rows, and may be up to 2**32, not {size}.")
        divisors = _divisors(int(size))
        if streams is None:
            streams = max(divisor for divisor in divisors if divisor <= _MOST_DEFAULT_STREAMS)
        require_int("streams", streams, 1)
        if size % streams:
            fix = f"Pass streams={_nearest(divisors, streams)}, or global_batch_size={_multiples(streams, size)}."
            raise ValueError(f"streams={streams} must divide global_batch_size={size}. {fix}")
        return GlobalBatch(int(size), int(streams))

    @property
    def part(self) -> int:
        """How many items each stream gives in each step."""
        return self.size // self.streams

    def batches(self, batch_size: int, ranks: int) -> int:
        """Return how many batches each rank takes in each step. Sizes that do not divide are a `ValueError`."""
        if self.size % (batch_size * ranks) == 0:
            return self.size // (batch_size * ranks)
        fixes = []
        if self.size % ranks == 0:
            fixes.append(f"use batch_size={_nearest(_divisors(self.size // ranks), batch_size)}")
        if self.size % batch_size == 0:
            fixes.append(f"run on {_nearest(_divisors(self.size // batch_size), ranks)} ranks")
        elif self.size % ranks:
            fixes.append(f"run on {_nearest(_divisors(self.size), ranks)} ranks, with a batch_size that fits")
        other = f"Or pass global_batch_size={_multiples(batch_size * ranks, self.size)}, which gives other batches."
        cause = f"batch_size={batch_size} times {ranks} rank{'s' * (ranks > 1)} must divide"
        raise ValueError(f"{cause} global_batch_size={self.size}. To keep it, {', or '.join(fixes)}. {other}")

    def slices(self, rank: int, ranks: int) -> list[Slice]:
        """Return what a rank's slice holds of each stream that it touches."""
        start, stop, part = rank * self.size // ranks, (rank + 1) * self.size // ranks, self.part
        return [
            Slice(stream, range(max(start - stream * part, 0), min(stop - stream * part, part)))
            for stream in range(start // part, -(-stop // part))
        ]


def _divisors(number: int) -> set[int]:
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return {*small, *(number // divisor for divisor in small)}


def _nearest(choices: Iterable[int], given: int) -> str:
    """Name the nearest choice below `given` and the nearest above, as in "4 or 6"."""
    below, above = sorted(one for one in choices if 0 < one < given), sorted(one for one in choices if one > given)
    return " or ".join(map(str, below[-1:] + above[:1]))


def _multiples(factor: int, given: int) -> str:
    return _nearest([given - given % factor, given - given % factor + factor], given)
